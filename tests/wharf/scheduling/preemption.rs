//! Opportunistic work: how it yields, borrows, and changes class.

use std::time::Duration;

use wharfd::model::{Class, Span, Usage};

use super::*;
use crate::support::{is_alive, within};

/// Appends to the file `ticks` for as long as it is let run.
const TICK: &str = "for i in $(seq 30000); do echo >> ticks; sleep 0.02; done";

fn until_still(daemon: &Daemon) {
    until("it stands still", || {
        let ticks = daemon.read("ticks");
        within(Duration::from_millis(500), || daemon.read("ticks") != ticks).is_none()
    });
}

fn until_ticking(daemon: &Daemon) {
    let ticks = daemon.read("ticks");
    until("it ticks", || daemon.read("ticks") != ticks);
}

fn usage(daemon: &Daemon, id: &str) -> Usage {
    until("it has been sampled", || daemon.allocation(id).usage)
}

#[test]
fn one_gibibyte_takes_one_victim_of_four_and_spends_no_retry() {
    let daemon = node(4, "4G").start();
    let options = "--opportunistic --mem 1G --restart on-failure --restart-limit 0 --stop-grace 1h";
    let ids = [(); 4].map(|()| submit(&daemon, options, "trap '' TERM; exec sleep 600"));
    let pids = ids.each_ref().map(|id| pid(&daemon, id));
    let needy = running(&daemon, "--mem 1G");
    assert_eq!(pids.map(is_alive), [true, true, true, false]);
    assert_eq!(reaches(&daemon, &ids[3], State::Queued).requeues, 1);
    stop(&daemon, &needy);
    assert_ne!(pid(&daemon, &ids[3]), pids[3]);
    assert_eq!(daemon.allocation(&ids[3]).containers[0].restarts, 0);
    for id in ids {
        daemon.client().allocation(id).stop(Some(Span::seconds(0))).unwrap();
    }
}

#[test]
fn where_only_cpu_is_short_opportunistic_work_runs_on() {
    let daemon = node(1, "1G").start();
    let id = running(&daemon, "--opportunistic");
    let before = pid(&daemon, &id);
    wharf(&daemon, "run -- true").ok();
    assert!(is_alive(before));
    assert_eq!((daemon.allocation(&id).state, daemon.allocation(&id).requeues), (State::Active, 0));
}

#[test]
fn a_victim_that_chose_pause_is_frozen_across_a_restart_and_thawed() {
    let mut daemon = node(1, "1G").start();
    let id = submit(&daemon, "--opportunistic --on-preempt pause", TICK);
    let before = pid(&daemon, &id);
    let needy = running(&daemon, "");
    reaches(&daemon, &id, State::Paused);
    daemon.restart();
    until_still(&daemon);
    stop(&daemon, &needy);
    until_ticking(&daemon);
    assert_eq!(reaches(&daemon, &id, State::Active).containers[0].pid, Some(before));
}

#[test]
fn a_frozen_victim_is_stopped_when_its_memory_is_needed() {
    let daemon = node(2, "1G").start();
    let id = running(&daemon, "--opportunistic --on-preempt pause --cpu 2 --mem 1G");
    let before = pid(&daemon, &id);
    running(&daemon, "");
    reaches(&daemon, &id, State::Paused);
    running(&daemon, "--mem 1G");
    reaches(&daemon, &id, State::Queued);
    assert!(!is_alive(before));
}

#[test]
fn a_victim_of_a_cpu_shortage_gets_its_grace_while_guaranteed_work_starts() {
    for (action, fate) in [("requeue", State::Queued), ("kill", State::Released)] {
        let daemon = node(1, "1G").start();
        let script = "trap 'echo term > log; until [ -e go ]; do sleep 0.02; done; exit 0' TERM; echo up > log; sleep 600 & wait";
        let id = submit(&daemon, &format!("--opportunistic --on-preempt {action} --stop-grace 5m"), script);
        until("it is up", || daemon.read("log") == "up\n");
        running(&daemon, "");
        until("it is told", || daemon.read("log") == "term\n");
        daemon.write("go", "");
        let reason = reaches(&daemon, &id, fate).outcome.map(|outcome| outcome.reason);
        assert_eq!(reason, (action == "kill").then_some(Reason::Preempted));
    }
}

#[test]
fn work_that_is_being_stopped_loses_its_grace_when_its_memory_is_needed() {
    let daemon = node(2, "1G").start();
    let id = submit(&daemon, "--opportunistic --mem 1G --stop-grace 1h", "trap '' TERM; echo up > log; exec sleep 600");
    until("it is up", || daemon.read("log") == "up\n");
    daemon.client().allocation(&id).stop(None).unwrap();
    wharf(&daemon, "run --mem 1G -- true").ok();
    ends_as(&daemon, &id, Reason::Stopped);
}

#[test]
fn attached_and_reusable_victims_end_as_preempted() {
    let daemon = node(2, "1G").start();
    let reusable = wharf(&daemon, "alloc --opportunistic --mem 512M").line();
    let mut attached = daemon.spawn([
        "run",
        "--opportunistic",
        "--mem",
        "512M",
        "--",
        "sh",
        "-c",
        "echo $WHARF_ALLOCATION; exec sleep 600",
    ]);
    let id = attached.next_line();
    wharf(&daemon, "run --mem 1G -- true").ok();
    assert!(!attached.finish().says("preempted").status.success());
    ends_as(&daemon, &id, Reason::Preempted);
    ends_as(&daemon, &reusable, Reason::Preempted);
}

