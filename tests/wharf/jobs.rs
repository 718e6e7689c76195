//! Job files, dependencies and `retry`.

use std::time::Duration;

use wharfd::model::{Allocation, AllocationState, Application, ListQuery, Reason, Selection, Until};

use crate::{
    services::{main_of, submit},
    support::{Daemon, until},
};

/// A member of a job that notes its name in `order`, and then runs `script`.
fn step(name: &str, keys: &str, script: &str) -> String {
    format!(
        "[[allocations]]\nname = '{name}'\n{keys}\n[[allocations.containers]]\n\
         command = ['sh', '-c', 'echo {name}$WHARF_INDEX >> order; {script}']\n"
    )
}

fn submit_job(daemon: &Daemon, steps: &[String]) -> String {
    daemon.write("job.toml", steps.concat());
    daemon.wharf(["submit", "-f", "job.toml"]).line()
}

/// The latest allocation of this name.
pub fn member(daemon: &Daemon, name: &str) -> Allocation {
    let query = ListQuery { state: Selection::All, name: Some(name.parse().unwrap()), ..ListQuery::default() };
    daemon.client().allocations(&query).unwrap().allocations.pop().unwrap()
}

fn order(daemon: &Daemon) -> String {
    daemon.read("order").lines().collect::<Vec<_>>().join(" ")
}

const AWAIT_GO: &str = "until test -e go; do sleep 0.05; done";

#[test]
fn a_job_runs_in_the_order_of_its_dependencies_across_a_crash() {
    let mut daemon = Daemon::start();
    let steps = [
        step("last", "after = ['middle']", "true"),
        step("middle", "array = '1-2%1'\nafter = ['first/main']", "true"),
        step("first", "", AWAIT_GO),
    ];
    let job = submit_job(&daemon, &steps);
    until("the first runs", || order(&daemon) == "first");
    assert_eq!(daemon.node().allocated.cpu.cores(), 1.0, "those that wait hold nothing");
    daemon.kill_and_restart();
    daemon.write("go", "");
    daemon.wharf(["wait", &job]).ok();
    assert_eq!(order(&daemon), "first middle1 middle2 last");
}

#[test]
fn a_failure_ends_its_dependants_with_the_reason_and_retry_runs_them_again() {
    let daemon = Daemon::start();
    let steps = [
        step("setup", "", "true"),
        step("build", "after = ['setup']", "test -e mended || exit 7"),
        step("test", "after = ['build']\narray = '1-2%1'", "true"),
        step("ship", "after = ['setup', 'test']", "true"),
        step("tidy", "after = ['ship:ended']", "true"),
    ];
    let job = submit_job(&daemon, &steps);
    daemon.wharf(["wait", &job]).exits(7);
    assert_eq!(order(&daemon), "setup build tidy");
    assert_eq!(member(&daemon, "ship").outcome.unwrap().reason, Reason::DependencyFailed);

    daemon.write("mended", "");
    daemon.wharf(["retry", &job, "--wait"]).ok();
    assert_eq!(order(&daemon), "setup build tidy build test1 test2 ship");
}

#[test]
fn retry_runs_only_the_tasks_that_failed() {
    let mut daemon = Daemon::start();
    daemon.write("items", "a\nb\nc\nd\n");
    daemon.write("a", "");
    daemon.write("c", "");
    let job = submit(&daemon, "--each-line items --at-once 1", "echo $WHARF_ITEM >> order; test -e $WHARF_ITEM");
    daemon.wharf(["wait", &job]).exits(1);
    daemon.restart();
    daemon.write("d", "");
    daemon.wharf(["retry", &job, "--wait"]).exits(1);
    daemon.write("b", "");
    daemon.wharf(["retry", &job, "--wait"]).ok();
    assert_eq!(order(&daemon), "a b c d b d b");
    let counts = daemon.wharf(["show", &job, "--json"]).json::<Application>().counts;
    assert_eq!((counts.total, counts.succeeded, counts.failed), (4, 4, 0));
}

#[test]
fn after_takes_the_id_of_an_allocation_a_container_or_an_application() {
    let daemon = Daemon::start();
    let failing = submit(&daemon, "", &format!("{AWAIT_GO}; exit 7"));
    let array = submit(&daemon, "--array 1-2 --cpu 0.1", AWAIT_GO);
    let after = |target: &str| submit(&daemon, &format!("--after {target}"), "true");
    daemon.wharf(["wait", &after(&format!("{failing}:ready"))]).ok();
    let waiting = [after(&format!("{failing}/main:ended")), after(&array), after(&failing)];
    for id in &waiting {
        let allocation = daemon.allocation(id);
        assert!(allocation.state == AllocationState::Queued && allocation.waiting.is_some(), "{allocation:?}");
    }
    daemon.write("go", "");
    daemon.wharf(["wait", &waiting[0], &waiting[1]]).ok();
    for id in [waiting[2].clone(), after(&failing)] {
        daemon.wharf(["wait", &id]).exits(125).says(&failing).says("code 7");
        assert_eq!(main_of(&daemon, &id).outcome.unwrap().reason, Reason::DependencyFailed);
    }
    daemon.wharf(["submit", "--after", "999999", "--", "true"]).exits(125).says("999999");
}

