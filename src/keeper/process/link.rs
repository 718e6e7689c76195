//! A keeper's connection to the daemon, and its check that there still is one.

use std::{
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket},
};

use crate::{
    keeper::{
        channel::{Filled, Inbox, Outbox},
        home::{Home, is_own_user},
        protocol::{Call, Fault, Report},
    },
    model::Moment,
};

const LEAST_INTERVAL: Duration = Duration::from_millis(25);
const MOST_INTERVAL: Duration = Duration::from_secs(30);
/// The wait before dialling again, when the daemon's backlog is full.
const REDIAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Link {
    socket: Option<UnixStream>,
    pub inbox: Inbox,
    outbox: Outbox,
    dial_at: Option<Moment>,
    pub watch: Watch,
}

/// Counts checks that went unanswered, not time. However long the keeper is kept from running, as
/// by a suspend, that costs one check.
#[derive(Default)]
pub struct Watch {
    grace: Duration,
    due: Option<Moment>,
    /// Including the latest, whose answer may be on its way.
    unanswered: u32,
    /// The daemon asked that its absence be tolerated.
    pub held: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    Absent(Duration),
}

impl Watch {
    pub fn set_grace(&mut self, grace: Duration) {
        if grace != self.grace {
            (self.grace, self.due) = (grace, None);
        }
    }

    pub fn heard(&mut self) {
        self.unanswered = 0;
    }

    /// Some if a check is due.
    fn tick(&mut self, now: Moment, needed: bool) -> Option<Verdict> {
        let interval = (self.grace / 4).clamp(LEAST_INTERVAL, MOST_INTERVAL);
        self.due = needed.then(|| self.due.unwrap_or(now + interval));
        self.due.filter(|&due| due <= now)?;
        self.due = Some(now + interval);
        let silence = interval.saturating_mul(self.unanswered);
        self.unanswered = if self.held { 0 } else { self.unanswered.saturating_add(1) };
        Some(if !self.held && silence >= self.grace.max(interval) {
            Verdict::Absent(self.grace)
        } else {
            Verdict::Wait
        })
    }
}

impl Link {
    pub fn connect(&mut self, socket: UnixStream) {
        (self.socket, self.dial_at, self.watch.held) = (Some(socket), None, false);
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(AsFd::as_fd)
    }

    pub fn receive(&mut self) -> Filled {
        self.socket.as_ref().map_or(Filled::Closed, |socket| self.inbox.fill(socket))
    }

    pub fn disconnect(&mut self) {
        (self.socket, self.inbox, self.outbox) = Default::default();
    }

    /// Whether the daemon that sent what we are reading is still there at this instant.
    pub fn is_open(&self) -> bool {
        // A hang-up is reported unasked, even with orders still unread.
        self.socket().is_some_and(|fd| poll(&mut [PollFd::new(fd, PollFlags::empty())], PollTimeout::ZERO) == Ok(0))
    }

    /// With no daemon it is dropped: the next one is told all in `Hello`.
    pub fn send(&mut self, report: &Report) {
        if self.socket.is_some() {
            self.outbox.push(report);
        }
    }

    pub fn reply(&mut self, call: Call, result: Result<u64, Fault>) {
        self.send(&Report::Reply { call, result });
    }

    /// A failure is left for `receive` to find, after any orders that are still unread.
    pub fn flush(&mut self) {
        if let Some(socket) = &self.socket {
            _ = self.outbox.flush(socket);
        }
    }

    pub fn is_behind(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// It takes effect once any old connection is found closed.
    pub fn nudge(&mut self) {
        self.dial_at = Some(Moment::default());
    }

    pub fn next_timer(&self) -> Option<Moment> {
        self.dial_at.filter(|_| self.socket.is_none()).into_iter().chain(self.watch.due).min()
    }

    /// Makes a check if one is due.
    pub fn check(&mut self, now: Moment, needed: bool) -> Option<Verdict> {
        let verdict = self.watch.tick(now, needed)?;
        if self.socket.is_none() {
            self.nudge();
        } else if !self.is_behind() {
            self.send(&Report::Check);
        }
        Some(verdict)
    }

    /// Dials, if that is due.
    pub fn dial(&mut self, now: Moment, home: &Home) -> Option<UnixStream> {
        self.dial_at.take_if(|due| self.socket.is_none() && *due <= now)?;
        let dialled = home.with_socket(|path| {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
            connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
            io::Result::Ok(UnixStream::from(socket))
        });
        if dialled.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.dial_at = Some(now + REDIAL);
        }
        dialled.ok().filter(is_own_user)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(40);

    /// The second at which a keeper gives up, if it runs at each of `seconds` and hears nothing.
    fn gives_up(held: bool, seconds: impl IntoIterator<Item = u64>) -> Option<u64> {
        let mut watch = Watch { grace: GRACE, held, ..Watch::default() };
        seconds.into_iter().find(|second| watch.tick(Moment(second * 1_000_000), true) == Some(Verdict::Absent(GRACE)))
    }

    #[test]
    fn the_grace_runs_from_the_first_unanswered_check() {
        assert_eq!(gives_up(false, 0..1_000), Some(50));
    }

    #[test]
    fn a_suspend_of_any_length_costs_one_check() {
        assert_eq!(gives_up(false, (0..5).chain(9_000..10_000)), Some(9_040));
    }

    #[test]
    fn a_hold_never_runs_out() {
        assert_eq!(gives_up(true, 0..1_000), None);
    }
}
