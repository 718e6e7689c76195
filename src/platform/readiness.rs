//! Waiting on descriptors in tokio.

use std::{io, os::fd::OwnedFd};

use tokio::io::{Interest, unix::AsyncFd};

/// An owned descriptor, registered for one kind of readiness only.
pub struct Watched(AsyncFd<OwnedFd>);

impl Watched {
    pub fn new(descriptor: impl Into<OwnedFd>, interest: Interest) -> io::Result<Self> {
        // SAFETY: the descriptor is owned, and `Deref` lends no way to replace or close it.
        Ok(Self(unsafe { AsyncFd::register_with_interest(descriptor.into(), interest) }?))
    }
}

impl std::ops::Deref for Watched {
    type Target = AsyncFd<OwnedFd>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
