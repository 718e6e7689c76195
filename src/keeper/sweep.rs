//! Ending what dead keepers have left.

use std::{
    collections::HashMap,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use super::{
    home::{Home, KeeperId},
    journal::Contents,
};
use crate::platform::{
    helper,
    isolation::Site,
    process::{Family, Identity, Stat},
};

/// A state directory's own processes, found by their labels with no help from any file.
#[derive(Default)]
pub struct Census {
    pub keepers: HashMap<KeeperId, Identity>,
    pub reapers: HashMap<KeeperId, Vec<Identity>>,
}

impl Census {
    pub fn take(home: &Home) -> Self {
        let mut census = Self::default();
        for (stat, label) in helper::marked(&format!("{}/", home.name())) {
            match KeeperId::parse(&label) {
                Some(keeper) if stat.session == stat.pid => _ = census.keepers.insert(keeper, stat.identity()),
                Some(keeper) => census.reapers.entry(keeper).or_default().push(stat.identity()),
                None => {}
            }
        }
        census
    }
}

/// Where one keeper's work may be.
#[derive(Debug, Clone)]
pub struct Remains {
    pub keeper: KeeperId,
    pub site: Site,
    /// Without cgroups: processes known to be work. Their descendants and sessions are work too.
    known: Vec<Identity>,
    reapers: Vec<Identity>,
    /// Without cgroups: there may be a reaper to look for.
    may_have_work: bool,
}

impl Remains {
    /// Of a keeper about whose runs nothing is known.
    pub fn unknown(keeper: KeeperId, site: Site) -> Self {
        Self { keeper, site, known: Vec::new(), reapers: Vec::new(), may_have_work: true }
    }

    pub fn recorded(contents: &Contents, home: &Home, boot: &str) -> Self {
        // A copy of a state directory has no right to the work of the original.
        if contents.header.home != home.name() {
            return Self::unknown(contents.header.keeper, Site::Polling);
        }
        // A pid from another boot names some stranger.
        let unfinished =
            || contents.runs.values().filter(|run| contents.header.boot == boot && !run.status.has_ended());
        Self {
            known: unfinished().filter_map(|run| run.identity).collect(),
            may_have_work: unfinished().next().is_some(),
            ..Self::unknown(contents.header.keeper, contents.header.site.clone())
        }
    }

    pub fn cgroups(&self) -> Vec<PathBuf> {
        self.site.cgroups().map(|cgroups| cgroups.directories(&self.keeper.to_string())).unwrap_or_default()
    }

    pub fn processes(&self) -> Vec<u32> {
        match self.site.cgroups() {
            Some(cgroups) => cgroups.members(&self.keeper.to_string()),
            None => self.known.iter().map(|identity| identity.pid).collect(),
        }
    }

    fn is_polled(&self) -> bool {
        self.site.cgroups().is_none() && self.may_have_work
    }

    /// One round. Says whether nothing was left.
    fn strike(&self) -> bool {
        let name = self.keeper.to_string();
        if let Some(cgroups) = self.site.cgroups() {
            return cgroups.remove(&name) || {
                cgroups.kill(&name);
                false
            };
        }
        // Reapers go last, since they hold the trees together.
        let victims = if self.known.is_empty() { &self.reapers } else { &self.known };
        victims.iter().for_each(|identity| identity.signal(libc::SIGKILL));
        victims.is_empty()
    }
}

/// Finds the processes of those that have no cgroups, with one reading of `/proc` for all.
pub fn trace(home: &Home, all: &mut [Remains]) {
    if !all.iter().any(Remains::is_polled) {
        return;
    }
    let (mut census, family) = (Census::take(home), Family::read());
    let by_pid: HashMap<u32, Stat> = family.all().map(|stat| (stat.pid, *stat)).collect();
    let present = |identity: &Identity| by_pid.get(&identity.pid).copied().filter(|stat| identity.matches(stat));
    for remains in all.iter_mut().filter(|remains| remains.is_polled()) {
        remains.reapers = census.reapers.remove(&remains.keeper).unwrap_or_default();
        let mut found: Vec<Stat> = remains.known.iter().filter_map(present).collect();
        // A session's number proves nothing once its last known member has gone.
        let sessions: Vec<u32> = found.iter().map(|stat| stat.session).collect();
        let reapers: Vec<Stat> = remains.reapers.iter().filter_map(present).collect();
        let is_reaper_session = |session| reapers.iter().any(|reaper| reaper.session == session);
        found.extend(family.all().filter(|stat| sessions.contains(&stat.session) && !is_reaper_session(stat.session)));
        let roots: Vec<u32> = found.iter().copied().chain(reapers).map(|stat| stat.pid).collect();
        found.extend(roots.into_iter().flat_map(|root| family.descendants(root)));
        found.sort_unstable_by_key(|stat| stat.pid);
        found.dedup();
        remains.known = found.iter().filter(|stat| !stat.dead).map(Stat::identity).collect();
    }
}

/// Kills their processes and removes their cgroups. Gives back those that outlast `patience`.
pub fn sweep(home: &Home, mut all: Vec<Remains>, patience: Duration) -> Vec<Remains> {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(1));
    loop {
        trace(home, &mut all);
        all.retain(|remains| !remains.strike());
        if all.is_empty() || began.elapsed() >= patience {
            return all;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(patience / 4);
    }
}
