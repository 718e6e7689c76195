//! Reading a container's output by offset.
//!
//! A reader keeps only its offset between reads. So a stalled one holds no file open, and with it no disk space.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use super::{
    Archive, Directory, OwnFiles,
    directory::if_usable,
    format::{Index, MOST_SEGMENT_BYTES, Segment},
};
use crate::model::{AllocationId, ContainerId, Layout, Name, Settings, Stream, Timestamp};

/// How often a read lists the files again when rotation keeps removing those that it had listed.
const MOST_LISTINGS: usize = 8;

#[derive(Debug, Clone)]
pub struct Roots {
    /// Those that hold `ALLOCATION/CONTAINER` directories: the node's own first, then any of copies.
    pub directories: Vec<PathBuf>,
    /// A container whose output is elsewhere.
    pub own: Option<OwnFiles>,
}

impl Roots {
    pub fn at(directory: PathBuf) -> Self {
        Self { directories: vec![directory], own: None }
    }

    pub fn of(settings: &Settings) -> Self {
        let copies = Archive::find(settings).map(|archive| archive.root().to_owned());
        Self { directories: [Layout(settings.state_dir.clone()).logs()].into_iter().chain(copies).collect(), own: None }
    }

    /// With `attempt`, the log holds only that attempt's output.
    pub fn open(&self, id: &ContainerId, attempt: Option<u32>) -> io::Result<Log> {
        let mut directories = Vec::new();
        for root in &self.directories {
            directories.extend(if_usable(Directory::of_container(&container_path(root, id)))?);
        }
        let own = self.own.clone().filter(|own| own.container == *id);
        let mut log = Log { directories, own, attempt, segments: Vec::new() };
        log.list()?;
        Ok(log)
    }

    /// Those of an allocation that have printed something.
    pub fn containers(&self, id: AllocationId) -> io::Result<BTreeSet<Name>> {
        let own = self.own.iter().map(|own| &own.container).filter(|own| own.allocation == id);
        let mut names: BTreeSet<_> = own.map(|own| own.name.clone()).collect();
        for root in &self.directories {
            if let Some(directory) = if_usable(Directory::beneath(root, id.to_string().as_ref()))? {
                for name in directory.names()? {
                    names.extend(name?.to_str().and_then(|name| name.parse().ok()));
                }
            }
        }
        Ok(names)
    }

    /// Those that have printed something and that are `wanted`.
    pub fn allocations(&self, wanted: impl Fn(AllocationId) -> bool) -> io::Result<BTreeSet<AllocationId>> {
        let mut ids = BTreeSet::new();
        for root in &self.directories {
            if let Some(directory) = if_usable(Directory::beneath(root, Path::new("")))? {
                for name in directory.names()? {
                    ids.extend(name?.to_str().and_then(|name| name.parse().ok()).filter(|id| wanted(*id)));
                }
            }
        }
        Ok(ids)
    }
}

pub(super) fn container_path(root: &Path, id: &ContainerId) -> PathBuf {
    root.join(id.to_string())
}

/// Bytes of one stream with no gap among them.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// Past the offset that was asked for, if the bytes between were dropped.
    pub offset: u64,
    pub bytes: Vec<u8>,
    /// When asked for: places in `bytes`, rising from 0, and when the bytes from each on were captured.
    pub times: Vec<(usize, Timestamp)>,
}

impl Block {
    pub fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }

    /// The time of the byte at `start`, and the place where the time next changes.
    pub fn time_at(&self, start: usize) -> (Timestamp, usize) {
        let next = self.times.partition_point(|(place, _)| *place <= start);
        let time = next.checked_sub(1).map(|current| self.times[current].1);
        (time.unwrap_or_default(), self.times.get(next).map_or(usize::MAX, |(place, _)| *place).min(self.bytes.len()))
    }
}

/// One container's segments, as they were when it was opened. Open it again to see later ones.
pub struct Log {
    directories: Vec<Directory>,
    own: Option<OwnFiles>,
    attempt: Option<u32>,
    segments: Vec<Segment>,
}

impl Log {
    fn list(&mut self) -> io::Result<()> {
        self.segments.clear();
        self.segments.extend(self.own.iter().flat_map(OwnFiles::segments));
        for directory in self.directories.iter().filter(|_| self.own.is_none()) {
            self.segments.extend(if_usable(Segment::list(directory))?.unwrap_or_default());
        }
        self.segments.retain(|segment| self.attempt.is_none_or(|attempt| attempt == segment.attempt));
        self.segments.sort_unstable();
        self.segments.dedup();
        Ok(())
    }

    pub(super) fn segments(&self, stream: Stream) -> &[Segment] {
        let bound = |past: bool| {
            self.segments.partition_point(|segment| segment.stream < stream || (past && segment.stream == stream))
        };
        &self.segments[bound(false)..bound(true)]
    }

