//! Keepers: the processes that parent containers and outlive the daemon.

mod pool;
mod types;

pub use pool::*;
pub use types::*;
