//! An open directory, for trees that a workload may change at any moment.
//!
//! A `name` is one entry of the directory, and is never followed if it is a symbolic link.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::Path,
};

pub use nix::sys::stat::FileStat;
use nix::{
    dir::Dir,
    errno::Errno,
    fcntl::{self, AT_FDCWD, AtFlags, OFlag, OpenHow, RenameFlags, ResolveFlag},
    sys::{
        stat::{self, FchmodatFlags, Mode},
        statfs::{PROC_SUPER_MAGIC, fstatfs},
    },
    unistd::{self, UnlinkatFlags},
};

/// Opening never waits for a pipe's writer, and never takes a terminal.
const READ: OFlag = OFlag::O_RDONLY.union(OFlag::O_NONBLOCK).union(OFlag::O_NOCTTY);
/// The kernel gives up on a confined `..` whenever anything on the machine is renamed meanwhile.
const RESOLVE_TRIES: usize = 1_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Link,
    /// A device, a pipe or a socket.
    Special,
}

impl Kind {
    pub fn of(status: &FileStat) -> Self {
        match status.st_mode & libc::S_IFMT {
            libc::S_IFREG => Self::File,
            libc::S_IFDIR => Self::Directory,
            libc::S_IFLNK => Self::Link,
            _ => Self::Special,
        }
    }
}

/// Succeeds if the kernel knows from memory that this thread may enter `path`. It never waits for a
/// file system, so an error proves nothing. Before Linux 5.12 it always fails.
pub fn enter_cached(path: &Path) -> io::Result<()> {
    let cached = ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED);
    fcntl::openat2(AT_FDCWD, &path.join("."), OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(cached))?;
    Ok(())
}

/// Fails if the kernel lacks `openat2`, which all of this module rests on.
pub fn check_kernel() -> io::Result<()> {
    open(AT_FDCWD, "/".as_ref(), OFlag::O_PATH, ResolveFlag::empty()).map(drop)
}

pub fn status(file: impl AsFd) -> io::Result<FileStat> {
    Ok(stat::fstat(file)?)
}

/// Opens a file or directory that a user named. `/proc` is refused: whatever its rights, a thread
/// may read this process's own memory and descriptors there.
pub fn open_source(path: &Path) -> io::Result<File> {
    let file = open(AT_FDCWD, path, READ, ResolveFlag::RESOLVE_NO_MAGICLINKS)?;
    if fstatfs(&file)?.filesystem_type() == PROC_SUPER_MAGIC {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "nothing is read from /proc"));
    }
    Ok(file)
}

fn open(base: impl AsFd, path: &Path, flags: OFlag, resolve: ResolveFlag) -> io::Result<File> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(resolve);
    let mut tries = (0..RESOLVE_TRIES).map(|_| fcntl::openat2(&base, path, how));
    Ok(tries.find(|opened| !matches!(opened, Err(Errno::EAGAIN))).unwrap_or(Err(Errno::EAGAIN))?.into())
}

#[derive(Debug)]
pub struct Directory(File);

impl From<File> for Directory {
    fn from(file: File) -> Self {
        Self(file)
    }
}

impl Directory {
    /// Follows links on the way, but not one at the end.
    pub fn open(path: &Path) -> io::Result<Self> {
        open(AT_FDCWD, path, OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW, ResolveFlag::empty()).map(Self)
    }

    /// Opens a file or directory at a relative path that crosses no link and no mount.
    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<File> {
        self.beneath(path.as_ref(), READ)
    }

    /// Like [`Self::read`], for a directory. An empty path is this one.
    pub fn enter(&self, path: impl AsRef<Path>) -> io::Result<Self> {
        self.beneath(path.as_ref(), OFlag::O_DIRECTORY).map(Self)
    }

    fn beneath(&self, path: &Path, flags: OFlag) -> io::Result<File> {
        let confined = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_NO_XDEV;
        open(&self.0, path, flags, confined).map_err(|error| match error.raw_os_error() {
            Some(libc::ELOOP) => io::Error::new(error.kind(), "a symbolic link is in the way"),
            Some(libc::EXDEV) => io::Error::new(error.kind(), "a mount point is in the way"),
            _ => error,
        })
    }

