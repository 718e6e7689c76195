//! Who shares a cached file, and when it is dropped.

use serde::{Deserialize, Serialize};

use super::Placement;
use crate::model::{AllocationId, ApplicationId, ContainerId, FileScope, Name};

/// A scope that has an end. An allocation's end is also that of its containers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Ended {
    Container(ContainerId),
    Allocation(AllocationId),
    Application(ApplicationId),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    Container(ContainerId),
    Allocation(AllocationId),
    Application(ApplicationId),
    User(u32),
    Node,
}

impl Ended {
    pub(super) fn covers(&self, allocation: AllocationId, container: Option<&Name>) -> bool {
        match self {
            Self::Container(id) => id.allocation == allocation && container == Some(&id.name),
            Self::Allocation(id) => *id == allocation,
            Self::Application(_) => false,
        }
    }
}

impl Holder {
    pub fn of(placement: &Placement, scope: Option<FileScope>) -> Self {
        let allocation = placement.allocation;
        match (scope.unwrap_or(FileScope::User), placement.container.clone()) {
            (FileScope::Container, Some(name)) => Self::Container(ContainerId { allocation, name }),
            (FileScope::Container | FileScope::Allocation, _) => Self::Allocation(allocation),
            (FileScope::Application, _) => Self::Application(placement.application),
            (FileScope::User, _) => Self::User(placement.user.uid),
            (FileScope::Node, _) => Self::Node,
        }
    }

    /// None for those that never end. Their files go when the cache needs the room.
    pub fn end(&self) -> Option<Ended> {
        match self {
            Self::Container(id) => Some(Ended::Container(id.clone())),
            Self::Allocation(id) => Some(Ended::Allocation(*id)),
            Self::Application(id) => Some(Ended::Application(*id)),
            Self::User(_) | Self::Node => None,
        }
    }

    pub fn ends_with(&self, ended: &Ended) -> bool {
        match self {
            Self::Container(id) => ended.covers(id.allocation, Some(&id.name)),
            Self::Allocation(id) => ended.covers(*id, None),
            Self::Application(id) => *ended == Ended::Application(*id),
            Self::User(_) | Self::Node => false,
        }
    }
}
