//! A container's lifecycle.
//!
//! ```text
//! pending ─► localizing ─► starting ─► running ─► stopping ─► finished
//!    ▲                                    │           │
//!    ├───────────── backoff ◄─────────────┘           │    by its restart policy
//!    └────────────────────────────────────────────────┘    restart, replace, rollback
//! ```
//!
//! A process-less container skips `starting`. Any phase without a process can finish at once.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{ContainerSpec, Home, Receipt, Refit, Trial};
use crate::model::{
    Cause, ContainerState, FileSpec, Moment, Name, Now, Outcome, Reason, Restart, RunId, Timestamp, is_default,
};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const RESTART_WINDOW: Duration = Duration::from_secs(60);
const FAILURE_LIMIT: u32 = 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ContainerPhase {
    /// Waits for its allocation and its dependencies.
    Pending,
    Localizing,
    /// Its run is with the keeper, or about to be.
    Starting,
    Running {
        pid: Option<u32>,
        ready: bool,
    },
    Backoff {
        until: Moment,
    },
    Stopping {
        pid: Option<u32>,
        stop: Stop,
    },
    Finished(Outcome),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub cause: Cause,
    pub kill_at: Moment,
    pub then: Then,
}

/// What follows a stop. When two stops meet, the later variant wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Then {
    FollowPolicy,
    StartAgain,
    Finish,
}

/// Why a finished container is to run again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Revival {
    Restart,
    Requeue,
    Retry,
}

/// What becomes of the files that an earlier run left in a container's directory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leftovers {
    Kept,
    Replaced,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ContainerRecord {
    pub name: Name,
    /// Its place among its allocation's containers.
    pub number: u64,
    pub spec: Arc<ContainerSpec>,
    pub phase: ContainerPhase,
    /// The latest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub run: RunId,
    /// Runs begun, requeues included.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarts: u32,
    /// Restarts since an attempt last outlived the restart window.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_a_row: u32,
    /// Its dependencies were met and its files are in place.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prepared: bool,
    /// Set from its revival until it is prepared again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub leftovers: Option<Leftovers>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub trial: Option<Trial>,
    /// Set before a change of files could move it to another directory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub home: Option<Home>,
    /// In order. It does not start until all are done.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refits: Vec<Refit>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub started: Option<Now>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub previous: Option<Outcome>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub receipt: Option<Receipt>,
}

#[derive(Debug, Clone)]
pub enum ContainerEvent {
    Localize,
    /// Its allocation's files are in place. Its own, if it has any, are still to come.
    Localized,
    Prepared,
    Launch(RunId),
    Started {
        pid: u32,
        at: Now,
    },
    /// It had already ended when its start became known.
    Ran(Now),
    Ready,
    /// The attempt is over, and its whole tree is gone.
    Ended {
        outcome: Outcome,
        at: Now,
    },
    BackoffOver,
    Stop(Stop),
    /// Takes effect at the next start.
    Replace {
        spec: Arc<ContainerSpec>,
        /// Those of the spec that are new.
        files: Vec<FileSpec>,
        commit_when_ready: bool,
    },
    Refitted(Refit),
    Commit,
    /// Takes effect at the next start.
    RollBack,
    Revive(Revival),
}

impl ContainerRecord {
    pub fn new(name: Name, number: u64, spec: Arc<ContainerSpec>) -> Self {
        Self {
            name,
            number,
            spec,
            phase: ContainerPhase::Pending,
            run: RunId::default(),
            attempts: 0,
            restarts: 0,
            in_a_row: 0,
            prepared: false,
            leftovers: None,
            trial: None,
            home: None,
            refits: Vec::new(),
            started: None,
            ended: None,
            previous: None,
            receipt: None,
        }
    }

