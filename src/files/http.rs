//! `http` and `https` sources.

use std::{net::IpAddr, sync::LazyLock, time::Duration};

use serde::{Deserialize, Serialize};
use ureq::{
    Agent, Body, ResponseExt,
    config::Config,
    http::{Response, StatusCode, Uri, header},
    tls::{RootCerts, TlsConfig},
    unversioned::{
        resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver},
        transport::{DefaultConnector, NextTimeout},
    },
};

use super::{
    Cause, addresses,
    fetch::{Fetch, Fetched, Source},
};

/// How long a server may say nothing.
const SILENCE: Duration = Duration::from_secs(30);

pub struct Http(LazyLock<Agent>);

impl Http {
    pub fn new() -> Self {
        Self(LazyLock::new(|| agent(addresses::is_forbidden)))
    }
}

fn agent(forbidden: fn(IpAddr) -> bool) -> Agent {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        // A proxy would resolve names itself, out of the guard's sight.
        .proxy(None)
        .user_agent(concat!("wharf/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .timeout_connect(Some(SILENCE))
        .timeout_per_read(Some(SILENCE))
        .timeout_per_write(Some(SILENCE));
    Agent::with_parts(config.build(), DefaultConnector::default(), Guard(forbidden))
}

/// Sees the very addresses that are then dialled, for the first request and for each redirect.
#[derive(Debug)]
struct Guard(fn(IpAddr) -> bool);

impl Resolver for Guard {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let found = DefaultResolver::default().resolve(uri, config, timeout)?;
        match found.iter().map(|address| address.ip()).find(|address| self.0(*address)) {
            Some(address) => Err(ureq::Error::Other(Box::new(Cause::Forbidden(address)))),
            None => Ok(found),
        }
    }
}

impl From<ureq::Error> for Cause {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Other(other) => {
                other.downcast().map_or_else(|other| Self::Http(ureq::Error::Other(other)), |cause| *cause)
            }
            error => Self::Http(error),
        }
    }
}

/// What tells one content of a URL from another.
#[derive(PartialEq, Serialize, Deserialize)]
struct Version {
    /// Where redirects led. A validator means nothing for another resource.
    place: String,
    validator: Validator,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Validator {
    Tag(String),
    Modified { at: String, length: Option<String> },
}

impl Version {
    fn of(response: &Response<Body>) -> Option<Self> {
        let text = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        // A file sent in the second that it was modified may change again under the same date.
        let modified = text(header::LAST_MODIFIED).filter(|at| text(header::DATE).as_ref() != Some(at));
        let validator = match text(header::ETAG) {
            Some(tag) => Validator::Tag(tag),
            None => Validator::Modified { at: modified?, length: text(header::CONTENT_LENGTH) },
        };
        Some(Self { place: place(response), validator })
    }
}

/// Leaves out the query, where a signed redirect differs each time, and any password.
fn place(response: &Response<Body>) -> String {
    let uri = response.get_uri();
    format!("{}:{}{}", uri.host().unwrap_or_default(), uri.port_u16().unwrap_or_default(), uri.path())
}

impl Source for Http {
    fn fetch(&self, fetch: &mut Fetch) -> Result<Fetched, Cause> {
        let url = fetch.url.as_str();
        let known: Option<Version> = fetch.known.and_then(|version| serde_json::from_str(version).ok());
        let mut response = match &known {
            Some(Version { place: known_place, validator: Validator::Tag(tag) }) => {
                let response = self.0.get(url).header(header::IF_NONE_MATCH, tag).call()?;
                match response.status() {
                    StatusCode::NOT_MODIFIED if place(&response) == *known_place => return Ok(Fetched::Unchanged),
                    StatusCode::NOT_MODIFIED => self.0.get(url).call()?,
                    _ => response,
                }
            }
            // `If-Modified-Since` would miss a file that was put back to an older one.
            Some(_)
                if self.0.head(url).call().is_ok_and(|r| r.status() == StatusCode::OK && Version::of(&r) == known) =>
            {
                return Ok(Fetched::Unchanged);
            }
            _ => self.0.get(url).call()?,
        };
        if response.status() != StatusCode::OK {
            return Err(Cause::Status(response.status()));
        }
        let version = Version::of(&response).and_then(|version| serde_json::to_string(&version).ok());
        fetch.meter.restart(response.body().content_length())?;
        fetch.save(fetch.destination, &mut response.body_mut().as_reader())?;
        Ok(Fetched::Saved { version })
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        net::{Ipv4Addr, TcpListener},
        thread,
    };

    use super::*;

    /// A second loopback address stands in for a forbidden one.
    #[test]
    fn the_guard_sees_where_a_redirect_leads() {
        const STAND_IN: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));
        let (first, second) = (TcpListener::bind("127.0.0.1:0").unwrap(), TcpListener::bind((STAND_IN, 0)).unwrap());
        let (url, onward) = (format!("http://{}/", first.local_addr().unwrap()), second.local_addr().unwrap());
        thread::spawn(move || {
            let (mut stream, _) = first.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 302 Found\r\nLocation: http://{onward}/\r\nContent-Length: 0\r\n\r\n").unwrap();
        });
        let cause = Cause::from(agent(|address| address == STAND_IN).get(url).call().unwrap_err());
        assert!(matches!(cause, Cause::Forbidden(STAND_IN)), "{cause}");
        second.set_nonblocking(true).unwrap();
        assert!(second.accept().is_err());
    }
}
