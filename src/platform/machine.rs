//! What this machine has to offer, as far as the daemon may use it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nix::{
    sched::{CpuSet, sched_getaffinity},
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        statvfs::statvfs,
    },
    unistd::Pid,
};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::model::{Cpu, Size};

/// The machine's CPU and memory, within this process's CPU affinity and the limits of its cgroups.
pub fn capacity() -> (Cpu, Size) {
    let mut system = system_memory();
    let cores = match sched_getaffinity(Pid::from_raw(0)) {
        Ok(set) => (0..CpuSet::count()).filter(|&core| set.is_set(core) == Ok(true)).count(),
        // The machine has more cores than a set can name.
        Err(_) => {
            system.refresh_cpu_list(CpuRefreshKind::nothing());
            system.cpus().len()
        }
    };
    let cpu = cpu_quota(Path::new("/")).into_iter().fold(Cpu(cores as u64 * Cpu::ONE.0), Cpu::min);

    let own = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[own]),
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    let limit = system.process(own).and_then(|process| process.cgroup_limits());
    (cpu, Size(limit.map_or(u64::MAX, |limit| limit.total_memory).min(system.total_memory())))
}

/// What can still be had before anything is killed. Cache that the kernel can drop counts as available.
pub fn available_memory() -> Size {
    cgroup_headroom(Path::new("/")).into_iter().fold(Size(system_memory().available_memory()), Size::min)
}

fn system_memory() -> System {
    let mut system = System::new().expect("sysinfo supports Linux");
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    system
}

/// The values to put in `CUDA_VISIBLE_DEVICES`, one for each NVIDIA GPU that the daemon may use.
pub fn gpus() -> Vec<String> {
    gpus_in(Path::new("/"), std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref())
}

/// What an ordinary user can still write.
pub fn free_disk(path: &Path) -> io::Result<Size> {
    let disk = statvfs(path)?;
    Ok(Size(disk.blocks_available().saturating_mul(disk.fragment_size())))
}

pub fn hostname() -> String {
    System::host_name().unwrap_or_else(|_| "localhost".into())
}

/// Raises the soft limit to the hard one, and gives the soft limit as it was: workloads should get that one.
pub fn raise_open_files_limit() -> io::Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(soft)
}

fn cpu_quota(root: &Path) -> Option<Cpu> {
    let quota = |cgroup: &PathBuf| {
        let (quota, period) = match fs::read_to_string(cgroup.join("cpu.max")) {
            Ok(both) => {
                both.trim().split_once(' ').and_then(|(quota, period)| quota.parse().ok().zip(period.parse().ok()))?
            }
            Err(_) => (number(cgroup, "cpu.cfs_quota_us")?, number(cgroup, "cpu.cfs_period_us")?),
        };
        Some(Cpu((quota * Cpu::ONE.0).checked_div(period)?.max(1)))
    };
    own_cgroups(root, "cpu").iter().filter_map(quota).min()
}

/// sysinfo's free memory for a cgroup counts its cache as used, and would read as none after any large copy.
fn cgroup_headroom(root: &Path) -> Option<Size> {
    let headroom = |cgroup: &PathBuf| {
        let (limit, used, cache_keys) = match number(cgroup, "memory.max") {
            Some(limit) => (limit, "memory.current", &["active_file", "inactive_file", "slab_reclaimable"][..]),
            None => (
                number(cgroup, "memory.limit_in_bytes").filter(|&limit| limit <= Size::MOST.0)?,
                "memory.usage_in_bytes",
                &["total_active_file", "total_inactive_file"][..],
            ),
        };
        let stat = fs::read_to_string(cgroup.join("memory.stat")).ok()?;
        let rows = stat.lines().filter_map(|line| line.split_once(' ')).filter(|(key, _)| cache_keys.contains(key));
        let cache: u64 = rows.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        Some(Size(limit.saturating_sub(number(cgroup, used)?.saturating_sub(cache))))
    };
    own_cgroups(root, "memory").iter().filter_map(headroom).min()
}

/// `None` also for `max` and `-1`, which mean no limit.
fn number(cgroup: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(cgroup.join(file)).ok()?.trim().parse().ok()
}

/// The directories of this process's cgroup for a controller, and of every ancestor that is mounted.
fn own_cgroups(root: &Path, controller: &str) -> Vec<PathBuf> {
    let read = |file| fs::read_to_string(root.join("proc/self").join(file)).unwrap_or_default();
    let (memberships, mounts) = (read("cgroup"), read("mountinfo"));
    let names_it = |list: &str| list.split(',').any(|name| name == controller);
    let rows = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let Some((controllers, path)) = rows().find(|row| names_it(row.0)).or_else(|| rows().find(|row| row.0.is_empty()))
    else {
        return Vec::new();
    };
    let chain = |line: &str| {
        let (mount, source) = line.split_once(" - ")?;
        let (mount, source): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), source.split(' ').collect());
        let holds_it = match source[..] {
            ["cgroup2", ..] => controllers.is_empty(),
            ["cgroup", _, options] => names_it(options),
            _ => false,
        };
        let below = Path::new(path).strip_prefix(mount.get(3)?).ok().filter(|_| holds_it)?;
        let top = root.join(mount.get(4)?.trim_start_matches('/'));
        Some(below.ancestors().map(|ancestor| top.join(ancestor)).collect())
    };
    mounts.lines().find_map(chain).unwrap_or_default()
}

