//! What a Wharf node gives any framework: grants with no process, reusable ones, and an honest queue.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use serde_json::{Value, json};

use crate::cluster::{self, Cluster, Container, Kind, Master, Node, Options, http, wait_for, wait_until};

const TOKEN: &str = "first-0123456789abcdef0123456789abcdef";
const OTHER_TOKEN: &str = "other-0123456789abcdef0123456789abcdef";

fn show(cluster: &Cluster, node: &Node, container: &Container) -> Value {
    let shown = cluster.spawn("show", &mut node.wharf(&["show", &container.id, "--json"])).succeed();
    serde_json::from_str(&shown.stdout).unwrap()
}

fn reusable(master: &mut Master, node: &Node, token: &str, commands: &[&str]) -> Container {
    let container = master.grants(node, 1, 128).remove(0);
    master.on(&container, "start", json!({"commands": commands, "env": {"WHARF_ALLOCATION_TOKEN": token}})).unwrap();
    container
}

/// A call at the address that the ResourceManager gave the master.
fn api(container: &Container, token: &str, method: &str, path: &str, body: &Value) -> (u16, String) {
    let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", container.http));
    let request = request.header("Authorization", format!("Bearer {token}")).header("Content-Type", "application/json");
    let mut reply =
        http().run(request.body(if body.is_null() { String::new() } else { body.to_string() }).unwrap()).unwrap();
    (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap())
}

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn a_launch_with_no_commands_holds_resources_with_no_process_and_each_change_is_audited() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let mut node = cluster.start_node(Kind::Wharf, &[]);
        let container = master.grants(&node, 1, 1024).remove(0);
        master.on(&container, "start", json!({})).unwrap();
        master.reach(&container, "RUNNING");
        let shown = show(cluster, &node, &container);
        assert_eq!((&shown["state"], &shown["resources"]["memory_bytes"]), (&json!("active"), &json!(1 << 30)));
        assert_eq!(
            (&shown["containers"][0]["state"], &shown["containers"][0]["pid"]),
            (&json!("running"), &Value::Null)
        );
        wait_until("the memory to be counted", || node.report()["usedMemoryMB"] == 1024);

        master.on(&container, "stop", json!({})).unwrap();
        assert_eq!(master.completed(&container)["exit"], -105);
        wait_until("the memory to be free", || node.report()["usedMemoryMB"] == 0);

        master.on(&container, "restart", json!({})).unwrap_err();
        let log = node.daemon().log();
        let attempt = master.application.replace("application", "appattempt");
        for (method, result) in
            [("startContainers", "ok"), ("stopContainers", "ok"), ("restartContainer", "YarnException")]
        {
            let line =
                format!("attempt={attempt}_000001 via=yarn method={method} target={} result={result}", container.id);
            assert!(log.contains(&line), "the audit has no {line:?}:\n{log}");
        }
    });
}

#[test]
fn wharfs_own_commands_take_a_yarn_container() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let node = cluster.start_node(Kind::Wharf, &[]);
        let container = master.grants(&node, 1, 256).remove(0);
        let wharf = |arguments: &[&str]| cluster.spawn("wharf", &mut node.wharf(arguments));
        let script = r"echo one \$WHARF_ALLOCATION \$WHARF_CONTAINER; until [ -e go ]; do sleep 0.05; done; echo two >&2; sleep 600";
        master.start(&container, &format!("({script}) ><LOG_DIR>/stdout"));
        master.reach(&container, "RUNNING");
        assert!(wharf(&["ps"]).succeed().stdout.contains(&container.id));
        let shown = show(cluster, &node, &container);
        assert_eq!(shown["id"], container.id);
        assert_eq!(shown["containers"][0]["id"], format!("{}/main", container.id));

        let mut events = wharf(&["events", &container.id, "--after", "0"]);
        let mut follower = wharf(&["logs", "-f", &container.id]);
        wharf(&["exec", &container.id, "--", "touch", "go"]).succeed();
        follower.wait_for_log("two");
        wharf(&["stop", &container.id]).succeed();
        let followed = follower.finish();
        assert!(
            followed.stdout.ends_with(&format!("one {0} {0}/main\n", container.id))
                && followed.stderr.contains("two\n"),
            "{followed:?}"
        );
        assert_eq!(master.completed(&container)["exit"], -100);
        wait_until("its end to be told", || {
            events.assert_running();
            events.output().contains(&format!("{}  released", container.id))
        });
    });
}

