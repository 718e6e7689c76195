//! Launch rate and latency with every guarantee on: a durable acknowledgement, a memory limit, captured output.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use wharfd::{
    client::{Client, Method},
    model::{Allocation, Container, ListQuery, Until},
};

use crate::{
    floor::{ENVIRONMENT, ROUNDS, SLOTS, Spawn, TRUE, latencies, per_second, rate_of, rates},
    probes,
    support::{Daemon, Outcome, WHARF, report, request},
};

const TASKS: usize = 10_000;
const CLIENTS: usize = 16;
const SAMPLES: usize = 400;
pub const PATIENCE: Duration = Duration::from_secs(3_600);

pub fn two_slots(flags: &[&str]) -> Outcome<Daemon> {
    Daemon::start(&[&["--cpu", &SLOTS.to_string()], flags].concat())
}

pub fn container(command: &[&str]) -> Value {
    json!({"command": command, "cwd": "/", "env": BTreeMap::from(ENVIRONMENT)})
}

pub fn task(command: &[&str]) -> Value {
    json!({"resources": {"cpu": 1, "memory": "256M"}, "containers": [container(command)]})
}

/// The rate of an array, from the start of `wharf submit --wait` to its end.
pub fn array(daemon: &Daemon, tasks: usize, command: &[&str]) -> Outcome<f64> {
    let indices = format!("1-{tasks}");
    per_second(tasks, || {
        daemon.wharf(&[&["submit", "--wait", "--mem", "256M", "--array", &indices, "--"], command].concat()).map(drop)
    })
}

pub fn run_to_end(client: &Client, task: &Value) -> Outcome {
    let call = client.call(Method::POST, "/v1/allocations").json(task).keyed().wait(Until::Finished, PATIENCE);
    let ended: Allocation = call.fetch()?;
    ended.outcome.filter(|outcome| outcome.succeeded()).map(drop).ok_or_else(|| "a task failed".into())
}

/// Gives each thread a connection of its own.
pub fn with_own_client<T>(daemon: &Daemon, work: impl FnOnce(&Client) -> T) -> T {
    thread_local!(static CLIENT: std::cell::OnceCell<Client> = const { std::cell::OnceCell::new() });
    CLIENT.with(|client| work(client.get_or_init(|| Client::local(daemon.state_dir()))))
}

pub fn rate() -> Outcome {
    let daemon = two_slots(&["--faults"])?;
    report("array of /bin/true, 2 slots", rates(ROUNDS, || array(&daemon, TASKS, &[TRUE]))?);
    daemon.client.inject(&request(json!({"fault": "slow_writes", "delay": "5ms"})))?;
    report("the array, with 5 ms added to every sync", rates(ROUNDS, || array(&daemon, TASKS, &[TRUE]))?);
    daemon.client.inject(&request(json!({"fault": "heal"})))?;
    report(
        "an array that prints a line per task",
        rates(ROUNDS, || array(&daemon, TASKS / 2, &["/bin/echo", "line"]))?,
    );
    Ok(())
}

pub fn requests() -> Outcome {
    let (daemon, task) = (two_slots(&[])?, task(&[TRUE]));
    let waiting = || rate_of(TASKS, CLIENTS, || with_own_client(&daemon, |client| run_to_end(client, &task)));
    report("separate requests, 16 clients that each wait for the end", rates(ROUNDS, waiting)?);
    let queueing = || {
        per_second(TASKS, || {
            rate_of(TASKS, CLIENTS, || {
                with_own_client(&daemon, |client| Ok(client.allocate(&request(task.clone())).map(drop)?))
            })?;
            let newest = ListQuery { limit: Some(1), order: wharfd::model::Order::Newest, ..Default::default() };
            while let Some(last) = daemon.client.allocations(&newest)?.allocations.pop() {
                daemon.client.allocation(last.id).wait(Until::Finished)?;
            }
            Ok(())
        })
    };
    report("separate requests, 16 clients that only submit", rates(ROUNDS, queueing)?);
    Ok(())
}

pub fn latency() -> Outcome {
    let daemon = two_slots(&[])?;
    let state_dir = daemon.state_dir().display().to_string();
    let wharf = |words: &[&str]| Spawn::new(&[&[WHARF], words].concat(), &[("WHARF_STATE_DIR", &state_dir)]);
    let run = wharf(&["run", "--mem", "256M", "--", TRUE]);
    report("wharf run -- /bin/true", latencies(SAMPLES, || run.run())?);
    let task = task(&[TRUE]);
    report("API request, to its end", latencies(SAMPLES, || run_to_end(&daemon.client, &task))?);

    let held = daemon.client.allocate(&request(json!({"reusable": true, "resources": {"memory": "256M"}})))?.id;
    let (path, body) = (format!("/v1/allocations/{held}/containers"), container(&[TRUE]));
    let exec = || {
        let ended: Container =
            daemon.client.call(Method::POST, &path).json(&body).keyed().wait(Until::Finished, PATIENCE).fetch()?;
        ended.outcome.filter(|outcome| outcome.succeeded()).map(drop).ok_or_else(|| "an exec failed".into())
    };
    report("API exec in a held allocation, to its end", latencies(SAMPLES, exec)?);
    let exec = wharf(&["exec", &held.to_string(), "--", TRUE]);
    report("wharf exec ALLOC -- /bin/true", latencies(SAMPLES, || exec.run())?);
    Ok(())
}

/// The busiest thread is what would cap a node with many cores.
pub fn threads() -> Outcome {
    let daemon = two_slots(&[])?;
    let task = task(&[TRUE]);
    let requests = || rate_of(TASKS, CLIENTS, || with_own_client(&daemon, |client| run_to_end(client, &task)));
    let ways: [(&str, &dyn Fn() -> Outcome<f64>); 2] =
        [("an array", &|| array(&daemon, TASKS, &[TRUE])), ("requests", &requests)];
    for (name, launch) in ways {
        launch()?;
        let before = probes::cpu_by_thread(&daemon.processes());
        launch()?;
        for (thread, seconds) in probes::cpu_by_thread(&daemon.processes()) {
            let micros = (seconds - before.get(&thread).unwrap_or(&0.0)) * 1e6 / TASKS as f64;
            if micros >= 0.5 {
                report(
                    format!("CPU per launch of {name}: {thread}"),
                    format!("{micros:.1} µs, so at most {:.0}/s a thread", 1e6 / micros),
                );
            }
        }
    }
    Ok(())
}
