//! What the pool's callers give it and get back.

use std::{io, os::fd::OwnedFd, path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{
    AllocationId, Environment, Isolation, Moment, Now, Outcome, Rlimits, RunId, Size, TerminalSize, Text, User,
};
pub use crate::platform::isolation::Limits;

/// After a run shorter than this, the next is not reported as running until it has lasted as long.
/// For a stream of tiny tasks that saves a write and a wake-up of the daemon each.
pub(super) const BRIEF: Duration = Duration::from_millis(10);

/// Whoever holds the records of runs. It is never called from inside a method of the pool.
pub trait Owner {
    /// The run's status changed, or the run became known.
    fn changed(&self, allocation: AllocationId, run: RunId);

    /// There are [strays](super::Keepers::take_strays).
    fn strayed(&self);

    /// Answers a keeper's periodic check. A run that is not wanted is stopped as `leaked`.
    fn wants(&self, allocation: AllocationId, run: RunId) -> bool;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunStatus {
    Starting,
    Running {
        pid: u32,
        started: Now,
    },
    /// Its whole tree is gone.
    Ended {
        outcome: Outcome,
        started: Option<Now>,
        ended: Now,
    },
}

impl RunStatus {
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ended { .. })
    }

    pub fn started(&self) -> Option<Now> {
        match self {
            Self::Starting => None,
            Self::Running { started, .. } => Some(*started),
            Self::Ended { started, .. } => *started,
        }
    }

    /// A relay goes on only after such a run.
    pub fn succeeded_at_once(&self) -> bool {
        matches!(self, Self::Ended { outcome, started: Some(started), ended }
            if outcome.succeeded() && ended.moment.since(started.moment) < BRIEF)
    }
}

/// JSON that a keeper carries and stores without reading it.
pub type Record = Box<serde_json::value::RawValue>;

pub fn record(of: &impl Serialize) -> Record {
    serde_json::value::to_raw_value(of).expect("records are plain data")
}

/// A keeper's copy of what a run was started from.
#[derive(Debug, Clone)]
pub struct Origin {
    pub allocation_record: Record,
    pub container_record: Record,
    pub env: Arc<Environment>,
}

#[derive(Debug)]
pub struct Start {
    pub allocation: AllocationId,
    pub run: RunId,
    pub limits: Limits,
    pub leak_grace: Duration,
    pub launch: Launch,
    /// Given back by [`Origin`].
    pub allocation_record: Record,
    pub container_record: Record,
    pub attachment: Option<Attachment>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<Text>,
    /// Share one `Arc` between launches where they are alike: it then travels to a keeper once.
    #[serde(skip)]
    pub env: Arc<Environment>,
    /// Wins over `env`.
    pub extra_env: Vec<(String, Text)>,
    pub cwd: Cwd,
    pub user: Arc<User>,
    /// A limit of its own, within its allocation's. Zero is none.
    #[serde(default, skip_serializing_if = "crate::model::is_default")]
    pub memory_bytes: u64,
    pub umask: u32,
    pub rlimits: Rlimits,
    /// The container's log directory.
    #[serde(with = "path_as_text")]
    pub logs: PathBuf,
    pub attempt: u32,
    /// When it is stopped as `timeout`.
    pub deadline: Option<Moment>,
    /// For the stops that the keeper decides on by itself.
    pub stop_grace: Duration,
    /// Keep standard input open for [`super::Keepers::input`].
    pub stdin: bool,
    pub terminal: Option<TerminalSize>,
}

/// Leaves out the environment, which holds secrets.
impl std::fmt::Debug for Launch {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Launch").field("command", &self.command).field("cwd", &self.cwd).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cwd {
    Given(Text),
    /// Made for the user if it is missing, and removed at release if it is empty.
    Private(#[serde(with = "path_as_text")] PathBuf),
    /// Made likewise, and left for the daemon to remove.
    Scratch(#[serde(with = "path_as_text")] PathBuf),
}

/// A local client's own streams, and its connection, which speaks [`crate::model::Attached`].
#[derive(Debug)]
pub struct Attachment {
    pub streams: [OwnedFd; 3],
    pub connection: OwnedFd,
    /// Standard input is a terminal that becomes the container's controlling one.
    pub terminal: bool,
}

/// Something that a state directory has left on the machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Leak {
    pub allocation: Option<AllocationId>,
    /// The pid of its keeper, while that lives. It ends the work by itself after the leak grace.
    pub keeper: Option<u32>,
    /// Workload processes that still run.
    pub processes: Vec<u32>,
    pub cgroups: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum KeeperError {
    #[error("could not {action}: {source}")]
    Io { action: String, source: io::Error },
    #[error("isolation {0} can't be used here: {1}")]
    Unusable(Isolation, String),
    #[error("it uses {} of memory now, more than the {} asked for", used.rounded(), asked.rounded())]
    MemoryInUse { used: Size, asked: Size },
    #[error("it is not running")]
    NotRunning,
    #[error("its standard input is not open")]
    NoInput,
    #[error("{0}")]
    Refused(String),
    #[error("{} was written by a later version of Wharf; run that version until its work has ended", .0.display())]
    LaterVersion(PathBuf),
}

impl KeeperError {
    pub(super) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { action: action.into(), source }
    }
}

/// serde's own form for a path fails on bytes that are not UTF-8.
pub(super) mod path_as_text {
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::model::Text;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        Text::from(path).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Text::deserialize(deserializer).map(|text| text.as_path().into())
    }
}
