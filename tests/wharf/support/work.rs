//! Work in known states, and what Wharf keeps on the machine for it.

use std::{fs, path::PathBuf};

use serde_json::Value;
use wharfd::model::{Outcome, Until};

use super::{Builder, Daemon, Ran, for_each_isolation, is_alive, processes_of, until};

/// Runs a test once for each back end, with a builder that is set to it.
pub fn with_each_back_end(test: impl Fn(Builder)) {
    for_each_isolation(|isolation| test(Daemon::builder().setting("isolation", isolation.as_str())));
}

pub fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}

pub fn is_named(pid: u32, name: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim() == name)
}

#[track_caller]
pub fn keeper_of(pid: u32) -> u32 {
    let mut ancestors = std::iter::successors(Some(pid), |pid| parent_of(*pid));
    ancestors.find(|pid| is_named(*pid, "wharf-keeper")).expect("it has a keeper")
}

/// Wharf's cgroups that hold this process, each as the directory that its daemon made.
pub fn cgroup_roots_of(pid: u32) -> Vec<PathBuf> {
    let lines = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let root = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let end =
            path.rfind("wharf-").map(|start| path[start..].find('/').map_or(path.len(), |length| start + length))?;
        Some(PathBuf::from("/sys/fs/cgroup").join(controllers).join(&path[..end])).filter(|path| path.exists())
    };
    lines.lines().filter_map(root).collect()
}

/// A running `sh` with a child that has left its session.
pub struct Tree {
    pub id: String,
    pub main: u32,
    pub child: u32,
}

impl Tree {
    pub fn is_alive(&self) -> bool {
        is_alive(self.main) && is_alive(self.child)
    }

    pub fn is_gone(&self) -> bool {
        !is_alive(self.main) && !is_alive(self.child)
    }
}

impl Daemon {
    /// Submits a shell script with these options, and gives its id.
    #[track_caller]
    pub fn submit_script(&self, options: &[&str], script: &str) -> String {
        self.wharf([&["submit"], options, &["--", "sh", "-c", script]].concat()).line()
    }

    #[track_caller]
    pub fn running_pid(&self, id: &str) -> u32 {
        until("it runs", || self.allocation(id).containers[0].pid)
    }

    #[track_caller]
    pub fn start_tree(&self, options: &[&str]) -> Tree {
        let id = self.submit_script(options, "setsid sleep 999 & echo $! > child-$WHARF_ALLOCATION; wait");
        let child = until("its child runs", || self.read(&format!("child-{id}")).strip_suffix('\n')?.parse().ok());
        Tree { main: self.running_pid(&id), child, id }
    }

    /// Waits for an allocation to end.
    #[track_caller]
    pub fn outcome(&self, id: &str) -> Outcome {
        let ended = self.client().allocation(id).poll(Until::Finished, super::PATIENCE / 2).unwrap();
        ended
            .outcome
            .clone()
            .filter(|_| ended.ended_at.is_some())
            .unwrap_or_else(|| panic!("it never ended: {ended:?}"))
    }

    #[track_caller]
    pub fn fault(&self, fault: Value) {
        self.http("POST /v1/faults", fault.to_string()).is(200);
    }

    /// Its keepers or its zygote, by process name.
    pub fn helpers(&self, name: &str) -> Vec<u32> {
        processes_of(&self.state_dir()).into_iter().filter(|pid| is_named(*pid, name)).collect()
    }

    /// Runs a script as the first process of new PID and mount namespaces, which end with it, and
    /// with `up` and `until_true` defined. The test must be root.
    #[track_caller]
    pub fn in_namespaces(&self, script: &str) -> Ran {
        const PRELUDE: &str = r#"set -eu
            until_true() { n=0; until eval "$1"; do n=$((n + 1)); [ $n -lt 1500 ] || { echo "never: $1" >&2; exit 1; }; sleep 0.03; done; }
            up() { wharf daemon & daemon=$!; until_true 'wharf node > /dev/null 2>&1'; }
        "#;
        self.binary();
        let mut command = self.program("unshare", None);
        Ran::of(command.args([
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "bash",
            "-c",
            &format!("{PRELUDE}{script}"),
        ]))
    }
}
