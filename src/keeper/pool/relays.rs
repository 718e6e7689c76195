//! Relays: a keeper is handed the runs that are to follow its present one, and starts each when the last has succeeded.
//!
//! It takes a ticket for each start, from a counter that it shares with the pool. So the pool can call a relay off
//! at any instant, by taking the tickets that are left, and knows without asking which runs will never start.

use std::collections::{HashMap, VecDeque};

use super::{
    Keepers,
    table::{Link, Table, Use},
};
use crate::{
    keeper::{RunStatus, Start, home::KeeperId, protocol::Order, tickets::Tickets},
    model::{AllocationId, Now, RunId},
};

/// The most runs that wait in one relay. It gets there by doubling, so little is handed over in vain.
const MOST_WAITING: usize = 32;

/// One allocation's turn in a relay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Leg {
    pub allocation: AllocationId,
    pub run: RunId,
}

struct Relay {
    /// None once it is called off. Every leg that is left has then begun.
    tickets: Option<Tickets>,
    /// The first holds the keeper.
    legs: VecDeque<Leg>,
    finished: usize,
}

#[derive(Default)]
pub struct Relays {
    by_keeper: HashMap<KeeperId, Relay>,
    keepers: HashMap<AllocationId, KeeperId>,
    /// For the owner: legs that never began, and those of dead keepers.
    strays: Vec<Leg>,
}

impl Keepers {
    /// How many more runs could follow this one, which is over. None are wanted while later ends are yet to be taken in.
    pub fn relay_room(&self, last: Leg) -> usize {
        let table = self.0.table.borrow();
        let Some((id, keeper)) = table.holders.get(&last.allocation).map(|id| (id, &table.keepers[id])) else {
            return 0;
        };
        let status = |leg: &Leg| table.runs.get(&leg.run).map(|run| &run.status);
        match table.relays.by_keeper.get(id) {
            _ if keeper.adopted || !matches!(keeper.link, Link::Open(_)) => 0,
            _ if !status(&last).is_some_and(RunStatus::succeeded_at_once) => 0,
            None => usize::from(keeper.live == 0),
            Some(Relay { tickets: None, .. }) => 0,
            Some(relay) if relay.legs.get(1).and_then(status).is_some_and(RunStatus::has_ended) => 0,
            Some(relay) => (relay.finished + 1).min(MOST_WAITING).saturating_sub(relay.legs.len() - 1),
        }
    }

    /// Hands over no more starts than there is room for, and says whether it could.
    pub fn extend_relay(&self, last: Leg, starts: Vec<Start>) -> bool {
        let table = &mut *self.0.table.borrow_mut();
        let id = table.holders[&last.allocation];
        if !table.relays.by_keeper.contains_key(&id) {
            let Ok((tickets, theirs)) = Tickets::pair() else { return false };
            table.keeper(id).outbox.enclose([theirs]);
            table.keeper(id).outbox.push(&Order::Relay);
            table.relays.keepers.insert(last.allocation, id);
            table.relays.by_keeper.insert(id, Relay { tickets: Some(tickets), legs: [last].into(), finished: 0 });
        }
        let legs = starts.iter().map(|start| Leg { allocation: start.allocation, run: start.run });
        let Relay { tickets: Some(tickets), legs: all, .. } = table.relays.by_keeper.get_mut(&id).expect("it was made")
        else {
            return false;
        };
        tickets.add(starts.len());
        all.extend(legs.clone());
        table.relays.keepers.extend(legs.map(|leg| (leg.allocation, id)));
        for start in starts {
            let request = self.0.request(table, id, start);
            table.keeper(id).outbox.push(&Order::Follow(request));
        }
        self.0.flush(table, id);
        true
    }

    /// What takes this allocation's place when it is released, and since when.
    pub fn heir(&self, allocation: AllocationId) -> Option<(Leg, Option<Now>)> {
        let table = self.0.table.borrow();
        let legs = &table.relays.by_keeper[table.relays.keepers.get(&allocation)?].legs;
        let (first, next) = (legs.front().filter(|leg| leg.allocation == allocation)?, legs.get(1)?);
        let since = match table.runs.get(&first.run).map(|run| &run.status) {
            Some(RunStatus::Ended { ended, .. }) => Some(*ended),
            _ => None,
        };
        Some((*next, since))
    }

