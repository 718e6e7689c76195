//! Hadoop's configuration, read as Hadoop reads it: site files over defaults, `final`, XInclude and `${...}`.

mod defaults;
mod environment;
mod xml;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    env, fmt, io,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use parking_lot::Mutex;

use crate::{model::ParseError, platform::users};

/// Later files win, except over a `final` property.
const FILES: [&str; 4] = ["core-site.xml", "hdfs-site.xml", "mapred-site.xml", "yarn-site.xml"];
/// Hadoop's own bound, which also ends a value that names itself.
const MAX_SUBSTITUTIONS: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum ConfError {
    #[error("Hadoop's configuration is not in {0}: set HADOOP_CONF_DIR to the directory that holds yarn-site.xml")]
    NotFound(String),
    #[error("can't read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is not valid XML: {source}", path.display())]
    Xml { path: PathBuf, source: roxmltree::Error },
    #[error("{} includes {href:?}, but {why}", path.display())]
    Include { path: PathBuf, href: String, why: &'static str },
    #[error("{0} must be set")]
    Missing(String),
    #[error("{key} is {value:?}: {why}")]
    Value { key: String, value: String, why: String },
}

/// The argument of `-D`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Override {
    pub key: String,
    pub value: String,
}

impl FromStr for Override {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.split_once('=') {
            Some((key, value)) if !key.trim().is_empty() => Ok(Self { key: key.trim().into(), value: value.into() }),
            _ => Err(ParseError(format!("{text:?} is not KEY=VALUE"))),
        }
    }
}

/// A host name or address, not yet resolved, and a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Whom a port of the ResourceManager serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Clients,
    Masters,
    Nodes,
}

#[derive(Default)]
pub struct Conf {
    dir: PathBuf,
    environment: BTreeMap<String, String>,
    /// From the files and `-D`, before substitution.
    set: BTreeMap<String, String>,
    /// The keys that were asked for, so that the others can be named as having no effect.
    asked: Mutex<BTreeSet<String>>,
}

