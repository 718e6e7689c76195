//! Reading a journal, perhaps while its keeper writes it.

use std::{collections::BTreeMap, fs, io, path::Path, sync::Arc};

use serde::Deserialize;

use super::{CHECKSUM_BYTES, Entry, checksum};
use crate::{
    keeper::{
        Origin, RunStatus,
        protocol::{Header, VERSION},
    },
    model::{AllocationId, RunId},
    platform::process::Identity,
};

#[derive(Debug)]
pub struct Contents {
    pub header: Header,
    pub runs: BTreeMap<RunId, Recorded>,
}

#[derive(Debug)]
pub struct Recorded {
    pub allocation: AllocationId,
    pub status: RunStatus,
    /// Of its main process, while that may be running.
    pub identity: Option<Identity>,
    pub origin: Origin,
}

#[derive(Debug)]
pub enum Unreadable {
    /// Missing, or without a header.
    Gone,
    LaterVersion,
    /// It may be whole.
    Io(io::Error),
}

/// As much of a header as every version has.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Versioned {
    Header { version: u32 },
}

pub fn read(path: &Path) -> Result<Contents, Unreadable> {
    let gone = |error: &io::Error| matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::IsADirectory);
    let bytes = fs::read(path).map_err(|error| if gone(&error) { Unreadable::Gone } else { Unreadable::Io(error) })?;
    let mut lines = bytes.split(|&byte| byte == b'\n').filter_map(|line| {
        let (sum, json) = line.split_at_checked(CHECKSUM_BYTES)?;
        (sum[0] != 0 && sum == checksum(json)).then_some(json)
    });
    let first = lines.next().ok_or(Unreadable::Gone)?;
    if matches!(serde_json::from_slice(first), Ok(Versioned::Header { version }) if version > VERSION) {
        return Err(Unreadable::LaterVersion);
    }
    let Ok(Entry::Header(header)) = serde_json::from_slice(first) else { return Err(Unreadable::Gone) };
    let (mut runs, mut env) = (BTreeMap::new(), Arc::default());
    for entry in lines.filter_map(|json| serde_json::from_slice(json).ok()) {
        match entry {
            Entry::Header(_) => {}
            Entry::Environment(next) => env = next,
            Entry::Starting { allocation, run, allocation_record, container_record } => {
                let origin = Origin { allocation_record, container_record, env: Arc::clone(&env) };
                runs.insert(run, Recorded { allocation, status: RunStatus::Starting, identity: None, origin });
            }
            Entry::Status { run, status, identity } => {
                if let Some(recorded) = runs.get_mut(&run) {
                    (recorded.status, recorded.identity) = (status, identity);
                }
            }
            Entry::Updated { allocation, record } => {
                for recorded in runs.values_mut().filter(|recorded| recorded.allocation == allocation) {
                    recorded.origin.allocation_record.clone_from(&record);
                }
            }
            Entry::Dropped(dropped) => dropped.iter().for_each(|run| _ = runs.remove(run)),
        }
    }
    Ok(Contents { header: *header, runs })
}
