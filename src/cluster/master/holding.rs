//! One YARN container: starting it, or finding out what an earlier master left in it, and keeping it alive.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use hadoop_native::security::user::{Credentials, SerializedFormat};

use super::{
    Master, State,
    runner::{container_name, task_of},
};
use crate::{
    client::{self, Client, Handle, Method, View},
    cluster::{
        manager::{self, Peer},
        worker,
    },
    model::{Allocation, Code, Container, ContainerRequest, Span, Until, yarn_ids::ContainerId},
    yarn::{
        conf::Address,
        node::{LONG_LIVED, TOKEN},
        proto::*,
        rpc::RpcError,
    },
};

/// How long a node gets to answer, beyond any wait.
const ANSWER: Duration = Duration::from_secs(15);
pub const BETWEEN_TRIES: Duration = Duration::from_millis(100);
const BETWEEN_PINGS: Duration = Duration::from_secs(5);
/// Batch work is given up when no master has renewed it for this long: what it holds may be the very room
/// that a new master needs.
const LEASE: Span = Span::seconds(30 * 60);
const BETWEEN_RENEWALS: Duration = Duration::from_secs(60);
/// For YARN's report of why a container ended, which says more than its node's refusal.
const REPORT_WAIT: Duration = Duration::from_secs(3);

pub enum Order {
    /// Its worker listens on this port.
    Listening(u16),
    Stop(Option<Span>),
    /// Find out whether these tasks still run, now that this many have ended in it.
    Check(Vec<u64>, u64),
}

/// The way to an allocation's API.
pub struct Link {
    pub id: ContainerId,
    pub host: String,
    pub allocation: Handle<Allocation>,
    client: Client,
    patience: Duration,
    /// Where YARN has put the application's files.
    pub directory: PathBuf,
}

impl Link {
    /// Rides out a restart of the node's daemon.
    pub fn persist<T>(&self, mut call: impl FnMut() -> Result<T, client::Error>) -> Result<T, client::Error> {
        let mut since = None;
        loop {
            match call() {
                Err(error)
                    if error.is_transient() && since.get_or_insert_with(Instant::now).elapsed() < self.patience => {}
                answer => return answer,
            }
            thread::sleep(BETWEEN_TRIES);
        }
    }

    /// Starts a container unless one of its name exists, and gives its state after `wait` at most.
    pub fn start(&self, request: &ContainerRequest, wait: Duration) -> Result<Container, client::Error> {
        let call = self.client.call(Method::POST, format!("/v1/allocations/{}/containers", self.id));
        let call = call.json(request).wait(Until::Finished, wait);
        match (self.persist(|| call.fetch()), &request.name) {
            (Err(error), Some(name)) if error.code() == Some(Code::Conflict) => self
                .persist(|| self.allocation.container(name).get())
                .map_err(|other| if other.code().is_some() { error } else { other }),
            (answer, _) => answer,
        }
    }

    pub fn finish(&self, mut container: Container) -> Result<Container, client::Error> {
        let handle = self.allocation.container(&container.name);
        while !container.has_reached(Until::Finished) {
            container = self.persist(|| handle.poll(Until::Finished, BETWEEN_PINGS))?;
        }
        Ok(container)
    }

    pub fn explain(&self, error: &client::Error) -> String {
        match error.is_transient() {
            true => silence(&self.host, self.patience),
            false => format!("{} refused: {error}", self.host),
        }
    }
}

fn silence(host: &str, patience: Duration) -> String {
    format!("{host} gave no answer for {}", Span(patience))
}

/// The thread of one holding.
pub struct Holder {
    master: Arc<Master>,
    container: GrantedContainer,
    orders: Receiver<Order>,
}

/// Why a holding is of no use, and whether waiting is unlikely to mend that.
type Failure = (String, bool);

impl Master {
    pub(super) fn hold(
        self: &Arc<Self>,
        state: &mut State,
        container: GrantedContainer,
        work: impl FnOnce(&Holder) -> Result<(), Failure> + Send + 'static,
    ) {
        let (sender, orders) = mpsc::channel();
        state.holders.insert(container.id, (sender, None));
        self.spawn("holding", move |master| {
            let holder = Holder { master, container, orders };
            if let Err((why, fault)) = work(&holder) {
                tracing::warn!(container = %holder.container.id, "{why}");
                holder.master.decide(|dispatcher, now| dispatcher.failed(holder.container.id, why, fault, now));
                holder.master.heartbeat.ring();
            }
        });
    }

