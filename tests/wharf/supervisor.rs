//! Any actor may panic, stop or hang, and nothing is lost.

use serde_json::json;
use wharfd::model::{AllocationState, Code, Reason};

use crate::support::{Daemon, until};

fn with_faults() -> Daemon {
    Daemon::builder().flags(["--faults"]).start()
}

fn restarts(daemon: &Daemon, name: &str) -> Option<u32> {
    daemon.client().actors().unwrap().into_iter().find(|actor| actor.name == name).map(|actor| actor.restarts)
}

#[test]
fn every_actor_is_rebuilt_after_each_kind_of_fault() {
    for fault in ["panic", "stop", "hang"] {
        let daemon = with_faults();
        let tree = daemon.start_tree(&["--cpu", "3"]);
        let queued = daemon.submit_script(&["--cpu", "2"], "echo ran >> ledger");
        let actors = daemon.client().actors().unwrap();
        let kinds: std::collections::BTreeSet<_> = actors.iter().map(|actor| actor.kind.as_str()).collect();
        assert_eq!(Vec::from_iter(kinds), ["allocation", "container", "monitor", "queue", "supervisor"]);
        actors.iter().for_each(|actor| daemon.fault(json!({"actor": actor.name, "fault": fault})));
        for actor in &actors {
            until(&format!("{} is rebuilt after a {fault}", actor.name), || restarts(&daemon, &actor.name) == Some(1));
        }
        assert!(tree.is_alive());
        assert_eq!((daemon.node().allocated.cpu.0, daemon.allocation(&queued).state), (3_000, AllocationState::Queued));
        daemon.wharf(["stop", &tree.id]).ok();
        daemon.wharf(["wait", &queued]).ok();
        assert_eq!(daemon.read("ledger"), "ran\n");
    }
}

#[test]
fn requests_caught_in_a_hang_are_answered() {
    let daemon = with_faults();
    let tree = daemon.start_tree(&[]);
    for actor in ["queue".into(), format!("allocation:{}", tree.id), format!("container:{}/main", tree.id)] {
        daemon.fault(json!({"actor": actor, "fault": "hang"}));
    }
    let mut clients = [daemon.spawn(["stop", &tree.id]), daemon.spawn(["run", "--", "true"]), daemon.spawn(["node"])];
    let raw = daemon.http("POST /v1/allocations", "{}");
    assert!(raw.status == 201 || (raw.status == 503 && raw.json()["error"]["code"] == "retry"), "{raw:?}");
    clients.iter_mut().for_each(|client| _ = client.finish().ok());
    assert_eq!(daemon.outcome(&tree.id).reason, Reason::Stopped);
}

#[test]
fn an_exit_while_the_actors_hang_is_not_missed() {
    let daemon = with_faults();
    let id = daemon.submit_script(&[], "until [ -e go ]; do sleep 0.02; done; exit 9");
    daemon.running_pid(&id);
    daemon.fault(json!({"actor": format!("container:{id}/main"), "fault": "hang"}));
    daemon.write("go", "");
    daemon.wharf(["wait", &id]).exits(9);
}

#[test]
fn a_crash_loop_makes_the_node_unhealthy_until_it_ends() {
    let daemon = with_faults();
    until("the node is unhealthy", || {
        daemon.fault(json!({"actor": "monitor:retention", "fault": "panic"}));
        !daemon.node().healthy
    });
    assert!(daemon.node().problems[0].contains("monitor:retention"));
    assert_eq!(daemon.client().allocate(&Default::default()).unwrap_err().code(), Some(Code::Unhealthy));
    until("it is healthy again", || daemon.node().healthy);
    daemon.wharf(["run", "--", "true"]).ok();
}

#[test]
fn a_thread_that_is_blocked_for_good_restarts_the_daemon_and_not_the_work() {
    let mut daemon = with_faults();
    let (tree, started) = (daemon.start_tree(&[]), daemon.node().started_at);
    daemon.fault(json!({"actor": "queue", "fault": "block"}));
    until("it has restarted", || daemon.client().node().is_ok_and(|node| node.started_at != started));
    assert!(daemon.is_running() && tree.is_alive());
    daemon.wharf(["stop", &tree.id]).ok();
    assert!(tree.is_gone());
}

#[test]
fn faults_are_off_unless_asked_for() {
    let daemon = Daemon::start();
    daemon.http("POST /v1/faults", json!({"actor": "queue", "fault": "panic"}).to_string()).is(404);
    assert_eq!(restarts(&daemon, "queue"), Some(0));
}
