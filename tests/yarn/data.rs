//! HDFS as a source of files, and who may read logs.

use std::fs;

use serde_json::json;

use crate::cluster::{self, Kind, Options, http, wait_until};

#[test]
fn local_work_takes_files_and_directories_from_hdfs_and_sees_each_change() {
    cluster::run(Options { hdfs: true, ..Options::default() }, |cluster| {
        let node = cluster.start_node(Kind::Wharf, &["--yarn-local-work", "--cpu", "8", "--mem", "8G"]);
        let run = |source: &str, path: &str| {
            cluster.spawn("run", &mut node.wharf(&["run", "--file", source, "--", "cat", path])).finish()
        };
        for text in ["first", "other"] {
            let url = cluster.put("/data/deep/file", text.as_bytes());
            assert_eq!(run(&url, "file").stdout, text);
            assert_eq!(run("hdfs:///data", "data/deep/file").stdout, text);
        }
        let beside_yarn = ["run", "--opportunistic", "--file", "hdfs:///data/deep/file", "--", "wc", "-w", "file"];
        let full = cluster.start_node(Kind::Wharf, &["--yarn-local-work", "--cpu", "4"]);
        assert_eq!(cluster.spawn("run", &mut full.wharf(&beside_yarn)).succeed().stdout, "1 file\n");
        let missing = run("hdfs:///nothing", "nothing");
        assert_eq!(missing.status.code(), Some(125));
        assert!(missing.stderr.contains("not found: /nothing"), "{}", missing.stderr);
    });
}

#[test]
fn a_resource_is_public_only_if_everyone_can_reach_and_read_it() {
    cluster::run(Options { hdfs: true, ..Options::default() }, |cluster| {
        let node = cluster.start_node(Kind::Wharf, &[]);
        let (mut master, url) = (cluster.master(), cluster.put("/data/file", b"text"));
        let cases = [(0o711, 0o640, "PUBLIC", -1000), (0o750, 0o644, "PUBLIC", -1000), (0o700, 0o600, "PRIVATE", 0)];
        for (container, (directory, file, visibility, exit)) in master.grants(&node, 3, 64).iter().zip(cases) {
            cluster.hdfs().set_permission("/data", directory).unwrap();
            cluster.hdfs().set_permission("/data/file", file).unwrap();
            let resources = json!({"link": {"url": url, "visibility": visibility}});
            master.on(container, "start", json!({"commands": ["grep text link"], "resources": resources})).unwrap();
            let status = master.reach(container, "DONE");
            assert_eq!(status["exit"], exit, "{status}");
            assert_eq!(status["diagnostics"].to_string().contains("not everyone may read it"), exit != 0, "{status}");
        }
    });
}

#[test]
fn applications_share_a_public_file_and_as_another_user_cannot_alter_it() {
    cluster::run(Options { hdfs: true, ..Options::default() }, |cluster| {
        let node = cluster.start_node(Kind::Wharf, &[]);
        let resources = json!({"link": {"url": cluster.put("/file", b"text"), "visibility": "PUBLIC"}});
        let alter = if nix::unistd::Uid::effective().is_root() { "! chmod u+w link" } else { "true" };
        for _ in 0..2 {
            let mut master = cluster.master();
            let containers = master.grants(&node, 1, 64);
            let command = format!("grep text link && {alter}");
            master
                .call("run", json!({"containers": containers, "commands": [command], "resources": resources}))
                .unwrap();
            master.finish();
        }
        assert_eq!(fs::read_dir(node.root.join("local/filecache")).unwrap().count(), 1);
    });
}

#[test]
fn yarn_logs_signs_in_and_a_link_to_the_daemons_token_gives_it_nothing() {
    let settings = vec![("yarn.acl.enable", "true".into()), ("yarn.admin.acl", " ".into())];
    cluster::run(Options { settings, ..Options::default() }, |cluster| {
        let node = cluster.start_node(Kind::Wharf, &[]);
        let mut master = cluster.master();
        let (application, container) = (master.application.clone(), master.grants(&node, 1, 64).remove(0));
        let token_file = node.root.join("state/token");
        let token = fs::read_to_string(&token_file).unwrap();
        let link = format!("ln -s {} <LOG_DIR>/stderr", token_file.display());
        master.start(&container, &format!("{link}; expr 6000 + 789 > <LOG_DIR>/stdout; sleep 300"));

        let url = node.url(&format!("/ws/v1/node/containers/{}/logs/stdout", container.id));
        let owner = wharfd::platform::users::current().unwrap().name;
        wait_until("the output", || {
            let mut reply = http().get(&url).query("user.name", &owner).call().unwrap();
            reply.body_mut().read_to_string().unwrap().contains("\n6789\n")
        });
        assert_eq!(http().get(&url).call().unwrap().status(), 403);

        let check = || {
            let logs = cluster.yarn_logs(&["-applicationId", &application]);
            assert!(logs.stdout.contains("\n6789\n") && !logs.stdout.contains(token.trim()), "{logs:?}");
        };
        check();
        master.finish();
        wait_until("the logs to be aggregated", || !node.root.join("logs").join(&application).exists());
        check();
    });
}
