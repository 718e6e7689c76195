//! Pseudo-terminals for detached containers.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
};

use nix::{
    errno::Errno,
    fcntl::OFlag,
    pty::{posix_openpt, ptsname_r, unlockpt},
};

use crate::model::TerminalSize;

/// Our end, which never blocks, and the program's.
pub fn open(size: TerminalSize) -> io::Result<(File, File)> {
    let ours = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    unlockpt(&ours)?;
    let theirs = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&ours)?)?;
    resize(&theirs, size)?;
    Ok((std::os::fd::OwnedFd::from(ours).into(), theirs))
}

pub fn resize(terminal: &File, size: TerminalSize) -> io::Result<()> {
    let size = libc::winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request reads one `winsize`, which outlives the call.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) })?;
    Ok(())
}
