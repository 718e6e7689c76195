//! Very short work: a slot would stand idle while the daemon frees one task and grants the next. So while nothing else
//! could have that slot, its keeper is handed the next ones ahead, as a relay.
//!
//! What waits in a relay is out of the scheduler, and still queued on the board. It is granted when the one before it
//! is freed, at the time that its keeper gives.

use std::sync::Arc;

use super::{Queue, rows};
use crate::{
    actors::{allocation, board::State, launcher::Launcher},
    keeper::Leg,
    model::{
        AllocationId, Code, ContainerId, Devices, Now, Refusal, Restart, Step,
        records::{AllocationEvent, AllocationPhase, AllocationRecord, ContainerEvent, ContainerPhase, Entry},
    },
    platform::clock,
    scheduling::Held,
};

/// Whether it needs nothing from the daemon between its grant and its start, and ends with its process.
fn can_relay(Entry { allocation, containers }: &Entry) -> bool {
    let (spec, [container]) = (&allocation.spec, &containers[..]) else { return false };
    let request = &container.spec.request;
    let timed = [spec.time_limit, spec.queue_timeout, spec.lease, request.time_limit, request.lease];
    let is_new =
        container.phase == ContainerPhase::Pending && container.previous.is_none() && container.trial.is_none();
    (is_new && container.refits.is_empty() && !container.spec.is_process_less() && timed.iter().all(Option::is_none))
        && (spec.files.is_empty() && request.files.is_empty() && spec.resources.named.is_empty())
        && (!spec.reusable && request.restart != Restart::Always && container.spec.after.is_empty())
        && (request.attach.is_none() && !request.stdin)
}

fn launch(leg: Leg) -> [ContainerEvent; 2] {
    [ContainerEvent::Prepared, ContainerEvent::Launch(leg.run)]
}

fn is_queued(entry: &Entry) -> bool {
    entry.allocation.phase == AllocationPhase::Queued
}

/// Records the grant of a task that its keeper already has. Says whether it was still queued.
fn record_grant(state: &mut State, leg: Leg, since: Option<Now>) -> bool {
    let allocation = leg.allocation;
    state.single_out(allocation);
    let Some(entry) = state.entry(allocation).filter(|entry| is_queued(entry)) else { return false };
    let container = ContainerId { allocation, name: entry.containers[0].name.clone() };
    state.edit(allocation, |record| {
        record.apply(AllocationEvent::Granted(Devices::new()), since.unwrap_or_else(clock::now))
    });
    launch(leg).into_iter().for_each(|event| state.apply_to_container(&container, event));
    state.counters.relayed.inc();
    true
}

impl Launcher {
    /// Comes before any change to a task. While its keeper is ahead of the records, the change has to wait for them.
    pub(in crate::actors) fn leave_relay(&self, id: AllocationId) -> Result<(), Refusal> {
        let behind = || Refusal::new(Code::Retry, format!("news of allocation {id} is on its way from its keeper"));
        if self.keepers.interrupt_relay(id) { Err(behind()) } else { Ok(()) }
    }

    /// For a daemon's last commit, which must miss no start.
    pub(in crate::actors) fn record_relays(&self) {
        self.keepers.call_off_relays();
        let legs = self.keepers.relay_legs().into_iter().chain(self.keepers.take_strays());
        let mut state = self.board.lock();
        for (leg, status) in legs.filter_map(|leg| Some((leg, self.keepers.status(leg.run)?))) {
            record_grant(&mut state, leg, status.started());
        }
    }
}

impl Queue {
    /// As the launcher's, and it leaves the allocation either granted or back in the scheduler.
    pub(super) fn leave_relay(&mut self, id: AllocationId) -> Result<(), Refusal> {
        let left = self.launcher.leave_relay(id);
        self.review_relays();
        left
    }

