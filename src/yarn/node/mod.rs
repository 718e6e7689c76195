//! The NodeManager.

pub mod health;
pub mod protection;
pub mod script;
pub mod settings;

use super::conf::ConfError;

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Conf(#[from] ConfError),
    #[error("YARN's work can't run as {name:?}: {why}; name an account with --yarn-user")]
    Account { name: String, why: String },
}

fn now_ms() -> i64 {
    (crate::platform::clock::now().wall.0 / 1_000) as i64
}
