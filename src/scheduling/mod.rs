//! Admission, victims, constraints and wait estimates. Nothing here does I/O or reads a clock.
//!
//! A [`Demand`] becomes claims on `limits`. The `ledger` sums the claims of what is granted, and
//! the `queue` orders what waits. Each decision, in `node`, then goes:
//!
//! 1. Guaranteed rows that fit beside other guaranteed grants are promised: the head, or `backfill`.
//! 2. `preemption` names victims for whatever limit that leaves overfull.
//! 3. Promises that need nothing a victim still holds become grants.
//! 4. Paused work resumes, and opportunistic rows fill what is left or lent.

mod backfill;
mod demand;
mod forecast;
mod history;
mod id_set;
mod ledger;
mod lending;
mod limits;
mod line;
mod node;
mod preemption;
mod queue;
mod reasons;
mod resize;
mod succession;
#[cfg(test)]
mod tests;
mod victims;

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

pub use demand::*;

use self::{
    forecast::Forecaster,
    history::History,
    ledger::{Grant, Ledger, State},
    lending::Lender,
    limits::{Ask, Pool, UNLIMITED, signed},
    node::Node,
    queue::Queue,
};
use crate::model::{AllocationId, Class, Code, Devices, Moment, QueueSummary, Refusal, Resources, Usage, Waiting};

/// The node's one ledger and its queue. Call [`decide`](Self::decide) after every change.
///
/// A *row* is one request or one array. Its id is that of its first task, and gives its arrival.
pub struct Scheduler {
    node: Node,
    lenders: HashMap<AllocationId, Lender>,
    history: History,
    forecaster: Forecaster,
    ahead: Option<succession::Ahead>,
    /// Time alone never lets work start, so with no change there is nothing to decide.
    changed: bool,
}

impl Scheduler {
    pub fn new(policy: Policy) -> Self {
        Self {
            node: Node::new(Ledger::new(policy), Queue::default()),
            lenders: HashMap::new(),
            history: History::default(),
            forecaster: Forecaster::default(),
            ahead: None,
            changed: false,
        }
    }

    fn change(&mut self) -> &mut Node {
        self.changed = true;
        self.forecaster.outdate();
        &mut self.node
    }

    /// Refuses what can never run here.
    pub fn check(&self, demand: &Demand) -> Result<(), Refusal> {
        let policy = &self.node.ledger.policy;
        reasons::refusal(policy, &Ask::new(policy, AllocationId(0), Arc::new(demand.clone()))).map_or(Ok(()), Err)
    }

    /// Refuses `rows` more rows if the queue can't take them.
    pub fn has_room(&self, rows: usize) -> Result<(), Refusal> {
        let (waiting, most) = (self.node.queue.rows(), self.node.ledger.policy.max_queue);
        if waiting.saturating_add(rows) <= most {
            return Ok(());
        }
        let message =
            format!("the queue has no room for {rows} more: {waiting} requests wait, and max_queue is {most}");
        Err(Refusal::new(Code::QueueFull, message))
    }

    /// Adds waiting ids to a row. While the row has any, it keeps its first demand.
    pub fn enqueue(&mut self, row: AllocationId, demand: Arc<Demand>, ids: Range<u64>, _now: Moment) {
        if !ids.is_empty() {
            let Node { queue, ledger, .. } = self.change();
            queue.add(row, || Arc::new(Ask::new(&ledger.policy, row, demand)), ids);
        }
    }

    /// Removes one waiting id, or all of the row's. Granted ones stay.
    pub fn cancel(&mut self, row: AllocationId, id: Option<AllocationId>) {
        let node = self.change();
        node.queue.remove(row, id);
        let promised: Vec<_> = node.promised_to(row).filter(|promised| id.is_none_or(|id| id == *promised)).collect();
        for id in promised {
            node.free(id);
        }
    }

    /// Counts a grant from before a restart, whether or not it still fits.
    pub fn restore(&mut self, id: AllocationId, row: AllocationId, demand: Arc<Demand>, held: Held) {
        let node = self.change();
        let ask = Arc::new(Ask::new(&node.ledger.policy, row, demand));
        let state = if held.paused_by_preemption { State::Paused } else { State::Running };
        node.free(id);
        node.hold(id, Grant { devices: held.devices, ..Grant::new(row, ask, held.since, state) }, Some(held.since));
        if held.releasing {
            self.releasing(id);
        }
    }

