//! One attempt of one task, on its node. Restarts, checks and limits are the node's own.

use std::{collections::BTreeMap, sync::Arc, thread, time::Duration};

use super::{
    Master,
    holding::{BETWEEN_TRIES, Link},
};
use crate::{
    client::{Chunk, Error, View},
    cluster::{
        dispatch::Report,
        output::{Line, run_in},
        spec::{BROUGHT, Member},
    },
    model::{
        AllocationId, Code, Container, ContainerId, ContainerRequest, FileSpec, LogPiece, LogQuery, Name, Outcome,
        Reason, Refusal, Restart, SequenceRequest, SequenceStep, SequenceTask, Size, Span, Stream, Timestamp, Until,
        records::with_files,
    },
    platform::clock,
};

/// A task that ends within this is never recorded as running, and its node may run the next without being asked.
const BRIEF: Duration = Duration::from_millis(250);
const MOST_FOLLOWERS: u64 = 127;
/// In one call, but for the last item.
const MOST_ITEM_BYTES: usize = 64 << 10;
/// The ends that a task has no part in.
const TAKEN: [Reason; 4] = [Reason::Lost, Reason::Leaked, Reason::Preempted, Reason::Expired];
const LONG_POLL: Duration = Duration::from_secs(30);
/// An unfinished line is held back until it is this long, so that tasks never share one.
const LINE_BYTES: usize = 256 << 10;

/// `t17`, or with several containers `t17.0`, `t17.1` and so on. It is what makes a start safe to repeat.
pub fn container_name(member: &Member, task: u64, place: usize) -> Name {
    let name = if member.containers.len() == 1 { format!("t{task}") } else { format!("t{task}.{place}") };
    name.parse().expect("it has only letters, digits and dots")
}

pub fn task_of(name: &Name) -> Option<u64> {
    name.as_str().strip_prefix('t')?.split('.').next()?.parse().ok()
}

#[derive(Clone, Copy)]
struct Runner<'a> {
    master: &'a Arc<Master>,
    link: &'a Arc<Link>,
    task: u64,
    index: usize,
    member: &'a Member,
}

/// A task, and its container.
type Unfinished = (u64, Container);
type Runs = Vec<(u64, Arc<Link>)>;

impl Master {
    /// Runs this task, and then each that its end makes room for.
    fn run(self: &Arc<Self>, task: u64, link: Arc<Link>) {
        let (mut next, mut followers) = (Some((task, link)), 0);
        while let Some((task, link)) = next {
            let mut runs = self.run_one(task, &link, &mut followers);
            next = runs.pop();
            self.run_each(runs);
        }
        self.heartbeat.ring();
    }

    pub(super) fn run_each(self: &Arc<Self>, runs: Runs) {
        runs.into_iter().for_each(|(task, link)| self.spawn("runner", move |master| master.run(task, link)));
    }

    /// `followers` is how many more tasks to offer the node with it. That grows while they end at once.
    pub(super) fn run_one(self: &Arc<Self>, task: u64, link: &Arc<Link>, followers: &mut u64) -> Runs {
        let index = self.spec.member_of(task).expect("only the application's tasks are run");
        let mut runner = Runner { master: self, link, task, index, member: &self.spec.members[index] };
        if runner.member.containers.len() > 1 {
            return runner
                .report(runner.start_all().and_then(|started| runner.attempt(started)).map(|end| vec![end]), false);
        }
        let (ended, running) = match runner.run_sequence(*followers) {
            Ok(started) => started,
            Err(error) => return runner.report(Err(error), false),
        };
        *followers = (2 * ended.len() as u64).min(MOST_FOLLOWERS);
        let runs = runner.report(Ok(ended), running.is_some());
        let Some((task, container)) = running else { return runs };
        self.run_each(runs);
        runner.task = task;
        runner.report(runner.attempt(vec![container]).map(|end| vec![end]), false)
    }
}

