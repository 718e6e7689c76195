//! While launches flow: which queued ids to mark as "may have started", which the board's `marks`
//! explains, and how far apart commits can be.

use std::time::Duration;

use actix::{AsyncContext, Context};

use super::Queue;
use crate::model::records::IdSet;

/// Marks are dropped after this long without a grant, so that work at rest is never under one.
const QUIET: Duration = Duration::from_millis(100);
/// About as many ids are marked as were granted in the last two such periods, up to this many.
const MOST: u64 = 4_096;
/// With fewer grants than this in that time, a sync for each costs too little to be worth a mark's doubt.
const FLOW: u64 = 8;

const LONGEST_PACE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Marking {
    recent: u64,
    earlier: u64,
    /// Grants to go before the marks are renewed, which is when half are used.
    fresh_for: u64,
    timing: bool,
}

impl Marking {
    pub fn granted(&mut self) {
        self.recent += 1;
        self.fresh_for = self.fresh_for.saturating_sub(1);
    }
}

impl Queue {
    pub(super) fn mark_ahead(&mut self, context: &mut Context<Self>) {
        let marking = &mut self.marking;
        if marking.recent == 0 || marking.fresh_for > 0 {
            return;
        }
        if !std::mem::replace(&mut marking.timing, true) {
            context.run_later(QUIET, Self::age_marks);
        }
        let wanted = (marking.recent + marking.earlier).min(MOST);
        if wanted < FLOW {
            return;
        }
        let mut ids: IdSet = self.scheduler.upcoming(wanted as usize).into_iter().map(|(_, ids)| ids).collect();
        self.launcher.keepers.relay_legs().into_iter().for_each(|leg| ids.insert(leg.allocation.alone()));
        if ids.is_empty() {
            return self.launcher.board.set_pace(Duration::ZERO);
        }
        // Replies that wait for no longer than a third of the queue takes to run share a sync, and leave no slot idle.
        let pace = QUIET.mul_f64(ids.count() as f64 / 3.0 / marking.recent.max(marking.earlier) as f64);
        self.launcher.board.set_pace(pace.min(LONGEST_PACE));
        // A short queue that moves fast will be refilled by requests that have no id yet.
        let next = self.launcher.board.next_id();
        ids.insert(next..next + wanted.saturating_sub(ids.count()));
        marking.fresh_for = wanted / 2;
        self.launcher.board.lock().set_marks(ids);
        self.launcher.board.hurry();
    }

    fn age_marks(&mut self, context: &mut Context<Self>) {
        if self.marking.recent > 0 {
            self.marking.earlier = std::mem::take(&mut self.marking.recent);
            context.run_later(QUIET, Self::age_marks);
            return;
        }
        self.end_relays(|_| true);
        self.marking = Marking::default();
        self.launcher.board.set_pace(Duration::ZERO);
        let mut state = self.launcher.board.lock();
        if !state.meta().marks.is_empty() {
            state.set_marks(IdSet::default());
        }
        drop(state);
        self.decide(context);
    }
}
