//! Growing and shrinking with the work: asks, grants, and the end of what is held.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Add,
    time::Duration,
};

use super::{Dispatcher, Holding, LOOKAHEAD, Stage};
use crate::{
    cluster::{
        Host,
        book::Entry,
        placement::{Amount, Anywhere, MOST_TASKS, Planner, Room, Space, Want},
    },
    model::{Moment, Now, Outcome, Reason, Resources, yarn_ids::ContainerId},
};

/// A holding that no task needs is kept this long, for the next stage of a job.
const IDLE: Duration = Duration::from_secs(1);
/// How long the tasks of a container that YARN has ended get to report by themselves, with their last output.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// A host is left alone for a second after a failure, and for twice as long after each further one, up to this.
const LONGEST_SHUN: Duration = Duration::from_secs(60);
/// When containers have failed to start this often on every host, the tasks fail.
const MOST_FAULTS: u32 = 3;
/// They also fail after this many in a row on any hosts, since some may never be asked.
const MOST_FAULTS_IN_ALL: u32 = 20;
/// In both cases the failures must span this long, since an outage of the file system looks like a missing file.
const FAULTS_SPAN: Duration = Duration::from_secs(120);
/// A host's failures are forgotten this long after it was last left alone.
const GRUDGE: Duration = Duration::from_secs(600);

pub(super) struct Pending {
    ask: Anywhere,
    /// `None` for the one that waits for room.
    since: Option<Moment>,
}

/// A run of failures that waiting is unlikely to mend.
#[derive(Default)]
pub(super) struct Faults {
    count: u32,
    first: Option<Moment>,
    span: Duration,
}

impl Faults {
    fn add(&mut self, now: Moment) {
        (self.count, self.span) = (self.count + 1, now.since(*self.first.get_or_insert(now)));
    }

    fn are_lasting(&self, most: u32) -> bool {
        self.count >= most && self.span >= FAULTS_SPAN
    }
}

#[derive(Default)]
pub(super) struct Setback {
    pub why: String,
    count: u32,
    faults: Faults,
    until: Moment,
}

/// An ask to make with `count` 1, or to withdraw with 0. Each host comes with its rack.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub request_id: i64,
    pub size: Amount,
    pub hosts: Vec<(String, String)>,
    pub count: i32,
}

pub struct Grant {
    pub id: ContainerId,
    pub host: String,
    pub size: Amount,
}

impl Dispatcher {
    pub fn set_hosts(&mut self, hosts: Vec<Host>) {
        self.hosts = hosts.into_iter().map(|host| (host.host.clone(), host)).collect();
        self.setbacks.retain(|name, _| self.hosts.contains_key(name));
    }

    /// The host of a holding that is not ready yet.
    pub fn starting_on(&self, id: ContainerId) -> Option<String> {
        self.holdings
            .get(&id)
            .filter(|holding| holding.stage == Stage::Starting)
            .map(|holding| holding.space.host.clone())
    }

    /// Whether an answer from the ResourceManager is expected soon.
    pub fn is_expecting(&self) -> bool {
        self.asks.values().any(|pending| pending.since.is_some())
    }

    /// After the ResourceManager has lost or refused them.
    pub fn forget_asks(&mut self) {
        self.asks.clear();
    }

    fn hold(&mut self, Grant { id, host, size }: Grant, stock: bool, alone: Option<usize>, stage: Stage, now: Now) {
        let space = Space { host, stock, size, used: Amount::default(), alone };
        let holding = Holding {
            space,
            stage,
            tasks: [].into(),
            ended: 0,
            followers: [].into(),
            unsaved: 0,
            last_needed: now.moment,
            fate: None,
        };
        self.holdings.insert(id, holding);
    }

    /// Says whether its node is stock, or `None` if it is no longer wanted.
    pub fn granted(&mut self, request_id: i64, grant: Grant, now: Now) -> Option<bool> {
        let (pending, host) = self.asks.remove(&request_id).zip(self.hosts.get_mut(&grant.host))?;
        host.allocated = (Amount::from(&host.allocated) + grant.size).into();
        let stock = host.wharf.is_none();
        self.hold(grant, stock, pending.ask.alone, Stage::Starting, now);
        Some(stock)
    }

    /// Says whether it is new to this master.
    pub fn inherit(&mut self, grant: Grant, now: Now) -> bool {
        let (new, stock) = (!self.holdings.contains_key(&grant.id), self.book.workers.contains_key(&grant.id));
        if new {
            self.hold(grant, stock, None, Stage::Inherited, now);
        }
        new
    }

