//! Who is at the other end of a connection, and how many connections each may hold.

use std::{any::Any, net::Shutdown, sync::Arc};

use actix_web::dev::Extensions;
use nix::sys::resource::{Resource, getrlimit};
use socket2::SockRef;
use tokio::net::UnixStream;

use super::access::Account;
use crate::{
    actors::Seats,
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

pub fn admit(seats: &Arc<Seats>, connection: &dyn Any, data: &mut Extensions) {
    let Some(stream) = connection.downcast_ref::<UnixStream>() else { return };
    let Ok(peer) = stream.peer_cred() else { return };
    match seats.take(peer.uid()) {
        Ok(seat) => {
            data.insert(seat);
            data.insert(Peer { account: (peer.uid(), peer.gid()), pid: peer.pid().unwrap_or(0) as u32 });
        }
        Err(held) => {
            let why = format!(
                "uid {} has {held} connections open, which is its share of {} (max_connections)",
                peer.uid(),
                seats.most
            );
            data.insert(TurnedAway);
            turn_away(stream, Refusal::new(Code::Retry, why));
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
