//! Other users, for tests that run as root.

use nix::unistd::Uid;

pub fn is_root() -> bool {
    Uid::effective().is_root()
}

/// An ordinary user to run a daemon or a command as. Only root can become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
}

impl Account {
    /// One that the user database knows.
    pub const NOBODY: Self = Self { uid: 65_534, gid: 65_534 };
    /// Two that it does not, so that Wharf names them by their uids.
    pub const FIRST: Self = Self { uid: 61_001, gid: 61_001 };
    pub const SECOND: Self = Self { uid: 61_002, gid: 61_002 };
}
