//! What callers can ask of an allocation. Its actor carries a command out, or the queue while it has none.

use std::{rc::Rc, sync::Arc};

use actix::{Message, ResponseFuture};

use super::{Node, admission::NewContainer, allocation, container, launcher::Launcher, queue};
use crate::{
    files::{Placement, remove_tree},
    model::{
        AllocationId, Cause, Code, ContainerId, FileSpec, Name, Reason, Refusal, ReplaceRequest, Span, TerminalSize,
        limits,
        records::{
            AllocationEvent, AllocationPhase, ContainerEvent, ContainerPhase, ContainerRecord, Digest, Ending, Entry,
            Revival, Stop, Then, with_files,
        },
    },
    platform::clock,
};

#[derive(Clone)]
pub enum Command {
    End(Ending),
    Pause,
    Resume,
    Renew(Option<Span>),
    Localize(Vec<FileSpec>),
    Add(Arc<NewContainer>),
    /// For the named container, or for each that has not finished.
    Container(Option<Name>, ContainerCommand),
}

#[derive(Clone)]
pub enum ContainerCommand {
    Stop(Ending),
    Signal(i32),
    /// Names who asked.
    Restart(String),
    Replace(Arc<ReplaceRequest>),
    Commit,
    RollBack,
    Renew,
    Resize(TerminalSize),
    Input {
        offset: u64,
        bytes: Arc<[u8]>,
        end: bool,
    },
}

pub enum Answer {
    Done,
    Added {
        name: Name,
        /// An earlier request with the same receipt made it.
        repeated: bool,
    },
    /// The offset that input has reached.
    Taken(u64),
}

#[derive(Clone)]
pub struct Addressed(pub AllocationId, pub Command);

impl Message for Addressed {
    type Result = Result<Answer, Refusal>;
}

/// Which actors have to look at their records after a command.
pub enum Touched {
    Nothing,
    Container(Name),
    Everything,
}

pub type Reply = ResponseFuture<Result<Answer, Refusal>>;

pub fn ready(result: Result<Answer, Refusal>) -> Reply {
    Box::pin(std::future::ready(result))
}

pub fn end(node: &Node, id: AllocationId, ending: &Ending) {
    node.board.lock().end(id, ending, node.settings.stop_grace.0);
    queue::tell(node, queue::Changed(id));
}

pub fn carry_out(launcher: &Rc<Launcher>, id: AllocationId, command: Command) -> (Touched, Reply) {
    let done = |touched| (touched, ready(Ok(Answer::Done)));
    let result = match command {
        Command::End(ending) => {
            end(launcher, id, &ending);
            Ok(done(Touched::Everything))
        }
        Command::Pause => pause(launcher, id, true).map(|()| done(Touched::Everything)),
        Command::Resume => pause(launcher, id, false).map(|()| done(Touched::Everything)),
        Command::Renew(lease) => renew(launcher, id, lease).map(|()| done(Touched::Nothing)),
        Command::Localize(files) => localize(launcher, id, files).map(|reply| (Touched::Nothing, reply)),
        Command::Add(new) => add(launcher, id, &new)
            .map(|(name, repeated)| (Touched::Container(name.clone()), ready(Ok(Answer::Added { name, repeated })))),
        Command::Container(Some(name), command) => {
            let container = ContainerId { allocation: id, name };
            on_container(launcher, &container, command).map(|reply| (Touched::Container(container.name), reply))
        }
        Command::Container(None, command) => on_each(launcher, id, &command).map(|()| done(Touched::Everything)),
    };
    result.unwrap_or_else(|refusal| (Touched::Nothing, ready(Err(refusal))))
}

/// Reads an allocation that is neither ending nor ended.
fn going<T>(node: &Node, id: AllocationId, read: impl FnOnce(&Entry) -> Result<T, Refusal>) -> Result<T, Refusal> {
    let state = node.board.lock();
    match state.entry(id) {
        Some(entry) if let AllocationPhase::Releasing(cause) = &entry.allocation.phase => {
            Err(Refusal::conflict(format!("allocation {id} is being released: {}", cause.message)))
        }
        Some(entry) if entry.allocation.outcome().is_none() && entry.verdict().is_none() => read(entry),
        _ => Err(Refusal::conflict(format!("allocation {id} has ended"))),
    }
}

fn pause(node: &Node, id: AllocationId, paused: bool) -> Result<(), Refusal> {
    let event = going(node, id, |entry| match (&entry.allocation.phase, paused) {
        (AllocationPhase::Queued, _) => Err(Refusal::conflict(format!("allocation {id} is still queued"))),
        (AllocationPhase::Paused { by_preemption: true }, false) => Err(Refusal::conflict(format!(
            "allocation {id} has yielded to guaranteed work, and resumes when there is room"
        ))),
        (_, true) => Ok(AllocationEvent::Pause { by_preemption: false }),
        (_, false) => Ok(AllocationEvent::Resume { by_preemption: false }),
    })?;
    node.board.lock().apply(id, event);
    Ok(())
}

