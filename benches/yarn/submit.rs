//! `wharf submit --yarn` on a ResourceManager with its default scheduler settings.

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant, SystemTime},
};

use nix::{time::clock_getcpuclockid, unistd::Pid};
use serde_json::{Value, json};

use crate::{
    Figures,
    cluster::{Cluster, Kind, Node, Options, wait_for, wait_until},
    median,
};

const TASKS: usize = 20_000;
const MILLION: usize = 1_000_000;
const ROUNDS: usize = 3;
const CONTAINERS: usize = 100;
/// As many slots as the one-node benchmark has, and memory for a container per task.
const NODE: [&str; 2] = ["-Dyarn.nodemanager.resource.cpu-vcores=2", "-Dyarn.nodemanager.resource.memory-mb=8192"];

fn start_cluster() -> Cluster {
    let settings = vec![("yarn.log-aggregation-enable", "false".into())];
    Cluster::start(Options { hdfs: true, usual_jvm: true, scheduler_defaults: true, settings, ..Options::default() })
}

fn output(command: &mut Command) -> String {
    let ran = command.output().unwrap();
    assert!(ran.status.success(), "{command:?}: {}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8(ran.stdout).unwrap().trim().into()
}

/// From the start of `wharf submit --wait` to its end.
fn rate(node: &Node, tasks: usize, flags: &[&str]) -> f64 {
    let (began, array) = (Instant::now(), format!("1-{tasks}"));
    output(node.wharf(&["submit", "--wait", "--mem", "256M", "--array", &array]).args(flags).arg("/bin/true"));
    tasks as f64 / began.elapsed().as_secs_f64()
}

fn first_start(node: &Node) -> f64 {
    let began = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let id = output(&mut node.wharf(&["submit", "--yarn", "--wait", "--", "date", "+%s.%N"]));
    output(&mut node.wharf(&["logs", &id])).parse::<f64>().unwrap() - began
}

/// The same cores, the same two slots, and the cluster's daemons beside both.
pub fn on_wharf() -> Figures {
    let cluster = start_cluster();
    let (node, alone) = (cluster.start_node(Kind::Wharf, &NODE), cluster.node(Kind::Wharf, &[]));
    let mut daemon = cluster.spawn("alone", &mut alone.wharf(&["daemon", "--cpu", "2"]));
    daemon.wait_for_log("serving");
    let cold = first_start(&node);
    let starts: Vec<f64> = (0..9).map(|_| first_start(&node)).collect();
    let round = |_| (rate(&alone, TASKS, &[]), rate(&node, TASKS, &["--yarn"]));
    let (local, across): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    output(&mut alone.wharf(&["shutdown"]));
    daemon.succeed();
    vec![
        ("submit to first task, on a cluster just started (s)", cold),
        ("the same later, slowest of nine (s)", starts.iter().copied().fold(0.0, f64::max)),
        ("the same later, median (s)", median(starts)),
        ("array on one node (tasks/s)", median(local)),
        ("array with --yarn (tasks/s)", median(across)),
    ]
}

/// Containers are granted before the clock starts, which favours a container per task.
pub fn on_stock() -> Figures {
    let settings = vec![("yarn.log-aggregation-enable", "false".into())];
    let cluster = Cluster::start(Options { hdfs: true, usual_jvm: true, settings, ..Options::default() });
    let no_queue = "-Dyarn.nodemanager.opportunistic-containers-max-queue-length=0";
    let node = cluster.start_node(Kind::Stock, &[NODE[0], NODE[1], no_queue]);
    let array = median((0..ROUNDS).map(|_| rate(&node, TASKS / 4, &["--yarn"])).collect());
    let mut master = cluster.master();
    let round = |_| {
        let run = json!({"containers": master.grants(&node, CONTAINERS, 64), "commands": ["/bin/true"]});
        CONTAINERS as f64 / master.call("run", run).unwrap().as_f64().unwrap()
    };
    let each = (0..ROUNDS).map(round).fold(0.0, f64::max);
    vec![("a container per task, best round (tasks/s)", each), ("array with --yarn (tasks/s)", array)]
}

/// With `--each-line`, which has the most to hold.
pub fn million() -> Figures {
    let cluster = start_cluster();
    let node = cluster.start_node(Kind::Wharf, &NODE);
    let items: String = (0..MILLION).map(|number| format!("/data/part-{number:07}.csv\n")).collect();
    fs::write(cluster.root.join("items"), items).unwrap();
    let began = Instant::now();
    let id = output(&mut node.wharf(&["submit", "--yarn", "--mem", "256M", "--each-line", "items", "/bin/true"]));
    let read = |arguments: &[&str]| serde_json::from_str::<Value>(&output(&mut node.wharf(arguments))).unwrap();
    wait_until("the master", || read(&["show", &id, "--json"])["cluster"]["master"].is_string());
    let pid = wait_for("its pid", || read(&["ps", "--json"])["allocations"][0]["containers"][0]["pid"].as_i64());
    let sample = || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let peak: f64 = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1)?.parse().ok()?;
        let cpu = clock_getcpuclockid(Pid::from_raw(pid as i32)).ok()?.now().ok()?;
        Some((peak / 1024.0, Duration::from(cpu).as_secs_f64()))
    };
    let samples = std::iter::from_fn(sample).inspect(|_| thread::sleep(Duration::from_millis(100)));
    let (peak, cpu) = samples.last().unwrap();
    output(&mut node.wharf(&["wait", &id]));
    vec![
        ("rate (tasks/s)", MILLION as f64 / began.elapsed().as_secs_f64()),
        ("the master's peak resident memory (MiB)", peak),
        ("the master's CPU time per task (µs)", cpu * 1e6 / MILLION as f64),
    ]
}
