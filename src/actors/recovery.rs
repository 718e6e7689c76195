//! Making the records agree with what keepers know, after a restart, a reboot or a damaged store.

use super::{board::State, container, launcher::Launcher};
use crate::{
    keeper::RunStatus,
    model::{
        AllocationId, Cause, ContainerId, Moment, Now, Outcome, Reason, RunId,
        records::{
            AllocationPhase, AllocationRecord, ApplicationRecord, ContainerEvent, ContainerPhase, ContainerRecord,
            Ending, Entry, FORMAT, IdSet,
        },
    },
    platform::clock,
};

/// With the state directory gone, nothing says how far ids had come. They skip further than that.
const LOST_IDS: u64 = 1_000_000_000;

/// How far the store can be trusted.
#[derive(Clone, Copy, PartialEq)]
pub enum Trust {
    Whole,
    /// It may be older than what has happened.
    Damaged,
    /// Neither the store nor its counter was there.
    Absent,
}

pub fn recover(launcher: &Launcher, trust: Trust, boot: String) {
    let (keepers, before) = (&launcher.keepers, launcher.board.lock().meta().clone());
    let runs = keepers.runs();
    let held = keepers.allocations();
    if let Some(highest) = runs.iter().map(|(id, _)| *id).chain(held.iter().copied()).max() {
        let gap = if trust == Trust::Absent { LOST_IDS } else { 0 };
        launcher.board.skip_past(highest.0 + gap, RunId::default());
    }
    if trust != Trust::Whole {
        launcher.board.skip_past(super::monitors::highest_id_on_disk(launcher), RunId::default());
    }
    for (allocation, run) in &runs {
        adopt(launcher, *allocation, *run);
    }

    let mut state = launcher.board.lock();
    let known = |record: &ContainerRecord| keepers.status(record.run).is_some() && record.is_underway();
    if trust != Trust::Whole {
        let cause = Cause::new(Reason::Lost, "the store was damaged, so it is not known whether this ran");
        give_up(launcher, &mut state, &cause, |entry| !entry.containers.iter().any(known), None);
        lose_containers(&mut state, &cause, |record| !known(record) && !record.spec.is_process_less());
    } else if before.boot != boot {
        rebase(&mut state);
        let cause = Cause::new(Reason::Lost, "the machine lost power just when this was due to start");
        let marked = |entry: &Entry| !entry.allocation.is_granted() && before.marks.contains(entry.allocation.id.0);
        give_up(launcher, &mut state, &cause, marked, Some(&before.marks));
        let cause = Cause::new(Reason::Lost, "the machine was restarted");
        lose_containers(&mut state, &cause, |record| !known(record) && (record.is_underway() || !before.clean));
    }
    // Now, so that the ledger is not built with grants that have long been given back.
    for id in unfinished_in_grants(&state) {
        while let Some(record) = state.container(&id)
            && let Some(event) = container::news(record, keepers.status(record.run))
        {
            if let ContainerEvent::Ended { .. } = event {
                let run = record.run;
                state.forget_after_commit(run);
            }
            container::take_in(&mut state, &id, event);
        }
    }
    state.set_marks(IdSet::default());
    state.change_meta(|meta| {
        // A drain is for the machine as it was. One that has been restarted takes work again.
        if meta.boot != boot {
            (meta.draining, meta.drain_deadline) = (false, None);
        }
        (meta.format, meta.boot, meta.clean) = (FORMAT, boot, false);
    });
    let orphans: Vec<_> =
        held.into_iter().filter(|id| state.entry(*id).is_none_or(|entry| !entry.allocation.is_granted())).collect();
    drop(state);
    orphans.into_iter().for_each(|id| keepers.release(id));
}

fn unfinished_in_grants(state: &State) -> Vec<ContainerId> {
    let ids = |entry: &Entry| -> Vec<_> {
        entry
            .unfinished()
            .map(|record| ContainerId { allocation: entry.allocation.id, name: record.name.clone() })
            .collect()
    };
    state.granted().flat_map(ids).collect()
}

/// Ends the allocations that `doubtful` accepts, and the waiting tasks in `tasks` or all of them.
fn give_up(
    launcher: &Launcher,
    state: &mut State,
    cause: &Cause,
    doubtful: impl Fn(&Entry) -> bool,
    tasks: Option<&IdSet>,
) {
    let doubtful = state.entries().filter(|entry| entry.allocation.outcome().is_none() && doubtful(entry));
    let ids: Vec<_> = doubtful.map(|entry| entry.allocation.id).collect();
    let ending = Ending::given(cause.reason, cause.message.clone());
    ids.into_iter().for_each(|id| state.end(id, &ending, launcher.settings.stop_grace.0));
    let arrays: Vec<_> = state.arrays().map(|array| array.plan.first).collect();
    arrays.into_iter().for_each(|first| state.drop_waiting(first, tasks, &cause.clone().into()));
}

