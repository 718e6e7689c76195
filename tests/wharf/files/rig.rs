//! The localizer by itself, for cases that need exact control over when scopes end.

use std::{
    cell::Cell,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use wharfd::{
    files::{Ended, Files, Placement},
    model::{AllocationId, ApplicationId, Layout, Settings, User},
    platform::users,
};

use crate::support::until;

pub const APPLICATION: ApplicationId = ApplicationId(1_000);

pub struct Rig {
    pub files: Files,
    pub user: Arc<User>,
    pub layout: Layout,
    settings: Settings,
    allocations: Cell<u64>,
    home: TempDir,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    pub fn with(settings: Settings) -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::set_permissions(&home, fs::Permissions::from_mode(0o755)).unwrap();
        let layout = Layout(home.path().join("state"));
        let settings = Settings { state_dir: layout.0.clone(), ..settings };
        let (files, user) = (Files::open(&settings).unwrap(), Arc::new(users::current().unwrap()));
        Self { files, user, layout, settings, allocations: Cell::new(0), home }
    }

    pub fn restart(&mut self) {
        self.files = Files::open(&self.settings).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// For a new allocation.
    pub fn placement(&self, files: Value) -> Placement {
        let allocation = AllocationId(self.allocations.replace(self.allocations.get() + 1));
        Placement {
            user: self.user.clone(),
            application: APPLICATION,
            allocation,
            container: None,
            directory: self.layout.allocation_work(allocation),
            files: serde_json::from_value(files).unwrap(),
        }
    }

    pub fn try_place(&self, placement: &Placement) -> Result<(), String> {
        block_on(self.files.place(placement.clone(), drop)).map_err(|error| error.to_string())
    }

    #[track_caller]
    pub fn place(&self, files: Value) -> Placement {
        let placement = self.placement(files);
        self.try_place(&placement).unwrap();
        placement
    }

    /// The error, once it is plain that nothing was left behind.
    #[track_caller]
    pub fn refusal(&self, files: Value) -> String {
        let placement = self.placement(files);
        let error = self.try_place(&placement).unwrap_err();
        assert!(!placement.directory.exists(), "{error}");
        until("the cache is empty", || self.cached().is_empty());
        error
    }

    /// Ends the allocation, and waits until its copy of `name` has been taken back.
    pub fn give_back(&self, placement: &Placement, name: &str) {
        self.files.end(Ended::Allocation(placement.allocation));
        until("the copy is taken back", || !placement.directory.join(name).exists());
        // This waits for its turn in the directory, and so for the end of the move.
        wharfd::files::remove_tree(&placement.directory).unwrap();
    }

    pub fn cached(&self) -> Vec<PathBuf> {
        files_beneath(&self.layout.cache())
    }
}

pub fn read(placement: &Placement, name: &str) -> String {
    fs::read_to_string(placement.directory.join(name)).unwrap()
}

pub fn sha256(content: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(content))
}

pub fn files_beneath(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let expand = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_beneath(&entry.path()),
        _ => vec![entry.path()],
    };
    entries.flat_map(expand).collect()
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}
