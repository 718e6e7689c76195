//! The daemon's settings. Each is a key in `config.toml` and, in capitals, a `WHARF_*` variable.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{AllocationId, ContainerId, Cpu, Isolation, Name, Size, Span, words};

words! {
    /// What guaranteed work lends to opportunistic work while it leaves it idle.
    Overcommit {
        None = "none",
        Cpu = "cpu",
        All = "all",
    }
}

words! {
    LogFormat {
        Text = "text",
        Json = "json",
    }
}

words! {
    LogLevel {
        Error = "error",
        Warn = "warn",
        Info = "info",
        Debug = "debug",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Absolute once the settings are loaded.
    pub state_dir: PathBuf,
    pub listen: Option<SocketAddr>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub max_connections: usize,

    /// Found from the machine and the daemon's cgroup when unset, like `mem`.
    pub cpu: Option<Cpu>,
    pub mem: Option<Size>,
    /// Countable resources. `gpu` is discovered unless it is named here.
    pub resources: BTreeMap<Name, u32>,
    /// The best that works, when unset.
    pub isolation: Option<Isolation>,
    /// The cgroup to work beneath, as `/proc/self/cgroup` would name it. By default the daemon's own.
    pub cgroup: Option<PathBuf>,
    /// Processes and threads per allocation.
    pub max_processes: u64,

    pub overcommit: Overcommit,
    /// How long a guaranteed grant must sit idle before it is lent.
    pub lend_after: Span,
    pub transient: bool,
    pub max_long_lived: Option<u32>,
    /// Waiting requests. An array counts once.
    pub max_queue: usize,
    /// The most that one user may hold at once.
    pub user_cpu: Option<Cpu>,
    pub user_mem: Option<Size>,

    pub stop_grace: Span,
    pub leak_grace: Span,
    pub max_leak_grace: Span,

    pub health_script: Option<PathBuf>,
    pub health_interval: Span,
    /// With less free space than this under the state directory, new work is refused.
    pub min_free_disk: Size,
    /// With less memory available than this, opportunistic work is shed. When unset, 3% of the machine's, up to 1 GiB.
    pub min_free_mem: Option<Size>,

    /// Kept per stream of each container.
    pub log_size: Size,
    pub aggregate_dir: Option<PathBuf>,
    /// How often the logs of long-lived work are aggregated while it runs.
    pub aggregate_interval: Span,
    pub aggregate_retention: Span,
    /// How long finished work keeps its record, logs and work directory.
    pub retention: Span,
    /// Finished allocations kept. The oldest go first.
    pub max_history: u64,
    /// Disk for the logs and work directories of finished work. The oldest go first.
    pub max_history_size: Size,

    pub cache_size: Size,
    /// The most that one source may hold, once unpacked.
    pub max_file_size: Size,
    pub parallel_fetches: usize,

    pub log_format: LogFormat,
    pub log_level: LogLevel,
    /// Serve `POST /v1/faults`.
    pub faults: bool,
}

impl Default for Settings {
    fn default() -> Self {
        const HOUR: u64 = 3_600;
        Self {
            state_dir: PathBuf::new(),
            listen: None,
            tls_certificate: None,
            tls_key: None,
            max_connections: 16_384,
            cpu: None,
            mem: None,
            resources: BTreeMap::new(),
            isolation: None,
            cgroup: None,
            max_processes: 16_384,
            overcommit: Overcommit::Cpu,
            lend_after: Span::seconds(10),
            transient: false,
            max_long_lived: None,
            max_queue: 250_000,
            user_cpu: None,
            user_mem: None,
            stop_grace: Span::seconds(10),
            leak_grace: Span::seconds(HOUR),
            max_leak_grace: Span::seconds(7 * 24 * HOUR),
            health_script: None,
            health_interval: Span::seconds(10),
            min_free_disk: Size::mib(64),
            min_free_mem: None,
            log_size: Size::mib(100),
            aggregate_dir: None,
            aggregate_interval: Span::seconds(HOUR),
            aggregate_retention: Span::seconds(30 * 24 * HOUR),
            retention: Span::seconds(7 * 24 * HOUR),
            max_history: 100_000,
            max_history_size: Size::mib(10 << 10),
            cache_size: Size::mib(10 << 10),
            max_file_size: Size::mib(10 << 10),
            parallel_fetches: 4,
            log_format: LogFormat::Text,
            log_level: LogLevel::Info,
            faults: false,
        }
    }
}

/// Where things are in a state directory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout(pub PathBuf);

impl Layout {
    /// The API.
    pub fn socket(&self) -> PathBuf {
        self.0.join("wharf.sock")
    }

    /// Where attached clients hand over their descriptors.
    pub fn attach_socket(&self) -> PathBuf {
        self.0.join("attach.sock")
    }

    /// Where keepers dial in.
    pub fn keeper_socket(&self) -> PathBuf {
        self.0.join("keeper.sock")
    }

    /// Locked by the running daemon.
    pub fn lock(&self) -> PathBuf {
        self.0.join("lock")
    }

    pub fn token(&self) -> PathBuf {
        self.0.join("token")
    }

    /// The log of a daemon that a client started.
    pub fn daemon_log(&self) -> PathBuf {
        self.0.join("daemon.log")
    }

    pub fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    /// Keepers' journals.
    pub fn keepers(&self) -> PathBuf {
        self.0.join("keepers")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    pub fn allocation_logs(&self, id: AllocationId) -> PathBuf {
        self.logs().join(id.to_string())
    }

    pub fn container_logs(&self, id: &ContainerId) -> PathBuf {
        self.allocation_logs(id.allocation).join(id.name.as_str())
    }

    pub fn work(&self) -> PathBuf {
        self.0.join("work")
    }

    /// The private directory that an allocation's containers share.
    pub fn allocation_work(&self, id: AllocationId) -> PathBuf {
        self.work().join(id.to_string())
    }

    /// The directory of a container that names files of its own. It is beside the allocation's and
    /// not inside it, so that a workload owns no part of the path.
    pub fn container_work(&self, id: &ContainerId) -> PathBuf {
        self.work().join(format!("{}.{}", id.allocation, id.name))
    }
}
