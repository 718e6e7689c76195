//! Who holds what, and the sums per limit.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Action, Policy,
    limits::{Ask, Limit, UNLIMITED, signed},
};
use crate::model::{AllocationId, Class, Cpu, Devices, Moment, OnPreempt};

/// ```text
/// Promised -> Running <-> Paused
///                `-> Leaving <-'
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// Guaranteed and counted, but not announced until its victims have let go.
    Promised,
    Running,
    /// Frozen by preemption. It holds all but its CPU.
    Paused,
    Leaving {
        action: Action,
        hurried: bool,
    },
}

/// An amount of the two resources that can be lent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Loan {
    pub cpu: i64,
    pub memory: i64,
}

#[derive(Debug, Clone)]
pub(super) struct Grant {
    pub row: AllocationId,
    pub ask: Arc<Ask>,
    pub devices: Devices,
    pub since: Moment,
    pub state: State,
    pub lent: Loan,
    /// At the latest sample.
    pub memory_used: Option<i64>,
}

impl Grant {
    pub fn new(row: AllocationId, ask: Arc<Ask>, since: Moment, state: State) -> Self {
        Self { row, ask, devices: Devices::new(), since, state, lent: Loan::default(), memory_used: None }
    }

    pub fn is_opportunistic(&self) -> bool {
        self.ask.class() == Class::Opportunistic
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.state, State::Leaving { .. })
    }

    /// Whether it gives up CPU just by running at idle priority. An engine that holds a
    /// process-less grant doesn't run at that priority, and has to be told.
    pub fn yields_cpu(&self) -> bool {
        self.ask.demand.on_preempt == OnPreempt::Auto && !self.ask.demand.process_less
    }

    pub fn holds(&self, limit: Limit) -> i64 {
        if self.state == State::Paused && self.is_opportunistic() && limit.is_cpu() {
            0
        } else {
            self.ask.amount(limit)
        }
    }

    /// As `holds`, but of memory only what it was seen to use.
    pub fn really_holds(&self, limit: Limit) -> i64 {
        match (limit, self.memory_used) {
            (Limit::Memory(_), Some(used)) => used.min(self.holds(limit)),
            _ => self.holds(limit),
        }
    }

    pub fn lends(&self, limit: Limit) -> i64 {
        match limit {
            _ if !limit.is_lendable() => 0,
            Limit::Cpu(_) => self.lent.cpu,
            _ => self.lent.memory,
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    bound: i64,
    guaranteed: i64,
    /// The part of `guaranteed` that lends anything, and how much it lends.
    lenders: i64,
    lent: i64,
    opportunistic: i64,
    /// The parts of `opportunistic` that need no victim.
    leaving: i64,
    yielding: i64,
}

#[derive(Clone)]
pub(super) struct Ledger {
    pub policy: Arc<Policy>,
    grants: BTreeMap<AllocationId, Grant>,
    tallies: BTreeMap<Limit, Tally>,
    units_in_use: BTreeSet<(Limit, u32)>,
    pub paused: BTreeSet<AllocationId>,
    /// Opportunistic grants only.
    pub leaving: BTreeSet<AllocationId>,
}

impl Ledger {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy: Arc::new(policy),
            grants: BTreeMap::new(),
            tallies: BTreeMap::new(),
            units_in_use: BTreeSet::new(),
            paused: BTreeSet::new(),
            leaving: BTreeSet::new(),
        }
    }

    pub fn grants(&self) -> &BTreeMap<AllocationId, Grant> {
        &self.grants
    }

    pub fn insert(&mut self, id: AllocationId, grant: Grant) {
        self.post(&grant, 1);
        self.units_in_use.extend(units(&grant.devices));
        if grant.state == State::Paused {
            self.paused.insert(id);
        } else if grant.is_leaving() && grant.is_opportunistic() {
            self.leaving.insert(id);
        }
        self.grants.insert(id, grant);
    }

    pub fn remove(&mut self, id: AllocationId) -> Option<Grant> {
        let grant = self.grants.remove(&id)?;
        self.post(&grant, -1);
        for unit in units(&grant.devices) {
            self.units_in_use.remove(&unit);
        }
        self.paused.remove(&id);
        self.leaving.remove(&id);
        Some(grant)
    }

    pub fn change(&mut self, id: AllocationId, change: impl FnOnce(&mut Grant)) {
        if let Some(mut grant) = self.remove(id) {
            change(&mut grant);
            self.insert(id, grant);
        }
    }

    pub fn set_memory_used(&mut self, id: AllocationId, bytes: u64) {
        if let Some(grant) = self.grants.get_mut(&id) {
            grant.memory_used = Some(signed(bytes));
        }
    }

    /// Turns a promise into a running grant, with the lowest units that are free.
    pub fn start(&mut self, id: AllocationId, now: Moment) -> Option<&Grant> {
        let grant = self.grants.get_mut(&id)?;
        for (name, &count) in &grant.ask.demand.resources.named {
            let limit = Limit::named(name);
            let free = (0..).filter(|unit| !self.units_in_use.contains(&(limit, *unit)));
            grant.devices.insert(name.clone(), free.take(count as usize).collect());
        }
        self.units_in_use.extend(units(&grant.devices));
        (grant.state, grant.since) = (State::Running, now);
        Some(grant)
    }

    fn post(&mut self, grant: &Grant, sign: i64) {
        for &(limit, _) in &grant.ask.claims {
            let tally = self.tallies.entry(limit);
            let tally = tally.or_insert_with(|| Tally { bound: self.policy.bound(limit), ..Tally::default() });
            let amount = sign * grant.holds(limit);
            if grant.is_opportunistic() {
                tally.opportunistic += amount;
                if grant.is_leaving() {
                    tally.leaving += amount;
                } else if limit.is_cpu() && grant.yields_cpu() {
                    tally.yielding += amount;
                }
            } else {
                tally.guaranteed += amount;
                tally.lent += sign * grant.lends(limit);
                tally.lenders += amount * grant.lends(limit).signum();
            }
            if tally.guaranteed == 0 && tally.opportunistic == 0 {
                self.tallies.remove(&limit);
            }
        }
    }

    fn tally(&self, limit: Limit) -> Tally {
        self.tallies
            .get(&limit)
            .copied()
            .unwrap_or_else(|| Tally { bound: self.policy.bound(limit), ..Tally::default() })
    }

    /// How much more work of this class may claim. Guaranteed work sees only its own kind.
    pub fn room(&self, limit: Limit, class: Class) -> i64 {
        let tally = self.tally(limit);
        match class {
            Class::Opportunistic => tally.unused_by_guaranteed(limit) - tally.opportunistic,
            Class::Guaranteed if self.policy.binds(limit, class) => tally.bound - tally.guaranteed,
            Class::Guaranteed => UNLIMITED,
        }
    }

    /// The first limit that has no room for `ask`.
    pub fn obstacle(&self, ask: &Ask) -> Option<Limit> {
        ask.claims.iter().find(|&&(limit, amount)| amount > self.room(limit, ask.class())).map(|claim| claim.0)
    }

    /// Whether `ask` would fit if all opportunistic work were gone.
    pub fn within_reach(&self, ask: &Ask) -> bool {
        ask.claims.iter().all(|&(limit, amount)| amount <= self.tally(limit).unused_by_guaranteed(limit))
    }

    /// How much has to be taken from opportunistic work that neither leaves nor yields by itself.
    pub fn shortage(&self, limit: Limit) -> i64 {
        let tally = self.tally(limit);
        tally.opportunistic - tally.leaving - tally.yielding - tally.unused_by_guaranteed(limit).max(0)
    }
}

impl Tally {
    fn unused_by_guaranteed(&self, limit: Limit) -> i64 {
        // Requests come in whole CPUs and idleness doesn't. A borrower runs at idle priority, so
        // rounding up costs the lender nothing: a quarter of a CPU counts as one.
        let one = signed(Cpu::ONE.0);
        let rounded = if limit.is_cpu() { ((self.lent + one * 3 / 4) / one * one).min(self.lenders) } else { 0 };
        self.bound - self.guaranteed + self.lent.max(rounded)
    }
}

fn units(devices: &Devices) -> impl Iterator<Item = (Limit, u32)> {
    devices.iter().flat_map(|(name, units)| {
        let limit = Limit::named(name);
        units.iter().map(move |unit| (limit, *unit))
    })
}
