//! The count of commits that is kept outside sled.
//!
//! It is written after each commit is on disk, and not synced. So it is never ahead of a sound store,
//! and only a power cut can leave it behind by more than one.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::FileExt,
    path::Path,
};

use nix::{sys::statvfs::fstatvfs, unistd::Uid};

use super::{StoreError, files, tally};

/// What sled may write for even the smallest commit, as it closes a segment and tidies others.
const LEAST_ROOM_BYTES: u64 = 1 << 20;
/// A record may be written again as its page splits.
const ROOM_PER_BYTE: u64 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Missing,
    Garbled,
    Sound { commits: u64, next_id: u64 },
}

pub struct Counter {
    file: File,
    commits: u64,
    next_id: u64,
    /// Root may use the blocks that a file system reserves.
    privileged: bool,
}

impl Counter {
    pub fn read(path: &Path) -> Result<Reading, StoreError> {
        match fs::read(path) {
            Ok(bytes) => Ok(tally::unseal(&bytes)?
                .map_or(Reading::Garbled, |[commits, next_id]| Reading::Sound { commits, next_id })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Reading::Missing),
            Err(error) => Err(error.into()),
        }
    }

    pub fn open(path: &Path, commits: u64, next_id: u64) -> Result<Self, StoreError> {
        if !matches!(Self::read(path)?, Reading::Sound { .. }) {
            files::replace(path, &tally::seal(&[commits, next_id]))?;
        }
        let file = File::options().write(true).open(path)?;
        let mut counter = Self { file, commits, next_id, privileged: Uid::effective().is_root() };
        counter.advance(commits, next_id)?;
        Ok(counter)
    }

    pub fn advance(&mut self, commits: u64, next_id: u64) -> Result<(), StoreError> {
        (self.commits, self.next_id) = (commits, next_id);
        Ok(self.file.write_all_at(&tally::seal(&[commits, next_id]), 0)?)
    }

    pub fn commits(&self) -> u64 {
        self.commits
    }

    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    /// Fails unless the disk has ample room for a commit of this many bytes.
    pub fn check_room(&self, bytes: usize) -> Result<(), StoreError> {
        let disk = fstatvfs(&self.file).map_err(std::io::Error::from)?;
        let blocks = if self.privileged { disk.blocks_free() } else { disk.blocks_available() };
        // A file system with no set size reports no blocks at all.
        if disk.blocks() > 0 && blocks * disk.fragment_size() < LEAST_ROOM_BYTES + ROOM_PER_BYTE * bytes as u64 {
            return Err(StoreError::Full);
        }
        Ok(())
    }
}
