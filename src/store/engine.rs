//! One open sled database, with what it takes to make its commits durable and countable.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    ops::{Bound, ControlFlow, RangeBounds},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, SystemTime},
};

use parking_lot::{Mutex, RwLock};

use super::{
    Change, StoreError, Value, files,
    recent::{Log, Overlay},
    tally::Tally,
};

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
    directory: PathBuf,
    /// Opened by [`Self::catch_up`]. Without it, every commit goes straight into sled.
    recent: Mutex<Option<Log>>,
    overlay: RwLock<Overlay>,
    /// sled has failed in the middle of a write.
    wedged: AtomicBool,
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
        let (log, blobs, (recent, overlay, wedged)) =
            (File::open(directory.join("db"))?, Mutex::new(blobs), Default::default());
        Ok(Self { db, log, blobs, directory: directory.into(), recent, overlay, wedged })
    }

    pub fn open_whole(directory: &Path) -> Result<Self, StoreError> {
        let engine = Self::open(directory)?;
        engine.catch_up().map(|()| engine)
    }

    /// Takes in the commits that are in the log ahead of sled. It writes nothing to sled.
    pub fn catch_up(&self) -> Result<(), StoreError> {
        let (log, overlay) = Log::open(&self.directory, self.sleds_tally()?)?;
        (*self.recent.lock(), *self.overlay.write()) = (Some(log), overlay);
        Ok(())
    }

    /// Makes an empty store that has seen this many commits.
    pub fn create(directory: &Path, commits: u64, next_id: u64) -> Result<Self, StoreError> {
        files::remove_tree(directory)?;
        files::make_private(directory)?;
        let engine = Self::open(directory)?;
        engine.write([tally_record(Tally { commits, next_id, ..Tally::default() })])?;
        files::sync(&directory.join("conf"))?;
        files::sync(directory)?;
        Ok(engine)
    }

    fn sleds_tally(&self) -> Result<Tally, StoreError> {
        let tally = self.db.get(TALLY_KEY)?.map(|bytes| Tally::decode(&bytes)).transpose()?.flatten();
        tally.ok_or_else(|| StoreError::Damaged("its tally of records is gone".into()))
    }

    /// What it holds, the log included.
    pub fn tally(&self) -> Result<Tally, StoreError> {
        self.recent.lock().as_ref().map_or_else(|| self.sleds_tally(), |log| Ok(log.tally))
    }

    /// Answers with the commit's number and the next id.
    pub fn commit(&self, changes: &[Change], next_id: u64) -> Result<(u64, u64), StoreError> {
        let before = self.tally()?;
        let mut tally = Tally { commits: before.commits + 1, next_id: before.next_id.max(next_id), ..before };
        for (key, value) in changes {
            self.get(key)?.inspect(|old| tally.contents.remove(key, old));
            value.as_ref().inspect(|value| tally.contents.add(key, value));
        }
        let new = changes.iter().map(|(key, value)| (key.clone(), value.as_deref().map(Value::from)));
        if let Some(log) = self.recent.lock().as_mut() {
            if !log.has_room(changes) {
                let all = self.overlay.read().clone();
                self.write(all)?;
                // Apart and last, since it is what makes the log void.
                self.write([tally_record(log.tally)])?;
                self.overlay.write().clear();
                log.begin_again()?;
            }
            log.append(changes, tally)?;
            self.overlay.write().extend(new);
        } else {
            self.write(new.chain([tally_record(tally)]))?;
        }
        Ok((tally.commits, tally.next_id))
    }

    fn write(&self, changes: impl IntoIterator<Item = (Vec<u8>, Option<Value>)>) -> Result<(), StoreError> {
        let mut batch = sled::Batch::default();
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(key, value),
                None if self.db.contains_key(&key)? => batch.remove(key),
                None => {}
            }
        }
        self.db.apply_batch(batch).inspect_err(|_| self.wedged.store(true, Ordering::Relaxed))?;
        self.blobs.lock().sync()?;
        self.db.flush()?;
        Ok(self.log.sync_data()?)
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Value>, StoreError> {
        if let Some(changed) = self.overlay.read().get(key) {
            return Ok(changed.clone());
        }
        if key == TALLY_KEY { Ok(None) } else { Ok(self.db.get(key)?) }
    }

    pub fn scan<K: AsRef<[u8]>>(
        &self,
        range: impl RangeBounds<K>,
        backward: bool,
        mut each: impl FnMut(&[u8], &[u8]) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let bounds = (range.start_bound().map(K::as_ref), range.end_bound().map(K::as_ref));
        // In the reverse of the order of the scan, so that the next one is the last.
        let mut changed: Vec<_> = {
            let overlay = self.overlay.read();
            let from_start = overlay.range::<[u8], _>((bounds.0, Bound::Unbounded));
            let within = from_start.take_while(|(key, _)| RangeBounds::<[u8]>::contains(&bounds, &key[..]));
            within.map(|(key, value)| (key.clone(), value.clone())).collect()
        };
        if !backward {
            changed.reverse();
        }
        let mut records = self.db.range(range);
        loop {
            let stored = if backward { records.next_back() } else { records.next() }.transpose()?;
            let comes_first = |key: &[u8]| {
                stored.as_ref().is_none_or(|(next, _)| if backward { key >= &next[..] } else { key <= &next[..] })
            };
            let mut replaced = false;
            while let Some((key, value)) = changed.pop_if(|(key, _)| comes_first(key)) {
                replaced = stored.as_ref().is_some_and(|(next, _)| *next == key);
                if value.is_some_and(|value| each(&key, &value).is_break()) {
                    return Ok(());
                }
            }
            let Some((key, value)) = stored else { return Ok(()) };
            // Each of the 256 shards of sled's cache evicts only on every 64th use, and a scan uses a page once.
            // Without this look-up, a long scan would leave the whole store in memory.
            self.db.contains_key(&key)?;
            if !replaced && key != TALLY_KEY && each(&key, &value).is_break() {
                return Ok(());
            }
        }
    }
}

impl Drop for Engine {
    /// When sled can't write a large page's file, it never finishes that part of its log, and closing it
    /// would wait for that for ever. So it is left open, without its lock. It can write nothing more.
    fn drop(&mut self) {
        if *self.wedged.get_mut() {
            std::mem::forget(self.db.clone());
            _ = crate::platform::descriptors::unlock(&self.directory.join("db"));
        }
    }
}

fn tally_record(tally: Tally) -> (Vec<u8>, Option<Value>) {
    (TALLY_KEY.into(), Some(tally.encode().into()))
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
