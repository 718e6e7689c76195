//! Accepts connections and moves their frames.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp::OwnedWriteHalf},
    sync::{Mutex, Semaphore},
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::codec::LengthDelimitedCodec;

use super::{Exception, Passwords, Session, Step};

const MAX_CONNECTIONS: usize = 4_096;
/// Calls of one connection that run at once. Hadoop's client sends all its threads' calls down one.
const MAX_CALLS: usize = 256;
/// What a client may send, and how long it may take, before it has shown a token.
const MAX_HANDSHAKE_FRAME: usize = 16 << 10;
const HANDSHAKE_TIME: Duration = Duration::from_secs(20);
/// How long a client with a token may stay silent, or leave a reply unread. Hadoop's pings every minute.
const IDLE_TIME: Duration = Duration::from_secs(300);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub trait Protocol: Passwords + 'static {
    const NAME: &'static str;

    /// Both the request and the reply have their length before them.
    fn call(
        self: Arc<Self>,
        caller: Self::Caller,
        method: &str,
        request: Bytes,
    ) -> impl Future<Output = Result<Vec<u8>, Exception>>;
}

/// Serves for ever, in local tasks. A frame longer than `max_frame` ends its connection.
pub async fn serve<P: Protocol>(listener: TcpListener, protocol: Arc<P>, max_frame: usize) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let conversation = converse(stream, protocol.clone(), max_frame);
                tokio::task::spawn_local(async move {
                    match conversation.await {
                        Ok(None) => {}
                        Ok(Some(why)) => tracing::warn!(%peer, "refused a YARN client: {why}"),
                        Err(error) => tracing::debug!(%peer, "lost a YARN client: {error}"),
                    }
                    drop(place);
                });
            }
            Err(error) => {
                tracing::warn!("can't accept a YARN client: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Returns why the client was refused, if it was.
async fn converse<P: Protocol>(stream: TcpStream, protocol: Arc<P>, max_frame: usize) -> io::Result<Option<Exception>> {
    stream.set_nodelay(true)?;
    let handshake_end = Instant::now() + HANDSHAKE_TIME;
    let (mut reader, writer) = stream.into_split();
    let (writer, calls) = (Arc::new(Mutex::new(writer)), Arc::new(Semaphore::new(MAX_CALLS)));
    let mut preamble = [0; 7];
    timeout_at(handshake_end, reader.read_exact(&mut preamble)).await??;
    let mut frames = LengthDelimitedCodec::builder().max_frame_length(MAX_HANDSHAKE_FRAME).new_read(reader);
    let (mut session, mut step) = (Session::default(), Session::greet(preamble));
    loop {
        match step {
            Step::Nothing => {}
            Step::Send(frame) => send(&writer, &frame).await?,
            Step::Close(frame, why) => return send(&writer, &frame).await.map(|()| Some(why)),
            Step::Call(caller, call) => {
                let place = calls.clone().acquire_owned().await;
                let (protocol, writer) = (protocol.clone(), writer.clone());
                // A task of its own, so that a client that leaves can't stop a call halfway.
                tokio::task::spawn_local(async move {
                    let result = if call.protocol == P::NAME {
                        protocol.call(caller, &call.method, call.body.clone()).await
                    } else {
                        Err(Exception::new(Exception::NO_SUCH_PROTOCOL, format!("this port serves only {}", P::NAME)))
                    };
                    // The reading side notices a broken connection too, and ends it.
                    let _ = send(&writer, &call.answer(result)).await;
                    drop(place);
                });
            }
        }
        let mut deadline = handshake_end;
        if session.is_authenticated() {
            frames.decoder_mut().set_max_frame_length(max_frame);
            deadline = Instant::now() + IDLE_TIME;
        }
        step = match timeout_at(deadline, frames.next()).await? {
            Some(Ok(frame)) => session.receive(frame.freeze(), &*protocol),
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                let limit = frames.decoder().max_frame_length();
                Session::refuse(Exception::new(Exception::RPC, format!("a frame is over the limit of {limit} bytes")))
            }
            Some(Err(error)) => return Err(error),
            None => return Ok(None),
        };
    }
}

async fn send(writer: &Mutex<OwnedWriteHalf>, frame: &[u8]) -> io::Result<()> {
    timeout(IDLE_TIME, async {
        let mut writer = writer.lock().await;
        writer.write_all(frame).await
    })
    .await?
}
