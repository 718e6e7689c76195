//! The NodeManager's directory layout.
//!
//! ```text
//! LOCAL/usercache/USER/appcache/APPLICATION/CONTAINER     LOGS/APPLICATION/CONTAINER
//!                 ^ the workload's from here on                ^
//! ```

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use nix::sys::stat::FileStat;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::DataError;
use crate::{
    files::remove_tree,
    logs,
    model::User,
    platform::{directory::Directory, rights::as_user},
    yarn::{
        conf::{Conf, ConfError},
        ids::{ApplicationId, ContainerId},
    },
};

pub const USERS: &str = "usercache";
const APPLICATIONS: &str = "appcache";
const MODE: u32 = 0o710;
/// Entries past this many in a container's log directory are neither listed nor aggregated.
const MOST_LOG_FILES: usize = 100_000;

pub struct Dirs {
    pub local: Vec<PathBuf>,
    pub logs: Vec<PathBuf>,
    pub(super) run_as: User,
    avoided: Mutex<Vec<PathBuf>>,
}

/// One container's directories, on the disks that worked when it started.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Places {
    pub work: PathBuf,
    /// For `<LOG_DIR>`.
    pub log: PathBuf,
    /// For `LOCAL_USER_DIRS`, in which each ends with a slash.
    pub user_dirs: Vec<PathBuf>,
    /// For `LOCAL_DIRS`.
    pub application_dirs: Vec<PathBuf>,
    /// For `LOG_DIRS`.
    pub log_dirs: Vec<PathBuf>,
}

impl Dirs {
    pub(super) fn create(conf: &Conf, run_as: User) -> Result<Self, DataError> {
        let (local, logs) = (roots(conf, "yarn.nodemanager.local-dirs")?, roots(conf, "yarn.nodemanager.log-dirs")?);
        for (roots, top) in [(&local, USERS), (&logs, "")] {
            on_each_disk(roots.iter(), |root| make_for_all(&root.join(top)))?;
        }
        Ok(Self { local, logs, run_as, avoided: Mutex::default() })
    }

    /// Keeps new containers off these of the configured directories, and no longer off any others.
    pub fn avoid(&self, roots: Vec<PathBuf>) {
        *self.avoided.lock() = roots;
    }

    /// Makes a container's directories. It blocks, and fails only if no disk of a kind works.
    pub fn prepare(&self, user: &str, id: ContainerId) -> io::Result<Places> {
        let avoided = self.avoided.lock().clone();
        let (application, name) = (id.application().to_string(), id.to_string());
        let application_dirs = on_each_disk(self.local.iter().filter(|root| !avoided.contains(root)), |root| {
            self.make(&root.join(USERS), &[user, APPLICATIONS], &application)
        })?;
        let log_dirs = on_each_disk(self.logs.iter().filter(|root| !avoided.contains(root)), |root| {
            self.make(root, &[&application], &name)
        })?;
        let turn = id.number.unsigned_abs() as usize + id.application().number.unsigned_abs() as usize;
        let parent = &application_dirs[turn % application_dirs.len()];
        as_user(&self.run_as, || make_in(&make_in(&Directory::open(parent)?, &name)?, "tmp"))?;
        Ok(Places {
            work: parent.join(name),
            log: log_dirs[turn % log_dirs.len()].clone(),
            user_dirs: application_dirs.iter().filter_map(|path| Some(path.parent()?.parent()?.join(""))).collect(),
            application_dirs,
            log_dirs,
        })
    }

    /// Makes `top/given.../last`. The daemon makes those in `given` and hands them to the workload.
    fn make(&self, top: &Path, given: &[&str], last: &str) -> io::Result<PathBuf> {
        let parent: PathBuf = given.iter().collect();
        let top_directory = Directory::open(&top.join(".")).or_else(|_| {
            make_for_all(top)?;
            Directory::open(&top.join("."))
        })?;
        let make_last = || as_user(&self.run_as, || make_in(&top_directory.enter(&parent)?, last));
        if make_last().is_err() {
            given.iter().try_fold(top_directory.enter("")?, |above, name| {
                let directory = make_in(&above, name)?;
                directory.set_owner(self.run_as.uid, self.run_as.gid).map(|()| directory)
            })?;
            make_last()?;
        }
        Ok(top.join(parent).join(last))
    }

    /// Writes a file in one of a container's directories, in place of whatever has that name.
    pub fn write(&self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        as_user(&self.run_as, || {
            let parent = Directory::open(parent)?;
            let mut file = parent.create(name).or_else(|_| parent.unlink(name).and_then(|()| parent.create(name)))?;
            file.set_permissions(Permissions::from_mode(mode))?;
            file.write_all(bytes)
        })
    }

    /// The plain files among a container's logs. Of two with one name, that on the first disk counts.
    pub fn log_files(&self, id: ContainerId) -> io::Result<BTreeMap<OsString, FileStat>> {
        let mut files = BTreeMap::new();
        self.visit(&self.logs, &log_path(id), |directory| {
            for name in directory.names()?.take(MOST_LOG_FILES) {
                let name = name?;
                if let Ok(status) = directory.stat(&name) {
                    files.entry(name).or_insert(status);
                }
            }
            Ok(())
        })?;
        Ok(files)
    }

