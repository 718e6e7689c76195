//! The saved state: every live record in memory, with the store behind it.
//!
//! Actors keep nothing that matters in themselves. They change records here, which is what lets a
//! fresh actor take over from a dead one, and lets the API answer without asking any actor. The
//! supervisor commits what has changed, as one consistent snapshot.

mod applications;
mod commit;
mod counters;
mod environments;
mod events;
mod expiry;
mod history;
mod keys;
mod listing;
mod load;
mod lookup;
mod marks;
mod specs;
mod state;
mod views;
mod watch;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

pub use applications::Array;
pub use history::Failures;
pub use listing::Filter;
pub use lookup::{Lookup, Standing};
use parking_lot::{Mutex, MutexGuard};
pub use state::{Meta, State};
use tokio::sync::Notify;

use crate::{
    model::{Code, Refusal, RunId},
    store::{Store, StoreError},
};

pub struct Board {
    state: Mutex<State>,
    store: Store,
    /// Changes that were taken from the state and are not on disk yet.
    batch: Mutex<commit::Batch>,
    commits: tokio::sync::watch::Sender<commit::Progress>,
    signals: Arc<Signals>,
    next_id: AtomicU64,
    next_run: AtomicU64,
    /// Microseconds that the supervisor rests after a commit.
    pace: AtomicU64,
}

#[derive(Default)]
struct Signals {
    /// There is something to commit.
    changed: Notify,
    /// Someone is waiting for the commit.
    awaited: Notify,
    event: Notify,
}

#[derive(Debug, thiserror::Error)]
pub enum BoardError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("a stored record can't be read: {0}")]
    Record(#[from] serde_json::Error),
    #[error("the store has format {0}, from a newer Wharf; this one reads format {1}")]
    Newer(u32, u32),
}

impl From<BoardError> for Refusal {
    fn from(error: BoardError) -> Self {
        Self::new(Code::Unhealthy, error.to_string())
    }
}

impl Board {
    /// Hold it briefly, and never across an `await`.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The first of `count` fresh numbers for allocations and applications.
    pub fn take_ids(&self, count: u64) -> u64 {
        self.next_id.fetch_add(count, Ordering::Relaxed)
    }

    pub fn next_id(&self) -> u64 {
        self.next_id.load(Ordering::Relaxed)
    }

    pub fn take_run(&self) -> RunId {
        RunId(self.next_run.fetch_add(1, Ordering::Relaxed))
    }

    /// Makes sure that numbers up to these are never given out.
    pub fn skip_past(&self, id: u64, run: RunId) {
        self.next_id.fetch_max(id + 1, Ordering::Relaxed);
        self.next_run.fetch_max(run.0 + 1, Ordering::Relaxed);
    }
}
