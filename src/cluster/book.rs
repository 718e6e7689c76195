//! Where each task stands. A master and a later reader get the same book from the same entries. Pure.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    Attempt, Details, HostUse, Status, StopOrder,
    spec::{Awaited, Spec},
};
use crate::model::{
    self, AllocationId, Application, ApplicationState, Counts, Name, Outcome, Reason, ShownApplicationId, Timestamp,
    Waiting,
    records::{ApplicationRecord, Dependency, IdSet, Owner, Standing, Tally},
    yarn_ids::{ApplicationId, ContainerId},
};

/// A line of the results.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// Only for a task that runs for more than a moment.
    Began(u64, Attempt),
    Ended(u64, Attempt),
    /// The task waits again.
    Lost(u64, Attempt),
    /// Tasks of one member that ended while they waited.
    Dropped {
        tasks: IdSet,
        outcome: Outcome,
        at: Timestamp,
    },
    /// What this member was to run after has happened.
    Met(usize),
    Stopping(StopOrder),
    /// Where the worker in a stock node's container listens.
    Worker {
        container: ContainerId,
        host: String,
        port: u16,
    },
}

#[derive(Default)]
struct Progress {
    waiting: IdSet,
    /// Those that wait, and those that are set aside.
    queued: u64,
    set_aside: u64,
    running: u64,
    failed: u64,
    met: bool,
    /// Of its last task to end.
    outcome: Option<Outcome>,
    /// While something waits for it: the containers that have become ready, or have ended with this outcome.
    containers: BTreeMap<Name, Option<Outcome>>,
    dependants: BTreeSet<usize>,
}

pub struct Book {
    pub spec: Arc<Spec>,
    record: ApplicationRecord,
    members: Vec<Progress>,
    /// Members with a task that may start.
    startable: BTreeSet<usize>,
    /// Members whose waiting tasks need another look.
    unsettled: BTreeSet<usize>,
    /// The other applications that it waits for, once they have ended.
    others: HashMap<ApplicationId, Counts>,
    running: HashMap<u64, Attempt>,
    losses: HashMap<u64, u32>,
    lost_attempts: u64,
    hosts: BTreeMap<String, HostUse>,
    pub workers: HashMap<ContainerId, u16>,
    pub stopping: Option<StopOrder>,
}

impl Book {
    pub fn new(spec: Arc<Spec>) -> Self {
        let owner = Owner { name: spec.owner.clone(), uid: 0 };
        let mut record = ApplicationRecord::new(model::ApplicationId(0), owner, spec.submitted);
        (record.name, record.tags, record.constraints) =
            (spec.name.clone(), spec.tags.clone(), spec.constraints.clone());
        record.admit(1..spec.task_count() + 1);
        let waiting = |tasks: Range<u64>| Progress {
            queued: tasks.end - tasks.start,
            waiting: [tasks].into_iter().collect(),
            ..Progress::default()
        };
        let mut members: Vec<_> = spec.members.iter().map(|member| waiting(member.tasks())).collect();
        for (index, member) in spec.members.iter().enumerate() {
            members[index].met = member.after.is_empty();
            member.after.iter().filter_map(|each| each.target.member()).for_each(|target| {
                members[target].dependants.insert(index);
            });
        }
        let (startable, others, running, losses, hosts, workers) = Default::default();
        let unsettled = (0..members.len()).collect();
        let mut book = Self {
            spec: spec.clone(),
            record,
            members,
            startable,
            unsettled,
            others,
            running,
            losses,
            lost_attempts: 0,
            hosts,
            workers,
            stopping: None,
        };
        for task in spec.retried.iter().flat_map(|(_, tasks)| tasks.ranges()).flatten() {
            if let Some(index) = spec.member_of(task).filter(|index| book.members[*index].waiting.remove(task)) {
                book.count(index, task, 1, Tally::Queued, Tally::Ended(&Outcome::exited(0)), spec.submitted);
            }
        }
        (0..book.members.len()).for_each(|index| book.review(index));
        book
    }