    /// A later master finds a stock node's worker only by this entry, so no task starts there until it is saved.
    pub fn worker_listens(&mut self, id: ContainerId, port: u16) {
        let Some(holding) = self.holdings.get_mut(&id) else { return };
        holding.unsaved += 1;
        let host = holding.space.host.clone();
        self.record(Entry::Worker { container: id, host, port });
    }

    /// Its files are in place, and it can run tasks.
    pub fn ready(&mut self, id: ContainerId, now: Now) {
        if let Some(holding) = self.holdings.get_mut(&id).filter(|holding| holding.stage == Stage::Starting) {
            (holding.stage, holding.last_needed) = (Stage::Ready, now.moment);
            self.setbacks.remove(&holding.space.host);
            self.faults = Faults::default();
            self.advance(now);
        }
    }

    fn set_back(&mut self, host: String, why: String, fault: bool, now: Now) {
        let setback = self.setbacks.entry(host).or_default();
        setback.why = why;
        // Containers that were started together fail together, and count as one.
        if setback.until > now.moment {
            return;
        }
        let shun = Duration::from_secs(1 << setback.count.min(16)).min(LONGEST_SHUN);
        (setback.count, setback.until) = (setback.count + 1, now.moment + shun);
        if fault {
            setback.faults.add(now.moment);
            self.faults.add(now.moment);
        }
    }

    /// The master can't use it. `fault` is a failure that waiting is unlikely to mend.
    pub fn failed(&mut self, id: ContainerId, why: String, fault: bool, now: Now) {
        let Some(holding) = self.holdings.get_mut(&id) else { return };
        holding.fate.get_or_insert_with(|| Outcome::without_status(Reason::Lost, &why));
        if holding.stage != Stage::Inherited {
            let host = holding.space.host.clone();
            self.set_back(host, why, fault, now);
        }
        self.forget(id, now);
        self.advance(now);
    }

    /// YARN says that it has ended.
    pub fn completed(&mut self, id: ContainerId, fate: Outcome, fault: bool, now: Now) {
        let Some(holding) = self.holdings.get_mut(&id) else { return };
        if holding.stage == Stage::Starting && holding.tasks.is_empty() {
            return self.failed(id, fate.message, fault, now);
        }
        holding.fate.get_or_insert(fate);
        holding.stage = Stage::Closing { until: Some(now.moment + LAST_WORDS) };
        self.advance(now);
    }

    /// The member of a service that runs where it should not stay.
    fn misplaced(&self, holding: &Holding) -> Option<usize> {
        let host = self.hosts.get(&holding.space.host).filter(|host| host.state == Host::DRAINING || host.transient);
        let member = holding.space.alone.filter(|index| self.book.spec.members[*index].long_lived);
        host.and(member).filter(|_| !holding.tasks.is_empty() && self.book.stopping.is_none())
    }

    /// Services come first, and neighbours of one size as one.
    fn wants(&self) -> Vec<Want> {
        let mut counts: BTreeMap<usize, u64> =
            self.book.startable().take(LOOKAHEAD).map(|index| (index, self.book.may_start(index))).collect();
        self.holdings.values().filter_map(|holding| self.misplaced(holding)).for_each(|index| {
            *counts.entry(index).or_default() += 1;
        });
        let want = |(index, count): (usize, u64)| {
            let member = &self.book.spec.members[index];
            let (size, alone) = ((&member.resources).into(), member.runs_alone().then_some(index));
            Want { size, count, alone, long_lived: member.long_lived }
        };
        let mut wants: Vec<_> = counts.into_iter().map(want).collect();
        wants.sort_by_key(|want| !want.long_lived);
        wants.dedup_by(|later, earlier| {
            let alike = later.alone.or(earlier.alone).is_none() && later.size == earlier.size;
            earlier.count += if alike { later.count } else { 0 };
            alike
        });
        wants
    }

