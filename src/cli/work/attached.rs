//! Staying with a command on this machine. Its keeper gets our own descriptors, so nothing is
//! copied, and once it has started the daemon may come and go. One thread does it all.

use std::{
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::{Signal, raise},
};
use serde::Serialize;

use super::{
    pty::Pty,
    run::{Ending, Launch, forwarded},
};
use crate::{
    cli::{
        Result, connect,
        error::Context,
        wait::{FIRST_LOOK, LATER_LOOKS, Reasons},
    },
    client::{self, Call, Client},
    model::{Attach, Attached, Control, Layout, Name, Outcome, Ticket, Until},
    platform::{descriptors, interrupts::Interrupts},
};

/// Signals wait while a request is out, so a hung daemon must not hold one for long.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub fn attend(client: &Client, layout: &Layout, mut launch: Launch, tty: bool) -> Result<Ending> {
    let mut ticket = [0; 16];
    getrandom::fill(&mut ticket).map_err(|error| io::Error::other(error.to_string())).to("make a ticket")?;
    let attach = Attach { ticket: Ticket(u128::from_ne_bytes(ticket)), terminal: tty };
    launch.container().attach = Some(attach.ticket);
    if let Launch::Alone(request) = &mut launch {
        // The connection itself shows that the client lives.
        request.lease = None;
    }
    // This module does its own waiting, so that it can take signals meanwhile.
    let hasty = client.clone().with_patience(Duration::ZERO).with_timeout(REQUEST_TIMEOUT);
    let mut session = Session {
        client: &hasty,
        layout,
        call: launch.call(&hasty),
        launch: &launch,
        attach,
        signals: Interrupts::hold(forwarded().chain([Signal::SIGTSTP])).to("catch signals")?,
        pty: tty.then(Pty::open).transpose()?,
        link: None,
        created: None,
        started: false,
        interrupted: false,
        reasons: Reasons::default(),
        away_since: None,
    };
    session.link = Some(session.dial()?);
    let ending = session.run(client)?;
    session.pty.as_mut().map(Pty::drain).transpose()?;
    Ok(ending)
}

/// The connection on `attach.sock`.
struct Link {
    stream: UnixStream,
    unread: Vec<u8>,
}

impl Link {
    fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        // A Unix socket takes a write this small whole.
        descriptors::send(&self.stream, &line, descriptors).map(drop)
    }

    /// The messages that have come, or `None` once it has closed.
    fn receive(&mut self) -> Result<Option<Vec<Attached>>, client::Error> {
        let mut buffer = [0; 1_024];
        let Ok(amount @ 1..) = self.stream.read(&mut buffer) else { return Ok(None) };
        self.unread.extend(&buffer[..amount]);
        let whole = self.unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let messages: Result<_, _> = serde_json::Deserializer::from_slice(&self.unread[..whole]).into_iter().collect();
        self.unread.drain(..whole);
        Ok(Some(messages?))
    }
}

struct Session<'a> {
    client: &'a Client,
    layout: &'a Layout,
    launch: &'a Launch,
    call: Call<'a>,
    attach: Attach,
    signals: Interrupts,
    pty: Option<Pty>,
    link: Option<Link>,
    /// The allocation's id and the container's name, once the daemon has answered.
    created: Option<(String, Name)>,
    started: bool,
    interrupted: bool,
    reasons: Reasons,
    away_since: Option<Instant>,
}

