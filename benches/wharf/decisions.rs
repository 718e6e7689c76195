//! What scheduling costs as the queue grows.

use std::{
    collections::VecDeque,
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;
use wharfd::{
    model::{AllocationId, Class, Cpu, Moment, Overcommit, Resources},
    scheduling::{Decision, Demand, Policy, Scheduler},
};

use crate::support::{Daemon, Outcome, millis, percentile, report, request};

const LAUNCHES: u32 = 200_000;

type Demands = fn(&mut fastrand::Rng) -> Demand;

fn resources(cpu: u64, mib: u64) -> Resources {
    Resources { cpu: Cpu(cpu), memory_bytes: mib << 20, ..Resources::default() }
}

fn uniform(_: &mut fastrand::Rng) -> Demand {
    Demand { resources: resources(1_000, 0), requeueable: true, ..Demand::default() }
}

fn mixed(random: &mut fastrand::Rng) -> Demand {
    Demand {
        user: random.u32(..20),
        class: Class::Guaranteed,
        resources: resources(random.u64(1..=16) * 250, random.u64(..8_192)),
        expect: random.bool().then(|| Duration::from_millis(random.u64(1..100))),
        shape: random.u64(..1_000),
        ..uniform(random)
    }
}

/// The scheduler alone, on a node of 32 CPUs and 64 GiB, with the queue kept at one length.
pub fn cost_by_queue_length() -> Outcome {
    for (name, demands) in [("like requests", uniform as Demands), ("mixed sizes from 20 users", mixed)] {
        for waiting in [100, 1_000, 100_000] {
            let micros = launch_cost(demands, waiting).as_secs_f64() * 1e6;
            report(format!("{name}, {waiting} waiting"), format!("{micros:.2} µs to free, grant and enqueue one"));
        }
    }
    Ok(())
}

fn launch_cost(demands: Demands, waiting: u64) -> Duration {
    let mut scheduler = Scheduler::new(Policy {
        capacity: resources(32_000, 65_536),
        overcommit: Overcommit::Cpu,
        lend_after: Duration::from_secs(10),
        transient: false,
        max_long_lived: None,
        max_queue: usize::MAX,
        user_cpu: None,
        user_mem: None,
        outside_share: None,
    });
    let mut random = fastrand::Rng::with_seed(1);
    let (mut now, mut next, mut queued, mut running) = (Moment(0), 0, 0, VecDeque::new());
    let mut launch = || {
        now = now + Duration::from_millis(1);
        if let Some(id) = running.pop_front() {
            scheduler.free(id, true, now);
        }
        while queued < waiting {
            scheduler.enqueue(AllocationId(next), Arc::new(demands(&mut random)), next..next + 1, now);
            (next, queued) = (next + 1, queued + 1);
        }
        for decision in black_box(scheduler.decide(now)) {
            if let Decision::Grant { id, .. } = decision {
                running.push_back(id);
                queued -= 1;
            }
        }
    };
    launch();
    let began = Instant::now();
    (0..LAUNCHES).for_each(|_| launch());
    began.elapsed() / LAUNCHES
}

/// Through the daemon, one at a time, each on disk and with its estimate before the next.
pub fn ten_thousand_submissions() -> Outcome {
    let daemon = Daemon::start(&["--cpu", "1"])?;
    let task = request(json!({"expect": "5m", "containers": [{"command": ["sleep", "300"]}]}));
    let mut times = Vec::new();
    for _ in 0..10_000 {
        let began = Instant::now();
        daemon.client.allocate(&task)?;
        times.push(millis(began.elapsed()));
    }
    for (name, times) in [("the first 500", &times[..500]), ("the last 500", &times[9_500..])] {
        let mean = times.iter().sum::<f64>() / times.len() as f64;
        report(name, format!("mean {mean:.3} ms, p50 {:.3} ms", percentile(times, 50)));
    }
    Ok(())
}
