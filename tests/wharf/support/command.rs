//! Running a command to its end, or beside the test, without ever hanging on it.

use std::{
    fmt,
    io::{Read, Write},
    os::unix::process::ExitStatusExt,
    process::{Child, ChildStdin, Command, ExitStatus, Stdio},
    sync::Arc,
    thread::{self, JoinHandle},
};

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::{PATIENCE, send_signal, within};

/// A command that has ended.
pub struct Ran {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
    command: String,
}

impl Ran {
    /// Runs it with no input.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        Running::start(command).finish()
    }

    /// Its stdout, which it must have ended with status 0.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0);
        self.text()
    }

    /// The one line that it printed before it succeeded, such as an id.
    #[track_caller]
    pub fn line(&self) -> String {
        let text = self.ok();
        assert_eq!(text.lines().count(), 1, "expected one line from {self:?}");
        text.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self) -> T {
        serde_json::from_str(&self.ok()).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.status.code(), Some(code), "{self:?}");
        self
    }

    #[track_caller]
    pub fn died_by(&self, signal: Signal) -> &Self {
        assert_eq!(self.status.signal(), Some(signal as i32), "{self:?}");
        self
    }

    /// Asserts that its stderr holds this.
    #[track_caller]
    pub fn says(&self, part: &str) -> &Self {
        assert!(self.stderr.contains(part), "expected {part:?} on the stderr of {self:?}");
        self
    }

    /// Its stdout, however it ended.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}

impl fmt::Debug for Ran {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "`{}`: {}\n-- stdout\n{:.4000}\n-- stderr\n{:.4000}",
            self.command,
            self.status,
            self.text(),
            self.stderr
        )
    }
}

/// All that a pipe has given so far.
struct Collected {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Collected {
    fn from(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            while let Ok(amount @ 1..) = pipe.read(&mut buffer) {
                shared.lock().extend(&buffer[..amount]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into_owned()
    }
}

/// A command that runs beside the test, with pipes on all three streams. Dropping it kills it.
pub struct Running {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: Collected,
    stderr: Collected,
    lines_taken: usize,
    command: String,
}

impl Running {
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let text = format!("{:.300}", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "));
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("can't run `{text}`: {error}"));
        let (stdout, stderr) =
            (Collected::from(child.stdout.take().unwrap()), Collected::from(child.stderr.take().unwrap()));
        Self { stdin: child.stdin.take(), child, stdout, stderr, lines_taken: 0, command: text }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            send_signal(self.pid(), signal);
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.stdin.as_mut().expect("its input is open").write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn close_input(&mut self) {
        self.stdin = None;
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits for the next whole line of its stdout.
    #[track_caller]
    pub fn next_line(&mut self) -> String {
        let line = self.watch("another line", &self.stdout, |text| {
            text.split_inclusive('\n')
                .nth(self.lines_taken)?
                .strip_suffix('\n')
                .map(|line| line.trim_end_matches('\r').to_owned())
        });
        self.lines_taken += 1;
        line
    }

    /// Waits until its stdout holds this.
    #[track_caller]
    pub fn until_prints(&self, part: &str) {
        self.watch(part, &self.stdout, |text| text.contains(part).then_some(()));
    }

    /// Waits until its stderr holds this.
    #[track_caller]
    pub fn until_says(&self, part: &str) {
        self.watch(part, &self.stderr, |text| text.contains(part).then_some(()));
    }

    #[track_caller]
    fn watch<T>(&self, what: &str, stream: &Collected, find: impl Fn(&str) -> Option<T>) -> T {
        let found = within(PATIENCE, || {
            let closed = stream.reader.is_finished();
            let found = find(&stream.text());
            (found.is_some() || closed).then_some(found)
        });
        match found.flatten() {
            Some(found) => found,
            None => panic!("never got {what:?} from {self:?}"),
        }
    }

    /// Closes its input, and waits for it to end and for its outputs to close.
    #[track_caller]
    pub fn finish(&mut self) -> Ran {
        self.close_input();
        let closed = |stream: &Collected| stream.reader.is_finished();
        let ended = || self.child.try_wait().unwrap().filter(|_| closed(&self.stdout) && closed(&self.stderr));
        let Some(status) = within(PATIENCE, ended) else {
            panic!("it never ended, or its output stayed open: {self:?}")
        };
        Ran { status, stdout: self.stdout.bytes.lock().clone(), stderr: self.stderr(), command: self.command.clone() }
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}`\n-- stdout\n{:.4000}\n-- stderr\n{:.4000}", self.command, self.stdout(), self.stderr())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