    /// Calls off the relay that this allocation is in, if any. Says whether its keeper has got further than is known
    /// here: until that news has come, the allocation can't be changed.
    pub fn interrupt_relay(&self, allocation: AllocationId) -> bool {
        let table = &mut *self.0.table.borrow_mut();
        let Some(&id) = table.relays.keepers.get(&allocation) else { return false };
        table.call_off(id);
        self.0.chores.notify_one();
        table.relays.keepers.contains_key(&allocation)
    }

    pub fn call_off_relays(&self) {
        let table = &mut *self.0.table.borrow_mut();
        table.relays.by_keeper.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| table.call_off(id));
        self.0.chores.notify_one();
    }

    pub fn relay_legs(&self) -> Vec<Leg> {
        self.0.table.borrow().relays.by_keeper.values().flat_map(|relay| &relay.legs).copied().collect()
    }

    /// Whether the owner has yet to take in this allocation's run, as an heir or a stray.
    pub fn is_relayed(&self, allocation: AllocationId) -> bool {
        let relays = &self.0.table.borrow().relays;
        relays.keepers.contains_key(&allocation) || relays.strays.iter().any(|leg| leg.allocation == allocation)
    }

    /// Legs that have left their relays out of turn. One whose run has a status has begun.
    pub fn take_strays(&self) -> Vec<Leg> {
        std::mem::take(&mut self.0.table.borrow_mut().relays.strays)
    }
}

impl Table {
    pub(super) fn call_off(&mut self, id: KeeperId) {
        let Some(relay) = self.relays.by_keeper.get_mut(&id) else { return };
        let unused = relay
            .tickets
            .take()
            .map_or(0, |tickets| std::iter::repeat_with(|| tickets.take()).take_while(|taken| *taken).count());
        let unbegun: Vec<Leg> = relay.legs.iter().rev().take(unused).copied().collect();
        unbegun.into_iter().for_each(|leg| self.withdraw(leg.run));
        self.relays.dissolve_if_spent(id);
    }

    /// Takes the allocation out of its relay, and says whether its keeper has passed to the next.
    pub(super) fn hand_on(&mut self, allocation: AllocationId) -> bool {
        let Some((id, _)) = self.relays.remove(allocation) else { return false };
        let relay = self.relays.by_keeper.get_mut(&id).expect("a leg has a relay");
        relay.finished += 1;
        let next = relay.legs.front().map(|leg| leg.allocation);
        self.relays.dissolve_if_spent(id);
        // One that was granted out of turn may have failed, and be running again elsewhere.
        let passes =
            |next: &AllocationId| self.holders.get(&allocation) == Some(&id) && !self.holders.contains_key(next);
        let Some(next) = next.filter(passes) else { return false };
        self.holders.remove(&allocation);
        self.holders.insert(next, id);
        self.keeper(id).usage = Use::Holding(next);
        true
    }
}

impl Relays {
    fn remove(&mut self, allocation: AllocationId) -> Option<(KeeperId, Leg)> {
        let id = self.keepers.remove(&allocation)?;
        let legs = &mut self.by_keeper.get_mut(&id)?.legs;
        Some((id, legs.remove(legs.iter().position(|leg| leg.allocation == allocation)?)?))
    }

    pub(super) fn dissolve_if_spent(&mut self, id: KeeperId) {
        let is_spent = |relay: &Relay| relay.legs.len() <= usize::from(relay.tickets.is_none());
        if self.by_keeper.get(&id).is_some_and(is_spent) {
            self.dissolve(id);
        }
    }

    fn dissolve(&mut self, id: KeeperId) -> VecDeque<Leg> {
        let legs = self.by_keeper.remove(&id).map(|relay| relay.legs).unwrap_or_default();
        legs.iter().for_each(|leg| _ = self.keepers.remove(&leg.allocation));
        legs
    }

    /// Its run never started.
    pub(super) fn withdraw(&mut self, allocation: AllocationId) {
        if let Some((_, leg)) = self.remove(allocation) {
            self.strays.push(leg);
        }
    }

    pub(super) fn has_strays(&self) -> bool {
        !self.strays.is_empty()
    }

    /// Nothing more will be heard from this keeper, so no leg need wait for its turn.
    pub(super) fn abandon(&mut self, id: KeeperId) {
        let legs = self.dissolve(id);
        self.strays.extend(legs);
    }
}
