//! What the commands print about a cluster. No view holds an environment or a token.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{
    AllocationState, Application, ApplicationState, Name, Outcome, Resources, Text, Timestamp, yarn_ids::ApplicationId,
};

/// An application as one node would show it, and what only a cluster has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub application: Application,
    pub cluster: Details,
}

impl Status {
    /// Clients hear of the end only once the summary is written and the ResourceManager knows.
    pub(super) fn unfinished(mut self) -> Self {
        if self.application.state == ApplicationState::Finished {
            (self.application.state, self.application.ended_at) = (ApplicationState::Stopping, None);
        }
        self
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    pub queue: Option<String>,
    /// The host of its master, while that runs.
    pub master: Option<String>,
    pub tracking_url: Option<String>,
    pub directory: String,
    pub retry_of: Option<ApplicationId>,
    /// YARN containers that it holds, besides its master's.
    pub allocations: u64,
    /// Attempts that a lost node, a preemption or a move cut short.
    pub lost_attempts: u64,
    pub hosts: BTreeMap<String, HostUse>,
    pub warning: Option<String>,
}

/// An application's tasks on one host.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostUse {
    pub running: u64,
    pub ended: u64,
    /// It runs the stock NodeManager, where some guarantees are weaker.
    pub stock: bool,
}

/// The body of `POST /stop` at a master.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StopOrder {
    pub by: String,
    pub grace: Option<crate::model::Span>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct TaskView {
    pub id: String,
    pub name: Option<Name>,
    pub index: Option<u64>,
    pub item: Option<Text>,
    pub state: AllocationState,
    pub resources: Resources,
    pub commands: Vec<Vec<Text>>,
    pub outcome: Option<Outcome>,
    /// Oldest first.
    pub attempts: Vec<Attempt>,
}

/// One try of a task on one host, with the restarts that its policy made there.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub host: String,
    pub started_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "crate::model::is_default")]
    pub restarts: u32,
    /// In the results, left out for exit 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
}

/// An application of any framework, as the ResourceManager lists it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Listing {
    pub id: ApplicationId,
    pub name: String,
    pub owner: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub queue: String,
    pub state: &'static str,
    /// From 0 to 1.
    pub progress: f32,
    pub tags: Vec<String>,
    pub submitted_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Host {
    pub host: String,
    pub rack: String,
    /// `running`, `draining` or `unhealthy`.
    pub state: &'static str,
    /// Wharf's version there. Null for a stock NodeManager.
    pub wharf: Option<String>,
    pub transient: bool,
    /// Its partition. Wharf's work runs in the default one, which has no name.
    pub labels: Vec<String>,
    pub capacity: Resources,
    pub allocated: Resources,
    pub containers: u32,
    pub health: String,
}

impl Host {
    pub const RUNNING: &str = "running";
    pub const DRAINING: &str = "draining";

    /// Whether it may be given new work of this kind.
    pub fn takes(&self, long_lived: bool) -> bool {
        self.state == Self::RUNNING && self.labels.is_empty() && !(long_lived && self.transient)
    }
}
