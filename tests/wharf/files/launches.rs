//! Files as containers see them, through the daemon.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;
use wharfd::model::{ContainerState, Reason};

use super::{
    archives::{self, Entry, PACKAGE},
    rig::{files_beneath, sha256},
    server::{Page, Server},
};
use crate::{
    services::{main_of, submit},
    support::{Account, Daemon, Running, is_root, skip, until},
};

#[test]
fn links_and_scripts_in_a_tarball_work_fresh_and_from_the_cache() {
    let (mut daemon, server) = (Daemon::start(), Server::start());
    let source = server.put("package.tar.gz", Page::tagged(archives::tar_gz(PACKAGE))) + "#it";
    let script = "it/share/greet && test it/twin -ef it/share/deep/data && stat -c %a it/bin/hello";
    for round in 0..4 {
        assert_eq!(daemon.wharf(["run", "--archive", &source, "--", "sh", "-c", script]).ok(), "hello\n755\n");
        if round == 2 {
            daemon.kill_and_restart();
        }
    }
    assert_eq!(server.bodies("package.tar.gz"), 1);
}

#[test]
fn a_bad_archive_fails_only_its_own_container_and_leaves_nothing() {
    let (daemon, server) = (Daemon::builder().setting("max_file_size", "1M").start(), Server::start());
    let id = daemon.wharf(["alloc"]).line();
    daemon.wharf(["exec", &id, "-d", "--", "sleep", "999"]).ok();
    let (zeros, escaped) = (vec![0; 2 << 20], daemon.path("escaped"));
    let cases = [
        (Entry::File("big", 0o644, &zeros), "too large"),
        (Entry::File("../../../../../../home/escaped", 0o644, b""), "outside the archive"),
        (Entry::File(escaped.to_str().unwrap(), 0o644, b""), "outside the archive"),
    ];
    for (entry, words) in cases {
        let url = server.put("bad.tgz", Page::tagged(archives::tar_gz(&[PACKAGE[1], entry])));
        daemon.wharf(["exec", &id, "--archive", &url, "--", "true"]).exits(125).says(&url).says(words);
        assert_eq!(daemon.allocation(&id).containers.pop().unwrap().outcome.unwrap().reason, Reason::FailedToStart);
    }
    assert_eq!(main_of(&daemon, &id).state, ContainerState::Running);
    until("the cache is empty", || files_beneath(&daemon.layout().cache()).is_empty());
    assert!(!escaped.exists() && files_beneath(&daemon.layout().work()).is_empty());
}

#[test]
fn a_missing_source_or_a_wrong_checksum_fails_with_the_cause() {
    let (daemon, server) = (Daemon::start(), Server::start());
    let url = server.put("page", Page::tagged("text"));
    daemon.wharf(["run", "--file", &server.url("absent"), "--", "true"]).exits(125).says("404");
    daemon.wharf(["run", "--file", "absent", "--", "true"]).exits(125).says("absent").says("No such file");
    daemon.wharf(["run", "--file", &url, "--sha256", &sha256(""), "--", "true"]).exits(125).says(&sha256("text"));
    assert_eq!(daemon.wharf(["run", "--file", &url, "--sha256", &sha256("text"), "--", "cat", "page"]).ok(), "text");
}

#[test]
fn a_slow_file_arrives_whole_though_the_one_that_began_its_fetch_is_stopped() {
    let (daemon, server) = (Daemon::start(), Server::start());
    let body = "0123456789".repeat(100_000);
    let options = format!("--file {}", server.put("slow", Page { held: true, ..Page::tagged(body.clone()) }));
    let [first, second] = [(); 2].map(|()| {
        let id = submit(&daemon, &options, "sha256sum < slow");
        until("it shows its progress", || main_of(&daemon, &id).detail.is_some_and(|text| text.contains("fetching")));
        until("the fetch has begun", || server.bodies("slow") == 1);
        id
    });
    assert_eq!(main_of(&daemon, &second).state, ContainerState::Localizing);
    daemon.wharf(["stop", &first]).ok();
    server.release("slow");
    daemon.wharf(["wait", &second]).ok();
    assert!(daemon.wharf(["logs", &second]).ok().starts_with(&sha256(body)));
    assert_eq!(server.bodies("slow"), 1);
}

#[test]
fn a_fetch_that_a_crash_cut_short_is_made_again() {
    let (mut daemon, server) = (Daemon::start(), Server::start());
    let url = server.put("slow", Page { held: true, ..Page::tagged("whole") });
    let id = submit(&daemon, &format!("--file {url}"), "test $(cat slow) = whole");
    until("half is on disk", || !files_beneath(&daemon.layout().cache()).is_empty());
    daemon.kill();
    server.release("slow");
    daemon.start_again();
    daemon.wharf(["wait", &id]).ok();
}