    /// Lets a holding take tasks.
    fn open(self: &Arc<Self>, id: ContainerId) {
        self.decide(|dispatcher, now| dispatcher.ready(id, now));
        self.heartbeat.ring();
    }
}

impl Holder {
    pub fn start(&self, node_token: Token, stock: bool) -> Result<(), Failure> {
        let GrantedContainer { id, node, token, .. } = &self.container;
        let address = Address { host: node.host.clone(), port: node.port as u16 };
        let peer = self.master.manager.peer(CONTAINER_PROTOCOL, vec![address], node_token);
        let request = StartRequest { launch: self.launch(stock), token: token.clone().unwrap_or_default() };
        let reply: StartReply =
            peer.call("startContainers", &StartRequests { requests: vec![request] }).map_err(|error| {
                let lasting = matches!(error, RpcError::Remote { .. }) && !error.is("NMNotYetReadyException");
                (error.to_string(), lasting)
            })?;
        if let Some(failure) = reply.failed.into_iter().next() {
            return Err((failure.exception.message, true));
        }
        let mut worker = None;
        if stock {
            let Some(port) = self.await_worker(&peer)? else { return Ok(()) };
            self.master.decide(|dispatcher, _| dispatcher.worker_listens(*id, port));
            self.master.recording.ring();
            worker = Some(port);
        }
        drop(peer);
        let mut link = self.link(worker)?;
        let probe = ContainerRequest { command: ["/bin/sh", "-c", ":"].map(Into::into).into(), ..Default::default() };
        // It starts once the files have come, and in the directory that they are in.
        match link.start(&probe, BETWEEN_PINGS).and_then(|probe| link.finish(probe)) {
            Ok(Container { cwd: Some(cwd), outcome: Some(outcome), .. }) if outcome.succeeded() => {
                link.directory = cwd.as_path().into();
                let link = self.publish(link);
                self.master.open(link.id);
                self.serve(&link)
            }
            Ok(probe) => Err(self.after_report(probe.outcome.map(|outcome| outcome.message).unwrap_or_default())),
            Err(error) => Err(self.after_report(link.explain(&error))),
        }
    }

