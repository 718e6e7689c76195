//! What work finds in its directory when it runs again, and when a scratch directory goes.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use wharfd::model::{AllocationState, ContainerState, Outcome};

use crate::{
    services::main_of,
    support::{Daemon, is_alive, until},
};

/// Adds a line to a file of a placed directory, and tells the test what that and an untouched file hold.
const NOTE: &str = "echo run >> data/log; echo $(cat data/log plain) >> $0/seen";

fn files(daemon: &Daemon) -> Value {
    json!([{"source": daemon.write("data/log", "new\n").parent()}, {"source": daemon.write("plain", "plain\n")}])
}

fn shell(daemon: &Daemon, script: &str) -> Value {
    json!(["sh", "-c", script, daemon.dir()])
}

fn create(daemon: &Daemon, request: &Value) -> String {
    daemon.http("POST /v1/allocations", request.to_string()).is(201).json()["id"].as_str().unwrap().to_owned()
}

/// Starts the container `main` in a new reusable allocation.
fn start(daemon: &Daemon, request: Value) -> String {
    let id = daemon.wharf(["alloc"]).line();
    daemon.client().allocation(&id).start(&serde_json::from_value(request).unwrap()).unwrap();
    id
}

#[track_caller]
fn seen_in_run(daemon: &Daemon, run: usize) -> String {
    until("it has run", || Some(daemon.read("seen").split_inclusive('\n').nth(run)?.strip_suffix('\n')?.to_owned()))
}

fn directory(daemon: &Daemon, id: &str) -> PathBuf {
    daemon.layout().work().join(format!("{id}.main"))
}

#[test]
fn a_requeue_keeps_what_the_work_wrote_in_its_files_and_a_retry_reads_them_afresh() {
    for own_files in [true, false] {
        let daemon = Daemon::start();
        let command = shell(&daemon, &format!("{NOTE}; exec sleep 999"));
        let mut request =
            json!({"class": "opportunistic", "resources": {"memory": "4G"}, "containers": [{"command": command}]});
        *(if own_files { &mut request["containers"][0]["files"] } else { &mut request["files"] }) = files(&daemon);
        let id = create(&daemon, &request);
        assert_eq!(seen_in_run(&daemon, 0), "new run plain");
        daemon.wharf(["run", "--mem", "1G", "--", "true"]).ok();
        assert_eq!(seen_in_run(&daemon, 1), "new run run plain");
        daemon.wharf(["signal", &id, "KILL"]).ok();
        until("it has failed", || daemon.allocation(&id).state == AllocationState::Released);
        daemon.wharf(["retry", &daemon.allocation(&id).application.to_string()]).ok();
        assert_eq!(seen_in_run(&daemon, 2), "new run plain");
    }
}

#[test]
fn a_finished_container_restarts_on_what_it_wrote_unless_a_replacement_names_the_file() {
    let daemon = Daemon::start();
    let id = start(&daemon, json!({"command": shell(&daemon, NOTE), "files": files(&daemon)}));
    let main = daemon.client().allocation(&id).container("main");
    for run in 0..3 {
        assert_eq!(seen_in_run(&daemon, run), format!("new {}plain", "run ".repeat(run + 1)));
        until("it has finished", || main_of(&daemon, &id).outcome);
        if run < 2 {
            daemon.wharf(["restart", &format!("{id}/main")]).ok();
        }
    }
    main.replace(&serde_json::from_value(json!({"files": [{"source": daemon.path("data")}]})).unwrap()).unwrap();
    assert_eq!(seen_in_run(&daemon, 3), "new run plain");
}

#[test]
fn a_scratch_directory_that_is_slow_to_delete_is_gone_before_the_next_run() {
    let daemon = Daemon::start();
    let script = "echo $(ls | wc -l) >> $0/seen; test -e $0/once || { touch $0/once; seq 5000 | xargs mkdir; }";
    let id = start(&daemon, json!({"command": shell(&daemon, script), "scratch": true}));
    let main = daemon.client().allocation(&id).container("main");
    main.wait(wharfd::model::Until::Finished).unwrap();
    daemon.http(&format!("POST /v1/allocations/{id}/containers/main/restart"), "").is(200);
    assert_eq!(seen_in_run(&daemon, 1), "0");
    assert_eq!(until("it has finished", || main_of(&daemon, &id).outcome), Outcome::exited(0));
}

#[test]
fn scratch_directories_go_though_the_daemon_was_down_or_did_not_get_to_them() {
    let mut daemon = Daemon::start();
    let ended = create(&daemon, &json!({"containers": [{"command": ["true"], "scratch": true}]}));
    daemon.outcome(&ended);
    until("its directory is gone", || !directory(&daemon, &ended).exists());
    let lasting = json!({"command": ["sleep", "999"], "scratch": true});
    let brief = json!({"command": shell(&daemon, "until [ -e $0/go ]; do sleep 0.05; done"), "scratch": true});
    let plain = json!({"command": shell(&daemon, NOTE), "files": files(&daemon)});
    let [lasting, brief, plain] = [lasting, brief, plain].map(|request| start(&daemon, request));
    until("it has finished", || main_of(&daemon, &plain).outcome);
    let [_, pid] = [&lasting, &brief].map(|id| daemon.running_pid(id));
    daemon.stop();
    fs::create_dir(directory(&daemon, &ended)).unwrap();
    daemon.write("go", "");
    until("it has exited", || !is_alive(pid));
    daemon.start_again();
    until("both are gone", || !directory(&daemon, &ended).exists() && !directory(&daemon, &brief).exists());
    assert!(directory(&daemon, &lasting).exists() && directory(&daemon, &plain).exists());
}

#[test]
fn a_scratch_directory_goes_when_its_allocation_is_stopped_during_a_backoff() {
    let daemon = Daemon::start();
    let id =
        start(&daemon, json!({"command": ["false"], "scratch": true, "restart": "always", "restart_backoff": "1h"}));
    until("it waits", || main_of(&daemon, &id).state == ContainerState::Backoff);
    assert!(directory(&daemon, &id).exists());
    daemon.wharf(["stop", &id]).ok();
    until("its directory is gone", || !directory(&daemon, &id).exists());
}

#[test]
fn localize_leaves_scratch_directories_alone() {
    let daemon = Daemon::start();
    for scratch in [true, false] {
        let id = start(&daemon, json!({"command": ["sleep", "999"], "files": files(&daemon), "scratch": scratch}));
        daemon.running_pid(&id);
        daemon.wharf(["localize", &id, "plain#added"]).ok();
        assert_eq!(directory(&daemon, &id).join("added").exists(), !scratch);
    }
}

#[test]
fn a_localize_that_fails_in_one_directory_changes_no_other() {
    let daemon = Daemon::start();
    let id = start(&daemon, json!({"command": ["sleep", "999"], "files": files(&daemon)}));
    daemon.running_pid(&id);
    daemon.wharf(["localize", &id, "plain#old"]).ok();
    let (shared, own) = (daemon.layout().work().join(&id), directory(&daemon, &id));
    fs::write(own.join("way"), "").unwrap();
    daemon.write("other", "other\n");
    daemon.wharf(["localize", &id, "other#old", "other#new", "other#way/in"]).exits(1).says("way/in");
    for directory in [shared, own] {
        assert_eq!(fs::read_to_string(directory.join("old")).unwrap(), "plain\n");
        assert!(!directory.join("new").exists() && !directory.join("way/in").exists());
    }
}
