//! The queue actor: it owns the one ledger, and every request that has not been granted.

mod groups;
mod marking;
mod relays;
mod reports;
mod resize;
mod rows;
mod submit;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    rc::Rc,
    sync::Arc,
};

use actix::{Context, Handler, Message};
pub use groups::{Retry, StopApplication, Sweep, Withdraw};
pub use reports::{Explain, ListQueue, Load, MeasureLoad, MemoryShort, Observed, OutsideWait, SampleTargets};
pub use resize::Resize;
pub use rows::Saved;
pub use submit::{Accepted, Submit};

use super::{
    Node, allocation,
    commands::{self, Addressed, Reply},
    launcher::Launcher,
    supervision::{Key, supervised},
    timers::{Chore, Errand, sleep_until},
};
use crate::{
    files::Ended,
    model::{
        AllocationId, Code, Moment, Reason, Refusal, Step,
        records::{AllocationEvent, AllocationPhase, ContainerEvent, Ending, Revival, Verdict},
    },
    platform::clock,
    scheduling::{Action, Decision, Scheduler},
};

pub struct Queue {
    launcher: Rc<Launcher>,
    scheduler: Scheduler,
    /// Rows that the scheduler has not been given yet, with the reason.
    held_back: BTreeMap<AllocationId, rows::HeldBack>,
    timeouts: HashMap<AllocationId, Errand>,
    resizing: HashSet<AllocationId>,
    marking: marking::Marking,
    drain: Chore<Moment>,
}

supervised!(Queue, rebuild);

pub fn start(launcher: &Rc<Launcher>) {
    let shared = launcher.clone();
    launcher.registry.start(Key::Queue, move || Queue {
        scheduler: Scheduler::new(shared.policy.clone()),
        launcher: shared.clone(),
        held_back: Default::default(),
        timeouts: HashMap::new(),
        resizing: Default::default(),
        marking: Default::default(),
        drain: Chore::default(),
    });
}

pub fn tell<M: Message<Result: Send> + Send + 'static>(node: &Node, message: M)
where
    Queue: Handler<M>,
{
    node.registry.tell::<Queue, M>(&Key::Queue, message);
}

/// Declares a message of the queue, and the method that handles it.
macro_rules! handle {
    ($message:ty => $method:ident) => {
        $crate::actors::queue::handle!($message => $method -> ());
    };
    ($message:ty => $method:ident -> $answer:ty) => {
        impl actix::Message for $message {
            type Result = $answer;
        }

        impl actix::Handler<$message> for $crate::actors::queue::Queue {
            type Result = actix::MessageResult<$message>;

            fn handle(&mut self, message: $message, context: &mut Self::Context) -> Self::Result {
                let answer = self.$method(message, context);
                self.decide(context);
                actix::MessageResult(answer)
            }
        }
    };
}
use handle;

/// The board has records that the ledger has not seen.
pub struct Rebuild;
handle!(Rebuild => on_rebuild);

/// The allocation has nothing left to hold resources for.
pub struct Free(pub AllocationId);
handle!(Free => on_free);

/// The allocation is being released, or has a new kind of container.
pub struct Changed(pub AllocationId);
handle!(Changed => on_changed);

/// The node's health, drain or shutdown has changed, or tasks have come back from a relay.
#[derive(Clone)]
pub struct Reconsider;
handle!(Reconsider => reconsider);

impl Handler<Addressed> for Queue {
    type Result = Reply;

    fn handle(&mut self, Addressed(id, command): Addressed, context: &mut Context<Self>) -> Reply {
        if let Err(refusal) = self.leave_relay(id) {
            self.decide(context);
            return commands::ready(Err(refusal));
        }
        let mut state = self.launcher.board.lock();
        if state.entry(id).is_some_and(|entry| entry.allocation.is_granted()) {
            return commands::ready(Err(Refusal::new(Code::Retry, format!("allocation {id} is between actors"))));
        }
        state.single_out(id);
        drop(state);
        let (_, reply) = commands::carry_out(&self.launcher, id, command);
        self.free(id);
        self.decide(context);
        reply
    }
}

impl Queue {
    fn on_rebuild(&mut self, _: Rebuild, context: &mut Context<Self>) {
        self.rebuild(context);
    }

    fn on_free(&mut self, Free(id): Free, _: &mut Context<Self>) {
        // Tasks that have come back go before any that are handed over now.
        self.review_relays();
        self.free(id);
    }

    fn on_changed(&mut self, Changed(id): Changed, _: &mut Context<Self>) {
        let state = self.launcher.board.lock();
        match state.entry(id) {
            Some(entry) if matches!(entry.allocation.phase, AllocationPhase::Releasing(_)) => {
                self.scheduler.releasing(id)
            }
            Some(entry) if entry.allocation.outcome().is_none() => {
                _ = self.scheduler.resize(id, rows::demand(entry), clock::moment());
            }
            _ => {}
        }
    }