    /// The segment that would hold `offset`, and those after it.
    fn segments_from(&self, stream: Stream, offset: u64) -> &[Segment] {
        let segments = self.segments(stream);
        &segments[segments.partition_point(|segment| segment.offset <= offset).saturating_sub(1)..]
    }

    fn file(&self, name: &str) -> io::Result<Option<File>> {
        self.directories.iter().find_map(|directory| if_usable(directory.open(name)).transpose()).transpose()
    }

    /// The segment's file, and the offset just past its last byte.
    pub(super) fn data(&self, segment: &Segment) -> io::Result<Option<(File, u64)>> {
        let (file, most) = match &self.own {
            Some(own) => (own.open(segment.stream)?, u64::MAX),
            None => (self.file(&segment.data_name())?, MOST_SEGMENT_BYTES),
        };
        let Some(file) = file else { return Ok(None) };
        let end = segment.offset + file.metadata()?.len().min(most);
        Ok(Some((file, end)))
    }

    pub(super) fn index(&self, segment: &Segment) -> io::Result<Option<Index>> {
        self.file(&segment.index_name())?.map(Index::new).transpose()
    }

    /// The offset that the stream's next byte will have.
    pub fn end(&self, stream: Stream) -> io::Result<u64> {
        let Some(last) = self.segments(stream).last() else { return Ok(0) };
        Ok(self.data(last)?.map_or(last.offset, |(_, end)| end))
    }

    /// The time of the first byte at or after `offset`.
    pub(super) fn time_at(&mut self, stream: Stream, offset: u64) -> io::Result<Timestamp> {
        match self.segments_from(stream, offset).first() {
            Some(segment) if segment.offset >= offset => Ok(segment.time),
            _ => Ok(self.read(stream, offset, 1, true)?.time_at(0).0),
        }
    }

    /// Up to `most` bytes from `offset`, or from the first byte after it that is kept.
    /// There are fewer only before a gap or at the end.
    pub fn read(&mut self, stream: Stream, offset: u64, most: usize, timed: bool) -> io::Result<Block> {
        let mut block = self.read_listed(stream, offset, most, timed)?;
        // A listing made during rotation can miss a segment, so only a second one proves a gap.
        let mut proved = false;
        for _ in 0..MOST_LISTINGS {
            if block.offset == offset || (proved && !block.bytes.is_empty()) {
                break;
            }
            let listed = self.segments.clone();
            self.list()?;
            if listed == self.segments {
                break;
            }
            (block, proved) = (self.read_listed(stream, offset, most, timed)?, true);
        }
        Ok(block)
    }

    fn read_listed(&self, stream: Stream, offset: u64, most: usize, timed: bool) -> io::Result<Block> {
        let mut block = Block { offset, ..Block::default() };
        for segment in self.segments_from(stream, offset) {
            if block.bytes.len() == most || (segment.offset > block.end() && !block.bytes.is_empty()) {
                break;
            }
            if segment.offset > block.end() {
                block.offset = segment.offset;
                block.times = if timed { vec![(0, segment.time)] } else { Vec::new() };
            }
            let Some((file, end)) = self.data(segment)? else { continue };
            let (place, position) = (block.bytes.len(), block.end() - segment.offset);
            let count = end.saturating_sub(block.end()).min((most - place) as u64) as usize;
            if count > 0 {
                block.bytes.resize(place + count, 0);
                let count = file.read_at(&mut block.bytes[place..], position)?;
                block.bytes.truncate(place + count);
                if timed {
                    self.add_times(segment, position..position + count as u64, place, &mut block.times)?;
                }
            }
        }
        Ok(block)
    }

    /// Appends the times of these positions in a segment, the first of which is at `place` in a block.
    fn add_times(
        &self,
        segment: &Segment,
        positions: Range<u64>,
        place: usize,
        times: &mut Vec<(usize, Timestamp)>,
    ) -> io::Result<()> {
        let mut add = |place, time| {
            // Marks are in order unless the workload has written its own.
            times.truncate(times.partition_point(|(earlier, _)| *earlier < place));
            times.push((place, time));
        };
        add(place, segment.time);
        let Some(index) = self.index(segment)? else { return Ok(()) };
        let first = index.find(|mark| u64::from(mark.position) <= positions.start)?.saturating_sub(1);
        let last = index.find(|mark| u64::from(mark.position) < positions.end)?;
        for mark in index.marks(first..last.min(first + 1 + positions.end - positions.start))? {
            if u64::from(mark.position) < positions.end {
                add(place + u64::from(mark.position).saturating_sub(positions.start) as usize, mark.time);
            }
        }
        Ok(())
    }
}
