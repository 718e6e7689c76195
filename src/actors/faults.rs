//! Faults that tests inject under `--faults`.

use std::{
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    time::Duration,
};

use nix::sys::signal::{Signal, raise};

use super::{Node, supervision::Key};
use crate::model::{Code, Fault, FaultRequest, Outcome, Refusal, Step, records::ContainerPhase};

/// The step at which the daemon is to crash, counted from 1.
#[derive(Default)]
pub struct Faults(AtomicU8);

impl Faults {
    pub fn reach(&self, step: Step) {
        if self.0.load(Relaxed) == step as u8 + 1 {
            _ = raise(Signal::SIGKILL);
        }
    }
}

impl Node {
    pub fn inject(&self, request: &FaultRequest) -> Result<(), Refusal> {
        let needs = |field: &str| Refusal::invalid(format!("the fault `{}` needs `{field}`", request.fault));
        let actor = || {
            let name = request.actor.as_ref().ok_or_else(|| needs("actor"))?;
            self.registry.find(name).ok_or_else(|| Refusal::new(Code::NotFound, format!("there is no actor {name:?}")))
        };
        match request.fault {
            Fault::Panic | Fault::Hang | Fault::Stop | Fault::Block => self.registry.inject(&actor()?, request.fault),
            Fault::FailWrites => self.board.store().inject(true, Duration::ZERO),
            Fault::SlowWrites => self.board.store().inject(false, request.delay.ok_or_else(|| needs("delay"))?.0),
            Fault::Heal => self.board.store().inject(false, Duration::ZERO),
            Fault::Crash => self.faults.0.store(request.step.ok_or_else(|| needs("step"))? as u8 + 1, Relaxed),
            Fault::Finished => {
                let Key::Container(id) = actor()? else {
                    return Err(Refusal::invalid("`finished` needs a container's actor"));
                };
                self.board
                    .lock()
                    .edit_container(&id, |record| record.phase = ContainerPhase::Finished(Outcome::exited(0)));
                super::container::wake(self, &id);
            }
        }
        Ok(())
    }
}
