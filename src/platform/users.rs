//! The user database.

use std::{ffi::CString, io};

use nix::unistd::{self, Gid, Uid};

use crate::model::User;

/// The account with this uid. One that the database lacks, as in many containers, gets only `gid`.
pub fn by_uid(uid: u32, gid: u32) -> io::Result<User> {
    match unistd::User::from_uid(Uid::from_raw(uid))? {
        Some(entry) => with_groups(entry),
        None => Ok(User { name: uid.to_string(), uid, gid, groups: vec![gid], home: "/".into() }),
    }
}

pub fn by_name(name: &str) -> io::Result<Option<User>> {
    unistd::User::from_name(name)?.map(with_groups).transpose()
}

/// The account that this process runs as.
pub fn current() -> io::Result<User> {
    by_uid(Uid::effective().as_raw(), Gid::effective().as_raw())
}

fn with_groups(entry: unistd::User) -> io::Result<User> {
    let groups = unistd::getgrouplist(&CString::new(entry.name.as_str())?, entry.gid)?;
    Ok(User {
        name: entry.name,
        uid: entry.uid.as_raw(),
        gid: entry.gid.as_raw(),
        groups: groups.into_iter().map(Gid::as_raw).collect(),
        home: entry.dir.into(),
    })
}
