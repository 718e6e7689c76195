//! A typed, blocking client of the HTTP API.
//!
//! ```no_run
//! use wharfd::{
//!     client::Client,
//!     model::{AllocationRequest, ContainerRequest, Until},
//! };
//!
//! let client = Client::from_env()?;
//! let container = ContainerRequest { command: vec!["echo".into(), "hello".into()], ..Default::default() };
//! let created = client.allocate(&AllocationRequest { containers: vec![container], ..Default::default() })?;
//! let ended = client.allocation(created.id).wait(Until::Finished)?;
//! println!("{:?}", ended.outcome);
//! # Ok::<(), wharfd::client::Error>(())
//! ```
//!
//! A client rides out a restart of the daemon: see [`Client::with_patience`]. It never uses a proxy.

mod call;
mod endpoint;
mod error;
mod handle;
mod node;
mod streams;
mod transport;

use std::{
    env,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

pub use call::{Call, Method};
pub use endpoint::{Endpoint, Found, Home};
pub use error::Error;
pub use handle::{Handle, View};
pub use streams::{Chunk, Events, Logs, MergedLogs};

type Observer = Arc<dyn Fn(&Error) + Send + Sync>;

/// A daemon's address and the caller's credentials. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    endpoint: Endpoint,
    token: Option<String>,
    patience: Duration,
    timeout: Duration,
    observer: Option<Observer>,
    /// Until a daemon has been reached, its absence is an error at once.
    reached: Arc<AtomicBool>,
}

impl Client {
    /// The daemon of this state directory, over its Unix socket.
    pub fn local(state_dir: impl Into<PathBuf>) -> Self {
        let layout = crate::model::Layout(state_dir.into());
        Self::over(transport::unix(layout.socket()), Endpoint::Local(layout))
    }

    /// The daemon at `HOST:PORT` or a URL. Certificates are checked against `ca_file`, else the system's roots.
    pub fn remote(host: &str, ca_file: Option<&Path>) -> Result<Self, Error> {
        Ok(Self::over(transport::tcp(ca_file)?, Endpoint::remote(host)?))
    }

    /// The daemon that the `wharf` command would use. This never starts one.
    pub fn from_env() -> Result<Self, Error> {
        Self::of(&Found::from_env()?)
    }

    /// A client of what was found, with `WHARF_TOKEN` and `WHARF_CA_FILE` if it is a host.
    pub fn of(found: &Found) -> Result<Self, Error> {
        match found {
            Found::Host(host) => {
                let client = Self::remote(host, endpoint::path_variable("WHARF_CA_FILE").as_deref())?;
                Ok(match env::var("WHARF_TOKEN") {
                    Ok(token) => client.with_token(token),
                    Err(_) => client,
                })
            }
            Found::Named(state_dir) | Found::System(state_dir) | Found::Own(state_dir) => Ok(Self::local(state_dir)),
        }
    }

    fn over(agent: ureq::Agent, endpoint: Endpoint) -> Self {
        let (patience, timeout) = (Duration::from_secs(30), Duration::from_secs(60));
        Self { agent, endpoint, token: None, patience, timeout, observer: None, reached: Arc::default() }
    }

    /// Sends this bearer token: the daemon's, or an allocation's.
    pub fn with_token(self, token: impl AsRef<str>) -> Self {
        Self { token: Some(token.as_ref().trim().to_owned()), ..self }
    }

    /// How long a call is tried again while a daemon that was once reached is away: 30 s by default.
    ///
    /// A call that creates something keeps its `Idempotency-Key`, so it takes effect once. One that
    /// can't safely be repeated, such as a signal, is not sent again once it may have arrived.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// How long a silent daemon is given to answer, beyond any wait that was asked for: 60 s by default.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Calls `observer` once in each call that has been kept waiting a second for an absent daemon.
    pub fn on_outage(self, observer: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }
}
