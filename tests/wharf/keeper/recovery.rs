//! Daemons, keepers and files that die or vanish.

use std::{fs, time::Duration};

use nix::sys::signal::Signal;
use wharfd::{
    keeper::{self, RunStatus},
    model::{AllocationId, Outcome, Reason},
    platform::process::{Family, Stat},
};

use super::rig::Rig;
use crate::support::{back_ends, for_each_isolation, is_alive, send_signal, until};

/// Leaves an orphan in a session of its own.
const TREE: &str = "(setsid sleep 999 & echo $! >orphan); exec sleep 999";

#[test]
fn work_and_its_exits_survive_the_daemon() {
    for_each_isolation(|isolation| {
        let mut rig = Rig::new(isolation);
        let (stays, ends) = (rig.script(1, TREE), rig.script(2, "until [ -e go ]; do sleep 0.05; done; exit 9"));
        let (pid, orphan, leaving) = (rig.running(stays), rig.pid_in("orphan"), rig.keeper_of(ends));
        rig.crash();
        fs::write(rig.path("go"), "").unwrap();
        until("the keeper of ended work exits", || !is_alive(leaving));
        rig.open(false);
        assert_eq!((rig.running(stays), rig.outcome(ends)), (pid, Outcome::exited(9)));
        assert_eq!(rig.pool(|pool| pool.allocations()), [AllocationId(1)]);
        rig.stop(stays, Duration::from_secs(60));
        assert_eq!(rig.outcome(stays).signal, Some(15));
        assert!(!is_alive(orphan));
    });
}

#[test]
fn a_start_that_races_the_daemons_death_happens_exactly_once() {
    for_each_isolation(|isolation| {
        let mut rig = Rig::new(isolation);
        let mut random = fastrand::Rng::with_seed(3);
        for allocation in 0..30 {
            let script = format!("echo {allocation} >>ran");
            let run = rig.script(allocation, &script);
            std::thread::sleep(Duration::from_micros(random.u64(..1_000) << random.u32(..6)));
            rig.crash();
            rig.open(false);
            if rig
                .until("its fate is known", |pool| Some(pool.status(run)).filter(|it| *it != Some(RunStatus::Starting)))
                .is_none()
            {
                rig.script_with(allocation, &script, |start| start.run = run);
            }
            assert_eq!(rig.outcome(run), Outcome::exited(0));
        }
        assert_eq!(rig.read("ran"), (0..30).map(|number| format!("{number}\n")).collect::<String>());
    });
}

#[test]
fn a_start_is_void_once_the_next_daemon_is_up_even_if_its_link_is_still_open() {
    let mut rig = Rig::new(back_ends()[0]);
    let (service, marker) = (rig.script(1, "exec sleep 999"), rig.path("ran"));
    let (pid, keeper) = (rig.running(service), rig.keeper_of(service));
    send_signal(keeper, Signal::SIGSTOP);
    until("the keeper is stopped", || fs::read_to_string(format!("/proc/{keeper}/stat")).unwrap().contains(") T "));
    let late = rig.script(1, "touch ran");
    rig.stop(service, Duration::ZERO);
    let links = rig.crash_leaving_links();
    rig.open(false);
    assert_eq!(rig.pool(|pool| pool.status(late)), None);
    send_signal(keeper, Signal::SIGCONT);
    until("the keeper has read both orders", || !is_alive(pid));
    drop(links);
    rig.outcome(service);
    assert!(!marker.exists() && rig.pool(|pool| pool.status(late)).is_none());
}

#[test]
fn a_killed_keepers_work_is_gone_before_it_is_called_lost() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let (run, bystander) = (rig.script(1, TREE), rig.script(2, "sleep 999"));
        let (pid, orphan) = (rig.running(run), rig.pid_in("orphan"));
        rig.pool(|pool| pool.freeze(AllocationId(1), true));
        send_signal(rig.keeper_of(run), Signal::SIGKILL);
        let outcome = rig.outcome(run);
        assert_eq!((outcome.reason, outcome.exit_code), (Reason::Lost, None));
        assert!(!is_alive(pid) && !is_alive(orphan) && is_alive(rig.running(bystander)));
        assert!(rig.outcome(rig.script(1, "true")).succeeded());
    });
}

#[test]
fn with_both_dead_the_next_start_or_the_doctor_sweeps() {
    for doctor in [false, true] {
        for_each_isolation(|isolation| {
            let mut rig = Rig::new(isolation);
            let run = rig.script(1, TREE);
            let (orphan, keeper) = (rig.pid_in("orphan"), rig.keeper_of(run));
            rig.close();
            send_signal(keeper, Signal::SIGKILL);
            until("the keeper is dead", || !is_alive(keeper));
            assert!(matches!(&rig.leaks()[..], [leak] if leak.keeper.is_none() && leak.processes.contains(&orphan)));
            if doctor {
                keeper::leaks(&rig.settings, true).unwrap();
                assert!(!is_alive(orphan) && rig.leaks().is_empty());
            }
            rig.open(false);
            assert_eq!(rig.outcome(run).reason, Reason::Lost);
            assert!(!is_alive(orphan));
        });
    }
}

