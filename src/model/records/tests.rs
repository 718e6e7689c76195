//! The lifecycles, driven by hand and by seeded random events.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::*;
use crate::model::{Cause, ContainerRequest, Moment, Name, Now, Outcome, Reason, Restart, RunId, Timestamp};

fn at(seconds: u64) -> Now {
    Now { moment: Moment(seconds * 1_000_000), wall: Timestamp(seconds * 1_000_000) }
}

fn spec(program: &str, restart: Restart) -> Arc<ContainerSpec> {
    let request = ContainerRequest { command: vec![program.into()], restart, ..Default::default() };
    Arc::new(ContainerSpec { request, env: None, after: Vec::new() })
}

fn container(restart: Restart) -> ContainerRecord {
    ContainerRecord::new(Name::main(), 0, spec("old", restart))
}

fn start(container: &mut ContainerRecord, now: Now) {
    let run = RunId(container.run.0 + 1);
    for event in [ContainerEvent::BackoffOver, ContainerEvent::Launch(run), ContainerEvent::Started { pid: 9, at: now }]
    {
        container.apply(event, now);
    }
}

fn end(container: &mut ContainerRecord, outcome: Outcome, now: Now) {
    container.apply(ContainerEvent::Ended { outcome, at: now }, now);
}

fn stop(then: Then) -> ContainerEvent {
    ContainerEvent::Stop(Stop { cause: Cause::new(Reason::Stopped, "asked"), kill_at: Moment(0), then })
}

fn wait_after_failure(container: &mut ContainerRecord, ran: u64) -> Option<Duration> {
    start(container, at(0));
    end(container, Outcome::exited(1), at(ran));
    match container.phase {
        ContainerPhase::Backoff { until } => Some(until.since(at(ran).moment)),
        _ => None,
    }
}

#[test]
fn backoff_doubles_to_a_minute_and_gives_up_after_ten() {
    let mut container = container(Restart::OnFailure);
    let waits: Vec<u64> =
        std::iter::from_fn(|| wait_after_failure(&mut container, 0)).map(|wait| wait.as_secs()).collect();
    assert_eq!(waits, [1, 2, 4, 8, 16, 32, 60, 60, 60, 60]);
    assert_eq!((container.restarts, container.outcome()), (10, Some(&Outcome::exited(1))));
}

#[test]
fn a_long_attempt_resets_the_backoff() {
    let mut container = container(Restart::Always);
    let waits = [0, 0, 0, 60].map(|ran| wait_after_failure(&mut container, ran).unwrap().as_secs());
    assert_eq!(waits, [1, 2, 4, 1]);
}

#[test]
fn a_failed_replacement_rolls_back_to_the_last_committed_spec() {
    let mut container = container(Restart::Never);
    for program in ["new", "newer"] {
        start(&mut container, at(0));
        container.apply(
            ContainerEvent::Replace {
                files: Vec::new(),
                spec: spec(program, Restart::Never),
                commit_when_ready: false,
            },
            at(0),
        );
        container.apply(stop(Then::StartAgain), at(0));
        end(&mut container, Outcome::without_status(Reason::Stopped, "asked"), at(0));
    }
    start(&mut container, at(1));
    end(&mut container, Outcome::exited(1), at(2));
    assert_eq!(
        (&container.phase, &container.spec, &container.trial),
        (&ContainerPhase::Pending, &spec("old", Restart::Never), &None)
    );
}

#[test]
fn nothing_starts_after_a_final_stop_whatever_else_happens() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut container = container(*random.choice(Restart::ALL).unwrap());
        let mut attempts_at_stop = None;
        for step in 0..40 {
            let now = at(step);
            let event = match random.u8(..12) {
                0 => ContainerEvent::Localize,
                1 => ContainerEvent::Prepared,
                2 | 3 => ContainerEvent::Launch(RunId(step + 1)),
                4 => ContainerEvent::Started { pid: 9, at: now },
                5 => ContainerEvent::Ended { outcome: Outcome::exited(random.i32(0..2)), at: now },
                6 => ContainerEvent::BackoffOver,
                7 => ContainerEvent::Replace {
                    files: Vec::new(),
                    spec: spec("new", Restart::Always),
                    commit_when_ready: random.bool(),
                },
                8 => ContainerEvent::RollBack,
                9 => stop(Then::StartAgain),
                10 => stop(Then::FollowPolicy),
                _ => {
                    attempts_at_stop.get_or_insert(container.attempts);
                    stop(Then::Finish)
                }
            };
            let (underway, ends) = (container.is_underway(), matches!(event, ContainerEvent::Ended { .. }));
            container.apply(event, now);
            assert!(!underway || ends || container.is_underway(), "seed {seed}: a process was forgotten");
            assert!(attempts_at_stop.is_none_or(|attempts| attempts == container.attempts), "seed {seed}");
            let stored = serde_json::to_string(&container).unwrap();
            assert_eq!(serde_json::from_str::<ContainerRecord>(&stored).unwrap(), container, "seed {seed}");
        }
    }
}

#[test]
fn an_id_set_agrees_with_a_plain_set() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut set, mut plain) = (IdSet::default(), BTreeSet::new());
        for _ in 0..100 {
            let id = random.u64(..60);
            if random.bool() {
                let ids = id..id + random.u64(..6);
                plain.extend(ids.clone());
                set.insert(ids);
            } else {
                assert_eq!(set.remove(id), plain.remove(&id), "seed {seed}");
            }
            assert_eq!(set, plain.iter().map(|id| *id..id + 1).collect(), "seed {seed}");
            assert!(set.gaps(5..50).into_iter().flatten().eq((5..50).filter(|id| !plain.contains(id))), "seed {seed}");
            assert!(set.ranges().flatten().eq(plain.iter().copied()), "seed {seed}");
        }
    }
}
