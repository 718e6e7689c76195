//! The TCP port and its TLS.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    time::Duration,
};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem, pem::PemObject},
};
use socket2::{SockRef, TcpKeepalive};

use crate::model::Settings;

/// The quiet after which a peer is probed, so that a wait does not outlive a machine that has vanished.
const PROBE_AFTER: Duration = Duration::from_secs(60);
/// A peer that answers no probe, or reads nothing of a reply, for this long is dropped.
const STALL_TIME: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum TcpError {
    #[error("{0} is beyond loopback, so it needs TLS: set tls_certificate and tls_key")]
    NeedsTls(SocketAddr),
    #[error("TLS needs both tls_certificate and tls_key, and only one is set")]
    HalfSet,
    #[error("could not read {setting} from {} as PEM: {source}", path.display())]
    Pem { setting: &'static str, path: PathBuf, source: pem::Error },
    #[error("tls_certificate and tls_key can't be used together: {0}")]
    Pair(#[from] rustls::Error),
    #[error("could not listen on {0}: {1}")]
    Listen(SocketAddr, #[source] io::Error),
}

pub struct Tcp {
    pub(super) listener: TcpListener,
    pub(super) address: SocketAddr,
    pub(super) tls: Option<ServerConfig>,
}

impl Tcp {
    /// Binds the configured address, if there is one.
    pub fn open(settings: &Settings) -> Result<Option<Self>, TcpError> {
        let Some(wanted) = settings.listen else { return Ok(None) };
        let tls = match (&settings.tls_certificate, &settings.tls_key) {
            (Some(certificate), Some(key)) => Some(tls(certificate, key)?),
            (None, None) if wanted.ip().to_canonical().is_loopback() => None,
            (None, None) => return Err(TcpError::NeedsTls(wanted)),
            _ => return Err(TcpError::HalfSet),
        };
        let bound = bind(wanted).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) = bound.map_err(|error| TcpError::Listen(wanted, error))?;
        Ok(Some(Self { listener, address, tls }))
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }
}

/// Connections inherit the listener's options.
pub(super) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    let socket = SockRef::from(&listener);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_AFTER))?;
    socket.set_tcp_user_timeout(Some(STALL_TIME))?;
    Ok(listener)
}

fn tls(certificate: &Path, key: &Path) -> Result<ServerConfig, TcpError> {
    let unreadable = |setting, path: &Path, source| TcpError::Pem { setting, path: path.into(), source };
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) })
        .map_err(|error| unreadable("tls_certificate", certificate, error))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable("tls_key", key, error))?;
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is the provider that the client uses")]
    let builder = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    Ok(builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?)
}