    fn reconsider(&mut self, _: Reconsider, context: &mut Context<Self>) {
        self.scheduler.set_closed(self.launcher.closed().map(|refusal| refusal.message));
        let deadline = self.launcher.board.lock().meta().drain_deadline;
        match deadline {
            Some(deadline) => self.drain.ensure(
                deadline,
                context,
                || sleep_until(deadline),
                |(), this, context| {
                    this.sweep(Sweep(Ending::taken(Reason::Preempted, "the node was drained").by("drain")), context);
                },
            ),
            None => self.drain.cancel(context),
        }
    }

    fn decide(&mut self, context: &mut Context<Self>) {
        if self.launcher.closing.get() {
            return;
        }
        self.review_relays();
        for decision in self.scheduler.decide(clock::moment()) {
            let launcher = &self.launcher;
            let mut state = launcher.board.lock();
            let id = match decision {
                Decision::Grant { id, row, devices } => {
                    state.grant(id, devices);
                    if state.array(row).is_none_or(|array| array.progress.waiting.is_empty()) {
                        self.timeouts.remove(&row);
                    }
                    self.marking.granted();
                    launcher.faults.reach(Step::Granted);
                    id
                }
                Decision::Preempt { id, action: Action::Pause, .. } => {
                    state.apply(id, AllocationEvent::Pause { by_preemption: true });
                    id
                }
                Decision::Preempt { id, grace, message, .. } => {
                    let grace = (!grace).then_some(std::time::Duration::ZERO);
                    state.end(
                        id,
                        &Ending { grace, ..Ending::taken(Reason::Preempted, message) },
                        launcher.settings.stop_grace.0,
                    );
                    id
                }
                Decision::Resume { id } => {
                    state.apply(id, AllocationEvent::Resume { by_preemption: true });
                    id
                }
            };
            drop(state);
            allocation::ensure(launcher, id);
        }
        self.mark_ahead(context);
    }

    /// If the allocation is over, takes it out of the ledger or the queue, and only then says so.
    fn free(&mut self, id: AllocationId) {
        let launcher = self.launcher.clone();
        let handed_over = launcher.keepers.heir(id).and_then(|(_, at)| at);
        self.extend_relay(id);
        let mut state = launcher.board.lock();
        let Some((entry, verdict)) = state.entry(id).and_then(|entry| Some((entry, entry.verdict()?))) else {
            // Something was added to it while this message was on its way.
            if state.entry(id).is_some_and(|entry| entry.allocation.is_granted()) {
                allocation::ensure(&launcher, id);
            }
            return;
        };
        let (row, application, granted) =
            (entry.allocation.row(), entry.allocation.application, entry.allocation.granted.is_some());
        let attached = entry.containers.iter().filter(|record| record.spec.request.attach.is_some());
        let attached: Vec<_> = attached.map(|record| record.run).collect();
        let heir = launcher.keepers.heir(id).map(|(leg, _)| leg);
        // The keeper's time, unless the records would then run backwards.
        let submitted = heir.and_then(|leg| Some(state.entry(leg.allocation)?.allocation.submitted));
        let earliest = entry.allocation.granted.into_iter().chain(submitted).map(|at| at.moment).max();
        let now = handed_over.filter(|at| Some(at.moment) >= earliest).unwrap_or_else(clock::now);
        if granted {
            let ran_to_end = matches!(&verdict, Verdict::Release(outcome) if outcome.succeeded());
            self.scheduler.free(id, ran_to_end, now.moment);
        } else if state.array(row).is_some() {
            self.scheduler.cancel(row, Some(id));
        } else {
            self.forget_row(row);
        }
        launcher.faults.reach(Step::Freed);
        let requeue = verdict == Verdict::Requeue;
        if requeue {
            state.apply_to_containers(id, |record| {
                let preempted = record.outcome().is_some_and(|outcome| outcome.reason == Reason::Preempted);
                preempted.then_some(ContainerEvent::Revive(Revival::Requeue))
            });
            // The tasks of an array share one demand in the queue.
            if let Some(spec) = state.array(row).map(|array| Arc::clone(&array.plan.spec)) {
                state.edit(id, |record| record.spec = spec);
            }
        }
        state.edit(id, |record| record.apply(AllocationEvent::Freed(verdict), now));
        if let Some(entry) = state.entry(id).filter(|_| requeue) {
            self.scheduler.enqueue(row, rows::demand(entry), id.alone(), clock::moment());
        }
        drop(state);
        attached.into_iter().for_each(|run| launcher.keepers.settle(run));
        heir.into_iter().for_each(|leg| self.grant_leg(leg, Some(now)));
        launcher.keepers.release(id);
        if !requeue {
            launcher.files.end(Ended::Allocation(id));
            self.close_if_finished(application);
        }
    }
}
