//! Starting the caller's own daemon when a command needs it.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::unix::{
        fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
        net::UnixStream,
    },
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::unistd::Uid;

use super::{ALREADY_RUNNING, settings};
use crate::{
    cli::{Error, Result, error::Context, output::note},
    client::Client,
    model::Layout,
    platform::detach,
};

const START_LIMIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);
/// After another daemon won the state directory, in case that one is on its way out.
const RIVAL_PAUSE: Duration = Duration::from_millis(500);
const LOG_LINES: usize = 10;
const SERVICE: &str = "wharf.service";

/// All that the daemon inherits, beside its settings. A shell's other variables may hold secrets.
const INHERITED: [&str; 8] = [
    "PATH",
    "HOME",
    "XDG_CONFIG_HOME",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "WHARF_CONFIG",
];

pub fn ensure_running(layout: &Layout) -> Result {
    if UnixStream::connect(layout.socket()).is_ok() {
        return Ok(());
    }
    // systemd's own test for whether it runs the machine.
    let mut scoped = Path::new("/run/systemd/system").exists();
    if scoped && Uid::effective().is_root() && systemctl("is-enabled") {
        // A daemon started beside the service, as while that restarts, would lock it out of its state directory.
        note(format!("starting {SERVICE}"));
        let log = format!("journalctl --unit {SERVICE}");
        return if systemctl("start") { Ok(()) } else { Err(Error::NotStarted { log }) };
    }
    note(format!("starting a daemon in {}; `wharf shutdown` ends it", layout.0.display()));
    let log = open_log(layout).to(format_args!("write to {}", layout.daemon_log().display()))?;
    let (began, logged) = (Instant::now(), log.metadata().map_or(0, |file| file.len() as usize));
    let client = Client::local(&layout.0).with_patience(Duration::ZERO).with_timeout(START_LIMIT);
    let (mut supervisor, mut due): (Option<Child>, _) = (None, began);
    while began.elapsed() < START_LIMIT {
        // A daemon listens before it recovers, and may yet fail.
        if client.node().is_ok() {
            return Ok(());
        }
        let failed = match &mut supervisor {
            None if Instant::now() < due => false,
            None => match spawn(layout, &log, scoped) {
                Err(_) if scoped => true,
                spawned => {
                    supervisor = Some(spawned.to("start a daemon")?);
                    false
                }
            },
            Some(child) => match child.try_wait().to("watch the daemon start")? {
                Some(status) if status.code() == Some(ALREADY_RUNNING.into()) => {
                    (supervisor, due) = (None, Instant::now() + RIVAL_PAUSE);
                    false
                }
                ended => ended.is_some(),
            },
        };
        match (failed, scoped) {
            // There may be no user manager to ask for a scope, as under cron or `su`.
            (true, true) => (supervisor, scoped) = (None, false),
            (true, false) => break,
            (false, _) => thread::sleep(POLL),
        }
    }
    let written = fs::read(layout.daemon_log()).unwrap_or_default();
    let news = String::from_utf8_lossy(written.get(logged..).unwrap_or_default());
    let lines: Vec<&str> = news.lines().collect();
    lines[lines.len().saturating_sub(LOG_LINES)..].iter().for_each(|line| note(line.trim_start_matches("wharf: ")));
    Err(Error::NotStarted { log: layout.daemon_log().display().to_string() })
}

fn systemctl(verb: &str) -> bool {
    Command::new("systemctl").args([verb, SERVICE]).output().is_ok_and(|output| output.status.success())
}

fn open_log(layout: &Layout) -> io::Result<File> {
    if !layout.0.exists() {
        // Every user needs a way to the socket of root's daemon, whatever root's umask.
        let mode = if Uid::effective().is_root() { 0o711 } else { 0o700 };
        DirBuilder::new().recursive(true).mode(mode).create(&layout.0)?;
        fs::set_permissions(&layout.0, fs::Permissions::from_mode(mode))?;
    }
    File::options().append(true).create(true).mode(0o600).open(layout.daemon_log())
}

fn spawn(layout: &Layout, log: &File, scoped: bool) -> io::Result<Child> {
    let program = env::current_exe()?;
    let mut command = Command::new(if scoped { Path::new("systemd-run") } else { &program });
    if scoped {
        command.args((!Uid::effective().is_root()).then_some("--user"));
        command.args(["--scope", "--quiet", "--collect", "--property=Delegate=yes", "--description=Wharf", "--"]);
        command.arg(&program);
    }
    command.arg("supervise").arg(&layout.0).env_clear();
    for name in INHERITED.into_iter().map(String::from).chain(settings::variables().map(|(_, variable)| variable)) {
        command.envs(env::var_os(&name).map(|value| (name, value)));
    }
    command.current_dir("/").stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    detach::spawn(command)
}
