//! The keeper's side of a relay: starting the next run without waiting for the daemon.

use std::{collections::VecDeque, time::Duration};

use super::Keeper;
use crate::{
    keeper::{RunStatus, protocol::Request, tickets::Tickets},
    model::Moment,
    platform::clock,
};

/// The longest that an end waits to be reported with others.
const GATHERING: Duration = Duration::from_millis(10);

pub struct Relay {
    tickets: Tickets,
    pub waiting: VecDeque<Box<Request>>,
    /// Since when ends have been gathered, and how many.
    gathered: Option<(Moment, usize)>,
}

impl Relay {
    pub fn new(tickets: Tickets) -> Self {
        Self { tickets, waiting: VecDeque::new(), gathered: None }
    }

    /// Takes note of a report, and says whether the relay goes on.
    pub fn survives(&mut self, status: &RunStatus) -> bool {
        self.gathered.get_or_insert_with(|| (clock::moment(), 0)).1 += 1;
        status.succeeded_at_once()
    }

    /// Until when reports may wait. They go once half the runs are used, so that more come in time.
    pub fn gathers_until(&mut self, now: Moment) -> Option<Moment> {
        self.gathered.take_if(|(since, count)| *count >= self.waiting.len() || *since + GATHERING <= now);
        self.gathered.map(|(since, _)| since + GATHERING)
    }
}

impl Keeper<'_> {
    pub(super) fn follow(&mut self) {
        while self.runs.is_empty()
            && let Some(relay) = &mut self.relay
            && let Some(request) = relay.waiting.pop_front()
        {
            if relay.tickets.take() { self.start(*request, None) } else { self.relay = None }
        }
    }
}