    /// Like [`Self::enter`], but makes the directories that are missing, and calls `made` for each.
    pub fn enter_making(&self, path: &Path, mut made: impl FnMut()) -> io::Result<Self> {
        match self.enter(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                path.iter().try_fold(self.enter("")?, |above, name| {
                    if above.make(name, 0o755)? {
                        made();
                    }
                    above.enter(name)
                })
            }
            entered => entered,
        }
    }

    pub fn parent(&self) -> io::Result<Self> {
        open(&self.0, "..".as_ref(), OFlag::O_DIRECTORY, ResolveFlag::empty()).map(Self)
    }

    /// Whether following the links in a relative path leads out of this directory.
    pub fn is_left_by(&self, path: &Path) -> io::Result<bool> {
        match open(&self.0, path, OFlag::O_PATH, ResolveFlag::RESOLVE_BENEATH).map_err(|e| (e.raw_os_error(), e)) {
            Err((Some(libc::EXDEV), _)) => Ok(true),
            Ok(_) | Err((Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP), _)) => Ok(false),
            Err((_, error)) => Err(error),
        }
    }

    /// Whether entries can be moved between the two. Equal device numbers don't tell: mounts must match.
    pub fn shares_mount_with(&self, other: &Self) -> bool {
        // Linux compares the mounts first, and then refuses to rename `.`.
        fcntl::renameat(&self.0, ".", &other.0, ".") != Err(Errno::EXDEV)
    }

    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let mut listing = Dir::from_fd(self.enter("")?.0.into())?;
        let names = listing.iter().map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
        names.filter(|name| !matches!(name, Ok(name) if name == "." || name == "..")).collect()
    }

    pub fn own_status(&self) -> io::Result<FileStat> {
        status(&self.0)
    }

    pub fn status(&self, name: &OsStr) -> io::Result<FileStat> {
        Ok(stat::fstatat(&self.0, name, AtFlags::AT_SYMLINK_NOFOLLOW)?)
    }

    /// Makes a directory. False if something has that name already.
    pub fn make(&self, name: &OsStr, mode: u32) -> io::Result<bool> {
        match stat::mkdirat(&self.0, name, Mode::from_bits_truncate(mode)) {
            Err(Errno::EEXIST) => Ok(false),
            made => Ok(made.map(|()| true)?),
        }
    }

    /// Makes a file that did not exist, open for writing.
    pub fn create(&self, name: &OsStr) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        Ok(fcntl::openat(&self.0, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
    }

    pub fn symlink(&self, name: &OsStr, target: &Path) -> io::Result<()> {
        Ok(unistd::symlinkat(target, &self.0, name)?)
    }

    pub fn link_target(&self, name: &OsStr) -> io::Result<OsString> {
        Ok(fcntl::readlinkat(&self.0, name)?)
    }

    pub fn hard_link(&self, name: &OsStr, from: &Self, original: &OsStr) -> io::Result<()> {
        Ok(unistd::linkat(&from.0, original, &self.0, name, AtFlags::empty())?)
    }

    pub fn set_own_mode(&self, mode: u32) -> io::Result<()> {
        Ok(stat::fchmod(&self.0, Mode::from_bits_truncate(mode))?)
    }

    pub fn set_mode(&self, name: &OsStr, mode: u32) -> io::Result<()> {
        Ok(stat::fchmodat(&self.0, name, Mode::from_bits_truncate(mode), FchmodatFlags::NoFollowSymlink)?)
    }

    pub fn set_owner(&self, uid: u32, gid: u32) -> io::Result<()> {
        std::os::unix::fs::fchown(&self.0, Some(uid), Some(gid))
    }

    pub fn rename(&self, name: &OsStr, to: &Self, new_name: &OsStr) -> io::Result<()> {
        Ok(fcntl::renameat(&self.0, name, &to.0, new_name)?)
    }

    /// Swaps two entries of any kinds in one step.
    pub fn exchange(&self, name: &OsStr, other: &Self, other_name: &OsStr) -> io::Result<()> {
        Ok(fcntl::renameat2(&self.0, name, &other.0, other_name, RenameFlags::RENAME_EXCHANGE)?)
    }

    /// Removes anything but a directory.
    pub fn unlink(&self, name: &OsStr) -> io::Result<()> {
        Ok(unistd::unlinkat(&self.0, name, UnlinkatFlags::NoRemoveDir)?)
    }

    pub fn remove_empty(&self, name: &OsStr) -> io::Result<()> {
        Ok(unistd::unlinkat(&self.0, name, UnlinkatFlags::RemoveDir)?)
    }
}
