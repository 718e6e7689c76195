//! One process tree, from its start until all of it is gone.
//!
//! ```text
//! running -> terminating (TERM sent; the grace) -> killing (KILL, repeated) -> gone
//!     +------- its main process exits ----------------^
//! ```

use std::{os::unix::process::ExitStatusExt, time::Duration};

use nix::sys::signal::Signal;

use super::{
    Keeper,
    client::{Client, Farewell},
    streams::Streams,
};
use crate::{
    keeper::{BRIEF, Launch, Limits, RunStatus, protocol::Fault},
    model::{AllocationId, Cause, Control, Moment, Now, Outcome, Reason, RunId, Size},
    platform::{
        clock, helper,
        isolation::{Cell, Tree, TreeEnd, TreeState},
        process::{self, Identity},
    },
};

pub struct Run {
    pub id: RunId,
    allocation: AllocationId,
    tree: Tree,
    identity: Identity,
    started: Now,
    announce_at: Option<Moment>,
    stop_grace: Duration,
    phase: Phase,
    /// The first reason to end it from outside.
    cause: Option<Cause>,
    frozen: bool,
    pub streams: Streams,
    pub client: Option<Client>,
}

#[derive(Clone, Copy)]
enum Phase {
    Running { deadline: Option<Moment> },
    Terminating { until: Moment },
    Killing(Killing),
}

/// Repeats `SIGKILL`, less and less often: a process may be stuck in the kernel for good, and where thousands are
/// dying, the repeats must not take the time that they need for it.
#[derive(Clone, Copy)]
pub struct Killing {
    pub again_at: Moment,
    wait: Duration,
}

impl Killing {
    pub fn new() -> Self {
        Self { again_at: Moment::default(), wait: Duration::from_millis(5) }
    }

    pub fn advance(&mut self, cell: &mut dyn Cell, tree: Tree, now: Moment) {
        if self.again_at <= now {
            cell.kill(tree);
            *self = Self { again_at: now + self.wait, wait: (self.wait * 2).min(Duration::from_secs(30)) };
        }
    }
}

impl Run {
    pub fn new(
        allocation: AllocationId,
        id: RunId,
        tree: Tree,
        launch: &Launch,
        streams: Streams,
        client: Option<Client>,
        expect_brief: bool,
    ) -> Self {
        let started = clock::now();
        Self {
            id,
            allocation,
            tree,
            identity: Identity::of_living(tree.pid),
            started,
            announce_at: Some(if expect_brief { started.moment + BRIEF } else { Moment::default() }),
            stop_grace: launch.stop_grace,
            phase: Phase::Running { deadline: launch.deadline },
            cause: None,
            frozen: false,
            streams,
            client,
        }
    }

    pub fn next_timer(&self) -> Option<Moment> {
        let phase = match self.phase {
            Phase::Running { deadline } => deadline,
            Phase::Terminating { until } => Some(until),
            Phase::Killing(killing) => Some(killing.again_at),
        };
        phase.into_iter().chain(self.announce_at).min()
    }

    pub fn stop(&mut self, cell: &mut dyn Cell, cause: Cause, grace: Option<Duration>) {
        let grace = grace.unwrap_or(self.stop_grace);
        let until = clock::moment() + grace;
        match self.phase {
            Phase::Running { .. } => {
                // One that has just ended by itself was not stopped.
                cell.collect();
                if cell.state(self.tree) != TreeState::Running {
                    return;
                }
                if !grace.is_zero() {
                    self.terminate(cell);
                }
                (self.cause, self.phase) = (Some(cause), Phase::Terminating { until });
            }
            Phase::Terminating { until: earlier } => self.phase = Phase::Terminating { until: until.min(earlier) },
            Phase::Killing(_) => {}
        }
    }

    /// The group goes first and as one, so that a child being forked just now is not missed.
    fn terminate(&mut self, cell: &mut dyn Cell) {
        let (leader, signals) = (self.tree.pid, [libc::SIGTERM, libc::SIGCONT]);
        signals.into_iter().for_each(|signal| process::signal_group(leader, signal));
        let outside = |pid: &u32| process::group_of(*pid) != Some(leader);
        process::signal_listed(|| cell.members(self.tree).into_iter().filter(outside).collect(), &signals);
        self.freeze(cell, false);
    }

    pub fn signal(&self, cell: &mut dyn Cell, signal: i32) {
        cell.collect();
        if cell.state(self.tree) == TreeState::Running {
            process::signal_unreaped(self.tree.pid, signal);
        }
    }

    /// What is being stopped is never frozen.
    pub fn freeze(&mut self, cell: &mut dyn Cell, frozen: bool) {
        if frozen != self.frozen && matches!(self.phase, Phase::Running { .. }) {
            self.frozen = frozen;
            cell.freeze(self.tree, frozen);
        }
    }

