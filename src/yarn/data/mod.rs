//! What YARN's applications keep on this node: their directories, map outputs and logs.
//!
//! All of it is written by the workload, so it is read and deleted with the workload's rights, following no link.

mod aggregation;
mod applications;
mod cache;
mod dirs;
mod ending;
pub mod resources;
mod settings;
mod shuffle;
mod tfile;
mod web;
mod writable;

use std::{io, net::TcpListener, path::Path, sync::Arc};

use actix_web::web::ServiceConfig;
pub use applications::Application;
use applications::Registry;
pub use dirs::{Dirs, Places};
use ending::Endings;
use parking_lot::Mutex;
use settings::Settings;

use super::{
    conf::{Address, Conf, ConfError},
    ids::{ApplicationId, ContainerId, NodeId},
    proto::{BytesEntry, ContainerStatus, LaunchContext, LogAggregationContext, Resource},
};
use crate::model::User;

#[derive(Debug, thiserror::Error)]
pub enum DataError {
    #[error(transparent)]
    Conf(#[from] ConfError),
    #[error("can't listen on {address} ({key}): {source}")]
    Listen { key: &'static str, address: Address, source: io::Error },
    #[error("can't make the node's directories: {0}")]
    Directory(#[from] io::Error),
    #[error("this node has no auxiliary service {0:?}: see yarn.nodemanager.aux-services")]
    UnknownService(String),
    #[error("the data for mapreduce_shuffle is not a job token")]
    JobToken,
    #[error("the user name {0:?} can't be the name of a directory")]
    UserName(String),
    #[error("an access control list is longer than the 65,535 bytes that aggregated logs can hold")]
    LongAcl,
    #[error("a log aggregation pattern is not understood: {0}")]
    Pattern(#[from] regex::Error),
    #[error("can't localize {name:?}: {why}")]
    Resource { name: String, why: String },
}

/// What the web pages say about the node.
#[derive(Debug, Clone, Default)]
pub struct NodeFacts {
    pub id: NodeId,
    pub resource: Resource,
    /// Why it is unhealthy, if it is.
    pub trouble: Option<String>,
}

/// Every method but [`Self::bind`] needs a tokio runtime.
#[derive(Clone)]
pub struct Data(Arc<Shared>);

struct Shared {
    settings: Settings,
    dirs: Dirs,
    web: TcpListener,
    shuffle: Option<TcpListener>,
    http_port: u16,
    services: Vec<BytesEntry>,
    node: Mutex<NodeFacts>,
    registry: Mutex<Registry>,
    endings: Endings,
}

impl Data {
    /// Reads its settings, makes the top directories and takes its ports. It starts no thread.
    ///
    /// `ended` is a private directory for what is still owed to applications that have ended.
    pub fn bind(conf: &Conf, run_as: User, ended: &Path) -> Result<Self, DataError> {
        let settings = Settings::read(conf)?;
        let (web, http_port) = listen("yarn.nodemanager.webapp.address", &settings.web.address)?;
        let shuffle = settings.shuffle.as_ref().map(|shuffle| listen("mapreduce.shuffle.port", &shuffle.address));
        let (shuffle, shuffle_port) = shuffle.transpose()?.unzip();
        Ok(Self(Arc::new(Shared {
            dirs: Dirs::create(conf, run_as)?,
            endings: Endings::create(ended)?,
            services: shuffle_port.map(shuffle::metadata).into_iter().collect(),
            settings,
            web,
            shuffle,
            http_port,
            node: Mutex::default(),
            registry: Mutex::default(),
        })))
    }

    pub fn http_port(&self) -> u16 {
        self.0.http_port
    }

    pub fn dirs(&self) -> &Dirs {
        &self.0.dirs
    }

    /// For the reply to a start, and for `NM_AUX_SERVICE_*`.
    pub fn services_meta_data(&self) -> &[BytesEntry] {
        &self.0.services
    }

    /// Starts the web and shuffle servers. `api` adds routes to the web port.
    pub fn serve(&self, node: NodeFacts, api: impl Fn(&mut ServiceConfig) + Clone + Send + 'static) -> io::Result<()> {
        *self.0.node.lock() = node;
        web::serve(Arc::clone(&self.0), api)?;
        tokio::spawn(cache::keep_trimmed(Arc::clone(&self.0)));
        shuffle::serve(Arc::clone(&self.0))
    }

    pub fn change_facts(&self, change: impl FnOnce(&mut NodeFacts)) {
        change(&mut self.0.node.lock());
    }

    /// Checks what a launch says about its application. Store the result, and [`Self::add`] it again after a restart.
    pub fn application(
        &self,
        id: ApplicationId,
        user: &str,
        launch: &LaunchContext,
        logs: Option<&LogAggregationContext>,
    ) -> Result<Application, DataError> {
        let offered = |entry: &&BytesEntry| self.0.services.iter().any(|service| service.key == entry.key);
        match launch.service_data.iter().find(|entry| !offered(entry)) {
            Some(unknown) => Err(DataError::UnknownService(unknown.key.clone())),
            None => Application::new(id, user, launch, logs),
        }
    }

    /// The first launch describes an application, but any may bring its shuffle secret.
    pub fn add(&self, application: Application) {
        let id = application.id;
        if self.0.registry.lock().add(application) {
            self.0.endings.cancel(id);
        }
    }

    /// Shows a container on the web pages, until a status says that it is complete.
    pub fn report(&self, status: &ContainerStatus) {
        self.0.registry.lock().report(status);
    }

    /// Deletes its work directory, in the background.
    pub fn container_ended(&self, user: &str, id: ContainerId) {
        ending::end_container(Arc::clone(&self.0), user.into(), id);
    }

    /// Aggregates its logs and deletes its directories, in the background and across restarts. Call it once its
    /// processes are gone.
    pub fn application_ended(&self, id: ApplicationId) {
        ending::end_application(&self.0, id);
    }

    /// Takes up what earlier daemons left undone. Call it once, after every live application has been added.
    pub fn sweep(&self) {
        ending::sweep(&self.0);
    }

    /// How aggregations have ended since the last call, for the ResourceManager.
    pub fn aggregation_reports(&self) -> Vec<(ApplicationId, Result<(), String>)> {
        self.0.endings.take_reports()
    }
}

fn listen(key: &'static str, address: &Address) -> Result<(TcpListener, u16), DataError> {
    let bind = || {
        let listener = TcpListener::bind(address.to_string())?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        Ok((listener, port))
    };
    bind().map_err(|source| DataError::Listen { key, address: address.clone(), source })
}

/// Runs file work off the runtime's own thread.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

#[cfg(test)]
mod tests;
