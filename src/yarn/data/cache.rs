//! Keeps the shared copies of PUBLIC and PRIVATE resources within their target size.

use std::{collections::HashSet, ffi::OsString, io, path::Path, sync::Arc};

use super::{
    Dirs, Shared, blocking,
    dirs::{USERS, application_path},
};
use crate::{
    files::Slot,
    platform::{rights::as_user, users},
};

/// Holds slots, in a local directory and in each user's and each application's.
pub const CACHE: &str = "filecache";

pub async fn keep_trimmed(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(shared.settings.cache_interval).await;
        let own = Arc::clone(&shared);
        if let Err(error) = blocking(move || trim(&own.dirs, own.settings.cache_bytes)).await {
            tracing::warn!(%error, "can't trim the cache of YARN's resources");
        }
    }
}

/// Deletes the slots that no live application has used, the longest unused first, until the rest fit.
fn trim(dirs: &Dirs, target_bytes: u64) -> io::Result<()> {
    let daemon = users::current()?;
    let mut caches = vec![(Path::new(CACHE).to_owned(), &daemon)];
    let names = dirs.list::<String>(&dirs.local, USERS.as_ref())?;
    caches.extend(names.iter().map(|user| ([USERS, user, CACHE].iter().collect(), &dirs.run_as)));
    let mut slots = Vec::new();
    for (cache, owner) in
        caches.iter().flat_map(|(cache, owner)| dirs.local.iter().map(move |root| (root.join(cache), *owner)))
    {
        match as_user(owner, || Slot::all_in(&cache)) {
            Ok(found) => slots.extend(found.into_iter().map(|slot| (slot, owner))),
            Err(error) => tracing::warn!(%error, "can't list {}", cache.display()),
        }
    }

    // Read after the slots: an application that takes one up later than this changes its time, which saves it.
    let mut in_use = HashSet::new();
    for (user, id) in dirs.applications()? {
        in_use.extend(dirs.list::<OsString>(&dirs.local, &application_path(&user, id).join(CACHE))?);
    }
    let mut total: u64 = slots.iter().map(|(slot, _)| slot.bytes).sum();
    slots.retain(|(slot, _)| slot.path.file_name().is_some_and(|name| !in_use.contains(name)));
    slots.sort_by_key(|(slot, _)| slot.used);
    for (slot, owner) in slots {
        if total <= target_bytes {
            break;
        }
        match as_user(owner, || slot.evict()) {
            Ok(()) => total -= slot.bytes,
            Err(error) => tracing::warn!(%error, "can't delete {}", slot.path.display()),
        }
    }
    Ok(())
}
