//! An application's directory on the shared file system, which only its owner can enter.

use std::{
    collections::HashMap,
    io::{self, BufWriter, ErrorKind, Write},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use url::Url;

use super::{
    patience::Patience,
    spec::{Brought, FORMAT},
};
use crate::{
    files::hdfs::set_path,
    yarn::filesystem::{self, FileSystem, Listed},
};

pub const SPEC: &str = "spec.json";
pub const ITEMS: &str = "items";
/// The `wharf` binary. It is removed when the application ends.
pub const PROGRAM: &str = "wharf";
pub const RESULTS: &str = "results";
pub const OUTPUT: &str = "output";
/// Its last status, once it has ended.
pub const SUMMARY: &str = "summary.json";

const WRITE_BYTES: usize = 256 << 10;
/// Well within the ten minutes that a default ResourceManager gives a master to register.
const LONGEST_OUTAGE: Duration = Duration::from_secs(300);

/// Names in it may hold slashes.
#[derive(Clone)]
pub struct Directory {
    system: Arc<FileSystem>,
    url: Url,
    path: String,
    patience: Patience,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

impl Directory {
    pub fn connect(url: &Url, user: &str, settings: &HashMap<String, String>) -> io::Result<Self> {
        let (system, path) = (FileSystem::connect(url, user, settings)?.into(), filesystem::path(url)?);
        Ok(Self { system, url: url.clone(), path: path.trim_end_matches('/').into(), patience: Patience::NONE })
    }

    /// Has `list` and `read` ride out safe mode, or a DataNode that is away.
    pub fn patient(self, warn: fn(String)) -> Self {
        Self { patience: Patience { most: Some(LONGEST_OUTAGE), warn }, ..self }
    }

    /// For a call that can be repeated. HDFS's passing refusals have no kind of their own.
    pub fn persist<T>(&self, call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        use ErrorKind::*;
        let may_pass =
            |error: &io::Error| !matches!(error.kind(), NotFound | PermissionDenied | NotADirectory | IsADirectory);
        self.patience.persist(&self.url, may_pass, call)
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    fn at(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    /// A file or a directory in it, which need not exist.
    pub fn join(&self, name: &str) -> Self {
        self.moved_to(self.at(name))
    }

    /// The directory that holds it.
    pub fn parent(&self) -> Self {
        self.moved_to(self.path.rsplit_once('/').map_or("", |(above, _)| above).into())
    }

    fn moved_to(&self, path: String) -> Self {
        let mut url = self.url.clone();
        set_path(&mut url, &path);
        Self { system: self.system.clone(), url, path, patience: self.patience }
    }

    pub fn make(&self) -> io::Result<()> {
        self.system.make_directory(&self.path, 0o700).map(drop)
    }

    pub fn has(&self, name: &str) -> io::Result<bool> {
        self.system.exists(&self.at(name))
    }

    /// Empty if it does not exist.
    pub fn list(&self) -> io::Result<Vec<Listed>> {
        Ok(unless_absent(self.persist(|| self.system.list(&self.path)))?.unwrap_or_default())
    }

    pub fn remove(&self) -> io::Result<()> {
        self.system.remove(&self.path)
    }

    /// Writes a file that nobody looks for until it is whole.
    pub fn create(&self, name: &str, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let mut file = BufWriter::with_capacity(WRITE_BYTES, self.system.create(&self.at(name), 0o600)?);
        fill(&mut file)?;
        file.into_inner().map_err(io::IntoInnerError::into_error)?.close()
    }

    /// Makes or replaces a file in one step.
    pub fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let partial = format!(".{name}.partial");
        self.create(&partial, |file| file.write_all(bytes))?;
        self.system.rename(&self.at(&partial), &self.at(name))
    }

    pub fn put_json(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        self.put(name, &serde_json::to_vec(value)?)
    }

    pub fn read(&self, name: &str, offset: u64) -> io::Result<Vec<u8>> {
        self.persist(|| {
            let mut bytes = Vec::new();
            self.copy(name, offset, &mut bytes).map(|()| bytes)
        })
    }

    pub fn copy(&self, name: &str, offset: u64, to: &mut dyn Write) -> io::Result<()> {
        self.system.copy(&self.at(name), offset, to)
    }

    /// `None` if there is no such file.
    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        unless_absent(self.read(name, 0))?.map(|bytes| decode(&bytes)).transpose()
    }

    /// Itself, as a file that YARN is to bring under this name.
    pub fn brought_as(&self, name: &str) -> io::Result<Brought> {
        let Listed { bytes, modified_ms, .. } = self.system.status(&self.path)?;
        Ok(Brought { name: name.into(), url: self.url.to_string(), bytes, modified_ms })
    }
}

/// Reads JSON that has a `format`, unless a later release wrote it.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    if serde_json::from_slice::<Versioned>(bytes)?.format > FORMAT {
        return Err(io::Error::other("a later version of Wharf wrote it; use that version"));
    }
    Ok(serde_json::from_slice(bytes)?)
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
