//! A child whose output goes to files, and which ends with its handle.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use super::{wait_for, wait_until};

pub struct Process {
    child: Child,
    /// Its output is in `STEM.out` and `STEM.err`.
    stem: PathBuf,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

pub(super) fn append_to(path: &Path) -> File {
    File::options().create(true).append(true).open(path).unwrap()
}

impl Process {
    pub(super) fn spawn(command: &mut Command, stem: PathBuf) -> Self {
        command.stdin(Stdio::null()).stdout(append_to(&stem.with_extension("out")));
        Self::spawn_logging_stderr(command, stem)
    }

    pub(super) fn spawn_logging_stderr(command: &mut Command, stem: PathBuf) -> Self {
        let child = command.stderr(append_to(&stem.with_extension("err"))).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), stem }
    }

    pub(super) fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn read(&self, extension: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.stem.with_extension(extension)).unwrap_or_default()).into()
    }

    /// Its standard output so far.
    pub fn output(&self) -> String {
        self.read("out")
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        self.read("err")
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn assert_running(&mut self) {
        assert!(self.is_running(), "{} has ended:\n{}", self.stem.display(), tail(&self.log()));
    }

    pub fn wait_for_log(&mut self, text: &str) {
        wait_until(text, || {
            let running = self.is_running();
            let log = self.log();
            assert!(running || log.contains(text), "{} ended before {text:?}:\n{}", self.stem.display(), tail(&log));
            log.contains(text)
        });
    }

    /// SIGKILL, to this process alone.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn finish(&mut self) -> Finished {
        let status = wait_for(&format!("{} to end", self.stem.display()), || self.child.try_wait().unwrap());
        Finished { status, stdout: self.output(), stderr: self.log() }
    }

    /// Waits for exit status 0.
    pub fn succeed(&mut self) -> Finished {
        let finished = self.finish();
        assert!(finished.status.success(), "{}: {}\n{}", self.stem.display(), finished.status, tail(&finished.stderr));
        finished
    }
}

pub(super) fn tail(log: &str) -> String {
    let lines: Vec<&str> = log.lines().collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
