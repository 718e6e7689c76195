//! A daemon in a directory of its own, which leaves nothing behind.

use std::{
    env,
    ffi::{OsStr, OsString},
    fmt::Display,
    fs::{self, File, Permissions},
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use tempfile::TempDir;
use wharfd::{
    client::Client,
    model::{Allocation, Layout, Node, ShutdownRequest},
};

use super::{Account, PATIENCE, Ran, Running, is_alive, processes_of, send_signal, until, within};

const BINARY: &str = env!("CARGO_BIN_EXE_wharf");
/// How long an orderly shutdown gets at the end of a test, before force is used.
const ORDERLY: Duration = Duration::from_secs(3);
const LOG_LINES: usize = 200;

/// A daemon offers 4 CPUs and 4 GiB on any machine, unless it is told otherwise.
#[derive(Clone)]
pub struct Builder {
    flags: Vec<OsString>,
    settings: toml::Table,
    env: Vec<(OsString, OsString)>,
    account: Option<Account>,
}

impl Builder {
    /// Adds flags to `wharf daemon`.
    pub fn flags(mut self, flags: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.flags.extend(flags.into_iter().map(|flag| flag.as_ref().to_owned()));
        self
    }

    /// Sets a key of its config file.
    pub fn setting(mut self, key: &str, value: impl Into<toml::Value>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }

    /// Sets a variable for the daemon alone.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Also serves TCP, on a free loopback port. Give `listen` a fixed one to keep it across restarts.
    pub fn tcp(self) -> Self {
        self.setting("listen", "127.0.0.1:0")
    }

    /// Runs the daemon, and its commands, as another user. The test must be root.
    pub fn user(self, account: Account) -> Self {
        Self { account: Some(account), ..self }
    }

    /// Makes its directories and leaves it down.
    pub fn prepare(self) -> Daemon {
        let root = tempfile::Builder::new().prefix("wharf-").tempdir().unwrap();
        let daemon = Daemon { root, options: self, child: None };
        fs::create_dir(daemon.dir()).unwrap();
        // Open, so that work can run as any user, and write where it runs.
        fs::set_permissions(daemon.root.path(), Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(daemon.dir(), Permissions::from_mode(0o777)).unwrap();
        if let Some(account) = daemon.options.account {
            chown(daemon.root.path(), Some(account.uid), Some(account.gid)).unwrap();
        }
        daemon.write_config();
        daemon
    }

    /// Starts it, and waits until it answers.
    #[track_caller]
    pub fn start(self) -> Daemon {
        let mut daemon = self.prepare();
        daemon.start_again();
        daemon
    }
}

pub struct Daemon {
    root: TempDir,
    options: Builder,
    child: Option<Child>,
}

/// Its life.
impl Daemon {
    pub fn builder() -> Builder {
        let blank = Builder { flags: Vec::new(), settings: toml::Table::new(), env: Vec::new(), account: None };
        blank.setting("cpu", 4).setting("mem", "4G")
    }

    #[track_caller]
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Changes how it is next started.
    pub fn reconfigure(&mut self, change: impl FnOnce(Builder) -> Builder) {
        self.options = change(self.options.clone());
        self.write_config();
    }

    fn write_config(&self) {
        fs::write(self.config_file(), self.options.settings.to_string()).unwrap();
        fs::set_permissions(self.config_file(), Permissions::from_mode(0o644)).unwrap();
    }

    /// `wharf daemon` as it would be started, for a test of one that must fail.
    pub fn daemon_command(&self) -> Command {
        let mut command = self.command(["daemon"]);
        command.args(&self.options.flags).envs(self.options.env.iter().cloned());
        command
    }

    /// Starts it on the same state directory, and waits until it answers.
    #[track_caller]
    pub fn start_again(&mut self) {
        assert!(!self.is_running(), "the daemon is still running");
        let log = File::options().create(true).append(true).open(self.log_file()).unwrap();
        let mut command = self.daemon_command();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        self.child = Some(command.spawn().unwrap());
        until("the daemon answers", || {
            assert!(self.is_running(), "the daemon exited as it started");
            // Another user's daemon answers with a refusal.
            self.client()
                .with_patience(Duration::ZERO)
                .node()
                .map_or_else(|error| error.code().is_some() && !error.is_transient(), |_| true)
        });
    }

    pub fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| child.try_wait().unwrap().is_none())
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("the daemon is up").id()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            send_signal(self.pid(), signal);
        }
    }

    /// Waits for it to exit by itself, as after `wharf shutdown` or a crash fault.
    #[track_caller]
    pub fn exited(&mut self) -> ExitStatus {
        let child = self.child.as_mut().expect("the daemon was up");
        let status = until("the daemon exits", || child.try_wait().unwrap());
        self.child = None;
        status
    }

    /// SIGTERM, which leaves work running.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        let status = self.exited();
        assert!(status.success(), "the daemon answered SIGTERM with {status}");
    }

    /// SIGKILL.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.exited();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start_again();
    }

    #[track_caller]
    pub fn kill_and_restart(&mut self) {
        self.kill();
        self.start_again();
    }
}

/// Its places.
impl Daemon {
    pub fn state_dir(&self) -> PathBuf {
        self.root.path().join("state")
    }

    pub fn layout(&self) -> Layout {
        Layout(self.state_dir())
    }