    pub fn open_log(&self, id: ContainerId, name: &OsStr) -> io::Result<File> {
        let parent = &log_path(id);
        as_user(&self.run_as, || {
            let mut failure = io::Error::from(ErrorKind::NotFound);
            for root in &self.logs {
                match logs::Directory::beneath(root, parent).and_then(|parent| parent.open(name)) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => failure = error,
                    found => return found,
                }
            }
            Err(failure)
        })
    }

    /// Where an application's map tasks leave their directories, on each disk that has any.
    pub(super) fn map_outputs(&self, user: &str, id: ApplicationId) -> Vec<logs::Directory> {
        let path = application_path(user, id).join("output");
        self.local.iter().filter_map(|root| logs::Directory::beneath(root, &path).ok()).collect()
    }

    /// Visits `path` on each disk where it is a directory that the workload can read.
    fn visit(
        &self,
        roots: &[PathBuf],
        path: &Path,
        mut visit: impl FnMut(logs::Directory) -> io::Result<()>,
    ) -> io::Result<()> {
        use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
        as_user(&self.run_as, || {
            roots.iter().try_for_each(|root| match logs::Directory::beneath(root, path) {
                Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => Ok(()),
                directory => visit(directory?),
            })
        })
    }

    /// The entries of `path` on any disk whose names parse, in order.
    pub(super) fn list<T: FromStr + Ord>(&self, roots: &[PathBuf], path: &Path) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        self.visit(roots, path, |directory| {
            directory.names()?.try_for_each(|name| {
                found.extend(name?.to_str().and_then(|name| name.parse().ok()));
                Ok(())
            })
        })?;
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    pub(super) fn containers_with_logs(&self, id: ApplicationId) -> io::Result<Vec<ContainerId>> {
        let all: Vec<ContainerId> = self.list(&self.logs, id.to_string().as_ref())?;
        Ok(all.into_iter().filter(|container| container.application() == id).collect())
    }

    /// Each application that has a directory, with its user.
    pub(super) fn applications(&self) -> io::Result<Vec<(String, ApplicationId)>> {
        let mut found = Vec::new();
        for user in self.list::<String>(&self.local, USERS.as_ref())? {
            let ids = self.list(&self.local, &Path::new(USERS).join(&user).join(APPLICATIONS))?;
            found.extend(ids.into_iter().map(|id| (user.clone(), id)));
        }
        Ok(found)
    }

    pub(super) fn remove_work(&self, user: &str, id: ContainerId) -> io::Result<()> {
        self.remove(&self.local, &application_path(user, id.application()).join(id.to_string()))
    }

    pub(super) fn remove_application(&self, user: &str, id: ApplicationId) -> io::Result<()> {
        self.remove(&self.local, &application_path(user, id))
    }

    pub(super) fn remove_logs(&self, id: ApplicationId) -> io::Result<()> {
        let application = PathBuf::from(id.to_string());
        for name in self.list::<String>(&self.logs, &application)? {
            self.remove(&self.logs, &application.join(name))?;
        }
        // The workload can't remove the last, and `rmdir` follows no link.
        self.logs.iter().try_for_each(|root| match fs::remove_dir(root.join(&application)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        })
    }

    fn remove(&self, roots: &[PathBuf], path: &Path) -> io::Result<()> {
        let parent = path.parent().ok_or(ErrorKind::InvalidInput)?;
        let remove = |root: &PathBuf| self.visit(std::slice::from_ref(root), parent, |_| remove_tree(&root.join(path)));
        // One disk's failure does not spare the others.
        roots.iter().map(remove).fold(Ok(()), Result::and)
    }
}

pub fn application_path(user: &str, id: ApplicationId) -> PathBuf {
    [USERS, user, APPLICATIONS, &id.to_string()].iter().collect()
}

fn log_path(id: ContainerId) -> PathBuf {
    [id.application().to_string(), id.to_string()].iter().collect()
}

fn roots(conf: &Conf, key: &str) -> Result<Vec<PathBuf>, ConfError> {
    conf.text(key)?;
    let root = |text: &String| match text.strip_prefix("file:").unwrap_or(text) {
        path if path.contains("://") => Err(conf.refuse(key, "each must be a local directory")),
        path => std::path::absolute(path).map(|path| path.components().collect()).map_err(|why| conf.refuse(key, why)),
    };
    let roots: Vec<PathBuf> = conf.list(key).iter().map(root).collect::<Result<_, _>>()?;
    if roots.is_empty() { Err(conf.refuse(key, "name a directory")) } else { Ok(roots) }
}

/// Gives what succeeded. A failed disk is for the health check to report, unless no other is left.
fn on_each_disk<'a, T>(
    roots: impl Iterator<Item = &'a PathBuf>,
    work: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<Vec<T>> {
    let mut failure = io::Error::other("every disk has failed or is full");
    let mut note = |root: &Path, error: io::Error| {
        failure = io::Error::new(error.kind(), format!("{}: {error}", root.display()));
    };
    let done: Vec<T> = roots.filter_map(|root| work(root).map_err(|error| note(root, error)).ok()).collect();
    if done.is_empty() { Err(failure) } else { Ok(done) }
}

/// Makes what is missing so that the workload can pass through, whatever the daemon's umask.
fn make_for_all(path: &Path) -> io::Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|each| !each.is_dir()).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|each| fs::set_permissions(each, Permissions::from_mode(0o755)))
}

fn make_in(parent: &Directory, name: &str) -> io::Result<Directory> {
    parent.make(name.as_ref(), MODE)?;
    parent.enter(name)
}