fn renew(node: &Node, id: AllocationId, lease: Option<Span>) -> Result<(), Refusal> {
    match (going(node, id, |entry| Ok(entry.allocation.spec.lease))?, lease) {
        (_, Some(lease)) if lease.0.is_zero() => return Err(Refusal::invalid("lease: must be longer than zero")),
        (None, None) => return Err(Refusal::conflict(format!("allocation {id} has no lease"))),
        (present, Some(_)) if present != lease => {
            node.board.lock().edit(id, |record| Arc::make_mut(&mut record.spec).lease = lease);
        }
        _ => {}
    }
    Ok(())
}

/// The record changes only once the files are in place, so a failure costs the allocation nothing.
fn localize(launcher: &Launcher, id: AllocationId, files: Vec<FileSpec>) -> Result<Reply, Refusal> {
    let placements = going(launcher, id, |entry| {
        if !entry.allocation.prepared || !entry.allocation.is_granted() {
            return Err(Refusal::conflict(format!("allocation {id} is not active yet")));
        }
        let shared = || allocation::placement(launcher, &entry.allocation, files.clone());
        let own = entry.unfinished().filter(|record| {
            let request = &record.spec.request;
            record.prepared && !request.files.is_empty() && !request.scratch
        });
        let own = own.filter_map(|record| {
            let shared = shared();
            let directory = entry.private_dir(record, &launcher.layout).filter(|own| *own != shared.directory)?;
            Some(Placement { container: Some(record.name.clone()), directory, ..shared })
        });
        Ok([shared()].into_iter().chain(own).collect::<Vec<_>>())
    })?;
    let node = launcher.node.clone();
    Ok(Box::pin(async move {
        node.files.place_all(placements).await.map_err(|error| Refusal::invalid(error.to_string()))?;
        record_homes(&node, id);
        let mut state = node.board.lock();
        state.edit(id, |record| Arc::make_mut(&mut record.spec).files = with_files(&record.spec.files, &files));
        state.tell_allocation(id, "localized");
        Ok(Answer::Done)
    }))
}

/// Keeps each container in the directory that it has, though it or its allocation gains files.
fn record_homes(node: &Node, allocation: AllocationId) {
    let mut state = node.board.lock();
    for (name, home) in state.entry(allocation).map(Entry::unrecorded_homes).unwrap_or_default() {
        state.edit_container(&ContainerId { allocation, name }, |record| record.home = Some(home));
    }
}

fn add(launcher: &Rc<Launcher>, id: AllocationId, new: &NewContainer) -> Result<(Name, bool), Refusal> {
    let earlier = launcher.board.lock().entry(id).map(|entry| new.made_earlier(entry)).transpose()?;
    if let Some(name) = earlier.flatten() {
        return Ok((name, true));
    }
    let record = going(launcher, id, |entry| {
        if entry.containers.len() >= limits::LIVE_CONTAINERS && entry.unfinished().count() >= limits::LIVE_CONTAINERS {
            let message =
                format!("allocation {id} has {} unfinished containers, which is the limit", limits::LIVE_CONTAINERS);
            return Err(Refusal::new(Code::TooLarge, message));
        }
        let number = entry.containers.last().map_or(0, |last| last.number + 1);
        let free = |name: &Name| entry.container(name).is_none();
        let name = match new.spec.request.name.clone() {
            Some(name) if free(&name) => name,
            Some(name) => {
                return Err(Refusal::conflict(format!("allocation {id} already has a container named {name}")));
            }
            None if number == 0 => Name::main(),
            None => (number..).map(Name::numbered).find(free).expect("there are more numbers than containers"),
        };
        Ok(ContainerRecord { receipt: Some(new.receipt), ..ContainerRecord::new(name, number, new.spec.clone()) })
    })?;
    let container = ContainerId { allocation: id, name: record.name.clone() };
    let mut state = launcher.board.lock();
    new.env.iter().for_each(|(digest, env)| state.keep_environment(*digest, env.clone()));
    let dropped = state.add_container(id, record);
    state.tell_container(&container, "pending");
    let reusable = state.entry(id).is_some_and(|entry| entry.allocation.spec.reusable);
    drop(state);
    if let Some(ticket) = new.spec.request.attach {
        super::attachments::expect(launcher, ticket, container.clone());
    }
    if new.spec.is_process_less() || !reusable {
        queue::tell(launcher, queue::Changed(id));
    }
    if !dropped.is_empty() {
        let (layout, ids) =
            (launcher.layout.clone(), dropped.into_iter().map(move |name| ContainerId { allocation: id, name }));
        let directories = ids.flat_map(move |id| [layout.container_logs(&id), layout.container_work(&id)]);
        tokio::task::spawn_blocking(move || directories.for_each(|directory| _ = remove_tree(&directory)));
    }
    Ok((container.name, false))
}

