//! Copies on loan to work directories, and spares that came back untouched.
//!
//! Copies are built and spares are kept in a room for each user. The user owns it, so that a thread
//! with that user's rights can work there, but has no path to it. Both are forgotten at a restart.

use std::{
    collections::{HashMap, VecDeque},
    ffi::OsString,
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    Cause, Ended, FileError, Placement,
    pool::Pool,
    remove::{discard, remove},
    scope::Holder,
    stamp::Stamp,
    tree::split,
    turns,
};
use crate::{
    model::{AllocationId, User, YarnRules, validate::Origin},
    platform::{directory::Directory, rights::as_user},
};

const MOST_SPARES: usize = 1_024;

/// All that decides what a copy holds and who may have it, but for the state of its source.
#[derive(Clone, PartialEq, Eq)]
pub struct Recipe {
    pub origin: Origin,
    pub archive: bool,
    pub checksum: Option<String>,
    pub holder: Holder,
    pub user: Arc<User>,
    pub yarn: Option<Box<YarnRules>>,
}

impl Recipe {
    pub fn failure(&self, cause: impl Into<Arc<Cause>>) -> FileError {
        FileError::File { origin: self.to_string(), cause: cause.into() }
    }
}

/// Names the source, without the password or the query of a URL.
impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use url::Position::{AfterPath, BeforeHost};
        match &self.origin {
            Origin::Local(path) => path.display().fmt(f),
            Origin::Remote(url) => write!(f, "{}://{}", url.scheme(), &url[BeforeHost..AfterPath]),
        }
    }
}

#[derive(Clone)]
pub struct Replica {
    pub recipe: Recipe,
    /// The state of its source. None if the copy must not be used again.
    pub source: Option<Stamp>,
    pub stamp: Stamp,
}

/// A copy that is in a work directory, at `target`.
pub struct Loan {
    pub copy: Replica,
    pub target: PathBuf,
}

/// A copy that is in its user's room, under `name`.
pub struct Spare {
    pub copy: Replica,
    pub name: OsString,
}

pub type Loans = Vec<(Arc<Placement>, Loan)>;

pub struct Copies {
    /// This run's own directory.
    root: PathBuf,
    next_name: AtomicU64,
    loans: Mutex<HashMap<AllocationId, Loans>>,
    /// The oldest first.
    spares: Mutex<VecDeque<Spare>>,
    /// Loans on their way back, which may yet become spares of a scope that ends meanwhile.
    returning: AtomicU64,
    janitor: Pool,
}

impl Copies {
    pub fn open(all_runs: &Path, janitor: Pool) -> io::Result<Self> {
        fs::create_dir_all(all_runs)?;
        for earlier in fs::read_dir(all_runs)? {
            let path = earlier?.path();
            janitor.spawn(move || discard(&path));
        }
        let root = all_runs.join(format!("{:016x}", getrandom::u64().map_err(io::Error::other)?));
        let (next_name, returning) = Default::default();
        Ok(Self { root, next_name, loans: Mutex::default(), spares: Mutex::default(), returning, janitor })
    }

    /// Opens a user's room, with the daemon's rights.
    pub fn room(&self, user: &User) -> io::Result<Directory> {
        let path = self.room_path(user);
        let room =
            Directory::open(&path).or_else(|_| fs::create_dir_all(&path).and_then(|()| Directory::open(&path)))?;
        if room.own_status()?.st_uid != user.uid {
            room.set_owner(user.uid, user.gid)?;
        }
        Ok(room)
    }

    fn room_path(&self, user: &User) -> PathBuf {
        self.root.join(user.uid.to_string())
    }

    /// A name that no run has used, in a room or in a work directory.
    pub fn fresh_name(&self) -> OsString {
        let run = self.root.file_name().unwrap_or_default().display();
        format!(".wharf-{run}-{}", self.next_name.fetch_add(1, Relaxed)).into()
    }

