//! The commands behave on a cluster as they do on one node.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::{Value, json};

use super::{AS_PLANNED, User, by_host, is_alive, with_hdfs};
use crate::cluster::{self, Kind, http, wait_for, wait_until};

const HOG: &str = "exec dd if=/dev/zero of=/dev/null bs=200M";

#[test]
fn commands_arrays_and_jobs_behave_as_on_one_node() {
    cluster::run(with_hdfs(), |cluster| {
        let nodes = [(); 2].map(|()| cluster.start_node(Kind::Wharf, &[]));
        let user = User(cluster);
        refusals_stage_nothing(user);
        a_command_keeps_its_status_output_and_variables(user);
        items_and_files_reach_each_task(user);
        limits_and_restarts_are_per_task(user);
        a_job_keeps_its_order(user);
        a_retry_runs_only_what_failed(user);
        a_live_application_can_be_followed_and_stopped(user);
        old_directories_are_swept(user);
        user.wait_until_empty(&nodes.each_ref());
    });
}

fn refusals_stage_nothing(user: User) {
    let cases = [
        ("--queue nightly", "the queue \"nightly\" does not exist; the top ones are: default"),
        ("--queue root", "holds only other queues"),
        ("--mem 100G", "yarn.scheduler.maximum-allocation-mb"),
        ("--cpu 64", "a task asks for 64 CPU"),
        ("--gpu 1", "--gpu and --resource can't be used with --yarn"),
        ("--opportunistic", "--opportunistic can't"),
        ("--file missing.txt", "missing.txt\": No such file"),
        ("--file hdfs://localhost:8020/missing", "/missing"),
        ("--after application_1_0001", "there is no application_1_0001"),
        ("-Dhadoop.security.authentication=kerberos", "Kerberos"),
        ("-Dyarn.resourcemanager.address=127.0.0.1:1", "can't reach 127.0.0.1:1"),
    ];
    for (options, cause) in cases {
        let refused = user.start(&format!("submit --yarn {options}"), "true").finish();
        assert_eq!((refused.status.code(), refused.stdout.as_str()), (Some(125), ""), "{options}");
        assert!(refused.stderr.contains(cause), "{options}: {}", refused.stderr);
    }
    assert_eq!(user.submit("--dry-run --array 1-5", "true"), "valid: it would make 5 allocations");
    assert!(user.0.hdfs().get_file_info("/user/root/.wharf").is_err());
    assert!(user.0.applications().is_empty());
}

fn a_command_keeps_its_status_output_and_variables(user: User) {
    let script = r#"printf '%s|%s|\377' "$GIVEN" "$STAYS_HERE"; echo $WHARF_NODE >&2; exit 3"#;
    let ran = user.start("submit --yarn --wait --name once --tag nightly --env GIVEN=$(hidden)", script).finish();
    let id = ran.stdout.trim();
    assert_eq!(ran.status.code(), Some(3), "{}", ran.stderr);
    let status = user.show(id);
    assert_eq!(
        (&status["id"], &status["state"], &status["counts"]["failed"]),
        (&json!(id), &json!("finished"), &json!(1))
    );
    assert!(!status.to_string().contains("hidden"));
    let logs = user.run(&format!("logs {id}"));
    assert_eq!(logs.stdout, "$(hidden)||\u{fffd}");
    assert_eq!(by_host(&status, "ended"), [(logs.stderr.trim().into(), 1)].into());
    assert_eq!(user.status(id), Some(3));
    // What has ended needs no ResourceManager.
    let away = "-Dyarn.resourcemanager.address=127.0.0.1:1 -Dipc.client.connect.max.retries=0";
    assert_eq!(user.show(&format!("{id}/1 {away}"))["outcome"]["exit_code"], 3);
    user.ok(&format!("stop {id} {away}"));

    let report = &user.0.rest(&format!("apps/{id}"))["app"];
    assert_eq!((&report["finalStatus"], &report["name"]), (&json!("FAILED"), &json!("once")));
    assert!(report["diagnostics"].as_str().unwrap().contains("task 1: exited with code 3"), "{report:#}");
    assert_eq!(http().get(report["trackingUrl"].as_str().unwrap()).call().unwrap().status(), 200);
    let directory = user.0.hdfs().get_file_info(&format!("/user/root/.wharf/{id}")).unwrap();
    assert_eq!(directory.permission, 0o700);
    assert_eq!(user.ok("ps --yarn -a -q --tag Nightly").trim(), id);
    assert_eq!(user.ok("ps --yarn -q"), "");
    assert_eq!(user.ok("node --yarn").matches(" wharf ").count(), 2);
    assert_eq!(user.run("submit --yarn --wait -- no-such-program").status.code(), Some(127));
}

