//! JSON lines and descriptors, over a Unix stream socket.

use std::{
    collections::VecDeque,
    io::{self, BufRead, ErrorKind},
    os::fd::{AsFd, OwnedFd},
};

use serde::{Serialize, de::DeserializeOwned};

use crate::platform::descriptors;

/// A buffer that has grown past this is freed when it empties.
const KEPT_BYTES: usize = 4 << 10;
const LEAST_READ_BYTES: usize = 2 << 10;

#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
    /// Up to here there is no newline that has not been taken.
    searched: usize,
    descriptors: Vec<OwnedFd>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Filled {
    /// More may be waiting.
    Full,
    Drained,
    Closed,
}

impl Inbox {
    /// Reads once.
    pub fn fill(&mut self, socket: impl AsFd) -> Filled {
        self.bytes.drain(..self.taken);
        (self.searched, self.taken) = (self.searched - self.taken, 0);
        let held = self.bytes.len();
        let room = held.clamp(LEAST_READ_BYTES, 256 << 10);
        self.bytes.resize(held + room, 0);
        let received = descriptors::receive(socket, &mut self.bytes[held..], &mut self.descriptors);
        self.bytes.truncate(held + received.as_ref().map_or(0, |&count| count));
        match received {
            Ok(0) => Filled::Closed,
            Ok(count) if count == room => Filled::Full,
            Ok(_) => Filled::Drained,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Filled::Drained,
            Err(_) => Filled::Closed,
        }
    }

    /// The next whole message. One that can't be read is skipped.
    pub fn take<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            self.searched += (&self.bytes[self.searched..]).skip_until(b'\n').unwrap_or(0);
            let line = &self.bytes[self.taken..self.searched];
            if !line.ends_with(b"\n") {
                if line.is_empty() && self.bytes.capacity() > KEPT_BYTES {
                    (self.bytes, self.taken, self.searched) = (Vec::new(), 0, 0);
                }
                return None;
            }
            self.taken = self.searched;
            if let Ok(message) = serde_json::from_slice(line) {
                return Some(message);
            }
        }
    }

    /// Descriptors arrive in order, and never later than the message that they belong to.
    pub fn take_descriptors<const N: usize>(&mut self) -> Option<[OwnedFd; N]> {
        (self.descriptors.len() >= N).then(|| self.descriptors.drain(..N).collect::<Vec<_>>().try_into().ok())?
    }

    pub fn unread_bytes(&self) -> usize {
        self.bytes.len() - self.taken
    }
}

#[derive(Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
    /// Each set with the place of its message in `bytes`.
    enclosures: VecDeque<(usize, Vec<OwnedFd>)>,
}

impl Outbox {
    pub fn push(&mut self, message: &impl Serialize) {
        serde_json::to_writer(&mut self.bytes, message).expect("every message has a JSON form");
        self.bytes.push(b'\n');
    }

    /// For the next message.
    pub fn enclose(&mut self, descriptors: impl IntoIterator<Item = OwnedFd>) {
        self.enclosures.push_back((self.bytes.len(), descriptors.into_iter().collect()));
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Sends what the socket takes. After an error, nothing is left to send.
    pub fn flush(&mut self, socket: impl AsFd) -> io::Result<()> {
        while self.sent < self.bytes.len() {
            // One set at a time, or the zygote would hold thousands of links, and each keeper have to close them.
            let enclosed: Vec<_> = self.enclosures.iter().take(1).flat_map(|(_, set)| set).map(AsFd::as_fd).collect();
            let end = self.enclosures.get(1).map_or(self.bytes.len(), |(place, _)| *place);
            match descriptors::send(&socket, &self.bytes[self.sent..end], &enclosed) {
                Ok(count) => {
                    self.sent += count;
                    self.enclosures.pop_front();
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => {
                    *self = Self::default();
                    return Err(error);
                }
            }
        }
        self.sent = 0;
        self.bytes.clear();
        if self.bytes.capacity() > KEPT_BYTES {
            self.bytes = Vec::new();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::net::UnixStream};

    use super::*;

    #[test]
    fn messages_of_any_size_arrive_in_order_and_never_before_their_descriptors() {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<_> = (0..300).map(|_| "x\n".repeat(random.usize(..4) << random.u32(..13))).collect();
        let (mut outbox, mut inbox) = (Outbox::default(), Inbox::default());
        for message in &sent {
            outbox.push(&["a message of an unknown kind"]);
            outbox.enclose([File::open("/dev/null").unwrap().into()]);
            outbox.push(message);
        }
        let mut received = Vec::new();
        while received.len() < sent.len() {
            outbox.flush(&near).unwrap();
            assert_ne!(inbox.fill(&far), Filled::Closed);
            while let Some(message) = inbox.take::<String>() {
                assert!(inbox.take_descriptors::<1>().is_some());
                assert!(inbox.descriptors.len() <= 1, "descriptors run far ahead of their messages");
                received.push(message);
            }
        }
        assert_eq!(received, sent);
    }
}
