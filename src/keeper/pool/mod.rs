//! The daemon's side: a durable process table, keyed by run.
//!
//! Methods change the [`Table`] and return. All waiting is done by tasks on the same thread, and only
//! those tasks call the [`Owner`].

mod lifecycle;
mod links;
mod recovery;
mod relays;
mod table;
mod upkeep;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use tokio::sync::{Mutex, Notify, oneshot};

pub use self::relays::Leg;
use self::table::{Run, Table, Urgency};
use super::{
    KeeperError, Launch, Limits, Origin, Owner, Record, RunStatus, SampleTarget, Start,
    home::KeeperId,
    protocol::{Call, Charter, Fault, Order, Request},
};
use crate::{
    model::{AllocationId, Cause, Enforcement, Isolation, RunId, TerminalSize, Text},
    platform::isolation::{Choice, Site},
};

/// The most input that a keeper holds for one run.
const INPUT_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Keepers(Rc<Pool>);

struct Pool {
    /// For new keepers, each with an id of its own.
    charter: Charter,
    epoch: u64,
    choice: Choice,
    site: Arc<Site>,
    owner: Rc<dyn Owner>,
    table: RefCell<Table>,
    /// The owner may be called: `open` has returned, and `close` has not been called.
    serving: Cell<bool>,
    /// Wakes the upkeep task.
    chores: Notify,
    /// Wakes the task that sweeps up after dead keepers.
    deaths: Notify,
    /// A keeper has said hello, become idle, been sent all its orders, or been swept.
    progress: Notify,
    /// Held by the first of those that wait for a keeper.
    turnstile: Mutex<()>,
}

impl Keepers {
    /// All that are not forgotten, ascending by run.
    pub fn runs(&self) -> Vec<(AllocationId, RunId)> {
        self.0.table.borrow().runs.iter().map(|(&id, run)| (run.allocation, id)).collect()
    }

    /// Those that hold a keeper.
    pub fn allocations(&self) -> Vec<AllocationId> {
        self.0.table.borrow().holders.keys().copied().collect()
    }

    /// None if it never started and never will, or has been forgotten. A very short run may go from
    /// `Starting` straight to `Ended`.
    pub fn status(&self, run: RunId) -> Option<RunStatus> {
        self.0.table.borrow().runs.get(&run).map(|run| run.status.clone())
    }

    /// For runs that an earlier daemon started.
    pub fn origin(&self, run: RunId) -> Option<Origin> {
        self.0.table.borrow().runs.get(&run)?.origin.as_deref().cloned()
    }

    /// Does nothing for a run that is known. An allocation that holds a keeper keeps its limits.
    pub fn start(&self, start: Start) {
        let Start { allocation, run, .. } = start;
        let table = &mut *self.0.table.borrow_mut();
        if table.runs.contains_key(&run) {
            return;
        }
        let id = match self.0.keeper_for(table, allocation) {
            Ok(id) => id,
            Err(error) => {
                table.fail_without_keeper(allocation, run, &error.to_string());
                return self.0.chores.notify_one();
            }
        };
        let request = self.0.request(table, id, start);
        self.0.send(table, id, &Order::Start(request), Urgency::Now);
    }

    /// Sends TERM to the whole tree, and KILL after `grace`; with none, only KILL. The first cause
    /// stands, and a later call can only shorten the grace.
    pub fn stop(&self, run: RunId, cause: Cause, grace: Duration) {
        self.order(run, &Order::Stop { run, cause, grace: Some(grace) });
    }

    /// For the main process alone.
    pub fn signal(&self, run: RunId, signal: i32) {
        self.order(run, &Order::Signal { run, signal });
    }

    pub fn resize_terminal(&self, run: RunId, size: TerminalSize) {
        self.order(run, &Order::Resize { run, size });
    }

    fn order(&self, run: RunId, order: &Order) {
        let table = &mut *self.0.table.borrow_mut();
        if let Some(id) = table.keeper_of_live(run) {
            self.0.send(table, id, order, Urgency::Now);
        }
    }