impl Runner<'_> {
    fn report(&self, reports: Result<Vec<Report>, Error>, goes_on: bool) -> Runs {
        let (master, link) = (self.master, self.link);
        let refused = |reason, error: &Error, cut_short| {
            Ok(vec![Report::new(Outcome::without_status(reason, error.to_string()), cut_short)])
        };
        let reports = reports.or_else(|error| match error.code() {
            Some(Code::Invalid | Code::TooLarge) => refused(Reason::FailedToStart, &error, false),
            Some(Code::Conflict) => refused(Reason::Lost, &error, true),
            _ => Err(link.explain(&error)),
        });
        let (pressing, runs) = master.decide_runs(|dispatcher, now| {
            match reports {
                Ok(reports) => dispatcher.finished(link.id, self.task, reports, goes_on, now),
                Err(why) => dispatcher.failed(link.id, why, false, now),
            }
            dispatcher.is_pressing(link.id)
        });
        if pressing {
            master.recording.ring();
        }
        runs
    }

    /// The ends of its task and of the followers that ended at once, and the one that is still running, if any.
    fn run_sequence(&self, followers: u64) -> Result<(Vec<Report>, Option<Unfinished>), Error> {
        let followers = self.master.state.lock().dispatcher.followers(self.link.id, self.task, followers);
        let (numbers, mut tasks, mut bytes) = ([self.task].into_iter().chain(followers), Vec::new(), 0);
        for task in numbers.clone() {
            let next = Runner { task, ..*self }.naming(0)?;
            bytes += next.item.as_ref().map_or(0, |item| item.0.len());
            tasks.push(next);
            if bytes > MOST_ITEM_BYTES {
                break;
            }
        }
        let request = SequenceRequest { container: self.template(0), tasks, timeout: Span(BRIEF) };
        let reply = self.link.persist(|| self.link.allocation.run_sequence(&request))?;
        let mut ended = Vec::new();
        for (task, SequenceStep { container, printed }) in numbers.zip(reply.started) {
            if !container.has_reached(Until::Finished) {
                return Ok((ended, Some((task, container))));
            }
            let runner = Runner { task, ..*self };
            let container = if printed || self.master.watched[self.index] {
                runner.see_through(0, container, None)?
            } else {
                container
            };
            let ran = container.started_at.zip(container.ended_at).filter(|_| container.restarts == 0);
            ended.push(Report { ran, ..runner.judge(&[container], None)? });
        }
        Ok((ended, None))
    }

    /// Sees containers that have been started to their ends.
    fn attempt(&self, started: Vec<Container>) -> Result<Report, Error> {
        let began = self.master.decide(|dispatcher, _| dispatcher.began(self.link.id, self.task));
        let deadline =
            began.zip(self.member.time_limit).map(|(began, limit)| Timestamp(began.0 + limit.0.as_micros() as u64));
        let mut started = started.into_iter().enumerate();
        let (_, first) = started.next().expect("a member has a container");
        let ended: Vec<Container> = thread::scope(|scope| {
            let others: Vec<_> =
                started.map(|(place, each)| scope.spawn(move || self.see_through(place, each, deadline))).collect();
            let joined = others.into_iter().map(|other| other.join().expect("a panic ends the master"));
            [self.see_through(0, first, deadline)].into_iter().chain(joined).collect::<Result<_, _>>()
        })?;
        self.judge(&ended, deadline)
    }

    fn judge(&self, ended: &[Container], deadline: Option<Timestamp>) -> Result<Report, Error> {
        let outcomes = || ended.iter().filter_map(|container| container.outcome.as_ref());
        let outcome = outcomes().find(|outcome| !outcome.succeeded()).or(outcomes().next());
        let mut outcome = outcome.expect("a finished container has an outcome").clone();
        // What always restarts finishes only by a stop, though its process may have exited just before that came.
        let is_endless = |each: &ContainerRequest| each.restart == Restart::Always && each.restart_limit.is_none();
        if outcome.succeeded() && self.member.containers.iter().any(is_endless) {
            (outcome.reason, outcome.message) = (Reason::Stopped, "stopped as it was about to restart".into());
        }
        if let Some(limit) = self.member.time_limit
            && outcome.reason == Reason::Stopped
            && deadline.is_some_and(|deadline| deadline <= clock::wall())
        {
            (outcome.reason, outcome.message) = (Reason::Timeout, format!("it reached its time limit of {limit}"));
        }
        let cut_short = match outcome.reason {
            // Otherwise someone at the node has stopped this very task.
            Reason::Stopped => self.link.persist(|| self.link.allocation.get())?.has_reached(Until::Releasing),
            reason => TAKEN.contains(&reason),
        };
        Ok(Report {
            restarts: ended.iter().map(|container| container.restarts).sum(),
            ..Report::new(outcome, cut_short)
        })
    }

    /// As its node finds them.
    fn files(&self, files: &[FileSpec]) -> Vec<FileSpec> {
        let on_node = |file: &FileSpec| match file.source.starts_with(BROUGHT) {
            true => {
                FileSpec { source: self.link.directory.join(&file.source).to_string_lossy().into(), ..file.clone() }
            }
            false => file.clone(),
        };
        files.iter().map(on_node).collect()
    }

    fn naming(&self, place: usize) -> Result<SequenceTask, Error> {
        let (member, task) = (self.member, self.task);
        let item = self.master.items.as_ref().zip(member.item(task)).map(|(items, number)| items.get(number));
        let item = item.transpose().map_err(|why| Refusal::invalid(format!("can't read its item: {why}")))?;
        Ok(SequenceTask { name: container_name(member, task, place), index: member.index(task), item })
    }

    fn request(&self, place: usize) -> Result<ContainerRequest, Error> {
        let SequenceTask { name, index, item } = self.naming(place)?;
        Ok(ContainerRequest { name: Some(name), index, item, ..self.template(place) })
    }

    fn template(&self, place: usize) -> ContainerRequest {
        let (member, mut request) = (self.member, self.member.containers[place].clone());
        request.env.insert("WHARF_NODE".into(), (&self.link.host).into());
        let memory = Size(member.resources.memory_bytes);
        request.memory = Some(request.memory.filter(|own| own.0 > 0).map_or(memory, |own| own.min(memory)));
        // The node keeps this even while no master is there to.
        request.time_limit = request.time_limit.into_iter().chain(member.time_limit).min();
        // Siblings with no directory or files of their own share that of their YARN container.
        request.scratch |= member.containers.len() == 1
            || !request.files.is_empty()
            || (request.cwd.is_some() && member.files.is_empty());
        if request.scratch {
            request.files = self.files(&with_files(&member.files, &request.files));
        }
        for after in &mut request.after {
            let sibling =
                member.containers.iter().position(|each| each.name.iter().any(|name| name.as_str() == after.target));
            after.target = container_name(member, self.task, sibling.expect("it waits only for siblings")).to_string();
        }
        request
    }

    /// Each after the siblings that it waits for, which its node must know by then.
    fn start_all(&self) -> Result<Vec<Container>, Error> {
        let (link, count) = (self.link, self.member.containers.len());
        let is_new =
            !link.persist(|| link.allocation.get())?.containers.iter().any(|each| task_of(&each.name).is_some());
        if is_new && !self.member.files.is_empty() {
            link.persist(|| link.allocation.localize(self.files(&self.member.files)))?;
        }
        let mut waiting: Vec<_> =
            (0..count).map(|place| Ok((place, self.request(place)?))).collect::<Result<_, Error>>()?;
        let mut started = BTreeMap::new();
        while !waiting.is_empty() {
            let is_known = |target: &str| started.values().any(|known: &Container| known.name.as_str() == target);
            let next =
                waiting.iter().position(|(_, request)| request.after.iter().all(|after| is_known(&after.target)));
            let (place, request) = waiting.remove(next.expect("a cycle is refused at submission"));
            started.insert(place, link.start(&request, Duration::ZERO)?);
        }
        Ok(started.into_values().collect())
    }

    fn see_through(&self, place: usize, container: Container, deadline: Option<Timestamp>) -> Result<Container, Error> {
        let (request, live) = (&self.member.containers[place], !container.has_reached(Until::Finished));
        let own_name = request.name.clone().unwrap_or_else(Name::main);
        // A lone attempt meets the limit by its own.
        let deadline = deadline.filter(|_| request.restart != Restart::Never || self.member.containers.len() > 1);
        let watched = self.master.watched[self.index];
        if live && (watched || deadline.is_some()) {
            let (link, task, index, names) =
                (self.link.clone(), self.task, self.index, (container.name.clone(), own_name.clone()));
            self.master
                .spawn("tender", move |master| tend(&master, &link, (task, index), names, deadline).unwrap_or(()));
        }
        self.copy_output(&container.name, &own_name, live)?;
        let ended = self.link.finish(container)?;
        // One that was cut short will run again, so it settles nothing.
        let is_own = |outcome: &&Outcome| outcome.reason != Reason::Stopped && !TAKEN.contains(&outcome.reason);
        if watched && let Some(outcome) = ended.outcome.as_ref().filter(is_own) {
            tell(self.master, self.link, (self.task, self.index), own_name, Some(outcome.clone()));
        }
        Ok(ended)
    }

    /// For a call that may rightly be silent for ever. The holding's own thread notices a node that is gone.
    fn while_held<T>(&self, mut call: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        loop {
            match call() {
                Err(error)
                    if error.is_transient() && self.master.state.lock().dispatcher.holds(self.link.id, self.task) => {}
                answer => return answer,
            }
            thread::sleep(BETWEEN_TRIES);
        }
    }

    fn copy_output(&self, name: &Name, own_name: &Name, follow: bool) -> Result<(), Error> {
        let container = ContainerId { allocation: AllocationId(self.task), name: own_name.clone() };
        let keep = |piece: LogPiece| self.master.keep(&Line { run: run_in(self.link.id), piece });
        let whole_lines = self.master.spec.task_count() > 1 || self.member.containers.len() > 1;
        let mut pieces = self.link.allocation.container(name).merged_logs(LogQuery { follow, ..LogQuery::default() });
        let mut open: BTreeMap<Stream, LogPiece> = BTreeMap::new();
        while let Some(Chunk { dropped, output }) = self.while_held(|| pieces.next().transpose())? {
            let mut piece = LogPiece { container: container.clone(), ..output };
            match open.remove(&piece.stream) {
                Some(begun) if dropped > 0 => keep(begun),
                Some(mut begun) => {
                    begun.text.0.append(&mut piece.text.0);
                    piece = begun;
                }
                None => {}
            }
            let whole = memchr::memrchr(b'\n', &piece.text.0).map_or(0, |last| last + 1);
            if whole_lines && (1..LINE_BYTES).contains(&(piece.text.0.len() - whole)) {
                let (offset, text) = (piece.offset + whole as u64, crate::model::Text(piece.text.0.split_off(whole)));
                open.insert(piece.stream, LogPiece { offset, text, container: container.clone(), ..piece });
            }
            if !piece.text.0.is_empty() {
                keep(piece);
            }
        }
        open.into_values().for_each(keep);
        Ok(())
    }
}

