//! Confining an allocation's processes: cgroup v2, cgroup v1 or polling, behind [`Cell`].

mod cgroup_cell;
mod cgroups;
mod choice;
mod polling;
mod priority;
mod reaper;
mod v1;
mod v2;

use std::{io, process::ExitStatus, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    cgroups::{Cgroups, Memory},
    choice::{Choice, Intent, choose, existing_sites},
    polling::resident_memory,
};
use super::spawn::{Program, SpawnError};
use crate::model::Cpu;

/// What the containers of one allocation may use together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub cpu: Cpu,
    /// `cpu` is a ceiling as well as a weight.
    pub cpu_cap: bool,
    /// Zero is no limit.
    pub memory_bytes: u64,
    /// Opportunistic: it runs at idle priority, and is the first to go under memory pressure.
    pub idle: bool,
}

/// A back end, and where it keeps one state directory's cgroups.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Site {
    V2(v2::V2),
    V1(v1::V1),
    Polling,
}

impl Site {
    pub fn cgroups(&self) -> Option<&dyn Cgroups> {
        match self {
            Self::V2(v2) => Some(v2),
            Self::V1(v1) => Some(v1),
            Self::Polling => None,
        }
    }

    /// A cell for the calling process, which must be a subreaper with no children but the cell's.
    pub fn cell(&self, name: String, max_processes: u64) -> io::Result<Box<dyn Cell + '_>> {
        Ok(match self.cgroups() {
            Some(cgroups) => Box::new(cgroup_cell::CgroupCell::new(cgroups, name, max_processes)?),
            None => Box::new(polling::PollingCell::new()?),
        })
    }
}

/// A main process and all that descends from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tree {
    /// The main process, which leads its session and group.
    pub pid: u32,
    key: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TreeState {
    Running,
    /// The main process has ended, but others have not.
    Lingering,
    Gone,
}

/// How a tree's main process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TreeEnd {
    /// None if it is unknown.
    pub status: Option<ExitStatus>,
    /// A process of the tree was killed for want of memory.
    pub out_of_memory: bool,
    /// The most that it held, if it ran out of memory and that is known.
    pub peak_bytes: Option<u64>,
    /// Its own limit, if that is the one that it ran into.
    pub own_limit_hit: Option<u64>,
}

/// Holds one allocation at a time, as any number of trees under shared limits.
pub trait Cell {
    /// Gets ready for a new allocation, which must not pay for what the last one left.
    fn renew(&mut self, limits: Limits) -> io::Result<()>;

    /// Changes the limits, for what already runs too.
    fn limit(&mut self, limits: Limits) -> io::Result<()>;

    /// Memory in use that the kernel can't simply drop.
    fn memory_bytes(&mut self) -> u64;

    fn spawn(&mut self, program: &Program) -> Result<Tree, SpawnError>;

    /// Takes note of processes that have exited. Call it on `SIGCHLD`.
    fn collect(&mut self);

    fn state(&mut self, tree: Tree) -> TreeState;

    fn members(&self, tree: Tree) -> Vec<u32>;

    /// Sends `SIGKILL` to all of it, frozen or not. Repeat until it is gone.
    fn kill(&mut self, tree: Tree);

    fn freeze(&mut self, tree: Tree, frozen: bool);

    /// Lets go of a tree that is gone.
    fn finish(&mut self, tree: Tree) -> TreeEnd;

    /// Enforces what the kernel does not, and says how soon to call again.
    fn police(&mut self) -> Option<Duration> {
        None
    }

    /// Removes all that it made.
    fn remove(&mut self) {}
}
