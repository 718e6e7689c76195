//! Hearing that a container has printed. All followers share one inotify instance and one thread.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsString,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::reader::{Roots, container_path};
use crate::model::ContainerId;

/// How often a container is read when the user's inotify instances or watches have run out.
const POLL: Duration = Duration::from_millis(250);

static WATCHES: LazyLock<Option<Arc<Watches>>> = LazyLock::new(Watches::start);

/// Tells one follower which containers to read again.
pub struct Bell {
    root: PathBuf,
    /// A container whose output is not under the root.
    polled: Option<ContainerId>,
    rung: Arc<Rung>,
}

#[derive(Default)]
struct Rung {
    containers: Mutex<BTreeSet<ContainerId>>,
    notify: Notify,
    unwatched: Mutex<BTreeSet<ContainerId>>,
}

impl Rung {
    fn ring(&self, container: ContainerId) {
        self.containers.lock().insert(container);
        self.notify.notify_one();
    }
}

impl Bell {
    /// It watches the first of the roots.
    pub fn new(roots: &Roots) -> Self {
        let polled = roots.own.as_ref().map(|own| own.container.clone());
        Self { root: roots.directories[0].clone(), polled, rung: Arc::default() }
    }

    /// Asks to hear once of the container's next output. Call it before reading, so that none falls between.
    pub fn arm(&self, container: &ContainerId) {
        let path = container_path(&self.root, container);
        if self.polled.as_ref() == Some(container)
            || WATCHES.as_ref().is_none_or(|watches| watches.arm(&path, &self.rung, container).is_err())
        {
            self.rung.unwatched.lock().insert(container.clone());
        }
    }

    /// Waits for containers that may have printed. Nothing is lost if the wait is cancelled.
    pub async fn rung(&self) -> BTreeSet<ContainerId> {
        loop {
            let containers = std::mem::take(&mut *self.rung.containers.lock());
            if !containers.is_empty() {
                return containers;
            }
            if self.rung.unwatched.lock().is_empty() {
                self.rung.notify.notified().await;
            } else {
                let _ = tokio::time::timeout(POLL, self.rung.notify.notified()).await;
                self.rung.containers.lock().append(&mut self.rung.unwatched.lock());
            }
        }
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        if let Some(Some(watches)) = LazyLock::get(&WATCHES) {
            watches.forget(&self.rung);
        }
    }
}

/// Who waits on one directory: for the entry of a name to appear, or with no name for any change.
type Waiters = HashMap<Option<OsString>, Vec<(Arc<Rung>, ContainerId)>>;

struct Watches {
    inotify: Inotify,
    waiters: Mutex<HashMap<WatchDescriptor, Waiters>>,
}

impl Watches {
    fn start() -> Option<Arc<Self>> {
        let watches = Arc::new(Self { inotify: Inotify::init(InitFlags::IN_CLOEXEC).ok()?, waiters: Mutex::default() });
        let shared = watches.clone();
        let listen = move || {
            loop {
                match shared.inotify.read_events() {
                    Ok(events) => events.into_iter().for_each(|event| shared.deliver(event)),
                    Err(_) => std::thread::sleep(POLL),
                }
            }
        };
        std::thread::Builder::new().name("log-watch".into()).spawn(listen).ok()?;
        Some(watches)
    }

    /// A log directory is made with its first byte, so until then this watches the nearest ancestor that exists.
    fn arm(&self, path: &Path, rung: &Arc<Rung>, container: &ContainerId) -> nix::Result<()> {
        let mut awaited: Option<&Path> = None;
        for directory in path.ancestors() {
            let changes = if awaited.is_some() { AddWatchFlags::empty() } else { AddWatchFlags::IN_MODIFY };
            let mut waiters = self.waiters.lock();
            match self.inotify.add_watch(directory, changes | AddWatchFlags::IN_CREATE | AddWatchFlags::IN_ONLYDIR) {
                Err(Errno::ENOENT) => awaited = Some(directory),
                Err(errno) => return Err(errno),
                Ok(watch) => {
                    let name = awaited.and_then(Path::file_name).map(ToOwned::to_owned);
                    let list = waiters.entry(watch).or_default().entry(name).or_default();
                    if !list.iter().any(|(other, id)| Arc::ptr_eq(other, rung) && id == container) {
                        list.push((rung.clone(), container.clone()));
                    }
                    if awaited.is_some_and(Path::exists) {
                        rung.ring(container.clone());
                    }
                    return Ok(());
                }
            }
        }
        Err(Errno::ENOENT)
    }

    fn deliver(&self, event: InotifyEvent) {
        let mut all = self.waiters.lock();
        let woken: Vec<_> = if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
            all.values_mut().flat_map(|waiters| waiters.drain().map(|(_, list)| list)).collect()
        } else if event.mask.contains(AddWatchFlags::IN_IGNORED) {
            all.remove(&event.wd).into_iter().flat_map(Waiters::into_values).collect()
        } else if let Some(waiters) = all.get_mut(&event.wd) {
            // A busy writer is spared its events while every follower is still reading.
            if waiters.is_empty() {
                all.remove(&event.wd);
                let _ = self.inotify.rm_watch(event.wd);
                return;
            }
            [None, event.name].iter().filter_map(|name| waiters.remove(name)).collect()
        } else {
            return;
        };
        woken.into_iter().flatten().for_each(|(rung, container)| rung.ring(container));
    }

    fn forget(&self, rung: &Arc<Rung>) {
        self.waiters.lock().retain(|watch, waiters| {
            waiters.retain(|_, list| {
                list.retain(|(other, _)| !Arc::ptr_eq(other, rung));
                !list.is_empty()
            });
            if waiters.is_empty() {
                let _ = self.inotify.rm_watch(*watch);
            }
            !waiters.is_empty()
        });
    }
}
