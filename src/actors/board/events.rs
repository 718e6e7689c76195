//! The latest events, kept in memory for the stream to read and resume from.

use std::collections::VecDeque;

use super::{Board, State};
use crate::{
    model::{
        AllocationId, ApplicationId, ContainerId, ContainerState, Event, EventKind,
        records::{AllocationPhase, Entry},
    },
    platform::clock,
};

/// A reader further behind than this gets a `gap`.
const KEPT: usize = 8_192;
const MOST_AT_ONCE: usize = 1_024;

pub(super) struct Events {
    /// Each with the uid that may see it, or none if everyone may.
    ring: VecDeque<(Option<u32>, Event)>,
    next: u64,
}

impl Events {
    /// Ids begin at the wall clock, so they rise across restarts and a resumed reader sees the gap.
    pub fn new() -> Self {
        Self { ring: VecDeque::new(), next: clock::wall().0 }
    }
}

fn event(kind: EventKind, state: &'static str) -> Event {
    Event {
        id: 0,
        time: clock::wall(),
        kind,
        state: state.into(),
        application: None,
        allocation: None,
        number: None,
        container: None,
        class: None,
        outcome: None,
        message: None,
    }
}

fn about(entry: &Entry, kind: EventKind, state: &'static str) -> Event {
    let record = &entry.allocation;
    Event {
        application: Some(record.application),
        allocation: Some(record.shown_id()),
        number: record.outside.is_some().then_some(record.id),
        class: Some(record.spec.class),
        ..event(kind, state)
    }
}

impl State {
    fn tell(&mut self, owner: Option<u32>, event: Event) {
        let events = &mut self.events;
        if events.ring.len() == KEPT {
            events.ring.pop_front();
        }
        events.ring.push_back((owner, Event { id: events.next, ..event }));
        events.next += 1;
        self.signals.event.notify_waiters();
    }

    pub fn tell_node(&mut self, state: &'static str, message: Option<String>) {
        self.tell(None, Event { message, ..event(EventKind::Node, state) });
    }

    pub fn tell_allocation(&mut self, id: AllocationId, state: &'static str) {
        let Some(entry) = self.entry(id) else { return };
        let outcome = match &entry.allocation.phase {
            AllocationPhase::Releasing(cause) => Some(cause.clone().into()),
            _ => entry.allocation.outcome().cloned(),
        };
        let gave_way = entry.allocation.phase == AllocationPhase::Paused { by_preemption: true };
        let message = gave_way.then(|| "preempted by guaranteed work".into());
        self.tell(
            Some(entry.allocation.spec.owner.uid),
            Event { outcome, message, ..about(entry, EventKind::Allocation, state) },
        );
    }

    pub fn tell_container(&mut self, id: &ContainerId, state: &'static str) {
        let Some((entry, container)) = self.entry(id.allocation).zip(self.container(id)) else { return };
        let between_attempts = matches!(container.state(), ContainerState::Backoff | ContainerState::Pending);
        let outcome = container.outcome().or(container.previous.as_ref().filter(|_| between_attempts)).cloned();
        let event = Event { container: Some(id.name.clone()), outcome, ..about(entry, EventKind::Container, state) };
        self.tell(Some(entry.allocation.spec.owner.uid), event);
    }

    pub fn tell_application(&mut self, id: ApplicationId) {
        let Some(record) = self.application(id) else { return };
        let event = Event { application: Some(id), ..event(EventKind::Application, record.state().as_str()) };
        self.tell(Some(record.owner.uid), event);
    }

    pub fn last_event(&self) -> u64 {
        self.events.next - 1
    }
}

impl Board {
    /// Waits for events after `cursor` that `wanted` accepts, given their owner, and moves the cursor past them.
    pub async fn next_events(&self, cursor: &mut u64, wanted: impl Fn(Option<u32>, &Event) -> bool) -> Vec<Event> {
        loop {
            let added = self.signals.event.notified();
            {
                let state = self.lock();
                let Events { ring, next } = &state.events;
                let oldest = next - ring.len() as u64;
                let mut found = Vec::new();
                if !(oldest - 1..*next).contains(cursor) {
                    *cursor = oldest - 1;
                    found.push(Event { id: *cursor, ..event(EventKind::Gap, "gap") });
                }
                for (owner, event) in ring.range((*cursor + 1 - oldest) as usize..) {
                    *cursor = event.id;
                    found.extend(wanted(*owner, event).then(|| event.clone()));
                    if found.len() == MOST_AT_ONCE {
                        break;
                    }
                }
                if !found.is_empty() {
                    return found;
                }
            }
            added.await;
        }
    }
}
