//! Localization.

mod archives;
mod cache;
mod launches;
mod placing;
mod reruns;
mod rig;
pub mod server;
