//! What follows an application's end. A small file per application carries it across restarts.
//!
//! ```text
//! record --> delete its local directories --+--> aggregate its logs, with retries --+--> delete logs and record
//!                                           +--> or keep them for the retention ----+
//! ```

use std::{
    collections::{HashMap, VecDeque},
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::Semaphore, task::AbortHandle, time::sleep};

use super::{Application, Shared, blocking};
use crate::yarn::ids::{ApplicationId, ContainerId};

const FORMAT: u32 = 1;
const PARALLEL_DELETIONS: usize = 2;
const PARALLEL_UPLOADS: usize = 4;
/// Aggregation is tried again after waits that double from the first to the second.
const RETRY_WAITS: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(3_600));
/// Logs that still can't be aggregated after this long are deleted, or they would fill the disk.
const RETRY_FOR: Duration = Duration::from_secs(7 * 24 * 3_600);
/// The oldest go when the ResourceManager is away.
const MOST_REPORTS: usize = 10_000;

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    application: Application,
    ended: SystemTime,
    /// Its logs need no aggregation, or no more.
    settled: bool,
}

impl Record {
    fn age(&self) -> Duration {
        self.ended.elapsed().unwrap_or_default()
    }
}

pub struct Endings {
    directory: PathBuf,
    running: Mutex<HashMap<ApplicationId, AbortHandle>>,
    reports: Mutex<VecDeque<(ApplicationId, Result<(), String>)>>,
    deletions: Semaphore,
    uploads: Semaphore,
}

impl Endings {
    pub fn create(directory: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        Ok(Self {
            directory: directory.into(),
            running: Mutex::default(),
            reports: Mutex::default(),
            deletions: Semaphore::new(PARALLEL_DELETIONS),
            uploads: Semaphore::new(PARALLEL_UPLOADS),
        })
    }

    /// For an application that has work here again.
    pub fn cancel(&self, id: ApplicationId) {
        self.running.lock().remove(&id).inspect(|task| task.abort());
        self.forget(id);
    }

    pub fn take_reports(&self) -> Vec<(ApplicationId, Result<(), String>)> {
        std::mem::take(&mut *self.reports.lock()).into()
    }

    fn report(&self, id: ApplicationId, result: Result<(), String>) {
        let mut reports = self.reports.lock();
        if reports.len() == MOST_REPORTS {
            reports.pop_front();
        }
        reports.push_back((id, result));
    }

    /// Not synced: should a power cut take it, the sweep still finds the application's directory.
    fn save(&self, record: &Record) {
        let id = record.application.id;
        let save = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
            file.write_all(&serde_json::to_vec(record)?)?;
            Ok(file.persist(self.directory.join(id.to_string())).map(drop)?)
        };
        warn_of("record the end of", id, save());
    }

    fn forget(&self, id: ApplicationId) {
        warn_of("forget", id, remove_file(&self.directory.join(id.to_string())));
    }

    /// Drops what can't be read, unless a later version wrote it.
    fn load(&self) -> io::Result<Vec<Record>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            match serde_json::from_slice::<serde_json::Value>(&fs::read(&path)?) {
                Ok(value) if value["format"] == FORMAT => records.push(serde_json::from_value(value)?),
                Ok(_) => tracing::warn!(path = %path.display(), "left alone, as it has an unknown format"),
                Err(_) => remove_file(&path)?,
            }
        }
        Ok(records)
    }
}

fn remove_file(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn warn_of(doing: &str, id: impl std::fmt::Display, result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "can't {doing} {id}");
    }
}

/// Waits for the configured delay, counted from `age` ago, and for its turn.
async fn delete(
    shared: &Arc<Shared>,
    age: Duration,
    work: impl FnOnce(&Shared) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    sleep(shared.settings.delete_delay.saturating_sub(age)).await;
    let _turn = shared.endings.deletions.acquire().await;
    let shared = Arc::clone(shared);
    blocking(move || work(&shared)).await
}

