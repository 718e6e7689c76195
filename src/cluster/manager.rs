//! Blocking calls on the ResourceManager's port for clients, and the messages that clients and masters both build.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use prost::Message;
use tokio::runtime::{Builder, Runtime};
use url::Url;

use super::{ClusterError, Host, Listing, Result, cannot, patience::Patience, spec::Brought};
use crate::{
    model::{Cpu, Resources, Size, Timestamp},
    yarn::{
        conf::{Address, Conf, Service},
        filesystem,
        ids::ApplicationId,
        proto::{self, *},
        rpc::{self, RpcError},
    },
};

/// How long one address gets to answer.
const PATIENCE: Duration = Duration::from_secs(20);
/// The place that stands for every host.
const ANYWHERE: &str = "*";

/// One service that speaks Hadoop's RPC.
pub struct Peer {
    client: rpc::Client,
    runtime: Arc<Runtime>,
}

impl Peer {
    pub fn call<R: Message + Default>(&self, method: &'static str, request: &impl Message) -> Result<R, RpcError> {
        self.runtime.block_on(self.client.call(method, request))
    }

    pub fn set_token(&self, token: Token) {
        self.runtime.block_on(self.client.set_token(token));
    }
}

pub struct Manager {
    pub conf: Conf,
    /// As long as Hadoop's own clients wait.
    pub patience: Patience,
    clients: Peer,
}

impl Manager {
    /// Connects at the first call.
    pub fn new(conf: Conf, warn: fn(String)) -> Result<Self> {
        let most: i64 = conf.number("yarn.resourcemanager.connect.max-wait.ms")?;
        let patience = Patience { most: most.try_into().ok().map(Duration::from_millis), warn };
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("wharf-rpc").enable_all().build();
        let runtime = Arc::new(runtime.map_err(cannot("start a thread"))?);
        let client = rpc::Client::new(&conf, CLIENT_PROTOCOL, conf.resource_managers(Service::Clients)?, None);
        Ok(Self { conf, patience, clients: Peer { client: client.with_patience(PATIENCE), runtime } })
    }

    /// Another service of the same cluster.
    pub fn peer(&self, protocol: &'static str, addresses: Vec<Address>, token: Token) -> Peer {
        let client = rpc::Client::new(&self.conf, protocol, addresses, Some(token)).with_patience(PATIENCE);
        Peer { client, runtime: self.clients.runtime.clone() }
    }

    pub fn new_application(&self) -> Result<NewApplication> {
        Ok(self.clients.call("getNewApplication", &Empty {})?)
    }

    pub fn submit(&self, submission: Submission) -> Result {
        Ok(self.clients.call::<Empty>("submitApplication", &SubmitRequest { submission }).map(drop)?)
    }

