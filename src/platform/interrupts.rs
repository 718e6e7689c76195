//! Signals that a client takes in its own time, so that it can pass them on or tidy up.

use std::{
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::process::CommandExt,
    },
    process::{self, Command},
    ptr,
};

use nix::{
    errno::Errno,
    sys::{
        signal::{self, SigHandler, SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};

/// Holds signals back until they are read. Make it before any thread, since threads inherit the mask.
pub struct Interrupts {
    source: SignalFd,
    held: SigSet,
}

#[derive(Debug, Clone, Copy)]
pub struct Interrupt {
    pub signal: Signal,
    /// A key was pressed, so the whole foreground process group got it too.
    pub from_terminal: bool,
}

impl Interrupts {
    /// A signal that the caller chose to ignore, as `nohup` does, stays ignored.
    pub fn hold(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let held: SigSet = signals.into_iter().filter(|signal| !is_ignored(*signal)).collect();
        held.thread_block()?;
        Ok(Self { source: SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC)?, held })
    }

    /// Waits for the next one.
    pub fn take(&self) -> io::Result<Interrupt> {
        loop {
            match self.source.read_signal() {
                Ok(Some(info)) => {
                    let signal = Signal::try_from(info.ssi_signo as i32)?;
                    return Ok(Interrupt { signal, from_terminal: info.ssi_code == libc::SI_KERNEL });
                }
                Ok(None) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Lets the signals act as they usually do again.
    pub fn release(&self) -> io::Result<()> {
        Ok(self.held.thread_unblock()?)
    }
}

impl AsFd for Interrupts {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in `action`, for which all zeros are valid too.
    unsafe {
        libc::sigaction(signal as i32, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Ends this process as the signal would have. A shell stops a loop only for a child that died so.
pub fn die_by(signal: Signal) -> ! {
    // SAFETY: the default action runs no code of ours.
    unsafe { signal::signal(signal, SigHandler::SigDfl) }.ok();
    SigSet::from(signal).thread_unblock().ok();
    signal::raise(signal).ok();
    // The first process of a PID namespace survives its own signals.
    process::exit(128 + signal as i32)
}

/// Keeps a child from inheriting the signals that are held here.
pub fn release_in(command: &mut Command) -> &mut Command {
    // SAFETY: setting the mask is async-signal-safe and allocates nothing.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) }
}
