//! Metrics, the history of load, and the audit log.

use std::{io::Write, os::unix::net::UnixStream};

use serde_json::{Value, json};
use wharfd::model::AllocationState;

use crate::support::{Daemon, until};

fn metric(daemon: &Daemon, series: &str) -> f64 {
    let text = daemon.http("GET /metrics", "").is(200).text();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in:\n{text}")).parse().unwrap()
}

fn audit(daemon: &Daemon) -> Vec<Value> {
    let lines = daemon.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<Value>>();
    lines.into_iter().filter(|line| line["message"] == "audit").collect()
}

#[test]
fn metrics_count_launches_outcomes_preemptions_and_restarts() {
    let daemon = Daemon::builder().flags(["--faults", "--resource", "licence=2"]).start();
    daemon.wharf(["submit", "--wait", "--", "true"]).ok();
    let failing = json!({"command": ["false"], "restart": "on-failure", "restart_limit": 2, "restart_backoff": "1ms"});
    daemon.http("POST /v1/allocations?wait=finished", json!({"containers": [failing]}).to_string()).is(201);
    let victim = daemon.wharf(["submit", "--opportunistic", "--mem", "4G", "--", "sleep", "999"]).line();
    until("the victim runs", || daemon.allocation(&victim).containers[0].pid);
    daemon.wharf(["alloc", "--cpu", "1.5", "--mem", "1G", "--resource", "licence=1"]).ok();
    until("the victim waits again", || daemon.allocation(&victim).state == AllocationState::Queued);
    daemon.http("POST /v1/faults", json!({"actor": "queue", "fault": "panic"}).to_string()).is(200);
    until("the restart is counted", || metric(&daemon, r#"wharf_actor_restarts_total{kind="queue"}"#) == 1.0);

    for (series, value) in [
        ("wharf_cpu_capacity_cores", 4.0),
        (r#"wharf_cpu_granted_cores{class="guaranteed"}"#, 1.5),
        (r#"wharf_memory_granted_bytes{class="opportunistic"}"#, 0.0),
        (r#"wharf_resource_granted{resource="licence",class="guaranteed"}"#, 1.0),
        ("wharf_queue_length", 1.0),
        ("wharf_container_launches_total", 5.0),
        ("wharf_container_restarts_total", 2.0),
        (r#"wharf_preemptions_total{action="stop"}"#, 1.0),
        (r#"wharf_allocations_ended_total{class="guaranteed",outcome="succeeded"}"#, 1.0),
        (r#"wharf_allocations_ended_total{class="guaranteed",outcome="exited"}"#, 1.0),
        (r#"wharf_queue_wait_seconds_count{class="guaranteed"}"#, 3.0),
    ] {
        assert_eq!(metric(&daemon, series), value, "{series}");
    }
    assert!(metric(&daemon, "wharf_store_commit_seconds_count") >= 4.0);
}

#[test]
fn work_adds_no_series() {
    let daemon = Daemon::start();
    let series = || {
        let text = daemon.http("GET /metrics", "").text();
        let mut names: Vec<_> = text.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned())).collect();
        names.sort();
        names
    };
    let before = series();
    daemon.wharf(["submit", "--wait", "--name", "n", "--tag", "t\"\n", "--array", "1-5", "--", "false"]).exits(1);
    assert_eq!(series(), before);
}

#[test]
fn the_history_keeps_grants_and_use_that_have_ended() {
    let daemon = Daemon::start();
    // The kernel counts memory in batches, so a tiny process may show as using none.
    let id = daemon.submit_script(&["--cpu", "2", "--mem", "64M"], "held=$(yes | head -c 8000000); sleep 999");
    let latest = || daemon.client().history().unwrap().samples.pop().map(|sample| sample.guaranteed);
    let busy = until("use is sampled", || latest().filter(|load| load.used_memory_bytes > 0));
    assert_eq!((busy.granted_cpu.cores(), busy.granted_memory_bytes), (2.0, 64 << 20));
    daemon.wharf(["stop", &id]).ok();
    until("the end is sampled", || latest() == Some(Default::default()));
    assert!(daemon.client().history().unwrap().samples.iter().any(|sample| sample.guaranteed == busy));
}

#[test]
fn each_change_is_audited_with_its_caller_and_no_secret() {
    let daemon = Daemon::builder().tcp().flags(["--log-format", "json"]).start();
    let made = daemon.http("POST /v1/allocations?wait=active", json!({"reusable": true}).to_string()).is(201).json();
    let (id, token) = (made["id"].as_str().unwrap(), made["token"].as_str().unwrap());
    let container = json!({"name": "x", "command": ["true"], "env": {"KEY": "hunter2"}}).to_string();
    let path = format!("/v1/allocations/{id}/containers");
    daemon.http_tcp(&format!("POST {path}"), &[("Authorization", &format!("Bearer {token}"))], container).is(201);
    daemon
        .http_tcp("DELETE /v1/allocations/99", &[("Authorization", &format!("Bearer {}", daemon.token()))], "")
        .is(404);
    daemon.http("GET /v1/node", "").is(200);

    let lines = audit(&daemon);
    let told = |line: &Value| ["via", "method", "path", "result"].map(|key| line[key].as_str().unwrap()).join(" ");
    assert_eq!(
        lines.iter().map(told).collect::<Vec<_>>(),
        [
            format!("socket POST /v1/allocations created:{id}"),
            format!("allocation-token POST {path} created:{id}/x"),
            "token DELETE /v1/allocations/99 404".into()
        ]
    );
    assert!(lines.iter().all(|line| line["user"] == made["owner"] && line["uid"] == nix::unistd::getuid().as_raw()));
    for secret in ["hunter2", token, &daemon.token()] {
        assert!(!daemon.log().contains(secret));
    }
}

#[test]
fn a_caller_who_hangs_up_is_audited_too() {
    let daemon = Daemon::builder().flags(["--log-format", "json"]).start();
    let id = daemon.wharf(["submit", "--", "sh", "-c", "trap '' TERM; touch up; sleep 999"]).line();
    until("it ignores TERM", || daemon.path("up").exists());
    let mut stream = UnixStream::connect(daemon.layout().socket()).unwrap();
    write!(stream, "DELETE /v1/allocations/{id}?wait=finished&grace=1h HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    until("it is being stopped", || daemon.allocation(&id).state == AllocationState::Releasing);
    drop(stream);
    until("it is audited", || {
        audit(&daemon).iter().any(|line| line["method"] == "DELETE" && line["result"] == "hung-up")
    });
    daemon.wharf(["signal", "KILL", &id]);
}

#[test]
fn a_path_cannot_forge_a_line_of_the_log() {
    let daemon = Daemon::start();
    daemon.http("DELETE /v1/allocations/x%0Aforged%1B\"user=other", "").is(404);
    let log = daemon.log();
    assert!(log.contains(r#"path="/v1/allocations/x%0Aforged%1B\"user=other""#), "{log}");
}
