//! Requests that only read. The records come from the board; only reasons for waiting need the queue.

use super::Node;
use crate::{
    actors::{Sender, board::Filter, queue},
    model::{
        self, ActorStatus, Allocation, AllocationId, AllocationPage, AllocationState, Application, ApplicationId,
        Drain, Name, Refusal, Resources, Waiting,
        records::{AllocationPhase, ApplicationRecord, Digest},
    },
    platform::clock,
};

impl Node {
    /// By its own id, or by the one that an outside granter gave it.
    pub fn find_allocation(&self, text: &str) -> Option<AllocationId> {
        text.parse().ok().or_else(|| self.board.lock().receipt(Digest::of_outside_id(text)).map(AllocationId))
    }

    /// By its id, or else the sender's newest of that name. Another user's is not found.
    pub fn find_application(&self, sender: &Sender, text: &str) -> Result<Option<ApplicationRecord>, Refusal> {
        let found = match (text.parse::<ApplicationId>(), text.parse::<Name>()) {
            (Ok(id), _) => self.board.application(id)?,
            (_, Ok(name)) => {
                let live = self.board.lock().application_named(sender.owner.uid, &name).cloned();
                live.map_or_else(|| self.last_named(sender.owner.uid, name), |live| Ok(Some(live)))?
            }
            _ => None,
        };
        Ok(found.filter(|record| sender.may_see(&record.owner)))
    }

    fn last_named(&self, uid: u32, name: Name) -> Result<Option<ApplicationRecord>, Refusal> {
        let (state, order) = (model::Selection::All, model::Order::Newest);
        let query = model::ListQuery { name: Some(name), state, order, limit: Some(1), ..Default::default() };
        Ok(self.board.list_applications(&Filter { query, uid: Some(uid), application: None })?.0.pop())
    }

    /// Asks the queue why each row waits, and writes the answers where they belong.
    async fn explain<'a>(
        &self,
        waiting: impl IntoIterator<Item = (AllocationId, &'a mut Option<Waiting>)>,
    ) -> Result<(), Refusal> {
        let (rows, places): (Vec<_>, Vec<_>) = waiting.into_iter().unzip();
        if !rows.is_empty() {
            for (place, answer) in places.into_iter().zip(self.ask_queue(queue::Explain(rows)).await?) {
                // It was granted between the two looks.
                *place = answer
                    .or_else(|| Some(Waiting { reason: "it is starting".into(), estimated_wait_seconds: Some(0.0) }));
            }
        }
        Ok(())
    }

    pub async fn allocation(&self, id: AllocationId) -> Result<Option<Allocation>, Refusal> {
        let Some((mut view, row)) = self.board.read(id, |entry, state| (state.view(entry), entry.allocation.row()))?
        else {
            return Ok(None);
        };
        self.explain((view.state == AllocationState::Queued).then_some((row, &mut view.waiting))).await?;
        Ok(Some(view))
    }

    pub async fn allocations(&self, filter: Filter) -> Result<AllocationPage, Refusal> {
        let mut page = self.off_thread(filter.with_history(), move |node| node.board.list(&filter)).await??;
        let queued: Vec<_> = {
            let state = self.board.lock();
            let queued = page.allocations.iter_mut().filter(|view| view.state == AllocationState::Queued);
            queued
                .filter_map(|view| Some((view.number()?, &mut view.waiting)))
                .map(|(id, waiting)| (state.entry(id).map_or(id, |entry| entry.allocation.row()), waiting))
                .collect()
        };
        self.explain(queued.into_iter().chain(page.arrays.iter_mut().map(|array| (array.first, &mut array.waiting))))
            .await?;
        Ok(page)
    }

