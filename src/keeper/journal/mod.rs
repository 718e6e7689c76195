//! A keeper's record of its runs, which the daemon reads when the keeper can't tell it.
//!
//! Each line is a CRC-32 in hexadecimal, a space, and an [`Entry`] in JSON. Zeros follow the last:
//! room is reserved before a run starts, so that a full disk can't lose its exit. Nothing is synced,
//! since the journal needs to survive only processes, not the machine.

mod reader;
mod writer;

use std::sync::Arc;

pub use reader::{Contents, Recorded, Unreadable, read};
use serde::{Deserialize, Serialize};
pub use writer::Journal;

use super::{Record, RunStatus, protocol::Header};
use crate::{
    model::{AllocationId, Environment, RunId},
    platform::process::Identity,
};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Header(Box<Header>),
    /// Of the runs that follow.
    Environment(Arc<Environment>),
    /// It may start at any moment from now on.
    Starting {
        allocation: AllocationId,
        run: RunId,
        allocation_record: Record,
        container_record: Record,
    },
    Status {
        run: RunId,
        status: RunStatus,
        identity: Option<Identity>,
    },
    /// Replaces the allocation's record in the runs so far.
    Updated {
        allocation: AllocationId,
        record: Record,
    },
    /// They never started, or their ends are in the store.
    Dropped(Vec<RunId>),
}

const CHECKSUM_BYTES: usize = 9;

fn checksum(json: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut text = [b' '; CHECKSUM_BYTES];
    hex::encode_to_slice(crc32fast::hash(json).to_be_bytes(), &mut text[..8]).expect("four bytes take eight digits");
    text
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, fs};

    use super::*;
    use crate::{
        keeper::{home::KeeperId, protocol::VERSION, record},
        model::{Now, Outcome},
        platform::isolation::Site,
    };

    fn header(version: u32) -> Header {
        Header {
            version,
            home: "h".into(),
            keeper: KeeperId(1),
            boot: "b".into(),
            identity: Identity::of_living(1),
            site: Site::Polling,
        }
    }

    #[test]
    fn trimming_and_restoring_keep_exactly_the_runs_that_are_not_forgotten() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("journal");
        let mut journal = Journal::create(path.clone(), header(VERSION)).unwrap();
        let mut random = fastrand::Rng::with_seed(7);
        let mut expected = BTreeMap::new();
        let mut env = Arc::new(Environment::new());
        for number in 0..2_000 {
            let (run, allocation) = (RunId(number), AllocationId(number / 3));
            if random.u8(..20) == 0 {
                env = Arc::new([("N".into(), number.to_string().into())].into());
            }
            journal.begin(allocation, run, &env, record(&-1), record(&"c".repeat(1_000))).unwrap();
            let status =
                RunStatus::Ended { outcome: Outcome::exited(number as i32), started: None, ended: Now::default() };
            journal.append(&Entry::Status { run, status: status.clone(), identity: None });
            expected.insert(run, (allocation, status, env.clone(), "-1".to_owned()));
            if random.u8(..5) == 0 {
                journal.append(&Entry::Updated { allocation, record: record(&number) });
                expected.values_mut().filter(|run| run.0 == allocation).for_each(|run| run.3 = number.to_string());
            }
            if expected.len() > 8 {
                let old = *random.choice(expected.keys()).unwrap();
                expected.remove(&old);
                journal.append(&Entry::Dropped(vec![old]));
            }
            journal.flush();
            if random.u8(..) == 0 {
                fs::remove_file(&path).unwrap();
                journal.tidy();
            }
            if random.u8(..50) == 0 {
                let found = read(&path).unwrap().runs.into_iter();
                let found = found.map(|(id, r)| {
                    (id, (r.allocation, r.status, r.origin.env, r.origin.allocation_record.to_string()))
                });
                assert_eq!(found.collect::<BTreeMap<_, _>>(), expected);
            }
        }
        assert!(fs::metadata(&path).unwrap().len() < 1 << 20);
    }

    #[test]
    fn a_damaged_line_is_skipped_and_a_later_version_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("journal");
        let mut journal = Journal::create(path.clone(), header(VERSION)).unwrap();
        for run in [RunId(1), RunId(2)] {
            journal
                .begin(AllocationId(1), run, &Arc::default(), record(&()), record(&format!("record {run}")))
                .unwrap();
        }
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("record 1", "record 9")).unwrap();
        assert_eq!(read(&path).unwrap().runs.into_keys().collect::<Vec<_>>(), [RunId(2)]);

        let later = directory.path().join("later");
        Journal::create(later.clone(), header(VERSION + 1)).unwrap();
        assert!(matches!(read(&later), Err(Unreadable::LaterVersion)));
    }
}
