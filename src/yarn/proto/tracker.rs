//! `ResourceTracker`: what a node tells the ResourceManager, and is told.

use super::{
    Container, ContainerState, ContainerStatus, ExecutionType, NodeAttribute, Priority, Resource, SignalRequest,
    enumerations, messages,
};
use crate::yarn::ids::{ApplicationId, ContainerId, NodeId};

pub const TRACKER_PROTOCOL: &str = "org.apache.hadoop.yarn.server.api.ResourceTrackerPB";

enumerations! {
    NodeAction { Normal = 0, Resync = 1, Shutdown = 2 }
    AggregationState { Succeeded = 4, Failed = 5 }
}

messages! {
    #[derive(serde::Serialize, serde::Deserialize)]
    MasterKey {
        1 (int32, required) id: i32,
        2 (bytes = "vec", required) secret: Vec<u8>,
    }

    Utilization {
        1 (int32, required) memory_mb: i32,
        2 (int32, required) virtual_memory_mb: i32,
        3 (float, required) cores: f32,
    }

    Health {
        1 (bool, required) healthy: bool,
        2 (string, required) report: String,
        3 (int64, required) checked_ms: i64,
    }

    QueueStatus {
        1 (int32, required) running: i32,
        2 (int64, required) memory_bytes: i64,
        3 (int32, required) vcores: i32,
        4 (int32, required) queued: i32,
        /// Of both execution types.
        5 (int32, required) length: i32,
        6 (int32, required) estimated_wait_ms: i32,
        7 (int32, required) capacity: i32,
    }

    NodeStatus {
        1 (message, required) node: NodeId,
        2 (int32, required) response_id: i32,
        3 (message, repeated) containers: Vec<ContainerStatus>,
        4 (message, required) health: Health,
        6 (message, required) containers_use: Utilization,
        7 (message, required) node_use: Utilization,
        8 (message, repeated) increased: Vec<Container>,
        9 (message, required) queue: QueueStatus,
    }

    /// All that a restarted ResourceManager needs to take a container up again.
    RecoveredContainer {
        1 (message, required) id: ContainerId,
        2 (enumeration = "ContainerState", required) state: i32,
        3 (message, required) resource: Resource,
        4 (message, required) priority: Priority,
        5 (string, required) diagnostics: String,
        6 (int32, required) exit_status: i32,
        7 (int64, required) created_ms: i64,
        8 (string, required) label: String,
        9 (int32, required) version: i32,
        10 (enumeration = "ExecutionType", required) execution_type: i32,
        11 (int64, required, default = "-1") request_id: i64,
        12 (string, repeated) tags: Vec<String>,
    }

    NodeLabel {
        1 (string, required) name: String,
    }

    NodeLabels {
        1 (message, repeated) labels: Vec<NodeLabel>,
    }

    NodeAttributes {
        1 (message, repeated) attributes: Vec<NodeAttribute>,
    }

    RegisterRequest {
        1 (message, required) node: NodeId,
        3 (int32, required) http_port: i32,
        4 (message, required) resource: Resource,
        5 (string, required) version: String,
        6 (message, repeated) containers: Vec<RecoveredContainer>,
        7 (message, repeated) applications: Vec<ApplicationId>,
        8 (message, optional) labels: Option<NodeLabels>,
        9 (message, required) physical: Resource,
        11 (message, required) attributes: NodeAttributes,
        12 (message, required) status: NodeStatus,
    }

    RegisterReply {
        1 (message, optional) container_key: Option<MasterKey>,
        2 (message, optional) node_key: Option<MasterKey>,
        3 (enumeration = "NodeAction", required) action: i32,
        4 (int64, required) resource_manager: i64,
        5 (string, required) diagnostics: String,
        8 (message, optional) resource: Option<Resource>,
    }

    UnregisterRequest {
        1 (message, required) node: NodeId,
    }

    AggregationReport {
        1 (message, required) application: ApplicationId,
        2 (enumeration = "AggregationState", required) state: i32,
        3 (string, required) diagnostics: String,
    }

    Heartbeat {
        1 (message, required) status: NodeStatus,
        2 (message, required) container_key: MasterKey,
        3 (message, required) node_key: MasterKey,
        5 (message, repeated) aggregations: Vec<AggregationReport>,
        7 (message, optional) attributes: Option<NodeAttributes>,
        8 (int64, required) credentials_sequence: i64,
    }

    QueueLimit {
        1 (int32, required) length: i32,
    }

    HeartbeatReply {
        1 (int32, required) response_id: i32,
        2 (message, optional) container_key: Option<MasterKey>,
        3 (message, optional) node_key: Option<MasterKey>,
        4 (enumeration = "NodeAction", required) action: i32,
        5 (message, repeated) stop: Vec<ContainerId>,
        6 (message, repeated) finished_applications: Vec<ApplicationId>,
        7 (int64, required) interval_ms: i64,
        8 (string, required) diagnostics: String,
        9 (message, repeated) forget: Vec<ContainerId>,
        13 (message, repeated) signals: Vec<SignalRequest>,
        14 (message, optional) resource: Option<Resource>,
        15 (message, optional) queue_limit: Option<QueueLimit>,
        17 (message, repeated) updates: Vec<Container>,
        19 (int64, required) credentials_sequence: i64,
    }
}
