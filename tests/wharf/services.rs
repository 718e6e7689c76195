//! Restart policies, checks and time limits.

use std::{
    net::TcpListener,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use wharfd::model::{Container, ContainerState, Reason};

use crate::{
    files::server::{Page, Server},
    support::{Daemon, is_alive, send_signal, until},
};

/// Submits a shell script with these options, and returns the allocation's id.
pub fn submit(daemon: &Daemon, options: &str, script: &str) -> String {
    daemon.wharf(["submit"].into_iter().chain(options.split_whitespace()).chain(["--", "sh", "-c", script])).line()
}

pub fn main_of(daemon: &Daemon, id: &str) -> Container {
    daemon.allocation(id).containers.remove(0)
}

/// Waits until the container is ready, and has been restarted this often.
#[track_caller]
pub fn ready(daemon: &Daemon, id: &str, restarts: u32) -> Container {
    until("it is ready", || Some(main_of(daemon, id)).filter(|main| main.ready && main.restarts == restarts))
}

#[test]
fn each_policy_restarts_as_often_as_it_says() {
    let daemon = Daemon::start();
    let cases = [
        ("", "exit 1", 1, 1),
        ("--restart on-failure", "exit 0", 1, 0),
        ("--restart on-failure", "test $(wc -l < $runs) = 3", 3, 0),
        ("--restart on-failure --restart-limit 2", "kill -9 $$", 3, 137),
        ("--restart on-failure --restart-on 1,2", "exit $(wc -l < $runs)", 3, 3),
        ("--restart always --restart-limit 3", "exit 0", 4, 0),
    ];
    for (index, (policy, script, runs, status)) in cases.into_iter().enumerate() {
        let options = if policy.is_empty() { String::new() } else { format!("{policy} --restart-backoff 1ms") };
        let id = submit(&daemon, &options, &format!("runs=runs{index}; echo >> $runs; {script}"));
        daemon.wharf(["wait", &id]).exits(status);
        assert_eq!(daemon.read(&format!("runs{index}")).len(), runs, "{policy}: {script}");
        assert_eq!(main_of(&daemon, &id).restarts as usize, runs - 1);
    }
}

#[test]
fn a_restart_keeps_the_allocation_and_the_directory_as_it_was_left() {
    let daemon = Daemon::start();
    daemon.write("count", "");
    let script = "echo $WHARF_CONTAINER >> count; test $(wc -l < count) = 3 && cat count";
    let id = submit(&daemon, "--file count --restart on-failure --restart-backoff 1ms", script);
    daemon.wharf(["wait", &id]).ok();
    assert_eq!(daemon.wharf(["logs", &id]).ok(), format!("{id}/main\n").repeat(3));
    assert_eq!(daemon.read("count"), "");
}

#[test]
fn the_backoff_doubles() {
    let daemon = Daemon::start();
    let began = Instant::now();
    let id = submit(&daemon, "--restart on-failure --restart-limit 3 --restart-backoff 100ms", "exit 1");
    daemon.wharf(["wait", &id]).exits(1);
    assert!(began.elapsed() >= Duration::from_millis(100 + 200 + 400));
}

#[test]
fn an_attempt_that_outlasts_the_window_resets_the_limit() {
    let daemon = Daemon::start();
    let options = "--restart on-failure --restart-limit 1 --restart-backoff 1ms --restart-window 50ms";
    let id = submit(&daemon, options, "echo >> runs; sleep 0.2; test $(wc -l < runs) = 4");
    daemon.wharf(["wait", &id]).ok();
}

#[test]
fn a_backoff_outlives_the_daemon_and_yields_to_restart_and_stop() {
    let mut daemon = Daemon::start();
    let id = submit(&daemon, "--restart always --restart-backoff 1h", "echo >> runs; exit 3");
    let backs_off = |daemon: &Daemon| main_of(daemon, &id).state == ContainerState::Backoff;
    until("it backs off", || backs_off(&daemon));
    daemon.kill_and_restart();
    assert_eq!(main_of(&daemon, &id).previous_outcome.unwrap().exit_code, Some(3));
    assert!(backs_off(&daemon) && daemon.read("runs").len() == 1);

    daemon.wharf(["restart", &id]).ok();
    until("it has run again", || daemon.read("runs").len() == 2 && backs_off(&daemon));
    daemon.wharf(["stop", &id]).ok();
    assert_eq!(main_of(&daemon, &id).outcome.unwrap().reason, Reason::Stopped);
}

#[test]
fn a_service_that_dies_while_the_daemon_is_away_is_restarted() {
    let mut daemon = Daemon::start();
    let id = submit(&daemon, "--restart always --restart-backoff 1ms", "exec sleep 999");
    let pid = ready(&daemon, &id, 0).pid.unwrap();
    daemon.kill();
    send_signal(pid, Signal::SIGKILL);
    daemon.start_again();
    assert_eq!(ready(&daemon, &id, 1).previous_outcome.unwrap().signal, Some(9));
}

#[test]
fn restart_ends_one_process_before_it_starts_the_next() {
    let daemon = Daemon::start();
    let id = submit(&daemon, "", "exec flock --nonblock lock sleep 999");
    for restarts in 0..3 {
        let pid = ready(&daemon, &id, restarts).pid.unwrap();
        daemon.wharf(["restart", &id]).ok();
        assert!(ready(&daemon, &id, restarts + 1).pid != Some(pid) && !is_alive(pid));
    }
}

#[test]
fn it_is_ready_only_once_its_check_passes() {
    let (mut daemon, server) = (Daemon::start(), Server::start());
    // Bound but not listening, so that the port refuses and no other test can take it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port().to_string();
    let checks = [["--ready-cmd", "test -e $FLAG"], ["--ready-tcp", &port], ["--ready-http", &server.url("health")]];
    let rest = ["--check-interval", "20ms", "--env", "FLAG=flag", "--", "sleep", "999"];
    let ids = checks.map(|check| daemon.wharf(["submit"].iter().chain(&check).chain(&rest)).line());
    for id in &ids {
        until("a check has failed", || main_of(&daemon, id).detail.is_some_and(|why| why.contains("not ready")));
        assert!(!main_of(&daemon, id).ready);
    }
    daemon.kill_and_restart();

    daemon.write("flag", "");
    nix::sys::socket::listen(&socket, nix::sys::socket::Backlog::MAXCONN).unwrap();
    server.put("health", Page::default());
    for id in &ids {
        daemon.wharf(["wait", "--until", "ready", id]).ok();
        assert_eq!(main_of(&daemon, id).detail, None);
    }
}

#[test]
fn a_failed_liveness_check_fails_the_attempt() {
    let daemon = Daemon::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let options = format!("--live-tcp {port} --check-interval 20ms --restart on-failure --restart-limit 1");
    // It exits 0 when it is told to stop, which must not pass for success.
    let id = submit(&daemon, &format!("{options} --restart-backoff 1ms"), "trap 'exit 0' TERM; sleep 999 & wait");
    assert_eq!(listener.incoming().take(5).flatten().count(), 5);
    assert_eq!(main_of(&daemon, &id).restarts, 0);

    drop(listener);
    assert!(!daemon.wharf(["wait", &id]).status.success());
    let main = main_of(&daemon, &id);
    assert!(main.restarts == 1 && main.outcome.unwrap().message.contains("liveness"));
}

#[test]
fn a_check_that_hangs_is_killed_and_counts_as_failed() {
    let daemon = Daemon::start();
    let check = ["--live-cmd", "echo $$ >> checks; exec sleep 999", "--check-failures", "2"];
    let times = ["--check-interval", "10ms", "--check-timeout", "500ms"];
    let id = daemon.wharf(["submit"].iter().chain(&check).chain(&times).chain(&["--", "sleep", "999"])).line();
    daemon.wharf(["wait", &id]).exits(143).says("liveness");
    let checks = daemon.read("checks");
    assert!(!checks.is_empty() && !checks.lines().any(|pid| is_alive(pid.parse().unwrap())), "{checks}");
}

#[test]
fn a_time_limit_holds_while_the_daemon_is_away() {
    let mut daemon = Daemon::start();
    let id = submit(&daemon, "--time-limit 2s --restart always", "echo $$ > pid; exec sleep 999");
    let pid = until("it runs", || daemon.read("pid").trim().parse().ok());
    daemon.kill();
    until("it is ended", || !is_alive(pid));
    daemon.start_again();
    daemon.wharf(["wait", &id]).exits(143);
    let main = main_of(&daemon, &id);
    assert_eq!((main.restarts, main.outcome.unwrap().reason), (0, Reason::Timeout));
}

#[test]
fn a_containers_time_limit_ends_each_attempt_and_not_the_allocation() {
    let daemon = Daemon::start();
    let id = daemon.wharf(["alloc"]).line();
    let options = "-d --time-limit 100ms --restart on-failure --restart-limit 1 --restart-backoff 1ms -- sleep 999";
    let container = daemon.wharf(["exec", &id].into_iter().chain(options.split(' '))).line();
    daemon.wharf(["wait", &container]).exits(143);
    let main = main_of(&daemon, &id);
    assert_eq!((main.restarts, main.outcome.unwrap().reason), (1, Reason::Timeout));
    daemon.wharf(["exec", &id, "--", "true"]).ok();
}
