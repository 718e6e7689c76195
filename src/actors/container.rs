//! The container actor: it takes one container from pending to finished, through any restarts.

use std::{ops::ControlFlow, rc::Rc, sync::Arc};

use actix::{Context, Handler, Message};

use super::{
    Node, allocation,
    board::State,
    checks,
    launcher::Launcher,
    supervision::{Key, supervised},
    timers::{Chore, lease_runs_out, sleep_until},
};
use crate::{
    files::{Ended, Placement, Verdict},
    keeper::{RunStatus, Start},
    model::{
        Cause, ContainerId, Moment, Outcome, Reason, Step,
        records::{
            AllocationPhase, ContainerEvent, ContainerPhase, ContainerRecord, Ending, Home, Leftovers, Refit, Stop,
            Then, with_files,
        },
    },
    platform::clock,
};

pub struct ContainerActor {
    launcher: Rc<Launcher>,
    id: ContainerId,
    /// Told apart by attempt, so that no wait outlives the attempt it was for.
    chore: Chore<(u32, Purpose)>,
    lease: Chore<()>,
}

#[derive(PartialEq)]
enum Purpose {
    Dependencies,
    /// For the spec at this address, since a replacement has other files.
    Files(usize),
    Refit(Refit),
    Keeper,
    Readiness,
    Liveness,
    TimeLimit,
    Backoff(Moment),
    Stop(Moment),
}

/// An event to apply before looking again, or nothing to do for now.
type Next = ControlFlow<(), ContainerEvent>;

supervised!(ContainerActor, start);

/// Starts the container's actor, or has it look at its record.
pub fn ensure(launcher: &Rc<Launcher>, id: ContainerId) {
    if !wake(launcher, &id) {
        let shared = launcher.clone();
        launcher.registry.start(Key::Container(id.clone()), move || ContainerActor {
            launcher: shared.clone(),
            id: id.clone(),
            chore: Chore::default(),
            lease: Chore::default(),
        });
    }
}

pub fn wake(node: &Node, id: &ContainerId) -> bool {
    node.registry.tell::<ContainerActor, _>(&Key::Container(id.clone()), Look::Again)
}

pub fn renew(node: &Node, id: &ContainerId) {
    node.registry.tell::<ContainerActor, _>(&Key::Container(id.clone()), Look::Renewed);
}

enum Look {
    Again,
    Renewed,
}

impl Message for Look {
    type Result = ();
}

impl Handler<Look> for ContainerActor {
    type Result = ();

    fn handle(&mut self, look: Look, context: &mut Context<Self>) {
        if let Look::Renewed = look {
            self.lease.cancel(context);
        }
        self.advance(context);
    }
}

/// What a keeper knows about a run that the record does not say yet.
pub fn news(record: &ContainerRecord, status: Option<RunStatus>) -> Option<ContainerEvent> {
    let over = |outcome| Some(ContainerEvent::Ended { outcome, at: clock::now() });
    match (status, &record.phase) {
        _ if !record.is_underway() || record.spec.is_process_less() => None,
        (Some(RunStatus::Running { pid, started }), _) if record.pid().is_none() => {
            Some(ContainerEvent::Started { pid, at: started })
        }
        (Some(RunStatus::Ended { outcome, started, ended }), _) => Some(match started {
            Some(at) if record.started.is_none() => ContainerEvent::Ran(at),
            _ => ContainerEvent::Ended { outcome, at: ended },
        }),
        (Some(_), _) | (None, ContainerPhase::Starting) => None,
        (None, ContainerPhase::Stopping { pid: None, stop }) => over(stop.cause.clone().into()),
        (None, _) => over(Outcome::without_status(Reason::Lost, "its keeper and its keeper's journal are gone")),
    }
}

/// Applies an event. An end past the allocation's time limit is final whatever the restart policy,
/// though the keeper may report it before the allocation's own timer has fired.
pub fn take_in(state: &mut State, id: &ContainerId, event: ContainerEvent) {
    if let ContainerEvent::Ended { outcome, at } = &event
        && let Some(deadline) = state.entry(id.allocation).and_then(|entry| entry.allocation.deadline())
        && deadline <= at.moment
        && state.container(id).is_some_and(ContainerRecord::is_underway)
    {
        let cause = Cause::new(outcome.reason, outcome.message.clone());
        state.apply_to_container(id, ContainerEvent::Stop(Stop { cause, kill_at: deadline, then: Then::Finish }));
    }
    state.apply_to_container(id, event);
}

