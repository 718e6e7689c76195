//! The latest commits, in a log ahead of sled.
//!
//! A flush of sled wakes its whole thread pool and costs more than a launch. A commit here is one
//! write and one sync of blocks that the file already has. When the log is full, all that it holds
//! goes into sled as one batch, so a record that lives for less than that never reaches sled at all.
//!
//! An entry is its length, its checksum, its commit's number, the next id, and its changes. The log
//! is the entries from the start of the file whose numbers follow on from sled's.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::xxh3_64;

use super::{Change, Value, files};

/// Small enough that moving it into sled holds a commit up for only a few milliseconds.
pub const LOG_BYTES: usize = 256 << 10;
const HEAD_BYTES: usize = size_of::<u32>() + size_of::<u64>();
const DELETED: u32 = u32::MAX;

/// What the log's commits have changed. `None` is a deletion.
pub type Overlay = BTreeMap<Vec<u8>, Option<Value>>;

pub struct Log {
    file: File,
    end: usize,
    /// As of its last entry, or of sled if it has none.
    pub commits: u64,
    pub next_id: u64,
}

impl Log {
    /// Reads what follows on from sled's `commits`.
    pub fn open(directory: &Path, commits: u64, next_id: u64) -> io::Result<(Self, Overlay)> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(directory.join("recent"))?;
        let mut bytes = Vec::new();
        (&file).take(LOG_BYTES as u64).read_to_end(&mut bytes)?;
        if bytes.len() < LOG_BYTES {
            file.write_all_at(&vec![0; LOG_BYTES - bytes.len()], bytes.len() as u64)?;
            file.sync_all()?;
            files::sync(directory)?;
        }
        let (mut log, mut overlay) = (Self { file, end: 0, commits, next_id }, Overlay::new());
        while let Some((length, next_id, changes)) = decode(&bytes[log.end..], log.commits + 1) {
            (log.end, log.commits, log.next_id) = (log.end + length, log.commits + 1, next_id);
            overlay.extend(changes);
        }
        Ok((log, overlay))
    }

    /// Puts a commit on disk, unless there is no room for it.
    pub fn append(&mut self, changes: &[Change], next_id: u64) -> io::Result<bool> {
        let size = |(key, value): &Change| 2 * size_of::<u32>() + key.len() + value.as_ref().map_or(0, Vec::len);
        let length = HEAD_BYTES + 2 * size_of::<u64>() + changes.iter().map(size).sum::<usize>();
        if self.end + length > LOG_BYTES {
            return Ok(false);
        }
        let mut entry = Vec::with_capacity(length);
        entry.put_u32((length - HEAD_BYTES) as u32);
        [0, self.commits + 1, next_id].into_iter().for_each(|number| entry.put_u64(number));
        for (key, value) in changes {
            entry.put_u32(key.len() as u32);
            entry.put_u32(value.as_ref().map_or(DELETED, |value| value.len() as u32));
            entry.put_slice(key);
            entry.put_slice(value.as_deref().unwrap_or_default());
        }
        let checksum = xxh3_64(&entry[HEAD_BYTES..]);
        entry[size_of::<u32>()..HEAD_BYTES].copy_from_slice(&checksum.to_be_bytes());
        self.file.write_all_at(&entry, self.end as u64)?;
        self.file.sync_data()?;
        (self.end, self.commits, self.next_id) = (self.end + length, self.commits + 1, next_id);
        Ok(true)
    }

    /// sled now has everything up to this commit, so the old entries no longer follow on from it.
    pub fn begin_again(&mut self, commits: u64, next_id: u64) {
        (self.end, self.commits, self.next_id) = (0, commits, next_id);
    }
}

/// The length, next id and changes of the entry that `bytes` begin with, if it is whole and has this number.
fn decode(mut bytes: &[u8], number: u64) -> Option<(usize, u64, Overlay)> {
    let (length, checksum) = (bytes.try_get_u32().ok()? as usize, bytes.try_get_u64().ok()?);
    let mut body = bytes.get(..length).filter(|body| xxh3_64(body) == checksum)?;
    let (found, next_id) = (body.try_get_u64().ok()?, body.try_get_u64().ok()?);
    let mut changes = Overlay::new();
    while !body.is_empty() {
        let (key_length, value_length) = (body.try_get_u32().ok()?, body.try_get_u32().ok()?);
        let key = body.split_off(..key_length as usize)?;
        let value = if value_length == DELETED { None } else { Some(body.split_off(..value_length as usize)?.into()) };
        changes.insert(key.to_vec(), value);
    }
    (found == number).then_some((HEAD_BYTES + length, next_id, changes))
}
