//! A line in the daemon's log for each change that YARN asks for. It never holds a launch context or a token.

use std::fmt::Display;

use crate::yarn::{ids::ContainerId, proto::NodeTokenIdentifier, rpc::Exception};

/// One call on the container port, which may name several containers.
#[derive(Clone, Copy)]
pub struct Audit<'a> {
    pub caller: &'a NodeTokenIdentifier,
    pub method: &'a str,
}

impl Audit<'_> {
    /// Writes how it went for one container, and passes that on.
    pub fn about<T>(self, id: ContainerId, result: Result<T, Exception>) -> Result<T, Exception> {
        self.write(id, result.as_ref().err());
        result
    }

    /// For a call that fails as a whole, before any of its containers is known.
    pub fn refused(self, why: &Exception) {
        self.write("-", Some(why));
    }

    fn write(self, target: impl Display, failure: Option<&Exception>) {
        let Self { caller: NodeTokenIdentifier { user, attempt, .. }, method } = self;
        let result = failure.and_then(|failure| failure.class.rsplit(['.', '$']).next()).unwrap_or("ok");
        // As `str`, the name is quoted and escaped.
        tracing::info!(user = user.as_str(), %attempt, via = %"yarn", %method, %target, %result, "audit");
    }
}

/// For what the reply to a heartbeat asks of a container or an application.
pub fn order(method: &str, target: impl Display) {
    tracing::info!(via = %"resourcemanager", %method, %target, "audit");
}
