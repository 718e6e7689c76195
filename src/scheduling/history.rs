//! How long like commands have run.

use std::{collections::HashMap, time::Duration};

use super::Demand;

/// At least this many of the latest commands are remembered, and at most twice as many.
const COMMANDS: usize = 4_096;
/// The mean is over about this many of a command's latest runs.
const RUNS: u32 = 16;

#[derive(Debug, Clone, Copy, Default)]
struct Mean {
    time: Duration,
    runs: u32,
}

#[derive(Default)]
pub(super) struct History {
    recent: HashMap<(u32, u64), Mean>,
    older: HashMap<(u32, u64), Mean>,
}

impl History {
    fn mean(&self, demand: &Demand) -> Option<Mean> {
        let key = (demand.user, demand.shape);
        self.recent.get(&key).or_else(|| self.older.get(&key)).copied()
    }

    pub fn record(&mut self, demand: &Demand, ran: Duration) {
        let Mean { time, runs } = self.mean(demand).unwrap_or_default();
        let runs = (runs + 1).min(RUNS);
        self.recent.insert((demand.user, demand.shape), Mean { time: (time * (runs - 1) + ran) / runs, runs });
        if self.recent.len() >= COMMANDS {
            self.older = std::mem::take(&mut self.recent);
        }
    }

    /// How much longer work that has run for `ran` is likely to. None with no basis.
    pub fn remaining(&self, demand: &Demand, ran: Duration) -> Option<Duration> {
        let likely = demand.expect.or_else(|| self.mean(demand).map(|mean| mean.time));
        // Work that has overrun is taken to go on for as long again as it has overrun.
        let likely = likely.map(|time| time.abs_diff(ran));
        likely.into_iter().chain(demand.time_limit.map(|limit| limit.saturating_sub(ran))).min()
    }
}
