//! `wharf alloc` and `wharf reserve`: what they hold is never left behind.

use nix::sys::signal::Signal;
use wharfd::model::{AllocationState, Cpu, Reason};

use super::live;
use crate::support::{Daemon, Ran, until};

#[test]
fn alloc_with_a_command_releases_when_it_ends() {
    let daemon = Daemon::start();
    let script = "wharf alloc --cpu 2 -- sh -c 'echo $WHARF_ALLOCATION; wharf run printenv WHARF_ALLOCATION; exit 3'";
    let printed = Ran::of(&mut daemon.shell(script)).exits(3).text();
    let [outer, inner] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert_eq!((inner, daemon.allocation(outer).state), (outer, AllocationState::Released));
    daemon.wharf(["alloc", "--", "./no-such-program"]).exits(127).says("no-such-program");
    assert_eq!(daemon.node().allocated.cpu, Cpu(0));
}

#[test]
fn a_signal_to_alloc_goes_to_its_command() {
    let daemon = Daemon::start();
    let mut alloc = daemon.spawn(["alloc", "--", "sh", "-c", "echo ready; exec sleep 999"]);
    alloc.until_prints("ready");
    alloc.signal(Signal::SIGTERM);
    alloc.finish().exits(143);
    assert_eq!(live(&daemon), [""; 0]);
}

#[test]
fn a_waiting_alloc_says_why_and_withdraws_when_it_is_ended() {
    let daemon = Daemon::start();
    let blocker = daemon.wharf(["alloc", "--cpu", "4"]).line();
    let mut waiting = daemon.spawn(["alloc"]);
    waiting.until_says("waiting for CPU");
    waiting.signal(Signal::SIGTERM);
    assert_eq!(waiting.finish().died_by(Signal::SIGTERM).text(), "");
    until("it is withdrawn", || live(&daemon) == [blocker.as_str()]);
    assert_eq!(daemon.wharf(["alloc", "--queue-timeout", "100ms"]).exits(125).text(), "");
}

#[test]
fn reserve_exits_0_when_it_is_stopped_and_125_when_it_is_lost() {
    let mut daemon = Daemon::start();
    let mut stopped = daemon.spawn(["reserve", "--mem", "1G"]);
    let id = stopped.next_line();
    assert_eq!(daemon.allocation(&id).resources.cpu, Cpu(0));
    daemon.kill_and_restart();
    daemon.wharf(["stop", &id]).ok();
    stopped.finish().exits(0);

    let mut signalled = daemon.spawn(["reserve", "--cpu", "1"]);
    let id = signalled.next_line();
    signalled.signal(Signal::SIGTERM);
    signalled.finish().exits(0);
    until("it is released", || daemon.allocation(&id).state == AllocationState::Released);

    let mut preempted = daemon.spawn(["reserve", "--opportunistic", "--mem", "4G"]);
    preempted.next_line();
    daemon.wharf(["run", "--mem", "1G", "--", "true"]).ok();
    preempted.finish().exits(125).says("preempted");
}

#[test]
fn a_lease_is_renewed_only_while_its_client_lives() {
    let daemon = Daemon::start();
    let mut held = daemon.spawn(["reserve", "--cpu", "1", "--lease", "4s"]);
    let id = held.next_line();
    let unrenewed = daemon.wharf(["reserve", "-d", "--cpu", "1", "--lease", "5s"]).line();
    daemon.wharf(["wait", &unrenewed]).exits(125).says("expired");
    assert_eq!(daemon.allocation(&id).state, AllocationState::Active);
    held.signal(Signal::SIGKILL);
    assert_eq!(until("it ends", || daemon.allocation(&id).outcome).reason, Reason::Expired);
}
