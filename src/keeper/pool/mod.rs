//! The daemon's side: a durable process table, keyed by run.

use std::{io, process::ExitCode, rc::Rc, time::Duration};

use super::*;
use crate::model::*;

pub struct Zygote;

impl Zygote {
    pub fn start() -> io::Result<Self> {
        Ok(Self)
    }
}

pub fn helper_main() -> Option<ExitCode> {
    None
}

pub fn leaks(_: &Settings, _clean: bool) -> Result<Vec<Leak>, KeeperError> {
    Ok(Vec::new())
}

/// The back end that a daemon would choose, what it enforces, and why better ones can't be used.
pub fn isolation(_: &Settings) -> Result<(Isolation, Enforcement, Vec<String>), KeeperError> {
    Err(KeeperError::NotRunning)
}

#[derive(Debug, Clone)]
pub struct SampleTarget {
    pub allocation: AllocationId,
}

#[derive(Default)]
pub struct Sampler {}

impl Sampler {
    pub fn sample(&mut self, _: &[SampleTarget]) -> Vec<(AllocationId, Usage)> {
        Vec::new()
    }
}

#[derive(Clone)]
pub struct Keepers(std::marker::PhantomData<Rc<()>>);

impl Keepers {
    pub async fn open(_: Zygote, _: &Settings, _search: bool, _: Rc<dyn Owner>) -> Result<Self, KeeperError> {
        Ok(Self(std::marker::PhantomData))
    }
    pub fn runs(&self) -> Vec<(AllocationId, RunId)> {
        Vec::new()
    }
    pub fn allocations(&self) -> Vec<AllocationId> {
        Vec::new()
    }
    pub fn status(&self, _: RunId) -> Option<RunStatus> {
        None
    }
    pub fn origin(&self, _: RunId) -> Option<Origin> {
        None
    }
    pub fn start(&self, _: Start) {}
    pub fn stop(&self, _: RunId, _: Cause, _grace: Duration) {}
    pub fn signal(&self, _: RunId, _signal: i32) {}
    pub fn update(
        &self,
        _: AllocationId,
        _: Limits,
        _record: String,
    ) -> impl Future<Output = Result<(), KeeperError>> + use<> {
        async { Ok(()) }
    }
    pub fn freeze(&self, _: AllocationId, _frozen: bool) {}
    pub fn probe(&self, _: RunId, _: Launch) -> impl Future<Output = Result<(), String>> + use<> {
        async { Ok(()) }
    }
    pub fn input(
        &self,
        _: RunId,
        offset: u64,
        _: Vec<u8>,
        _end: bool,
    ) -> impl Future<Output = Result<u64, KeeperError>> + use<> {
        async move { Ok(offset) }
    }
    pub fn resize_terminal(&self, _: RunId, _: TerminalSize) {}
    pub fn settle(&self, _: RunId) {}
    pub fn forget(&self, _: &[RunId]) {}
    pub fn release(&self, _: AllocationId) {}
    pub fn hold(&self) {}
    pub async fn close(&self) {}
    pub fn isolation(&self) -> (Isolation, Enforcement, Vec<String>) {
        let none = Enforcer::Nobody;
        (Isolation::Polling, Enforcement { memory: none, cpu_weight: none, cpu_cap: none, processes: none }, Vec::new())
    }
    pub fn sampled(&self) -> Vec<SampleTarget> {
        Vec::new()
    }
}
