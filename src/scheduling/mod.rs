//! Admission, victims, constraints and wait estimates. Nothing here does I/O or reads a clock.
#![allow(unused_variables)]

mod demand;

use std::{ops::Range, sync::Arc};

pub use demand::*;

use crate::model::{AllocationId, Class, Devices, Moment, QueueSummary, Refusal, Resources, Usage, Waiting};

/// The node's one ledger and its queue.
pub struct Scheduler;

impl Scheduler {
    pub fn new(policy: Policy) -> Self {
        unimplemented!()
    }
    pub fn check(&self, demand: &Demand) -> Result<(), Refusal> {
        unimplemented!()
    }
    pub fn has_room(&self, rows: usize) -> Result<(), Refusal> {
        unimplemented!()
    }
    pub fn enqueue(&mut self, row: AllocationId, demand: Arc<Demand>, ids: Range<u64>, now: Moment) {
        unimplemented!()
    }
    pub fn cancel(&mut self, row: AllocationId, id: Option<AllocationId>) {
        unimplemented!()
    }
    pub fn restore(&mut self, id: AllocationId, row: AllocationId, demand: Arc<Demand>, held: Held) {
        unimplemented!()
    }
    pub fn decide(&mut self, now: Moment) -> Vec<Decision> {
        unimplemented!()
    }
    pub fn releasing(&mut self, id: AllocationId) {
        unimplemented!()
    }
    pub fn free(&mut self, id: AllocationId, ran_to_end: bool, now: Moment) {
        unimplemented!()
    }
    pub fn resize(&mut self, id: AllocationId, demand: Arc<Demand>, now: Moment) -> Result<Devices, Refusal> {
        unimplemented!()
    }
    pub fn observe(&mut self, samples: &[(AllocationId, Usage)], now: Moment) {
        unimplemented!()
    }
    pub fn memory_short(&mut self, bytes: u64, now: Moment) {
        unimplemented!()
    }
    pub fn set_closed(&mut self, reason: Option<String>) {
        unimplemented!()
    }
    pub fn waiting(&mut self, row: AllocationId, now: Moment) -> Option<Waiting> {
        unimplemented!()
    }
    pub fn order(&mut self, now: Moment, limit: usize, user: Option<u32>) -> Vec<(AllocationId, u64, Waiting)> {
        unimplemented!()
    }
    pub fn summary(&mut self, now: Moment) -> QueueSummary {
        unimplemented!()
    }
    pub fn load(&self, class: Class) -> (u64, Resources) {
        unimplemented!()
    }
    pub fn upcoming(&self, tasks: usize) -> Vec<(AllocationId, Range<u64>)> {
        unimplemented!()
    }
}
