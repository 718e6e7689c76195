//! Starting and stopping the NodeManager with the daemon.

use std::{
    net::TcpListener,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use actix::Arbiter;
use actix_web::web::ServiceConfig;
use tokio::{sync::oneshot, task::spawn_local, time::timeout};

use super::{
    Manager, NodeError,
    containers::acknowledge,
    health::Checks,
    protection,
    roster::{FORMAT, Note, Roster, SAVED, Saved},
    script::Template,
    settings::NodeSettings,
    status::Stopper,
    tracker::Tracker,
};
use crate::{
    actors::{Command, Exit, Granter, Node},
    model::{AllocationId, Cpu, Resources, Settings, Size, User},
    platform::{machine, users},
    yarn::{
        conf::{Address, Conf, Override},
        data::{Data, NodeFacts},
        ids::NodeId,
        proto::TRACKER_PROTOCOL,
        rpc,
    },
};

/// Settings under these are a NodeManager's, so one that nothing read is worth a word.
const OWN_PREFIXES: [&str; 2] = ["yarn.nodemanager.", "mapreduce.shuffle."];
/// How long an exit waits for the ResourceManager to take the node's last words.
const FAREWELL: Duration = Duration::from_secs(10);
const AFTER_PANIC: Duration = Duration::from_secs(1);

/// The flags of `wharf daemon --yarn`.
#[derive(Default)]
pub struct Options {
    pub user: Option<String>,
    /// Take local work too, though YARN's shares its account.
    pub local_work: bool,
    pub overrides: Vec<Override>,
}

/// A NodeManager whose configuration has been read and found good.
pub struct Door {
    conf: Conf,
    settings: NodeSettings,
    template: Template,
    health: Checks,
    data: Data,
    account: User,
    daemon_uid: u32,
    local_work: bool,
}

pub struct OpenDoor {
    manager: Arc<Manager>,
    thread: Arbiter,
    /// Answers when the node has left for good, or was refused.
    tracked: oneshot::Receiver<Result<(), String>>,
}

impl Door {
    /// It takes the web and shuffle ports, so call it after the zygote has forked.
    pub fn prepare(options: &Options, daemon: &Settings) -> Result<Self, NodeError> {
        let (conf, own) = (Conf::load(&options.overrides)?, users::current()?);
        protection::check(&conf)?;
        let (daemon_uid, account) = (own.uid, protection::account(&conf, options.user.as_deref(), own)?);
        let (cpu, memory) = machine::capacity();
        let (cpu, memory_bytes) = (daemon.cpu.unwrap_or(cpu), daemon.mem.unwrap_or(memory).0);
        let settings =
            NodeSettings::read(&conf, &Resources { cpu, memory_bytes, ..Default::default() }, daemon.transient)?;
        let template = Template::read(&conf)?;
        let data = Data::bind(&conf, account.clone(), &daemon.state_dir.join("yarn"))?;
        let health = Checks::read(&conf, &data.dirs().local, &data.dirs().logs)?;
        for key in conf.unused(&OWN_PREFIXES) {
            tracing::warn!("{key} is set, but has no effect on Wharf");
        }
        let local_work = options.local_work || account.uid != daemon_uid;
        Ok(Self { conf, settings, template, health, data, account, daemon_uid, local_work })
    }

    pub fn granter(&self) -> Granter {
        let share = self.settings.share;
        let (cpu, memory_bytes) = (Cpu(share.vcores as u64 * Cpu::ONE.0), Size::mib(share.memory_mb as u64).0);
        Granter {
            share: Resources { cpu, memory_bytes, ..Default::default() },
            uid: self.account.uid,
            local_work: self.local_work,
            file_settings: self.conf.resolved(),
        }
    }

    /// Takes up what earlier daemons left, and serves on a thread of its own. `api` adds routes to the web port.
    pub async fn open(
        self,
        core: Node,
        api: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
    ) -> Result<OpenDoor, NodeError> {
        let Self { conf, settings, template, health, data, account, daemon_uid, .. } = self;
        let mut saved = core.board.notes::<Saved>(SAVED)?.pop().map(|(_, saved)| saved).unwrap_or_default();
        if saved.format > FORMAT {
            return Err(NodeError::Newer(saved.format));
        }
        let notes = notes(&core)?;
        // A grant names the port too, for when the store has been lost.
        let in_use = notes.iter().find_map(|(_, note)| note.grant.node.rsplit_once(':')?.1.parse().ok());
        let listener = match (settings.listen.port, in_use) {
            (0, Some(port)) => listen(&settings.listen, port),
            (0, None) => listen(&settings.listen, saved.port).or_else(|_| listen(&settings.listen, 0)),
            (port, _) => listen(&settings.listen, port),
        }?;
        (saved.format, saved.port) = (FORMAT, listener.local_addr()?.port());
        core.board.lock().set_note(SAVED, Some(&saved));

        let managers = settings.resource_managers.clone();
        let manager = Arc::new(Manager {
            core,
            data,
            id: NodeId { host: settings.host.clone(), port: saved.port.into() },
            settings,
            template,
            health: Arc::new(health),
            resource_manager: rpc::Client::new(&conf, TRACKER_PROTOCOL, managers, None),
            account: Arc::new(account),
            daemon_uid,
            roster: Roster::new(saved).into(),
            news: Default::default(),
            admitted: Default::default(),
            closing: Default::default(),
            updating: Default::default(),
            warning: Default::default(),
        });
        let (thread, this) = (Arbiter::builder().name(|_, _| "yarn".into()).build(), manager.clone());
        let ((started, start), (ended, tracked)) = (oneshot::channel(), oneshot::channel());
        thread.spawn_fn(move || _ = started.send(this.begin(notes, listener, api, ended)));
        start.await.map_err(std::io::Error::other)??;
        Ok(OpenDoor { manager, thread, tracked })
    }
}

impl Manager {
    fn begin(
        self: Arc<Self>,
        notes: Vec<(AllocationId, Note)>,
        listener: TcpListener,
        api: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
        ended: oneshot::Sender<Result<(), String>>,
    ) -> Result<(), NodeError> {
        self.data.serve(NodeFacts { id: self.id.clone(), resource: self.settings.share, trouble: None }, api)?;
        self.recover(notes)?;
        let data = self.data.clone();
        self.health.start(move |bad| data.dirs().avoid(bad));
        let (this, listener) = (self.clone(), tokio::net::TcpListener::from_std(listener)?);
        spawn_local(async move {
            // Until then callers wait in the backlog. Stored keys may be too old for their tokens.
            _ = this.admitted.subscribe().wait_for(|admitted| *admitted).await;
            let max_frame = this.settings.max_frame;
            rpc::serve(listener, this, max_frame).await;
        });
        spawn_local(async move {
            let result = loop {
                match spawn_local(Tracker::run(self.clone())).await {
                    Ok(result) => break result,
                    Err(panic) => tracing::error!("registering with YARN again, since its heartbeats failed: {panic}"),
                }
                tokio::time::sleep(AFTER_PANIC).await;
            };
            _ = ended.send(result);
            self.core.exit(Exit::Empty);
        });
        Ok(())
    }
}

impl OpenDoor {
    /// Unregisters only if no work is left: that aborts whatever the ResourceManager has granted here.
    pub async fn close(self, exit: Exit) -> Result<(), NodeError> {
        let mut result = Ok(());
        if exit == Exit::Empty && (*self.manager.admitted.borrow() || !self.tracked.is_empty()) {
            self.manager.closing.store(true, Ordering::Relaxed);
            self.manager.news.notify_one();
            match timeout(FAREWELL, self.tracked).await {
                Ok(Ok(tracked)) => result = tracked.map_err(NodeError::Refused),
                _ => tracing::warn!("the ResourceManager has not heard that this node leaves"),
            }
        }
        self.thread.stop();
        result
    }
}

fn listen(configured: &Address, port: u16) -> Result<TcpListener, NodeError> {
    let address = Address { port, ..configured.clone() };
    let bind = || {
        let listener = TcpListener::bind(address.to_string())?;
        // The standard backlog of 128 is too short for every master that waits out a restart.
        nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN)?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    bind().map_err(|source| NodeError::Listen { address, source })
}

/// The allocations whose end YARN has not acknowledged.
fn notes(core: &Node) -> Result<Vec<(AllocationId, Note)>, NodeError> {
    let state = core.board.lock();
    let owed = state.entries().filter_map(|entry| {
        let outside = entry.allocation.outside.as_ref().filter(|outside| !outside.acknowledged)?;
        Some(serde_json::from_value(outside.note.clone()).map(|note| (entry.allocation.id, note)))
    });
    owed.collect::<Result<_, _>>().map_err(|error| NodeError::Board(error.into()))
}

/// For a daemon started without `--yarn`. No ResourceManager hears of that work, so it gets what is left to a leak.
pub fn end_abandoned(core: &Node) {
    let state = core.board.lock();
    for record in state.entries().map(|entry| &entry.allocation).filter(|record| record.outside.is_some()) {
        let (core, id, grace) = (core.clone(), record.id, record.spec.leak_grace.unwrap_or_default());
        if record.outcome().is_none() {
            tracing::warn!("allocation {id} is YARN's: unless the daemon is started with --yarn, it ends in {grace}");
        }
        spawn_local(async move {
            tokio::time::sleep(grace.0).await;
            _ = core.command(id, Command::End(Stopper::Node.ending(Some("it runs without --yarn")))).await;
            acknowledge(&mut core.board.lock(), id);
        });
    }
}
