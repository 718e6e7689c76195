//! Work runs on, exactly once, whatever happens to the daemon.

use std::{fs, time::Duration};

use nix::sys::signal::Signal;
use serde_json::json;
use wharfd::model::{AllocationState, Reason, Step, Until};

use crate::support::{Daemon, Running, is_root, skip, until, with_each_back_end};

const GATE: &str = "until [ -e go ]; do sleep 0.02; done";

#[test]
fn output_and_exit_code_from_while_the_daemon_was_down_are_kept() {
    let mut daemon = Daemon::start();
    let id = daemon.submit_script(&[], &format!("echo before; {GATE}; echo during; echo ran >> ledger; exit 7"));
    let pid = daemon.running_pid(&id);
    daemon.kill();
    daemon.write("go", "");
    until("it has exited", || !crate::support::is_alive(pid));
    daemon.start_again();
    daemon.wharf(["wait", &id]).exits(7);
    assert_eq!(daemon.wharf(["logs", &id]).ok(), "before\nduring\n");
    assert_eq!(daemon.read("ledger"), "ran\n");
}

#[test]
fn a_tree_is_stopped_whole_after_a_restart() {
    with_each_back_end(|builder| {
        let mut daemon = builder.start();
        let tree = daemon.start_tree(&[]);
        daemon.restart();
        assert!(daemon.log().contains("leak grace"), "SIGTERM says when the work will be ended");
        assert!(tree.is_alive());
        assert_eq!(daemon.running_pid(&tree.id), tree.main);
        daemon.client().allocation(&tree.id).stop(None).unwrap();
        assert_eq!(daemon.outcome(&tree.id).reason, Reason::Stopped);
        assert!(tree.is_gone());
    });
}

