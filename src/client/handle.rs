//! Calls on one allocation, container or application.

use std::{fmt::Display, marker::PhantomData, time::Duration};

use serde::de::DeserializeOwned;

use super::{Call, Client, Error, Logs, MergedLogs, Method};
use crate::model::{
    Allocation, AllocationState, Application, ApplicationState, Container, ContainerRequest, ContainerState, FileSpec,
    InputProgress, LocalizeRequest, LogQuery, RenewRequest, ReplaceRequest, ResizeRequest, SequenceReply,
    SequenceRequest, SignalRequest, Span, TerminalSize, Until,
};

/// How long one request of a longer wait stays open.
const LONG_POLL: Duration = Duration::from_secs(30);

/// What the daemon answers about a thing that has a lifecycle.
pub trait View: DeserializeOwned {
    /// Whether it is at `until`, or past it.
    fn has_reached(&self, until: Until) -> bool;
}

impl View for Allocation {
    fn has_reached(&self, until: Until) -> bool {
        match until {
            Until::Active => self.state != AllocationState::Queued,
            Until::Ready => {
                let ready = self.containers.iter().all(|container| container.has_reached(until));
                self.has_reached(Until::Releasing) || (self.has_reached(Until::Active) && ready)
            }
            Until::Releasing => self.state >= AllocationState::Releasing,
            Until::Finished => self.state == AllocationState::Released,
        }
    }
}

impl View for Container {
    fn has_reached(&self, until: Until) -> bool {
        match until {
            Until::Active => self.state >= ContainerState::Running,
            Until::Ready => self.ready || self.has_reached(Until::Releasing),
            Until::Releasing => self.state >= ContainerState::Stopping,
            Until::Finished => self.state == ContainerState::Finished,
        }
    }
}

impl View for Application {
    fn has_reached(&self, until: Until) -> bool {
        match until {
            Until::Active => self.counts.queued == 0,
            Until::Ready => self.ready,
            Until::Releasing => self.state != ApplicationState::Active,
            Until::Finished => matches!(self.state, ApplicationState::Idle | ApplicationState::Finished),
        }
    }
}

/// Names an [`Allocation`], a [`Container`] or an [`Application`]. Making one sends nothing.
#[derive(Clone)]
pub struct Handle<T> {
    client: Client,
    path: String,
    view: PhantomData<fn() -> T>,
}

impl Client {
    pub fn allocation(&self, id: impl Display) -> Handle<Allocation> {
        Handle::under(self, "/v1/allocations", id)
    }

    /// By id, or by name.
    pub fn application(&self, id: impl Display) -> Handle<Application> {
        Handle::under(self, "/v1/applications", id)
    }
}

impl<T: View> Handle<T> {
    fn under(client: &Client, collection: &str, id: impl Display) -> Self {
        let segment: String = url::form_urlencoded::byte_serialize(id.to_string().as_bytes()).collect();
        Self { client: client.clone(), path: format!("{collection}/{segment}"), view: PhantomData }
    }

    fn post(&self, action: &str) -> Call<'_> {
        self.client.call(Method::POST, format!("{}/{action}", self.path))
    }

    pub fn get(&self) -> Result<T, Error> {
        self.client.call(Method::GET, &self.path).fetch()
    }

    /// Its state once it reaches `until`, or when `timeout` has passed.
    pub fn poll(&self, until: Until, timeout: Duration) -> Result<T, Error> {
        self.client.call(Method::GET, &self.path).wait(until, timeout).fetch()
    }

    /// Its state once it has reached `until` or gone past it, however long that takes.
    pub fn wait(&self, until: Until) -> Result<T, Error> {
        loop {
            let view = self.poll(until, LONG_POLL)?;
            if view.has_reached(until) {
                return Ok(view);
            }
        }
    }

    /// Begins to stop or release it, with `grace` from TERM to KILL in place of its own.
    pub fn stop(&self, grace: Option<Span>) -> Result<T, Error> {
        self.client.call(Method::DELETE, &self.path).query(&[("grace", grace)]).fetch()
    }
}

