//! Dropping the records of finished work, in the order in which it finished.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{
    Board, BoardError,
    keys::{CHUNK, Kind},
};
use crate::model::{
    AllocationId, ApplicationId, Timestamp,
    records::{ApplicationRecord, ArrayProgress, Digest, Entry},
};

/// The weight dropped per call, so that no commit grows large.
const AT_ONCE: u64 = 2_000;

/// Each by its number, with the receipts that go with it or the count of its tasks.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ended {
    Allocation(u64, Option<Digest>),
    Application(u64, Vec<Digest>),
    Array(u64, u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct EndedBatch {
    pub at: Timestamp,
    pub all: Vec<Ended>,
}

impl Ended {
    pub fn receipts(&self) -> impl Iterator<Item = (Digest, u64)> {
        let (number, keys) = match self {
            Self::Allocation(number, key) => (number, key.as_slice()),
            Self::Application(number, keys) => (number, &keys[..]),
            Self::Array(number, _) => (number, &[][..]),
        };
        keys.iter().map(|key| (*key, *number))
    }
}

impl EndedBatch {
    /// What counts against `max_history`. An array's tasks count a chunk at a time, since their results are small.
    pub fn weight(&self) -> u64 {
        let weight = |ended: &Ended| match ended {
            Ended::Allocation(..) | Ended::Application(..) => 1,
            Ended::Array(_, tasks) => tasks.div_ceil(CHUNK),
        };
        self.all.iter().map(weight).sum()
    }
}

impl Board {
    /// Drops some of what ended before `cutoff`, or is more than `most` behind, and says which ids
    /// went. Wait for the commit and call it again until it answers `None`. It blocks on the disk.
    pub fn expire(&self, cutoff: Timestamp, most: u64) -> Result<Option<Vec<Range<u64>>>, BoardError> {
        let (mut kept, mut dropped, mut gone) = (self.lock().history, 0, Vec::new());
        self.scan(Kind::Ended.all(), false, |key, value| {
            let batch: EndedBatch = serde_json::from_slice(value)?;
            let weight = batch.weight();
            if dropped >= AT_ONCE || (batch.at >= cutoff && kept.saturating_sub(weight) < most) {
                return Ok(false);
            }
            for ended in &batch.all {
                gone.extend(self.drop_ended(ended, batch.at)?);
            }
            let mut state = self.lock();
            state.unsaved().raw.insert(key.to_vec(), None);
            state.history = state.history.saturating_sub(weight);
            (kept, dropped) = (state.history, dropped + weight);
            Ok(true)
        })?;
        Ok((dropped > 0).then_some(gone))
    }

    fn drop_ended(&self, ended: &Ended, listed: Timestamp) -> Result<Option<Range<u64>>, BoardError> {
        let (at, ids, mut keys) = match *ended {
            Ended::Allocation(id, _) => {
                let key = Kind::History.key(id);
                (self.fetch::<Entry>(&key)?.and_then(|entry| entry.allocation.ended), id..id + 1, vec![key])
            }
            Ended::Application(id, _) => {
                let key = Kind::Application.key(id);
                (self.fetch::<ApplicationRecord>(&key)?.and_then(|record| record.settled), id..id + 1, vec![key])
            }
            Ended::Array(first, tasks) => {
                let keys = vec![Kind::Progress.key(first), Kind::Plan.key(first)];
                (
                    self.fetch::<ArrayProgress>(&keys[0])?.and_then(|progress| progress.settled),
                    first..first + tasks,
                    keys,
                )
            }
        };
        // What was retried since is listed again when it ends again.
        if at.is_none_or(|at| at > listed) {
            return Ok(None);
        }
        if let Ended::Array(..) = ended {
            for kind in [Kind::Results, Kind::Items, Kind::History] {
                self.scan(kind.range(ids.clone()), false, |key, _| {
                    keys.push(key.to_vec());
                    Ok(true)
                })?;
            }
        }
        let mut state = self.lock();
        let id = AllocationId(ids.start);
        if state.entry(id).is_some() || state.array(id).is_some() || state.application(ApplicationId(id.0)).is_some() {
            return Ok(None);
        }
        ended.receipts().for_each(|(key, _)| _ = state.receipts.remove(&key));
        state.unsaved().raw.extend(keys.into_iter().map(|key| (key, None)));
        Ok(Some(ids))
    }
}
