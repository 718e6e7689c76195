//! Running an application across a YARN cluster: Wharf as its client and its ApplicationMaster.
//!
//! ```text
//! client ──submits──► ResourceManager ──starts──► master ──feeds──► reusable allocations
//!    │                                              │                 on a Wharf node, or in a
//!    └──stages, reads──► its directory ◄──records───┘                 worker on a stock one
//! ```
//!
//! `book`, `placement` and `dispatch` decide, and do no I/O. See `docs/cluster.md`.

mod admission;
mod book;
mod directory;
mod dispatch;
mod items;
mod manager;
pub mod master;
mod output;
mod patience;
mod placement;
mod remote;
mod settings;
mod spec;
mod staging;
mod submit;
mod tape;
mod views;
pub mod worker;

use std::{fmt::Display, io};

pub use self::{remote::Remote, submit::Cluster, views::*};
use crate::{
    model::validate::Invalid,
    yarn::{conf::ConfError, rpc::RpcError},
};

pub type Result<T = (), E = ClusterError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error(transparent)]
    Conf(#[from] ConfError),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// It can't be done on this cluster. The message gives the fix.
    #[error("{0}")]
    Refused(String),
    #[error("the ResourceManager: {0}")]
    Manager(#[from] RpcError),
    #[error("can't {action}: {source}")]
    Io { action: String, source: io::Error },
}

/// Names what was being done, to follow "can't".
fn cannot(action: impl Display) -> impl FnOnce(io::Error) -> ClusterError {
    move |source| ClusterError::Io { action: action.to_string(), source }
}

impl ClusterError {
    /// Whether a restart or a failover of the ResourceManager would explain it.
    fn is_outage(&self) -> bool {
        matches!(self, Self::Manager(error) if error.is_outage())
    }
}
