//! Launch rate and latency with every guarantee on: a durable acknowledgement, a memory limit, captured output.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use nix::unistd::Uid;
use serde_json::{Value, json};
use wharfd::{
    client::{Client, Method},
    model::{Allocation, Container, ListQuery, Until},
};

use crate::{
    floor::{
        ENVIRONMENT, LONG_PAUSE, ROUNDS, SLOTS, Spawn, TRUE, command, latencies, latencies_after, per_second, rate_of,
        rates,
    },
    probes,
    support::{Daemon, Outcome, WHARF, report, request},
};

const TASKS: usize = 10_000;
const CLIENTS: usize = 16;
const USERS: usize = 20;
const FIRST_UID: u32 = 61_000;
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

fn exec_to_end(client: &Client, held: impl Display, container: &Value) -> Outcome {
    let call = client.call(Method::POST, format!("/v1/allocations/{held}/containers")).json(container);
    let ended: Container = call.keyed().wait(Until::Finished, PATIENCE).fetch()?;
    ended.outcome.filter(|outcome| outcome.succeeded()).map(drop).ok_or_else(|| "an exec failed".into())
}

/// As an engine feeds the allocations that it holds: over TCP, each with its token, one task at a time.
pub fn execs() -> Outcome {
    let daemon = two_slots(&["--listen", "127.0.0.1:0"])?;
    let (address, body) = (daemon.client.node()?.http.ok_or("it is not on TCP")?, container(&[TRUE]));
    let hold = |_| {
        let held = daemon.client.allocate(&request(json!({"reusable": true, "resources": {"memory": "256M"}})))?;
        Ok((held.id, held.token.ok_or("it has no token")?))
    };
    let held = (0..SLOTS).map(hold).collect::<Outcome<Vec<_>>>()?;
    for (each, what) in [(1, "one"), (2, "two")] {
        let (feeders, next) = (SLOTS * each, AtomicUsize::new(0));
        let feed = || {
            let (id, token) = &held[next.fetch_add(1, Relaxed) % SLOTS];
            let client = Client::remote(&address, None)?.with_token(token);
            (0..TASKS / 2 / feeders).try_for_each(|_| exec_to_end(&client, id, &body))
        };
        let rate = || per_second(TASKS / 2, || rate_of(feeders, feeders, feed).map(drop));
        report(format!("execs over TCP in 2 held allocations, {what} at a time in each"), rates(ROUNDS, rate)?);
    }
    Ok(())
}

/// No keeper finds the limits or the user that it had last. Every size fills one slot.
pub fn mixed() -> Outcome {
    if !Uid::effective().is_root() {
        report("arrays of many users and sizes", "needs root");
        return Ok(());
    }
    // Other users must be able to reach the socket and the program.
    let public = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
    let program = public.path().join("wharf").display().to_string();
    fs::copy(WHARF, &program)?;
    let daemon = Daemon::start_in(public.path(), &["--cpu", &SLOTS.to_string()], &[])?;
    let (indices, next) = (format!("1-{}", TASKS / 2 / USERS), AtomicUsize::new(0));
    let submit = || {
        let user = (next.fetch_add(1, Relaxed) % USERS) as u32;
        let (cpu, memory) = (format!("0.{}", 99 - user), format!("{}M", 64 * (user + 1)));
        let mut submit =
            command(&[&program, "submit", "--wait", "--cpu", &cpu, "--mem", &memory, "--array", &indices, TRUE]);
        submit.env("WHARF_STATE_DIR", daemon.state_dir()).current_dir("/").uid(FIRST_UID + user).gid(FIRST_UID);
        let ran = submit.output()?;
        ran.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&ran.stderr).into())
    };
    let rate = || per_second(TASKS / 2, || rate_of(USERS, USERS, submit).map(drop));
    report("arrays of 20 users and 20 sizes at once, 2 slots", rates(ROUNDS, rate)?);
    Ok(())
}

pub fn latency() -> Outcome {
    let daemon = two_slots(&[])?;
    let state_dir = daemon.state_dir().display().to_string();
    let wharf = |words: &[&str]| Spawn::new(&[&[WHARF], words].concat(), &[("WHARF_STATE_DIR", &state_dir)]);
    let run = wharf(&["run", "--mem", "256M", "--", TRUE]);
    report("wharf run -- /bin/true", latencies(SAMPLES, || run.run())?);
    report("the same, with pauses as long as HyperQueue needs", latencies_after(LONG_PAUSE, 40, || run.run())?);
    let task = task(&[TRUE]);
    report("API request, to its end", latencies(SAMPLES, || run_to_end(&daemon.client, &task))?);

    let held = daemon.client.allocate(&request(json!({"reusable": true, "resources": {"memory": "256M"}})))?.id;
    let body = container(&[TRUE]);
    let exec = || exec_to_end(&daemon.client, held, &body);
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
