//! What `GET /v1/events` streams.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AllocationId, ApplicationId, Class, Name, Outcome, ShownId, Timestamp, words};

words! {
    EventKind {
        Application = "application",
        Allocation = "allocation",
        Container = "container",
        Node = "node",
        /// Events were missed. Read the state afresh.
        Gap = "gap",
    }
}

/// Something changed state.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Rises with each event. Resume with `Last-Event-ID` or `?after=`.
    pub id: u64,
    pub time: Timestamp,
    pub kind: EventKind,
    /// The state that was entered, or what happened within one, such as `ready` or `resized`.
    pub state: std::borrow::Cow<'static, str>,
    pub application: Option<ApplicationId>,
    pub allocation: Option<ShownId>,
    /// Only where `allocation` is YARN's id: the allocation's number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<AllocationId>,
    pub container: Option<Name>,
    pub class: Option<Class>,
    pub outcome: Option<Outcome>,
    pub message: Option<String>,
}

impl Event {
    pub fn allocation_number(&self) -> Option<AllocationId> {
        if let Some(ShownId::Own(id)) = self.allocation { Some(id) } else { self.number }
    }
}
