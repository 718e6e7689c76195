//! One submitted application, from any machine: by its master while that runs, and else by its directory.

use std::{
    cell::{Cell, RefCell, RefMut},
    io::{self, Cursor},
    ops::Range,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    Attempt, ClusterError, Result, Status, StopOrder, TaskView,
    book::{Book, Entry},
    cannot,
    directory::{Directory, ITEMS, OUTPUT, RESULTS, SPEC, SUMMARY},
    items,
    manager::Manager,
    output::Output,
    placement::NO_STABLE_NODE,
    spec::{KIND, Spec},
    tape,
};
use crate::{
    client::{Chunk, Client, Method},
    model::{
        AllocationState, ApplicationState, LogPiece, LogQuery, Name, Outcome, Reason, Size, Span, Timestamp, Until,
        Waiting, records::IdSet,
    },
    platform::clock,
    yarn::{
        ids::ApplicationId,
        proto::{ApplicationPhase, ApplicationReport},
    },
};

/// Between looks at an application whose master does not answer.
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
const BETWEEN_READS: Duration = Duration::from_millis(250);
const MASTER_PATIENCE: Duration = Duration::from_secs(10);
/// A stop waits this long for a master that is between attempts. Then the ResourceManager ends the work.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub format: u32,
    pub status: Status,
}

pub struct Remote {
    manager: Arc<Manager>,
    pub(super) directory: Directory,
    pub(super) spec: Arc<Spec>,
    /// The results as far as they have been read.
    replayed: RefCell<(tape::Reader, Book)>,
    /// Since when the ResourceManager has been away, once it has answered.
    outage: Cell<Option<Option<Instant>>>,
    master: RefCell<Option<(String, Client)>>,
}

impl Remote {
    /// The file system has just answered, so it is waited for from now on.
    fn new(manager: Arc<Manager>, directory: Directory, spec: Spec) -> Self {
        let (spec, directory) = (Arc::new(spec), directory.patient(manager.patience.warn));
        let replayed = (tape::Reader::new(directory.join(RESULTS)), Book::new(spec.clone()));
        Self {
            manager,
            directory,
            spec,
            replayed: replayed.into(),
            outage: Cell::default(),
            master: RefCell::default(),
        }
    }

    /// One that the ResourceManager has just accepted.
    pub(super) fn submitted(manager: Arc<Manager>, directory: Directory, spec: Spec) -> Self {
        Self { outage: Some(None).into(), ..Self::new(manager, directory, spec) }
    }

    pub(super) fn open(manager: Arc<Manager>, directory: Directory, id: ApplicationId) -> Result<Self> {
        let url = directory.url();
        if let Some(spec) = directory.read_json(SPEC).map_err(cannot(format!("read {url}")))? {
            return Ok(Self::new(manager, directory, spec));
        }
        Err(ClusterError::Refused(match manager.report(id)? {
            Some(report) if report.kind != KIND => format!("{id} is not Wharf's but {}'s: use `yarn`", report.kind),
            Some(report) => format!("{id} has no directory at {url}: it is {}'s, or has expired", report.user),
            None => format!("there is no {id}: the ResourceManager does not know it, and {url} does not exist"),
        }))
    }

    pub fn id(&self) -> ApplicationId {
        self.spec.id
    }

    pub fn status(&self) -> Result<Status> {
        self.poll(Duration::ZERO)
    }

    /// Its status once it has ended, or when about `timeout` has passed.
    pub fn poll(&self, timeout: Duration) -> Result<Status> {
        let deadline = Instant::now() + timeout;
        loop {
            let (report, left) = (self.report(), deadline.saturating_duration_since(Instant::now()));
            let live = match report {
                Ok(Some(report)) if !report.has_ended() => match self.ask_master(&report, left) {
                    Some(status) => return Ok(described(status, Some(&report))),
                    None => Ok(report),
                },
                Ok(report) => return self.ended(report.as_ref()),
                Err(error) => match self.summary()? {
                    Some(status) => return Ok(status),
                    None if error.is_outage() && self.may_return() => Err(error),
                    None => return Err(error),
                },
            };
            if left.is_zero() {
                let reason = match &live {
                    Ok(report) => self.held_back(report).unwrap_or_else(|| delay(report)),
                    Err(error) => error.to_string(),
                };
                let mut status = self.recorded()?.status().unfinished();
                status.application.waiting = Some(Waiting { reason, estimated_wait_seconds: None });
                return Ok(described(status, live.as_ref().ok()));
            }
            thread::sleep(BETWEEN_LOOKS);
        }
    }

