//! What the queue is asked about the ledger, and what monitors tell it.

use actix::Context;

use super::{Queue, handle, rows};
use crate::{
    keeper::SampleTarget,
    model::{self, AllocationId, Class, ClassLoad, QueueRow, QueueSummary, ShownId, Usage, Waiting},
    platform::clock,
};

/// Why each of these rows waits.
#[derive(Clone)]
pub struct Explain(pub Vec<AllocationId>);
handle!(Explain => explain -> Vec<Option<Waiting>>);

#[derive(Clone)]
pub struct ListQueue {
    pub limit: usize,
    pub uid: Option<u32>,
}
handle!(ListQueue => list -> model::Queue);

#[derive(Clone)]
pub struct MeasureLoad;
handle!(MeasureLoad => load -> Load);

/// The seconds that new opportunistic work from outside would wait.
#[derive(Clone)]
pub struct OutsideWait;
handle!(OutsideWait => outside_wait -> Option<f64>);

pub struct Load {
    pub guaranteed: ClassLoad,
    pub opportunistic: ClassLoad,
    pub queue: QueueSummary,
}

/// What the usage monitor should sample.
#[derive(Clone)]
pub struct SampleTargets;
handle!(SampleTargets => sample_targets -> Vec<SampleTarget>);

pub struct Observed(pub Vec<(AllocationId, Usage)>);
handle!(Observed => observe);

/// The machine is short of this many bytes. Zero ends the shortage.
pub struct MemoryShort(pub u64);
handle!(MemoryShort => memory_short);

impl Queue {
    fn waiting(&mut self, row: AllocationId) -> Option<Waiting> {
        match self.held_back.get(&row) {
            Some(held) => Some(Waiting { reason: held.reason.clone(), estimated_wait_seconds: None }),
            None => self.scheduler.waiting(row, clock::moment()).or_else(|| {
                let next = || Waiting { reason: "about to start".into(), estimated_wait_seconds: Some(0.0) };
                self.launcher.keepers.is_relayed(row).then(next)
            }),
        }
    }

    fn explain(&mut self, Explain(rows): Explain, _: &mut Context<Self>) -> Vec<Option<Waiting>> {
        rows.into_iter().map(|row| self.waiting(row)).collect()
    }

    fn summary(&mut self) -> QueueSummary {
        let mut summary = self.scheduler.summary(clock::moment());
        let state = self.launcher.board.lock();
        let tasks = |row: &AllocationId| state.array(*row).map_or(1, |array| array.progress.waiting.count());
        summary.length += self.held_back.keys().map(tasks).sum::<u64>();
        summary
    }

    fn outside_wait(&mut self, _: OutsideWait, _: &mut Context<Self>) -> Option<f64> {
        self.scheduler.outside_wait(clock::moment())
    }

    fn list(&mut self, ListQueue { limit, uid }: ListQueue, _: &mut Context<Self>) -> model::Queue {
        let length = self.summary().length;
        let scheduled =
            self.scheduler.order(clock::moment(), limit, uid).into_iter().map(|(row, _, waiting)| (row, waiting));
        let held_back = self
            .held_back
            .iter()
            .map(|(row, held)| (*row, Waiting { reason: held.reason.clone(), estimated_wait_seconds: None }));
        let state = self.launcher.board.lock();
        let rows = scheduled
            .chain(held_back)
            .filter_map(|(row, waiting)| Some((row, rows::waiting_in(&state, row)?, waiting)));
        let rows = rows.filter(|(_, (entry, _), _)| uid.is_none_or(|uid| uid == entry.allocation.spec.owner.uid));
        let requests = (1..).zip(rows.take(limit)).map(|(position, (id, (entry, ids), waiting))| {
            let (record, spec) = (&entry.allocation, &entry.allocation.spec);
            QueueRow {
                position,
                id: if record.outside.is_some() { record.shown_id() } else { ShownId::Own(id) },
                application: record.application,
                name: spec.name.clone(),
                owner: spec.owner.name.clone(),
                class: spec.class,
                priority: spec.priority,
                resources: spec.resources.clone(),
                tasks: ids.count(),
                command: entry.containers.first().map(|first| first.spec.request.command.clone()).unwrap_or_default(),
                submitted_at: record.submitted.wall,
                waiting,
            }
        });
        model::Queue { length, requests: requests.collect() }
    }

    fn load(&mut self, _: MeasureLoad, _: &mut Context<Self>) -> Load {
        let queue = self.summary();
        let state = self.launcher.board.lock();
        let [guaranteed, opportunistic] = [Class::Guaranteed, Class::Opportunistic].map(|class| {
            let ((allocations, allocated), mut used) = (self.scheduler.load(class), Usage::default());
            for (id, usage) in &state.usage {
                if state.entry(*id).is_some_and(|entry| entry.allocation.spec.class == class) {
                    used.cpu += usage.cpu;
                    used.memory_bytes += usage.memory_bytes;
                    used.cache_bytes += usage.cache_bytes;
                }
            }
            ClassLoad { allocations, allocated, used }
        });
        Load { guaranteed, opportunistic, queue }
    }

    fn sample_targets(&mut self, _: SampleTargets, _: &mut Context<Self>) -> Vec<SampleTarget> {
        self.launcher.keepers.sampled()
    }

    fn observe(&mut self, Observed(samples): Observed, _: &mut Context<Self>) {
        self.scheduler.observe(&samples, clock::moment());
        let mut state = self.launcher.board.lock();
        let granted = |id: &AllocationId| state.entry(*id).is_some_and(|entry| entry.allocation.is_granted());
        state.usage = samples.into_iter().filter(|(id, _)| granted(id)).collect();
    }

    fn memory_short(&mut self, MemoryShort(bytes): MemoryShort, _: &mut Context<Self>) {
        self.scheduler.memory_short(bytes, clock::moment());
    }
}