    /// A spare that is unaltered, and was made from the source as it is now.
    pub fn take_spare(&self, room: &Directory, recipe: &Recipe, source: Stamp) -> Option<Spare> {
        loop {
            let mut spares = self.spares.lock();
            let position = spares.iter().rposition(|spare| spare.copy.recipe == *recipe)?;
            let spare = spares.remove(position)?;
            drop(spares);
            if spare.copy.source == Some(source) && spare.copy.stamp.matches(room, &spare.name) {
                return Some(spare);
            }
            self.discard(&spare);
        }
    }

    pub fn record(&self, placement: Arc<Placement>, loans: Vec<Loan>) {
        if loans.is_empty() {
            return;
        }
        let mut all = self.loans.lock();
        let held = all.entry(placement.allocation).or_default();
        held.retain(|(earlier, old)| {
            earlier.directory != placement.directory || loans.iter().all(|new| new.target != old.target)
        });
        held.extend(loans.into_iter().map(|loan| (placement.clone(), loan)));
    }

    /// The loans that end with a scope. Each must then go to [`Self::take_back`].
    pub fn call_in(&self, ended: &Ended) -> Loans {
        let allocation = match ended {
            Ended::Container(id) => id.allocation,
            Ended::Allocation(id) => *id,
            Ended::Application(_) => return Vec::new(),
        };
        let mut all = self.loans.lock();
        let held = all.remove(&allocation).unwrap_or_default().into_iter();
        let (due, rest): (Loans, Loans) = held.partition(|(of, _)| ended.covers(allocation, of.container.as_ref()));
        all.extend((!rest.is_empty()).then_some((allocation, rest)));
        self.returning.fetch_add(due.len() as u64, Relaxed);
        due
    }

    pub fn may_hold(&self, ended: &Ended) -> bool {
        let spares = self.spares.lock();
        self.returning.load(Relaxed) > 0 || spares.iter().any(|spare| spare.copy.recipe.holder.ends_with(ended))
    }

    /// Takes untouched copies out of their directories, and drops the spares of the scope that ended.
    pub fn take_back(&self, loans: Loans, ended: &Ended) {
        for (placement, loan) in loans {
            // The directory may be gone or rearranged. Whatever stays in it goes when it is deleted.
            let spare = self.retrieve(&placement, loan).ok().flatten();
            let mut spares = self.spares.lock();
            spares.extend(spare);
            self.returning.fetch_sub(1, Relaxed);
        }
        self.retain(|spare| !spare.copy.recipe.holder.ends_with(ended));
    }

    fn retrieve(&self, placement: &Placement, Loan { copy, target }: Loan) -> io::Result<Option<Spare>> {
        let _turn = turns::take(&placement.directory);
        let (room, directory) = (self.room(&placement.user)?, Directory::open(&placement.directory)?);
        as_user(&placement.user, || {
            let (above, placed) = split(&target)?;
            let parent = directory.enter(above)?;
            if !copy.stamp.matches(&parent, placed) {
                return Ok(None);
            }
            if copy.source.is_none() {
                return remove(&parent, placed).map(|()| None);
            }
            let name = self.fresh_name();
            parent.rename(placed, &room, &name)?;
            Ok(Some(Spare { copy: Replica { stamp: copy.stamp.moved(&room, &name)?, ..copy }, name }))
        })
    }

    /// Keeps the newest spares that fit.
    pub fn trim(&self, mut room_bytes: u64) {
        let mut count = 0;
        self.retain(|spare| {
            let left = room_bytes.checked_sub(spare.copy.stamp.bytes).filter(|_| count < MOST_SPARES);
            left.inspect(|left| (room_bytes, count) = (*left, count + 1)).is_some()
        });
    }

    /// Asks `keep` about each spare, the newest first.
    fn retain(&self, mut keep: impl FnMut(&Spare) -> bool) {
        let mut spares = self.spares.lock();
        for position in (0..spares.len()).rev() {
            if !keep(&spares[position]) {
                spares.remove(position).inspect(|spare| self.discard(spare));
            }
        }
    }

    fn discard(&self, spare: &Spare) {
        let path = self.room_path(&spare.copy.recipe.user).join(&spare.name);
        self.janitor.spawn(move || discard(&path));
    }
}