/// Tells what waits for a container that it is ready, or how it ended.
fn tell(master: &Arc<Master>, link: &Link, (task, index): (u64, usize), name: Name, outcome: Option<Outcome>) {
    master.decide(|dispatcher, now| {
        if dispatcher.holds(link.id, task) {
            dispatcher.book.container_changed(index, name, outcome);
            dispatcher.advance(now);
        }
    });
    master.heartbeat.ring();
}

/// Waits for a container to be ready, and stops it at its task's time limit.
fn tend(
    master: &Arc<Master>,
    link: &Link,
    task: (u64, usize),
    (name, own_name): (Name, Name),
    deadline: Option<Timestamp>,
) -> Result<(), Error> {
    let (handle, mut until) = (link.allocation.container(name), Until::Ready);
    while until == Until::Ready || deadline.is_some() {
        let left = deadline.map_or(LONG_POLL, |deadline| deadline.since(clock::wall()).min(LONG_POLL));
        let container = link.persist(|| if left.is_zero() { handle.stop(None) } else { handle.poll(until, left) })?;
        if left.is_zero() || container.has_reached(Until::Finished) {
            break;
        }
        if container.ready && until == Until::Ready {
            tell(master, link, task, own_name.clone(), None);
            until = Until::Finished;
        } else if container.has_reached(until) {
            thread::sleep(BRIEF);
        }
    }
    Ok(())
}
