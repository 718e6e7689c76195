//! Work outlasts the daemon, the ResourceManager and its keys, but not its node.

use std::{fs, path::Path, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use crate::cluster::{self, Cluster, Container, Kind, Master, Node, Options, SparkMode, wait_for, wait_until};

fn wait_for_the_job(node: &Node) {
    wait_until("the master and both executors to be known", || node.report()["numContainers"] == 3);
}

/// Runs Spark with `disturb` in the middle of its first stage. The same executors must see it through.
fn spark_outlasts(options: Options, disturb: impl FnOnce(&Cluster, &mut Node)) {
    cluster::run(Options { hdfs: true, ..options }, |cluster| {
        let mut node = cluster.start_node(Kind::Wharf, &[]);
        let words = cluster.words();
        let mut job = words.spark("counts", SparkMode::Client, &[]);
        job.wait_until_held();
        let id = node.report()["id"].clone();
        disturb(cluster, &mut node);
        wait_for_the_job(&node);
        assert_eq!(node.report()["id"], id);
        let log = job.finish();
        assert!(!log.contains("Lost executor"), "{log}");
        let all = cluster.spawn("ps", &mut node.wharf(&["ps", "-a", "--json"])).succeed().stdout;
        let all: serde_json::Value = serde_json::from_str(&all).unwrap();
        assert_eq!(all["allocations"].as_array().unwrap().len(), 3, "a container was replaced: {all}");
        wait_until("the application to succeed", || cluster.applications()[0]["finalStatus"] == "SUCCEEDED");
    });
}

#[test]
fn spark_outlasts_a_killed_daemon_a_restarted_resourcemanager_and_a_failover() {
    // The node's RPC port is left to the system.
    spark_outlasts(Options { high_availability: true, ..Options::default() }, |cluster, node| {
        node.daemon().kill();
        node.start();
        wait_for_the_job(node);
        cluster.restart_resourcemanager();
        wait_for_the_job(node);
        cluster.fail_over();
    });
}

#[test]
fn spark_outlasts_a_key_roll_and_new_work_starts_under_the_new_keys() {
    spark_outlasts(Options { quick_key_roll: true, ..Options::default() }, |cluster, _| {
        let mut master = cluster.master();
        let other = cluster.start_node(Kind::Wharf, &["-Dyarn.nodemanager.resource.memory-mb=128"]);
        // One activation for each of the two kinds of key.
        let activations = || cluster.resourcemanager_log().matches("Activating next master key").count() / 2;
        let before = activations();
        wait_until("new keys to come into use", || activations() > before);
        let container = master.grants(&other, 1, 64).remove(0);
        master.start(&container, "exit 7");
        assert_eq!(master.completed(&container)["exit"], 7);
        master.finish();
    });
}

/// Starts a container with a child that has left its session, and gives the ids of both processes.
pub fn start_tree(cluster: &Cluster, master: &mut Master, node: &Node) -> (Container, Vec<String>) {
    let container = master.grants(node, 1, 64).remove(0);
    let file = cluster.root.join("shared").join(&container.id);
    master.start(&container, &format!(r"setsid sleep 600 & echo \$! \$\$ >{}; exec sleep 600", file.display()));
    let pids = wait_for("the tree", || fs::read_to_string(&file).ok().filter(|text| text.ends_with('\n')));
    (container, pids.split_whitespace().map(String::from).collect())
}

pub fn alive(pids: &[String]) -> usize {
    pids.iter().filter(|pid| Path::new("/proc").join(pid).exists()).count()
}

fn quick_expiry() -> Options {
    let expiry = ("yarn.nm.liveness-monitor.expiry-interval-ms", "10000".into());
    Options { settings: vec![expiry], ..Options::default() }
}

#[test]
fn a_node_that_never_comes_back_leaves_no_process() {
    cluster::run(quick_expiry(), |cluster| {
        let mut master = cluster.master();
        let mut node = cluster.start_node(Kind::Wharf, &[]);
        let (container, pids) = start_tree(cluster, &mut master, &node);
        wait_until("the container to be known", || node.report()["numContainers"] == 1);
        node.daemon().kill();
        assert_eq!(alive(&pids), 2);
        assert_eq!(master.completed(&container)["exit"], -100);
        let program = cluster::wharf_binary().canonicalize().unwrap();
        let is_wharf = |entry: &fs::DirEntry| fs::read_link(entry.path().join("exe")).is_ok_and(|exe| exe == program);
        wait_until("the work and its keeper to go", || {
            alive(&pids) == 0 && !fs::read_dir("/proc").unwrap().flatten().any(|entry| is_wharf(&entry))
        });
    });
}

#[test]
fn work_that_the_resourcemanager_gave_up_on_is_ended_when_the_node_returns() {
    cluster::run(quick_expiry(), |cluster| {
        let mut master = cluster.master();
        let mut node = cluster.start_node(Kind::Wharf, &[]);
        let (container, pids) = start_tree(cluster, &mut master, &node);
        cluster.spawn("hold", &mut node.wharf(&["shutdown", "--hold"])).succeed();
        node.daemon().succeed();
        assert_eq!(master.completed(&container)["exit"], -100);
        std::thread::sleep(Duration::from_secs(3));
        assert_eq!(alive(&pids), 2, "held work has no leak grace");
        node.start();
        wait_until("the work to go", || alive(&pids) == 0);
    });
}

#[test]
fn an_exit_while_the_daemon_is_away_is_reported_and_its_token_stays_spent() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let mut node = cluster.start_node(Kind::Wharf, &[]);
        let (container, pids) = start_tree(cluster, &mut master, &node);
        kill(Pid::from_raw(node.daemon().pid() as i32), Signal::SIGTERM).unwrap();
        node.daemon().succeed();
        assert_eq!(node.report()["state"], "RUNNING", "SIGTERM must not unregister");
        kill(Pid::from_raw(pids[1].parse().unwrap()), Signal::SIGUSR1).unwrap();
        wait_until("the tree to go", || alive(&pids) == 0);
        node.start();
        assert_eq!(master.completed(&container)["exit"], 128 + Signal::SIGUSR1 as i32);

        wait_until("the node to forget it", || master.on(&container, "status", json!({})).is_err());
        node.daemon().kill();
        node.start();
        let replay = master.on(&container, "start", json!({"commands": ["true"]})).unwrap_err();
        assert!(replay.message.contains("already"), "{replay:?}");
        master.on(&container, "stop", json!({})).unwrap();
    });
}

