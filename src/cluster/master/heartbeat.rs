//! The master's side of `ApplicationMasterProtocol`.

use std::{
    collections::{HashMap, HashSet},
    env,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use hadoop_native::security::user::Credentials;
use prost::Message;

use super::Master;
use crate::{
    client::Client,
    cluster::{
        ClusterError, Host, Result, Status, cannot,
        dispatch::Grant,
        manager::{self, Manager, Peer},
        patience::Patience,
        placement::{Amount, Rules},
        remote::one_line,
        spec::Spec,
    },
    model::{Counts, Outcome, Reason, Span},
    yarn::{conf::Service, ids::NodeId, proto::*, rpc::RpcError},
};

/// Between heartbeats while a grant is expected, and otherwise.
const EAGER: Duration = Duration::from_millis(20);
const CALM: Duration = Duration::from_millis(500);
const BETWEEN_SURVEYS: Duration = Duration::from_secs(2);

pub struct Session {
    peer: Peer,
    registration: RegisterMaster,
    patience: Patience,
    response_id: i32,
    node_tokens: HashMap<NodeId, Token>,
    inherited: Vec<GrantedContainer>,
    /// Hosts that a stock NodeManager has taken over from a Wharf that left its attributes behind.
    stock_after_all: HashSet<String>,
}

pub fn credentials() -> Result<Credentials> {
    let path = PathBuf::from(env::var_os("HADOOP_TOKEN_FILE_LOCATION").unwrap_or_default());
    Credentials::read_token_file(&path).map_err(cannot("read the tokens that YARN gives a container"))
}

fn grant(container: &GrantedContainer) -> Grant {
    Grant {
        id: container.id,
        host: container.node.host.clone(),
        size: (&manager::resources(container.resource)).into(),
    }
}

impl Session {
    pub fn register(manager: &Manager, spec: &Spec, host: &str, port: u16) -> Result<(Self, Rules)> {
        let credentials = credentials()?;
        let token = credentials.tokens().iter().find(|token| token.kind() == "YARN_AM_RM_TOKEN");
        let token = token.ok_or_else(|| ClusterError::Refused("YARN gave this container no master's token".into()))?;
        let (identifier, password) = (token.identifier().into(), token.password().into());
        let token = Token { identifier, password, kind: token.kind().into(), service: token.service().into() };
        let mut session = Self {
            peer: manager.peer(MASTER_PROTOCOL, manager.conf.resource_managers(Service::Masters)?, token),
            registration: RegisterMaster {
                host: host.into(),
                port: port.into(),
                tracking_url: format!("http://{host}:{port}/"),
            },
            patience: manager.patience,
            response_id: 0,
            node_tokens: HashMap::new(),
            inherited: Vec::new(),
            stock_after_all: HashSet::new(),
        };
        let registered = session.introduce()?;
        let rules = Rules {
            step_bytes: spec.settings.step_bytes,
            maximum: (&manager::resources(registered.maximum)).into(),
            counts_cpu: registered.counted.contains(&Counted::Cpu.into()),
            headroom: Amount::default(),
        };
        Ok((session, rules))
    }

    fn introduce(&mut self) -> Result<MasterRegistered, RpcError> {
        let mut reply: MasterRegistered = self.call("registerApplicationMaster", &self.registration)?;
        self.node_tokens.extend(reply.node_tokens.drain(..).map(|each| (each.node, each.token)));
        self.inherited.append(&mut reply.inherited);
        self.response_id = 0;
        Ok(reply)
    }

    /// Repeats it unchanged while the ResourceManager is away: one that it has seen gets the same reply again.
    fn call<R: Message + Default>(&self, method: &'static str, request: &impl Message) -> Result<R, RpcError> {
        self.patience.persist("the ResourceManager", RpcError::is_outage, || self.peer.call(method, request))
    }

    /// Begins to look into the containers of earlier masters.
    pub fn take_over(&mut self, master: &Arc<Master>) {
        let state = &mut *master.state.lock();
        for container in self.inherited.drain(..) {
            if state.dispatcher.inherit(grant(&container), crate::platform::clock::now()) {
                let worker = state.dispatcher.book.workers.get(&container.id).copied();
                master.hold(state, container, move |holder| holder.inspect(worker));
            }
        }
    }

    /// Gives the last status, or `None` if another master is to take over.
    pub fn run(&mut self, master: &Arc<Master>) -> Result<Option<Status>> {
        let (mut asks, mut surveyed) = (Vec::new(), None::<Instant>);
        loop {
            let (releases, counts) = {
                let mut state = master.state.lock();
                if state.last_status.is_some() {
                    return Ok(state.last_status.take());
                }
                (std::mem::take(&mut state.releases), state.dispatcher.book.counts())
            };
            // What has just been given back changes where there is room.
            surveyed.take_if(|_| !releases.is_empty());
            let request = Allocate { asks, releases, response_id: self.response_id, progress: progress(counts) };
            match self.call("allocate", &request) {
                Ok(reply) => self.take_in(master, reply),
                Err(error) => self.recover(master, request, error)?,
            }
            if surveyed.is_none_or(|then| then.elapsed() >= BETWEEN_SURVEYS)
                && let Ok(mut hosts) = master.manager.hosts()
            {
                surveyed = Some(Instant::now());
                hosts
                    .iter_mut()
                    .filter(|host| self.stock_after_all.contains(&host.host))
                    .for_each(|host| host.wharf = None);
                if must_move(master, &hosts) && leave().inspect_err(|why| tracing::warn!("can't move: {why}")).is_ok() {
                    return Ok(None);
                }
                master.decide(|dispatcher, _| dispatcher.set_hosts(hosts));
            }
            let (changes, expecting) =
                master.decide(|dispatcher, now| (dispatcher.review(now), dispatcher.is_expecting()));
            let entries =
                changes.iter().map(|ask| manager::asks(ask.request_id, &ask.size.into(), &ask.hosts, ask.count));
            asks = entries.flatten().collect();
            if asks.is_empty() {
                master.heartbeat.rest(if expecting { EAGER } else { CALM });
            }
        }
    }

    fn recover(&mut self, master: &Arc<Master>, request: Allocate, error: RpcError) -> Result {
        if error.is("ApplicationMasterNotRegisteredException") {
            self.introduce()?;
            self.take_over(master);
        } else if error.is("InvalidResourceRequestException") {
            tracing::warn!("{error}");
            thread::sleep(BETWEEN_SURVEYS);
        } else {
            return Err(error.into());
        }
        let mut state = master.state.lock();
        state.releases.extend(request.releases);
        state.dispatcher.forget_asks();
        Ok(())
    }

    fn take_in(&mut self, master: &Arc<Master>, reply: Allocated) {
        self.response_id = reply.response_id;
        reply.token.into_iter().for_each(|token| self.peer.set_token(token));
        self.node_tokens.extend(reply.node_tokens.into_iter().map(|each| (each.node, each.token)));
        self.inherited = reply.inherited;
        self.take_over(master);
        for container in reply.granted {
            let (state, token) = (&mut *master.state.lock(), self.node_tokens.get(&container.node).cloned());
            match state.dispatcher.granted(container.request_id, grant(&container), crate::platform::clock::now()) {
                Some(stock) => {
                    master.hold(state, container, move |holder| holder.start(token.unwrap_or_default(), stock))
                }
                None => state.releases.push(container.id),
            }
        }
        master.decide(|dispatcher, now| {
            reply.headroom.inspect(|room| dispatcher.rules.headroom = (&manager::resources(*room)).into());
            for status in reply.completed {
                // A stock node runs a launch with no command, which then succeeds.
                self.stock_after_all.extend(dispatcher.starting_on(status.id).filter(|_| status.exit_status == 0));
                let taken = [exit::PREEMPTED, exit::BY_NODE_SCHEDULER].contains(&status.exit_status);
                let why =
                    format!("YARN ended {} with {}: {}", status.id, status.exit_status, one_line(&status.diagnostics));
                let fate = Outcome::without_status(if taken { Reason::Preempted } else { Reason::Lost }, why);
                dispatcher.completed(status.id, fate, !taken && status.exit_status != exit::ABORTED, now);
            }
        });
    }

    pub fn finish(&mut self, master: &Master, status: &Status) -> Result {
        let Counts { succeeded, failed, stopped, total, .. } = status.application.counts;
        let mut diagnostics =
            format!("{succeeded} of {total} tasks succeeded, {failed} failed and {stopped} were stopped");
        if let Some(first) = &status.application.first_failure {
            diagnostics += &format!("; task {}: {}", first.allocation, first.outcome.message);
        }
        let status = match (succeeded == total, master.state.lock().dispatcher.book.stopping.is_some()) {
            (true, _) => FinalStatus::Succeeded,
            (false, true) => FinalStatus::Killed,
            (false, false) => FinalStatus::Failed,
        };
        let request = FinishMaster { diagnostics, status: status.into() };
        loop {
            match self.call("finishApplicationMaster", &request) {
                Ok(Done { done: true }) => return Ok(()),
                Ok(_) => thread::sleep(EAGER),
                Err(error) if error.is("ApplicationMasterNotRegisteredException") => _ = self.introduce()?,
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn progress(counts: Counts) -> f32 {
    (counts.succeeded + counts.failed + counts.stopped) as f32 / counts.total as f32
}

/// Whether its own Wharf node waits for it to go, and another would take it.
fn must_move(master: &Master, hosts: &[Host]) -> bool {
    let (listed, long_lived) = (&master.spec.master_hosts, master.spec.has_long_lived());
    let is_open = |host: &Host| {
        let room = Amount::from(&host.capacity) - Amount::from(&host.allocated);
        let roomy = room.memory >= master.spec.settings.step_bytes.max(crate::cluster::submit::MASTER_MEMORY.0);
        host.takes(long_lived) && roomy && (listed.is_empty() || listed.contains(&host.host))
    };
    let is_own_and_draining =
        |host: &Host| host.host == master.host && host.state == Host::DRAINING && host.wharf.is_some();
    hosts.iter().any(is_own_and_draining) && hosts.iter().any(is_open)
}

/// Has its node stop it. YARN hears that it was aborted, which costs the application no attempt.
fn leave() -> Result<(), crate::client::Error> {
    let own = Client::from_env()?.allocation(env::var("CONTAINER_ID").unwrap_or_default());
    own.stop(Some(Span::seconds(1))).map(drop)
}
