//! The order of one pool's waiting rows: priority, then fair share between users, then arrival.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use super::limits::Ask;
use crate::model::{AllocationId, Moment};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    priority: Reverse<i32>,
    rank: u64,
    oldest: AllocationId,
    user: u32,
}

/// One user's rows of one priority.
#[derive(Default)]
pub(super) struct Desk {
    turn: Option<Turn>,
    pub rows: BTreeMap<AllocationId, Arc<Ask>>,
    lanes: BTreeSet<(u64, AllocationId)>,
    /// The oldest row of each lane.
    pub fronts: BTreeMap<AllocationId, Arc<Ask>>,
}

impl Desk {
    fn front(&self, lane: u64) -> Option<AllocationId> {
        self.lanes.range((lane, AllocationId(0))..).next().filter(|entry| entry.0 == lane).map(|entry| entry.1)
    }

    fn retake_turn(&mut self, turns: &mut BTreeSet<Turn>, (user, priority): (u32, i32), account: Account) {
        let turn = self.rows.first_key_value().map(|(&oldest, _)| Turn {
            priority: Reverse(priority),
            rank: account.served.0.saturating_add(account.weight),
            oldest,
            user,
        });
        if turn != self.turn {
            turns.extend(turn);
            if let Some(old) = std::mem::replace(&mut self.turn, turn) {
                turns.remove(&old);
            }
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Account {
    /// Of all that the user holds.
    weight: u64,
    /// When the user's turn last came.
    served: Moment,
}

#[derive(Default)]
pub(super) struct Line {
    turns: BTreeSet<Turn>,
    desks: BTreeMap<(u32, i32), Desk>,
    accounts: BTreeMap<u32, Account>,
    rows: usize,
    rows_without_cpu: usize,
}

impl Line {
    /// No rows, and the same standing for each user.
    pub fn emptied(&self) -> Self {
        Self { accounts: self.accounts.clone(), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.rows
    }

    pub fn all_need_cpu(&self) -> bool {
        self.rows_without_cpu == 0
    }

    pub fn insert(&mut self, row: AllocationId, ask: &Arc<Ask>) {
        let key = (ask.demand.user, ask.demand.priority);
        let desk = self.desks.entry(key).or_default();
        let front = desk.front(ask.lane);
        if front.is_none_or(|front| row < front) {
            desk.fronts.insert(row, ask.clone());
            if let Some(front) = front {
                desk.fronts.remove(&front);
            }
        }
        desk.lanes.insert((ask.lane, row));
        desk.rows.insert(row, ask.clone());
        desk.retake_turn(&mut self.turns, key, self.accounts.get(&key.0).copied().unwrap_or_default());
        self.rows += 1;
        self.rows_without_cpu += usize::from(ask.demand.resources.cpu.0 == 0);
    }

    pub fn remove(&mut self, row: AllocationId, ask: &Ask) {
        let key = (ask.demand.user, ask.demand.priority);
        let Some(desk) = self.desks.get_mut(&key) else { return };
        desk.rows.remove(&row);
        desk.lanes.remove(&(ask.lane, row));
        if desk.fronts.remove(&row).is_some()
            && let Some(next) = desk.front(ask.lane)
        {
            desk.fronts.insert(next, desk.rows[&next].clone());
        }
        desk.retake_turn(&mut self.turns, key, self.accounts.get(&key.0).copied().unwrap_or_default());
        if desk.rows.is_empty() {
            self.desks.remove(&key);
        }
        self.rows -= 1;
        self.rows_without_cpu -= usize::from(ask.demand.resources.cpu.0 == 0);
    }

    /// Counts a grant against its user. `served` is given if it used up the user's turn.
    pub fn charge(&mut self, ask: &Ask, served: Option<Moment>) {
        self.rerank(ask.demand.user, |account| {
            account.weight += ask.weight;
            account.served = account.served.max(served.unwrap_or_default());
        });
    }

    pub fn refund(&mut self, ask: &Ask) {
        self.rerank(ask.demand.user, |account| account.weight -= ask.weight);
    }

    fn rerank(&mut self, user: u32, change: impl FnOnce(&mut Account)) {
        let account = self.accounts.entry(user).or_default();
        change(account);
        for (&key, desk) in self.desks.range_mut((user, i32::MIN)..=(user, i32::MAX)) {
            desk.retake_turn(&mut self.turns, key, *account);
        }
    }

    /// Each desk with its user, in turn.
    pub fn desks(&self) -> impl Iterator<Item = (u32, &Desk)> {
        self.turns.iter().map(|turn| (turn.user, &self.desks[&(turn.user, turn.priority.0)]))
    }

    /// The first rows, as if users of equal priority took turns one row at a time.
    pub fn first_rows(&self, most: usize, user: Option<u32>) -> Vec<AllocationId> {
        if let Some(user) = user {
            let desks = self.desks.range((user, i32::MIN)..=(user, i32::MAX)).rev();
            return desks.flat_map(|(_, desk)| desk.rows.keys().copied()).take(most).collect();
        }
        let turns: Vec<_> = self.turns.iter().take(most).collect();
        let mut rows = Vec::new();
        for equals in turns.chunk_by(|a, b| a.priority == b.priority) {
            let mut round: VecDeque<_> =
                equals.iter().map(|turn| self.desks[&(turn.user, turn.priority.0)].rows.keys()).collect();
            while rows.len() < most
                && let Some(mut desk) = round.pop_front()
            {
                if let Some(&row) = desk.next() {
                    rows.push(row);
                    round.push_back(desk);
                }
            }
        }
        rows
    }
}
