//! What to ask the ResourceManager for, given what waits and what is held. Pure.
//!
//! A default ResourceManager counts only memory and knows nothing of services, so the master picks each host itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Add, Sub},
};

use super::Host;
use crate::model::{Cpu, Resources, Size};

/// Each has a thread or two at the master.
pub const MOST_TASKS: u64 = 4_096;
/// Each has a connection or two to the node's web port.
pub const MOST_TASKS_PER_HOST: u64 = 256;
/// Kept for a stock node's worker where tasks share it, so that the node's own check of memory ends none of them.
const WORKER_BYTES: u64 = Size::mib(64).0;

pub const NO_STABLE_NODE: &str =
    "no node takes long-lived work, as each is transient or draining; it starts when one joins";

/// What the ResourceManager counts. Where that is only memory, `cpu` is zero in all that is asked of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amount {
    pub memory: u64,
    pub cpu: u64,
}

impl Amount {
    fn each(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self { memory: combine(self.memory, other.memory), cpu: combine(self.cpu, other.cpu) }
    }

    /// How many of `size` it has room for.
    pub fn holds(self, size: Self) -> u64 {
        let counts = self.each(size, |room, size| room.checked_div(size).unwrap_or(u64::MAX));
        counts.memory.min(counts.cpu)
    }

    fn times(self, count: u64) -> Self {
        Self { memory: self.memory * count, cpu: self.cpu * count }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.each(other, u64::saturating_add)
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.each(other, u64::saturating_sub)
    }
}

impl From<&Resources> for Amount {
    fn from(resources: &Resources) -> Self {
        Self { memory: resources.memory_bytes, cpu: resources.cpu.0 }
    }
}

impl From<Amount> for Resources {
    fn from(amount: Amount) -> Self {
        Self { cpu: Cpu(amount.cpu), memory_bytes: amount.memory, ..Self::default() }
    }
}

/// How this ResourceManager grants.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub step_bytes: u64,
    pub maximum: Amount,
    pub counts_cpu: bool,
    /// What the queue's limits still allow.
    pub headroom: Amount,
}

impl Rules {
    /// The part of a task's size that the ResourceManager counts.
    pub fn billed(&self, size: Amount) -> Amount {
        Amount { cpu: if self.counts_cpu { size.cpu } else { 0 }, ..size }
    }

    fn step(&self) -> Amount {
        Amount { memory: self.step_bytes, cpu: Cpu::ONE.0 }
    }

    fn round_up(&self, amount: Amount) -> Amount {
        amount.each(self.step(), u64::next_multiple_of).each(self.maximum.each(amount, u64::max), u64::min)
    }
}

/// A YARN container, granted or asked for.
#[derive(Debug, Clone, PartialEq)]
pub struct Space {
    pub host: String,
    pub stock: bool,
    pub size: Amount,
    pub used: Amount,
    /// The member that it is for, if its task has it alone.
    pub alone: Option<usize>,
}

impl Space {
    /// How many more tasks of this billed size fit.
    pub fn holds(&self, size: Amount) -> u64 {
        let first = if self.used == Amount::default() { self.size.holds(size).min(1) } else { 0 };
        match self.alone {
            Some(_) => first,
            None => first.max((self.size - self.used - overhead(self.stock)).holds(size)),
        }
    }
}

fn overhead(stock: bool) -> Amount {
    Amount { memory: if stock { WORKER_BYTES } else { 0 }, cpu: 0 }
}

/// Tasks of one size that could start.
#[derive(Debug, Clone, Copy)]
pub struct Want {
    pub size: Amount,
    pub count: u64,
    pub alone: Option<usize>,
    pub long_lived: bool,
}

/// This application's tasks on one host.
#[derive(Debug, Clone, Copy, Default)]
pub struct Load {
    pub tasks: u64,
    pub cpu: u64,
    pub long_lived: u64,
    pub long_lived_cpu: u64,
}

