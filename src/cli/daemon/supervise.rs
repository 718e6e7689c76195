//! The small parent of a daemon that a client started. It starts the daemon again after a crash,
//! and keeps its log within bounds.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use clap::Args;

use super::ALREADY_RUNNING;
use crate::{
    cli::{Result, error::Context, output::note},
    model::Layout,
};

/// Past this, the log moves to `daemon.log.1`, in place of the one before.
const LOG_BYTES: u64 = 8 << 20;
const LOG_CHECKS: Duration = Duration::from_secs(5);
/// A daemon that lasted this long had started properly.
const SETTLED: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// Quick deaths in a row. With the backoff doubling, the last comes after about a minute.
const TRIES: u32 = 10;

#[derive(Args)]
pub struct Supervise {
    state_dir: PathBuf,
}

impl Supervise {
    pub fn execute(self) -> Result<u8> {
        // Read once: after an upgrade this path holds the new binary, but the kernel's link names the deleted one.
        let program = env::current_exe().to("find this program")?;
        let log = Layout(self.state_dir.clone()).daemon_log();
        thread::spawn(move || {
            loop {
                // A full disk is the daemon's to report.
                trim(&log).ok();
                thread::sleep(LOG_CHECKS);
            }
        });
        let (mut deaths, mut first) = (0, true);
        loop {
            let began = Instant::now();
            let mut daemon = Command::new(&program);
            let status = daemon.arg("daemon").arg("--state-dir").arg(&self.state_dir).status().to("run the daemon")?;
            let settled = began.elapsed() >= SETTLED;
            deaths = if settled { 0 } else { deaths + 1 };
            if !is_crash(status, first && !settled) || deaths > TRIES || !self.state_dir.exists() {
                return Ok(status.code().map_or(1, |code| code as u8));
            }
            note(format!("the daemon crashed ({status}); starting it again"));
            thread::sleep(FIRST_BACKOFF * (1 << deaths.saturating_sub(1)));
            first = false;
        }
    }
}

/// An error at the very first start, such as a bad setting, goes back to the client that waits for it.
fn is_crash(status: ExitStatus, at_first_start: bool) -> bool {
    match status.code() {
        Some(0) => false,
        Some(1) => !at_first_start,
        Some(code) => code != i32::from(ALREADY_RUNNING),
        None => !matches!(status.signal(), Some(libc::SIGTERM | libc::SIGINT)),
    }
}

/// Empties the log in place, since the daemon keeps it open to append.
fn trim(log: &std::path::Path) -> io::Result<()> {
    if fs::metadata(log)?.len() > LOG_BYTES {
        fs::copy(log, log.with_added_extension("1")).ok();
        File::options().write(true).open(log)?.set_len(0)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_past_its_bound_is_set_aside_once() {
        let directory = tempfile::tempdir().unwrap();
        let log = directory.path().join("daemon.log");
        File::create(&log).unwrap().set_len(LOG_BYTES + 1).unwrap();
        trim(&log).unwrap();
        trim(&log).unwrap();
        let size = |name: &str| fs::metadata(directory.path().join(name)).unwrap().len();
        assert_eq!((size("daemon.log"), size("daemon.log.1")), (0, LOG_BYTES + 1));
    }
}
