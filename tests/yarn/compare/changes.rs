//! The calls that change a live container.

use serde_json::{Value, json};

use super::{LINGER, Probe, compare};
use crate::cluster::{Container, Options, wait_for, wait_until};

#[test]
fn a_live_container_is_changed_in_the_same_ways() {
    let scenario = |probe: &mut Probe| {
        localize(probe);
        replace(probe);
        resize(probe);
        promote(probe);
    };
    let settings = vec![("yarn.resourcemanager.nodemanagers.heartbeat-interval-ms", "250".into())];
    compare(Options { settings, ..Options::default() }, scenario, &[]);
}

fn localize(probe: &mut Probe) {
    let script = format!("echo >> $OUT/waiting; until [ -e late ]; do sleep 0.1; done; cat late > $OUT/late; {LINGER}");
    let container = probe.start(&script, json!({"resources": {"early": {"url": probe.source("early", b"")}}}));
    probe.wait_for_lines("waiting", 1);
    probe.master.reach(&container, "RUNNING");
    let late = json!({"url": probe.source("late", b"came late\n")});
    let stale = json!({"url": probe.source("stale", b""), "timestamp": 1});
    for (count, resources) in [(2, json!({"late": late})), (3, json!({"stale": stale}))] {
        probe.master.on(&container, "localize", json!({"resources": resources})).unwrap();
        let states = wait_for("the localization to end", || {
            let states = probe.master.on(&container, "localizations", json!({})).unwrap();
            (states.as_object().unwrap().values().filter(|state| *state != "PENDING").count() == count)
                .then_some(states)
        });
        probe.note(format!("{count} localizations"), states);
    }
    probe.wait_for_lines("late", 1);
    probe.note("a late file", probe.read("late"));
    probe.note_status("after a failed localization", &container);
}

/// A launch that logs its version as its script, its environment and its files have it.
fn version(probe: &Probe, name: &str, then: &str) -> Value {
    let resources = json!({name: {"url": probe.source(name, name.as_bytes())}});
    let script = format!("echo {name} $VERSION $(cat {name}) >> $OUT/versions; {then}");
    probe.launch(&script, json!({"env": {"VERSION": name}, "resources": resources}))
}

fn replace(probe: &mut Probe) {
    let container = probe.grant();
    let mut committed = version(probe, "four", LINGER);
    committed["commit"] = true.into();
    // Each call, and how many more processes it leads to.
    let steps = [
        ("start", version(probe, "one", LINGER), 1),
        ("restart", json!({}), 1),
        ("reinitialize", version(probe, "two", LINGER), 1),
        ("rollback", json!({}), 1),
        ("rollback", json!({}), 0),
        ("reinitialize", version(probe, "failing", "exit 1"), 2),
        ("reinitialize", version(probe, "three", LINGER), 1),
        ("commit", json!({}), 0),
        ("rollback", json!({}), 0),
        ("reinitialize", committed, 1),
        ("rollback", json!({}), 0),
    ];
    let mut processes = 0;
    for (step, (call, arguments, more)) in steps.into_iter().enumerate() {
        probe.try_call(&format!("step {step:02}: {call}"), &container, call, arguments);
        processes += more;
        probe.wait_for_lines("versions", processes);
        probe.master.reach(&container, "RUNNING");
    }
    probe.note("versions that ran", probe.read("versions"));
}

fn change(probe: &mut Probe, container: &Container, change: Value, call: Option<&str>, field: &str, wanted: Value) {
    let kind = change["kind"].as_str().unwrap().to_owned();
    // The ResourceManager must know that it runs, and stock refuses an increase until it has reported the last.
    probe.node.wait_for_heartbeat();
    probe.master.on(container, "change", change).unwrap();
    if let Some(call) = call {
        probe.try_call(&format!("{call} for {kind}"), container, call, json!({}));
    }
    wait_until(&kind, || probe.master.status(container)[field] == wanted);
    probe.master.reach(container, "RUNNING");
    probe.note_status(&format!("after {kind} to {wanted}"), container);
}

fn resize(probe: &mut Probe) {
    let container = probe.start_lasting("", json!({}));
    // The ResourceManager tells the node of a decrease itself.
    for (kind, memory, call) in
        [("INCREASE", 256, Some("update")), ("INCREASE", 512, Some("increase")), ("DECREASE", 192, None)]
    {
        change(
            probe,
            &container,
            json!({"kind": format!("{kind}_RESOURCE"), "memory": memory}),
            call,
            "memory",
            memory.into(),
        );
    }
    probe.note("a resize restarts nothing", probe.read(&container.id).lines().count());
}

fn promote(probe: &mut Probe) {
    let container = probe.master.ask(json!({"opportunistic": true, "host": probe.node.host, "memory": 128})).remove(0);
    assert!(container.node.starts_with(&probe.node.host), "it was granted on {}", container.node);
    probe.master.start(&container, "sleep 300");
    probe.master.reach(&container, "RUNNING");
    probe.note_status("opportunistic", &container);
    for (kind, to) in [("PROMOTE_EXECUTION_TYPE", "GUARANTEED"), ("DEMOTE_EXECUTION_TYPE", "OPPORTUNISTIC")] {
        change(probe, &container, json!({"kind": kind}), Some("update"), "type", to.into());
    }
}
