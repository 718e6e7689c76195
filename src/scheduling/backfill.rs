//! What may start ahead of a head that doesn't fit yet.
//!
//! Work passes the head in two cases. Either the head would still fit beside it, whichever running
//! grants turn out to end first; or its stated time is over before the stated times of running work
//! let the head start. Work that states no time, or has overrun it, may end at any moment.

use super::{
    ledger::{Grant, Ledger},
    limits::{Ask, Limit},
};
use crate::model::{AllocationId, Class, Moment};

pub(super) struct Reservation<'a> {
    ledger: &'a Ledger,
    head: &'a Ask,
    now: Moment,
    /// Made on first need, since it reads every grant.
    plan: Option<Plan>,
}

struct Plan {
    /// For each claim of the head: at least this much is freed before the head can start.
    surely_freed: Vec<i64>,
    /// The head can't start while any of these runs.
    in_the_way: Vec<AllocationId>,
    start: Moment,
}

impl<'a> Reservation<'a> {
    pub fn new(ledger: &'a Ledger, head: &'a Ask, now: Moment) -> Self {
        Self { ledger, head, now, plan: None }
    }

    pub fn admits(&mut self, ask: &Ask) -> bool {
        let now = self.now;
        self.leaves_room(&ask.claims) || ask.demand.stated_time().is_some_and(|time| now + time <= self.plan().start)
    }

    /// Whether a running grant may take this much more.
    pub fn admits_growth(&mut self, id: AllocationId, growth: &[(Limit, i64)]) -> bool {
        self.leaves_room(growth) || self.plan().in_the_way.contains(&id)
    }

    fn leaves_room(&mut self, claims: &[(Limit, i64)]) -> bool {
        let (ledger, head) = (self.ledger, self.head);
        claims.iter().all(|&(limit, amount)| {
            let Some(index) = head.claims.iter().position(|claim| claim.0 == limit) else { return true };
            let lacking = head.claims[index].1 + amount - ledger.room(limit, head.class());
            lacking <= 0 || lacking <= self.plan().surely_freed[index]
        })
    }

    fn plan(&mut self) -> &Plan {
        self.plan.get_or_insert_with(|| Plan::new(self.ledger, self.head, self.now))
    }
}

impl Plan {
    fn new(ledger: &Ledger, head: &Ask, now: Moment) -> Self {
        let counts = |grant: &Grant| head.class() == Class::Opportunistic || !grant.is_opportunistic();
        let frees = |grant: &Grant, limit| match head.class() {
            Class::Guaranteed => grant.holds(limit),
            Class::Opportunistic => grant.holds(limit) - grant.lends(limit),
        };
        let mut lacking: Vec<_> =
            head.claims.iter().map(|&(limit, amount)| (limit, amount - ledger.room(limit, head.class()))).collect();
        lacking.retain(|&(_, amount)| amount > 0);

        let mut plan = Self { surely_freed: vec![0; head.claims.len()], in_the_way: Vec::new(), start: now };
        for &(short, amount) in &lacking {
            let holders = ledger.grants().iter().filter(|(_, grant)| counts(grant) && frees(grant, short) > 0);
            let holders: Vec<_> = holders.collect();
            let total: i64 = holders.iter().map(|(_, grant)| frees(grant, short)).sum();
            let (needed, others): (Vec<_>, Vec<_>) =
                holders.iter().partition(|(_, grant)| total - frees(grant, short) < amount);
            let amounts = |grants: &[(&AllocationId, &Grant)], limit| {
                let mut amounts: Vec<_> = grants.iter().map(|(_, grant)| frees(grant, limit)).collect();
                amounts.sort_unstable();
                amounts
            };

            // Beside those that must end, at least `more` others do, and they free no less than the smallest.
            let left = amount - amounts(&needed, short).iter().sum::<i64>();
            let more = how_many(amounts(&others, short).into_iter().rev(), left);
            for (freed, &(limit, _)) in plan.surely_freed.iter_mut().zip(&head.claims) {
                let least = amounts(&needed, limit).iter().chain(&amounts(&others, limit)[..more]).sum();
                *freed = (*freed).max(least);
            }
            plan.in_the_way.extend(needed.iter().map(|(id, _)| **id));

            let mut ends: Vec<_> = holders.iter().map(|(_, grant)| (stated_end(grant), frees(grant, short))).collect();
            ends.sort_unstable();
            let enough = how_many(ends.iter().map(|end| end.1), amount);
            plan.start = plan.start.max(ends[..enough].last().map_or(now, |end| end.0));
        }
        plan
    }
}

/// How many of `amounts`, from the first, add up to `wanted`. All of them if they fall short.
fn how_many(amounts: impl Iterator<Item = i64>, mut wanted: i64) -> usize {
    amounts
        .take_while(|amount| {
            let needed = wanted > 0;
            wanted -= amount;
            needed
        })
        .count()
}

fn stated_end(grant: &Grant) -> Moment {
    grant.since + grant.ask.demand.stated_time().filter(|_| !grant.is_leaving()).unwrap_or_default()
}