    /// A service is stopped only once its next place is ready, and starts there only once it has ended.
    fn move_services(&mut self) {
        let mut places: BTreeMap<usize, i64> = BTreeMap::new();
        let mut leaving = Vec::new();
        for (id, holding) in &self.holdings {
            let fit = self.hosts.get(&holding.space.host).is_some_and(|host| host.takes(true));
            match (holding.space.alone, self.misplaced(holding), holding.stage) {
                (_, Some(member), Stage::Ready) => leaving.push((*id, member)),
                (_, Some(member), _) => *places.entry(member).or_default() -= 1,
                (Some(member), _, Stage::Ready) if fit && holding.tasks.is_empty() => {
                    *places.entry(member).or_default() += 1;
                }
                _ => {}
            }
        }
        for (id, member) in leaving {
            if let Some(count) = places.get_mut(&member).filter(|count| **count > 0) {
                *count -= 1;
                let why = format!("moved off {}, which takes no more long-lived work", self.holdings[&id].space.host);
                self.close(id, Outcome::without_status(Reason::Preempted, why));
            }
        }
    }

    /// Why a member's tasks can never start, if that is so.
    fn hopeless(&self, index: usize) -> Option<String> {
        let member = &self.book.spec.members[index];
        let size = Amount::from(&member.resources);
        let fit = |host: &&Host| host.takes(member.long_lived) && Amount::from(&host.capacity).holds(size) > 0;
        let hosts = || self.hosts.values().filter(fit);
        if self.rules.maximum.holds(self.rules.billed(size)) == 0 && hosts().next().is_some() {
            return Some(format!("its queue grants at most {} at once", Resources::from(self.rules.maximum)));
        }
        let worst = self.setbacks.values().max_by_key(|setback| setback.faults.count);
        let is_shared = |holding: &Holding| holding.stage == Stage::Ready && holding.space.alone.is_none();
        let has_a_place = || !member.runs_alone() && self.holdings.values().any(is_shared);
        let worst = worst.filter(|_| self.faults.count > 0 && !has_a_place())?;
        let is_faulty =
            |host: &Host| self.setbacks.get(&host.host).is_some_and(|setback| setback.faults.are_lasting(MOST_FAULTS));
        let everywhere = hosts().next().is_some() && hosts().all(is_faulty);
        let often = self.faults.are_lasting(MOST_FAULTS_IN_ALL) && self.holdings.is_empty();
        (everywhere || often).then(|| format!("no node can start it: {}", worst.why))
    }

    fn give_up_if_hopeless(&mut self, now: Now) {
        for index in self.book.startable().take(LOOKAHEAD).collect::<Vec<_>>() {
            if let Some(why) = self.hopeless(index) {
                self.record(self.book.dropping(index, Outcome::without_status(Reason::FailedToStart, why), now.wall));
            }
        }
    }

    /// Where batch tasks hold the memory that a service lacks, they are fed no more on one host.
    fn make_way(&mut self, ask: &Anywhere) {
        if !ask.alone.is_some_and(|index| self.book.spec.members[index].long_lived) {
            return;
        }
        let is_batch_on = |holding: &Holding, host: &str| holding.space.alone.is_none() && holding.space.host == host;
        let would_do = |name: &&String| {
            let free = Amount::from(&self.hosts[*name].capacity) - Amount::from(&self.hosts[*name].allocated);
            let batch = self.holdings.values().filter(|holding| is_batch_on(holding, name));
            batch
                .map(|holding| holding.space.size)
                .reduce(Add::add)
                .is_some_and(|held| (free + held).holds(ask.size) > 0)
        };
        let Some(host) = ask.hosts.iter().find(would_do) else { return };
        for holding in
            self.holdings.values_mut().filter(|holding| is_batch_on(holding, host) && holding.stage == Stage::Ready)
        {
            holding.stage = Stage::Closing { until: None };
        }
    }