#[test]
fn containers_wait_for_their_siblings_and_share_the_jobs_files() {
    let daemon = Daemon::start();
    daemon.write("job/data/words", "shared\n");
    let job = r#"
        files = [{ source = "data/words" }]
        [[allocations]]
        name = "pair"
        containers = [
            { name = "client", after = ["server:ready"], command = ["sh", "-c", "cat words greeting; touch done"] },
            { name = "server", command = ["sh", "serve"], readiness.command = ["test", "-s", "greeting"] },
        ]
        files = [{ source = "serve" }]
    "#;
    daemon.write("job/serve", "sleep 0.2; echo hello > greeting; until test -e done; do sleep 0.05; done");
    daemon.write("job/job.toml", job);
    daemon.wharf(["submit", "--wait", "-f", "job/job.toml"]).ok();
    assert_eq!(daemon.wharf(["logs", &format!("{}/client", member(&daemon, "pair").id)]).ok(), "shared\nhello\n");
}

#[test]
fn waiting_for_readiness_fails_when_the_service_ends_without_it() {
    let daemon = Daemon::start();
    let service = step("service", "", "exit 3") + "readiness.command = ['false']\n";
    let job = submit_job(&daemon, &[service, step("client", "after = ['service:ready']", "true")]);
    daemon.wharf(["wait", &job]).exits(3);
    assert_eq!(member(&daemon, "client").outcome.unwrap().reason, Reason::DependencyFailed);
}

#[test]
fn stopping_a_job_stops_what_runs_and_what_waits() {
    let daemon = Daemon::start();
    let job = submit_job(&daemon, &[step("a", "", "sleep 999"), step("b", "after = ['a:ended']", "true")]);
    until("the first runs", || order(&daemon) == "a");
    daemon.wharf(["stop", &job]).ok();
    assert_eq!(daemon.wharf(["show", &job, "--json"]).json::<Application>().counts.stopped, 2);
    assert_eq!(order(&daemon), "a");
}

#[test]
fn a_dry_run_checks_a_job_and_a_refused_job_runs_in_no_part() {
    let daemon = Daemon::start();
    let submit = |second: &str, flags: &[&str]| {
        daemon.write("job.toml", step("a", "after = ['b']", "true") + &step("b", second, "true"));
        daemon.wharf(["submit", "-f", "job.toml"].iter().chain(flags))
    };
    submit("", &["--dry-run"]).ok();
    for flags in [&["--dry-run"][..], &[]] {
        submit("after = ['a']", flags).exits(125).says("job.toml, line 3: allocations[0].after[0]").says("a -> b -> a");
        submit("time_limt = '1h'", flags).exits(125).says("line 8: allocations[1].time_limt");
        submit("resources.memory = '1T'", flags).exits(125).says("1 TiB");
    }
    let all = ListQuery { state: Selection::All, ..ListQuery::default() };
    assert!(daemon.client().applications(&all).unwrap().applications.is_empty());
    assert_eq!(order(&daemon), "");
}

#[test]
fn an_application_is_ready_only_when_each_of_its_allocations_is() {
    let daemon = Daemon::start();
    let id = daemon.submit_script(&["--array", "1-2", "--ready-cmd", "test -e up$WHARF_INDEX"], "exec sleep 999");
    daemon.wharf(["wait", "--until", "active", &id]).ok();
    let mut waiter = daemon.spawn(["wait", "--until", "ready", &id]);
    daemon.write("up1", "");
    let query = ListQuery { application: id.parse().ok(), ..ListQuery::default() };
    until("the first is ready", || daemon.client().allocations(&query).unwrap().allocations[0].containers[0].ready);
    // Longer than the command's first look, which is answered whatever the state.
    let seen: Application = daemon.client().application(&id).poll(Until::Ready, Duration::from_secs(2)).unwrap();
    assert!(!seen.ready && waiter.is_running());
    daemon.write("up2", "");
    waiter.finish().ok();
    assert!(daemon.client().application(&id).get().unwrap().ready);
}

#[test]
fn input_for_a_container_that_does_not_start_is_refused() {
    let daemon = Daemon::start();
    let endless = daemon.submit_script(&[], "exec sleep 999");
    let request = serde_json::json!({"containers": [{"command": ["cat"], "stdin": true, "after": [endless]}]});
    let waiting = daemon.client().allocate(&serde_json::from_value(request).unwrap()).unwrap();
    let refusal = daemon.http(&format!("POST /v1/allocations/{}/containers/main/stdin?offset=0", waiting.id), "text");
    assert!(refusal.is(409).text().contains("is pending, not running"), "{}", refusal.text());
}
