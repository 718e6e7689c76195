//! HTTP agents over a Unix socket, and over TCP with or without TLS.

use std::{
    fs,
    io::{self, ErrorKind, Read},
    net::{SocketAddr, TcpStream},
    os::{fd::AsFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};
use socket2::TcpKeepalive;
use ureq::{
    Agent,
    config::{Config, ConfigBuilder},
    http::Uri,
    tls::{PemItem, RootCerts, TlsConfig, parse_pem},
    typestate::AgentScope,
    unversioned::{
        resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver},
        transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, RustlsConnector, Transport},
    },
};

use super::Error;
use crate::platform::descriptors;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A followed log may rightly be silent for ever, so only probes can tell that its connection has broken.
const PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);
/// Less than the daemon keeps an idle connection, so that a request never meets its close.
const IDLE_AGE: Duration = Duration::from_secs(2);
/// The buffers are zeroed, so a short-lived client pays a page fault for each 4 KiB.
const SOCKET_BUFFER_BYTES: usize = 16 << 10;

fn config() -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_age(IDLE_AGE)
        .user_agent(concat!("wharf/", env!("CARGO_PKG_VERSION")))
}

pub fn unix(socket: PathBuf) -> Agent {
    Agent::with_parts(config().build(), SocketConnector(socket), NoResolver)
}

pub fn tcp(ca_file: Option<&Path>) -> Result<Agent, Error> {
    let roots = match ca_file {
        Some(path) => certificates(path).map_err(|source| Error::Certificates { path: path.into(), source })?,
        None => RootCerts::PlatformVerifier,
    };
    let tls = TlsConfig::builder().root_certs(roots).build();
    let config = config().tls_config(tls).timeout_connect(Some(CONNECT_TIMEOUT)).build();
    Ok(Agent::with_parts(config, ProbingConnector.chain(RustlsConnector::default()), DefaultResolver::default()))
}

fn certificates(path: &Path) -> io::Result<RootCerts> {
    let mut found = Vec::new();
    for item in parse_pem(&fs::read(path)?) {
        if let PemItem::Certificate(certificate) = item.map_err(ureq::Error::into_io)? {
            found.push(certificate);
        }
    }
    if found.is_empty() {
        return Err(io::Error::other("it holds none in PEM form"));
    }
    Ok(RootCerts::new_with_certs(&found))
}

#[derive(Debug)]
struct NoResolver;

impl Resolver for NoResolver {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        Ok(self.empty())
    }
}

#[derive(Debug)]
struct SocketConnector(PathBuf);

impl Connector for SocketConnector {
    type Out = Socket;

    fn connect(&self, _: &ConnectionDetails, _: Option<()>) -> Result<Option<Socket>, ureq::Error> {
        Ok(Some(Socket::new(UnixStream::connect(&self.0)?.into())?))
    }
}

/// The library's own TCP connector can't turn probes on.
#[derive(Debug)]
struct ProbingConnector;

impl Connector for ProbingConnector {
    type Out = Socket;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Socket>, ureq::Error> {
        match connect(&details.addrs) {
            Ok(stream) => Ok(Some(Socket::new(stream)?)),
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(ureq::Error::Timeout(ureq::Timeout::Connect)),
            Err(error) => Err(error.into()),
        }
    }
}

/// To the first address that answers.
fn connect(addresses: &[SocketAddr]) -> io::Result<socket2::Socket> {
    let reach = |address| TcpStream::connect_timeout(address, CONNECT_TIMEOUT / addresses.len() as u32);
    let none = Err(ErrorKind::HostUnreachable.into());
    let stream =
        socket2::Socket::from(addresses.iter().fold(none, |found, address| found.or_else(|_| reach(address)))?);
    stream.set_tcp_nodelay(true)?;
    stream.set_tcp_keepalive(&PROBES)?;
    Ok(stream)
}

#[derive(Debug)]
struct Socket {
    stream: socket2::Socket,
    buffers: LazyBuffers,
    /// A head and a small body leave together, so that the daemon wakes once for them.
    unsent: Vec<u8>,
}

/// Waits until the stream is ready for `flags`, or has failed.
fn ready(stream: &socket2::Socket, flags: PollFlags, timeout: NextTimeout) -> Result<(), ureq::Error> {
    let limit = timeout.not_zero().map(|limit| PollTimeout::try_from(*limit).unwrap_or(PollTimeout::MAX));
    loop {
        match poll(&mut [PollFd::new(stream.as_fd(), flags)], limit.unwrap_or(PollTimeout::NONE)) {
            Ok(0) => return Err(ureq::Error::Timeout(timeout.reason)),
            Ok(_) => return Ok(()),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(io::Error::from(errno).into()),
        }
    }
}

impl Socket {
    fn new(stream: socket2::Socket) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, unsent: Vec::new(), buffers: LazyBuffers::new(SOCKET_BUFFER_BYTES, SOCKET_BUFFER_BYTES) })
    }

    fn flush(&mut self, timeout: NextTimeout) -> Result<(), ureq::Error> {
        let mut rest = &self.unsent[..];
        while !rest.is_empty() {
            match descriptors::send(&self.stream, rest, &[]) {
                Ok(sent) => rest = &rest[sent..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    ready(&self.stream, PollFlags::POLLOUT, timeout.for_write())?;
                }
                // The daemon may have refused a large body without reading it. Its answer says so.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                Err(error) => return Err(error.into()),
            }
        }
        self.unsent.clear();
        Ok(())
    }
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.unsent.extend(&self.buffers.output()[..amount]);
        if self.unsent.len() >= SOCKET_BUFFER_BYTES { self.flush(timeout) } else { Ok(()) }
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.flush(timeout)?;
        ready(&self.stream, PollFlags::POLLIN, timeout.for_read())?;
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn an_address_that_refuses_is_passed_over_and_the_connection_is_probed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (open, closed) = (listener.local_addr().unwrap(), "127.0.0.1:0".parse().unwrap());
        assert_eq!(connect(&[closed]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert!(connect(&[closed, open]).unwrap().keepalive().unwrap());
    }
}
