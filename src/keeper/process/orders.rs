//! Carrying out the daemon's orders.

use super::{Keeper, relay::Relay, run::Run};
use crate::{
    keeper::{
        Attachment, Limits, Record,
        channel::Filled,
        journal::Entry,
        protocol::{Fault, Order},
    },
    model::{AllocationId, RunId},
    platform::clock,
};

fn find(runs: &mut [Run], id: RunId) -> Option<&mut Run> {
    runs.iter_mut().find(|run| run.id == id)
}

impl Keeper<'_> {
    pub(super) fn take_orders(&mut self) {
        let filled = self.link.receive();
        while let Some(order) = self.link.inbox.take() {
            self.link.watch.heard();
            self.obey(order);
        }
        if filled == Filled::Closed {
            self.link.disconnect();
            self.relay = None;
            // The next daemon numbers its calls afresh.
            self.probes.iter_mut().for_each(|probe| probe.call = None);
            self.runs.iter_mut().for_each(|run| _ = run.streams.cancel_input());
        }
    }

    fn obey(&mut self, order: Order) {
        let cell = &mut *self.cell;
        match order {
            Order::Present => {}
            Order::Environment(env) => self.programs.set_environment(env),
            Order::Start(request) => {
                let terminal = request.attached_terminal;
                let descriptors = request.attached.then(|| self.link.inbox.take_descriptors()).flatten();
                let attach = |[input, output, error, connection]: [_; 4]| Attachment {
                    streams: [input, output, error],
                    connection,
                    terminal,
                };
                self.relay = None;
                self.start(*request, descriptors.map(attach));
            }
            Order::Relay => match self.link.inbox.take_descriptors() {
                Some([tickets]) => self.relay = Some(Relay::new(tickets.into())),
                // The next greeting tells the daemon that none of it ran.
                None => self.link.disconnect(),
            },
            Order::Follow(request) => {
                self.relay.as_mut().map(|relay| relay.waiting.push_back(request)).unwrap_or_default();
                self.follow();
            }
            Order::Stop { run, cause, grace } => {
                find(&mut self.runs, run).into_iter().for_each(|run| run.stop(cell, cause.clone(), grace));
            }
            Order::Signal { run, signal } => _ = find(&mut self.runs, run).map(|run| run.signal(cell, signal)),
            Order::Update { call, allocation, limits, record } => {
                let result = self.update(allocation, limits, record);
                self.link.reply(call, result.map(|()| 0));
            }
            Order::Freeze(frozen) => {
                self.tenant.iter_mut().for_each(|tenant| tenant.frozen = frozen);
                self.runs.iter_mut().for_each(|run| run.freeze(cell, frozen));
            }
            Order::Probe { call, run, launch } => {
                if let Err(message) = self.probe(call, run, &launch) {
                    self.link.reply(call, Err(Fault::Other(message)));
                }
            }
            Order::Input { call, run, offset, bytes, end } => match find(&mut self.runs, run) {
                Some(run) => run.streams.offer(&mut self.link, call, offset, bytes.0, end),
                None => self.link.reply(call, Err(Fault::NotRunning)),
            },
            Order::Resize { run, size } => _ = find(&mut self.runs, run).map(|run| run.streams.resize(size)),
            Order::Settle(run) => self.farewells.retain(|farewell| !farewell.say_if(farewell.run == run)),
            Order::Forget(mut runs) => {
                runs.retain(|run| self.told.get(run).is_some_and(|(_, status)| status.has_ended()));
                runs.sort_unstable();
                runs.iter().for_each(|run| _ = self.told.remove(run));
                self.journal.append(&Entry::Dropped(runs));
            }
            Order::Release => {
                self.relay = None;
                self.release();
            }
            Order::Hold => self.link.watch.held = true,
        }
    }

    fn update(&mut self, allocation: AllocationId, limits: Limits, record: Record) -> Result<(), Fault> {
        let Some(tenant) = self.tenant.as_mut().filter(|tenant| tenant.allocation == allocation) else { return Ok(()) };
        let (before, asked) = (tenant.limits.memory_bytes, limits.memory_bytes);
        if asked != 0 && (before == 0 || asked < before) {
            let used = self.cell.memory_bytes();
            if used > asked {
                return Err(Fault::MemoryInUse { used, asked });
            }
        }
        if let Err(error) = self.cell.limit(limits) {
            _ = self.cell.limit(tenant.limits);
            return Err(Fault::Other(format!("could not change its limits: {error}")));
        }
        tenant.limits = limits;
        self.police_at = Some(clock::moment());
        self.journal.append(&Entry::Updated { allocation, record });
        Ok(())
    }
}
