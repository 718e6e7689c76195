//! The descriptors of attached clients, held from their arrival until a keeper takes them.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    io::{self, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    rc::Rc,
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::socket::{MsgFlags, recv},
    unistd::Uid,
};
use tokio::io::Interest;

use super::{
    commands::{Command, ContainerCommand},
    container,
    launcher::Launcher,
    seats::{Seat, Seats},
};
use crate::{
    keeper::Attachment,
    model::{
        Attach, Attached, ContainerId, Outcome, Reason, Ticket,
        records::{ContainerPhase, Ending},
    },
    platform::descriptors,
};

const SWEEP: Duration = Duration::from_millis(100);
/// How long descriptors and their request wait for each other. Counted in sweeps, which a suspend halts.
const PATIENCE: u32 = 300;
const GREETING: Duration = Duration::from_secs(10);
const GREETING_BYTES: usize = 256;

#[derive(Default)]
pub struct Attachments {
    pairs: RefCell<HashMap<Ticket, Pair>>,
    sweeping: Cell<bool>,
}

#[derive(Default)]
struct Pair {
    client: Option<Client>,
    container: Option<ContainerId>,
    /// Sweeps for which one of the two has been missing.
    alone: u32,
}

struct Client {
    /// Closed once it has left, or whoever reads its output would wait for the end of it.
    streams: Option<[OwnedFd; 3]>,
    connection: UnixStream,
    terminal: bool,
    _seat: Seat,
}

impl Client {
    /// Before its command starts, a client has nothing to say but a signal, which also ends the wait.
    fn has_left(&self) -> bool {
        use std::os::fd::AsRawFd;
        recv(self.connection.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) != Err(Errno::EAGAIN)
    }

    fn dismiss(mut self, outcome: &Outcome) {
        let line = format!("{}\n", serde_json::json!(Attached::Ended(outcome.clone())));
        _ = self.connection.write_all(line.as_bytes());
    }
}

impl Attachments {
    pub fn has(&self, ticket: Ticket) -> bool {
        self.pairs.borrow().get(&ticket).and_then(|pair| pair.client.as_ref()).is_some_and(|client| !client.has_left())
    }

    /// The pair stays until the process runs, since a start that a keeper never made needs the client again.
    pub fn take(&self, ticket: Ticket) -> Option<Attachment> {
        let Client { streams, connection, terminal, .. } = self.pairs.borrow_mut().get_mut(&ticket)?.client.take()?;
        Some(Attachment { streams: streams?, connection: connection.into(), terminal })
    }

    /// Tells the client, if no keeper has it, that its container has ended.
    pub fn dismiss(&self, ticket: Ticket, outcome: &Outcome) {
        if let Some(client) = self.pairs.borrow_mut().remove(&ticket).and_then(|pair| pair.client) {
            client.dismiss(outcome);
        }
    }
}

/// A container will start with the descriptors that come under this ticket.
pub fn expect(launcher: &Rc<Launcher>, ticket: Ticket, id: ContainerId) {
    launcher.attachments.pairs.borrow_mut().entry(ticket).or_default().container.get_or_insert(id);
    keep_sweeping(launcher);
}

pub async fn serve(launcher: Rc<Launcher>, listener: tokio::net::UnixListener) {
    let seats = Seats::new(launcher.settings.max_connections, Uid::effective().as_raw());
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                if let Some(seat) = stream.peer_cred().ok().and_then(|peer| seats.take(peer.uid()).ok()) {
                    actix::spawn(tokio::time::timeout(GREETING, greet(launcher.clone(), stream, seat)));
                }
            }
            Err(error) => {
                tracing::warn!("could not accept an attached client: {error}");
                tokio::time::sleep(SWEEP).await;
            }
        }
    }
}

async fn greet(launcher: Rc<Launcher>, stream: tokio::net::UnixStream, seat: Seat) -> io::Result<()> {
    let (mut line, mut length, mut received) = ([0; GREETING_BYTES], 0, Vec::new());
    while !line[..length].contains(&b'\n') {
        match stream
            .async_io(Interest::READABLE, || descriptors::receive(&stream, &mut line[length..], &mut received))
            .await?
        {
            count if count > 0 && received.len() <= 3 => length += count,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
    let Attach { ticket, terminal } = serde_json::from_slice(&line[..length])?;
    let streams = Some(received.try_into().map_err(|_| io::ErrorKind::InvalidData)?);
    let client = Client { streams, connection: stream.into_std()?, terminal, _seat: seat };
    let mut pairs = launcher.attachments.pairs.borrow_mut();
    let pair = pairs.entry(ticket).or_default();
    (pair.client, pair.alone) = (Some(client), 0);
    if let Some(id) = &pair.container {
        container::wake(&launcher, id);
    }
    keep_sweeping(&launcher);
    Ok(())
}

fn keep_sweeping(launcher: &Rc<Launcher>) {
    if launcher.attachments.sweeping.replace(true) {
        return;
    }
    let launcher = launcher.clone();
    actix::spawn(async move {
        while launcher.attachments.sweeping.get() {
            tokio::time::sleep(SWEEP).await;
            let mut pairs = launcher.attachments.pairs.borrow_mut();
            pairs.retain(|_, pair| still_waits(&launcher, pair));
            launcher.attachments.sweeping.set(!pairs.is_empty());
        }
    });
}

fn still_waits(launcher: &Launcher, pair: &mut Pair) -> bool {
    pair.alone += u32::from(pair.client.is_none() || pair.container.is_none());
    let mut gone = pair.alone > PATIENCE;
    if let Some(client) = pair.client.as_mut().filter(|client| client.has_left()) {
        (client.streams, gone) = (None, true);
    }
    // A client that has left is kept for its request to find, which then ends at once.
    let Some(id) = pair.container.clone() else { return pair.alone <= PATIENCE };
    let record = launcher.board.read(id.allocation, |entry, _| entry.container(&id.name).cloned());
    let Ok(Some(Some(record))) = record else { return false };
    match (&record.phase, launcher.keepers.status(record.run)) {
        (ContainerPhase::Finished(outcome), _) => {
            pair.client.take().into_iter().for_each(|client| client.dismiss(outcome))
        }
        (ContainerPhase::Running { .. }, _) => {}
        (_, Some(_)) => return true,
        _ if !gone => return true,
        _ => {
            let ending = Ending::given(Reason::Stopped, "its client left before it started");
            let (node, stop) =
                (launcher.node.clone(), Command::Container(Some(id.name), ContainerCommand::Stop(ending)));
            actix::spawn(async move { node.command(id.allocation, stop).await });
            return true;
        }
    }
    false
}