#[test]
fn a_hundred_commands_run_in_one_allocation_and_its_token_reaches_nothing_else() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let node = cluster.start_node(Kind::Wharf, &[]);
        let own = reusable(&mut master, &node, TOKEN, &["env >env; cp env <LOG_DIR>; echo first >count"]);
        let other = reusable(&mut master, &node, OTHER_TOKEN, &[]);
        let base = format!("/v1/allocations/{}", own.id);
        assert_eq!(api(&own, TOKEN, "GET", &format!("{base}/containers/main?wait=finished"), &Value::Null).0, 200);
        for number in 0..100 {
            let command = format!("echo {number} >>count; wc -l <count; exit {number}");
            let request = json!({"name": format!("task{number}"), "command": ["sh", "-c", command]});
            let (status, body) = api(&own, TOKEN, "POST", &format!("{base}/containers?wait=finished"), &request);
            assert_eq!(status, 201, "{body}");
            assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["outcome"]["exit_code"], number);
        }
        assert_eq!(
            api(&own, TOKEN, "GET", &format!("{base}/containers/task99/logs"), &Value::Null),
            (200, "101\n".into())
        );
        assert_eq!(master.status(&own)["sub_state"], "RUNNING");

        let run = json!({"command": ["true"]});
        for (token, method, path, body) in [
            (TOKEN, "GET", format!("/v1/allocations/{}", other.id), &Value::Null),
            (TOKEN, "POST", format!("/v1/allocations/{}/containers", other.id), &run),
            (OTHER_TOKEN, "DELETE", base.clone(), &Value::Null),
            ("", "GET", base.clone(), &Value::Null),
            (TOKEN, "PATCH", base.clone(), &json!({"resources": {"memory": "1G"}})),
            (TOKEN, "POST", "/v1/allocations".into(), &json!({"containers": [run]})),
            (TOKEN, "GET", "/v1/allocations".into(), &Value::Null),
            (TOKEN, "GET", "/v1/node".into(), &Value::Null),
        ] {
            let (status, answer) = api(&own, token, method, &path, body);
            assert!([401, 403, 404, 405].contains(&status), "{method} {path}: {status} {answer}");
        }
        let short = master.grants(&node, 1, 64).remove(0);
        let refusal = master.on(&short, "start", json!({"env": {"WHARF_ALLOCATION_TOKEN": "short"}})).unwrap_err();
        assert!(refusal.message.contains("32"), "{refusal:?}");

        let mut logs = files_under(&node.root.join("logs"));
        assert!(
            logs.iter().any(|log| log.ends_with("launch_container.sh")) && logs.iter().any(|log| log.ends_with("env"))
        );
        logs.extend(files_under(&node.root.join("local")).into_iter().chain([node.root.join("daemon.err")]));
        for log in logs.into_iter().chain(files_under(&node.root.join("state/logs"))) {
            assert!(!String::from_utf8_lossy(&fs::read(&log).unwrap()).contains(TOKEN), "{}", log.display());
        }
        assert!(!show(cluster, &node, &own).to_string().contains(TOKEN));

        assert_eq!(api(&own, TOKEN, "DELETE", &base, &Value::Null).0 / 100, 2);
        assert_eq!(master.completed(&own)["exit"], -105);
    });
}

#[test]
fn a_container_reaches_neither_local_work_nor_another_allocation_on_the_socket() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let node = cluster.start_node(Kind::Wharf, &["--mem", "6G", "--cpu", "8"]);
        let submitted = cluster.spawn("submit", &mut node.wharf(&["submit", "--", "sleep", "600"])).finish();
        let is_root = nix::unistd::Uid::effective().is_root();
        assert_eq!(submitted.status.success(), is_root, "only a root daemon takes local work: {}", submitted.stderr);
        let other = master.grants(&node, 1, 64).remove(0);
        master.start(&other, "sleep 600");

        // The build directory may be closed to the account that containers run as.
        let (wharf, report) = (cluster.root.join("shared/wharf"), cluster.root.join("shared/report"));
        fs::copy(cluster::wharf_binary(), &wharf).unwrap();
        let mut forbidden = vec![format!("show {}", other.id), format!("stop {}", other.id), "submit -- true".into()];
        forbidden.extend([format!("exec {} -- true", other.id), "drain".into(), "shutdown --stop-all".into()]);
        forbidden.extend(is_root.then(|| format!("stop {}", submitted.stdout.trim())));
        let allowed = ["show $CONTAINER_ID".to_owned(), "exec $CONTAINER_ID -- true".into()];
        let line =
            |words| format!("({} {words} >/dev/null && echo done) >>{} 2>&1; ", wharf.display(), report.display());
        let script: String = allowed.iter().chain(&forbidden).map(line).collect();
        let prober = master.grants(&node, 1, 512).remove(0);
        let env = json!({"WHARF_STATE_DIR": node.root.join("state")});
        master.on(&prober, "start", json!({"commands": [script, "true"], "env": env})).unwrap();
        assert_eq!(master.completed(&prober)["exit"], 0);
        let report = fs::read_to_string(report).unwrap();
        let is_refusal = |line: &&str| line.contains("may reach allocation") || line.contains("only an administrator");
        assert!(report.starts_with(&"done\n".repeat(allowed.len())), "{report}");
        assert_eq!(report.lines().skip(allowed.len()).filter(is_refusal).count(), forbidden.len(), "{report}");
        assert_eq!(master.status(&other)["sub_state"], "RUNNING");
    });
}

