//! Making keepers, using them again, and letting them go.

use std::{
    io,
    os::unix::net::UnixStream,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::socket::Shutdown;
use tokio::{
    task::{spawn_blocking, spawn_local},
    time::{sleep, timeout},
};

use super::{
    Keepers, Pool,
    links::{register, shut},
    table::{Keeper, Link, Table, Urgency, Use},
};
use crate::{
    keeper::{
        home::KeeperId,
        journal::Journal,
        protocol::{Charter, Order},
    },
    model::AllocationId,
};

/// The longest that an order which is not urgent waits.
const UPKEEP_DELAY: Duration = Duration::from_millis(50);
/// Idle keepers beyond the warm ones exit after this long.
const IDLE_LIFE: Duration = Duration::from_secs(3);
const WARM: usize = 2;
/// In one upkeep. Each removes its cgroups, under a lock that launches need too.
const MOST_DISMISSED: usize = 16;
/// Keepers that set themselves up at once. The kernel makes cgroups under one lock, and thousands that waited for it
/// would starve its holder, the daemon and all running work.
const MOST_UNBORN: usize = 8;
/// The wait for a zygote that has many keepers to fork.
const ZYGOTE_RETRY: Duration = Duration::from_millis(2);

impl Keepers {
    /// Whether a start in this allocation should be made now. If not, wait for a [turn](Self::turn).
    pub fn has_room(&self, allocation: AllocationId) -> bool {
        let table = self.0.table.borrow();
        table.holders.contains_key(&allocation) || table.has_room()
    }

    /// Returns when there is room, to callers in the order that they came.
    pub async fn turn(self) {
        let _first = self.0.turnstile.lock().await;
        while !self.0.table.borrow().has_room() {
            self.0.progress.notified().await;
        }
    }
}

impl Table {
    fn has_room(&self) -> bool {
        self.unborn.len() < MOST_UNBORN || self.warmest().is_some()
    }

    /// The place among the idle of the keeper to use next.
    fn warmest(&self) -> Option<usize> {
        self.idle.iter().rposition(|(id, _)| !self.keepers[id].adopted)
    }
}

impl Pool {
    pub(super) fn keeper_for(self: &Rc<Self>, table: &mut Table, allocation: AllocationId) -> io::Result<KeeperId> {
        if let Some(&id) = table.holders.get(&allocation) {
            return Ok(id);
        }
        if table.closing {
            return Err(io::Error::other("the daemon is shutting down"));
        }
        let id = match table.warmest() {
            Some(index) => table.idle.remove(index).0,
            None => self.create(table)?,
        };
        table.keeper(id).usage = Use::Holding(allocation);
        table.holders.insert(allocation, id);
        self.plan_upkeep(table);
        Ok(id)
    }

    /// Orders can be sent at once: they wait in the socket while the keeper is forked.
    fn create(self: &Rc<Self>, table: &mut Table) -> io::Result<KeeperId> {
        let (ours, theirs) = UnixStream::pair()?;
        theirs.set_nonblocking(true)?;
        let socket = register(ours)?;
        table.last_keeper.0 += 1;
        let id = table.last_keeper;
        if !matches!(table.zygote.child.try_wait(), Ok(None)) {
            tracing::warn!("the zygote died; starting another");
            // Links that the old one never took up are closed by this, and their runs withdrawn.
            (table.zygote, table.zygote_outbox) = (table.zygote.successor()?, Default::default());
        }
        let congested = !table.zygote_outbox.is_empty();
        table.zygote_outbox.enclose([theirs.into()]);
        table.zygote_outbox.push(&Charter { keeper: id, ..self.charter.clone() });
        if !congested && !flush_zygote(table) {
            let pool = Rc::clone(self);
            spawn_local(async move {
                while !flush_zygote(&mut pool.table.borrow_mut()) {
                    sleep(ZYGOTE_RETRY).await;
                }
            });
        }
        table.keepers.insert(id, Keeper::new(Link::Open(Rc::clone(&socket)), None, Arc::clone(&self.site), false));
        table.unborn.insert(id);
        spawn_local(Rc::clone(self).serve(Some(id), socket));
        Ok(id)
    }

    /// Ends its hold on an allocation.
    pub(super) fn vacate(self: &Rc<Self>, table: &mut Table, id: KeeperId) {
        table.keeper(id).usage = Use::Draining;
        if table.keeper(id).live > 0 {
            self.send(table, id, &Order::Release, Urgency::Now);
        }
        self.rest_if_drained(table, id);
    }

    pub(super) fn rest_if_drained(self: &Rc<Self>, table: &mut Table, id: KeeperId) {
        let keeper = table.keeper(id);
        if keeper.usage == Use::Draining && keeper.live == 0 && matches!(keeper.link, Link::Open(_)) {
            keeper.usage = Use::Idle;
            table.idle.push((id, Instant::now()));
            self.progress.notify_waiters();
            self.send(table, id, &Order::Release, Urgency::Soon);
        }
    }

    pub(super) fn plan_upkeep(&self, table: &mut Table) {
        if !std::mem::replace(&mut table.upkeep_planned, true) {
            self.chores.notify_one();
        }
    }

    /// Sleeps for as long as there is nothing to do.
    pub(super) async fn keep_up(self: Rc<Self>) {
        loop {
            if self.table.borrow().idle.len() > WARM {
                _ = timeout(IDLE_LIFE / 2, self.chores.notified()).await;
            } else {
                self.chores.notified().await;
            }
            self.announce();
            sleep(UPKEEP_DELAY).await;
            let table = &mut *self.table.borrow_mut();
            table.upkeep_planned = false;
            std::mem::take(&mut table.unflushed).into_iter().for_each(|id| self.flush(table, id));
            self.shrink(table);
            self.keep_one_warm(table);
            let spent = self.take_spent_journals(table);
            if !spent.is_empty() {
                spawn_blocking(move || spent.iter().for_each(|path| Journal::delete(path)));
            }
        }
    }

    fn shrink(&self, table: &mut Table) {
        let surplus = table.idle.len().saturating_sub(WARM);
        let unwanted = table.idle.iter().enumerate().filter(|&(index, (id, since))| {
            let keeper = &table.keepers[id];
            let spare = keeper.adopted || (index < surplus && since.elapsed() >= IDLE_LIFE);
            spare && keeper.runs.is_empty() && keeper.outbox.is_empty()
        });
        let unwanted: Vec<_> = unwanted.map(|(_, &(id, _))| id).take(MOST_DISMISSED).collect();
        if unwanted.len() == MOST_DISMISSED {
            self.plan_upkeep(table);
        }
        for id in unwanted {
            if let Link::Open(socket) = &table.keeper(id).link {
                shut(socket, Shutdown::Write);
            }
            table.retire(id, Link::Dismissed);
        }
    }

    pub(super) fn keep_one_warm(self: &Rc<Self>, table: &mut Table) {
        if table.warmest().is_none() && table.stillbirths == 0 && !table.closing {
            // A failure here shows when a run needs a keeper.
            if let Ok(id) = self.create(table) {
                table.keeper(id).usage = Use::Idle;
                table.idle.insert(0, (id, Instant::now()));
                self.progress.notify_waiters();
            }
        }
    }

    /// Drops the swept keepers whose runs are all forgotten, and gives their journals.
    pub(super) fn take_spent_journals(&self, table: &mut Table) -> Vec<std::path::PathBuf> {
        let spent: Vec<_> = table.buried.extract_if(.., |id| table.keepers[id].runs.is_empty()).collect();
        spent.iter().for_each(|id| _ = table.keepers.remove(id));
        spent.into_iter().map(|id| self.charter.home.journal(id)).collect()
    }
}

/// Says whether nothing is left to send. If the zygote has died, the links that it was sent close.
fn flush_zygote(table: &mut Table) -> bool {
    _ = table.zygote_outbox.flush(&table.zygote.socket);
    table.zygote_outbox.is_empty()
}
