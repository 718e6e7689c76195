//! Who is at the other end of a connection, and how many connections each may hold.

use std::{any::Any, collections::HashMap, net::Shutdown, sync::Arc};

use actix_web::dev::Extensions;
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::UnixStream;

use super::access::Account;
use crate::{
    model::{Code, ErrorBody, Refusal, Settings},
    platform::descriptors,
};

/// The socket and TCP each get this part of the limit on open files. The rest is for the store, logs and keepers.
const FILE_SHARE: u64 = 3;

/// The most connections that one listener holds.
pub fn limit(settings: &Settings) -> usize {
    let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    settings.max_connections.min((files / FILE_SHARE) as usize).max(1)
}

/// A caller on the socket.
#[derive(Clone, Copy)]
pub struct Peer {
    pub account: Account,
    pub pid: u32,
}

/// Marks a connection that has been told to try again.
pub struct TurnedAway;

/// The socket's connections. A user may take half of what the others leave, so some are always left for the next.
pub struct Seats {
    most: usize,
    admin: u32,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    total: usize,
    by_uid: HashMap<u32, usize>,
}

/// Lives as long as its connection.
struct Seat(Arc<Seats>, u32);

impl Seats {
    pub fn new(most: usize, admin: u32) -> Arc<Self> {
        Arc::new(Self { most, admin, taken: Mutex::default() })
    }

    /// Refuses with the number that the user holds.
    fn take(self: &Arc<Self>, uid: u32) -> Result<Seat, usize> {
        let mut taken = self.taken.lock();
        let (held, free) = (taken.by_uid.get(&uid).copied().unwrap_or(0), self.most - taken.total);
        let must_leave = if uid == self.admin { 0 } else { held + 1 };
        if free <= must_leave {
            return Err(held);
        }
        taken.total += 1;
        taken.by_uid.insert(uid, held + 1);
        Ok(Seat(self.clone(), uid))
    }

    pub fn admit(self: &Arc<Self>, connection: &dyn Any, data: &mut Extensions) {
        let Some(stream) = connection.downcast_ref::<UnixStream>() else { return };
        let Ok(peer) = stream.peer_cred() else { return };
        match self.take(peer.uid()) {
            Ok(seat) => {
                data.insert(seat);
                data.insert(Peer { account: (peer.uid(), peer.gid()), pid: peer.pid().unwrap_or(0) as u32 });
            }
            Err(held) => {
                let why = format!(
                    "uid {} has {held} connections open, which is its share of {} (max_connections)",
                    peer.uid(),
                    self.most
                );
                data.insert(TurnedAway);
                turn_away(stream, Refusal::new(Code::Retry, why));
            }
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.0.taken.lock();
        taken.total -= 1;
        if let Some(held) = taken.by_uid.remove(&self.1).filter(|held| *held > 1) {
            taken.by_uid.insert(self.1, held - 1);
        }
    }
}

/// Answers before the request has come, since a connection that never sends one must not linger.
/// One that has come is not carried out, because of the mark [`TurnedAway`].
fn turn_away(stream: &UnixStream, error: Refusal) {
    let body = serde_json::to_string(&ErrorBody { error }).expect("a refusal is plain data");
    let head =
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\ncontent-type: application/json";
    _ = descriptors::send(stream, format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes(), &[]);
    _ = SockRef::from(stream).shutdown(Shutdown::Both);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_users_leave_room_for_the_next_and_for_the_administrator() {
        let seats = Seats::new(64, 0);
        let grab = |uid| std::iter::from_fn(|| seats.take(uid).ok()).collect::<Vec<_>>();
        let crowd: Vec<_> = (1..100).map(grab).collect();
        assert_eq!(crowd.iter().take(3).map(Vec::len).collect::<Vec<_>>(), [32, 16, 8]);
        assert_eq!(grab(0).len(), 1);
        drop(crowd);
        assert_eq!(grab(0).len(), 64);
    }
}