fn gpus_in(root: &Path, visible: Option<&str>) -> Vec<String> {
    let mut buses: Vec<_> =
        fs::read_dir(root.join("proc/driver/nvidia/gpus")).into_iter().flatten().flatten().collect();
    buses.sort_by_key(fs::DirEntry::file_name);
    let uuid = |bus: &fs::DirEntry| {
        let information = fs::read_to_string(bus.path().join("information")).ok()?;
        let field = |name| information.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()));
        // A container sees every GPU of its host here, but has device nodes only for its own.
        let usable = root.join(format!("dev/nvidia{}", field("Device Minor:")?)).exists();
        (usable && field("GPU Excluded:").is_none_or(|excluded| excluded != "Yes"))
            .then(|| field("GPU UUID:").unwrap_or_default())
    };
    let uuids: Vec<String> = buses.iter().filter_map(uuid).collect();

    let Some(visible) = visible else {
        // A UUID names the same GPU whatever order CUDA counts them in. The driver shows `?`s until it has read one.
        let all_known = uuids.iter().all(|uuid| uuid.starts_with("GPU-") && !uuid.contains('?'));
        return if all_known { uuids } else { (0..uuids.len()).map(|index| index.to_string()).collect() };
    };
    let names_one = |entry: &&str| match entry.parse::<usize>() {
        Ok(index) => index < uuids.len(),
        Err(_) if entry.starts_with("GPU-") => uuids.iter().any(|uuid| uuid.starts_with(entry) || uuid.contains('?')),
        Err(_) => entry.starts_with("MIG-") && !uuids.is_empty(),
    };
    // Like CUDA, stop at the first entry that names no GPU.
    let mut chosen: Vec<String> = Vec::new();
    for entry in visible.split(',').map(str::trim).take_while(names_one) {
        if !chosen.iter().any(|earlier| earlier == entry) {
            chosen.push(entry.into());
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn the_tightest_v2_ancestor_limits_and_cache_is_available() {
        let root = tree(&[
            ("proc/self/cgroup", "0::/a/b\n"),
            (
                "proc/self/mountinfo",
                "1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 / /cg rw shared:4 - cgroup2 cgroup2 rw\n",
            ),
            ("cg/a/cpu.max", "150000 100000\n"),
            ("cg/a/memory.max", "1000\n"),
            ("cg/a/memory.current", "900\n"),
            ("cg/a/memory.stat", "anon 300\nfile 600\nshmem 100\nactive_file 200\ninactive_file 300\n"),
            ("cg/a/b/cpu.max", "max 100000\n"),
            ("cg/a/b/memory.max", "max\n"),
        ]);
        assert_eq!(cpu_quota(root.path()), Some(Cpu(1_500)));
        assert_eq!(cgroup_headroom(root.path()), Some(Size(600)));
    }

    #[test]
    fn v1_limits_are_found_under_a_containers_partial_mount() {
        let mounts = "1 0 0:1 / /cg/unified rw - cgroup2 cgroup2 rw\n2 0 0:2 /box /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
            3 0 0:3 /box /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n4 0 0:4 /box /cg/memory rw - cgroup cgroup rw,memory\n";
        let root = tree(&[
            ("proc/self/cgroup", "4:memory:/box\n3:cpuset:/box\n2:cpu,cpuacct:/box/job\n0::/\n"),
            ("proc/self/mountinfo", mounts),
            ("cg/cpu/cpu.cfs_quota_us", "50000\n"),
            ("cg/cpu/cpu.cfs_period_us", "100000\n"),
            ("cg/cpu/job/cpu.cfs_quota_us", "-1\n"),
            ("cg/memory/memory.limit_in_bytes", "1000\n"),
            ("cg/memory/memory.usage_in_bytes", "1000\n"),
            ("cg/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 250\n"),
        ]);
        assert_eq!(cpu_quota(root.path()), Some(Cpu(500)));
        assert_eq!(cgroup_headroom(root.path()), Some(Size(250)));
    }

    #[test]
    fn gpus_are_those_with_a_device_node_that_the_daemon_may_see() {
        let information = |uuid, minor| {
            format!("Model: \t Card\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n")
        };
        let root = tree(&[
            ("proc/driver/nvidia/gpus/0000:41:00.0/information", &information("GPU-bbbb", 0)),
            ("proc/driver/nvidia/gpus/0000:01:00.0/information", &information("GPU-aaaa", 2)),
            ("proc/driver/nvidia/gpus/0000:81:00.0/information", &information("GPU-cccc", 1)),
            ("dev/nvidia0", ""),
            ("dev/nvidia2", ""),
        ]);
        let gpus = |visible| gpus_in(root.path(), visible);
        assert_eq!(gpus(None), ["GPU-aaaa", "GPU-bbbb"]);
        assert_eq!(gpus(Some("1, 1,0")), ["1", "0"]);
        assert_eq!(gpus(Some("GPU-bb,7,0")), ["GPU-bb"]);
        for none in ["", "-1", "GPU-cccc", "NoDevFiles"] {
            assert!(gpus(Some(none)).is_empty(), "{none}");
        }
        fs::write(root.path().join("proc/driver/nvidia/gpus/0000:01:00.0/information"), information("GPU-????", 2))
            .unwrap();
        assert_eq!(gpus(None), ["0", "1"]);
        assert!(gpus_in(tree(&[]).path(), Some("0")).is_empty());
    }

    #[test]
    fn this_machine_has_no_more_available_than_it_has() {
        let (cpu, memory) = capacity();
        assert!(cpu > Cpu(0) && cpu.cores() < std::thread::available_parallelism().unwrap().get() as f64 + 1.0);
        assert!((Size(1)..=memory).contains(&available_memory()));
    }
}
