//! The `wharf.*` settings in Hadoop's files, and those of Hadoop's own that a master needs.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    model::{Size, Span},
    yarn::{
        conf::{Conf, ConfError},
        filesystem::locate,
    },
};

pub const STAGING_DIR: &str = "wharf.staging-dir";
/// A grant may take a node's heartbeat, and an ask that is withdrawn sooner might never be met.
const LEAST_GRANT_TIMEOUT: Duration = Duration::from_secs(2);
/// The rest of the client's files, which may hold keys to other systems, stays with the client.
const TRAVELLING: [&str; 6] = ["fs.defaultFS", "fs.viewfs.", "dfs.", "ipc.", "hadoop.rpc.", "yarn.resourcemanager."];

/// As they were on the machine that submitted.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// How long an ended application's directory is kept.
    pub retention: Duration,
    /// How long a node may be silent before its tasks are run elsewhere.
    pub node_timeout: Duration,
    /// An ask for room that seemed free is planned afresh after this long.
    #[serde(default)]
    pub grant_timeout: Duration,
    /// The latest output that is kept.
    pub output_bytes: u64,
    /// The ResourceManager rounds grants up to a multiple of this.
    pub step_bytes: u64,
    pub hadoop: BTreeMap<String, String>,
}

impl Settings {
    pub fn read(conf: &Conf) -> Result<Self, ConfError> {
        let span = |key, seconds| Ok(conf.optional(key)?.unwrap_or(Span::seconds(seconds)).0);
        let travels = |key: &str| TRAVELLING.iter().any(|prefix| key.starts_with(prefix));
        Ok(Self {
            retention: span("wharf.retention", 7 * 24 * 3_600)?,
            node_timeout: span("wharf.node-timeout", 60)?,
            grant_timeout: span("wharf.grant-timeout", 5)?.max(LEAST_GRANT_TIMEOUT),
            output_bytes: conf.optional("wharf.output-size")?.unwrap_or(Size::mib(1 << 10)).0,
            step_bytes: Size::mib(conf.number::<u32>("yarn.scheduler.minimum-allocation-mb")?.max(1).into()).0,
            hadoop: conf.resolved().into_iter().filter(|(key, _)| travels(key)).collect(),
        })
    }
}

/// Where `user`'s applications have their directories.
pub fn staging_dir(conf: &Conf, user: &str) -> Result<Url, ConfError> {
    let home = || match conf.get("fs.defaultFS") {
        Some(default) if !default.starts_with("file:") => format!("/user/{user}"),
        _ => std::env::home_dir().unwrap_or_default().display().to_string(),
    };
    let path = conf.get(STAGING_DIR).unwrap_or_else(|| format!("{}/.wharf", home()));
    locate(conf, &path).map_err(|why| ConfError::Value { key: STAGING_DIR.into(), value: path, why })
}
