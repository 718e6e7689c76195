//! Countable resources and constraints.

use serde_json::json;

use super::*;

fn gpus_of(daemon: &Daemon, options: &str) -> (String, String) {
    let id =
        submit(daemon, options, "echo \"[${CUDA_VISIBLE_DEVICES-unset}]\" > gpus-$WHARF_ALLOCATION; exec sleep 600");
    let seen = until("it says", || daemon.read(&format!("gpus-{id}")).strip_suffix('\n').map(String::from));
    (id, seen)
}

#[test]
fn each_allocation_has_its_own_gpus_across_a_restart_and_a_preemption() {
    let mut daemon = Daemon::builder().flags(["--resource", "gpu=3"]).start();
    assert_eq!(gpus_of(&daemon, "--env CUDA_VISIBLE_DEVICES=0").1, "[]");
    assert_eq!(gpus_of(&daemon, "--gpu 2").1, "[0,1]");
    daemon.kill_and_restart();
    let (victim, seen) = gpus_of(&daemon, "--gpu 1 --opportunistic");
    assert_eq!(seen, "[2]");
    assert_eq!(gpus_of(&daemon, "--gpu 1").1, "[2]");
    waits(&daemon, &victim, "gpu");
}

#[test]
fn a_named_resource_is_counted_and_an_unknown_one_is_refused() {
    let daemon = Daemon::builder().flags(["--resource", "licence=1"]).start();
    let first = running(&daemon, "--resource licence=1");
    let second = sleeper(&daemon, "--resource licence=1");
    waits(&daemon, &second, "licence");
    wharf(&daemon, "run --resource licence=2 -- true").exits(125).says("this node has 1 licence");
    wharf(&daemon, "run --resource fpga=1 -- true").exits(125).says("no fpga");
    stop(&daemon, &first);
    pid(&daemon, &second);
}

#[test]
fn a_transient_node_refuses_long_lived_work_but_ignores_tags() {
    let daemon = Daemon::builder().flags(["--transient"]).start();
    wharf(&daemon, "submit --long-lived -- true").exits(125).says("transient");
    wharf(&daemon, "run --tag long_lived -- true").ok();
    let job = |own| json!({"constraints": {"long_lived": true}, "allocations": [{"constraints": own, "containers": [{"command": ["true"]}]}]});
    assert_eq!(
        daemon.http("POST /v1/applications", job(json!({})).to_string()).is(422).json()["error"]["code"],
        "unsatisfiable"
    );
    daemon.http("POST /v1/applications", job(json!({"long_lived": false})).to_string()).is(201);
}

#[test]
fn an_unknown_constraint_is_refused_by_name() {
    let daemon = Daemon::start();
    for call in ["POST /v1/allocations", "POST /v1/applications"] {
        assert!(daemon.http(call, json!({"constraints": {"rack": "a"}}).to_string()).is(400).text().contains("rack"));
    }
}

#[test]
fn the_cap_on_long_lived_work_and_apart_groups_hold_up_only_their_own() {
    let daemon = node(8, "1G").setting("max_long_lived", 1).start();
    for (options, reason) in [("--long-lived", "max_long_lived"), ("--apart web", "group web")] {
        let first = running(&daemon, options);
        let second = sleeper(&daemon, options);
        wharf(&daemon, "run --apart other -- true").ok();
        waits(&daemon, &second, reason);
        stop(&daemon, &first);
        pid(&daemon, &second);
    }
}
