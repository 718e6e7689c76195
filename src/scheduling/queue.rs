//! Everything that waits: the rows, their ids, and the line that each stands in.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::{
    id_set::IdSet,
    limits::{Ask, Pool},
    line::Line,
};
use crate::model::AllocationId;

/// How many users' next tasks count as upcoming.
const UPCOMING_DESKS: usize = 16;

pub(super) struct Row {
    pub ask: Arc<Ask>,
    pub ids: IdSet,
    /// How many tasks had joined its pool before it.
    ticket: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Flow {
    joined: u64,
    left: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    rows: BTreeMap<AllocationId, Row>,
    lines: [Line; 4],
    flows: [Flow; 4],
}

impl Queue {
    pub fn row(&self, row: AllocationId) -> Option<&Row> {
        self.rows.get(&row)
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn newest(&self) -> Option<AllocationId> {
        self.rows.keys().next_back().copied()
    }

    pub fn tasks(&self) -> u64 {
        self.flows.iter().map(|flow| flow.joined - flow.left).sum()
    }

    pub fn tasks_in(&self, pool: Pool) -> u64 {
        self.flows[pool.index()].joined - self.flows[pool.index()].left
    }

    pub fn line(&self, pool: Pool) -> &Line {
        &self.lines[pool.index()]
    }

    pub fn line_mut(&mut self, pool: Pool) -> &mut Line {
        &mut self.lines[pool.index()]
    }

    /// Adds ids, of which there is at least one. A row that already waits keeps its ask.
    pub fn add(&mut self, row: AllocationId, ask: impl FnOnce() -> Arc<Ask>, ids: Range<u64>) {
        let entry = self.rows.entry(row).or_insert_with(|| {
            let ask = ask();
            let pool = ask.demand.pool().index();
            self.lines[pool].insert(row, &ask);
            Row { ask, ids: IdSet::default(), ticket: self.flows[pool].joined }
        });
        let before = entry.ids.len();
        entry.ids.insert(ids);
        self.flows[entry.ask.demand.pool().index()].joined += entry.ids.len() - before;
    }

    /// Removes one id, or all of the row's.
    pub fn remove(&mut self, row: AllocationId, id: Option<AllocationId>) {
        let Some(entry) = self.rows.get_mut(&row) else { return };
        let (pool, before) = (entry.ask.demand.pool().index(), entry.ids.len());
        match id {
            Some(id) => entry.ids.remove(id.0),
            None => entry.ids = IdSet::default(),
        }
        self.flows[pool].left += before - entry.ids.len();
        if entry.ids.len() == 0 {
            self.lines[pool].remove(row, &entry.ask);
            self.rows.remove(&row);
        }
    }

    /// Removes the row's lowest id.
    pub fn take(&mut self, row: AllocationId) -> Option<(AllocationId, Arc<Ask>)> {
        let entry = self.rows.get(&row)?;
        let (id, ask) = (AllocationId(entry.ids.first()?), entry.ask.clone());
        self.remove(row, Some(id));
        Some((id, ask))
    }

    /// About how many tasks go before this row: exact if tasks leave in the order they came.
    pub fn tasks_ahead(&self, row: &Row) -> u64 {
        let pool = row.ask.demand.pool().index();
        let earlier_pools: u64 = self.flows[..pool].iter().map(|flow| flow.joined - flow.left).sum();
        earlier_pools + row.ticket.saturating_sub(self.flows[pool].left)
    }

    /// A copy of the first `most` rows of each line.
    pub fn front(&self, most: usize) -> Self {
        let mut copy = Self { lines: self.lines.each_ref().map(Line::emptied), ..Self::default() };
        // Only the number of ids matters, so they are one range, above any that is granted.
        let mut next = u64::MAX / 2;
        for row in self.lines.iter().flat_map(|line| line.first_rows(most, None)) {
            let Row { ask, ids, .. } = &self.rows[&row];
            copy.add(row, || ask.clone(), next..next + ids.len());
            next += ids.len();
        }
        copy
    }

    /// Up to `tasks` ids, shared evenly between the users whose turns are next.
    pub fn upcoming(&self, tasks: usize) -> Vec<(AllocationId, Range<u64>)> {
        let desks: Vec<_> = self.lines.iter().flat_map(|line| line.desks().take(UPCOMING_DESKS)).collect();
        let (mut upcoming, mut left) = (Vec::new(), tasks as u64);
        for (index, (_, desk)) in desks.iter().enumerate() {
            let keep = left - left.div_ceil((desks.len() - index) as u64);
            for row in desk.rows.keys() {
                if left == keep {
                    break;
                }
                for ids in self.rows[row].ids.lowest(left - keep) {
                    left -= ids.end - ids.start;
                    upcoming.push((*row, ids));
                }
            }
        }
        upcoming
    }
}
