//! The names that tie keepers, journals and cgroups to one state directory.

use std::{
    fmt,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::Uid,
};
use serde::{Deserialize, Serialize};

use super::types::path_as_text;
use crate::model::Layout;

/// Names a keeper's journal and its cgroups.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeeperId(pub u64);

impl KeeperId {
    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self).filter(|id| id.to_string() == text)
    }
}

impl fmt::Display for KeeperId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Home {
    #[serde(with = "path_as_text")]
    state_dir: PathBuf,
    /// From the path alone, so that it is the same after the directory is deleted and made again.
    name: String,
}

impl Home {
    pub fn new(state_dir: &Path) -> Self {
        let resolve = |base: &Path| Some(base.canonicalize().ok()?.join(state_dir.strip_prefix(base).ok()?));
        let resolved = state_dir.ancestors().find_map(resolve).unwrap_or_else(|| state_dir.into());
        let state_dir: PathBuf = resolved.components().collect();
        let hash =
            xxhash_rust::xxh3::xxh3_64_with_seed(state_dir.as_os_str().as_bytes(), Uid::effective().as_raw().into());
        Self { state_dir, name: format!("wharf-{hash:016x}") }
    }

    /// The name of its root cgroup, and the start of its keepers' labels.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn journals(&self) -> PathBuf {
        Layout(self.state_dir.clone()).keepers()
    }

    pub fn journal(&self, keeper: KeeperId) -> PathBuf {
        self.journals().join(keeper.to_string())
    }

    /// A file whose length counts the daemons that have started here. It takes no room, so a full disk can't stop the count.
    fn epoch_file(&self) -> PathBuf {
        self.state_dir.join("keeper.epoch")
    }

    /// Voids the starts that earlier daemons sent and that are in no journal yet. Gives the new epoch.
    pub fn begin_epoch(&self) -> io::Result<u64> {
        let file = File::options().append(true).create(true).mode(0o600).open(self.epoch_file())?;
        let epoch = file.metadata()?.len() + 1;
        file.set_len(epoch).map(|()| epoch)
    }

    pub fn is_past(&self, epoch: u64) -> bool {
        self.epoch_file().metadata().is_ok_and(|file| file.len() > epoch)
    }

    /// Gives `act` a path to the keepers' socket that fits a socket address, however long the real one is.
    pub fn with_socket<T>(&self, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let directory = File::open(&self.state_dir)?;
        act(&Layout(format!("/proc/self/fd/{}", directory.as_raw_fd()).into()).keeper_socket())
    }
}

/// Whether the other end runs as our user. Each end of a link asks this of the other.
pub fn is_own_user(socket: &impl AsFd) -> bool {
    getsockopt(socket, PeerCredentials).is_ok_and(|peer| peer.uid() == Uid::effective().as_raw())
}
