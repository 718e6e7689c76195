//! The records in memory. Every change goes through here, so that it is saved, told and counted.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    Array, Signals, commit::Unsaved, counters::Counters, environments::Environments, events::Events, keys,
    marks::Marks, specs::Specs, watch::Watchers,
};
use crate::{
    model::{
        AllocationId, AllocationState, ApplicationId, ContainerId, Layout, LoadSample, Moment, Name, RunId, Usage,
        limits,
        records::{
            AllocationEvent, AllocationRecord, ApplicationRecord, ContainerEvent, ContainerRecord, Digest, Ending,
            Entry, IdSet, Tally,
        },
    },
    platform::clock,
};

/// Finished containers go this many at a time, since each turn moves all the others and wakes a thread.
const DROPPED_AT_ONCE: usize = 50;

/// What the store keeps about the node itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Meta {
    pub format: u32,
    pub boot: String,
    /// The daemon stopped launching before this was written, so the records miss no start.
    pub clean: bool,
    pub next_run: u64,
    /// Queued ids that may have started without their record saying so.
    pub marks: IdSet,
    pub draining: bool,
    pub drain_deadline: Option<Moment>,
}

pub(super) struct Slot {
    /// Boxed, since ids that only rise leave the map's nodes half empty.
    pub entry: Box<Entry>,
    /// The store has it, or is about to, under its live keys.
    pub stored: bool,
    /// It was granted with no mark on disk, so the grant must be saved before anything starts.
    pub awaits_sync: bool,
}

pub struct State {
    pub(super) layout: Layout,
    pub(super) signals: Arc<Signals>,
    /// Live allocations, and finished ones until they are on disk. Likewise the next two.
    pub(super) slots: BTreeMap<AllocationId, Slot>,
    pub(super) applications: BTreeMap<ApplicationId, ApplicationRecord>,
    pub(super) arrays: BTreeMap<AllocationId, Array>,
    pub(super) granted: BTreeSet<AllocationId>,
    /// The number of what each kept receipt was given for.
    pub(super) receipts: HashMap<Digest, u64>,
    pub(super) environments: Environments,
    pub(super) specs: Specs,
    pub(super) meta: Meta,
    pub(super) marks: Marks,
    pub(super) unsaved: Unsaved,
    /// The number of the commit that will carry `unsaved`.
    pub(super) generation: u64,
    /// The weight of the finished work in the store.
    pub(super) history: u64,
    pub(super) watchers: Watchers,
    pub(super) events: Events,
    pub(super) details: HashMap<ContainerId, String>,
    pub usage: HashMap<AllocationId, Usage>,
    /// What was granted and used lately, oldest first.
    pub load: VecDeque<LoadSample>,
    pub counters: Counters,
    /// Why no work is admitted, by who says so.
    pub problems: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

impl State {
    pub fn entry(&self, id: AllocationId) -> Option<&Entry> {
        self.slots.get(&id).map(|slot| &*slot.entry)
    }

    /// Like [`Self::entry`], and also a task that still waits in its array.
    pub fn peek(&self, id: AllocationId) -> Option<Cow<'_, Entry>> {
        self.entry(id).map(Cow::Borrowed).or_else(|| self.waiting_task(id).map(Cow::Owned))
    }

    pub fn container(&self, id: &ContainerId) -> Option<&ContainerRecord> {
        self.entry(id.allocation)?.container(&id.name)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.slots.values().map(|slot| &*slot.entry)
    }

    pub fn entries_in(&self, ids: std::ops::Range<u64>) -> impl DoubleEndedIterator<Item = &Entry> {
        self.slots.range(AllocationId(ids.start)..AllocationId(ids.end.max(ids.start))).map(|(_, slot)| &*slot.entry)
    }

    /// Those that hold resources.
    pub fn granted(&self) -> impl Iterator<Item = &Entry> {
        self.granted.iter().filter_map(|id| self.entry(*id))
    }

