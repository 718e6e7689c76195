//! An application as its master and later clients read it.
//!
//! These types, `book::Entry`, `output::Line` and the summary are the format of its directory. A field may be
//! added with a default; any other change needs a new [`FORMAT`] and a migration.

use std::{fmt::Display, ops::Range};

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::settings::Settings;
use crate::model::{
    ArraySpec, Constraints, ContainerRequest, FileSpec, Milestone, Name, Resources, Span, Timestamp,
    records::{Dependency, IdSet},
    yarn_ids::ApplicationId,
};

pub const FORMAT: u32 = 1;
/// The application's type at the ResourceManager.
pub const KIND: &str = "WHARF";
/// What the source of a file begins with when YARN brings it. It is then a path in an allocation's directory.
pub const BROUGHT: &str = "wharf-file-";

/// Never print it: it holds the secret and the environments.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Spec {
    pub format: u32,
    pub id: ApplicationId,
    pub owner: String,
    /// Every token of this application is derived from it.
    pub secret: String,
    pub submitted: Timestamp,
    pub name: Option<Name>,
    pub tags: Vec<String>,
    pub constraints: Constraints,
    pub queue: Option<String>,
    /// The URL of its directory.
    pub directory: String,
    pub settings: Settings,
    /// The only hosts that may run its master, or none for any.
    pub master_hosts: Vec<String>,
    pub program: Brought,
    pub files: Vec<Brought>,
    pub members: Vec<Member>,
    /// The application that this retries, and the tasks that had succeeded there.
    pub retried: Option<(ApplicationId, IdSet)>,
}

/// A file on a shared file system that YARN puts in a container's directory.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Brought {
    pub name: String,
    pub url: String,
    pub bytes: u64,
    pub modified_ms: i64,
}

/// One `[[allocations]]` of a job. Its tasks have consecutive numbers, which begin at 1 in an application.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member {
    pub first: u64,
    pub name: Option<Name>,
    pub indices: Option<ArraySpec>,
    /// Where its items begin among the application's, if it has any.
    pub first_item: Option<u64>,
    pub at_once: Option<u32>,
    /// Per task.
    pub resources: Resources,
    pub long_lived: bool,
    pub time_limit: Option<Span>,
    pub after: Vec<Dependency<Awaited>>,
    pub files: Vec<FileSpec>,
    /// Each has a name, and waits only for siblings.
    pub containers: Vec<ContainerRequest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    Member(usize),
    Container(usize, Name),
    Application(ApplicationId),
}

impl Awaited {
    pub fn member(&self) -> Option<usize> {
        match self {
            Self::Member(index) | Self::Container(index, _) => Some(*index),
            Self::Application(_) => None,
        }
    }
}

impl Member {
    pub fn tasks(&self) -> Range<u64> {
        self.first..self.first + self.indices.as_ref().map_or(1, ArraySpec::count)
    }

    pub fn index(&self, task: u64) -> Option<u64> {
        self.indices.as_ref().map(|indices| indices.index(task - self.first))
    }

    /// Where a task's item is among the application's.
    pub fn item(&self, task: u64) -> Option<u64> {
        self.first_item.map(|first| first + task - self.first)
    }

    /// Whether each task gets a YARN container to itself. A service is placed and moved by itself, and
    /// several containers share the directory and the limit of theirs.
    pub fn runs_alone(&self) -> bool {
        self.long_lived || self.containers.len() > 1
    }
}

impl Spec {
    pub fn task_count(&self) -> u64 {
        self.members.last().map_or(0, |member| member.tasks().end - 1)
    }

    /// The member that a task belongs to, if there is such a task.
    pub fn member_of(&self, task: u64) -> Option<usize> {
        let index = self.members.partition_point(|member| member.first <= task).checked_sub(1)?;
        self.members[index].tasks().contains(&task).then_some(index)
    }

    pub fn has_long_lived(&self) -> bool {
        self.members.iter().any(|member| member.long_lived)
    }

    /// For each member, whether something waits for more than its end.
    pub fn closely_watched(&self) -> Vec<bool> {
        let mut watched = vec![false; self.members.len()];
        for dependency in self.members.iter().flat_map(|member| &member.after) {
            let close = dependency.milestone == Milestone::Ready || matches!(dependency.target, Awaited::Container(..));
            dependency.target.member().into_iter().for_each(|index| watched[index] |= close);
        }
        watched
    }

    /// The bearer token of one link. Holding it tells nothing of the others.
    pub fn token(&self, link: impl Display) -> String {
        let mut mac = Hmac::<Sha256>::new_from_slice(self.secret.as_bytes()).expect("HMAC takes a key of any length");
        mac.update(link.to_string().as_bytes());
        hex::encode(mac.finalize().into_bytes())
    }

    /// What clients show to the master.
    pub fn client_token(&self) -> String {
        self.token("client")
    }
}
