//! A container's log directory.
//!
//! Each stream is a series of segments that hold its exact bytes:
//!
//! ```text
//! stdout.v1.OFFSET.ATTEMPT.TIME.log   the bytes from OFFSET on, the first of them captured at TIME
//! stdout.v1.OFFSET.ATTEMPT.TIME.idx   marks that give the times of later bytes; absent until there is one
//! ```
//!
//! So a task that prints once costs one file. Files only grow, and none grows once a later segment exists.
//! A segment that begins past the end of the one before it follows a gap. An empty one marks where a gap ends.

use std::{
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
};

use super::Directory;
use crate::model::{Stream, Timestamp};

const VERSION: &str = "v1";
/// A mark's position must fit in 32 bits.
pub const MOST_SEGMENT_BYTES: u64 = 1 << 31;

/// What a segment's name says. Segments sort by stream, and then in the order they were written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    pub stream: Stream,
    pub offset: u64,
    pub attempt: u32,
    pub time: Timestamp,
}

impl Segment {
    pub fn data_name(&self) -> String {
        self.name("log")
    }

    pub fn index_name(&self) -> String {
        self.name("idx")
    }

    /// Padded, so that a shell lists them in order.
    fn name(&self, extension: &str) -> String {
        format!("{}.{VERSION}.{:016}.{}.{}.{extension}", self.stream, self.offset, self.attempt, self.time.0)
    }

    fn parse(name: &str) -> Option<Self> {
        let mut parts = name.split('.');
        let segment = Self {
            stream: parts.next()?.parse().ok()?,
            offset: parts.nth(1)?.parse::<i64>().ok()?.try_into().ok()?,
            attempt: parts.next()?.parse().ok()?,
            time: plausible(parts.next()?.parse().ok()?),
        };
        (segment.data_name() == name).then_some(segment)
    }

    /// Either file may be missing.
    pub fn remove(&self, directory: &Directory) {
        let _ = directory.remove(self.data_name());
        let _ = directory.remove(self.index_name());
    }

    /// The segments of both streams, sorted. Other files are passed over.
    pub fn list(directory: &Directory) -> io::Result<Vec<Self>> {
        let mut segments = Vec::new();
        for name in directory.names()? {
            let name = name?;
            let Some(name) = name.to_str().filter(|name| name.ends_with(".log")) else { continue };
            if let Some(segment) = Self::parse(name) {
                segments.push(segment);
            } else if is_of_another_version(name) {
                let message = format!("{name} is in a log format that this Wharf can't read; it reads {VERSION}");
                return Err(io::Error::new(ErrorKind::Unsupported, message));
            }
        }
        segments.sort_unstable();
        Ok(segments)
    }
}

fn is_of_another_version(name: &str) -> bool {
    let mut parts = name.split('.');
    parts.next().is_some_and(|stream| stream.parse::<Stream>().is_ok())
        && parts.next().is_some_and(|version| {
            version != VERSION && version.strip_prefix('v').is_some_and(|number| number.parse::<u32>().is_ok())
        })
}

/// A workload can write any number here, and a time past the year 9999 can't be printed.
fn plausible(micros: u64) -> Timestamp {
    Timestamp(micros.min(253_402_300_799_000_000))
}

/// The bytes of a segment from `position` up to the next mark were captured at `time`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mark {
    pub position: u32,
    pub time: Timestamp,
}

impl Mark {
    pub const BYTES: usize = 12;

    pub fn encode(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&self.position.to_le_bytes());
        bytes[4..].copy_from_slice(&self.time.0.to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let [a, b, c, d, time @ ..] = *bytes;
        Self { position: u32::from_le_bytes([a, b, c, d]), time: plausible(u64::from_le_bytes(time)) }
    }
}

/// A segment's marks, as many as there were when it was opened.
pub struct Index {
    file: File,
    count: u64,
}

impl Index {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { count: file.metadata()?.len() / Mark::BYTES as u64, file })
    }

    /// Those of the marks with these numbers that exist.
    pub fn marks(&self, numbers: Range<u64>) -> io::Result<Vec<Mark>> {
        let mut bytes = vec![0; numbers.end.min(self.count).saturating_sub(numbers.start) as usize * Mark::BYTES];
        let length = self.file.read_at(&mut bytes, numbers.start * Mark::BYTES as u64)?;
        Ok(bytes[..length].as_chunks().0.iter().map(Mark::decode).collect())
    }

    /// The number of the first mark that is not `before`, by bisection.
    pub fn find(&self, before: impl Fn(&Mark) -> bool) -> io::Result<u64> {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            if self.marks(middle..middle + 1)?.first().is_some_and(&before) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low)
    }
}
