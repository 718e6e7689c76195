//! Unmodified Spark and MapReduce, from HDFS, with `yarn logs` during and after each job.

use std::fs;

use serde_json::{Value, json};

use crate::cluster::{self, Cluster, Job, Kind, Node, Options, SparkMode, Words, as_list, wait_until};

/// Neither node can hold a whole job, so both take part.
const SMALL: &str = "-Dyarn.nodemanager.resource.memory-mb=2048";

fn run_on(kinds: [Kind; 2], start: for<'a> fn(&'a Words) -> Job<'a>) {
    cluster::run(Options { hdfs: true, ..Options::default() }, |cluster| {
        let nodes = kinds.map(|kind| cluster.start_node(kind, &[SMALL]));
        let words = cluster.words();
        let mut job = start(&words);
        job.wait_until_held();
        let application = cluster.applications()[0]["id"].as_str().unwrap().to_owned();
        check_logs(cluster, &nodes, &application, "LOCAL");
        job.finish();

        wait_until("the nodes to report the logs as aggregated", || {
            let status = cluster.applications()[0]["logAggregationStatus"].clone();
            assert!(status != "FAILED" && status != "TIME_OUT", "aggregation ended as {status}");
            status == "SUCCEEDED"
        });
        check_logs(cluster, &nodes, &application, "AGGREGATED");
        wait_until("the application's directories to go", || nodes.iter().all(is_tidy));
    });
}

fn check_logs(cluster: &Cluster, nodes: &[Node], application: &str, origin: &str) {
    let logs = cluster.yarn_logs(&["-applicationId", application]);
    assert!(logs.status.success(), "{}", logs.stderr);
    // The launch script in the logs holds these words too, but not as a line.
    assert!(logs.stdout.lines().any(|line| line == Job::HELD), "no task's output is in:\n{}", logs.stdout);
    let lines: Vec<&str> = logs.stdout.lines().collect();
    for node in nodes {
        let is_heading = |pair: &[&str]| {
            pair[0].contains(&format!(" on {}", node.host)) && pair[1] == format!("LogAggregationType: {origin}")
        };
        assert!(lines.windows(2).any(is_heading), "no {origin} logs of {}:\n{}", node.host, logs.stderr);
    }
}

fn is_tidy(node: &Node) -> bool {
    let children = |path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    let mut users = children(node.root.join("local/usercache"));
    children(node.root.join("logs")).count() == 0 && users.all(|user| children(user.join("appcache")).count() == 0)
}

#[test]
fn spark_in_client_mode_runs_on_two_wharf_nodes() {
    run_on([Kind::Wharf; 2], |words| words.spark("counts", SparkMode::Client, &[]));
}

#[test]
fn spark_in_cluster_mode_runs_on_two_wharf_nodes() {
    run_on([Kind::Wharf; 2], |words| words.spark("counts", SparkMode::Cluster, &[]));
}

#[test]
fn mapreduce_runs_on_two_wharf_nodes() {
    run_on([Kind::Wharf; 2], |words| words.mapreduce("counts"));
}

#[test]
fn spark_in_client_mode_runs_beside_a_stock_node() {
    run_on([Kind::Wharf, Kind::Stock], |words| words.spark("counts", SparkMode::Client, &[]));
}

#[test]
fn spark_in_cluster_mode_runs_beside_a_stock_node() {
    run_on([Kind::Wharf, Kind::Stock], |words| words.spark("counts", SparkMode::Cluster, &[]));
}

#[test]
fn mapreduce_runs_beside_a_stock_node() {
    run_on([Kind::Wharf, Kind::Stock], |words| words.mapreduce("counts"));
}

#[test]
fn spark_marked_long_lived_runs_nothing_on_a_transient_node() {
    cluster::run(Options { hdfs: true, scheduler_defaults: true, ..Options::default() }, |cluster| {
        let transient = cluster.start_node(Kind::Wharf, &["--transient"]);
        let ended_there = || {
            let listed = cluster.spawn("ps", &mut transient.wharf(&["ps", "-a", "--json"])).succeed().stdout;
            let mut all = as_list(&serde_json::from_str::<Value>(&listed).unwrap()["allocations"]);
            all.retain(|allocation| allocation["state"] == "released");
            all
        };
        let is_master = |allocation: &Value| allocation["id"].as_str().unwrap().ends_with("_000001");
        let options = [
            "--conf=spark.yarn.appMasterEnv.WHARF_LONG_LIVED=1",
            "--conf=spark.executorEnv.WHARF_LONG_LIVED=1",
            // The default. With 1, the ResourceManager gives up even after an end that costs no attempt.
            "--conf=spark.yarn.maxAppAttempts=2",
        ];
        let words = cluster.words();
        let mut job = words.spark("counts", SparkMode::Cluster, &options);
        let mut wait_for_hand_backs = |of_master: bool, count: usize| {
            wait_until("containers to be handed back", || {
                job.process.assert_running();
                ended_there().iter().filter(|allocation| is_master(allocation) == of_master).count() >= count
            });
        };

        // The stable nodes join late, so that the transient one is offered the master, and then the executors.
        wait_for_hand_backs(true, 2);
        let _for_the_master = cluster.start_node(Kind::Wharf, &["-Dyarn.nodemanager.resource.memory-mb=1024"]);
        wait_for_hand_backs(false, 2);
        let _for_the_executors = cluster.start_node(Kind::Wharf, &[SMALL]);
        job.finish();

        for allocation in ended_there() {
            assert!(allocation["outcome"]["message"].to_string().contains("this node is transient"), "{allocation}");
            assert_eq!(allocation["containers"][0]["command"], json!([]), "{allocation}");
        }
        assert_eq!(fs::read_dir(transient.root.join("local/usercache")).unwrap().count(), 0);
    });
}
