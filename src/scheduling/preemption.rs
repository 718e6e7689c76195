//! Takes back from opportunistic work what guaranteed work needs.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Action, Decision,
    ledger::{Grant, State},
    limits::{Limit, Scope, UNLIMITED},
    node::Node,
    reasons,
    victims::{self, Candidate},
};
use crate::model::{AllocationId, Class, Moment, OnPreempt, Size};

impl Node {
    /// Notes that guaranteed work has taken `amount` more of a limit.
    pub fn press(&mut self, limit: Limit, amount: i64) {
        if self.ledger.shortage(limit) > 0 {
            // After a restart nothing is known to be idle, so borrowers look like a shortage until
            // their lenders have been watched again. Only what is newly needed is taken from them.
            let amount = if limit.is_lendable() { amount } else { UNLIMITED };
            let pressed = self.pressed.entry(limit).or_default();
            *pressed = (*pressed + amount).min(UNLIMITED);
        }
    }

    pub fn preempt(&mut self, now: Moment, decisions: &mut Vec<Decision>) {
        // A victim that is both chosen and hurried hears of it once.
        let mut named = BTreeMap::new();
        if !self.pressed.is_empty() {
            self.relieve(now, &mut named);
        }
        if self.to_shed > 0 {
            self.shed(now, &mut named);
        }
        if !self.ledger.leaving.is_empty() {
            self.hurry(now, &mut named);
        }
        decisions.extend(named.into_iter().map(|(id, message)| match self.ledger.grants()[&id].state {
            State::Leaving { action, hurried } => Decision::Preempt { id, action, grace: !hurried, message },
            _ => Decision::Preempt { id, action: Action::Pause, grace: true, message },
        }));
    }

    fn relieve(&mut self, now: Moment, named: &mut BTreeMap<AllocationId, String>) {
        let pressed = std::mem::take(&mut self.pressed).into_iter();
        let (limits, short): (Vec<_>, Vec<_>) = pressed
            .map(|(limit, amount)| (limit, amount.min(self.ledger.shortage(limit))))
            .filter(|(_, short)| *short > 0)
            .unzip();
        let frees = |grant: &Grant| {
            limits
                .iter()
                .map(|&limit| if limit.is_cpu() && grant.yields_cpu() { 0 } else { grant.holds(limit) })
                .collect()
        };
        let staying = self.ledger.grants().iter().filter(|(_, grant)| grant.is_opportunistic() && !grant.is_leaving());
        let candidates = staying.map(|(&id, grant)| Candidate::new(id, grant, frees(grant), now)).collect();
        let (victims, mut short) = victims::fewest(candidates, short);

        for victim in victims {
            let demand = self.ledger.grants()[&victim.id].ask.demand.clone();
            let kept: Vec<_> = limits
                .iter()
                .zip(&victim.frees)
                .map(|(limit, frees)| if limit.is_cpu() { 0 } else { *frees })
                .collect();
            let pause =
                demand.on_preempt == OnPreempt::Pause && !demand.process_less && victims::spare(&mut short, &kept);
            let mut taken =
                limits.iter().zip(&victim.frees).filter(|(limit, frees)| **frees > 0 && (limit.is_cpu() || !pause));
            if let Some((&limit, _)) = taken.next_back() {
                named.insert(victim.id, reasons::taken(limit, &demand));
            }
            self.ledger
                .change(victim.id, |grant| grant.state = if pause { State::Paused } else { leaving(grant, false) });
        }
    }

    /// The machine itself is short of memory, so what counts is use, reserved or not.
    fn shed(&mut self, now: Moment, named: &mut BTreeMap<AllocationId, String>) {
        let bytes = std::mem::take(&mut self.to_shed);
        let uses = |grant: &Grant| grant.memory_used.unwrap_or_else(|| grant.holds(Limit::Memory(Scope::Node)));
        let opportunistic = self.ledger.grants().iter().filter(|(_, grant)| grant.is_opportunistic());
        let (going, staying): (Vec<_>, Vec<_>) = opportunistic
            .map(|(&id, grant)| Candidate::new(id, grant, vec![uses(grant)], now))
            .partition(|candidate| self.ledger.leaving.contains(&candidate.id));
        let (going, short) = victims::fewest(going, vec![bytes]);
        for victim in going.into_iter().chain(victims::fewest(staying, short).0) {
            if !is_hurried(&self.ledger.grants()[&victim.id]) {
                self.ledger.change(victim.id, |grant| grant.state = leaving(grant, true));
                named.insert(victim.id, format!("the machine was {} short of memory", Size(bytes as u64).rounded()));
            }
        }
    }

    /// Ends the grace of the fewest leaving grants that really hold what guaranteed work needs.
    fn hurry(&mut self, now: Moment, named: &mut BTreeMap<AllocationId, String>) {
        let claims = self.leavers().flat_map(|(_, grant)| &grant.ask.claims);
        let limits: BTreeSet<_> = claims.map(|claim| claim.0).filter(|limit| !limit.is_cpu()).collect();
        let hurried = |limit| -> i64 {
            self.leavers().filter(|(_, grant)| is_hurried(grant)).map(|(_, grant)| grant.really_holds(limit)).sum()
        };
        let (limits, short): (Vec<_>, Vec<_>) = limits
            .into_iter()
            .map(|limit| (limit, self.really_short(limit) - hurried(limit)))
            .filter(|(_, short)| *short > 0)
            .unzip();
        if limits.is_empty() {
            return;
        }
        let frees = |grant: &Grant| limits.iter().map(|&limit| grant.really_holds(limit)).collect();
        let in_grace = self.leavers().filter(|(_, grant)| !is_hurried(grant));
        let candidates = in_grace.map(|(id, grant)| Candidate::new(id, grant, frees(grant), now)).collect();
        for victim in victims::fewest(candidates, short).0 {
            self.ledger.change(victim.id, |grant| {
                grant.state = leaving(grant, true);
                if let Some((&limit, _)) = limits.iter().zip(&victim.frees).find(|(_, frees)| **frees > 0) {
                    named.entry(victim.id).or_insert_with(|| reasons::taken(limit, &grant.ask.demand));
                }
            });
        }
    }

    /// How much of a limit is over its bound until leaving grants let go of what they really hold.
    pub fn really_short(&self, limit: Limit) -> i64 {
        let (mut granted, mut held) = (0, 0);
        for (_, grant) in self.leavers() {
            granted += grant.holds(limit);
            held += grant.really_holds(limit);
        }
        (held - granted - self.ledger.room(limit, Class::Opportunistic)).min(held)
    }

    fn leavers(&self) -> impl Iterator<Item = (AllocationId, &Grant)> {
        self.ledger.leaving.iter().map(|id| (*id, &self.ledger.grants()[id]))
    }
}

fn is_hurried(grant: &Grant) -> bool {
    matches!(grant.state, State::Leaving { hurried: true, .. })
}

fn leaving(grant: &Grant, hurried: bool) -> State {
    let demand = &grant.ask.demand;
    let action = match grant.state {
        State::Leaving { action, .. } => action,
        _ if demand.requeueable && demand.on_preempt != OnPreempt::Kill => Action::Requeue,
        _ => Action::Kill,
    };
    State::Leaving { action, hurried }
}