/// The wait in seconds and the queue's length, as the ResourceManager last heard them.
fn heard(cluster: &Cluster) -> Option<(f64, u32)> {
    let log = cluster.resourcemanager_log();
    let line = log.lines().rfind(|line| line.contains("Updating ClusterNode"))?;
    let numbers: Vec<&str> = line.split(['[', ']']).collect();
    Some((numbers[3].parse::<f64>().ok()? / 1e3, numbers[5].parse().ok()?))
}

/// Queues containers, and gives the wait that the ResourceManager was told over the true one. The last two run on.
fn estimate_over_wait(cluster: &Cluster, master: &mut Master) -> (f64, Vec<Container>) {
    let batch = master.ask(json!({"count": 12, "memory": 512, "opportunistic": true}));
    // Two run at a time. The first pair gives the node a basis for its estimate.
    batch[..2].iter().for_each(|container| master.start(container, "sleep 4"));
    batch[..2].iter().for_each(|container| drop(master.reach(container, "DONE")));
    // The queue stays as it is until it has been reported, however long that takes.
    let seen = cluster.root.join("shared").join(&master.application);
    let script = format!("sleep 4; until [ -e {} ]; do sleep 0.1; done", seen.display());
    batch[2..10].iter().for_each(|container| master.start(container, &script));
    assert_eq!(master.status(&batch[9])["sub_state"], "SCHEDULED");
    let estimate = wait_for("the queue to be reported", || heard(cluster).filter(|heard| heard.1 == 6)).0;
    let asked = Instant::now();
    fs::write(seen, "").unwrap();
    batch[10..].iter().for_each(|container| master.start(container, "sleep 600"));
    master.reach(&batch[10], "RUNNING");
    let waited = asked.elapsed().as_secs_f64();
    eprintln!("the ResourceManager was told {estimate:.1} s, and the wait was {waited:.1} s");
    (estimate / waited, batch)
}

#[test]
fn opportunistic_containers_queue_with_a_true_estimate_and_are_preempted() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let size = ["-Dyarn.nodemanager.resource.memory-mb=1024", "--mem", "1G"];
        let node = cluster.start_node(Kind::Wharf, &size);
        // No estimate can foresee a stall of the machine, while a wrong one is wrong for each new application.
        let mut misses = Vec::new();
        let batch = loop {
            let (ratio, batch) = estimate_over_wait(cluster, &mut master);
            if (0.7..1.3).contains(&ratio) {
                break batch;
            }
            misses.push(ratio);
            assert!(misses.len() < 3, "the estimates over the waits were {misses:?}");
            std::mem::replace(&mut master, cluster.master()).finish();
            wait_until("the node to be empty", || {
                batch.iter().all(|each| show(cluster, &node, each)["state"] == "released")
            });
        };

        master.reach(&batch[11], "RUNNING");
        let guaranteed = master.grants(&node, 1, 512).remove(0);
        master.start(&guaranteed, "sleep 600");
        master.reach(&guaranteed, "RUNNING");
        let ended = |container: &&Container| show(cluster, &node, container)["state"] == "released";
        let victims: Vec<_> = batch[10..].iter().filter(ended).collect();
        assert_eq!(victims.len(), 1);
        assert_eq!(master.completed(victims[0])["exit"], -108);
    });
}

