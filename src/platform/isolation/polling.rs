//! A cell without cgroups: trees are followed through `/proc`, and memory is enforced by looking.

use std::{fs, io, process::ExitStatus, time::Duration};

use super::{Cell, Limits, Memory, Tree, TreeEnd, TreeState, cgroups::value_of, priority, reaper::Reaper};
use crate::platform::{
    process::{self, Family, Reaped, Stat},
    spawn::{Entry, Placement, Program, SpawnError, Spawner, Step},
};

/// The time between looks at work that is active and close to its limit.
const QUICKEST: Duration = Duration::from_millis(10);
/// The same for active work far from its limit, and for work that sleeps.
const SLOWEST_ACTIVE: Duration = Duration::from_millis(200);
const SLOWEST: Duration = Duration::from_secs(1);
/// About as fast as a process can touch new pages.
const GROWTH_BYTES_PER_SECOND: f64 = 2e9;
/// With more new pids than this since the last look, all of `/proc` is read instead of just them.
const NEW_PIDS: u32 = 1_000;

pub(super) struct PollingCell {
    spawner: Spawner,
    limits: Limits,
    trees: Vec<Followed>,
    trees_made: u64,
    childless: bool,
    /// The machine's newest pid at the last two looks. A process shows in `/proc` a little after
    /// it gets its pid, so each pid is tried twice.
    newest_pids: [u32; 2],
    interval: Duration,
}

struct Followed {
    key: u64,
    reaper: Reaper,
    reaper_exited: bool,
    status: Option<ExitStatus>,
    /// Its own limit, or zero.
    memory_bytes: u64,
    /// What it held when it was killed for memory.
    fatal_bytes: Option<u64>,
    over_own_limit: bool,
    /// As of the last look.
    seen: Vec<Stat>,
}

impl PollingCell {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            spawner: Spawner::new()?,
            limits: Limits::default(),
            trees: Vec::new(),
            trees_made: 0,
            childless: true,
            newest_pids: [0; 2],
            interval: QUICKEST,
        })
    }

    fn index(&self, tree: Tree) -> usize {
        self.trees.iter().position(|each| each.key == tree.key).expect("a tree is not used after `finish`")
    }

    fn members_of(&self, tree: &Followed) -> Vec<u32> {
        if !tree.reaper_exited {
            return process::descendants(tree.reaper.pid);
        }
        // What a killed reaper leaves comes to us.
        let family = Family::read();
        let is_reaper = |pid| self.trees.iter().any(|tree| tree.reaper.pid == pid && !tree.reaper_exited);
        let orphans = family.children(std::process::id()).iter().filter(|child| !is_reaper(child.pid));
        orphans.flat_map(|&orphan| [orphan].into_iter().chain(family.descendants(orphan.pid))).map(|s| s.pid).collect()
    }

    fn signal(&self, index: usize, signal: i32) {
        process::signal_listed(|| self.members_of(&self.trees[index]), &[signal]);
    }

    /// Brings `seen` up to date, and says whether anything has run or grown. The cost follows the
    /// size of the trees and the machine's rate of forks, not its number of processes.
    fn look(&mut self) -> bool {
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let newest: u32 = load.split_ascii_whitespace().last().and_then(|pid| pid.parse().ok()).unwrap_or(0);
        let since = self.newest_pids[0];
        self.newest_pids = [self.newest_pids[1], newest];
        let few = newest != 0 && newest.checked_sub(since).is_some_and(|count| count <= NEW_PIDS);
        let family = (!few).then(Family::read);
        let born: Vec<Stat> = if few { (since + 1..=newest).filter_map(Stat::of).collect() } else { Vec::new() };
        let mut active = false;
        for tree in &mut self.trees {
            let again = |old: &Stat| Stat::of(old.pid).filter(|new| old.identity().matches(new));
            let mut seen = match &family {
                Some(family) => family.descendants(tree.reaper.pid),
                None => tree.seen.iter().filter_map(again).collect(),
            };
            for stat in &born {
                let has = |pid| seen.iter().any(|member| member.pid == pid);
                if (stat.parent == tree.reaper.pid || has(stat.parent)) && !has(stat.pid) {
                    seen.push(*stat);
                }
            }
            active |= seen != tree.seen;
            tree.seen = seen;
        }
        active
    }
}

