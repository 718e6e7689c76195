//! Every benchmark. `cargo bench` runs them all, and `cargo bench -- NAME...` those named.
//!
//! They measure the whole machine, so run them on one that is otherwise idle.

mod capture;
mod decisions;
mod estimates;
mod files;
mod floor;
mod footprint;
mod launching;
mod peers;
mod probes;
mod scale;
mod sharing;
mod support;
mod workload;

use std::{env, process::ExitCode};

type Benchmark = fn() -> support::Outcome;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("rate", launching::rate),
    ("requests", launching::requests),
    ("execs", launching::execs),
    ("mixed", launching::mixed),
    ("latency", launching::latency),
    ("peers", peers::all),
    ("threads", launching::threads),
    ("memory", footprint::memory),
    ("idle-cpu", footprint::idle_cpu),
    ("large-array", footprint::large_array),
    ("recovery", footprint::recovery),
    ("small-node", scale::small),
    ("many-queued", scale::queued),
    ("many-finished", scale::finished),
    ("many-running", scale::running),
    ("large-logs", scale::logs),
    ("endurance", footprint::endurance),
    ("decisions", decisions::cost_by_queue_length),
    ("submissions", decisions::ten_thousand_submissions),
    ("yielding", sharing::yielding),
    ("utilization", sharing::utilization),
    ("estimates", estimates::accuracy),
    ("cached-file", files::cached_file),
    ("unpacking", files::unpacking),
    ("log-capture", capture::log_capture),
];

fn main() -> ExitCode {
    let names: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if workload::run_if_asked(&names) {
        return ExitCode::SUCCESS;
    }
    if let Some(measured) = peers::run_if_asked(&names) {
        return measured.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let known: Vec<_> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("{unknown:?} is not one of: {}", known.join(", "));
        return ExitCode::FAILURE;
    }
    let mut status = ExitCode::SUCCESS;
    for (name, run) in BENCHMARKS.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|own| own == name)) {
        println!("\n{name}");
        if let Err(error) = run() {
            eprintln!("{name} failed: {error}");
            status = ExitCode::FAILURE;
        }
    }
    status
}
