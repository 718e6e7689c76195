//! `wharf run` as a plain prefix to a command.

use std::{fs, io::Write, os::unix::fs::PermissionsExt, process::Stdio};

use nix::sys::signal::Signal;
use wharfd::{
    model::{Reason, TerminalSize},
    platform::pty,
};

use super::{awkward_arguments, interruptible, live, nul_ended};
use crate::support::{Daemon, Ran, Running, is_alive, until};

#[test]
fn it_keeps_both_outputs_and_the_status() {
    let daemon = Daemon::start();
    let ran = daemon.wharf(["run", "--cpu", "1", "--mem", "256M", "--", "sh", "-c", "echo out; echo err >&2; exit 7"]);
    assert_eq!((ran.exits(7).text().as_str(), ran.stderr.as_str()), ("out\n", "err\n"));
    daemon.wharf(["run", "--", "sh", "-c", "kill -9 $$"]).exits(137);
    daemon.wharf(["run", "--", "no-such-program"]).exits(127).says("no-such-program");
    fs::set_permissions(daemon.write("plain", "text"), fs::Permissions::from_mode(0o644)).unwrap();
    daemon.wharf(["run", "--", "./plain"]).exits(126);
}

#[test]
fn arguments_arrive_byte_for_byte() {
    let (daemon, arguments) = (Daemon::start(), awkward_arguments());
    for start in [&["run", "--", "printf", "%s\\0"][..], &["run", "printf", "%s\\0"]] {
        assert_eq!(Ran::of(daemon.command(start).args(&arguments)).exits(0).stdout, nul_ended(&arguments));
    }
}

#[test]
fn it_keeps_the_directory_environment_umask_and_limits() {
    let daemon = Daemon::start();
    let probe = "sh -c 'pwd; echo \"$MINE\"; umask; ulimit -n; ulimit -c'";
    let script =
        format!("mkdir sub; cd sub; export MINE='a  b'; umask 027; ulimit -n 321; {probe}; wharf run -- {probe}");
    let printed = Ran::of(&mut daemon.shell(&script)).ok();
    let (direct, wrapped) = printed.split_at(printed.len() / 2);
    assert!(direct.contains("/sub\na  b\n0027\n321\n"), "{printed}");
    assert_eq!(wrapped, direct);
}

#[test]
fn work_sees_its_callers_variables_and_none_of_the_daemons() {
    let daemon = Daemon::builder().tcp().env("CANARY", "1").env("USER", "daemon").start();
    let mut command = daemon.command(["run", "--env", "A=b=c", "-e", "USER", "--", "env"]);
    let printed = Ran::of(command.env("USER", "caller").env("WHARF_TOKEN", daemon.token())).ok();
    assert!(!printed.contains("CANARY") && !printed.contains(&daemon.token()), "{printed}");
    let home = format!("HOME={}", daemon.dir().display());
    for variable in ["A=b=c", "USER=caller", &home, "WHARF_ALLOCATION=", "WHARF_CONTAINER="] {
        assert!(printed.lines().any(|line| line.starts_with(variable)), "no {variable} in {printed}");
    }
}

#[test]
fn it_sits_in_a_pipeline() {
    let daemon = Daemon::start();
    let sums = Ran::of(&mut daemon.shell("seq 300000 | cksum; seq 300000 | wharf run -- cat | cksum")).ok();
    assert_eq!(sums.lines().next(), sums.lines().nth(1));
    let ran = Ran::of(&mut daemon.shell("(wharf run -- yes; echo $? > status) | head -1"));
    assert_eq!((ran.ok().as_str(), ran.stderr.as_str(), daemon.read("status").as_str()), ("y\n", "", "141\n"));
}

#[test]
fn signals_reach_the_command() {
    let daemon = Daemon::start();
    let script = "trap 'echo usr1' USR1; trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done";
    let mut run = daemon.spawn(["run", "--", "sh", "-c", script]);
    run.until_prints("ready");
    until("the client knows that it runs", || daemon.allocation(&live(&daemon)[0]).containers[0].pid);
    run.signal(Signal::SIGUSR1);
    run.until_prints("usr1");
    run.signal(Signal::SIGTERM);
    run.finish().exits(42);
}

#[test]
fn an_interrupt_ends_the_client_as_it_ends_the_command() {
    let daemon = Daemon::start();
    let command = daemon.command(["run", "--", "sh", "-c", "echo $$; exec sleep 999"]);
    let mut run = Running::start(&mut interruptible(&daemon, &command));
    let pid = run.next_line().parse().unwrap();
    run.signal(Signal::SIGINT);
    assert_eq!(run.finish().died_by(Signal::SIGINT).stderr, "");
    until("the command is gone", || !is_alive(pid));
}

#[test]
fn suspending_the_client_suspends_the_command() {
    let daemon = Daemon::start();
    let command = daemon.command(["run", "--", "sh", "-c", "echo $$; exec cat"]);
    let mut run = Running::start(&mut interruptible(&daemon, &command));
    let pids = [run.next_line(), run.pid().to_string()];
    until("it is known to run", || daemon.allocation(&live(&daemon)[0]).containers[0].pid);
    run.signal(Signal::SIGTSTP);
    let stopped = |pid: &String| fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ");
    until("both are stopped", || pids.iter().all(stopped));
    run.signal(Signal::SIGCONT);
    assert_eq!(run.write("awake\n").next_line(), "awake");
    run.finish().ok();
}