fn on_each(launcher: &Launcher, id: AllocationId, command: &ContainerCommand) -> Result<(), Refusal> {
    let names: Vec<Name> = {
        let state = launcher.board.lock();
        state.entry(id).into_iter().flat_map(Entry::unfinished).map(|record| record.name.clone()).collect()
    };
    let results =
        names.into_iter().map(|name| on_container(launcher, &ContainerId { allocation: id, name }, command.clone()));
    // It is enough that one could take it.
    let best = results.map(|result| result.map(drop)).reduce(Result::or);
    best.unwrap_or_else(|| Err(Refusal::conflict(format!("allocation {id} has no unfinished container"))))
}

fn on_container(launcher: &Launcher, id: &ContainerId, command: ContainerCommand) -> Result<Reply, Refusal> {
    let record = launcher.board.lock().container(id).cloned();
    let record = record.ok_or_else(|| Refusal::conflict(format!("container {id} has ended")))?;
    let unfit = |why: &str| Refusal::conflict(format!("container {id} {why}"));
    let run = || match &record.phase {
        _ if record.spec.is_process_less() => Err(unfit("has no process")),
        _ if record.is_underway() => Ok(record.run),
        _ => Err(unfit(&format!("is {}, not running", record.state()))),
    };
    let stop = |ending: Ending| ending.stop(&record.spec, launcher.settings.stop_grace.0, clock::moment());
    let again = |Cause { reason, message }: Cause| {
        going(launcher, id.allocation, |_| Ok(()))?;
        match &record.phase {
            _ if record.spec.is_process_less() => Err(unfit("has no process")),
            _ if record.spec.request.attach.is_some() || record.spec.request.stdin => {
                Err(unfit("is attached to a client"))
            }
            ContainerPhase::Stopping { stop: Stop { then: Then::Finish, .. }, .. } => Err(unfit("is being stopped")),
            ContainerPhase::Finished(_) => Ok(ContainerEvent::Revive(Revival::Restart)),
            _ => Ok(ContainerEvent::Stop(Stop { then: Then::StartAgain, ..stop(Ending::given(reason, message)) })),
        }
    };
    let on_trial = || record.trial.as_ref().ok_or_else(|| unfit("has no uncommitted replacement"));
    let mut events = Vec::new();
    match command {
        ContainerCommand::Stop(ending) => events.push(ContainerEvent::Stop(stop(ending))),
        ContainerCommand::Signal(signal) => launcher.keepers.signal(run()?, signal),
        ContainerCommand::Restart(by) => events.push(again(Cause::new(Reason::Stopped, format!("restarted by {by}")))?),
        ContainerCommand::Replace(request) => {
            record_homes(launcher, id.allocation);
            events.extend([again(Cause::new(Reason::Stopped, "replaced"))?, replacement(launcher, &record, &request)?]);
        }
        ContainerCommand::Commit => events.push(on_trial().map(|_| ContainerEvent::Commit)?),
        ContainerCommand::RollBack => {
            on_trial()?;
            events.extend([again(Cause::new(Reason::Stopped, "rolled back"))?, ContainerEvent::RollBack]);
        }
        ContainerCommand::Renew if record.spec.request.lease.is_none() => return Err(unfit("has no lease")),
        ContainerCommand::Renew if record.is_finished() => return Err(unfit("has ended")),
        ContainerCommand::Renew => container::renew(launcher, id),
        ContainerCommand::Resize(size) => launcher.keepers.resize_terminal(run()?, size),
        ContainerCommand::Input { offset, bytes, end } => {
            let (taken, id) = (launcher.keepers.input(run()?, offset, bytes.to_vec(), end), id.clone());
            return Ok(Box::pin(async move {
                taken
                    .await
                    .map(Answer::Taken)
                    .map_err(|error| Refusal::conflict(format!("container {id} takes no input: {error}")))
            }));
        }
    }
    let mut state = launcher.board.lock();
    events.into_iter().for_each(|event| state.apply_to_container(id, event));
    Ok(ready(Ok(Answer::Done)))
}

fn replacement(node: &Node, record: &ContainerRecord, request: &ReplaceRequest) -> Result<ContainerEvent, Refusal> {
    let mut spec = (*record.spec).clone();
    if !request.command.is_empty() {
        spec.request.command.clone_from(&request.command);
    }
    spec.request.files = with_files(&spec.request.files, &request.files);
    if !request.env.is_empty() {
        let mut env = node.board.environment(spec.env)?.unwrap_or_default();
        Arc::make_mut(&mut env).extend(request.env.clone());
        let digest = *spec.env.insert(Digest::of_environment(&env));
        node.board.lock().keep_environment(digest, env);
    }
    Ok(ContainerEvent::Replace {
        spec: Arc::new(spec),
        files: request.files.clone(),
        commit_when_ready: request.commit,
    })
}
