//! Nodes, masters, the ResourceManager and HDFS fail, and every task still gives its result.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::Read,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use wharfd::client::{Client, Method};

use super::{User, by_host, is_alive, kill_now, with_hdfs};
use crate::cluster::{self, Kind, Options, wait_for, wait_until};

const TASKS: u64 = 10_000;

fn descendants(root: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{root}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    [root].into_iter().chain(children.split_whitespace().flat_map(|pid| descendants(pid.parse().unwrap()))).collect()
}

/// The tasks whose end is in the application's directory. `None` if a file was replaced meanwhile.
fn recorded(user: User, id: &str) -> Option<BTreeSet<u64>> {
    let (hdfs, mut text) = (user.0.hdfs(), String::new());
    let files = hdfs.list_status(&format!("/user/root/.wharf/{id}/results"), false).ok()?;
    for file in files.iter().filter(|file| !file.path.ends_with(".partial")) {
        hdfs.read(&file.path).ok()?.read_to_string(&mut text).ok()?;
    }
    Some(text.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap()["ended"][0].as_u64()).collect())
}

/// How often each task has begun.
fn runs(user: User) -> BTreeMap<u64, usize> {
    let mut runs = BTreeMap::new();
    let text = fs::read_to_string(user.shared("runs")).unwrap();
    text.split_inclusive('\n')
        .filter_map(|line| line.strip_suffix('\n')?.parse().ok())
        .for_each(|task| *runs.entry(task).or_default() += 1);
    runs
}

#[test]
fn ten_thousand_tasks_outlive_a_node_a_daemon_and_their_master() {
    cluster::run(with_hdfs(), |cluster| {
        let mut nodes: Vec<_> = (0..3).map(|_| cluster.start_node(Kind::Wharf, &[])).collect();
        let user = User(cluster);
        let (path, limit) = (user.shared("runs").display().to_string(), user.shared("limit"));
        let allow = |count: u64| fs::write(&limit, format!("{count}\n")).unwrap();
        allow(3_000);
        // Tasks past the limit wait, so that each fault strikes in the middle, whatever the machine's speed.
        let script = format!(
            "echo $WHARF_INDEX >>{path}; until read most <{} && [ $WHARF_INDEX -le $most ]; do sleep 0.1; done
             echo result $WHARF_INDEX",
            limit.display()
        );
        let id = user.submit(&format!("--array 1-{TASKS} --mem 64M -Dwharf.node-timeout=15s"), &script);
        let mut waiter = user.start(&format!("wait {id}"), "");
        let mut settled = BTreeMap::new();
        let mut note_reported = |least: u64| {
            let enough = |status: &Value| status["counts"]["succeeded"].as_u64() >= Some(least);
            let status =
                user.until(&id, "progress", |status| enough(status) && status["cluster"]["master"].is_string());
            let reported = status["counts"]["succeeded"].as_u64().unwrap() as usize;
            let tasks = wait_for("the results", || recorded(user, &id).filter(|tasks| tasks.len() >= reported));
            let runs = runs(user);
            tasks.into_iter().for_each(|task| _ = settled.entry(task).or_insert(runs[&task]));
            status
        };

        let status = note_reported(1_000);
        user.until(&id, "every node has work", |status| by_host(status, "running").len() == 3);
        let doomed = nodes.iter().position(|node| status["cluster"]["master"] != node.host.as_str()).unwrap();
        let mut doomed = nodes.remove(doomed);
        descendants(doomed.daemon().pid() as i32).into_iter().for_each(kill_now);
        allow(6_000);

        note_reported(4_000);
        nodes[0].daemon().kill();
        nodes[0].start();
        allow(9_000);

        note_reported(7_000);
        kill_now(user.master_pid(&id, &[&nodes[0], &nodes[1]]));
        allow(TASKS);

        waiter.succeed();
        let status = user.show(&id);
        assert_eq!(status["counts"]["succeeded"], TASKS, "{status:#}");
        let results: BTreeSet<_> = user.lines(&id).into_iter().collect();
        assert!(results == (1..=TASKS).map(|task| format!("result {task}")).collect(), "{} results", results.len());
        let runs = runs(user);
        assert!(settled.iter().all(|(task, count)| runs[task] == *count), "a task that was reported ran again");
        let attempts = cluster::as_list(&cluster.rest(&format!("apps/{id}/appattempts"))["appAttempts"]["appAttempt"]);
        assert_eq!(attempts.len(), 2);
        // Only what the dead node had in hand runs twice. It had four slots, each with a batch of up to 128.
        let repeated = runs.values().filter(|count| **count > 1).count();
        assert!(
            repeated <= 4 * 128 && status["cluster"]["lost_attempts"].as_u64() <= Some(4),
            "{repeated}: {status:#}"
        );
    });
}

