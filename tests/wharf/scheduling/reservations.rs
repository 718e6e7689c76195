//! Process-less containers, their leases, and the example that uses them.

use std::{path::Path, thread, time::Duration};

use serde_json::json;
use wharfd::model::{ContainerState, Cpu, Until};

use super::*;
use crate::support::{PATIENCE, Running, processes_of, skip};

#[test]
fn cpu_and_memory_are_reserved_apart_with_no_process_and_survive_a_crash() {
    let mut daemon = node(1, "1G").start();
    let processes = processes_of(&daemon.state_dir()).len();
    let cpu = wharf(&daemon, "reserve -d --cpu 1").line();
    let request = json!({"resources": {"memory": "1G"}, "containers": [{}]}).to_string();
    let memory =
        daemon.http("POST /v1/allocations?wait=active", request).is(201).json()["id"].as_str().unwrap().to_owned();
    assert_eq!(processes_of(&daemon.state_dir()).len(), processes);

    daemon.kill_and_restart();
    for (id, cpu, bytes) in [(&cpu, Cpu::ONE, 0), (&memory, Cpu(0), 1 << 30)] {
        let held = daemon.allocation(id);
        assert_eq!((held.state, held.resources.cpu, held.resources.memory_bytes), (State::Active, cpu, bytes));
        assert_eq!(
            (held.containers[0].state, held.containers[0].pid, held.usage),
            (ContainerState::Running, None, None)
        );
    }
    let work = sleeper(&daemon, "--mem 64M");
    stop(&daemon, &memory);
    waits(&daemon, &work, "CPU");
    stop(&daemon, &cpu);
    pid(&daemon, &work);
}

#[test]
fn reserve_waits_in_the_queue_and_exits_0_when_it_is_stopped() {
    let daemon = node(1, "1G").start();
    let holder = running(&daemon, "");
    let mut reserve = daemon.spawn(["reserve", "--cpu", "1"]);
    until("it waits", || daemon.node().queue.length == 1);
    assert_eq!(reserve.stdout(), "");
    stop(&daemon, &holder);
    stop(&daemon, &reserve.next_line());
    reserve.finish().exits(0);
}

#[test]
fn reserve_exits_125_when_its_cpu_is_taken() {
    let daemon = node(1, "1G").start();
    let mut reserve = daemon.spawn(["reserve", "--opportunistic", "--cpu", "1"]);
    let id = reserve.next_line();
    wharf(&daemon, "run -- true").ok();
    reserve.finish().exits(125);
    ends_as(&daemon, &id, Reason::Preempted);
}

#[test]
fn an_owner_hears_of_the_loss_and_guaranteed_work_waits_until_it_lets_go() {
    for lets_go in [true, false] {
        let daemon = node(1, "1G").start();
        let id = wharf(&daemon, "reserve -d --opportunistic --mem 1G").line();
        let reservation = daemon.client().allocation(&id);
        let (needy, heard) = thread::scope(|scope| {
            let owner = scope.spawn(|| reservation.poll(Until::Releasing, PATIENCE).unwrap());
            (sleeper(&daemon, "--mem 1G"), owner.join().unwrap())
        });
        assert_eq!(heard.outcome.unwrap().reason, Reason::Preempted);
        if lets_go {
            reservation.stop(None).unwrap();
        }
        let started = reaches(&daemon, &needy, State::Active);
        ends_as(&daemon, &id, Reason::Preempted);
        assert!(started.granted_at >= daemon.allocation(&id).ended_at);
        assert!(lets_go || started.granted_at.unwrap().since(started.submitted_at) >= Duration::from_secs(5));

        let events = daemon.client().events().after(0).of_allocation(&id).map(Result::unwrap);
        assert!(events.take_while(|event| event.state != "released").any(|event| event.state == "releasing"));
    }
}

#[test]
fn a_reservation_is_never_lent() {
    let daemon = node(2, "1G").setting("lend_after", "200ms").start();
    wharf(&daemon, "reserve -d --cpu 1").line();
    running(&daemon, "");
    let whole = sleeper(&daemon, "--opportunistic --cpu 2");
    // That this one borrows shows that the reservation, which is older, has sat idle for long enough.
    wharf(&daemon, "run --opportunistic -- true").ok();
    waits(&daemon, &whole, "CPU");
}

#[test]
fn a_lease_lasts_while_it_is_renewed_and_then_frees_what_it_held() {
    let daemon = node(1, "1G").start();
    let renewed = wharf(&daemon, "reserve -d --mem 64M --lease 5s").line();
    let abandoned = wharf(&daemon, "reserve -d --cpu 1 --lease 6s").line();
    let work = sleeper(&daemon, "");
    until("the abandoned lease is over", || {
        daemon.wharf(["renew", &renewed]).ok();
        daemon.allocation(&work).state == State::Active
    });
    ends_as(&daemon, &abandoned, Reason::Expired);
    assert_eq!(daemon.allocation(&renewed).state, State::Active);
}

#[test]
fn the_daemons_downtime_does_not_count_against_a_lease() {
    let mut daemon = node(1, "1G").start();
    let id = wharf(&daemon, "reserve -d --cpu 1 --lease 4s").line();
    daemon.kill();
    thread::sleep(Duration::from_millis(4_500));
    daemon.start_again();
    daemon.wharf(["renew", &id]).ok();
    ends_as(&daemon, &id, Reason::Expired);
}

#[test]
fn the_query_engine_gives_up_memory_and_cpu_separately_over_tcp() {
    let engine = Path::new(env!("CARGO_BIN_EXE_wharf")).with_file_name("examples/query_engine");
    if !engine.exists() {
        return skip("the example is not built: plain `cargo test` builds it");
    }
    let daemon = node(1, "128M").tcp().start();
    let mut command = daemon.program(engine, None);
    let engine = Running::start(command.arg("300").env("WHARF_HOST", daemon.url()).env("WHARF_TOKEN", daemon.token()));
    engine.until_prints("cpu: using");
    engine.until_prints("memory: using");

    let needy = wharf(&daemon, "reserve -d --mem 128M").line();
    engine.until_prints("memory: stopped using it");
    assert!(!engine.stdout().contains("cpu: stopped"));
    running(&daemon, "");
    engine.until_prints("cpu: stopped using it");
    stop(&daemon, &needy);
    until("it has its cache again", || engine.stdout().matches("memory: using").count() == 2);
}
