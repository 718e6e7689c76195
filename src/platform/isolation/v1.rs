//! cgroup v1: a hierarchy per controller. Leaves exist only for memory and the freezer.

use std::{
    fs::File,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    Limits,
    cgroups::{
        Cgroups, Memory, at, create, process_limit, quota, read, set_weight, subtree, value_of, write, write_if_present,
    },
};
use crate::platform::{process, spawn::Entry};

/// The root in each controller's hierarchy. Controllers that are mounted together share one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct V1 {
    memory: PathBuf,
    freezer: PathBuf,
    pids: PathBuf,
    cpuacct: PathBuf,
    cpu: PathBuf,
}

impl V1 {
    pub(super) fn new(root: impl Fn(&str) -> io::Result<PathBuf>) -> io::Result<Self> {
        Ok(Self {
            memory: root("memory")?,
            freezer: root("freezer")?,
            pids: root("pids")?,
            cpuacct: root("cpuacct")?,
            cpu: root("cpu")?,
        })
    }
}

impl Cgroups for V1 {
    /// The CPU comes last: once a child has joined an idle group, it may wait long to run again.
    fn roots(&self) -> Vec<&Path> {
        let mut roots = Vec::new();
        for root in [&self.memory, &self.freezer, &self.pids, &self.cpuacct, &self.cpu] {
            if !roots.contains(&root.as_path()) {
                roots.push(root.as_path());
            }
        }
        roots
    }

    fn create_root(&self) -> io::Result<()> {
        self.roots().into_iter().try_for_each(create)?;
        // Both are inherited. Before Linux 5.11, leaves could otherwise escape their group's limit.
        if read(&self.memory, "memory.use_hierarchy")?.trim() != "1" {
            write(&self.memory, "memory.use_hierarchy", 1)?;
        }
        if value_of(&read(&self.memory, "memory.oom_control")?, "oom_kill_disable") != 0 {
            write(&self.memory, "memory.oom_control", 0)?;
        }
        Ok(())
    }

    fn create_group(&self, group: &str, max_processes: u64) -> io::Result<()> {
        self.roots().iter().try_for_each(|root| create(&root.join(group)))?;
        write(&self.pids.join(group), "pids.max", process_limit(max_processes))
    }

    fn create_leaf(&self, group: &str, leaf: &str) -> io::Result<Entry> {
        let tasks = |root: &Path| {
            let has_leaves = root == self.memory || root == self.freezer;
            let directory = root.join(if has_leaves { leaf } else { group });
            if has_leaves {
                create(&directory)?;
            }
            at(&directory, File::options().write(true).open(directory.join("tasks")))
        };
        self.roots().into_iter().map(tasks).collect::<io::Result<_>>().map(Entry::Files)
    }

    fn limit_memory(&self, group: &str, from_bytes: u64, to_bytes: u64) -> io::Result<()> {
        let directory = self.memory.join(group);
        let value = |bytes: u64| if bytes == 0 { -1 } else { bytes as i64 };
        let memory = |bytes| write(&directory, "memory.limit_in_bytes", value(bytes));
        let with_swap = |bytes| write_if_present(&directory, "memory.memsw.limit_in_bytes", value(bytes));
        // The limit with swap may never be the lower of the two.
        if to_bytes == 0 || (from_bytes != 0 && to_bytes > from_bytes) {
            with_swap(to_bytes)?;
            return memory(to_bytes);
        }
        memory(to_bytes)?;
        if !with_swap(to_bytes).inspect_err(|_| _ = memory(from_bytes))? {
            // Swap is not accounted, so keep the group out of it.
            write(&directory, "memory.swappiness", 0)?;
        }
        Ok(())
    }

    fn limit_cpu(&self, group: &str, from: Option<Limits>, to: Limits) -> io::Result<()> {
        let directory = self.cpu.join(group);
        set_weight(&directory, "cpu.shares", (1_024, 2, 262_144), from, to)?;
        if from.and_then(quota) != quota(to) {
            let set = |quota: i64| write_if_present(&directory, "cpu.cfs_quota_us", quota);
            match set(quota(to).map_or(-1, |quota| quota as i64)) {
                // A cgroup above has a lower ceiling, which holds in any case.
                Err(error) if error.kind() == ErrorKind::InvalidInput => set(-1),
                result => result,
            }?;
        }
        Ok(())
    }

    fn has_cpu_controller(&self) -> bool {
        true
    }

    fn peak_file(&self) -> &'static str {
        "memory.max_usage_in_bytes"
    }

    fn charge_file(&self) -> &'static str {
        "memory.usage_in_bytes"
    }

    fn events_file(&self) -> &'static str {
        "memory.oom_control"
    }

    fn memory(&self, group: &str) -> io::Result<Memory> {
        let stat = read(&self.memory.join(group), "memory.stat")?;
        let [anonymous, cache, shared] = ["total_rss", "total_cache", "total_shmem"].map(|key| value_of(&stat, key));
        Ok(Memory { held_bytes: anonymous + shared, cache_bytes: cache.saturating_sub(shared) })
    }

    fn cpu_time(&self, group: &str) -> io::Result<Duration> {
        let nanoseconds = read(&self.cpuacct.join(group), "cpuacct.usage")?;
        nanoseconds.trim().parse().map(Duration::from_nanos).map_err(io::Error::other)
    }

    fn freeze(&self, name: &str, frozen: bool) -> io::Result<()> {
        write(&self.freezer.join(name), "freezer.state", if frozen { "FROZEN" } else { "THAWED" })
    }

    fn kill(&self, name: &str) {
        // Frozen, it can't fork faster than it is killed. But only what is thawed can die.
        _ = self.freeze(name, true);
        process::signal_listed(|| self.members(name), &[libc::SIGKILL]);
        subtree(&self.freezer.join(name)).iter().for_each(|directory| _ = write(directory, "freezer.state", "THAWED"));
    }
}