    /// Why its master won't start soon, if that is known.
    pub fn obstacle(&self) -> Option<String> {
        self.held_back(&self.report().ok()??)
    }

    fn held_back(&self, report: &ApplicationReport) -> Option<String> {
        let unplaced = report.phase() == ApplicationPhase::Accepted;
        if unplaced && self.spec.has_long_lived() && !self.manager.hosts().ok()?.iter().any(|host| host.takes(true)) {
            return Some(NO_STABLE_NODE.into());
        }
        report.awaits_a_turn().then(|| delay(report))
    }

    fn report(&self) -> Result<Option<ApplicationReport>> {
        self.manager.report(self.id()).inspect(|_| self.outage.set(Some(None)))
    }

    /// A ResourceManager that has answered is waited for as long as Hadoop's own clients wait.
    fn may_return(&self) -> bool {
        self.outage.update(|outage| outage.map(|since| since.or(Some(Instant::now()))));
        self.outage.get().flatten().is_some_and(|since| self.manager.patience.lasts(since.elapsed()))
    }

    fn master(&self, report: &ApplicationReport) -> Option<Client> {
        let mut known = self.master.borrow_mut();
        let address = format!("http://{}:{}", report.host, u16::try_from(report.port).ok()?);
        if known.as_ref().is_none_or(|(known, _)| *known != address) {
            let client = Client::remote(&address, None).ok()?.with_token(self.spec.client_token());
            *known = Some((address, client.with_patience(Duration::ZERO).with_timeout(MASTER_PATIENCE)));
        }
        known.as_ref().map(|(_, client)| client.clone())
    }

    fn ask_master(&self, report: &ApplicationReport, wait: Duration) -> Option<Status> {
        self.master(report)?.call(Method::GET, "/status").wait(Until::Finished, wait).fetch().ok()
    }

    fn unreadable(&self) -> impl FnOnce(io::Error) -> ClusterError + use<> {
        cannot(format!("read {}", self.directory.url()))
    }

    fn summary(&self) -> Result<Option<Status>> {
        Ok(self.directory.read_json(SUMMARY).map_err(self.unreadable())?.map(|Summary { status, .. }| status))
    }

