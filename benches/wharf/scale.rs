//! Every command on a small node, and on one at ten times the usual size.

use std::{process::Stdio, thread, time::Duration};

use serde_json::json;
use wharfd::client::Method;

use crate::{
    floor::{ROUNDS, TRUE, rate_of, time},
    footprint::{roomy, sleepers, spread},
    launching::{task, two_slots, with_own_client},
    support::{Daemon, Outcome, report, request},
};

const MANY: usize = 100_000;
const FOLLOWERS: usize = 200;

fn timed(daemon: &Daemon, what: &str, words: &[&str]) -> Outcome {
    let once = |_| {
        time(|| {
            let ran = daemon.command(words).stdout(Stdio::null()).output()?;
            ran.status
                .success()
                .then_some(())
                .ok_or_else(|| format!("{words:?}: {}", String::from_utf8_lossy(&ran.stderr)).into())
        })
    };
    report(format!("{what}: {:.40}", words.join(" ")), spread(&(0..ROUNDS).map(once).collect::<Outcome<Vec<_>>>()?));
    Ok(())
}

/// What anyone does on a node, whatever else is there.
fn everyday(daemon: &Daemon, what: &str, id: &str) -> Outcome {
    let runs = ["run", "--cpu", "0", "--priority", "1", "--", TRUE];
    for words in
        [&["ps"][..], &["ps", "-a"], &["node"], &["queue"], &["show", id], &["submit", "--cpu", "0", "--", TRUE], &runs]
    {
        timed(daemon, what, words)?;
    }
    let scrape =
        |_| time(|| Ok(daemon.client.call(Method::GET, "/v1/actors").fetch::<serde::de::IgnoredAny>().map(drop)?));
    report(format!("{what}: GET /v1/actors"), spread(&(0..ROUNDS).map(scrape).collect::<Outcome<Vec<_>>>()?));
    Ok(())
}

/// Separate requests of mixed sizes and priorities, each with a command of its own.
fn submit_many(daemon: &Daemon) -> Outcome<f64> {
    rate_of(MANY, 16, || {
        let mut mixed = task(&[TRUE, &fastrand::u32(..).to_string()]);
        mixed["resources"] = json!({"cpu": fastrand::u8(1..=2), "memory": format!("{}M", 64 * fastrand::u32(1..=16))});
        mixed["priority"] = fastrand::i32(-2..=0).into();
        with_own_client(daemon, |client| Ok(client.allocate(&request(mixed)).map(drop)?))
    })
}

pub fn small() -> Outcome {
    let daemon = roomy()?;
    let service = daemon.wharf(&["submit", "--", "/bin/sleep", "1000"])?;
    let (service, leased) = (service.trim(), daemon.wharf(&["alloc", "--lease", "1h"])?);
    everyday(&daemon, "small", service)?;
    let ended = daemon.wharf(&["submit", "--wait", "--", "/bin/echo", "line"])?;
    let acts: [&[&str]; 9] = [
        &["logs", ended.trim()],
        &["wait", ended.trim()],
        &["signal", service, "CONT"],
        &["pause", service],
        &["resume", service],
        &["resize", service, "--mem", "1G"],
        &["restart", service],
        &["renew", leased.trim()],
        &["reserve", "-d", "--cpu", "1"],
    ];
    acts.into_iter().try_for_each(|words| timed(&daemon, "small", words))
}

pub fn queued() -> Outcome {
    let mut daemon = two_slots(&[])?;
    let blocker = daemon.wharf(&["submit", "--cpu", "2", "--time-limit", "1h", "--", "/bin/sleep", "1000"])?;
    report("queueing 100,000 separate requests", format!("{:.0}/s", submit_many(&daemon)?));
    everyday(&daemon, "100,000 queued", blocker.trim())?;
    report("100,000 queued: PSS", format!("{:.0} MiB", crate::probes::pss_kib(&daemon.processes()) / 1_024.0));
    daemon.kill()?;
    report("100,000 queued: back after SIGKILL", format!("{:.0} ms", time(|| daemon.start_again())?));
    Ok(())
}

pub fn finished() -> Outcome {
    let mut daemon = roomy()?;
    submit_many(&daemon)?;
    while daemon.client.node()?.allocated.cpu.0 > 0 {
        thread::sleep(Duration::from_millis(100));
    }
    everyday(&daemon, "100,000 finished", "50000")?;
    timed(&daemon, "100,000 finished", &["ps", "-a", "--tag", "none"])?;
    let (memory, disk) =
        (crate::probes::pss_kib(&daemon.processes()) / 1_024.0, crate::probes::disk_mib(daemon.state_dir()));
    report("100,000 finished: PSS and disk", format!("{memory:.0} MiB, {disk:.0} MiB"));
    daemon.kill()?;
    report("100,000 finished: back after SIGKILL", format!("{:.0} ms", time(|| daemon.start_again())?));
    Ok(())
}

pub fn running() -> Outcome {
    let mut daemon = roomy()?;
    let mut application = String::new();
    report(
        "starting 5,000",
        format!("{:.0} ms", time(|| sleepers(&daemon, 5_000).map(|id| application = id.to_string()))?),
    );
    everyday(&daemon, "5,000 running", &application)?;
    daemon.kill()?;
    report("5,000 running: back after SIGKILL", format!("{:.0} ms", time(|| daemon.start_again())?));
    report("stopping 5,000", format!("{:.0} ms", time(|| daemon.wharf(&["stop", &application]).map(drop))?));
    Ok(())
}

pub fn logs() -> Outcome {
    let daemon = Daemon::start_with(&[], &[("WHARF_LOG_SIZE", "2G")])?;
    let large = daemon.wharf(&[
        "submit",
        "--wait",
        "--",
        "sh",
        "-c",
        "yes a line of a log that is quite usual | head -c 1G",
    ])?;
    timed(&daemon, "a 1 GiB log", &["logs", large.trim()])?;
    timed(&daemon, "a 1 GiB log", &["logs", &format!("{}/main", large.trim())])?;
    timed(&daemon, "a 1 GiB log", &["logs", "--tail", "100", large.trim()])?;

    let gated =
        daemon.wharf(&["submit", "--", "sh", "-c", "trap 'seq 100000; exit' USR1; while sleep 0.01; do :; done"])?;
    let follow = |_| daemon.command(&["logs", "-f", gated.trim()]).stdout(Stdio::null()).spawn();
    let mut followers = (0..FOLLOWERS).map(follow).collect::<Result<Vec<_>, _>>()?;
    thread::sleep(Duration::from_secs(2));
    let all_have_it = time(|| {
        daemon.wharf(&["signal", gated.trim(), "USR1"])?;
        followers
            .iter_mut()
            .try_for_each(|follower| follower.wait()?.success().then_some(()).ok_or("a follower failed".into()))
    })?;
    report("100,000 lines to 200 followers", format!("{all_have_it:.0} ms"));
    Ok(())
}