#[test]
fn the_work_ends_with_a_killed_client() {
    let daemon = Daemon::start();
    let mut run = daemon.spawn(["run", "--", "sh", "-c", "echo $$; exec sleep 999"]);
    let pid = run.next_line().parse().unwrap();
    run.signal(Signal::SIGKILL);
    until("the command and its allocation are gone", || !is_alive(pid) && live(&daemon).is_empty());
}

#[test]
fn a_queued_run_says_why_and_is_withdrawn_with_its_client() {
    let daemon = Daemon::start();
    let blocker = daemon.wharf(["alloc", "--cpu", "4"]).line();
    let mut cancelled = daemon.spawn(["run", "--", "touch", "cancelled"]);
    let mut patient = daemon.spawn(["run", "--", "echo", "at last"]);
    cancelled.until_says("waiting for CPU");
    patient.until_says("waiting for CPU");
    cancelled.signal(Signal::SIGTERM);
    cancelled.finish().died_by(Signal::SIGTERM);
    until("its request is withdrawn", || live(&daemon).len() == 2);
    daemon.wharf(["run", "--queue-timeout", "100ms", "--", "true"]).exits(125).says("timeout");
    daemon.wharf(["stop", &blocker]).ok();
    assert_eq!(patient.finish().ok(), "at last\n");
    assert!(!daemon.path("cancelled").exists());
}

#[test]
fn running_and_queued_runs_ride_out_a_crash_of_the_daemon() {
    let mut daemon = Daemon::start();
    let mut running = daemon.spawn(["run", "--cpu", "4", "--", "sh", "-c", "cat; exit 3"]);
    assert_eq!(running.write("before\n").next_line(), "before");
    let mut queued = daemon.spawn(["run", "--", "sh", "-c", "echo once >> ran; cat"]);
    queued.write("input\n").until_says("waiting for CPU");
    daemon.kill();
    assert_eq!(running.write("during\n").next_line(), "during");
    daemon.start_again();
    assert_eq!(running.finish().exits(3).text(), "before\nduring\n");
    assert_eq!(queued.finish().ok(), "input\n");
    assert_eq!(daemon.read("ran"), "once\n");
}

#[test]
fn an_end_that_the_status_cannot_tell_is_explained() {
    let daemon = Daemon::start();
    daemon.wharf(["run", "--name", "slow", "--time-limit", "200ms", "--", "sleep", "999"]).exits(143).says("timeout");
    let id = daemon.wharf(["ps", "-aq", "--name", "slow"]).line();
    assert_eq!(until("it is released", || daemon.allocation(&id).outcome).reason, Reason::Timeout);
    daemon.wharf(["logs", "slow"]).says("not logged");
}

#[test]
fn inside_an_allocation_it_is_an_exec_unless_it_names_resources() {
    let daemon = Daemon::start();
    let script =
        "printenv WHARF_ALLOCATION; wharf run printenv WHARF_ALLOCATION; wharf run --cpu 1 printenv WHARF_ALLOCATION";
    let printed = Ran::of(&mut daemon.shell(&format!("wharf run -- sh -c '{script}'"))).ok();
    let [outer, inner, own] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert_eq!(inner, outer);
    assert_ne!(own, outer);
}

#[test]
fn a_terminal_is_given_even_when_input_is_a_pipe() {
    let daemon = Daemon::start();
    let mut run = daemon.spawn(["run", "-t", "--", "sh", "-c", "test -t 0 -a -t 2 && stty size < /dev/tty; wc -c"]);
    assert_eq!(run.next_line(), "24 80");
    assert!(run.write("no newline").finish().ok().ends_with("10\r\n"));
    let numbers = daemon.wharf(["run", "-t", "--", "seq", "50000"]).ok();
    assert_eq!(numbers.lines().count(), 50_000, "output that came just before the end was lost");
}

#[test]
fn a_terminal_follows_the_callers_size_and_keys_and_is_restored() {
    let daemon = Daemon::builder().tcp().start();
    let script = "trap 'stty size >> sizes' WINCH; stty size > sizes; while :; do sleep 0.05; done";
    let arguments = ["run", "-t", "--", "sh", "-c", script];
    for mut command in [daemon.command(arguments), daemon.remote_command(arguments)] {
        daemon.write("sizes", "");
        let (mut master, terminal) = pty::open(TerminalSize { rows: 30, columns: 100 }).unwrap();
        let modes = || nix::sys::termios::tcgetattr(&terminal).unwrap().local_flags;
        let (before, slave) = (modes(), || Stdio::from(terminal.try_clone().unwrap()));
        let mut client = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        until("it runs, with keys passed on raw", || daemon.read("sizes") == "30 100\n" && modes() != before);
        pty::resize(&master, TerminalSize { rows: 40, columns: 120 }).unwrap();
        crate::support::send_signal(client.id(), Signal::SIGWINCH);
        until("it has the new size", || daemon.read("sizes").ends_with("40 120\n"));
        master.write_all(b"\x03").unwrap();
        until("Ctrl-C ends it", || client.try_wait().unwrap());
        assert_eq!(client.wait().unwrap().code(), Some(130));
        assert_eq!(modes(), before);
    }
}
