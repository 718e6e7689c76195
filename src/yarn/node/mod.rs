//! The NodeManager. It turns YARN's calls into requests of the same actors that the HTTP API uses.
//!
//! A YARN container is an allocation, and its process is the container `main`. Of the two locks, the roster's is
//! always taken before the board's.

mod attributes;
mod audit;
mod calls;
mod containers;
mod door;
mod health;
mod launch;
mod protection;
mod report;
mod roster;
mod script;
mod settings;
mod status;
mod tracker;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

pub use door::{Door, OpenDoor, Options, end_abandoned};
pub use launch::{LONG_LIVED, TOKEN};
use parking_lot::Mutex;
pub use protection::check_wire_protection;
use tokio::sync::{Notify, watch};

use super::{
    conf::{Address, ConfError},
    data::{Data, DataError},
    ids::NodeId,
    rpc,
};
use crate::{
    actors::{Node, board::BoardError},
    model::User,
    platform::clock,
};

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Conf(#[from] ConfError),
    #[error(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    Board(#[from] BoardError),
    #[error("YARN's work can't run as {name:?}: {why}; name an account with --yarn-user")]
    Account { name: String, why: String },
    #[error("can't listen on {address} (yarn.nodemanager.address): {source}")]
    Listen { address: Address, source: io::Error },
    #[error("what is stored for YARN has format {0}, from a newer Wharf")]
    Newer(u32),
    #[error("the ResourceManager refused this node: {0}")]
    Refused(String),
    #[error("can't start the NodeManager: {0}")]
    Io(#[from] io::Error),
}

struct Manager {
    core: Node,
    data: Data,
    id: NodeId,
    settings: settings::NodeSettings,
    template: script::Template,
    health: Arc<health::Checks>,
    resource_manager: rpc::Client,
    /// What the work runs as.
    account: Arc<User>,
    daemon_uid: u32,
    roster: Mutex<roster::Roster>,
    /// Brings the next heartbeat forward.
    news: Notify,
    /// This daemon has registered at some time, and so has keys that are up to date.
    admitted: watch::Sender<bool>,
    /// The daemon is about to exit with no work left.
    closing: AtomicBool,
    updating: tokio::sync::Mutex<()>,
    warning: Mutex<Option<String>>,
}

impl Manager {
    fn is_draining(&self) -> bool {
        self.core.board.lock().meta().draining
    }

    fn wants_out(&self) -> bool {
        self.closing.load(Ordering::Relaxed) || self.is_draining()
    }

    /// Sets or clears what `wharf node` says about YARN.
    fn warn(&self, warning: Option<String>) {
        let (mut shown, mut state) = (self.warning.lock(), self.core.board.lock());
        if *shown != warning {
            state.warnings.retain(|each| Some(each) != shown.as_ref());
            state.warnings.extend(warning.clone().inspect(|warning| tracing::warn!("{warning}")));
            *shown = warning;
        }
    }
}

fn now_ms() -> i64 {
    (clock::wall().0 / 1_000) as i64
}
