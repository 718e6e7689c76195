//! Mixed work under random kills of the daemon, keepers and actors. The judge is outside Wharf: a file
//! that every command appends to, the process table and the cgroup tree.
//!
//! `CHAOS_KILLS` sets how often the daemon is killed, and `CHAOS_SEED` the choices.

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use wharfd::{
    client::Client,
    model::{
        Allocation, ApplicationId, Container, Isolation, ListQuery, Reason, Selection, ShownApplicationId, Step,
        Timestamp, Until,
    },
};

use crate::support::{
    Daemon, cgroup_roots_of, is_named, parent_of, processes_of, send_signal, until, with_each_back_end, within,
};

/// Its arguments are a key, how long to sleep and the code to exit with. It leaves a child behind.
const COMMAND: &str = r#"echo "$0.${WHARF_INDEX:-0} $PPID" >> ledger; setsid sleep 999 & sleep $1; exit $2"#;
const SUBMITTERS: u64 = 3;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Something that the daemon acknowledged.
struct Promise {
    key: String,
    application: ShownApplicationId,
    code: i32,
    tasks: usize,
    stopped: bool,
}

/// Refusals for an unhealthy node store nothing, so the request is simply made again.
fn insist<T>(request: impl Fn() -> Result<T, wharfd::client::Error>) -> T {
    until("the request is taken", || match request() {
        Err(error) if error.code() == Some(wharfd::model::Code::Unhealthy) => None,
        answer => Some(answer.unwrap()),
    })
}

fn submit_one(client: &Client, cwd: &str, key: String, random: &mut Rng) -> Promise {
    let (code, kind) = (*random.choice(&[0, 0, 1, 42]).unwrap(), random.u8(..8));
    let seconds = if kind == 5 { 999.0 } else { f64::from(random.u8(..15)) / 100.0 };
    let mut container =
        json!({"command": ["sh", "-c", COMMAND, key, seconds.to_string(), code.to_string()], "cwd": cwd});
    if kind == 1 {
        container.as_object_mut().unwrap().extend(
            serde_json::from_value::<serde_json::Map<_, _>>(
                json!({"restart": "on-failure", "restart_limit": 2, "restart_backoff": "10ms"}),
            )
            .unwrap(),
        );
    }
    let mut request = json!({"resources": {"cpu": 1, "memory": "256M"}, "containers": [&container], "tags": [key]});
    let mut promise =
        Promise { key, application: ShownApplicationId::Own(ApplicationId(0)), code, tasks: 1, stopped: kind == 5 };
    match kind {
        2 | 3 => {
            promise.tasks = random.usize(2..12);
            request["array"] = format!("1-{}", promise.tasks).into();
            request["class"] = if kind == 3 { "opportunistic" } else { "guaranteed" }.into();
            let application = parse(json!({"allocations": [request]}));
            promise.application = insist(|| client.submit(&application)).id;
            if kind == 2 {
                client.application(promise.application).wait(Until::Finished).unwrap();
            }
            return promise;
        }
        4 => request["resources"]["memory"] = "1G".into(),
        6 => (request["reusable"], request["containers"]) = (true.into(), json!([{}])),
        _ => {}
    }
    let request = parse(request);
    let allocation = insist(|| client.allocate(&request));
    let handle = client.allocation(allocation.id);
    if kind == 6 {
        let name = handle.start(&parse(container)).unwrap().name;
        handle.container(name).wait(Until::Finished).unwrap();
    }
    if let 5 | 6 = kind {
        handle.wait(Until::Ready).unwrap();
        handle.stop(None).unwrap();
    }
    handle.wait(Until::Finished).unwrap();
    Promise { application: ShownApplicationId::Own(allocation.application), ..promise }
}

fn parse<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// Kills one of the daemon's keepers or actors, or nothing. Says which keeper, and when.
fn strike(daemon: &Daemon, random: &mut Rng) -> Option<(u32, Timestamp)> {
    match random.u8(..8) {
        0 => {
            // A keeper's child has its name too, until it has become the command.
            let named = daemon.helpers("wharf-keeper");
            let is_child = |pid: &u32| {
                parent_of(*pid)
                    .is_none_or(|parent| is_named(parent, "wharf-keeper") || is_named(parent, "wharf-reaper"))
            };
            let keeper = random.choice(named.into_iter().filter(|pid| !is_child(pid)).collect::<Vec<_>>())?;
            let at = SystemTime::now().into();
            send_signal(keeper, Signal::SIGKILL);
            return Some((keeper, at));
        }
        1..=4 => {
            let actor = random.choice(daemon.client().actors().ok()?)?;
            let fault = random.choice(["panic", "panic", "stop", "hang"])?;
            daemon.http("POST /v1/faults", json!({"actor": actor.name, "fault": fault}).to_string());
        }
        _ => {}
    }
    None
}

struct Killed {
    keepers: Vec<(u32, Timestamp)>,
    polling: bool,
}

