//! What a store should hold, and the checksummed form that this is kept in.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::StoreError;

/// Of everything that the store keeps on disk.
pub const VERSION: u32 = 1;

/// Kept inside sled, and changed by every commit in the same batch as the records.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    pub commits: u64,
    pub next_id: u64,
    pub contents: Contents,
}

impl Tally {
    pub fn encode(&self) -> Vec<u8> {
        seal(&[self.commits, self.next_id, self.contents.records, self.contents.digest])
    }

    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, StoreError> {
        let tally = |[commits, next_id, records, digest]: [u64; 4]| Self {
            commits,
            next_id,
            contents: Contents { records, digest },
        };
        Ok(unseal(bytes)?.map(tally))
    }
}

/// The digest is a sum of the records' hashes, so a change costs only its own hashing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Contents {
    pub records: u64,
    pub digest: u64,
}

impl Contents {
    pub fn add(&mut self, key: &[u8], value: &[u8]) {
        self.records += 1;
        self.digest = self.digest.wrapping_add(hash(key, value));
    }

    pub fn remove(&mut self, key: &[u8], value: &[u8]) {
        self.records = self.records.saturating_sub(1);
        self.digest = self.digest.wrapping_sub(hash(key, value));
    }
}

fn hash(key: &[u8], value: &[u8]) -> u64 {
    xxh3_64_with_seed(value, xxh3_64(key))
}

/// The version, the numbers, and a checksum of both. Every later version must keep the first and the last.
pub fn seal(numbers: &[u64]) -> Vec<u8> {
    let mut bytes = VERSION.to_le_bytes().to_vec();
    bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    bytes
}

/// `None` if the bytes are damaged.
pub fn unseal<const N: usize>(bytes: &[u8]) -> Result<Option<[u64; N]>, StoreError> {
    let sound = bytes.split_last_chunk().filter(|(body, checksum)| xxh3_64(body) == u64::from_le_bytes(**checksum));
    let Some((version, numbers)) = sound.and_then(|(body, _)| body.split_first_chunk()) else { return Ok(None) };
    match u32::from_le_bytes(*version) {
        version if version > VERSION => Err(StoreError::Newer(version)),
        _ => Ok(<[[u8; 8]; N]>::try_from(numbers.as_chunks().0).ok().map(|numbers| numbers.map(u64::from_le_bytes))),
    }
}