/// Until it calls `exec`, the child of a `vfork` shows all of its parent's memory as its own.
fn held_bytes(tree: &Followed) -> u64 {
    tree.seen.iter().filter(|stat| !process::share_memory(stat.pid, stat.parent)).map(|stat| held_share(stat.pid)).sum()
}

/// Condemns the largest of these trees if they hold more than `limit` together, and gives the room that is left.
fn judge(trees: &mut [&mut Followed], limit: u64) -> u64 {
    if limit == 0 {
        return u64::MAX;
    }
    // Resident size is cheap to read, and never less than what is held.
    let mut used: u64 = trees.iter().flat_map(|tree| &tree.seen).map(|stat| stat.resident_bytes).sum();
    if used > limit {
        let held: Vec<u64> = trees.iter().map(|tree| held_bytes(tree)).collect();
        used = held.iter().sum();
        if let Some((largest, held)) = trees.iter_mut().zip(held).max_by_key(|(_, held)| *held).filter(|_| used > limit)
        {
            largest.fatal_bytes = Some(held);
        }
    }
    limit.saturating_sub(used)
}

/// A process's resident memory. Pages that it shares with others count in full.
pub fn resident_memory(pid: u32) -> Memory {
    let [anonymous, shared, files] = sizes(pid, "status", ["RssAnon:", "RssShmem:", "RssFile:"]).unwrap_or_default();
    Memory { held_bytes: anonymous + shared, cache_bytes: files }
}

/// Its fair share of what can't be dropped, so that a fork counts once. This walks its page tables.
fn held_share(pid: u32) -> u64 {
    match sizes(pid, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"]) {
        Some([anonymous, shared]) => anonymous + shared,
        None => resident_memory(pid).held_bytes,
    }
}

fn sizes<const N: usize>(pid: u32, file: &str, keys: [&str; N]) -> Option<[u64; N]> {
    let text = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).replace('\t', " ");
    Some(keys.map(|key| value_of(&text, key) << 10))
}

impl Cell for PollingCell {
    fn renew(&mut self, limits: Limits) -> io::Result<()> {
        self.limit(limits)
    }

    fn limit(&mut self, limits: Limits) -> io::Result<()> {
        if !self.trees.is_empty() {
            priority::change(&self.spawner, self.limits, limits, true, || {
                self.trees.iter().flat_map(|tree| self.members_of(tree)).collect()
            });
        }
        self.limits = limits;
        Ok(())
    }

    fn memory_bytes(&mut self) -> u64 {
        self.newest_pids[0] = u32::MAX;
        self.look();
        self.trees.iter().map(held_bytes).sum()
    }

    fn spawn(&mut self, program: &Program) -> Result<Tree, SpawnError> {
        let (idle, oom_score) = (self.limits.idle, priority::oom_score(self.limits));
        let spawned = Reaper::spawn(program, &Placement { entry: &Entry::None, oom_score, idle });
        // What a dead reaper left can be told from another tree only if there is no other.
        if matches!(spawned, Err(SpawnError { step: Step::Unknown, .. })) && self.trees.is_empty() {
            let left = || Family::read().descendants(std::process::id()).iter().map(|stat| stat.pid).collect();
            process::signal_listed(left, &[libc::SIGKILL]);
        }
        let (reaper, pid) = spawned?;
        if idle {
            priority::set_session_idle(pid, true);
        }
        if self.trees.is_empty() {
            self.newest_pids = [reaper.pid; 2];
        }
        (self.trees_made, self.childless, self.interval) = (self.trees_made + 1, false, QUICKEST);
        let key = self.trees_made;
        self.trees.push(Followed {
            key,
            reaper,
            reaper_exited: false,
            status: None,
            memory_bytes: program.memory_bytes,
            fatal_bytes: None,
            over_own_limit: false,
            seen: vec![],
        });
        Ok(Tree { pid, key })
    }

