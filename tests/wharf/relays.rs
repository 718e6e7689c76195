//! Tiny tasks, which keepers are handed ahead of their grants. Each test acts in the middle of that flow.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::Duration,
};

use fastrand::Rng;
use nix::sys::signal::Signal;
use serde_json::json;
use wharfd::model::{Allocation, AllocationState, ListQuery, Reason, Selection, Step, Timestamp};

use crate::support::{Daemon, is_named, parent_of, send_signal, until, with_each_back_end, within};

const NOTE: &str = "echo $WHARF_INDEX >> ledger";

/// An array that no test sees the end of.
struct Flow {
    application: String,
    first: u64,
}

impl Flow {
    fn start(daemon: &Daemon, at_once: &str, script: &str) -> Self {
        daemon.write("ledger", "");
        let application = daemon.submit_script(&["--array", &format!("0-999999{at_once}")], script);
        let query = ListQuery { application: application.parse().ok(), limit: Some(1), ..Default::default() };
        let task = daemon.client().allocations(&query).unwrap().allocations.remove(0);
        let first = task.id.to_string().parse::<u64>().unwrap() - task.index.unwrap();
        await_relays(daemon);
        Self { application, first }
    }

    fn task(&self, daemon: &Daemon, index: u64) -> Allocation {
        daemon.allocation(self.first + index)
    }

    /// Lets the node run empty, and gives the tasks that have ended.
    fn drain(&self, daemon: &Daemon) -> Vec<Allocation> {
        daemon.client().drain(None).unwrap();
        until("nothing runs", || daemon.node().allocated.cpu.0 == 0);
        let (state, application) = (Selection::Released, self.application.parse().ok());
        let query = ListQuery { state, application, limit: Some(1_000), ..Default::default() };
        let page = |after| daemon.client().allocations(&ListQuery { after, ..query.clone() }).unwrap();
        let pages = std::iter::successors(Some(page(None)), |last| last.next.map(|after| page(Some(after))));
        pages.flat_map(|page| page.allocations).collect()
    }

    /// As `drain`, once the tasks that were passed over have had their turn too.
    fn settle(&self, daemon: &Daemon) -> Vec<Allocation> {
        let ended: BTreeSet<u64> = self.drain(daemon).iter().filter_map(|task| task.index).collect();
        daemon.client().undo_drain().unwrap();
        for index in (0..*ended.last().unwrap()).filter(|index| !ended.contains(index)) {
            daemon.outcome(&(self.first + index).to_string());
        }
        self.drain(daemon)
    }
}

fn ledger(daemon: &Daemon) -> Vec<u64> {
    daemon.read("ledger").split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.parse().ok()).collect()
}

fn runs(daemon: &Daemon) -> BTreeMap<u64, usize> {
    let mut runs = BTreeMap::new();
    ledger(daemon).into_iter().for_each(|index| *runs.entry(index).or_default() += 1);
    runs
}

fn relayed(daemon: &Daemon) -> u64 {
    let metrics = daemon.http("GET /metrics", "").text();
    metrics.lines().find_map(|line| line.strip_prefix("wharf_tasks_relayed_total ")?.parse().ok()).unwrap()
}

fn await_relays(daemon: &Daemon) {
    let before = relayed(daemon);
    until("tasks are relayed", || relayed(daemon) > before + 2);
}

fn most_at_once(spans: impl Iterator<Item = (Timestamp, Timestamp)>) -> i32 {
    let mut steps: Vec<_> = spans.flat_map(|(from, to)| [(from, 1), (to, -1)]).collect();
    steps.sort();
    steps.into_iter().scan(0, |held, (_, step)| Some(std::mem::replace(held, *held + step) + step)).max().unwrap()
}

