//! Reading zip, jar, tar, tar.gz and tar.zst archives, told apart by their content.

use std::{
    cell::Cell,
    ffi::OsStr,
    fs::File,
    io::{self, BufReader, Cursor, Read},
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::Path,
    sync::mpsc::{Receiver, sync_channel},
    thread,
    time::{Duration, SystemTime},
};

use regex::Regex;
use tar::EntryType;

use super::{
    Cause,
    meter::{BUFFER_BYTES, Meter},
    tree::{Facts, Tree},
};
use crate::platform::directory::Directory;

/// The most that a tar may hold between the contents of two files. Names are read into memory whole.
const HEADER_BYTES: u64 = 16 << 20;
const LINK_BYTES: u64 = 4_096;
/// Decompressed pieces that wait to be written.
const PIECES_AHEAD: usize = 8;

/// Unpacks `archive` into a new directory called `name`.
pub fn unpack(archive: &File, parent: &Directory, name: &OsStr, meter: &mut Meter) -> Result<(), Cause> {
    if archive.metadata()?.is_dir() {
        return Err(Cause::NotAFile);
    }
    let mut start = [0; 262];
    archive.read_at(&mut start, 0)?;
    let mut tree = Tree::new(parent, name, meter)?;
    let input = BufReader::with_capacity(BUFFER_BYTES, archive);
    match start {
        [0x1f, 0x8b, ..] => untar_compressed(flate2::bufread::MultiGzDecoder::new(input), &mut tree)?,
        // The second is a skippable frame, which `pzstd` begins with.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            untar_compressed(zstd::Decoder::with_buffer(input)?, &mut tree)?;
        }
        [.., b'u', b's', b't', b'a', b'r'] => untar(input, &mut tree)?,
        // A zip is known by its end: anything may come before it.
        _ => unzip(archive, &mut tree, |_| true)?,
    }
    tree.close()
}

/// Unpacks the files of a jar that match, and keeps the jar among them as `jar_name`.
pub fn unpack_matching(mut jar: &File, jar_name: &OsStr, pattern: &Regex, mut tree: Tree) -> Result<(), Cause> {
    let metadata = jar.metadata()?;
    tree.file(
        jar_name.as_ref(),
        Facts { bytes: metadata.len(), mode: 0o644, modified: metadata.modified()? },
        &mut jar,
    )?;
    unzip(jar, &mut tree, |name| !name.ends_with('/') && pattern.is_match(name))?;
    tree.close()
}

/// Decompresses on a second thread, as `tar` does in a second process.
fn untar_compressed(mut decoder: impl Read + Send, tree: &mut Tree) -> Result<(), Cause> {
    thread::scope(|scope| {
        let (sender, pieces) = sync_channel(PIECES_AHEAD);
        thread::Builder::new().spawn_scoped(scope, move || {
            loop {
                let mut piece = Vec::with_capacity(BUFFER_BYTES);
                let read = decoder.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut piece);
                let last = !matches!(read, Ok(BUFFER_BYTES));
                if sender.send(read.map(|_| piece)).is_err() || last {
                    return;
                }
            }
        })?;
        untar(Pieces { pieces, current: Cursor::default() }, tree)
    })
}

struct Pieces {
    pieces: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(self.pieces.recv().unwrap_or(Ok(Vec::new()))?);
        }
        self.current.read(buffer)
    }
}

/// Fails once it has read what `allowance` held.
struct Rationed<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("the archive's headers or padding are too large"))?);
        Ok(count)
    }
}

fn untar(inner: impl Read, tree: &mut Tree) -> Result<(), Cause> {
    let allowance = &Cell::new(HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed { inner, allowance });
    let unreadable = |error: io::Error| io::Error::new(error.kind(), format!("it is not a whole tar archive: {error}"));
    for entry in archive.entries()? {
        let mut entry = entry.map_err(unreadable)?;
        let path = entry.path()?.into_owned();
        allowance.set(u64::MAX);
        add_tar_entry(&mut entry, &path, tree).map_err(|cause| cause.at(path))?;
        allowance.set(HEADER_BYTES);
    }
    // A compressed stream's checksum comes after the last entry.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable)?;
    Ok(())
}

fn add_tar_entry(entry: &mut tar::Entry<impl Read>, path: &Path, tree: &mut Tree) -> Result<(), Cause> {
    let header = entry.header();
    match header.entry_type() {
        EntryType::Directory => tree.directory(path, header.mode()?),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime().unwrap_or(0)));
            let modified = modified.unwrap_or(SystemTime::UNIX_EPOCH);
            tree.file(path, Facts { bytes: entry.size(), mode: header.mode()?, modified }, entry)
        }
        EntryType::Symlink => tree.symlink(path, &entry.link_name()?.unwrap_or_default()),
        EntryType::Link => tree.hard_link(path, &entry.link_name()?.unwrap_or_default()),
        // `git archive` puts the commit's id in one.
        EntryType::XGlobalHeader => Ok(()),
        _ => Err(Cause::Special),
    }
}

fn unzip(file: &File, tree: &mut Tree, wanted: impl Fn(&str) -> bool) -> Result<(), Cause> {
    let mut archive = zip::ZipArchive::new(BufReader::new(file))?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let path = entry.name()?.into_owned();
        if wanted(&path) {
            add_zip_entry(&mut entry, path.as_ref(), tree).map_err(|cause| cause.at(path))?;
        }
    }
    Ok(())
}

fn add_zip_entry(entry: &mut zip::read::ZipFile<impl Read>, path: &Path, tree: &mut Tree) -> Result<(), Cause> {
    let mode = entry.unix_mode().filter(|mode| mode & 0o777 != 0);
    if entry.is_dir() {
        tree.directory(path, mode.unwrap_or(0o755))
    } else if entry.is_symlink() {
        let mut target = Vec::new();
        entry.take(LINK_BYTES).read_to_end(&mut target)?;
        tree.symlink(path, OsStr::from_bytes(&target).as_ref())
    } else {
        // A zip's times name no zone, so they are read as UTC.
        let modified = entry.last_modified().and_then(|time| humantime::parse_rfc3339_weak(&time.to_string()).ok());
        let modified = modified.unwrap_or(SystemTime::UNIX_EPOCH);
        tree.file(path, Facts { bytes: entry.size(), mode: mode.unwrap_or(0o644), modified }, entry)
    }
}