impl Session<'_> {
    fn run(&mut self, patient: &Client) -> Result<Ending> {
        let mut due = Instant::now();
        loop {
            if !self.started && Instant::now() >= due {
                let pause = if self.created.is_none() { FIRST_LOOK } else { LATER_LOOKS };
                due = match self.advance() {
                    Ok(Some(outcome)) => return Ok(self.finished(outcome)),
                    Ok(None) => {
                        self.away_since = None;
                        Instant::now() + pause
                    }
                    Err(error) => self.bear(error)?,
                };
            }
            let [link, signal, typed, shown] = self.ready((!self.started).then_some(due)).to("wait for the command")?;
            if let Some(pty) = &mut self.pty {
                pty.pump(typed, shown)?;
            }
            if let Some(open) = self.link.as_mut().filter(|_| link) {
                let Some(messages) = open.receive()? else {
                    if self.started {
                        return self.ask_for_outcome(patient);
                    }
                    (self.link, due) = (None, Instant::now() + RETRY_PAUSE);
                    continue;
                };
                for message in messages {
                    match message {
                        Attached::Started => self.begin()?,
                        Attached::Ended(outcome) => return Ok(self.finished(outcome)),
                    }
                }
            } else if signal && let Some(ending) = self.take_signal()? {
                return Ok(ending);
            }
        }
    }

    /// Connects, and hands over the descriptors that the command is to have.
    fn dial(&self) -> Result<Link, client::Error> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let slave = self.pty.as_ref().and_then(Pty::slave);
        let standard = slave.map_or([stdin.as_fd(), stdout.as_fd(), stderr.as_fd()], |slave| [slave; 3]);
        let link = UnixStream::connect(self.layout.attach_socket()).map(|stream| Link { stream, unread: Vec::new() });
        link.and_then(|link| link.send(&self.attach, &standard).map(|()| link))
            .map_err(|source| client::Error::Unreachable { endpoint: self.client.endpoint().to_string(), source })
    }

    /// The next step towards a start. Gives the outcome if there will be none.
    fn advance(&mut self) -> Result<Option<Outcome>, client::Error> {
        if self.link.is_none() {
            self.link = Some(self.dial()?);
        }
        let Some((id, name)) = &self.created else {
            self.created = Some(self.launch.send(&self.call)?);
            return Ok(None);
        };
        let allocation = self.client.allocation(id);
        let container = allocation.container(name).get()?;
        match self.launch {
            Launch::Alone(_) => self.reasons.tell(&allocation.get()?),
            Launch::Inside(..) => self.reasons.tell(&container),
        }
        Ok(container.outcome)
    }

    /// When to try again after `error`, unless it is final.
    fn bear(&mut self, error: client::Error) -> Result<Instant> {
        let lasted = self.away_since.get_or_insert_with(Instant::now).elapsed();
        if !error.is_transient() || lasted > connect::long_patience() {
            return Err(error.into());
        }
        if lasted > Duration::from_secs(1) {
            connect::note_outage();
        }
        Ok(Instant::now() + RETRY_PAUSE)
    }

    /// Waits for the link, a signal, typed input or the terminal, and says which are ready.
    fn ready(&self, until: Option<Instant>) -> io::Result<[bool; 4]> {
        let stdin = io::stdin();
        let pty = self.pty.as_ref().filter(|_| self.started);
        let wanted = [
            self.link.as_ref().map(|link| PollFd::new(link.stream.as_fd(), PollFlags::POLLIN)),
            Some(PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)),
            pty.filter(|pty| pty.wants_input()).map(|_| PollFd::new(stdin.as_fd(), PollFlags::POLLIN)),
            pty.and_then(Pty::interest),
        ];
        let present = wanted.each_ref().map(Option::is_some);
        let mut polled: Vec<PollFd> = wanted.into_iter().flatten().collect();
        let left = until.map(|until| until.saturating_duration_since(Instant::now()).as_millis() as u16 + 1);
        match poll(&mut polled, PollTimeout::from(left)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut results = polled.iter().map(|each| each.any().unwrap_or(true));
        Ok(present.map(|present| present && results.next() == Some(true)))
    }

    fn begin(&mut self) -> Result {
        self.started = true;
        self.pty.as_mut().map_or(Ok(()), Pty::begin)
    }

    fn take_signal(&mut self) -> Result<Option<Ending>> {
        let signal = self.signals.take().to("read a signal")?.signal;
        match (signal, &self.pty) {
            (Signal::SIGWINCH, Some(pty)) => pty.fit()?,
            (Signal::SIGTSTP, _) => {
                // The command's process group is orphaned, so the kernel would discard a SIGTSTP.
                self.forward(Signal::SIGSTOP);
                raise(Signal::SIGSTOP).to("suspend")?;
                self.forward(Signal::SIGCONT);
            }
            (Signal::SIGWINCH, None) => self.forward(signal),
            _ if self.started => {
                self.interrupted |= signal == Signal::SIGINT;
                self.forward(signal);
            }
            _ => return Ok(Some(Ending::Cancelled(signal))),
        }
        Ok(None)
    }

    fn forward(&self, signal: Signal) {
        if let Some(link) = self.link.as_ref().filter(|_| self.started) {
            // If the keeper has gone, the next read says so.
            link.send(&Control::Signal(signal as i32), &[]).ok();
        }
    }

    fn finished(&self, outcome: Outcome) -> Ending {
        Ending::Finished { outcome, interrupted: self.interrupted }
    }

    /// The keeper went without a word, so only the daemon knows how it ended.
    fn ask_for_outcome(&mut self, patient: &Client) -> Result<Ending> {
        self.pty.take().as_mut().map(Pty::drain).transpose()?;
        self.signals.release().to("stop catching signals")?;
        let (id, name) = loop {
            match self.created.take().map_or_else(|| self.launch.send(&self.call), Ok) {
                Ok(created) => break created,
                Err(error) => std::thread::sleep(self.bear(error)?.saturating_duration_since(Instant::now())),
            }
        };
        let container = patient.allocation(id).container(name).wait(Until::Finished)?;
        Ok(self.finished(super::remote::outcome_of(container)))
    }
}
