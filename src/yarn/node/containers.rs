//! Follows each container to its end, and forgets it when YARN has.

use std::{sync::Arc, time::Duration};

use tokio::task::spawn_blocking;

use super::{
    Manager, NodeError, launch, now_ms,
    roster::{APPLICATIONS, Application, End, Note, Roster, SAVED, SPENT, Spent, Tracked},
    status::{self, Stopper},
};
use crate::{
    actors::{Command, ContainerCommand, board::State},
    model::{
        AllocationId, Class, Name, Refusal, ResizeRequest,
        records::{AllocationPhase, ApplicationRecord, Ending},
    },
    yarn::{
        data,
        ids::{ApplicationId, ContainerId},
        proto::{Container, ExecutionType, Grant, SignalCommand, SignalRequest, exit},
        rpc::Exception,
    },
};

/// Work that is handed back as aborted costs its application nothing, and may be sent straight here again.
const HAND_BACK_DELAY: Duration = Duration::from_secs(3);
/// The end sets the rhythm of heartbeats, and a grant goes to the node that beats first. With a fixed delay, that could
/// be this one every time.
const HAND_BACK_SCATTER_MS: u64 = 1_000;
/// How long an end is kept for a ResourceManager that may restart before the master has heard of it.
const KEEP_REPORTED_MS: i64 = 3_600_000;

impl Manager {
    /// Takes up what the store holds from earlier daemons.
    pub(super) fn recover(self: &Arc<Self>, notes: Vec<(AllocationId, Note)>) -> Result<(), NodeError> {
        let mut roster = self.roster.lock();
        self.core.board.notes::<Spent>(SPENT)?.into_iter().for_each(|(_, batch)| roster.add_spent(batch));
        let mut records: Vec<data::Application> =
            self.core.board.notes(APPLICATIONS)?.into_iter().map(|(_, record)| record).collect();
        // If the store was lost, the keepers brought back allocations but not their applications.
        for Note { grant, .. } in notes.iter().map(|(_, note)| note) {
            records.push(self.data.application(grant.id.application(), &grant.user, &Default::default(), None)?);
        }
        for record in records {
            self.data.add(record.clone());
            roster.applications.entry(record.id).or_insert(Application { record, finished: false });
        }
        drop(roster);
        self.data.sweep();
        for (allocation, note) in notes {
            if note.grant.node != self.id.to_string() {
                self.stop_soon(allocation, Stopper::Node, Some("its address has changed"));
            }
            self.track(allocation, note);
        }
        Ok(())
    }

    pub(super) fn track(self: &Arc<Self>, allocation: AllocationId, note: Note) {
        let (id, refusal, mut roster) = (note.grant.id, note.refusal.clone(), self.roster.lock());
        let tracked =
            Tracked { allocation, note, end: None, reported_ms: None, delivered: false, fetches: Default::default() };
        self.data.report(&tracked.status(&self.core.board.lock()));
        roster.containers.insert(id, tracked);
        if roster.has_finished(id.application()) {
            self.stop_soon(allocation, Stopper::ApplicationEnd, None);
        }
        tokio::task::spawn_local(self.clone().follow(id, allocation, refusal));
    }

