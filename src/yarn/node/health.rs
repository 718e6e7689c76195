//! The checks by which a stock node calls itself unhealthy. That aborts all its containers, so there are no others.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nix::{
    sys::statvfs::statvfs,
    unistd::{AccessFlags, access},
};
use parking_lot::Mutex;
use tokio::{task::spawn_blocking, time::sleep};

use super::now_ms;
use crate::{
    platform::script,
    yarn::{
        conf::{Conf, ConfError},
        proto::Health,
    },
};

#[derive(Default)]
pub struct Checks {
    scripts: Vec<Script>,
    disks: Option<Disks>,
    /// By check.
    problems: Mutex<BTreeMap<String, String>>,
    checked_ms: Mutex<i64>,
}

struct Script {
    name: String,
    path: PathBuf,
    arguments: Vec<String>,
    interval: Duration,
    patience: Duration,
}

#[derive(Clone)]
struct Disks {
    /// Each setting's directories.
    groups: [(&'static str, Vec<PathBuf>); 2],
    interval: Duration,
    min_good: f64,
    max_used_percent: f64,
    min_free_mb: u64,
}

impl Checks {
    pub fn read(conf: &Conf, local: &[PathBuf], logs: &[PathBuf]) -> Result<Self, ConfError> {
        let mut scripts = Vec::new();
        for name in conf.list("yarn.nodemanager.health-checker.scripts") {
            let own = |key: &str| format!("yarn.nodemanager.health-checker.{name}.{key}");
            let time = |key: &str| {
                let shared = conf.millis(&format!("yarn.nodemanager.health-checker.{key}"))?;
                Ok(conf.optional(&own(key))?.filter(|ms| *ms > 0).map_or(shared, Duration::from_millis))
            };
            let (interval, patience) = (time("interval-ms")?, time("timeout-ms")?);
            let Some(path) = conf.get(&own("path")).map(PathBuf::from) else { continue };
            match access(&path, AccessFlags::X_OK) {
                Ok(()) => scripts.push(Script { arguments: conf.list(&own("opts")), name, path, interval, patience }),
                Err(error) => tracing::warn!("{} has no effect: {} can't be run: {error}", own("path"), path.display()),
            }
        }
        let key = |name: &str| format!("yarn.nodemanager.disk-health-checker.{name}");
        let mut disks = None;
        if conf.flag(&key("enable"))? {
            disks = Some(Disks {
                groups: [("local-dirs", local.to_vec()), ("log-dirs", logs.to_vec())],
                interval: conf.millis(&key("interval-ms"))?,
                min_good: conf.number(&key("min-healthy-disks"))?,
                max_used_percent: conf.number(&key("max-disk-utilization-per-disk-percentage"))?,
                min_free_mb: conf.number(&key("min-free-space-per-disk-mb"))?,
            });
        }
        Ok(Self { scripts, disks, checked_ms: Mutex::new(now_ms()), ..Self::default() })
    }

    /// Runs each check now, and then at its interval. `avoid` hears which directories are bad.
    pub fn start(self: &Arc<Self>, avoid: impl Fn(Vec<PathBuf>) + Send + 'static) {
        for index in 0..self.scripts.len() {
            let this = self.clone();
            tokio::spawn(async move {
                let script = &this.scripts[index];
                loop {
                    this.record(&format!("health script {:?}", script.name), script.problem().await);
                    sleep(script.interval).await;
                }
            });
        }
        let (this, Some(disks)) = (self.clone(), self.disks.clone()) else { return };
        tokio::spawn(async move {
            loop {
                let each = disks.clone();
                let (bad, problem) = spawn_blocking(move || each.survey()).await.unwrap_or_default();
                avoid(bad);
                this.record("disks", problem);
                sleep(disks.interval).await;
            }
        });
    }

    pub fn health(&self) -> Health {
        let problems = self.problems.lock();
        let report = problems.values().map(String::as_str).collect::<Vec<_>>().join("; ");
        Health { healthy: problems.is_empty(), report, checked_ms: *self.checked_ms.lock() }
    }

    fn record(&self, check: &str, problem: Option<String>) {
        *self.checked_ms.lock() = now_ms();
        let mut problems = self.problems.lock();
        match (problems.remove(check), &problem) {
            (None, Some(problem)) => tracing::warn!("YARN is told that the node is unhealthy: {problem:?}"),
            (Some(_), None) => tracing::info!("the check of {check} passes again"),
            _ => {}
        }
        problems.extend(problem.map(|problem| (check.into(), problem)));
    }
}

impl Script {
    /// As in Hadoop, a line that begins with `ERROR` counts only if the script exits with 0.
    async fn problem(&self) -> Option<String> {
        match script::run(&self.path, &self.arguments, self.patience).await {
            Ok((status, output)) if status.success() && output.lines().any(|line| line.starts_with("ERROR")) => {
                Some(output.trim().into())
            }
            Ok(_) => None,
            Err(error) => Some(format!("the health script {} failed: {error}", self.path.display())),
        }
    }
}

impl Disks {
    /// The bad directories, and the problem if too few good ones are left.
    fn survey(&self) -> (Vec<PathBuf>, Option<String>) {
        let (mut bad, mut problem) = (Vec::new(), None);
        for (setting, dirs) in &self.groups {
            let mut faults = Vec::new();
            for (dir, why) in dirs.iter().filter_map(|dir| Some((dir, self.check(dir).err()?))) {
                faults.push(format!("{}: {why}", dir.display()));
                bad.push(dir.clone());
            }
            let good = dirs.len() - faults.len();
            if good == 0 || (good as f64) < self.min_good * dirs.len() as f64 {
                problem.get_or_insert(format!(
                    "{} of {} {setting} are bad: {}",
                    faults.len(),
                    dirs.len(),
                    faults.join(", ")
                ));
            }
        }
        (bad, problem)
    }

    fn check(&self, dir: &Path) -> io::Result<()> {
        let disk = statvfs(dir)?;
        let used = 100.0 - 100.0 * disk.blocks_available() as f64 / disk.blocks() as f64;
        if used > self.max_used_percent {
            return Err(io::Error::other(format!("it is {used:.1}% full, above {}%", self.max_used_percent)));
        }
        if (disk.blocks_available() * disk.fragment_size()) >> 20 < self.min_free_mb {
            return Err(io::Error::other(format!("it has less than {} MiB free", self.min_free_mb)));
        }
        tempfile::tempfile_in(dir).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn verdict(text: &str, patience: Duration) -> Option<String> {
        let arguments = vec!["-c".into(), text.into()];
        Script { name: "a".into(), path: "/bin/sh".into(), arguments, interval: patience, patience }.problem().await
    }

    #[tokio::test]
    async fn a_script_is_heeded_only_for_an_error_line_with_exit_0_or_a_time_out() {
        let long = Duration::from_secs(60);
        assert_eq!(verdict("echo fine; echo ERROR disk", long).await.unwrap(), "fine\nERROR disk");
        assert_eq!(verdict("echo ERROR; exit 1", long).await, None);
        assert_eq!(verdict("echo no ERROR; head -c 300000 /dev/zero", long).await, None);
        assert!(verdict("sleep 60", Duration::from_millis(50)).await.unwrap().contains("timed out"));
    }

    #[test]
    fn the_node_is_healthy_while_enough_directories_are_good() {
        let dir = tempfile::tempdir().unwrap();
        let (good, gone) = (dir.path().to_owned(), dir.path().join("gone"));
        let problem = |key: &str, value: &str| {
            let prefix = "yarn.nodemanager.disk-health-checker";
            let any_use = (format!("{prefix}.max-disk-utilization-per-disk-percentage"), "100");
            let conf = Conf::of([any_use, (format!("{prefix}.{key}"), value)]);
            let checks = Checks::read(&conf, &[good.clone(), gone.clone()], std::slice::from_ref(&good));
            checks.unwrap().disks.unwrap().survey().1
        };
        assert_eq!(problem("min-healthy-disks", "0.5"), None);
        assert!(problem("min-healthy-disks", "0.6").unwrap().starts_with("1 of 2 local-dirs are bad"));
        assert!(problem("min-free-space-per-disk-mb", "999999999999").unwrap().contains("MiB free"));
    }
}
