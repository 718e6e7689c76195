//! A cell made of cgroups. Making one costs more than a launch, so clean ones are used again.

use std::{fs::File, io, os::unix::fs::FileExt, process::ExitStatus};

use super::{
    Cell, Limits, Tree, TreeEnd, TreeState,
    cgroups::{Cgroups, at, value_of},
    priority,
};
use crate::platform::{
    process::{self, Family, Reaped},
    spawn::{Entry, Placement, Program, SpawnError, Spawner, Step},
};

/// A group is replaced if more than this, or a sixteenth of the new limit, is still charged to it:
/// what one allocation left in tmpfs must not count against the next.
const LEFTOVER_BYTES: u64 = 8 << 20;
/// A peak this close to a limit has reached it: the charge that failed may have been for many pages.
const NEAR_BYTES: u64 = 1 << 20;
/// Empty leaves kept for the next trees.
const SPARE_LEAVES: usize = 2;

pub(super) struct CgroupCell<'a> {
    cgroups: &'a dyn Cgroups,
    name: String,
    max_processes: u64,
    spawner: Spawner,
    group: Option<Group>,
    limits: Limits,
    spare: Vec<Leaf>,
    trees: Vec<Occupied>,
    leaves_made: u64,
    /// As of the last `collect`. It proves every tree gone without a look at any cgroup.
    childless: bool,
}

struct Group {
    charge: File,
    memory_bytes: u64,
    cpu: Option<Limits>,
}

struct Leaf {
    key: u64,
    name: String,
    entry: Entry,
    events: File,
    /// Its own limit and the file of its charge, once it has had one.
    limit: Option<(u64, File)>,
}

struct Occupied {
    leaf: Leaf,
    pid: u32,
    status: Option<ExitStatus>,
    /// It was killed or frozen, so its leaf is not used again.
    disturbed: bool,
}

fn reread<T>(file: &File, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let mut buffer = [0; 256];
    let length = file.read_at(&mut buffer, 0).ok()?;
    parse(str::from_utf8(&buffer[..length]).ok()?)
}

/// Whether so little is still charged to a cgroup that it can take a new tenant with this limit.
fn is_clean(charge: &File, limit: u64) -> bool {
    let most = if limit == 0 { LEFTOVER_BYTES } else { LEFTOVER_BYTES.min(limit / 16) };
    reread(charge, |text| text.trim().parse().ok()).is_some_and(|charged: u64| charged <= most)
}

impl Leaf {
    fn memory_bytes(&self) -> u64 {
        self.limit.as_ref().map_or(0, |(bytes, _)| *bytes)
    }
}

impl<'a> CgroupCell<'a> {
    pub(super) fn new(cgroups: &'a dyn Cgroups, name: String, max_processes: u64) -> io::Result<Self> {
        Ok(Self {
            cgroups,
            name,
            max_processes,
            spawner: Spawner::new()?,
            group: None,
            limits: Limits::default(),
            spare: Vec::new(),
            trees: Vec::new(),
            leaves_made: 0,
            childless: true,
        })
    }

    fn open(&self, name: &str, file: &str) -> io::Result<File> {
        let path = self.cgroups.roots()[0].join(name).join(file);
        at(&path, File::open(&path))
    }

    fn create_group(&self) -> io::Result<Group> {
        let create = || self.cgroups.create_group(&self.name, self.max_processes);
        // The last keeper of an earlier daemon removes the root as it leaves.
        let with_root = |_| self.cgroups.create_root().and_then(|()| create());
        create().or_else(with_root).or_else(with_root)?;
        Ok(Group { charge: self.open(&self.name, self.cgroups.charge_file())?, memory_bytes: 0, cpu: None })
    }

    fn create_leaf(&mut self) -> io::Result<Leaf> {
        self.leaves_made += 1;
        let name = format!("{}/{}", self.name, self.leaves_made);
        let entry = self.cgroups.create_leaf(&self.name, &name)?;
        let events = self.open(&name, self.cgroups.events_file())?;
        Ok(Leaf { key: self.leaves_made, entry, events, name, limit: None })
    }

    /// An empty leaf with this limit of its own, or none for zero.
    fn take_leaf(&mut self, memory_bytes: u64) -> io::Result<Leaf> {
        if let Some(leaf) = self.spare.pop() {
            if leaf.memory_bytes() == memory_bytes && leaf.limit.iter().all(|(bytes, file)| is_clean(file, *bytes)) {
                return Ok(leaf);
            }
            self.cgroups.remove(&leaf.name);
        }
        let mut leaf = self.create_leaf()?;
        if memory_bytes > 0 {
            let limited = self.cgroups.limit_memory(&leaf.name, 0, memory_bytes);
            let charge = limited.and_then(|()| self.open(&leaf.name, self.cgroups.charge_file()));
            leaf.limit = Some((memory_bytes, charge.inspect_err(|_| _ = self.cgroups.remove(&leaf.name))?));
        }
        Ok(leaf)
    }

    fn spawn_once(&mut self, program: &Program) -> Result<Tree, SpawnError> {
        let leaf = self.take_leaf(program.memory_bytes).map_err(|error| Step::Cgroup.failed(error))?;
        let idle = self.limits.idle && !self.cgroups.has_cpu_controller();
        let placement = Placement { entry: &leaf.entry, oom_score: priority::oom_score(self.limits), idle };
        let pid = self.spawner.spawn(program, &placement).inspect_err(|_| _ = self.cgroups.remove(&leaf.name))?;
        let tree = Tree { pid, key: leaf.key };
        self.trees.push(Occupied { leaf, pid, status: None, disturbed: false });
        self.childless = false;
        Ok(tree)
    }

