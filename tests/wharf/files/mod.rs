//! Localization.

mod archives;
mod cache;
mod placing;
mod rig;
mod server;
