//! One fetch for all who want a remote source at once, with retries.

use std::{
    collections::HashMap,
    fs::{File, Permissions},
    io::{Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::watch;
use url::Url;

use super::{
    Cause,
    copies::Recipe,
    downloads::{Download, Downloads, Key},
    hdfs::{self, HdfsSource},
    http::Http,
    meter::Meter,
    pool::Pool,
    stamp,
};
use crate::model::Settings;

/// The waits before each further try.
const BACKOFF: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(600), Duration::from_millis(1_800)];

/// A kind of remote source. It may block. Its scheme must also be known to `model::validate`.
pub trait Source: Send + Sync {
    /// Confirms the known version, or else saves a file or a directory at the destination.
    fn fetch(&self, fetch: &mut Fetch) -> Result<Fetched, Cause>;
}

pub struct Fetch<'a> {
    pub url: &'a Url,
    /// The version in the cache, as this source gave it.
    pub known: Option<&'a str>,
    /// Does not exist yet.
    pub destination: &'a Path,
    pub meter: Meter<'a>,
    /// Whether what is saved must reach the disk.
    sync: bool,
}

pub enum Fetched {
    Unchanged,
    /// With no version and no checksum, it is used once and not kept.
    Saved {
        version: Option<String>,
    },
}

impl Fetch<'_> {
    /// Writes one file, at or beneath the destination.
    pub fn save(&mut self, path: &Path, content: &mut dyn Read) -> Result<(), Cause> {
        let mut file = File::create_new(path)?;
        self.meter.count(1, 0)?;
        self.meter.pump(content, Cause::Broken, |bytes| file.write_all(bytes))?;
        // A URL has no mode, and what it holds is often a program.
        file.set_permissions(Permissions::from_mode(0o755))?;
        // Dated back, so that a write within the same tick of the clock still shows.
        file.set_modified(SystemTime::now() - Duration::from_secs(2))?;
        if self.sync {
            file.sync_all()?;
        }
        Ok(())
    }
}

#[derive(Clone)]
enum Status {
    Working(String),
    Done(Result<Arc<Download>, Arc<Cause>>),
}

pub struct Fetcher {
    downloads: Arc<Downloads>,
    http: Http,
    pub hdfs: HdfsSource,
    max_file_bytes: u64,
    pool: Pool,
    /// A flight is abandoned for good once it has no receiver.
    flights: Mutex<HashMap<Key, watch::Sender<Status>>>,
}

impl Fetcher {
    pub fn new(downloads: Arc<Downloads>, settings: &Settings) -> Self {
        let pool = Pool::new("wharf-fetch", settings.parallel_fetches);
        Self {
            downloads,
            http: Http::new(),
            hdfs: HdfsSource::default(),
            max_file_bytes: settings.max_file_size.0,
            pool,
            flights: Mutex::default(),
        }
    }

    /// A download that is current: by its checksum, or else by the word of its source.
    pub async fn obtain(
        self: &Arc<Self>,
        url: &Url,
        recipe: &Recipe,
        progress: &(dyn Fn(String) + Sync),
    ) -> Result<Arc<Download>, Arc<Cause>> {
        let key = Key::new(url, recipe);
        if let Some(download) = key.checksum.as_ref().and_then(|_| self.downloads.find(&key)) {
            return Ok(download);
        }
        let mut flight = self.join(key, url);
        loop {
            let status = flight.borrow_and_update().clone();
            match status {
                Status::Working(detail) => progress(format!("fetching {recipe}: {detail}")),
                Status::Done(result) => return result,
            }
            flight.changed().await.map_err(|_| Cause::Interrupted)?;
        }
    }

    fn join(self: &Arc<Self>, key: Key, url: &Url) -> watch::Receiver<Status> {
        let mut flights = self.flights.lock();
        if let Some(status) = flights.get(&key).filter(|status| !status.is_closed()) {
            return status.subscribe();
        }
        let (status, receiver) = watch::channel(Status::Working("waiting for its turn".into()));
        flights.insert(key.clone(), status.clone());
        drop(flights);
        let flight = Flight { fetcher: self.clone(), key, url: url.clone(), status };
        self.pool.spawn(move || flight.run());
        receiver
    }
}

struct Flight {
    fetcher: Arc<Fetcher>,
    key: Key,
    url: Url,
    status: watch::Sender<Status>,
}

impl Flight {
    fn run(self) {
        let mut waits = BACKOFF.into_iter();
        let result = loop {
            match (self.attempt(), waits.next()) {
                (Err(cause), Some(wait)) if cause.is_transient() && !self.is_abandoned() => {
                    self.report(format!("{cause}; trying again"));
                    thread::sleep(wait);
                }
                (result, _) => break result,
            }
        };
        // Whoever comes once the result is known must ask the source again.
        let status = self.status.clone();
        drop(self);
        status.send_replace(Status::Done(result.map_err(Arc::new)));
    }

    fn attempt(&self) -> Result<Arc<Download>, Cause> {
        let Fetcher { downloads, http, hdfs, max_file_bytes, .. } = &*self.fetcher;
        let known = downloads.find(&self.key);
        if let Some(known) = known.as_ref().filter(|_| self.key.checksum.is_some()) {
            return Ok(known.clone());
        }
        let (report, abandoned) = (|detail| self.report(detail), || self.is_abandoned());
        let mut meter = Meter::new(*max_file_bytes, &report, &abandoned);
        meter.count(0, 0)?;
        self.report("waiting for the server".into());
        let slot = downloads.reserve()?;
        let destination = &slot.data();
        let version = known.as_ref().and_then(|known| known.version());
        let mut fetch = Fetch { url: &self.url, known: version, destination, meter, sync: !self.key.passing };
        let source: &dyn Source = if hdfs::SCHEMES.contains(&self.url.scheme()) { hdfs } else { http };
        let Fetched::Saved { version } = source.fetch(&mut fetch)? else { return known.clone().ok_or(Cause::Changed) };
        if let Some(expected) = &self.key.checksum {
            fetch.meter.restart(None)?;
            stamp::verify(&File::open(destination)?, expected, &mut fetch.meter)?;
        }
        downloads.admit(slot, self.key.clone(), version, &abandoned)
    }

    fn report(&self, detail: String) {
        self.status.send_replace(Status::Working(detail));
    }

    fn is_abandoned(&self) -> bool {
        let _no_one_joins = self.fetcher.flights.lock();
        self.status.is_closed()
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let mut flights = self.fetcher.flights.lock();
        if flights.get(&self.key).is_some_and(|status| status.same_channel(&self.status)) {
            flights.remove(&self.key);
        }
    }
}