    fn peak_bytes(&self, leaf: &Leaf) -> Option<u64> {
        let file = self.open(&leaf.name, self.cgroups.peak_file()).ok()?;
        reread(&file, |text| text.trim().parse().ok())
    }

    fn index(&self, tree: Tree) -> usize {
        self.trees.iter().position(|each| each.leaf.key == tree.key).expect("a tree is not used after `finish`")
    }

    fn disturb(&mut self, tree: Tree) -> &str {
        let index = self.index(tree);
        self.trees[index].disturbed = true;
        &self.trees[index].leaf.name
    }

    /// Processes that left their cgroup. They can be told from another tree's only if there is no other.
    fn escaped(&self) -> Vec<u32> {
        let all = (self.trees.len() == 1).then(|| Family::read().descendants(std::process::id()));
        all.iter().flatten().map(|stat| stat.pid).collect()
    }
}

impl Cell for CgroupCell<'_> {
    fn renew(&mut self, limits: Limits) -> io::Result<()> {
        if self.trees.is_empty()
            && self.group.as_ref().is_some_and(|group| !is_clean(&group.charge, limits.memory_bytes))
        {
            self.remove();
        }
        self.limit(limits)?;
        if self.spare.is_empty() {
            let leaf = self.create_leaf()?;
            self.spare.push(leaf);
        }
        Ok(())
    }

    fn limit(&mut self, limits: Limits) -> io::Result<()> {
        let group = match self.group.take() {
            Some(group) => group,
            None => self.create_group()?,
        };
        let group = self.group.insert(group);
        if group.memory_bytes != limits.memory_bytes {
            self.cgroups.limit_memory(&self.name, group.memory_bytes, limits.memory_bytes)?;
            group.memory_bytes = limits.memory_bytes;
        }
        if group.cpu != Some(limits) {
            self.cgroups.limit_cpu(&self.name, group.cpu, limits)?;
            group.cpu = Some(limits);
        }
        if !self.trees.is_empty() {
            let by_policy = !self.cgroups.has_cpu_controller();
            priority::change(&self.spawner, self.limits, limits, by_policy, || self.cgroups.members(&self.name));
        }
        self.limits = limits;
        Ok(())
    }

    fn memory_bytes(&mut self) -> u64 {
        self.cgroups.memory(&self.name).map_or(0, |memory| memory.held_bytes)
    }

    fn spawn(&mut self, program: &Program) -> Result<Tree, SpawnError> {
        match self.spawn_once(program) {
            // Earlier work may have changed or removed the cgroups that it ran in.
            Err(SpawnError { step: Step::Cgroup, .. }) => {
                if self.trees.is_empty() {
                    self.remove();
                    self.limit(self.limits).map_err(|error| Step::Cgroup.failed(error))?;
                }
                self.spawn_once(program)
            }
            result => result,
        }
    }

    fn collect(&mut self) {
        self.childless = loop {
            match process::reap(None, false) {
                Reaped::Child(pid, status) => {
                    let main = self.trees.iter_mut().find(|tree| tree.pid == pid && tree.status.is_none());
                    main.into_iter().for_each(|tree| tree.status = Some(status));
                }
                other => break other == Reaped::Childless,
            }
        };
    }

    fn state(&mut self, tree: Tree) -> TreeState {
        let occupied = &self.trees[self.index(tree)];
        if occupied.status.is_none() {
            TreeState::Running
        } else if self.childless || (self.trees.len() > 1 && self.cgroups.members(&occupied.leaf.name).is_empty()) {
            TreeState::Gone
        } else {
            TreeState::Lingering
        }
    }

    fn members(&self, tree: Tree) -> Vec<u32> {
        let listed = self.cgroups.members(&self.trees[self.index(tree)].leaf.name);
        if listed.is_empty() { self.escaped() } else { listed }
    }

    fn kill(&mut self, tree: Tree) {
        let cgroups = self.cgroups;
        let name = self.disturb(tree);
        if cgroups.members(name).is_empty() {
            process::signal_listed(|| self.escaped(), &[libc::SIGKILL]);
        } else {
            cgroups.kill(name);
        }
        if self.trees[self.index(tree)].status.is_none() {
            process::signal_unreaped(tree.pid, libc::SIGKILL);
        }
    }

    fn freeze(&mut self, tree: Tree, frozen: bool) {
        let cgroups = self.cgroups;
        _ = cgroups.freeze(self.disturb(tree), frozen);
    }

    fn finish(&mut self, tree: Tree) -> TreeEnd {
        let Occupied { leaf, status, disturbed, .. } = self.trees.swap_remove(self.index(tree));
        let kills = reread(&leaf.events, |text| Some(value_of(text, "oom_kill")));
        let (own, out_of_memory) = (leaf.memory_bytes(), kills.is_some_and(|kills| kills > 0));
        let peak = out_of_memory.then(|| self.peak_bytes(&leaf)).flatten();
        let own_limit_hit =
            (out_of_memory && own > 0 && peak.is_none_or(|peak| peak + NEAR_BYTES >= own)).then_some(own);
        // A leaf remembers earlier tenants, which may have had a higher limit.
        let limit = self.limits.memory_bytes;
        let peak_bytes = peak.map(|peak| if limit == 0 { peak } else { peak.min(limit) });
        if kills == Some(0) && !disturbed && self.spare.len() < SPARE_LEAVES {
            self.spare.push(leaf);
        } else {
            self.cgroups.remove(&leaf.name);
        }
        TreeEnd { status, out_of_memory, peak_bytes, own_limit_hit }
    }

    fn remove(&mut self) {
        self.spare.clear();
        self.group = None;
        self.cgroups.remove(&self.name);
    }
}
