//! Keepers that are out of touch: waiting for the living, and clearing up after the dead.

use std::{collections::HashMap, rc::Rc, time::Duration};

use tokio::{
    io::Interest,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    Pool,
    links::RETRY,
    table::{Death, Link, Run, Table, ended, no_keeper},
};
use crate::{
    keeper::{
        RunStatus,
        home::KeeperId,
        journal::{self, Contents},
        protocol::NUDGE,
        sweep::{Remains, sweep},
    },
    model::{Reason, RunId},
    platform::{
        process::{Handle, Identity},
        readiness::Watched,
    },
};

/// How often a keeper that has not dialled in is nudged again.
const NUDGE_AGAIN: Duration = Duration::from_secs(1);
/// How long one stuck process may hold up the sweep of other keepers' work.
const SWEEP_PATIENCE: Duration = Duration::from_secs(1);
/// After this many rounds of keepers dying before they take up a run, runs fail instead of being tried again.
const STILLBIRTHS: u32 = 5;

impl Pool {
    /// Returns once it has dialled in or died.
    pub(super) async fn await_keeper(self: Rc<Self>, id: KeeperId, identity: Identity) {
        let dialling = || self.table.borrow().keepers.get(&id).is_some_and(|it| matches!(it.link, Link::Dialling));
        while dialling() {
            let watch = |handle: Handle| {
                if !self.table.borrow().closing {
                    handle.signal(NUDGE);
                }
                Watched::new(handle, Interest::READABLE)
            };
            let exited = match identity.open().and_then(|handle| handle.map(watch).transpose()) {
                Ok(None) => true,
                Ok(Some(handle)) => timeout(NUDGE_AGAIN, handle.readable()).await.is_ok(),
                Err(_) => {
                    sleep(RETRY).await;
                    false
                }
            };
            if exited && dialling() {
                self.mourn(&mut self.table.borrow_mut(), id, Death::default());
            }
        }
    }

    /// Its allocation may take a new keeper at once, but its runs end only when they have been swept.
    pub(super) fn mourn(&self, table: &mut Table, id: KeeperId, death: Death) {
        table.retire(id, Link::Dead(death));
        table.dead.push(id);
        self.deaths.notify_one();
    }

    /// Sweeps in batches, off this thread.
    pub(super) async fn bury_dead(self: Rc<Self>) {
        let mut journals = HashMap::new();
        loop {
            let batch = self.take_dead();
            if batch.is_empty() {
                self.deaths.notified().await;
                continue;
            }
            let (home, boot) = (self.charter.home.clone(), self.charter.boot.clone());
            let ids: Vec<_> = batch.iter().map(|(remains, _)| remains.keeper).collect();
            let work = spawn_blocking(move || {
                let mut read = Vec::new();
                let trace = |(remains, unread): (Remains, bool)| {
                    let contents = unread.then(|| journal::read(&home.journal(remains.keeper)).ok()).flatten();
                    let recorded = contents.as_ref().map(|contents| Remains::recorded(contents, &home, &boot));
                    read.extend(contents.map(|contents| (remains.keeper, contents)));
                    recorded.unwrap_or(remains)
                };
                let all = batch.into_iter().map(trace).collect();
                (sweep(&home, all, SWEEP_PATIENCE), read)
            });
            let Ok((stuck, read)) = work.await else { return };
            journals.extend(read);
            let mut stuck: HashMap<_, _> = stuck.into_iter().map(|remains| (remains.keeper, remains)).collect();
            for id in ids {
                let table = &mut *self.table.borrow_mut();
                match (stuck.remove(&id), &mut table.keeper(id).link) {
                    (Some(remains), Link::Dead(death)) => {
                        death.remains = Some(Box::new(remains));
                        table.dead.push(id);
                    }
                    _ => self.bury(table, id, journals.remove(&id)),
                }
            }
            self.announce();
            self.progress.notify_waiters();
        }
    }

    /// Each with whether its journal is still to be read.
    fn take_dead(&self) -> Vec<(Remains, bool)> {
        let table = &mut *self.table.borrow_mut();
        let remains = |id| {
            let keeper = table.keepers.get_mut(&id)?;
            let Link::Dead(death) = &mut keeper.link else { return None };
            let known = death.remains.take().map(|remains| (*remains, false));
            known.or_else(|| Some((Remains::unknown(id, (*keeper.site).clone()), true)))
        };
        std::mem::take(&mut table.dead).into_iter().filter_map(remains).collect()
    }

    /// Nothing of its work is left. Decides what became of each run.
    fn bury(&self, table: &mut Table, id: KeeperId, journal: Option<Contents>) {
        let keeper = table.keeper(id);
        let Link::Dead(death) = std::mem::replace(&mut keeper.link, Link::Swept) else { return };
        let (greeted, adopted) = (keeper.identity.is_some(), keeper.adopted);
        let (mut recorded, whole) = journal.map_or((Default::default(), false), |contents| (contents.runs, true));
        let runs: Vec<_> = keeper.runs.iter().copied().collect();
        // It reads no order before it has said hello, and starts nothing that is not in its journal.
        let untouched = |table: &Table, run: &RunId| {
            table.runs[run].status == RunStatus::Starting
                && (!greeted && !adopted || whole && !recorded.contains_key(run))
        };
        let (untouched, touched): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| untouched(table, run));
        if !adopted && (!greeted || !untouched.is_empty()) && id > table.last_of_round {
            (table.stillbirths, table.last_of_round) = (table.stillbirths + 1, table.last_keeper);
        }
        let repeated = (table.stillbirths >= STILLBIRTHS).then(|| "keepers die as soon as they start".into());
        let why = death.unborn.or(repeated);
        for run in untouched {
            match &why {
                Some(why) => table.set_status(run, no_keeper(why)),
                None => table.withdraw(run),
            }
        }
        for run in touched {
            recorded.remove(&run).into_iter().for_each(|recorded| table.set_status(run, recorded.status));
        }
        // What is left was forgotten, unless this keeper's journal was never seen before.
        for (run, recorded) in recorded.into_iter().filter(|_| table.keepers[&id].unseen).collect::<Vec<_>>() {
            table.learn(run, Run::recorded(id, recorded));
        }
        let message = if death.rebooted { "the machine restarted while it ran" } else { "its keeper was killed" };
        for run in table.keeper(id).runs.clone() {
            if !table.runs[&run].status.has_ended() {
                tracing::warn!(allocation = %table.runs[&run].allocation, %run, "lost a run: {message}");
                table.set_status(run, ended(Reason::Lost, message, &table.runs[&run].status));
            }
        }
        if let Some(cgroups) = table.keepers[&id].site.cgroups().filter(|_| table.keepers[&id].site != self.site) {
            cgroups.remove_root();
        }
        table.relays.abandon(id);
        table.buried.insert(id);
        self.plan_upkeep(table);
    }
}
