//! One open sled database, with what it takes to make its commits durable and countable.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    ops::{ControlFlow, RangeBounds},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use super::{Change, StoreError, Value, files, tally::Tally};

const TALLY_KEY: &[u8] = b"";
/// sled's unit of space, which it also holds in memory while writing it. Part of the format.
const SEGMENT_BYTES: usize = 256 << 10;
const CACHE_BYTES: u64 = 1 << 20;
/// A process that has just been killed, or sled's own threads, may hold the lock a little longer.
const LOCK_TRIES: u32 = 5_000;
const LOCK_PAUSE: Duration = Duration::from_millis(2);
/// No file system's times are coarser than this.
const TIME_GRAIN: Duration = Duration::from_secs(2);

pub struct Engine {
    db: sled::Db,
    /// sled's main file, which its flush writes out but does not make safe from a power cut.
    log: File,
    blobs: Mutex<Blobs>,
}

impl Engine {
    pub fn open(directory: &Path) -> Result<Self, StoreError> {
        wait_for_lock(directory)?;
        for path in files::entries(directory)? {
            // Killed while writing a snapshot, sled would take the unfinished file for a corrupt one.
            if path.extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(path)?;
            }
        }
        let config = sled::Config::new().path(directory).segment_size(SEGMENT_BYTES).cache_capacity(CACHE_BYTES);
        let db = config.flush_every_ms(None).open()?;
        let blobs = Blobs { directory: directory.join("blobs"), synced: None, settled: None };
        Ok(Self { db, log: File::open(directory.join("db"))?, blobs: Mutex::new(blobs) })
    }

    /// Makes an empty store that has seen this many commits.
    pub fn create(directory: &Path, commits: u64, next_id: u64) -> Result<Self, StoreError> {
        files::remove_tree(directory)?;
        files::make_private(directory)?;
        let engine = Self::open(directory)?;
        engine.write(sled::Batch::default(), Tally { commits, next_id, ..Tally::default() })?;
        files::sync(&directory.join("conf"))?;
        files::sync(directory)?;
        Ok(engine)
    }

    pub fn tally(&self) -> Result<Tally, StoreError> {
        let tally = self.db.get(TALLY_KEY)?.map(|bytes| Tally::decode(&bytes)).transpose()?.flatten();
        tally.ok_or_else(|| StoreError::Damaged("its tally of records is gone".into()))
    }

    pub fn commit(&self, changes: &[Change], next_id: u64) -> Result<Tally, StoreError> {
        let mut tally = self.tally()?;
        tally.commits += 1;
        tally.next_id = tally.next_id.max(next_id);
        let mut batch = sled::Batch::default();
        for (key, value) in changes {
            if let Some(old) = self.db.get(key)? {
                tally.contents.remove(key, &old);
            }
            match value {
                Some(value) => {
                    tally.contents.add(key, value);
                    batch.insert(&key[..], &value[..]);
                }
                None => batch.remove(&key[..]),
            }
        }
        self.write(batch, tally)?;
        Ok(tally)
    }

    fn write(&self, mut batch: sled::Batch, tally: Tally) -> Result<(), StoreError> {
        batch.insert(TALLY_KEY, tally.encode());
        self.db.apply_batch(batch)?;
        self.blobs.lock().sync()?;
        self.db.flush()?;
        Ok(self.log.sync_data()?)
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Value>, StoreError> {
        if key == TALLY_KEY { Ok(None) } else { Ok(self.db.get(key)?) }
    }

    pub fn scan<K: AsRef<[u8]>>(
        &self,
        range: impl RangeBounds<K>,
        backward: bool,
        mut each: impl FnMut(&[u8], &[u8]) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let mut records = self.db.range(range);
        while let Some(record) = if backward { records.next_back() } else { records.next() } {
            let (key, value) = record?;
            // Each of the 256 shards of sled's cache evicts only on every 64th use, and a scan uses a page once.
            // Without this look-up, a long scan would leave the whole store in memory.
            self.db.contains_key(&key)?;
            if key != TALLY_KEY && each(&key, &value).is_break() {
                break;
            }
        }
        Ok(())
    }
}

fn wait_for_lock(directory: &Path) -> Result<(), StoreError> {
    let file = match File::open(directory.join("db")) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            // Closing would not release it while another thread's fork holds a copy of the descriptor.
            Ok(()) => return Ok(file.unlock()?),
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
    Err(StoreError::Locked(directory.into()))
}

/// sled keeps each large page in a file of its own, named by a rising number, and never syncs it.
struct Blobs {
    directory: PathBuf,
    /// The highest number that is on disk.
    synced: Option<u64>,
    /// The directory's time, once it is old enough that any change would alter it.
    settled: Option<SystemTime>,
}

impl Blobs {
    fn sync(&mut self) -> io::Result<()> {
        let modified = self.directory.metadata()?.modified()?;
        if self.settled == Some(modified) {
            return Ok(());
        }
        let settled = modified.elapsed().is_ok_and(|age| age > TIME_GRAIN).then_some(modified);
        let mut highest = self.synced;
        for path in files::entries(&self.directory)? {
            let number = path.file_name().and_then(|name| name.to_str()?.parse().ok());
            if number > self.synced {
                // sled may already have replaced it.
                files::sync(&path)
                    .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
                highest = highest.max(number);
            }
        }
        if highest > self.synced {
            files::sync(&self.directory)?;
        }
        (self.synced, self.settled) = (highest, settled);
        Ok(())
    }
}