    /// Hands more tasks to the keeper of one that has just ended.
    pub(super) fn extend_relay(&mut self, id: AllocationId) -> Option<()> {
        let launcher = self.launcher.clone();
        let state = launcher.board.lock();
        let entry = state.entry(id).filter(|entry| entry.verdict().is_some() && !launcher.closing.get())?;
        let container = entry.containers.last()?;
        let (last, digest) = (Leg { allocation: id, run: container.run }, container.spec.env);
        let room = self.scheduler.share_of_heirs().min(launcher.keepers.relay_room(last));
        // A keeper holds one environment at a time.
        let fits = |task: &Entry| {
            can_relay(task) && task.containers[0].spec.env == digest && state.is_marked(task.allocation.id)
        };
        let heirs = self.scheduler.heirs(id).take(room).map_while(|id| Some(state.peek(id)?.into_owned()).filter(fits));
        let tasks = Some(heirs.collect::<Vec<_>>()).filter(|tasks| !tasks.is_empty())?;
        drop(state);
        let ids: Vec<_> = tasks.iter().map(|task| (task.allocation.row(), task.allocation.id)).collect();
        let (env, now) = (launcher.board.environment(digest).ok()??, clock::now());
        let start = |mut task: Entry| {
            let leg = Leg { allocation: task.allocation.id, run: launcher.board.take_run() };
            task.allocation.apply(AllocationEvent::Granted(Devices::new()), now);
            launch(leg).into_iter().for_each(|event| task.containers[0].apply(event, now));
            launcher.start(&task, &task.containers[0], Arc::clone(&env), now.moment)
        };
        launcher.keepers.extend_relay(last, tasks.into_iter().map(start).collect()).then_some(())?;
        ids.into_iter().for_each(|(row, id)| self.scheduler.take_ahead(row, id));
        launcher.faults.reach(Step::StartSent);
        Some(())
    }

    /// Without a time, it is granted out of turn, as of its start.
    pub(super) fn grant_leg(&mut self, leg: Leg, since: Option<Now>) {
        let since = since.or_else(|| self.launcher.keepers.status(leg.run)?.started());
        let mut state = self.launcher.board.lock();
        if !record_grant(&mut state, leg, since) {
            return;
        }
        let entry = state.entry(leg.allocation).expect("it was just granted");
        let held = Held { since: entry.allocation.granted.unwrap_or_default().moment, ..Held::default() };
        self.scheduler.restore(leg.allocation, entry.allocation.row(), rows::demand(entry), held);
        drop(state);
        self.marking.granted();
        allocation::ensure(&self.launcher, leg.allocation);
    }

    /// Comes before each decision. Other work never waits for a relay: what has not begun goes back in the queue.
    pub(super) fn review_relays(&mut self) {
        let launcher = self.launcher.clone();
        if self.scheduler.is_overtaken() {
            launcher.keepers.call_off_relays();
        }
        for leg in launcher.keepers.take_strays() {
            if launcher.keepers.status(leg.run).is_some() {
                self.grant_leg(leg, None);
                continue;
            }
            let state = launcher.board.lock();
            match state.peek(leg.allocation) {
                Some(task) if is_queued(&task) => {
                    let ids = leg.allocation.alone();
                    self.scheduler.enqueue(task.allocation.row(), rows::demand(&task), ids, clock::moment());
                }
                // Its turn had come, so it starts in the ordinary way.
                Some(task) if task.allocation.is_granted() => allocation::ensure(&launcher, leg.allocation),
                _ => {}
            }
        }
    }

    /// If any of these is in a relay, leaves nothing queued that has begun. For a moment that may grant more than there
    /// is, since what ran before it is not yet known to have ended.
    pub(super) fn end_relays(&mut self, among: impl Fn(&AllocationRecord) -> bool) {
        let launcher = self.launcher.clone();
        let is_among =
            |leg: &Leg| launcher.board.lock().peek(leg.allocation).is_some_and(|task| among(&task.allocation));
        if launcher.keepers.relay_legs().iter().any(is_among) {
            launcher.keepers.call_off_relays();
            launcher.keepers.relay_legs().into_iter().for_each(|leg| self.grant_leg(leg, None));
        }
        self.review_relays();
    }
}