#[test]
fn every_kind_of_work_is_as_it_was_after_a_crash() {
    let mut daemon = Daemon::builder().tcp().start();
    let paused = daemon.start_tree(&[]);
    daemon.wharf(["pause", &paused.id]).ok();
    let reserved = daemon.wharf(["reserve", "-d", "--mem", "1G", "--lease", "1h"]).line();
    let held = daemon.http("POST /v1/allocations?wait=active", r#"{"reusable": true}"#).is(201).json();
    let array = daemon.submit_script(
        &["--array", "1-6%2"],
        &format!("echo $WHARF_INDEX >> ledger; [ $WHARF_INDEX -lt 3 ] || {{ {GATE}; }}"),
    );
    until("two tasks are done and two run", || daemon.read("ledger").lines().count() == 4);
    let queued = daemon.submit_script(&["--cpu", "2"], "echo queued >> ledger");
    let before = daemon.node().allocated;

    daemon.kill_and_restart();
    assert_eq!(daemon.node().allocated, before);
    assert_eq!(daemon.allocation(&paused.id).state, AllocationState::Paused);
    assert_eq!(daemon.allocation(&reserved).state, AllocationState::Active);
    assert_eq!(daemon.allocation(&queued).state, AllocationState::Queued);
    let bearer = format!("Bearer {}", held["token"].as_str().unwrap());
    let exec = format!("POST /v1/allocations/{}/containers?wait=finished", held["id"].as_str().unwrap());
    let ran = daemon.http_tcp(&exec, &[("Authorization", &bearer)], r#"{"command": ["true"]}"#).is(201).json();
    assert_eq!(ran["outcome"]["exit_code"], 0);

    daemon.write("go", "");
    daemon.wharf(["wait", &array, &queued]).ok();
    let mut lines: Vec<_> = daemon.read("ledger").lines().map(String::from).collect();
    lines.sort();
    assert_eq!(lines, ["1", "2", "3", "4", "5", "6", "queued"]);
    daemon.wharf(["resume", &paused.id]).ok();
    daemon.wharf(["stop", &paused.id]).ok();
    assert!(paused.is_gone());
}

#[test]
fn a_crash_at_any_step_of_a_launch_runs_the_command_once() {
    let mut daemon = Daemon::builder().flags(["--faults"]).start();
    for step in
        [Step::Admitted, Step::Granted, Step::StartSent, Step::Started, Step::Exited, Step::Freed, Step::Committed]
    {
        for array in [&[][..], &["--array", "1-1"]] {
            let ledger = format!("ledger-{step}-{}", array.len());
            // So that no earlier run is still on its way to the disk.
            daemon.restart();
            daemon.fault(json!({"fault": "crash", "step": step}));
            let script = format!("echo ran >> {ledger}; sleep 0.2; exit 3");
            let mut client = daemon.spawn([&["submit", "--wait"], array, &["--", "sh", "-c", &script]].concat());
            daemon.exited();
            daemon.start_again();
            client.finish().exits(3);
            assert_eq!(daemon.read(&ledger), "ran\n", "after a crash at {step}");
        }
    }
    assert_eq!(daemon.node().allocated.cpu.0, 0);
}

#[test]
fn a_crash_at_any_step_of_a_stop_leaves_nothing() {
    let mut daemon = Daemon::builder().flags(["--faults"]).start();
    for step in [Step::StopRecorded, Step::StopSent, Step::Exited, Step::Freed] {
        let tree = daemon.start_tree(&["--restart", "always"]);
        daemon.fault(json!({"fault": "crash", "step": step}));
        let mut client = daemon.spawn(["stop", &tree.id]);
        daemon.exited();
        daemon.start_again();
        client.finish().ok();
        assert_eq!(daemon.outcome(&tree.id).reason, Reason::Stopped, "after a crash at {step}");
        assert_eq!(daemon.allocation(&tree.id).containers[0].restarts, 0);
        assert!(tree.is_gone());
    }
}

#[test]
fn clients_ride_out_restarts_with_no_byte_lost_or_repeated() {
    let mut daemon = Daemon::start();
    let count = "i=0; until [ -e go ]; do i=$((i + 1)); echo $i; sleep 0.01; done; echo $i > last-$0; exit 4";
    let id = daemon.wharf(["submit", "--", "sh", "-c", count, "logs"]).line();
    let mut attached = daemon.spawn(["run", "--", "sh", "-c", count, "run"]);
    let (mut follower, mut waiter) = (daemon.spawn(["logs", "-f", &id]), daemon.spawn(["wait", &id]));
    let lines = |client: &Running| client.stdout().lines().count();
    for round in 0..4 {
        let seen = (lines(&attached), lines(&follower));
        until("both have printed more", || lines(&attached) > seen.0 && lines(&follower) > seen.1);
        if round % 2 == 0 { daemon.kill_and_restart() } else { daemon.restart() }
    }
    daemon.write("go", "");
    waiter.finish().exits(4);
    for (name, printed) in [("run", attached.finish().exits(4).text()), ("logs", follower.finish().ok())] {
        let last: u32 = daemon.read(&format!("last-{name}")).trim().parse().unwrap();
        assert_eq!(printed, (1..=last).map(|number| format!("{number}\n")).collect::<String>());
    }
}

#[test]
fn an_attached_command_that_is_still_queued_starts_after_a_restart() {
    let mut daemon = Daemon::start();
    let blocker = daemon.submit_script(&["--cpu", "4"], GATE);
    daemon.running_pid(&blocker);
    let mut client = daemon.spawn(["run", "--", "cat"]);
    client.until_says("CPU");
    daemon.kill_and_restart();
    daemon.write("go", "");
    assert_eq!(client.write("piped\n").finish().ok(), "piped\n");
}

#[test]
fn a_new_binary_in_place_of_the_old_re_adopts_its_keepers() {
    let mut daemon = Daemon::builder().prepare();
    let install = || {
        crate::support::Ran::of(daemon.program("install", None).arg(daemon.binary()).arg(daemon.path("installed"))).ok()
    };
    install();
    let mut old = Running::start(daemon.program("sh", None).args(["-c", "exec ./installed daemon > old.log 2>&1"]));
    until("the old daemon answers", || daemon.client().node().is_ok());
    let tree = daemon.start_tree(&[]);
    install();
    assert!(fs::read_link(format!("/proc/{}/exe", old.pid())).unwrap().to_string_lossy().ends_with("(deleted)"));
    old.signal(Signal::SIGTERM);
    old.finish().ok();
    daemon.start_again();
    assert_eq!(daemon.running_pid(&tree.id), tree.main);
    daemon.wharf(["stop", &tree.id]).ok();
    assert!(tree.is_gone());
}

#[test]
fn downtime_does_not_count_against_a_lease() {
    let mut daemon = Daemon::start();
    let id = daemon.wharf(["reserve", "-d", "--cpu", "1", "--lease", "3s"]).line();
    daemon.kill();
    std::thread::sleep(Duration::from_secs(4));
    let restarted = std::time::Instant::now();
    daemon.start_again();
    assert_eq!(daemon.outcome(&id).reason, Reason::Expired);
    assert!(restarted.elapsed() >= Duration::from_secs(3));
}

#[test]
fn shutdown_needs_to_be_told_what_to_do_with_live_work() {
    let mut daemon = Daemon::builder().flags(["--leak-grace", "400ms"]).start();
    let tree = daemon.start_tree(&[]);
    daemon.wharf(["shutdown"]).says("--hold");
    assert!(daemon.is_running());
    daemon.wharf(["shutdown", "--hold"]).ok();
    daemon.exited();
    assert!(
        crate::support::within(Duration::from_secs(2), || !tree.is_alive()).is_none(),
        "held work has no leak grace"
    );
    daemon.start_again();
    daemon.client().allocation(&tree.id).wait(Until::Active).unwrap();
    daemon.wharf(["shutdown", "--stop-all"]).ok();
    daemon.exited();
    assert!(tree.is_gone());
    until("no helper is left", || crate::support::processes_of(&daemon.state_dir()).is_empty());
}

#[test]
fn after_a_power_cut_started_work_is_lost_and_queued_work_stays_queued() {
    if !is_root() {
        return skip("faking a boot id needs root");
    }
    let daemon = Daemon::builder().setting("cpu", 2).prepare();
    // The first namespace's end kills everything at once, and the journals were never synced.
    let ids = daemon.in_namespaces(
        "up
        wharf submit -- sh -c 'echo once >> ledger; sleep 999'
        wharf submit --restart on-failure -- sh -c 'echo service >> ledger; [ -e rebooted ] || sleep 999'
        until_true '[ $(cat ledger 2> /dev/null | wc -l) = 2 ]'
        wharf submit --cpu 2 -- sh -c 'echo queued >> ledger'",
    );
    let ids: Vec<String> = ids.ok().lines().map(String::from).collect();
    fs::remove_dir_all(daemon.layout().keepers()).unwrap();
    let after = daemon.in_namespaces(&format!(
        "echo 11111111-2222-3333-4444-555555555555 > rebooted
        mount --bind rebooted /proc/sys/kernel/random/boot_id
        up
        wharf wait {1} {2}
        wharf show {0} --json
        wharf shutdown",
        ids[0], ids[1], ids[2]
    ));
    assert_eq!(after.json::<wharfd::model::Allocation>().outcome.unwrap().reason, Reason::Lost);
    let mut lines: Vec<_> = daemon.read("ledger").lines().map(String::from).collect();
    lines.sort();
    assert_eq!(lines, ["once", "queued", "service", "service"]);
}

#[test]
fn a_power_cut_in_the_middle_of_a_fast_array_runs_no_task_twice() {
    if !is_root() {
        return skip("faking a boot id needs root");
    }
    let daemon = Daemon::builder().prepare();
    let array = daemon.in_namespaces(
        "up
        wharf submit --array 1-1500 -- sh -c 'echo $WHARF_INDEX >> ledger'
        until_true '[ $(cat ledger 2> /dev/null | wc -l) -gt 100 ]'",
    );
    fs::remove_dir_all(daemon.layout().keepers()).unwrap();
    let after = daemon.in_namespaces(&format!(
        "echo 11111111-2222-3333-4444-555555555555 > rebooted
        mount --bind rebooted /proc/sys/kernel/random/boot_id
        up
        wharf wait {0} || true
        wharf show {0} --json
        wharf shutdown",
        array.line()
    ));
    let (counts, ledger) = (after.json::<wharfd::model::Application>().counts, daemon.read("ledger"));
    let distinct: std::collections::BTreeSet<&str> = ledger.lines().collect();
    assert_eq!(distinct.len(), ledger.lines().count(), "a task ran twice");
    assert_eq!(counts.succeeded + counts.failed, 1500);
    assert!(distinct.len() as u64 >= counts.succeeded, "{counts:?}");
}
