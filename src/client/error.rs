//! Why a call failed.

use std::{io, path::PathBuf};

use crate::model::{Code, Refusal};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The daemon answered, and said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Nothing was sent.
    #[error("no daemon answers at {endpoint}")]
    Unreachable { endpoint: String, source: io::Error },
    /// The request may have taken effect.
    #[error("the daemon at {endpoint} broke off before it had answered")]
    Interrupted { endpoint: String, source: io::Error },
    /// Trying again won't help, as with a certificate that is not trusted.
    #[error("can't talk to {endpoint}")]
    Transport { endpoint: String, source: io::Error },
    #[error("{endpoint} answered with HTTP status {status}, and not as Wharf does")]
    Foreign { endpoint: String, status: u16 },
    #[error("can't read the daemon's answer")]
    Answer(#[from] serde_json::Error),
    #[error("{0:?} is not the address of a daemon: write HOST:PORT, http://HOST:PORT or https://HOST:PORT")]
    Host(String),
    #[error("can't read the certificates in {}", path.display())]
    Certificates { path: PathBuf, source: io::Error },
    #[error("this account has no home directory to keep state in: set WHARF_STATE_DIR, XDG_STATE_HOME or HOME")]
    NoHome,
}

impl Error {
    /// The daemon's code, if it refused.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(refusal) => Some(refusal.code),
            _ => None,
        }
    }

    /// Whether a restart of the daemon would explain it.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Interrupted { .. }) || self.code() == Some(Code::Retry)
    }

    pub(super) fn of_transport(endpoint: &super::Endpoint, error: ureq::Error) -> Self {
        use io::ErrorKind::*;
        let endpoint = endpoint.to_string();
        let kind = match &error {
            ureq::Error::Io(error) => error.kind(),
            ureq::Error::Timeout(ureq::Timeout::Connect) => HostUnreachable,
            ureq::Error::Timeout(_) => TimedOut,
            ureq::Error::BodyStalled => UnexpectedEof,
            _ => Other,
        };
        let source = error.into_io();
        match kind {
            NotFound | ConnectionRefused | HostUnreachable | NetworkUnreachable => {
                Self::Unreachable { endpoint, source }
            }
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe | TimedOut => {
                Self::Interrupted { endpoint, source }
            }
            _ => Self::Transport { endpoint, source },
        }
    }
}