    pub fn state(&self) -> ContainerState {
        match self.phase {
            ContainerPhase::Pending | ContainerPhase::Starting => ContainerState::Pending,
            ContainerPhase::Localizing => ContainerState::Localizing,
            ContainerPhase::Running { .. } => ContainerState::Running,
            ContainerPhase::Backoff { .. } => ContainerState::Backoff,
            ContainerPhase::Stopping { .. } => ContainerState::Stopping,
            ContainerPhase::Finished(_) => ContainerState::Finished,
        }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        match &self.phase {
            ContainerPhase::Finished(outcome) => Some(outcome),
            _ => None,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.outcome().is_some()
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.phase, ContainerPhase::Running { ready: true, .. })
    }

    pub fn pid(&self) -> Option<u32> {
        match self.phase {
            ContainerPhase::Running { pid, .. } | ContainerPhase::Stopping { pid, .. } => pid,
            _ => None,
        }
    }

    /// Whether an attempt is under way: a process may exist, or a process-less grant is in use.
    pub fn is_underway(&self) -> bool {
        matches!(
            self.phase,
            ContainerPhase::Starting | ContainerPhase::Running { .. } | ContainerPhase::Stopping { .. }
        )
    }

    /// An event that makes no sense in the present phase changes nothing.
    pub fn apply(&mut self, event: ContainerEvent, now: Now) {
        use {ContainerEvent as Event, ContainerPhase as Phase};
        match (&mut self.phase, event) {
            (Phase::Pending, Event::Localize) => self.phase = Phase::Localizing,
            (Phase::Localizing, Event::Localized) => self.phase = Phase::Pending,
            (Phase::Pending | Phase::Localizing, Event::Prepared) => {
                (self.prepared, self.leftovers) = (true, None);
                self.phase = Phase::Pending;
            }
            (Phase::Pending, Event::Launch(run)) => {
                self.attempts += 1;
                self.started = None;
                if self.spec.is_process_less() {
                    self.begin(None, now);
                } else {
                    self.run = run;
                    self.phase = Phase::Starting;
                }
            }
            (Phase::Starting, Event::Started { pid, at }) => self.begin(Some(pid), at),
            (Phase::Stopping { pid: known, .. }, Event::Started { pid, at }) => {
                *known = Some(pid);
                self.started = Some(at);
            }
            (Phase::Starting | Phase::Stopping { .. }, Event::Ran(at)) => self.started = Some(at),
            (Phase::Running { ready, .. }, Event::Ready) => {
                *ready = true;
                if self.trial.as_ref().is_some_and(|trial| trial.commit_when_ready) {
                    self.commit();
                }
            }
            (Phase::Backoff { .. }, Event::BackoffOver) => self.phase = Phase::Pending,
            (Phase::Finished(outcome), Event::Revive(why)) => {
                self.previous = Some(outcome.clone());
                self.restarts += u32::from(why == Revival::Restart);
                let kept = why != Revival::Retry && (self.prepared || self.leftovers == Some(Leftovers::Kept));
                self.leftovers = Some(if kept { Leftovers::Kept } else { Leftovers::Replaced });
                (self.in_a_row, self.prepared, self.started, self.ended) = (0, false, None, None);
                self.phase = Phase::Pending;
            }
            // Its allocation's requeue would have run it again.
            (Phase::Finished(outcome), Event::Stop(Stop { cause, then: Then::Finish, .. }))
                if outcome.reason == Reason::Preempted =>
            {
                (outcome.reason, outcome.message) = (cause.reason, cause.message);
            }
            (Phase::Finished(_), _) => {}
            (_, Event::Ended { outcome, at }) => self.end(outcome, at),
            (_, Event::Stop(stop)) => self.stop(stop, now),
            (_, Event::Replace { spec, files, commit_when_ready }) => self.replace(spec, files, commit_when_ready),
            (_, Event::Refitted(done)) if self.refits.first() == Some(&done) => _ = self.refits.remove(0),
            (_, Event::Commit) => self.commit(),
            (_, Event::RollBack) => self.roll_back(),
            _ => {}
        }
    }

    fn begin(&mut self, pid: Option<u32>, at: Now) {
        self.started = Some(at);
        self.phase = ContainerPhase::Running { pid, ready: false };
        if self.spec.request.readiness.is_none() {
            self.apply(ContainerEvent::Ready, at);
        }
    }

