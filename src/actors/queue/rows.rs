//! Rows: a queued request, or all that waits of an array. Most go straight to the scheduler.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use actix::{AsyncContext, Context};

use super::{Queue, Reconsider, handle};
use crate::{
    actors::{
        allocation, attachments,
        board::State,
        timers::{Errand, sleep_until},
    },
    model::{
        AllocationId, ContainerId, Reason,
        records::{AllocationPhase, Ending, Entry, IdSet},
    },
    platform::clock,
    scheduling::{Demand, Held, Scheduler},
};

pub struct HeldBack {
    pub reason: String,
    /// It waits for the disk and nothing else.
    only_unsaved: bool,
    _wait: Option<Errand>,
}

pub fn demand(entry: &Entry) -> Arc<Demand> {
    let spec = &entry.allocation.spec;
    let command = entry.containers.first().map(|record| &record.spec.request.command);
    // Outside work all runs the same launch script, so its application tells more.
    let granter_group = entry.allocation.outside.is_some().then_some(entry.allocation.application);
    Arc::new(Demand {
        user: spec.owner.uid,
        class: spec.class,
        resources: spec.resources.clone(),
        priority: spec.priority,
        on_preempt: spec.on_preempt,
        requeueable: entry.is_requeueable(),
        process_less: entry.is_process_less(),
        outside: entry.allocation.outside.is_some(),
        constraints: spec.constraints.clone(),
        expect: spec.expect.map(|span| span.0),
        time_limit: spec.time_limit.map(|span| span.0),
        shape: BuildHasherDefault::<DefaultHasher>::new().hash_one((command, granter_group)),
        at_once: spec.at_once,
    })
}

/// A request like each that waits in the row, and their ids.
pub fn waiting_in(state: &State, row: AllocationId) -> Option<(Cow<'_, Entry>, IdSet)> {
    let queued = |entry: &&Entry| entry.allocation.phase == AllocationPhase::Queued;
    let Some(array) = state.array(row) else {
        return state.entry(row).filter(queued).map(|entry| (Cow::Borrowed(entry), IdSet::from_iter([row.alone()])));
    };
    let singled_out = state.entries_in(array.plan.ids()).filter(queued).map(|entry| entry.allocation.id.alone());
    let ids: IdSet = array.progress.waiting.ranges().chain(singled_out).collect();
    let mut like = array.plan.task(row, None);
    like.allocation.submitted.moment = array.progress.retried.map_or(array.plan.submitted.moment, |(_, at)| at);
    like.allocation.dependencies_met = array.progress.dependencies_met;
    (!ids.is_empty()).then_some((Cow::Owned(like), ids))
}

/// News of a row that waited outside the scheduler, or for too long.
enum News {
    WaitsFor(String),
    MayRun,
    Failed(Ending),
}

struct About(AllocationId, News);
handle!(About => hear);

/// These rows are on disk. Their own waits say so too, but may come after a question about them.
#[derive(Clone)]
pub struct Saved(pub Vec<AllocationId>);
handle!(Saved => saved);

impl Queue {
    /// Makes the ledger and the queue anew from the board.
    pub(super) fn rebuild(&mut self, context: &mut Context<Self>) {
        let launcher = self.launcher.clone();
        self.end_relays(|_| true);
        self.scheduler = Scheduler::new(launcher.policy.clone());
        (self.held_back, self.timeouts) = Default::default();
        let (mut granted, mut rows) = (Vec::new(), BTreeSet::new());
        let state = launcher.board.lock();
        rows.extend(state.arrays().map(|array| array.plan.first));
        for entry in state.entries().filter(|entry| entry.allocation.outcome().is_none()) {
            let record = &entry.allocation;
            self.expect_clients(entry);
            if let Some(since) = record.granted {
                let held = Held {
                    devices: record.devices.clone(),
                    since: since.moment,
                    paused_by_preemption: record.phase == AllocationPhase::Paused { by_preemption: true },
                    releasing: matches!(record.phase, AllocationPhase::Releasing(_)),
                };
                self.scheduler.restore(record.id, record.row(), demand(entry), held);
            }
            if record.is_granted() || entry.verdict().is_some() {
                granted.push(record.id);
            } else {
                rows.insert(record.row());
            }
        }
        drop(state);
        rows.into_iter().for_each(|row| self.admit(row, false, context));
        granted.into_iter().for_each(|id| allocation::ensure(&launcher, id));
        self.reconsider(Reconsider, context);
        self.decide(context);
    }

