//! What Wharf costs in memory, CPU and disk, and how soon it is back.

use std::{thread, time::Duration};

use serde_json::json;
use wharfd::model::{ShownApplicationId, Until};

use crate::{
    floor::{ROUNDS, TRUE, time},
    launching::{array, task, two_slots},
    probes,
    support::{Daemon, Outcome, percentile, report, request},
};

const SLEEPERS: usize = 1_000;
/// Two rounds of the keepers' checks.
const WATCHED: Duration = Duration::from_secs(60);
const SETTLE: Duration = Duration::from_secs(3);

fn pss_mib(daemon: &Daemon) -> f64 {
    probes::pss_kib(&daemon.processes()) / 1_024.0
}

pub fn spread(millis: &[f64]) -> String {
    format!("{:.1} ms ({:.1} to {:.1})", percentile(millis, 50), percentile(millis, 0), percentile(millis, 100))
}

/// Starts this many sleeping allocations, each with a memory limit, and waits until all run.
pub fn sleepers(daemon: &Daemon, count: usize) -> Outcome<ShownApplicationId> {
    let mut sleeper = task(&["/bin/sleep", "1000"]);
    (sleeper["array"], sleeper["resources"]) = (format!("1-{count}").into(), json!({"cpu": 0.001, "memory": "4M"}));
    let application = daemon.client.submit(&request(json!({"allocations": [sleeper]})))?.id;
    daemon.client.application(application).wait(Until::Ready)?;
    Ok(application)
}

pub fn roomy() -> Outcome<Daemon> {
    Daemon::start(&["--cpu", "64", "--mem", "1T"])
}

pub fn memory() -> Outcome {
    let daemon = roomy()?;
    daemon.wharf(&["run", "--", TRUE])?;
    thread::sleep(SETTLE);
    let idle = pss_mib(&daemon);
    report("idle PSS of all Wharf's processes, after one command", format!("{idle:.1} MiB"));
    sleepers(&daemon, SLEEPERS)?;
    thread::sleep(SETTLE);
    report(
        "PSS per running allocation, keeper included",
        format!("{:.0} KiB", (pss_mib(&daemon) - idle) * 1_024.0 / SLEEPERS as f64),
    );
    Ok(())
}

pub fn idle_cpu() -> Outcome {
    let daemon = roomy()?;
    sleepers(&daemon, SLEEPERS)?;
    thread::sleep(SETTLE);
    let processes = daemon.processes();
    let before = probes::cpu_by_thread(&processes);
    thread::sleep(WATCHED);
    let share = |(name, seconds): (String, f64)| {
        (100.0 * (seconds - before.get(&name).unwrap_or(&0.0)) / WATCHED.as_secs_f64(), name)
    };
    let shares: Vec<_> =
        probes::cpu_by_thread(&processes).into_iter().map(share).filter(|(share, _)| *share > 0.0).collect();
    let parts: Vec<_> = shares.iter().map(|(share, name)| format!("{name} {share:.2}")).collect();
    let total: f64 = shares.iter().map(|(share, _)| share).sum();
    report("CPU with 1,000 sleeping allocations", format!("{total:.2}% of a core: {}", parts.join(", ")));
    Ok(())
}

pub fn recovery() -> Outcome {
    let mut daemon = roomy()?;
    let application = sleepers(&daemon, SLEEPERS)?;
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        thread::sleep(Duration::from_secs(1));
        daemon.kill()?;
        times.push(time(|| daemon.start_again())?);
        if daemon.client.application(application).get()?.counts.running != SLEEPERS as u64 {
            return Err("work was lost".into());
        }
    }
    report("back and serving after SIGKILL, with 1,000 running", spread(&times));
    Ok(())
}

pub fn large_array() -> Outcome {
    let daemon = two_slots(&[])?;
    array(&daemon, 10, &[TRUE])?;
    let (before, mut times, mut grown) = (pss_mib(&daemon), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let mut id = String::new();
        times.push(time(|| {
            daemon.wharf(&["submit", "--array", "1-1000000", "--", "/bin/sleep", "1000"]).map(|text| id = text)
        })?);
        grown.push(pss_mib(&daemon) - before);
        daemon.wharf(&["stop", id.trim()])?;
    }
    report(
        "a million-task array, acknowledged through the CLI",
        format!("{}, {:.1} MiB more", spread(&times), percentile(&grown, 100)),
    );
    Ok(())
}

pub fn endurance() -> Outcome {
    let daemon = two_slots(&[])?;
    let mut tasks = task(&[TRUE]);
    tasks["array"] = "1-1000000".into();
    let array = daemon.client.application(daemon.client.submit(&request(json!({"allocations": [tasks]})))?.id);
    let (mut done, mut since) = (0, std::time::Instant::now());
    while done < 1_000_000 {
        let counts = array.poll(Until::Finished, Duration::from_secs(20))?.counts;
        if counts.failed > 0 {
            return Err("a task failed".into());
        }
        let rate = (counts.succeeded - done) as f64 / since.elapsed().as_secs_f64();
        (done, since) = (counts.succeeded, std::time::Instant::now());
        let (memory, disk) = (pss_mib(&daemon), probes::disk_mib(daemon.state_dir()));
        report(format!("after {done} launches"), format!("{rate:.0}/s, {memory:.1} MiB of PSS, {disk:.0} MiB of disk"));
    }
    Ok(())
}
