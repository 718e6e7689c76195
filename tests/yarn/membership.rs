//! How a node joins the cluster, what it says of itself, and how it leaves or is shut out.

use std::fs;

use serde_json::{Value, json};

use crate::{
    cluster::{self, Cluster, Kind, Master, Node, Options, wait_until},
    recovery::{alive, start_tree},
};

fn attributes(master: &mut Master, node: &Node) -> Value {
    master.call("attributes", json!({})).unwrap()[&node.host].take()
}

fn wharf(cluster: &Cluster, node: &Node, arguments: &[&str]) -> String {
    cluster.spawn("wharf", &mut node.wharf(arguments)).succeed().stdout
}

#[test]
fn a_drain_shrinks_the_node_and_leaves_when_its_work_has_ended_unless_it_is_undone() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let node = cluster.start_node(Kind::Wharf, &[]);
        let is_shown_as = |master: &mut Master, draining: bool, memory_mb: u32| {
            let expected = json!({
                "nm.yarn.io/wharf": env!("CARGO_PKG_VERSION"),
                "nm.yarn.io/transient": "false",
                "nm.yarn.io/draining": draining.to_string(),
            });
            let report = node.report();
            report["state"] == "RUNNING"
                && report["totalResource"]["memory"] == memory_mb
                && attributes(master, &node) == expected
        };
        assert!(is_shown_as(&mut master, false, 4096), "{}", attributes(&mut master, &node));
        let late = master.grants(&node, 1, 64).remove(0);
        let (container, pids) = start_tree(cluster, &mut master, &node);
        wharf(cluster, &node, &["drain"]);
        wait_until("the node to shrink", || is_shown_as(&mut master, true, 64));
        wharf(cluster, &node, &["drain", "--undo"]);
        wait_until("the node to grow", || is_shown_as(&mut master, false, 4096));

        let mut drain = cluster.spawn("drain", &mut node.wharf(&["drain", "--wait"]));
        wait_until("the node to shrink again", || is_shown_as(&mut master, true, 64));
        assert_eq!(alive(&pids), 2);
        // This one is still being handed back when the last real work ends.
        master.start(&late, "true");
        master.on(&container, "stop", json!({})).unwrap();
        assert_eq!(master.completed(&container)["exit"], -105);
        let handed_back = master.completed(&late);
        assert_eq!(handed_back["exit"], -100);
        assert!(handed_back["diagnostics"].as_str().unwrap().contains("draining"), "{handed_back}");
        wait_until("the node to leave", || node.report()["state"] == "SHUTDOWN");
        drain.succeed();
        assert_eq!(attributes(&mut master, &node), json!({"nm.yarn.io/transient": "false"}), "stock may come next");

        wharf(cluster, &node, &["drain", "--undo"]);
        wait_until("the node to join again", || is_shown_as(&mut master, false, 4096));
        assert_runs_work(&mut master, &node);
    });
}

fn assert_runs_work(master: &mut Master, node: &Node) {
    let container = master.grants(node, 1, 64).remove(0);
    master.start(&container, "exit 7");
    assert_eq!(master.completed(&container)["exit"], 7);
}

#[test]
fn an_unhealthy_script_aborts_the_work_and_a_full_shutdown_unregisters() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let verdict = cluster.root.join("verdict");
        let checker = "-Dyarn.nodemanager.health-checker";
        let flags =
            [".script.path=/bin/cat".into(), format!(".script.opts={}", verdict.display()), ".interval-ms=200".into()];
        let flags = flags.map(|flag| format!("{checker}{flag}"));
        let mut node = cluster.start_node(Kind::Wharf, &flags.each_ref().map(String::as_str));
        let (container, pids) = start_tree(cluster, &mut master, &node);
        fs::write(&verdict, "ERROR the fan has stopped\n").unwrap();
        wait_until("the report", || node.report()["healthReport"] == "ERROR the fan has stopped");
        assert_eq!(master.completed(&container)["exit"], -100);
        wait_until("the work to go", || alive(&pids) == 0);

        fs::write(&verdict, "").unwrap();
        wait_until("the node to be well", || node.report()["state"] == "RUNNING");
        let (container, pids) = start_tree(cluster, &mut master, &node);
        cluster.spawn("shutdown", &mut node.wharf(&["shutdown", "--stop-all"])).succeed();
        node.daemon().succeed();
        assert_eq!((alive(&pids), &master.completed(&container)["exit"]), (0, &json!(-100)));
        wait_until("the node to leave", || node.report()["state"] == "SHUTDOWN");
    });
}

