//! Localization: fetching, unpacking and caching the files that work needs.
//!
//! ```text
//! URL --fetch--> download --+                       +--> changed: stays with the work directory
//!                           +--copy or unpack--> copy in a work directory
//! local file or directory --+                    ^  +--> untouched at the end: becomes a spare
//!                                                +------------------ one rename -------+
//! ```
//!
//! No two work directories ever share a file, since permissions can't keep root or the daemon's own
//! user from writing through a link. Reusing spares makes that cheap, whatever their size. Nothing in
//! the cache is trusted: each use compares it with a [`stamp::Stamp`] from when it was made.

mod addresses;
mod copies;
mod deliver;
mod downloads;
mod error;
mod fetch;
pub mod hdfs;
mod http;
mod linked;
mod meter;
mod pool;
mod remove;
mod scope;
mod stamp;
mod tree;
mod turns;
mod unpack;
mod work;

use std::{
    collections::HashMap,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use error::{Cause, FileError};
use futures_util::future::try_join_all;
pub use linked::Slot;
pub use remove::remove_tree;
pub use scope::Ended;

use self::{
    copies::Copies,
    deliver::{Delivery, Displaced, Wanted},
    downloads::Downloads,
    fetch::Fetcher,
    pool::Pool,
};
use crate::model::{AllocationId, ApplicationId, FileSpec, Layout, Name, Settings, User, validate::Origin};

/// Work directories being filled at once.
const PARALLEL_DELIVERIES: usize = 16;

/// Files to put in one directory, and for whom.
#[derive(Debug, Clone)]
pub struct Placement {
    pub user: Arc<User>,
    pub application: ApplicationId,
    pub allocation: AllocationId,
    /// The container that the directory belongs to, unless it is the whole allocation's.
    pub container: Option<Name>,
    pub directory: PathBuf,
    pub files: Vec<FileSpec>,
}

/// How a [`Files::replace`] ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Commit,
    RollBack,
}

type Progress = Arc<dyn Fn(String) + Send + Sync>;

#[derive(Clone)]
pub struct Files(Arc<Shared>);

struct Shared {
    cache_bytes: u64,
    max_file_bytes: u64,
    downloads: Arc<Downloads>,
    fetcher: Arc<Fetcher>,
    copies: Copies,
    deliveries: Pool,
    /// Does what nobody waits for, in order.
    janitor: Pool,
}

impl Files {
    pub fn open(settings: &Settings) -> Result<Self, FileError> {
        let cache = Layout(settings.state_dir.clone()).cache();
        let failed = |error| FileError::Directory { path: cache.clone(), error };
        DirBuilder::new().recursive(true).mode(0o700).create(&cache).map_err(failed)?;
        let janitor = Pool::new("wharf-tidy", 1);
        let downloads = Arc::new(Downloads::open(cache.join("downloads"), janitor.clone()).map_err(failed)?);
        let shared = Shared {
            cache_bytes: settings.cache_size.0,
            max_file_bytes: settings.max_file_size.0,
            fetcher: Arc::new(Fetcher::new(downloads.clone(), settings)),
            downloads,
            copies: Copies::open(&cache.join("copies"), janitor.clone()).map_err(failed)?,
            deliveries: Pool::new("wharf-files", PARALLEL_DELIVERIES),
            janitor,
        };
        shared.trim();
        Ok(Self(Arc::new(shared)))
    }

    /// Has `hdfs://` sources use these, and not what the HDFS client finds by itself. The first call counts.
    pub fn use_hadoop_settings(&self, settings: HashMap<String, String>) {
        self.0.fetcher.hdfs.settings.get_or_init(|| settings);
    }

