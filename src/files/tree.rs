//! Building a copy, entry by entry, so that nothing can land outside it.

use std::{
    ffi::OsStr,
    fs::{File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Component, Path, PathBuf},
    time::SystemTime,
};

use super::{Cause, meter::Meter, stamp::walk};
use crate::platform::directory::{Directory, Kind};

/// Copies a file, or a directory with its symbolic links as they are, to `name`.
pub fn copy(source: &File, parent: &Directory, name: &OsStr, meter: &mut Meter) -> Result<(), Cause> {
    if !source.metadata()?.is_dir() {
        return copy_file(source, &parent.create(name)?, meter);
    }
    let mut tree = Tree::new(parent, name, meter)?;
    walk(&source.try_clone()?.into(), &mut |found| match Kind::of(found.status) {
        Kind::Directory => tree.directory(found.path, found.status.st_mode),
        Kind::File => copy_file(&found.parent.read(found.name)?, &tree.add(found.path, Directory::create)?, tree.meter),
        Kind::Link => {
            let target = found.parent.link_target(found.name)?;
            tree.add(found.path, |parent, name| parent.symlink(name, target.as_ref()))
        }
        Kind::Special => Err(Cause::Special),
    })
}

fn copy_file(from: &File, to: &File, meter: &mut Meter) -> Result<(), Cause> {
    let metadata = from.metadata()?;
    if !metadata.is_file() {
        return Err(Cause::Special);
    }
    meter.admits(metadata.len())?;
    meter.copy(from, to)?;
    Ok(finish(to, metadata.mode(), metadata.modified()?)?)
}

/// Set-id bits are dropped, and the owner can always read.
fn finish(file: &File, mode: u32, modified: SystemTime) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode & 0o777 | 0o400))?;
    file.set_modified(modified)
}

pub struct Tree<'a, 'm> {
    root: Directory,
    /// The directory last written in, where the next entry most likely goes too.
    current: (PathBuf, Directory),
    links: Vec<PathBuf>,
    meter: &'a mut Meter<'m>,
}

impl<'a, 'm> Tree<'a, 'm> {
    pub fn new(parent: &Directory, name: &OsStr, meter: &'a mut Meter<'m>) -> io::Result<Self> {
        parent.make(name, 0o755)?;
        let root = parent.enter(name)?;
        Ok(Self { current: (PathBuf::new(), root.enter("")?), root, links: Vec::new(), meter })
    }

    /// The owner keeps all rights, or the directory could not be filled.
    pub fn directory(&mut self, path: &Path, mode: u32) -> Result<(), Cause> {
        let path = plain(path)?;
        if path.file_name().is_some() {
            self.add(&path, |parent, name| parent.make(name, 0o700))?;
        }
        Ok(self.enter(&path)?.set_own_mode(mode & 0o777 | 0o700)?)
    }

    pub fn file(&mut self, path: &Path, facts: Facts, content: &mut dyn Read) -> Result<(), Cause> {
        self.meter.admits(facts.bytes)?;
        let mut file = self.add(path, Directory::create)?;
        if self.meter.pump(content, Cause::Io, |bytes| file.write_all(bytes))? < facts.bytes {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the archive is cut short").into());
        }
        Ok(finish(&file, facts.mode, facts.modified)?)
    }

    /// Adds a link that must stay within the tree. [`Self::close`] completes that check.
    pub fn symlink(&mut self, path: &Path, target: &Path) -> Result<(), Cause> {
        let path = plain(path)?;
        let depth = target.components().try_fold(path.iter().count().saturating_sub(1), |depth, part| match part {
            Component::Normal(_) => Some(depth + 1),
            Component::CurDir => Some(depth),
            Component::ParentDir => depth.checked_sub(1),
            Component::RootDir | Component::Prefix(_) => None,
        });
        depth.ok_or(Cause::Outside)?;
        self.add(&path, |parent, name| parent.symlink(name, target))?;
        self.links.push(path);
        Ok(())
    }

    pub fn hard_link(&mut self, path: &Path, original: &Path) -> Result<(), Cause> {
        let (path, original) = (plain(path)?, plain(original)?);
        let (above, original_name) = split(&original)?;
        let from = self.root.enter(above)?;
        if Kind::of(&from.status(original_name)?) == Kind::Link {
            // In its new place, the same text may lead somewhere else.
            return self.symlink(&path, from.link_target(original_name)?.as_ref());
        }
        // tar links a file to itself when it is given the same one twice.
        if path == original { Ok(()) } else { self.add(&path, |to, name| to.hard_link(name, &from, original_name)) }
    }

    /// Refuses links that each look harmless but lead out through one another.
    pub fn close(self) -> Result<(), Cause> {
        let mut links = self.links.iter();
        links.try_for_each(|link| if self.root.is_left_by(link)? { Err(Cause::Outside.at(link)) } else { Ok(()) })
    }

    fn add<T>(&mut self, path: &Path, make: impl Fn(&Directory, &OsStr) -> io::Result<T>) -> Result<T, Cause> {
        let path = plain(path)?;
        let (above, name) = split(&path)?;
        self.meter.count(1, 0)?;
        let parent = self.enter(above)?;
        Ok(match make(parent, name) {
            // As with tar, the later of two entries wins.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                parent.unlink(name).and_then(|()| make(parent, name))?
            }
            made => made?,
        })
    }

    fn enter(&mut self, path: &Path) -> Result<&Directory, Cause> {
        if self.current.0.as_os_str() != path.as_os_str() {
            let mut made = 0;
            self.current = (path.to_owned(), self.root.enter_making(path, || made += 1)?);
            self.meter.count(made, 0)?;
        }
        Ok(&self.current.1)
    }
}

/// What an archive says of a file.
pub struct Facts {
    pub bytes: u64,
    pub mode: u32,
    pub modified: SystemTime,
}

pub fn plain(path: &Path) -> Result<PathBuf, Cause> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| if matches!(part, Component::Normal(_)) { Ok(part) } else { Err(Cause::Outside) }).collect()
}

pub fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or_else(|| io::Error::other("an entry has no name"))
}
