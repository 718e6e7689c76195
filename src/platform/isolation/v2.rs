//! cgroup v2: one hierarchy, in which a cgroup holds either processes or children with controllers.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::{
    Limits,
    cgroups::{
        Cgroups, Memory, at, create, process_limit, processes, quota, read, set_weight, value_of, write,
        write_if_present,
    },
};
use crate::platform::{
    process::{self, Stat},
    spawn::Entry,
};

/// The cgroup that Wharf's own processes move into, so that the one they were in can have children.
pub(super) const OWN_LEAF: &str = "wharf-daemon";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct V2 {
    root: PathBuf,
    /// Which controllers are delegated, besides memory.
    pub(super) cpu: bool,
    pub(super) pids: bool,
}

impl V2 {
    pub(super) fn new(base: &Path, name: &str) -> io::Result<Self> {
        let controllers = read(base, "cgroup.controllers")?;
        let has = |wanted| controllers.split_ascii_whitespace().any(|controller| controller == wanted);
        if !has("memory") {
            return Err(io::Error::other(format!("{} has no memory controller", base.display())));
        }
        Ok(Self { root: base.join(name), cpu: has("cpu"), pids: has("pids") })
    }

    fn base(&self) -> &Path {
        self.root.parent().expect("the root was made by a join")
    }

    /// Checks, changing nothing, that a process in `own` could work here. Gives the processes to move first.
    pub(super) fn check(&self, own: &Path) -> io::Result<Vec<u32>> {
        let base = self.base();
        // Placing a process takes the right to write where its old and new cgroups meet.
        let meeting = base.ancestors().find(|ancestor| own.starts_with(ancestor)).unwrap_or(base);
        for path in [base.to_owned(), base.join("cgroup.subtree_control"), meeting.join("cgroup.procs")] {
            at(&path, access(&path, AccessFlags::W_OK).map_err(io::Error::from))?;
        }
        // The machine's top cgroup alone has no type, and may hold both processes and children.
        let inside = if base.join("cgroup.type").exists() { processes(base) } else { Vec::new() };
        match inside.iter().find(|&&pid| !is_ours(pid)) {
            None => Ok(inside),
            Some(pid) => Err(io::Error::other(format!(
                "{} also holds process {pid}, which is not Wharf's; give the daemon a cgroup of its own",
                base.display()
            ))),
        }
    }

    /// Moves `inside` out of the way, and hands the controllers down.
    pub(super) fn claim(&self, inside: &[u32]) -> io::Result<()> {
        if !inside.is_empty() {
            let leaf = self.base().join(OWN_LEAF);
            create(&leaf)?;
            // One that has exited can't be moved. Any other failure shows in the next step.
            inside.iter().for_each(|pid| _ = write(&leaf, "cgroup.procs", pid));
        }
        self.hand_down(self.base())
    }

    fn hand_down(&self, directory: &Path) -> io::Result<()> {
        let (cpu, pids) = (if self.cpu { " +cpu" } else { "" }, if self.pids { " +pids" } else { "" });
        write(directory, "cgroup.subtree_control", format_args!("+memory{cpu}{pids}"))
    }
}

/// This process, a child of it, or a parent that runs the same program, as its restarter does.
fn is_ours(pid: u32) -> bool {
    let program = |pid: u32| fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()));
    let own = std::process::id();
    pid == own
        || Stat::of(pid).is_some_and(|stat| stat.parent == own)
        || (pid == std::os::unix::process::parent_id() && program(pid) == program(own))
}

impl Cgroups for V2 {
    fn roots(&self) -> Vec<&Path> {
        vec![&self.root]
    }

    fn create_root(&self) -> io::Result<()> {
        create(&self.root)?;
        self.hand_down(&self.root)
    }

    fn create_group(&self, group: &str, max_processes: u64) -> io::Result<()> {
        let directory = self.root.join(group);
        create(&directory)?;
        // Each leaf needs an OOM count and perhaps a memory limit of its own, and nothing else.
        write(&directory, "cgroup.subtree_control", "+memory")?;
        if self.pids { write(&directory, "pids.max", process_limit(max_processes)) } else { Ok(()) }
    }

    fn create_leaf(&self, _group: &str, leaf: &str) -> io::Result<Entry> {
        let directory = self.root.join(leaf);
        create(&directory)?;
        at(&directory, File::open(&directory)).map(Entry::Directory)
    }

    fn limit_memory(&self, group: &str, from_bytes: u64, to_bytes: u64) -> io::Result<()> {
        let directory = self.root.join(group);
        if from_bytes == 0 || to_bytes == 0 {
            write_if_present(&directory, "memory.swap.max", if to_bytes == 0 { "max" } else { "0" })?;
        }
        write(&directory, "memory.max", if to_bytes == 0 { "max".into() } else { to_bytes.to_string() })
    }

    fn limit_cpu(&self, group: &str, from: Option<Limits>, to: Limits) -> io::Result<()> {
        if self.cpu {
            let directory = self.root.join(group);
            set_weight(&directory, "cpu.weight", (100, 1, 10_000), from, to)?;
            if from.and_then(quota) != quota(to) {
                write_if_present(&directory, "cpu.max", quota(to).map_or("max".into(), |quota| quota.to_string()))?;
            }
        }
        Ok(())
    }

    fn has_cpu_controller(&self) -> bool {
        self.cpu
    }

    fn peak_file(&self) -> &'static str {
        "memory.peak"
    }

    fn charge_file(&self) -> &'static str {
        "memory.current"
    }

    fn events_file(&self) -> &'static str {
        "memory.events"
    }

    fn memory(&self, group: &str) -> io::Result<Memory> {
        let stat = read(&self.root.join(group), "memory.stat")?;
        let [anonymous, cache, shared] = ["anon", "file", "shmem"].map(|key| value_of(&stat, key));
        Ok(Memory { held_bytes: anonymous + shared, cache_bytes: cache.saturating_sub(shared) })
    }

    fn cpu_time(&self, group: &str) -> io::Result<Duration> {
        Ok(Duration::from_micros(value_of(&read(&self.root.join(group), "cpu.stat")?, "usage_usec")))
    }

    fn freeze(&self, name: &str, frozen: bool) -> io::Result<()> {
        write(&self.root.join(name), "cgroup.freeze", u8::from(frozen))
    }

    fn kill(&self, name: &str) {
        // `cgroup.kill` came with Linux 5.14. A frozen process can't fork, but does die.
        if write(&self.root.join(name), "cgroup.kill", 1).is_err() {
            _ = self.freeze(name, true);
            process::signal_listed(|| self.members(name), &[libc::SIGKILL]);
        }
    }
}
