//! A master's decisions: which task goes where, and what becomes of one that is cut short. Pure.

mod growth;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
};

pub use self::growth::Grant;
use self::growth::{Faults, Pending, Setback};
use super::{
    Attempt, Host, Status, StopOrder,
    book::{Book, Entry},
    placement::{Amount, Load, MOST_TASKS, MOST_TASKS_PER_HOST, Rules, Space},
};
use crate::model::{Moment, Now, Outcome, Reason, Span, Timestamp, Waiting, limits, yarn_ids::ContainerId};

/// A node remembers only so many finished containers, and a new master must find those that were not recorded.
const MOST_UNSAVED: u64 = limits::FINISHED_CONTAINERS as u64 - 100;
/// With this many, a recording should not wait for its time.
const MANY_UNSAVED: u64 = MOST_UNSAVED / 2;
/// A task that outlasts this many others is checked: once it has ended, its node forgets it in their wake.
const BETWEEN_CHECKS: u64 = (MOST_UNSAVED - MOST_TASKS_PER_HOST) / 2;
/// Members that are looked at for a task that fits.
const LOOKAHEAD: usize = 256;
/// A batch task that is lost this often may be what brings its nodes down.
const MOST_LOSSES: u32 = 10;

/// What the master is to do outside.
#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    Run {
        task: u64,
        holding: ContainerId,
    },
    /// Stop all that runs in it, with this grace in place of its own.
    Stop {
        holding: ContainerId,
        grace: Option<Span>,
    },
    /// Find out whether these tasks still run, and tell [`Dispatcher::still_runs`].
    Check {
        holding: ContainerId,
        tasks: Vec<u64>,
        ended: u64,
    },
    /// Give it back to the ResourceManager.
    Release(ContainerId),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    /// From an earlier master, and not yet looked into.
    Inherited,
    Starting,
    Ready,
    /// It takes no more tasks. Those that have not reported by then are lost.
    Closing {
        until: Option<Moment>,
    },
}

/// A YARN container that has been granted.
struct Holding {
    space: Space,
    stage: Stage,
    /// With each, what `ended` was when it was last known to run.
    tasks: BTreeMap<u64, u64>,
    ended: u64,
    /// By task, those that its node may run next in its place.
    followers: BTreeMap<u64, Range<u64>>,
    /// Entries about it that the application's directory has not: results, or before any, where its worker listens.
    unsaved: u64,
    last_needed: Moment,
    /// How its tasks are said to end if they are cut short.
    fate: Option<Outcome>,
}

impl Holding {
    /// How many more tasks it may be sent, if its node is to remember them all until they are recorded.
    fn credit(&self) -> u64 {
        if self.ended == 0 && self.unsaved > 0 {
            return 0;
        }
        let unread = self.tasks.values().min().map_or(0, |known| self.ended - known);
        let followers: u64 = self.followers.values().map(|tasks| tasks.end - tasks.start).sum();
        MOST_UNSAVED.saturating_sub(self.unsaved.max(unread) + self.tasks.len() as u64 + followers)
    }
}

/// How an attempt ended, as its node told.
pub struct Report {
    pub outcome: Outcome,
    pub restarts: u32,
    /// The task itself had no part in it.
    pub cut_short: bool,
    /// When it began and ended by its node's clock, for one that the master did not see run.
    pub ran: Option<(Timestamp, Timestamp)>,
}

impl Report {
    pub fn new(outcome: Outcome, cut_short: bool) -> Self {
        Self { outcome, restarts: 0, cut_short, ran: None }
    }
}

pub struct Dispatcher {
    pub book: Book,
    pub rules: Rules,
    hosts: BTreeMap<String, Host>,
    loads: HashMap<String, Load>,
    holdings: BTreeMap<ContainerId, Holding>,
    asks: BTreeMap<i64, Pending>,
    asks_made: i64,
    setbacks: BTreeMap<String, Setback>,
    /// Containers that have failed to start since one last did.
    faults: Faults,
    /// Nothing starts until it is known what earlier masters left running.
    recovering: bool,
    reason: Option<String>,
    unsaved: Vec<Entry>,
    pub effects: Vec<Effect>,
}

