//! Copies of logs that outlast rotation, retention and the records of the work.
//!
//! ```text
//! AGGREGATE_DIR/NODE/ALLOCATION/.label.v1   whose it was
//! AGGREGATE_DIR/NODE/ALLOCATION/CONTAINER/  segments, as in the node's own log directory
//! ```

use std::{
    fs::{self, DirBuilder},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    os::unix::fs::DirBuilderExt,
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
use crate::model::{AllocationId, ApplicationId, ContainerId};

/// No container has this name.
const LABEL: &str = ".label.v1";
const MOST_LABEL_BYTES: u64 = 1 << 10;

/// Adds to the container directory `to` what it lacks of `from`, and removes nothing.
pub fn aggregate(from: &Path, to: &Path) -> io::Result<()> {
    let Some(source) = if_usable(Directory::of_container(from))? else { return Ok(()) };
    let (target, _) = Directory::make_for_container(to)?;
    for segment in Segment::list(&source)? {
        // Marks are written before their bytes, so in this order every byte copied has its time.
        for name in [segment.data_name(), segment.index_name()] {
            extend_copy(&source, &target, &name)?;
        }
    }
    Ok(())
}

fn extend_copy(source: &Directory, target: &Directory, name: &str) -> io::Result<()> {
    let Some(mut original) = if_usable(source.open(name))? else { return Ok(()) };
    let mut copy = match target.create(name) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => target.open_to_write(name)?,
        created => created?,
    };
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
pub struct Archive(PathBuf);

impl Archive {
    /// Ids repeat between nodes, and on a node whose state was deleted. So each state directory
    /// draws a name for its part, and keeps it in `name_file`.
    pub fn new(aggregate_dir: &Path, name_file: &Path, hostname: &str) -> io::Result<Self> {
        let name = match fs::read_link(name_file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let name =
                    format!("{}-{:08x}", hostname.replace('/', "_"), getrandom::u32().map_err(io::Error::other)?);
                // A link is made whole or not at all.
                std::os::unix::fs::symlink(&name, name_file)?;
                name.into()
            }
            name => name?,
        };
        Ok(Self(aggregate_dir.join(name.file_name().ok_or(ErrorKind::InvalidData)?)))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// Brings the copy of an allocation's logs up to date. `logs` is the node's own log directory.
    pub fn copy(&self, logs: &Path, allocation: AllocationId, label: Label) -> io::Result<()> {
        let names = Roots(vec![logs.into()]).containers(allocation)?;
        if !names.is_empty() && self.label(allocation)? != Some(label) {
            DirBuilder::new().recursive(true).mode(0o700).create(self.0.join(allocation.to_string()))?;
            let directory = self.directory(allocation)?;
            if_usable(directory.remove(LABEL))?;
            directory.create(LABEL)?.write_all(&serde_json::to_vec(&label)?)?;
        }
        let mut containers = names.into_iter().map(|name| ContainerId { allocation, name });
        containers.try_for_each(|id| aggregate(&container_path(logs, &id), &container_path(&self.0, &id)))
    }

    pub fn label(&self, allocation: AllocationId) -> io::Result<Option<Label>> {
        let Some(file) = if_usable(self.directory(allocation).and_then(|directory| directory.open(LABEL)))? else {
            return Ok(None);
        };
        Ok(serde_json::from_reader(io::BufReader::new(file.take(MOST_LABEL_BYTES))).ok())
    }

    /// Removes each segment that was last added to before `cutoff`, and the directories that this empties.
    pub fn expire(&self, cutoff: SystemTime) -> io::Result<()> {
        let roots = Roots(vec![self.0.clone()]);
        for allocation in roots.allocations(|_| true)? {
            let Some(parent) = if_usable(self.directory(allocation))? else { continue };
            let mut kept = false;
            for name in roots.containers(allocation)? {
                let Some(directory) = if_usable(parent.child(name.as_str()))? else { continue };
                for segment in Segment::list(&directory)? {
                    let modified =
                        if_usable(directory.stat(segment.data_name()))?.map_or(0, |stat| stat.st_mtime.max(0));
                    if SystemTime::UNIX_EPOCH + Duration::from_secs(modified as u64 + 1) <= cutoff {
                        segment.remove(&directory);
                    }
                }
                kept |= parent.remove_if_empty(name.as_str()).is_err();
            }
            if !kept {
                if_usable(parent.remove(LABEL))?;
                // Whatever else someone put there stays.
                let _ = fs::remove_dir(self.0.join(allocation.to_string()));
            }
        }
        Ok(())
    }

    fn directory(&self, allocation: AllocationId) -> io::Result<Directory> {
        Directory::beneath(&self.0, allocation.to_string().as_ref())
    }
}
