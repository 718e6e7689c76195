//! A growing sequence of JSON lines, kept as whole files that are each named by their offset in it.
//!
//! The HDFS client can't read the last block of an open file, so each batch is a file. Small ones are joined as
//! they add up, since the NameNode keeps every file in memory. Files may overlap, and then agree.

use std::{collections::VecDeque, io, ops::Range};

use serde::{Serialize, de::DeserializeOwned};

use super::directory::Directory;

/// Files are joined until one is this large.
const JOINED_BYTES: usize = 1 << 20;
const JOINED_AT_ONCE: usize = 32;
/// How often a reader lists the files afresh when a writer has changed them under it.
const LISTINGS: usize = 5;

pub fn push_line(batch: &mut Vec<u8>, line: &impl Serialize) {
    serde_json::to_writer(&mut *batch, line).expect("a line has only strings for keys");
    batch.push(b'\n');
}

pub fn lines<T: DeserializeOwned>(batch: &[u8]) -> impl Iterator<Item = io::Result<T>> {
    serde_json::Deserializer::from_slice(batch).into_iter().map(|line| Ok(line?))
}

fn name(offset: u64) -> String {
    format!("{offset:016}")
}

fn files(directory: &Directory) -> io::Result<VecDeque<Range<u64>>> {
    let listed = directory.list()?.into_iter();
    let mut files: Vec<_> = listed.filter_map(|file| file.name.parse().ok().map(|at| at..at + file.bytes)).collect();
    files.sort_by_key(|file| file.start);
    Ok(files.into())
}

pub struct Reader {
    directory: Directory,
    offset: u64,
    listed: VecDeque<Range<u64>>,
}

impl Reader {
    pub fn new(directory: Directory) -> Self {
        Self { directory, offset: 0, listed: VecDeque::new() }
    }

    /// The next whole lines, and how many bytes before them are no longer kept. `None` at the present end.
    pub fn next(&mut self) -> io::Result<Option<(u64, Vec<u8>)>> {
        let mut listings = 0;
        loop {
            while self.listed.pop_front_if(|file| file.end <= self.offset).is_some() {}
            let proved = listings == LISTINGS;
            match self.listed.front() {
                None if listings > 0 => return Ok(None),
                Some(file) if file.start <= self.offset || proved => {
                    let start = self.offset.max(file.start);
                    match self.directory.read(&name(file.start), start - file.start) {
                        Ok(batch) if !batch.is_empty() => {
                            let dropped = start - std::mem::replace(&mut self.offset, start + batch.len() as u64);
                            return Ok(Some((dropped, batch)));
                        }
                        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                        failed if proved => return Err(failed.err().unwrap_or(io::ErrorKind::UnexpectedEof.into())),
                        _ => {}
                    }
                }
                _ => {}
            }
            (self.listed, listings) = (files(&self.directory)?, listings + 1);
        }
    }
}

pub struct Writer {
    directory: Directory,
    /// The oldest files go when there is more than this.
    most_bytes: u64,
    files: VecDeque<Range<u64>>,
    /// What the last `small` files hold.
    tail: Vec<u8>,
    small: usize,
}

impl Writer {
    /// Goes on where the last writer stopped.
    pub fn open(directory: Directory, most_bytes: u64) -> io::Result<Self> {
        directory.make()?;
        Ok(Self { files: files(&directory)?, directory, most_bytes, tail: Vec::new(), small: 0 })
    }

