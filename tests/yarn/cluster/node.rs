//! One node of the cluster, of either kind, on the same settings.

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;

use super::{Cluster, Process, installed, wait_until};

const NODEMANAGER: &str = "org.apache.hadoop.yarn.server.nodemanager.NodeManager";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Stock,
    Wharf,
}

pub struct Node<'a> {
    pub kind: Kind,
    /// A loopback address of its own, since blacklists and attributes go by host.
    pub host: String,
    /// Holds `local`, `logs` and Wharf's `state`.
    pub root: PathBuf,
    pub shuffle_port: u16,
    /// Used at each start. The RPC port is left to the system.
    pub arguments: Vec<String>,
    cluster: &'a Cluster,
    daemon: Option<Process>,
}

impl Cluster {
    /// Starts a node and waits until it has registered. `arguments` are `-DKEY=VALUE`, or flags of `wharf daemon`.
    pub fn start_node(&self, kind: Kind, arguments: &[&str]) -> Node<'_> {
        let mut node = self.node(kind, arguments);
        node.start();
        node
    }

    /// A node that is not started yet.
    pub fn node(&self, kind: Kind, arguments: &[&str]) -> Node<'_> {
        let index = self.nodes_made.replace(self.nodes_made.get() + 1);
        let host = format!("127.0.0.{}", 2 + index);
        let root = self.root.join(format!("node{index}"));
        fs::create_dir(&root).unwrap();
        // Stock's shuffle service listens on every address.
        let shuffle_port = 13562 + u16::from(index);
        let mut all = vec![
            format!("-Dyarn.nodemanager.hostname={host}"),
            format!("-Dyarn.nodemanager.local-dirs={}/local", root.display()),
            format!("-Dyarn.nodemanager.log-dirs={}/logs", root.display()),
            format!("-Dmapreduce.shuffle.port={shuffle_port}"),
        ];
        all.extend(arguments.iter().map(ToString::to_string));
        Node { kind, host, root, shuffle_port, arguments: all, cluster: self, daemon: None }
    }
}

impl Node<'_> {
    /// Starts the daemon, for the first time or again, and does not wait for it.
    pub fn spawn(&mut self) -> &mut Process {
        let mut command = match self.kind {
            Kind::Stock => self.cluster.java(NODEMANAGER),
            Kind::Wharf => self.wharf(&["daemon", "--yarn"]),
        };
        self.daemon.insert(Process::spawn(command.args(&self.arguments), self.root.join("daemon")))
    }

    /// Starts the daemon and waits until the ResourceManager has heard from it.
    pub fn start(&mut self) {
        let registered = format!("NodeManager from node {}(", self.host);
        let registrations = |cluster: &Cluster| cluster.resourcemanager_log().matches(&registered).count();
        let before = registrations(self.cluster);
        self.spawn();
        wait_until("the node to register", || {
            self.daemon().assert_running();
            registrations(self.cluster) > before && self.report()["state"] == "RUNNING"
        });
    }

    /// Waits until the ResourceManager has had a heartbeat that was put together after this call. It logs them only
    /// where it grants opportunistic containers.
    pub fn wait_for_heartbeat(&self) {
        let heard = format!("Node update event from: {}:", self.host);
        let count = || self.cluster.resourcemanager_log().matches(&heard).count();
        let before = count();
        wait_until("two heartbeats", || count() >= before + 2);
    }

    pub fn daemon(&mut self) -> &mut Process {
        self.daemon.as_mut().expect("the node was started")
    }

    /// The ResourceManager's latest report of this host, or null.
    pub fn report(&self) -> Value {
        let reports = self.cluster.nodes().into_iter().filter(|report| report["nodeHostName"] == self.host);
        reports.max_by_key(|report| report["state"] == "RUNNING").unwrap_or_default()
    }

    /// A URL on the node's web port.
    pub fn url(&self, path: &str) -> String {
        format!("http://{}:8042{path}", self.host)
    }

    /// The `wharf` command, aimed at this node.
    pub fn wharf(&self, arguments: &[&str]) -> Command {
        let mut command = self.cluster.command(installed::wharf());
        command.env("WHARF_STATE_DIR", self.root.join("state")).args(arguments);
        command
    }
}

impl Drop for Node<'_> {
    /// Processes end with the namespace, but Wharf's cgroups would stay.
    fn drop(&mut self) {
        let Some(mut daemon) = self.daemon.take().filter(|_| self.kind == Kind::Wharf) else { return };
        let tidy = |arguments: &[&str]| self.cluster.spawn("tidy", &mut self.wharf(arguments)).finish();
        if daemon.is_running() {
            tidy(&["shutdown", "--stop-all"]);
        }
        daemon.kill();
        tidy(&["doctor", "--clean"]);
    }
}
