//! The retention monitor: it drops the records of finished work, and what only they kept alive.

use std::{sync::Arc, time::Duration};

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use parking_lot::Mutex;

use super::{blocking, disk::Disk};
use crate::{
    actors::{Node, board::BoardError, supervision::supervised},
    model::{Moment, Timestamp},
    platform::{clock, helper},
};

const INTERVAL: Duration = Duration::from_secs(2);
/// Sweeping environments reads the whole history, so it gets this small a share of the time.
const SWEEP_REST: u32 = 1_000;
/// Fewer events than this leave too little free memory behind to be worth giving back.
const BURST: u64 = 1_000;

pub struct Retention {
    node: Node,
    /// Records have been dropped since environments were last swept.
    sweep_owed: bool,
    next_sweep: Moment,
    disk: Arc<Mutex<Disk>>,
    /// The last event as of the previous pass, and as of the last trim of the heap.
    seen: u64,
    trimmed: u64,
}

supervised!(Retention, rest);

impl Retention {
    pub fn new(node: Node) -> Self {
        Self { node, sweep_owed: true, next_sweep: Moment::default(), disk: Arc::default(), seen: 0, trimmed: 0 }
    }

    /// The allocator keeps all that a burst of work needed, until it is told that the burst is over.
    fn trim_after_burst(&mut self) {
        let latest = self.node.board.lock().last_event();
        let recent = latest - std::mem::replace(&mut self.seen, latest);
        if recent < BURST && latest - self.trimmed >= BURST {
            self.trimmed = latest;
            helper::trim_heap();
        }
    }

    fn rest(&mut self, context: &mut Context<Self>) {
        context.run_later(INTERVAL, |this, context| {
            let (node, sweep) = (this.node.clone(), this.sweep_owed && clock::moment() >= this.next_sweep);
            context.spawn(pass(node, this.disk.clone(), sweep).into_actor(this).map(|passed, this, context| {
                match passed {
                    Ok(Passed { dropped, swept_in: None }) => this.sweep_owed |= dropped,
                    Ok(Passed { swept_in: Some(time), .. }) => {
                        (this.sweep_owed, this.next_sweep) = (false, clock::moment() + time * SWEEP_REST);
                    }
                    Err(error) => tracing::warn!("could not drop old records: {error}"),
                }
                this.trim_after_burst();
                this.rest(context);
            }));
        });
    }
}

struct Passed {
    dropped: bool,
    swept_in: Option<Duration>,
}

async fn pass(node: Node, disk: Arc<Mutex<Disk>>, sweep: bool) -> Result<Passed, BoardError> {
    let expire = |node: &Node| {
        let cutoff = Timestamp(clock::wall().0.saturating_sub(node.settings.retention.0.as_micros() as u64));
        node.board.expire(cutoff, node.settings.max_history)
    };
    let mut passed = Passed { dropped: false, swept_in: None };
    while node.saved().await.is_ok()
        && let Some(gone) = blocking(&node, expire).await?
    {
        passed.dropped = true;
        gone.into_iter().for_each(|ids| disk.lock().expired.insert(ids));
    }
    if let Err(error) = blocking(&node, move |node| disk.lock().tend(node)).await {
        tracing::warn!("could not remove the files of finished work: {error}");
    }
    if sweep {
        let began = clock::moment();
        blocking(&node, |node| node.board.sweep_environments()).await?;
        passed.swept_in = Some(clock::moment().since(began));
    }
    Ok(passed)
}
