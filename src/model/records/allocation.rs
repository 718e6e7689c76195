//! An allocation's lifecycle.
//!
//! ```text
//! queued ─► active ◄─► paused
//!  ▲ │        │          │
//!  │ │        ▼          │
//!  └─┼─── releasing ◄────┘       a preempted one may be queued again
//!    ▼        │
//! released ◄──┘
//! ```

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{AllocationSpec, ContainerRecord, ContainerSpec, Home, Receipt, Stop, Then};
use crate::model::{
    AllocationId, AllocationState, ApplicationId, Cause, ContainerId, Devices, Layout, Moment, Name, Now, OnPreempt,
    Outcome, Reason, ShownId, Text, Timestamp, is_default,
};

/// How long the owner of a process-less container gets to let go of what is taken from it.
const LETTING_GO: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AllocationPhase {
    Queued,
    Active,
    Paused { by_preemption: bool },
    Releasing(Cause),
    Released(Outcome),
}

/// An end that comes from outside.
#[derive(Debug, Clone, PartialEq)]
pub struct Ending {
    pub cause: Cause,
    /// Who asked for it.
    pub by: Option<String>,
    /// In place of each container's own stop grace.
    pub grace: Option<Duration>,
    /// Its owner did not ask for this, and may still be using a process-less grant.
    pub taken: bool,
}

impl Ending {
    /// An end that the owner asked for, or can't object to.
    pub fn given(reason: Reason, message: impl Into<String>) -> Self {
        Self { cause: Cause::new(reason, message), by: None, grace: None, taken: false }
    }

    pub fn taken(reason: Reason, message: impl Into<String>) -> Self {
        Self { taken: true, ..Self::given(reason, message) }
    }

    pub fn by(self, who: impl Into<String>) -> Self {
        Self { by: Some(who.into()), ..self }
    }

    /// What this means for one container.
    pub fn stop(&self, spec: &ContainerSpec, stop_grace: Duration, now: Moment) -> Stop {
        let grace = match (spec.is_process_less(), self.taken) {
            (true, true) => LETTING_GO,
            (true, false) => Duration::ZERO,
            (false, _) => self.grace.or(spec.request.stop_grace.map(|span| span.0)).unwrap_or(stop_grace),
        };
        Stop { cause: self.cause.clone(), kill_at: now + grace, then: Then::Finish }
    }
}

/// An allocation's place in an array.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    /// The id of the array's first task.
    pub array: AllocationId,
    pub index: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub item: Option<Text>,
}

/// An allocation that something other than this node granted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outside {
    pub id: String,
    /// The granter's own facts about it.
    pub note: serde_json::Value,
    /// Where all its containers start and its files go. The granter makes and removes it.
    pub work_dir: PathBuf,
    /// `ROOT/APPLICATION/CONTAINER`, where the container `main` writes its own logs.
    pub log_dir: Option<PathBuf>,
    /// False reserves its memory without limiting it.
    pub limit_memory: bool,
    /// Until the granter has acknowledged its end, it stays among the live records.
    pub acknowledged: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AllocationRecord {
    pub id: AllocationId,
    pub application: ApplicationId,
    pub spec: Arc<AllocationSpec>,
    pub phase: AllocationPhase,
    pub submitted: Now,
    #[serde(default, skip_serializing_if = "is_default")]
    pub granted: Option<Now>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub task: Option<Task>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub devices: Devices,
    /// What it was to run after has happened, and is not tested again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dependencies_met: bool,
    /// Its files are in place.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prepared: bool,
    /// They were in place before a requeue, so only those that are missing are placed again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keeps_files: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub requeues: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stopped_by: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub token: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub receipt: Option<Receipt>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub outside: Option<Box<Outside>>,
}

#[derive(Debug, Clone)]
pub enum AllocationEvent {
    Granted(Devices),
    Prepared,
    Pause {
        by_preemption: bool,
    },
    Resume {
        by_preemption: bool,
    },
    End(Ending),
    /// Its capacity is free again. See [`Entry::verdict`].
    Freed(Verdict),
    /// A released allocation is to run again.
    Retry,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Requeue,
    Release(Outcome),
}