    fn recorded(&self) -> Result<RefMut<'_, Book>> {
        let (mut reader, mut book) = RefMut::map_split(self.replayed.borrow_mut(), |(reader, book)| (reader, book));
        replay(&mut reader, |entry| book.apply(&entry)).map_err(self.unreadable()).map(|()| book)
    }

    /// Without a summary, its master did not live to see the end.
    fn ended(&self, report: Option<&ApplicationReport>) -> Result<Status> {
        if let Some(status) = self.summary()? {
            return Ok(described(status, report));
        }
        let (outcome, at) = cut_short(report);
        let mut book = self.recorded()?;
        book.abandon(&outcome, at);
        Ok(described(book.status(), report))
    }

    /// Returns once the stop is on record. An application that has ended is left as it is.
    pub fn stop(&self, grace: Option<Span>) -> Result {
        let order = StopOrder { by: self.spec.owner.clone(), grace };
        let may_pass = |error: &ClusterError| error.is_outage() && self.may_return();
        self.manager.patience.persist(format!("word of whether {} has stopped", self.id()), may_pass, || {
            self.deliver(&order).or_else(|error| self.summary()?.map(drop).ok_or(error))
        })
    }

    /// Each try gives the master its whole time, since it has to register again after an outage.
    fn deliver(&self, order: &StopOrder) -> Result {
        let began = Instant::now();
        while let Some(report) = self.report()?.filter(|report| !report.has_ended()) {
            let send = |master: Client| master.call(Method::POST, "/stop").json(order).fetch::<()>().is_ok();
            if self.master(&report).is_some_and(send) {
                break;
            }
            // With no results, no master has started anything that deserves its grace.
            let untouched = self.directory.has(RESULTS).is_ok_and(|has| !has);
            if untouched || began.elapsed() >= STOP_PATIENCE {
                self.manager.kill(self.id(), &format!("stopped by {}", order.by))?;
            }
            thread::sleep(BETWEEN_LOOKS);
        }
        Ok(())
    }

    /// The tasks that a number or a member's name stands for, or all.
    fn tasks(&self, part: Option<&Name>) -> Result<Range<u64>> {
        let count = self.spec.task_count();
        let Some(part) = part else { return Ok(1..count + 1) };
        let named = self.spec.members.iter().find(|member| member.name.as_ref() == Some(part));
        let numbered = part.as_str().parse().ok().filter(|task| (1..=count).contains(task)).map(|task| task..task + 1);
        named.map(|member| member.tasks()).or(numbered).ok_or_else(|| {
            ClusterError::Refused(format!("{} has nothing named {part}; its tasks are 1 to {count}", self.id()))
        })
    }

    /// What has been recorded, and with `follow` all that comes until the application has ended.
    pub fn output(
        self,
        part: Option<&Name>,
        query: LogQuery,
        warn: fn(String),
    ) -> Result<impl Iterator<Item = Result<Chunk<LogPiece>>> + use<>> {
        if query.attempt.is_some() {
            return Err(ClusterError::Refused(
                "--attempt counts restarts on one node; on a cluster use --since".into(),
            ));
        }
        let (tasks, mut following) = (self.tasks(part)?, query.follow);
        let mut output = Output::new(tape::Reader::new(self.directory.join(OUTPUT)), tasks, query);
        let mut next = move || loop {
            let chunk = output.next().map_err(self.unreadable())?;
            if std::mem::take(&mut output.trimmed) {
                let most = Size(self.spec.settings.output_bytes);
                warn(format!(
                    "earlier output is missing here: {} keeps its latest {most} (wharf.output-size)",
                    self.id()
                ));
            }
            match chunk {
                None if following => {
                    following = self.poll(BETWEEN_READS)?.application.state != ApplicationState::Finished
                }
                chunk => return Ok(chunk),
            }
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }

    fn each_entry(&self, take: impl FnMut(Entry)) -> Result {
        replay(&mut tape::Reader::new(self.directory.join(RESULTS)), take).map_err(self.unreadable())
    }

    pub(super) fn succeeded(&self) -> Result<IdSet> {
        let mut tasks = self.spec.retried.as_ref().map(|(_, tasks)| tasks.clone()).unwrap_or_default();
        self.each_entry(|entry| {
            if let Entry::Ended(task, Attempt { outcome: None, .. }) = entry {
                tasks.insert(task..task + 1);
            }
        })?;
        Ok(tasks)
    }

    /// One task with its recorded attempts. It reads all the results.
    pub fn task(&self, part: &Name) -> Result<TaskView> {
        let Range { start: task, end } = self.tasks(Some(part))?;
        if end - task > 1 {
            return Err(ClusterError::Refused(format!(
                "{part} is an array: give one of its tasks, {task} to {}",
                end - 1
            )));
        }
        // Asked first, so that results which come meanwhile are not missed, but needed only for a task with none.
        let report = self.report();
        let carried = self.spec.retried.as_ref().is_some_and(|(_, tasks)| tasks.contains(task));
        let (mut attempts, mut outcome) = (Vec::<Attempt>::new(), carried.then(|| Outcome::exited(0)));
        self.each_entry(|entry| {
            let last = matches!(entry, Entry::Ended(..));
            match entry {
                Entry::Began(id, mut attempt) | Entry::Ended(id, mut attempt) | Entry::Lost(id, mut attempt)
                    if id == task =>
                {
                    attempts.pop_if(|open| open.ended_at.is_none());
                    if last {
                        outcome = Some(attempt.outcome.get_or_insert_with(|| Outcome::exited(0)).clone());
                    }
                    attempts.push(attempt);
                }
                Entry::Dropped { tasks, outcome: why, .. } if tasks.contains(task) => outcome = Some(why),
                _ => {}
            }
        })?;
        if outcome.is_none() {
            let report = report?;
            outcome = report.as_ref().is_none_or(|report| report.has_ended()).then(|| cut_short(report.as_ref()).0);
        }
        let member = &self.spec.members[self.spec.member_of(task).expect("`tasks` gave the number")];
        let item = |number| items::nth(Cursor::new(self.directory.read(ITEMS, 0)?), number);
        Ok(TaskView {
            id: format!("{}/{task}", self.id()),
            name: member.name.clone(),
            index: member.index(task),
            item: member.item(task).map(item).transpose().map_err(self.unreadable())?,
            state: match (&outcome, attempts.last()) {
                (Some(_), _) => AllocationState::Released,
                (None, Some(Attempt { ended_at: None, .. })) => AllocationState::Active,
                (None, _) => AllocationState::Queued,
            },
            resources: member.resources.clone(),
            commands: member.containers.iter().map(|container| container.command.clone()).collect(),
            outcome,
            attempts,
        })
    }
}

