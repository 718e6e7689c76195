//! The cluster's shared file system: HDFS, or a local one that every machine mounts. All of it blocks.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::{self, File, Metadata, Permissions},
    io::{self, ErrorKind, Seek, SeekFrom, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown},
    path::Path,
    time::Duration,
};

use bytes::Bytes;
use hdfs_native::{HdfsError, WriteOptions, client::FileStatus, file::FileWriter};
use url::Url;

use super::conf::Conf;
pub use crate::files::hdfs::path;
use crate::files::{
    hdfs::{Hdfs, SCHEMES, set_path},
    remove_tree,
};

const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// Reads a path as Hadoop does: on `fs.defaultFS` unless it names a file system, and with no escapes.
pub fn locate(conf: &Conf, text: &str) -> Result<Url, String> {
    let default = conf.get("fs.defaultFS").unwrap_or_default();
    let (base, path) = match text.split_once(':').filter(|_| !text.starts_with('/')) {
        None => (default.as_str(), text),
        Some((scheme, rest)) => {
            let authority = rest.strip_prefix("//").map_or(0, |rest| 2 + rest.find('/').unwrap_or(rest.len()));
            let (base, path) = text.split_at(scheme.len() + 1 + authority);
            (if authority <= 2 && default.starts_with(scheme) { default.as_str() } else { base }, path)
        }
    };
    let mut url = Url::parse(base).map_err(|why| format!("{base:?} is not a file system's URL: {why}"))?;
    if url.scheme() != "file" && !SCHEMES.contains(&url.scheme()) {
        return Err(format!("Wharf can't use `{}:` file systems, only file, {}", url.scheme(), SCHEMES.join(", ")));
    }
    if !path.starts_with('/') {
        return Err(format!("{path:?} is not an absolute path"));
    }
    set_path(&mut url, path);
    Ok(url)
}

/// Paths are absolute, without scheme or host. Local ones are used with the calling thread's rights.
pub enum FileSystem {
    Local,
    Hdfs(Hdfs),
}

pub struct Listed {
    /// The last part of its path.
    pub name: String,
    pub bytes: u64,
    pub modified_ms: i64,
}

impl Listed {
    fn local(name: &OsStr, found: &Metadata) -> Self {
        let modified_ms = found.mtime() * 1_000 + found.mtime_nsec() / 1_000_000;
        Self { name: name.to_string_lossy().into(), bytes: found.len(), modified_ms }
    }

    fn remote(found: FileStatus) -> Self {
        let name = found.path.rsplit('/').next().unwrap_or_default().into();
        Self { name, bytes: found.length as u64, modified_ms: found.modification_time as i64 }
    }
}

/// What is written is safe only after [`Self::close`].
pub enum Writer<'a> {
    Local(File),
    Hdfs { hdfs: &'a Hdfs, file: Box<FileWriter>, path: String, written: usize },
}

impl FileSystem {
    /// `url` is from [`locate`], and `settings` from [`Conf::resolved`].
    pub fn connect(url: &Url, user: &str, settings: &HashMap<String, String>) -> io::Result<Self> {
        Ok(if url.scheme() == "file" { Self::Local } else { Self::Hdfs(Hdfs::connect(url, user, Some(settings))?) })
    }

    pub fn exists(&self, path: &str) -> io::Result<bool> {
        match self {
            Self::Local => fs::exists(path),
            Self::Hdfs(hdfs) => hdfs.run(async |client| match client.get_file_info(path).await {
                Err(HdfsError::FileNotFound(_)) => Ok(false),
                found => found.map(|_| true),
            }),
        }
    }

    pub fn status(&self, path: &str) -> io::Result<Listed> {
        match self {
            Self::Local => Ok(Listed::local(Path::new(path).file_name().unwrap_or_default(), &fs::metadata(path)?)),
            Self::Hdfs(hdfs) => hdfs.run(async |client| client.get_file_info(path).await).map(Listed::remote),
        }
    }

    pub fn list(&self, path: &str) -> io::Result<Vec<Listed>> {
        match self {
            Self::Local => {
                let entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
                // One may be removed after it was listed.
                Ok(entries
                    .iter()
                    .filter_map(|entry| Some(Listed::local(&entry.file_name(), &entry.metadata().ok()?)))
                    .collect())
            }
            Self::Hdfs(hdfs) => Ok(hdfs
                .run(async |client| client.list_status(path, false).await)?
                .into_iter()
                .map(Listed::remote)
                .collect()),
        }
    }

