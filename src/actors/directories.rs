//! Checking that a request's `cwd` can be entered, without ever holding up a front door's thread.

use std::{collections::BTreeSet, fs, path::PathBuf, sync::Arc, thread, time::Duration};

use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

use crate::{
    model::{Code, Refusal, User},
    platform::{directory, rights},
};

const PATIENCE: Duration = Duration::from_secs(5);
/// A hung mount keeps each thread that touches it.
static THREADS: Semaphore = Semaphore::const_new(16);

/// The directories that the kernel could not vouch for from memory.
#[derive(Clone)]
pub struct Directories {
    user: Arc<User>,
    unchecked: BTreeSet<PathBuf>,
}

impl Directories {
    pub fn new(user: Arc<User>) -> Self {
        Self { user, unchecked: BTreeSet::new() }
    }

    pub fn add(&mut self, path: PathBuf) {
        if rights::as_user(&self.user, || directory::enter_cached(&path)).is_err() {
            self.unchecked.insert(path);
        }
    }

    pub async fn check(&self) -> Result<(), Refusal> {
        let Some(first) = self.unchecked.first() else { return Ok(()) };
        // Someone else's hung mount is no reason to refuse: the launch will tell of a bad directory.
        let Ok(permit) = timeout(PATIENCE, THREADS.acquire()).await else { return Ok(()) };
        let (Self { user, unchecked }, (reply, answer)) = (self.clone(), oneshot::channel());
        let enter = move |path: &PathBuf| {
            let found = rights::as_user(&user, || fs::metadata(path.join(".")));
            found.map(drop).map_err(|error| Refusal::invalid(format!("cwd: can't enter {path:?}: {error}")))
        };
        // Not one of the runtime's threads, which it would wait for when the daemon exits.
        let checking = thread::Builder::new().name("cwd".into()).spawn(move || {
            _ = reply.send(unchecked.iter().try_for_each(enter));
            drop(permit);
        });
        checking
            .map_err(|error| Refusal::new(Code::Retry, format!("cwd: can't start a thread to check it: {error}")))?;
        timeout(PATIENCE, answer).await.ok().and_then(Result::ok).unwrap_or_else(|| {
            let others = if self.unchecked.len() > 1 { " or another" } else { "" };
            Err(Refusal::invalid(format!("cwd: the file system of {first:?}{others} gave no answer in {PATIENCE:?}")))
        })
    }
}
