//! Group commit: what has changed since the last one goes to disk as one snapshot.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use super::{
    Board, BoardError, State,
    expiry::{Ended, EndedBatch},
    keys::{self, Kind, encode},
};
use crate::{
    model::{
        AllocationId, ApplicationId, ApplicationState, Code, Refusal, RunId,
        records::{AllocationRecord, ApplicationRecord, ArrayPlan, ArrayProgress, ContainerRecord, Entry, TaskResult},
    },
    platform::clock,
};

/// Changes that nobody waits for are left this long to gather. Journals cover them meanwhile.
const LAZY: Duration = Duration::from_millis(50);

type Changes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// Task results by their distance from the start of their chunk.
pub(super) type Results = BTreeMap<u64, TaskResult>;

#[derive(Default)]
pub(super) struct Unsaved {
    any: bool,
    pub allocations: BTreeSet<AllocationId>,
    /// By their number.
    pub containers: BTreeSet<(AllocationId, u64)>,
    pub applications: BTreeSet<ApplicationId>,
    pub arrays: BTreeSet<AllocationId>,
    /// Written before the records, which win.
    pub raw: Changes,
    pub forget: Vec<RunId>,
}

/// It outlasts a failed commit, so the next one carries everything.
#[derive(Default)]
pub(super) struct Batch {
    changes: Changes,
    results: HashMap<u64, Results>,
    /// What can leave memory once this is on disk.
    ended: Vec<u64>,
    forget: Vec<RunId>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Progress {
    done: u64,
    failed: Option<(u64, String)>,
}

/// Copied under the lock and encoded outside it.
enum Copied {
    Allocation(AllocationRecord),
    Container(AllocationId, ContainerRecord),
    Finished { entry: Entry, stored: bool, plan: Option<Arc<ArrayPlan>> },
    Application(ApplicationRecord),
    Array(AllocationId, ArrayProgress, u64),
}

fn is_history(record: &AllocationRecord) -> bool {
    record.outcome().is_some() && record.outside.as_ref().is_none_or(|outside| outside.acknowledged)
}

impl State {
    pub(super) fn unsaved(&mut self) -> &mut Unsaved {
        if !std::mem::replace(&mut self.unsaved.any, true) {
            self.signals.changed.notify_one();
        }
        &mut self.unsaved
    }

    fn copy(&mut self, unsaved: &Unsaved) -> Vec<Copied> {
        let mut copies = Vec::new();
        for id in &unsaved.allocations {
            let Some(slot) = self.slots.get_mut(id) else { continue };
            let (entry, finished) = (&*slot.entry, is_history(&slot.entry.allocation));
            let stored = std::mem::replace(&mut slot.stored, !finished);
            copies.push(if finished {
                let plan = self.arrays.get(&entry.allocation.row()).map(|array| array.plan.clone());
                Copied::Finished { entry: entry.clone(), stored, plan }
            } else {
                Copied::Allocation(entry.allocation.clone())
            });
        }
        for (id, number) in &unsaved.containers {
            let Some(entry) = self.entry(*id).filter(|entry| !is_history(&entry.allocation)) else { continue };
            let found = entry.containers.binary_search_by_key(number, |container| container.number);
            copies.extend(found.ok().map(|index| Copied::Container(*id, entry.containers[index].clone())));
        }
        copies.extend(
            unsaved.applications.iter().filter_map(|id| self.application(*id)).cloned().map(Copied::Application),
        );
        let arrays = unsaved.arrays.iter().filter_map(|first| self.array(*first));
        copies.extend(
            arrays.map(|array| Copied::Array(array.plan.first, array.progress.clone(), array.plan.indices.count())),
        );
        copies
    }

    /// Drops whatever has this number, if it has ended and has not changed since it was committed.
    fn evict(&mut self, number: u64) {
        let (id, application) = (AllocationId(number), ApplicationId(number));
        if !self.unsaved.allocations.contains(&id) && self.entry(id).is_some_and(|entry| is_history(&entry.allocation))
        {
            self.slots.remove(&id);
        }
        if !self.unsaved.arrays.contains(&id) && self.array(id).is_some_and(|array| array.progress.unfinished == 0) {
            self.arrays.remove(&id);
        }
        let finished = self.application(application).is_some_and(|record| record.state() == ApplicationState::Finished);
        if finished && !self.unsaved.applications.contains(&application) {
            self.applications.remove(&application);
        }
    }
}

impl Batch {
    fn put(&mut self, key: Vec<u8>, record: &impl serde::Serialize) {
        self.changes.insert(key, Some(encode(record)));
    }

    /// Says what is to be listed for expiry.
    fn add(&mut self, copy: Copied) -> Option<Ended> {
        match copy {
            Copied::Allocation(record) => self.put(Kind::Live.key(record.id.0), &record),
            Copied::Container(id, record) => self.put(keys::container(id.0, record.number), &record),
            Copied::Finished { entry, stored, plan } => return self.finish(&entry, stored, plan.as_deref()),
            Copied::Application(record) => {
                self.put(Kind::Application.key(record.id.0), &record);
                if record.state() == ApplicationState::Finished {
                    self.ended.push(record.id.0);
                    return Some(Ended::Application(
                        record.id.0,
                        record.receipts.iter().map(|receipt| receipt.key).collect(),
                    ));
                }
            }
            Copied::Array(first, progress, tasks) => {
                self.put(Kind::Progress.key(first.0), &progress);
                if progress.unfinished == 0 {
                    self.ended.push(first.0);
                    return Some(Ended::Array(first.0, tasks));
                }
            }
        }
        None
    }