impl Load {
    pub fn add(&mut self, cpu: u64, long_lived: bool, count: i64) {
        let change = |total: &mut u64, each: u64| *total = total.saturating_add_signed(each as i64 * count);
        change(&mut self.tasks, 1);
        change(&mut self.cpu, cpu);
        change(&mut self.long_lived, long_lived.into());
        change(&mut self.long_lived_cpu, if long_lived { cpu } else { 0 });
    }

    /// How many more tasks the host's cores allow. A service does not wait for batch tasks: they yield as they end.
    pub fn allows(&self, host: &Host, cpu: u64, long_lived: bool) -> u64 {
        let (used, tasks) = if long_lived { (self.long_lived_cpu, self.long_lived) } else { (self.cpu, self.tasks) };
        let by_cpu = host.capacity.cpu.0.saturating_sub(used).checked_div(cpu).unwrap_or(u64::MAX);
        by_cpu.min(MOST_TASKS_PER_HOST.saturating_sub(tasks))
    }
}

/// A host that takes work, with what is planned for it.
pub struct Room<'a> {
    pub host: &'a Host,
    pub free: Amount,
    pub load: Load,
    /// Tasks that have a container alone, by member.
    pub alone: BTreeMap<usize, u64>,
}

impl Room<'_> {
    fn allows(&self, want: &Want) -> u64 {
        if self.host.takes(want.long_lived) { self.load.allows(self.host, want.size.cpu, want.long_lived) } else { 0 }
    }

    /// Lower is better: fewest of its own kind, then fewest services, then most room.
    fn crowding(&self, want: &Want) -> (u64, u64, std::cmp::Reverse<u64>) {
        let own = want.alone.and_then(|member| self.alone.get(&member)).copied().unwrap_or(0);
        (own, self.load.long_lived, std::cmp::Reverse(self.free.memory))
    }
}

/// One container on whichever of these hosts first has room.
#[derive(Debug, Clone, PartialEq)]
pub struct Anywhere {
    pub hosts: Vec<String>,
    pub size: Amount,
    pub alone: Option<usize>,
}

#[derive(Default)]
pub struct Plan {
    /// Which of the spaces that were given are needed.
    pub needed: BTreeSet<usize>,
    pub asks: Vec<Space>,
    /// For the first task that no host has room for. It keeps the application's claim before the ResourceManager.
    pub anywhere: Option<Anywhere>,
    /// Why some task has no place.
    pub reason: Option<String>,
}

pub struct Planner<'a> {
    pub rules: Rules,
    pub rooms: BTreeMap<&'a str, Room<'a>>,
    /// What is held, and then what has been asked for.
    pub spaces: Vec<Space>,
    /// How many more tasks the master can run.
    pub tasks: u64,
}

