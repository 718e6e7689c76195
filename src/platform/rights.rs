//! Using the file system with a user's rights, on one thread only.

use std::io;

use nix::{
    errno::Errno,
    unistd::{Gid, Uid, getgroups, setfsgid, setfsuid},
};

use crate::model::User;

/// Runs `work` with `user`'s file rights. Other threads keep their own, and one that `work` starts
/// inherits the user's. A process that is not root can act as no one but itself.
pub fn as_user<T, E: From<io::Error>>(user: &User, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    if user.uid == Uid::effective().as_raw() {
        return work();
    }
    let _own = Own::trade_for(user)?;
    work()
}

/// The thread's own rights, which come back when this is dropped.
struct Own {
    uid: Uid,
    gid: Gid,
    groups: Vec<u32>,
}

impl Own {
    fn trade_for(user: &User) -> io::Result<Self> {
        let groups = getgroups()?.into_iter().map(Gid::as_raw).collect();
        set_thread_groups(&user.groups)?;
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        // Leaving fsuid 0 also drops the capabilities that override file permissions.
        let own = Self { gid: setfsgid(gid), uid: setfsuid(uid), groups };
        // These calls report no error. They return the value before, so a second one shows it.
        if setfsgid(gid) == gid && setfsuid(uid) == uid { Ok(own) } else { Err(Errno::EPERM.into()) }
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        setfsuid(self.uid);
        setfsgid(self.gid);
        set_thread_groups(&self.groups).expect("a thread that could change its groups can change them back");
    }
}

/// The C library's `setgroups` would change every thread.
fn set_thread_groups(groups: &[u32]) -> io::Result<()> {
    // SAFETY: the kernel reads `groups.len()` group ids from a slice that outlives the call.
    Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt, sync::Barrier, thread};

    use super::*;

    #[test]
    fn only_the_calling_thread_loses_its_rights_and_only_for_a_while() {
        let stranger = User { name: "stranger".into(), uid: 54_321, gid: 54_321, groups: vec![], home: "/".into() };
        let secret = tempfile::NamedTempFile::new().unwrap();
        fs::set_permissions(&secret, fs::Permissions::from_mode(0o640)).unwrap();
        let refused = as_user(&stranger, || fs::read(&secret)).unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::PermissionDenied);
        fs::read(&secret).unwrap();
        if !Uid::effective().is_root() {
            return eprintln!("SKIPPED in part: only root can act as another user");
        }
        let turn = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| as_user(&stranger, || io::Result::Ok((turn.wait(), turn.wait()))).unwrap());
            turn.wait();
            let read = fs::read(&secret);
            turn.wait();
            read.unwrap();
        });
    }
}
