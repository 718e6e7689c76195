//! Files under YARN's rules: an application has one read-only copy of each, and its containers get links to it.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::{
    Cause,
    deliver::{Bench, Delivery, Wanted},
    hdfs,
    scope::Holder,
    stamp::walk,
    tree::split,
    turns,
};
use crate::{
    model::{Timestamp, YarnRules, validate::Origin},
    platform::{
        directory::{Directory, Kind},
        rights::as_user,
    },
};

/// The last part of a name that stands for every entry of a directory.
const EACH_ENTRY: &str = "*";

/// A copy takes its name only once it is whole.
pub fn is_ready(rules: &YarnRules) -> bool {
    rules.copy.symlink_metadata().is_ok()
}

impl Delivery<'_> {
    /// Makes the application's copy if it is missing, and gives the links that stand for it.
    pub(super) fn links(&self, file: &Wanted, rules: &YarnRules) -> Result<Vec<Wanted>, Cause> {
        if !is_ready(rules) {
            self.make_copy(file, rules)?;
        }
        let link = |target, to| Wanted { recipe: file.recipe.clone(), target, download: None, link: Some(to) };
        if !file.target.ends_with(EACH_ENTRY) {
            return Ok(vec![link(file.target.clone(), rules.copy.clone())]);
        }
        // They go at the top of the work directory, wherever the star is.
        let names = as_user(&self.placement.user, || Directory::open(&rules.copy)?.names())?;
        Ok(names.into_iter().map(|name| link(PathBuf::from(&name), rules.copy.join(name))).collect())
    }

    fn make_copy(&self, file: &Wanted, rules: &YarnRules) -> Result<(), Cause> {
        let user = &self.placement.user;
        let (slot, name) = split(&rules.copy)?;
        let _turn = turns::take(slot);
        if is_ready(rules) {
            return Ok(());
        }
        as_user(user, || check_source(file, rules))?;
        let directory = as_user(user, || -> io::Result<Directory> {
            // The application's directory is not made again: it is gone only if the application has ended.
            let (cache, slot_name) = split(slot)?;
            let (application, cache_name) = split(cache)?;
            Directory::open(application)?.enter_making(&Path::new(cache_name).join(slot_name), || ())
        })?;
        let (staged, _) = self.prepare(Bench { directory: &directory, in_cache: false }, file)?;
        as_user(user, || {
            seal(&directory, &staged.name, if rules.user.is_some() { 0o500 } else { 0o555 })?;
            Ok::<_, Cause>(directory.rename(&staged.name, &directory, name)?)
        })?;
        // Nobody else may use it, and this application needs it no more.
        if let Some(download) = file.download.as_ref().filter(|_| matches!(file.recipe.holder, Holder::Application(_)))
        {
            self.shared.downloads.condemn(download);
        }
        Ok(())
    }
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
