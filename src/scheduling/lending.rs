//! Works out what a guaranteed grant has left idle for long enough to lend.

use std::collections::VecDeque;

use super::{Policy, ledger::Loan, limits::signed};
use crate::model::{Moment, Overcommit, Resources, Usage};

/// The highest sample in a sliding window.
#[derive(Default)]
struct Peak {
    /// Later and lower towards the back.
    samples: VecDeque<(Moment, i64)>,
}

impl Peak {
    fn with(&mut self, sample: i64, policy: &Policy, now: Moment) -> i64 {
        while self.samples.pop_back_if(|(_, earlier)| *earlier <= sample).is_some() {}
        while self.samples.pop_front_if(|(at, _)| now.since(*at) >= policy.lend_after).is_some() {}
        self.samples.push_back((now, sample));
        self.samples[0].1
    }
}

pub(super) struct Lender {
    watched_since: Moment,
    cpu: Peak,
    memory: Peak,
    /// Whether it has been watched for a whole window.
    pub known: bool,
}

impl Lender {
    pub fn new(now: Moment) -> Self {
        Self { watched_since: now, cpu: Peak::default(), memory: Peak::default(), known: false }
    }

    /// What it lends after this sample. A rise in use takes effect at once.
    pub fn observe(&mut self, granted: &Resources, usage: &Usage, policy: &Policy, now: Moment) -> Loan {
        let cpu = signed(granted.cpu.0) - self.cpu.with((usage.cpu * 1e3).round() as i64, policy, now);
        let memory = signed(granted.memory_bytes) - self.memory.with(signed(usage.memory_bytes), policy, now);
        self.known = now.since(self.watched_since) >= policy.lend_after;
        match policy.overcommit {
            Overcommit::Cpu if self.known => Loan { cpu: cpu.max(0), memory: 0 },
            Overcommit::All if self.known => Loan { cpu: cpu.max(0), memory: memory.max(0) },
            _ => Loan::default(),
        }
    }
}
