//! What the API answers. No view holds an environment.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    AllocationId, ApplicationId, Class, Constraints, ContainerId, Devices, Name, OnPreempt, Outcome, Resources,
    Restart, ShownApplicationId, ShownContainerId, ShownId, Text, Timestamp, Usage, words,
};

words! {
    AllocationState {
        Queued = "queued",
        Active = "active",
        Paused = "paused",
        Releasing = "releasing",
        Released = "released",
    }
}

words! {
    ContainerState {
        Pending = "pending",
        Localizing = "localizing",
        Running = "running",
        Backoff = "backoff",
        Stopping = "stopping",
        Finished = "finished",
    }
}

words! {
    ApplicationState {
        Active = "active",
        /// Open for more work, with none unfinished.
        Idle = "idle",
        Stopping = "stopping",
        Finished = "finished",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Waiting {
    pub reason: String,
    /// Null when there is no basis for an estimate.
    pub estimated_wait_seconds: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Allocation {
    pub id: ShownId,
    /// Only where `id` is YARN's: the number that messages know it by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<AllocationId>,
    /// Only where YARN granted it: the directory that YARN's files are in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<Text>,
    pub name: Option<Name>,
    pub application: ApplicationId,
    /// For a task of an array.
    pub index: Option<u64>,
    pub item: Option<Text>,
    pub owner: String,
    pub state: AllocationState,
    pub class: Class,
    pub on_preempt: OnPreempt,
    pub reusable: bool,
    pub priority: i32,
    pub resources: Resources,
    #[schema(value_type = BTreeMap<String, Vec<u32>>)]
    pub devices: Devices,
    /// The latest sample, while it has processes.
    pub usage: Option<Usage>,
    pub constraints: Constraints,
    pub tags: Vec<String>,
    /// Why it is queued.
    pub waiting: Option<Waiting>,
    pub lease_seconds: Option<f64>,
    /// How often it was preempted and queued again.
    pub requeues: u32,
    pub submitted_at: Timestamp,
    pub granted_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// The user who stopped it, if one did.
    pub stopped_by: Option<String>,
    /// While `releasing`, why. Once released, the outcome of its first container that did not
    /// succeed; for a reusable one, why it was released.
    pub outcome: Option<Outcome>,
    pub containers: Vec<Container>,
    /// Only in the reply that creates it. Its holder may use, renew and release this allocation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl Allocation {
    pub fn number(&self) -> Option<AllocationId> {
        if let ShownId::Own(id) = self.id { Some(id) } else { self.number }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Container {
    pub id: ShownContainerId,
    pub name: Name,
    pub state: ContainerState,
    /// Empty when it is process-less.
    pub command: Vec<Text>,
    /// Where it runs.
    pub cwd: Option<Text>,
    pub pid: Option<u32>,
    pub ready: bool,
    /// What it is waiting for, or how far its files have come.
    pub detail: Option<String>,
    /// Its output goes to a client and is not logged.
    pub attached: bool,
    pub restart: Restart,
    pub restarts: u32,
    /// A replacement is running that has not been committed.
    pub uncommitted: bool,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// Null until it has finished.
    pub outcome: Option<Outcome>,
    /// How the attempt before this one ended.
    pub previous_outcome: Option<Outcome>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SequenceReply {
    /// The first so many of the tasks.
    pub started: Vec<SequenceStep>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SequenceStep {
    pub container: Container,
    /// Whether it has any output to fetch so far.
    pub printed: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AllocationPage {
    pub allocations: Vec<Allocation>,
    /// On the first page: arrays with tasks that have not been granted yet, which are not listed one by one.
    pub arrays: Vec<WaitingArray>,
    /// Pass this as `after` for the next page. Null on the last.
    pub next: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WaitingArray {
    pub application: ApplicationId,
    pub name: Option<Name>,
    /// The id of its first task. The others follow in order.
    pub first: AllocationId,
    pub owner: String,
    pub class: Class,
    /// Per task.
    pub resources: Resources,
    pub command: Vec<Text>,
    pub queued: u64,
    pub waiting: Option<Waiting>,
}

/// Allocations by state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub total: u64,
    pub queued: u64,
    /// Holding resources.
    pub running: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub stopped: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Application {
    pub id: ShownApplicationId,
    pub name: Option<Name>,
    pub owner: String,
    pub state: ApplicationState,
    pub tags: Vec<String>,
    pub constraints: Constraints,
    pub counts: Counts,
    /// Each of its allocations is ready, or has ended.
    pub ready: bool,
    /// Why its next allocation is queued.
    pub waiting: Option<Waiting>,
    /// Of the allocations that ended without success, the one with the lowest id.
    pub first_failure: Option<Failure>,
    pub submitted_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    pub allocation: AllocationId,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ApplicationPage {
    pub applications: Vec<Application>,
    pub next: Option<u64>,
}

/// One request or array that waits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QueueRow {
    /// Its place, from 1.
    pub position: u64,
    /// For an array, its first task.
    pub id: ShownId,
    pub application: ApplicationId,
    pub name: Option<Name>,
    pub owner: String,
    pub class: Class,
    pub priority: i32,
    pub resources: Resources,
    /// More than 1 for an array.
    pub tasks: u64,
    pub command: Vec<Text>,
    pub submitted_at: Timestamp,
    pub waiting: Waiting,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    /// Every user's waiting tasks.
    pub length: u64,
    /// The first of those that the caller may see, in the order they would start.
    pub requests: Vec<QueueRow>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QueueSummary {
    pub length: u64,
    /// How long a new one-CPU request would wait. Null when there is no basis.
    pub estimated_wait_seconds: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ClassLoad {
    pub allocations: u64,
    pub allocated: Resources,
    pub used: Usage,
}

/// What one class held and used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ClassSample {
    pub granted_cpu: super::Cpu,
    pub used_cpu: f64,
    pub granted_memory_bytes: u64,
    pub used_memory_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LoadSample {
    pub time: Timestamp,
    pub guaranteed: ClassSample,
    pub opportunistic: ClassSample,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LoadHistory {
    pub now: Timestamp,
    /// Oldest first. Each holds until the next.
    pub samples: Vec<LoadSample>,
}

words! {
    Isolation {
        CgroupV2 = "cgroup-v2",
        CgroupV1 = "cgroup-v1",
        Polling = "polling",
    }
}

words! {
    /// Who enforces a limit.
    Enforcer {
        Kernel = "kernel",
        /// Wharf samples use and acts late.
        Polling = "polling",
        Nobody = "none",
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Enforcement {
    pub memory: Enforcer,
    pub cpu_weight: Enforcer,
    pub cpu_cap: Enforcer,
    pub processes: Enforcer,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Drain {
    /// Until what still runs is stopped.
    pub deadline_seconds: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub hostname: String,
    pub version: String,
    pub pid: u32,
    pub started_at: Timestamp,
    pub state_dir: Text,
    /// Null while TCP is off.
    pub http: Option<String>,
    pub isolation: Isolation,
    pub enforcement: Enforcement,
    pub transient: bool,
    pub capacity: Resources,
    /// Granted to both classes. Lending can take it above capacity.
    pub allocated: Resources,
    pub guaranteed: ClassLoad,
    pub opportunistic: ClassLoad,
    pub queue: QueueSummary,
    pub drain: Option<Drain>,
    pub healthy: bool,
    /// Why it is unhealthy and admits no work.
    pub problems: Vec<String>,
    /// What an operator should know, such as a damaged store that was set aside.
    pub warnings: Vec<String>,
}

words! {
    ActorKind {
        Supervisor = "supervisor",
        Queue = "queue",
        Allocation = "allocation",
        Container = "container",
        Monitor = "monitor",
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ActorStatus {
    pub name: String,
    pub kind: ActorKind,
    pub restarts: u32,
}

/// Signs a browser in to the dashboard, once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SignInLink {
    pub url: String,
    pub expires_in_seconds: u64,
}

/// The reply to `POST .../stdin`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct InputProgress {
    /// Bytes of input taken so far. Send the rest from here.
    pub offset: u64,
}

/// One line of a merged log with `json=true`: a piece of one container's output.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LogPiece {
    pub container: ContainerId,
    pub stream: super::Stream,
    /// Of its first byte in that stream. A jump means that the bytes between were dropped.
    pub offset: u64,
    pub time: Timestamp,
    pub text: Text,
}