    /// Allocations and tasks that have not ended.
    pub fn live_count(&self) -> u64 {
        let entries = self.entries().filter(|entry| entry.allocation.outcome().is_none()).count() as u64;
        entries + self.arrays.values().map(|array| array.progress.waiting.count()).sum::<u64>()
    }

    pub fn receipt(&self, key: Digest) -> Option<u64> {
        self.receipts.get(&key).copied()
    }

    pub fn drop_receipt(&mut self, receipt: crate::model::records::Receipt) {
        self.receipts.remove(&receipt.key);
    }

    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    pub fn change_meta(&mut self, change: impl FnOnce(&mut Meta)) {
        change(&mut self.meta);
        self.unsaved();
    }

    /// Puts an entry on the board, in place of any with its id. Its application must already count it.
    pub fn put(&mut self, entry: Entry) {
        let id = entry.allocation.id;
        self.receipts.extend(entry.allocation.receipt.map(|receipt| (receipt.key, id.0)));
        let stored = self.slots.get(&id).is_some_and(|slot| slot.stored);
        self.unsaved().containers.extend(entry.containers.iter().map(|container| (id, container.number)));
        self.slots.insert(id, Slot { entry: Box::new(entry), stored, awaits_sync: false });
        self.allocation_changed(id);
    }

    /// Puts a new request on the board.
    pub fn insert(&mut self, mut entry: Entry) {
        self.specs.share(&mut entry.allocation);
        let (id, application) = (entry.allocation.id, entry.allocation.application);
        self.change_application(application, |application| application.admit(id.alone()));
        self.put(entry);
        self.tell_allocation(id, "queued");
    }

    pub fn apply(&mut self, id: AllocationId, event: AllocationEvent) {
        self.edit(id, |record| record.apply(event, clock::now()));
    }

