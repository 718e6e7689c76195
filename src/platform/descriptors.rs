//! Open descriptors: passing them over Unix sockets, and reaching those of a library.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    path::Path,
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The kernel's `SCM_MAX_FD`. With room for that many, none is dropped for want of space.
const MOST: usize = 253;

/// On the stack, since every message between daemon and keeper needs one.
#[repr(align(8))]
struct ControlSpace([u8; nix::sys::socket::cmsg_space::<[RawFd; MOST]>()]);

/// Sends some of `bytes`, and says how many. The descriptors travel with the first.
pub fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd]) -> io::Result<usize> {
    let raw: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&raw)];
    let control = if raw.is_empty() { &[][..] } else { &rights };
    Ok(sendmsg::<()>(socket.as_fd().as_raw_fd(), &[IoSlice::new(bytes)], control, MsgFlags::MSG_NOSIGNAL, None)?)
}

/// Drops the `flock` that this process holds on a file through a descriptor that it can't reach.
pub fn unlock(path: &Path) -> io::Result<()> {
    let path = path.canonicalize()?;
    for entry in
        fs::read_dir("/proc/self/fd")?.flatten().filter(|entry| entry.path().read_link().is_ok_and(|to| to == path))
    {
        if let Some(raw) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
            // SAFETY: it takes only numbers, and leaves the descriptor open.
            unsafe { libc::flock(raw, libc::LOCK_UN) };
        }
    }
    Ok(())
}

/// Reads into `buffer`, and appends any descriptors that came, set to close on exec.
pub fn receive(socket: impl AsFd, buffer: &mut [u8], descriptors: &mut Vec<OwnedFd>) -> io::Result<usize> {
    let mut space = ControlSpace([0; _]);
    let mut slices = [IoSliceMut::new(buffer)];
    let message =
        recvmsg::<()>(socket.as_fd().as_raw_fd(), &mut slices, Some(&mut space.0), MsgFlags::MSG_CMSG_CLOEXEC)?;
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = control {
            // SAFETY: the kernel has just made these descriptors for this process, and nothing else owns them.
            descriptors.extend(received.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }));
        }
    }
    Ok(message.bytes)
}