/// Reads on to the present end of the results.
pub fn replay(reader: &mut tape::Reader, mut take: impl FnMut(Entry)) -> io::Result<()> {
    while let Some((missing, batch)) = reader.next()? {
        if missing > 0 {
            return Err(io::Error::other(format!("{missing} bytes of its results are missing")));
        }
        tape::lines(&batch).try_for_each(|entry| entry.map(&mut take))?;
    }
    Ok(())
}

/// How and when the tasks ended that no master reported.
fn cut_short(report: Option<&ApplicationReport>) -> (Outcome, Timestamp) {
    let Some(report) = report else {
        return (Outcome::without_status(Reason::Lost, "the ResourceManager has forgotten it"), clock::wall());
    };
    let outcome = match report.phase() {
        ApplicationPhase::Killed => Outcome::without_status(Reason::Stopped, one_line(&report.diagnostics)),
        _ => Outcome::without_status(Reason::Lost, format!("its master failed: {}", one_line(&report.diagnostics))),
    };
    (outcome, Timestamp(report.finished_ms.max(0) as u64 * 1_000))
}

/// Why no master answers, in the ResourceManager's words where it has any.
fn delay(report: &ApplicationReport) -> String {
    let again = report.attempt.is_some_and(|attempt| attempt.number > 1);
    let own = if again { "waiting for YARN to start its master again" } else { "waiting for YARN to start its master" };
    // The rest is the scheduler's bookkeeping.
    let said = [" Last Node which", " Details :"]
        .iter()
        .fold(&*report.diagnostics, |said, rest| said.split(rest).next().unwrap_or(said));
    match (report.phase(), one_line(said)) {
        (ApplicationPhase::Running, _) => format!("its master on {} does not answer", report.host),
        (_, said) if said.is_empty() => own.into(),
        (_, said) => format!("{own}: {said}"),
    }
}

/// Without the time in brackets that the ResourceManager begins with, which would make each reason a new one.
pub fn one_line(diagnostics: &str) -> String {
    let text =
        diagnostics.strip_prefix('[').and_then(|rest| rest.split_once(']')).map_or(diagnostics, |(_, rest)| rest);
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn described(mut status: Status, report: Option<&ApplicationReport>) -> Status {
    if let Some(report) = report {
        status.cluster.queue = Some(report.queue.clone());
        status.cluster.tracking_url = Some(report.tracking_url.clone()).filter(|url| url.contains("://"));
    }
    status
}
