//! `wharf submit --yarn`: Wharf as the client and the master, against a real ResourceManager and HDFS.

mod commands;
mod failures;
mod placement;

use std::{collections::BTreeMap, fs, path::PathBuf};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use crate::cluster::{Cluster, Finished, Node, Options, Process, wait_for, wait_until, wharf_binary};

/// For a test of how work spreads: on a stalled machine, a grant that is merely late would be asked for elsewhere.
const AS_PLANNED: &str = "-Dwharf.grant-timeout=5m";

fn with_hdfs() -> Options {
    Options { hdfs: true, ..Options::default() }
}

/// A user on a machine that has Hadoop's configuration and no daemon.
#[derive(Clone, Copy)]
struct User<'a>(&'a Cluster);

impl User<'_> {
    /// `words` are split at spaces. A script follows them as the command.
    fn start(self, words: &str, script: &str) -> Process {
        let mut command = self.0.command(wharf_binary());
        command.env("WHARF_STATE_DIR", "/nonexistent").env("HADOOP_USER_NAME", "root").env("STAYS_HERE", "1");
        command.args(words.split_whitespace()).args(["--", "sh", "-c", script].iter().filter(|_| !script.is_empty()));
        self.0.spawn("wharf", &mut command)
    }

    fn run(self, words: &str) -> Finished {
        self.start(words, "").finish()
    }

    fn ok(self, words: &str) -> String {
        self.start(words, "").succeed().stdout
    }

    fn submit(self, options: &str, script: &str) -> String {
        self.start(&format!("submit --yarn {options}"), script).succeed().stdout.trim().into()
    }

    fn show(self, id: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("show {id} --json"))).unwrap()
    }

    fn until(self, id: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || {
            let status = self.show(id);
            assert!(holds(&status) || status["state"] != "finished", "it ended before {what}: {status:#}");
            holds(&status).then_some(status)
        })
    }

    fn status(self, id: &str) -> Option<i32> {
        self.run(&format!("wait {id}")).status.code()
    }

    /// The lines that it has printed, sorted.
    fn lines(self, id: &str) -> Vec<String> {
        let mut lines: Vec<_> = self.ok(&format!("logs {id}")).lines().map(String::from).collect();
        lines.sort();
        lines
    }

    /// A path that tasks on every node can write.
    fn shared(self, name: &str) -> PathBuf {
        self.0.root.join("shared").join(name)
    }

    fn write(self, name: &str, text: &str) {
        fs::write(self.0.root.join(name), text).unwrap();
    }

    /// Until the ResourceManager counts no container anywhere, and no node has live work.
    fn wait_until_empty(self, nodes: &[&Node]) {
        wait_until("every container to go", || self.0.nodes().iter().all(|node| node["numContainers"] == 0));
        for node in nodes {
            let listed = || self.0.spawn("ps", &mut node.wharf(&["ps", "-q"])).succeed().stdout;
            wait_until("the node to be empty", || listed().is_empty());
        }
    }

    /// The process of an application's master, on the Wharf node that has it.
    fn master_pid(self, id: &str, nodes: &[&Node]) -> i32 {
        let status = self.until(id, "it has a master", |status| status["cluster"]["master"].is_string());
        let node = nodes.iter().find(|node| status["cluster"]["master"] == node.host.as_str()).unwrap();
        let listed = self.0.spawn("ps", &mut node.wharf(&["ps", "--json"])).succeed().stdout;
        let listed: Value = serde_json::from_str(&listed).unwrap();
        let is_master = |each: &&Value| each["reusable"] == false;
        let master = listed["allocations"].as_array().unwrap().iter().find(is_master).unwrap();
        master["containers"][0]["pid"].as_i64().unwrap() as i32
    }
}

/// The hosts where it has tasks of this kind, `running` or `ended`, and how many.
fn by_host(status: &Value, kind: &str) -> BTreeMap<String, u64> {
    let hosts = status["cluster"]["hosts"].as_object().unwrap().iter();
    hosts.map(|(host, tasks)| (host.clone(), tasks[kind].as_u64().unwrap())).filter(|(_, count)| *count > 0).collect()
}

fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// It may have ended by itself.
fn kill_now(pid: i32) {
    kill(Pid::from_raw(pid), Signal::SIGKILL).ok();
}
