//! Why a file could not be placed.

use std::{io, net::IpAddr, path::PathBuf, sync::Arc};

use crate::model::{Size, Timestamp, validate::Invalid};

/// Each message holds its cause, since it becomes the one line of a container's outcome.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// All who waited for one fetch share its cause.
    #[error("can't localize {origin}: {cause}")]
    File { origin: String, cause: Arc<Cause> },
    #[error("can't use the directory {}: {error}", path.display())]
    Directory { path: PathBuf, error: io::Error },
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("localization was cut short by a fault in the daemon")]
    Interrupted,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{path:?}: {cause}")]
    Entry { path: PathBuf, cause: Box<Cause> },
    #[error("the server answered {0}")]
    Status(ureq::http::StatusCode),
    #[error(transparent)]
    Http(ureq::Error),
    #[error("the download broke off: {0}")]
    Broken(io::Error),
    #[error("{0} is a link-local or metadata address, and nothing is fetched from those")]
    Forbidden(IpAddr),
    #[error("its sha256 checksum is {found}, but {expected} was asked for")]
    Checksum { expected: String, found: String },
    #[error("it is too large: the limit is {0} (max_file_size)")]
    TooLarge(Size),
    #[error("it is too large: the limit is {0} entries")]
    TooManyEntries(u64),
    #[error("it is nested more than {0} directories deep")]
    TooDeep(usize),
    #[error("it points outside the archive")]
    Outside,
    #[error("it is a device, a pipe or a socket")]
    Special,
    #[error("it is a directory, so it can't be unpacked or have a checksum")]
    NotAFile,
    #[error("it is not a whole zip, jar, tar, tar.gz or tar.zst archive: {0}")]
    Zip(#[from] zip::result::ZipError),
    #[error("it kept changing while it was read")]
    Changed,
    #[error("it has changed since the application named it: it was last written at {found}, not at {expected}")]
    Modified { expected: Timestamp, found: Timestamp },
    #[error("it is marked PUBLIC, but not everyone may read it")]
    NotPublic,
    #[error("its pattern is not understood: {0}")]
    Pattern(#[from] regex::Error),
    #[error("its copy in the cache keeps being altered")]
    Damaged,
    #[error("nobody waits for it any longer")]
    Abandoned,
    #[error("its fetch was cut short by a fault in the daemon")]
    Interrupted,
}

impl Cause {
    /// Whether fetching it again may go better.
    pub(super) fn is_transient(&self) -> bool {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
        match self {
            Self::Status(status) => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            // That is how a certificate is refused.
            Self::Http(Io(error)) if error.kind() == io::ErrorKind::InvalidData => false,
            Self::Http(error) => matches!(error, ConnectionFailed | HostNotFound | Io(_) | Protocol(_) | Timeout(_)),
            Self::Broken(_) => true,
            _ => false,
        }
    }

    /// Names the entry of an archive or a directory that is at fault.
    pub(super) fn at(self, path: impl Into<PathBuf>) -> Self {
        match (self, path.into()) {
            (whole @ (Self::TooLarge(_) | Self::TooManyEntries(_) | Self::Abandoned), _) => whole,
            (cause, path) if path.as_os_str().is_empty() => cause,
            (cause, path) => Self::Entry { path, cause: Box::new(cause) },
        }
    }
}
