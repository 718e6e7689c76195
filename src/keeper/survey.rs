//! Finding all that a state directory has on the machine, for a starting daemon and for `wharf doctor`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io, thread,
    time::{Duration, Instant},
};

use super::{
    KeeperError, Leak,
    home::{Home, KeeperId},
    journal::{self, Contents, Journal, Unreadable},
    protocol::ABANDON,
    sweep::{Census, Remains, sweep, trace},
};
use crate::{
    model::{Enforcement, Isolation, Settings},
    platform::{
        clock,
        isolation::{self, Choice, Intent, Site},
        process::Identity,
    },
};

/// How long `--clean` waits for keepers to end their work, and then for what is left to die.
const CLEAN_PATIENCE: Duration = Duration::from_secs(10);

/// A keeper that exists or once did.
pub struct Found {
    pub contents: Option<Contents>,
    pub alive: Option<Identity>,
    pub remains: Remains,
}

pub fn boot_id() -> Result<String, KeeperError> {
    clock::boot_id().map_err(KeeperError::io("read the boot id"))
}

/// `/proc` is searched if `search` is set, or if a journal or a cgroup can't be accounted for.
pub fn survey(settings: &Settings, home: &Home, search: bool) -> Result<BTreeMap<KeeperId, Found>, KeeperError> {
    let boot = boot_id()?;
    let listed = match fs::read_dir(home.journals()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        listed => Some(listed.map_err(KeeperError::io(format!("read {}", home.journals().display())))?),
    };
    let ids: BTreeSet<_> =
        listed.into_iter().flatten().filter_map(|entry| Journal::owner(&entry.ok()?.path())).collect();
    let (mut found, mut unexplained) = (BTreeMap::new(), BTreeMap::new());
    for id in ids {
        let path = home.journal(id);
        match journal::read(&path) {
            Ok(contents) if contents.header.keeper == id => {
                let here = contents.header.boot == boot && contents.header.home == home.name();
                let alive = Some(contents.header.identity).filter(|identity| here && identity.is_alive());
                let remains = Remains::recorded(&contents, home, &boot);
                found.insert(id, Found { contents: Some(contents), alive, remains });
            }
            Ok(_) | Err(Unreadable::Gone) => _ = unexplained.insert(id, Site::Polling),
            Err(Unreadable::LaterVersion) => return Err(KeeperError::LaterVersion(path)),
            Err(Unreadable::Io(error)) => return Err(KeeperError::io(format!("read {}", path.display()))(error)),
        }
    }
    for site in isolation::existing_sites(settings, home.name()) {
        let groups = site.cgroups().map(|cgroups| cgroups.groups()).unwrap_or_default();
        let orphans = groups.iter().filter_map(|name| KeeperId::parse(name)).filter(|id| !found.contains_key(id));
        unexplained.extend(orphans.map(|id| (id, site.clone())));
    }
    if search || !unexplained.is_empty() {
        // After the listing: a keeper takes its label before it makes anything.
        let census = Census::take(home);
        for &id in census.keepers.keys().chain(census.reapers.keys()).filter(|id| !found.contains_key(id)) {
            unexplained.entry(id).or_insert(Site::Polling);
        }
        for (id, site) in unexplained {
            let alive = census.keepers.get(&id).copied();
            found.insert(id, Found { contents: None, alive, remains: Remains::unknown(id, site) });
        }
    }
    Ok(found)
}

pub fn choose(settings: &Settings, home: &Home, intent: Intent) -> Result<Choice, KeeperError> {
    isolation::choose(settings, home.name(), intent)
        .map_err(|(wanted, why)| KeeperError::Unusable(wanted, why.to_string()))
}

/// The back end that a daemon started from here would choose, what it enforces, and why better ones
/// can't be used. It changes nothing.
pub fn isolation(settings: &Settings) -> Result<(Isolation, Enforcement, Vec<String>), KeeperError> {
    let choice = choose(settings, &Home::new(&settings.state_dir), Intent::Look)?;
    Ok((choice.isolation, choice.enforcement, choice.passed_over))
}

/// Lists the processes and cgroups of a state directory whose daemon is down, and with `clean` ends
/// them. Journals stay, so that the next daemon can say what became of each run.
pub fn leaks(settings: &Settings, clean: bool) -> Result<Vec<Leak>, KeeperError> {
    let home = Home::new(&settings.state_dir);
    let found = survey(settings, &home, true)?;
    let mut remains: Vec<_> = found.values().map(|found| found.remains.clone()).collect();
    trace(&home, &mut remains);
    let describe = |(found, remains): (&Found, &Remains)| Leak {
        allocation: found.contents.iter().flat_map(|it| it.runs.values()).map(|run| run.allocation).next_back(),
        keeper: found.alive.map(|identity| identity.pid),
        processes: remains.processes(),
        cgroups: remains.cgroups(),
    };
    let is_left = |leak: &Leak| leak.keeper.is_some() || !leak.processes.is_empty() || !leak.cgroups.is_empty();
    let leaks = found.values().zip(&remains).map(describe).filter(is_left).collect();
    if clean {
        dismiss(found.values().filter_map(|found| found.alive).collect());
        if let Some(stuck) = sweep(&home, remains, CLEAN_PATIENCE).first() {
            let (processes, cgroups) = (stuck.processes(), stuck.cgroups());
            return Err(KeeperError::Refused(format!(
                "could not end the processes {processes:?} or remove {cgroups:?}"
            )));
        }
        let recorded = found.into_values().map(|found| found.remains.site);
        for site in recorded.chain(isolation::existing_sites(settings, home.name())) {
            site.cgroups().inspect(|cgroups| cgroups.remove_root());
        }
    }
    Ok(leaks)
}

/// Has keepers end their own work, so that its exits are recorded. Those that don't are killed.
fn dismiss(mut keepers: Vec<Identity>) {
    for signals in [[ABANDON, libc::SIGCONT], [libc::SIGKILL; 2]] {
        keepers.iter().for_each(|keeper| signals.into_iter().for_each(|signal| keeper.signal(signal)));
        let began = Instant::now();
        while !keepers.is_empty() && began.elapsed() < CLEAN_PATIENCE {
            thread::sleep(Duration::from_millis(5));
            keepers.retain(Identity::is_alive);
        }
    }
}