fn unseen_end() -> Outcome {
    Outcome::without_status(Reason::Lost, "its YARN container ended while its master was away")
}

impl Dispatcher {
    pub fn new(book: Book, rules: Rules) -> Self {
        let (hosts, loads, holdings, asks, asks_made, setbacks, reason, unsaved, effects) = Default::default();
        Self {
            book,
            rules,
            hosts,
            loads,
            holdings,
            asks,
            asks_made,
            setbacks,
            faults: Faults::default(),
            recovering: true,
            reason,
            unsaved,
            effects,
        }
    }

    pub fn record(&mut self, entry: Entry) {
        self.book.apply(&entry);
        self.unsaved.push(entry);
    }

    /// The entries to write next, and for [`Self::saved`] how many results of each holding they hold.
    pub fn take_unsaved(&mut self) -> (Vec<Entry>, Vec<(ContainerId, u64)>) {
        let counts = self.holdings.iter().map(|(id, holding)| (*id, holding.unsaved));
        (std::mem::take(&mut self.unsaved), counts.filter(|(_, count)| *count > 0).collect())
    }

    pub fn saved(&mut self, counts: &[(ContainerId, u64)], now: Now) {
        for (id, count) in counts {
            self.holdings.get_mut(id).into_iter().for_each(|holding| holding.unsaved -= count);
        }
        self.advance(now);
    }

    /// Whether a recording should come at once, for this holding's sake or because it would be the last.
    pub fn is_pressing(&self, id: ContainerId) -> bool {
        self.book.has_ended() || self.holdings.get(&id).is_some_and(|holding| holding.unsaved >= MANY_UNSAVED)
    }

    /// Whether a task is still this holding's to run, be it only as the follower of another.
    pub fn holds(&self, id: ContainerId, task: u64) -> bool {
        self.holdings.get(&id).is_some_and(|holding| {
            holding.tasks.contains_key(&task) || holding.followers.values().any(|tasks| tasks.contains(&task))
        })
    }

    pub fn is_for_a_service(&self, id: ContainerId) -> bool {
        let member = self.holdings.get(&id).and_then(|holding| holding.space.alone);
        member.is_some_and(|index| self.book.spec.members[index].long_lived)
    }

    fn member_of(&self, task: u64) -> usize {
        self.book.spec.member_of(task).expect("only the application's tasks are placed")
    }

    /// Counts a task into a holding and onto its host, or out of them.
    fn seat(&mut self, id: ContainerId, task: u64, seated: bool) {
        let member = &self.book.spec.members[self.member_of(task)];
        let Some(Holding { space, tasks, ended, .. }) = self.holdings.get_mut(&id) else { return };
        let size = Amount::from(&member.resources);
        let billed = self.rules.billed(size);
        space.used = if seated { space.used + billed } else { space.used - billed };
        _ = if seated { tasks.insert(task, *ended) } else { tasks.remove(&task) };
        self.loads.entry(space.host.clone()).or_default().add(size.cpu, member.long_lived, if seated { 1 } else { -1 });
    }

    /// The task that a holding can take now.
    fn next_for(&self, id: ContainerId) -> Option<u64> {
        let holding = self.holdings.get(&id).filter(|holding| holding.stage == Stage::Ready && !self.recovering)?;
        if holding.credit() == 0 || self.book.counts().running >= MOST_TASKS {
            return None;
        }
        let (space, host) = (&holding.space, self.hosts.get(&holding.space.host)?);
        let load = self.loads.get(&space.host).copied().unwrap_or_default();
        let fits = |index: &usize| {
            let member = &self.book.spec.members[*index];
            let size = Amount::from(&member.resources);
            (space.alone.is_some() == member.runs_alone() && host.takes(member.long_lived))
                && (space.holds(self.rules.billed(size)) > 0 && load.allows(host, size.cpu, member.long_lived) > 0)
        };
        let member = match space.alone {
            Some(index) => Some(index).filter(fits),
            None => self.book.startable().take(LOOKAHEAD).find(fits),
        };
        self.book.next_task(member?)
    }

