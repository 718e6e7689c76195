//! Wharf beside the stock NodeManager: `tests/yarn/install && cargo bench --bench yarn [-- NAME...]`.
//!
//! Each kind of node gets a fresh cluster with the same settings and the same master, one after the other.

#[path = "../../tests/yarn/cluster/mod.rs"]
pub mod cluster;
mod data;
mod launches;
mod submit;

use std::{env, time::Instant};

use cluster::{Cluster, Job, Kind, Node, Options, SparkMode};

/// What was measured, with its unit, and how much.
type Figures = Vec<(&'static str, f64)>;
type Benchmark = fn(&Cluster, &mut Node) -> Figures;

/// Each has a name, and says whether it needs HDFS.
const BENCHMARKS: &[(&str, bool, Benchmark)] = &[
    ("launches", false, launches::rate_and_latency),
    ("footprint", false, launches::footprint),
    ("localization", true, data::localization),
    ("shuffle", false, data::shuffle),
    ("spark", true, |cluster, _| time_job(|name| cluster.words().spark(name, SparkMode::Cluster, &[]))),
    ("mapreduce", true, |cluster, _| time_job(|name| cluster.words().mapreduce(name))),
];

/// These start clusters of their own, and compare with other things than a stock node.
const SUBMISSIONS: &[(&str, fn() -> Figures)] =
    &[("submit", submit::on_wharf), ("submit-stock", submit::on_stock), ("submit-million", submit::million)];

fn main() {
    let names: Vec<String> = env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let known: Vec<&str> =
        BENCHMARKS.iter().map(|(name, ..)| *name).chain(SUBMISSIONS.iter().map(|(name, _)| *name)).collect();
    assert!(names.iter().all(|name| known.contains(name)), "the benchmarks are: {}", known.join(", "));
    cluster::isolated(&names, || {
        for &(name, hdfs, benchmark) in BENCHMARKS.iter().filter(|(name, ..)| names.is_empty() || names.contains(name))
        {
            let [stock, wharf] = [Kind::Stock, Kind::Wharf].map(|kind| measure(kind, hdfs, benchmark));
            println!("\n{name:<60} {:>10} {:>10}", "stock", "Wharf");
            for ((what, stock), (_, wharf)) in stock.into_iter().zip(wharf) {
                println!("  {what:<58} {stock:>10.1} {wharf:>10.1}");
            }
        }
        for (name, benchmark) in SUBMISSIONS.iter().filter(|(name, _)| names.is_empty() || names.contains(name)) {
            println!("\n{name}");
            benchmark().into_iter().for_each(|(what, figure)| println!("  {what:<58} {figure:>10.2}"));
        }
    });
}

fn measure(kind: Kind, hdfs: bool, benchmark: Benchmark) -> Figures {
    let settings = [
        ("yarn.log-aggregation-enable", "false"),
        ("yarn.nodemanager.resource.memory-mb", "13312"),
        // The default. With a queue, stock would run only as many containers as it has vcores.
        ("yarn.nodemanager.opportunistic-containers-max-queue-length", "0"),
        // Work on Wharf always survives its daemon. These give stock the same.
        ("yarn.nodemanager.recovery.enabled", "true"),
        ("yarn.nodemanager.address", "${yarn.nodemanager.hostname}:8041"),
    ];
    let settings = settings.map(|(key, value)| (key, value.into())).into();
    let cluster = Cluster::start(Options { hdfs, usual_jvm: true, settings, ..Options::default() });
    benchmark(&cluster, &mut cluster.start_node(kind, &[]))
}

/// The first run warms up the cluster's JVMs.
fn time_job<'a>(start: impl Fn(&str) -> Job<'a>) -> Figures {
    let run = |name| {
        let (job, began) = (start(name), Instant::now());
        job.finish();
        began.elapsed().as_secs_f64()
    };
    vec![("whole job, first run (s)", run("first")), ("whole job, second run (s)", run("second"))]
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
