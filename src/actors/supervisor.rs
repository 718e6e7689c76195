//! The supervisor actor: it commits the board to the store and watches every other actor.

use std::{os::unix::process::CommandExt, process::Command, time::Duration};

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use tokio::sync::mpsc::UnboundedSender;

use super::{
    Node,
    supervision::{Key, supervised},
};
use crate::model::{RunId, Step};

pub const PATROL: Duration = Duration::from_secs(1);

pub struct Supervisor {
    node: Node,
    /// Carries the runs that keepers may forget to the launch thread: at most one message per commit.
    committed: UnboundedSender<Vec<RunId>>,
    store_failed: bool,
    round: usize,
}

supervised!(Supervisor, start);

impl Supervisor {
    pub fn new(node: Node, committed: UnboundedSender<Vec<RunId>>) -> Self {
        Self { node, committed, store_failed: false, round: 0 }
    }

    fn start(&mut self, context: &mut Context<Self>) {
        self.commit_from_now_on(context);
        self.patrol_from_now_on(context);
    }

    fn commit_from_now_on(&mut self, context: &mut Context<Self>) {
        self.commit();
        let node = self.node.clone();
        let due = async move {
            // Under load a commit is always due, and the mailbox and the patrol must still get their turn.
            tokio::task::yield_now().await;
            node.board.commit_is_due().await;
        };
        context.spawn(due.into_actor(self).map(|(), this, context| this.commit_from_now_on(context)));
    }

    fn commit(&mut self) {
        let committed = self.node.board.commit();
        self.store_failed = committed.is_err();
        self.node
            .set_problem("store", committed.as_ref().err().map(|error| format!("the store can't be written: {error}")));
        if let Some(runs) = committed.ok().filter(|runs| !runs.is_empty()) {
            self.node.faults.reach(Step::Committed);
            _ = self.committed.send(runs);
        }
    }

    fn patrol_from_now_on(&mut self, context: &mut Context<Self>) {
        if self.store_failed {
            self.commit();
        }
        self.round += 1;
        let findings = self.node.registry.patrol(self.round, |key| *key != Key::Supervisor);
        self.node.set_problem("actors", findings.crash_looping.map(|key| format!("the actor {key} keeps crashing")));
        if let Some(key) = findings.blocked {
            restart_daemon(&key);
        }
        // Not an interval, which would make up for missed ticks in a burst.
        context.run_later(PATROL, Self::patrol_from_now_on);
    }
}

/// A thread can't be killed, but the process can be replaced. Work lives on in its keepers.
pub fn restart_daemon(blocked: &Key) -> ! {
    tracing::error!(actor = %blocked, "an actor's thread is blocked for good; restarting the daemon");
    let mut arguments = std::env::args_os();
    let error = Command::new("/proc/self/exe").arg0(arguments.next().unwrap_or_default()).args(arguments).exec();
    tracing::error!("could not restart the daemon: {error}");
    std::process::abort()
}
