//! Applications and arrays on the board.

use std::sync::Arc;

use super::{
    State,
    keys::{self, CHUNK, Kind},
};
use crate::{
    model::{
        AllocationId, ApplicationId, ApplicationState, Moment, Name, Outcome, RunId, Text,
        records::{ApplicationRecord, ArrayPlan, ArrayProgress, Entry, IdSet, Tally},
    },
    platform::clock,
};

#[derive(Debug, Clone)]
pub struct Array {
    pub plan: Arc<ArrayPlan>,
    pub progress: ArrayProgress,
    /// Each chunk's items, with a NUL between them. No item can hold one.
    pub(super) items: Vec<Vec<u8>>,
}

impl Array {
    pub fn new(plan: ArrayPlan, items: &[Text]) -> Self {
        let progress = ArrayProgress {
            waiting: IdSet::from_iter([plan.ids()]),
            unfinished: plan.indices.count(),
            ..ArrayProgress::default()
        };
        let join = |chunk: &[Text]| chunk.iter().map(|item| &item.0[..]).collect::<Vec<_>>().join(&0);
        Self { plan: Arc::new(plan), progress, items: items.chunks(CHUNK as usize).map(join).collect() }
    }

    fn task(&self, id: AllocationId) -> Entry {
        let position = id.0 - self.plan.first.0;
        self.plan.task(id, self.items.get((position / CHUNK) as usize).and_then(|chunk| item(chunk, position)))
    }
}

pub(super) fn item(chunk: &[u8], position: u64) -> Option<Text> {
    chunk.split(|byte| *byte == 0).nth((position % CHUNK) as usize).map(|item| Text(item.to_vec()))
}

impl State {
    pub fn application(&self, id: ApplicationId) -> Option<&ApplicationRecord> {
        self.applications.get(&id)
    }

    /// Those that have not finished, oldest first.
    pub fn live_applications(&self) -> impl DoubleEndedIterator<Item = &ApplicationRecord> {
        self.applications.values().filter(|application| application.state() != ApplicationState::Finished)
    }

    /// The newest of a user's applications with this name that still takes work.
    pub fn application_named(&self, uid: u32, name: &Name) -> Option<&ApplicationRecord> {
        self.live_applications()
            .rfind(|record| record.owner.uid == uid && record.name.as_ref() == Some(name) && !record.stopping)
    }

    /// Whether each of its allocations is ready, or has ended.
    pub fn is_ready(&self, record: &ApplicationRecord) -> bool {
        let mut members =
            self.entries_in(record.span.clone()).filter(|entry| entry.allocation.application == record.id);
        record.counts.queued == 0 && members.all(|entry| entry.is_ready() || entry.allocation.outcome().is_some())
    }

    pub fn put_application(&mut self, record: ApplicationRecord) {
        let id = record.id;
        self.receipts.extend(record.receipts.iter().map(|receipt| (receipt.key, id.0)));
        self.applications.insert(id, record);
        self.unsaved().applications.insert(id);
    }

    /// Does nothing for an implicit application.
    pub fn change_application(&mut self, id: ApplicationId, change: impl FnOnce(&mut ApplicationRecord)) {
        let Some(record) = self.applications.get_mut(&id) else { return };
        let before = record.state();
        change(record);
        let changed = record.state() != before;
        self.unsaved().applications.insert(id);
        if changed {
            self.tell_application(id);
            self.wake(id.0..id.0 + 1);
        }
    }

    /// Counts members as having moved, in their application and their array.
    pub(super) fn count(
        &mut self,
        application: ApplicationId,
        row: AllocationId,
        lowest: AllocationId,
        count: u64,
        from: Tally,
        to: Tally,
    ) {
        let now = clock::wall();
        if let Some(Array { progress, .. }) = self.arrays.get_mut(&row) {
            if let Tally::Ended(outcome) = to {
                progress.unfinished -= count;
                progress.failed += if outcome.succeeded() { 0 } else { count };
            } else if let Tally::Ended(_) = from {
                progress.unfinished += count;
                progress.failed -= count;
            }
            progress.settled = (progress.unfinished == 0).then_some(now);
            self.unsaved().arrays.insert(row);
            self.wake(row.0..row.0 + 1);
        }
        self.change_application(application, |record| record.moved(lowest, count, from, to, now));
    }

