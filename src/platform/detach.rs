//! Starting a process that owes nothing to the one that started it.

use std::{
    fs, io,
    os::{fd::RawFd, unix::process::CommandExt},
    process::{Child, Command},
};

use nix::{
    sys::{
        signal::{SigHandler, SigSet, Signal, signal},
        stat::{Mode, umask},
    },
    unistd::setsid,
};

/// Spawns it in a session of its own, with default signals and umask, and no descriptor above the standard three.
pub fn spawn(mut command: Command) -> io::Result<Child> {
    let open = fs::read_dir("/proc/self/fd")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let inherited: Vec<RawFd> = open.filter(|descriptor| *descriptor > 2).collect();
    let leave = move || {
        setsid()?;
        umask(Mode::from_bits_truncate(0o022));
        for each in Signal::iterator() {
            // SAFETY: the default action runs no code of ours. It fails only for SIGKILL and SIGSTOP.
            unsafe { signal(each, SigHandler::SigDfl) }.ok();
        }
        SigSet::empty().thread_set_mask()?;
        for descriptor in &inherited {
            // SAFETY: this sets a flag and closes nothing yet. A number that is no longer open just fails.
            unsafe { libc::fcntl(*descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        Ok(())
    };
    // SAFETY: `leave` makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.pre_exec(leave) }.spawn()
}
