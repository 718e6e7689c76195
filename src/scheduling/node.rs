//! The ledger and the queue together: who starts next.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Decision,
    backfill::Reservation,
    ledger::{Grant, Ledger, State},
    limits::{Ask, Limit, Pool, Scope},
    queue::Queue,
};
use crate::model::{AllocationId, Class, Moment};

/// How many lanes are tried for one grant. This bounds the cost of a decision.
const LANES_TRIED: usize = 128;

pub(super) struct Node {
    pub ledger: Ledger,
    pub queue: Queue,
    /// Oldest first. To their owners these are still queued.
    pub promised: Vec<AllocationId>,
    /// What guaranteed work has taken of overfull limits since the last decision.
    pub pressed: BTreeMap<Limit, i64>,
    pub closed: Option<String>,
    pub memory_is_short: bool,
    /// Bytes to take from opportunistic work at the next decision.
    pub to_shed: i64,
}

impl Node {
    pub fn new(ledger: Ledger, queue: Queue) -> Self {
        Self {
            ledger,
            queue,
            promised: Vec::new(),
            pressed: BTreeMap::new(),
            closed: None,
            memory_is_short: false,
            to_shed: 0,
        }
    }

    pub fn hold(&mut self, id: AllocationId, grant: Grant, served: Option<Moment>) {
        self.queue.line_mut(grant.ask.demand.pool()).charge(&grant.ask, served);
        self.ledger.insert(id, grant);
    }

    pub fn free(&mut self, id: AllocationId) -> Option<Grant> {
        let grant = self.ledger.remove(id)?;
        self.queue.line_mut(grant.ask.demand.pool()).refund(&grant.ask);
        if grant.state == State::Promised {
            self.promised.retain(|promised| *promised != id);
        }
        Some(grant)
    }

    pub fn promised_to(&self, row: AllocationId) -> impl Iterator<Item = AllocationId> {
        self.promised.iter().copied().filter(move |id| self.ledger.grants()[id].row == row)
    }

    pub fn decide(&mut self, now: Moment) -> Vec<Decision> {
        let mut decisions = Vec::new();
        self.admit(Class::Guaranteed, now, &mut decisions);
        self.preempt(now, &mut decisions);
        self.keep_promises(now, &mut decisions);
        // Paused work goes on while the node drains, or the drain would never end.
        if self.resume(&mut decisions) && !self.memory_is_short {
            self.admit(Class::Opportunistic, now, &mut decisions);
        }
        decisions
    }

    /// Why work is not granted just now. What was granted outside is not this node's to hold back.
    pub fn closed_to(&self, outside: bool) -> Option<&String> {
        self.closed.as_ref().filter(|_| !outside)
    }

    fn admit(&mut self, class: Class, now: Moment, decisions: &mut Vec<Decision>) {
        for pool in Pool::ALL.into_iter().filter(|pool| pool.class == class) {
            while self.closed_to(pool.outside).is_none()
                && let Some((row, in_turn)) = self.next(pool, now)
                && let Some((id, ask)) = self.queue.take(row)
            {
                // Backfill keeps its user's turn, which may be for the head.
                self.hold(id, Grant::new(row, ask.clone(), now, State::Promised), in_turn.then_some(now));
                match class {
                    Class::Guaranteed => {
                        ask.claims.iter().for_each(|&(limit, amount)| self.press(limit, amount));
                        self.promised.push(id);
                    }
                    Class::Opportunistic => self.start(id, now, decisions),
                }
            }
        }
    }

    fn start(&mut self, id: AllocationId, now: Moment, decisions: &mut Vec<Decision>) {
        let grant = self.ledger.start(id, now);
        decisions.extend(grant.map(|grant| Decision::Grant { id, row: grant.row, devices: grant.devices.clone() }));
    }

