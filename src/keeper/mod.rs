//! Keepers: the processes that parent containers and outlive the daemon. See `docs/keepers.md`.
//!
//! ```text
//! daemon (pool) --- zygote --- keeper (process) --- container, container, ...
//!      |                         |  |
//!      +--------- link ----------+  +--- journal
//! ```

mod channel;
mod home;
mod journal;
mod pool;
mod process;
mod protocol;
mod survey;
mod sweep;
mod tickets;
mod types;
mod usage;
mod zygote;

pub use pool::{Keepers, Leg};
pub use survey::{isolation, leaks};
pub use types::*;
pub use usage::{SampleTarget, Sampler};
pub use zygote::{Zygote, helper_main};
