//! The disk half of retention: the logs and work directories of finished work.
//!
//! Nothing is counted as work ends. Instead the directories are surveyed after something has happened, for a
//! small share of the time, and for a larger one once the disk has lost enough space for the limit to be near.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use crate::{
    actors::{Node, board::Standing},
    files::remove_tree,
    logs::{Archive, Roots},
    model::{AllocationId, Moment, Size, Timestamp, records::IdSet},
    platform::{clock, machine},
};

/// How many times its own length a survey is followed by rest: as a rule, and when the limit may be near.
const REST: u32 = 200;
const PRESSED_REST: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(600);
/// Once over the limit, this part of it is freed as well, so that the next survey is not due at once.
const SLACK: u64 = 10;

#[derive(Default)]
pub struct Disk {
    /// Allocations whose records were dropped since the last survey.
    pub expired: IdSet,
    last: Option<Survey>,
}

struct Survey {
    ended: Moment,
    took: Duration,
    /// The node's last event before it began.
    event: u64,
    /// With less free disk than this, finished work may be over the limit.
    pressed_below: u64,
    /// When the first of the directories that have no record is old enough to go.
    next_stray: Option<Timestamp>,
}

/// What an allocation that is not live has left.
struct Remains {
    ended: Timestamp,
    id: AllocationId,
    bytes: u64,
}

impl Disk {
    /// Surveys if it is time to. It blocks.
    pub fn tend(&mut self, node: &Node) -> io::Result<()> {
        let event = node.board.lock().last_event();
        if self.last.as_ref().is_some_and(|last| !self.is_due(node, last, event)) {
            return Ok(());
        }
        let began = clock::moment();
        let (headroom, next_stray) = self.survey(node)?;
        let (ended, pressed_below) = (clock::moment(), free_disk(node).saturating_sub(headroom));
        self.last = Some(Survey { ended, took: ended.since(began), event, pressed_below, next_stray });
        self.expired = IdSet::default();
        Ok(())
    }

    fn is_due(&self, node: &Node, last: &Survey, event: u64) -> bool {
        let changed =
            event != last.event || !self.expired.is_empty() || last.next_stray.is_some_and(|at| at <= clock::wall());
        let rest = || if free_disk(node) < last.pressed_below { PRESSED_REST } else { REST };
        changed && clock::moment().since(last.ended) >= (last.took * rest()).min(LONGEST_REST)
    }

    /// Gives how far under the limit it leaves things, and when the next stray is due.
    fn survey(&self, node: &Node) -> io::Result<(u64, Option<Timestamp>)> {
        let (directories, mut lookup) = (Directories::list(node)?, node.board.lookup());
        let (mut kept, mut next_stray) = (Vec::new(), None);
        for &id in directories.0.keys() {
            let paths = || directories.of(node, id);
            let (ended, overdue) = match lookup.standing(id).map_err(io::Error::other)? {
                Standing::Live => continue,
                Standing::Ended(at) => (at, false),
                // After a crash or a lost store. Its files may be all that is left of it, so they get their time.
                Standing::Unknown => {
                    let modified = paths().filter_map(|path| path.symlink_metadata().ok()?.modified().ok()).max();
                    let modified = modified.unwrap_or(SystemTime::UNIX_EPOCH).min(SystemTime::now());
                    let due = Timestamp::from(modified + node.settings.retention.0);
                    let overdue = self.expired.contains(id.0) || due <= clock::wall();
                    next_stray = next_stray.into_iter().chain((!overdue).then_some(due)).min();
                    (modified.into(), overdue)
                }
            };
            if overdue && save_logs(node, id).is_ok() {
                remove(paths());
            } else {
                kept.push(Remains { ended, id, bytes: paths().map(size_of).sum() });
            }
        }

        let (most, mut total) =
            (node.settings.max_history_size.0, kept.iter().map(|remains| remains.bytes).sum::<u64>());
        if total > most {
            tracing::info!("finished work holds {}, over max_history_size: removing the oldest", Size(total).rounded());
            kept.sort_unstable_by_key(|remains| (remains.ended, remains.id));
            for Remains { id, bytes, .. } in kept {
                if total <= most - most / SLACK {
                    break;
                }
                // The limit holds even if the copy fails.
                _ = save_logs(node, id);
                // It may have been retried meanwhile.
                if node.board.lock().peek(id).is_none_or(|entry| entry.allocation.outcome().is_some()) {
                    remove(directories.of(node, id));
                }
                total -= bytes;
            }
        }
        Ok((most.saturating_sub(total), next_stray))
    }
}

/// Each allocation that has a directory, with the names of its containers' own work directories.
struct Directories(BTreeMap<AllocationId, Vec<PathBuf>>);

impl Directories {
    fn list(node: &Node) -> io::Result<Self> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for root in [node.layout.logs(), node.layout.work()] {
            let entries = match fs::read_dir(root) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                entries => entries?,
            };
            for entry in entries {
                let path = entry?.path();
                if let Some(id) = path.file_prefix().and_then(|prefix| prefix.to_str()?.parse().ok()) {
                    found.entry(id).or_default().extend(path.extension().is_some().then_some(path));
                }
            }
        }
        Ok(Self(found))
    }

    fn of(&self, node: &Node, id: AllocationId) -> impl Iterator<Item = PathBuf> {
        let own = self.0.get(&id).into_iter().flatten().cloned();
        [node.layout.allocation_logs(id), node.layout.allocation_work(id)].into_iter().chain(own)
    }
}

/// New work must not be given the directories, or the aggregated logs, of work that the store has forgotten.
pub fn highest_id_on_disk(node: &Node) -> u64 {
    let local = Directories::list(node).map(|directories| directories.0.into_keys());
    let logged = Roots::of(&node.settings).allocations(|_| true);
    let ids = local.into_iter().flatten().chain(logged.into_iter().flatten());
    // A workload may have made the directory, and a number near the top would leave no ids.
    ids.map(|id| id.0).filter(|id| *id < 1 << 53).max().unwrap_or(0)
}

/// Aggregation has usually done this already.
fn save_logs(node: &Node, id: AllocationId) -> io::Result<()> {
    let Some(archive) = Archive::open(&node.settings, &node.report.hostname)? else { return Ok(()) };
    archive.copy(id, node.board.lookup().label(id).map_err(io::Error::other)?)
}

fn remove(paths: impl Iterator<Item = PathBuf>) {
    for path in paths {
        if let Err(error) = remove_tree(&path) {
            tracing::warn!("could not remove {}: {error}", path.display());
        }
    }
}

/// The disk space that removing a tree would free. What can't be read counts for nothing.
fn size_of(tree: PathBuf) -> u64 {
    let (mut bytes, mut device, mut pending) = (0, None, vec![tree]);
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if *device.get_or_insert(metadata.dev()) != metadata.dev() {
            continue;
        }
        let shared_by = if metadata.is_dir() { 1 } else { metadata.nlink().max(1) };
        bytes += metadata.blocks() * 512 / shared_by;
        if metadata.is_dir() {
            pending.extend(entries(&path));
        }
    }
    bytes
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn free_disk(node: &Node) -> u64 {
    machine::free_disk(&node.layout.0).map_or(0, |size| size.0)
}
