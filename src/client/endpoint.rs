//! Where a daemon is, and how one is found.

use std::{env, fmt, fs, os::unix::net::UnixStream, path::PathBuf};

use nix::unistd::Uid;
use url::{Host, Url};

use super::Error;
use crate::model::Layout;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Endpoint {
    /// The Unix socket in a state directory.
    Local(Layout),
    /// `origin` is `http://HOST:PORT` or `https://HOST:PORT`.
    Remote { origin: String, loopback: bool },
}

impl Endpoint {
    /// With no scheme it is plain HTTP on loopback and TLS beyond, as the daemon requires.
    pub(super) fn remote(host: &str) -> Result<Self, Error> {
        let refuse = || Error::Host(host.into());
        let (scheme, rest) = host.trim().split_once("://").unwrap_or(("", host.trim()));
        let parse = |scheme: &str| Url::parse(&format!("{scheme}://{rest}")).map_err(|_| refuse());
        let loopback = match parse("http")?.host().ok_or_else(refuse)? {
            Host::Domain(name) => name == "localhost",
            Host::Ipv4(address) => address.is_loopback(),
            Host::Ipv6(address) => address.is_loopback(),
        };
        let url = parse(match scheme {
            "" if loopback => "http",
            "" => "https",
            given => given,
        })?;
        if rest.starts_with('/') || url.path() != "/" || !matches!(url.scheme(), "http" | "https") {
            return Err(refuse());
        }
        Ok(Self::Remote { origin: url.origin().ascii_serialization(), loopback })
    }

    /// Whether the caller's paths and environment mean the same to the daemon.
    pub fn is_this_machine(&self) -> bool {
        matches!(self, Self::Local(_) | Self::Remote { loopback: true, .. })
    }

    pub(super) fn origin(&self) -> &str {
        match self {
            Self::Local(_) => "http://localhost",
            Self::Remote { origin, .. } => origin,
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Local(layout) => layout.socket().display().fmt(f),
            Self::Remote { origin, .. } => origin.fmt(f),
        }
    }
}

/// The daemon that the environment points to. The first of these that applies wins.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Found {
    /// `WHARF_HOST`.
    Host(String),
    /// `WHARF_STATE_DIR`.
    Named(PathBuf),
    /// The state directory of the system's daemon, which is running.
    System(PathBuf),
    /// The state directory of the caller's own daemon, running or not. Root's is the system's.
    Own(PathBuf),
}

impl Found {
    pub fn from_env() -> Result<Self, Error> {
        if let Some(host) = path_variable("WHARF_HOST") {
            return Ok(Self::Host(host.display().to_string()));
        }
        if let Some(state_dir) = path_variable("WHARF_STATE_DIR") {
            return Ok(Self::Named(state_dir));
        }
        if !Uid::effective().is_root() {
            let system = Layout(Home::system().configured_state_dir());
            if UnixStream::connect(system.socket()).is_ok() {
                return Ok(Self::System(system.0));
            }
        }
        Ok(Self::Own(Home::own()?.configured_state_dir()))
    }
}

/// The standard places of one daemon.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Home {
    pub config_file: PathBuf,
    /// Used unless a setting names another.
    pub state_dir: PathBuf,
}

impl Home {
    pub fn system() -> Self {
        Self { config_file: "/etc/wharf/config.toml".into(), state_dir: "/var/lib/wharf".into() }
    }

    /// The system's for root, and the XDG base directories for anyone else.
    pub fn own() -> Result<Self, Error> {
        if Uid::effective().is_root() {
            return Ok(Self::system());
        }
        let base = |variable, under_home| {
            let named = path_variable(variable).filter(|path| path.is_absolute());
            named.or_else(|| Some(env::home_dir()?.join(under_home))).ok_or(Error::NoHome)
        };
        Ok(Self {
            config_file: base("XDG_CONFIG_HOME", ".config")?.join("wharf/config.toml"),
            state_dir: base("XDG_STATE_HOME", ".local/state")?.join("wharf"),
        })
    }

    /// A fault in the file is left for the daemon to report.
    fn configured_state_dir(self) -> PathBuf {
        let table = fs::read_to_string(&self.config_file).ok().and_then(|text| text.parse::<toml::Table>().ok());
        let named = table.iter().flatten().find(|(key, _)| key.eq_ignore_ascii_case("state_dir"));
        match named.and_then(|(_, value)| value.as_str()) {
            Some(state_dir) => self.config_file.with_file_name("").join(state_dir),
            None => self.state_dir,
        }
    }
}

/// An empty variable counts as unset.
pub(super) fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_host_gets_tls_unless_it_is_loopback() {
        for (host, origin, loopback) in [
            ("127.0.0.1:7842", "http://127.0.0.1:7842", true),
            ("LocalHost:80", "http://localhost", true),
            ("[::1]:1", "http://[::1]:1", true),
            ("node.example:80", "https://node.example:80", false),
            (" HTTPS://localhost:7842/ ", "https://localhost:7842", true),
        ] {
            assert_eq!(Endpoint::remote(host).unwrap(), Endpoint::Remote { origin: origin.into(), loopback });
        }
    }

    #[test]
    fn what_is_not_a_host_is_refused() {
        for host in ["", "ftp://localhost", "localhost:port", "http://localhost/v1", "/tmp", "unix:///tmp"] {
            assert!(matches!(Endpoint::remote(host), Err(Error::Host(_))), "{host}");
        }
    }
}