    /// Makes the directory if it is missing, and puts each file there, replacing any of the same name
    /// in one step. None appears until all are ready. Dropping the future leaves shared fetches running.
    pub async fn place(
        &self,
        placement: Placement,
        progress: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<(), FileError> {
        self.bring(vec![placement], Displaced::Removed, Arc::new(progress)).await
    }

    /// Like [`Self::place`] for several directories. If it fails in one, it changes none.
    pub async fn place_all(&self, placements: Vec<Placement>) -> Result<(), FileError> {
        self.bring(placements, Displaced::Removed, Arc::new(drop)).await
    }

    /// Like [`Self::place`], but only for the files whose names are free.
    pub async fn replenish(
        &self,
        placement: Placement,
        progress: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<(), FileError> {
        let missing = self.0.deliveries.run(move |_| work::missing(placement)).await?;
        self.place(missing, progress).await
    }

    /// Like [`Self::place`], but keeps what the files replace until [`Self::conclude`]. Placing the old
    /// files again would be no rollback, since their sources have often been edited.
    pub async fn replace(
        &self,
        placement: Placement,
        progress: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<(), FileError> {
        self.bring(vec![placement], Displaced::Kept, Arc::new(progress)).await
    }

    /// Drops or brings back what a [`Self::replace`] of this placement kept. Repeating it is harmless.
    pub async fn conclude(&self, placement: Placement, verdict: Verdict) -> Result<(), FileError> {
        self.0.deliveries.run(move |_| work::conclude(&placement, verdict)).await?
    }

    /// Lets go of what a scope held, and takes untouched copies out of its directories. Never blocks.
    pub fn end(&self, ended: Ended) {
        let loans = self.0.copies.call_in(&ended);
        let pinned = self.0.downloads.end(&ended);
        if pinned || !loans.is_empty() || self.0.copies.may_hold(&ended) {
            let shared = self.0.clone();
            self.0.janitor.spawn(move || {
                shared.copies.take_back(loans, &ended);
                shared.trim();
            });
        }
    }

    /// Deletes a work directory, after any [`Self::end`] that came before. Never blocks.
    pub fn discard(&self, directory: PathBuf) {
        self.0.janitor.spawn(move || remove::discard(&directory));
    }

    /// Like [`Self::discard`], for each entry of `parent` whose name is `unwanted` when its turn comes.
    pub fn discard_among(&self, parent: &Path, unwanted: impl Fn(&str) -> bool + Send + 'static) {
        let Ok(entries) = fs::read_dir(parent) else { return };
        self.0.janitor.spawn(move || {
            let doomed = entries.flatten().filter(|entry| entry.file_name().to_str().is_some_and(&unwanted));
            doomed.for_each(|entry| remove::discard(&entry.path()));
        });
    }

    /// Waits until no earlier [`Self::end`] or discard can take anything more out of a directory.
    pub async fn tidied(&self) {
        // It fails only if there is no thread, and then the earlier jobs were dropped too.
        _ = self.0.janitor.run(|_| ()).await;
    }

    /// Ends each scope that holds a download from before a restart, unless it is still `live`.
    pub fn retain(&self, live: impl Fn(&Ended) -> bool) {
        self.0.downloads.scopes().into_iter().filter(|scope| !live(scope)).for_each(|scope| self.end(scope));
    }

    async fn bring(
        &self,
        placements: Vec<Placement>,
        displaced: Displaced,
        progress: Progress,
    ) -> Result<(), FileError> {
        let placements: Vec<_> = placements.into_iter().map(Arc::new).collect();
        // One more round for each file, should its download turn out to be damaged and be dropped.
        let mut rounds = 0..placements.iter().map(|placement| placement.files.len()).sum();
        loop {
            let wanted = placements.iter().map(|placement| {
                try_join_all(placement.files.iter().map(|file| self.want(placement, file, &progress)))
            });
            let wanted = try_join_all(wanted.collect::<Vec<_>>()).await?;
            let (shared, orders, progress) = (self.0.clone(), placements.clone(), progress.clone());
            let delivered = self.0.deliveries.run(move |abandoned| {
                let deliveries = orders.iter().map(|placement| Delivery {
                    shared: &shared,
                    placement,
                    displaced,
                    progress: &*progress,
                    abandoned,
                });
                let loans = deliver::run(deliveries.zip(wanted));
                shared.trim();
                loans
            });
            match delivered.await? {
                // Recorded here, so that a caller that has gone, and so has ended its scope, leaves none.
                Ok(loans) => {
                    placements
                        .into_iter()
                        .zip(loans)
                        .for_each(|(placement, loans)| self.0.copies.record(placement, loans));
                    return Ok(());
                }
                Err(FileError::File { cause, .. }) if matches!(*cause, Cause::Damaged) && rounds.next().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn want(&self, placement: &Placement, file: &FileSpec, progress: &Progress) -> Result<Wanted, FileError> {
        let mut wanted = Wanted::new(placement, file)?;
        let rules = file.yarn.as_deref();
        if let Origin::Remote(url) = &wanted.recipe.origin
            && !rules.is_some_and(linked::is_at_hand)
        {
            let user = rules.map_or(Some(&*placement.user.name), |rules| rules.user.as_deref());
            let url = if hdfs::SCHEMES.contains(&url.scheme()) { &hdfs::for_user(url, user) } else { url };
            let obtained = self.0.fetcher.obtain(url, &wanted.recipe, &**progress).await;
            wanted.download = Some(obtained.map_err(|cause| wanted.recipe.failure(cause))?);
        }
        Ok(wanted)
    }
}

impl Shared {
    /// Spares get the room that downloads leave, as they can be made again without the network.
    fn trim(&self) {
        let kept = self.downloads.trim(self.cache_bytes);
        self.copies.trim(self.cache_bytes.saturating_sub(kept));
    }
}
