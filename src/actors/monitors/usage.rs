//! The usage monitor: it samples what allocations use, for lending, preemption and display.

use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};

use crate::{
    actors::{
        Node,
        queue::{self, Observed, SampleTargets},
        supervision::supervised,
    },
    keeper::Sampler,
    platform::clock,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// A short `lend_after` shortens the interval, down to this, so that its window holds several samples.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// Rests last at least this many times the CPU that a sample took: 0.1% of a core, however much runs.
const REST: u32 = 1_000;

pub struct Usage {
    node: Node,
    sampler: Sampler,
    /// What recent samples took. One slow sample should not blind the monitor for long.
    cost: Duration,
}

supervised!(Usage, rest);

impl Usage {
    pub fn new(node: Node) -> Self {
        Self { node, sampler: Sampler::default(), cost: Duration::ZERO }
    }

    fn rest(&mut self, context: &mut Context<Self>) {
        let interval = (self.node.settings.lend_after.0 / 4).clamp(SHORTEST_INTERVAL, INTERVAL);
        context.run_later(interval.max(self.cost * REST), Self::sample);
    }

    fn sample(&mut self, context: &mut Context<Self>) {
        let idle = {
            let state = self.node.board.lock();
            state.granted().next().is_none() && state.usage.is_empty()
        };
        if idle {
            self.cost = Duration::ZERO;
            return self.rest(context);
        }
        let node = self.node.clone();
        let targets = async move { node.ask_queue(SampleTargets).await };
        context.spawn(targets.into_actor(self).map(|targets, this, context| {
            if let Ok(targets) = targets {
                let began = clock::thread_cpu();
                queue::tell(&this.node, Observed(this.sampler.sample(&targets)));
                this.cost = (this.cost + (clock::thread_cpu() - began)) / 2;
            }
            this.rest(context);
        }));
    }
}