impl AllocationRecord {
    pub fn new(id: AllocationId, application: ApplicationId, spec: Arc<AllocationSpec>, submitted: Now) -> Self {
        Self {
            id,
            application,
            spec,
            phase: AllocationPhase::Queued,
            submitted,
            granted: None,
            ended: None,
            task: None,
            devices: Devices::new(),
            dependencies_met: false,
            prepared: false,
            keeps_files: false,
            requeues: 0,
            stopped_by: None,
            token: None,
            receipt: None,
            outside: None,
        }
    }

    pub fn state(&self) -> AllocationState {
        match self.phase {
            AllocationPhase::Queued => AllocationState::Queued,
            AllocationPhase::Active => AllocationState::Active,
            AllocationPhase::Paused { .. } => AllocationState::Paused,
            AllocationPhase::Releasing(_) => AllocationState::Releasing,
            AllocationPhase::Released(_) => AllocationState::Released,
        }
    }

    /// Whether it holds resources.
    pub fn is_granted(&self) -> bool {
        !matches!(self.phase, AllocationPhase::Queued | AllocationPhase::Released(_))
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        match &self.phase {
            AllocationPhase::Released(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Its row in the queue, which the tasks of an array share.
    pub fn row(&self) -> AllocationId {
        self.task.as_ref().map_or(self.id, |task| task.array)
    }

    pub fn shown_id(&self) -> ShownId {
        self.outside.as_ref().and_then(|outside| outside.id.parse().ok()).unwrap_or(ShownId::Own(self.id))
    }

    /// The directory that its containers share.
    pub fn work_dir(&self, layout: &Layout) -> PathBuf {
        self.outside.as_ref().map_or_else(|| layout.allocation_work(self.id), |outside| outside.work_dir.clone())
    }

    /// When its time limit runs out.
    pub fn deadline(&self) -> Option<Moment> {
        Some(self.granted?.moment + self.spec.time_limit?.0)
    }

    /// An event that makes no sense in the present phase changes nothing.
    pub fn apply(&mut self, event: AllocationEvent, now: Now) {
        use {AllocationEvent as Event, AllocationPhase as Phase};
        match (&mut self.phase, event) {
            (Phase::Queued, Event::Granted(devices)) => {
                (self.devices, self.granted) = (devices, Some(now));
                self.prepared = self.spec.files.is_empty();
                self.phase = Phase::Active;
            }
            (Phase::Released(_), Event::Retry) => {
                (self.submitted, self.granted, self.ended, self.stopped_by) = (now, None, None, None);
                self.devices.clear();
                (self.dependencies_met, self.keeps_files) = (false, false);
                self.phase = Phase::Queued;
            }
            (Phase::Released(_), _) => {}
            (_, Event::Prepared) => self.prepared = true,
            (Phase::Active, Event::Pause { by_preemption }) => self.phase = Phase::Paused { by_preemption },
            // A person's pause outlasts the scheduler's, and neither undoes the other's.
            (Phase::Paused { by_preemption: was }, Event::Pause { by_preemption }) => *was &= by_preemption,
            (Phase::Paused { by_preemption: was }, Event::Resume { by_preemption }) if *was == by_preemption => {
                self.phase = Phase::Active;
            }
            (Phase::Releasing(earlier), Event::End(ending)) => {
                // Another end cancels the requeue that a preemption would have brought.
                if earlier.reason == Reason::Preempted && ending.taken {
                    *earlier = ending.cause;
                }
                self.stopped_by = self.stopped_by.take().or(ending.by);
            }
            (_, Event::End(ending)) => {
                self.stopped_by = ending.by;
                self.phase = Phase::Releasing(ending.cause);
            }
            (_, Event::Freed(Verdict::Requeue)) => {
                self.requeues += 1;
                self.keeps_files |= self.prepared;
                (self.granted, self.devices) = (None, Devices::new());
                self.phase = Phase::Queued;
            }
            (_, Event::Freed(Verdict::Release(outcome))) => {
                self.ended = Some(now.wall);
                self.phase = Phase::Released(outcome);
            }
            _ => {}
        }
    }
}

/// An allocation with its containers, oldest first.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub allocation: AllocationRecord,
    pub containers: Vec<ContainerRecord>,
}

impl Entry {
    pub fn container(&self, name: &Name) -> Option<&ContainerRecord> {
        self.containers.iter().rfind(|container| container.name == *name)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &ContainerRecord> {
        self.containers.iter().rev().filter(|container| !container.is_finished())
    }

    /// Whether any of it is used where Wharf can't see.
    pub fn is_process_less(&self) -> bool {
        self.unfinished().any(|container| container.spec.is_process_less())
    }

    /// Whether it could be stopped and run again without anyone noticing.
    pub fn is_requeueable(&self) -> bool {
        let lone = |container: &ContainerRecord| {
            let request = &container.spec.request;
            !container.spec.is_process_less() && request.attach.is_none() && !request.stdin && request.lease.is_none()
        };
        !self.allocation.spec.reusable && self.allocation.outside.is_none() && self.containers.iter().all(lone)
    }

    fn home(&self, container: &ContainerRecord) -> Home {
        let (record, request) = (&self.allocation, &container.spec.request);
        match container.home {
            Some(home) => home,
            None if request.scratch && request.cwd.is_some() && request.files.is_empty() => Home::Given,
            None if request.scratch => Home::Own,
            None if record.outside.is_some() => Home::Shared,
            None if !request.files.is_empty() => Home::Own,
            None if request.cwd.is_some() && record.spec.files.is_empty() => Home::Given,
            None => Home::Shared,
        }
    }

    /// The homes of the containers that are settled in one, but do not say so yet.
    pub fn unrecorded_homes(&self) -> Vec<(Name, Home)> {
        let settled = self.containers.iter().filter(|record| record.prepared && record.home.is_none());
        settled.map(|record| (record.name.clone(), self.home(record))).collect()
    }

    /// The private directory that a container starts in, unless it starts in its `cwd`.
    pub fn private_dir(&self, container: &ContainerRecord, layout: &Layout) -> Option<PathBuf> {
        let allocation = self.allocation.id;
        match self.home(container) {
            Home::Given => None,
            Home::Shared => Some(self.allocation.work_dir(layout)),
            Home::Own => Some(layout.container_work(&ContainerId { allocation, name: container.name.clone() })),
        }
    }

    /// Whether its containers may start now.
    pub fn may_launch(&self) -> bool {
        self.allocation.phase == AllocationPhase::Active && self.allocation.prepared
    }

    /// Whether every container is ready or has done its job.
    pub fn is_ready(&self) -> bool {
        let good =
            |container: &ContainerRecord| container.is_ready() || container.outcome().is_some_and(Outcome::succeeded);
        self.may_launch() && self.containers.iter().rev().all(good)
    }

    /// A container's outcome, unless a requeue is about to run it again.
    pub fn final_outcome<'a>(&self, container: &'a ContainerRecord) -> Option<&'a Outcome> {
        let requeues = || match self.allocation.phase {
            AllocationPhase::Releasing(_) => self.requeues_if_preempted(),
            _ => self.verdict() == Some(Verdict::Requeue),
        };
        container.outcome().filter(|outcome| outcome.reason != Reason::Preempted || !requeues())
    }

    fn requeues_if_preempted(&self) -> bool {
        let record = &self.allocation;
        let ended_otherwise = record.stopped_by.is_some()
            || matches!(&record.phase, AllocationPhase::Releasing(cause) if cause.reason != Reason::Preempted);
        !ended_otherwise && record.spec.on_preempt != OnPreempt::Kill && self.is_requeueable()
    }

    /// What becomes of it, once it has nothing left to hold resources for.
    pub fn verdict(&self) -> Option<Verdict> {
        let record = &self.allocation;
        let cause = match &record.phase {
            AllocationPhase::Releasing(cause) => Some(cause),
            AllocationPhase::Released(_) => return None,
            _ if record.spec.reusable || self.containers.is_empty() => return None,
            _ => None,
        };
        if self.unfinished().next().is_some() {
            return None;
        }
        if let Some(cause) = cause.filter(|_| record.spec.reusable || self.containers.is_empty()) {
            return Some(Verdict::Release(cause.clone().into()));
        }
        let outcomes = || self.containers.iter().filter_map(ContainerRecord::outcome);
        // Read from the outcomes, so that it holds when a crash lost the record of the preemption.
        if outcomes().any(|outcome| outcome.reason == Reason::Preempted) && self.requeues_if_preempted() {
            return Some(Verdict::Requeue);
        }
        outcomes().find(|outcome| !outcome.succeeded()).or(outcomes().next()).cloned().map(Verdict::Release)
    }
}
