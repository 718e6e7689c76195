//! A directory whose entries a workload may have replaced with links or pipes.

use std::{
    ffi::{OsStr, OsString},
    fs::{DirBuilder, File},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, MetadataExt},
        },
    },
    path::{Component, Path},
};

use nix::{
    dir::Dir,
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, OFlag, openat},
    sys::stat::{FileStat, Mode, SFlag, fstatat, mkdirat},
    unistd::{UnlinkatFlags, unlinkat},
};

const DIRECTORY: OFlag = OFlag::O_RDONLY.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);
/// Without `O_NONBLOCK`, opening a FIFO would wait for its other end.
const FILE: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_NOCTTY).union(OFlag::O_CLOEXEC);

/// An open directory. Nothing reached through it is a link, or anything but a plain file or directory.
#[derive(Debug)]
pub struct Directory(OwnedFd);

impl Directory {
    /// Opens `root`, which is trusted, and then each component of `relative`, which is not.
    pub fn beneath(root: &Path, relative: &Path) -> io::Result<Self> {
        let root = Self(openat(AT_FDCWD, root, DIRECTORY, Mode::empty())?);
        relative.components().try_fold(root, |directory, component| directory.child(component))
    }

    /// Opens `ROOT/ALLOCATION/CONTAINER`, of which only the root is trusted.
    pub fn of_container(path: &Path) -> io::Result<Self> {
        let (parent, name) = split(path)?;
        Self::open_last(AT_FDCWD, parent)?.child(name)
    }

    /// Like [`Self::of_container`], but makes what is missing, for its owner alone. Says whether it is new.
    pub fn make_for_container(path: &Path) -> io::Result<(Self, bool)> {
        let (parent, name) = split(path)?;
        DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
        let parent = Self::open_last(AT_FDCWD, parent)?;
        let made = mkdirat(&parent, name, Mode::S_IRWXU);
        match made {
            Ok(()) | Err(Errno::EEXIST) => Ok((parent.child(name)?, made.is_ok())),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn child(&self, name: impl AsRef<OsStr>) -> io::Result<Self> {
        Self::open_last(self.as_fd(), entry(name.as_ref())?.as_ref())
    }

    fn open_last(from: BorrowedFd, path: &Path) -> io::Result<Self> {
        Ok(Self(openat(from, path, DIRECTORY | OFlag::O_NOFOLLOW, Mode::empty())?))
    }

    /// Every entry, of whatever kind, in no order.
    pub fn names(&self) -> io::Result<impl Iterator<Item = io::Result<OsString>> + use<>> {
        let entries = Dir::openat(self, ".", DIRECTORY, Mode::empty())?.into_iter();
        let names = entries.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
        Ok(names.filter(|name| !name.as_ref().is_ok_and(|name| name == "." || name == "..")))
    }

    /// Describes a plain file that has no other name. Anything else is `InvalidData`.
    pub fn stat(&self, name: impl AsRef<OsStr>) -> io::Result<FileStat> {
        let name = entry(name.as_ref())?;
        let stat = fstatat(self, name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        if stat.st_mode & SFlag::S_IFMT.bits() != SFlag::S_IFREG.bits() || stat.st_nlink > 1 {
            return Err(not_plain(name));
        }
        Ok(stat)
    }

    /// Opens for reading what [`Self::stat`] accepts.
    pub fn open(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        self.open_existing(name.as_ref(), OFlag::O_RDONLY)
    }

    /// Opens for writing what [`Self::stat`] accepts.
    pub fn open_to_write(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        self.open_existing(name.as_ref(), OFlag::O_WRONLY)
    }

    fn open_existing(&self, name: &OsStr, access: OFlag) -> io::Result<File> {
        let file = match openat(self, entry(name)?, FILE | access, Mode::empty()) {
            Err(Errno::ELOOP | Errno::ENXIO) => return Err(not_plain(name)),
            opened => File::from(opened?),
        };
        // Links are counted by name: the open file's own count would miss a hard link removed just after the open.
        let (opened, named) = (file.metadata()?, self.stat(name)?);
        if (opened.dev(), opened.ino()) != (named.st_dev, named.st_ino) {
            return Err(not_plain(name));
        }
        Ok(file)
    }

    /// Makes a new file for its owner alone. Fails if anything has the name.
    pub fn create(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        let flags = FILE | OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
        Ok(openat(self, entry(name.as_ref())?, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
    }

    pub fn remove(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(unlinkat(self, entry(name.as_ref())?, UnlinkatFlags::NoRemoveDir)?)
    }

    pub fn remove_if_empty(&self, name: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(unlinkat(self, entry(name.as_ref())?, UnlinkatFlags::RemoveDir)?)
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `None` for what is gone, or was replaced with something that is never read.
pub(super) fn if_usable<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Ok(opened) => Ok(Some(opened)),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidData) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn entry(name: &OsStr) -> io::Result<&OsStr> {
    match Path::new(name).components().next() {
        Some(Component::Normal(first)) if first == name => Ok(name),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, format!("{name:?} is not the name of one file"))),
    }
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    let parts = path.parent().zip(path.file_name());
    parts.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, format!("{path:?} is not a container's directory")))
}

fn not_plain(name: &OsStr) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("{name:?} is a link, or not a plain file"))
}
