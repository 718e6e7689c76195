//! What finished work leaves on disk, and when it goes.

use std::{
    fs::{self, File},
    time::{Duration, SystemTime},
};

use crate::support::{Daemon, until};

/// Gives work a private directory, and has it leave about this many KiB there and as many in its log.
fn submit(daemon: &Daemon, kib: u32, then: &str) -> String {
    let script = format!("head -c {kib}K /dev/zero | tee result; chmod a-w .; {then}");
    let file = daemon.write("input", "x");
    daemon.wharf(["submit", "--file", file.to_str().unwrap(), "--", "sh", "-c", &script]).line()
}

/// Whether it has logs, and whether it has a work directory.
fn has_files(daemon: &Daemon, id: &str) -> (bool, bool) {
    let names = fs::read_dir(daemon.layout().work()).into_iter().flatten().flatten().map(|entry| entry.path());
    (daemon.layout().logs().join(id).exists(), names.into_iter().any(|path| path.file_prefix().unwrap() == id))
}

#[test]
fn files_go_with_their_record_and_live_work_keeps_its_own() {
    let daemon = Daemon::builder().setting("retention", "1s").start();
    let live = submit(&daemon, 1, "exec sleep 999");
    let done = submit(&daemon, 1, &format!("until [ -e {:?} ]; do sleep 0.02; done", daemon.path("go")));
    until("both have files", || [&live, &done].iter().all(|id| has_files(&daemon, id) == (true, true)));
    daemon.write("go", "");
    until("the finished one's are gone", || has_files(&daemon, &done) == (false, false));
    daemon.http(&format!("GET /v1/allocations/{done}"), "").is(404);
    assert_eq!(has_files(&daemon, &live), (true, true));
}

#[test]
fn a_live_allocation_drops_its_oldest_finished_containers_and_their_logs() {
    let mut daemon = Daemon::start();
    let id = daemon.wharf(["alloc"]).line();
    let path = format!("POST /v1/allocations/{id}/containers");
    let exec = |command: &str| {
        _ = daemon.http(&format!("{path}?wait=finished"), format!(r#"{{"command": ["{command}"]}}"#)).is(201)
    };
    exec("echo");
    daemon.http(&path, r#"{"command": ["sleep", "999"]}"#).is(201);
    (0..2).for_each(|_| exec("echo"));
    let logs = daemon.layout().logs().join(&id);
    assert!(logs.join("c3").exists());
    (4..1_060).for_each(|_| exec("true"));
    until("the logs are gone", || !logs.join("c3").exists());
    assert!(logs.join("main").exists());

    daemon.kill_and_restart();
    let names: Vec<_> = daemon.allocation(&id).containers.iter().map(|each| each.name.to_string()).collect();
    assert_eq!((names.len(), names[..3].join(" ")), (1_010, "main c1 c52".into()));
}

#[test]
fn over_the_size_limit_the_earliest_to_finish_lose_their_files() {
    let daemon = Daemon::builder().setting("max_history_size", "1M").start();
    let live = submit(&daemon, 2_000, "exec sleep 999");
    let late = submit(&daemon, 200, "exec sleep 999");
    until("it has written", || daemon.wharf(["logs", &late]).stdout.len() == 200 << 10);
    let [first, second] = [(); 2].map(|()| {
        let id = submit(&daemon, 200, "true");
        daemon.wharf(["wait", &id]).ok();
        id
    });
    daemon.wharf(["stop", &late]).ok();
    until("the first one's files are gone", || has_files(&daemon, &first) == (false, false));
    for id in [live, late, second] {
        assert_eq!(has_files(&daemon, &id), (true, true), "{id}");
    }
    assert!(daemon.allocation(&first).outcome.unwrap().succeeded());
}

#[test]
fn a_running_arrays_finished_tasks_count_against_the_size_limit() {
    let daemon = Daemon::builder().setting("max_history_size", "1M").start();
    let script = "head -c 300K /dev/zero; [ $WHARF_INDEX -lt 20 ] || { touch last; exec sleep 999; }";
    daemon.wharf(["submit", "--array", "1-20%1", "--", "sh", "-c", script]).ok();
    until("the last task runs", || daemon.path("last").exists());
    until("only it and the latest have logs", || {
        (3..=4).contains(&fs::read_dir(daemon.layout().logs()).unwrap().count())
    });
}

#[test]
fn directories_with_no_record_get_their_retention_and_their_ids_are_not_reused() {
    let mut daemon = Daemon::start();
    daemon.stop();
    let (old, recent) = (daemon.layout().logs().join("700"), daemon.layout().work().join("800.main"));
    for directory in [&old, &recent] {
        fs::create_dir_all(directory).unwrap();
    }
    File::open(&old).unwrap().set_modified(SystemTime::now() - Duration::from_secs(8 * 24 * 3_600)).unwrap();
    fs::remove_dir_all(daemon.layout().store()).unwrap();
    daemon.start_again();
    assert!(daemon.wharf(["submit", "--", "true"]).line().parse::<u64>().unwrap() > 800);
    until("the old one is gone", || !old.exists());
    assert!(recent.exists());
}
