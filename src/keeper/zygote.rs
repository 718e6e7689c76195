//! The small process that keepers are forked from, since a threaded daemon can't fork safely and an
//! exec for each keeper would cost more than the launch.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command, ExitCode, Stdio},
};

use super::{
    channel::{Filled, Inbox, Outbox},
    process,
    protocol::{Charter, Report},
};
use crate::{
    model::Rlimits,
    platform::{helper, rlimits},
};

const ARGUMENT: &str = "--zygote";

/// The daemon's handle on its zygote, which exits when this is dropped.
pub struct Zygote {
    program: PathBuf,
    /// The daemon's, before it raised any. Containers start from these.
    pub(super) rlimits: Rlimits,
    pub(super) socket: UnixStream,
    pub(super) child: Child,
}

impl Zygote {
    /// Call it before changing any resource limit. It then raises the one on open files, since each
    /// keeper takes a descriptor.
    pub fn start() -> io::Result<Self> {
        Self::from_program("/proc/self/exe".into())
    }

    /// `program` must call [`helper_main`] first.
    pub fn from_program(program: PathBuf) -> io::Result<Self> {
        let rlimits = rlimits::current();
        rlimits::raise_open_files()?;
        Self::spawn(program, rlimits)
    }

    pub(super) fn successor(&self) -> io::Result<Self> {
        Self::spawn(self.program.clone(), self.rlimits.clone())
    }

    fn spawn(program: PathBuf, rlimits: Rlimits) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let mut command = Command::new(&program);
        command
            .arg0("wharf-keeper")
            .arg(ARGUMENT)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // Without malloc's caches, a keeper's few live blocks pack into fewer pages.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0");
        Ok(Self { child: command.spawn()?, program, rlimits, socket })
    }
}

/// Serves as the zygote if this process was started as one. `main` calls it before all else.
pub fn helper_main() -> Option<ExitCode> {
    (std::env::args_os().nth(1)? == ARGUMENT).then(|| serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn serve() -> io::Result<()> {
    helper::detach(c"wharf-zygote")?;
    helper::ignore_children()?;
    let (daemon, mut inbox) = (io::stdin(), Inbox::default());
    while inbox.fill(daemon.as_fd()) != Filled::Closed {
        while let Some(charter) = inbox.take::<Charter>() {
            let [link] = inbox.take_descriptors().ok_or(io::ErrorKind::InvalidData)?;
            let mut link = Some(UnixStream::from(link));
            let forked = helper::fork(|| {
                // It may hold the links of other keepers.
                drop(std::mem::take(&mut inbox));
                process::main(&charter, link.take().expect("it is taken only here"));
            });
            if let (Err(error), Some(link)) = (forked, link) {
                tell_unborn(&link, &error);
            }
        }
    }
    Ok(())
}

pub(super) fn tell_unborn(link: &UnixStream, error: &io::Error) {
    let mut outbox = Outbox::default();
    outbox.push(&Report::Unborn(error.to_string()));
    _ = outbox.flush(link);
}