    /// Starts each promised grant that needs nothing that a victim still holds.
    fn keep_promises(&mut self, now: Moment, decisions: &mut Vec<Decision>) {
        let mut promised = std::mem::take(&mut self.promised);
        // Of each limit that victims hold up: what is free for promised grants to start in.
        let mut free = BTreeMap::new();
        if !self.ledger.leaving.is_empty() {
            for &(limit, amount) in promised.iter().flat_map(|id| &self.ledger.grants()[id].ask.claims) {
                if !limit.is_cpu() {
                    *free.entry(limit).or_insert_with(|| -self.really_short(limit)) += amount;
                }
            }
        }
        promised.retain(|&id| {
            let Ask { claims, demand, .. } = &*self.ledger.grants()[&id].ask;
            if self.closed_to(demand.outside).is_some()
                || claims.iter().any(|(limit, amount)| free.get(limit).is_some_and(|free| free < amount))
            {
                return true;
            }
            for (limit, amount) in claims {
                free.entry(*limit).and_modify(|free| *free -= amount);
            }
            self.start(id, now, decisions);
            false
        });
        self.promised = promised;
    }

    /// Thaws what has CPU again. False if new opportunistic work would take the CPU that one waits for.
    fn resume(&mut self, decisions: &mut Vec<Decision>) -> bool {
        let mut open = true;
        for id in self.ledger.paused.clone() {
            let grant = &self.ledger.grants()[&id];
            let mut cpu = grant.ask.claims.iter().filter(|claim| claim.0.is_cpu());
            if !grant.is_opportunistic()
                || open && cpu.all(|&(limit, amount)| amount <= self.ledger.room(limit, Class::Opportunistic))
                || !grant.ask.possible
            {
                self.ledger.change(id, |grant| grant.state = State::Running);
                decisions.push(Decision::Resume { id });
            } else if self.ledger.within_reach(&grant.ask) {
                open = false;
            }
        }
        open
    }

    /// The row to grant next, and whether it is the head.
    fn next(&self, pool: Pool, now: Moment) -> Option<(AllocationId, bool)> {
        let line = self.queue.line(pool);
        if line.len() == 0 || line.all_need_cpu() && self.cpu_room(pool) <= 0 {
            return None;
        }
        let mut reservation: Option<Reservation> = None;
        self.find(pool, |row, ask, fits| match &mut reservation {
            None if fits => Some((row, true)),
            None => {
                reservation = Some(Reservation::new(&self.ledger, ask, now));
                None
            }
            Some(reservation) => (fits && reservation.admits(ask)).then_some((row, false)),
        })
    }

    pub fn cpu_room(&self, pool: Pool) -> i64 {
        self.ledger.room(Limit::Cpu(pool.scope(&self.ledger.policy)), pool.class)
    }

    /// The first row that waits for the node's resources and nothing else.
    pub fn head(&self, pool: Pool) -> Option<(AllocationId, &Ask)> {
        self.find(pool, |row, ask, _| Some((row, ask)))
    }

    /// Offers `visit` the rows that contend for the node, in order, and says whether each fits now.
    fn find<'a, T>(&'a self, pool: Pool, mut visit: impl FnMut(AllocationId, &'a Ask, bool) -> Option<T>) -> Option<T> {
        let (mut tried, mut capped) = (0, BTreeSet::new());
        for (user, desk) in self.queue.line(pool).desks() {
            if capped.contains(&user) {
                continue;
            }
            for (&row, ask) in desk.fronts.iter().filter(|(_, ask)| ask.possible) {
                // What is held up by a limit of its own holds up nobody else, and doesn't count as
                // tried: each such limit is held by a grant, so these are few.
                let fits = match self.ledger.obstacle(ask) {
                    Some(Limit::AtOnce(..) | Limit::Apart(_) | Limit::LongLived) => continue,
                    // The user's smaller requests wait too, or they could keep the cap full for ever.
                    Some(Limit::Cpu(Scope::User(_)) | Limit::Memory(Scope::User(_))) => {
                        capped.insert(user);
                        break;
                    }
                    obstacle => obstacle.is_none(),
                };
                // Capacity isn't kept idle for opportunistic work that guaranteed work shuts out.
                if (fits || pool.class == Class::Guaranteed || self.ledger.within_reach(ask))
                    && let Some(found) = visit(row, ask, fits)
                {
                    return Some(found);
                }
                tried += 1;
                if tried == LANES_TRIED {
                    return None;
                }
            }
        }
        None
    }
}
