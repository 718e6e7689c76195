//! Picks the fewest victims that cover a shortage, least work lost first.

use super::ledger::Grant;
use crate::model::{AllocationId, Moment};

#[derive(Debug, Clone)]
pub(super) struct Candidate {
    pub id: AllocationId,
    /// What its end gives back, of each thing that is short.
    pub frees: Vec<i64>,
    loss: u128,
}

impl Candidate {
    pub fn new(id: AllocationId, grant: &Grant, frees: Vec<i64>, now: Moment) -> Self {
        let loss = now.since(grant.since).as_micros() * u128::from(grant.ask.demand.resources.cpu.0.max(1));
        Self { id, frees, loss }
    }
}

/// The victims, costliest first, and what is still short once they are gone: below zero, a surplus.
///
/// Their number is the least possible when one thing is short or one victim is enough. Otherwise
/// that is a set cover, so this is greedy; even then, none could be spared.
pub(super) fn fewest(mut candidates: Vec<Candidate>, mut short: Vec<i64>) -> (Vec<Candidate>, Vec<i64>) {
    let mut victims = Vec::new();
    loop {
        let cover = |candidate: &Candidate| -> f64 {
            let parts = candidate.frees.iter().zip(&short).filter(|(_, short)| **short > 0);
            parts.map(|(frees, short)| *frees.min(short) as f64 / *short as f64).sum()
        };
        let scored = candidates.iter().enumerate().map(|(index, candidate)| (cover(candidate), candidate, index));
        let best = scored.filter(|(cover, ..)| *cover > 0.0).max_by(|(a, first, _), (b, second, _)| {
            a.total_cmp(b).then((second.loss, first.id).cmp(&(first.loss, second.id)))
        });
        let Some((.., index)) = best else { break };
        let victim = candidates.swap_remove(index);
        short.iter_mut().zip(&victim.frees).for_each(|(short, frees)| *short -= frees);
        victims.push(victim);
    }
    victims.sort_unstable_by_key(|victim| std::cmp::Reverse(victim.loss));
    victims.retain(|victim| !spare(&mut short, &victim.frees));
    (victims, short)
}

/// Takes `frees` out of the surplus, if the surplus is enough.
pub(super) fn spare(short: &mut [i64], frees: &[i64]) -> bool {
    let enough = short.iter().zip(frees).all(|(short, frees)| *frees == 0 || short + frees <= 0);
    if enough {
        short.iter_mut().zip(frees).for_each(|(short, frees)| *short += frees);
    }
    enough
}