#[test]
fn preempted_tasks_of_an_array_all_finish() {
    let daemon = node(2, "1G").start();
    let script = "echo >> began; until [ -e go ]; do sleep 0.02; done; echo $WHARF_INDEX >> done";
    let array = submit(&daemon, "--opportunistic --mem 512M --array 1-4", script);
    until("two run", || daemon.read("began").len() == 2);
    wharf(&daemon, "run --mem 1G -- touch go").ok();
    daemon.wharf(["wait", &array]).ok();
    let mut done: Vec<_> = daemon.read("done").lines().map(String::from).collect();
    done.sort();
    assert_eq!(done, ["1", "2", "3", "4"]);
}

#[test]
fn an_idle_service_lends_cpu_but_not_memory_by_default() {
    let daemon = node(1, "1G").setting("lend_after", "500ms").start();
    running(&daemon, "--mem 1G");
    let wants_memory = sleeper(&daemon, "--opportunistic --mem 64M");
    wharf(&daemon, "run --opportunistic -- true").ok();
    waits(&daemon, &wants_memory, "memory");
}

#[test]
fn a_lender_of_memory_takes_it_back_when_it_wakes() {
    let daemon = node(2, "256M").setting("lend_after", "500ms").setting("overcommit", "all").start();
    // `tail` keeps all of a line that never ends.
    let script = "until [ -e wake ]; do sleep 0.05; done; (head -c 100M /dev/zero; sleep 600) | tail";
    let lender = submit(&daemon, "--mem 256M", script);
    let borrower = running(&daemon, "--opportunistic --mem 200M --on-preempt kill");
    daemon.write("wake", "");
    ends_as(&daemon, &borrower, Reason::Preempted);
    assert!(usage(&daemon, &lender).memory_bytes > 50 << 20);
}

#[test]
fn promotion_protects_work_and_demotion_exposes_it_again() {
    let daemon = node(2, "1G").start();
    let id = running(&daemon, "--opportunistic --mem 1G");
    let before = pid(&daemon, &id);
    wharf(&daemon, &format!("resize {id} --guaranteed")).ok();
    assert_eq!((daemon.allocation(&id).class, pid(&daemon, &id)), (Class::Guaranteed, before));
    let needy = sleeper(&daemon, "--mem 1G");
    waits(&daemon, &needy, "memory");
    wharf(&daemon, &format!("resize {id} --opportunistic")).ok();
    pid(&daemon, &needy);
    assert_eq!(reaches(&daemon, &id, State::Queued).class, Class::Opportunistic);
}

#[test]
fn growth_preempts_opportunistic_work_and_is_refused_past_guaranteed_work() {
    let daemon = node(4, "1G").start();
    let [grower, _, victim] =
        ["--mem 256M", "--mem 256M", "--opportunistic --mem 512M"].map(|options| running(&daemon, options));
    wharf(&daemon, &format!("resize {grower} --mem 1G")).exits(1).says("512 MiB is free");
    wharf(&daemon, &format!("resize {grower} --mem 768M")).ok();
    reaches(&daemon, &victim, State::Queued);
    assert_eq!(daemon.node().allocated.memory_bytes, 1 << 30);
}

#[test]
fn pause_freezes_work_and_keeps_its_grant_until_resume() {
    let daemon = node(1, "1G").start();
    let id = submit(&daemon, "", TICK);
    until_ticking(&daemon);
    daemon.wharf(["pause", &id]).ok();
    until_still(&daemon);
    waits(&daemon, &sleeper(&daemon, ""), "CPU");
    daemon.wharf(["resume", &id]).ok();
    until_ticking(&daemon);
}

#[test]
fn memory_pressure_sheds_opportunistic_work_only() {
    let mut daemon = node(4, "1G").start();
    let [safe, shed] = ["", "--opportunistic"].map(|options| running(&daemon, options));
    daemon.reconfigure(|node| node.setting("min_free_mem", "1P"));
    daemon.restart();
    reaches(&daemon, &shed, State::Queued);
    waits(&daemon, &shed, "short of memory");
    wharf(&daemon, "run -- true").ok();
    assert!(is_alive(pid(&daemon, &safe)));
}

#[test]
fn a_container_that_is_stopped_while_it_yields_is_not_requeued() {
    let daemon = node(1, "1G").start();
    let script = "trap 'touch told' TERM; touch up; for i in $(seq 6000); do sleep 0.1; done";
    let id = submit(&daemon, "--opportunistic --on-preempt requeue --stop-grace 1h", script);
    until("it is up", || daemon.path("up").exists());
    sleeper(&daemon, "");
    until("it is told to yield", || daemon.path("told").exists());
    daemon.http(&format!("DELETE /v1/allocations/{id}/containers/main?grace=0s"), "").is(200);
    ends_as(&daemon, &id, Reason::Stopped);
}

#[test]
fn a_container_that_will_be_requeued_has_not_ended() {
    let daemon = node(1, "1G").start();
    let script = "until test -e go; do sleep 0.05; done";
    let id = submit(&daemon, "--opportunistic --on-preempt requeue", script);
    pid(&daemon, &id);
    let main = format!("{id}/main");
    let (dependant, mut wait) = (submit(&daemon, &format!("--after {main}"), "true"), daemon.spawn(["wait", &main]));
    let needy = sleeper(&daemon, "");
    reaches(&daemon, &id, State::Queued);
    daemon.write("go", "");
    stop(&daemon, &needy);
    wait.finish().ok();
    ends_as(&daemon, &dependant, Reason::Exited);
}
