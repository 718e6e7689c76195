//! A daemon of the benchmark's own, and a little statistics.

use std::{
    error::Error,
    fmt::Display,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;
use tempfile::TempDir;
use wharfd::{client::Client, model::ShutdownRequest};

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

pub const WHARF: &str = env!("CARGO_BIN_EXE_wharf");

/// Dropping it stops all its work, and then the daemon.
pub struct Daemon {
    pub client: Client,
    process: Child,
    _state_dir: TempDir,
}

impl Daemon {
    /// Starts one with these flags beside its state directory, which is on the build's disk.
    pub fn start(flags: &[&str]) -> Outcome<Self> {
        let state_dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let mut command = Command::new(WHARF);
        command.args(["daemon", "--config", "/dev/null", "--leak-grace", "10s", "--state-dir"]).arg(state_dir.path());
        let process = command.args(flags).env("WHARF_LOG_LEVEL", "error").stdin(Stdio::null()).spawn()?;
        let daemon = Self { client: Client::local(state_dir.path()), process, _state_dir: state_dir };
        let began = Instant::now();
        while let Err(error) = daemon.client.node() {
            if began.elapsed() > Duration::from_secs(10) {
                return Err(error.into());
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(daemon)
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
