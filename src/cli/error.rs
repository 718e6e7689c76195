//! Why a command failed.

use std::io;

use super::{daemon::SettingsError, job::JobError, output::note};
use crate::{client, cluster::ClusterError, keeper::KeeperError, model::Code};

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] client::Error),
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Keeper(#[from] KeeperError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Job(#[from] JobError),
    /// Arguments that parse, but can't be carried out. The message gives the fix.
    #[error("{0}")]
    Usage(String),
    #[error("the daemon did not start; see {log}")]
    NotStarted { log: String },
    #[error("can't write the output")]
    Output(#[source] io::Error),
    #[error("can't {action}")]
    Io { action: String, source: io::Error },
}

impl Error {
    /// Prints it with its causes, and what to do about it.
    pub fn report(&self) {
        explain(self).lines().for_each(note);
        match self {
            Self::Client(client::Error::Unreachable { .. }) => {
                note("start one with `wharf daemon`, or check WHARF_HOST and WHARF_STATE_DIR");
            }
            Self::Client(error) if error.code() == Some(Code::Unauthorized) => {
                note("set WHARF_TOKEN to the text of the file `token` in the daemon's state directory");
            }
            _ => {}
        }
    }
}

/// An error and its causes, each said once.
pub fn explain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

pub trait Context<T> {
    /// Names what was being done, to follow "can't".
    fn to(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn to(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|source| Error::Io { action: action.to_string(), source: source.into() })
    }
}
