//! Where a store's files are, and changing them so that a crash leaves no half of a change.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use nix::fcntl::posix_fallocate;

use super::StoreError;

/// sled can't open without writing a snapshot and the rest of a segment.
const RESERVE_BYTES: u64 = 4 << 20;
/// Damaged stores that are kept. The oldest go first.
const MOST_SET_ASIDE: usize = 3;
const SET_ASIDE: &str = "damaged-";

pub struct Files {
    pub store: PathBuf,
    pub counter: PathBuf,
    pub new: PathBuf,
    reserve: PathBuf,
}

impl Files {
    pub fn new(store: &Path) -> io::Result<Self> {
        let store: PathBuf = std::path::absolute(store)?.components().collect();
        let beside = |extension| store.with_added_extension(extension);
        let files = Self { counter: beside("commits"), new: beside("new"), reserve: beside("reserve"), store };
        make_private(parent(&files.store))?;
        Ok(files)
    }

    /// Tries once more, with the reserve given up, if the disk is full.
    pub fn with_reserve<T>(&self, action: impl Fn() -> Result<T, StoreError>) -> Result<T, StoreError> {
        match action() {
            Err(StoreError::Full) if fs::remove_file(&self.reserve).is_ok() => action(),
            result => result,
        }
    }

    /// Takes the space if it can be had. The store works without it.
    pub fn restore_reserve(&self) {
        if let Ok(file) = File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.reserve) {
            let _ = posix_fallocate(&file, 0, RESERVE_BYTES as i64);
        }
    }

    /// A name for damaged files that sorts after those in use.
    pub fn next_set_aside(&self) -> PathBuf {
        let time = crate::platform::clock::wall().to_string().replace(['-', ':'], "");
        self.store.with_added_extension(format!("{SET_ASIDE}{time}"))
    }

    /// Removes the oldest damaged stores, but never `latest`.
    pub fn prune_set_aside(&self, latest: &Path) -> io::Result<()> {
        let prefix = self.store.with_added_extension(SET_ASIDE);
        let mut older = entries(parent(&self.store))?;
        older.retain(|path| {
            path != latest && path.as_os_str().as_encoded_bytes().starts_with(prefix.as_os_str().as_encoded_bytes())
        });
        older.sort();
        older.iter().rev().skip(MOST_SET_ASIDE - 1).try_for_each(|path| remove_tree(path))
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn make_private(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// Empty for a directory that is not there.
pub fn entries(directory: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(directory) {
        Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

pub fn remove_tree(directory: &Path) -> io::Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync(parent(to))
}

pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("draft");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    rename(&draft, path)
}

/// The disk space that the files in a tree take. One that vanishes meanwhile counts for nothing.
pub fn size_of(directory: &Path) -> u64 {
    let size = |path: &PathBuf| match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => size_of(path),
        Ok(metadata) => metadata.blocks() * 512,
        Err(_) => 0,
    };
    entries(directory).unwrap_or_default().iter().map(size).sum()
}