impl Planner<'_> {
    pub fn plan(mut self, wants: &[Want]) -> Plan {
        let (mut plan, given) = (Plan::default(), self.spaces.len());
        for want in wants {
            let mut left = want.count.min(self.tasks);
            for index in 0..self.spaces.len() {
                let placed = self.fill(index, want, left);
                plan.needed.extend((placed > 0).then_some(index));
                left -= placed;
            }
            left -= if want.alone.is_some() { self.ask_apart(want, left) } else { self.ask_evenly(want, left) };
            if left > 0 && plan.anywhere.is_none() {
                let (anywhere, reason) = self.unplaced(want);
                (plan.anywhere, plan.reason) = (anywhere, plan.reason.or(Some(reason)));
            }
        }
        plan.asks = self.spaces.split_off(given);
        plan.asks.iter_mut().for_each(|ask| ask.used = Amount::default());
        plan
    }

    /// Plans up to `most` tasks into a space, and says how many.
    fn fill(&mut self, index: usize, want: &Want, most: u64) -> u64 {
        let (space, size) = (&mut self.spaces[index], self.rules.billed(want.size));
        let room = self.rooms.get_mut(space.host.as_str()).filter(|_| space.alone == want.alone);
        let Some(room) = room else { return 0 };
        let count = most.min(space.holds(size)).min(room.allows(want));
        space.used = space.used + size.times(count);
        room.load.add(want.size.cpu, want.long_lived, count as i64);
        want.alone.into_iter().for_each(|member| *room.alone.entry(member).or_default() += count);
        self.tasks -= count;
        count
    }

    /// The largest container that could be granted there now.
    fn largest(&self, room: &Room, want: &Want) -> Space {
        let free =
            room.free.each(self.rules.headroom, u64::min).each(self.rules.step(), |free, step| free - free % step);
        let (size, stock) = (free.each(self.rules.maximum, u64::min), room.host.wharf.is_none());
        Space { host: room.host.host.clone(), stock, size, used: Amount::default(), alone: want.alone }
    }

    fn fits(&self, room: &Room, want: &Want) -> u64 {
        self.largest(room, want).holds(self.rules.billed(want.size)).min(room.allows(want))
    }

    /// Asks for one container on a host, for up to `most` tasks, and says for how many.
    fn ask(&mut self, host: &str, want: &Want, most: u64) -> u64 {
        let count = most.min(self.fits(&self.rooms[host], want));
        if count == 0 {
            return 0;
        }
        let mut space = self.largest(&self.rooms[host], want);
        space.size =
            self.rules.round_up(self.rules.billed(want.size).times(count) + overhead(space.stock && count > 1));
        self.rules.headroom = self.rules.headroom - space.size;
        self.rooms.get_mut(host).into_iter().for_each(|room| room.free = room.free - space.size);
        self.spaces.push(space);
        self.fill(self.spaces.len() - 1, want, count)
    }

    fn ask_apart(&mut self, want: &Want, count: u64) -> u64 {
        let place = |_: &u64| {
            let open = self.rooms.iter().filter(|(_, room)| self.fits(room, want) > 0);
            let best = open.min_by_key(|(_, room)| room.crowding(want)).map(|(host, _)| *host);
            best.is_some_and(|host| self.ask(host, want, 1) > 0)
        };
        (0..count).take_while(place).count() as u64
    }

    /// Hosts with little room take what they can, and the others share the rest.
    fn ask_evenly(&mut self, want: &Want, count: u64) -> u64 {
        let most = |room: &Room| room.free.holds(self.rules.billed(want.size)).min(room.allows(want));
        let open = self.rooms.iter().filter(|(_, room)| count > 0 && self.fits(room, want) > 0);
        let mut open: Vec<_> = open.map(|(host, room)| (most(room), room.free.memory, *host)).collect();
        open.sort();
        let mut left = count;
        for (sharing, (.., host)) in (1..=open.len() as u64).rev().zip(open) {
            let kept = left - left / sharing;
            while let placed @ 1.. = self.ask(host, want, left - kept) {
                left -= placed;
            }
        }
        count - left
    }

    fn unplaced(&self, want: &Want) -> (Option<Anywhere>, String) {
        let (resources, size) = (Resources::from(want.size), self.rules.round_up(self.rules.billed(want.size)));
        let qualified: Vec<_> = self.rooms.values().filter(|room| room.host.takes(want.long_lived)).collect();
        let is_large = |room: &&&Room| Amount::from(&room.host.capacity).holds(want.size) > 0;
        let open: Vec<_> = qualified.iter().filter(is_large).filter(|room| room.allows(want) > 0).collect();
        let reason = match () {
            () if qualified.is_empty() && want.long_lived => NO_STABLE_NODE.into(),
            () if qualified.is_empty() => "no node takes work: each is draining or failing".into(),
            () if !qualified.iter().any(|room| is_large(&room)) => format!("no node is as large as {resources}"),
            () if open.is_empty() => "its other tasks hold the cores of every node".into(),
            () if open.iter().any(|room| room.free.holds(size) > 0) => format!("its queue has no room for {resources}"),
            () => format!("waiting for a node to have {resources} free"),
        };
        let least = open.iter().map(|room| room.crowding(want).0).min();
        let hosts = open.iter().filter(|room| Some(room.crowding(want).0) == least).map(|room| room.host.host.clone());
        (least.map(|_| Anywhere { hosts: hosts.collect(), size, alone: want.alone }), reason)
    }
}
