//! The life of Wharf's helper processes: the zygote, keepers and reapers. None ever starts a thread.

use std::{
    ffi::CStr,
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, RawFd},
        unix::fs::MetadataExt,
    },
    panic::{AssertUnwindSafe, catch_unwind},
};

use nix::{
    sys::{
        memfd::{MFdFlags, memfd_create},
        prctl,
        signal::{SigHandler, SigSet, Signal, signal},
    },
    unistd::{self, ForkResult, Uid},
};

use super::process::{self, Stat};

/// Cuts a new process off from what started it: its session, directory, descriptors and signal
/// dispositions. Call it before anything is opened. Every signal is then blocked and none ignored,
/// so that a program started later needs only its mask cleared.
pub fn detach(name: &CStr) -> io::Result<()> {
    SigSet::all().thread_set_mask()?;
    // Not through libc, which refuses to touch the two signals that its own `posix_spawn` leaves ignored.
    let (default, mask_bytes) = ([0_u64; 8], 8_usize);
    for number in 1..=libc::SIGRTMAX() {
        // SAFETY: zeros are the default disposition, and there are more of them than the kernel reads.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, number, &raw const default, 0_usize, mask_bytes) };
    }
    close_all_but(None);
    unistd::setsid()?;
    unistd::chdir("/")?;
    prctl::set_name(name)?;
    map_blocks_from(64 << 10);
    Ok(())
}

/// Gives each block of at least this size a mapping of its own, which takes no memory until it is written, and
/// goes back to the kernel when it is freed. The heap keeps twice as much spare.
pub fn map_blocks_from(bytes: i32) {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_MMAP_THRESHOLD, bytes), (libc::M_TRIM_THRESHOLD, 2 * bytes)] {
        // SAFETY: the call takes two integers.
        unsafe { libc::mallopt(setting, value) };
    }
    #[cfg(not(target_env = "gnu"))]
    let _ = bytes;
}

/// Has the kernel reap children, so that none is ever waited for.
pub fn ignore_children() -> io::Result<()> {
    // SAFETY: ignoring a signal runs no code in this process.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    Ok(())
}

/// Makes this process the parent of every orphan beneath it.
pub fn become_reaper(name: &CStr) -> io::Result<()> {
    // SAFETY: the default disposition runs no code in this process.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    prctl::set_child_subreaper(true)?;
    Ok(prctl::set_name(name)?)
}

/// Runs `child` in a copy of this helper, which then exits without returning. Gives the copy's pid.
pub fn fork(child: impl FnOnce()) -> io::Result<u32> {
    // SAFETY: helpers have one thread, so the copy finds no lock held.
    match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child.as_raw() as u32),
        ForkResult::Child => {
            let panicked = catch_unwind(AssertUnwindSafe(child)).is_err();
            // SAFETY: it ends the process, and skips destructors that belong to the original.
            unsafe { libc::_exit(panicked.into()) }
        }
    }
}

/// Closes all descriptors above the standard three. Their owners must never be used or dropped.
pub(super) fn close_all_but(kept: Option<BorrowedFd>) {
    let close = |first: RawFd, last: RawFd| {
        // SAFETY: the callers have opened nothing yet, or never return to what they opened.
        if first <= last && unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
            // Before Linux 5.9.
            let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
            let open: Vec<RawFd> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
            for raw in open.into_iter().filter(|raw| (first..=last).contains(raw)) {
                // SAFETY: as above.
                unsafe { libc::close(raw) };
            }
        }
    };
    let kept = kept.map_or(2, |kept| kept.as_raw_fd());
    close(3, kept - 1);
    close(kept + 1, RawFd::MAX);
}

/// Gives freed heap pages back to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Labels this process and its forks in a way that outlasts any file: standard input becomes an
/// empty memory file of that name.
pub fn mark(label: &str) -> io::Result<()> {
    Ok(unistd::dup2_stdin(File::from(memfd_create(label, MFdFlags::MFD_CLOEXEC)?))?)
}

/// This user's processes whose label begins with `prefix`, each with the rest of its label.
pub fn marked(prefix: &str) -> Vec<(Stat, String)> {
    let label = |pid: u32| {
        let target = fs::read_link(format!("/proc/{pid}/fd/0")).ok()?;
        let rest = target.to_str()?.strip_prefix("/memfd:")?.strip_prefix(prefix)?.strip_suffix(" (deleted)")?;
        let owner = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
        (owner == Uid::effective().as_raw()).then(|| rest.to_owned())
    };
    // The label is read again after the birth time, so that both belong to one process.
    let confirmed = |pid: u32| label(pid).and_then(|_| Some((Stat::of(pid)?, label(pid)?)));
    process::pids().filter_map(confirmed).collect()
}
