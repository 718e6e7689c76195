//! Hadoop's RPC: a client with failover, and a server that admits only holders of a token.

mod client;
mod digest;
mod server;
mod session;
#[cfg(test)]
mod tests;

pub use client::{Client, RpcError};
pub use server::{Protocol, serve};
pub use session::{Call, Passwords, Session, Step};

/// A Java exception. Hadoop's clients load the class by its name, and decide by it whether to try again.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Exception {
    pub class: &'static str,
    pub message: String,
}

impl Exception {
    pub const ACCESS: &str = "org.apache.hadoop.security.AccessControlException";
    pub const INVALID_TOKEN: &str = "org.apache.hadoop.security.token.SecretManager$InvalidToken";
    pub const SASL: &str = "javax.security.sasl.SaslException";
    pub const RPC: &str = "org.apache.hadoop.ipc.RpcServerException";
    pub const NO_SUCH_METHOD: &str = "org.apache.hadoop.ipc.RpcNoSuchMethodException";
    pub const NO_SUCH_PROTOCOL: &str = "org.apache.hadoop.ipc.RpcNoSuchProtocolException";
    pub const YARN: &str = "org.apache.hadoop.yarn.exceptions.YarnException";
    pub const NOT_READY: &str = "org.apache.hadoop.yarn.exceptions.NMNotYetReadyException";
    pub const INVALID_CONTAINER: &str = "org.apache.hadoop.yarn.exceptions.InvalidContainerException";
    pub const INVALID_SERVICE: &str = "org.apache.hadoop.yarn.exceptions.InvalidAuxServiceException";

    pub fn new(class: &'static str, message: impl ToString) -> Self {
        Self { class, message: message.to_string() }
    }

    pub fn yarn(message: impl ToString) -> Self {
        Self::new(Self::YARN, message)
    }
}

impl From<prost::DecodeError> for Exception {
    fn from(error: prost::DecodeError) -> Self {
        Self::new(Self::RPC, error)
    }
}
