//! `ApplicationClientProtocol` and `ApplicationMasterProtocol`: what clients and masters ask of the ResourceManager.

use super::{ContainerStatus, Empty, LaunchContext, NodeAttribute, Priority, Resource, Token, enumerations, messages};
use crate::yarn::ids::{ApplicationId, AttemptId, ContainerId, NodeId};

pub const CLIENT_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB";
pub const MASTER_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ApplicationMasterProtocolPB";

enumerations! {
    ApplicationPhase {
        New = 1, Saving = 2, Submitted = 3, Accepted = 4, Running = 5, Finished = 6, Failed = 7, Killed = 8
    }
    FinalStatus { Undefined = 0, Succeeded = 1, Failed = 2, Killed = 3, Ended = 4 }
    NodeState {
        New = 1, Running = 2, Unhealthy = 3, Decommissioned = 4, Lost = 5, Rebooted = 6, Decommissioning = 7,
        Shutdown = 8
    }
    QueueState { Stopped = 1, Running = 2, Draining = 3 }
    Counted { Memory = 0, Cpu = 1 }
}

messages! {
    NewApplication {
        1 (message, required) id: ApplicationId,
        2 (message, required) maximum: Resource,
    }

    /// How many containers are still wanted at one host, one rack, or `*` for anywhere.
    ResourceAsk {
        1 (message, required) priority: Priority,
        2 (string, required) place: String,
        3 (message, required) resource: Resource,
        4 (int32, required) count: i32,
        5 (bool, required, default = "true") relax_locality: bool,
        /// Left empty it means guaranteed. With opportunistic grants on, the ResourceManager fails without it.
        7 (message, required) execution_type: Empty,
        8 (int64, required, default = "-1") request_id: i64,
    }

    Submission {
        1 (message, required) id: ApplicationId,
        2 (string, required) name: String,
        3 (string, optional) queue: Option<String>,
        5 (message, required) launch: LaunchContext,
        10 (string, required) kind: String,
        11 (bool, required) keep_containers: bool,
        12 (string, repeated) tags: Vec<String>,
        13 (int64, required, default = "-1") failure_window_ms: i64,
        17 (message, repeated) master: Vec<ResourceAsk>,
    }

    SubmitRequest {
        1 (message, required) submission: Submission,
    }

    /// The request of `getApplicationReport` and `forceKillApplication`.
    AboutApplication {
        1 (message, required) id: ApplicationId,
        2 (string, optional) diagnostics: Option<String>,
    }

    ApplicationReport {
        1 (message, required) id: ApplicationId,
        2 (string, required) user: String,
        3 (string, required) queue: String,
        4 (string, required) name: String,
        5 (string, required) host: String,
        6 (int32, required) port: i32,
        8 (enumeration = "ApplicationPhase", required) phase: i32,
        9 (string, required) tracking_url: String,
        10 (string, required) diagnostics: String,
        11 (int64, required) started_ms: i64,
        12 (int64, required) finished_ms: i64,
        13 (enumeration = "FinalStatus", required) final_status: i32,
        16 (message, optional) attempt: Option<AttemptId>,
        17 (float, required) progress: f32,
        18 (string, required) kind: String,
        20 (string, repeated) tags: Vec<String>,
    }

    /// The reply of `getApplications`, and with one report of `getApplicationReport`.
    ApplicationReports {
        1 (message, repeated) reports: Vec<ApplicationReport>,
    }

    ApplicationsRequest {
        2 (enumeration = "ApplicationPhase", repeated, packed = "false") phases: Vec<i32>,
    }

    /// The reply of `forceKillApplication` and `finishApplicationMaster`, which are repeated until it is true.
    Done {
        1 (bool, required) done: bool,
    }

    NodesRequest {
        1 (enumeration = "NodeState", repeated, packed = "false") states: Vec<i32>,
    }

    NodeReport {
        1 (message, required) id: NodeId,
        3 (string, required) rack: String,
        4 (message, required) used: Resource,
        5 (message, required) capacity: Resource,
        6 (int32, required) containers: i32,
        7 (enumeration = "NodeState", required) state: i32,
        8 (string, required) health: String,
        10 (string, repeated) labels: Vec<String>,
        15 (message, repeated) attributes: Vec<NodeAttribute>,
    }

    NodeReports {
        1 (message, repeated) reports: Vec<NodeReport>,
    }

    QueueRequest {
        1 (string, required) name: String,
        3 (bool, required) with_children: bool,
    }

    QueueInfo {
        1 (string, required) name: String,
        5 (enumeration = "QueueState", optional) state: Option<i32>,
        6 (message, repeated) children: Vec<QueueInfo>,
    }

    QueueReply {
        1 (message, optional) queue: Option<QueueInfo>,
    }

    RegisterMaster {
        1 (string, required) host: String,
        2 (int32, required) port: i32,
        3 (string, required) tracking_url: String,
    }

    /// A container as its master hears of it.
    GrantedContainer {
        1 (message, required) id: ContainerId,
        2 (message, required) node: NodeId,
        3 (string, required) http_address: String,
        4 (message, required) resource: Resource,
        6 (message, optional) token: Option<Token>,
        8 (int64, required, default = "-1") request_id: i64,
    }

    NodeToken {
        1 (message, required) node: NodeId,
        2 (message, required) token: Token,
    }

    MasterRegistered {
        1 (message, required) maximum: Resource,
        4 (message, repeated) inherited: Vec<GrantedContainer>,
        6 (message, repeated) node_tokens: Vec<NodeToken>,
        7 (enumeration = "Counted", repeated, packed = "false") counted: Vec<i32>,
    }

    Allocate {
        1 (message, repeated) asks: Vec<ResourceAsk>,
        2 (message, repeated) releases: Vec<ContainerId>,
        4 (int32, required) response_id: i32,
        5 (float, required) progress: f32,
    }

    Allocated {
        2 (int32, required) response_id: i32,
        3 (message, repeated) granted: Vec<GrantedContainer>,
        4 (message, repeated) completed: Vec<ContainerStatus>,
        /// What the queue's limits still allow this application.
        5 (message, optional) headroom: Option<Resource>,
        9 (message, repeated) node_tokens: Vec<NodeToken>,
        12 (message, optional) token: Option<Token>,
        17 (message, repeated) inherited: Vec<GrantedContainer>,
    }

    FinishMaster {
        1 (string, required) diagnostics: String,
        3 (enumeration = "FinalStatus", required) status: i32,
    }
}
