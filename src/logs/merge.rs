//! The output of many containers in order of time, in whole lines.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    io,
};

use super::{Block, Roots};
use crate::model::{ContainerId, LogQuery, Stream, Timestamp};

/// A longer line comes in parts.
const MOST_LINE_BYTES: usize = 256 << 10;
/// Shared by the streams whose times overlap, down to the least that is worth a read.
const BUFFER_BYTES: usize = 2 << 20;
const LEAST_READ_BYTES: usize = 1 << 10;

/// Lines of one stream that began at the same time.
#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub container: ContainerId,
    pub stream: Stream,
    /// Bytes just before these that are not kept. A piece may hold nothing else.
    pub dropped: u64,
    pub offset: u64,
    pub time: Timestamp,
    pub bytes: Vec<u8>,
}

/// A stream with output still to give. Cursors sort by the time of their next line.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    time: Timestamp,
    container: ContainerId,
    stream: Stream,
    offset: u64,
    /// Where the stream ended when it was added.
    until: u64,
    complete: bool,
}

/// Works in rounds: add containers, then take pieces until there is none. It holds no file between calls.
pub struct Merge {
    roots: Roots,
    query: LogQuery,
    cursors: BinaryHeap<Reverse<Cursor>>,
    /// Lines that were read and not yet taken.
    buffers: HashMap<(ContainerId, Stream), Block>,
    /// When following, where each stream's next round begins.
    reached: HashMap<ContainerId, [u64; 2]>,
}

impl Merge {
    pub fn new(roots: Roots, query: LogQuery) -> Self {
        Self { roots, query, cursors: BinaryHeap::new(), buffers: HashMap::new(), reached: HashMap::new() }
    }

    /// Adds to this round what the container has printed since the last. Call it once a round at most.
    /// Unless it is `complete`, a last line with no newline waits for a later round.
    pub fn add(&mut self, container: &ContainerId, complete: bool) -> io::Result<()> {
        let mut log = self.roots.open(container, self.query.attempt)?;
        let reached = self.reached.get(container).copied();
        let mut starts = reached.unwrap_or_default();
        for &stream in Stream::ALL.iter().filter(|stream| self.query.stream.is_none_or(|only| only == **stream)) {
            // At 0 nothing has been given yet, and the attempt or the time asked for may have come since.
            if starts[stream as usize] == 0 {
                let query = LogQuery { tail: self.query.tail.filter(|_| reached.is_none()), ..self.query.clone() };
                starts[stream as usize] = log.start(stream, &query)?;
            }
            let (offset, until) = (starts[stream as usize], log.end(stream)?);
            if offset < until {
                let time = log.time_at(stream, offset)?;
                self.cursors.push(Reverse(Cursor {
                    time,
                    container: container.clone(),
                    stream,
                    offset,
                    until,
                    complete,
                }));
            }
        }
        if self.query.follow {
            self.reached.insert(container.clone(), starts);
        }
        Ok(())
    }

    /// Containers that are first added after this are given whole, whatever `tail` says.
    pub fn stop_tailing(&mut self) {
        self.query.tail = None;
    }

    pub fn next_piece(&mut self) -> io::Result<Option<Piece>> {
        while let Some(Reverse(mut cursor)) = self.cursors.pop() {
            let key = (cursor.container.clone(), cursor.stream);
            let Some(block) =
                self.buffers.remove(&key).map_or_else(|| self.read_lines(&cursor), |block| Ok(Some(block)))?
            else {
                continue;
            };
            let offset = cursor.offset.max(block.offset);
            let start = (offset - block.offset) as usize;
            let (time, change) = block.time_at(start);
            // Only now is the time of a freshly read line known, and another stream's may come first.
            if time > cursor.time {
                self.buffers.insert(key, block);
                self.cursors.push(Reverse(Cursor { time, ..cursor }));
                continue;
            }
            let last = change.saturating_sub(1).max(start);
            let end = memchr::memchr(b'\n', &block.bytes[last..]).map_or(block.bytes.len(), |place| last + place + 1);
            let piece = Piece {
                container: cursor.container.clone(),
                stream: cursor.stream,
                dropped: offset - cursor.offset,
                offset,
                time,
                bytes: block.bytes[start..end].to_vec(),
            };
            cursor.offset = block.offset + end as u64;
            if let Some(reached) = self.reached.get_mut(&cursor.container) {
                reached[cursor.stream as usize] = cursor.offset;
            }
            if end < block.bytes.len() {
                cursor.time = block.time_at(end).0;
                self.buffers.insert(key, block);
                self.cursors.push(Reverse(cursor));
            } else if cursor.offset < cursor.until {
                self.cursors.push(Reverse(cursor));
            }
            return Ok(Some(piece));
        }
        Ok(None)
    }

    /// `None` if the stream has nothing more for this round.
    fn read_lines(&self, cursor: &Cursor) -> io::Result<Option<Block>> {
        let mut log = self.roots.open(&cursor.container, self.query.attempt)?;
        let share = (BUFFER_BYTES / (self.buffers.len() + 1)).clamp(LEAST_READ_BYTES, MOST_LINE_BYTES / 4);
        let mut block = log.read(cursor.stream, cursor.offset, share, true)?;
        if block.bytes.len() == share && !block.bytes.contains(&b'\n') {
            block = log.read(cursor.stream, cursor.offset, MOST_LINE_BYTES, true)?;
        }
        let before_gap = block.end() < cursor.until;
        match memchr::memrchr(b'\n', &block.bytes) {
            Some(last) => block.bytes.truncate(last + 1),
            None if cursor.complete || before_gap || block.bytes.len() == MOST_LINE_BYTES => {}
            None => block.bytes.clear(),
        }
        Ok(Some(block).filter(|block| block.end() > cursor.offset))
    }
}
