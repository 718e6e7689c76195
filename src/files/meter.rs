//! Counting what one source brings: for its size limit, for progress, and to stop when nobody waits.

use std::{
    fs::File,
    io::{self, Read},
    time::{Duration, Instant},
};

use super::{Cause, stamp::ENTRIES};
use crate::model::Size;

pub const BUFFER_BYTES: usize = 128 << 10;
/// How much the kernel copies between two looks at the meter.
const STRIDE_BYTES: u64 = 32 << 20;
const REPORT_EVERY: Duration = Duration::from_millis(250);

pub struct Meter<'a> {
    limit: u64,
    bytes: u64,
    entries: u64,
    total: Option<u64>,
    reported: Instant,
    report: &'a dyn Fn(String),
    abandoned: &'a dyn Fn() -> bool,
    buffer: Vec<u8>,
}

impl<'a> Meter<'a> {
    /// `report` gets amounts such as `12 MiB of 80 MiB`.
    pub fn new(limit: u64, report: &'a dyn Fn(String), abandoned: &'a dyn Fn() -> bool) -> Self {
        Self {
            limit,
            bytes: 0,
            entries: 0,
            total: None,
            reported: Instant::now(),
            report,
            abandoned,
            buffer: Vec::new(),
        }
    }

    /// Starts again from nothing, and refuses at once a `total` that is past the limit.
    pub fn restart(&mut self, total: Option<u64>) -> Result<(), Cause> {
        (self.bytes, self.entries, self.total) = (0, 0, total);
        self.admits(total.unwrap_or(0))
    }

    /// Refuses if so many more bytes would not fit.
    pub fn admits(&self, bytes: u64) -> Result<(), Cause> {
        if self.bytes.saturating_add(bytes) > self.limit { Err(Cause::TooLarge(Size(self.limit))) } else { Ok(()) }
    }

    pub fn count(&mut self, entries: u64, bytes: u64) -> Result<(), Cause> {
        self.admits(bytes)?;
        self.bytes += bytes;
        self.entries += entries;
        if self.entries > ENTRIES {
            return Err(Cause::TooManyEntries(ENTRIES));
        }
        if self.reported.elapsed() >= REPORT_EVERY {
            self.reported = Instant::now();
            let total = self.total.map(|total| format!(" of {}", Size(total).rounded()));
            (self.report)(Size(self.bytes).rounded() + &total.unwrap_or_default());
        }
        if (self.abandoned)() { Err(Cause::Abandoned) } else { Ok(()) }
    }

    /// Passes all of `reader` to `sink`, and says how much that was.
    pub fn pump(
        &mut self,
        reader: &mut dyn Read,
        unreadable: fn(io::Error) -> Cause,
        mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<u64, Cause> {
        self.buffer.resize(BUFFER_BYTES, 0);
        let before = self.bytes;
        loop {
            match reader.read(&mut self.buffer) {
                Ok(0) => return Ok(self.bytes - before),
                Ok(count) => {
                    self.count(0, count as u64)?;
                    sink(&self.buffer[..count])?;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(unreadable(error)),
            }
        }
    }

    /// Copies within the kernel, which shares the blocks where the file system can.
    pub fn copy(&mut self, from: &File, mut to: &File) -> Result<(), Cause> {
        loop {
            let count = io::copy(&mut from.take(STRIDE_BYTES), &mut to)?;
            self.count(0, count)?;
            if count < STRIDE_BYTES {
                return Ok(());
            }
        }
    }
}
