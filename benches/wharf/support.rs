//! A daemon of the benchmark's own, and a little statistics.

use std::{
    error::Error,
    fmt::Display,
    fs::{File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;
use tempfile::TempDir;
use wharfd::{client::Client, model::ShutdownRequest};

use crate::{floor, probes};

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

pub const WHARF: &str = env!("CARGO_BIN_EXE_wharf");

/// Dropping it stops all its work, and then the daemon.
pub struct Daemon {
    pub client: Client,
    process: Child,
    start: Command,
    state_dir: TempDir,
}

impl Daemon {
    /// Starts one with these flags beside its state directory, which is on the build's disk.
    pub fn start(flags: &[&str]) -> Outcome<Self> {
        Self::start_with(flags, &[])
    }

    pub fn start_with(flags: &[&str], variables: &[(&str, &str)]) -> Outcome<Self> {
        Self::start_in(env!("CARGO_TARGET_TMPDIR").as_ref(), flags, variables)
    }

    pub fn start_in(parent: &Path, flags: &[&str], variables: &[(&str, &str)]) -> Outcome<Self> {
        let state_dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o711)).tempdir_in(parent)?;
        let mut start = floor::command(&[&[WHARF, "daemon", "--config", "/dev/null"], flags].concat());
        // The shortest grace at which keepers check no more often than they do by default.
        start.env("WHARF_STATE_DIR", state_dir.path()).env("WHARF_LEAK_GRACE", "2m");
        start.stderr(File::create(state_dir.path().join("stderr"))?);
        let process = start.envs(variables.iter().copied()).spawn()?;
        let daemon = Self { client: Client::local(state_dir.path()), process, start, state_dir };
        daemon.until_it_answers().map(|()| daemon)
    }

    fn until_it_answers(&self) -> Outcome {
        let (client, began) = (self.client.clone().with_patience(Duration::ZERO), Instant::now());
        while let Err(error) = client.node() {
            if began.elapsed() > Duration::from_secs(60) {
                return Err(error.into());
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub fn kill(&mut self) -> Outcome {
        self.process.kill()?;
        Ok(self.process.wait().map(drop)?)
    }

    pub fn start_again(&mut self) -> Outcome {
        self.process = self.start.spawn()?;
        self.until_it_answers()
    }

    pub fn state_dir(&self) -> &Path {
        self.state_dir.path()
    }

    /// The daemon, its zygote and its keepers.
    pub fn processes(&self) -> Vec<u32> {
        probes::processes("wharf", &self.state_dir().display().to_string())
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = floor::command(&[&[WHARF], words].concat());
        command.env("WHARF_STATE_DIR", self.state_dir());
        command
    }

    /// Runs `wharf WORDS`, and gives what it printed.
    pub fn wharf(&self, words: &[&str]) -> Outcome<String> {
        let ran = self.command(words).output()?;
        if !ran.status.success() {
            return Err(format!("wharf {words:?}: {}", String::from_utf8_lossy(&ran.stderr)).into());
        }
        Ok(String::from_utf8(ran.stdout)?)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.client.shutdown(&ShutdownRequest { stop_all: true, hold: false }).is_err() {
            // The leak grace ends what it leaves.
            let _ = self.process.kill();
        }
        let _ = self.process.wait();
    }
}

/// A request, from the JSON that the API takes.
pub fn request<T: DeserializeOwned>(json: serde_json::Value) -> T {
    serde_json::from_value(json).expect("the benchmark's own request is valid")
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// By nearest rank. NaN if there are no samples.
pub fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn report(what: impl Display, figure: impl Display) {
    println!("  {:<58} {figure}", what.to_string());
}
