//! The latest commits, in a log ahead of sled.
//!
//! A flush of sled wakes its whole thread pool and costs more than a launch. A commit here is one
//! write and one sync of blocks that the file already has. When the log is full, all that it holds
//! goes into sled as one batch, so a record that lives for less than that never reaches sled at all.
//!
//! An entry is its length, its checksum, the tally after it, and its changes. The log is the entries
//! from the start of the file whose numbers follow on from sled's. sled keeps part of a batch that
//! fails, but while the log is whole that does no harm: it has every change and the true tally.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Change, Value, files,
    tally::{Contents, Tally},
};

/// Small enough that moving it into sled holds a commit up for only a few milliseconds.
pub const LOG_BYTES: usize = 256 << 10;
const HEAD_BYTES: usize = size_of::<u32>() + size_of::<u64>();
const DELETED: u32 = u32::MAX;

/// What the log's commits have changed. `None` is a deletion.
pub type Overlay = BTreeMap<Vec<u8>, Option<Value>>;

pub struct Log {
    file: File,
    end: usize,
    /// As of its last entry, or sled's if it has none.
    pub tally: Tally,
}

impl Log {
    /// Reads what follows on from sled's `tally`.
    pub fn open(directory: &Path, tally: Tally) -> io::Result<(Self, Overlay)> {
        let mut options = File::options();
        let mut file = options.read(true).write(true).create(true).mode(0o600).open(directory.join("recent"))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        if bytes.len() < LOG_BYTES {
            file.write_all_at(&vec![0; LOG_BYTES - bytes.len()], bytes.len() as u64)?;
            file.sync_all()?;
            files::sync(directory)?;
        }
        let (mut log, mut overlay) = (Self { file, end: 0, tally }, Overlay::new());
        while let Some((length, tally, changes)) = decode(&bytes[log.end..], log.tally.commits + 1) {
            (log.end, log.tally) = (log.end + length, tally);
            overlay.extend(changes);
        }
        Ok((log, overlay))
    }

    /// An empty log takes anything, and grows for as long as it holds it.
    pub fn has_room(&self, changes: &[Change]) -> bool {
        self.end == 0 || self.end + length_of(changes) <= LOG_BYTES
    }

    pub fn append(&mut self, changes: &[Change], tally: Tally) -> io::Result<()> {
        let length = length_of(changes);
        let mut entry = Vec::with_capacity(length);
        entry.put_u32(u32::try_from(length - HEAD_BYTES).map_err(io::Error::other)?);
        for number in [0, tally.commits, tally.next_id, tally.contents.records, tally.contents.digest] {
            entry.put_u64(number);
        }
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
        (self.end, self.tally) = (self.end + length, tally);
        Ok(())
    }

    /// sled now has all of it, so the old entries no longer follow on from sled's.
    pub fn begin_again(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.end) > LOG_BYTES { self.file.set_len(LOG_BYTES as u64) } else { Ok(()) }
    }
}

fn length_of(changes: &[Change]) -> usize {
    let size = |(key, value): &Change| 2 * size_of::<u32>() + key.len() + value.as_ref().map_or(0, Vec::len);
    HEAD_BYTES + 4 * size_of::<u64>() + changes.iter().map(size).sum::<usize>()
}

/// The length, tally and changes of the entry that `bytes` begin with, if it is whole and has this number.
fn decode(mut bytes: &[u8], number: u64) -> Option<(usize, Tally, Overlay)> {
    let (length, checksum) = (bytes.try_get_u32().ok()? as usize, bytes.try_get_u64().ok()?);
    let mut body = bytes.get(..length).filter(|body| xxh3_64(body) == checksum)?;
    let [commits, next_id, records, digest] = [(); 4].map(|()| body.try_get_u64().ok());
    let contents = Contents { records: records?, digest: digest? };
    let tally = Tally { commits: commits.filter(|commits| *commits == number)?, next_id: next_id?, contents };
    let mut changes = Overlay::new();
    while !body.is_empty() {
        let (key_length, value_length) = (body.try_get_u32().ok()?, body.try_get_u32().ok()?);
        let key = body.split_off(..key_length as usize)?;
        let value = if value_length == DELETED { None } else { Some(body.split_off(..value_length as usize)?.into()) };
        changes.insert(key.to_vec(), value);
    }
    Some((HEAD_BYTES + length, tally, changes))
}