#[test]
fn a_transient_node_hands_back_long_lived_work_and_a_full_queue_its_surplus() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let queue = "-Dyarn.nodemanager.opportunistic-containers-max-queue-length=1";
        let flags = ["--transient", queue, "-Dyarn.nodemanager.resource.memory-mb=1024", "--mem", "1G"];
        let mut node =
            cluster.start_node(Kind::Wharf, &[&flags[..], &["-Dyarn.nodemanager.vmem-pmem-ratio=9"]].concat());
        assert!(node.daemon().log().contains("yarn.nodemanager.vmem-pmem-ratio"), "an idle setting is named");
        let attribute = &cluster::as_list(&node.report()["nodeAttributesInfo"]["nodeAttributeInfo"]);
        assert!(attribute.iter().any(|each| each["name"] == "transient" && each["value"] == "true"), "{attribute:?}");

        let service = master.grants(&node, 1, 64).remove(0);
        let mark = cluster.root.join("shared/ran");
        let launch = json!({"commands": [format!("touch {}", mark.display())], "env": {"WHARF_LONG_LIVED": "1"}});
        let asked = Instant::now();
        master.on(&service, "start", launch).unwrap();
        let status = master.completed(&service);
        assert!(asked.elapsed().as_secs() >= 3, "a master that asks again at once would spin");
        assert!(status["exit"] == -100 && status["diagnostics"].to_string().contains("transient"), "{status}");
        assert!(!mark.exists());

        let batch: Vec<_> = (0..3).flat_map(|_| master.ask(json!({"memory": 1024, "opportunistic": true}))).collect();
        master.start(&batch[0], "sleep 600");
        master.reach(&batch[0], "RUNNING");
        batch[1..].iter().for_each(|container| master.start(container, "sleep 600"));
        assert_eq!(master.completed(&batch[2])["exit"], -108);
        assert_eq!(master.status(&batch[1])["sub_state"], "SCHEDULED");
    });
}

#[test]
fn a_container_that_fails_says_why_and_leaves_the_others_alone() {
    cluster::run(Options::default(), |cluster| {
        let mut master = cluster.master();
        let node = cluster.start_node(Kind::Wharf, &[]);
        let [bystander, docker, foreign, hog] = master.grants(&node, 4, 64).try_into().unwrap();
        master.start(&bystander, "sleep 600");

        let launch = json!({"commands": ["true"], "env": {"YARN_CONTAINER_RUNTIME_TYPE": "docker"}});
        let refusal = master.on(&docker, "start", launch).unwrap_err();
        assert!(refusal.message.contains("YARN_CONTAINER_RUNTIME_TYPE"), "{refusal:?}");
        let resources = json!({"link": {"url": "s3a://bucket/file", "timestamp": 1}});
        master.on(&foreign, "start", json!({"commands": ["true"], "resources": resources})).unwrap();
        master.start(
            &hog,
            "exec /usr/bin/python3 -c 'import time; held = bytearray([1]) * (400 << 20); time.sleep(600)'",
        );
        for (container, exit, words) in
            [(foreign, -1000, &["`s3a:`"][..]), (hog, -104, &["limit is 64 MiB", "its peak was"])]
        {
            let status = master.completed(&container);
            let diagnostics = status["diagnostics"].as_str().unwrap();
            assert!(status["exit"] == exit && words.iter().all(|word| diagnostics.contains(word)), "{status}");
        }
        assert_eq!(master.status(&bystander)["sub_state"], "RUNNING");
    });
}

#[test]
fn the_newest_of_the_queue_are_shed_down_to_the_resourcemanagers_limit() {
    let settings = vec![
        ("yarn.resourcemanager.nm-container-queuing.min-queue-length", "2".into()),
        ("yarn.resourcemanager.nm-container-queuing.max-queue-length", "2".into()),
    ];
    cluster::run(Options { settings, ..Options::default() }, |cluster| {
        let mut master = cluster.master();
        let node = cluster.start_node(Kind::Wharf, &["-Dyarn.nodemanager.resource.memory-mb=1024", "--mem", "1G"]);
        let batch = master.ask(json!({"count": 5, "memory": 1024, "opportunistic": true}));
        batch.iter().for_each(|container| master.start(container, "sleep 600"));
        for shed in &batch[3..] {
            let status = master.completed(shed);
            assert!(status["exit"] == -108 && status["diagnostics"].to_string().contains("lets 2"), "{status}");
        }
        master.reach(&batch[0], "RUNNING");
        let queue = cluster.spawn("queue", &mut node.wharf(&["queue"])).succeed().stdout;
        for waiting in &batch[1..3] {
            assert_eq!(master.status(waiting)["sub_state"], "SCHEDULED");
            assert!(queue.contains(&waiting.id), "{queue}");
        }
    });
}