    pub async fn application(&self, record: ApplicationRecord) -> Result<Application, Refusal> {
        let row = (record.counts.queued > 0).then(|| {
            let state = self.board.lock();
            let arrays = state
                .arrays()
                .filter(|array| array.plan.application == record.id && !array.progress.waiting.is_empty());
            let mut members = state.entries_in(record.span.clone()).map(|entry| &entry.allocation);
            let queued =
                members.find(|member| member.application == record.id && member.phase == AllocationPhase::Queued);
            arrays.map(|array| array.plan.first).chain(queued.map(|member| member.row())).min()
        });
        let ready = record.counts.running > 0 && self.board.lock().is_ready(&record);
        let mut view = Application::from(record);
        view.ready |= ready;
        self.explain(row.flatten().map(|row| (row, &mut view.waiting))).await?;
        Ok(view)
    }

    pub async fn applications(&self, filter: Filter) -> Result<model::ApplicationPage, Refusal> {
        let (records, next) =
            self.off_thread(filter.with_history(), move |node| node.board.list_applications(&filter)).await??;
        let mut applications = Vec::new();
        for record in records {
            applications.push(self.application(record).await?);
        }
        Ok(model::ApplicationPage { applications, next })
    }

    /// Runs `work` where it may block, if it is one that does.
    async fn off_thread<T: Send + 'static>(
        &self,
        blocks: bool,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        if !blocks {
            return Ok(work(self));
        }
        let node = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&node)).await;
        done.map_err(|error| Refusal::new(model::Code::Unhealthy, format!("could not read the history: {error}")))
    }

    pub async fn queue(&self, limit: usize, uid: Option<u32>) -> Result<model::Queue, Refusal> {
        self.ask_queue(queue::ListQueue { limit, uid }).await
    }

    /// The seconds that new opportunistic work from outside would wait, if there is a basis.
    pub async fn outside_wait(&self) -> Result<Option<f64>, Refusal> {
        self.ask_queue(queue::OutsideWait).await
    }

    /// The allocation that a process runs in. Its keeper is a subreaper, and so always among its ancestors.
    pub async fn allocation_of(&self, pid: u32) -> Result<Option<AllocationId>, Refusal> {
        let gone = || Refusal::new(model::Code::Retry, "the process that connected, or one above it, has ended");
        let ancestors = crate::platform::process::ancestors(pid).ok_or_else(gone)?;
        let keepers = self.ask_queue(queue::SampleTargets).await?;
        Ok(keepers.iter().find(|each| ancestors.contains(&each.keeper_pid)).map(|each| each.allocation))
    }

    pub fn actors(&self) -> Vec<ActorStatus> {
        self.registry.statuses()
    }

    pub fn actor_restarts(&self, kind: model::ActorKind) -> u64 {
        self.registry.restarts(kind)
    }

    pub async fn describe(&self) -> Result<model::Node, Refusal> {
        let queue::Load { guaranteed, opportunistic, queue } = self.ask_queue(queue::MeasureLoad).await?;
        let (first, second) = (&guaranteed.allocated, &opportunistic.allocated);
        let count = |of: &Resources, name: &String| of.named.get(name).copied().unwrap_or(0);
        let allocated = Resources {
            cpu: model::Cpu(first.cpu.0 + second.cpu.0),
            memory_bytes: first.memory_bytes + second.memory_bytes,
            named: self
                .policy
                .capacity
                .named
                .keys()
                .map(|name| (name.clone(), count(first, name) + count(second, name)))
                .collect(),
        };
        let (state, report) = (self.board.lock(), &self.report);
        let deadline_seconds =
            state.meta().drain_deadline.map(|deadline| deadline.since(clock::moment()).as_secs_f64());
        Ok(model::Node {
            hostname: report.hostname.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            started_at: report.started_at,
            state_dir: (&self.layout.0).into(),
            http: report.http.clone(),
            isolation: report.isolation,
            enforcement: report.enforcement,
            transient: self.settings.transient,
            capacity: self.policy.capacity.clone(),
            allocated,
            guaranteed,
            opportunistic,
            queue,
            drain: state.meta().draining.then_some(Drain { deadline_seconds }),
            healthy: state.problems.is_empty(),
            problems: state.problems.values().cloned().collect(),
            warnings: state.warnings.clone(),
        })
    }
}
