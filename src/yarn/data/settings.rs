//! The NodeManager's settings for the web port, the shuffle service, the cache and logs.

use std::time::Duration;

use super::{aggregation::Aggregation, applications::Acl};
use crate::{
    platform::users,
    yarn::{
        conf::{Address, Conf, ConfError},
        tokens::Algorithm,
    },
};

pub const SHUFFLE_SERVICE: &str = "mapreduce_shuffle";
const SHUFFLE_CLASS: &str = "org.apache.hadoop.mapred.ShuffleHandler";
/// Each transfer takes a thread.
const MOST_TRANSFERS: usize = 256;
const LEAST_INTERVAL: Duration = Duration::from_millis(100);

pub struct Settings {
    pub web: Web,
    pub shuffle: Option<Shuffle>,
    pub aggregation: Option<Aggregation>,
    /// How long logs stay on the node when they are not aggregated.
    pub retention: Duration,
    /// How long every deletion is put off.
    pub delete_delay: Duration,
    /// What the shared copies of resources are trimmed to, and how often.
    pub cache_bytes: u64,
    pub cache_interval: Duration,
}

pub struct Web {
    pub address: Address,
    /// Who may see every application. `None` when access control is off.
    pub administrators: Option<Acl>,
    /// Who a caller that gives no name is. `None` refuses such callers.
    pub anonymous: Option<String>,
    /// Leave out of lists what the caller may not see.
    pub filter_lists: bool,
    /// Where logs are shown once they have left the node.
    pub log_server: Option<String>,
    pub log_service: Option<String>,
}

pub struct Shuffle {
    pub address: Address,
    pub algorithm: Algorithm,
    pub transfers: usize,
}

impl Settings {
    pub fn read(conf: &Conf) -> Result<Self, ConfError> {
        let seconds = |key| conf.number::<i64>(key).map(|seconds| Duration::from_secs(seconds.max(0).unsigned_abs()));
        let delay = "yarn.nodemanager.delete.debug-delay-sec";
        Ok(Self {
            web: Web::read(conf)?,
            shuffle: Shuffle::read(conf)?,
            aggregation: Aggregation::read(conf)?,
            retention: seconds("yarn.nodemanager.log.retain-seconds")?,
            cache_bytes: conf.number::<u64>("yarn.nodemanager.localizer.cache.target-size-mb")?.saturating_mul(1 << 20),
            cache_interval: conf.millis("yarn.nodemanager.localizer.cache.cleanup.interval-ms")?.max(LEAST_INTERVAL),
            // Hadoop's -1 is "never".
            delete_delay: if conf.number::<i64>(delay)? == -1 { Duration::MAX } else { seconds(delay)? },
        })
    }
}

impl Web {
    fn read(conf: &Conf) -> Result<Self, ConfError> {
        require(conf, "yarn.http.policy", "HTTP_ONLY", "Wharf serves YARN's web port over plain HTTP only")?;
        require(conf, "hadoop.http.authentication.type", "simple", "Wharf's YARN web port can't authenticate callers")?;
        let filters = "hadoop.http.filter.initializers";
        if conf.list(filters).iter().any(|class| !class.starts_with("org.apache.hadoop.")) {
            return Err(conf.refuse(filters, "Wharf can't run a site's own web filters"));
        }
        let mut address = conf.address("yarn.nodemanager.webapp.address", 8042)?;
        address.host = conf.get("yarn.nodemanager.bind-host").unwrap_or(address.host);
        let administrators = Acl::parse(&conf.untrimmed("yarn.admin.acl"));
        let administrators = administrators.with(users::current().ok().map(|user| user.name));
        let anonymous = conf.text("hadoop.http.staticuser.user")?;
        Ok(Self {
            address,
            administrators: conf.flag("yarn.acl.enable")?.then_some(administrators),
            anonymous: conf.flag("hadoop.http.authentication.simple.anonymous.allowed")?.then_some(anonymous),
            filter_lists: conf.flag("yarn.webapp.filter-entity-list-by-user")?,
            log_server: conf.get("yarn.log.server.url"),
            log_service: conf.get("yarn.log.server.web-service.url"),
        })
    }
}

impl Shuffle {
    fn read(conf: &Conf) -> Result<Option<Self>, ConfError> {
        require(conf, "yarn.nodemanager.aux-services.manifest.enabled", "false", "Wharf reads no service manifest")?;
        let key = "yarn.nodemanager.aux-services";
        let services = conf.list(key);
        if services.iter().any(|service| service != SHUFFLE_SERVICE) {
            return Err(conf.refuse(key, format!("the only service that Wharf has is {SHUFFLE_SERVICE}")));
        }
        if services.is_empty() {
            return Ok(None);
        }
        require(conf, &format!("{key}.{SHUFFLE_SERVICE}.class"), SHUFFLE_CLASS, "Wharf can't load Java classes")?;
        require(conf, "mapreduce.shuffle.ssl.enabled", "false", "Wharf can't encrypt the shuffle")?;
        let host = conf.get("yarn.nodemanager.bind-host").unwrap_or_else(|| "0.0.0.0".into());
        let transfers = conf.optional("mapreduce.shuffle.max.connections")?.filter(|&most: &usize| most > 0);
        Ok(Some(Self {
            address: Address { host, port: conf.number("mapreduce.shuffle.port")? },
            algorithm: conf.number("hadoop.security.secret-manager.key-generator.algorithm")?,
            transfers: transfers.unwrap_or(MOST_TRANSFERS).min(MOST_TRANSFERS),
        }))
    }
}

/// Refuses any value but `only`.
fn require(conf: &Conf, key: &str, only: &str, why: &str) -> Result<(), ConfError> {
    match conf.get(key) {
        Some(value) if !value.eq_ignore_ascii_case(only) => Err(conf.refuse(key, why)),
        _ => Ok(()),
    }
}
