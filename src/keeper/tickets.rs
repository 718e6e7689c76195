//! A count that the daemon and a keeper share. Each ticket is taken by exactly one of them.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use nix::sys::eventfd::{EfdFlags, EventFd};

pub struct Tickets(OwnedFd);

impl Tickets {
    /// With none in it, and the descriptor for the other side.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let counter = EventFd::from_flags(EfdFlags::EFD_SEMAPHORE | EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        let theirs = counter.as_fd().try_clone_to_owned()?;
        Ok((Self(counter.into()), theirs))
    }

    pub fn add(&self, count: usize) {
        nix::unistd::write(&self.0, &(count as u64).to_ne_bytes()).expect("the count is far from overflowing");
    }

    pub fn take(&self) -> bool {
        nix::unistd::read(&self.0, &mut [0; size_of::<u64>()]).is_ok()
    }
}

impl From<OwnedFd> for Tickets {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}