    /// Starts what fits in one holding, and says whether anything did.
    fn feed(&mut self, id: ContainerId, now: Now) -> bool {
        let before = self.effects.len();
        while let Some(task) = self.next_for(id) {
            self.book.claim(task, &self.holdings[&id].space.host, now.wall);
            self.seat(id, task, true);
            self.effects.push(Effect::Run { task, holding: id });
        }
        self.effects.len() > before
    }

    /// Records what dependencies or a stop call for, and says whether there was any.
    fn settle(&mut self, now: Now) -> bool {
        let before = self.unsaved.len();
        while !self.recovering
            && let Some(entry) = self.book.next_due(now.wall)
        {
            self.record(entry);
        }
        self.unsaved.len() > before
    }

    /// Does all that the present state calls for, but for asking.
    pub fn advance(&mut self, now: Now) {
        if self.recovering && self.holdings.values().all(|holding| holding.stage != Stage::Inherited) {
            self.recovering = false;
            let held: BTreeSet<u64> =
                self.holdings.values().flat_map(|holding| holding.tasks.keys()).copied().collect();
            let gone: Vec<u64> = self.book.running().keys().copied().filter(|task| !held.contains(task)).collect();
            gone.into_iter().for_each(|task| self.conclude(task, Report::new(unseen_end(), true), now.wall));
        }
        self.settle(now);
        for id in self.holdings.keys().copied().collect::<Vec<_>>() {
            let holding = &self.holdings[&id];
            match holding.stage {
                Stage::Closing { .. } if holding.tasks.is_empty() && holding.unsaved == 0 => self.forget(id, now),
                Stage::Closing { until: Some(until) } if until <= now.moment => self.forget(id, now),
                Stage::Closing { .. } | Stage::Inherited => {}
                _ => match self.book.stopped() {
                    Some(outcome) => self.close(id, outcome),
                    None => _ = self.feed(id, now),
                },
            }
        }
    }

    /// Has its tasks stopped.
    fn close(&mut self, id: ContainerId, fate: Outcome) {
        let Some(holding) = self.holdings.get_mut(&id) else { return };
        (holding.stage, holding.fate) = (Stage::Closing { until: None }, Some(fate));
        let grace = self.book.stopping.as_ref().and_then(|order| order.grace);
        self.effects.extend((!holding.tasks.is_empty()).then_some(Effect::Stop { holding: id, grace }));
    }

    /// Lets go of a holding now, with whatever still runs in it.
    fn forget(&mut self, id: ContainerId, now: Now) {
        let Some(holding) = self.holdings.get(&id) else { return };
        let fate = holding.fate.clone().unwrap_or_else(|| Outcome::without_status(Reason::Lost, "its node was lost"));
        holding.followers.values().for_each(|tasks| self.book.put_back(tasks.clone()));
        for task in holding.tasks.clone().into_keys() {
            self.seat(id, task, false);
            self.conclude(task, Report::new(fate.clone(), true), now.wall);
        }
        self.holdings.remove(&id);
        self.effects.push(Effect::Release(id));
        self.settle(now);
    }