    async fn follow(self: Arc<Self>, id: ContainerId, allocation: AllocationId, refusal: Option<End>) {
        if let Some(refusal) = &refusal {
            if refusal.status == exit::ABORTED {
                let scatter = Duration::from_millis(getrandom::u64().unwrap_or(0) % HAND_BACK_SCATTER_MS);
                _ = tokio::time::timeout(HAND_BACK_DELAY + scatter, self.core.board.until_entry(allocation, |_| false))
                    .await;
            }
            // Nobody uses the grant, so nobody needs time to let go of it.
            let ending = Ending { taken: false, ..Stopper::Node.ending(Some(&refusal.diagnostics)) };
            _ = self.core.command(allocation, Command::End(ending)).await;
        }
        self.core.board.until_entry(allocation, |_| false).await;
        let ended = refusal.or_else(|| self.core.board.lock().entry(allocation).and_then(status::end_of));
        let mut end = ended.unwrap_or_else(|| End::new(exit::ABORTED, "its record is gone"));
        let mut tails = String::new();
        if end.status > 0 || end.status == exit::OVER_MEMORY {
            let this = self.clone();
            let read = spawn_blocking(move || this.error_tails(id)).await.map_err(std::io::Error::from).flatten();
            tails = read.unwrap_or_else(|error| format!("\nIts logs can't be read: {error}"));
        }
        end.diagnostics = status::diagnostics(&end.diagnostics, &tails, self.settings.max_diagnostics);
        if let Ok(tracked) = self.roster.lock().find(id) {
            tracked.end = Some(end);
            self.data.report(&tracked.status(&self.core.board.lock()));
            self.data.container_ended(&tracked.note.grant.user, id);
        }
        self.news.notify_one();
    }

    pub(super) async fn stop(
        &self,
        allocation: AllocationId,
        stopper: Stopper,
        why: Option<&str>,
    ) -> Result<(), Refusal> {
        self.core.command(allocation, Command::End(stopper.ending(why))).await
    }

