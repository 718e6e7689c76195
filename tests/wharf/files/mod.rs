//! Localization.

mod archives;
mod cache;
mod launches;
mod placing;
mod rig;
pub mod server;
