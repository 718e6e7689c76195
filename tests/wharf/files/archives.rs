//! Archives for the tests, with entries that no well-behaved tool would write.

use std::io::{Cursor, Write};

use tar::EntryType;
use zip::write::SimpleFileOptions;

#[derive(Clone, Copy)]
pub enum Entry<'a> {
    File(&'a str, u32, &'a [u8]),
    Directory(&'a str, u32),
    Symlink(&'a str, &'a str),
    HardLink(&'a str, &'a str),
    Pipe(&'a str),
}

/// A relative symlink, a hard link and a 0755 script, beneath a read-only directory.
pub const PACKAGE: &[Entry] = &[
    Entry::Directory("./bin/", 0o555),
    Entry::File("./bin/hello", 0o755, b"#!/bin/sh\necho hello\n"),
    Entry::File("share/deep/data", 0o644, b"data\n"),
    Entry::Symlink("share/greet", "../bin/hello"),
    Entry::HardLink("twin", "share/deep/data"),
];

pub fn tar(entries: &[Entry]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for entry in entries {
        let (kind, path, mode, link, content) = match *entry {
            Entry::File(path, mode, content) => (EntryType::Regular, path, mode, "", content),
            Entry::Directory(path, mode) => (EntryType::Directory, path, mode, "", &[][..]),
            Entry::Symlink(path, target) => (EntryType::Symlink, path, 0o777, target, &[][..]),
            Entry::HardLink(path, original) => (EntryType::Link, path, 0o644, original, &[][..]),
            Entry::Pipe(path) => (EntryType::Fifo, path, 0o644, "", &[][..]),
        };
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(link).unwrap();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(1_000_000_000);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content).unwrap();
    }
    archive.into_inner().unwrap()
}

pub fn tar_gz(entries: &[Entry]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&tar(entries)).unwrap();
    encoder.finish().unwrap()
}

pub fn tar_zst(entries: &[Entry]) -> Vec<u8> {
    zstd::encode_all(&tar(entries)[..], 1).unwrap()
}

/// Leaves out what a zip can't hold.
pub fn zip(entries: &[Entry]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default();
    for entry in entries {
        match *entry {
            Entry::File(path, mode, content) => {
                archive.start_file(path, options.unix_permissions(mode)).unwrap();
                archive.write_all(content).unwrap();
            }
            Entry::Directory(path, mode) => archive.add_directory(path, options.unix_permissions(mode)).unwrap(),
            Entry::Symlink(path, target) => archive.add_symlink(path, target, options).unwrap(),
            Entry::HardLink(..) | Entry::Pipe(_) => {}
        }
    }
    archive.finish().unwrap().into_inner()
}