    /// Its port, or `None` if the holding was let go. Files may take any time, so only the node's silence is a failure.
    fn await_worker(&self, node: &Peer) -> Result<Option<u16>, Failure> {
        let (patience, mut heard) = (self.master.spec.settings.node_timeout, Instant::now());
        let own = ContainerIds { ids: vec![self.container.id] };
        loop {
            match self.orders.recv_timeout(BETWEEN_PINGS) {
                Ok(Order::Listening(port)) => return Ok(Some(port)),
                Ok(_) => continue,
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if !node.call::<Empty>("getContainerStatuses", &own).is_err_and(|error| error.is_outage()) {
                heard = Instant::now();
            } else if heard.elapsed() >= patience {
                return Err((silence(&self.container.node.host, patience), false));
            }
        }
    }

    fn after_report(&self, why: String) -> Failure {
        self.orders.recv_timeout(REPORT_WAIT).ok();
        (why, false)
    }

    fn launch(&self, stock: bool) -> LaunchContext {
        let Master { spec, host, port, state, .. } = &*self.master;
        let (id, mut launch) = (self.container.id, LaunchContext::default());
        launch.resources =
            spec.files.iter().chain(stock.then_some(&spec.program)).map(|file| file.resource()).collect();
        launch
            .environment
            .extend(state.lock().dispatcher.is_for_a_service(id).then(|| manager::variable(LONG_LIVED, 1)));
        if stock {
            // A stock node copies the environment into its logs, and the credentials nowhere.
            let mut credentials = Credentials::new();
            credentials.add_secret_key(worker::SECRET, spec.token(id).into());
            launch.tokens = Some(credentials.to_bytes(SerializedFormat::Writable));
            launch.commands = manager::own_command(format_args!("yarn-worker {host}:{port}"));
        } else {
            launch.environment.push(manager::variable(TOKEN, spec.token(id)));
        }
        launch
    }

    fn link(&self, worker: Option<u16>) -> Result<Link, Failure> {
        let (GrantedContainer { id, node, http_address, .. }, spec) = (&self.container, &self.master.spec);
        let address = worker.map_or_else(|| http_address.clone(), |port| format!("{}:{port}", node.host));
        let client = Client::remote(&format!("http://{address}"), None).map_err(|error| (error.to_string(), true))?;
        let client = client.with_token(spec.token(id)).with_patience(Duration::ZERO).with_timeout(ANSWER);
        let (allocation, patience) = (client.allocation(id), spec.settings.node_timeout);
        Ok(Link { id: *id, host: node.host.clone(), allocation, client, patience, directory: PathBuf::new() })
    }

    fn publish(&self, link: Link) -> Arc<Link> {
        let link = Arc::new(link);
        self.master.state.lock().holders.get_mut(&link.id).into_iter().for_each(|holder| holder.1 = Some(link.clone()));
        link
    }

    pub fn inspect(&self, worker: Option<u16>) -> Result<(), Failure> {
        let mut link = self.link(worker)?;
        let found = link.persist(|| link.allocation.get()).map_err(|error| (link.explain(&error), false))?;
        link.directory = found.directory.as_ref().map(|path| path.as_path().into()).unwrap_or_default();
        let link = self.publish(link);
        let tasks: BTreeSet<u64> = found.containers.iter().filter_map(|container| task_of(&container.name)).collect();
        let (wanted, unwanted) = self.master.decide(|dispatcher, now| dispatcher.adopt(link.id, &tasks, now));
        let mut live = BTreeSet::new();
        for container in found.containers.iter().filter(|container| container.outcome.is_none()) {
            let task = task_of(&container.name);
            live.extend(task);
            if task.is_some_and(|task| unwanted.contains(&task)) {
                link.persist(|| link.allocation.container(&container.name).stop(None)).ok();
            }
        }
        let spec = &self.master.spec;
        let is_single = |task: u64| spec.member_of(task).is_some_and(|index| spec.members[index].containers.len() == 1);
        let (ended, others): (Vec<_>, _) =
            wanted.into_iter().partition(|task| is_single(*task) && !live.contains(task));
        self.master.run_each(others.into_iter().map(|task| (task, link.clone())).collect());
        // Hundreds may have ended, so they share a thread. It is not this one, which must notice if the node goes.
        let shared = link.clone();
        self.master.spawn("runner", move |master| {
            for task in ended.into_iter().filter(|task| master.state.lock().dispatcher.holds(shared.id, *task)) {
                master.run_each(master.run_one(task, &shared, &mut 0));
            }
            master.open(shared.id);
        });
        self.serve(&link)
    }

    fn check(&self, link: &Link, task: u64, ended: u64) -> Result<(), client::Error> {
        let spec = &self.master.spec;
        let name = container_name(&spec.members[spec.member_of(task).expect("it was placed")], task, 0);
        let has_ended = match link.persist(|| link.allocation.container(&name).get()) {
            // Its start is still on the way.
            Err(error) if error.code() == Some(Code::NotFound) => false,
            found => found?.has_reached(Until::Finished),
        };
        if !has_ended {
            self.master.decide(|dispatcher, now| dispatcher.still_runs(link.id, task, ended, now));
        }
        Ok(())
    }

    /// Until the holding is let go. Its pings are what notice a node that has gone silent under long tasks.
    fn serve(&self, link: &Link) -> Result<(), Failure> {
        let leased = !self.master.state.lock().dispatcher.is_for_a_service(link.id);
        let mut renewed = None::<Instant>;
        loop {
            let answer = if leased && renewed.is_none_or(|then| then.elapsed() >= BETWEEN_RENEWALS) {
                renewed = Some(Instant::now());
                link.persist(|| link.allocation.renew(Some(LEASE))).map(drop)
            } else {
                match self.orders.recv_timeout(BETWEEN_PINGS) {
                    Ok(Order::Stop(grace)) => link.persist(|| link.allocation.stop(grace)).map(drop),
                    Ok(Order::Check(tasks, ended)) => {
                        tasks.into_iter().try_for_each(|task| self.check(link, task, ended))
                    }
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                    _ => link.persist(|| link.allocation.container("main").get()).map(drop),
                }
            };
            // A refusal is an answer. If the allocation has ended, its tasks and YARN will say so.
            answer.or_else(|error| if error.is_transient() { Err((link.explain(&error), false)) } else { Ok(()) })?;
        }
    }
}