    /// For an order that comes only once, and so is tried until it is taken.
    pub(super) fn stop_soon(self: &Arc<Self>, allocation: AllocationId, stopper: Stopper, why: Option<&str>) {
        let (this, why) = (self.clone(), why.map(String::from));
        tokio::task::spawn_local(async move {
            while let Err(refusal) = this.stop(allocation, stopper, why.as_deref()).await {
                tracing::warn!("can't stop allocation {allocation} for YARN yet: {refusal}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }

    pub(super) fn abort_all(self: &Arc<Self>, why: &str) {
        self.roster.lock().live().for_each(|tracked| self.stop_soon(tracked.allocation, Stopper::Node, Some(why)));
    }

    pub(super) fn finish_application(self: &Arc<Self>, roster: &mut Roster, id: ApplicationId) {
        roster.applications.entry(id).and_modify(|application| application.finished = true);
        for tracked in roster.live().filter(|tracked| tracked.note.grant.id.application() == id) {
            self.stop_soon(tracked.allocation, Stopper::ApplicationEnd, None);
        }
    }

    /// As on a stock node, a container with no process just now ignores it.
    pub(super) async fn signal(&self, request: &SignalRequest) {
        let signal = match request.command() {
            SignalCommand::ThreadDump => libc::SIGQUIT,
            SignalCommand::Graceful => libc::SIGTERM,
            SignalCommand::Forceful => libc::SIGKILL,
        };
        let Ok(allocation) = self.roster.lock().find(request.id).map(|tracked| tracked.allocation) else { return };
        let command = Command::Container(Some(Name::main()), ContainerCommand::Signal(signal));
        if let Err(refusal) = self.core.command(allocation, command).await {
            tracing::debug!("{} got no signal: {refusal}", request.id);
        }
    }

    /// Puts a newer grant in the place of a container's. A refusal changes nothing.
    pub(super) async fn update(&self, grant: Grant) -> Result<(), Exception> {
        let _one_at_a_time = self.updating.lock().await;
        let (allocation, mut note) =
            self.roster.lock().find(grant.id).map(|tracked| (tracked.allocation, tracked.note.clone()))?;
        let old = std::mem::replace(&mut note.grant, grant.clone());
        if grant.version <= old.version {
            return Err(Exception::yarn(format!(
                "{} is at version {}, and the token is for {}",
                grant.id, old.version, grant.version
            )));
        }
        let (resources, class) = launch::size_and_class(&grant);
        self.core.resize(allocation, ResizeRequest { resources, class: Some(class) }).await.map_err(Exception::yarn)?;
        let mut roster = self.roster.lock();
        self.core
            .board
            .lock()
            .edit(allocation, |record| record.outside.iter_mut().for_each(|outside| outside.note = note.to_json()));
        roster.find(grant.id)?.note = note;
        if grant.resource.memory_mb > old.resource.memory_mb || grant.resource.vcores > old.resource.vcores {
            let (id, resource, execution_type) = (grant.id, grant.resource, grant.execution_type);
            roster.increased.push(Container { id, resource, execution_type, token: None });
        }
        Ok(())
    }

    /// The ResourceManager has already given away what a decrease frees, so one that can't be made ends the container.
    pub(super) async fn update_as_ordered(self: Arc<Self>, grant: Grant) {
        let Err(refusal) = self.update(grant.clone()).await else { return };
        let mut roster = self.roster.lock();
        let Some(tracked) = roster.find(grant.id).ok().filter(|tracked| tracked.note.grant.version < grant.version)
        else {
            return;
        };
        tracing::warn!("can't change {} as the ResourceManager asks: {refusal}", grant.id);
        if grant.resource.memory_mb < tracked.note.grant.resource.memory_mb {
            self.stop_soon(tracked.allocation, Stopper::MemoryLimit, Some(&refusal.message));
        }
    }

    /// The opportunistic containers that wait, oldest first.
    pub(super) fn queued(&self) -> Vec<AllocationId> {
        let (roster, state) = (self.roster.lock(), self.core.board.lock());
        let opportunistic =
            roster.live().filter(|tracked| tracked.note.grant.execution_type() == ExecutionType::Opportunistic);
        let records = opportunistic.filter_map(|tracked| Some(&state.entry(tracked.allocation)?.allocation));
        let queued = records
            .filter(|record| record.phase == AllocationPhase::Queued && record.spec.class == Class::Opportunistic);
        let mut ids: Vec<_> = queued.map(|record| record.id).collect();
        ids.sort_unstable();
        ids
    }

    /// Lets go of the containers and applications that YARN is done with.
    pub(super) async fn forget(&self) {
        self.forget_containers();
        let finished = self.roster.lock().take_finished();
        // All at once, since a start may bring one of them back at the next `await`.
        let records: Vec<_> = finished.into_iter().filter_map(|id| self.forget_application(id)).collect();
        for record in records {
            if let Err(refusal) = self.core.stop_application(record, Stopper::ApplicationEnd.ending(None)).await {
                tracing::warn!("can't close an application that YARN has finished: {refusal}");
            }
        }
    }

    fn forget_containers(&self) {
        let (now, mut roster, mut state) = (now_ms(), self.roster.lock(), self.core.board.lock());
        let done = roster.take_done(now - KEEP_REPORTED_MS);
        done.iter().for_each(|tracked| acknowledge(&mut state, tracked.allocation));
        if let Some(expiry) = done.iter().map(|tracked| tracked.note.grant.expires_ms).max() {
            let until_ms = expiry.max(now.saturating_add(self.settings.remember_stopped.as_millis() as i64));
            let batch = Spent { until_ms, ids: done.iter().map(|tracked| tracked.note.grant.id).collect() };
            state.set_note(&batch.name(), Some(&batch));
            roster.add_spent(batch);
        }
        while let Some(batch) = roster.take_expired(now) {
            state.set_note(&batch.name(), None::<&Spent>);
        }
    }

    /// Gives the application of Wharf's own that held its containers.
    fn forget_application(&self, id: ApplicationId) -> Option<ApplicationRecord> {
        self.data.application_ended(id);
        let (roster, mut state) = (self.roster.lock(), self.core.board.lock());
        state.set_note(&format!("{APPLICATIONS}{id}"), None::<&data::Application>);
        state.set_note(SAVED, Some(&roster.saved));
        state.application_named(self.daemon_uid, &id.to_string().parse().ok()?).cloned()
    }
}

/// Lets a released allocation pass into the history.
pub fn acknowledge(state: &mut State, id: AllocationId) {
    state.edit(id, |record| record.outside.iter_mut().for_each(|outside| outside.acknowledged = true));
}
