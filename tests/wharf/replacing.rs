//! Replacing a container's command, variables or files in place, with commit and rollback.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    services::{main_of, ready, submit},
    support::{Daemon, send_signal, until},
};

/// Notes each start in its own directory, and fails on a bad config.
const SERVICE: &str = "cat config >> starts; grep -qv bad config && touch up$(wc -l < starts) && exec sleep 999";
const CHECK: &str = "test -e up$(wc -l < starts) && test $(tail -n 1 starts) = $(cat config)";

/// The config belongs to the container, or else to its allocation.
fn start_service(daemon: &Daemon, own_files: bool) -> String {
    let files = json!([{"source": daemon.write("config", "one\n")}, {"source": daemon.write("once", "")}]);
    let check = json!({"command": ["sh", "-c", CHECK], "interval": "20ms"});
    let mut request = json!({"containers": [{"command": ["sh", "-c", SERVICE], "readiness": check}]});
    *(if own_files { &mut request["containers"][0]["files"] } else { &mut request["files"] }) = files;
    let id = daemon.http("POST /v1/allocations", request.to_string()).is(201).json()["id"].as_str().unwrap().to_owned();
    ready(daemon, &id, 0);
    // A file that a replacement does not name is not read again.
    fs::remove_file(daemon.path("once")).unwrap();
    id
}

#[track_caller]
fn assert_starts(daemon: &Daemon, id: &str, expected: &str) {
    let main = ready(daemon, id, expected.split(' ').count() as u32 - 1);
    let starts = || fs::read_to_string(main.cwd.as_ref().unwrap().as_path().join("starts")).unwrap();
    until("it has noted its start", || starts().lines().count() == expected.split(' ').count());
    assert_eq!(starts().lines().collect::<Vec<_>>().join(" "), expected);
}

#[test]
fn a_failed_replacement_rolls_back_to_the_old_bytes_in_the_same_directory() {
    let daemon = Daemon::start();
    for own_files in [true, false] {
        let id = start_service(&daemon, own_files);
        daemon.write("config", "bad\n");
        daemon.wharf(["replace", &id, "--commit", "--file", "config"]).exits(1).says("rolled back");
        assert_starts(&daemon, &id, "one bad one");
        assert!(!main_of(&daemon, &id).uncommitted);
    }
}

#[test]
fn a_replacement_whose_file_is_missing_brings_back_the_old_service() {
    let daemon = Daemon::start();
    let id = start_service(&daemon, true);
    let request = json!({"files": [{"source": daemon.path("absent"), "name": "config"}]});
    daemon.client().allocation(&id).container("main").replace(&serde_json::from_value(request).unwrap()).unwrap();
    let main = until("it is back", || Some(main_of(&daemon, &id)).filter(|main| main.ready && main.restarts > 0));
    assert!(main.previous_outcome.unwrap().message.contains("absent") && !main.uncommitted);
}

#[test]
fn rollback_returns_to_the_last_commit_across_a_crash_of_the_daemon() {
    let mut daemon = Daemon::start();
    let id = start_service(&daemon, false);
    let replace = |daemon: &Daemon, config: &str| {
        daemon.write("config", format!("{config}\n"));
        daemon.wharf(["replace", &id, "--file", "config"]).ok();
        assert!(main_of(daemon, &id).uncommitted);
    };
    replace(&daemon, "two");
    daemon.wharf(["commit", &id]).ok();
    daemon.wharf(["rollback", &id]).exits(1).says("no uncommitted");
    replace(&daemon, "three");
    replace(&daemon, "four");
    assert_starts(&daemon, &id, "one two three four");
    daemon.kill_and_restart();
    daemon.wharf(["rollback", &id]).ok();
    assert_starts(&daemon, &id, "one two three four two");
    let directory = main_of(&daemon, &id).cwd.unwrap();
    let hidden = |entry: fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    assert!(!fs::read_dir(directory.as_path()).unwrap().flatten().any(hidden));
}

#[test]
fn a_new_command_is_on_trial_until_it_is_committed() {
    let daemon = Daemon::start();
    let script = |version: &str| format!("echo {version}$EXTRA >> starts; exec sleep 999");
    let id = submit(&daemon, "", &script("old"));
    let started = |starts: &str| until("it has started", || daemon.read("starts") == starts);
    let kill = |restarts| send_signal(ready(&daemon, &id, restarts).pid.unwrap(), Signal::SIGKILL);
    started("old\n");

    daemon.wharf(["replace", &id, "--env", "EXTRA=!", "--", "sh", "-c", &script("new")]).ok();
    started("old\nnew!\n");
    kill(1);
    started("old\nnew!\nold\n");

    daemon.wharf(["replace", &id, "--commit", "--", "sh", "-c", &script("new")]).ok();
    started("old\nnew!\nold\nnew\n");
    kill(3);
    daemon.wharf(["wait", &id]).exits(137);
}

#[test]
fn a_command_that_can_not_start_is_rolled_back_even_with_commit() {
    let daemon = Daemon::start();
    let id = submit(&daemon, "", "exec sleep 999");
    let before = ready(&daemon, &id, 0);
    daemon.wharf(["replace", &id, "--commit", "--", "/no/such/program"]).exits(1).says("rolled back");
    assert_eq!(ready(&daemon, &id, 2).command, before.command);
}

#[test]
fn a_container_leaves_its_cwd_only_for_files_of_its_own() {
    let daemon = Daemon::start();
    daemon.write("config", "one");
    let id = submit(&daemon, "", "test -e config && exec sleep 999");
    let cwd = |restarts| ready(&daemon, &id, restarts).cwd.unwrap().as_path().to_owned();
    assert_eq!(cwd(0), daemon.dir());
    daemon.wharf(["localize", &id, "config#other"]).ok();
    daemon.wharf(["restart", &id]).ok();
    assert_eq!(cwd(1), daemon.dir());
    daemon.wharf(["replace", &id, "--file", "config"]).ok();
    assert!(cwd(2).starts_with(daemon.layout().work()) && cwd(2).join("other").exists());
    daemon.wharf(["rollback", &id]).ok();
    assert_eq!(cwd(3), daemon.dir());
}
