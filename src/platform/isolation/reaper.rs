//! Without cgroups, each tree gets a subreaper of its own as its root. Nothing can leave the tree
//! then, and it stays in one piece when its keeper is killed.

use std::{
    fs::File,
    io::{Read, Write},
    os::{
        fd::AsFd,
        unix::process::{ExitStatusExt, parent_id},
    },
    process::ExitStatus,
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, OFlag, fcntl},
    unistd::pipe2,
};

use crate::platform::{
    helper,
    process::{self, Reaped},
    spawn::{Placement, Program, SpawnError, Spawner, Step},
};

/// The keeper's handle on a reaper, which exits when its tree is gone.
pub(super) struct Reaper {
    pub(super) pid: u32,
    /// It exited by itself, having no children left.
    pub(super) finished: bool,
    reports: File,
}

impl Reaper {
    /// Also gives the pid of the main process.
    pub(super) fn spawn(program: &Program, placement: &Placement) -> Result<(Self, u32), SpawnError> {
        let (reader, writer) = pipe2(OFlag::O_CLOEXEC).map_err(|errno| Step::Fork.failed(errno))?;
        let (mut reports, keeper) = (File::from(reader), std::process::id());
        let pid = helper::fork(move || serve(program, placement, writer.into(), keeper));
        let pid = pid.map_err(|error| Step::Fork.failed(error))?;
        let mut report = [0; REPORT_BYTES];
        let read = reports.read_exact(&mut report).ok().and_then(|()| serde_json::from_slice(&report).ok());
        let main = read.unwrap_or(Err(Step::Unknown.failed(Errno::ESRCH)))?;
        _ = fcntl(&reports, FcntlArg::F_SETFL(OFlag::O_NONBLOCK));
        Ok((Self { pid, finished: false, reports }, main))
    }

    /// How the main process ended, the first time that this is asked after it has.
    pub(super) fn take_status(&mut self) -> Option<ExitStatus> {
        let mut raw = [0; 4];
        self.reports.read_exact(&mut raw).ok().map(|()| ExitStatus::from_raw(i32::from_ne_bytes(raw)))
    }
}

/// The first report is padded to this, so that reading it takes nothing of the second.
const REPORT_BYTES: usize = 64;

fn serve(program: &Program, placement: &Placement, mut reports: File, keeper: u32) {
    let spawner = helper::become_reaper(c"wharf-reaper").and_then(|()| Spawner::new());
    let spawner = spawner.map_err(|error| Step::Fork.failed(error));
    let spawned = spawner.and_then(|spawner| spawner.spawn(program, placement));
    helper::close_all_but(Some(reports.as_fd()));
    let mut report = [b' '; REPORT_BYTES];
    _ = serde_json::to_writer(&mut report[..], &spawned);
    _ = reports.write_all(&report);
    while let Reaped::Child(pid, status) = process::reap(None, true) {
        if Ok(pid) == spawned {
            _ = reports.write_all(&status.into_raw().to_ne_bytes());
            // If the tree is gone, our own exit wakes the keeper.
            if process::reap(None, false) != Reaped::Childless && parent_id() == keeper {
                process::signal_unreaped(keeper, libc::SIGCHLD);
            }
        }
    }
}
