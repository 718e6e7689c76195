//! Appending to a journal, and trimming it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
};

use super::{CHECKSUM_BYTES, Entry, checksum};
use crate::{
    keeper::{Record, home::KeeperId, protocol::Header},
    model::{AllocationId, Environment, RunId},
};

/// Room kept for the later entries of each run.
const RUN_BYTES: u64 = 1 << 10;
const BLOCK_BYTES: u64 = 4 << 10;
/// It is rewritten once this much of it is no longer needed: while busy, and at a periodic check.
const WASTE_BYTES: u64 = 256 << 10;
const QUIET_WASTE_BYTES: u64 = 8 << 10;

pub struct Journal {
    path: PathBuf,
    file: File,
    written: u64,
    reserved: u64,
    /// What follows `written`, until a write succeeds.
    pending: Vec<u8>,
    /// The lines that are still needed. Their text stays on disk.
    lines: Vec<Line>,
    env: Option<Arc<Environment>>,
}

struct Line {
    subject: Subject,
    offset: u64,
    length: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    Header,
    Environment,
    Start(AllocationId, RunId),
    Status(RunId),
    Update(AllocationId),
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn reserve(file: &File, bytes: u64) -> io::Result<u64> {
    let bytes = bytes.next_multiple_of(BLOCK_BYTES);
    match fallocate(file, FallocateFlags::empty(), 0, bytes as i64) {
        Ok(()) | Err(Errno::EOPNOTSUPP) => Ok(bytes),
        Err(errno) => Err(errno.into()),
    }
}

impl Journal {
    pub fn create(path: PathBuf, header: Header) -> io::Result<Self> {
        let file = open(&path)?;
        let mut journal = Self { path, file, written: 0, reserved: 0, pending: vec![], lines: vec![], env: None };
        journal.append(&Entry::Header(Box::new(header)));
        journal.make_room().and_then(|()| journal.write()).inspect_err(|_| journal.remove())?;
        Ok(journal)
    }

    /// The keeper that a file in the journals' directory belongs to.
    pub fn owner(path: &Path) -> Option<KeeperId> {
        KeeperId::parse(path.file_stem()?.to_str()?)
    }

    /// Removes a journal, and any half-written successor.
    pub fn delete(path: &Path) {
        _ = fs::remove_file(path.with_extension("new"));
        _ = fs::remove_file(path);
    }

    pub fn remove(&self) {
        Self::delete(&self.path);
    }

    /// Records at once that a run is about to start. If this fails, it must not.
    pub fn begin(
        &mut self,
        allocation: AllocationId,
        run: RunId,
        env: &Arc<Environment>,
        allocation_record: Record,
        container_record: Record,
    ) -> io::Result<()> {
        let (pending, lines) = (self.pending.len(), self.lines.len());
        if !self.env.as_ref().is_some_and(|last| Arc::ptr_eq(last, env)) {
            self.append(&Entry::Environment(Arc::clone(env)));
        }
        self.append(&Entry::Starting { allocation, run, allocation_record, container_record });
        let result = self.make_room().and_then(|()| self.write());
        self.env = result.is_ok().then(|| Arc::clone(env));
        if result.is_err() {
            self.pending.truncate(pending);
            self.lines.truncate(lines);
        }
        result
    }

    /// It reaches the file with the next `flush` or `begin`.
    pub fn append(&mut self, entry: &Entry) {
        let start = self.pending.len();
        self.pending.extend([0; CHECKSUM_BYTES]);
        serde_json::to_writer(&mut self.pending, entry).expect("every entry has a JSON form");
        let (sum, json) = self.pending[start..].split_at_mut(CHECKSUM_BYTES);
        sum.copy_from_slice(&checksum(json));
        self.pending.push(b'\n');
        let subject = match *entry {
            Entry::Header(_) => Subject::Header,
            Entry::Environment(_) => Subject::Environment,
            Entry::Starting { allocation, run, .. } => Subject::Start(allocation, run),
            Entry::Status { run, .. } => Subject::Status(run),
            Entry::Updated { allocation, .. } => Subject::Update(allocation),
            Entry::Dropped(ref runs) => return self.drop_lines(runs),
        };
        if matches!(subject, Subject::Update(_)) {
            self.lines.retain(|line| line.subject != subject);
        }
        self.lines.push(Line {
            subject,
            offset: self.written + start as u64,
            length: (self.pending.len() - start) as u64,
        });
    }

    /// `runs` are in ascending order.
    fn drop_lines(&mut self, runs: &[RunId]) {
        let mut before = std::mem::take(&mut self.lines);
        before.retain(|line| match line.subject {
            Subject::Start(_, run) | Subject::Status(run) => runs.binary_search(&run).is_err(),
            _ => true,
        });
        for line in before {
            let starts = |id| self.lines.iter().any(|line| matches!(line.subject, Subject::Start(of, _) if of == id));
            match line.subject {
                Subject::Update(allocation) if !starts(allocation) => continue,
                Subject::Environment => _ = self.lines.pop_if(|last| last.subject == Subject::Environment),
                _ => {}
            }
            self.lines.push(line);
        }
    }

    /// What fails to be written is tried again the next time.
    pub fn flush(&mut self) {
        if !self.pending.is_empty() && self.write().is_ok() && self.wastes(WASTE_BYTES) {
            _ = self.rewrite(self.reserved.min(2 * WASTE_BYTES));
        }
    }

    pub fn is_behind(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Trims it, and puts it back if it has been deleted or cut short.
    pub fn tidy(&mut self) {
        let in_place = fs::metadata(&self.path).is_ok_and(|file| file.len() >= self.written);
        if self.write().is_ok() && (!in_place || self.wastes(QUIET_WASTE_BYTES)) {
            _ = self.rewrite(0);
        }
    }

    fn wastes(&self, bytes: u64) -> bool {
        self.written > bytes && {
            let needed: u64 = self.lines.iter().map(|line| line.length).sum();
            self.written - needed > bytes.max(needed)
        }
    }

    fn spare_bytes(&self) -> u64 {
        RUN_BYTES * (1 + self.lines.iter().filter(|line| matches!(line.subject, Subject::Start(..))).count() as u64)
    }

    fn make_room(&mut self) -> io::Result<()> {
        let needed = self.written + self.pending.len() as u64 + self.spare_bytes();
        if needed > self.reserved {
            self.reserved = reserve(&self.file, needed + needed / 2).or_else(|_| reserve(&self.file, needed))?;
        }
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.pending, self.written)?;
        self.written += self.pending.len() as u64;
        self.pending.clear();
        self.pending.shrink_to(BLOCK_BYTES as usize);
        Ok(())
    }

    /// Replaces the file in one step, so that a reader sees the old one or the new.
    fn rewrite(&mut self, room: u64) -> io::Result<()> {
        let mut bytes = Vec::new();
        for line in &self.lines {
            let start = bytes.len();
            bytes.resize(start + line.length as usize, 0);
            self.file.read_exact_at(&mut bytes[start..], line.offset)?;
        }
        let successor = self.path.with_extension("new");
        let replace = || {
            let file = open(&successor)?;
            let reserved = reserve(&file, room.max(bytes.len() as u64 + self.spare_bytes()))?;
            file.write_all_at(&bytes, 0)?;
            fs::rename(&successor, &self.path).map(|()| (file, reserved))
        };
        (self.file, self.reserved) = replace().inspect_err(|_| _ = fs::remove_file(&successor))?;
        self.written = 0;
        for line in &mut self.lines {
            line.offset = self.written;
            self.written += line.length;
        }
        Ok(())
    }
}
