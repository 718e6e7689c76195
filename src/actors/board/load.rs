//! Filling the board from the store when the daemon starts.

use std::sync::{Arc, atomic::AtomicU64};

use parking_lot::Mutex;

use super::{
    Board, BoardError, Meta, Signals, State,
    events::Events,
    expiry::{Ended, EndedBatch},
    keys::{self, Kind},
    marks::Marks,
    state::Slot,
};
use crate::{
    model::{
        AllocationId, ApplicationState, Layout, RunId,
        records::{AllocationRecord, ApplicationRecord, ArrayProgress, Entry, FORMAT},
    },
    platform::clock,
    store::Store,
};

impl State {
    fn new(layout: Layout, signals: Arc<Signals>) -> Self {
        Self {
            layout,
            signals,
            slots: Default::default(),
            applications: Default::default(),
            arrays: Default::default(),
            granted: Default::default(),
            receipts: Default::default(),
            environments: Default::default(),
            specs: Default::default(),
            meta: Meta::default(),
            marks: Marks::new(),
            unsaved: Default::default(),
            generation: 1,
            history: 0,
            watchers: Default::default(),
            events: Events::new(),
            details: Default::default(),
            usage: Default::default(),
            load: Default::default(),
            counters: Default::default(),
            problems: Default::default(),
            warnings: Vec::new(),
        }
    }
}

impl Board {
    /// The meta record is left as the last daemon wrote it, for recovery to read.
    pub fn load(store: Store, next_id: u64, layout: Layout) -> Result<Self, BoardError> {
        let signals = Arc::<Signals>::default();
        let board = Self {
            state: Mutex::new(State::new(layout, signals.clone())),
            store,
            batch: Mutex::default(),
            commits: Default::default(),
            signals,
            pace: AtomicU64::default(),
            next_id: AtomicU64::new(next_id.max(1)),
            // From the clock as well, so that runs keep rising when the store is lost.
            next_run: AtomicU64::new(clock::wall().0),
        };
        let meta: Meta = board.fetch(&Kind::Meta.key(0))?.unwrap_or_default();
        if meta.format > FORMAT {
            return Err(BoardError::Newer(meta.format, FORMAT));
        }
        board.skip_past(0, RunId(meta.next_run));
        board.lock().meta = meta;
        board.load_allocations()?;
        board.load_applications()?;
        board.scan(Kind::Ended.all(), false, |_, value| {
            let (batch, mut state) = (serde_json::from_slice::<EndedBatch>(value)?, board.lock());
            state.history += batch.weight();
            state.receipts.extend(batch.all.iter().flat_map(Ended::receipts));
            Ok(true)
        })?;
        Ok(board)
    }

    fn load_allocations(&self) -> Result<(), BoardError> {
        let mut state = self.lock();
        self.scan(Kind::Live.all(), false, |key, value| {
            let id = AllocationId(keys::number(key));
            if !keys::is_container(key) {
                let mut allocation: AllocationRecord = serde_json::from_slice(value)?;
                state.specs.share(&mut allocation);
                state.receipts.extend(allocation.receipt.map(|receipt| (receipt.key, id.0)));
                state.granted.extend(allocation.is_granted().then_some(id));
                state.slots.insert(
                    id,
                    Slot {
                        entry: Box::new(Entry { allocation, containers: Vec::with_capacity(1) }),
                        stored: true,
                        awaits_sync: true,
                    },
                );
            } else if let Some(slot) = state.slots.get_mut(&id) {
                slot.entry.containers.push(serde_json::from_slice(value)?);
            }
            Ok(true)
        })
    }

    fn load_applications(&self) -> Result<(), BoardError> {
        self.scan(Kind::Application.all(), false, |_, value| {
            let (record, mut state) = (serde_json::from_slice::<ApplicationRecord>(value)?, self.lock());
            if record.state() != ApplicationState::Finished {
                state.receipts.extend(record.receipts.iter().map(|receipt| (receipt.key, record.id.0)));
                state.applications.insert(record.id, record);
            }
            Ok(true)
        })?;
        let mut unfinished = Vec::new();
        self.scan(Kind::Progress.all(), false, |key, value| {
            let progress: ArrayProgress = serde_json::from_slice(value)?;
            unfinished.extend((progress.unfinished > 0).then(|| AllocationId(keys::number(key))));
            Ok(true)
        })?;
        for first in unfinished {
            let array = self.whole_array(first)?;
            self.lock().arrays.extend(array.map(|array| (first, array)));
        }
        Ok(())
    }
}