fn items_and_files_reach_each_task(user: User) {
    let root = &user.0.root;
    user.write("items.txt", "\u{feff}a b\r\n\r\n$(c)\r\n");
    fs::create_dir(root.join("tools")).unwrap();
    user.write("tools/greet", "#!/bin/sh\necho $(cat word words packed/tools/word) \"$WHARF_ITEM\"");
    user.write("tools/word", "three");
    user.write("word", "one\n");
    fs::set_permissions(root.join("tools/greet"), fs::Permissions::from_mode(0o755)).unwrap();
    assert!(Command::new("tar").args(["czf", "tools.tgz", "tools"]).current_dir(root).status().unwrap().success());
    let shared = user.0.put("/data/two.txt", b"two\n");
    let files = format!("--file tools --file word --file {shared}#words --archive tools.tgz#packed");
    // Each finds a directory with no trace of the other.
    let id = user.submit(&format!("--wait --each-line items.txt --at-once 1 {files}"), "mkdir mine && tools/greet");
    assert_eq!(user.lines(&id), ["one two three $(c)", "one two three a b"]);
    assert_eq!(user.ok(&format!("logs {id}/2 --prefix")), "2/main | one two three $(c)\n");
    assert_eq!(user.show(&format!("{id}/1"))["item"], "a b");
}

fn limits_and_restarts_are_per_task(user: User) {
    let (began, over) = (user.shared("began"), user.shared("over"));
    fs::create_dir(&began).and_then(|()| fs::set_permissions(&began, fs::Permissions::from_mode(0o777))).unwrap();
    let (began, over) = (began.display(), over.display());
    let script = format!(
        "touch {began}/$WHARF_INDEX; echo $WHARF_ALLOCATION; until [ $(ls {began} | wc -l) = 8 ]; do sleep 0.1; done
         [ $WHARF_INDEX = 2 ] && {HOG}; until [ -e {over} ]; do sleep 0.1; done"
    );
    let id = user.submit(&format!("--array 1-8 --mem 64M --cpu 0.5 {AS_PLANNED}"), &script);
    user.until(&id, "one runs out of memory", |status| status["counts"]["failed"] == 1);
    fs::write(user.shared("over"), "").unwrap();
    assert_eq!(user.status(&id), Some(137));
    let status = user.show(&id);
    assert_eq!(status["counts"]["succeeded"], 7);
    assert_eq!(status["first_failure"]["outcome"]["message"], "ran out of memory; its limit is 64 MiB");
    let mut allocations = user.lines(&id);
    allocations.dedup();
    assert_eq!(allocations.len(), 2, "one YARN container on each node");

    // Each must time out. A stalled machine may need a longer limit for a restart to come before it.
    let restarts_within = |limit: &str| {
        let options = format!("--restart always --restart-backoff 100ms --time-limit {limit}");
        let id = user.submit(&options, "echo again; sleep 0.2");
        assert_eq!(user.status(&id).map(|status| status != 0), Some(true));
        let task = user.show(&format!("{id}/1"));
        assert_eq!(task["outcome"]["reason"], "timeout", "{task:#}");
        task["attempts"][0]["restarts"].as_u64() > Some(0)
    };
    assert!(["2s", "10s", "60s"].into_iter().any(restarts_within), "it was never restarted");
}

fn a_job_keeps_its_order(user: User) {
    let flag = user.shared("served").display().to_string();
    let job = format!(
        r#"name = "pipeline"
        files = [{{ source = "word" }}]
        [[allocations]]
        name = "server"
        [[allocations.containers]]
        command = ["sh", "-c", "echo 1 up; touch up; until [ -e {flag} ]; do sleep 0.1; done"]
        readiness = {{ command = ["test", "-e", "up"] }}
        [[allocations]]
        name = "clients"
        array = "1-3"
        after = ["server:ready"]
        containers = [{{ command = ["sh", "-c", "echo 2 client; touch {flag}"] }}]
        [[allocations]]
        name = "pair"
        after = ["clients", "server"]
        [[allocations.containers]]
        command = ["sh", "-c", "echo 3 $(cat made); exit 4"]
        after = ["maker"]
        [[allocations.containers]]
        name = "maker"
        command = ["cp", "word", "made"]
        [[allocations]]
        after = ["pair/maker"]
        containers = [{{ command = ["echo", "4 after the maker"] }}]
        [[allocations]]
        name = "doomed"
        after = ["pair"]
        containers = [{{ command = ["echo", "never"] }}]"#
    );
    user.write("job.toml", &job);
    let id = user.submit("-f job.toml", "");
    let later = user.submit(&format!("--after {id}"), "echo never");
    assert_eq!(user.status(&id), Some(4));
    assert_eq!(user.lines(&id), ["1 up", "2 client", "2 client", "2 client", "3 one", "4 after the maker"]);
    let doomed = &user.show(&format!("{id}/doomed"))["outcome"];
    assert_eq!(doomed["message"], "it depends on pair, which failed: exited with code 4");
    assert_eq!(user.status(&later), Some(125));
    assert_eq!(user.show(&later)["first_failure"]["outcome"]["reason"], "dependency_failed");
}