    pub fn edit(&mut self, id: AllocationId, change: impl FnOnce(&mut AllocationRecord)) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        let record = &mut slot.entry.allocation;
        let (before, phase) = (record.state(), record.phase.clone());
        change(record);
        let after = record.state();
        if after != before {
            self.counters.allocation(record, before == AllocationState::Queued);
            let (application, row, now) = (record.application, record.row(), record.phase.clone());
            if Tally::from(&phase) != Tally::from(&now) {
                self.count(application, row, id, 1, (&phase).into(), (&now).into());
            }
            self.tell_allocation(id, after.as_str());
        }
        self.allocation_changed(id);
    }

    fn allocation_changed(&mut self, id: AllocationId) {
        if self.entry(id).is_some_and(|entry| entry.allocation.is_granted()) {
            self.granted.insert(id);
        } else if self.granted.remove(&id) {
            self.usage.remove(&id);
        }
        self.unsaved().allocations.insert(id);
        self.wake(id.alone());
    }

    /// Begins the end of an allocation and of everything in it.
    pub fn end(&mut self, id: AllocationId, ending: &Ending, stop_grace: Duration) {
        self.apply(id, AllocationEvent::End(ending.clone()));
        let now = clock::moment();
        self.apply_to_containers(id, |container| {
            (!container.is_finished()).then(|| ContainerEvent::Stop(ending.stop(&container.spec, stop_grace, now)))
        });
    }

    pub fn apply_to_containers(
        &mut self,
        id: AllocationId,
        event: impl Fn(&ContainerRecord) -> Option<ContainerEvent>,
    ) {
        let containers = self.entry(id).into_iter().flat_map(|entry| &entry.containers);
        let events: Vec<_> =
            containers.filter_map(|container| Some((container.name.clone(), event(container)?))).collect();
        for (name, event) in events {
            self.apply_to_container(&ContainerId { allocation: id, name }, event);
        }
    }

    pub fn apply_to_container(&mut self, id: &ContainerId, event: ContainerEvent) {
        self.edit_container(id, |record| record.apply(event, clock::now()));
    }

    pub fn edit_container(&mut self, id: &ContainerId, change: impl FnOnce(&mut ContainerRecord)) {
        let Some(slot) = self.slots.get_mut(&id.allocation) else { return };
        let Some(record) = slot.entry.containers.iter_mut().rfind(|record| record.name == id.name) else { return };
        let (before, was_ready, on_trial) = (record.state(), record.is_ready(), record.trial.clone());
        let (attempts, restarts) = (record.attempts, record.restarts);
        change(record);
        let (launched, restarted) = (record.attempts > attempts, record.restarts > restarts);
        let (after, number) = (record.state(), record.number);
        let became_ready = !was_ready && record.is_ready() && record.spec.request.readiness.is_some();
        let rolled_back =
            on_trial.is_some_and(|trial| record.trial.is_none() && Arc::ptr_eq(&trial.previous, &record.spec));
        if (after != before || became_ready) && !self.details.is_empty() {
            self.details.remove(id);
        }
        if restarted {
            self.counters.restarts.inc();
        }
        if launched {
            self.counters.launches.inc();
        }
        for (happened, word) in [
            (rolled_back, "rolled_back"),
            (restarted, "restarted"),
            (after != before, after.as_str()),
            (became_ready, "ready"),
        ] {
            if happened {
                self.tell_container(id, word);
            }
        }
        self.unsaved().containers.insert((id.allocation, number));
        self.wake(id.allocation.alone());
    }

    /// Adds a container, and says which old finished ones were dropped to make room.
    pub fn add_container(&mut self, id: AllocationId, record: ContainerRecord) -> Vec<Name> {
        let Some(slot) = self.slots.get_mut(&id) else { return Vec::new() };
        let (containers, number) = (&mut slot.entry.containers, record.number);
        containers.insert(containers.partition_point(|other| other.number < number), record);
        let finished = |container: &ContainerRecord| container.is_finished();
        let most = limits::FINISHED_CONTAINERS + DROPPED_AT_ONCE;
        let full = containers.len() > most && containers.iter().filter(|container| finished(container)).count() > most;
        // Those that ended first go, so a long one can still be read when it ends. The very first stays, since it is
        // often the one that the allocation was made for.
        let oldest = full.then(|| {
            let mut ends: Vec<_> =
                containers[1..].iter().filter(|each| finished(each)).map(|each| each.ended).collect();
            let last = *ends.select_nth_unstable(DROPPED_AT_ONCE - 1).1;
            containers.extract_if(1.., move |each| each.is_finished() && each.ended <= last).take(DROPPED_AT_ONCE)
        });
        let dropped: Vec<_> = oldest.into_iter().flatten().collect();
        self.unsaved().containers.insert((id, number));
        self.unsaved().raw.extend(dropped.iter().map(|record| (keys::container(id.0, record.number), None)));
        dropped.into_iter().map(|record| record.name).collect()
    }

    /// What a container is waiting for. It is dropped when the container's state changes.
    pub fn set_detail(&mut self, id: &ContainerId, detail: String) {
        if self.container(id).is_some_and(|container| !container.is_finished() && !container.is_ready()) {
            self.details.insert(id.clone(), detail);
        }
    }

    pub fn set_details(&mut self, allocation: AllocationId, detail: &str) {
        let names: Vec<_> =
            self.entry(allocation).into_iter().flat_map(Entry::unfinished).map(|record| record.name.clone()).collect();
        names.into_iter().for_each(|name| self.set_detail(&ContainerId { allocation, name }, detail.into()));
    }

    /// Lets the run's keeper trim it from its journal, once what is known now is on disk.
    pub fn forget_after_commit(&mut self, run: RunId) {
        self.unsaved().forget.push(run);
    }

    /// Keeps a value for a front door, or removes it. [`super::Board::notes`] reads them.
    pub fn set_note(&mut self, name: &str, value: Option<&impl Serialize>) {
        self.unsaved().raw.insert(keys::Kind::Note.with(name.as_bytes()), value.map(keys::encode));
    }
}