    pub fn hear_client(&mut self, cell: &mut dyn Cell) {
        let Some(controls) = self.client.as_mut().and_then(Client::hear) else {
            self.client = None;
            return self.stop(cell, Cause::new(Reason::Stopped, "its client went away"), None);
        };
        cell.collect();
        if cell.state(self.tree) == TreeState::Running {
            controls.into_iter().for_each(|Control::Signal(signal)| process::signal_group(self.tree.pid, signal));
        }
    }

    /// Says whether the tree is gone. If the main process exits during a stop, the rest keep their grace.
    fn advance(&mut self, cell: &mut dyn Cell, now: Moment) -> bool {
        if matches!(self.phase, Phase::Running { deadline: Some(deadline) } if deadline <= now) {
            self.stop(cell, Cause::new(Reason::Timeout, "it reached its time limit"), None);
        }
        match (cell.state(self.tree), self.phase) {
            (TreeState::Gone, _) => return true,
            (TreeState::Lingering, Phase::Running { .. }) => self.phase = Phase::Killing(Killing::new()),
            (_, Phase::Terminating { until }) if until <= now => self.phase = Phase::Killing(Killing::new()),
            _ => {}
        }
        if let Phase::Killing(killing) = &mut self.phase {
            killing.advance(cell, self.tree, now);
        }
        false
    }
}

impl Keeper<'_> {
    pub(super) fn advance_runs(&mut self, now: Moment) {
        for index in (0..self.runs.len()).rev() {
            let run = &mut self.runs[index];
            if run.advance(&mut *self.cell, now) && self.abort_probes(index) {
                let run = self.runs.remove(index);
                self.finish(run);
            } else if let run = &mut self.runs[index]
                && run.announce_at.take_if(|due| *due <= now).is_some()
            {
                let (status, identity) = (RunStatus::Running { pid: run.tree.pid, started: run.started }, run.identity);
                let (allocation, id) = (run.allocation, run.id);
                self.last_was_brief = false;
                self.report(allocation, id, status, Some(identity));
                // It may run for long, and a thousand keepers' leftovers add up.
                helper::trim_heap();
            }
        }
        // Dying takes CPU time, and other work may be waiting for the memory. The next start undoes this.
        let dying = !self.runs.is_empty() && self.runs.iter().all(|run| matches!(run.phase, Phase::Killing(_)));
        if let Some(tenant) = self.tenant.as_ref().filter(|_| dying) {
            _ = self.cell.limit(Limits { idle: false, cpu_cap: false, ..tenant.limits });
        }
    }

    fn finish(&mut self, mut run: Run) {
        if let Some(call) = run.streams.cancel_input() {
            self.link.reply(call, Err(Fault::NotRunning));
        }
        run.streams.finish();
        let memory_bytes = self.tenant.as_ref().map_or(0, |tenant| tenant.limits.memory_bytes);
        let (outcome, ended) = (outcome(self.cell.finish(run.tree), run.cause, memory_bytes), clock::now());
        self.last_was_brief = ended.moment.since(run.started.moment) < BRIEF;
        if let Some(tenant) = self.tenant.as_mut().filter(|_| outcome.reason == Reason::Preempted) {
            // It may be back at once, under another keeper, and must then find its directory in place.
            tenant.directories.clear();
        }
        self.farewells.extend(run.client.map(|client| Farewell::new(run.id, client, outcome.clone(), ended.moment)));
        self.report(run.allocation, run.id, RunStatus::Ended { outcome, started: Some(run.started), ended }, None);
    }
}

pub(super) fn outcome(end: TreeEnd, cause: Option<Cause>, memory_bytes: u64) -> Outcome {
    let Some(status) = end.status else {
        return Outcome::without_status(Reason::Lost, "its parent process was killed, so its exit is unknown");
    };
    let Cause { reason, message } = match (cause, status.signal()) {
        (Some(cause), _) => cause,
        _ if end.out_of_memory && !status.success() => Cause::new(
            Reason::Oom,
            match (end.own_limit_hit, memory_bytes) {
                (None, 0) => "killed because the machine ran out of memory".into(),
                (None, limit) => {
                    let peak = end.peak_bytes.map(|peak| format!(", and its peak was {}", Size(peak).rounded()));
                    format!(
                        "ran out of memory; its allocation's limit is {}{}",
                        Size(limit).rounded(),
                        peak.unwrap_or_default()
                    )
                }
                (Some(own), _) => format!("ran out of memory; its limit is {}", Size(own).rounded()),
            },
        ),
        (None, Some(signal)) => {
            let name = Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |name| name.to_string());
            Cause::new(Reason::Signaled, format!("killed by {name}"))
        }
        (None, None) => return Outcome::exited(status.code().expect("a process that no signal ended has a code")),
    };
    Outcome { reason, exit_code: status.code(), signal: status.signal(), message }
}
