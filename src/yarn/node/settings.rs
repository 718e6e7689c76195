//! The NodeManager's settings, read once at start.

use std::{
    net::{IpAddr, ToSocketAddrs},
    time::Duration,
};

use super::attributes::Attributes;
use crate::{
    model::Resources,
    yarn::{
        conf::{Address, Conf, ConfError, Service},
        proto::{NodeLabel, NodeLabels, Resource},
        tokens::Algorithm,
    },
};

const MEMORY: &str = "yarn.nodemanager.resource.memory-mb";
const VCORES: &str = "yarn.nodemanager.resource.cpu-vcores";
const ADDRESS: &str = "yarn.nodemanager.address";
/// What Hadoop offers when nothing is set.
const DEFAULT_SHARE: Resource = Resource { memory_mb: 8_192, vcores: 8 };
/// The part of memory that Hadoop offers when it is told to look at the hardware.
const DETECTED_PERCENT: i64 = 80;

pub struct NodeSettings {
    /// As the ResourceManager and masters know it.
    pub host: String,
    pub listen: Address,
    pub max_frame: usize,
    pub algorithm: Algorithm,
    pub resource_managers: Vec<Address>,
    pub retry_interval: Duration,
    /// After this long without an answer, the node gives YARN's work up.
    pub max_silence: Option<Duration>,
    /// After this long without a heartbeat the ResourceManager gives the node's work up.
    pub expiry: Duration,
    pub share: Resource,
    /// The least that the ResourceManager lets a node offer.
    pub minimum: Resource,
    pub physical: Resource,
    pub labels: Option<NodeLabels>,
    pub attributes: Attributes,
    pub max_queue: usize,
    pub limit_memory: bool,
    pub stop_grace: Duration,
    pub min_retry_interval: Duration,
    /// How long a master may still stop a container that has ended.
    pub remember_stopped: Duration,
    pub max_diagnostics: usize,
    pub stderr_tail: u64,
}

impl NodeSettings {
    /// `machine` is the node's whole capacity.
    pub fn read(conf: &Conf, machine: &Resources, transient: bool) -> Result<Self, ConfError> {
        let physical = Resource {
            memory_mb: (machine.memory_bytes >> 20) as i64,
            vcores: machine.cpu.cores().ceil().max(1.0) as i32,
        };
        let address = conf.address(ADDRESS, 0)?;
        let (host, listen) = match conf.get("yarn.nodemanager.bind-host") {
            Some(host) if address.host != "0.0.0.0" => (address.host, Address { host, port: address.port }),
            host => {
                let name = canonical_name(&address.host).map_err(|why| conf.refuse(ADDRESS, why))?;
                (name, Address { host: host.unwrap_or(address.host), port: address.port })
            }
        };
        let partition = conf.get("yarn.nodemanager.node-labels.provider").map(|_| {
            conf.get("yarn.nodemanager.node-labels.provider.configured-node-partition").map(|name| NodeLabel { name })
        });
        Ok(Self {
            host,
            listen,
            max_frame: conf.number("ipc.maximum.data.length")?,
            algorithm: conf.number("hadoop.security.secret-manager.key-generator.algorithm")?,
            resource_managers: conf.resource_managers(Service::Nodes)?,
            retry_interval: conf.millis("yarn.resourcemanager.connect.retry-interval.ms")?,
            max_silence: u64::try_from(conf.number::<i64>("yarn.resourcemanager.connect.max-wait.ms")?)
                .ok()
                .map(Duration::from_millis),
            expiry: conf.millis("yarn.nm.liveness-monitor.expiry-interval-ms")?,
            share: share(conf, physical)?,
            minimum: Resource {
                memory_mb: conf.number("yarn.scheduler.minimum-allocation-mb")?,
                vcores: conf.number("yarn.scheduler.minimum-allocation-vcores")?,
            },
            physical,
            labels: partition.map(|label| NodeLabels { labels: label.into_iter().collect() }),
            attributes: Attributes::read(conf, transient)?,
            max_queue: conf.number::<i32>("yarn.nodemanager.opportunistic-containers-max-queue-length")?.max(0)
                as usize,
            limit_memory: conf.flag("yarn.nodemanager.pmem-check-enabled")?,
            stop_grace: conf.millis("yarn.nodemanager.sleep-delay-before-sigkill.ms")?,
            min_retry_interval: conf.millis("yarn.nodemanager.container-retry-minimum-interval-ms")?,
            remember_stopped: conf.millis("yarn.nodemanager.duration-to-track-stopped-containers")?,
            max_diagnostics: conf.number("yarn.nodemanager.container-diagnostics-maximum-size")?,
            stderr_tail: conf.number("yarn.nodemanager.container.stderr.tail.bytes")?,
        })
    }
}

/// As it is set, else Hadoop's default capped at the machine.
fn share(conf: &Conf, physical: Resource) -> Result<Resource, ConfError> {
    let amount = |key| match conf.number::<i32>(key)? {
        -1 => Ok(None),
        amount @ 1.. => Ok(Some(amount)),
        _ => Err(conf.refuse(key, "it must be above 0, or -1 for the default")),
    };
    let mut default = Resource {
        memory_mb: DEFAULT_SHARE.memory_mb.min(physical.memory_mb),
        vcores: DEFAULT_SHARE.vcores.min(physical.vcores),
    };
    if conf.flag("yarn.nodemanager.resource.detect-hardware-capabilities")? {
        let memory_mb = match conf.number("yarn.nodemanager.resource.system-reserved-memory-mb")? {
            -1_i64 => physical.memory_mb * DETECTED_PERCENT / 100,
            reserved => physical.memory_mb.saturating_sub(reserved).max(0),
        };
        default = Resource { memory_mb, ..physical };
    }
    Ok(Resource {
        memory_mb: amount(MEMORY)?.map_or(default.memory_mb, i64::from),
        vcores: amount(VCORES)?.unwrap_or(default.vcores),
    })
}

/// The name that Java gives this address, or this machine for a wildcard. Include files and data locality go by it.
fn canonical_name(host: &str) -> std::io::Result<String> {
    let wildcard = host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified());
    let host = if wildcard { dns_lookup::get_hostname()? } else { host.into() };
    let address = (host.as_str(), 0).to_socket_addrs()?.map(|found| found.ip()).min_by_key(IpAddr::is_ipv6);
    Ok(address.map_or(host, |address| dns_lookup::lookup_addr(&address).unwrap_or_else(|_| address.to_string())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_is_as_set_or_else_hadoops_default_capped_at_the_machine() {
        let of = |settings: &[(&str, &str)], memory_mb, vcores| {
            share(&Conf::of(settings.iter().copied()), Resource { memory_mb, vcores })
                .map(|it| (it.memory_mb, it.vcores))
        };
        assert_eq!(of(&[], 4_000, 64).unwrap(), (4_000, 8));
        assert_eq!(of(&[], 64_000, 2).unwrap(), (8_192, 2));
        assert_eq!(of(&[(MEMORY, "9000"), (VCORES, "9")], 4_000, 2).unwrap(), (9_000, 9));
        let detect = ("yarn.nodemanager.resource.detect-hardware-capabilities", "true");
        assert_eq!(of(&[detect], 100_000, 64).unwrap(), (80_000, 64));
        assert!(of(&[(MEMORY, "8G")], 4_000, 2).unwrap_err().to_string().starts_with(MEMORY));
    }
}