    fn conclude(&mut self, task: u64, report: Report, at: Timestamp) {
        let Report { mut outcome, restarts, cut_short, ran } = report;
        let Some(began) = self.book.running().get(&task).cloned() else { return };
        let hopeless = self.book.losses(task) + 1 >= MOST_LOSSES
            && outcome.reason != Reason::Preempted
            && !self.book.spec.members[self.member_of(task)].long_lived;
        let again = cut_short && self.book.stopping.is_none() && !hopeless;
        match self.book.stopped() {
            Some(stopped) if cut_short => (outcome.reason, outcome.message) = (stopped.reason, stopped.message),
            None if cut_short && !again => outcome.message += &format!("; it was lost {MOST_LOSSES} times"),
            _ => {}
        }
        let outcome = Some(outcome).filter(|outcome| !outcome.succeeded());
        let (started_at, at) = ran.unwrap_or((began.started_at, at));
        let attempt = Attempt { started_at, ended_at: Some(at), restarts, outcome, ..began };
        self.record(if again { Entry::Lost(task, attempt) } else { Entry::Ended(task, attempt) });
    }

    /// A task is running for more than a moment. Gives the time when it began.
    pub fn began(&mut self, id: ContainerId, task: u64) -> Option<Timestamp> {
        let attempt = self.book.running().get(&task).filter(|_| self.holds(id, task))?.clone();
        let started_at = attempt.started_at;
        self.record(Entry::Began(task, attempt));
        Some(started_at)
    }

    fn take_report(&mut self, id: ContainerId, task: u64, mut report: Report, now: Now) {
        let Some(holding) = self.holdings.get_mut(&id).filter(|holding| holding.tasks.contains_key(&task)) else {
            return;
        };
        let (outcome, cut_short) = (&mut report.outcome, report.cut_short);
        if cut_short {
            let reason = if outcome.reason == Reason::Preempted { Reason::Preempted } else { Reason::Lost };
            let fate = holding.fate.clone().unwrap_or(Outcome { reason, ..outcome.clone() });
            (outcome.reason, outcome.message) = (fate.reason, fate.message);
        }
        // A task's name is taken there, so it must not come back to the same one.
        if (cut_short || holding.space.alone.is_some()) && matches!(holding.stage, Stage::Starting | Stage::Ready) {
            holding.stage = Stage::Closing { until: None };
        }
        (holding.unsaved, holding.ended, holding.last_needed) = (holding.unsaved + 1, holding.ended + 1, now.moment);
        let ended = holding.ended;
        if ended.is_multiple_of(BETWEEN_CHECKS) {
            let lasting = holding.tasks.iter().filter(|(_, known)| ended - **known >= BETWEEN_CHECKS);
            let tasks: Vec<u64> = lasting.map(|(task, _)| *task).collect();
            self.effects.extend((!tasks.is_empty()).then_some(Effect::Check { holding: id, tasks, ended }));
        }
        self.seat(id, task, false);
        self.conclude(task, report, now.wall);
    }

    /// Up to `most` tasks for a node to run after this one if it ends at once. Enough are left for every other slot.
    pub fn followers(&mut self, id: ContainerId, task: u64, most: u64) -> Range<u64> {
        let (index, slots) = (self.member_of(task), self.book.counts().running.max(1));
        let is_open = |holding: &&mut Holding| {
            holding.stage == Stage::Ready && holding.space.alone.is_none() && holding.tasks.contains_key(&task)
        };
        let Some(holding) = self.holdings.get_mut(&id).filter(is_open) else { return 0..0 };
        let share = self.book.queued(index) / (2 * slots);
        let tasks = self.book.set_aside(index, most.min(share).min(holding.credit() / 2));
        holding.followers.insert(task, tasks.clone());
        tasks
    }