#[test]
fn each_task_has_its_own_result_and_output_and_a_long_one_holds_up_no_other() {
    with_each_back_end(|builder| {
        let daemon = builder.setting("cpu", 3).start();
        let script = format!(
            "{NOTE}; echo out $WHARF_INDEX
             [ $WHARF_INDEX != 150 ] || until [ -e go ]; do sleep 0.05; done
             exit $((WHARF_INDEX % 23 ? 0 : 3))"
        );
        let flow = Flow::start(&daemon, "", &script);
        until("those after the long one have run", || runs(&daemon).range(150..400).count() == 250);
        assert_eq!(flow.task(&daemon, 150).state, AllocationState::Active);
        daemon.write("go", "");
        let (tasks, runs) = (flow.settle(&daemon), runs(&daemon));
        assert_eq!(tasks.len(), runs.len());
        for task in &tasks {
            let index = task.index.unwrap();
            let code = if index % 23 == 0 { 3 } else { 0 };
            assert_eq!((runs[&index], task.outcome.as_ref().unwrap().exit_code), (1, Some(code)), "{task:?}");
        }
        for task in tasks.iter().step_by(41) {
            assert_eq!(daemon.wharf(["logs", &task.id.to_string()]).ok(), format!("out {}\n", task.index.unwrap()));
        }
        assert!(most_at_once(tasks.iter().map(|task| (task.granted_at.unwrap(), task.ended_at.unwrap()))) <= 3);
    });
}

#[test]
fn one_at_a_time_keeps_its_order_and_other_work_gets_the_next_slot() {
    let daemon = Daemon::builder().setting("cpu", 1).start();
    Flow::start(&daemon, "%1", NOTE);
    for round in 0..5 {
        let mark = 1_000_000 + round;
        let urgent = daemon.submit_script(&["--priority", "1"], &format!("echo {mark} >> ledger"));
        let seen = ledger(&daemon).len();
        assert!(daemon.outcome(&urgent).succeeded());
        let place = ledger(&daemon).iter().position(|line| *line == mark).unwrap();
        assert!(place <= seen + 1, "{} tasks went before it", place - seen);
        await_relays(&daemon);
    }
    let tasks: Vec<u64> = ledger(&daemon).into_iter().filter(|line| *line < 1_000_000).collect();
    assert!(tasks.iter().copied().eq(0..tasks.len() as u64), "{tasks:?}");
}

#[test]
fn separate_requests_run_in_order_each_with_its_own_command_and_environment() {
    let daemon = Daemon::builder().setting("cpu", 1).start();
    let request = |number: u64| {
        let (script, env) = (format!("echo {number} $GROUP >> ledger"), json!({"GROUP": (number / 25).to_string()}));
        let container = json!({"command": ["sh", "-c", script], "cwd": daemon.dir(), "env": env});
        let resources = json!({"memory": if number % 40 == 39 { "64M" } else { "128M" }});
        serde_json::from_value(json!({"resources": resources, "containers": [container]})).unwrap()
    };
    let wanted = |number: &u64| number % 31 != 30;
    let expected: String = (0..150).filter(wanted).map(|number| format!("{number} {}\n", number / 25)).collect();
    until("requests are relayed", || {
        daemon.write("ledger", "");
        let (client, holder) = (daemon.client(), daemon.submit_script(&[], "exec sleep 999"));
        let ids: Vec<_> = (0..150).map(|number| client.allocate(&request(number)).unwrap().id).collect();
        (0..150)
            .filter(|number| !wanted(number))
            .for_each(|number| _ = client.allocation(ids[number as usize]).stop(None).unwrap());
        client.allocation(holder).stop(None).unwrap();
        for (number, id) in (0..).zip(ids) {
            assert_eq!(daemon.outcome(&id.to_string()).succeeded(), wanted(&number));
        }
        assert_eq!(daemon.read("ledger"), expected);
        relayed(&daemon) > 20
    });
}

