//! Walking a tree, and telling whether it has changed without reading its contents.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Seek},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::Xxh3Default;

use super::{Cause, meter::Meter};
use crate::platform::directory::{self, Directory, FileStat, Kind};

/// Each level of a walk holds a descriptor.
const DEPTH: usize = 128;
pub const ENTRIES: u64 = 1_000_000;
const BLOCK_BYTES: u64 = 4_096;

/// The names, identities, modes, sizes and times of a file or a whole tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    digest: u64,
    /// The top's change time, in nanoseconds. It is kept apart since a rename moves it.
    top_changed: i128,
    /// The latest change time beneath the top.
    inner_changed: i128,
    /// Roughly what it takes on disk.
    pub bytes: u64,
}

impl Stamp {
    pub fn of(file: &File) -> Result<Self, Cause> {
        let top = directory::status(file)?;
        let mut stamp = Self { digest: 0, top_changed: changed(&top), inner_changed: 0, bytes: room(&top) };
        let mut hasher = Xxh3Default::new();
        absorb(&mut hasher, &top);
        if Kind::of(&top) == Kind::Directory {
            walk(&file.try_clone()?.into(), &mut |found| {
                hasher.update(found.path.as_os_str().as_encoded_bytes());
                hasher.update(&changed(found.status).to_le_bytes());
                absorb(&mut hasher, found.status);
                stamp.inner_changed = stamp.inner_changed.max(changed(found.status));
                stamp.bytes = stamp.bytes.saturating_add(room(found.status));
                Ok(())
            })?;
        }
        Ok(Self { digest: hasher.digest(), ..stamp })
    }

    /// Whether `name` is still exactly what this was taken of.
    pub fn matches(&self, parent: &Directory, name: &OsStr) -> bool {
        parent.read(name).is_ok_and(|file| Self::of(&file).is_ok_and(|now| now == *self))
    }

    /// The stamp of the same tree, just after it was renamed to `name`.
    pub fn moved(self, parent: &Directory, name: &OsStr) -> io::Result<Self> {
        Ok(Self { top_changed: changed(&parent.status(name)?), ..self })
    }

    /// Whether any change after `then` is sure to show. File times move in ticks, so one made
    /// soon after the last may not.
    pub fn is_settled(&self, then: SystemTime) -> bool {
        let latest = self.top_changed.max(self.inner_changed);
        let tick = if latest % 1_000_000_000 == 0 { Duration::from_secs(2) } else { Duration::from_millis(20) };
        then.duration_since(SystemTime::UNIX_EPOCH + tick).is_ok_and(|before| before.as_nanos() as i128 > latest)
    }
}

fn changed(status: &FileStat) -> i128 {
    i128::from(status.st_ctime) * 1_000_000_000 + i128::from(status.st_ctime_nsec)
}

fn room(status: &FileStat) -> u64 {
    status.st_size.unsigned_abs().max(1).next_multiple_of(BLOCK_BYTES)
}

fn absorb(hasher: &mut Xxh3Default, status: &FileStat) {
    let FileStat { st_dev, st_ino, st_mode, st_nlink, st_uid, st_gid, st_size, st_mtime, st_mtime_nsec, .. } = *status;
    let fields: [i128; 9] = [
        st_dev.into(),
        st_ino.into(),
        st_mode.into(),
        st_nlink.into(),
        st_uid.into(),
        st_gid.into(),
        st_size.into(),
        st_mtime.into(),
        st_mtime_nsec.into(),
    ];
    hasher.update(fields.map(i128::to_le_bytes).as_flattened());
}

/// Reads a whole file, and leaves it at its start.
pub fn verify(mut file: &File, expected: &str, meter: &mut Meter) -> Result<(), Cause> {
    if !file.metadata()?.is_file() {
        return Err(Cause::NotAFile);
    }
    let mut hasher = Sha256::new();
    meter.pump(&mut file, Cause::Io, |bytes| {
        hasher.update(bytes);
        Ok(())
    })?;
    file.rewind()?;
    let found = hex::encode(hasher.finalize());
    if found == expected { Ok(()) } else { Err(Cause::Checksum { expected: expected.into(), found }) }
}

pub struct Found<'a> {
    pub parent: &'a Directory,
    pub name: &'a OsStr,
    /// From the top of the walk.
    pub path: &'a Path,
    pub status: &'a FileStat,
}

type Visit<'a> = dyn FnMut(Found) -> Result<(), Cause> + 'a;

/// Visits all beneath `top` in order of name, each directory before what it holds.
pub fn walk(top: &Directory, visit: &mut Visit) -> Result<(), Cause> {
    descend(top, &mut PathBuf::new(), &mut 0, visit)
}

fn descend(parent: &Directory, path: &mut PathBuf, entries: &mut u64, visit: &mut Visit) -> Result<(), Cause> {
    if path.iter().count() > DEPTH {
        return Err(Cause::TooDeep(DEPTH));
    }
    let mut names = parent.names().map_err(|error| Cause::from(error).at(&path))?;
    *entries += names.len() as u64;
    if *entries > ENTRIES {
        return Err(Cause::TooManyEntries(ENTRIES));
    }
    names.sort_unstable();
    for name in &names {
        path.push(name);
        let mut step = || {
            let status = &parent.status(name)?;
            visit(Found { parent, name, path, status })?;
            Ok((Kind::of(status) == Kind::Directory).then(|| parent.enter(name)).transpose()?)
        };
        if let Some(inner) = step().map_err(|cause: Cause| cause.at(&path))? {
            descend(&inner, path, entries, visit)?;
        }
        path.pop();
    }
    Ok(())
}