    fn stop(&mut self, stop: Stop, now: Now) {
        if let ContainerPhase::Stopping { stop: earlier, .. } = &mut self.phase {
            earlier.kill_at = earlier.kill_at.min(stop.kill_at);
            // A preempted process is run again, unless it was also stopped for good.
            let cancels_requeue =
                earlier.cause.reason == Reason::Preempted && stop.then == Then::Finish && !self.spec.is_process_less();
            if stop.then > earlier.then || cancels_requeue {
                (earlier.cause, earlier.then) = (stop.cause, stop.then);
            }
        } else if self.is_underway() {
            self.phase = ContainerPhase::Stopping { pid: self.pid(), stop };
        } else if stop.then == Then::Finish {
            self.finish(stop.cause.into(), now);
        } else {
            self.in_a_row = 0;
            self.phase = ContainerPhase::Pending;
        }
    }

    fn end(&mut self, mut outcome: Outcome, at: Now) {
        let mut then = Then::FollowPolicy;
        if let ContainerPhase::Stopping { stop, .. } = &self.phase {
            then = stop.then;
            // The keeper knows only the first of several stops.
            if matches!(outcome.reason, Reason::Stopped | Reason::Preempted) && outcome.reason != stop.cause.reason {
                (outcome.reason, outcome.message) = (stop.cause.reason, stop.cause.message.clone());
            }
        }
        let cut_short = matches!(outcome.reason, Reason::Stopped | Reason::Preempted | Reason::Expired);
        self.phase = match then {
            Then::StartAgain => {
                self.in_a_row = 0;
                ContainerPhase::Pending
            }
            Then::Finish => return self.finish(outcome, at),
            Then::FollowPolicy if cut_short => return self.finish(outcome, at),
            Then::FollowPolicy if self.trial.is_some() && !outcome.succeeded() => {
                self.roll_back();
                ContainerPhase::Pending
            }
            Then::FollowPolicy => match self.backoff(&outcome, at) {
                Some(wait) => ContainerPhase::Backoff { until: at.moment + wait },
                None => return self.finish(outcome, at),
            },
        };
        self.restarts += 1;
        self.previous = Some(outcome);
    }

    fn finish(&mut self, outcome: Outcome, at: Now) {
        self.ended = Some(at.wall);
        self.phase = ContainerPhase::Finished(outcome);
    }

    /// How long the restart policy waits after this outcome, if it restarts at all.
    fn backoff(&mut self, outcome: &Outcome, at: Now) -> Option<Duration> {
        let request = &self.spec.request;
        // What has never started has a fault in its request, which waiting will not mend.
        let hopeless = outcome.reason == Reason::DependencyFailed
            || (outcome.reason == Reason::FailedToStart && self.attempts <= 1);
        let listed = request.restart_on.is_empty()
            || outcome
                .exit_code
                .or(outcome.signal.map(|signal| 128 + signal))
                .is_some_and(|code| request.restart_on.contains(&code));
        let limit = match request.restart {
            _ if hopeless => return None,
            Restart::OnFailure if listed && !outcome.succeeded() => request.restart_limit.unwrap_or(FAILURE_LIMIT),
            Restart::Always => request.restart_limit.unwrap_or(u32::MAX),
            Restart::Never | Restart::OnFailure => return None,
        };
        let window = request.restart_window.map_or(RESTART_WINDOW, |span| span.0);
        if self.is_underway() && self.started.is_some_and(|started| at.moment.since(started.moment) >= window) {
            self.in_a_row = 0;
        }
        if self.in_a_row >= limit {
            return None;
        }
        let first = request.restart_backoff.map_or(FIRST_BACKOFF, |span| span.0);
        let wait = first
            .saturating_mul(2_u32.saturating_pow(self.in_a_row))
            .min(request.restart_backoff_max.map_or(LONGEST_BACKOFF, |span| span.0).max(first));
        self.in_a_row += 1;
        Some(wait)
    }
}