    fn rooms(&self, now: Moment) -> BTreeMap<&str, Room<'_>> {
        let shunned = |name: &String| self.setbacks.get(name).is_some_and(|setback| setback.until > now);
        let open = self.hosts.iter().filter(|(name, host)| host.takes(false) && !shunned(name));
        let mut rooms = BTreeMap::new();
        for (name, host) in open {
            let free = Amount::from(&host.capacity) - Amount::from(&host.allocated);
            let load = self.loads.get(name).copied().unwrap_or_default();
            rooms.insert(name.as_str(), Room { host, free, load, alone: BTreeMap::new() });
        }
        for Holding { space, .. } in self.holdings.values().filter(|holding| !holding.tasks.is_empty()) {
            if let Some((room, member)) = rooms.get_mut(space.host.as_str()).zip(space.alone) {
                *room.alone.entry(member).or_default() += 1;
            }
        }
        rooms
    }

    fn change(&self, request_id: i64, ask: &Anywhere, count: i32) -> Change {
        let with_rack =
            |name: &String| (name.clone(), self.hosts.get(name).map(|host| host.rack.clone()).unwrap_or_default());
        Change { request_id, size: ask.size, hosts: ask.hosts.iter().map(with_rack).collect(), count }
    }

    /// Brings what is held and asked for into line with the work that is left.
    pub fn review(&mut self, now: Now) -> Vec<Change> {
        // The ResourceManager lists a dead node as running for ten minutes, and grants nothing there.
        let patience = self.book.spec.settings.grant_timeout;
        let is_stale = |pending: &&Pending| pending.since.is_some_and(|since| now.moment.since(since) >= patience);
        for host in
            self.asks.values().filter(is_stale).map(|pending| pending.ask.hosts[0].clone()).collect::<BTreeSet<_>>()
        {
            self.set_back(host, "the ResourceManager has granted nothing there".into(), false, now);
        }
        self.setbacks.retain(|_, setback| now.moment.since(setback.until) < GRUDGE);
        self.advance(now);
        if self.recovering {
            self.reason = Some("its new master is finding out what still runs".into());
            return Vec::new();
        }
        self.give_up_if_hopeless(now);
        self.move_services();
        let is_open = |holding: &Holding| matches!(holding.stage, Stage::Starting | Stage::Ready);
        let held: Vec<_> = self.holdings.iter().filter(|(_, holding)| is_open(holding)).map(|(id, _)| *id).collect();
        let is_fresh = |pending: &Pending| pending.since.is_some_and(|since| now.moment.since(since) < patience);
        let asked: Vec<_> = self.asks.iter().filter(|(_, pending)| is_fresh(pending)).map(|(id, _)| *id).collect();

        let (spaces, tasks) = (held.iter().map(|id| self.holdings[id].space.clone()), self.book.counts().running);
        let (rooms, tasks) = (self.rooms(now.moment), MOST_TASKS.saturating_sub(tasks));
        let mut planner = Planner { rules: self.rules, rooms, spaces: spaces.collect(), tasks };
        for Anywhere { hosts, size, alone } in asked.iter().map(|id| &self.asks[id].ask) {
            let (host, stock) = (hosts[0].clone(), self.hosts.get(&hosts[0]).is_some_and(|host| host.wharf.is_none()));
            planner.rules.headroom = planner.rules.headroom - *size;
            planner.rooms.get_mut(host.as_str()).into_iter().for_each(|room| room.free = room.free - *size);
            planner.spaces.push(Space { host, stock, size: *size, used: Amount::default(), alone: *alone });
        }
        let wants = self.wants();
        let mut plan = planner.plan(&wants);
        let on_its_way = || (!wants.is_empty()).then(|| "waiting for YARN to start its containers".into());
        self.reason = plan.reason.take().or_else(on_its_way);
        plan.anywhere.iter().for_each(|ask| self.make_way(ask));

        for (index, id) in held.iter().enumerate() {
            let holding = self.holdings.get_mut(id).expect("it was just listed");
            if plan.needed.contains(&index) || !holding.tasks.is_empty() {
                holding.last_needed = now.moment;
            } else if now.moment.since(holding.last_needed) >= IDLE {
                holding.stage = Stage::Closing { until: None };
            }
        }
        self.advance(now);
        let needed = |id: &i64| asked.binary_search(id).is_ok_and(|index| plan.needed.contains(&(held.len() + index)));
        let is_kept = |id: &i64, pending: &Pending| match pending.since {
            Some(_) => needed(id),
            None => plan.anywhere.as_ref() == Some(&pending.ask),
        };
        let withdrawn: Vec<_> = self.asks.extract_if(.., |id, pending| !is_kept(id, pending)).collect();
        let mut changes: Vec<_> = withdrawn.iter().map(|(id, pending)| self.change(*id, &pending.ask, 0)).collect();
        let waits = self.asks.values().any(|pending| pending.since.is_none());
        let aimed = |Space { host, size, alone, .. }| (Anywhere { hosts: vec![host], size, alone }, Some(now.moment));
        for (ask, since) in
            plan.asks.into_iter().map(aimed).chain(plan.anywhere.filter(|_| !waits).map(|ask| (ask, None)))
        {
            self.asks_made += 1;
            changes.push(self.change(self.asks_made, &ask, 1));
            self.asks.insert(self.asks_made, Pending { ask, since });
        }
        changes
    }
}
