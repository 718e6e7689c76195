//! HDFS as a source, and the blocking client that all of Wharf uses for it.

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    io::{self, ErrorKind, Read},
    net::ToSocketAddrs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    pin::{Pin, pin},
    sync::OnceLock,
};

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt};
use hdfs_native::{Client, ClientBuilder, HdfsError, client::FileStatus};
use percent_encoding::percent_decode_str;
use tokio::runtime::{Builder, Runtime};
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Cause,
    addresses::is_forbidden,
    fetch::{Fetch, Fetched, Source},
    tree::plain,
};
use crate::platform::users;

pub const SCHEMES: [&str; 2] = ["hdfs", "viewfs"];

/// The path in a URL, without its escapes.
pub fn path(url: &Url) -> io::Result<String> {
    Ok(percent_decode_str(url.path()).decode_utf8().map_err(io::Error::other)?.into())
}

/// Sets a path in which no character is an escape.
pub fn set_path(url: &mut Url, path: &str) {
    url.set_path(&path.replace('%', "%25").replace('\\', "%5C"));
}

/// One user's connection to one file system. Its thread ends with it. Never use it on an async thread.
pub struct Hdfs {
    client: Client,
    runtime: Runtime,
}

impl Hdfs {
    /// Without `settings` it reads those in `HADOOP_CONF_DIR`, if there are any.
    pub fn connect(url: &Url, user: &str, settings: Option<&HashMap<String, String>>) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("wharf-hdfs").enable_all().build()?;
        let builder = ClientBuilder::new().with_url(&url[..url::Position::BeforePath]).with_user(user);
        let builder = match settings {
            Some(settings) => builder.with_config(settings).with_config_dir("/dev/null"),
            None => builder,
        };
        Ok(Self { client: builder.with_io_runtime(runtime.handle().clone()).build().map_err(explain)?, runtime })
    }

    pub fn run<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T, HdfsError>) -> io::Result<T> {
        self.runtime.block_on(work(&self.client)).map_err(explain)
    }

    /// Gives `take` what a file holds from `offset` on. The last block of an open file is left out.
    pub fn read<T, E: From<io::Error>>(
        &self,
        path: &str,
        offset: u64,
        take: impl FnOnce(&mut dyn Read) -> Result<T, E>,
    ) -> Result<T, E> {
        let file = self.run(async |client| client.read(path).await)?;
        let offset = file.file_length().min(offset as usize);
        let pieces = pin!(file.read_range_stream(offset, file.file_length() - offset));
        take(&mut Content { hdfs: self, pieces, piece: Bytes::new() })
    }
}

fn explain(error: HdfsError) -> io::Error {
    // A server's message goes on with a Java stack trace.
    let first_line = |message: &str| message.lines().next().unwrap_or_default().to_owned();
    match error {
        HdfsError::IOError(error) => error,
        HdfsError::FileNotFound(_) => io::Error::new(ErrorKind::NotFound, error),
        HdfsError::PermissionDenied(message) => io::Error::new(ErrorKind::PermissionDenied, first_line(&message)),
        HdfsError::RPCError(class, message) => io::Error::other(format!("{class}: {}", first_line(&message))),
        error => io::Error::other(error),
    }
}

/// The URL to fetch on behalf of `user`, or with none for everyone. It is also what keeps their downloads apart.
pub fn for_user(url: &Url, user: Option<&str>) -> Url {
    let mut url = url.clone();
    url.set_query(None);
    if let Some(user) = user {
        url.query_pairs_mut().append_pair("user", user);
    }
    url
}

/// The modification time in a version that [`HdfsSource`] gave.
pub fn modified_ms(version: &str) -> Option<i64> {
    version.split_once(' ')?.0.parse().ok()
}

/// Fetches URLs from [`for_user`].
#[derive(Default)]
pub struct HdfsSource {
    pub settings: OnceLock<HashMap<String, String>>,
}

impl Source for HdfsSource {
    fn fetch(&self, fetch: &mut Fetch) -> Result<Fetched, Cause> {
        // A host without a port is the name of a service in the configuration.
        let addresses = fetch.url.host_str().zip(fetch.url.port()).map(|(host, port)| format!("{host}:{port}"));
        let mut addresses = addresses.map(|address| address.to_socket_addrs()).transpose()?.into_iter().flatten();
        if let Some(address) = addresses.find(|address| is_forbidden(address.ip())) {
            return Err(Cause::Forbidden(address.ip()));
        }
        let user = fetch.url.query_pairs().next().map(|(_, user)| user.into_owned());
        let name = user.clone().map_or_else(|| users::current().map(|own| own.name), Ok)?;
        let hdfs = Hdfs::connect(fetch.url, &name, self.settings.get())?;
        let entries = list(&hdfs, fetch)?;
        if user.is_none() {
            require_public(&hdfs, &entries)?;
        }

        let top = &entries[0];
        let facts: Vec<_> = entries.iter().map(|entry| (&entry.path, entry.length, entry.modification_time)).collect();
        let version = format!("{} {:016x}", top.modification_time, xxh3_64(format!("{facts:?}").as_bytes()));
        if fetch.known == Some(&version) {
            return Ok(Fetched::Unchanged);
        }
        fetch.meter.restart(Some(entries.iter().map(|entry| entry.length as u64).fold(0, u64::saturating_add)))?;
        for entry in &entries {
            let beneath = plain(Path::new(&entry.path).strip_prefix(&top.path).map_err(|_| Cause::Outside)?)?;
            let target: PathBuf = fetch.destination.iter().chain(&beneath).collect();
            if entry.isdir {
                fs::create_dir(&target)?;
                fs::set_permissions(target, Permissions::from_mode(0o755))?;
                continue;
            }
            hdfs.read(&entry.path, 0, |content| fetch.save(&target, content))?;
        }
        Ok(Fetched::Saved { version: Some(version) })
    }
}

/// The source, and then all beneath it, each directory before what it holds.
fn list(hdfs: &Hdfs, fetch: &mut Fetch) -> Result<Vec<FileStatus>, Cause> {
    let path = path(fetch.url)?;
    let top = hdfs.run(async |client| client.get_file_info(&path).await)?;
    let beneath = top.isdir.then(|| hdfs.client.list_status_iter(&top.path, true));
    let mut entries = vec![top];
    while let Some(beneath) = &beneath
        && let Some(entry) = hdfs.run(async |_| beneath.next().await.transpose())?
    {
        fetch.meter.count(1, 0)?;
        entries.push(entry);
    }
    entries.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(entries)
}

/// The daemon's own user may be HDFS's superuser, so its being able to read proves nothing.
fn require_public(hdfs: &Hdfs, entries: &[FileStatus]) -> Result<(), Cause> {
    let allows =
        |entry: &FileStatus, rights| if entry.permission & rights == rights { Ok(()) } else { Err(Cause::NotPublic) };
    entries.iter().try_for_each(|entry| allows(entry, if entry.isdir { 0o5 } else { 0o4 }))?;
    let mut above = Path::new(&entries[0].path).ancestors().skip(1).map(Path::to_string_lossy);
    above.try_for_each(|path| allows(&hdfs.run(async |client| client.get_file_info(&path).await)?, 0o1))
}

struct Content<'a> {
    hdfs: &'a Hdfs,
    pieces: Pin<&'a mut dyn Stream<Item = Result<Bytes, HdfsError>>>,
    piece: Bytes,
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            match self.hdfs.run(async |_| self.pieces.next().await.transpose())? {
                Some(piece) => self.piece = piece,
                None => return Ok(0),
            }
        }
        (&mut self.piece).reader().read(buffer)
    }
}
