//! Filling work directories: every copy is made ready out of sight, and then each is moved in.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use regex::Regex;

use super::{
    Cause, FileError, Placement, Shared,
    copies::{Loan, Recipe, Replica, Spare},
    downloads::Download,
    meter::Meter,
    remove::remove,
    scope::Holder,
    stamp::{self, Stamp},
    tree, turns, unpack, work,
};
use crate::{
    model::{FileSpec, validate::Origin},
    platform::{
        directory::{self, Directory, Kind},
        rights::as_user,
    },
};

/// How often a local source is read again because it changed meanwhile.
const REREADS: usize = 2;

pub struct Wanted {
    pub recipe: Recipe,
    pub target: PathBuf,
    /// Of a remote source. Holding it keeps it on disk.
    pub download: Option<Arc<Download>>,
    /// Put a link to this at the target, and not a copy.
    pub link: Option<PathBuf>,
}

impl Wanted {
    pub fn new(placement: &Placement, file: &FileSpec) -> Result<Self, FileError> {
        let recipe = Recipe {
            origin: file.origin()?,
            archive: file.archive,
            checksum: file.checksum()?,
            holder: Holder::of(placement, file.scope),
            user: placement.user.clone(),
            yarn: file.yarn.clone(),
        };
        Ok(Self { recipe, target: file.target()?, download: None, link: None })
    }
}

/// What becomes of an entry that a new one replaces.
#[derive(Clone, Copy, PartialEq)]
pub enum Displaced {
    Removed,
    Kept,
}

pub struct Delivery<'a> {
    pub shared: &'a Shared,
    pub placement: &'a Placement,
    pub displaced: Displaced,
    pub progress: &'a dyn Fn(String),
    pub abandoned: &'a dyn Fn() -> bool,
}

/// Where copies are made ready.
#[derive(Clone, Copy)]
pub struct Bench<'a> {
    pub directory: &'a Directory,
    /// It is the user's room in the cache. If that is on another mount, it is the work directory.
    pub in_cache: bool,
}

/// A name on the bench. Whatever has it when this is dropped is deleted.
pub struct Staged<'a> {
    bench: &'a Directory,
    pub name: OsString,
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let Err(error) = remove(self.bench, &self.name) {
            tracing::warn!(name = ?self.name, %error, "can't delete an unused copy");
        }
    }
}

/// A work directory that is open to be filled.
struct Site<'a> {
    delivery: &'a Delivery<'a>,
    wanted: &'a [Wanted],
    directory: Directory,
    /// The user's room in the cache, if copies can be moved here from it.
    room: Option<Directory>,
}

/// A copy or a link that waits on the bench of the site at `place`.
struct Ready<'a> {
    place: usize,
    file: &'a Wanted,
    staged: Staged<'a>,
    copy: Option<Replica>,
}

/// Fills all the directories or none, and gives the loans of each.
pub fn run<'a>(orders: impl Iterator<Item = (Delivery<'a>, Vec<Wanted>)>) -> Result<Vec<Vec<Loan>>, FileError> {
    let orders = orders.map(|(delivery, wanted)| delivery.with_links(wanted).map(|wanted| (delivery, wanted)));
    let orders = orders.collect::<Result<Vec<_>, _>>()?;
    let _turn = turns::take_all(orders.iter().map(|(delivery, _)| &*delivery.placement.directory).collect());
    let mut made = Vec::new();
    let sites: Result<Vec<_>, _> = orders.iter().map(|(delivery, wanted)| delivery.open(wanted, &mut made)).collect();
    sites.and_then(|sites| fill(&sites)).inspect_err(|_| made.iter().for_each(|path| _ = fs::remove_dir(path)))
}

