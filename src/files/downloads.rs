//! The part of the cache that survives restarts: what was fetched from remote sources.
//!
//! Each is a directory that holds `data` and `record.json`. The record is written once the data is
//! on disk, so a directory without one is half-written, and is deleted at the next start.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use url::Url;

use super::{Cause, Ended, copies::Recipe, pool::Pool, remove::discard, scope::Holder, stamp::Stamp};

const FORMAT: u32 = 1;
/// Kept for users and the node, however small they are.
const MOST_DOWNLOADS: usize = 4_096;
const RECORD: &str = "record.json";

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    holder: Holder,
    /// A digest, since a URL may hold a secret.
    url: String,
    pub checksum: Option<String>,
    /// It is needed only until it has been copied, so it is neither synced nor recorded.
    #[serde(skip)]
    pub passing: bool,
}

impl Key {
    pub fn new(url: &Url, recipe: &Recipe) -> Self {
        let url = hex::encode(Sha256::digest(url.as_str()));
        Self { holder: recipe.holder.clone(), url, checksum: recipe.checksum.clone(), passing: recipe.yarn.is_some() }
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    key: Key,
    version: Option<String>,
    stamp: Stamp,
}

/// A download's directory. Unless the cache wants it, it is deleted when its last user lets go.
pub struct Slot {
    path: PathBuf,
    wanted: AtomicBool,
    janitor: Pool,
}

impl Slot {
    pub fn data(&self) -> PathBuf {
        self.path.join("data")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if !self.wanted.load(Relaxed) {
            let path = std::mem::take(&mut self.path);
            self.janitor.spawn(move || discard(&path));
        }
    }
}

pub struct Download {
    slot: Slot,
    record: Record,
}

impl Download {
    pub fn open(&self) -> io::Result<File> {
        File::open(self.slot.data())
    }

    pub fn stamp(&self) -> Stamp {
        self.record.stamp
    }

    pub fn version(&self) -> Option<&str> {
        self.record.version.as_deref()
    }

    pub fn is_cached(&self) -> bool {
        self.slot.wanted.load(Relaxed)
    }
}

struct Entry {
    download: Arc<Download>,
    used: SystemTime,
}

#[derive(Default)]
struct Index {
    /// Never evicted: their scopes are live. Kept apart, as each end of a scope searches them.
    pinned: HashMap<Key, Entry>,
    evictable: HashMap<Key, Entry>,
    bytes: u64,
}

impl Index {
    fn shelf(&mut self, key: &Key) -> &mut HashMap<Key, Entry> {
        if key.holder.end().is_some() { &mut self.pinned } else { &mut self.evictable }
    }

    fn insert(&mut self, download: Arc<Download>, used: SystemTime) {
        let key = download.record.key.clone();
        self.remove(&key);
        download.slot.wanted.store(true, Relaxed);
        self.bytes += download.stamp().bytes;
        self.shelf(&key).insert(key, Entry { download, used });
    }

    fn remove(&mut self, key: &Key) {
        if let Some(Entry { download, .. }) = self.shelf(key).remove(key) {
            self.bytes -= download.stamp().bytes;
            download.slot.wanted.store(false, Relaxed);
        }
    }
}

pub struct Downloads {
    root: PathBuf,
    index: Mutex<Index>,
    janitor: Pool,
}

impl Downloads {
    pub fn open(root: PathBuf, janitor: Pool) -> io::Result<Self> {
        fs::create_dir_all(&root)?;
        let mut index = Index::default();
        for entry in fs::read_dir(&root)? {
            let slot = Slot { path: entry?.path(), wanted: AtomicBool::new(false), janitor: janitor.clone() };
            if let Some((record, written)) = read_record(&slot.path.join(RECORD)) {
                index.insert(Arc::new(Download { slot, record }), written);
            }
        }
        Ok(Self { root, index: Mutex::new(index), janitor })
    }

    pub fn find(&self, key: &Key) -> Option<Arc<Download>> {
        let mut index = self.index.lock();
        let entry = index.shelf(key).get_mut(key)?;
        entry.used = SystemTime::now();
        Some(entry.download.clone())
    }

    pub fn reserve(&self) -> io::Result<Slot> {
        // Someone may have emptied the cache by hand.
        fs::create_dir_all(&self.root)?;
        let path = tempfile::Builder::new().prefix("").rand_bytes(12).tempdir_in(&self.root)?.keep();
        Ok(Slot { path, wanted: AtomicBool::new(false), janitor: self.janitor.clone() })
    }

    /// Takes a filled slot in place of any older one, and keeps it if it can be told to be current later.
    pub fn admit(
        &self,
        slot: Slot,
        key: Key,
        version: Option<String>,
        abandoned: &dyn Fn() -> bool,
    ) -> Result<Arc<Download>, Cause> {
        let keep = version.is_some() || key.checksum.is_some();
        let record = Record { format: FORMAT, key, version, stamp: Stamp::of(&File::open(slot.data())?)? };
        if keep && !record.key.passing {
            fs::write(slot.path.join(RECORD), serde_json::to_vec(&record).map_err(io::Error::from)?)?;
        }
        let download = Arc::new(Download { slot, record });
        let mut index = self.index.lock();
        // Asked under the lock: a scope that has ended already would never drop it.
        if abandoned() {
            return Err(Cause::Abandoned);
        }
        if keep {
            index.insert(download.clone(), SystemTime::now());
        } else {
            index.remove(&download.record.key);
        }
        Ok(download)
    }

    /// Drops one that is not as it was saved, or that could not be used.
    pub fn condemn(&self, download: &Download) {
        let mut index = self.index.lock();
        if download.is_cached() {
            index.remove(&download.record.key);
        }
    }

    /// Drops what a scope held, and says whether it held anything.
    pub fn end(&self, ended: &Ended) -> bool {
        let mut index = self.index.lock();
        let keys: Vec<Key> = index.pinned.keys().filter(|key| key.holder.ends_with(ended)).cloned().collect();
        keys.iter().for_each(|key| index.remove(key));
        !keys.is_empty()
    }

    pub fn scopes(&self) -> Vec<Ended> {
        self.index.lock().pinned.keys().filter_map(|key| key.holder.end()).collect()
    }

    /// Evicts the least recently used, and returns the bytes that remain. One that is being copied
    /// stays on disk until that is done.
    pub fn trim(&self, cap_bytes: u64) -> u64 {
        let mut index = self.index.lock();
        while index.bytes > cap_bytes || index.evictable.len() > MOST_DOWNLOADS {
            let entries = index.evictable.iter();
            // One that could never fit goes first, or it would push out all the others on its way.
            let victim = entries.min_by_key(|(_, entry)| (entry.download.stamp().bytes <= cap_bytes, entry.used));
            let Some(key) = victim.map(|(key, _)| key.clone()) else { break };
            index.remove(&key);
        }
        index.bytes
    }
}

fn read_record(path: &Path) -> Option<(Record, SystemTime)> {
    let record: Record = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    (record.format == FORMAT).then_some((record, fs::metadata(path).ok()?.modified().ok()?))
}