    fn finish(&mut self, entry: &Entry, stored: bool, plan: Option<&ArrayPlan>) -> Option<Ended> {
        let (record, id) = (&entry.allocation, entry.allocation.id.0);
        self.ended.push(id);
        if stored {
            let containers = entry.containers.iter().map(|container| keys::container(id, container.number));
            self.changes.extend(containers.chain([Kind::Live.key(id)]).map(|key| (key, None)));
        }
        if !plan.is_some_and(|plan| plan.is_plain(entry)) {
            self.put(Kind::History.key(id), entry);
        }
        let Some(plan) = plan else { return Some(Ended::Allocation(id, record.receipt.map(|receipt| receipt.key))) };
        let chunk = keys::chunk(plan, plan.results_per_key, id);
        self.results.entry(chunk).or_default().insert(id - chunk, TaskResult::of(record));
        None
    }
}

impl Board {
    /// Returns when a commit is due: at once if someone waits for it, else a little after a change.
    pub async fn commit_is_due(&self) {
        // Not a timer, which counts in whole milliseconds, and would be woken by every waiter meanwhile.
        std::thread::sleep(Duration::from_micros(self.pace.load(Ordering::Relaxed)));
        let lazily = async {
            self.signals.changed.notified().await;
            tokio::time::sleep(LAZY).await;
        };
        tokio::select! {
            () = self.signals.awaited.notified() => {}
            () = lazily => {}
        }
    }

    /// Blocks on the disk. Answers with the runs whose ends are now on it.
    pub fn commit(&self) -> Result<Vec<RunId>, BoardError> {
        let mut batch = self.batch.lock();
        let mut state = self.lock();
        if !state.unsaved.any && batch.changes.is_empty() {
            return Ok(Vec::new());
        }
        let (unsaved, generation) = (std::mem::take(&mut state.unsaved), state.generation);
        state.generation += 1;
        state.meta.next_run = self.next_run.load(Ordering::Relaxed) + 1;
        let (copies, meta) = (state.copy(&unsaved), state.meta.clone());
        drop(state);

        batch.changes.extend(unsaved.raw);
        batch.forget.extend(unsaved.forget);
        batch.put(Kind::Meta.key(0), &meta);
        let ended =
            EndedBatch { at: clock::wall(), all: copies.into_iter().filter_map(|copy| batch.add(copy)).collect() };
        if !ended.all.is_empty() {
            batch.put(Kind::Ended.key(self.take_run().0), &ended);
        }
        let began = clock::moment();
        let written = self.write(&mut batch);
        let took = clock::moment().since(began);

        let mut state = self.lock();
        state.counters.commit(took, written.is_ok());
        state.history += ended.weight();
        if let Err(error) = written {
            self.commits.send_modify(|progress| progress.failed = Some((generation, error.to_string())));
            return Err(error);
        }
        let done = std::mem::take(&mut *batch);
        done.ended.into_iter().for_each(|number| state.evict(number));
        state.marks.committed(generation);
        state.environments.trim(generation);
        drop(state);
        self.commits.send_replace(Progress { done: generation, failed: None });
        Ok(done.forget)
    }

    fn write(&self, batch: &mut Batch) -> Result<(), BoardError> {
        let mut changes: Vec<_> = batch.changes.clone().into_iter().collect();
        for (chunk, new) in &batch.results {
            let key = Kind::Results.key(*chunk);
            let mut results: Results = self.fetch(&key)?.unwrap_or_default();
            results.extend(new.clone());
            changes.push((key, Some(encode(&results))));
        }
        Ok(self.store.commit(&changes, self.next_id())?)
    }

    /// Returns once everything that is on the board now is on disk.
    pub async fn durable(&self) -> Result<(), Refusal> {
        let wanted = {
            let state = self.lock();
            if state.unsaved.any {
                self.signals.awaited.notify_one();
            }
            state.generation - u64::from(!state.unsaved.any)
        };
        let mut commits = self.commits.subscribe();
        let decided = |progress: &Progress| {
            progress.done >= wanted || progress.failed.as_ref().is_some_and(|(at, _)| *at >= wanted)
        };
        match commits.wait_for(decided).await.as_deref() {
            Ok(Progress { done, failed: Some((_, why)) }) if *done < wanted => {
                Err(Refusal::new(Code::Unhealthy, format!("the store can't be written: {why}")))
            }
            _ => Ok(()),
        }
    }

    /// Like [`Self::durable`], but waits out a store that can't be written.
    pub async fn durable_at_last(&self) {
        while self.durable().await.is_err() {
            _ = self.commits.subscribe().changed().await;
        }
    }

    pub fn set_pace(&self, rest: Duration) {
        self.pace.store(rest.as_micros() as u64, Ordering::Relaxed);
    }

    /// Has the next commit come at once, without waiting for it.
    pub fn hurry(&self) {
        self.signals.awaited.notify_one();
    }
}
