//! Work directories: making one, swapping an entry into it, and undoing that.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use xxhash_rust::xxh3::xxh3_128;

use super::{
    FileError, Placement, Verdict,
    remove::{remove, unless_gone},
    tree::split,
    turns,
};
use crate::{
    model::User,
    platform::{directory::Directory, rights::as_user},
};

/// Opens the user's directory at `path`, and says whether it had to be made.
pub fn open(path: &Path, user: &User) -> io::Result<(Directory, bool)> {
    let (above, name) = split(path)?;
    let open = || -> io::Result<(Directory, bool)> {
        let open_parent = || Directory::open(&above.join("."));
        let parent = match open_parent() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(above)?;
                // Every user must pass through it, whatever the daemon's umask.
                fs::set_permissions(above, Permissions::from_mode(0o711))?;
                open_parent()
            }
            opened => opened,
        }?;
        let made = parent.make(name, 0o700)?;
        Ok((parent.enter(name)?, made))
    };
    // A user who owns part of the path could swap in a link, and have the daemon give away any place.
    let from_the_top: Vec<&Path> = above.ancestors().collect();
    if from_the_top.iter().rev().any(|part| fs::metadata(part).is_ok_and(|found| found.uid() == user.uid)) {
        return as_user(user, open);
    }
    let (directory, made) = open()?;
    if directory.own_status()?.st_uid != user.uid {
        directory.set_owner(user.uid, user.gid)?;
    }
    Ok((directory, made))
}

/// Leaves out each file whose name is taken, or lies beyond something that the work has put in the way.
pub fn missing(mut placement: Placement) -> Placement {
    if let Ok(directory) = Directory::open(&placement.directory) {
        let is_free = |target: &Path| {
            let look = || split(target).and_then(|(above, name)| directory.enter(above)?.status(name));
            as_user(&placement.user, look).is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        placement.files.retain(|file| file.target().ok().is_none_or(|target| is_free(&target)));
    }
    placement
}

/// Moves `name` to `new_name` in one step. What was there before, if anything, is left as `name`.
pub fn swap_in(from: &Directory, name: &OsStr, to: &Directory, new_name: &OsStr) -> io::Result<()> {
    match from.exchange(name, to, new_name) {
        // The second comes from file systems that can't exchange, such as NFS.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
            from.rename(name, to, new_name)
        }
        exchanged => exchanged,
    }
}

/// Where in the directory a replacement keeps what it displaced. There it outlives the daemon.
const SHELF: &str = ".wharf-previous";

fn shelved_name(target: &Path) -> OsString {
    format!("{:032x}", xxh3_128(target.as_os_str().as_encoded_bytes())).into()
}

/// Keeps `name`, which was at `target`, unless an earlier try of the same replacement kept the original.
pub fn shelve(from: &Directory, name: &OsStr, directory: &Directory, target: &Path) -> io::Result<()> {
    let (shelf, shelved) = (directory.enter_making(SHELF.as_ref(), || ())?, shelved_name(target));
    if shelf.status(&shelved).is_ok() { Ok(()) } else { from.rename(name, &shelf, &shelved) }
}

pub fn conclude(placement: &Placement, verdict: Verdict) -> Result<(), FileError> {
    let targets = placement.files.iter().map(|file| file.target()).collect::<Result<Vec<_>, _>>()?;
    let _turn = turns::take(&placement.directory);
    let conclude = |directory: Directory| {
        as_user(&placement.user, || {
            let kept = directory.enter(SHELF)?;
            for target in &targets {
                let ((above, name), shelved) = (split(target)?, shelved_name(target));
                if verdict == Verdict::RollBack && kept.status(&shelved).is_ok() {
                    swap_in(&kept, &shelved, &directory.enter_making(above, || ())?, name)?;
                }
                remove(&kept, &shelved)?;
            }
            // Another container that shares the directory may be on trial too.
            if kept.names()?.is_empty() { directory.remove_empty(SHELF.as_ref()) } else { Ok(()) }
        })
    };
    unless_gone(Directory::open(&placement.directory).and_then(conclude))
        .map_err(|error| FileError::Directory { path: placement.directory.clone(), error })
}
