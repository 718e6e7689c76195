//! Stopping, freezing, resizing and measuring.

use std::{fs, time::Duration};

use wharfd::{
    keeper::{KeeperError, Limits, Sampler},
    model::{AllocationId, Cause, Cpu, Isolation, Reason, Usage},
    platform::clock,
};

use super::rig::Rig;
use crate::support::{PATIENCE, for_each_isolation, is_alive};

const ONE: AllocationId = AllocationId(1);
/// Holds 30 MiB, while it waits to write to a pipe that is full.
const HOLD: &str = "dd if=/dev/zero bs=30M count=1 2>/dev/null | sleep 999";

fn usage_until(rig: &Rig, what: &str, wanted: impl Fn(Usage) -> bool) {
    let mut sampler = Sampler::default();
    rig.until(what, |pool| {
        std::thread::sleep(Duration::from_millis(200));
        sampler.sample(&pool.sampled()).iter().any(|&(id, usage)| id == ONE && wanted(usage))
    });
}

#[test]
fn the_first_cause_stands_and_a_later_stop_shortens_the_grace() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let run = rig.script(1, "trap 'echo $$ >termed' TERM; echo $$ >ready; while :; do sleep 0.1; done");
        rig.pid_in("ready");
        rig.pool(|pool| pool.stop(run, Cause::new(Reason::Preempted, "first"), PATIENCE * 2));
        assert!(is_alive(rig.pid_in("termed")));
        rig.stop(run, Duration::ZERO);
        let outcome = rig.outcome(run);
        assert_eq!((outcome.reason, outcome.signal, &*outcome.message), (Reason::Preempted, Some(9), "first"));
    });
}

#[test]
fn children_keep_their_grace_when_the_main_process_goes_first() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let child = "trap \"sleep 0.3; echo done >tidied; exit\" TERM; echo $$ >ready; while :; do sleep 0.1; done";
        let run = rig.script(1, &format!("setsid sh -c '{child}' & wait"));
        rig.pid_in("ready");
        rig.stop(run, PATIENCE * 2);
        assert_eq!((rig.outcome(run).signal, rig.read("tidied")), (Some(15), "done\n".into()));
    });
}

#[test]
fn a_deadline_stops_the_run() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let deadline = Some(clock::moment() + Duration::from_millis(200));
        let run = rig.script_with(1, "exec sleep 999", |start| start.launch.deadline = deadline);
        assert_eq!(rig.outcome(run).reason, Reason::Timeout);
    });
}

#[test]
fn a_frozen_allocation_uses_no_cpu_and_can_still_be_stopped_gently() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let run = rig.script(1, "trap 'exit 5' TERM; while :; do :; done");
        for frozen in [true, false, true] {
            usage_until(&rig, "its use changes", |usage| (usage.cpu > 0.0) == frozen);
            rig.pool(|pool| pool.freeze(ONE, frozen));
        }
        rig.stop(run, PATIENCE * 2);
        assert_eq!(rig.outcome(run).exit_code, Some(5));
    });
}

#[test]
fn memory_shrinks_only_down_to_what_is_in_use() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let run = rig.script(1, HOLD);
        usage_until(&rig, "it holds its memory", |usage| usage.memory_bytes >= 30 << 20);
        let resize = |mib: u64| {
            let limits = Limits { cpu: Cpu(500), cpu_cap: true, memory_bytes: mib << 20, idle: false };
            rig.wait(async |pool| pool.update(ONE, limits, wharfd::keeper::record(&())).await)
        };
        assert!(matches!(resize(10), Err(KeeperError::MemoryInUse { .. })));
        [100, 200, 0, 48].into_iter().for_each(|mib| resize(mib).unwrap());
        assert!(is_alive(rig.running(run)));
        rig.stop(run, Duration::ZERO);
        rig.outcome(run);
        let over = rig.script(1, "exec dd if=/dev/zero of=/dev/null bs=100M");
        assert_eq!(rig.outcome(over).reason, Reason::Oom);
    });
}

#[test]
fn the_kernel_is_told_to_kill_opportunistic_work_first_and_keepers_last() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let score =
            |pid| fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap().trim().parse::<i32>().unwrap();
        let runs = [(1, true, 1 << 30), (2, false, 0), (3, false, 1 << 30)].map(|(allocation, idle, memory_bytes)| {
            rig.script_with(allocation, "exec sleep 999", |start| {
                start.limits = Limits { idle, memory_bytes, ..start.limits }
            })
        });
        let [idle, unnamed, reserved] = runs.map(|run| rig.running(run));
        assert!([rig.keeper_of(runs[0]), reserved, unnamed, idle].map(score).is_sorted_by(|a, b| a < b));
        let promoted = Limits { cpu: Cpu::ONE, memory_bytes: 1 << 30, ..Limits::default() };
        rig.wait(async |pool| pool.update(ONE, promoted, wharfd::keeper::record(&())).await).unwrap();
        assert_eq!(score(idle), score(reserved));
    });
}

#[test]
fn what_one_allocation_left_in_memory_does_not_count_against_the_next() {
    for_each_isolation(|isolation| {
        let (rig, shared) = (Rig::new(isolation), tempfile::tempdir_in("/dev/shm").unwrap());
        let limited = |allocation, script: &str| {
            let outcome =
                rig.outcome(rig.script_with(allocation, script, |start| start.limits.memory_bytes = 48 << 20));
            rig.pool(|pool| pool.release(AllocationId(allocation)));
            outcome
        };
        assert!(limited(1, &format!("dd if=/dev/zero of={}/file bs=1M count=30", shared.path().display())).succeeded());
        assert!(limited(2, "dd if=/dev/zero of=/dev/null bs=30M count=1").succeeded());
    });
}

#[test]
fn idle_work_yields_the_cpu_until_it_is_promoted() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let own = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
        let core = (0..).find(|&core| own.is_set(core).unwrap()).unwrap();
        let spin = format!("exec taskset -c {core} sh -c 'while :; do :; done'");
        rig.running(rig.script_with(1, &spin, |start| start.limits.idle = true));
        rig.running(rig.script(2, &spin));
        let mut sampler = Sampler::default();
        let mut until_ratio = |what, wanted: fn(f64) -> bool| {
            rig.until(what, |pool| {
                std::thread::sleep(Duration::from_millis(500));
                matches!(sampler.sample(&pool.sampled())[..], [(_, one), (_, two)] if two.cpu > 0.0 && wanted(one.cpu / two.cpu))
            })
        };
        until_ratio("it yields", |ratio| ratio < 0.1);
        // Without cgroups, only root can take a process out of the idle class.
        if isolation != Isolation::Polling || crate::support::is_root() {
            let promoted = Limits { cpu: Cpu::ONE, ..Limits::default() };
            rig.wait(async |pool| pool.update(ONE, promoted, wharfd::keeper::record(&())).await).unwrap();
            until_ratio("it gets its share", |ratio| ratio > 0.5);
        }
    });
}