#[test]
fn running_work_outlives_its_master_and_the_resourcemanager() {
    cluster::run(Options { recovery: true, ..with_hdfs() }, |cluster| {
        let mut node = cluster.start_node(Kind::Wharf, &["--faults"]);
        let (user, go) = (User(cluster), cluster.root.join("shared/go"));
        let script = format!("echo $$; until [ -e {} ]; do sleep 0.1; done; echo done", go.display());
        let id = user
            .submit("--array 1-6%2 --mem 64M --restart on-failure --restart-limit 0 -Dwharf.node-timeout=10s", &script);
        let mut follower = user.start(&format!("logs -f {id}"), "");
        let pids = |count: usize| {
            let pids = || follower.output().lines().map(|pid| pid.parse().unwrap()).collect::<Vec<i32>>();
            wait_for("tasks to start", || Some(pids()).filter(|pids| pids.len() == count))
        };
        let first = pids(2);
        let master = user.master_pid(&id, &[&node]);
        kill_now(master);
        wait_for("another master", || {
            let attempts = cluster.rest(&format!("apps/{id}/appattempts"));
            (cluster::as_list(&attempts["appAttempts"]["appAttempt"]).len() == 2).then_some(())
        });
        user.until(&id, "the new master has it", |status| status["cluster"]["allocations"] == 1);
        // Two short outages of a quiet task's node, further apart than the time-out, do not add up to a long one.
        let began = Instant::now();
        let mut restart_daemon = || {
            node.daemon().kill();
            node.start();
        };
        restart_daemon();
        cluster.restart_resourcemanager();
        wait_until("the time-out to have passed", || began.elapsed().as_secs() > 12);
        restart_daemon();
        assert!(first.iter().all(|pid| is_alive(*pid)));

        // Taking the container away costs its tasks no retry, of which they have none, even if the daemon dies of it.
        let listed: Value =
            serde_json::from_str(&cluster.spawn("ps", &mut node.wharf(&["ps", "--json"])).succeed().stdout).unwrap();
        let held = listed["allocations"].as_array().unwrap().iter().find(|each| each["reusable"] == true).unwrap();
        let daemon = Client::local(node.root.join("state")).with_patience(Duration::ZERO);
        let crash = json!({"fault": "crash", "step": "stop_sent"});
        daemon.call(Method::POST, "/v1/faults").json(&crash).fetch::<Value>().unwrap();
        // Whether the answer gets out first is a race.
        daemon.allocation(held["id"].as_str().unwrap()).stop(None).ok();
        node.daemon().finish();
        node.start();
        pids(4);
        fs::write(go, "").unwrap();
        assert_eq!(follower.succeed().stdout.matches("done").count(), 6);
        let status = user.show(&id);
        assert_eq!((&status["counts"]["succeeded"], &status["cluster"]["lost_attempts"]), (&json!(6), &json!(2)));
        let attempts = &user.show(&format!("{id}/1"))["attempts"];
        assert_eq!(
            (&attempts[0]["outcome"]["reason"], &attempts[1]["outcome"]["exit_code"]),
            (&json!("lost"), &json!(0))
        );
    });
}

#[test]
fn an_application_and_its_followers_outlive_safe_mode_and_a_lost_datanode() {
    cluster::run(with_hdfs(), |cluster| {
        let user = User(cluster);
        user.write("word", "one");
        let gate = |name: &str| format!("until [ -e {} ]; do sleep 0.1; done", user.shared(name).display());
        let script = format!("echo $(cat word); {}; echo two; {}; echo three", gate("second"), gate("third"));
        // Each has a YARN container to itself, so that several fail at once.
        let mut waiter = user.start("submit --yarn --wait --long-lived --array 1-3 --mem 64M --file word", &script);
        let id = wait_for("the id", || waiter.output().strip_suffix('\n').map(String::from));

        // With no node until now, the master starts in safe mode.
        cluster.safe_mode("enter");
        let node = cluster.start_node(Kind::Wharf, &[]);
        let log = node.root.join(format!("logs/{id}/{}_01_000001/stderr", id.replace("application", "container")));
        wait_until("the master to wait", || fs::read_to_string(&log).is_ok_and(|log| log.contains("waiting up to")));

        // Its containers then can't get their file, for more than one round.
        cluster.kill_datanode();
        cluster.safe_mode("leave");
        let is_end = |line: &&str| line.contains("Container Transitioned") && line.ends_with("to COMPLETED");
        let failures = || cluster.resourcemanager_log().lines().filter(is_end).count();
        wait_until("containers to fail", || failures() > 3 || !waiter.is_running());
        cluster.start_datanode();
        let mut follower = user.start(&format!("logs -f {id}"), "");
        wait_until("the first lines", || follower.output().lines().count() == 3 || !waiter.is_running());
        waiter.assert_running();

        // The follower is held back until there is output that it can't read, and the master has results to write.
        let signal = |signal| kill(Pid::from_raw(follower.pid() as i32), signal).unwrap();
        signal(Signal::SIGSTOP);
        fs::write(user.shared("second"), "").unwrap();
        wait_until("the second lines", || user.lines(&id).len() == 6);
        cluster.kill_datanode();
        signal(Signal::SIGCONT);
        fs::write(user.shared("third"), "").unwrap();
        follower.wait_for_log("waiting up to 5m for hdfs://");
        waiter.assert_running();
        cluster.start_datanode();

        assert_eq!(follower.succeed().stdout, ["one\n", "two\n", "three\n"].map(|line| line.repeat(3)).concat());
        waiter.succeed();
        let status = user.show(&id);
        assert_eq!((&status["counts"]["succeeded"], &status["cluster"]["lost_attempts"]), (&json!(3), &json!(0)));
        let attempts = cluster::as_list(&cluster.rest(&format!("apps/{id}/appattempts"))["appAttempts"]["appAttempt"]);
        assert_eq!(attempts.len(), 1);
    });
}