fn a_retry_runs_only_what_failed(user: User) {
    user.write("numbers.txt", "1\n2\n3\n4\n");
    let mended = user.shared("mended");
    let script = format!("echo $WHARF_ITEM $(cat word); [ $((WHARF_ITEM % 2)) = 1 -o -e {} ]", mended.display());
    let id = user.submit("--each-line numbers.txt --file word", &script);
    assert_eq!(user.status(&id), Some(1));
    fs::write(mended, "").unwrap();
    fs::remove_file(user.0.root.join("word")).unwrap();
    let again = user.ok(&format!("retry {id} --wait")).trim().to_owned();
    assert_ne!(again, id);
    assert_eq!(user.lines(&again), ["2 one", "4 one"]);
    assert_eq!(user.show(&again)["counts"]["succeeded"], 4);
    assert!(user.run(&format!("retry {again}")).stderr.contains("nothing to retry"));
}

fn a_live_application_can_be_followed_and_stopped(user: User) {
    let script = "[ $WHARF_INDEX = 1 ] && exit; trap 'echo bye; exit' TERM; echo hello; sleep 999 & wait";
    let id = user.submit("--array 1-4%1", script);
    let mut follower = user.start(&format!("logs -f {id}"), "");
    wait_until("the first line", || follower.output() == "hello\n");
    let report = wait_for("progress", || {
        Some(user.0.rest(&format!("apps/{id}"))["app"].clone()).filter(|app| app["progress"] == 25.0)
    });
    let page =
        || http().get(report["trackingUrl"].as_str().unwrap()).call().unwrap().body_mut().read_to_string().unwrap();
    wait_until("the page to show it", || page().contains("2 queued, 1 running, 1 succeeded"));
    let master = report["amRPCAddress"].as_str().unwrap();
    for token in ["", "Bearer 0123"] {
        let stop = http().post(format!("http://{master}/stop")).header("Authorization", token).send(r#"{"by":"x"}"#);
        assert_eq!(stop.unwrap().status(), 401);
    }
    assert!(user.run(&format!("retry {id}")).stderr.contains("has not ended"));

    user.ok(&format!("stop {id}"));
    assert_eq!(follower.succeed().stdout, "hello\nbye\n");
    assert_eq!(user.show(&id)["counts"]["stopped"], 3);
    assert_eq!(user.0.rest(&format!("apps/{id}"))["app"]["finalStatus"], "KILLED");
    assert_eq!(user.ok(&format!("logs {id} --tail 1")), "bye\n");
}

fn old_directories_are_swept(user: User) {
    let exists = |id: &str| user.0.hdfs().get_file_info(&format!("/user/root/.wharf/{id}")).is_ok();
    let kept = user.0.applications()[0]["id"].as_str().unwrap().to_owned();
    let brief = user.submit("--wait -Dwharf.retention=1ms", "true");
    let sweeper = user.submit("-Dwharf.retention=1ms", "sleep 999");
    wait_until("the sweep", || !exists(&brief));
    assert!(exists(&kept) && exists(&sweeper));
    assert!(user.run(&format!("show {brief}")).stderr.contains("has expired"));
    user.ok(&format!("stop --grace 0s {sweeper}"));
}

#[test]
fn stock_nodes_run_tasks_through_the_shipped_binary() {
    cluster::run(with_hdfs(), |cluster| {
        let stock = cluster.start_node(Kind::Stock, &[]);
        let user = User(cluster);
        user.write("word", "one");
        let script = format!("[ $WHARF_INDEX = 7 ] && {HOG}; echo $(cat word) $WHARF_NODE");
        let id = user.submit("--array 1-40 --mem 64M --file word", &script);
        assert_eq!(user.status(&id), Some(137));
        assert_eq!(user.lines(&id), vec![format!("one {}", stock.host); 39]);
        let shown = user.ok(&format!("show {id}"));
        assert!(shown.contains("(stock NodeManager)") && shown.contains("memory is polled"), "{shown}");

        let wharf = cluster.start_node(Kind::Wharf, &[]);
        let id = user.submit(
            &format!("--array 1-2 --long-lived {AS_PLANNED}"),
            "setsid sleep 999 & echo $!; echo $$; exec sleep 999",
        );
        let status = user.until(&id, "both run", |status| status["counts"]["running"] == 2);
        assert_eq!(by_host(&status, "running"), [(stock.host.clone(), 1), (wharf.host.clone(), 1)].into());
        let pids = wait_for("their pids", || Some(user.lines(&id)).filter(|lines| lines.len() == 4));
        let cli = "org.apache.hadoop.yarn.client.cli.ApplicationCLI";
        cluster.spawn("kill", cluster.java(cli).args(["application", "-kill", &id])).succeed();
        wait_until("every process to go", || !pids.iter().any(|pid| is_alive(pid.parse().unwrap())));
        let status: Value = user.show(&id);
        assert_eq!((&status["state"], &status["counts"]["stopped"]), (&json!("finished"), &json!(2)));
        user.wait_until_empty(&[&wharf]);
    });
}