#[test]
fn two_hundred_containers_fetch_and_run_a_binary_at_once() {
    let (daemon, server) = (Daemon::start(), Server::start());
    let url = server.put("true", Page { held: true, ..Page::tagged(fs::read("/bin/true").unwrap()) });
    let job = daemon.wharf(["submit", "--array", "1-200", "--cpu", "0.01", "--file", &url, "--", "./true"]).line();
    until("all wait for it", || daemon.client().application(&job).get().unwrap().counts.running == 200);
    server.release("true");
    daemon.wharf(["wait", &job]).ok();
    assert_eq!(server.bodies("true"), 1);
}

#[test]
fn a_workload_that_rewrites_its_files_changes_no_one_elses() {
    let (daemon, server) = (Daemon::start(), Server::start());
    let url = server.put("page", Page::tagged("text"));
    let run = |script: &str| daemon.wharf(["run", "--file", &url, "--", "sh", "-c", script]).ok();
    let bystander = daemon.wharf(["alloc", "--file", &url]).line();
    for _ in 0..2 {
        assert_eq!(run("cat page"), "text");
        run("chmod u+w page; printf junk 1<> page");
    }
    assert_eq!(daemon.wharf(["exec", &bystander, "--", "cat", "page"]).ok(), "text");
}

#[test]
fn localize_replaces_a_file_in_one_step_and_a_failure_changes_nothing() {
    let daemon = Daemon::start();
    let versions = ["a", "b"].map(|letter| daemon.write(letter, letter.repeat(1 << 20)));
    let id = daemon.wharf(["alloc", "--file", "a#it"]).line();
    let watch = "echo watching; until test -e stop; do cat it > seen; cmp -s seen $1 || cmp seen $2 || exit; done";
    let paths = versions.each_ref().map(|path| path.to_str().unwrap());
    let mut reader = daemon.spawn(["exec", &id, "--", "sh", "-c", watch, "sh", paths[0], paths[1]]);
    reader.until_prints("watching");
    for source in ["a#it", "b#it"].repeat(10) {
        daemon.wharf(["localize", &id, source]).ok();
    }
    let files = json!({"files": [{"source": paths[0], "name": "it"}, {"source": daemon.path("absent")}]});
    let refused = daemon.client().allocation(&id).localize(serde_json::from_value(files["files"].clone()).unwrap());
    assert!(refused.unwrap_err().to_string().contains("absent"));
    daemon.wharf(["localize", &id, "a#stop"]).ok();
    reader.finish().ok();
    daemon.wharf(["exec", &id, "--", "cmp", "it", paths[1]]).ok();
}

#[test]
fn an_applications_files_outlive_its_allocations_and_a_restart_but_not_itself() {
    let (mut daemon, server) = (Daemon::start(), Server::start());
    let url = server.put("page", Page::tagged("text"));
    for _ in 0..2 {
        daemon.wharf(["run", "--app", "team", "--file", &url, "--scope", "application", "--", "cat", "page"]).ok();
        daemon.kill_and_restart();
    }
    assert_eq!(server.bodies("page"), 1);
    daemon.wharf(["stop", "team"]).ok();
    until("the cache is empty", || files_beneath(&daemon.layout().cache()).is_empty());
    for scope in ["container", "allocation", "application"] {
        daemon.wharf(["run", "--file", &url, "--scope", scope, "--", "cat", "page"]).ok();
        until("the cache is empty", || files_beneath(&daemon.layout().cache()).is_empty());
    }
}

#[test]
fn a_root_daemon_reads_a_source_only_as_its_caller_could() {
    if !is_root() {
        return skip("needs root");
    }
    let daemon = Daemon::start();
    let secret = daemon.write("secret", "text");
    fs::set_permissions(&secret, fs::Permissions::from_mode(0o640)).unwrap();
    let run = ["run", "--scope", "node", "--file", "secret", "--", "cat", "secret"];
    assert_eq!(daemon.wharf(run).ok(), "text");
    daemon.wharf_as(Account::FIRST, run).exits(125).says("Permission denied");
    fs::set_permissions(&secret, fs::Permissions::from_mode(0o644)).unwrap();
    assert_eq!(daemon.wharf_as(Account::FIRST, run).ok(), "text");
}

#[test]
fn a_root_daemons_umask_keeps_nobody_from_their_files() {
    if !is_root() {
        return skip("needs root");
    }
    let daemon = Daemon::builder().prepare();
    let _running = Running::start(&mut daemon.shell("umask 077; exec wharf daemon"));
    until("the daemon answers", || daemon.client().node().is_ok());
    fs::set_permissions(daemon.write("page", "text"), fs::Permissions::from_mode(0o644)).unwrap();
    let run = ["run", "--file", "page", "--", "sh", "-c", "cat $PWD/page"];
    assert_eq!(daemon.wharf_as(Account::FIRST, run).ok(), "text");
}
