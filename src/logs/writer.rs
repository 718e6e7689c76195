//! Capturing one attempt's output. This runs in the keeper, so it keeps no buffer and starts no thread.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, ErrorKind, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::FileExt,
    },
    path::PathBuf,
};

use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};

use super::{
    Directory,
    format::{MOST_SEGMENT_BYTES, Mark, Segment},
};
use crate::model::{Size, Stream, Timestamp};

/// Rotation drops one of these parts of the cap at a time.
const PARTS: u64 = 8;
/// What the smallest file takes on disk.
const BLOCK_BYTES: u64 = 4_096;
/// Per stream. Each attempt that prints begins a segment.
const MOST_SEGMENTS: usize = 1_000;
/// How finely times are kept, and how finely once a segment's index has outgrown its share.
const FINE_MICROS: u64 = 1_000;
const COARSE_MICROS: u64 = 1_000_000;
/// The size that a pipe grows to once it has been found full.
const BUSY_PIPE_BYTES: usize = 1 << 20;
const FULL_PIPE_BYTES: usize = 60 << 10;

pub struct LogWriter {
    path: PathBuf,
    directory: Option<Directory>,
    attempt: u32,
    streams: [StreamWriter; 2],
    /// The stream that wrote last, and when.
    latest: Option<(Stream, Timestamp)>,
}

impl LogWriter {
    /// Does no I/O. `path` is `LOGS/ALLOCATION/CONTAINER`, and `cap` is what each stream keeps, at least 32 KiB.
    pub fn new(path: PathBuf, cap: Size, attempt: u32) -> Self {
        let stream = || StreamWriter { cap: cap.0.max(PARTS * BLOCK_BYTES), ..StreamWriter::default() };
        Self { path, directory: None, attempt, streams: [stream(), stream()], latest: None }
    }

    /// Never fails: what can't be stored is dropped, and leaves a gap in the offsets.
    pub fn write(&mut self, stream: Stream, mut bytes: &[u8], time: Timestamp) {
        while !bytes.is_empty() {
            match self.store(stream, bytes, time) {
                Ok(count) => bytes = &bytes[count..],
                Err(_) => return self.streams[stream as usize].skip(self.directory.as_ref(), bytes.len()),
            }
        }
    }

    /// Captures what `pipe` holds, and answers as one `read` of it would: the bytes taken, or 0 at its end.
    pub fn pump(&mut self, stream: Stream, pipe: impl AsFd, time: Timestamp) -> io::Result<usize> {
        // A plain read comes first, so that no file is made for a pipe that has only closed.
        let mut buffer = [0; BLOCK_BYTES as usize];
        let read = nix::unistd::read(&pipe, &mut buffer)?;
        self.write(stream, &buffer[..read], time);
        match &self.directory {
            Some(directory) if read == buffer.len() => {
                Ok(read + self.streams[stream as usize].splice(directory, pipe.as_fd()))
            }
            _ => Ok(read),
        }
    }

    /// Marks a gap that runs to the end, so that readers see it and the next attempt's offsets follow it.
    pub fn finish(mut self) {
        let Some((_, time)) = self.latest else { return };
        for &stream in Stream::ALL {
            let writer = &self.streams[stream as usize];
            if writer.dropping && self.open_directory().is_ok() {
                let offset = self.streams[stream as usize].offset;
                let name = Segment { stream, offset, attempt: self.attempt, time }.data_name();
                // If not even an empty file can be made, there is nowhere left to say so.
                let _ = self.directory.as_ref().map(|directory| directory.create(name));
            }
        }
    }

    fn store(&mut self, stream: Stream, bytes: &[u8], time: Timestamp) -> io::Result<usize> {
        let interleaved = self.latest.replace((stream, time)).is_some_and(|(last, _)| last != stream);
        self.open_directory()?;
        let directory = self.directory.as_ref().ok_or(ErrorKind::NotFound)?;
        let writer = &mut self.streams[stream as usize];
        let segment = Segment { stream, offset: writer.offset, attempt: self.attempt, time };
        if writer.room() > 0 {
            writer.mark(directory, time, interleaved);
        } else if let Err(error) = writer.begin(directory, segment) {
            if error.kind() != ErrorKind::NotFound {
                return Err(error);
            }
            // Someone removed the directory, to free the disk perhaps.
            let (directory, _) = Directory::make_for_container(&self.path)?;
            let directory = self.directory.insert(directory);
            writer.begin(directory, segment)?;
            return writer.append(directory, bytes);
        }
        writer.append(directory, bytes)
    }

    /// Makes the directory, or takes over from the attempts that have written there.
    fn open_directory(&mut self) -> io::Result<()> {
        if self.directory.is_some() {
            return Ok(());
        }
        let (directory, new) = Directory::make_for_container(&self.path)?;
        let earlier = if new { Vec::new() } else { Segment::list(&directory)? };
        for segment in earlier {
            let writer = &mut self.streams[segment.stream as usize];
            let size = |name| directory.stat(name).map_or(0, |stat| stat.st_size as u64);
            let kept = Kept { segment, data: size(segment.data_name()), index: size(segment.index_name()) };
            writer.inherit(kept);
        }
        for writer in &mut self.streams {
            writer.resume();
        }
        self.directory = Some(directory);
        Ok(())
    }
}

