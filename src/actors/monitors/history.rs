//! The history monitor: it notes what is granted and used, so that the dashboard opens on a filled chart.

use std::time::Duration;

use actix::{AsyncContext, Context};

use crate::{
    actors::{Node, supervision::supervised},
    model::{Class, LoadSample},
    platform::clock,
};

const INTERVAL: Duration = Duration::from_secs(2);
/// An hour's worth. A sample that repeats the one before is not kept, so an idle node holds one.
const KEPT: usize = 1_800;

pub struct History(Node);

supervised!(History, sample);

impl History {
    pub fn new(node: Node) -> Self {
        Self(node)
    }

    fn sample(&mut self, context: &mut Context<Self>) {
        context.run_later(INTERVAL, Self::sample);
        let mut state = self.0.board.lock();
        let mut sample = LoadSample { time: clock::wall(), ..LoadSample::default() };
        for record in state.granted().map(|entry| &entry.allocation) {
            let load = match record.spec.class {
                Class::Guaranteed => &mut sample.guaranteed,
                Class::Opportunistic => &mut sample.opportunistic,
            };
            let used = state.usage.get(&record.id).copied().unwrap_or_default();
            load.granted_cpu.0 += record.spec.resources.cpu.0;
            load.granted_memory_bytes += record.spec.resources.memory_bytes;
            load.used_cpu += used.cpu;
            load.used_memory_bytes += used.memory_bytes;
        }
        if state.load.back().is_some_and(|last| *last == LoadSample { time: last.time, ..sample }) {
            return;
        }
        if state.load.len() == KEPT {
            state.load.pop_front();
        }
        state.load.push_back(sample);
    }
}