#[test]
fn work_is_adopted_again_after_the_whole_state_directory_is_deleted() {
    for_each_isolation(|isolation| {
        let (mut rig, other) = (Rig::new(isolation), Rig::new(isolation));
        let (run, others) = (rig.script(7, "sleep 999"), other.script(8, "sleep 999"));
        let pid = rig.running(run);
        rig.close();
        fs::remove_dir_all(&rig.settings.state_dir).unwrap();
        rig.open(true);
        assert_eq!(rig.until("it is found", |pool| pool.origin(run)).allocation_record.get(), "\"allocation 7\"");
        assert_eq!((rig.pool(|pool| pool.runs()), rig.running(run)), (vec![(AllocationId(7), run)], pid));
        assert_eq!(rig.pool(|pool| pool.allocations()), [AllocationId(7)]);
        assert!(is_alive(other.running(others)));
    });
}

#[test]
fn work_is_leaked_when_the_daemon_is_gone_hung_or_wrong() {
    for fault in ["gone", "hung", "wrong"] {
        let mut rig = Rig::new(back_ends()[0]);
        let run = rig.script_with(1, "exec sleep 999", |start| start.leak_grace = Duration::from_secs(2));
        let pid = rig.running(run);
        match fault {
            "gone" => rig.crash(),
            "wrong" => _ = rig.records.unwanted.borrow_mut().insert(run),
            _ => {}
        }
        if fault != "wrong" {
            until("the keeper gives up", || !is_alive(pid));
        }
        if fault == "gone" {
            until("nothing is left", || rig.leaks().is_empty());
            rig.open(false);
        }
        let outcome = rig.outcome(run);
        assert_eq!((outcome.reason, outcome.signal), (Reason::Leaked, Some(15)), "{fault}");
    }
}

#[test]
fn held_work_outlasts_the_grace_until_a_daemon_has_been_back() {
    let mut rig = Rig::new(back_ends()[0]);
    let run = rig.script_with(1, "exec sleep 999", |start| start.leak_grace = Duration::from_secs(1));
    let pid = rig.running(run);
    rig.pool(|pool| pool.hold());
    rig.close();
    std::thread::sleep(Duration::from_secs(2));
    assert!(is_alive(pid));
    rig.open(false);
    rig.wait(async |pool| pool.probe(run, rig.request(1, &["true"]).launch).await).unwrap();
    rig.close();
    until("the grace applies again", || !is_alive(pid));
}

#[test]
fn a_dead_zygote_is_replaced() {
    let rig = Rig::new(back_ends()[0]);
    let first = rig.script(1, "sleep 999");
    let zygote = Stat::of(rig.keeper_of(first)).unwrap().parent;
    send_signal(zygote, Signal::SIGKILL);
    until("the zygote is dead", || !is_alive(zygote) && Family::read().children(zygote).is_empty());
    let runs = [2, 3, 4].map(|allocation| rig.script(allocation, "true"));
    assert!(runs.iter().all(|&run| rig.outcome(run).succeeded()));
    assert!(is_alive(rig.running(first)));
}

#[test]
fn a_keeper_that_cannot_keep_a_journal_starts_nothing() {
    let rig = Rig::new(back_ends()[0]);
    rig.running(rig.script(1, "sleep 999"));
    let journals = rig.settings.state_dir.join("keepers");
    fs::rename(&journals, rig.path("aside")).unwrap();
    // The first may get a keeper that was made before.
    let outcome = [2, 3].map(|allocation| rig.script(allocation, "true")).map(|run| rig.outcome(run))[1].clone();
    assert!(outcome.reason == Reason::FailedToStart && outcome.message.contains("keepers"), "{outcome:?}");
    fs::rename(rig.path("aside"), &journals).unwrap();
    // And the first of these may get the warm keeper, if that was being made just then.
    let outcomes = [4, 5].map(|allocation| rig.outcome(rig.script(allocation, "true")));
    assert_eq!(outcomes[1], Outcome::exited(0));
}

#[test]
fn a_copy_of_the_state_directory_leaves_the_originals_work_alone() {
    for_each_isolation(|isolation| {
        let (original, mut copy) = (Rig::new(isolation), Rig::new(isolation));
        let run = original.script(1, "sleep 999");
        let pid = original.running(run);
        copy.close();
        for journal in fs::read_dir(original.settings.state_dir.join("keepers")).unwrap().flatten() {
            fs::copy(journal.path(), copy.settings.state_dir.join("keepers").join(journal.file_name())).unwrap();
        }
        copy.open(false);
        assert_eq!(copy.outcome(run).reason, Reason::Lost);
        drop(copy);
        assert!(is_alive(pid) && original.running(run) == pid);
    });
}
