//! Refuses a configuration that asks for more protection than Wharf gives.

use crate::{
    model::User,
    platform::users,
    yarn::conf::{Conf, ConfError},
};

use super::NodeError;

const EXECUTOR: &str = "yarn.nodemanager.container-executor.class";
const LIMIT_USERS: &str = "yarn.nodemanager.linux-container-executor.nonsecure-mode.limit-users";
const LOCAL_USER: &str = "yarn.nodemanager.linux-container-executor.nonsecure-mode.local-user";

/// A setting, the values that Wharf can serve besides its being unset, and what it lacks for any other.
type Supported = [(&'static str, &'static [&'static str], &'static str)];

const ON_THE_WIRE: &Supported = &[
    ("hadoop.security.authentication", &["simple"], "Kerberos"),
    ("hadoop.security.sasl.mechanism", &["DIGEST-MD5"], "SASL mechanisms other than DIGEST-MD5"),
    ("hadoop.security.saslproperties.resolver.class", &[], "RPC protection that depends on the client"),
    ("yarn.resourcemanager.application-https.policy", &["NONE", "LENIENT"], "certificates for masters"),
];
const ON_A_NODE: &Supported = &[
    ("yarn.nodemanager.runtime.linux.type", &["default"], "Docker or runC runtimes"),
    ("yarn.nodemanager.runtime.linux.sandbox-mode", &["disabled"], "the Java sandbox"),
    ("yarn.nodemanager.amrmproxy.enabled", &["false"], "the AMRMProxy"),
    ("yarn.nodemanager.distributed-scheduling.enabled", &["false"], "distributed scheduling"),
    ("yarn.nodemanager.node-labels.provider", &["config"], "labels from a script or a class"),
    ("yarn.nodemanager.node-attributes.provider", &["config"], "attributes from a script or a class"),
];

fn require(conf: &Conf, supported: &Supported) -> Result<(), ConfError> {
    for (key, values, lacking) in supported {
        if conf.get(key).is_some_and(|value| !values.iter().any(|good| good.eq_ignore_ascii_case(&value))) {
            return Err(conf.refuse(key, format!("Wharf does not support {lacking}")));
        }
    }
    Ok(())
}

/// The part that binds clients and masters too.
pub fn check_wire_protection(conf: &Conf) -> Result<(), ConfError> {
    require(conf, ON_THE_WIRE)?;
    let protection = "hadoop.rpc.protection";
    if !conf.list(protection).iter().any(|level| level.eq_ignore_ascii_case("authentication")) {
        return Err(conf.refuse(protection, "Wharf does not support RPC integrity or privacy"));
    }
    Ok(())
}

pub fn check(conf: &Conf) -> Result<(), ConfError> {
    check_wire_protection(conf)?;
    require(conf, ON_A_NODE)?;
    if conf.flag("hadoop.security.authorization")? {
        let policy = conf.policy()?;
        for prefix in ["security.containermanagement.protocol.", "security.service.authorization.default."] {
            let narrows = |(rule, value): &(String, String)| rule.ends_with(".blocked") || value != "*";
            if let Some((rule, _)) = policy.under(prefix).into_iter().find(narrows) {
                return Err(policy.refuse(&format!("{prefix}{rule}"), "Wharf does not support service-level ACLs"));
            }
        }
    }
    Ok(())
}

/// The account that YARN's work runs as: never root, and never the daemon's if the configuration wants another.
pub fn account(conf: &Conf, named: Option<&str>, daemon: User) -> Result<User, NodeError> {
    let switches = match conf.get(EXECUTOR) {
        Some(class) if class.ends_with(".LinuxContainerExecutor") => true,
        Some(class) if !class.ends_with(".DefaultContainerExecutor") => {
            return Err(conf.refuse(EXECUTOR, "Wharf can't load a Java class").into());
        }
        _ => false,
    };
    if switches && !conf.flag(LIMIT_USERS)? {
        return Err(conf.refuse(LIMIT_USERS, "Wharf runs all of YARN's work as one account").into());
    }
    let name = match named {
        Some(name) => name.to_owned(),
        None if switches || daemon.uid == 0 => conf.text(LOCAL_USER)?,
        None => return Ok(daemon),
    };
    let refuse = |why: String| NodeError::Account { name: name.clone(), why };
    match users::by_name(&name).map_err(|error| refuse(error.to_string()))? {
        None => Err(refuse("there is no such account".into())),
        Some(user) if user.uid == 0 => Err(refuse("whoever reaches the cluster would be root here".into())),
        Some(user) if daemon.uid == 0 || daemon.uid == user.uid => Ok(user),
        Some(_) if named.is_some() => Err(refuse("only a daemon run as root can switch to it".into())),
        Some(_) => Err(refuse(format!("{EXECUTOR} asks for it, and only a daemon run as root can switch to it"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protection_that_is_not_given_stops_the_start_and_names_its_setting() {
        for (key, value) in [
            ("hadoop.security.authentication", "Kerberos"),
            ("hadoop.rpc.protection", "privacy,integrity"),
            ("yarn.nodemanager.runtime.linux.type", "docker"),
        ] {
            assert!(check(&Conf::of([(key, value)])).unwrap_err().to_string().starts_with(key));
        }
        check(&Conf::of([("hadoop.rpc.protection", "privacy, Authentication")])).unwrap();
    }

    #[test]
    fn a_service_acl_is_refused_only_when_it_is_in_force_and_shuts_someone_out() {
        let dir = tempfile::tempdir().unwrap();
        let check_with = |acl: &str, enabled: &str| {
            let property = format!(r#"<property name="security.containermanagement.protocol.acl" value="{acl}"/>"#);
            std::fs::write(dir.path().join("hadoop-policy.xml"), format!("<configuration>{property}</configuration>"))
                .unwrap();
            check(
                &Conf::read(dir.path(), &[format!("hadoop.security.authorization={enabled}").parse().unwrap()])
                    .unwrap(),
            )
        };
        assert!(check_with("*", "true").is_ok() && check_with("ann", "false").is_ok());
        assert!(check_with("ann", "true").unwrap_err().to_string().contains("containermanagement"));
    }

    #[test]
    fn work_never_runs_as_root_nor_as_the_daemon_when_another_account_is_asked_for() {
        let daemon = |uid| User { name: "daemon".into(), uid, gid: uid, groups: Vec::new(), home: "/".into() };
        let (plain, switching) = (Conf::default(), Conf::of([(EXECUTOR, "x.LinuxContainerExecutor")]));
        assert_eq!(account(&plain, None, daemon(0)).unwrap().name, "nobody");
        assert_eq!(account(&plain, None, daemon(4_321)).unwrap().uid, 4_321);
        assert!(account(&plain, Some("root"), daemon(0)).is_err());
        assert!(account(&plain, Some("nobody"), daemon(4_321)).is_err());
        assert!(account(&switching, None, daemon(4_321)).unwrap_err().to_string().contains(EXECUTOR));
    }
}
