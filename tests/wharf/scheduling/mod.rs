//! Sharing the node: the queue, preemption, reservations, constraints and the monitors.

mod health;
mod placement;
mod preemption;
mod queue;
mod reservations;

use wharfd::model::{Allocation, AllocationState as State, Reason};

use crate::support::{Daemon, Ran, until};

fn node(cpu: i64, memory: &str) -> crate::support::Builder {
    Daemon::builder().setting("cpu", cpu).setting("mem", memory)
}

/// Runs `wharf` with arguments that hold no spaces.
#[track_caller]
fn wharf(daemon: &Daemon, arguments: &str) -> Ran {
    daemon.wharf(arguments.split_whitespace())
}

#[track_caller]
fn submit(daemon: &Daemon, options: &str, script: &str) -> String {
    daemon.wharf(["submit"].into_iter().chain(options.split_whitespace()).chain(["--", "sh", "-c", script])).line()
}

/// Submits a command that does nothing until it is stopped.
#[track_caller]
fn sleeper(daemon: &Daemon, options: &str) -> String {
    submit(daemon, options, "exec sleep 600")
}

/// A sleeper, once it runs.
#[track_caller]
fn running(daemon: &Daemon, options: &str) -> String {
    let id = sleeper(daemon, options);
    pid(daemon, &id);
    id
}

#[track_caller]
fn pid(daemon: &Daemon, id: &str) -> u32 {
    until(&format!("{id} runs"), || daemon.allocation(id).containers[0].pid)
}

#[track_caller]
fn reaches(daemon: &Daemon, id: &str, state: State) -> Allocation {
    until(&format!("{id} is {state}"), || Some(daemon.allocation(id)).filter(|seen| seen.state == state))
}

#[track_caller]
fn ends_as(daemon: &Daemon, id: &str, reason: Reason) {
    let outcome = reaches(daemon, id, State::Released).outcome.unwrap();
    assert_eq!(outcome.reason, reason, "{outcome:?}");
}

/// Asserts that it is queued, for a reason that holds these words.
#[track_caller]
fn waits(daemon: &Daemon, id: &str, words: &str) {
    let seen = daemon.allocation(id);
    let fits = seen.waiting.as_ref().is_some_and(|waiting| waiting.reason.contains(words));
    assert!(seen.state == State::Queued && fits, "{id} is {}: {:?}", seen.state, seen.waiting);
}

#[track_caller]
fn stop(daemon: &Daemon, id: &str) {
    daemon.wharf(["stop", id]).ok();
    reaches(daemon, id, State::Released);
}
