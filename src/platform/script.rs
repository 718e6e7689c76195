//! Runs an operator's script, such as a health check, for a bounded time.

use std::{
    io,
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{io::AsyncReadExt, process::Command, time::timeout};

const MAX_OUTPUT: u64 = 64 << 10;

/// Its status and the beginning of its stdout. After `patience` its process group is killed.
pub async fn run(path: &Path, arguments: &[String], patience: Duration) -> io::Result<(ExitStatus, String)> {
    let mut command = Command::new(path);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
    let (mut stdout, mut output) = (child.stdout.take().expect("stdout is piped"), Vec::new());
    let finished = timeout(patience, async {
        (&mut stdout).take(MAX_OUTPUT).read_to_end(&mut output).await?;
        tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await?;
        child.wait().await
    });
    let Ok(status) = finished.await else {
        // It has not been waited for, so the number of its group is still its own.
        if let Some(pid) = child.id() {
            killpg(Pid::from_raw(pid as i32), Signal::SIGKILL)?;
        }
        return Err(io::Error::other("it timed out"));
    };
    Ok((status?, String::from_utf8_lossy(&output).into()))
}
