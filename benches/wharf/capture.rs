//! What logging costs a program that prints without pause.

use std::{
    fs::{self, File},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use serde_json::json;
use wharfd::model::{AllocationRequest, Until};

use crate::support::{Daemon, Outcome, percentile, report, request};

const ROUNDS: usize = 3;

fn status_field(pid: u64, name: &str) -> Outcome<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value.ok_or_else(|| format!("process {pid} has no {name}"))?.parse()?)
}

pub fn log_capture() -> Outcome {
    let (daemon, scratch) = (Daemon::start(&[])?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
    // An idle container keeps one keeper in place throughout, and shows which it is.
    let idle: AllocationRequest = request(json!({"reusable": true, "containers": [{"command": ["sleep", "900"]}]}));
    let allocation = daemon.client.allocation(daemon.client.allocate(&idle)?.id);
    let pid = allocation.container("main").wait(Until::Ready)?.pid.ok_or("the idle container has no process")?;
    let keeper = status_field(pid.into(), "PPid:")?;
    let peak = || status_field(keeper, "VmHWM:").map(|kib| format!("{kib} KiB"));
    report("keeper's peak memory before any output", peak()?);

    let cases = [("80 B", 80, 16), ("4 KiB", 4 << 10, 512), ("64 KiB", 64 << 10, 1_024)];
    for (writes, block, mebibytes) in cases {
        let count = (mebibytes << 20) / block;
        let command = ["dd", "if=/dev/zero", "status=none", &format!("bs={block}"), &format!("count={count}")];
        let (mut captured, mut redirected) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let began = Instant::now();
            let started = allocation.start(&request(json!({"command": command})))?;
            let outcome = allocation.container(started.name).wait(Until::Finished)?.outcome;
            captured.push(mebibytes as f64 / began.elapsed().as_secs_f64());
            outcome.filter(|outcome| outcome.succeeded()).ok_or("dd failed in its container")?;

            let (began, path) = (Instant::now(), scratch.path().join("out"));
            let status = Command::new(command[0]).args(&command[1..]).stdout(File::create_new(&path)?).status()?;
            redirected.push(mebibytes as f64 / began.elapsed().as_secs_f64());
            status.success().then_some(()).ok_or("dd failed")?;
            fs::remove_file(path)?;
            thread::sleep(Duration::from_millis(100));
        }
        let (captured, redirected) = (percentile(&captured, 50), percentile(&redirected, 50));
        let share = 100.0 * captured / redirected;
        let figure = format!("{captured:.0} MiB/s, redirect {redirected:.0} MiB/s ({share:.0}%)");
        report(format!("{mebibytes} MiB in writes of {writes}"), figure);
        report("keeper's peak memory after that", peak()?);
    }
    Ok(())
}
