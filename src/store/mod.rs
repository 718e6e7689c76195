//! Durable key-value storage that notices its own damage.
//!
//! sled can lose data without a word, and can panic or spin on a damaged file. So every commit also
//! updates a tally of all records inside sled and a counter outside it, and before the daemon opens
//! the files, a child process checks them against both.
//!
//! ```text
//! store/               sled's files, and `recent`, the log of commits that are not in them yet
//! store.commits        the counter, with the next id
//! store.reserve        disk space that is given up to open the store on a full disk
//! store.new/           a store being built, which takes the place of store/ when it is whole
//! store.damaged-TIME/  files that were set aside
//! ```

mod counter;
mod engine;
mod files;
mod inspector;
mod recent;
mod recovery;
mod tally;

use std::{
    io::{self, ErrorKind},
    ops::{ControlFlow, RangeBounds},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, RecursiveRwLock};
use serde::{Deserialize, Serialize};

pub use self::inspector::inspector_main;
use self::{counter::Counter, engine::Engine, files::Files};
use crate::model::Size;

/// A key, and its new value or `None` to delete it. The empty key is the store's own.
pub type Change = (Vec<u8>, Option<Vec<u8>>);

/// Derefs to `[u8]`, and is cheap to clone.
pub type Value = sled::IVec;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the disk that holds the store is full")]
    Full,
    #[error("the store is in format {0}, and this Wharf reads only format {known}: run a newer Wharf", known = tally::VERSION)]
    Newer(u32),
    #[error("another process has the store in {0:?} open")]
    Locked(PathBuf),
    #[error("the store is damaged: {0}")]
    Damaged(String),
    #[error("could not check the store: {0}")]
    Unchecked(String),
    #[error("the store is closed until it can be written again")]
    Closed,
    #[error("a key can't be empty")]
    EmptyKey,
    #[error("the store failed because a fault was injected")]
    Injected,
    #[error("could not use the store: {0}")]
    Io(#[source] io::Error),
    #[error("the store is damaged: {0}")]
    Sled(#[source] sled::Error),
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::Full,
            _ => Self::Io(error),
        }
    }
}

impl From<sled::Error> for StoreError {
    fn from(error: sled::Error) -> Self {
        match error {
            sled::Error::Io(error) => error.into(),
            error => Self::Sled(error),
        }
    }
}

pub struct Opened {
    pub store: Store,
    /// Nothing was here before.
    pub fresh: bool,
    /// Given again by each open until the next commit. Records that were kept may be older than their last commit.
    pub damage: Option<Damage>,
    /// The highest that was committed, even if the records are lost. 1 in a fresh store.
    pub next_id: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    /// Where the damaged files are now.
    pub set_aside: PathBuf,
    /// What was wrong, what was lost, and where the files are.
    pub message: String,
}

#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    files: Files,
    /// `None` only after it could not be reopened. Recursive, so that a scan's visitor may read too.
    engine: RecursiveRwLock<Option<Engine>>,
    writer: Mutex<Writer>,
    fault: Mutex<Fault>,
}

struct Writer {
    counter: Counter,
    /// sled may hold part of a commit that failed, and takes no more until it is reopened.
    spoiled: bool,
    damage_reported: bool,
}

#[derive(Clone, Copy, Default)]
struct Fault {
    fail: bool,
    delay: Duration,
}

impl Store {
    /// Checks an existing store by running this program, whose `main` must begin with [`inspector_main`].
    /// It also keeps a few files beside `dir`, named after it.
    pub fn open(dir: &Path) -> Result<Opened, StoreError> {
        Self::open_with(dir, Path::new("/proc/self/exe"))
    }

    /// Like [`Self::open`], for a program other than `wharf`. `inspector` is the path of `wharf`.
    pub fn open_with(dir: &Path, inspector: &Path) -> Result<Opened, StoreError> {
        let files = Files::new(dir)?;
        let (recovered, engine) = files.with_reserve(|| {
            let recovered = recovery::recover(&files, inspector)?;
            Ok((recovered, Engine::open_whole(&files.store)?))
        })?;
        let tally = engine.tally()?;
        let next_id = tally.next_id.max(recovered.next_id);
        let counter = Counter::open(&files.counter, tally.commits, next_id)?;
        files.restore_reserve();
        let writer = Mutex::new(Writer { counter, spoiled: false, damage_reported: recovered.damage.is_some() });
        let store = Self(Arc::new(Shared {
            files,
            engine: RecursiveRwLock::new(Some(engine)),
            writer,
            fault: Mutex::default(),
        }));
        Ok(Opened { store, fresh: recovered.fresh, damage: recovered.damage, next_id })
    }

    /// Puts all the changes on disk, or none. No key may come twice.
    /// After an error they may or may not be there: send them again, with any that have come since.
    pub fn commit(&self, changes: &[Change], next_id: u64) -> Result<(), StoreError> {
        if changes.iter().any(|(key, _)| key.is_empty()) {
            return Err(StoreError::EmptyKey);
        }
        let mut writer = self.0.writer.lock();
        let fault = *self.0.fault.lock();
        std::thread::sleep(fault.delay);
        if fault.fail {
            writer.spoiled = true;
            return Err(StoreError::Injected);
        }
        // Refusing here, while sled is still sound, keeps reads working on a full disk.
        let bytes: usize = changes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum();
        writer.counter.check_room(recent::LOG_BYTES + bytes)?;
        if writer.spoiled {
            self.reopen(writer.counter.commits())?;
        }
        writer.spoiled = true;
        let (commits, next_id) = self.read(|engine| engine.commit(changes, next_id.max(writer.counter.next_id())))?;
        writer.spoiled = false;
        writer.counter.advance(commits, next_id)?;
        if std::mem::take(&mut writer.damage_reported) {
            recovery::forget_damage(&self.0.files);
        }
        Ok(())
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Value>, StoreError> {
        self.read(|engine| engine.get(key))
    }

    /// Visits records in the order of their keys, or against it. It is no snapshot: commits go on meanwhile.
    pub fn scan<K: AsRef<[u8]>>(
        &self,
        range: impl RangeBounds<K>,
        newest_first: bool,
        each: impl FnMut(&[u8], &[u8]) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        self.read(|engine| engine.scan(range, newest_first, each))
    }

    pub fn size_on_disk(&self) -> Size {
        Size(files::size_of(&self.0.files.store))
    }

    /// Makes every commit take `delay` longer, and fail if `fail`, until the next call.
    pub fn inject(&self, fail: bool, delay: Duration) {
        *self.0.fault.lock() = Fault { fail, delay };
    }

    fn read<T>(&self, read: impl FnOnce(&Engine) -> Result<T, StoreError>) -> Result<T, StoreError> {
        read(self.0.engine.read().as_ref().ok_or(StoreError::Closed)?)
    }

    fn reopen(&self, commits: u64) -> Result<(), StoreError> {
        let mut slot = self.0.engine.write();
        *slot = None;
        let engine = slot.insert(self.0.files.with_reserve(|| Engine::open_whole(&self.0.files.store))?);
        self.0.files.restore_reserve();
        match engine.tally()?.commits {
            found if found < commits => Err(StoreError::Damaged(format!("it holds {found} of {commits} commits"))),
            _ => Ok(()),
        }
    }
}
