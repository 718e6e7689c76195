//! Pages of allocations and applications, merged by id from the board and the store.

use std::{collections::BTreeMap, ops::Range};

use super::{
    Board, BoardError, State,
    history::Tasks,
    keys::{self, Kind},
};
use crate::model::{
    Allocation, AllocationId, AllocationPage, AllocationState, ApplicationId, ApplicationState, ListQuery, Order,
    Selection, WaitingArray, limits,
    records::{AllocationRecord, AllocationSpec, ApplicationRecord, ArrayPlan, Entry, Owner},
};

pub struct Filter {
    pub query: ListQuery,
    /// Only this user's, unless the caller may see all.
    pub uid: Option<u32>,
    /// What `query.application` names.
    pub application: Option<ApplicationRecord>,
}

impl Filter {
    fn limit(&self) -> usize {
        self.query.limit.unwrap_or(limits::DEFAULT_PAGE).clamp(1, limits::PAGE)
    }

    fn newest_first(&self) -> bool {
        self.query.order == Order::Newest
    }

    pub fn with_history(&self) -> bool {
        matches!(self.query.state, Selection::All | Selection::Released | Selection::Failed)
    }

    fn ids(&self) -> Range<u64> {
        let all = self.application.as_ref().map_or(0..u64::MAX, |application| application.span.clone());
        let ids = match self.query.after {
            Some(after) if self.newest_first() => all.start..all.end.min(after),
            Some(after) => all.start.max(after.saturating_add(1))..all.end,
            None => all,
        };
        ids.start..ids.end.max(ids.start)
    }

    fn ordered<'a, T>(&self, all: impl DoubleEndedIterator<Item = T> + 'a) -> Box<dyn Iterator<Item = T> + 'a> {
        if self.newest_first() { Box::new(all.rev()) } else { Box::new(all) }
    }

    fn takes_labels(&self, owner: &Owner, name: Option<&crate::model::Name>, tags: &[String]) -> bool {
        let query = &self.query;
        self.uid.is_none_or(|uid| uid == owner.uid)
            && query.owner.as_ref().is_none_or(|wanted| *wanted == owner.name)
            && query.name.as_ref().is_none_or(|wanted| Some(wanted) == name)
            && query.tag.as_ref().is_none_or(|tag| tags.contains(tag))
    }

    fn takes_spec(&self, application: ApplicationId, spec: &AllocationSpec) -> bool {
        self.application.as_ref().is_none_or(|wanted| wanted.id == application)
            && self.query.class.is_none_or(|class| class == spec.class)
            && self.takes_labels(&spec.owner, spec.name.as_ref(), &spec.tags)
    }

    fn takes(&self, record: &AllocationRecord) -> bool {
        let state = record.state();
        let selected = match self.query.state {
            Selection::All => true,
            Selection::Live => state != AllocationState::Released,
            Selection::Granted => record.is_granted(),
            Selection::Failed => record.outcome().is_some_and(|outcome| !outcome.succeeded()),
            one => one.as_str() == state.as_str(),
        };
        selected && self.takes_spec(record.application, &record.spec)
    }

    fn takes_application(&self, record: &ApplicationRecord) -> bool {
        let (state, counts) = (record.state(), record.counts);
        let selected = match self.query.state {
            Selection::All => true,
            Selection::Live => state != ApplicationState::Finished,
            Selection::Queued => counts.queued > 0,
            Selection::Granted | Selection::Active | Selection::Paused => counts.running > 0,
            Selection::Releasing => state == ApplicationState::Stopping,
            Selection::Released => state == ApplicationState::Finished,
            Selection::Failed => record.first_failure.is_some(),
        };
        selected && self.takes_labels(&record.owner, record.name.as_ref(), &record.tags)
    }

    /// The first page of what was found, and the cursor of the next if there is one.
    fn page<T>(&self, found: BTreeMap<u64, T>) -> (Vec<T>, Option<u64>) {
        let more = found.len() > self.limit();
        let (ids, page): (Vec<u64>, _) = self.ordered(found.into_iter()).take(self.limit()).unzip();
        (page, ids.last().copied().filter(|_| more))
    }
}

impl State {
    fn list_live(&self, filter: &Filter) -> BTreeMap<u64, Allocation> {
        let ids = filter.ids();
        let entries = match filter.query.state {
            Selection::Granted | Selection::Active | Selection::Paused | Selection::Releasing => {
                let granted = self.granted.range(AllocationId(ids.start)..AllocationId(ids.end));
                filter.ordered(granted.filter_map(|id| self.entry(*id)))
            }
            _ => filter.ordered(self.entries_in(ids)),
        };
        let taken = entries.filter(|entry| filter.takes(&entry.allocation)).take(filter.limit() + 1);
        taken.map(|entry| (entry.allocation.id.0, self.view(entry))).collect()
    }