    /// Writes to `to` what a closed file holds from `offset` on.
    pub fn copy(&self, path: &str, offset: u64, to: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Local => {
                let mut file = File::open(path)?;
                file.seek(SeekFrom::Start(offset))?;
                io::copy(&mut file, to).map(drop)
            }
            Self::Hdfs(hdfs) => hdfs.read(path, offset, |content| io::copy(content, to).map(drop)),
        }
    }

    /// Deletes a file, or a directory with all that is in it. What is already gone is no error.
    pub fn remove(&self, path: &str) -> io::Result<()> {
        match self {
            Self::Local => remove_tree(Path::new(path)),
            Self::Hdfs(hdfs) => hdfs.run(async |client| client.delete(path, true).await).map(drop),
        }
    }

    /// Makes it with exactly this mode, and its parents with the usual one. False if it was there.
    pub fn make_directory(&self, path: &str, mode: u32) -> io::Result<bool> {
        if self.exists(path)? {
            return Ok(false);
        }
        match self {
            Self::Local => {
                fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
            }
            Self::Hdfs(hdfs) => hdfs.run(async |client| {
                client.mkdirs(path, mode & 0o777, true).await?;
                client.set_permission(path, mode).await
            }),
        }
        .map(|()| true)
    }

    pub fn set_group(&self, path: &str, group: &str) -> io::Result<()> {
        match self {
            Self::Local => {
                let found = nix::unistd::Group::from_name(group)?;
                let found = found.ok_or_else(|| io::Error::other(format!("there is no group {group}")))?;
                chown(path, None, Some(found.gid.as_raw()))
            }
            Self::Hdfs(hdfs) => hdfs.run(async |client| client.set_owner(path, None, Some(group)).await),
        }
    }

    /// Makes a file with exactly this mode, in place of any of that name.
    pub fn create(&self, path: &str, mode: u32) -> io::Result<Writer<'_>> {
        match self {
            Self::Local => {
                let create = || File::options().write(true).create_new(true).mode(mode).open(Path::new(path));
                let file = match create() {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                        fs::remove_file(path).and_then(|()| create())
                    }
                    created => created,
                }?;
                file.set_permissions(Permissions::from_mode(mode))?;
                Ok(Writer::Local(file))
            }
            Self::Hdfs(hdfs) => hdfs.run(async |client| {
                let file = client.create(path, WriteOptions::default().permission(mode).overwrite(true)).await?;
                client.set_permission(path, mode).await?;
                Ok(Writer::Hdfs { hdfs, file: file.into(), path: path.into(), written: 0 })
            }),
        }
    }

    /// Replaces any file at `to`.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        match self {
            Self::Local => {
                fs::rename(from, to)?;
                Path::new(to).parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
            }
            Self::Hdfs(hdfs) => hdfs.run(async |client| client.rename(from, to, true).await),
        }
    }
}

impl Writer<'_> {
    pub fn close(self) -> io::Result<()> {
        match self {
            Self::Local(file) => file.sync_all(),
            // The NameNode mostly hears of the last block a moment after the first try, and the library then sleeps
            // for half a second. Once all of the file can be read, a fresh try succeeds at once.
            Self::Hdfs { hdfs, mut file, path, written } => hdfs.run(async |client| {
                let readable = async {
                    let mut pause = FIRST_PAUSE;
                    while written == 0 || !client.read(&path).await.is_ok_and(|whole| whole.file_length() == written) {
                        tokio::time::sleep(pause).await;
                        pause += pause / 2;
                    }
                };
                tokio::select! {
                    closed = file.close() => return closed,
                    () = readable => {}
                }
                match file.close().await {
                    // The first try had closed it after all.
                    Err(HdfsError::RPCError(class, _)) if class.ends_with(".LeaseExpiredException") => Ok(()),
                    closed => closed,
                }
            }),
        }
    }
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Local(file) => file.write(bytes),
            Self::Hdfs { hdfs, file, written, .. } => hdfs
                .run(async |_| file.write_bytes(Bytes::copy_from_slice(bytes)).await)
                .inspect(|count| *written += count),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_read_as_hadoop_reads_them() {
        let conf = Conf::of([("fs.defaultFS", "hdfs://names:8020")]);
        let cases = [
            ("/logs", "hdfs://names:8020/logs"),
            ("hdfs:///logs", "hdfs://names:8020/logs"),
            ("hdfs://other/a b/50%#?", "hdfs://other/a%20b/50%25%23%3F"),
            ("file:/a:b", "file:///a:b"),
        ];
        for (text, url) in cases {
            let found = locate(&conf, text).unwrap();
            assert_eq!(found.as_str(), url);
            assert!(text.ends_with(&path(&found).unwrap()));
        }
        assert!(locate(&conf, "s3a://bucket/logs").unwrap_err().contains("`s3a:`"));
        assert!(locate(&conf, "logs").unwrap_err().contains("not an absolute path"));
    }
}
