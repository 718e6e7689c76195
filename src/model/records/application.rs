//! Applications, and arrays, which store a million tasks as one record and their results.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    AllocationPhase, AllocationRecord, AllocationSpec, ContainerPhase, ContainerRecord, Entry, IdSet, Owner, Receipt,
    Task,
};
use crate::model::{
    AllocationId, Application, ApplicationId, ApplicationState, ArraySpec, Constraints, Counts, Failure, FileSpec,
    Moment, Name, Now, Outcome, Reason, RunId, ShownApplicationId, Text, Timestamp, is_default,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApplicationRecord {
    pub id: ApplicationId,
    pub name: Option<Name>,
    pub owner: Owner,
    pub tags: Vec<String>,
    pub constraints: Constraints,
    pub files: Vec<FileSpec>,
    /// It stays live with no unfinished allocation, until it is stopped.
    pub open: bool,
    pub stopping: bool,
    pub counts: Counts,
    /// There is one for as long as any member counts as failed or stopped.
    pub first_failure: Option<Failure>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u64,
    /// Every member's id is in here, and so may others' be.
    pub span: Range<u64>,
    pub submitted: Timestamp,
    /// When it last had nothing unfinished.
    pub settled: Option<Timestamp>,
    /// Of the requests that made it or added to it, the latest.
    pub receipts: Vec<Receipt>,
}

impl ApplicationRecord {
    pub fn new(id: ApplicationId, owner: Owner, submitted: Timestamp) -> Self {
        Self {
            id,
            name: None,
            owner,
            tags: Vec::new(),
            constraints: Constraints::default(),
            files: Vec::new(),
            open: false,
            stopping: false,
            counts: Counts::default(),
            first_failure: None,
            retries: 0,
            span: id.0..id.0,
            submitted,
            settled: Some(submitted),
            receipts: Vec::new(),
        }
    }

    /// The application of a lone request, which is never stored.
    pub fn implicit(record: &AllocationRecord) -> Self {
        let spec = &record.spec;
        let mut application = Self::new(record.application, spec.owner.clone(), record.submitted.wall);
        (application.tags, application.constraints) = (spec.tags.clone(), spec.constraints.clone());
        application.stopping = matches!(record.phase, AllocationPhase::Releasing(_));
        application.admit(record.id.alone());
        application.moved(record.id, 1, Tally::Queued, record.into(), record.ended.unwrap_or_default());
        application
    }

    /// A stored application's number is its own, and comes before those of all its members.
    pub fn is_implicit(&self) -> bool {
        self.counts.total == 1 && self.span == (self.id.0..self.id.0 + 1)
    }

    /// Whether it has been retried since it was `earlier`. An implicit one is submitted anew.
    pub fn was_retried_since(&self, earlier: &Self) -> bool {
        (self.retries, self.submitted) != (earlier.retries, earlier.submitted)
    }

    pub fn state(&self) -> ApplicationState {
        match (self.counts.queued + self.counts.running > 0, self.stopping, self.open) {
            (true, true, _) => ApplicationState::Stopping,
            (true, false, _) => ApplicationState::Active,
            (false, false, true) => ApplicationState::Idle,
            (false, ..) => ApplicationState::Finished,
        }
    }

    /// Counts new members as queued.
    pub fn admit(&mut self, ids: Range<u64>) {
        self.span = self.span.start.min(ids.start)..self.span.end.max(ids.end);
        self.counts.total += ids.end - ids.start;
        self.counts.queued += ids.end - ids.start;
        self.settled = None;
    }

    /// Counts `count` members, of which `id` is the lowest, as having moved.
    pub fn moved(&mut self, id: AllocationId, count: u64, from: Tally, to: Tally, at: Timestamp) {
        let before = from.counter(&mut self.counts);
        *before = before.saturating_sub(count);
        *to.counter(&mut self.counts) += count;
        self.first_failure.take_if(|_| self.counts.failed + self.counts.stopped == 0);
        if let Tally::Ended(outcome) = to
            && !outcome.succeeded()
            && self.first_failure.as_ref().is_none_or(|failure| id <= failure.allocation)
        {
            self.first_failure = Some(Failure { allocation: id, outcome: outcome.clone() });
        }
        self.settled = (self.counts.queued + self.counts.running == 0).then_some(at);
    }
}

impl From<ApplicationRecord> for Application {
    fn from(record: ApplicationRecord) -> Self {
        Self {
            id: ShownApplicationId::Own(record.id),
            state: record.state(),
            ended_at: record.settled.filter(|_| record.state() == ApplicationState::Finished),
            name: record.name,
            owner: record.owner.name,
            tags: record.tags,
            constraints: record.constraints,
            counts: record.counts,
            ready: record.counts.queued + record.counts.running == 0,
            waiting: None,
            first_failure: record.first_failure,
            submitted_at: record.submitted,
        }
    }
}

/// Which of an application's counts an allocation belongs to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tally<'a> {
    Queued,
    Running,
    Ended(&'a Outcome),
}

impl<'a> From<&'a AllocationRecord> for Tally<'a> {
    fn from(record: &'a AllocationRecord) -> Self {
        (&record.phase).into()
    }
}

