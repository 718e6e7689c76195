//! The allocation actor: it lives from the grant until nothing is left to hold resources for.

use std::rc::Rc;

use actix::{Context, Handler, Message, ResponseFuture};

use super::{
    Node,
    commands::{self, Answer, Command, Touched},
    container,
    launcher::Launcher,
    queue,
    supervision::{Key, supervised},
    timers::{Chore, lease_runs_out, sleep_until},
};
use crate::{
    files::Placement,
    model::{
        AllocationId, ContainerId, Reason, Refusal, RunId,
        records::{AllocationEvent, AllocationPhase, AllocationRecord, ContainerEvent, ContainerPhase, Ending},
    },
};

pub struct AllocationActor {
    launcher: Rc<Launcher>,
    id: AllocationId,
    /// What the keeper was last told. A fresh actor does not know.
    frozen: Option<bool>,
    preparation: Chore<()>,
    time_limit: Chore<()>,
    lease: Chore<()>,
}

supervised!(AllocationActor, start);

/// Starts the allocation's actor, or has it look at its record and its containers.
pub fn ensure(launcher: &Rc<Launcher>, id: AllocationId) {
    if !launcher.registry.tell::<AllocationActor, _>(&Key::Allocation(id), Look::AtEverything) {
        let shared = launcher.clone();
        launcher.registry.start(Key::Allocation(id), move || AllocationActor {
            launcher: shared.clone(),
            id,
            frozen: None,
            preparation: Chore::default(),
            time_limit: Chore::default(),
            lease: Chore::default(),
        });
    }
}

/// `attached` is the container's run, if a client waits to hear of its end.
pub fn container_finished(node: &Node, id: AllocationId, attached: Option<RunId>) {
    node.registry.tell::<AllocationActor, _>(&Key::Allocation(id), Look::ContainerFinished { attached });
}

enum Look {
    AtEverything,
    ContainerFinished { attached: Option<RunId> },
}

impl Message for Look {
    type Result = ();
}

impl Handler<Look> for AllocationActor {
    type Result = ();

    fn handle(&mut self, look: Look, context: &mut Context<Self>) {
        match look {
            Look::AtEverything => self.start(context),
            Look::ContainerFinished { attached } => {
                // If that was its end, the queue tells the client, once the capacity is free.
                if let (true, Some(run)) = (self.advance(context), attached) {
                    self.launcher.keepers.settle(run);
                }
            }
        }
    }
}

impl Handler<commands::Addressed> for AllocationActor {
    type Result = ResponseFuture<Result<Answer, Refusal>>;

    fn handle(
        &mut self,
        commands::Addressed(id, command): commands::Addressed,
        context: &mut Context<Self>,
    ) -> Self::Result {
        // An end is safe whatever the keeper has done meanwhile, and must work on one that hangs.
        if let Err(refusal) = self.launcher.leave_relay(id)
            && !matches!(command, Command::End(_))
        {
            return commands::ready(Err(refusal));
        }
        if let Command::Renew(_) = command {
            self.lease.cancel(context);
        }
        let (touched, answer) = commands::carry_out(&self.launcher, id, command);
        match touched {
            Touched::Nothing => _ = self.advance(context),
            Touched::Container(name) => container::ensure(&self.launcher, ContainerId { allocation: id, name }),
            Touched::Everything => self.start(context),
        }
        answer
    }
}

impl AllocationActor {
    fn start(&mut self, context: &mut Context<Self>) {
        let containers: Vec<_> = {
            let state = self.launcher.board.lock();
            let all = state.entry(self.id).into_iter().flat_map(|entry| &entry.containers);
            all.map(|record| (record.name.clone(), record.is_finished())).collect()
        };
        // First, so that a thaw reaches the keeper before any start does.
        self.advance(context);
        for (name, finished) in containers {
            let id = ContainerId { allocation: self.id, name };
            if finished {
                // One that was ended before it started has an actor that has yet to notice.
                container::wake(&self.launcher, &id);
            } else {
                container::ensure(&self.launcher, id);
            }
        }
    }

