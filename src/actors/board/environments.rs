//! Environments, each stored once however many containers use it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{
    Board, BoardError, State,
    keys::{self, Kind},
};
use crate::model::{
    Environment,
    records::{ArrayPlan, ContainerRecord, Digest, Entry},
};

const CACHED: usize = 64;

#[derive(Default)]
pub(super) struct Environments {
    /// Each with the commit that stores it, before which it can't be dropped.
    cache: HashMap<Digest, (Arc<Environment>, u64)>,
    /// While a sweep is under way, those that were used meanwhile.
    spared: Option<HashSet<Digest>>,
}

impl Environments {
    pub fn trim(&mut self, committed: u64) {
        if self.cache.len() > CACHED {
            self.cache.retain(|_, (_, generation)| *generation > committed);
        }
    }

    fn spare(&mut self, digest: Digest) {
        if let Some(spared) = &mut self.spared {
            spared.insert(digest);
        }
    }
}

fn used_by(containers: &[ContainerRecord]) -> impl Iterator<Item = Digest> {
    let specs =
        containers.iter().flat_map(|record| record.trial.iter().map(|trial| &trial.previous).chain([&record.spec]));
    specs.filter_map(|spec| spec.env)
}

impl State {
    /// Call it under the same lock that adds the record which uses it.
    pub fn keep_environment(&mut self, digest: Digest, env: Arc<Environment>) {
        self.environments.spare(digest);
        if !self.environments.cache.contains_key(&digest) {
            self.unsaved().raw.insert(keys::environment(digest), Some(keys::encode(&env)));
            self.environments.cache.insert(digest, (env, self.generation));
        }
    }

    fn environments_in_use(&self) -> impl Iterator<Item = Digest> {
        let planned = self.arrays().map(|array| &array.plan.containers);
        self.entries().map(|entry| &entry.containers).chain(planned).flat_map(|containers| used_by(containers))
    }
}

impl Board {
    /// `None` if the store has lost it.
    pub fn environment(&self, digest: Option<Digest>) -> Result<Option<Arc<Environment>>, BoardError> {
        let Some(digest) = digest else { return Ok(Some(Arc::default())) };
        {
            let environments = &mut self.lock().environments;
            environments.spare(digest);
            if let Some((env, _)) = environments.cache.get(&digest) {
                return Ok(Some(env.clone()));
            }
        }
        let env: Option<Arc<Environment>> = self.fetch(&keys::environment(digest))?;
        self.lock().environments.cache.extend(env.clone().map(|env| (digest, (env, 0))));
        Ok(env)
    }

    /// Removes those that no record uses. It reads the whole history, so call it rarely.
    pub fn sweep_environments(&self) -> Result<(), BoardError> {
        {
            let mut state = self.lock();
            state.environments.spared = Some(state.environments_in_use().collect());
        }
        let mut unused = HashSet::new();
        self.scan(Kind::Environment.all(), false, |key, _| {
            unused.extend(key[1..].first_chunk().map(|digest| Digest(u128::from_be_bytes(*digest))));
            Ok(true)
        })?;
        let mut keep = |containers: &[ContainerRecord]| {
            used_by(containers).for_each(|digest| _ = unused.remove(&digest));
            Ok(!unused.is_empty())
        };
        self.scan(Kind::Plan.all(), true, |_, value| keep(&serde_json::from_slice::<ArrayPlan>(value)?.containers))?;
        self.scan(Kind::History.all(), true, |_, value| keep(&serde_json::from_slice::<Entry>(value)?.containers))?;
        let mut state = self.lock();
        let mut spared = state.environments.spared.take().unwrap_or_default();
        spared.extend(state.environments_in_use());
        for digest in unused.difference(&spared) {
            state.environments.cache.remove(digest);
            state.unsaved().raw.insert(keys::environment(*digest), None);
        }
        Ok(())
    }
}
