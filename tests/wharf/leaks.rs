//! No process runs on unmanaged, and none that is healthy or another's is killed.

use std::{fs, time::Duration};

use nix::sys::signal::Signal;
use serde_json::json;
use wharfd::model::{AllocationState, Reason};

use crate::support::{
    Daemon, cgroup_roots_of, is_alive, is_root, keeper_of, processes_of, send_signal, skip, until, with_each_back_end,
    within,
};

/// Long enough that a busy machine does not miss it by chance.
const GRACE: Duration = Duration::from_secs(4);
const SHORT_GRACE: [&str; 2] = ["--leak-grace", "4s"];

#[test]
fn a_keeper_ends_its_work_when_the_daemon_stays_away() {
    with_each_back_end(|builder| {
        let mut daemon = builder.flags(SHORT_GRACE).start();
        let (tree, patient) = (daemon.start_tree(&[]), daemon.start_tree(&["--leak-grace", "1h"]));
        let (keeper, cgroups) = (keeper_of(tree.main), cgroup_roots_of(tree.main));
        let cells = || {
            cgroups
                .iter()
                .map(|root| fs::read_dir(root).unwrap().flatten().filter(|cell| cell.path().is_dir()).count())
                .max()
        };
        daemon.kill();
        until("the work and its keeper are gone", || tree.is_gone() && !is_alive(keeper));
        assert!(patient.is_alive(), "an allocation's own leak grace holds");
        assert!(cells().is_none_or(|cells| cells == 1), "only the patient one's cgroup is left");
        daemon.start_again();
        assert_eq!(daemon.outcome(&tree.id).reason, Reason::Leaked);
        daemon.wharf(["wait", &tree.id]).exits(143);
    });
}

#[test]
fn a_keeper_ends_its_work_when_the_daemon_hangs() {
    with_each_back_end(|builder| {
        let mut daemon = builder.flags(SHORT_GRACE).start();
        let tree = daemon.start_tree(&[]);
        daemon.signal(Signal::SIGSTOP);
        until("the work is gone", || tree.is_gone());
        daemon.signal(Signal::SIGCONT);
        assert_eq!(daemon.outcome(&tree.id).reason, Reason::Leaked);
    });
}

#[test]
fn a_leak_grace_above_the_limit_is_refused() {
    let daemon = Daemon::builder().setting("max_leak_grace", "2h").start();
    daemon.wharf(["submit", "--leak-grace", "3h", "--", "true"]).exits(125).says("max_leak_grace");
}

#[test]
fn a_process_that_is_wrongly_recorded_as_finished_is_stopped() {
    with_each_back_end(|builder| {
        let daemon = builder.flags(["--faults"]).flags(SHORT_GRACE).start();
        let held = daemon.wharf(["alloc"]).line();
        let start = |name| {
            daemon.wharf(["exec", &held, "-d", "--name", name, "--", "sleep", "999"]).ok();
            until("it runs", || daemon.client().allocation(&held).container(name).get().unwrap().pid)
        };
        let (wrong, right, lone) = (start("wrong"), start("right"), daemon.start_tree(&[]));
        for container in [format!("{held}/wrong"), format!("{}/main", lone.id)] {
            daemon.fault(json!({"fault": "finished", "actor": format!("container:{container}")}));
        }
        until("both are gone", || !is_alive(wrong) && lone.is_gone());
        assert!(is_alive(right));
    });
}

#[test]
fn a_suspend_past_the_leak_grace_kills_nothing_whichever_wakes_first() {
    let daemon = Daemon::builder().flags(SHORT_GRACE).start();
    let tree = daemon.start_tree(&[]);
    let leased = daemon.wharf(["reserve", "-d", "--cpu", "1", "--lease", "4s"]).line();
    let both = [daemon.pid(), keeper_of(tree.main)];
    for order in [both, [both[1], both[0]]] {
        daemon.client().allocation(&leased).renew(None).unwrap();
        both.iter().for_each(|pid| send_signal(*pid, Signal::SIGSTOP));
        std::thread::sleep(GRACE + Duration::from_secs(2));
        send_signal(order[0], Signal::SIGCONT);
        std::thread::sleep(GRACE / 8);
        send_signal(order[1], Signal::SIGCONT);
        daemon.client().allocation(&leased).renew(None).expect("the lease outlasts the suspend");
        assert!(within(GRACE / 3, || !tree.is_alive()).is_none(), "healthy work was killed");
    }
    assert_eq!(daemon.allocation(&tree.id).state, AllocationState::Active);
}

