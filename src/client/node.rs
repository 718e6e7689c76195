//! Calls on the node as a whole: new work, lists and operation.

use serde::Deserialize;

use super::{Client, Error, Method};
use crate::model::{
    ActorStatus, Allocation, AllocationPage, AllocationRequest, Application, ApplicationPage, ApplicationRequest,
    DrainRequest, FaultRequest, ListQuery, LoadHistory, Node, Queue, ShutdownRequest, SignInLink, Span,
};

impl Client {
    /// Requests an allocation, and answers once the request is on disk. The answer holds its token.
    pub fn allocate(&self, request: &AllocationRequest) -> Result<Allocation, Error> {
        self.call(Method::POST, "/v1/allocations").json(request).keyed().fetch()
    }

    /// Submits an array or a job.
    pub fn submit(&self, request: &ApplicationRequest) -> Result<Application, Error> {
        self.call(Method::POST, "/v1/applications").json(request).keyed().fetch()
    }

    /// Answers as [`submit`](Self::submit) would, but stores and runs nothing.
    pub fn check(&self, request: &ApplicationRequest) -> Result<Application, Error> {
        self.call(Method::POST, "/v1/applications?dry_run=true").json(request).repeatable().fetch()
    }

    /// One page. Pass its `next` as `after` for the one that follows.
    pub fn allocations(&self, query: &ListQuery) -> Result<AllocationPage, Error> {
        self.call(Method::GET, "/v1/allocations").query(query).fetch()
    }

    /// One page. Pass its `next` as `after` for the one that follows.
    pub fn applications(&self, query: &ListQuery) -> Result<ApplicationPage, Error> {
        self.call(Method::GET, "/v1/applications").query(query).fetch()
    }

    pub fn node(&self) -> Result<Node, Error> {
        self.call(Method::GET, "/v1/node").fetch()
    }

    /// The first `limit` requests that wait, with reasons and estimates.
    pub fn queue(&self, limit: Option<usize>) -> Result<Queue, Error> {
        self.call(Method::GET, "/v1/queue").query(&[("limit", limit)]).fetch()
    }

    /// Stops admitting work, and stops what still runs after `deadline`.
    pub fn drain(&self, deadline: Option<Span>) -> Result<Node, Error> {
        self.call(Method::POST, "/v1/drain").json(&DrainRequest { deadline }).repeatable().fetch()
    }

    pub fn undo_drain(&self) -> Result<Node, Error> {
        self.call(Method::DELETE, "/v1/drain").fetch()
    }

    /// Asks the daemon to exit, and answers before it has.
    pub fn shutdown(&self, request: &ShutdownRequest) -> Result<Node, Error> {
        self.call(Method::POST, "/v1/shutdown").json(request).fetch()
    }

    /// Replaces the bearer token for TCP, and gives the new one.
    pub fn rotate_token(&self) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Rotated {
            token: String,
        }
        Ok(self.call(Method::POST, "/v1/token").fetch::<Rotated>()?.token)
    }

    /// What was granted and used in the last hour.
    pub fn history(&self) -> Result<LoadHistory, Error> {
        self.call(Method::GET, "/v1/node/history").fetch()
    }

    /// A link that signs a browser in to the dashboard as the caller, once.
    pub fn sign_in_link(&self) -> Result<SignInLink, Error> {
        self.call(Method::POST, "/v1/ui").repeatable().fetch()
    }

    pub fn actors(&self) -> Result<Vec<ActorStatus>, Error> {
        self.call(Method::GET, "/v1/actors").fetch()
    }

    /// Injects a fault into a daemon that runs with `--faults`.
    pub fn inject(&self, fault: &FaultRequest) -> Result<(), Error> {
        self.call(Method::POST, "/v1/faults").json(fault).open().map(drop)
    }
}
