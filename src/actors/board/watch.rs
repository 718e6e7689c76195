//! Waiting for a record to reach a state.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::sync::oneshot;

use super::{Board, State};
use crate::model::{
    AllocationId, ApplicationId, ApplicationState,
    records::{Dependency, Entry, Standing, Target},
};

/// Tested where the change is made, so that a waiter on another thread is woken only once.
type Condition = Box<dyn Fn(&State) -> bool + Send>;

pub(super) type Watchers = BTreeMap<u64, Vec<(Condition, oneshot::Sender<()>)>>;

impl State {
    pub(super) fn wake(&mut self, numbers: Range<u64>) {
        let watched: Vec<u64> = self.watchers.range(numbers).map(|(number, _)| *number).collect();
        for number in watched {
            let mut watchers = self.watchers.remove(&number).unwrap_or_default();
            for (_, waiter) in watchers.extract_if(.., |(condition, waiter)| waiter.is_closed() || condition(self)) {
                _ = waiter.send(());
            }
            if !watchers.is_empty() {
                self.watchers.insert(number, watchers);
            }
        }
    }
}

fn by_entry(entry: &Entry, dependency: &Dependency) -> Standing {
    match &dependency.target {
        Target::Container(id) => match entry.container(&id.name) {
            Some(container) => dependency.milestone.by_outcome(entry.final_outcome(container), container.is_ready()),
            None => Some(Err("it is no longer known".into())),
        },
        _ => dependency.milestone.by_outcome(entry.allocation.outcome(), entry.is_ready()),
    }
}

impl Board {
    /// Returns once `condition` holds. It is tested now, and after each change to what has this number.
    pub async fn until(&self, number: u64, condition: impl Fn(&State) -> bool + Send + 'static) {
        let woken = {
            let mut state = self.lock();
            if condition(&state) {
                return;
            }
            let (waiter, woken) = oneshot::channel();
            let watchers = state.watchers.entry(number).or_default();
            if watchers.len() == watchers.capacity() {
                watchers.retain(|(_, waiter)| !waiter.is_closed());
            }
            watchers.push((Box::new(condition), waiter));
            woken
        };
        _ = woken.await;
    }

    /// Also returns when the allocation has been released, or does not exist.
    pub async fn until_entry(&self, id: AllocationId, condition: impl Fn(&Entry) -> bool + Send + 'static) {
        self.until(id.0, move |state| {
            state.peek(id).is_none_or(|entry| entry.allocation.outcome().is_some() || condition(&entry))
        })
        .await;
    }

    /// Returns when nothing in the application is unfinished.
    pub async fn until_settled(&self, id: ApplicationId) {
        self.until(id.0, move |state| match state.application(id) {
            Some(record) => matches!(record.state(), ApplicationState::Idle | ApplicationState::Finished),
            None => state.entry(AllocationId(id.0)).is_none_or(|entry| entry.allocation.outcome().is_some()),
        })
        .await;
    }

    /// Returns when all are met, or with the reason as soon as one has failed.
    pub async fn until_met(
        &self,
        dependencies: &[Dependency],
        waiting_for: impl Fn(&Dependency),
    ) -> Result<(), String> {
        let mut unmet: BTreeSet<usize> = (0..dependencies.len()).collect();
        let settle = async |index: usize| (index, self.settled(&dependencies[index]).await);
        let mut all: FuturesUnordered<_> = unmet.iter().copied().map(settle).collect();
        while let Some(first) = unmet.first() {
            waiting_for(&dependencies[*first]);
            let Some((index, result)) = all.next().await else { break };
            result.map_err(|why| dependencies[index].failure(&why))?;
            unmet.remove(&index);
        }
        Ok(())
    }

    async fn settled(&self, dependency: &Dependency) -> Result<(), String> {
        let (id, milestone) = (AllocationId(dependency.target.number()), dependency.milestone);
        loop {
            let standing = match dependency.target {
                Target::Array(_) => {
                    let settled =
                        move |state: &State| state.array(id).is_none_or(|array| array.progress.unfinished == 0);
                    self.until(id.0, settled).await;
                    let progress = self.array_progress(id);
                    progress
                        .map(|found| found.map(|progress| milestone.by_counts(progress.unfinished, progress.failed)))
                }
                Target::Application(id) => {
                    self.until_settled(id).await;
                    self.application(id).map(|found| {
                        let counts = found?.counts;
                        Some(milestone.by_counts(counts.queued + counts.running, counts.failed + counts.stopped))
                    })
                }
                Target::Allocation(_) | Target::Container(_) => {
                    let watched = dependency.clone();
                    self.until_entry(id, move |entry| by_entry(entry, &watched).is_some()).await;
                    self.read(id, |entry, _| by_entry(entry, dependency))
                }
            };
            if let Some(result) = standing.map_err(|error| error.to_string())?.ok_or("it is no longer known")? {
                return result;
            }
        }
    }
}