    pub fn config_file(&self) -> PathBuf {
        self.root.path().join("config.toml")
    }

    /// A scratch directory that anyone may write to. Commands run in it, and it is their `HOME`.
    pub fn dir(&self) -> PathBuf {
        self.root.path().join("home")
    }

    /// A path in the scratch directory.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir().join(name)
    }

    /// Writes a file in the scratch directory, and gives its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// A file in the scratch directory. One that is not there yet is empty.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    fn log_file(&self) -> PathBuf {
        self.root.path().join("log")
    }

    /// All that it has logged, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_file()).unwrap_or_default()).into_owned()
    }

    /// Such as `http://127.0.0.1:40000`.
    #[track_caller]
    pub fn url(&self) -> String {
        self.node().http.expect("the daemon serves TCP")
    }

    pub fn token(&self) -> String {
        fs::read_to_string(self.layout().token()).unwrap().trim().to_owned()
    }

    /// The `wharf` binary, at a path that every user can run.
    pub fn binary(&self) -> PathBuf {
        let path = self.root.path().join("wharf");
        if !path.exists() && fs::hard_link(BINARY, &path).is_err() {
            // Not `fs::copy`: another test's fork would hold the file open for writing, and running it would fail.
            Ran::of(Command::new("install").arg(BINARY).arg(&path)).ok();
        }
        path
    }
}

/// Talking to it.
impl Daemon {
    /// Over the Unix socket, as the test's own user.
    pub fn client(&self) -> Client {
        Client::local(self.state_dir()).with_timeout(PATIENCE)
    }

    #[track_caller]
    pub fn node(&self) -> Node {
        self.client().node().unwrap()
    }

    #[track_caller]
    pub fn allocation(&self, id: impl Display) -> Allocation {
        self.client().allocation(id).get().unwrap()
    }

    /// Runs `wharf ARGS` to its end.
    #[track_caller]
    pub fn wharf(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Ran {
        Ran::of(&mut self.command(args))
    }

    /// Runs `wharf ARGS` to its end as another user. The test must be root.
    #[track_caller]
    pub fn wharf_as(&self, account: Account, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Ran {
        Ran::of(self.program(self.binary(), Some(account)).args(args))
    }

    /// Starts `wharf ARGS` beside the test.
    #[track_caller]
    pub fn spawn(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Running {
        Running::start(&mut self.command(args))
    }

    /// `wharf ARGS`, to adjust and then give to [`Ran::of`] or [`Running::start`].
    pub fn command(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let account = self.options.account;
        let mut command = self.program(if account.is_some() { self.binary() } else { BINARY.into() }, account);
        command.args(args);
        command
    }

    /// `wharf ARGS` over TCP, with the daemon's token.
    pub fn remote_command(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = self.command(args);
        command.env("WHARF_HOST", self.url()).env("WHARF_TOKEN", self.token());
        command
    }

    /// A shell script that has `wharf` on its path.
    pub fn shell(&self, script: &str) -> Command {
        self.binary();
        let mut command = self.program("sh", self.options.account);
        command.args(["-c", script]);
        command
    }

    /// Any program, in the scratch directory and a clean environment that points to this daemon.
    pub fn program(&self, program: impl AsRef<OsStr>, account: Option<Account>) -> Command {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = [self.root.path().to_owned()].into_iter().chain(env::split_paths(&inherited));
        let mut command = Command::new(program);
        command.current_dir(self.dir()).env_clear().env("PATH", env::join_paths(path).unwrap()).env("HOME", self.dir());
        command.env("WHARF_STATE_DIR", self.state_dir()).env("WHARF_CONFIG", self.config_file());
        if let Some(account) = account {
            command.uid(account.uid).gid(account.gid);
        }
        command
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("-- the daemon's log\n{}", lines[lines.len().saturating_sub(LOG_LINES)..].join("\n"));
        }
        let client = self.client().with_patience(Duration::ZERO).with_timeout(ORDERLY);
        self.signal(Signal::SIGCONT);
        if client.shutdown(&ShutdownRequest { stop_all: true, hold: false }).is_ok() {
            within(ORDERLY, || !self.is_running());
        }
        if let Some(mut child) = self.child.take() {
            child.kill().ok();
            child.wait().ok();
        }
        // Once for what lives, and again for cgroups that only the kill below could empty.
        self.clean();
        let mut killed = Vec::new();
        let all_gone = within(PATIENCE, || {
            let left = processes_of(&self.state_dir());
            left.iter().for_each(|pid| send_signal(*pid, Signal::SIGKILL));
            killed.extend(&left);
            left.is_empty() && !killed.iter().copied().any(is_alive)
        });
        if !killed.is_empty() {
            self.clean();
        }
        // Cached files are read-only, which would keep an ordinary user from deleting them.
        Command::new("chmod").args(["-R", "u+rwX"]).arg(self.state_dir()).stderr(Stdio::null()).status().ok();
        assert!(all_gone.is_some() || thread::panicking(), "processes outlived the test: {killed:?}");
    }
}

impl Daemon {
    fn clean(&self) {
        let mut doctor = self.command(["doctor", "--clean"]);
        if let Ok(mut child) = doctor.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn() {
            within(PATIENCE, || child.try_wait().ok().flatten());
            child.kill().ok();
            child.wait().ok();
        }
    }
}
