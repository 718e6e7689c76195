//! What work asks for and what it is granted.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, MapAccess, Visitor},
};
use utoipa::ToSchema;

use super::{Cpu, Name, Size, words};

/// The countable resource whose units appear in `CUDA_VISIBLE_DEVICES`.
pub const GPU: &str = "gpu";

words! {
    #[derive(Default)]
    Class {
        /// Starts whenever guaranteed grants fit the node, and is never preempted.
        #[default]
        Guaranteed = "guaranteed",
        /// Fills idle capacity, and yields it to guaranteed work.
        Opportunistic = "opportunistic",
    }
}

words! {
    /// What happens to opportunistic work when guaranteed work needs its place.
    #[derive(Default)]
    OnPreempt {
        /// Runs on at idle priority when only CPU is short; otherwise as `requeue`.
        #[default]
        Auto = "auto",
        /// Is frozen when only CPU is short; otherwise as `requeue`.
        Pause = "pause",
        Requeue = "requeue",
        Kill = "kill",
    }
}

/// An amount of each resource. Zero memory in a grant means no limit and no reservation.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    pub cpu: Cpu,
    pub memory_bytes: u64,
    /// Countable resources by name, such as `gpu`. None is zero.
    #[serde(flatten)]
    pub named: BTreeMap<String, u32>,
}

impl Resources {
    /// Whether a grant of this would allow more of anything than a grant of `other`.
    pub fn exceeds(&self, other: &Self) -> bool {
        let lifts_limit = self.memory_bytes == 0 && other.memory_bytes > 0;
        let more_named = self.named.iter().any(|(name, count)| other.named.get(name).is_none_or(|had| count > had));
        self.cpu > other.cpu || self.memory_bytes > other.memory_bytes || lifts_limit || more_named
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} CPU", self.cpu)?;
        if self.memory_bytes > 0 {
            write!(f, ", {}", Size(self.memory_bytes).rounded())?;
        }
        self.named.iter().try_for_each(|(name, count)| write!(f, ", {count} {name}"))
    }
}

/// Which units of each countable resource an allocation holds, numbered from zero.
pub type Devices = BTreeMap<String, Vec<u32>>;

/// Resources as a request names them: `{"cpu": 2, "memory": "1G", "gpu": 1}`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, ToSchema)]
pub struct ResourceRequest {
    /// 1 by default; 0 when no container has a process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// A hard limit. `memory_bytes` takes a plain number instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    #[serde(flatten)]
    pub named: BTreeMap<String, u32>,
}

impl ResourceRequest {
    /// `base`, with each amount that this request names replaced.
    pub fn over(&self, base: &Resources) -> Resources {
        let mut named = base.named.clone();
        named.extend(self.named.clone());
        named.retain(|_, count| *count > 0);
        Resources {
            cpu: self.cpu.unwrap_or(base.cpu),
            memory_bytes: self.memory.map_or(base.memory_bytes, |size| size.0),
            named,
        }
    }
}

struct RequestVisitor;

impl<'de> Visitor<'de> for RequestVisitor {
    type Value = ResourceRequest;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a table of `cpu`, `memory` and countable resources")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<ResourceRequest, M::Error> {
        let mut request = ResourceRequest::default();
        while let Some(name) = map.next_key::<Name>()? {
            let name = name.as_str().to_ascii_lowercase();
            let earlier = match name.as_str() {
                "cpu" => std::mem::replace(&mut request.cpu, map.next_value()?).is_some(),
                "memory" => std::mem::replace(&mut request.memory, map.next_value()?).is_some(),
                "memory_bytes" => request.memory.replace(Size(map.next_value::<u64>()?.min(Size::MOST.0))).is_some(),
                _ => {
                    let count = map.next_value().map_err(|_: M::Error| {
                        de::Error::custom(format!("{name:?} is not `cpu` or `memory`, so it needs a whole number"))
                    })?;
                    request.named.insert(name.clone(), count).is_some()
                }
            };
            if earlier {
                return Err(de::Error::custom(format!("{name} is given twice")));
            }
        }
        Ok(request)
    }
}

impl<'de> Deserialize<'de> for ResourceRequest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(RequestVisitor)
    }
}

/// What an allocation's processes use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// Cores in use, averaged since the previous sample.
    pub cpu: f64,
    /// Memory that the kernel can't simply drop.
    pub memory_bytes: u64,
    /// File cache, which is reclaimed before anything is killed.
    pub cache_bytes: u64,
}
