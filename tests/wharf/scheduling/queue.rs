//! Order, backfill, bounds and estimates.

use serde_json::json;
use wharfd::model::{AllocationRequest, Queue};

use super::*;
use crate::support::{Account, is_root, skip};

fn queue(daemon: &Daemon) -> Vec<String> {
    wharf(daemon, "queue --json").json::<Queue>().requests.iter().map(|row| row.id.to_string()).collect()
}

#[test]
fn a_whole_node_request_starts_as_soon_as_the_work_before_it_ends() {
    let daemon = node(2, "1G").start();
    let before = [running(&daemon, ""), running(&daemon, "")];
    let whole = submit(&daemon, "--cpu 2", "echo whole >> order");
    let feed = submit(&daemon, "--array 1-20", "echo small >> order");
    stop(&daemon, &before[0]);
    waits(&daemon, &whole, "CPU");
    stop(&daemon, &before[1]);
    daemon.wharf(["wait", &whole, &feed]).ok();
    assert_eq!(daemon.read("order"), "whole\n".to_owned() + &"small\n".repeat(20));
}

#[test]
fn short_cpu_work_runs_behind_a_head_that_waits_for_memory() {
    let daemon = node(2, "1G").start();
    let holder = running(&daemon, "--mem 768M");
    let head = sleeper(&daemon, "--mem 512M");
    wharf(&daemon, "submit --wait --array 1-5 -- true").ok();
    // Even work that is not short can't delay it.
    running(&daemon, "");
    waits(&daemon, &head, "memory");
    stop(&daemon, &holder);
    pid(&daemon, &head);
}

/// More than a forecast plays. `cargo bench -- submissions` times ten thousand.
#[test]
fn a_thousand_requests_queue_one_by_one_and_each_has_an_estimate() {
    let daemon = node(1, "1G").start();
    running(&daemon, "--expect 1h");
    let request = json!({"expect": "1h", "containers": [{"command": ["sleep", "600"]}]});
    let (client, request) = (daemon.client(), serde_json::from_value::<AllocationRequest>(request).unwrap());
    let estimate = |_| client.allocate(&request).unwrap().waiting.unwrap().estimated_wait_seconds.unwrap();
    let hours = (0..1_000).map(estimate).fold(0.0, f64::max) / 3_600.0;
    assert!((950.0..1_050.0).contains(&hours), "{hours}");
    assert_eq!(daemon.node().queue.length, 1_000);
}

#[test]
fn the_queue_survives_a_crash_in_order_of_class_priority_and_arrival() {
    let mut daemon = node(1, "1G").start();
    let holder = running(&daemon, "");
    let ids = ["--opportunistic", "--priority=-1", "--name first", "--name second", "--priority 5"]
        .map(|options| submit(&daemon, options, "echo $WHARF_ALLOCATION >> order"));
    let expected = [4, 2, 3, 1, 0].map(|index| ids[index].clone());
    assert_eq!(queue(&daemon), expected);
    daemon.kill_and_restart();
    stop(&daemon, &holder);
    daemon.wharf(["wait", &ids[0]]).ok();
    assert!(daemon.read("order").lines().eq(&expected));
}

#[test]
fn users_share_fairly_within_their_caps_and_only_an_administrator_raises_priority() {
    if !is_root() {
        return skip("needs root, to be two users");
    }
    let daemon = node(3, "1G").setting("user_cpu", 2).start();
    let submit_as =
        |account, options: &str| daemon.wharf_as(account, format!("submit {options} -- sleep 600").split_whitespace());
    submit_as(Account::FIRST, "--priority 1").exits(125);
    submit_as(Account::FIRST, "--cpu 3").exits(125).says("user_cpu");
    let flood = [(); 4].map(|()| submit_as(Account::FIRST, "").line());
    waits(&daemon, &flood[2], "cap per user");
    running(&daemon, "");
    let other = submit_as(Account::SECOND, "").line();
    stop(&daemon, &flood[0]);
    pid(&daemon, &other);
    waits(&daemon, &flood[2], "CPU");
}

#[test]
fn a_full_queue_answers_429_until_there_is_room() {
    let daemon = node(1, "1G").setting("max_queue", 2).start();
    running(&daemon, "");
    let queued = [sleeper(&daemon, "--opportunistic"), sleeper(&daemon, "--array 1-1000")];
    let request = json!({"containers": [{"command": ["true"]}]}).to_string();
    assert_eq!(daemon.http("POST /v1/allocations", &request).is(429).json()["error"]["code"], "queue_full");
    stop(&daemon, &queued[0]);
    daemon.http("POST /v1/allocations", &request).is(201);
}

#[test]
fn a_head_that_times_out_never_runs_and_lets_the_rest_go() {
    let daemon = node(2, "1G").start();
    running(&daemon, "");
    let head = submit(&daemon, "--cpu 2 --queue-timeout 500ms", "echo ran > ran");
    running(&daemon, "");
    ends_as(&daemon, &head, Reason::Timeout);
    assert_eq!(daemon.read("ran"), "");
}

#[test]
fn estimates_come_from_hints_and_are_null_without_a_basis() {
    let daemon = node(1, "1G").start();
    assert_eq!(daemon.node().queue.estimated_wait_seconds, Some(0.0));
    running(&daemon, "--expect 1h");
    let near =
        |seconds: Option<f64>, hours: f64| seconds.is_some_and(|seconds| (seconds / 3_600.0 - hours).abs() < 0.1);
    let estimate = |id: &str| daemon.allocation(id).waiting.unwrap().estimated_wait_seconds;
    let limited = sleeper(&daemon, "--time-limit 2h");
    assert!(near(estimate(&limited), 1.0));
    assert!(near(daemon.node().queue.estimated_wait_seconds, 3.0));
    let [unknown, last] = [(); 2].map(|()| sleeper(&daemon, ""));
    assert!(near(estimate(&unknown), 3.0));
    assert_eq!((estimate(&last), daemon.node().queue.estimated_wait_seconds), (None, None));
    assert!(wharf(&daemon, "queue").ok().contains("waiting for CPU"));
}

#[test]
fn a_command_that_has_run_before_needs_no_hint() {
    let daemon = node(1, "1G").start();
    let script = "[ -e long ] && exec sleep 600; sleep 0.1";
    daemon.wharf(["wait", &submit(&daemon, "", script)]).ok();
    daemon.write("long", "");
    submit(&daemon, "", script);
    let next = sleeper(&daemon, "");
    assert!(daemon.allocation(next).waiting.unwrap().estimated_wait_seconds.is_some());
}