    pub fn decide(&mut self, now: Moment) -> Vec<Decision> {
        if !std::mem::take(&mut self.changed) {
            return Vec::new();
        }
        self.forecaster.outdate();
        self.node.decide(now)
    }

    /// Notes that a grant is on its way out, so that no victim is taken for what it holds.
    pub fn releasing(&mut self, id: AllocationId) {
        if self.node.ledger.grants().get(&id).is_some_and(|grant| matches!(grant.state, State::Running | State::Paused))
        {
            let state = State::Leaving { action: Action::Kill, hurried: false };
            self.change().ledger.change(id, |grant| grant.state = state);
        }
    }

    /// Takes back a grant whose processes are gone. If it `ran_to_end`, like commands are expected to take as long.
    pub fn free(&mut self, id: AllocationId, ran_to_end: bool, now: Moment) {
        self.lenders.remove(&id);
        if let Some(grant) = self.change().free(id).filter(|_| ran_to_end) {
            self.history.record(&grant.ask.demand, now.since(grant.since));
        }
    }

    /// Changes the size or class of a grant, or of a lone request that waits. A refusal changes nothing.
    pub fn resize(&mut self, id: AllocationId, demand: Arc<Demand>, now: Moment) -> Result<Devices, Refusal> {
        self.check(&demand)?;
        if let Some(grant) = self.node.ledger.grants().get(&id).filter(|grant| grant.state != State::Promised).cloned()
        {
            if grant.ask.demand == demand {
                return Ok(grant.devices);
            }
            let devices = self.change().resize(id, grant, demand, now)?;
            self.lenders.remove(&id);
            return Ok(devices);
        }
        let queued = self.node.queue.row(id).into_iter().flat_map(|row| row.ids.lowest(2)).flatten();
        if !queued.map(AllocationId).chain(self.node.promised_to(id)).eq([id]) {
            return Err(Refusal::conflict(format!("allocation {id} is neither granted nor waiting on its own")));
        }
        self.cancel(id, None);
        self.enqueue(id, demand, id.0..id.0 + 1, now);
        Ok(Devices::new())
    }

    /// Takes in what grants use, which decides what is lent and what a victim really holds.
    pub fn observe(&mut self, samples: &[(AllocationId, Usage)], now: Moment) {
        let mut taken_back = Vec::new();
        for (id, usage) in samples {
            let ledger = &mut self.node.ledger;
            let Some(grant) = ledger.grants().get(id).filter(|grant| !grant.ask.demand.process_less) else { continue };
            if grant.is_opportunistic() {
                self.changed |= grant.is_leaving();
            } else {
                let lender = self.lenders.entry(*id).or_insert_with(|| Lender::new(now));
                let (was_known, before) = (lender.known, grant.lent);
                let loan = lender.observe(&grant.ask.demand.resources, usage, &ledger.policy, now);
                if loan.cpu < before.cpu || loan.memory < before.memory || lender.known != was_known {
                    taken_back.push(grant.ask.clone());
                }
                if loan != before {
                    self.change().ledger.change(*id, |grant| grant.lent = loan);
                }
            }
            self.node.ledger.set_memory_used(*id, usage.memory_bytes);
        }
        for &(limit, _) in taken_back.iter().flat_map(|ask| &ask.claims) {
            self.change().press(limit, UNLIMITED);
        }
    }

    /// The machine lacks this much memory. The next decision sheds opportunistic work to cover it,
    /// and none starts until this is called with 0.
    pub fn memory_short(&mut self, bytes: u64, _now: Moment) {
        if bytes > 0 || self.node.memory_is_short {
            let node = self.change();
            (node.to_shed, node.memory_is_short) = (signed(bytes), bytes > 0);
        }
    }

    /// While there is a reason, nothing local is granted, and that is why it waits. Outside work goes on.
    pub fn set_closed(&mut self, reason: Option<String>) {
        self.change().closed = reason;
    }

