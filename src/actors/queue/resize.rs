//! Changing the size or class of a live allocation.
//!
//! The ledger first holds the larger of the old and the new size, then the keeper changes the
//! limits, and only then does the ledger let go of the rest. So a refusal at either step changes nothing.

use std::sync::Arc;

use actix::{ActorFutureExt, AsyncContext, Context, Handler, Message, WrapFuture};
use tokio::sync::oneshot;

use super::{Queue, rows};
use crate::{
    actors::{commands::Answer, launch},
    keeper,
    model::{
        AllocationId, Code, Refusal, ResizeRequest, Resources,
        records::{AllocationPhase, AllocationSpec, Entry},
    },
    platform::clock,
};

#[derive(Clone)]
pub struct Resize(pub AllocationId, pub ResizeRequest);

impl Message for Resize {
    type Result = Result<Answer, Refusal>;
}

impl Handler<Resize> for Queue {
    type Result = crate::actors::commands::Reply;

    fn handle(&mut self, Resize(id, request): Resize, context: &mut Context<Self>) -> Self::Result {
        let (reply, answer) = oneshot::channel();
        let begun = self.resize(id, &request, reply, context);
        self.decide(context);
        Box::pin(async move {
            begun?;
            answer.await.unwrap_or_else(|_| Err(Refusal::new(Code::Retry, "the queue was restarted")))
        })
    }
}

fn with_spec(entry: &Entry, spec: AllocationSpec) -> Entry {
    let mut entry = entry.clone();
    entry.allocation.spec = Arc::new(spec);
    entry
}

impl Queue {
    fn resize(
        &mut self,
        id: AllocationId,
        request: &ResizeRequest,
        reply: oneshot::Sender<Result<Answer, Refusal>>,
        context: &mut Context<Self>,
    ) -> Result<(), Refusal> {
        self.leave_relay(id)?;
        let entry = self.launcher.board.lock().peek(id).map(std::borrow::Cow::into_owned);
        let entry = match entry {
            Some(entry) if entry.allocation.task.is_some() && entry.allocation.phase == AllocationPhase::Queued => {
                return Err(Refusal::conflict(format!("task {id} can't be resized while it waits in its array")));
            }
            Some(entry)
                if !matches!(entry.allocation.phase, AllocationPhase::Releasing(_) | AllocationPhase::Released(_)) =>
            {
                entry
            }
            _ => return Err(Refusal::conflict(format!("allocation {id} has ended"))),
        };
        let old = &*entry.allocation.spec;
        let new = AllocationSpec {
            resources: request.resources.over(&old.resources),
            class: request.class.unwrap_or(old.class),
            ..old.clone()
        };
        let resized = with_spec(&entry, new.clone());
        self.scheduler.check(&rows::demand(&resized))?;
        if !entry.allocation.is_granted() {
            self.launcher.board.lock().edit(id, |record| record.spec = resized.allocation.spec);
            self.forget_row(id);
            self.admit(id, false, context);
            _ = reply.send(Ok(Answer::Done));
            return Ok(());
        }
        if self.resizing.contains(&id) {
            return Err(Refusal::new(Code::Retry, format!("allocation {id} is being resized")));
        }
        let (cpu, memory_bytes) =
            (old.resources.cpu.max(new.resources.cpu), old.resources.memory_bytes.max(new.resources.memory_bytes));
        let both =
            AllocationSpec { resources: Resources { cpu, memory_bytes, ..new.resources.clone() }, ..new.clone() };
        self.scheduler.resize(id, rows::demand(&with_spec(&entry, both)), clock::moment())?;
        self.resizing.insert(id);
        let limited =
            self.launcher.keepers.update(id, launch::limits(&resized.allocation), keeper::record(&resized.allocation));
        context.spawn(limited.into_actor(self).map(move |limited, this, context| {
            this.resizing.remove(&id);
            let mut state = this.launcher.board.lock();
            if limited.is_ok() && state.entry(id).is_some_and(|entry| entry.allocation.outcome().is_none()) {
                state.edit(id, |record| {
                    let spec = Arc::make_mut(&mut record.spec);
                    (spec.resources, spec.class) = (new.resources, new.class);
                });
                state.tell_allocation(id, "resized");
            }
            if let Some(entry) = state.entry(id) {
                _ = this.scheduler.resize(id, rows::demand(entry), clock::moment());
            }
            drop(state);
            this.decide(context);
            let refuse = |error| Refusal::conflict(format!("allocation {id} can't be resized: {error}"));
            _ = reply.send(limited.map(|()| Answer::Done).map_err(refuse));
        }));
        Ok(())
    }
}
