//! Asking about many allocations, live or finished, without reading an array's records again for each task.

use std::ops::Range;

use super::{Board, BoardError, history::Tasks, keys::Kind};
use crate::{
    logs::Label,
    model::{
        AllocationId, ApplicationId, Timestamp,
        records::{AllocationSpec, Entry},
    },
};

/// Quickest when asked in order of id. It blocks on the disk.
pub struct Lookup<'a> {
    board: &'a Board,
    array: Option<(Range<u64>, Tasks<'a>)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Live,
    Ended(Timestamp),
    /// It has no record.
    Unknown,
}

fn label(application: ApplicationId, spec: &AllocationSpec) -> Label {
    Label { uid: spec.owner.uid, application }
}

impl Board {
    pub fn lookup(&self) -> Lookup<'_> {
        Lookup { board: self, array: None }
    }
}

impl<'a> Lookup<'a> {
    /// `None` once its record is gone.
    pub fn label(&mut self, id: AllocationId) -> Result<Option<Label>, BoardError> {
        match self.entry(id, |entry| label(entry.allocation.application, &entry.allocation.spec))? {
            Some(label) => Ok(Some(label)),
            None => Ok(self.tasks(id)?.map(|tasks| label(tasks.plan.application, &tasks.plan.spec))),
        }
    }

    pub fn standing(&mut self, id: AllocationId) -> Result<Standing, BoardError> {
        let standing = |entry: &Entry| {
            entry.allocation.outcome().and(entry.allocation.ended).map_or(Standing::Live, Standing::Ended)
        };
        if let Some(standing) = self.entry(id, standing)? {
            return Ok(standing);
        }
        let Some(tasks) = self.tasks(id)? else { return Ok(Standing::Unknown) };
        // With no result, it ended after its chunk was read.
        Ok(tasks.result(id.0)?.map_or(Standing::Live, |result| standing(&tasks.entry(id.0, result))))
    }

    fn entry<T>(&self, id: AllocationId, read: impl Fn(&Entry) -> T) -> Result<Option<T>, BoardError> {
        if let Some(found) = self.board.lock().peek(id).map(|entry| read(&entry)) {
            return Ok(Some(found));
        }
        Ok(self.board.fetch(&Kind::History.key(id.0))?.map(|entry| read(&entry)))
    }

    fn tasks(&mut self, id: AllocationId) -> Result<Option<&mut Tasks<'a>>, BoardError> {
        if self.array.as_ref().is_none_or(|(ids, _)| !ids.contains(&id.0)) {
            let Some(plan) = self.board.plan_of(id.0)? else { return Ok(None) };
            self.array = Some((plan.ids(), Tasks::new(self.board, plan)?));
        }
        Ok(self.array.as_mut().map(|(_, tasks)| tasks))
    }
}
