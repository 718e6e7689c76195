//! Draining, and what closes an unhealthy node.

use std::{fs, os::unix::fs::symlink};

use serde_json::json;

use super::*;
use crate::support::is_alive;

#[track_caller]
fn refuses(daemon: &Daemon, code: &str, words: &str) {
    let reply = daemon.http("POST /v1/allocations", json!({"containers": [{"command": ["true"]}]}).to_string());
    assert_eq!(reply.is(503).json()["error"]["code"], code);
    assert!(reply.text().contains(words), "{reply:?}");
}

#[test]
fn a_drain_starts_nothing_until_it_is_undone_even_across_a_restart() {
    let mut daemon = node(1, "1G").start();
    let holder = running(&daemon, "");
    let queued = sleeper(&daemon, "");
    wharf(&daemon, "drain").ok();
    daemon.kill_and_restart();
    refuses(&daemon, "draining", "draining");
    assert!(is_alive(pid(&daemon, &holder)));
    stop(&daemon, &holder);
    waits(&daemon, &queued, "draining");
    wharf(&daemon, "drain --undo").ok();
    pid(&daemon, &queued);
}

#[test]
fn a_drains_deadline_ends_what_still_runs() {
    let daemon = Daemon::start();
    let service = running(&daemon, "--long-lived --restart always");
    let process = pid(&daemon, &service);
    let mut reserve = daemon.spawn(["reserve", "--mem", "64M"]);
    reserve.next_line();
    wharf(&daemon, "drain --deadline 300ms --wait").ok();
    assert!(!is_alive(process));
    ends_as(&daemon, &service, Reason::Preempted);
    reserve.finish().exits(125);
}

#[test]
fn a_failing_health_script_stops_admission_and_says_why() {
    let mut daemon = node(1, "1G").setting("health_interval", "100ms").prepare();
    let script = daemon.path("check");
    // Links, since a script that this process has just written may be busy.
    symlink("/bin/true", &script).unwrap();
    daemon.reconfigure(|node| node.setting("health_script", script.to_str().unwrap()));
    daemon.start_again();
    let holder = running(&daemon, "");
    let queued = sleeper(&daemon, "");
    let check = |body: &str| {
        let install = format!("printf '#!/bin/sh\\n{body}\\n' > new && chmod +x new && mv new check");
        Ran::of(&mut daemon.shell(&install)).ok();
    };
    let problem = |words: &str| until(words, || daemon.node().problems.iter().any(|problem| problem.contains(words)));

    for (body, words) in [("echo ERROR fan", "ERROR fan"), ("echo too hot; exit 1", "too hot"), ("exit 3", "status: 3")]
    {
        check(body);
        problem(words);
        refuses(&daemon, "unhealthy", words);
    }
    fs::remove_file(&script).unwrap();
    problem("No such file");
    assert!(wharf(&daemon, "node").text().contains("No such file"));
    assert!(is_alive(pid(&daemon, &holder)));
    stop(&daemon, &holder);
    waits(&daemon, &queued, "health script");
    check("echo no ERROR");
    pid(&daemon, &queued);
    assert!(daemon.node().healthy);
}

#[test]
fn too_little_free_disk_stops_admission() {
    let daemon = Daemon::builder().setting("min_free_disk", "1P").start();
    until("it is unhealthy", || !daemon.node().healthy);
    refuses(&daemon, "unhealthy", "min_free_disk");
}