    fn collect(&mut self) {
        self.childless = loop {
            match process::reap(None, false) {
                Reaped::Child(pid, status) => {
                    for tree in self.trees.iter_mut().filter(|tree| tree.reaper.pid == pid) {
                        tree.reaper_exited = true;
                        tree.reaper.finished |= status.success();
                    }
                }
                other => break other == Reaped::Childless,
            }
        };
        for tree in self.trees.iter_mut().filter(|tree| tree.status.is_none()) {
            tree.status = tree.reaper.take_status();
        }
    }

    fn state(&mut self, tree: Tree) -> TreeState {
        let followed = &self.trees[self.index(tree)];
        if followed.reaper_exited && (followed.reaper.finished || self.childless || self.members(tree).is_empty()) {
            TreeState::Gone
        } else if followed.reaper_exited || followed.status.is_some() {
            TreeState::Lingering
        } else {
            TreeState::Running
        }
    }

    fn members(&self, tree: Tree) -> Vec<u32> {
        self.members_of(&self.trees[self.index(tree)])
    }

    fn kill(&mut self, tree: Tree) {
        if self.state(tree) == TreeState::Running {
            process::signal_group(tree.pid, libc::SIGKILL);
        }
        let index = self.index(tree);
        self.signal(index, libc::SIGKILL);
        if !self.trees[index].reaper_exited {
            // Work may have stopped its parent.
            process::signal_unreaped(self.trees[index].reaper.pid, libc::SIGCONT);
        }
    }

    fn freeze(&mut self, tree: Tree, frozen: bool) {
        let signal = if frozen { libc::SIGSTOP } else { libc::SIGCONT };
        if self.state(tree) == TreeState::Running {
            process::signal_group(tree.pid, signal);
        }
        self.signal(self.index(tree), signal);
        if frozen {
            // For what was being forked outside the group.
            self.signal(self.index(tree), signal);
        }
    }

    fn finish(&mut self, tree: Tree) -> TreeEnd {
        let Followed { status, fatal_bytes, memory_bytes, over_own_limit, .. } =
            self.trees.swap_remove(self.index(tree));
        let own_limit_hit = over_own_limit.then_some(memory_bytes);
        TreeEnd { status, out_of_memory: fatal_bytes.is_some(), peak_bytes: fatal_bytes, own_limit_hit }
    }

    fn police(&mut self) -> Option<Duration> {
        let limit = self.limits.memory_bytes;
        if self.trees.iter().all(|tree| limit == 0 && tree.memory_bytes == 0) {
            return None;
        }
        if !self.look() {
            self.interval = (self.interval * 2).min(SLOWEST);
            return Some(self.interval);
        }
        let mut room = u64::MAX;
        for tree in self.trees.iter_mut().filter(|tree| tree.fatal_bytes.is_none()) {
            let own = tree.memory_bytes;
            room = room.min(judge(&mut [&mut *tree], own));
            tree.over_own_limit = tree.fatal_bytes.is_some();
        }
        // Dying takes time, and nobody else must pay for memory that is on its way back.
        let mut spared: Vec<_> = self.trees.iter_mut().filter(|tree| tree.fatal_bytes.is_none()).collect();
        room = room.min(judge(&mut spared, limit));
        // At every look, since what was forked just before the last is no longer counted.
        let condemned = self.trees.iter().filter(|tree| tree.fatal_bytes.is_some());
        condemned.flat_map(|tree| &tree.seen).for_each(|stat| stat.identity().signal(libc::SIGKILL));
        let to_fill = Duration::from_secs_f64(room as f64 / GROWTH_BYTES_PER_SECOND);
        self.interval = to_fill.clamp(QUICKEST, SLOWEST_ACTIVE);
        Some(self.interval)
    }
}