    /// Why a row waits, and for how long its next task will. None if it doesn't wait.
    pub fn waiting(&mut self, row: AllocationId, now: Moment) -> Option<Waiting> {
        let reason = reasons::waiting(&self.node, row)?;
        let ahead = self.node.queue.row(row).map_or(0, |row| self.node.queue.tasks_ahead(row));
        let estimated_wait_seconds = self.estimate(now, |forecast| forecast.start(row, ahead));
        Some(Waiting { reason, estimated_wait_seconds })
    }

    /// The first `limit` rows in the order they would start, each with its number of waiting tasks.
    pub fn order(&mut self, now: Moment, limit: usize, user: Option<u32>) -> Vec<(AllocationId, u64, Waiting)> {
        let node = &self.node;
        let promised = node.promised.iter().map(|id| &node.ledger.grants()[id]).map(|grant| (grant.row, &grant.ask));
        let played = self.forecaster.get(node, &self.history, now).order.iter().copied();
        let rest = Pool::ALL.into_iter().flat_map(|pool| node.queue.line(pool).first_rows(limit, user));
        let queued = played.chain(rest).filter_map(|row| Some((row, &node.queue.row(row)?.ask)));
        let mut seen = HashSet::new();
        let rows: Vec<_> = promised
            .chain(queued)
            .filter(|(row, ask)| user.is_none_or(|user| user == ask.demand.user) && seen.insert(*row))
            .take(limit)
            .map(|(row, _)| {
                (row, node.queue.row(row).map_or(0, |row| row.ids.len()) + node.promised_to(row).count() as u64)
            })
            .collect();
        rows.into_iter().filter_map(|(row, tasks)| Some((row, tasks, self.waiting(row, now)?))).collect()
    }

    /// The estimate is for a one-CPU request that joins the back of the queue, in whichever class waits longer.
    pub fn summary(&mut self, now: Moment) -> QueueSummary {
        let length = self.node.queue.tasks() + self.node.promised.len() as u64;
        QueueSummary {
            length,
            estimated_wait_seconds: self.estimate(now, |forecast| forecast.start_of_newcomer(length)),
        }
    }

    /// The seconds that a small opportunistic request from outside would wait at the back of its line.
    pub fn outside_wait(&mut self, now: Moment) -> Option<f64> {
        let ahead = self.node.queue.tasks() + self.node.promised.len() as u64;
        let wait = self.forecaster.get(&self.node, &self.history, now).start_of_outsider(ahead)?.since(now);
        Some(wait.as_millis() as f64 / 1e3)
    }

    fn estimate(&mut self, now: Moment, start: impl FnOnce(&forecast::Forecast) -> Option<Moment>) -> Option<f64> {
        if self.node.closed.is_some() {
            return None;
        }
        let wait = start(self.forecaster.get(&self.node, &self.history, now))?.since(now);
        Some(wait.as_millis() as f64 / 1e3)
    }

    /// How many grants of a class there are, and their sum.
    pub fn load(&self, class: Class) -> (u64, Resources) {
        let (mut count, mut sum) = (0, Resources::default());
        let grants = self.node.ledger.grants().values();
        for grant in grants.filter(|grant| grant.ask.class() == class && grant.state != State::Promised) {
            let resources = &grant.ask.demand.resources;
            count += 1;
            sum.cpu.0 += resources.cpu.0;
            sum.memory_bytes += resources.memory_bytes;
            for (name, units) in &resources.named {
                *sum.named.entry(name.clone()).or_default() += units;
            }
        }
        (count, sum)
    }

    /// Up to `tasks` ids that are likely to be granted next, by row. Backfill may grant others first.
    pub fn upcoming(&self, tasks: usize) -> Vec<(AllocationId, Range<u64>)> {
        let promised = self.node.promised.iter().take(tasks);
        let mut upcoming: Vec<_> = promised.map(|id| (self.node.ledger.grants()[id].row, id.0..id.0 + 1)).collect();
        upcoming.extend(self.node.queue.upcoming(tasks - upcoming.len()));
        upcoming
    }
}
