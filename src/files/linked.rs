//! Files under YARN's rules: there is one read-only copy of each, and containers get links to it.
//!
//! ```text
//! WORK/name --> APPLICATION/filecache/SLOT/file
//!                                     SLOT --> a slot in the user's or the node's cache, if the file is shared
//! ```
//!
//! So the applications' directories say which shared slots are in use, whatever has happened to the daemon.

use std::{
    ffi::OsStr,
    fs,
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    Cause, Placement,
    deliver::{Bench, Delivery, Wanted},
    hdfs,
    remove::remove,
    stamp::{Stamp, walk},
    tree::split,
    turns,
};
use crate::{
    model::{Timestamp, User, YarnRules, validate::Origin},
    platform::{
        directory::{Directory, Kind},
        rights::as_user,
        users,
    },
};

/// The last part of a name that stands for every entry of a directory.
const EACH_ENTRY: &str = "*";

/// Whether it can be placed without its source. A copy takes its name only once it is whole.
pub fn is_at_hand(rules: &YarnRules) -> bool {
    let in_slot = |(slot, name): (&PathBuf, &OsStr)| slot.join(name).exists();
    rules.copy.exists() || rules.shared.as_ref().zip(rules.copy.file_name()).is_some_and(in_slot)
}

impl Delivery<'_> {
    /// Makes the copy if it is missing, and gives the links that stand for it.
    pub(super) fn links(&self, file: &Wanted, rules: &YarnRules) -> Result<Vec<Wanted>, Cause> {
        if !rules.copy.exists() {
            self.provide(file, rules)?;
        }
        let link = |target, to| Wanted { recipe: file.recipe.clone(), target, download: None, link: Some(to) };
        if !file.target.ends_with(EACH_ENTRY) {
            return Ok(vec![link(file.target.clone(), rules.copy.clone())]);
        }
        // They go at the top of the work directory, wherever the star is.
        let names = as_user(&self.placement.user, || Directory::open(&rules.copy)?.names())?;
        Ok(names.into_iter().map(|name| link(PathBuf::from(&name), rules.copy.join(name))).collect())
    }

    fn provide(&self, file: &Wanted, rules: &YarnRules) -> Result<(), Cause> {
        let (own_slot, name) = split(&rules.copy)?;
        let slot = rules.shared.as_deref().unwrap_or(own_slot);
        let _turn = turns::take(slot);
        let placement = &Placement { user: self.owner(file, rules, slot)?, ..self.placement.clone() };
        let (cache, slot_name) = as_user(&placement.user, || open_cache(slot))?;
        if cache.enter(slot_name).and_then(|slot| slot.status(name)).is_err() {
            as_user(&self.placement.user, || check_source(file, rules))?;
            Delivery { placement, ..*self }.fill_slot(file, rules, &cache, slot_name, name)?;
        }
        // The copy serves from now on.
        file.download.iter().for_each(|download| self.shared.downloads.condemn(download));
        if slot != own_slot {
            as_user(&self.placement.user, || {
                let (cache, name) = open_cache(own_slot)?;
                remove(&cache, name).and_then(|()| cache.symlink(name, slot))
            })?;
            as_user(&placement.user, || cache.read(slot_name)?.set_modified(SystemTime::now()))?;
        }
        Ok(())
    }

    /// The node's cache is the daemon's, so that no application can alter what the next one gets.
    fn owner(&self, file: &Wanted, rules: &YarnRules, slot: &Path) -> io::Result<Arc<User>> {
        let (user, (cache, _)) = (&self.placement.user, split(slot)?);
        let for_all = rules.user.is_none() && rules.shared.is_some() && matches!(file.recipe.origin, Origin::Remote(_));
        let taken = for_all && cache.symlink_metadata().is_ok_and(|cache| cache.uid() == user.uid);
        Ok(if for_all && !taken { users::current()?.into() } else { user.clone() })
    }

    fn fill_slot(
        &self,
        file: &Wanted,
        rules: &YarnRules,
        cache: &Directory,
        slot: &OsStr,
        name: &OsStr,
    ) -> Result<(), Cause> {
        let user = &self.placement.user;
        let directory = as_user(user, || open_to_all(cache, slot))?;
        let (staged, _) = self.prepare(Bench { directory: &directory, in_cache: false }, file)?;
        as_user(user, || {
            seal(&directory, &staged.name, if rules.user.is_some() { 0o500 } else { 0o555 })?;
            Ok(directory.rename(&staged.name, &directory, name)?)
        })
    }
}

