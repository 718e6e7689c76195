//! The keeper itself: one thread, and one loop around `poll`.
//!
//! It exits when it has neither a daemon nor anything running. Its journal then says the rest.

mod client;
mod launch;
mod link;
mod orders;
mod probe;
mod program;
mod relay;
mod run;
mod streams;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};

use self::{
    client::Farewell,
    link::{Link, Verdict},
    probe::Probe,
    program::Programs,
    relay::Relay,
    run::Run,
};
use super::{
    Limits, RunStatus,
    journal::{Entry, Journal},
    protocol::{ABANDON, Charter, Header, NUDGE, Report, VERSION},
    zygote::tell_unborn,
};
use crate::{
    model::{AllocationId, Cause, Moment, Reason, RunId, Span, Stream},
    platform::{clock, helper, isolation::Cell, process::Identity},
};

struct Keeper<'a> {
    charter: &'a Charter,
    header: Header,
    link: Link,
    journal: Journal,
    cell: Box<dyn Cell + 'a>,
    signals: SignalFd,
    null: File,
    programs: Programs,
    tenant: Option<Tenant>,
    runs: Vec<Run>,
    relay: Option<Relay>,
    probes: Vec<Probe>,
    /// Attached clients that are yet to hear how their runs ended.
    farewells: Vec<Farewell>,
    /// What the daemon has been told, or will be, of each run that it has not forgotten.
    told: BTreeMap<RunId, (AllocationId, RunStatus)>,
    /// The last run ended at once, so the next one is likely to.
    last_was_brief: bool,
    /// A daemon may have read of a start that never happened, and needs the journal to learn so.
    withdrew: bool,
    police_at: Option<Moment>,
    /// When to give back the memory that the last start used.
    trim_at: Option<Moment>,
}

/// The allocation that the keeper holds.
struct Tenant {
    allocation: AllocationId,
    limits: Limits,
    frozen: bool,
    /// To remove at release, if they are empty.
    directories: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
enum Source {
    Link,
    Signals,
    Output(usize, Stream),
    Input(usize),
    Client(usize),
    Probe(usize),
}

/// Runs in a new fork of the zygote.
pub(super) fn main(charter: &Charter, socket: UnixStream) {
    match Keeper::new(charter) {
        Ok(mut keeper) => {
            // Ahead of the first order, which reports any failure.
            _ = keeper.cell.renew(Limits::default());
            keeper.link.connect(socket);
            keeper.greet();
            keeper.serve();
            keeper.leave();
        }
        Err(error) => tell_unborn(&socket, &error),
    }
}

impl<'a> Keeper<'a> {
    fn new(charter: &'a Charter) -> io::Result<Self> {
        let Charter { keeper, home, site, .. } = charter;
        nix::unistd::setsid()?;
        helper::become_reaper(c"wharf-keeper")?;
        helper::mark(&format!("{}/{keeper}", home.name()))?;
        let signals =
            [libc::SIGCHLD, NUDGE, ABANDON].into_iter().map(Signal::try_from).collect::<Result<SigSet, _>>()?;
        let identity = Identity::of_living(std::process::id());
        let header = Header {
            version: VERSION,
            home: home.name().into(),
            keeper: *keeper,
            boot: charter.boot.clone(),
            identity,
            site: site.clone(),
        };
        let unwritable =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", home.journals().display()));
        Ok(Self {
            charter,
            link: Link::default(),
            cell: site.cell(keeper.to_string(), charter.max_processes)?,
            signals: SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            null: File::options().read(true).write(true).open("/dev/null")?,
            journal: Journal::create(home.journal(*keeper), header.clone()).map_err(unwritable)?,
            header,
            programs: Programs::new(),
            tenant: None,
            runs: Vec::new(),
            relay: None,
            probes: Vec::new(),
            farewells: Vec::new(),
            told: BTreeMap::new(),
            last_was_brief: false,
            withdrew: false,
            police_at: None,
            trim_at: None,
        })
    }

    fn greet(&mut self) {
        let runs = self.told.iter().map(|(&run, (allocation, status))| (*allocation, run, status.clone())).collect();
        self.link.send(&Report::Hello { header: Box::new(self.header.clone()), runs });
        self.link.flush();
    }

    fn serve(&mut self) {
        loop {
            let now = clock::moment();
            self.advance_probes(now);
            self.advance_runs(now);
            self.follow();
            self.police(now);
            self.journal.flush();
            self.check_on_daemon(now);
            let gathering = self.relay.as_mut().and_then(|relay| relay.gathers_until(now));
            if gathering.is_none() {
                self.link.flush();
            }
            let linked = self.link.socket().is_some();
            self.farewells.retain(|farewell| !farewell.say_if(!linked || farewell.due <= now));
            if !linked && !self.is_needed() {
                return;
            }
            if self.trim_at.take_if(|due| *due <= now).is_some() {
                helper::trim_heap();
            }
            self.wait(now, gathering).into_iter().for_each(|source| self.attend(source));
        }
    }

