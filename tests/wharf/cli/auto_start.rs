//! A command starts its user's daemon when none is running.

use std::{fs, process::Command};

use nix::{
    sys::signal::Signal,
    unistd::{Pid, getsid},
};
use wharfd::{
    client::Home,
    model::{Layout, Node},
};

use crate::support::{Account, Daemon, Ran, Running, is_alive, is_root, processes_of, send_signal, skip, until};

/// A home whose config file names the test's state directory. Root's own daemon would be the
/// machine's, so root tests as someone else.
fn home(config: &str) -> Option<Daemon> {
    let system = Home::system();
    if system.config_file.exists() || Layout(system.state_dir).socket().exists() {
        skip("this machine has a system daemon, which a command would use");
        return None;
    }
    let daemon = if is_root() { Daemon::builder().user(Account::FIRST) } else { Daemon::builder() }.prepare();
    daemon.write(".config/wharf/config.toml", format!("state_dir = {:?}\n{config}", daemon.state_dir()));
    Some(daemon)
}

fn shell(daemon: &Daemon, script: &str) -> Command {
    let mut command = daemon.shell(script);
    command.env_remove("WHARF_STATE_DIR").env_remove("WHARF_CONFIG");
    command
}

#[test]
fn the_first_command_starts_a_daemon_that_owes_it_nothing() {
    let Some(daemon) = home("") else { return };
    let mut first = shell(&daemon, "wharf run --cpu 1 --mem 256M -- echo hello 7> inherited");
    assert_eq!(Ran::of(first.env("SECRET", "hunter2")).says("starting a daemon").ok(), "hello\n");
    let second = Ran::of(&mut shell(&daemon, "wharf node --json"));
    assert_eq!(second.stderr, "");
    let pid = second.json::<Node>().pid;
    assert_ne!(getsid(Some(Pid::from_raw(pid as i32))), getsid(None));
    for pid in processes_of(&daemon.state_dir()) {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&environment).contains("hunter2"));
        let mut open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        assert!(!open.any(|entry| fs::read_link(entry.path()).is_ok_and(|path| path.ends_with("inherited"))));
    }
}

#[test]
fn it_is_started_again_after_a_crash_but_not_after_a_shutdown() {
    let Some(daemon) = home("") else { return };
    let first: Node = Ran::of(&mut shell(&daemon, "wharf node --json")).json();
    send_signal(first.pid, Signal::SIGKILL);
    let second = until("another answers", || {
        let ran = daemon.wharf(["node", "--json"]);
        ran.status.success().then(|| ran.json::<Node>()).filter(|node| node.pid != first.pid)
    });
    assert!(fs::read_to_string(daemon.layout().daemon_log()).unwrap().contains("crashed"));
    Ran::of(&mut shell(&daemon, "wharf shutdown")).ok();
    until("nothing of it is left", || processes_of(&daemon.state_dir()).is_empty() && !is_alive(second.pid));
    Ran::of(&mut shell(&daemon, "wharf shutdown")).says("no daemon").ok();
}

#[test]
fn racing_commands_share_one_daemon() {
    let Some(daemon) = home("") else { return };
    let mut racers: Vec<Running> = (0..6).map(|_| Running::start(&mut shell(&daemon, "wharf node --json"))).collect();
    let pids: Vec<u32> = racers.iter_mut().map(|racer| racer.finish().json::<Node>().pid).collect();
    assert_eq!(pids, [pids[0]; 6]);
}

#[test]
fn a_daemon_that_cannot_start_says_why_through_the_command() {
    let Some(daemon) = home("mem = 5") else { return };
    Ran::of(&mut shell(&daemon, "wharf run -- true")).exits(125).says("config.toml:2: mem");
    until("nothing keeps trying", || processes_of(&daemon.state_dir()).is_empty());
}
