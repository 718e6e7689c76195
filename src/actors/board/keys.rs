//! The store's keys: a kind, then a big-endian number, so that each kind scans in order.

use std::ops::{ControlFlow, Range};

use serde::{Serialize, de::DeserializeOwned};

use super::{Board, BoardError};
use crate::model::records::{ArrayPlan, Digest};

/// Tasks whose items share a key.
pub const CHUNK: u64 = 256;

#[derive(Debug, Clone, Copy)]
#[repr(u8)]
pub enum Kind {
    Application = b'a',
    Environment = b'e',
    /// What ended in each commit, oldest first: the order of expiry.
    Ended = b'f',
    /// A finished allocation with its containers.
    History = b'h',
    /// A live allocation. Its containers follow it, each under a second number.
    Live = b'l',
    Meta = b'm',
    /// Named values that front doors keep.
    Note = b'n',
    Plan = b'p',
    Progress = b'q',
    Results = b'r',
    Items = b't',
}

impl Kind {
    pub fn with(self, rest: &[u8]) -> Vec<u8> {
        [&[self as u8], rest].concat()
    }

    pub fn key(self, number: u64) -> Vec<u8> {
        self.with(&number.to_be_bytes())
    }

    pub fn range(self, numbers: Range<u64>) -> Range<Vec<u8>> {
        self.key(numbers.start)..self.key(numbers.end.max(numbers.start))
    }

    pub fn all(self) -> Range<Vec<u8>> {
        vec![self as u8]..vec![self as u8 + 1]
    }
}

pub fn container(allocation: u64, number: u64) -> Vec<u8> {
    Kind::Live.with([allocation.to_be_bytes(), number.to_be_bytes()].as_flattened())
}

pub fn is_container(key: &[u8]) -> bool {
    key.len() > 1 + size_of::<u64>()
}

pub fn environment(digest: Digest) -> Vec<u8> {
    Kind::Environment.with(&digest.0.to_be_bytes())
}

pub fn number(key: &[u8]) -> u64 {
    key[1..].first_chunk().copied().map_or(0, u64::from_be_bytes)
}

/// The number of the chunk that holds a task, among chunks of this size.
pub fn chunk(plan: &ArrayPlan, size: u64, task: u64) -> u64 {
    task - (task - plan.first.0) % size
}

pub fn encode(record: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(record).expect("records are plain data")
}

impl Board {
    pub(super) fn fetch<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>, BoardError> {
        Ok(self.store.get(key)?.map(|value| serde_json::from_slice(&value)).transpose()?)
    }

    /// Visits keys and values for as long as `each` answers true.
    pub(super) fn scan(
        &self,
        keys: Range<Vec<u8>>,
        newest_first: bool,
        mut each: impl FnMut(&[u8], &[u8]) -> Result<bool, BoardError>,
    ) -> Result<(), BoardError> {
        let mut last = Ok(true);
        self.store.scan(keys, newest_first, |key, value| {
            last = each(key, value);
            if matches!(last, Ok(true)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        last.map(drop)
    }
}