/// Holds one container against the lines that its command wrote, each the pid of its parent.
fn judge(promise: &Promise, allocation: &Allocation, container: &Container, parents: &[u32], killed: &Killed) {
    let case = format!("{} wrote {parents:?}, and Wharf says {allocation:#?}", promise.key);
    let outcome = container.outcome.as_ref().expect(&case);
    // A keeper killed a moment before may have been given the run before its death was noticed.
    let from = Timestamp(allocation.submitted_at.0 - 2_000_000);
    let keeper_died = killed.keepers.iter().any(|(_, at)| (from..=allocation.ended_at.unwrap()).contains(at));
    let attempts = (1 + container.restarts + allocation.requeues) as usize;
    match outcome.reason {
        Reason::Exited => assert!(outcome.exit_code == Some(promise.code) && !parents.is_empty(), "{case}"),
        Reason::Stopped => assert!(promise.stopped, "{case}"),
        Reason::Lost => {
            let own_keeper_died =
                parents.last().is_some_and(|parent| killed.keepers.iter().any(|(keeper, _)| keeper == parent));
            // One whose keeper died before its shell began has been handed to an ancestor of this test.
            let mut ancestors = std::iter::successors(Some(std::process::id()), |pid| parent_of(*pid));
            let orphaned = ancestors.any(|pid| parents.last() == Some(&pid));
            // Polling puts a reaper between a command and its keeper.
            let unseen = parents.len() < attempts || orphaned || killed.polling;
            assert!(own_keeper_died || (unseen && keeper_died), "lost for no cause: {case}");
        }
        _ => panic!("{case}"),
    }
    // An attempt that is ended from outside may not have come as far as its line.
    let cut_short = allocation.requeues as usize + usize::from(promise.stopped);
    let least = if keeper_died { 0 } else { attempts - cut_short };
    assert!((least..=attempts).contains(&parents.len()), "{case}");
}

#[test]
fn every_acknowledged_command_runs_exactly_once_whatever_is_killed() {
    with_each_back_end(|builder| {
        let (kills, seed) = (setting("CHAOS_KILLS", 15), setting("CHAOS_SEED", 1));
        println!("CHAOS_SEED={seed}");
        let mut daemon = builder.flags(["--faults"]).setting("mem", "2G").setting("max_history", 10_000_000).start();
        let first = daemon.start_tree(&[]);
        let (cgroups, isolation) = (cgroup_roots_of(first.main), daemon.node().isolation);
        daemon.wharf(["stop", &first.id]).ok();

        let (mut random, mut killed, done) = (Rng::with_seed(seed), Vec::new(), AtomicBool::new(false));
        let (client, cwd) = (daemon.client(), daemon.dir().display().to_string());
        let promises: Vec<Promise> = thread::scope(|scope| {
            let submitter = |number: u64| {
                let (mut random, client, cwd, done) = (Rng::with_seed(seed << 8 | number), &client, &cwd, &done);
                let keys =
                    (0..kills * 50).take_while(|_| !done.load(Relaxed)).map(move |count| format!("k{number}-{count}"));
                scope.spawn(move || keys.map(|key| submit_one(client, cwd, key, &mut random)).collect::<Vec<_>>())
            };
            let submitters: Vec<_> = (0..SUBMITTERS).map(submitter).collect();
            for _ in 0..kills {
                for _ in 0..2 {
                    thread::sleep(Duration::from_millis(random.u64(..80)));
                    killed.extend(strike(&daemon, &mut random));
                }
                if random.bool() {
                    // It may strike before it is answered.
                    let crash = parse(json!({"fault": "crash", "step": random.choice(Step::ALL)}));
                    _ = client.clone().with_patience(Duration::ZERO).inject(&crash);
                    within(Duration::from_millis(200), || !daemon.is_running());
                }
                daemon.kill();
                thread::sleep(Duration::from_millis(random.u64(..30)));
                daemon.start_again();
            }
            done.store(true, Relaxed);
            submitters.into_iter().flat_map(|submitter| submitter.join().unwrap()).collect()
        });

        promises.iter().for_each(|promise| _ = client.application(promise.application).wait(Until::Finished).unwrap());
        let killed = Killed { keepers: killed, polling: isolation == Isolation::Polling };
        let mut lines: HashMap<String, Vec<u32>> = HashMap::new();
        for (key, parent) in daemon.read("ledger").lines().filter_map(|line| line.split_once(' ')) {
            lines.entry(key.into()).or_default().push(parent.parse().unwrap());
        }
        let mut tally: BTreeMap<&str, u32> = BTreeMap::new();
        for promise in &promises {
            let query = ListQuery {
                state: Selection::All,
                application: promise.application.to_string().parse().ok(),
                ..Default::default()
            };
            let members = client.allocations(&query).unwrap().allocations;
            assert_eq!(members.len(), promise.tasks, "{}", promise.key);
            for allocation in &members {
                let container = allocation.containers.last().unwrap();
                let parents =
                    lines.remove(&format!("{}.{}", promise.key, allocation.index.unwrap_or(0))).unwrap_or_default();
                judge(promise, allocation, container, &parents, &killed);
                *tally.entry(container.outcome.as_ref().unwrap().reason.as_str()).or_default() += 1;
                *tally.entry("restarts").or_default() += container.restarts;
                *tally.entry("requeues").or_default() += allocation.requeues;
            }
        }
        println!("{isolation}: {kills} daemon kills, {} keeper kills: {tally:?}", killed.keepers.len());
        assert!(lines.is_empty(), "commands ran that nobody was promised: {lines:?}");
        let node = daemon.node();
        assert_eq!((node.allocated, node.queue.length, node.warnings), (Default::default(), 0, Vec::new()));
        daemon.wharf(["shutdown"]).ok();
        until("no process is left", || processes_of(&daemon.state_dir()).is_empty());
        assert!(!cgroups.iter().any(|root| root.exists()), "{cgroups:?}");
    });
}