/// The calls that allocations and containers have in common.
macro_rules! live_calls {
    ($view:ty) => {
        impl Handle<$view> {
            /// Stops its processes and starts them again in place.
            pub fn restart(&self) -> Result<$view, Error> {
                self.post("restart").fetch()
            }

            /// Starts its lease afresh, with a new length if one is given.
            pub fn renew(&self, lease: Option<Span>) -> Result<$view, Error> {
                self.post("renew").json(&RenewRequest { lease }).repeatable().fetch()
            }

            /// Sends a signal, by name or number.
            pub fn signal(&self, signal: impl Display) -> Result<$view, Error> {
                self.post("signal").json(&SignalRequest { signal: signal.to_string() }).fetch()
            }
        }
    };
}

live_calls!(Allocation);
live_calls!(Container);

impl Handle<Allocation> {
    pub fn container(&self, name: impl Display) -> Handle<Container> {
        Handle::under(&self.client, &format!("{}/containers", self.path), name)
    }

    /// Adds a container, and answers before it has started.
    pub fn start(&self, request: &ContainerRequest) -> Result<Container, Error> {
        self.post("containers").json(request).keyed().fetch()
    }

    /// Runs containers one after another, for the request's `timeout` at most.
    pub fn run_sequence(&self, request: &SequenceRequest) -> Result<SequenceReply, Error> {
        self.post("sequence").json(request).repeatable().lasting(request.timeout.0).fetch()
    }

    pub fn resize(&self, request: &ResizeRequest) -> Result<Allocation, Error> {
        self.client.call(Method::PATCH, &self.path).json(request).fetch()
    }

    pub fn pause(&self) -> Result<Allocation, Error> {
        self.post("pause").repeatable().fetch()
    }

    pub fn resume(&self) -> Result<Allocation, Error> {
        self.post("resume").repeatable().fetch()
    }

    /// Adds or replaces files, and answers when they are in place.
    pub fn localize(&self, files: Vec<FileSpec>) -> Result<Allocation, Error> {
        self.post("files").json(&LocalizeRequest { files }).repeatable().unhurried().fetch()
    }

    /// The output of all its containers.
    pub fn logs(&self, query: LogQuery) -> MergedLogs {
        MergedLogs::new(&self.client, format!("{}/logs", self.path), query)
    }
}

impl Handle<Container> {
    /// Restarts it with changes, which a failure rolls back until they are committed.
    pub fn replace(&self, request: &ReplaceRequest) -> Result<Container, Error> {
        self.post("replace").json(request).fetch()
    }

    pub fn commit(&self) -> Result<Container, Error> {
        self.post("commit").fetch()
    }

    pub fn rollback(&self) -> Result<Container, Error> {
        self.post("rollback").fetch()
    }

    pub fn resize_terminal(&self, size: TerminalSize) -> Result<Container, Error> {
        self.post("terminal").json(&size).repeatable().fetch()
    }

    /// Offers the bytes of standard input from `offset` on. With `end`, none follow them.
    pub fn write_input(&self, offset: u64, bytes: &[u8], end: bool) -> Result<InputProgress, Error> {
        self.post("stdin").query(&[("offset", offset)]).query(&[("end", end)]).bytes(bytes).repeatable().fetch()
    }

    /// One stream of its output, byte for byte.
    pub fn logs(&self, query: LogQuery) -> Logs {
        Logs::new(&self.client, format!("{}/logs", self.path), query)
    }

    /// Both streams of its output, with their times.
    pub fn merged_logs(&self, query: LogQuery) -> MergedLogs {
        MergedLogs::new(&self.client, format!("{}/logs", self.path), query)
    }
}

impl Handle<Application> {
    /// Runs again what failed.
    pub fn retry(&self) -> Result<Application, Error> {
        self.post("retry").keyed().fetch()
    }

    /// The output of all its containers.
    pub fn logs(&self, query: LogQuery) -> MergedLogs {
        MergedLogs::new(&self.client, format!("{}/logs", self.path), query)
    }
}
