//! The connection of an attached client.

use std::{
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use crate::{
    keeper::channel::{Filled, Inbox, Outbox},
    model::{Attached, Control, Moment, Outcome, RunId},
};

/// How long a client's last message waits for the daemon to free the run's capacity.
const SETTLE: Duration = Duration::from_secs(1);
/// A client that sends a longer line is dropped.
const LINE_BYTES: usize = 4 << 10;

pub struct Client {
    socket: UnixStream,
    inbox: Inbox,
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Client {
    pub fn new(connection: OwnedFd) -> Self {
        let socket = UnixStream::from(connection);
        _ = socket.set_nonblocking(true);
        Self { socket, inbox: Inbox::default() }
    }

    /// None once it has gone.
    pub fn hear(&mut self) -> Option<Vec<Control>> {
        let open = self.inbox.fill(&self.socket) != Filled::Closed;
        while self.inbox.take_descriptors::<1>().is_some() {}
        let controls = std::iter::from_fn(|| self.inbox.take()).collect();
        (open && self.inbox.unread_bytes() <= LINE_BYTES).then_some(controls)
    }

    pub fn say_started(&self) {
        self.say(&Attached::Started);
    }

    /// Its two short messages always fit the socket's buffer.
    fn say(&self, message: &Attached) {
        let mut outbox = Outbox::default();
        outbox.push(message);
        _ = outbox.flush(&self.socket);
    }
}

/// An outcome that a client is yet to hear.
pub struct Farewell {
    pub run: RunId,
    pub due: Moment,
    client: Client,
    message: Attached,
}

impl Farewell {
    pub fn new(run: RunId, client: Client, outcome: Outcome, now: Moment) -> Self {
        Self { run, due: now + SETTLE, client, message: Attached::Ended(outcome) }
    }

    /// Gives `ready` back.
    pub fn say_if(&self, ready: bool) -> bool {
        if ready {
            self.client.say(&self.message);
        }
        ready
    }
}
