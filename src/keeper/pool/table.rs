//! What the pool knows of its keepers and their runs.
//!
//! ```text
//! link:  dialling <-> open -> (dialling) -> dead -> swept
//! use:   idle -> holding an allocation -> draining -> idle
//! ```

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use tokio::{sync::oneshot, task::AbortHandle};

use super::relays::Relays;
use crate::{
    keeper::{
        Origin, RunStatus, Zygote,
        channel::Outbox,
        home::KeeperId,
        journal::Recorded,
        protocol::{Call, Fault},
        sweep::Remains,
    },
    model::{AllocationId, Environment, Outcome, Reason, RunId},
    platform::{clock, isolation::Site, process::Identity, readiness::Watched},
};

pub type Socket = Rc<Watched>;

pub struct Table {
    pub keepers: HashMap<KeeperId, Keeper>,
    pub runs: BTreeMap<RunId, Run>,
    pub holders: BTreeMap<AllocationId, KeeperId>,
    pub relays: Relays,
    /// With the time since when. The last was used most recently.
    pub idle: Vec<(KeeperId, Instant)>,
    /// Those that have been asked of the zygote, and have not said hello.
    pub unborn: BTreeSet<KeeperId>,
    /// Those with orders that may wait for another to ride on.
    pub unflushed: BTreeSet<KeeperId>,
    pub dead: Vec<KeeperId>,
    /// Swept, but with journals that hold runs which are not forgotten.
    pub buried: BTreeSet<KeeperId>,
    /// For the owner.
    pub changes: Vec<(AllocationId, RunId)>,
    pub zygote: Zygote,
    pub zygote_outbox: Outbox,
    pub last_keeper: KeeperId,
    pub calls_made: u64,
    /// Rounds in a row in which keepers died before they had taken up a run.
    pub stillbirths: u32,
    /// The newest keeper at the last of those. Deaths up to it belong to the same round.
    pub last_of_round: KeeperId,
    pub upkeep_planned: bool,
    pub closing: bool,
    /// To end at `close`.
    pub tasks: Vec<AbortHandle>,
}

pub struct Keeper {
    pub link: Link,
    /// None until it has said hello.
    pub identity: Option<Identity>,
    pub site: Arc<Site>,
    /// An earlier daemon made it, from another binary or other settings perhaps. It gets no new allocation.
    pub adopted: bool,
    /// It was found without a journal, so its runs are not known yet.
    pub unseen: bool,
    pub usage: Use,
    pub outbox: Outbox,
    /// A task is waiting for room in its socket.
    pub congested: bool,
    /// The last one sent.
    pub env: Option<Arc<Environment>>,
    /// It may have been told to freeze.
    pub frozen: bool,
    pub calls: HashMap<Call, oneshot::Sender<Result<u64, Fault>>>,
    pub runs: BTreeSet<RunId>,
    /// How many of them have not ended.
    pub live: usize,
}

pub enum Link {
    Dialling,
    Open(Socket),
    /// Told to exit, by closing our half.
    Dismissed,
    Dead(Death),
    Swept,
}

#[derive(Default)]
pub struct Death {
    /// Why it never came to life.
    pub unborn: Option<String>,
    /// What an earlier sweep could not end.
    pub remains: Option<Box<Remains>>,
    pub rebooted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Idle,
    Holding(AllocationId),
    /// Released while something still ran.
    Draining,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Now,
    /// With the next urgent order, or at the next upkeep.
    Soon,
}

pub struct Run {
    pub allocation: AllocationId,
    pub keeper: Option<KeeperId>,
    pub status: RunStatus,
    pub origin: Option<Box<Origin>>,
    /// A client may be waiting for `settle`.
    pub attached: bool,
    /// Its order to start was sent over a link that has closed.
    pub doubtful: bool,
}

impl Run {
    pub fn new(allocation: AllocationId, keeper: Option<KeeperId>, status: RunStatus) -> Self {
        Self { allocation, keeper, status, origin: None, attached: false, doubtful: false }
    }

    /// One that an earlier daemon started.
    pub fn inherited(allocation: AllocationId, keeper: KeeperId, status: RunStatus, origin: Option<Origin>) -> Self {
        Self {
            origin: origin.map(Box::new),
            attached: true,
            doubtful: true,
            ..Self::new(allocation, Some(keeper), status)
        }
    }

    pub fn recorded(keeper: KeeperId, recorded: Recorded) -> Self {
        Self::inherited(recorded.allocation, keeper, recorded.status, Some(recorded.origin))
    }
}

impl Keeper {
    pub fn new(link: Link, identity: Option<Identity>, site: Arc<Site>, adopted: bool) -> Self {
        Self {
            link,
            identity,
            site,
            adopted,
            unseen: false,
            usage: Use::Draining,
            outbox: Outbox::default(),
            congested: false,
            env: None,
            frozen: adopted,
            calls: HashMap::new(),
            runs: BTreeSet::new(),
            live: 0,
        }
    }

