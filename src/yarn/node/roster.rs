//! What the NodeManager knows besides the allocations' own records.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use crate::{
    model::AllocationId,
    yarn::{
        data::{self, Places},
        ids::{ApplicationId, ContainerId},
        proto::{Container, Grant, LocalizationStatus},
        rpc::Exception,
        tokens::Keys,
    },
};

/// Of [`Saved`], which speaks for all that is stored under these names and in notes.
pub const FORMAT: u32 = 1;
pub const SAVED: &str = "yarn/node";
pub const APPLICATIONS: &str = "yarn/application/";
pub const SPENT: &str = "yarn/spent/";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Saved {
    pub format: u32,
    /// The RPC port is part of the node's id, so one that the system picked is bound again.
    pub port: u16,
    pub keys: Keys,
    /// The ResourceManager that the node last registered with, by its start time.
    pub resource_manager: i64,
    /// About when it last answered.
    pub heard_ms: i64,
}

/// Stored in the allocation's record.
#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    #[serde(serialize_with = "write_grant", deserialize_with = "read_grant")]
    pub grant: Grant,
    /// Its directories. Work that is handed back has none.
    pub places: Option<Places>,
    /// Set for work that is not run but handed back. Its allocation is empty, and only carries this.
    pub refusal: Option<End>,
}

fn write_grant<S: Serializer>(grant: &Grant, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(grant.encode_to_vec()))
}

fn read_grant<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Grant, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    Grant::decode(&*bytes).map_err(D::Error::custom)
}

impl Note {
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::to_value(self).expect("Hadoop's paths are text")
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub status: i32,
    pub diagnostics: String,
}

impl End {
    pub fn new(status: i32, diagnostics: impl ToString) -> Self {
        Self { status, diagnostics: diagnostics.to_string() }
    }
}

/// A container from its start until the ResourceManager has no more use for its end.
pub struct Tracked {
    pub allocation: AllocationId,
    pub note: Note,
    pub end: Option<End>,
    /// When a heartbeat that carried the end was answered.
    pub reported_ms: Option<i64>,
    /// Its master has heard of its end.
    pub delivered: bool,
    /// Files of `localize` calls that are on their way or have failed.
    pub fetches: BTreeMap<String, LocalizationStatus>,
}

pub struct Application {
    pub record: data::Application,
    pub finished: bool,
}

/// Containers that were forgotten together. Their tokens can't start them again, and stopping them still succeeds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spent {
    pub until_ms: i64,
    pub ids: Vec<ContainerId>,
}

#[derive(Default)]
pub struct Roster {
    pub saved: Saved,
    /// Starts are taken only while this holds.
    pub registered: bool,
    pub applications: BTreeMap<ApplicationId, Application>,
    /// Admitted, with no allocation yet.
    pub starting: BTreeSet<ContainerId>,
    pub containers: BTreeMap<ContainerId, Tracked>,
    /// Grown since the last heartbeat. The ResourceManager takes back an increase that is not confirmed.
    pub increased: Vec<Container>,
    spent: HashSet<ContainerId>,
    spent_batches: BTreeSet<(i64, Vec<ContainerId>)>,
}

impl Roster {
    pub fn new(saved: Saved) -> Self {
        Self { saved, ..Self::default() }
    }

    pub fn knows(&self, id: ContainerId) -> bool {
        self.starting.contains(&id) || self.containers.contains_key(&id) || self.was_spent(id)
    }

    pub fn was_spent(&self, id: ContainerId) -> bool {
        self.spent.contains(&id)
    }

    pub fn find(&mut self, id: ContainerId) -> Result<&mut Tracked, Exception> {
        // Hadoop's own masters look for these words.
        let why = if self.was_spent(id) {
            "was recently stopped on node manager"
        } else {
            "is not handled by this NodeManager"
        };
        self.containers.get_mut(&id).ok_or_else(|| Exception::yarn(format!("Container {id} {why}")))
    }

    pub fn live(&self) -> impl Iterator<Item = &Tracked> {
        self.containers.values().filter(|tracked| tracked.end.is_none())
    }

    pub fn is_idle(&self) -> bool {
        self.starting.is_empty() && self.live().next().is_none()
    }

    /// For a node that wants to leave: says whether it can. Once all that is left is being handed back, it takes no
    /// more starts, since a stream of them would keep it here for ever.
    pub fn wind_down(&mut self) -> bool {
        if self.starting.is_empty() && self.live().all(|tracked| tracked.note.refusal.is_some()) {
            self.registered = false;
        }
        self.is_idle()
    }

    pub fn has_finished(&self, id: ApplicationId) -> bool {
        self.applications.get(&id).is_some_and(|application| application.finished)
    }

    /// Takes out the containers whose end was reported before `before_ms`, or is needed no more.
    pub fn take_done(&mut self, before_ms: i64) -> Vec<Tracked> {
        let applications = &self.applications;
        let done = self.containers.extract_if(.., |id, tracked| {
            let needless = tracked.delivered || applications.get(&id.application()).is_none_or(|each| each.finished);
            tracked.reported_ms.is_some_and(|reported| needless || reported < before_ms)
        });
        done.map(|(_, tracked)| tracked).collect()
    }

    /// Takes out the finished applications that have no container left.
    pub fn take_finished(&mut self) -> Vec<ApplicationId> {
        let (starting, containers) = (&self.starting, &self.containers);
        let gone = self.applications.extract_if(.., |id, application| {
            application.finished && !starting.iter().chain(containers.keys()).any(|each| each.application() == *id)
        });
        let gone: Vec<_> = gone.map(|(id, _)| id).collect();
        gone.iter().for_each(|id| self.saved.keys.forget(*id));
        gone
    }

    pub fn add_spent(&mut self, batch: Spent) {
        self.spent.extend(&batch.ids);
        self.spent_batches.insert((batch.until_ms, batch.ids));
    }

    pub fn take_expired(&mut self, now_ms: i64) -> Option<Spent> {
        self.spent_batches.first().filter(|(until_ms, _)| *until_ms < now_ms)?;
        let (until_ms, ids) = self.spent_batches.pop_first()?;
        ids.iter().for_each(|id| _ = self.spent.remove(id));
        Some(Spent { until_ms, ids })
    }
}

impl Spent {
    /// Where it is stored.
    pub fn name(&self) -> String {
        format!("{SPENT}{}", self.ids.first().map(ToString::to_string).unwrap_or_default())
    }
}
