//! What the daemon and a keeper say to each other.
//!
//! A daemon must understand the keepers of every earlier release, so add to these types only what has
//! a default, and raise [`VERSION`] when an old reader would be misled. Each end skips a message
//! that it does not know.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    KeeperError, Launch, Limits, Record, RunStatus,
    home::{Home, KeeperId},
};
use crate::{
    model::{AllocationId, Cause, Environment, Rlimits, RunId, Size, TerminalSize, Text},
    platform::{isolation::Site, process::Identity},
};

/// Of messages and journals.
pub const VERSION: u32 = 1;
/// Makes a keeper dial in.
pub const NUDGE: i32 = libc::SIGUSR1;
/// Makes a keeper kill its work as `leaked`.
pub const ABANDON: i32 = libc::SIGUSR2;

/// All that a new keeper needs to know. It goes to the zygote, with the keeper's end of its link.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Charter {
    pub keeper: KeeperId,
    pub home: Home,
    pub boot: String,
    pub site: Site,
    pub max_processes: u64,
    pub log_size: Size,
    /// Those that the daemon started with.
    pub rlimits: Rlimits,
}

/// Opens a keeper's journal, and each of its links.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Header {
    pub version: u32,
    /// The name of its [`Home`].
    pub home: String,
    pub keeper: KeeperId,
    pub boot: String,
    pub identity: Identity,
    pub site: Site,
}

/// Pairs a reply with its order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Call(pub u64);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Answers `Hello` and `Check`.
    Present,
    /// For the launches that follow.
    Environment(Arc<Environment>),
    Start(Box<Request>),
    /// Opens a relay. The descriptor of its tickets comes with it.
    Relay,
    /// A start that waits its turn in the relay. It is dropped if that has ended.
    Follow(Box<Request>),
    /// With no grace named, the launch's.
    Stop {
        run: RunId,
        cause: Cause,
        grace: Option<Duration>,
    },
    Signal {
        run: RunId,
        signal: i32,
    },
    Update {
        call: Call,
        allocation: AllocationId,
        limits: Limits,
        record: Record,
    },
    Freeze(bool),
    Probe {
        call: Call,
        run: RunId,
        launch: Box<Launch>,
    },
    Input {
        call: Call,
        run: RunId,
        offset: u64,
        bytes: Text,
        end: bool,
    },
    Resize {
        run: RunId,
        size: TerminalSize,
    },
    Settle(RunId),
    Forget(Vec<RunId>),
    Release,
    Hold,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    /// That of the daemon which sent it.
    pub epoch: u64,
    pub allocation: AllocationId,
    pub run: RunId,
    pub limits: Limits,
    pub leak_grace: Duration,
    pub launch: Launch,
    pub allocation_record: Record,
    pub container_record: Record,
    /// If so, four descriptors came with it: the three streams and the connection.
    pub attached: bool,
    pub attached_terminal: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// With every run that has not been forgotten.
    Hello {
        header: Box<Header>,
        runs: Vec<(AllocationId, RunId, RunStatus)>,
    },
    /// In place of `Hello`: there is no keeper, for this reason.
    Unborn(String),
    Status {
        run: RunId,
        status: RunStatus,
    },
    Check,
    /// The number is an offset, for `Input`.
    Reply {
        call: Call,
        result: Result<u64, Fault>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    MemoryInUse { used: u64, asked: u64 },
    NotRunning,
    NoInput,
    Other(String),
}

impl From<Fault> for KeeperError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::MemoryInUse { used, asked } => Self::MemoryInUse { used: Size(used), asked: Size(asked) },
            Fault::NotRunning => Self::NotRunning,
            Fault::NoInput => Self::NoInput,
            Fault::Other(message) => Self::Refused(message),
        }
    }
}
