//! Marks on queued work that is about to start.
//!
//! After a power cut, a record that says `queued` is believed, so such work must not start before
//! the disk knows. Waiting for a sync at each start would be slow. While launches flow, the ids next
//! in line are marked ahead in batches; marked work starts at once, and a power cut makes it `lost`.

use std::collections::VecDeque;

use super::State;
use crate::{
    model::{
        AllocationId, Devices,
        records::{AllocationEvent, IdSet},
    },
    platform::clock,
};

/// The marks that are on disk, then each later set with the commit that carries it.
pub(super) struct Marks(VecDeque<(u64, IdSet)>);

impl Marks {
    pub fn new() -> Self {
        Self([(0, IdSet::default())].into())
    }

    pub fn committed(&mut self, generation: u64) {
        while self.0.get(1).is_some_and(|(carrier, _)| *carrier <= generation) {
            self.0.pop_front();
        }
    }
}

impl State {
    pub fn set_marks(&mut self, ids: IdSet) {
        self.marks.0.pop_back_if(|(carrier, _)| *carrier == self.generation);
        self.marks.0.push_back((self.generation, ids.clone()));
        self.change_meta(|meta| meta.marks = ids);
    }

    pub fn is_marked(&self, id: AllocationId) -> bool {
        // Any of these sets may be the one that the disk holds when the power goes.
        self.marks.0.iter().all(|(_, ids)| ids.contains(id.0))
    }

    pub fn grant(&mut self, id: AllocationId, devices: Devices) {
        self.single_out(id);
        let marked = self.is_marked(id);
        let Some(slot) = self.slots.get_mut(&id) else { return };
        let awaits_sync = !marked && (slot.stored || slot.entry.allocation.task.is_some());
        slot.awaits_sync = awaits_sync;
        self.edit(id, |record| {
            record.apply(AllocationEvent::Granted(devices), clock::now());
            record.prepared &= !awaits_sync;
        });
    }

    pub fn start_awaits_sync(&self, id: AllocationId) -> bool {
        self.slots.get(&id).is_some_and(|slot| slot.awaits_sync)
    }
}