/// The ResourceManager runs in the cluster's directory.
const EXCLUDED: &str = "excluded";

fn exclude(cluster: &Cluster, hosts: &str, manner: &[&str]) {
    fs::write(cluster.root.join(EXCLUDED), hosts).unwrap();
    cluster.rmadmin(&[&["-refreshNodes"], manner].concat());
}

#[test]
fn a_node_that_is_shut_out_ends_its_work_says_why_and_joins_again_when_it_may() {
    let settings = vec![("yarn.resourcemanager.nodes.exclude-path", EXCLUDED.into())];
    cluster::run(Options { settings, ..Options::default() }, |cluster| {
        let mut master = cluster.master();
        let node = cluster.start_node(Kind::Wharf, &[]);
        let (container, pids) = start_tree(cluster, &mut master, &node);
        exclude(cluster, &node.host, &[]);
        assert_eq!(master.completed(&container)["exit"], -100);
        wait_until("the work to go", || alive(&pids) == 0);
        assert!(wharf(cluster, &node, &["node"]).contains("has shut this node out"));

        exclude(cluster, "", &[]);
        wait_until("the node to join again", || node.report()["state"] == "RUNNING");
        let (container, pids) = start_tree(cluster, &mut master, &node);
        assert!(!wharf(cluster, &node, &["node"]).contains("has shut this node out"));

        exclude(cluster, &node.host, &["-graceful", "600", "-server"]);
        wait_until("the decommission to begin", || node.report()["state"] == "DECOMMISSIONING");
        wait_until("the node to be shrunk", || node.report()["totalResource"]["memory"] == 64);
        assert_eq!(alive(&pids), 2);
        master.on(&container, "stop", json!({})).unwrap();
        assert_eq!(master.completed(&container)["exit"], -105);
        master.finish();
        wait_until("the decommission to end", || node.report()["state"] == "DECOMMISSIONED");
        wait_until("the node to say so", || wharf(cluster, &node, &["node"]).contains("has shut this node out"));
    });
}

#[test]
fn a_node_reports_its_partition_and_attributes_and_one_that_cannot_serve_exits_with_the_reason() {
    let settings = [
        ("yarn.node-labels.enabled", "true"),
        ("yarn.node-labels.configuration-type", "distributed"),
        ("yarn.node-labels.fs-store.root-dir", "file://${hadoop.tmp.dir}/labels"),
    ];
    let settings = settings.map(|(key, value)| (key, value.into())).into();
    cluster::run(Options { settings, ..Options::default() }, |cluster| {
        cluster.rmadmin(&["-addToClusterNodeLabels", "quick"]);
        let flags = [
            "-Dyarn.nodemanager.node-labels.provider=config",
            "-Dyarn.nodemanager.node-labels.provider.configured-node-partition=quick",
            "-Dyarn.nodemanager.node-attributes.provider=config",
            "-Dyarn.nodemanager.node-attributes.provider.configured-node-attributes=os,STRING,debian-12.1",
        ];
        let report = cluster.start_node(Kind::Wharf, &flags).report();
        assert!(report["nodeLabels"] == json!(["quick"]) || report["nodeLabels"] == "quick", "{report}");
        let attributes = cluster::as_list(&report["nodeAttributesInfo"]["nodeAttributeInfo"]);
        assert!(attributes.iter().any(|each| each["name"] == "os" && each["value"] == "debian-12.1"), "{report}");

        let refusals = [
            ("hadoop.security.authentication=kerberos", "hadoop.security.authentication"),
            ("hadoop.rpc.protection=privacy", "hadoop.rpc.protection"),
            ("yarn.http.policy=HTTPS_ONLY", "yarn.http.policy"),
            ("yarn.nodemanager.runtime.linux.type=docker", "yarn.nodemanager.runtime.linux.type"),
            ("yarn.nodemanager.aux-services=mapreduce_shuffle,spark_shuffle", "yarn.nodemanager.aux-services"),
            ("yarn.nodemanager.remote-app-log-dir=s3a://logs/all", "yarn.nodemanager.remote-app-log-dir"),
            ("yarn.nodemanager.resource.memory-mb=32", "doesn't satisfy minimum allocations"),
        ];
        for (setting, reason) in refusals {
            let mut node = cluster.node(Kind::Wharf, &[&format!("-D{setting}")]);
            let ended = node.spawn().finish();
            assert!(!ended.status.success() && ended.stderr.contains(reason), "{setting}: {ended:?}");
            assert!(node.report().is_null());
        }
    });
}