/// Opens the directory that holds a slot. What is above that is never made: it is gone only if its use has ended.
fn open_cache(slot: &Path) -> io::Result<(Directory, &OsStr)> {
    let (cache, slot_name) = split(slot)?;
    let (above, cache_name) = split(cache)?;
    Ok((open_to_all(&Directory::open(&above.join("."))?, cache_name)?, slot_name))
}

fn open_to_all(parent: &Directory, name: &OsStr) -> io::Result<Directory> {
    let (made, directory) = (parent.make(name, 0o755)?, parent.enter(name)?);
    if made {
        directory.set_own_mode(0o755)?;
    }
    Ok(directory)
}

fn check_source(file: &Wanted, rules: &YarnRules) -> Result<(), Cause> {
    let modified_ms = match (&file.recipe.origin, &file.download) {
        (Origin::Local(path), _) => {
            let metadata = fs::metadata(path)?;
            let passable = |above: &Path| fs::metadata(above).is_ok_and(|above| above.mode() & 0o1 != 0);
            if rules.user.is_none() && !(metadata.mode() & 0o4 != 0 && path.ancestors().skip(1).all(passable)) {
                return Err(Cause::NotPublic);
            }
            metadata.mtime().saturating_mul(1_000).saturating_add(metadata.mtime_nsec() / 1_000_000)
        }
        (_, Some(download)) => download.version().and_then(hdfs::modified_ms).ok_or(Cause::Changed)?,
        // The copy was there when the fetch was left out, and has been deleted since.
        (_, None) => return Err(Cause::Damaged),
    };
    let time = |ms: i64| {
        const YEAR_9999_MS: i64 = 253_370_764_800_000;
        Timestamp::from(SystemTime::UNIX_EPOCH + Duration::from_millis(ms.clamp(0, YEAR_9999_MS).unsigned_abs()))
    };
    if modified_ms == rules.modified_ms {
        Ok(())
    } else {
        Err(Cause::Modified { expected: time(rules.modified_ms), found: time(modified_ms) })
    }
}

/// Gives every file `mode`. Directories stay writable, so that they can be deleted.
fn seal(parent: &Directory, name: &OsStr, mode: u32) -> Result<(), Cause> {
    let seal_one = |parent: &Directory, name: &OsStr, kind| match kind {
        Kind::File => parent.set_mode(name, mode),
        Kind::Directory => parent.set_mode(name, mode | 0o200),
        Kind::Link | Kind::Special => Ok(()),
    };
    let kind = Kind::of(&parent.status(name)?);
    if kind == Kind::Directory {
        walk(&parent.enter(name)?, &mut |found| Ok(seal_one(found.parent, found.name, Kind::of(found.status))?))?;
    }
    Ok(seal_one(parent, name, kind)?)
}

/// A shared slot, as it was when its cache was listed.
pub struct Slot {
    pub path: PathBuf,
    pub bytes: u64,
    /// When an application last took it up.
    pub used: SystemTime,
}

impl Slot {
    pub fn all_in(cache: &Path) -> io::Result<Vec<Self>> {
        let directory = match Directory::open(cache) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            opened => opened?,
        };
        let describe = |name| {
            let slot = directory.read(&name).ok()?;
            let used = slot.metadata().and_then(|metadata| metadata.modified()).ok()?;
            Some(Self { path: cache.join(name), bytes: Stamp::of(&slot).map_or(0, |stamp| stamp.bytes), used })
        };
        Ok(directory.names()?.into_iter().filter_map(describe).collect())
    }

    /// Deletes it, unless it has been taken up since it was listed.
    pub fn evict(&self) -> io::Result<()> {
        let _turn = turns::take(&self.path);
        let (cache, name) = split(&self.path)?;
        let (cache, gone) = (Directory::open(cache)?, Path::new(name).with_extension("gone").into_os_string());
        if cache.read(name)?.metadata()?.modified()? != self.used {
            return Ok(());
        }
        // Renamed first, or a crash could leave half of a copy under its name.
        cache.rename(name, &cache, &gone).and_then(|()| remove(&cache, &gone))
    }
}
