//! Starting containers that are already granted, and what the node itself costs.

use std::{fs, path::PathBuf, thread, time::Duration};

use serde_json::json;

use crate::{
    Figures,
    cluster::{Cluster, Container, Kind, Master, Node},
    median,
};

const BATCH: usize = 200;
const ROUNDS: usize = 4;
const WATCH: Duration = Duration::from_secs(15);

fn run(master: &mut Master, containers: &[Container]) -> f64 {
    master.call("run", json!({"containers": containers, "commands": ["/bin/true"]})).unwrap().as_f64().unwrap()
}

/// The best round counts, since a JVM goes on warming up.
pub fn rate_and_latency(cluster: &Cluster, node: &mut Node) -> Figures {
    let mut master = cluster.master();
    let mut round = |_| {
        let containers = master.grants(node, BATCH, 64);
        BATCH as f64 / run(&mut master, &containers)
    };
    let rate = (0..ROUNDS).map(&mut round).fold(0.0, f64::max);
    let containers = master.grants(node, 51, 64);
    let times = containers.chunks(1).map(|one| run(&mut master, one) * 1e3).collect();
    vec![("launches of /bin/true per second", rate), ("start to finish of one, median (ms)", median(times))]
}

pub fn footprint(cluster: &Cluster, node: &mut Node) -> Figures {
    thread::sleep(Duration::from_secs(5));
    let idle = memory_mib(node);
    let mut master = cluster.master();
    let containers = master.grants(node, BATCH, 64);
    containers.iter().for_each(|container| master.start(container, "sleep 600"));
    containers.iter().for_each(|container| drop(master.reach(container, "RUNNING")));
    thread::sleep(Duration::from_secs(5));
    let before = cpu_seconds(node);
    thread::sleep(WATCH);
    let share = (cpu_seconds(node) - before) / WATCH.as_secs_f64();
    vec![
        ("memory when idle (MiB PSS)", idle),
        ("memory with 200 sleeping containers (MiB PSS)", memory_mib(node)),
        ("CPU with 200 sleeping containers (% of a core)", share * 100.0),
    ]
}

/// Stock's JVM, or Wharf's daemon, zygote and keepers. The namespace holds no other Wharf.
fn processes(node: &mut Node) -> Vec<PathBuf> {
    if node.kind == Kind::Stock {
        return vec![format!("/proc/{}", node.daemon().pid()).into()];
    }
    let wharf = fs::canonicalize(node.wharf(&[]).get_program()).unwrap();
    let all = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
    all.filter(|process| process.join("exe").read_link().is_ok_and(|program| program == wharf)).collect()
}

fn memory_mib(node: &mut Node) -> f64 {
    let kib = |process: &PathBuf| -> f64 {
        let rollup = fs::read_to_string(process.join("smaps_rollup")).unwrap();
        rollup.split_whitespace().skip_while(|word| *word != "Pss:").nth(1).unwrap().parse().unwrap()
    };
    processes(node).iter().map(kib).sum::<f64>() / 1024.0
}

/// From each process's own clock, as clock ticks would round two hundred small shares down to nothing.
fn cpu_seconds(node: &mut Node) -> f64 {
    let seconds = |process: &PathBuf| {
        let pid = nix::unistd::Pid::from_raw(process.file_name().unwrap().to_str().unwrap().parse().unwrap());
        Duration::from(nix::time::clock_getcpuclockid(pid).unwrap().now().unwrap()).as_secs_f64()
    };
    processes(node).iter().map(seconds).sum()
}
