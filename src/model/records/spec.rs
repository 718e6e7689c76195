//! Requests as they were admitted: defaults filled in, names resolved, environments set apart.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::Dependency;
use crate::model::{
    Class, Constraints, ContainerRequest, Environment, FileSpec, Name, OnPreempt, ParseError, Refusal, Resources, Span,
    User, is_default, text_form,
};

/// Half of a SHA-256.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Digest(pub u128);

impl Digest {
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(u128::from_be_bytes(*hasher.finalize().first_chunk().expect("a SHA-256 has 32 bytes")))
    }

    /// The key of the receipt that an allocation granted from outside is found by.
    pub fn of_outside_id(id: &str) -> Self {
        Self::of([id.as_bytes()])
    }

    pub fn of_environment(env: &Environment) -> Self {
        Self::of(env.iter().flat_map(|(name, value)| [name.as_bytes(), &value.0]))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl FromStr for Digest {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        u128::from_str_radix(text, 16).map(Self).map_err(|_| ParseError(format!("{text:?} is not a digest")))
    }
}

text_form!(Digest, "hexadecimal digits", "1f");

/// Lets a repeated request be answered with what the first one made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// Of the caller and their `Idempotency-Key`, or of an outside id.
    pub key: Digest,
    pub body: Digest,
}

impl Receipt {
    /// Refuses a request that has the key of an earlier one and asks for something else.
    pub fn repeats(self, earlier: Self) -> Result<(), Refusal> {
        if self == earlier {
            Ok(())
        } else {
            Err(Refusal::conflict("this Idempotency-Key was used for a different request"))
        }
    }
}

/// Whose work it is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub name: String,
    /// The account that may act on it.
    pub uid: u32,
}

/// Shared by all the tasks of an array.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AllocationSpec {
    pub owner: Owner,
    /// What its processes run as.
    pub user: Arc<User>,
    pub resources: Resources,
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cpu_cap: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub class: Class,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_preempt: OnPreempt,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reusable: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub constraints: Constraints,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub expect: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_limit: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub queue_timeout: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lease: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub leak_grace: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub at_once: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<Dependency>,
    /// Its application's, then its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Vec<FileSpec>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ContainerSpec {
    /// With its `env` and `after` taken out.
    pub request: ContainerRequest,
    /// Environments are stored once, under this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: Option<Digest>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<Dependency>,
}

impl ContainerSpec {
    pub fn is_process_less(&self) -> bool {
        self.request.command.is_empty()
    }
}

/// `files`, with `newer` in place of any that land on the same name.
pub fn with_files(files: &[FileSpec], newer: &[FileSpec]) -> Vec<FileSpec> {
    let replaced: std::collections::HashSet<_> = newer.iter().filter_map(|file| file.target().ok()).collect();
    files
        .iter()
        .filter(|file| !file.target().is_ok_and(|target| replaced.contains(&target)))
        .chain(newer)
        .cloned()
        .collect()
}