    /// After an error, repeat it with the same batch. `AlreadyExists` means that another writer has taken over.
    pub fn append(&mut self, batch: &[u8]) -> io::Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let start = self.files.iter().map(|file| file.end).max().unwrap_or(0);
        if !self.directory.has(&name(start))? {
            self.directory.put(&name(start), batch)?;
        } else if self.directory.read(&name(start), 0)? != batch {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, "another master writes there"));
        }
        self.files.push_back(start..start + batch.len() as u64);
        // The batch is safe, and what is left untidy costs only space.
        if let Err(error) = self.tidy(batch) {
            tracing::warn!("can't tidy {}: {error}", self.directory.url());
            (self.tail, self.small) = (Vec::new(), 0);
        }
        Ok(())
    }

    fn tidy(&mut self, batch: &[u8]) -> io::Result<()> {
        let large = batch.len() >= JOINED_BYTES;
        if !large {
            self.tail.extend(batch);
            self.small += 1;
        }
        let full = large || self.tail.len() >= JOINED_BYTES;
        if self.small > JOINED_AT_ONCE || (full && self.small > 1) {
            let last = self.files.len() - usize::from(large);
            let first = last - self.small;
            self.directory.put(&name(self.files[first].start), &self.tail)?;
            (self.files[first].end, self.small) = (self.files[last - 1].end, 1);
            self.files.drain(first + 1..last).try_for_each(|file| self.directory.join(&name(file.start)).remove())?;
        }
        if full {
            (self.tail, self.small) = (Vec::new(), 0);
        }
        let end = self.files.back().map_or(0, |file| file.end);
        while self.files.len() > self.small
            && let Some(file) = self.files.pop_front_if(|file| end - file.end >= self.most_bytes)
        {
            self.directory.join(&name(file.start)).remove()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scratch() -> (tempfile::TempDir, Directory) {
        let root = tempfile::tempdir().unwrap();
        let url = url::Url::from_file_path(root.path()).unwrap();
        (root, Directory::connect(&url, "ann", &Default::default()).unwrap())
    }

    fn read_on(reader: &mut Reader, into: &mut Vec<u8>) -> u64 {
        let batches = std::iter::from_fn(|| reader.next().unwrap());
        batches.inspect(|(_, batch)| into.extend(batch)).map(|(dropped, _)| dropped).sum()
    }

    #[test]
    fn a_follower_gets_each_byte_once_while_files_are_joined_and_writers_change() {
        let ((_root, directory), mut random) = (scratch(), fastrand::Rng::with_seed(7));
        let mut writer = Writer::open(directory.clone(), u64::MAX).unwrap();
        let (mut reader, mut written, mut read) = (Reader::new(directory.clone()), Vec::new(), Vec::new());
        for round in 0..300 {
            let length = if round % 97 == 50 { JOINED_BYTES } else { random.usize(1..20_000) };
            let batch = vec![round as u8; length];
            writer.append(&batch).unwrap();
            written.extend(batch);
            if round == 120 {
                writer = Writer::open(directory.clone(), u64::MAX).unwrap();
            }
            if random.u8(..8) == 0 {
                read.extend(reader.next().unwrap().unwrap().1);
            }
        }
        assert_eq!(read_on(&mut reader, &mut read), 0);
        assert!(read == written);
        assert!(directory.list().unwrap().len() < 3 * JOINED_AT_ONCE);
    }

    #[test]
    fn the_oldest_is_dropped_past_the_cap_and_a_reader_is_told() {
        let (_root, directory) = scratch();
        let mut writer = Writer::open(directory.clone(), 2 * JOINED_BYTES as u64).unwrap();
        (0..5).for_each(|round| writer.append(&vec![round; JOINED_BYTES]).unwrap());
        let mut kept = Vec::new();
        assert_eq!(read_on(&mut Reader::new(directory), &mut kept), 3 * JOINED_BYTES as u64);
        assert_eq!((kept.len(), kept[0]), (2 * JOINED_BYTES, 3));
    }

    #[test]
    fn a_writer_that_was_replaced_overwrites_nothing() {
        let (_root, directory) = scratch();
        let [mut old, mut new] = [(); 2].map(|()| Writer::open(directory.clone(), u64::MAX).unwrap());
        new.append(b"new\n").unwrap();
        assert_eq!(old.append(b"old\n").unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(Reader::new(directory).next().unwrap().unwrap().1, b"new\n");
    }
}
