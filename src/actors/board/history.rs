//! Reading a record wherever it is: on the board while it lives, in the store afterwards.
//!
//! A record leaves the board only once the store has it, so looking in that order misses nothing.

use std::{collections::HashMap, ops::Range, sync::Arc};

use serde::de::DeserializeOwned;

use super::{
    Array, Board, BoardError, State,
    applications::item,
    commit::Results,
    keys::{self, CHUNK, Kind},
};
use crate::model::{
    AllocationId, ApplicationId, Outcome, Reason,
    records::{ApplicationRecord, ArrayPlan, ArrayProgress, Entry, IdSet, TaskResult},
};

/// Reads the finished tasks of one array, a chunk at a time.
pub(super) struct Tasks<'a> {
    board: &'a Board,
    pub plan: ArrayPlan,
    pub progress: ArrayProgress,
    chunk: Option<(u64, Results, Vec<u8>)>,
}

impl<'a> Tasks<'a> {
    pub fn new(board: &'a Board, plan: ArrayPlan) -> Result<Self, BoardError> {
        Ok(Self { board, progress: board.array_progress(plan.first)?.unwrap_or_default(), plan, chunk: None })
    }

    /// The result may be that of an earlier try, if the task is live again.
    pub fn result(&mut self, id: u64) -> Result<Option<TaskResult>, BoardError> {
        let number = keys::chunk(&self.plan, self.plan.results_per_key, id);
        if self.chunk.as_ref().is_none_or(|(loaded, ..)| *loaded != number) {
            let key = Kind::Items.key(keys::chunk(&self.plan, CHUNK, id));
            let items = if self.plan.has_items { self.board.store.get(&key)? } else { None };
            let results = self.board.fetch(&Kind::Results.key(number))?.unwrap_or_default();
            self.chunk = Some((number, results, items.map(|items| items.to_vec()).unwrap_or_default()));
        }
        let dropped = self.progress.dropped.iter().find(|(ids, ..)| ids.contains(id));
        let dropped = dropped.map(|(_, outcome, at)| TaskResult::never_granted(outcome.clone(), *at));
        let stored = || self.chunk.as_ref()?.1.get(&(id - number)).cloned();
        Ok(dropped.or_else(stored).filter(|_| !self.progress.waiting.contains(id)))
    }

    /// Call it right after [`Self::result`].
    pub fn entry(&self, id: u64, result: TaskResult) -> Entry {
        let chunk = self.chunk.as_ref().filter(|_| self.plan.has_items);
        self.plan.finished_task(
            AllocationId(id),
            chunk.and_then(|(.., items)| item(items, id - self.plan.first.0)),
            result,
        )
    }
}

/// What `retry` runs again.
#[derive(Clone)]
pub struct Failures {
    pub entries: Vec<Entry>,
    /// With the failed tasks that have no record of their own, grouped by how they are counted.
    pub arrays: Vec<(Array, Vec<(IdSet, Outcome)>)>,
}

impl Board {
    /// Reads an allocation without copying it. `None` if there is none.
    pub fn read<T>(&self, id: AllocationId, read: impl FnOnce(&Entry, &State) -> T) -> Result<Option<T>, BoardError> {
        {
            let state = self.lock();
            if let Some(entry) = state.peek(id) {
                return Ok(Some(read(&entry, &state)));
            }
        }
        Ok(self.finished(id)?.map(|entry| read(&entry, &self.lock())))
    }

    fn finished(&self, id: AllocationId) -> Result<Option<Entry>, BoardError> {
        if let Some(entry) = self.fetch(&Kind::History.key(id.0))? {
            return Ok(Some(entry));
        }
        let Some(plan) = self.plan_of(id.0)? else { return Ok(None) };
        let mut tasks = Tasks::new(self, plan)?;
        Ok(tasks.result(id.0)?.map(|result| tasks.entry(id.0, result)))
    }

    /// The array that a task belongs to.
    pub(super) fn plan_of(&self, id: u64) -> Result<Option<ArrayPlan>, BoardError> {
        let mut plan = None;
        self.scan(Kind::Plan.range(0..id.saturating_add(1)), true, |_, value| {
            plan = Some(serde_json::from_slice::<ArrayPlan>(value)?).filter(|plan| plan.ids().contains(&id));
            Ok(false)
        })?;
        Ok(plan)
    }

