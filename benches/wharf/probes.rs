//! What processes cost, read from `/proc`.

use std::{collections::BTreeMap, fs, path::Path};

fn pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Those whose name begins with `name` and whose environment holds `mark`.
pub fn processes(name: &str, mark: &str) -> Vec<u32> {
    pids()
        .filter(|pid| {
            read(format!("/proc/{pid}/comm")).starts_with(name) && read(format!("/proc/{pid}/environ")).contains(mark)
        })
        .collect()
}

pub fn pss_kib(pids: &[u32]) -> f64 {
    let of = |pid: &u32| -> Option<f64> {
        read(format!("/proc/{pid}/smaps_rollup"))
            .lines()
            .find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok())
    };
    pids.iter().filter_map(of).sum()
}

/// Seconds on a CPU so far, by the name of the thread, with any number at its end cut off.
pub fn cpu_by_thread(pids: &[u32]) -> BTreeMap<String, f64> {
    let mut seconds = BTreeMap::new();
    for task in pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten()) {
        let nanos = read(task.path().join("schedstat")).split(' ').next().and_then(|field| field.parse::<f64>().ok());
        let name = read(task.path().join("comm")).trim_end_matches(|c: char| !c.is_alphabetic()).to_owned();
        *seconds.entry(name).or_default() += nanos.unwrap_or(0.0) / 1e9;
    }
    seconds
}

pub fn disk_mib(path: &Path) -> f64 {
    use std::os::unix::fs::MetadataExt;
    let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| disk_mib(&entry.path())).sum::<f64>();
    inside + path.symlink_metadata().map_or(0.0, |metadata| metadata.blocks() as f64 / 2_048.0)
}
