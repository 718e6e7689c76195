//! Talking to keepers.

use std::{
    io,
    os::{fd::AsRawFd, unix::net::UnixStream},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use nix::sys::socket::{Shutdown, shutdown};
use tokio::{io::Interest, net::UnixListener, task::spawn_local, time::sleep};

use super::{
    Pool,
    table::{Death, Keeper, Link, Run, Socket, Table, Urgency, Use},
};
use crate::{
    keeper::{
        RunStatus,
        channel::{Filled, Inbox, Outbox},
        home::{KeeperId, is_own_user},
        journal,
        protocol::{Header, Order, Report, VERSION},
    },
    model::{AllocationId, Cause, Reason, RunId},
    platform::readiness::Watched,
};

/// The wait after running out of descriptors.
pub(super) const RETRY: Duration = Duration::from_millis(100);

/// For reading only, or the daemon would wake each time that a keeper read an order.
pub(super) fn register(socket: UnixStream) -> io::Result<Socket> {
    socket.set_nonblocking(true)?;
    Watched::new(socket, Interest::READABLE).map(Rc::new)
}

pub(super) fn shut(socket: &Socket, how: Shutdown) {
    _ = shutdown(socket.as_raw_fd(), how);
}

async fn writable(socket: &Socket) -> io::Result<()> {
    Watched::new(socket.get_ref().try_clone()?, Interest::WRITABLE)?.writable().await.map(drop)
}

impl Pool {
    /// Orders for a keeper that has yet to dial in are kept for it.
    pub(super) fn send(self: &Rc<Self>, table: &mut Table, id: KeeperId, order: &Order, urgency: Urgency) {
        let keeper = table.keeper(id);
        if !keeper.takes_orders() {
            return;
        }
        keeper.outbox.push(order);
        match urgency {
            Urgency::Now => self.flush(table, id),
            Urgency::Soon => {
                table.unflushed.insert(id);
                self.plan_upkeep(table);
            }
        }
    }

    pub(super) fn flush(self: &Rc<Self>, table: &mut Table, id: KeeperId) {
        let Some(keeper) = table.keepers.get_mut(&id).filter(|keeper| !keeper.congested) else { return };
        let Link::Open(socket) = &keeper.link else { return };
        if keeper.outbox.flush(socket.get_ref()).is_err() {
            // The keeper then closes its half, and the two start afresh.
            shut(socket, Shutdown::Write);
        }
        if !keeper.outbox.is_empty() {
            keeper.congested = true;
            let (pool, socket) = (Rc::clone(self), Rc::clone(socket));
            spawn_local(async move {
                if writable(&socket).await.is_err() {
                    sleep(RETRY).await;
                }
                let table = &mut *pool.table.borrow_mut();
                table.keepers.entry(id).and_modify(|keeper| keeper.congested = false);
                pool.flush(table, id);
                pool.progress.notify_waiters();
            });
        }
    }

    pub(super) async fn accept(self: Rc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await.and_then(|(stream, _)| register(stream.into_std()?)) {
                Ok(socket) if is_own_user(socket.get_ref()) => _ = spawn_local(Rc::clone(&self).serve(None, socket)),
                Ok(_) => {}
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    /// Reads one link until it closes. A keeper that dials in is known only once it has said hello.
    pub(super) async fn serve(self: Rc<Self>, mut id: Option<KeeperId>, socket: Socket) {
        let (mut inbox, mut unborn) = (Inbox::default(), None);
        while let Ok(mut readiness) = socket.readable().await {
            match inbox.fill(socket.get_ref()) {
                Filled::Closed => break,
                Filled::Drained => readiness.clear_ready(),
                Filled::Full => {}
            }
            while let Some(report) = inbox.take() {
                match (report, id) {
                    (Report::Hello { header, runs }, _) if self.may_join(&header, id) => {
                        id = Some(header.keeper);
                        self.welcome(*header, runs, &socket);
                    }
                    (_, None) => return,
                    (Report::Unborn(why), _) => unborn = Some(why),
                    (report, Some(id)) => self.hear(id, report),
                }
            }
            self.announce();
        }
        drop(socket);
        if let Some(id) = id {
            self.lose_link(id, unborn);
        }
    }

    fn may_join(&self, header: &Header, id: Option<KeeperId>) -> bool {
        let table = self.table.borrow();
        // If its old link is not yet found closed, it is nudged again once that is.
        let expected = table.keepers.get(&header.keeper).is_none_or(|keeper| matches!(keeper.link, Link::Dialling));
        id.is_some() || (expected && header.version <= VERSION && header.home == self.charter.home.name())
    }

    fn welcome(self: &Rc<Self>, header: Header, runs: Vec<(AllocationId, RunId, RunStatus)>, socket: &Socket) {
        let table = &mut *self.table.borrow_mut();
        let (id, site) = (header.keeper, self.share(header.site));
        if table.unborn.remove(&id) {
            self.progress.notify_waiters();
        }
        let keeper = table
            .keepers
            .entry(id)
            .or_insert_with(|| Keeper { unseen: true, ..Keeper::new(Link::Dialling, None, Arc::clone(&site), true) });
        (keeper.identity, keeper.site) = (Some(header.identity), site);
        if !matches!(keeper.link, Link::Dialling) {
            return;
        }
        keeper.link = Link::Open(Rc::clone(socket));
        let unseen = std::mem::take(&mut keeper.unseen);
        let unlisted = keeper.runs.iter().filter(|run| runs.binary_search_by_key(*run, |listed| listed.1).is_err());
        let unlisted: Vec<RunId> = unlisted.copied().collect();
        for run in unlisted {
            if table.runs[&run].doubtful && !table.runs[&run].status.has_ended() {
                table.withdraw(run);
            }
        }
        table.relays.dissolve_if_spent(id);
        // Only after the loss of a journal, which the keeper has just put back.
        let strangers =
            runs.iter().any(|(_, run, status)| !table.runs.contains_key(run) && (unseen || !status.has_ended()));
        let mut recorded = strangers.then(|| journal::read(&self.charter.home.journal(id)).ok()).flatten();
        let mut forgotten = Vec::new();
        for (allocation, run, status) in runs {
            if strangers || table.runs.contains_key(&run) {
                let origin = recorded.as_mut().and_then(|contents| contents.runs.remove(&run)).map(|run| run.origin);
                table.learn(run, Run::inherited(allocation, id, status, origin));
            } else {
                forgotten.push(run);
            }
        }
        if strangers && table.keeper(id).usage == Use::Draining {
            table.reinstate(id);
        }
        self.send(
            table,
            id,
            &if forgotten.is_empty() { Order::Present } else { Order::Forget(forgotten) },
            Urgency::Now,
        );
        self.rest_if_drained(table, id);
        self.progress.notify_waiters();
    }

    fn hear(self: &Rc<Self>, id: KeeperId, report: Report) {
        if let Report::Check = report {
            return self.answer_check(id);
        }
        let table = &mut *self.table.borrow_mut();
        match report {
            Report::Status { run, status } if table.keeper(id).runs.contains(&run) => {
                if !status.succeeded_at_once() {
                    table.call_off(id);
                }
                table.set_status(run, status);
                table.stillbirths = 0;
                self.rest_if_drained(table, id);
            }
            Report::Reply { call, result } => {
                _ = table.keeper(id).calls.remove(&call).map(|caller| caller.send(result))
            }
            _ => {}
        }
    }

    fn answer_check(self: &Rc<Self>, id: KeeperId) {
        let mut live: Vec<_> = {
            let table = self.table.borrow();
            let runs = table.keepers[&id].runs.iter().map(|run| (*run, &table.runs[run]));
            runs.filter(|(_, run)| !run.status.has_ended()).map(|(id, run)| (run.allocation, id)).collect()
        };
        live.retain(|&(allocation, run)| self.serving.get() && !self.owner.wants(allocation, run));
        let table = &mut *self.table.borrow_mut();
        for (allocation, run) in live {
            tracing::warn!(%allocation, %run, "stopping a process that no record accounts for");
            let cause = Cause::new(Reason::Leaked, "it was still running, though the daemon's record had it ended");
            self.send(table, id, &Order::Stop { run, cause, grace: None }, Urgency::Soon);
        }
        self.send(table, id, &Order::Present, Urgency::Now);
    }

    fn lose_link(self: &Rc<Self>, id: KeeperId, unborn: Option<String>) {
        let table = &mut *self.table.borrow_mut();
        table.call_off(id);
        self.chores.notify_one();
        let Table { keepers, runs, .. } = table;
        let Some(keeper) = keepers.get_mut(&id) else { return };
        let Some(identity) = keeper.identity else {
            return self.mourn(table, id, Death { unborn, ..Death::default() });
        };
        (keeper.link, keeper.outbox, keeper.env) = (Link::Dialling, Outbox::default(), None);
        keeper.frozen = true;
        keeper.calls.clear();
        keeper.runs.iter().for_each(|run| _ = runs.entry(*run).and_modify(|run| run.doubtful = true));
        if keeper.usage == Use::Idle {
            table.retire(id, Link::Dialling);
        }
        spawn_local(Rc::clone(self).await_keeper(id, identity));
        self.progress.notify_waiters();
    }
}
