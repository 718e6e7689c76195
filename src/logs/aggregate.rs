//! Copies of logs that outlast rotation, retention and the records of the work.
//!
//! ```text
//! AGGREGATE_DIR/NODE/ALLOCATION/.label.v1   whose it was
//! AGGREGATE_DIR/NODE/ALLOCATION/CONTAINER/  segments, as in the node's own log directory
//! ```

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    os::unix::fs::{DirBuilderExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{
    Directory, Roots,
    directory::if_usable,
    format::{MOST_SEGMENT_BYTES, Segment},
    reader::container_path,
};
use crate::model::{AllocationId, ApplicationId, ContainerId, Layout, Settings};

/// No container has this name.
const LABEL: &str = ".label.v1";
/// In the state directory. Its target is the name of the node's part: a link is made whole or not at all.
const NAME_LINK: &str = "aggregate-name";
const MOST_LABEL_BYTES: u64 = 1 << 10;

/// Adds to the container directory `to` what it lacks of `from`, and removes nothing.
/// It passes over segments that were last written before `cutoff`, whose copies may have expired.
pub fn aggregate(from: &Path, to: &Path, cutoff: SystemTime) -> io::Result<()> {
    let Some(source) = if_usable(Directory::of_container(from))? else { return Ok(()) };
    let (target, _) = Directory::make_for_container(to)?;
    for segment in if_usable(Segment::list(&source))?.unwrap_or_default() {
        if is_older(&source, &segment, cutoff)? {
            continue;
        }
        // Marks are written before their bytes, so in this order every byte copied has its time.
        for name in [segment.data_name(), segment.index_name()] {
            extend_copy(&source, &target, &name)?;
        }
    }
    Ok(())
}

/// True also of a segment that is gone or is no plain file.
fn is_older(directory: &Directory, segment: &Segment, cutoff: SystemTime) -> io::Result<bool> {
    let seconds = cutoff.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
    Ok(if_usable(directory.stat(segment.data_name()))?.is_none_or(|stat| stat.st_mtime < seconds))
}

fn open_copy(directory: &Directory, name: &str) -> io::Result<File> {
    match directory.create(name) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => directory.open_to_write(name),
        created => created,
    }
}

fn extend_copy(source: &Directory, target: &Directory, name: &str) -> io::Result<()> {
    let Some(mut original) = if_usable(source.open(name))? else { return Ok(()) };
    let mut copy = open_copy(target, name)?;
    let (length, copied) = (original.metadata()?.len().min(MOST_SEGMENT_BYTES), copy.seek(SeekFrom::End(0))?);
    original.seek(SeekFrom::Start(copied))?;
    io::copy(&mut original.take(length.saturating_sub(copied)), &mut copy).map(drop)
}

/// What it takes to serve an allocation's logs once its record is gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub uid: u32,
    pub application: ApplicationId,
}

/// One node's part of the aggregate directory.
#[derive(Debug, Clone)]
pub struct Archive {
    root: PathBuf,
    /// The node's own log directory.
    logs: PathBuf,
    retention: Duration,
}

impl Archive {
    /// `None` if logs are not aggregated, or none has been yet.
    pub fn find(settings: &Settings) -> Option<Self> {
        let (directory, layout) = (settings.aggregate_dir.as_ref()?, Layout(settings.state_dir.clone()));
        let name = fs::read_link(layout.0.join(NAME_LINK)).ok()?;
        Some(Self {
            root: directory.join(name.file_name()?),
            logs: layout.logs(),
            retention: settings.aggregate_retention.0,
        })
    }

    /// Like [`Self::find`], but names the node's part if it has no name yet. Ids repeat between nodes,
    /// and on a node whose state was deleted, so each state directory draws a name of its own.
    pub fn open(settings: &Settings, hostname: &str) -> io::Result<Option<Self>> {
        if settings.aggregate_dir.is_some() && Self::find(settings).is_none() {
            let name = format!("{}-{:08x}", hostname.replace('/', "_"), getrandom::u32().map_err(io::Error::other)?);
            let linked = symlink(name, settings.state_dir.join(NAME_LINK));
            return Self::find(settings).map_or(linked.map(|()| None), |archive| Ok(Some(archive)));
        }
        Ok(Self::find(settings))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Brings the copy of an allocation's logs up to date. With no `label`, it keeps any that it has.
    pub fn copy(&self, allocation: AllocationId, label: Option<Label>) -> io::Result<()> {
        let names = Roots::at(self.logs.clone()).containers(allocation)?;
        if let Some(label) = label
            && !names.is_empty()
            && self.label(allocation)? != Some(label)
        {
            DirBuilder::new().recursive(true).mode(0o700).create(self.root.join(allocation.to_string()))?;
            open_copy(&self.directory(allocation)?, LABEL)?.write_all(&serde_json::to_vec(&label)?)?;
        }
        let cutoff = SystemTime::now() - self.retention;
        let mut containers = names.into_iter().map(|name| ContainerId { allocation, name });
        containers
            .try_for_each(|id| aggregate(&container_path(&self.logs, &id), &container_path(&self.root, &id), cutoff))
    }

    pub fn label(&self, allocation: AllocationId) -> io::Result<Option<Label>> {
        let Some(file) = if_usable(self.directory(allocation).and_then(|directory| directory.open(LABEL)))? else {
            return Ok(None);
        };
        Ok(serde_json::from_reader(io::BufReader::new(file.take(MOST_LABEL_BYTES))).ok())
    }

    /// The allocations of an application. It reads the label of every allocation.
    pub fn members(&self, application: ApplicationId) -> io::Result<BTreeSet<AllocationId>> {
        let mut members = BTreeSet::new();
        for id in Roots::at(self.root.clone()).allocations(|_| true)? {
            members.extend(self.label(id)?.filter(|label| label.application == application).map(|_| id));
        }
        Ok(members)
    }

    /// Removes each segment that has outlived the retention by `now`, and the directories that this empties.
    pub fn expire(&self, now: SystemTime) -> io::Result<()> {
        let cutoff = now - self.retention;
        let roots = Roots::at(self.root.clone());
        for allocation in roots.allocations(|_| true)? {
            let Some(parent) = if_usable(self.directory(allocation))? else { continue };
            let mut kept = false;
            for name in roots.containers(allocation)? {
                let Some(directory) = if_usable(parent.child(name.as_str()))? else { continue };
                for segment in Segment::list(&directory)? {
                    if is_older(&directory, &segment, cutoff)? {
                        segment.remove(&directory);
                    }
                }
                kept |= parent.remove_if_empty(name.as_str()).is_err();
            }
            if !kept {
                if_usable(parent.remove(LABEL))?;
                // Whatever else someone put there stays.
                let _ = fs::remove_dir(self.root.join(allocation.to_string()));
            }
        }
        Ok(())
    }

    fn directory(&self, allocation: AllocationId) -> io::Result<Directory> {
        Directory::beneath(&self.root, allocation.to_string().as_ref())
    }
}
