//! What the two versions of cgroups have in common.
//!
//! ```text
//! BASE/wharf-TAG/        the root: one per state directory
//!     KEEPER/            a group: the limits of the allocation that this keeper holds
//!         0/ 1/ ...      leaves: one process tree each
//! ```

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use super::Limits;
use crate::platform::spawn::Entry;

/// The period of a CPU ceiling, in microseconds. It is the kernel's default.
const CPU_PERIOD: u64 = 100_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Memory {
    /// What the kernel can't simply drop.
    pub held_bytes: u64,
    pub cache_bytes: u64,
}

/// Groups and leaves are named by their path from the root.
pub trait Cgroups {
    /// The root in each hierarchy. The first has the memory controller, and all the leaves.
    fn roots(&self) -> Vec<&Path>;

    /// Makes the root if it is missing.
    fn create_root(&self) -> io::Result<()>;

    fn create_group(&self, group: &str, max_processes: u64) -> io::Result<()>;

    fn create_leaf(&self, group: &str, leaf: &str) -> io::Result<Entry>;

    /// Zero is no limit.
    fn limit_memory(&self, group: &str, from_bytes: u64, to_bytes: u64) -> io::Result<()>;

    /// `from` is None for a new group.
    fn limit_cpu(&self, group: &str, from: Option<Limits>, to: Limits) -> io::Result<()>;

    fn has_cpu_controller(&self) -> bool;

    /// The file that holds the bytes charged to a cgroup.
    fn charge_file(&self) -> &'static str;

    /// Holds the most that was ever charged. Under v2, kernels before 5.19 lack it.
    fn peak_file(&self) -> &'static str;

    /// The file that holds a cgroup's `oom_kill` count.
    fn events_file(&self) -> &'static str;

    fn memory(&self, group: &str) -> io::Result<Memory>;

    fn cpu_time(&self, group: &str) -> io::Result<Duration>;

    fn freeze(&self, name: &str, frozen: bool) -> io::Result<()>;

    /// Sends `SIGKILL` to everything in and beneath it, frozen or not.
    fn kill(&self, name: &str);

    /// The processes in and beneath it: work may make cgroups of its own.
    fn members(&self, name: &str) -> Vec<u32> {
        subtree(&self.roots()[0].join(name)).iter().flat_map(|directory| processes(directory)).collect()
    }

    /// Its directories, in the hierarchies where it exists.
    fn directories(&self, name: &str) -> Vec<PathBuf> {
        self.roots().iter().map(|root| root.join(name)).filter(|directory| directory.exists()).collect()
    }

    /// Removes it and all beneath it, and says whether it is gone. One with a process in it stays.
    fn remove(&self, name: &str) -> bool {
        for directory in self.roots().iter().map(|root| root.join(name)) {
            if fs::remove_dir(&directory).is_err_and(|error| error.kind() != ErrorKind::NotFound) {
                subtree(&directory).iter().rev().for_each(|directory| _ = fs::remove_dir(directory));
            }
        }
        self.directories(name).is_empty()
    }

    /// The groups that exist in any hierarchy.
    fn groups(&self) -> Vec<String> {
        let directories = self.roots().into_iter().flat_map(children);
        let mut names: Vec<_> = directories.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Removes the root, unless a group is left in it.
    fn remove_root(&self) {
        self.roots().iter().for_each(|root| _ = fs::remove_dir(root));
    }
}

fn children(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

/// A cgroup and those beneath it, parents first.
pub(super) fn subtree(top: &Path) -> Vec<PathBuf> {
    let mut found = vec![top.to_owned()];
    let mut next = 0;
    while let Some(directory) = found.get(next) {
        found.extend(children(directory));
        next += 1;
    }
    found
}

pub(super) fn processes(directory: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|line| line.parse().ok()).collect()
}

/// Names the path in an error.
pub(super) fn at<T>(path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

pub(super) fn create(directory: &Path) -> io::Result<()> {
    match fs::create_dir(directory) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => at(directory, result),
    }
}

pub(super) fn read(directory: &Path, file: &str) -> io::Result<String> {
    let path = directory.join(file);
    at(&path, fs::read_to_string(&path))
}

pub(super) fn write(directory: &Path, file: &str, value: impl Display) -> io::Result<()> {
    let path = directory.join(file);
    at(&path, File::options().write(true).open(&path).and_then(|mut file| file.write_all(value.to_string().as_bytes())))
}

/// For a file that some kernels lack. Says whether it was there.
pub(super) fn write_if_present(directory: &Path, file: &str, value: impl Display) -> io::Result<bool> {
    match write(directory, file, value) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true),
    }
}

/// The value on the line `KEY VALUE`, or zero.
pub(super) fn value_of(text: &str, key: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.split_ascii_whitespace().next()?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}

/// Sets the class and the weight. `scale` is the weight of one core, and the least and most allowed.
pub(super) fn set_weight(
    directory: &Path,
    file: &str,
    (core, least, most): (u64, u64, u64),
    from: Option<Limits>,
    to: Limits,
) -> io::Result<()> {
    let weight = |limits: Limits| (!limits.idle).then(|| (limits.cpu.0 * core / 1_000).clamp(least, most));
    let before = from.map_or(Some(core), weight);
    match weight(to) {
        after if after == before => Ok(()),
        // `cpu.idle` came with Linux 5.15.
        None if write_if_present(directory, "cpu.idle", 1)? => Ok(()),
        None => write(directory, file, least),
        Some(after) => {
            if before.is_none() {
                write_if_present(directory, "cpu.idle", 0)?;
            }
            write(directory, file, after)
        }
    }
}

/// The microseconds of each period that it may use, if it has a ceiling.
pub(super) fn quota(limits: Limits) -> Option<u64> {
    const LEAST: u64 = 1_000;
    limits.cpu_cap.then(|| (limits.cpu.0 * CPU_PERIOD / 1_000).max(LEAST))
}

/// `pids.max` refuses more than the kernel could ever run.
pub(super) fn process_limit(max_processes: u64) -> u64 {
    max_processes.min(4 << 20)
}