    /// Takes the ends of a task and of the first of its followers, in order. With `goes_on`, the next has begun too.
    /// A report on an attempt that has been given up is ignored.
    pub fn finished(&mut self, id: ContainerId, first: u64, reports: Vec<Report>, goes_on: bool, now: Now) {
        let Some(holding) = self.holdings.get_mut(&id).filter(|holding| holding.tasks.contains_key(&first)) else {
            return;
        };
        let (host, followers) = (holding.space.host.clone(), holding.followers.remove(&first).unwrap_or_default());
        self.book.put_back(followers.clone());
        let mut reports = reports.into_iter();
        for task in [first].into_iter().chain(followers).take(reports.len() + usize::from(goes_on)) {
            if self.book.claim(task, &host, now.wall) {
                self.seat(id, task, true);
            }
            reports.next().into_iter().for_each(|report| self.take_report(id, task, report, now));
        }
        let widened = self.settle(now);
        if !self.feed(id, now) || widened {
            self.advance(now);
        }
    }

    pub fn still_runs(&mut self, id: ContainerId, task: u64, ended: u64, now: Now) {
        self.holdings
            .get_mut(&id)
            .and_then(|holding| holding.tasks.get_mut(&task))
            .into_iter()
            .for_each(|known| *known = ended);
        self.feed(id, now);
    }

    pub fn stop(&mut self, order: StopOrder, now: Now) {
        if self.book.stopping.as_ref() != Some(&order) {
            let grace = order.grace;
            self.record(Entry::Stopping(order));
            // A second order may bring a shorter grace, so what is closing hears it too.
            let busy = self.holdings.iter().filter(|(_, holding)| matches!(holding.stage, Stage::Closing { .. }));
            self.effects.extend(busy.map(|(id, _)| Effect::Stop { holding: *id, grace }));
        }
        self.advance(now);
    }

    /// Sorts the tasks that an inherited holding has containers for into those that it takes up, and the rest.
    pub fn adopt(&mut self, id: ContainerId, found: &BTreeSet<u64>, now: Now) -> (Vec<u64>, Vec<u64>) {
        let Some(host) = self.holdings.get(&id).map(|holding| holding.space.host.clone()) else {
            return Default::default();
        };
        let members = found.iter().filter_map(|task| self.book.spec.member_of(*task));
        let alone = members.take(1).find(|index| self.book.spec.members[*index].runs_alone());
        let (wanted, unwanted): (Vec<u64>, _) = found.iter().partition(|task| self.take_up(**task, &host, now));
        wanted.iter().for_each(|task| self.seat(id, *task, true));
        // A task that it has seen, and that is still to run, could not be run there again.
        let spent = found.is_empty() || (alone.is_some() && wanted.is_empty()) || !self.recovering;
        let spent = spent || unwanted.iter().any(|task| self.book.running().contains_key(task));
        if let Some(holding) = self.holdings.get_mut(&id) {
            holding.space.alone = alone;
            holding.stage = if spent { Stage::Closing { until: None } } else { Stage::Starting };
        }
        if let Some(outcome) = self.book.stopped() {
            self.close(id, outcome);
        }
        self.advance(now);
        (wanted, unwanted)
    }

    /// Says whether a task that was found on `host` is still to be seen through, and by no other holding.
    fn take_up(&mut self, task: u64, host: &str, now: Now) -> bool {
        match self.book.running().get(&task).cloned() {
            Some(_) if self.holdings.values().any(|holding| holding.tasks.contains_key(&task)) => return false,
            Some(began) if began.host == host => return true,
            // The last master had not yet recorded that it gave this attempt up.
            Some(began) => self
                .record(Entry::Lost(task, Attempt { ended_at: Some(now.wall), outcome: Some(unseen_end()), ..began })),
            None => {}
        }
        self.book.claim(task, host, now.wall)
    }

    pub fn status(&self) -> Status {
        let mut status = self.book.status();
        let own = self.reason.clone().map(|reason| Waiting { reason, estimated_wait_seconds: None });
        status.application.waiting = own.or(status.application.waiting).filter(|_| !self.book.has_ended());
        status.cluster.allocations = self.holdings.len() as u64;
        let setback = self.setbacks.iter().next().filter(|_| !self.book.has_ended());
        status.cluster.warning = setback.map(|(host, setback)| format!("{host}: {}", setback.why));
        status
    }
}