pub fn end_container(shared: Arc<Shared>, user: String, id: ContainerId) {
    tokio::spawn(async move {
        let deleted = delete(&shared, Duration::ZERO, move |shared| shared.dirs.remove_work(&user, id)).await;
        warn_of("delete the work directory of", id, deleted);
    });
}

pub fn end_application(shared: &Arc<Shared>, id: ApplicationId) {
    let Some(application) = shared.registry.lock().end(id) else { return };
    let application = Arc::unwrap_or_clone(application);
    let record = Record { format: FORMAT, application, ended: SystemTime::now(), settled: false };
    // Saved before this returns, as the caller may then forget the application.
    shared.endings.save(&record);
    start(shared, record);
}

pub fn sweep(shared: &Arc<Shared>) {
    let sweep = || -> io::Result<()> {
        let is_new = |id| shared.registry.lock().application(id).is_none();
        for record in shared.endings.load()? {
            let id = record.application.id;
            if is_new(id) {
                let mut registry = shared.registry.lock();
                registry.add(record.application.clone());
                registry.end(id);
                start(shared, record);
            } else if !shared.endings.running.lock().contains_key(&id) {
                shared.endings.forget(id);
            }
        }
        for (user, id) in shared.dirs.applications()?.into_iter().filter(|(_, id)| is_new(*id)) {
            shared.registry.lock().add(Application::bare(id, user));
            end_application(shared, id);
        }
        Ok(())
    };
    warn_of("tidy", "what earlier applications left", sweep());
}

fn start(shared: &Arc<Shared>, record: Record) {
    let mut running = shared.endings.running.lock();
    running.insert(record.application.id, tokio::spawn(conclude(Arc::clone(shared), record)).abort_handle());
}

async fn conclude(shared: Arc<Shared>, mut record: Record) {
    let Application { id, user, .. } = record.application.clone();
    let directories = delete(&shared, record.age(), move |shared| shared.dirs.remove_application(&user, id));
    let logs = async {
        if shared.settings.aggregation.is_none() {
            sleep(shared.settings.retention.saturating_sub(record.age())).await;
        } else if !record.settled {
            aggregate(&shared, &record).await;
            record.settled = true;
            shared.endings.save(&record);
        }
        delete(&shared, record.age(), move |shared| shared.dirs.remove_logs(id)).await
    };
    let (directories, logs) = tokio::join!(directories, logs);
    warn_of("delete the directories of", id, directories);
    warn_of("delete the logs of", id, logs);

    let mut registry = shared.registry.lock();
    if registry.0.get(&id).is_some_and(|known| known.ended) {
        registry.0.remove(&id);
        shared.endings.running.lock().remove(&id);
        shared.endings.forget(id);
    }
}

async fn aggregate(shared: &Arc<Shared>, record: &Record) {
    let id = record.application.id;
    let mut wait = RETRY_WAITS.0;
    loop {
        let turn = shared.endings.uploads.acquire().await;
        let (own, application) = (Arc::clone(shared), record.application.clone());
        let result = blocking(move || {
            let node = own.node.lock().id.clone();
            own.settings.aggregation.as_ref().map_or(Ok(()), |to| to.upload(&own.dirs, &node, &application))
        });
        let result = result.await.map_err(|error| error.to_string());
        drop(turn);
        // The ResourceManager takes the first failure as final, but the logs are still worth having.
        if result.is_ok() || wait == RETRY_WAITS.0 {
            shared.endings.report(id, result.clone());
        }
        match result {
            Ok(()) => return,
            Err(error) if record.age() > RETRY_FOR => return tracing::error!(error, "gave up on the logs of {id}"),
            Err(error) => tracing::warn!(error, "can't aggregate the logs of {id} yet; they stay on this node"),
        }
        sleep(wait).await;
        wait = (wait * 2).min(RETRY_WAITS.1);
    }
}