    /// An entry about a task that has ended changes nothing.
    pub fn apply(&mut self, entry: &Entry) {
        match entry {
            Entry::Began(task, attempt) => _ = self.claim(*task, &attempt.host, attempt.started_at),
            Entry::Ended(task, attempt) => {
                let outcome = attempt.outcome.clone().unwrap_or_else(|| Outcome::exited(0));
                if let Some(index) = self.leave(*task, attempt, Tally::Ended(&outcome)) {
                    self.host(&attempt.host).ended += 1;
                    self.losses.remove(task);
                    self.review(index);
                }
            }
            Entry::Lost(task, attempt) => {
                if let Some(index) = self.leave(*task, attempt, Tally::Queued) {
                    self.members[index].waiting.insert(*task..task + 1);
                    self.members[index].containers.clear();
                    self.unsettled.insert(index);
                    self.lost_attempts += 1;
                    if attempt.outcome.as_ref().is_none_or(|outcome| outcome.reason != Reason::Preempted) {
                        *self.losses.entry(*task).or_default() += 1;
                    }
                    self.review(index);
                }
            }
            Entry::Dropped { tasks, outcome, at } => {
                let Some(first) = tasks.ranges().next().map(|ids| ids.start) else { return };
                let Some(index) = self.spec.member_of(first) else { return };
                let progress = &mut self.members[index];
                progress.waiting = progress.waiting.ranges().flat_map(|ids| tasks.gaps(ids)).collect();
                let count = progress.queued - progress.set_aside - progress.waiting.count();
                self.count(index, first, count, Tally::Queued, Tally::Ended(outcome), *at);
                self.review(index);
            }
            Entry::Met(index) => {
                if let Some(progress) = self.members.get_mut(*index) {
                    progress.met = true;
                    self.review(*index);
                }
            }
            Entry::Stopping(order) => {
                (self.stopping, self.record.stopping) = (Some(order.clone()), true);
                self.unsettled.extend(0..self.members.len());
                self.startable.clear();
            }
            Entry::Worker { container, host, port } => {
                self.workers.insert(*container, *port);
                self.host(host).stock = true;
            }
        }
    }

    fn host(&mut self, name: &str) -> &mut HostUse {
        self.hosts.entry(name.into()).or_default()
    }

    fn count(&mut self, index: usize, first: u64, count: u64, from: Tally, to: Tally, at: Timestamp) {
        self.record.moved(AllocationId(first), count, from, to, at);
        let progress = &mut self.members[index];
        *if from == Tally::Queued { &mut progress.queued } else { &mut progress.running } -= count;
        match to {
            Tally::Queued => progress.queued += count,
            Tally::Running => progress.running += count,
            Tally::Ended(outcome) => {
                progress.failed += if outcome.succeeded() { 0 } else { count };
                if progress.queued + progress.running == 0 {
                    progress.outcome = Some(outcome.clone());
                    self.unsettled.extend(&progress.dependants);
                }
            }
        }
    }

    fn review(&mut self, index: usize) {
        if self.may_start(index) > 0 {
            self.startable.insert(index);
        } else {
            self.startable.remove(&index);
        }
    }

    /// Counts a waiting task as running, and says whether it was waiting.
    pub fn claim(&mut self, task: u64, host: &str, started_at: Timestamp) -> bool {
        let member = self.spec.member_of(task).filter(|index| self.members[*index].waiting.remove(task));
        let Some(index) = member else { return false };
        self.running
            .insert(task, Attempt { host: host.into(), started_at, ended_at: None, restarts: 0, outcome: None });
        self.host(host).running += 1;
        self.members[index].met = true;
        self.count(index, task, 1, Tally::Queued, Tally::Running, started_at);
        self.review(index);
        true
    }

    /// Ends an attempt, whose beginning may not be on record. Gives the task's member.
    fn leave(&mut self, task: u64, attempt: &Attempt, to: Tally) -> Option<usize> {
        self.claim(task, &attempt.host, attempt.started_at);
        let (began, index) = self.running.remove(&task).zip(self.spec.member_of(task))?;
        self.host(&began.host).running -= 1;
        self.count(index, task, 1, Tally::Running, to, attempt.ended_at.unwrap_or_default());
        Some(index)
    }

    /// How many of a member's tasks could start now, given the room.
    pub fn may_start(&self, index: usize) -> u64 {
        let (progress, at_once) = (&self.members[index], self.spec.members[index].at_once);
        let allowed = at_once.map_or(u64::MAX, |most| u64::from(most).saturating_sub(progress.running));
        if progress.met && self.stopping.is_none() { (progress.queued - progress.set_aside).min(allowed) } else { 0 }
    }

    /// Keeps up to `most` of a member's waiting tasks from being started, until they are put back.
    pub fn set_aside(&mut self, index: usize, most: u64) -> Range<u64> {
        let progress = &mut self.members[index];
        let tasks = progress
            .waiting
            .ranges()
            .next()
            .filter(|_| self.stopping.is_none())
            .map_or(0..0, |ids| ids.start..ids.end.min(ids.start + most));
        progress.set_aside += tasks.clone().filter(|task| progress.waiting.remove(*task)).count() as u64;
        self.review(index);
        tasks
    }

    pub fn queued(&self, index: usize) -> u64 {
        self.members[index].queued
    }

    pub fn put_back(&mut self, tasks: Range<u64>) {
        let Some(index) = self.spec.member_of(tasks.start).filter(|_| !tasks.is_empty()) else { return };
        self.members[index].set_aside -= tasks.end - tasks.start;
        self.members[index].waiting.insert(tasks);
        self.unsettled.insert(index);
        self.review(index);
    }

