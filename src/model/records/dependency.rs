//! What work waits for, and when that is met or has failed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::{AllocationId, ApplicationId, ContainerId, Milestone, Outcome};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Allocation(AllocationId),
    Container(ContainerId),
    /// By the id of its first task.
    Array(AllocationId),
    Application(ApplicationId),
}

impl Target {
    /// The number whose changes may settle a dependency on this.
    pub fn number(&self) -> u64 {
        match self {
            Self::Allocation(id) | Self::Array(id) => id.0,
            Self::Container(id) => id.allocation.0,
            Self::Application(id) => id.0,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency<T = Target> {
    pub target: T,
    pub milestone: Milestone,
    /// The target as the request named it.
    pub label: String,
}

impl<T> fmt::Display for Dependency<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = match self.milestone {
            Milestone::Succeeded => "succeed",
            Milestone::Ended => "end",
            Milestone::Ready => "be ready",
        };
        write!(f, "waiting for {} to {verb}", self.label)
    }
}

impl<T> Dependency<T> {
    /// The message of what waited for it in vain.
    pub fn failure(&self, why: &str) -> String {
        format!("it depends on {}, which failed: {why}", self.label)
    }
}

/// Where a dependency stands: not settled yet, met, or failed for this reason.
pub type Standing = Option<Result<(), String>>;

impl Milestone {
    pub fn by_outcome(self, outcome: Option<&Outcome>, ready: bool) -> Standing {
        match outcome {
            Some(outcome) if self == Self::Ended || outcome.succeeded() => Some(Ok(())),
            Some(outcome) => Some(Err(outcome.message.clone())),
            None => (ready && self == Self::Ready).then_some(Ok(())),
        }
    }

    /// A group is ready when it has succeeded.
    pub fn by_counts(self, unfinished: u64, failed: u64) -> Standing {
        let met = failed == 0 || self == Self::Ended;
        (unfinished == 0)
            .then(|| if met { Ok(()) } else { Err(format!("{failed} of its allocations did not succeed")) })
    }
}