    /// Takes effect whether or not the future is polled. A failure changes nothing.
    pub fn update(
        &self,
        allocation: AllocationId,
        limits: Limits,
        record: Record,
    ) -> impl Future<Output = Result<(), KeeperError>> + use<> {
        let table = &mut *self.0.table.borrow_mut();
        let id = table.holders.get(&allocation).copied();
        let reply = id.map(|id| self.0.call(table, id, |call| Order::Update { call, allocation, limits, record }));
        async {
            match answer(reply).await {
                // With no keeper there is nothing to change: the next start brings its limits.
                Ok(_) | Err(Fault::NotRunning) => Ok(()),
                Err(fault) => Err(fault.into()),
            }
        }
    }

    pub fn freeze(&self, allocation: AllocationId, frozen: bool) {
        let table = &mut *self.0.table.borrow_mut();
        if let Some(&id) = table.holders.get(&allocation)
            && (std::mem::replace(&mut table.keeper(id).frozen, frozen) || frozen)
        {
            self.0.send(table, id, &Order::Freeze(frozen), Urgency::Now);
        }
    }

    /// Runs a health command beside `run`, within its allocation's limits, until `launch.deadline` at most.
    pub fn probe(&self, run: RunId, mut launch: Launch) -> impl Future<Output = Result<(), String>> + use<> {
        let table = &mut *self.0.table.borrow_mut();
        let reply = table.keeper_of_live(run).map(|id| {
            self.0.prepare(table, id, &mut launch);
            self.0.call(table, id, |call| Order::Probe { call, run, launch: Box::new(launch) })
        });
        async { answer(reply).await.map(drop).map_err(|fault| KeeperError::from(fault).to_string()) }
    }

    /// Feeds standard input, as fast as the program reads. What was taken before is skipped, and
    /// nothing is taken after a gap. Gives the offset reached.
    pub fn input(
        &self,
        run: RunId,
        mut offset: u64,
        bytes: Vec<u8>,
        end: bool,
    ) -> impl Future<Output = Result<u64, KeeperError>> + use<> {
        let pool = Rc::clone(&self.0);
        async move {
            let mut rest = bytes.as_slice();
            loop {
                let (piece, last) = (&rest[..rest.len().min(INPUT_BYTES)], rest.len() <= INPUT_BYTES);
                let reply = {
                    let table = &mut *pool.table.borrow_mut();
                    let order =
                        |call| Order::Input { call, run, offset, bytes: Text(piece.to_vec()), end: end && last };
                    table.keeper_of_live(run).map(|id| pool.call(table, id, order))
                };
                let reached = answer(reply).await?;
                let taken = reached.checked_sub(offset).filter(|&taken| taken >= piece.len() as u64);
                match taken.filter(|&taken| !last && taken <= rest.len() as u64) {
                    Some(taken) => (offset, rest) = (reached, &rest[taken as usize..]),
                    None => return Ok(reached),
                }
            }
        }
    }

    /// The run's capacity is free, so its attached client may hear of its end.
    pub fn settle(&self, run: RunId) {
        let table = &mut *self.0.table.borrow_mut();
        if let Some(id) = table.runs.get(&run).filter(|run| run.attached).and_then(|run| run.keeper) {
            self.0.send(table, id, &Order::Settle(run), Urgency::Now);
        }
    }

    /// Their ends are on disk, so their journals need not keep them. Runs that have not ended stay.
    pub fn forget(&self, runs: &[RunId]) {
        let table = &mut *self.0.table.borrow_mut();
        let mut by_keeper = BTreeMap::<_, Vec<_>>::new();
        for &run in runs {
            let ended = table.runs.get(&run).is_some_and(|run| run.status.has_ended());
            if let Some(id) = ended.then(|| table.remove(run)).flatten() {
                by_keeper.entry(id).or_default().push(run);
            }
        }
        for (id, runs) in by_keeper {
            self.0.send(table, id, &Order::Forget(runs), Urgency::Soon);
        }
        self.0.plan_upkeep(table);
    }