    pub fn array(&self, first: AllocationId) -> Option<&Array> {
        self.arrays.get(&first)
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.arrays.values()
    }

    fn array_awaiting(&self, task: AllocationId) -> Option<&Array> {
        self.arrays
            .range(..=task)
            .next_back()
            .map(|(_, array)| array)
            .filter(|array| array.progress.waiting.contains(task.0))
    }

    pub(super) fn waiting_task(&self, id: AllocationId) -> Option<Entry> {
        self.array_awaiting(id).map(|array| array.task(id))
    }

    pub fn insert_array(&mut self, array: Array) {
        let (first, ids) = (array.plan.first, array.plan.ids());
        let chunks = ids.clone().step_by(CHUNK as usize).zip(&array.items);
        let unsaved = self.unsaved();
        unsaved.raw.extend(chunks.map(|(number, chunk)| (Kind::Items.key(number), Some(chunk.clone()))));
        unsaved.raw.insert(Kind::Plan.key(first.0), Some(keys::encode(&array.plan)));
        unsaved.arrays.insert(first);
        self.change_application(array.plan.application, |application| application.admit(ids));
        self.arrays.insert(first, array);
    }

    /// Gives a waiting task a record of its own. Anything else is left as it is.
    pub fn single_out(&mut self, id: AllocationId) {
        let Some(entry) = self.waiting_task(id) else { return };
        let row = entry.allocation.row();
        self.arrays.entry(row).and_modify(|array| _ = array.progress.waiting.remove(id.0));
        self.unsaved().arrays.insert(row);
        self.put(entry);
    }

    /// Ends those of an array's waiting tasks that are in `only`, or all of them, at a cost per run of ids.
    pub fn drop_waiting(&mut self, first: AllocationId, only: Option<&IdSet>, outcome: &Outcome) {
        let Some(Array { plan, progress, .. }) = self.arrays.get_mut(&first) else { return };
        let ids = match only {
            None => std::mem::take(&mut progress.waiting),
            Some(only) => {
                only.ranges().flatten().filter(|id| progress.waiting.remove(*id)).map(|id| id..id + 1).collect()
            }
        };
        let Some(lowest) = ids.ranges().next() else { return };
        let (application, all, count) = (plan.application, plan.ids(), ids.count());
        progress.dropped.push((ids, outcome.clone(), clock::wall()));
        self.count(application, first, AllocationId(lowest.start), count, Tally::Queued, Tally::Ended(outcome));
        self.wake(all);
    }

    /// Queues failed tasks again. `array` must be up to date, since it is put back if it has left the board.
    pub fn retry_tasks(&mut self, array: Array, failed: Vec<(IdSet, Outcome)>, stamp: (RunId, Moment)) {
        let (first, application) = (array.plan.first, array.plan.application);
        self.unsaved().arrays.insert(first);
        let progress = &mut self.arrays.entry(first).or_insert(array).progress;
        (progress.retried, progress.dependencies_met) = (Some(stamp), false);
        progress.dropped.retain(|(ids, ..)| !failed.iter().any(|(again, _)| again == ids));
        failed.iter().flat_map(|(ids, _)| ids.ranges()).for_each(|ids| progress.waiting.insert(ids));
        for (ids, outcome) in &failed {
            let Some(lowest) = ids.ranges().next() else { continue };
            self.count(
                application,
                first,
                AllocationId(lowest.start),
                ids.count(),
                Tally::Ended(outcome),
                Tally::Queued,
            );
        }
    }

    pub fn set_dependencies_met(&mut self, row: AllocationId) {
        let Some(array) = self.arrays.get_mut(&row) else {
            return self.edit(row, |record| record.dependencies_met = true);
        };
        array.progress.dependencies_met = true;
        self.unsaved().arrays.insert(row);
    }

    pub fn restart_queue_timeout(&mut self, first: AllocationId, now: Moment) {
        self.arrays.entry(first).and_modify(|array| array.progress.retried.get_or_insert_default().1 = now);
        self.unsaved().arrays.insert(first);
    }

    /// Takes a finished allocation back out of the history.
    pub fn recall(&mut self, entry: Entry) {
        self.unsaved().raw.insert(Kind::History.key(entry.allocation.id.0), None);
        self.put(entry);
    }
}
