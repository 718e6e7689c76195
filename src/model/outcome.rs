//! How a container ended.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::words;

words! {
    Reason {
        Exited = "exited",
        Signaled = "signaled",
        Stopped = "stopped",
        Oom = "oom",
        Timeout = "timeout",
        Preempted = "preempted",
        Expired = "expired",
        Leaked = "leaked",
        Lost = "lost",
        FailedToStart = "failed_to_start",
        DependencyFailed = "dependency_failed",
    }
}

/// The status that commands exit with when Wharf itself failed or refused.
pub const OWN_FAILURE: u8 = 125;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Outcome {
    pub reason: Reason,
    /// Null when a signal ended the process or its end is unknown. With `failed_to_start`, 127
    /// means not found and 126 not executable.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub message: String,
}

impl Outcome {
    /// An end with no exit status to tell.
    pub fn without_status(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, exit_code: None, signal: None, message: message.into() }
    }

    /// A process that ended by itself.
    pub fn exited(code: i32) -> Self {
        Self {
            reason: Reason::Exited,
            exit_code: Some(code),
            signal: None,
            message: format!("exited with code {code}"),
        }
    }

    pub fn succeeded(&self) -> bool {
        self.reason == Reason::Exited && self.exit_code == Some(0)
    }

    /// The status that a shell would give. Work that Wharf cut short is never 0, unless it was
    /// asked to stop and did so cleanly.
    pub fn status(&self) -> u8 {
        match (self.exit_code, self.signal) {
            (Some(0), _) if !matches!(self.reason, Reason::Exited | Reason::Stopped) => OWN_FAILURE,
            (Some(code), _) => code as u8,
            (None, Some(signal)) => 128 + signal as u8,
            (None, None) => OWN_FAILURE,
        }
    }
}

/// Why something is being ended from outside. It becomes the outcome's reason and message.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

impl From<Cause> for Outcome {
    fn from(cause: Cause) -> Self {
        Self::without_status(cause.reason, cause.message)
    }
}