impl ContainerActor {
    fn start(&mut self, context: &mut Context<Self>) {
        self.advance(context);
    }

    fn advance(&mut self, context: &mut Context<Self>) {
        while let ControlFlow::Continue(event) = self.next(context) {
            self.apply(event);
        }
    }

    fn apply(&self, event: ContainerEvent) {
        let mut state = self.launcher.board.lock();
        let run = state.container(&self.id).filter(|record| record.is_underway()).map(|record| record.run);
        let step = match (&event, run) {
            (ContainerEvent::Started { .. }, _) => Some(Step::Started),
            (ContainerEvent::Ended { .. }, Some(run)) => {
                state.forget_after_commit(run);
                Some(Step::Exited)
            }
            _ => None,
        };
        take_in(&mut state, &self.id, event);
        step.into_iter().for_each(|step| self.launcher.faults.reach(step));
    }

    fn next(&mut self, context: &mut Context<Self>) -> Next {
        let (record, may_launch) = {
            let state = self.launcher.board.lock();
            let entry = state.entry(self.id.allocation).filter(|entry| entry.allocation.is_granted());
            (
                entry.and_then(|entry| entry.container(&self.id.name)).cloned(),
                entry.is_some_and(|entry| entry.may_launch()),
            )
        };
        let Some(record) = record else {
            // One that is stopped between attempts may see its allocation end first.
            if self.launcher.board.lock().container(&self.id).is_some_and(|record| record.spec.request.scratch) {
                self.launcher.files.discard(self.launcher.layout.container_work(&self.id));
            }
            return self.retire(context);
        };
        let status = self.launcher.keepers.status(record.run);
        let unsent = status.is_none();
        if let Some(event) = news(&record, status) {
            return ControlFlow::Continue(event);
        }
        self.hold_lease(&record, context);
        let request = &record.spec.request;
        match &record.phase {
            ContainerPhase::Finished(outcome) => return self.finish(&record, outcome, context),
            ContainerPhase::Stopping { stop, .. } => self.stop(&record, stop, context),
            ContainerPhase::Backoff { until } => {
                let over = |until| async move {
                    sleep_until(until).await;
                    Some(ContainerEvent::BackoffOver)
                };
                self.wait(&record, Purpose::Backoff(*until), context, || over(*until));
            }
            ContainerPhase::Running { .. } if record.spec.is_process_less() => self.keep_time(&record, context),
            _ if !may_launch || self.launcher.closing.get() => self.chore.cancel(context),
            ContainerPhase::Localizing => self.place_files(&record, context),
            ContainerPhase::Pending | ContainerPhase::Running { .. } if !record.refits.is_empty() => {
                self.refit(&record, record.refits[0].clone(), context);
            }
            ContainerPhase::Pending if !record.prepared => return self.prepare(&record, context),
            ContainerPhase::Pending if request.attach.is_some_and(|ticket| !self.launcher.attachments.has(ticket)) => {}
            ContainerPhase::Pending
                if !record.spec.is_process_less() && !self.launcher.keepers.has_room(self.id.allocation) =>
            {
                let keepers = self.launcher.keepers.clone();
                self.chore.ensure(
                    (record.attempts, Purpose::Keeper),
                    context,
                    || keepers.turn(),
                    |(), this, context| {
                        this.chore.cancel(context);
                        this.advance(context);
                    },
                );
            }
            ContainerPhase::Pending => {
                return ControlFlow::Continue(ContainerEvent::Launch(self.launcher.board.take_run()));
            }
            ContainerPhase::Starting if unsent => return self.send_start(&record),
            ContainerPhase::Starting => {}
            ContainerPhase::Running { ready, .. } => {
                let (purpose, check) = if *ready {
                    (Purpose::Liveness, &request.liveness)
                } else {
                    (Purpose::Readiness, &request.readiness)
                };
                let (launcher, id) = (self.launcher.clone(), self.id.clone());
                match check {
                    Some(check) => {
                        self.wait(&record, purpose, context, || checks::watch(launcher, id, check.clone(), *ready))
                    }
                    None => self.chore.cancel(context),
                }
            }
        }
        ControlFlow::Break(())
    }

