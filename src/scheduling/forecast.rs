//! Estimates starts by playing the queue forward: the real decisions, on a copy of the node.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    time::Duration,
};

use super::{
    Action, Decision,
    history::History,
    limits::{Limit, Pool, Scope, signed},
    node::Node,
};
use crate::model::{AllocationId, Class, Cpu, Moment};

/// Rows of each line that are played. Later ones are estimated from the pace of these.
const ROWS: usize = 512;
/// The most steps in one play. A step is about the work of one grant.
const STEPS: u64 = 2_048;
/// A decision may read every grant; this many cost a step.
const GRANTS_PER_STEP: u64 = 64;
/// Plays earn one step in this time, which holds them to a few percent of a core however often
/// they are asked for. Until the next is earned, the last one answers.
const STEP_EARNED_IN: Duration = Duration::from_micros(100);
const STEPS_SAVED: u32 = 8_192;
/// Work overruns its hints, so even an unchanged node is played again after this long.
const FRESH_FOR: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Forecast {
    made: Moment,
    /// Rows in the order they start.
    pub order: Vec<AllocationId>,
    starts: HashMap<AllocationId, Moment>,
    /// Later rows arrived after the play.
    newest: Option<AllocationId>,
    /// When nothing waits any more, and a CPU is free.
    clear: Option<Moment>,
    /// Likewise for opportunistic work from outside, which always needs memory too.
    outside_clear: Option<Moment>,
    /// Set if the play was cut short: how far it came, and how many tasks it had started.
    pace: Option<(Duration, u64)>,
    steps: u64,
}

impl Forecast {
    /// When this row starts, with `ahead` tasks before it.
    pub fn start(&self, row: AllocationId, ahead: u64) -> Option<Moment> {
        let unplayed = || if Some(row) > self.newest { self.start_of_newcomer(ahead) } else { self.at_pace(ahead) };
        self.starts.get(&row).copied().or_else(unplayed)
    }

    /// When a request for one CPU would start, behind `tasks` others.
    pub fn start_of_newcomer(&self, tasks: u64) -> Option<Moment> {
        self.clear.or_else(|| self.at_pace(tasks))
    }

    pub fn start_of_outsider(&self, tasks: u64) -> Option<Moment> {
        self.outside_clear.or_else(|| self.at_pace(tasks))
    }

    fn at_pace(&self, ahead: u64) -> Option<Moment> {
        let (played, started) = self.pace?;
        let seconds = played.as_secs_f64() * (ahead as f64 / started as f64).max(1.0);
        Some(self.made + Duration::try_from_secs_f64(seconds).ok()?)
    }

    fn play(real: &Node, history: &History, now: Moment) -> Self {
        let mut node = Node::new(real.ledger.clone(), real.queue.front(ROWS));
        (node.promised, node.pressed) = (real.promised.clone(), real.pressed.clone());
        node.memory_is_short = real.memory_is_short;
        let cut: Vec<_> = Pool::ALL.into_iter().filter(|&pool| real.queue.line(pool).len() > ROWS).collect();

        let mut ends = BinaryHeap::new();
        for (&id, grant) in real.ledger.grants().iter().filter(|(id, _)| !real.promised.contains(id)) {
            let left = history.remaining(&grant.ask.demand, now.since(grant.since));
            ends.extend(
                if grant.is_leaving() { Some(now) } else { left.map(|left| now + left) }.map(|end| Reverse((end, id))),
            );
        }

        let copied = (node.queue.rows() + real.ledger.grants().len() / 8) as u64;
        let mut forecast = Self { made: now, newest: real.queue.newest(), ..Self::default() };
        let (mut at, mut started) = (now, 0);
        loop {
            for decision in node.decide(at) {
                match decision {
                    Decision::Grant { id, row, .. } => {
                        forecast.starts.entry(row).or_insert_with(|| {
                            forecast.order.push(row);
                            at
                        });
                        let time = history.remaining(&node.ledger.grants()[&id].ask.demand, Duration::ZERO);
                        ends.extend(time.map(|time| Reverse((at + time, id))));
                        started += 1;
                        forecast.steps += 1;
                    }
                    Decision::Preempt { action: Action::Pause, .. } | Decision::Resume { .. } => {}
                    Decision::Preempt { id, .. } => ends.push(Reverse((at, id))),
                }
            }
            forecast.steps += 1 + node.ledger.grants().len() as u64 / GRANTS_PER_STEP;
            if forecast.steps >= STEPS || cut.iter().any(|&pool| node.queue.line(pool).len() == 0) {
                forecast.pace = (started > 0 && at > now).then(|| (at.since(now), started));
                break;
            }
            if forecast.clear.is_none() && is_clear(&node) {
                forecast.clear = Some(at);
            }
            if forecast.outside_clear.is_none() && is_clear_outside(&node) {
                forecast.outside_clear = Some(at);
            }
            let cleared = forecast.clear.is_some() && forecast.outside_clear.is_some();
            let finished = cleared && node.queue.rows() == 0 && node.promised.is_empty();
            let Some(&Reverse((next, _))) = ends.peek().filter(|_| !finished) else { break };
            at = next;
            while let Some(&Reverse((_, id))) = ends.peek().filter(|end| end.0.0 == at) {
                ends.pop();
                node.free(id);
            }
        }
        forecast.steps += copied;
        forecast
    }
}

/// Whether a request for one CPU would start at once, in whichever class.
fn is_clear(node: &Node) -> bool {
    Pool::ALL.into_iter().all(|pool| has_cpu_free(node, pool))
}

fn has_cpu_free(node: &Node, pool: Pool) -> bool {
    let policy = &node.ledger.policy;
    let wanted = signed(Cpu::ONE.0).min(policy.bound(Limit::Cpu(pool.scope(policy))));
    node.cpu_room(pool) >= wanted && node.head(pool).is_none()
}

fn is_clear_outside(node: &Node) -> bool {
    let pool = Pool { class: Class::Opportunistic, outside: true };
    let has_memory = |scope| node.ledger.room(Limit::Memory(scope), pool.class) > 0;
    node.ledger.policy.outside_share.is_none()
        || has_cpu_free(node, pool) && has_memory(Scope::Outside) && has_memory(Scope::Node)
}

#[derive(Default)]
pub(super) struct Forecaster {
    latest: Forecast,
    current: bool,
    /// When the steps spent so far will have been earned.
    paid_until: Moment,
}

impl Forecaster {
    pub fn outdate(&mut self) {
        self.current = false;
    }

    pub fn get(&mut self, node: &Node, history: &History, now: Moment) -> &Forecast {
        let fresh = self.current && now.since(self.latest.made) < FRESH_FOR;
        if !fresh && self.paid_until.since(now) < STEP_EARNED_IN * STEPS_SAVED {
            self.latest = Forecast::play(node, history, now);
            self.paid_until = self.paid_until.max(now) + STEP_EARNED_IN * self.latest.steps as u32;
            self.current = true;
        }
        &self.latest
    }
}