    /// Kills whatever is left in it. Its keeper passes to its heir, or can be used again as soon as that is gone.
    pub fn release(&self, allocation: AllocationId) {
        let table = &mut *self.0.table.borrow_mut();
        if !table.hand_on(allocation)
            && let Some(id) = table.holders.remove(&allocation)
        {
            self.0.vacate(table, id);
        }
    }

    /// Suspends every leak grace until a daemon is back.
    pub fn hold(&self) {
        let table = &mut *self.0.table.borrow_mut();
        for id in table.keepers.keys().copied().collect::<Vec<_>>() {
            self.0.send(table, id, &Order::Hold, Urgency::Now);
        }
    }

    /// The back end, what it enforces, and why better ones can't be used.
    pub fn isolation(&self) -> (Isolation, Enforcement, Vec<String>) {
        (self.0.choice.isolation, self.0.choice.enforcement, self.0.choice.passed_over.clone())
    }

    pub fn sampled(&self) -> Vec<SampleTarget> {
        let table = self.0.table.borrow();
        let target = |(&allocation, &keeper)| {
            let entry = table.keepers.get(&keeper)?;
            Some(SampleTarget { allocation, keeper, keeper_pid: entry.identity?.pid, site: Arc::clone(&entry.site) })
        };
        table.holders.iter().filter_map(target).collect()
    }
}

type Reply = oneshot::Receiver<Result<u64, Fault>>;

async fn answer(reply: Option<Reply>) -> Result<u64, Fault> {
    reply.ok_or(Fault::NotRunning)?.await.unwrap_or(Err(Fault::NotRunning))
}

impl Pool {
    /// Enters a run in the table. The order that carries it must be the next that its keeper is sent.
    fn request(self: &Rc<Self>, table: &mut Table, id: KeeperId, start: Start) -> Box<Request> {
        let Start { allocation, run, mut launch, attachment, .. } = start;
        let attached = attachment.is_some();
        table.insert(run, Run { attached, ..Run::new(allocation, Some(id), RunStatus::Starting) });
        self.prepare(table, id, &mut launch);
        let attached_terminal = attachment.as_ref().is_some_and(|attachment| attachment.terminal);
        if let Some(attachment) = attachment {
            table.keeper(id).outbox.enclose(attachment.streams.into_iter().chain([attachment.connection]));
        }
        Box::new(Request {
            epoch: self.epoch,
            allocation,
            run,
            limits: start.limits,
            leak_grace: start.leak_grace,
            launch,
            allocation_record: start.allocation_record,
            container_record: start.container_record,
            attached,
            attached_terminal,
        })
    }

    /// Leaves out of a launch what its keeper already has, and sends the environment if that is new.
    fn prepare(self: &Rc<Self>, table: &mut Table, id: KeeperId, launch: &mut Launch) {
        let keeper = table.keeper(id);
        if !keeper.adopted {
            launch.rlimits.retain(|limit, values| self.charter.rlimits.get(limit) != Some(values));
        }
        if keeper.env.replace(Arc::clone(&launch.env)).is_none_or(|last| last != launch.env) {
            keeper.outbox.push(&Order::Environment(Arc::clone(&launch.env)));
        }
    }

    fn call(self: &Rc<Self>, table: &mut Table, id: KeeperId, order: impl FnOnce(Call) -> Order) -> Reply {
        table.calls_made += 1;
        let (call, (sender, reply)) = (Call(table.calls_made), oneshot::channel());
        table.keeper(id).calls.insert(call, sender);
        self.send(table, id, &order(call), Urgency::Now);
        reply
    }

    /// Tells the owner what has changed. Only tasks call this, with the table not borrowed.
    fn announce(&self) {
        let changes = std::mem::take(&mut self.table.borrow_mut().changes);
        if self.serving.get() {
            changes.into_iter().for_each(|(allocation, run)| self.owner.changed(allocation, run));
            if self.table.borrow().relays.has_strays() {
                self.owner.strayed();
            }
        }
    }
}