    fn wait<F: Future<Output = Option<ContainerEvent>> + 'static>(
        &mut self,
        record: &ContainerRecord,
        purpose: Purpose,
        context: &mut Context<Self>,
        work: impl FnOnce() -> F,
    ) {
        self.chore.ensure((record.attempts, purpose), context, work, |event, this, context| {
            if let Some(event) = event {
                this.chore.cancel(context);
                this.apply(event);
                this.advance(context);
            }
        });
    }

    fn prepare(&mut self, record: &ContainerRecord, context: &mut Context<Self>) -> Next {
        let spec = record.spec.clone();
        let nothing_to_do = spec.request.files.is_empty() && !(spec.request.scratch && record.leftovers.is_some());
        let next = if nothing_to_do { ContainerEvent::Prepared } else { ContainerEvent::Localize };
        // A replacement or a rollback does not wait again for what the first attempt waited for.
        if spec.after.is_empty() || record.started.is_some() {
            return ControlFlow::Continue(next);
        }
        let (node, id) = (self.launcher.node.clone(), self.id.clone());
        self.wait(record, Purpose::Dependencies, context, || async move {
            let met =
                node.board.until_met(&spec.after, |unmet| node.board.lock().set_detail(&id, unmet.to_string())).await;
            Some(met.map_or_else(|why| failed(Reason::DependencyFailed, why), |()| next))
        });
        ControlFlow::Break(())
    }

    /// For its directory, with all the files that belong there.
    fn placement(&self, record: &ContainerRecord) -> Option<Placement> {
        let (state, layout) = (self.launcher.board.lock(), &self.launcher.layout);
        let entry = state.entry(self.id.allocation)?;
        let request = &record.spec.request;
        let files = with_files(if request.scratch { &[] } else { &entry.allocation.spec.files }, &request.files);
        let shared = allocation::placement(&self.launcher, &entry.allocation, files);
        // What a replacement put in the shared directory stays there when this container ends.
        let container = (record.home != Some(Home::Shared)).then(|| self.id.name.clone());
        let directory = entry.private_dir(record, layout).unwrap_or_else(|| shared.directory.clone());
        Some(Placement { container, directory, ..shared })
    }

    fn refit(&mut self, record: &ContainerRecord, refit: Refit, context: &mut Context<Self>) {
        let (node, id, whole) = (self.launcher.node.clone(), self.id.clone(), self.placement(record));
        self.wait(record, Purpose::Refit(refit.clone()), context, || async move {
            let (Refit::Swap(files) | Refit::Restore(files) | Refit::Discard(files)) = refit.clone();
            let (placement, watcher, watched) = (Placement { files, ..whole? }, node.clone(), id.clone());
            let progress = move |text| watcher.board.lock().set_detail(&watched, text);
            // A crash must not leave the files of one spec with the record of another.
            node.board.durable_at_last().await;
            let done = match refit {
                Refit::Swap(_) => node.files.replace(placement, progress).await,
                Refit::Restore(_) => node.files.conclude(placement, Verdict::RollBack).await,
                Refit::Discard(_) => node.files.conclude(placement, Verdict::Commit).await,
            };
            match (done, &refit) {
                (Err(error), Refit::Swap(_)) => return Some(failed(Reason::FailedToStart, error.to_string())),
                (Err(error), _) => tracing::warn!(container = %id, %error, "can't conclude a replacement of files"),
                (Ok(()), _) => {}
            }
            Some(ContainerEvent::Refitted(refit))
        });
    }

    fn place_files(&mut self, record: &ContainerRecord, context: &mut Context<Self>) {
        let (node, id, placement) = (self.launcher.node.clone(), self.id.clone(), self.placement(record));
        let (spec, leftovers) = (record.spec.clone(), record.leftovers);
        self.wait(record, Purpose::Files(Arc::as_ptr(&record.spec).addr()), context, || async move {
            if leftovers.is_some() {
                // A crash may have lost the discard at the end of its last run.
                if spec.request.scratch {
                    node.files.discard(node.layout.container_work(&id));
                }
                node.files.tidied().await;
            }
            let watcher = node.clone();
            let progress = move |text| watcher.board.lock().set_detail(&id, text);
            let placed = match leftovers {
                _ if spec.request.files.is_empty() => Ok(()),
                Some(Leftovers::Kept) => node.files.replenish(placement?, progress).await,
                Some(Leftovers::Replaced) | None => node.files.place(placement?, progress).await,
            };
            Some(
                placed.map_or_else(
                    |error| failed(Reason::FailedToStart, error.to_string()),
                    |()| ContainerEvent::Prepared,
                ),
            )
        });
    }

    fn send_start(&self, record: &ContainerRecord) -> Next {
        let launcher = &self.launcher;
        let env = match launcher.board.environment(record.spec.env) {
            Ok(Some(env)) => env,
            Ok(None) => {
                return ControlFlow::Continue(failed(Reason::FailedToStart, "the store has lost its environment"));
            }
            Err(error) => return ControlFlow::Continue(failed(Reason::FailedToStart, error.to_string())),
        };
        let attachment = match record.spec.request.attach.map(|ticket| launcher.attachments.take(ticket)) {
            Some(None) => return ControlFlow::Break(()),
            taken => taken.flatten(),
        };
        let start = launcher
            .board
            .lock()
            .entry(self.id.allocation)
            .map(|entry| launcher.start(entry, record, env, clock::moment()));
        if let Some(start) = start {
            launcher.keepers.start(Start { attachment, ..start });
            launcher.faults.reach(Step::StartSent);
        }
        ControlFlow::Break(())
    }

    fn stop(&mut self, record: &ContainerRecord, stop: &Stop, context: &mut Context<Self>) {
        let (launcher, run, process_less) = (self.launcher.clone(), record.run, record.spec.is_process_less());
        let Stop { cause, kill_at, then } = stop.clone();
        // Its master runs it elsewhere only if it finds that the whole allocation was ending.
        let is_handed_back = launcher.board.lock().entry(self.id.allocation).is_some_and(|entry| {
            let allocation = &entry.allocation;
            allocation.outside.is_some()
                && allocation.spec.reusable
                && matches!(allocation.phase, AllocationPhase::Releasing(_))
        });
        self.wait(record, Purpose::Stop(kill_at), context, || async move {
            if process_less {
                sleep_until(kill_at).await;
                return Some(ContainerEvent::Ended { outcome: cause.into(), at: clock::now() });
            }
            // Were the daemon to crash with the process stopped and this unsaved, nothing would start it again.
            if then != Then::Finish || is_handed_back {
                _ = launcher.board.durable().await;
            }
            launcher.faults.reach(Step::StopRecorded);
            launcher.keepers.stop(run, cause, kill_at.since(clock::moment()));
            launcher.faults.reach(Step::StopSent);
            None
        });
    }

    /// For a process-less container, which has no keeper to do it.
    fn keep_time(&mut self, record: &ContainerRecord, context: &mut Context<Self>) {
        let Some((limit, started)) = record.spec.request.time_limit.zip(record.started) else { return };
        let (spec, stop_grace) = (record.spec.clone(), self.launcher.settings.stop_grace.0);
        self.wait(record, Purpose::TimeLimit, context, || async move {
            sleep_until(started.moment + limit.0).await;
            let ending = Ending::taken(Reason::Timeout, format!("it reached its time limit of {limit}"));
            Some(ContainerEvent::Stop(ending.stop(&spec, stop_grace, clock::moment())))
        });
    }

    fn hold_lease(&mut self, record: &ContainerRecord, context: &mut Context<Self>) {
        let Some(lease) = record.spec.request.lease else { return };
        let ending = Ending::given(Reason::Expired, format!("its lease of {lease} was not renewed"));
        let spec = record.spec.clone();
        self.lease.ensure(
            (),
            context,
            || lease_runs_out(lease.0),
            move |(), this, context| {
                this.apply(ContainerEvent::Stop(ending.stop(
                    &spec,
                    this.launcher.settings.stop_grace.0,
                    clock::moment(),
                )));
                this.advance(context);
            },
        );
    }

    fn finish(&self, record: &ContainerRecord, outcome: &Outcome, context: &mut Context<Self>) -> Next {
        let request = &record.spec.request;
        if !request.files.is_empty() {
            self.launcher.files.end(Ended::Container(self.id.clone()));
        }
        if request.scratch {
            self.launcher.files.discard(self.launcher.layout.container_work(&self.id));
        }
        if let Some(ticket) = request.attach {
            self.launcher.attachments.dismiss(ticket, outcome);
        }
        allocation::container_finished(&self.launcher, self.id.allocation, request.attach.map(|_| record.run));
        self.retire(context)
    }

    fn retire(&self, context: &mut Context<Self>) -> Next {
        self.launcher.registry.retire(&Key::Container(self.id.clone()), context);
        ControlFlow::Break(())
    }
}

fn failed(reason: Reason, message: impl Into<String>) -> ContainerEvent {
    ContainerEvent::Ended { outcome: Cause::new(reason, message).into(), at: clock::now() }
}