#[test]
fn work_ends_when_its_resourcemanager_stays_away_or_forgets_it_or_the_daemon_returns_without_yarn() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let impatient = cluster.start_node(Kind::Wharf, &["-Dyarn.resourcemanager.connect.max-wait.ms=1"]);
        let patient = cluster.start_node(Kind::Wharf, &[]);
        let mut changed = cluster.start_node(Kind::Wharf, &["-Dyarn.nm.liveness-monitor.expiry-interval-ms=10000"]);
        let trees = [&impatient, &patient, &changed].map(|node| start_tree(cluster, &mut master, node));
        changed.daemon().kill();
        let mut plain = cluster.spawn("plain", &mut changed.wharf(&["daemon"]));
        plain.wait_for_log("unless the daemon is started with --yarn");
        assert_eq!(alive(&trees[2].1), 2);
        // It has no recovery.
        cluster.restart_resourcemanager();

        let reasons =
            [(&impatient, "out of reach"), (&patient, "the end of its application"), (&changed, "without --yarn")];
        for ((node, reason), (container, pids)) in reasons.into_iter().zip(trees) {
            wait_until("the work to go", || alive(&pids) == 0);
            let shown = cluster.spawn("show", &mut node.wharf(&["show", &container.id])).succeed().stdout;
            assert!(shown.contains(reason), "{shown}");
        }
        wait_until("the nodes to join again", || {
            [&impatient, &patient].iter().all(|node| node.report()["state"] == "RUNNING")
        });
        cluster.spawn("shutdown", &mut changed.wharf(&["shutdown"])).succeed();
        plain.succeed();
    });
}
