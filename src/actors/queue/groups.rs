//! What acts on many allocations at once: stopping an application or the whole node, and retrying.

use std::{collections::BTreeSet, ops::Range};

use actix::Context;

use super::{Queue, handle};
use crate::{
    actors::{allocation, board::Failures},
    files::Ended,
    model::{
        AllocationId, ApplicationId, ApplicationState, Code, Failure, Refusal,
        records::{AllocationEvent, ApplicationRecord, ContainerEvent, Ending, Revival},
    },
    platform::clock,
};

#[derive(Clone)]
pub struct StopApplication(pub ApplicationRecord, pub Ending);
handle!(StopApplication => stop_application);

/// Ends all work on the node.
#[derive(Clone)]
pub struct Sweep(pub Ending);
handle!(Sweep => sweep);

/// Ends the allocations and arrays with these ids, which one request made.
#[derive(Clone)]
pub struct Withdraw(pub Range<u64>, pub Ending);
handle!(Withdraw => withdraw);

/// Queues the failed members of an application again, and answers with their rows.
pub struct Retry {
    /// As it was before its failures were read.
    pub seen: ApplicationRecord,
    pub failures: Failures,
    /// The first of the failures that can't be run again.
    pub left: Option<Failure>,
}
handle!(Retry => retry -> Result<Vec<AllocationId>, Refusal>);

impl Queue {
    fn stop_application(&mut self, StopApplication(record, ending): StopApplication, _: &mut Context<Self>) {
        let mut state = self.launcher.board.lock();
        state.change_application(record.id, |record| record.stopping = true);
        let span = state.application(record.id).map_or(record.span, |record| record.span.clone());
        drop(state);
        self.end_all(span, |application| application == record.id, &ending);
        self.close_if_finished(record.id);
    }

    pub(super) fn sweep(&mut self, Sweep(ending): Sweep, _: &mut Context<Self>) {
        self.end_all(0..u64::MAX, |_| true, &ending);
    }

    fn withdraw(&mut self, Withdraw(ids, ending): Withdraw, _: &mut Context<Self>) {
        self.end_all(ids, |_| true, &ending);
    }

    fn end_all(&mut self, ids: Range<u64>, within: impl Fn(ApplicationId) -> bool, ending: &Ending) {
        self.end_relays(|record| ids.contains(&record.id.0) && within(record.application));
        let launcher = self.launcher.clone();
        let state = launcher.board.lock();
        let arrays = state.arrays().filter(|array| ids.contains(&array.plan.first.0) && within(array.plan.application));
        let mut rows: BTreeSet<AllocationId> = arrays.map(|array| array.plan.first).collect();
        let mut granted = Vec::new();
        for record in state.entries_in(ids).map(|entry| &entry.allocation).filter(|record| within(record.application)) {
            if record.is_granted() {
                granted.push(record.id);
            } else {
                rows.insert(record.row());
            }
        }
        drop(state);
        rows.into_iter().for_each(|row| self.end_row(row, ending));
        for id in granted {
            launcher.board.lock().end(id, ending, launcher.settings.stop_grace.0);
            self.scheduler.releasing(id);
            allocation::ensure(&launcher, id);
        }
    }

    pub(super) fn close_if_finished(&self, id: ApplicationId) {
        let state = self.launcher.board.lock().application(id).map(ApplicationRecord::state);
        if state.is_none_or(|state| state == ApplicationState::Finished) {
            self.launcher.files.end(Ended::Application(id));
        }
    }

    fn retry(&mut self, retry: Retry, context: &mut Context<Self>) -> Result<Vec<AllocationId>, Refusal> {
        let (Retry { seen, mut failures, left }, launcher) = (retry, self.launcher.clone());
        launcher.closed().map_or(Ok(()), Err)?;
        self.end_relays(|record| record.application == seen.id);
        self.scheduler.has_room(self.held_back.len() + failures.entries.len() + failures.arrays.len())?;
        let (id, stamp) = (seen.id, (launcher.board.take_run(), clock::moment()));
        // Only a retry undoes a failure. The rest may have moved on, and left the board, while they were read.
        let changed = || Refusal::new(Code::Retry, format!("{id} changed while its failures were being read"));
        let record = launcher.board.application(id)?.filter(|now| !now.was_retried_since(&seen)).ok_or_else(changed)?;
        for (array, _) in &mut failures.arrays {
            array.progress = launcher.board.array_progress(array.plan.first)?.ok_or_else(changed)?;
        }
        let mut state = launcher.board.lock();
        match state.application(id).map(ApplicationRecord::state) {
            Some(ApplicationState::Stopping) => return Err(Refusal::conflict(format!("{id} is still being stopped"))),
            None if !record.is_implicit() => state.put_application(record),
            _ => {}
        }
        state.change_application(id, |record| (record.stopping, record.retries) = (false, record.retries + 1));
        let mut rows = BTreeSet::new();
        for (array, failed) in failures.arrays {
            rows.insert(array.plan.first);
            state.retry_tasks(array, failed, stamp);
        }
        for entry in failures.entries {
            let id = entry.allocation.id;
            if state.entry(id).is_none_or(|live| live.allocation.outcome().is_some()) {
                rows.insert(entry.allocation.row());
                state.recall(entry);
                state.apply(id, AllocationEvent::Retry);
                state.apply_to_containers(id, |record| {
                    let failed = record.outcome().is_some_and(|outcome| !outcome.succeeded());
                    failed.then_some(ContainerEvent::Revive(Revival::Retry))
                });
            }
        }
        let first = state.application(id).and_then(|record| state.peek(record.first_failure.as_ref()?.allocation));
        if left.is_some() && first.is_some_and(|entry| entry.allocation.outcome().is_none()) {
            state.change_application(id, |record| record.first_failure = left);
        }
        drop(state);
        for row in &rows {
            self.forget_row(*row);
            self.admit(*row, true, context);
        }
        Ok(rows.into_iter().collect())
    }
}