/// A segment on disk, and the sizes of its two files.
struct Kept {
    segment: Segment,
    data: u64,
    index: u64,
}

impl Kept {
    /// What it counts against the cap. This keeps the indexes under a quarter of it.
    fn weight(&self) -> u64 {
        self.data.max(self.index.saturating_mul(4)).clamp(BLOCK_BYTES, MOST_SEGMENT_BYTES)
    }
}

/// The segment being written.
struct Open {
    kept: Kept,
    data: File,
    index: Option<File>,
    marked: Timestamp,
}

#[derive(Default)]
struct StreamWriter {
    cap: u64,
    /// Of the next byte. Until `resumed`, it counts from this attempt's first.
    offset: u64,
    resumed: bool,
    closed: VecDeque<Kept>,
    closed_weight: u64,
    open: Option<Open>,
    /// The latest bytes were not stored.
    dropping: bool,
    pipe_grown: bool,
}

impl StreamWriter {
    fn inherit(&mut self, kept: Kept) {
        if !self.resumed {
            self.keep(kept);
        }
    }

    fn resume(&mut self) {
        if !std::mem::replace(&mut self.resumed, true) {
            self.offset += self.closed.back().map_or(0, |last| last.segment.offset + last.data.min(MOST_SEGMENT_BYTES));
        }
    }

    fn keep(&mut self, kept: Kept) {
        self.closed_weight += kept.weight();
        self.closed.push_back(kept);
    }

    fn segment_bytes(&self) -> u64 {
        (self.cap / PARTS).min(MOST_SEGMENT_BYTES)
    }

    /// How many more bytes the open segment takes.
    fn room(&self) -> usize {
        match &self.open {
            Some(open) if open.kept.index * 4 < self.segment_bytes() => {
                (self.segment_bytes() - open.kept.data) as usize
            }
            _ => 0,
        }
    }

    fn begin(&mut self, directory: &Directory, segment: Segment) -> io::Result<()> {
        if let Some(open) = self.open.take() {
            self.keep(open.kept);
        }
        let data = directory.create(segment.data_name())?;
        self.open = Some(Open { kept: Kept { segment, data: 0, index: 0 }, data, index: None, marked: segment.time });
        Ok(())
    }

    /// Comes before the bytes it describes, so that a reader who sees them also sees their time.
    fn mark(&mut self, directory: &Directory, time: Timestamp, interleaved: bool) {
        let share = self.segment_bytes() / 8;
        let Some(open) = &mut self.open else { return };
        let step = match open.kept.index < share + open.kept.data / 8 {
            true if interleaved => 1,
            true => FINE_MICROS,
            false => COARSE_MICROS,
        };
        if time.0.abs_diff(open.marked.0) < step {
            return;
        }
        if open.index.is_none() {
            open.index = directory.create(open.kept.segment.index_name()).ok();
        }
        // A mark that fails costs only precision. The next one overwrites any part of it that was written.
        let mark = Mark { position: open.kept.data as u32, time }.encode();
        let at = open.kept.index;
        if open.index.as_ref().is_some_and(|index| index.write_all_at(&mark, at).is_ok()) {
            open.kept.index += Mark::BYTES as u64;
            open.marked = time;
        }
    }

    fn append(&mut self, directory: &Directory, bytes: &[u8]) -> io::Result<usize> {
        let most = self.segment_bytes();
        let open = self.open.as_mut().ok_or(ErrorKind::NotFound)?;
        let count = open.data.write(&bytes[..bytes.len().min((most - open.kept.data) as usize)])?;
        if count == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
        self.advance(directory, count);
        Ok(count)
    }

    /// Moves bytes from the pipe to the file inside the kernel. On any failure they stay for the next plain read.
    fn splice(&mut self, directory: &Directory, pipe: BorrowedFd) -> usize {
        let most = self.room().min(BUSY_PIPE_BYTES);
        let Some(open) = &self.open else { return 0 };
        let count = splice(pipe, None, &open.data, None, most, SpliceFFlags::SPLICE_F_NONBLOCK).unwrap_or(0);
        if count >= FULL_PIPE_BYTES && !std::mem::replace(&mut self.pipe_grown, true) {
            // Refused once the user's pipes are over their quota, which only makes capture slower.
            let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(BUSY_PIPE_BYTES as i32));
        }
        self.advance(directory, count);
        count
    }

    /// Counts stored bytes, and drops the oldest segments to stay under the cap.
    fn advance(&mut self, directory: &Directory, count: usize) {
        let Some(open) = &mut self.open else { return };
        open.kept.data += count as u64;
        self.offset += count as u64;
        self.dropping = false;
        while self.closed_weight + open.kept.weight() > self.cap || self.closed.len() >= MOST_SEGMENTS {
            let Some(oldest) = self.closed.pop_front() else { break };
            self.closed_weight -= oldest.weight();
            oldest.segment.remove(directory);
        }
    }

    /// Ends the open segment, because the next byte stored will not follow its last.
    fn skip(&mut self, directory: Option<&Directory>, count: usize) {
        self.offset += count as u64;
        self.dropping = true;
        match (self.open.take(), directory) {
            (Some(open), Some(directory)) if open.kept.data == 0 => open.kept.segment.remove(directory),
            (Some(open), _) => self.keep(open.kept),
            (None, _) => {}
        }
    }
}
