//! HTTP agents over a Unix socket, and over TCP with or without TLS.

use std::{
    fs,
    io::{self, ErrorKind, Read},
    os::{fd::AsFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};
use ureq::{
    Agent,
    config::{Config, ConfigBuilder},
    http::Uri,
    tls::{PemItem, RootCerts, TlsConfig, parse_pem},
    typestate::AgentScope,
    unversioned::{
        resolver::{ResolvedSocketAddrs, Resolver},
        transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport},
    },
};

use super::Error;
use crate::platform::descriptors;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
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
    Ok(config().tls_config(tls).timeout_connect(Some(CONNECT_TIMEOUT)).build().into())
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
        let stream = UnixStream::connect(&self.0)?;
        stream.set_nonblocking(true)?;
        Ok(Some(Socket {
            stream,
            unsent: Vec::new(),
            buffers: LazyBuffers::new(SOCKET_BUFFER_BYTES, SOCKET_BUFFER_BYTES),
        }))
    }
}

#[derive(Debug)]
struct Socket {
    stream: UnixStream,
    buffers: LazyBuffers,
    /// A head and a small body leave together, so that the daemon wakes once for them.
    unsent: Vec<u8>,
}

/// Waits until the stream is ready for `flags`, or has failed.
fn ready(stream: &UnixStream, flags: PollFlags, timeout: NextTimeout) -> Result<(), ureq::Error> {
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