/// They follow their restart policies from here.
fn lose_containers(state: &mut State, cause: &Cause, lost: impl Fn(&ContainerRecord) -> bool) {
    for id in unfinished_in_grants(state) {
        let outcome = Outcome::from(cause.clone());
        let event = match state.container(&id) {
            Some(ContainerRecord { phase: ContainerPhase::Backoff { .. }, .. }) => ContainerEvent::BackoffOver,
            Some(record) if lost(record) => ContainerEvent::Ended { outcome, at: clock::now() },
            _ => continue,
        };
        state.apply_to_container(&id, event);
    }
}

/// The monotonic clock began again with the boot, so only the wall clock can say how long ago things were.
fn rebase(state: &mut State) {
    let now = clock::now();
    let rebase = |then: &mut Now| {
        then.moment = Moment(now.moment.0.saturating_sub(now.wall.since(then.wall).as_micros() as u64))
    };
    let ids: Vec<_> = state.entries().map(|entry| entry.allocation.id).collect();
    for id in ids {
        state.edit(id, |record| record.granted.iter_mut().chain([&mut record.submitted]).for_each(rebase));
    }
    let arrays: Vec<_> = state.arrays().map(|array| array.plan.first).collect();
    arrays.into_iter().for_each(|first| state.restart_queue_timeout(first, now.moment));
}

/// Takes in a run from its keeper's copy, if the records do not know it yet. Says whether it did.
pub fn adopt(launcher: &Launcher, id: AllocationId, run: RunId) -> bool {
    launcher.board.skip_past(id.0, run);
    let adopted = match from_copy(launcher, id, run) {
        Ok(adopted) => adopted,
        Err(error) => {
            tracing::error!(allocation = %id, "could not re-adopt a process: {error}");
            return false;
        }
    };
    let mut state = launcher.board.lock();
    let current =
        state.entry(id).is_some_and(|entry| entry.unfinished().any(|record| record.run == run && record.is_underway()));
    if !current && matches!(launcher.keepers.status(run), Some(RunStatus::Ended { .. })) {
        state.forget_after_commit(run);
    }
    adopted
}

fn from_copy(launcher: &Launcher, id: AllocationId, run: RunId) -> Result<bool, super::board::BoardError> {
    let Some(origin) = launcher.keepers.origin(run) else { return Ok(false) };
    let mut allocation: AllocationRecord = serde_json::from_str(origin.allocation_record.get())?;
    let container: ContainerRecord = serde_json::from_str(origin.container_record.get())?;
    let row = allocation.row();
    let stale = |entry: &Entry, state: &State| {
        let before_retry =
            state.array(row).and_then(|array| array.progress.retried).is_some_and(|(first, _)| run < first);
        let seen = entry.container(&container.name).is_some_and(|record| record.run >= run);
        entry.allocation.outcome().is_some() || seen || (before_retry && !entry.allocation.is_granted())
    };
    if launcher.board.read(id, stale)? == Some(true) {
        return Ok(false);
    }

    let mut state = launcher.board.lock();
    state.single_out(id);
    if let Some(digest) = container.spec.env {
        state.keep_environment(digest, origin.env);
    }
    if state.entry(id).is_none() {
        // Its array, if it had one, went with the store.
        allocation.task.iter_mut().for_each(|task| task.array = id);
        let application = allocation.application;
        if application.0 != id.0 && state.application(application).is_none() {
            state.put_application(ApplicationRecord::new(
                application,
                allocation.spec.owner.clone(),
                allocation.submitted.wall,
            ));
        }
        let queued = AllocationRecord { phase: AllocationPhase::Queued, ..allocation.clone() };
        state.insert(Entry { allocation: queued, containers: Vec::new() });
    }
    // The copy is newer than a record that still says queued, or that is from before a requeue.
    if state
        .entry(id)
        .is_some_and(|entry| !entry.allocation.is_granted() || entry.allocation.requeues < allocation.requeues)
    {
        state.edit(id, |record| *record = allocation);
    }
    state.apply(id, crate::model::records::AllocationEvent::Prepared);
    let name = ContainerId { allocation: id, name: container.name.clone() };
    if state.container(&name).is_some() {
        state.edit_container(&name, |record| *record = container);
    } else {
        state.add_container(id, container);
    }
    Ok(true)
}