    pub fn application(&self, id: ApplicationId) -> Result<Option<ApplicationRecord>, BoardError> {
        let live = self.lock().application(id).cloned();
        if let Some(record) = live.map_or_else(|| self.fetch(&Kind::Application.key(id.0)), |live| Ok(Some(live)))? {
            return Ok(Some(record));
        }
        let implicit = |entry: &Entry, _: &State| {
            (entry.allocation.application == id).then(|| ApplicationRecord::implicit(&entry.allocation))
        };
        Ok(self.read(AllocationId(id.0), implicit)?.flatten())
    }

    pub fn array_progress(&self, first: AllocationId) -> Result<Option<ArrayProgress>, BoardError> {
        let live = self.lock().array(first).map(|array| array.progress.clone());
        live.map_or_else(|| self.fetch(&Kind::Progress.key(first.0)), |live| Ok(Some(live)))
    }

    pub(super) fn whole_array(&self, first: AllocationId) -> Result<Option<Array>, BoardError> {
        let plan: Option<Arc<ArrayPlan>> = self.fetch(&Kind::Plan.key(first.0))?;
        let Some((plan, progress)) = plan.zip(self.array_progress(first)?) else { return Ok(None) };
        let mut items = Vec::new();
        self.scan(Kind::Items.range(plan.ids()), false, |_, chunk| {
            items.push(chunk.to_vec());
            Ok(true)
        })?;
        Ok(Some(Array { plan, progress, items }))
    }

    fn stored_in<T: DeserializeOwned>(
        &self,
        kind: Kind,
        ids: Range<u64>,
        keep: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>, BoardError> {
        let mut found = Vec::new();
        self.scan(kind.range(ids), false, |_, value| {
            found.extend(Some(serde_json::from_slice(value)?).filter(&keep));
            Ok(true)
        })?;
        Ok(found)
    }

    /// The members of an application whose failure is on disk. It blocks on the disk.
    pub fn failures(&self, application: &ApplicationRecord) -> Result<Failures, BoardError> {
        let failed = |entry: &Entry| {
            entry.allocation.application == application.id
                && entry.allocation.outcome().is_some_and(|end| !end.succeeded())
        };
        // What has yet to end is left alone, even if it fails while the store is being read.
        let live: IdSet = {
            let state = self.lock();
            let arrays = state.arrays().filter(|array| array.plan.application == application.id);
            let recorded = state.entries_in(application.span.clone()).map(|entry| entry.allocation.id.alone());
            arrays.flat_map(|array| array.progress.waiting.ranges()).chain(recorded).collect()
        };
        let entries = self.stored_in(Kind::History, application.span.clone(), failed)?;
        let recorded: IdSet = entries.iter().map(|entry| entry.allocation.id.alone()).collect();
        let mut arrays = Vec::new();
        for plan in
            self.stored_in(Kind::Plan, application.span.clone(), |plan: &ArrayPlan| plan.application == application.id)?
        {
            let Some(array) = self.whole_array(plan.first)?.filter(|array| array.progress.failed > 0) else { continue };
            let elsewhere = |id: u64| {
                let progress = &array.progress;
                let dropped = progress.dropped.iter().map(|(ids, ..)| ids);
                dropped.chain([&recorded, &live, &progress.waiting]).any(|ids| ids.contains(id))
            };
            let mut groups: HashMap<Reason, (IdSet, Outcome)> = HashMap::new();
            self.scan(Kind::Results.range(plan.ids()), false, |key, value| {
                for (offset, result) in serde_json::from_slice::<Results>(value)? {
                    let id = keys::number(key) + offset;
                    if let Some(outcome) = result.failure().filter(|_| !elsewhere(id)) {
                        groups
                            .entry(outcome.reason)
                            .or_insert((IdSet::default(), outcome.clone()))
                            .0
                            .insert(id..id + 1);
                    }
                }
                Ok(true)
            })?;
            let dropped = array.progress.dropped.iter().map(|(ids, outcome, _)| (ids.clone(), outcome.clone()));
            let groups = groups.into_values().chain(dropped).collect();
            arrays.push((array, groups));
        }
        Ok(Failures { entries, arrays })
    }

    /// The committed notes whose names begin with `prefix`, by the rest of their name.
    pub fn notes<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<(String, T)>, BoardError> {
        let (start, mut found) = (Kind::Note.with(prefix.as_bytes()), Vec::new());
        self.scan(start.clone()..Kind::Note.all().end, false, |key, value| {
            let Some(name) = key.strip_prefix(&start[..]) else { return Ok(false) };
            found.push((String::from_utf8_lossy(name).into_owned(), serde_json::from_slice(value)?));
            Ok(true)
        })?;
        Ok(found)
    }
}