fn fill(sites: &[Site]) -> Result<Vec<Vec<Loan>>, FileError> {
    let mut ready = Vec::new();
    for (place, Site { delivery, wanted, directory, room }) in sites.iter().enumerate() {
        let bench = Bench { directory: room.as_ref().unwrap_or(directory), in_cache: room.is_some() };
        for file in *wanted {
            let prepared = match &file.link {
                Some(to) => delivery.prepare_link(bench, to).map(|staged| (staged, None)),
                None => delivery.prepare(bench, file).map(|(staged, copy)| (staged, Some(copy))),
            };
            let (staged, copy) = prepared.map_err(|cause| file.recipe.failure(cause))?;
            ready.push(Ready { place, file, staged, copy });
        }
    }
    let mut loans: Vec<Vec<Loan>> = sites.iter().map(|_| Vec::new()).collect();
    for (position, Ready { place, file, staged, copy }) in ready.iter().enumerate() {
        let Site { delivery, directory, .. } = &sites[*place];
        match as_user(&delivery.placement.user, || delivery.swap_in(directory, staged, file, copy.clone())) {
            Ok(copy) => loans[*place].extend(copy.map(|copy| Loan { copy, target: file.target.clone() })),
            Err(error) => {
                for Ready { place, file, staged, .. } in ready[..position].iter().rev() {
                    let Site { delivery, directory, .. } = &sites[*place];
                    as_user(&delivery.placement.user, || swap_out(directory, staged, file)).ok();
                }
                return Err(file.recipe.failure(Cause::from(error).at(&file.target)));
            }
        }
    }
    for Ready { place, file, staged, .. } in &ready {
        let Site { delivery, directory, .. } = &sites[*place];
        if delivery.displaced == Displaced::Kept && staged.bench.status(&staged.name).is_ok() {
            let shelve = || work::shelve(staged.bench, &staged.name, directory, &file.target);
            as_user(&delivery.placement.user, shelve).map_err(|error| file.recipe.failure(Cause::from(error)))?;
        }
    }
    Ok(loans)
}