    /// Says whether the allocation goes on.
    fn advance(&mut self, context: &mut Context<Self>) -> bool {
        let state = self.launcher.board.lock();
        let going = state.entry(self.id).filter(|entry| entry.allocation.is_granted() && entry.verdict().is_none());
        let record = going.map(|entry| entry.allocation.clone());
        drop(state);
        let Some(record) = record else {
            queue::tell(&self.launcher, queue::Free(self.id));
            self.launcher.registry.retire(&Key::Allocation(self.id), context);
            return false;
        };
        let paused = matches!(record.phase, AllocationPhase::Paused { .. });
        if self.frozen.replace(paused) != Some(paused) {
            self.launcher.keepers.freeze(self.id, paused);
        }
        if let AllocationPhase::Releasing(_) = record.phase {
            self.preparation.cancel(context);
        } else {
            self.prepare(&record, context);
            self.keep_time(&record, context);
        }
        true
    }

    fn end(&mut self, ending: &Ending, context: &mut Context<Self>) {
        commands::end(&self.launcher, self.id, ending);
        self.start(context);
    }

    fn keep_time(&mut self, record: &AllocationRecord, context: &mut Context<Self>) {
        if let Some((limit, deadline)) = record.spec.time_limit.zip(record.deadline()) {
            self.time_limit.ensure(
                (),
                context,
                || sleep_until(deadline),
                move |(), this, context| {
                    this.end(&Ending::taken(Reason::Timeout, format!("it reached its time limit of {limit}")), context);
                },
            );
        }
        if let Some(lease) = record.spec.lease {
            self.lease.ensure(
                (),
                context,
                || lease_runs_out(lease.0),
                move |(), this, context| {
                    this.end(&Ending::given(Reason::Expired, format!("its lease of {lease} was not renewed")), context);
                },
            );
        }
    }

    /// Places its files, and waits for the disk to hear of the grant where that is needed.
    fn prepare(&mut self, record: &AllocationRecord, context: &mut Context<Self>) {
        if record.prepared {
            return;
        }
        let (node, record) = (self.launcher.node.clone(), record.clone());
        let work = || async move {
            let id = record.id;
            if node.board.lock().start_awaits_sync(id) {
                node.board.durable_at_last().await;
            }
            if record.spec.files.is_empty() {
                return Ok(());
            }
            let localize = |record: &crate::model::records::ContainerRecord| {
                (record.phase == ContainerPhase::Pending).then_some(ContainerEvent::Localize)
            };
            node.board.lock().apply_to_containers(id, localize);
            let watcher = node.clone();
            let progress = move |text: String| watcher.board.lock().set_details(id, &text);
            let placement = placement(&node, &record, record.spec.files.clone());
            if record.keeps_files {
                node.files.replenish(placement, progress).await
            } else {
                node.files.place(placement, progress).await
            }
        };
        self.preparation.ensure((), context, work, |placed, this, context| match placed {
            Ok(()) => {
                let mut state = this.launcher.board.lock();
                state.apply(this.id, AllocationEvent::Prepared);
                state.apply_to_containers(this.id, |record| {
                    (record.phase == ContainerPhase::Localizing).then_some(ContainerEvent::Localized)
                });
                drop(state);
                this.start(context);
            }
            Err(error) => this.end(&Ending::given(Reason::FailedToStart, error.to_string()), context),
        });
    }
}

/// For the directory that the allocation's containers share.
pub fn placement(node: &Node, record: &AllocationRecord, files: Vec<crate::model::FileSpec>) -> Placement {
    Placement {
        user: record.spec.user.clone(),
        application: record.application,
        allocation: record.id,
        container: None,
        directory: record.work_dir(&node.layout),
        files,
    }
}
