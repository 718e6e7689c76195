//! Health commands. They run within the allocation's limits, and leave no record.

use std::{
    io::{self, PipeReader, PipeWriter, Read},
    os::fd::{AsFd, BorrowedFd},
};

use super::{
    Keeper,
    run::{Killing, outcome},
    streams::pipe_from,
};
use crate::{
    keeper::{
        Launch,
        protocol::{Call, Fault},
    },
    model::{Cause, Moment, Reason, RunId},
    platform::isolation::{Tree, TreeState},
};

/// How much of the end of its output explains a failure.
const TAIL_BYTES: usize = 256;

pub struct Probe {
    /// None once nobody waits for it.
    pub call: Option<Call>,
    run: RunId,
    tree: Tree,
    deadline: Option<Moment>,
    killing: Option<Killing>,
    cause: Option<Cause>,
    output: (PipeReader, PipeWriter),
    tail: Vec<u8>,
}

impl AsFd for Probe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.output.0.as_fd()
    }
}

impl Probe {
    pub fn next_timer(&self) -> Option<Moment> {
        self.killing.map(|killing| killing.again_at).or(self.deadline)
    }

    pub fn read(&mut self) {
        // A pipe's worth at most. It ends early, with what there was, when the pipe is empty.
        _ = (&self.output.0).take(64 << 10).read_to_end(&mut self.tail);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
    }

    fn abort(&mut self, cause: Cause) {
        if self.killing.is_none() {
            (self.cause, self.killing) = (Some(cause), Some(Killing::new()));
        }
    }
}

impl Keeper<'_> {
    pub(super) fn probe(&mut self, call: Call, run: RunId, launch: &Launch) -> Result<(), String> {
        if !self.runs.iter().any(|live| live.id == run) {
            return Err("it is not running".into());
        }
        if self.tenant.as_ref().is_some_and(|tenant| tenant.frozen) {
            return Err("it is paused".into());
        }
        let output = pipe_from(self.programs.other_user(&launch.user)).map_err(|error: io::Error| error.to_string())?;
        let streams = [self.null.as_fd(), output.1.as_fd(), output.1.as_fd()];
        let spawned = self.programs.spawn(&mut *self.cell, &self.charter.rlimits, launch, streams, false);
        let (tree, deadline) = (spawned.map_err(|outcome| outcome.message)?, launch.deadline);
        self.probes.push(Probe {
            call: Some(call),
            run,
            tree,
            deadline,
            killing: None,
            cause: None,
            output,
            tail: vec![],
        });
        Ok(())
    }

    /// Ends the probes of the run at `index`, and says whether it has none left.
    pub(super) fn abort_probes(&mut self, index: usize) -> bool {
        let own = self.probes.iter_mut().filter(|probe| probe.run == self.runs[index].id);
        own.map(|probe| probe.abort(Cause::new(Reason::Stopped, "its container ended"))).count() == 0
    }

    pub(super) fn advance_probes(&mut self, now: Moment) {
        for index in (0..self.probes.len()).rev() {
            let probe = &mut self.probes[index];
            match self.cell.state(probe.tree) {
                TreeState::Gone => {
                    let probe = self.probes.remove(index);
                    self.finish_probe(probe);
                    continue;
                }
                TreeState::Lingering => _ = probe.killing.get_or_insert_with(Killing::new),
                TreeState::Running if probe.deadline.is_some_and(|deadline| deadline <= now) => {
                    probe.abort(Cause::new(Reason::Timeout, "timed out"));
                }
                TreeState::Running => {}
            }
            probe.killing.iter_mut().for_each(|killing| killing.advance(&mut *self.cell, probe.tree, now));
        }
    }

    fn finish_probe(&mut self, mut probe: Probe) {
        probe.read();
        let memory_bytes = self.tenant.as_ref().map_or(0, |tenant| tenant.limits.memory_bytes);
        let outcome = outcome(self.cell.finish(probe.tree), probe.cause, memory_bytes);
        let result = match String::from_utf8_lossy(&probe.tail).trim() {
            _ if outcome.succeeded() => Ok(0),
            "" => Err(Fault::Other(outcome.message)),
            said => Err(Fault::Other(format!("{}: {said:?}", outcome.message))),
        };
        if let Some(call) = probe.call {
            self.link.reply(call, result);
        }
    }
}
