//! What opportunistic work costs guaranteed work, and what it gains the node.

use std::{
    thread,
    time::{Duration, Instant, SystemTime},
};

use serde_json::json;
use sysinfo::{CpuRefreshKind, System};
use wharfd::{
    client::Client,
    model::{Allocation, Class, Settings, Timestamp, Until},
};

use crate::{
    support::{Daemon, Outcome, cores, millis, percentile, report, request},
    workload,
};

const STARTS: usize = 1_000;
const RUNS: usize = 15;
const MEASURED_FOR: Duration = Duration::from_secs(15);

fn submit(client: &Client, class: Class, command: &[String]) -> Outcome<Allocation> {
    Ok(client.allocate(&request(json!({"class": class, "containers": [{"command": command}]})))?)
}

/// When the command began and ended.
fn finish(client: &Client, allocation: &Allocation) -> Outcome<(Timestamp, Timestamp)> {
    let ended = client.allocation(allocation.id).wait(Until::Finished)?;
    let container = &ended.containers[0];
    let times = container.started_at.zip(container.ended_at);
    Ok(times.filter(|_| ended.outcome.as_ref().is_some_and(|outcome| outcome.succeeded())).ok_or("a command failed")?)
}

/// Guaranteed commands on an idle node, and on one with an opportunistic spinner on every core.
pub fn yielding() -> Outcome {
    let daemon = Daemon::start(&[])?;
    let client = &daemon.client;
    let with_spinners = |spinners: usize, measure: &mut dyn FnMut() -> Outcome| -> Outcome {
        let spinners = (0..spinners).map(|_| submit(client, Class::Opportunistic, &workload::spin()));
        let spinners: Vec<_> = spinners.map(|spinner| Ok(client.allocation(spinner?.id))).collect::<Outcome<_>>()?;
        spinners.iter().try_for_each(|spinner| spinner.wait(Until::Ready).map(drop))?;
        measure()?;
        for spinner in spinners {
            spinner.stop(None)?;
            spinner.wait(Until::Finished)?;
        }
        Ok(())
    };

    for (name, spinners) in [("an idle node", 0), ("a full node", cores())] {
        let (mut starts, mut ends) = (Vec::new(), Vec::new());
        with_spinners(spinners, &mut || {
            for _ in 0..STARTS {
                thread::sleep(Duration::from_millis(5));
                let (sent, began) = (Timestamp::from(SystemTime::now()), Instant::now());
                let (started, _) = finish(client, &submit(client, Class::Guaranteed, &["true".into()])?)?;
                starts.push(millis(started.since(sent)));
                ends.push(millis(began.elapsed()));
            }
            Ok(())
        })?;
        for (what, times) in [("start", starts), ("news of the end", ends)] {
            let [p50, p99] = [50, 99].map(|percent| percentile(&times, percent));
            report(format!("request to {what} of `true`, on {name}"), format!("p50 {p50:.2} ms, p99 {p99:.2} ms"));
        }
    }

    // In turn, so that a drift in the machine's speed falls on both.
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..2 * RUNS {
        with_spinners(round % 2 * cores(), &mut || {
            let (started, ended) = finish(client, &submit(client, Class::Guaranteed, &workload::compute(400))?)?;
            times[round % 2].push(millis(ended.since(started)));
            Ok(())
        })?;
    }
    let [idle, full] = times.map(|times| percentile(&times, 50));
    let slower = 100.0 * (full / idle - 1.0);
    report("a computation, median", format!("{idle:.0} ms idle, {full:.0} ms full: {slower:+.1}%"));
    Ok(())
}

/// Half the node is granted to half-idle services, and short batch tasks wait for the rest.
pub fn utilization() -> Outcome {
    let mut rates = Vec::new();
    for class in [Class::Guaranteed, Class::Opportunistic] {
        let daemon = Daemon::start(&[])?;
        let client = &daemon.client;
        for _ in 0..cores().div_ceil(2) {
            submit(client, Class::Guaranteed, &workload::half_idle())?;
        }
        let tasks = json!({"class": class, "array": "1-1000000", "containers": [{"command": workload::compute(100)}]});
        let batch = client.application(client.submit(&request(json!({"allocations": [tasks]})))?.id);
        thread::sleep(Settings::default().lend_after.0 + Duration::from_secs(4));

        let mut system = System::new()?;
        let usage = CpuRefreshKind::nothing().with_usage();
        system.refresh_cpu_specifics(usage);
        let before = batch.get()?.counts.succeeded;
        thread::sleep(MEASURED_FOR);
        system.refresh_cpu_specifics(usage);
        let rate = (batch.get()?.counts.succeeded - before) as f64 / MEASURED_FOR.as_secs_f64();
        report(
            format!("{class} batch tasks"),
            format!("{:.1}% of the CPU, {rate:.1} tasks/s", system.global_cpu_usage()),
        );
        rates.push(rate);
    }
    report("gain in batch throughput", format!("{:+.0}%", 100.0 * (rates[1] / rates[0] - 1.0)));
    Ok(())
}
