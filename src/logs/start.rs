//! Where a query begins in a stream.

use std::{io, os::unix::fs::FileExt};

use super::Log;
use crate::model::{LogQuery, Stream, Timestamp};

const BACKWARD_BYTES: u64 = 32 << 10;
/// How far `since` goes back for the start of the line that it falls in.
const MOST_LINE_BYTES: u64 = 64 << 10;

impl Log {
    /// The latest of the places that `offset`, `attempt`, `since` and `tail` name.
    pub fn start(&self, stream: Stream, query: &LogQuery) -> io::Result<u64> {
        let mut start = query.offset.unwrap_or(0);
        // These ask for some of what is kept, so what was dropped before it is no gap to them.
        if query.attempt.is_some() || query.since.is_some() || query.tail.is_some() {
            start = start.max(self.segments(stream).first().map_or(0, |first| first.offset));
        }
        if let Some(since) = query.since {
            start = match self.first_byte_since(stream, since)? {
                Some(first) => {
                    self.lines_back(stream, start.max(first.saturating_sub(MOST_LINE_BYTES)), first + 1, 1)?
                }
                None => start.max(self.end(stream)?),
            };
        }
        match query.tail {
            Some(0) => Ok(start.max(self.end(stream)?)),
            Some(lines) => self.lines_back(stream, start, self.end(stream)?, lines),
            None => Ok(start),
        }
    }

    fn first_byte_since(&self, stream: Stream, since: Timestamp) -> io::Result<Option<u64>> {
        let segments = self.segments(stream);
        let later = segments.iter().position(|segment| segment.time >= since).unwrap_or(segments.len());
        if let Some(segment) = segments[..later].last()
            && let Some(index) = self.index(segment)?
        {
            let number = index.find(|mark| mark.time < since)?;
            if let Some(mark) = index.marks(number..number + 1)?.first() {
                return Ok(Some(segment.offset + u64::from(mark.position)));
            }
        }
        Ok(segments.get(later).map(|segment| segment.offset))
    }

    /// The start of the last `lines` lines before `end`, but no earlier than `floor`. It reads only those lines.
    fn lines_back(&self, stream: Stream, floor: u64, end: u64, mut lines: u64) -> io::Result<u64> {
        let mut buffer = Vec::new();
        // Whether or not the last byte is a newline, it belongs to the last line.
        let mut upper = end.saturating_sub(1);
        for segment in self.segments(stream).iter().rev() {
            let lowest = segment.offset.max(floor);
            if upper <= lowest {
                continue;
            }
            let Some((file, segment_end)) = self.data(segment)? else { continue };
            upper = upper.min(segment_end);
            while upper > lowest {
                let lower = upper.saturating_sub(BACKWARD_BYTES).max(lowest);
                buffer.resize((upper - lower) as usize, 0);
                let count = file.read_at(&mut buffer, lower - segment.offset)?;
                for place in memchr::memrchr_iter(b'\n', &buffer[..count]) {
                    lines -= 1;
                    if lines == 0 {
                        return Ok(lower + place as u64 + 1);
                    }
                }
                upper = lower;
            }
        }
        Ok(floor)
    }
}