#[test]
fn nothing_starts_after_a_stop_and_what_started_before_it_is_recorded() {
    let daemon = Daemon::builder().setting("cpu", 2).start();
    for _ in 0..5 {
        let flow = Flow::start(&daemon, "", NOTE);
        daemon.client().application(&flow.application).stop(None).unwrap();
        let seen = ledger(&daemon).len();
        daemon.wharf(["wait", &flow.application]);
        let (runs, counts) = (runs(&daemon), daemon.client().application(&flow.application).get().unwrap().counts);
        assert!(runs.len() <= seen + 2 && runs.len() as u64 >= counts.succeeded, "{seen}, {}, {counts:?}", runs.len());
        assert_eq!(counts.succeeded + counts.stopped, counts.total);
        for (index, count) in runs.into_iter().rev().take(100) {
            let task = flow.task(&daemon, index);
            assert!(count == 1 && task.containers[0].started_at.is_some(), "{count} runs of {task:?}");
        }
    }
}

#[test]
fn a_task_that_is_stopped_just_before_its_turn_either_never_runs_or_is_known_to_have() {
    let daemon = Daemon::builder().setting("cpu", 2).start();
    let flow = Flow::start(&daemon, "", NOTE);
    let mut stopped = Vec::new();
    for ahead in (0..40).step_by(2) {
        stopped.push(ledger(&daemon).into_iter().max().unwrap() + ahead);
        daemon.client().allocation(flow.first + stopped.last().unwrap()).stop(None).unwrap();
        await_relays(&daemon);
    }
    let (tasks, runs) = (flow.settle(&daemon), runs(&daemon));
    for task in tasks {
        let (index, outcome) = (task.index.unwrap(), task.outcome.as_ref().unwrap());
        let count = runs.get(&index).copied().unwrap_or(0);
        let started = usize::from(task.containers[0].started_at.is_some());
        let right = if outcome.succeeded() { count == 1 } else { stopped.contains(&index) && count <= started };
        assert!(right, "{count} runs of {task:?}");
    }
}

/// `CHAOS_KILLS` sets the number of rounds.
#[test]
fn every_task_runs_once_whatever_is_killed() {
    with_each_back_end(|builder| {
        let rounds = std::env::var("CHAOS_KILLS").map_or(16, |text| text.parse().unwrap());
        let mut daemon = builder.flags(["--faults"]).setting("cpu", 2).start();
        let flow = Flow::start(&daemon, "", NOTE);
        let (mut random, mut keepers_killed) = (Rng::with_seed(1), 0);
        for round in 0..rounds {
            await_relays(&daemon);
            thread::sleep(Duration::from_micros(random.u64(..10_000)));
            match round % 5 {
                0 => daemon.kill_and_restart(),
                1 => daemon.restart(),
                2 => daemon.fault(json!({"fault": "panic", "actor": "queue"})),
                3 => {
                    let step = random.choice([Step::StartSent, Step::Exited, Step::Freed, Step::Committed]);
                    let crash = serde_json::from_value(json!({"fault": "crash", "step": step})).unwrap();
                    _ = daemon.client().with_patience(Duration::ZERO).inject(&crash);
                    within(Duration::from_millis(200), || !daemon.is_running());
                    daemon.kill_and_restart();
                }
                _ => {
                    // A keeper's child has its name too, until it has become the command.
                    let is_keeper = |pid: &u32| parent_of(*pid).is_some_and(|parent| is_named(parent, "wharf-zygote"));
                    for keeper in daemon.helpers("wharf-keeper").into_iter().filter(is_keeper) {
                        send_signal(keeper, Signal::SIGKILL);
                        keepers_killed += 1;
                    }
                }
            }
        }
        let (tasks, runs) = (flow.settle(&daemon), runs(&daemon));
        let mut lost = 0;
        for task in &tasks {
            let (count, outcome) = (runs.get(&task.index.unwrap()).copied(), task.outcome.as_ref().unwrap());
            lost += usize::from(outcome.reason == Reason::Lost);
            let right =
                if outcome.reason == Reason::Lost { count <= Some(1) } else { outcome.succeeded() && count == Some(1) };
            assert!(right, "{count:?} runs of {task:?}");
        }
        assert!(lost <= keepers_killed, "{lost} tasks were lost with {keepers_killed} keepers");
        assert!(runs.keys().all(|index| tasks.binary_search_by_key(&Some(*index), |task| task.index).is_ok()));
    });
}