    pub(super) fn expect_clients(&self, entry: &Entry) {
        for record in entry.unfinished() {
            if let Some(ticket) = record.spec.request.attach {
                let id = ContainerId { allocation: entry.allocation.id, name: record.name.clone() };
                attachments::expect(&self.launcher, ticket, id);
            }
        }
    }

    /// Takes in a row from the board. With `unsaved`, it may not start before it is on disk.
    pub(super) fn admit(&mut self, row: AllocationId, unsaved: bool, context: &mut Context<Self>) {
        let launcher = self.launcher.clone();
        let state = launcher.board.lock();
        let Some((entry, ids)) = waiting_in(&state, row) else { return };
        let (record, demand, queue) = (&entry.allocation, demand(&entry), context.address());
        if let Some(timeout) = record.spec.queue_timeout.filter(|_| record.requeues == 0) {
            let (due, queue) = (record.submitted.moment + timeout.0, queue.clone());
            let ending =
                Ending::given(Reason::Timeout, format!("it was not granted within its queue timeout of {timeout}"));
            let wait = async move {
                sleep_until(due).await;
                queue.do_send(About(row, News::Failed(ending)));
            };
            self.timeouts.insert(row, Errand::new(wait));
        }
        let depends = !record.spec.after.is_empty() && !record.dependencies_met;
        if let Err(refusal) = self.scheduler.check(&demand) {
            // The node was restarted smaller. The request is kept for when it is put right.
            self.held_back.insert(row, HeldBack { reason: refusal.message, only_unsaved: false, _wait: None });
        } else if unsaved || depends {
            let (node, spec) = (launcher.node.clone(), record.spec.clone());
            let reason = spec.after.first().map_or_else(|| "being saved".into(), ToString::to_string);
            let wait = async move {
                if unsaved {
                    node.board.durable_at_last().await;
                }
                let waits_for = |unmet: &_| queue.do_send(About(row, News::WaitsFor(ToString::to_string(unmet))));
                let met = node.board.until_met(&spec.after, waits_for).await;
                let failed = |why| News::Failed(Ending::given(Reason::DependencyFailed, why));
                queue.do_send(About(row, met.map_or_else(failed, |()| News::MayRun)));
            };
            self.held_back.insert(row, HeldBack { reason, only_unsaved: !depends, _wait: Some(Errand::new(wait)) });
        } else {
            ids.ranges().for_each(|ids| self.scheduler.enqueue(row, demand.clone(), ids, clock::moment()));
        }
    }

    fn hear(&mut self, About(row, news): About, _: &mut Context<Self>) {
        match news {
            News::WaitsFor(reason) => _ = self.held_back.entry(row).and_modify(|held| held.reason = reason),
            News::MayRun => self.let_run(row),
            News::Failed(ending) => self.end_row(row, &ending),
        }
    }

    fn saved(&mut self, Saved(rows): Saved, _: &mut Context<Self>) {
        for row in rows {
            if self.held_back.get(&row).is_some_and(|held| held.only_unsaved) {
                self.let_run(row);
            }
        }
    }

    /// Gives the scheduler a row that was held back.
    fn let_run(&mut self, row: AllocationId) {
        let Some(held) = self.held_back.remove(&row) else { return };
        let mut state = self.launcher.board.lock();
        if !held.only_unsaved {
            state.set_dependencies_met(row);
        }
        if let Some((entry, ids)) = waiting_in(&state, row) {
            let demand = demand(&entry);
            ids.ranges().for_each(|ids| self.scheduler.enqueue(row, demand.clone(), ids, clock::moment()));
        }
    }

    pub(super) fn forget_row(&mut self, row: AllocationId) {
        self.scheduler.cancel(row, None);
        self.held_back.remove(&row);
        self.timeouts.remove(&row);
    }

    /// Ends all that waits in a row.
    pub(super) fn end_row(&mut self, row: AllocationId, ending: &Ending) {
        let launcher = self.launcher.clone();
        let mut state = launcher.board.lock();
        let application = state.array(row).map(|array| array.plan.application);
        state.drop_waiting(row, None, &ending.cause.clone().into());
        let singled_out = waiting_in(&state, row).map(|(_, ids)| ids).unwrap_or_default();
        let ids: Vec<_> = singled_out.ranges().flatten().map(AllocationId).collect();
        ids.iter().for_each(|id| state.end(*id, ending, launcher.settings.stop_grace.0));
        drop(state);
        self.forget_row(row);
        ids.into_iter().for_each(|id| self.free(id));
        application.into_iter().for_each(|id| self.close_if_finished(id));
    }
}