    fn list_waiting_arrays(&self, filter: &Filter) -> Vec<WaitingArray> {
        let shown = filter.query.after.is_none()
            && matches!(filter.query.state, Selection::All | Selection::Live | Selection::Queued);
        let arrays = self.arrays().filter(|array| shown && !array.progress.waiting.is_empty());
        let taken = arrays.filter(|array| filter.takes_spec(array.plan.application, &array.plan.spec));
        taken.take(limits::PAGE).map(|array| self.array_view(array)).collect()
    }
}

impl Board {
    /// The reasons for waiting are left for the queue to fill in. With history, it blocks on the disk.
    pub fn list(&self, filter: &Filter) -> Result<AllocationPage, BoardError> {
        let (mut found, arrays) = {
            let state = self.lock();
            (state.list_live(filter), state.list_waiting_arrays(filter))
        };
        if filter.with_history() {
            self.list_finished(filter, &mut found)?;
            self.list_tasks(filter, &mut found)?;
        }
        let (allocations, next) = filter.page(found);
        Ok(AllocationPage { allocations, arrays, next })
    }

    /// Says whether it counts towards the page.
    fn offer(&self, filter: &Filter, entry: &Entry, found: &mut BTreeMap<u64, Allocation>) -> bool {
        let (id, state) = (entry.allocation.id, self.lock());
        let live_again = state.entry(id).is_some_and(|entry| entry.allocation.outcome().is_none());
        let taken = !live_again && filter.takes(&entry.allocation);
        if taken {
            found.entry(id.0).or_insert_with(|| state.view(entry));
        }
        taken
    }

    fn list_finished(&self, filter: &Filter, found: &mut BTreeMap<u64, Allocation>) -> Result<(), BoardError> {
        let mut taken = 0;
        self.scan(Kind::History.range(filter.ids()), filter.newest_first(), |_, value| {
            taken += usize::from(self.offer(filter, &serde_json::from_slice(value)?, found));
            Ok(taken <= filter.limit())
        })
    }

    fn list_tasks(&self, filter: &Filter, found: &mut BTreeMap<u64, Allocation>) -> Result<(), BoardError> {
        let (ids, mut taken) = (filter.ids(), 0);
        let mut plans = Vec::new();
        let from = self.plan_of(ids.start)?.map_or(ids.start, |plan| plan.first.0);
        self.scan(Kind::Plan.range(from..ids.end), filter.newest_first(), |key, _| {
            plans.push(keys::number(key));
            Ok(true)
        })?;
        for first in plans {
            let plan = self.fetch::<ArrayPlan>(&Kind::Plan.key(first))?;
            let Some(plan) = plan.filter(|plan| filter.takes_spec(plan.application, &plan.spec)) else { continue };
            let mut tasks = Tasks::new(self, plan)?;
            let only_failed = filter.query.state == Selection::Failed;
            let begun = tasks.progress.waiting.gaps(ids.start.max(first)..ids.end.min(tasks.plan.ids().end));
            for id in filter.ordered(begun.into_iter().flatten()) {
                if let Some(result) = tasks.result(id)?.filter(|result| !only_failed || result.failure().is_some()) {
                    taken += usize::from(self.offer(filter, &tasks.entry(id, result), found));
                }
                if taken > filter.limit() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Implicit applications are not listed. With history, it blocks on the disk.
    pub fn list_applications(&self, filter: &Filter) -> Result<(Vec<ApplicationRecord>, Option<u64>), BoardError> {
        let ids = filter.ids();
        let mut found: BTreeMap<u64, ApplicationRecord> = {
            let state = self.lock();
            let live = filter.ordered(state.applications.range(ApplicationId(ids.start)..ApplicationId(ids.end)));
            let taken = live.filter(|(_, record)| filter.takes_application(record)).take(filter.limit() + 1);
            taken.map(|(id, record)| (id.0, record.clone())).collect()
        };
        if filter.with_history() {
            let mut taken = 0;
            self.scan(Kind::Application.range(ids), filter.newest_first(), |_, value| {
                let record: ApplicationRecord = serde_json::from_slice(value)?;
                if record.state() == ApplicationState::Finished && filter.takes_application(&record) {
                    taken += 1;
                    found.entry(record.id.0).or_insert(record);
                }
                Ok(taken <= filter.limit())
            })?;
        }
        Ok(filter.page(found))
    }
}
