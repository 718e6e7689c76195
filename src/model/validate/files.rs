//! Where files may come from, and where in a work directory they may go.

use std::{
    collections::HashMap,
    path::{Component, Path, PathBuf},
};

use url::Url;

use super::{Checked, Invalid, at_most, list, require};
use crate::model::{FileSpec, limits};

/// The kernel's `PATH_MAX`, less the final NUL.
pub(super) const PATH_BYTES: usize = 4_095;
/// The kernel's `NAME_MAX`.
const PART_BYTES: usize = 255;
const NAME_PARTS: usize = 32;
const SOURCE_BYTES: usize = 16 << 10;
const SCHEMES: &[&str] = &["http", "https", "hdfs", "viewfs"];

/// The `source` of a file, once read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    Local(PathBuf),
    Remote(Url),
}

impl FileSpec {
    pub fn origin(&self) -> Result<Origin, Invalid> {
        let refuse = |why: String| Invalid::new(why).under("source");
        at_most(self.source.len(), SOURCE_BYTES, "bytes").map_err(|invalid| invalid.under("source"))?;
        require(!self.source.contains('\0'), "source", "holds a NUL byte")?;
        if self.source.starts_with('/') {
            return Ok(Origin::Local(self.source.as_str().into()));
        }
        match Url::parse(&self.source) {
            Ok(url) if url.scheme() == "file" => {
                url.to_file_path().map(Origin::Local).map_err(|()| refuse("a file URL can't name a host".into()))
            }
            Ok(url) if SCHEMES.contains(&url.scheme()) => Ok(Origin::Remote(url)),
            Ok(url) => Err(refuse(format!(
                "can't fetch `{}:` sources; use an absolute path or one of: {}",
                url.scheme(),
                SCHEMES.join(", ")
            ))),
            Err(url::ParseError::RelativeUrlWithoutBase) => {
                Err(refuse(format!("{:?} is not an absolute path or a URL", self.source)))
            }
            Err(why) => Err(refuse(format!("is not a URL: {why}"))),
        }
    }

    /// Its path in the work directory, made of plain names only.
    pub fn target(&self) -> Result<PathBuf, Invalid> {
        let origin = self.origin()?;
        let name = match (&self.name, &origin) {
            (Some(name), _) => Some(Path::new(name)),
            (None, Origin::Local(path)) => path.file_name().map(Path::new),
            (None, Origin::Remote(url)) => Path::new(url.path()).file_name().map(Path::new),
        };
        let name = name.ok_or_else(|| Invalid::new("is needed, as the source does not end in one").under("name"))?;
        plain_path(name).map_err(|invalid| invalid.under("name"))
    }

    /// The checksum in lower case, as digests are printed.
    pub fn checksum(&self) -> Result<Option<String>, Invalid> {
        let Some(digits) = self.sha256.as_deref().map(str::trim) else { return Ok(None) };
        let sound = digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        require(sound, "sha256", "must be 64 hexadecimal digits")?;
        Ok(Some(digits.to_ascii_lowercase()))
    }
}

fn plain_path(name: &Path) -> Result<PathBuf, Invalid> {
    at_most(name.as_os_str().len(), PATH_BYTES, "bytes")?;
    let mut plain = PathBuf::new();
    for part in name.components() {
        match part {
            Component::CurDir => {}
            Component::Normal(part) if part.as_encoded_bytes().contains(&0) => {
                return Err(Invalid::new("holds a NUL byte"));
            }
            Component::Normal(part) => {
                at_most(part.len(), PART_BYTES, "bytes between slashes")?;
                plain.push(part);
            }
            _ => return Err(Invalid::new(format!("{name:?} leads out of the work directory"))),
        }
    }
    at_most(plain.iter().count(), NAME_PARTS, "levels")?;
    if plain.as_os_str().is_empty() { Err(Invalid::new("is empty")) } else { Ok(plain) }
}

/// The paths that a list of files takes up. True marks a file's own, and false a directory above one.
#[derive(Default)]
pub(super) struct Taken(HashMap<PathBuf, bool>);

impl Taken {
    fn admits(&self, target: &Path) -> Checked {
        let inside = target.ancestors().skip(1).find(|above| self.0.get(*above) == Some(&true));
        let why = match (self.0.get(target), inside) {
            (None, None) => return Ok(()),
            (Some(true), _) => format!("two files are named {target:?}"),
            (Some(false), _) => format!("{target:?} is also the directory of another file"),
            (None, Some(above)) => format!("{target:?} is inside {above:?}, which is another file"),
        };
        Err(Invalid::new(format!("{why}; give one of them another name")).under("name"))
    }

    /// Checks files that go in one directory with these, and returns what they take up.
    pub(super) fn beside(&self, files: &[FileSpec]) -> Result<Self, Invalid> {
        let mut taken = Self::default();
        list("files", files, limits::FILES, |file| {
            let target = file.target()?;
            file.checksum()?;
            require(file.yarn.is_none(), "yarn", "is set only by YARN's own launches")?;
            self.admits(&target)?;
            taken.admits(&target)?;
            taken.0.extend(target.ancestors().map(|path| (path.to_owned(), path == target)));
            Ok(())
        })?;
        Ok(taken)
    }
}

/// Checks files that go in one directory. Paths begin at `files`.
pub fn files(files: &[FileSpec]) -> Checked {
    Taken::default().beside(files).map(drop)
}