    pub fn startable(&self) -> impl Iterator<Item = usize> + '_ {
        self.startable.iter().copied()
    }

    pub fn next_task(&self, index: usize) -> Option<u64> {
        self.members[index].waiting.ranges().next().map(|ids| ids.start).filter(|_| self.may_start(index) > 0)
    }

    pub fn running(&self) -> &HashMap<u64, Attempt> {
        &self.running
    }

    /// How often a task has been lost, preemptions and moves apart.
    pub fn losses(&self, task: u64) -> u32 {
        self.losses.get(&task).copied().unwrap_or(0)
    }

    pub fn has_ended(&self) -> bool {
        self.record.state() == ApplicationState::Finished
    }

    pub fn counts(&self) -> Counts {
        self.record.counts
    }

    /// With no outcome, it has become ready.
    pub fn container_changed(&mut self, index: usize, name: Name, outcome: Option<Outcome>) {
        let known = self.members[index].containers.entry(name).or_default();
        *known = outcome.or(known.take());
        self.unsettled.extend(&self.members[index].dependants);
    }

    pub fn other_ended(&mut self, id: ApplicationId, counts: Counts) {
        self.others.insert(id, counts);
        self.unsettled.extend(0..self.members.len());
    }

    fn standing(&self, Dependency { target, milestone, .. }: &Dependency<Awaited>) -> Standing {
        let progress = match target {
            Awaited::Application(id) => {
                return self.others.get(id).and_then(|counts| milestone.by_counts(0, counts.failed + counts.stopped));
            }
            Awaited::Member(index) | Awaited::Container(index, _) => &self.members[*index],
        };
        match target {
            Awaited::Member(index) if self.spec.members[*index].indices.is_some() => {
                milestone.by_counts(progress.queued + progress.running, progress.failed)
            }
            Awaited::Container(_, name) => {
                let own = progress.containers.get(name);
                milestone.by_outcome(own.and_then(Option::as_ref).or(progress.outcome.as_ref()), own.is_some())
            }
            _ => {
                let ready =
                    progress.containers.values().filter(|own| own.as_ref().is_none_or(Outcome::succeeded)).count();
                let all = target.member().map(|index| self.spec.members[index].containers.len());
                milestone.by_outcome(progress.outcome.as_ref(), Some(ready) == all)
            }
        }
    }

    pub fn stopped(&self) -> Option<Outcome> {
        self.stopping.as_ref().map(|order| Outcome::without_status(Reason::Stopped, format!("stopped by {}", order.by)))
    }

    /// The entry that ends all of a member's waiting tasks.
    pub fn dropping(&self, index: usize, outcome: Outcome, at: Timestamp) -> Entry {
        Entry::Dropped { tasks: self.members[index].waiting.clone(), outcome, at }
    }

    /// The next entry that dependencies or a stop call for. Apply it before asking again.
    pub fn next_due(&mut self, now: Timestamp) -> Option<Entry> {
        while let Some(index) = self.unsettled.pop_first() {
            let (progress, after) = (&self.members[index], &self.spec.members[index].after);
            if progress.waiting.is_empty() || (progress.met && self.stopping.is_none()) {
                continue;
            }
            let failed = |each: &Dependency<Awaited>| {
                let why = self.standing(each)?.err()?;
                Some(Outcome::without_status(Reason::DependencyFailed, each.failure(&why)))
            };
            if let Some(outcome) = self.stopped().or_else(|| after.iter().find_map(failed)) {
                return Some(self.dropping(index, outcome, now));
            }
            if after.iter().all(|each| self.standing(each).is_some()) {
                return Some(Entry::Met(index));
            }
        }
        None
    }

    /// Ends all that is unfinished, for a reader of an application whose master never did.
    pub fn abandon(&mut self, outcome: &Outcome, at: Timestamp) {
        for (task, began) in self.running.clone() {
            self.apply(&Entry::Ended(task, Attempt { ended_at: Some(at), outcome: Some(outcome.clone()), ..began }));
        }
        (0..self.members.len()).for_each(|index| self.apply(&self.dropping(index, outcome.clone(), at)));
    }

    pub fn status(&self) -> Status {
        let held =
            self.members.iter().zip(&self.spec.members).filter(|(progress, _)| !progress.met && progress.queued > 0);
        let unmet = held.flat_map(|(_, member)| &member.after).find(|each| self.standing(each).is_none());
        Status {
            application: Application {
                id: ShownApplicationId::Yarn(self.spec.id),
                waiting: unmet.map(|each| Waiting { reason: each.to_string(), estimated_wait_seconds: None }),
                ..self.record.clone().into()
            },
            cluster: Details {
                queue: self.spec.queue.clone(),
                directory: self.spec.directory.clone(),
                retry_of: self.spec.retried.as_ref().map(|(id, _)| *id),
                lost_attempts: self.lost_attempts,
                hosts: self.hosts.clone(),
                ..Details::default()
            },
        }
    }
}