    /// Something runs, or an exit is known to this process alone.
    fn is_needed(&self) -> bool {
        !self.runs.is_empty() || (self.journal.is_behind() && !self.told.is_empty())
    }

    fn leave(&mut self) {
        self.release();
        self.cell.remove();
        self.charter.site.cgroups().inspect(|cgroups| cgroups.remove_root());
        if self.told.is_empty() && !self.withdrew { self.journal.remove() } else { self.journal.tidy() }
    }

    /// Orders come last, since they add to and remove from what the other sources index.
    fn wait(&self, now: Moment, gathering: Option<Moment>) -> Vec<Source> {
        let (readable, writable) = (PollFlags::POLLIN, PollFlags::POLLOUT);
        let mut watched = vec![(Source::Signals, self.signals.as_fd(), readable)];
        for (index, run) in self.runs.iter().enumerate() {
            watched.extend(run.streams.outputs().map(|(stream, fd)| (Source::Output(index, stream), fd, readable)));
            watched.extend(run.streams.blocked_input().map(|fd| (Source::Input(index), fd, writable)));
            watched.extend(run.client.as_ref().map(|client| (Source::Client(index), client.as_fd(), readable)));
        }
        watched.extend(
            self.probes.iter().enumerate().map(|(index, probe)| (Source::Probe(index), probe.as_fd(), readable)),
        );
        let link_events = if self.link.is_behind() && gathering.is_none() { readable | writable } else { readable };
        watched.extend(self.link.socket().map(|socket| (Source::Link, socket, link_events)));

        let timers =
            self.runs.iter().filter_map(Run::next_timer).chain(self.probes.iter().filter_map(Probe::next_timer));
        let timers = timers.chain(self.farewells.iter().map(|farewell| farewell.due));
        let next =
            timers.chain(self.police_at).chain(self.trim_at).chain(self.link.next_timer()).chain(gathering).min();
        let timeout = next.map_or(PollTimeout::NONE, |next| {
            PollTimeout::try_from(next.since(now).as_micros().div_ceil(1_000)).unwrap_or(PollTimeout::MAX)
        });
        let mut descriptors: Vec<_> = watched.iter().map(|&(_, fd, events)| PollFd::new(fd, events)).collect();
        _ = poll(&mut descriptors, timeout);
        let ready = watched.iter().zip(&descriptors).filter(|(_, descriptor)| descriptor.any().unwrap_or(true));
        ready.map(|(&(source, ..), _)| source).collect()
    }

    fn attend(&mut self, source: Source) {
        match source {
            Source::Link => self.take_orders(),
            Source::Signals => self.take_signal(),
            Source::Output(index, stream) => _ = self.runs[index].streams.pump(stream),
            Source::Input(index) => self.runs[index].streams.feed(&mut self.link),
            Source::Client(index) => self.runs[index].hear_client(&mut *self.cell),
            Source::Probe(index) => self.probes[index].read(),
        }
    }

    fn take_signal(&mut self) {
        match self.signals.read_signal().ok().flatten().map(|signal| signal.ssi_signo as i32) {
            Some(NUDGE) => self.link.nudge(),
            Some(ABANDON) => {
                self.stop_all(Cause::new(Reason::Leaked, "ended by `wharf doctor --clean`"), Some(Duration::ZERO))
            }
            _ => self.cell.collect(),
        }
    }

    fn police(&mut self, now: Moment) {
        if self.police_at.is_some_and(|due| due <= now) {
            self.police_at = self.cell.police().map(|wait| now + wait);
        }
    }

    fn check_on_daemon(&mut self, now: Moment) {
        if let Some(verdict) = self.link.check(now, self.is_needed()) {
            self.journal.tidy();
            self.trim_at = Some(now);
            if let Verdict::Absent(grace) = verdict {
                let message = format!("no daemon answered for {}, the leak grace", Span(grace));
                self.stop_all(Cause::new(Reason::Leaked, message), None);
            }
        }
        if let Some(socket) = self.link.dial(now, &self.charter.home) {
            // The daemon may need the journal to adopt us, even if the whole state directory was deleted.
            self.journal.tidy();
            self.link.connect(socket);
            self.greet();
        }
    }

    fn stop_all(&mut self, cause: Cause, grace: Option<Duration>) {
        self.runs.iter_mut().for_each(|run| run.stop(&mut *self.cell, cause.clone(), grace));
    }

    fn release(&mut self) {
        self.stop_all(Cause::new(Reason::Stopped, "its allocation was released"), Some(Duration::ZERO));
        if self.runs.is_empty() {
            let directories = self.tenant.take().into_iter().flat_map(|tenant| tenant.directories);
            directories.for_each(|directory| _ = fs::remove_dir(directory));
        }
    }

    /// The journal is flushed before the link, so the daemon never knows more than it does.
    fn report(&mut self, allocation: AllocationId, run: RunId, status: RunStatus, identity: Option<Identity>) {
        self.journal.append(&Entry::Status { run, status: status.clone(), identity });
        self.link.send(&Report::Status { run, status: status.clone() });
        self.relay.take_if(|relay| !relay.survives(&status));
        self.told.insert(run, (allocation, status));
    }
}
