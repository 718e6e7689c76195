//! Putting what an application needs into its directory.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use url::Url;

use super::{
    ClusterError, Result, cannot,
    directory::Directory,
    spec::{BROUGHT, Brought, Member},
};
use crate::{
    files::hdfs::SCHEMES,
    model::{FileSpec, validate::Origin},
};

/// Where a file that YARN is to bring comes from.
pub enum Source {
    /// On this machine. A directory travels as a tar file, which keeps its modes and links.
    Local { path: std::path::PathBuf, packed: bool },
    /// Already on a shared file system, where it stays.
    Shared(Directory),
    /// In the directory of the application that is being retried.
    Earlier(Directory),
}

/// Opens what is at a URL with the submitter's rights.
pub type Opener<'a> = &'a dyn Fn(&Url) -> io::Result<Directory>;

/// Points the members' files at what YARN will bring, and gives its sources by name. It writes nothing.
pub fn gather(members: &mut [Member], open: Opener) -> Result<BTreeMap<String, Source>> {
    let (mut names, mut sources) = (HashMap::new(), BTreeMap::new());
    let files = members.iter_mut().flat_map(|member| {
        member.files.iter_mut().chain(member.containers.iter_mut().flat_map(|container| &mut container.files))
    });
    for file in files {
        if !names.contains_key(&file.source) {
            let Some(source) = source(file, open)? else { continue };
            let name = format!("{BROUGHT}{}", sources.len() + 1);
            names.insert(file.source.clone(), name.clone());
            sources.insert(name, source);
        }
        let name = &names[&file.source];
        if let Source::Local { packed: true, .. } = sources[name] {
            if file.archive || file.sha256.is_some() {
                let why = "is a directory, so it can't be unpacked and has no checksum";
                return Err(ClusterError::Refused(format!("{:?} {why}", file.source)));
            }
            file.archive = true;
        }
        file.name = Some(file.target()?.to_string_lossy().into());
        file.source.clone_from(name);
    }
    Ok(sources)
}

/// `None` for a URL that each node fetches by itself.
fn source(file: &FileSpec, open: Opener) -> Result<Option<Source>> {
    let found = match file.origin()? {
        Origin::Local(path) => readable(&path).map(|packed| Source::Local { path, packed }),
        Origin::Remote(url) if SCHEMES.contains(&url.scheme()) => {
            open(&url).and_then(|shared| shared.brought_as("").map(|_| Source::Shared(shared)))
        }
        Origin::Remote(_) => return Ok(None),
    };
    found.map(Some).map_err(cannot(format!("read {:?}", file.source)))
}

/// Says whether it is a directory.
fn readable(path: &Path) -> io::Result<bool> {
    let found = fs::metadata(path)?;
    if !found.is_dir() && !found.is_file() {
        return Err(io::Error::other("it is neither a file nor a directory"));
    }
    File::open(path).map(|_| found.is_dir())
}

impl Source {
    pub fn stage(&self, directory: &Directory, name: &str) -> io::Result<Brought> {
        match self {
            Self::Shared(file) => return file.brought_as(name),
            Self::Earlier(earlier) => directory.create(name, |to| earlier.copy(name, 0, to)),
            Self::Local { path, packed: true } => directory.create(name, |to| pack(path, to)),
            Self::Local { path, .. } => directory.create(name, |to| io::copy(&mut File::open(path)?, to).map(drop)),
        }?;
        directory.join(name).brought_as(name)
    }
}

fn pack(directory: &Path, to: &mut dyn Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(to);
    archive.follow_symlinks(false);
    archive.append_dir_all(".", directory)?;
    archive.finish()
}