impl<'a> From<&'a AllocationPhase> for Tally<'a> {
    fn from(phase: &'a AllocationPhase) -> Self {
        match phase {
            AllocationPhase::Queued => Self::Queued,
            AllocationPhase::Released(outcome) => Self::Ended(outcome),
            _ => Self::Running,
        }
    }
}

impl Tally<'_> {
    fn counter(self, counts: &mut Counts) -> &mut u64 {
        match self {
            Self::Queued => &mut counts.queued,
            Self::Running => &mut counts.running,
            Self::Ended(outcome) if outcome.succeeded() => &mut counts.succeeded,
            Self::Ended(outcome) if outcome.reason == Reason::Stopped => &mut counts.stopped,
            Self::Ended(_) => &mut counts.failed,
        }
    }
}

/// The part of an array that never changes. Its tasks have consecutive ids.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ArrayPlan {
    pub first: AllocationId,
    pub application: ApplicationId,
    pub indices: ArraySpec,
    pub spec: Arc<AllocationSpec>,
    pub containers: Vec<ContainerRecord>,
    pub submitted: Now,
    pub has_items: bool,
    /// Tasks whose results are stored together.
    pub results_per_key: u64,
}

/// A task is in exactly one place: waiting or dropped here, a live record, or a [`TaskResult`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ArrayProgress {
    pub waiting: IdSet,
    /// Tasks that were ended while they waited.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dropped: Vec<(IdSet, Outcome, Timestamp)>,
    pub unfinished: u64,
    /// Tasks that ended with anything but success.
    pub failed: u64,
    /// When it was last retried: the first run since, and the time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retried: Option<(RunId, Moment)>,
    /// What it was to run after has happened, and is not tested again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dependencies_met: bool,
    pub settled: Option<Timestamp>,
}

/// When a task was granted, how many microseconds it held its grant, and its outcome unless that was exit 0.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskResult(u64, u64, Option<Outcome>);

impl TaskResult {
    pub fn of(record: &AllocationRecord) -> Self {
        let ended = record.ended.unwrap_or_default().0;
        let granted = record.granted.map_or(0, |granted| granted.wall.0);
        Self(granted, ended.saturating_sub(granted), record.outcome().filter(|outcome| !outcome.succeeded()).cloned())
    }

    pub fn never_granted(outcome: Outcome, at: Timestamp) -> Self {
        Self(0, at.0, Some(outcome))
    }

    pub fn failure(&self) -> Option<&Outcome> {
        self.2.as_ref()
    }
}

impl ArrayPlan {
    /// The store's cache keeps 256 pages of up to 16 keys however large they are, so this bounds the memory of a long array.
    pub const RESULTS_PER_KEY: u64 = 16;

    pub fn ids(&self) -> Range<u64> {
        self.first.0..self.first.0 + self.indices.count()
    }

    /// A task as it is while it waits.
    pub fn task(&self, id: AllocationId, item: Option<Text>) -> Entry {
        let mut allocation = AllocationRecord::new(id, self.application, self.spec.clone(), self.submitted);
        allocation.task = Some(Task { array: self.first, index: self.indices.index(id.0 - self.first.0), item });
        Entry { allocation, containers: self.containers.clone() }
    }

    pub fn finished_task(&self, id: AllocationId, item: Option<Text>, result: TaskResult) -> Entry {
        let TaskResult(granted, held, outcome) = result;
        let (outcome, ended) = (outcome.unwrap_or_else(|| Outcome::exited(0)), Some(Timestamp(granted + held)));
        let started = (granted > 0).then_some(Now { moment: Moment::default(), wall: Timestamp(granted) });
        let mut entry = self.task(id, item);
        for container in &mut entry.containers {
            (container.started, container.ended, container.attempts) = (started, ended, started.is_some().into());
            container.phase = ContainerPhase::Finished(outcome.clone());
        }
        (entry.allocation.granted, entry.allocation.ended) = (started, ended);
        entry.allocation.phase = AllocationPhase::Released(outcome);
        entry
    }

    /// Whether its [`TaskResult`] tells all there is to know about a finished task.
    pub fn is_plain(&self, entry: &Entry) -> bool {
        let (record, [container], [planned]) = (&entry.allocation, &entry.containers[..], &self.containers[..]) else {
            return false;
        };
        (record.spec == self.spec && record.devices.is_empty() && record.stopped_by.is_none())
            && (container.spec == planned.spec && container.previous.is_none())
    }
}
