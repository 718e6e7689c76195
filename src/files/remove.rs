//! Deleting a tree that a workload made.

use std::{
    ffi::{OsStr, OsString},
    io::{self, ErrorKind},
    path::Path,
};

use super::turns;
use crate::platform::directory::Directory;

/// Deletes a file or a tree of any depth, read-only parts included. It follows no link and enters no
/// mount, and what is already gone is no error. It blocks.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let _turn = turns::take(path);
    // With the final dot, the parent itself may be a link.
    unless_gone(Directory::open(&parent.join(".")).and_then(|parent| remove(&parent, name)))
}

/// For what is no longer wanted. A failure costs only space, until a later sweep tries again.
pub fn discard(path: &Path) {
    if let Err(error) = remove_tree(path) {
        tracing::warn!(path = %path.display(), %error, "can't delete what is no longer wanted");
    }
}

/// A directory on the way down. Only the deepest is open, so depth costs no descriptors.
struct Level {
    name: OsString,
    identity: (u64, u64),
    remaining: Vec<OsString>,
}

/// Deletes all that it can of `name`, and returns the first error.
pub fn remove(parent: &Directory, name: &OsStr) -> io::Result<()> {
    let Some((mut current, top)) = unlink_or_enter(parent, name.to_owned())? else { return Ok(()) };
    let mut levels = vec![top];
    let mut result = Ok(());
    while let Some(mut level) = levels.pop() {
        if let Some(name) = level.remaining.pop() {
            levels.push(level);
            match unlink_or_enter(&current, name) {
                Ok(None) => {}
                Ok(Some((inner, level))) => {
                    current = inner;
                    levels.push(level);
                }
                Err(error) => result = result.and(Err(error)),
            }
        } else if let Some(above) = levels.last() {
            current = current.parent()?;
            if identity(&current)? != above.identity {
                return Err(io::Error::other("a directory was moved while it was being deleted"));
            }
            result = result.and(unless_gone(current.remove_empty(&level.name)));
        }
    }
    result.and(unless_gone(parent.remove_empty(name)))
}

fn unlink_or_enter(parent: &Directory, name: OsString) -> io::Result<Option<(Directory, Level)>> {
    match unless_gone(parent.unlink(&name)) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => {}
        unlinked => return unlinked.map(|()| None),
    }
    if parent.status(&name)?.st_mode & 0o700 != 0o700 {
        parent.set_mode(&name, 0o700)?;
    }
    let inner = parent.enter(&name)?;
    let level = Level { name, identity: identity(&inner)?, remaining: inner.names()? };
    Ok(Some((inner, level)))
}

fn identity(directory: &Directory) -> io::Result<(u64, u64)> {
    directory.own_status().map(|status| (status.st_dev, status.st_ino))
}

pub fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
