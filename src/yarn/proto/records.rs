//! Messages that several protocols share.

use super::{Token, enumerations, messages};
use crate::yarn::ids::{AttemptId, ContainerId, NodeId};

/// The exit statuses that are not a process's own.
pub mod exit {
    pub const UNSET: i32 = -1000;
    pub const ABORTED: i32 = -100;
    pub const DISKS_FAILED: i32 = -101;
    pub const PREEMPTED: i32 = -102;
    pub const OVER_MEMORY: i32 = -104;
    pub const BY_MASTER: i32 = -105;
    pub const BY_RESOURCE_MANAGER: i32 = -106;
    pub const APPLICATION_FINISHED: i32 = -107;
    pub const BY_NODE_SCHEDULER: i32 = -108;
}

enumerations! {
    ExecutionType { Guaranteed = 1, Opportunistic = 2 }
    ContainerState { New = 1, Running = 2, Complete = 3 }
    ContainerSubState { Scheduled = 1, Running = 2, Paused = 3, Completing = 4, Done = 5 }
    ResourceType { Archive = 1, File = 2, Pattern = 3 }
    Visibility { Public = 1, Private = 2, Application = 3 }
    Access { View = 1, Modify = 2 }
    RetryPolicy { Never = 0, AllErrors = 1, SomeErrors = 2 }
    SignalCommand { ThreadDump = 1, Graceful = 2, Forceful = 3 }
    AttributeType { String = 1 }
}

messages! {
    Empty {}

    #[derive(Copy)]
    Resource {
        1 (int64, required) memory_mb: i64,
        2 (int32, required) vcores: i32,
    }

    #[derive(Copy)]
    Priority {
        1 (int32, required) priority: i32,
    }

    TextEntry {
        1 (string, required) key: String,
        2 (string, required) value: String,
    }

    BytesEntry {
        1 (string, required) key: String,
        2 (bytes = "vec", required) value: Vec<u8>,
    }

    Url {
        1 (string, optional) scheme: Option<String>,
        2 (string, optional) host: Option<String>,
        /// -1 when the URL names none.
        3 (int32, optional) port: Option<i32>,
        4 (string, required) file: String,
    }

    LocalResource {
        1 (message, optional) url: Option<Url>,
        2 (int64, required) size: i64,
        /// The source's modification time, in milliseconds since 1970.
        3 (int64, required) timestamp: i64,
        4 (enumeration = "ResourceType", optional) kind: Option<i32>,
        5 (enumeration = "Visibility", optional) visibility: Option<i32>,
        6 (string, optional) pattern: Option<String>,
    }

    NamedResource {
        /// The link's path in the work directory.
        1 (string, required) name: String,
        2 (message, required) resource: LocalResource,
    }

    Acl {
        1 (enumeration = "Access", required) access: i32,
        2 (string, required) acl: String,
    }

    RetryContext {
        1 (enumeration = "RetryPolicy", required) policy: i32,
        2 (int32, repeated, packed = "false") error_codes: Vec<i32>,
        /// -1 is for ever.
        3 (int32, required) max_retries: i32,
        4 (int32, required) interval_ms: i32,
        5 (int64, required, default = "-1") window_ms: i64,
    }

    LaunchContext {
        1 (message, repeated) resources: Vec<NamedResource>,
        /// A credentials file.
        2 (bytes = "vec", optional) tokens: Option<Vec<u8>>,
        3 (message, repeated) service_data: Vec<BytesEntry>,
        4 (message, repeated) environment: Vec<TextEntry>,
        5 (string, repeated) commands: Vec<String>,
        6 (message, repeated) acls: Vec<Acl>,
        7 (message, optional) retry: Option<RetryContext>,
    }

    LogAggregationContext {
        1 (string, optional) include_pattern: Option<String>,
        2 (string, optional) exclude_pattern: Option<String>,
    }

    Container {
        1 (message, required) id: ContainerId,
        4 (message, required) resource: Resource,
        6 (message, optional) token: Option<Token>,
        7 (enumeration = "ExecutionType", required) execution_type: i32,
    }

    ContainerStatus {
        1 (message, required) id: ContainerId,
        2 (enumeration = "ContainerState", required) state: i32,
        3 (string, required) diagnostics: String,
        4 (int32, required, default = "-1000") exit_status: i32,
        5 (message, required) resource: Resource,
        6 (enumeration = "ExecutionType", required) execution_type: i32,
        7 (message, repeated) attributes: Vec<TextEntry>,
        8 (enumeration = "ContainerSubState", optional) sub_state: Option<i32>,
    }

    AttributeKey {
        1 (string, required) prefix: String,
        2 (string, required) name: String,
    }

    NodeAttribute {
        1 (message, required) key: AttributeKey,
        2 (enumeration = "AttributeType", required) kind: i32,
        3 (string, required) value: String,
    }

    /// What an NMToken says.
    NodeTokenIdentifier {
        1 (message, required) attempt: AttemptId,
        2 (message, required) node: NodeId,
        3 (string, required) user: String,
        4 (int32, required, default = "-1") key_id: i32,
    }

    /// What a container token says: the ResourceManager's grant.
    Grant {
        1 (message, required) id: ContainerId,
        2 (string, required) node: String,
        3 (string, required) user: String,
        4 (message, required) resource: Resource,
        5 (int64, required) expires_ms: i64,
        6 (int32, required, default = "-1") key_id: i32,
        7 (int64, required) resource_manager: i64,
        8 (message, required) priority: Priority,
        9 (int64, required) created_ms: i64,
        10 (message, optional) log_aggregation: Option<LogAggregationContext>,
        11 (string, required) label: String,
        13 (enumeration = "ExecutionType", required) execution_type: i32,
        14 (int32, required) version: i32,
        15 (int64, required, default = "-1") request_id: i64,
        16 (string, repeated) tags: Vec<String>,
    }
}