impl Conf {
    /// Reads `HADOOP_CONF_DIR`, else `HADOOP_HOME/etc/hadoop`, else `/etc/hadoop/conf` or `/etc/hadoop`.
    pub fn load(overrides: &[Override]) -> Result<Self, ConfError> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let places = match variable("HADOOP_CONF_DIR").or_else(|| Some(variable("HADOOP_HOME")?.join("etc/hadoop"))) {
            Some(named) => vec![named],
            None => vec!["/etc/hadoop/conf".into(), "/etc/hadoop".into()],
        };
        match places.iter().find(|dir| FILES.iter().any(|file| dir.join(file).exists())) {
            Some(dir) => Self::read(dir, overrides),
            None => {
                let places: Vec<_> = places.iter().map(|dir| dir.display().to_string()).collect();
                Err(ConfError::NotFound(places.join(" or ")))
            }
        }
    }

    pub fn read(dir: &Path, overrides: &[Override]) -> Result<Self, ConfError> {
        let dir = std::path::absolute(dir).map_err(|source| ConfError::Read { path: dir.into(), source })?;
        let mut set = read_files(&dir, &FILES)?;
        set.extend(overrides.iter().map(|each| (each.key.clone(), each.value.clone())));
        Ok(Self { environment: environment::read(&dir)?, dir, set, asked: Mutex::default() })
    }

    /// The settings of `hadoop-policy.xml`, which Hadoop reads apart from the rest.
    pub fn policy(&self) -> Result<Self, ConfError> {
        Ok(Self::of(read_files(&self.dir, &["hadoop-policy.xml"])?))
    }

    /// Just these settings over the defaults, with no files.
    pub fn of<K: Into<String>, V: Into<String>>(settings: impl IntoIterator<Item = (K, V)>) -> Self {
        Self { set: settings.into_iter().map(|(key, value)| (key.into(), value.into())).collect(), ..Self::default() }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The variables that a stock daemon would have.
    pub fn environment(&self) -> &BTreeMap<String, String> {
        &self.environment
    }

    /// The value or its default, substituted and trimmed. An empty one is `None`.
    pub fn get(&self, key: &str) -> Option<String> {
        Some(self.substitute(self.raw(key)?, true).trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// For an access control list, in which a leading space means "no users".
    pub fn untrimmed(&self, key: &str) -> String {
        self.substitute(self.raw(key).unwrap_or_default(), true)
    }

    pub fn text(&self, key: &str) -> Result<String, ConfError> {
        self.get(key).ok_or_else(|| ConfError::Missing(key.into()))
    }

    /// The items between commas or line ends.
    pub fn list(&self, key: &str) -> Vec<String> {
        let value = self.get(key).unwrap_or_default();
        value.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
    }

    /// False when it is unset and has no default.
    pub fn flag(&self, key: &str) -> Result<bool, ConfError> {
        let value = self.get(key).map_or(Ok(false), |value| value.to_ascii_lowercase().parse());
        value.map_err(|_| self.refuse(key, "write true or false"))
    }

    pub fn optional<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<Option<T>, ConfError> {
        self.get(key).map(|value| value.parse().map_err(|why| self.refuse(key, why))).transpose()
    }

    pub fn number<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<T, ConfError> {
        self.optional(key)?.ok_or_else(|| ConfError::Missing(key.into()))
    }

    pub fn millis(&self, key: &str) -> Result<Duration, ConfError> {
        self.number(key).map(Duration::from_millis)
    }

    /// `HOST:PORT`, or a bare host with `default_port`.
    pub fn address(&self, key: &str, default_port: u16) -> Result<Address, ConfError> {
        let text = self.text(key)?;
        match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            None => Ok(Address { host: text, port: default_port }),
            Some((host, port)) => match port.parse() {
                Ok(port) if !host.is_empty() => Ok(Address { host: host.into(), port }),
                _ => Err(self.refuse(key, "write HOST:PORT")),
            },
        }
    }

    /// Where `service` is: one address, or with high availability one per ResourceManager.
    pub fn resource_managers(&self, service: Service) -> Result<Vec<Address>, ConfError> {
        let (key, port) = match service {
            Service::Clients => ("yarn.resourcemanager.address", 8032),
            Service::Masters => ("yarn.resourcemanager.scheduler.address", 8030),
            Service::Nodes => ("yarn.resourcemanager.resource-tracker.address", 8031),
        };
        let find = |suffix: String| match self.get(&format!("{key}{suffix}")) {
            Some(_) => self.address(&format!("{key}{suffix}"), port),
            None => Ok(Address { host: self.text(&format!("yarn.resourcemanager.hostname{suffix}"))?, port }),
        };
        if !self.flag("yarn.resourcemanager.ha.enabled")? {
            return Ok(vec![find(String::new())?]);
        }
        let ids = "yarn.resourcemanager.ha.rm-ids";
        let found: Result<Vec<_>, _> = self.list(ids).iter().map(|id| find(format!(".{id}"))).collect();
        Some(found?).filter(|found| !found.is_empty()).ok_or_else(|| ConfError::Missing(ids.into()))
    }

    /// The settings whose keys begin with `prefix`, by the rest of their keys.
    pub fn under(&self, prefix: &str) -> BTreeMap<String, String> {
        let keys = self.set.keys().filter_map(|key| Some((key, key.strip_prefix(prefix)?)));
        keys.filter_map(|(key, rest)| Some((rest.to_owned(), self.get(key)?))).collect()
    }

    /// All that is set, substituted, for the client libraries. It does not count as asking.
    pub fn resolved(&self) -> HashMap<String, String> {
        self.set.iter().map(|(key, value)| (key.clone(), self.substitute(value, false).trim().to_owned())).collect()
    }

    /// The keys with one of these prefixes that are set, and that nothing has asked for so far.
    pub fn unused(&self, prefixes: &[&str]) -> Vec<String> {
        let asked = self.asked.lock();
        let ours = |key: &&String| prefixes.iter().any(|prefix| key.starts_with(prefix));
        self.set.keys().filter(ours).filter(|key| !asked.contains(*key)).cloned().collect()
    }

    /// An error that names the setting and its value.
    pub fn refuse(&self, key: &str, why: impl fmt::Display) -> ConfError {
        ConfError::Value { key: key.into(), value: self.get(key).unwrap_or_default(), why: why.to_string() }
    }

    fn raw(&self, key: &str) -> Option<&str> {
        self.asked.lock().insert(key.into());
        self.peek(key)
    }

    fn peek(&self, key: &str) -> Option<&str> {
        self.set.get(key).map(String::as_str).or_else(|| defaults::lookup(key))
    }

    /// Replaces the first innermost `${NAME}` again and again. As in Hadoop, an unknown name stays and ends it.
    fn substitute(&self, value: &str, asking: bool) -> String {
        let mut value = value.to_owned();
        for _ in 0..MAX_SUBSTITUTIONS {
            let found = value.match_indices("${").find_map(|(start, _)| {
                let (name, _) = value[start + 2..].split_once('}')?;
                (!name.is_empty() && !name.contains(['$', ' '])).then_some((start, name))
            });
            let Some((start, name)) = found else { break };
            let setting = if asking { self.raw(name) } else { self.peek(name) };
            let Some(replacement) = setting.map(String::from).or_else(|| outside_value(name, &self.environment)) else {
                break;
            };
            value.replace_range(start..start + name.len() + 3, &replacement);
        }
        value
    }
}

fn read_files(dir: &Path, files: &[&str]) -> Result<BTreeMap<String, String>, ConfError> {
    let (mut set, mut finals) = (BTreeMap::new(), BTreeSet::new());
    for file in files {
        for property in xml::read(&dir.join(file), 0)?.unwrap_or_default() {
            let name = if property.name == "fs.default.name" { "fs.defaultFS".into() } else { property.name };
            if let Some(value) = property.value.filter(|_| !finals.contains(&name)) {
                set.insert(name.clone(), value);
            }
            finals.extend(property.is_final.then_some(name));
        }
    }
    Ok(set)
}

/// `env.NAME`, and the Java properties that Hadoop's start scripts set.
fn outside_value(name: &str, environment: &BTreeMap<String, String>) -> Option<String> {
    let variable = |name: &str| environment.get(name).cloned();
    if let Some(name) = name.strip_prefix("env.") {
        let Some((name, fallback)) = name.split_once('-') else { return variable(name) };
        return match name.strip_suffix(':') {
            Some(name) => variable(name).filter(|value| !value.is_empty()),
            None => variable(name),
        }
        .or_else(|| Some(fallback.into()));
    }
    match name {
        "user.name" => users::current().ok().map(|user| user.name),
        "user.home" => users::current().ok().map(|user| user.home.to_string()),
        "java.io.tmpdir" => Some("/tmp".into()),
        "hadoop.home.dir" => variable("HADOOP_HOME"),
        "yarn.home.dir" => variable("HADOOP_YARN_HOME").or_else(|| variable("HADOOP_HOME")),
        "yarn.log.dir" | "hadoop.log.dir" => variable("HADOOP_LOG_DIR")
            .or_else(|| Some(variable("HADOOP_HOME")? + "/logs"))
            .or_else(|| Some("${hadoop.tmp.dir}/logs".into())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(files: &[(&str, &str)], overrides: &[&str]) -> Result<Conf, ConfError> {
        let dir = tempfile::tempdir().unwrap();
        for (name, body) in files {
            let head =
                "\u{feff}<?xml version=\"1.0\"?>\r\n<configuration xmlns:xi=\"http://www.w3.org/2001/XInclude\">";
            std::fs::write(dir.path().join(name), format!("{head}\r\n{body}\r\n</configuration>\r\n")).unwrap();
        }
        Conf::read(dir.path(), &overrides.iter().map(|text| text.parse().unwrap()).collect::<Vec<_>>())
    }

    #[test]
    fn later_files_win_unless_a_property_is_final_and_flags_win_over_both() {
        let core = r#"<property name="a" value="1"/><property name="c" value="1" final="true"/>
            <property><name> b </name><value> 1<!-- one --> </value><final>true</final></property>"#;
        let yarn = r#"<property name="a" value="2"/><property name="b" value="2"/>"#;
        let conf = site(&[("core-site.xml", core), ("yarn-site.xml", yarn)], &["c=3"]).unwrap();
        assert_eq!(["a", "b", "c"].map(|key| conf.number::<u8>(key).unwrap()), [2, 1, 3]);
    }

    #[test]
    fn includes_are_followed_and_a_broken_one_is_named() {
        let yarn = r#"<xi:include href="more.xml"/>
            <xi:include href="gone.xml"><xi:fallback><property name="b" value="2"/></xi:fallback></xi:include>"#;
        let conf = site(&[("yarn-site.xml", yarn), ("more.xml", r#"<property name="a" value="1"/>"#)], &[]).unwrap();
        assert_eq!((conf.get("a").unwrap(), conf.get("b").unwrap()), ("1".into(), "2".into()));
        for (href, why) in [("gone.xml", "no such file"), ("yarn-site.xml", "loop")] {
            let error = site(&[("yarn-site.xml", &format!(r#"<xi:include href="{href}"/>"#))], &[]).err().unwrap();
            assert!(error.to_string().contains(why), "{error}");
        }
    }

    #[test]
    fn values_name_other_settings_defaults_and_the_environment() {
        let conf = Conf::of([
            ("hadoop.tmp.dir", "/data/${disk.${which}}"),
            ("which", "a"),
            ("disk.a", "${env.WHARF_NO_SUCH_VARIABLE:-one}"),
            ("loop", "${loop}"),
            ("unknown", "${nothing}/x"),
        ]);
        assert_eq!(conf.list("yarn.nodemanager.local-dirs"), ["/data/one/nm-local-dir"]);
        assert_eq!(conf.get("loop").unwrap(), "${loop}");
        assert_eq!(conf.get("unknown").unwrap(), "${nothing}/x");
    }

    #[test]
    fn the_env_scripts_set_variables_that_settings_can_name() {
        let dir = tempfile::tempdir().unwrap();
        let script = "echo noise\r\nexport JAVA_HOME=/opt/java\r\nHADOOP_LOG_DIR=/var/log/h\r\n";
        std::fs::write(dir.path().join("hadoop-env.sh"), script).unwrap();
        let conf = Conf::read(dir.path(), &[]).unwrap();
        assert_eq!(conf.environment()["JAVA_HOME"], "/opt/java");
        assert_eq!(conf.list("yarn.nodemanager.log-dirs"), ["/var/log/h/userlogs"]);
    }

    #[test]
    fn each_resource_manager_has_an_address_or_a_host() {
        let conf = Conf::of([
            ("yarn.resourcemanager.ha.enabled", "TRUE"),
            ("yarn.resourcemanager.ha.rm-ids", "a, b"),
            ("yarn.resourcemanager.hostname.a", "one"),
            ("yarn.resourcemanager.resource-tracker.address.b", "two:9"),
        ]);
        let found: Vec<_> = conf.resource_managers(Service::Nodes).unwrap().iter().map(Address::to_string).collect();
        assert_eq!(found, ["one:8031", "two:9"]);
        let conf = Conf::of([("yarn.resourcemanager.ha.enabled", "true"), ("yarn.resourcemanager.ha.rm-ids", "b")]);
        let error = conf.resource_managers(Service::Nodes).unwrap_err();
        assert_eq!(error.to_string(), "yarn.resourcemanager.hostname.b must be set");
    }

    #[test]
    fn settings_that_nothing_asked_for_can_be_named() {
        let conf = Conf::of([("x.read", "${x.named}"), ("x.named", "1"), ("x.idle", "1"), ("y.other", "1")]);
        conf.get("x.read");
        conf.resolved();
        assert_eq!(conf.unused(&["x."]), ["x.idle"]);
    }
}
