//! What has happened since the daemon started, counted as the records change.

use std::time::Duration;

use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};

use crate::model::{
    Class, Reason,
    records::{AllocationPhase, AllocationRecord},
};

const WAIT_SECONDS: [f64; 9] = [0.001, 0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 1_800.0, 10_800.0];
const COMMIT_SECONDS: [f64; 7] = [0.000_25, 0.001, 0.004, 0.016, 0.064, 0.25, 1.0];
const PREEMPTIONS: [&str; 2] = ["stop", "pause"];
const SUCCEEDED: &str = "succeeded";

type By<const LABELS: usize, M = Counter> = Family<[(&'static str, &'static str); LABELS], M>;

pub struct Counters {
    waits: By<1, Histogram>,
    ends: By<2>,
    preemptions: By<1>,
    pub(super) launches: Counter,
    pub(super) restarts: Counter,
    pub relayed: Counter,
    commits: Histogram,
    failed_commits: Counter,
}

impl Default for Counters {
    fn default() -> Self {
        let (ends, preemptions, launches, restarts, relayed, failed_commits) = Default::default();
        let waits = By::new_with_constructor((|| Histogram::new(WAIT_SECONDS)) as fn() -> Histogram);
        Self {
            waits,
            ends,
            preemptions,
            launches,
            restarts,
            relayed,
            commits: Histogram::new(COMMIT_SECONDS),
            failed_commits,
        }
    }
}

impl Counters {
    /// `record` has just entered its state.
    pub(super) fn allocation(&self, record: &AllocationRecord, was_queued: bool) {
        let class = ("class", record.spec.class.as_str());
        let preempted = |action| _ = self.preemptions.get_or_create(&[("action", action)]).inc();
        match (&record.phase, record.granted) {
            (AllocationPhase::Active, Some(granted)) if was_queued && record.requeues == 0 => {
                self.waits.get_or_create(&[class]).observe(granted.wall.since(record.submitted.wall).as_secs_f64());
            }
            (AllocationPhase::Releasing(cause), _) if cause.reason == Reason::Preempted => preempted(PREEMPTIONS[0]),
            (AllocationPhase::Paused { by_preemption: true }, _) => preempted(PREEMPTIONS[1]),
            (AllocationPhase::Released(outcome), _) => {
                let word = if outcome.succeeded() { SUCCEEDED } else { outcome.reason.as_str() };
                self.ends.get_or_create(&[class, ("outcome", word)]).inc();
            }
            _ => {}
        }
    }

    pub(super) fn commit(&self, took: Duration, succeeded: bool) {
        if succeeded {
            self.commits.observe(took.as_secs_f64());
        } else {
            self.failed_commits.inc();
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        // A series that begins at 1 would hide its first event from `rate`.
        for class in Class::ALL.iter().map(|class| ("class", class.as_str())) {
            drop(self.waits.get_or_create(&[class]));
            let outcomes = Reason::ALL.iter().map(|reason| reason.as_str()).chain([SUCCEEDED]);
            outcomes.for_each(|word| drop(self.ends.get_or_create(&[class, ("outcome", word)])));
        }
        PREEMPTIONS.into_iter().for_each(|action| drop(self.preemptions.get_or_create(&[("action", action)])));

        registry.register("queue_wait_seconds", "The time from a request to its first grant", self.waits.clone());
        registry.register("allocations_ended", "Allocations that were released", self.ends.clone());
        registry.register("preemptions", "Allocations that gave way to other work", self.preemptions.clone());
        registry.register("container_launches", "Times that a container was started", self.launches.clone());
        registry.register("container_restarts", "Times that a container was restarted", self.restarts.clone());
        registry.register("tasks_relayed", "Tasks that a keeper was handed ahead of their grant", self.relayed.clone());
        registry.register("store_commit_seconds", "The time to write and sync a commit", self.commits.clone());
        registry.register("store_commit_failures", "Commits that could not be written", self.failed_commits.clone());
    }
}
