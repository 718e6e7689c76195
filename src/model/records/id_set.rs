//! A set of ids that costs memory by the run, not by the id.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

/// Each run's start maps to its end. Runs neither overlap nor touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdSet(BTreeMap<u64, u64>);

impl IdSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.ranges().map(|range| range.end - range.start).sum()
    }

    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = Range<u64>> + '_ {
        self.0.iter().map(|(start, end)| *start..*end)
    }

    pub fn contains(&self, id: u64) -> bool {
        self.run_of(id).is_some()
    }

    fn run_of(&self, id: u64) -> Option<Range<u64>> {
        self.0.range(..=id).next_back().map(|(start, end)| *start..*end).filter(|run| run.contains(&id))
    }

    /// The parts of `within` that are not in the set.
    pub fn gaps(&self, within: Range<u64>) -> Vec<Range<u64>> {
        let first = self.run_of(within.start).map_or(within.start, |run| run.start);
        let runs = self.0.range(first..within.end.max(first));
        let starts = [0].into_iter().chain(runs.clone().map(|(_, end)| *end));
        let ends = runs.map(|(start, _)| *start).chain([u64::MAX]);
        let gaps = starts.zip(ends).map(|(start, end)| start.max(within.start)..end.min(within.end));
        gaps.filter(|gap| !gap.is_empty()).collect()
    }

    pub fn insert(&mut self, mut ids: Range<u64>) {
        if ids.is_empty() {
            return;
        }
        while let Some((&start, &end)) = self.0.range(..=ids.end).next_back().filter(|(_, end)| **end >= ids.start) {
            self.0.remove(&start);
            ids = ids.start.min(start)..ids.end.max(end);
        }
        self.0.insert(ids.start, ids.end);
    }

    /// Says whether it was there.
    pub fn remove(&mut self, id: u64) -> bool {
        let Some(run) = self.run_of(id) else { return false };
        self.0.remove(&run.start);
        self.0.extend([(run.start, id), (id + 1, run.end)].into_iter().filter(|(start, end)| start < end));
        true
    }
}

impl FromIterator<Range<u64>> for IdSet {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut set = Self::default();
        ranges.into_iter().for_each(|ids| set.insert(ids));
        set
    }
}
