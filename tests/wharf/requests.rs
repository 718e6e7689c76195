//! Requests that are repeated, can't be saved, or could never be met.

use serde_json::{Value, json};
use wharfd::model::{AllocationState, Application, Reason};

use crate::{
    services::submit,
    support::{Daemon, until},
};

fn create(daemon: &Daemon, path: &str, body: Value) -> Value {
    daemon.http(&format!("POST /v1/{path}"), body.to_string()).is(201).json()
}

fn id_of(view: &Value) -> String {
    view["id"].to_string().replace('"', "")
}

#[test]
fn repeating_a_request_while_the_store_fails_leaves_the_original_running() {
    let daemon = Daemon::builder().flags(["--faults"]).start();
    let post = |path: &str, body: &Value| {
        daemon.http_with(&format!("POST /v1/{path}"), &[("Idempotency-Key", path)], body.to_string())
    };
    let (allocation, container) = (json!({"reusable": true, "lease": "1h"}), json!({"command": ["sleep", "999"]}));
    let id = id_of(&post("allocations", &allocation).is(201).json());
    let containers = format!("allocations/{id}/containers");
    post(&containers, &container).is(201);
    let pid = daemon.running_pid(&id);
    daemon.fault(json!({"fault": "fail_writes"}));
    daemon.http(&format!("POST /v1/allocations/{id}/renew"), r#"{"lease": "2h"}"#).is(503);
    post("allocations", &allocation).is(503);
    post(&containers, &container).is(503);
    daemon.fault(json!({"fault": "heal"}));
    let after = daemon.allocation(&id);
    assert!(after.state == AllocationState::Active && after.containers[0].ready, "{after:?}");
    assert_eq!(after.containers[0].pid, Some(pid));
}

#[test]
fn an_array_that_joins_an_application_and_is_not_saved_never_runs() {
    let daemon = Daemon::builder().flags(["--faults"]).start();
    let first = submit(&daemon, "--app shared --cpu 0.1", "exec sleep 999");
    daemon.running_pid(&first);
    let tasks = json!({"array": "1-3", "containers": [{"command": ["true"]}]});
    daemon.fault(json!({"fault": "fail_writes"}));
    daemon
        .http("POST /v1/applications", json!({"name": "shared", "join": true, "allocations": [tasks]}).to_string())
        .is(503);
    daemon.fault(json!({"fault": "heal"}));
    let counts = daemon.wharf(["show", "shared", "--json"]).json::<Application>().counts;
    // If the failure was noticed first, the array was refused outright.
    assert_eq!((counts.running, counts.stopped), (1, counts.total - 1), "{counts:?}");
}

#[test]
fn waiting_for_ones_own_application_or_allocation_is_refused() {
    let daemon = Daemon::start();
    let held = create(&daemon, "allocations", json!({"application": "own", "reusable": true}));
    let (id, application) = (id_of(&held), held["application"].as_str().unwrap());
    daemon.wharf(["submit", "--app", "own", "--after", application, "--", "true"]).exits(125).says("for itself");
    for target in [&id, application] {
        let container = json!({"command": ["true"], "after": [target]});
        let reply = daemon.http(&format!("POST /v1/allocations/{id}/containers"), container.to_string());
        assert!(reply.status == 400 && reply.text().contains("for itself"), "{reply:?}");
    }
}

#[test]
fn a_process_less_container_ends_at_its_own_time_limit() {
    let daemon = Daemon::start();
    let id = id_of(&create(&daemon, "allocations", json!({"containers": [{"time_limit": "100ms"}]})));
    assert_eq!(daemon.outcome(&id).reason, Reason::Timeout);
}

#[test]
fn requests_whose_clients_never_attach_shut_out_nobody() {
    let daemon = Daemon::builder().setting("max_connections", 8).start();
    for ticket in 1..=8 {
        let container = json!({"command": ["true"], "attach": ticket.to_string()});
        create(&daemon, "allocations", json!({"resources": {"cpu": 0.01}, "containers": [container]}));
    }
    assert_eq!(daemon.wharf(["run", "--cpu", "0.1", "--", "echo", "through"]).line(), "through");
}

#[test]
fn the_reply_to_an_array_says_that_it_runs_or_why_it_does_not() {
    let daemon = Daemon::builder().setting("cpu", 1).start();
    let job = json!({"allocations": [{"array": "1-2", "containers": [{"command": ["sleep", "999"]}]}]});
    assert_eq!(create(&daemon, "applications", job.clone())["counts"]["running"], 1);
    for _ in 0..10 {
        let reply = create(&daemon, "applications", job.clone());
        assert!(reply["waiting"]["reason"].as_str().unwrap().contains("CPU"), "{reply}");
    }
}

#[test]
fn a_failure_that_retry_leaves_still_fails_the_application() {
    let daemon = Daemon::start();
    let mended = json!({"containers": [{"command": ["test", "-e", daemon.path("mended")]}]});
    let owned = json!({"containers": [{"command": ["sh", "-c", "exit 9"], "stdin": true}]});
    let job = id_of(&create(&daemon, "applications", json!({"allocations": [mended, owned]})));
    daemon.wharf(["wait", &job]).exits(1);
    daemon.write("mended", "");
    daemon.wharf(["retry", &job, "--wait"]).exits(9);
}

#[test]
fn overlapping_retries_run_each_failed_task_once() {
    let daemon = Daemon::start();
    let job = submit(&daemon, "--array 1-8", "test -e mended && echo $WHARF_INDEX >> ran");
    daemon.wharf(["wait", &job]).exits(1);
    daemon.write("mended", "");
    let mut retries: Vec<_> = (0..6).map(|_| daemon.spawn(["retry", &job])).collect();
    assert_eq!(retries.iter_mut().map(|retry| retry.finish()).filter(|ran| ran.status.success()).count(), 1);
    daemon.wharf(["wait", &job]).ok();
    let counts = daemon.wharf(["show", &job, "--json"]).json::<Application>().counts;
    assert_eq!((counts.succeeded, daemon.read("ran").lines().count()), (8, 8));
}

#[test]
fn a_dependency_that_was_met_is_not_tested_again_after_a_restart() {
    let mut daemon = Daemon::start();
    let service = submit(&daemon, "--cpu 0.1", "exec sleep 999");
    let options = format!("--cpu 0.1 --array 1-2%1 --after {service}:ready");
    let array = submit(&daemon, &options, "echo >> ran; until test -e go; do sleep 0.05; done");
    until("the first task runs", || !daemon.read("ran").is_empty());
    daemon.wharf(["stop", &service]).ok();
    daemon.outcome(&service);
    daemon.kill_and_restart();
    daemon.write("go", "");
    daemon.wharf(["wait", &array]).ok();
}

#[test]
fn an_empty_body_asks_for_nothing() {
    let daemon = Daemon::start();
    for call in ["POST /v1/allocations", "POST /v1/applications"] {
        assert!(daemon.http(call, "\n").is(400).text().contains("empty"));
    }
    assert_eq!(daemon.node().allocated.cpu.0, 0);
}

#[test]
fn a_sequence_stops_at_a_long_task_and_repeating_it_starts_nothing_twice() {
    let daemon = Daemon::builder().start();
    let id = id_of(&create(&daemon, "allocations", json!({"reusable": true})));
    let script =
        "echo $WHARF_INDEX >>ran; [ $WHARF_INDEX = 2 ] && echo $WHARF_ITEM; [ $WHARF_INDEX != 3 ] || exec sleep 999";
    let run = |count: u64, timeout: &str| {
        let tasks: Vec<_> = (1..=count).map(|n| json!({"name": format!("t{n}"), "index": n, "item": "a b"})).collect();
        let body = json!({"container": {"command": ["sh", "-c", script]}, "tasks": tasks, "timeout": timeout});
        daemon.http(&format!("POST /v1/allocations/{id}/sequence"), body.to_string())
    };
    let told = |count, timeout| -> Vec<Value> {
        let reply = run(count, timeout).is(200).json();
        let step = |step: &Value| json!([step["container"]["outcome"]["exit_code"], step["printed"]]);
        reply["started"].as_array().unwrap().iter().map(step).collect()
    };
    assert_eq!(told(2, "1h"), [json!([0, false]), json!([0, true])]);
    // Those that exist are told of though the time is up.
    assert_eq!(told(4, "0s").len(), 2);
    let all = until("the third starts", || Some(told(4, "200ms")).filter(|all| all.len() > 2));
    assert_eq!(all[2..], [json!([null, false])]);
    let directory = daemon.client().allocation(&id).container("t1").get().unwrap().cwd.unwrap();
    until("each has run once", || std::fs::read_to_string(directory.as_path().join("ran")).unwrap() == "1\n2\n3\n");
    assert_eq!(daemon.wharf(["logs", &format!("{id}/t2")]).line(), "a b");
    run(0, "1s").is(400);
    run(257, "1s").is(413);
}
