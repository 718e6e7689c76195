//! Calls on a service that one of several addresses offers.

use std::{io, sync::Arc, time::Duration};

use hadoop_native::{
    HadoopError,
    config::Configuration,
    rpc::{RpcConnection, RpcConnectionSettings},
    security::user,
};
use prost::Message;
use tokio::{runtime::Handle, sync::Mutex, time::timeout};

use crate::yarn::{
    conf::{Address, Conf},
    proto::Token,
};

/// What a server says when it is up but another should be asked.
const NOT_SERVING: [&str; 2] = ["StandbyException", "RetriableException"];

#[derive(Debug, thiserror::Error)]
pub enum RpcError {
    /// The call may or may not have taken effect.
    #[error("can't reach {address}: {source}")]
    Unreachable { address: Address, source: HadoopError },
    /// `message` is the exception's own, without its stack trace.
    #[error("{class}: {message}")]
    Remote { class: String, message: String },
    #[error("the reply to {method} can't be read: {source}")]
    Malformed { method: &'static str, source: prost::DecodeError },
}

impl RpcError {
    /// Whether a restart or a failover of the server would explain it.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable { .. })
    }

    /// Whether the server threw this class, named without its package.
    pub fn is(&self, name: &str) -> bool {
        matches!(self, Self::Remote { class, .. } if class.rsplit(['.', '$']).next() == Some(name))
    }
}

#[derive(Default)]
struct Link {
    /// Counts failovers. The address in use is this one, modulo their number.
    turn: usize,
    connection: Option<Arc<RpcConnection<()>>>,
    token: Option<Token>,
}

pub struct Client {
    protocol: &'static str,
    addresses: Vec<Address>,
    settings: Vec<(String, String)>,
    patience: Duration,
    link: Mutex<Link>,
}

impl Client {
    /// Connects at the first call. With a token it authenticates by DIGEST-MD5.
    pub fn new(conf: &Conf, protocol: &'static str, addresses: Vec<Address>, token: Option<Token>) -> Self {
        assert!(!addresses.is_empty(), "a service has an address");
        let wanted = |key: &str| key.starts_with("ipc.client.") || key == "hadoop.rpc.protection";
        let settings = conf.resolved().into_iter().filter(|(key, _)| wanted(key)).collect();
        Self { protocol, addresses, settings, patience: Duration::MAX, link: Link { token, ..Link::default() }.into() }
    }

    /// Gives each address this long at most, whatever Hadoop's settings allow.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Takes effect at the next connection.
    pub async fn set_token(&self, token: Token) {
        self.link.lock().await.token = Some(token);
    }

    /// Tries each address once, beginning with the one that last answered. Since a call that was cut off is sent
    /// again, it must be one that can be repeated.
    pub async fn call<R: Message + Default>(
        &self,
        method: &'static str,
        request: &impl Message,
    ) -> Result<R, RpcError> {
        let request = request.encode_length_delimited_to_vec();
        let mut tries = self.addresses.len();
        loop {
            let (turn, connection) = self.connection().await;
            let reply = match connection {
                Ok(connection) => {
                    self.in_time(async { connection.call(method, &request).await.map_err(|error| error.into_error()) })
                        .await
                }
                Err(error) => Err(error),
            };
            let source = match reply {
                Ok(body) => {
                    return R::decode_length_delimited(body).map_err(|source| RpcError::Malformed { method, source });
                }
                Err(HadoopError::RPCError(class, text) | HadoopError::FatalRPCError(class, text))
                    if !NOT_SERVING.iter().any(|name| class.ends_with(name)) =>
                {
                    let message = text.split("\n\tat ").next().unwrap_or_default().trim().into();
                    return Err(RpcError::Remote { class, message });
                }
                Err(source) => source,
            };
            let mut link = self.link.lock().await;
            if link.turn == turn {
                (link.turn, link.connection) = (turn + 1, None);
            }
            tries -= 1;
            if tries == 0 {
                return Err(RpcError::Unreachable { address: self.address(turn).clone(), source });
            }
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T, HadoopError>>) -> Result<T, HadoopError> {
        timeout(self.patience, work).await.map_err(io::Error::from)?
    }

    fn address(&self, turn: usize) -> &Address {
        &self.addresses[turn % self.addresses.len()]
    }

    async fn connection(&self) -> (usize, Result<Arc<RpcConnection<()>>, HadoopError>) {
        let mut link = self.link.lock().await;
        let connection = match link.connection.clone().filter(|connection| connection.is_alive()) {
            Some(open) => Ok(open),
            None => self.in_time(self.connect(self.address(link.turn), link.token.clone())).await.map(Arc::new),
        };
        link.connection = connection.as_ref().ok().cloned();
        (link.turn, connection)
    }

    async fn connect(&self, address: &Address, token: Option<Token>) -> Result<RpcConnection<()>, HadoopError> {
        // Naming a directory with no files in it keeps the library from reading the site files its own way.
        let settings = Configuration::new(Some("/dev/null".into()), Some(self.settings.iter().cloned().collect()))?;
        let address = address.to_string();
        let options = RpcConnectionSettings {
            protocol: self.protocol,
            token_kind: "",
            token_service: &address,
            effective_user: None,
            auth: None,
            token_service_aliases: &[],
            token: token.map(|token| user::Token::new(token.identifier, token.password, token.kind, token.service)),
            server_principal: None,
        };
        RpcConnection::connect(&address, options, None, &settings, &Handle::current()).await
    }
}