#[test]
fn a_dead_keepers_service_is_ended_as_lost_before_it_starts_again() {
    with_each_back_end(|builder| {
        let daemon = builder.start();
        let service = "exec 9> lock; flock -n 9 || echo two >> ledger; echo up >> ledger; setsid sleep 999 & wait";
        let id = daemon.submit_script(&["--restart", "always", "--restart-backoff", "1ms"], service);
        let pid = daemon.running_pid(&id);
        until("it holds the lock", || daemon.read("ledger") == "up\n");
        send_signal(keeper_of(pid), Signal::SIGKILL);
        until("it runs again", || daemon.read("ledger").matches("up").count() == 2);
        assert_eq!(daemon.read("ledger"), "up\nup\n", "two copies ran at once");
        let lost = daemon.allocation(&id).containers[0].previous_outcome.clone().unwrap();
        assert_eq!((lost.reason, lost.exit_code), (Reason::Lost, None));
    });
}

#[test]
fn the_next_start_sweeps_up_after_a_daemon_and_keeper_that_were_both_killed() {
    with_each_back_end(|builder| {
        let mut daemon = builder.start();
        let tree = daemon.start_tree(&[]);
        daemon.kill();
        send_signal(keeper_of(tree.main), Signal::SIGKILL);
        daemon.start_again();
        assert_eq!(daemon.outcome(&tree.id).reason, Reason::Lost);
        assert!(tree.is_gone());
        daemon.wharf(["wait", &tree.id]).exits(125);
    });
}

#[test]
fn doctor_lists_leaks_while_the_daemon_is_down_and_cleans_them() {
    with_each_back_end(|builder| {
        let mut daemon = builder.start();
        let (orphan, kept) = (daemon.start_tree(&[]), daemon.start_tree(&[]));
        let cgroups = cgroup_roots_of(orphan.main);
        daemon.kill();
        send_signal(keeper_of(orphan.main), Signal::SIGKILL);
        let listed = daemon.wharf(["doctor"]).text();
        assert!([orphan.main, kept.main].iter().all(|pid| listed.contains(&pid.to_string())), "{listed}");
        assert!(orphan.is_alive() && kept.is_alive());
        daemon.wharf(["doctor", "--clean"]);
        assert!(orphan.is_gone() && kept.is_gone());
        until("no helper is left", || processes_of(&daemon.state_dir()).is_empty());
        assert!(!cgroups.iter().any(|root| root.exists()), "{cgroups:?}");
    });
}

#[test]
fn work_is_re_adopted_when_the_state_is_deleted_and_another_daemons_is_untouched() {
    with_each_back_end(|builder| {
        let (mut daemon, other) = (builder.clone().start(), builder.start());
        let (tree, others) = (daemon.start_tree(&["--mem", "64M", "--tag", "kept"]), other.start_tree(&[]));
        let mut highest = daemon.submit_script(&[], "true");
        for doomed in [daemon.layout().store(), daemon.state_dir()] {
            daemon.kill();
            fs::remove_dir_all(doomed).unwrap();
            daemon.start_again();
            let adopted = daemon.allocation(&tree.id);
            assert_eq!((adopted.containers[0].pid, adopted.tags), (Some(tree.main), vec!["kept".into()]));
            assert_eq!(daemon.node().allocated.memory_bytes, 64 << 20);
            let next = daemon.submit_script(&[], "true");
            assert!(next.parse::<u64>().unwrap() > highest.parse().unwrap(), "an id was used twice");
            highest = next;
        }
        daemon.wharf(["stop", &tree.id]).ok();
        assert!(tree.is_gone() && others.is_alive());
    });
}

#[test]
fn a_dead_zygote_is_replaced() {
    let daemon = Daemon::start();
    let tree = daemon.start_tree(&[]);
    let zygote = until("it has one zygote", || <[u32; 1]>::try_from(daemon.helpers("wharf-zygote")).ok());
    send_signal(zygote[0], Signal::SIGKILL);
    let more = [(); 3].map(|()| daemon.start_tree(&[]));
    assert!(tree.is_alive() && more.iter().all(|tree| tree.is_alive()));
}

#[test]
fn a_bystander_that_takes_a_dead_containers_pid_gets_no_signal() {
    if !is_root() {
        return skip("choosing a pid needs root");
    }
    with_each_back_end(|builder| {
        let daemon = builder.prepare();
        let shown = daemon.in_namespaces(
            r#"up
            id=$(wharf submit -- sh -c 'echo $$ $PPID > pids; exec sleep 999')
            until_true '[ -s pids ] && wharf show $id | grep -q running'
            read -r pid keeper < pids
            kill -KILL $daemon $keeper $pid
            until_true "[ ! -e /proc/$pid ] && [ ! -e /proc/$keeper ]"
            # Start times are kept in hundredths of a second, and pids take longer than that to come round.
            sleep 0.05
            for taken in $keeper $pid; do
                echo $((taken - 1)) > /proc/sys/kernel/ns_last_pid
                setsid sleep 999 &
                [ $! = $taken ]
            done
            up
            wharf wait $id || true
            wharf show $id --json
            wharf shutdown
            for taken in $keeper $pid; do grep -q 'State:.[SR]' /proc/$taken/status; done"#,
        );
        assert_eq!(shown.json::<wharfd::model::Allocation>().outcome.unwrap().reason, Reason::Lost);
    });
}
