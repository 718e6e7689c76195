//! The memory-pressure monitor: it has opportunistic work shed before the kernel kills anything.

use std::time::Duration;

use actix::{AsyncContext, Context};

use crate::{
    actors::{
        Node,
        queue::{self, MemoryShort},
        supervision::supervised,
    },
    model::{Class, Size},
    platform::machine,
};

const INTERVAL: Duration = Duration::from_millis(500);
/// Unless `min_free_mem` is set, this share of the machine's memory is kept free, up to a most.
const PERCENT_KEPT_FREE: u64 = 3;
const MOST_KEPT_FREE: Size = Size::mib(1 << 10);

pub struct Pressure {
    node: Node,
    least_free: Size,
    /// Whether the queue may believe that memory is short. A fresh monitor can't know that it doesn't.
    reported: bool,
}

supervised!(Pressure, begin);

impl Pressure {
    pub fn new(node: Node) -> Self {
        let by_default = || Size(machine::capacity().1.0 / 100 * PERCENT_KEPT_FREE).min(MOST_KEPT_FREE);
        Self { least_free: node.settings.min_free_mem.unwrap_or_else(by_default), node, reported: true }
    }

    fn begin(&mut self, context: &mut Context<Self>) {
        context.run_interval(INTERVAL, |this, _| this.look());
    }

    fn look(&mut self) {
        let opportunistic =
            self.node.board.lock().granted().any(|entry| entry.allocation.spec.class == Class::Opportunistic);
        if !opportunistic && !self.reported {
            return;
        }
        let (available, least) = (machine::available_memory(), self.least_free);
        if available < least {
            if !std::mem::replace(&mut self.reported, true) {
                tracing::warn!("only {} of memory is available: shedding opportunistic work", available.rounded());
            }
            queue::tell(&self.node, MemoryShort(least.0 - available.0));
        } else if self.reported && available.0 >= 2 * least.0 {
            // The margin keeps what was shed from starting again at once.
            self.reported = false;
            queue::tell(&self.node, MemoryShort(0));
        }
    }
}