    pub fn takes_orders(&self) -> bool {
        matches!(self.link, Link::Dialling | Link::Open(_))
    }
}

/// An end that the pool itself declares.
pub fn ended(reason: Reason, message: impl Into<String>, before: &RunStatus) -> RunStatus {
    RunStatus::Ended {
        outcome: Outcome::without_status(reason, message),
        started: before.started(),
        ended: clock::now(),
    }
}

pub fn no_keeper(why: &str) -> RunStatus {
    ended(Reason::FailedToStart, format!("could not start a keeper for it: {why}"), &RunStatus::Starting)
}

impl Table {
    pub fn new(zygote: Zygote, last_keeper: KeeperId) -> Self {
        Self {
            keepers: HashMap::new(),
            runs: BTreeMap::new(),
            holders: BTreeMap::new(),
            relays: Relays::default(),
            idle: Vec::new(),
            unborn: BTreeSet::new(),
            unflushed: BTreeSet::new(),
            dead: Vec::new(),
            buried: BTreeSet::new(),
            changes: Vec::new(),
            zygote,
            zygote_outbox: Outbox::default(),
            last_keeper,
            calls_made: 0,
            stillbirths: 0,
            last_of_round: last_keeper,
            upkeep_planned: false,
            closing: false,
            tasks: Vec::new(),
        }
    }

    pub fn keeper(&mut self, id: KeeperId) -> &mut Keeper {
        self.keepers.get_mut(&id).expect("a keeper stays in the table while anything names it")
    }

    pub fn keeper_of_live(&self, run: RunId) -> Option<KeeperId> {
        let id = self.runs.get(&run).filter(|run| !run.status.has_ended())?.keeper?;
        self.keepers[&id].takes_orders().then_some(id)
    }

    pub fn insert(&mut self, id: RunId, run: Run) {
        if let Some(keeper) = run.keeper {
            let keeper = self.keeper(keeper);
            keeper.runs.insert(id);
            keeper.live += usize::from(!run.status.has_ended());
        }
        self.runs.insert(id, run);
    }

    /// Takes in a run that a keeper knows of. Two journals name one run only if a keeper was killed
    /// while it withdrew from starting it; the one that got further is the true one.
    pub fn learn(&mut self, id: RunId, run: Run) {
        match self.runs.get(&id) {
            Some(known) if known.keeper == run.keeper => return self.set_status(id, run.status),
            Some(known) if known.doubtful && known.status == RunStatus::Starting => _ = self.remove(id),
            Some(_) => return,
            None => {}
        }
        self.changes.push((run.allocation, id));
        self.insert(id, run);
    }

    /// Gives its keeper.
    pub fn remove(&mut self, id: RunId) -> Option<KeeperId> {
        let run = self.runs.remove(&id)?;
        let keeper = self.keeper(run.keeper?);
        keeper.runs.remove(&id);
        keeper.live -= usize::from(!run.status.has_ended());
        run.keeper
    }

    /// It never started.
    pub fn withdraw(&mut self, id: RunId) {
        let Some(allocation) = self.runs.get(&id).map(|run| run.allocation) else { return };
        self.changes.push((allocation, id));
        self.relays.withdraw(allocation);
        self.remove(id);
    }

    /// A status never goes back.
    pub fn set_status(&mut self, id: RunId, status: RunStatus) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        if run.status.has_ended() || status == RunStatus::Starting || status == run.status {
            return;
        }
        run.status = status;
        self.changes.push((run.allocation, id));
        if let Some(keeper) = run.keeper.filter(|_| run.status.has_ended()) {
            self.keeper(keeper).live -= 1;
        }
    }

    pub fn fail_without_keeper(&mut self, allocation: AllocationId, id: RunId, why: &str) {
        self.insert(id, Run::new(allocation, None, no_keeper(why)));
        self.changes.push((allocation, id));
    }

    /// Gives an adopted keeper back the allocation that it runs, unless another holds that by now.
    pub fn reinstate(&mut self, id: KeeperId) {
        let keeper = &self.keepers[&id];
        let live = keeper.runs.iter().map(|run| &self.runs[run]).find(|run| !run.status.has_ended());
        if let Some(allocation) = live.map(|run| run.allocation).filter(|it| !self.holders.contains_key(it)) {
            self.holders.insert(allocation, id);
            self.keeper(id).usage = Use::Holding(allocation);
        }
    }

    /// Takes it out of use, and fails the calls that wait on it.
    pub fn retire(&mut self, id: KeeperId, link: Link) {
        self.call_off(id);
        self.unborn.remove(&id);
        let keeper = self.keeper(id);
        (keeper.link, keeper.outbox) = (link, Outbox::default());
        keeper.calls.clear();
        match std::mem::replace(&mut keeper.usage, Use::Draining) {
            Use::Holding(allocation) => _ = self.holders.remove(&allocation),
            Use::Idle => self.idle.retain(|&(idle, _)| idle != id),
            Use::Draining => {}
        }
    }
}