impl Delivery<'_> {
    /// Adds the directory to `made` if it was missing.
    fn open<'a>(&'a self, wanted: &'a [Wanted], made: &mut Vec<&'a Path>) -> Result<Site<'a>, FileError> {
        let Placement { user, directory: path, .. } = self.placement;
        let failed = |error| FileError::Directory { path: path.clone(), error };
        // Its caller may have deleted the directory by now, and it must not come back.
        if (self.abandoned)() {
            return Err(FileError::Interrupted);
        }
        let (directory, is_new) = work::open(path, user).map_err(failed)?;
        made.extend(is_new.then_some(path.as_path()));
        let room = (!wanted.is_empty()).then(|| self.shared.copies.room(user)).transpose().map_err(failed)?;
        Ok(Site { delivery: self, wanted, room: room.filter(|room| room.shares_mount_with(&directory)), directory })
    }

    fn with_links(&self, wanted: Vec<Wanted>) -> Result<Vec<Wanted>, FileError> {
        let mut all = Vec::new();
        for file in wanted {
            match &file.recipe.yarn {
                Some(rules) => all.extend(self.links(&file, rules).map_err(|cause| file.recipe.failure(cause))?),
                None => all.push(file),
            }
        }
        Ok(all)
    }

    /// Returns the copy, with its stamp in its new place. A link has none.
    fn swap_in(
        &self,
        directory: &Directory,
        staged: &Staged,
        file: &Wanted,
        copy: Option<Replica>,
    ) -> io::Result<Option<Replica>> {
        let (above, name) = tree::split(&file.target)?;
        let parent = directory.enter_making(above, || ())?;
        work::swap_in(staged.bench, &staged.name, &parent, name)?;
        Ok(copy.map(|copy| Replica { stamp: copy.stamp.moved(&parent, name).unwrap_or(copy.stamp), ..copy }))
    }

    fn prepare_link<'b>(&self, bench: Bench<'b>, to: &Path) -> Result<Staged<'b>, Cause> {
        let staged = Staged { bench: bench.directory, name: self.shared.copies.fresh_name() };
        as_user(&self.placement.user, || staged.bench.symlink(&staged.name, to))?;
        Ok(staged)
    }

    pub fn prepare<'b>(&self, bench: Bench<'b>, file: &Wanted) -> Result<(Staged<'b>, Replica), Cause> {
        let user = &self.placement.user;
        if let Origin::Local(path) = &file.recipe.origin {
            let mut rereads = 0..REREADS;
            return as_user(user, || {
                loop {
                    match self.copy_of(bench, file, &directory::open_source(path)?) {
                        Err(Cause::Changed) if rereads.next().is_some() => {}
                        result => return result,
                    }
                }
            });
        }
        let download = file.download.as_ref().ok_or(Cause::Interrupted)?;
        let copied = match download.open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Cause::Changed),
            source => as_user(user, || self.copy_of(bench, file, &source?)),
        };
        match copied {
            // Nothing is gained by keeping a download that can't be used, as a bad archive can't.
            Err(cause) if !matches!(cause, Cause::Abandoned) => {
                self.shared.downloads.condemn(download);
                Err(if matches!(cause, Cause::Changed) { Cause::Damaged } else { cause })
            }
            copied => copied,
        }
    }

    fn copy_of<'b>(&self, bench: Bench<'b>, file: &Wanted, source: &File) -> Result<(Staged<'b>, Replica), Cause> {
        let (copies, recipe) = (&self.shared.copies, &file.recipe);
        if Kind::of(&directory::status(source)?) == Kind::Special {
            return Err(Cause::Special);
        }
        let began = SystemTime::now();
        let state = Stamp::of(source)?;
        if file.download.as_ref().is_some_and(|download| download.stamp() != state) {
            return Err(Cause::Changed);
        }
        if let Some(Spare { copy, name }) =
            bench.in_cache.then(|| copies.take_spare(bench.directory, recipe, state)).flatten()
        {
            return Ok((Staged { bench: bench.directory, name }, copy));
        }
        let staged = Staged { bench: bench.directory, name: copies.fresh_name() };
        let built = self.build(file, source, staged.bench, &staged.name);
        if Stamp::of(source)? != state {
            return Err(Cause::Changed);
        }
        built?;
        let lasting = file.download.as_ref().map_or_else(|| state.is_settled(began), |download| download.is_cached());
        let stamp = Stamp::of(&staged.bench.read(&staged.name)?)?;
        Ok((staged, Replica { recipe: recipe.clone(), source: (lasting && bench.in_cache).then_some(state), stamp }))
    }

    fn build(&self, file: &Wanted, source: &File, bench: &Directory, name: &OsStr) -> Result<(), Cause> {
        let recipe = &file.recipe;
        let verb = if recipe.archive { "unpacking" } else { "copying" };
        let report = |amount| (self.progress)(format!("{verb} {recipe}: {amount}"));
        let meter = &mut Meter::new(self.shared.max_file_bytes, &report, self.abandoned);
        if let Some(expected) = recipe.checksum.as_ref().filter(|_| file.download.is_none()) {
            meter.restart(Some(source.metadata()?.len()))?;
            stamp::verify(source, expected, meter)?;
            meter.restart(None)?;
        }
        if let Some((pattern, copy)) =
            recipe.yarn.as_ref().and_then(|rules| Some((rules.pattern.as_ref()?, &rules.copy)))
        {
            let (jar_name, tree) = (tree::split(copy)?.1, tree::Tree::new(bench, name, meter)?);
            return unpack::unpack_matching(source, jar_name, &Regex::new(pattern)?, tree);
        }
        if recipe.archive { unpack::unpack(source, bench, name, meter) } else { tree::copy(source, bench, name, meter) }
    }
}

/// Undoes a swap: the new entry goes back to the bench, and what it displaced returns.
fn swap_out(directory: &Directory, staged: &Staged, file: &Wanted) -> io::Result<()> {
    let (above, name) = tree::split(&file.target)?;
    work::swap_in(&directory.enter(above)?, name, staged.bench, &staged.name)
}
