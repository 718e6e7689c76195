//! `ContainerManagementProtocol`: what masters ask of a node.

use super::{BytesEntry, ContainerStatus, LaunchContext, NamedResource, SignalCommand, Token, enumerations, messages};
use crate::yarn::ids::ContainerId;

pub const CONTAINER_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ContainerManagementProtocolPB";

enumerations! {
    LocalizationState { Pending = 1, Completed = 2, Failed = 3 }
}

messages! {
    SerializedException {
        1 (string, required) message: String,
        3 (string, required) class: String,
    }

    ContainerFailure {
        1 (message, required) id: ContainerId,
        2 (message, required) exception: SerializedException,
    }

    StartRequest {
        1 (message, required) launch: LaunchContext,
        2 (message, required) token: Token,
    }

    StartRequests {
        1 (message, repeated) requests: Vec<StartRequest>,
    }

    StartReply {
        1 (message, repeated) services: Vec<BytesEntry>,
        2 (message, repeated) succeeded: Vec<ContainerId>,
        3 (message, repeated) failed: Vec<ContainerFailure>,
    }

    /// The request of `stopContainers`, `getContainerStatuses` and `getLocalizationStatuses`.
    ContainerIds {
        1 (message, repeated) ids: Vec<ContainerId>,
    }

    /// The reply of `stopContainers`, `updateContainer` and `increaseContainersResource`.
    ChangeReply {
        1 (message, repeated) succeeded: Vec<ContainerId>,
        2 (message, repeated) failed: Vec<ContainerFailure>,
    }

    StatusReply {
        1 (message, repeated) statuses: Vec<ContainerStatus>,
        2 (message, repeated) failed: Vec<ContainerFailure>,
    }

    UpdateRequest {
        1 (message, repeated) tokens: Vec<Token>,
    }

    SignalRequest {
        1 (message, required) id: ContainerId,
        2 (enumeration = "SignalCommand", required) command: i32,
    }

    LocalizeRequest {
        1 (message, required) id: ContainerId,
        2 (message, repeated) resources: Vec<NamedResource>,
    }

    ReinitializeRequest {
        1 (message, required) id: ContainerId,
        2 (message, optional) launch: Option<LaunchContext>,
        3 (bool, required, default = "true") commit: bool,
    }

    LocalizationStatus {
        1 (string, required) name: String,
        2 (enumeration = "LocalizationState", required) state: i32,
        3 (string, optional) diagnostics: Option<String>,
    }

    ContainerLocalization {
        1 (message, required) id: ContainerId,
        2 (message, repeated) statuses: Vec<LocalizationStatus>,
    }

    LocalizationReply {
        1 (message, repeated) containers: Vec<ContainerLocalization>,
        2 (message, repeated) failed: Vec<ContainerFailure>,
    }
}