    /// `None` if it has never known the application, or has forgotten it.
    pub fn report(&self, id: ApplicationId) -> Result<Option<ApplicationReport>> {
        match self.clients.call("getApplicationReport", &AboutApplication { id, diagnostics: None }) {
            Ok(ApplicationReports { mut reports }) => Ok(reports.pop()),
            Err(error) if error.is("ApplicationNotFoundException") => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Says whether it has ended yet.
    pub fn kill(&self, id: ApplicationId, why: &str) -> Result<bool> {
        let request = AboutApplication { id, diagnostics: Some(why.into()) };
        Ok(self.clients.call::<Done>("forceKillApplication", &request)?.done)
    }

    pub fn check_queue(&self, name: &str) -> Result {
        let find = |name: &str| {
            let request = QueueRequest { name: name.into(), with_children: true };
            self.clients.call::<QueueReply>("getQueueInfo", &request).map(|reply| reply.queue)
        };
        let children =
            |queue: QueueInfo| queue.children.into_iter().map(|child| child.name).collect::<Vec<_>>().join(", ");
        let why = match find(name)? {
            None => format!("does not exist; the top ones are: {}", find("root")?.map(children).unwrap_or_default()),
            Some(queue) if !queue.children.is_empty() => format!("holds only other queues: {}", children(queue)),
            Some(queue) if queue.state.is_some() && queue.state() != QueueState::Running => "is stopped".into(),
            Some(_) => return Ok(()),
        };
        Err(ClusterError::Refused(format!("the queue {name:?} {why}")))
    }

    /// Oldest first.
    pub fn applications(&self, ended_too: bool) -> Result<Vec<Listing>> {
        let live = (ApplicationPhase::New as i32..=ApplicationPhase::Running as i32).filter(|_| !ended_too);
        let request = ApplicationsRequest { phases: live.collect() };
        let mut reports = self.clients.call::<ApplicationReports>("getApplications", &request)?.reports;
        reports.sort_by_key(|report| report.id);
        Ok(reports.into_iter().map(listing).collect())
    }

    /// Those that are in the cluster now, by name.
    pub fn hosts(&self) -> Result<Vec<Host>> {
        let states = [NodeState::Running, NodeState::Unhealthy, NodeState::Decommissioning].map(Into::into).into();
        let reports = self.clients.call::<NodeReports>("getClusterNodes", &NodesRequest { states })?.reports;
        let mut hosts: Vec<_> = reports.into_iter().map(host).collect();
        hosts.sort_by(|one, other| one.host.cmp(&other.host));
        Ok(hosts)
    }
}

impl ApplicationReport {
    /// Whether its queue runs as many masters as it may.
    pub fn awaits_a_turn(&self) -> bool {
        self.phase() == ApplicationPhase::Accepted && self.diagnostics.contains("not yet activated")
    }

    pub fn has_ended(&self) -> bool {
        self.phase() >= ApplicationPhase::Finished
    }
}

fn listing(report: ApplicationReport) -> Listing {
    let time = |ms: i64| Timestamp(ms.max(0) as u64 * 1_000);
    Listing {
        id: report.id,
        state: match (report.phase(), report.final_status()) {
            (ApplicationPhase::Running, _) => "running",
            _ if !report.has_ended() => "queued",
            (ApplicationPhase::Killed, _) | (_, FinalStatus::Killed) => "stopped",
            (ApplicationPhase::Failed, _) | (_, FinalStatus::Failed) => "failed",
            _ => "succeeded",
        },
        submitted_at: time(report.started_ms),
        ended_at: report.has_ended().then(|| time(report.finished_ms)),
        progress: report.progress,
        name: report.name,
        owner: report.user,
        kind: report.kind,
        queue: report.queue,
        tags: report.tags,
    }
}

fn host(report: NodeReport) -> Host {
    let attribute = |name: &str| {
        let found = report.attributes.iter().find(|each| each.key.prefix == "nm.yarn.io" && each.key.name == name);
        found.map(|each| each.value.clone())
    };
    let is = |name: &str| attribute(name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    Host {
        state: match report.state() {
            NodeState::Running if !is("draining") => Host::RUNNING,
            NodeState::Unhealthy => "unhealthy",
            _ => Host::DRAINING,
        },
        wharf: attribute("wharf"),
        transient: is("transient"),
        capacity: resources(report.capacity),
        allocated: resources(report.used),
        containers: report.containers.max(0) as u32,
        host: report.id.host,
        rack: report.rack,
        labels: report.labels,
        health: report.health,
    }
}

pub fn resources(resource: Resource) -> Resources {
    Resources {
        cpu: Cpu(resource.vcores.max(0) as u64 * Cpu::ONE.0),
        memory_bytes: Size::mib(resource.memory_mb.clamp(0, i32::MAX.into()) as u64).0,
        ..Resources::default()
    }
}

/// The entries that ask for `count` containers on one of these hosts, each with its rack. With none, on any.
pub fn asks(request_id: i64, size: &Resources, hosts: &[(String, String)], count: i32) -> Vec<ResourceAsk> {
    let resource = Resource {
        memory_mb: size.memory_bytes.div_ceil(Size::mib(1).0) as i64,
        vcores: size.cpu.0.div_ceil(Cpu::ONE.0).max(1) as i32,
    };
    let racks: BTreeSet<&str> = hosts.iter().map(|(_, rack)| rack.as_str()).collect();
    let wider = [ANYWHERE].into_iter().chain(racks).map(|place| (place, hosts.is_empty()));
    let ask = |(place, relax_locality): (&str, bool)| ResourceAsk {
        priority: Priority { priority: 1 },
        place: place.into(),
        resource,
        count,
        relax_locality,
        execution_type: Empty {},
        request_id,
    };
    wider.chain(hosts.iter().map(|(host, _)| (host.as_str(), true))).map(ask).collect()
}

pub fn variable(key: &str, value: impl ToString) -> TextEntry {
    TextEntry { key: key.into(), value: value.to_string() }
}

/// The shell's words for running the staged binary, with its output where `yarn logs` finds it.
pub fn own_command(arguments: impl std::fmt::Display) -> Vec<String> {
    vec![format!("exec ./{} {arguments} ><LOG_DIR>/stdout 2><LOG_DIR>/stderr", super::directory::PROGRAM)]
}

impl Brought {
    pub fn resource(&self) -> NamedResource {
        let url = Url::parse(&self.url).ok().map(|url| proto::Url {
            scheme: Some(url.scheme().into()),
            host: url.host_str().map(Into::into),
            port: Some(url.port().map_or(-1, Into::into)),
            file: filesystem::path(&url).unwrap_or_default(),
        });
        let resource = LocalResource {
            url,
            size: self.bytes as i64,
            timestamp: self.modified_ms,
            kind: Some(ResourceType::File.into()),
            visibility: Some(Visibility::Application.into()),
            pattern: None,
        };
        NamedResource { name: self.name.clone(), resource }
    }
}
