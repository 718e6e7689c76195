//! The scheduler driven by hand, and by a seeded simulation.

mod admission;
mod estimates;
mod preemption;
mod simulation;

use std::time::Duration;

use super::*;
use crate::model::{Constraints, Cpu, OnPreempt, Overcommit, Size};

const MIB: u64 = 1 << 20;

fn resources(cpu: f64, mib: u64) -> Resources {
    Resources { cpu: Cpu((cpu * 1e3) as u64), memory_bytes: mib * MIB, ..Resources::default() }
}

fn policy(cpu: f64, mib: u64) -> Policy {
    Policy {
        capacity: resources(cpu, mib),
        overcommit: Overcommit::Cpu,
        lend_after: Duration::from_secs(10),
        transient: false,
        max_long_lived: None,
        max_queue: 250_000,
        user_cpu: None,
        user_mem: None,
        outside_share: None,
    }
}

fn guaranteed(cpu: f64, mib: u64) -> Demand {
    Demand { resources: resources(cpu, mib), requeueable: true, ..Demand::default() }
}

fn opportunistic(cpu: f64, mib: u64) -> Demand {
    Demand { class: Class::Opportunistic, ..guaranteed(cpu, mib) }
}

fn with_gpus(mut resources: Resources, count: u32) -> Resources {
    resources.named.extend((count > 0).then(|| ("gpu".into(), count)));
    resources
}

fn seconds(count: u64) -> Option<Duration> {
    Some(Duration::from_secs(count))
}

/// A scheduler with a clock and a supply of ids.
struct Bench {
    scheduler: Scheduler,
    now: Moment,
    next: u64,
}

impl Bench {
    fn new(policy: Policy) -> Self {
        Self { scheduler: Scheduler::new(policy), now: Moment(1), next: 1 }
    }

    fn pass(&mut self, seconds: u64) {
        self.now = self.now + Duration::from_secs(seconds);
    }

    fn array(&mut self, demand: Demand, tasks: u64) -> AllocationId {
        let row = AllocationId(self.next);
        self.next += tasks;
        self.scheduler.enqueue(row, Arc::new(demand), row.0..self.next, self.now);
        row
    }

    fn submit(&mut self, demand: Demand) -> AllocationId {
        self.array(demand, 1)
    }

    /// Submits what must start at once, with no victim.
    fn run(&mut self, demand: Demand) -> AllocationId {
        let id = self.submit(demand);
        assert_eq!(self.granted(), [id]);
        id
    }

    fn decide(&mut self) -> Vec<Decision> {
        self.scheduler.decide(self.now)
    }

    /// Decides, where nothing but grants is expected.
    fn granted(&mut self) -> Vec<AllocationId> {
        let id = |decision| match decision {
            Decision::Grant { id, .. } => id,
            other => panic!("unexpected {other:?}"),
        };
        self.decide().into_iter().map(id).collect()
    }

    fn free(&mut self, id: AllocationId) {
        self.scheduler.free(id, true, self.now);
    }

    fn resize(&mut self, id: AllocationId, demand: Demand) -> Result<Devices, Refusal> {
        self.scheduler.resize(id, Arc::new(demand), self.now)
    }

    fn observe(&mut self, id: AllocationId, cpu: f64, mib: u64) {
        self.scheduler.observe(&[(id, Usage { cpu, memory_bytes: mib * MIB, cache_bytes: 0 })], self.now);
    }

    fn waiting(&mut self, row: AllocationId) -> Waiting {
        self.scheduler.waiting(row, self.now).expect("it waits")
    }
}
