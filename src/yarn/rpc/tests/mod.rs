//! The server, with real tokens, against `hadoop-native`'s client and against raw sockets.

mod fuzz;

use std::{net::SocketAddr, sync::Arc};

use bytes::Bytes;
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::*;
use crate::yarn::{
    conf::{Address, Conf},
    ids::NodeId,
    proto::{Grant, MasterKey, NodeTokenIdentifier, TextEntry, Token},
    tokens::{Algorithm, Keys, Verifier, check_use},
};

const MAX_FRAME: usize = 1 << 20;
const MANAGER: i64 = 7;

/// Answers `echo` with the request and its caller's name.
struct Echo {
    keys: Keys,
    node: NodeId,
}

fn key(id: i32) -> MasterKey {
    MasterKey { id, secret: id.to_be_bytes().repeat(2) }
}

fn signed(identifier: &impl Message, key_id: i32) -> Token {
    let identifier = identifier.encode_to_vec();
    Token { password: Algorithm::Sha1.sign(&key(key_id).secret, &identifier), identifier, ..Token::default() }
}

impl Echo {
    fn new() -> Self {
        let mut keys = Keys::default();
        keys.nodes.roll(Some(key(-1)));
        keys.containers.roll(Some(key(10)));
        Self { keys, node: NodeId { host: "here".into(), port: 1 } }
    }

    fn verifier(&self) -> Verifier<'_> {
        Verifier { keys: &self.keys, node: &self.node, algorithm: Algorithm::Sha1 }
    }

    fn caller(&self) -> NodeTokenIdentifier {
        let attempt = "appattempt_5_0001_000001".parse().unwrap();
        NodeTokenIdentifier { attempt, node: self.node.clone(), user: "ann".into(), key_id: -1 }
    }

    fn grant(&self) -> Grant {
        let id = "container_5_0001_01_000002".parse().unwrap();
        let node = self.node.to_string();
        Grant { id, node, key_id: 10, expires_ms: 1_000, resource_manager: MANAGER, ..Grant::default() }
    }

    async fn listen() -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::task::spawn_local(serve(listener, Arc::new(Self::new()), MAX_FRAME));
        address
    }
}

impl Passwords for Echo {
    type Caller = NodeTokenIdentifier;

    fn password(&self, identifier: &[u8]) -> Result<(Self::Caller, Vec<u8>), Exception> {
        self.verifier().node_token(identifier)
    }
}

impl Protocol for Echo {
    const NAME: &'static str = "Echo";

    async fn call(self: Arc<Self>, caller: Self::Caller, method: &str, request: Bytes) -> Result<Vec<u8>, Exception> {
        match method {
            "echo" => {
                let request = TextEntry::decode_length_delimited(request)?;
                Ok(TextEntry { key: caller.user, ..request }.encode_length_delimited_to_vec())
            }
            _ => Err(Exception::new(Exception::NO_SUCH_METHOD, method)),
        }
    }
}

fn client(addresses: &[SocketAddr], token: Option<Token>) -> Client {
    let addresses = addresses.iter().map(|each| Address { host: each.ip().to_string(), port: each.port() });
    Client::new(&Conf::default(), Echo::NAME, addresses.collect(), token)
}

fn genuine() -> Token {
    signed(&Echo::new().caller(), -1)
}

async fn echo(client: &Client, bytes: usize) -> Result<TextEntry, RpcError> {
    client.call("echo", &TextEntry { key: String::new(), value: "x".repeat(bytes) }).await
}

#[actix_web::test]
async fn a_holder_of_a_token_is_served_and_a_failed_call_keeps_the_connection() {
    let client = client(&[Echo::listen().await], Some(genuine()));
    let error = client.call::<TextEntry>("other", &TextEntry::default()).await.unwrap_err();
    assert!(error.to_string().starts_with(Exception::NO_SUCH_METHOD), "{error:?}");
    let reply = echo(&client, 100_000).await.unwrap();
    assert_eq!((reply.key.as_str(), reply.value.len()), ("ann", 100_000));
}

#[actix_web::test]
async fn the_client_moves_on_from_an_address_that_does_not_answer() {
    let dead = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let dead_address = dead.local_addr().unwrap();
    tokio::task::spawn_local(async move { while dead.accept().await.is_ok() {} });
    assert!(matches!(echo(&client(&[dead_address], Some(genuine())), 1).await, Err(RpcError::Unreachable { .. })));
    assert_eq!(echo(&client(&[dead_address, Echo::listen().await], Some(genuine())), 1).await.unwrap().value, "x");
}

#[actix_web::test]
async fn a_forged_token_or_one_for_another_node_is_refused() {
    let (address, caller) = (Echo::listen().await, Echo::new().caller());
    let elsewhere = NodeTokenIdentifier { node: NodeId { host: "there".into(), port: 1 }, ..caller.clone() };
    for (token, why) in [
        (signed(&caller, 3), "password is wrong"),
        (signed(&NodeTokenIdentifier { key_id: 3, ..caller.clone() }, 3), "a key that this node does not have"),
        (signed(&elsewhere, -1), "there:1"),
    ] {
        let error = echo(&client(&[address], Some(token)), 1).await.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
}

#[actix_web::test]
async fn bad_openings_are_told_why_and_silent_clients_hold_nobody_up() {
    let address = Echo::listen().await;
    let _silent = TcpStream::connect(address).await.unwrap();
    for (opening, why) in [
        (&b"hrpc\x09\x00\x00"[..], "hold a token"),
        (b"GET / H", "version 9"),
        (b"hrpc\x09\x00\xdf\x00\x01\x00\x00", "over the limit of 16384"),
    ] {
        let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), Vec::new());
        stream.write_all(opening).await.unwrap();
        stream.read_to_end(&mut answer).await.unwrap();
        assert!(String::from_utf8_lossy(&answer).contains(why), "{why}");
    }
    let client = client(&[address], Some(genuine()));
    assert!(echo(&client, MAX_FRAME).await.is_err());
    assert!(echo(&client, MAX_FRAME - 1_000).await.is_ok());
}

#[test]
fn a_grant_serves_only_its_application_before_it_expires_under_the_same_resource_manager() {
    let node = Echo::new();
    let (caller, grant) = (node.caller(), node.verifier().container_token(&signed(&node.grant(), 10)).unwrap());
    check_use(&grant, &caller, 1_000, MANAGER).unwrap();
    assert!(check_use(&grant, &caller, 1_001, MANAGER).unwrap_err().message.contains("expired"));
    assert_eq!(check_use(&grant, &caller, 0, MANAGER + 1).unwrap_err().class, Exception::INVALID_CONTAINER);
    let stranger = NodeTokenIdentifier { attempt: "appattempt_5_0002_000001".parse().unwrap(), ..caller };
    assert!(check_use(&grant, &stranger, 0, MANAGER).unwrap_err().message.contains("may not reach"));
    let elsewhere = signed(&Grant { node: "here:2".into(), ..grant }, 10);
    assert_eq!(node.verifier().container_token(&elsewhere).unwrap_err().class, Exception::INVALID_TOKEN);
}

#[test]
fn a_key_outlasts_one_roll_and_any_number_for_an_attempt_that_started_a_container() {
    let mut node = Echo::new();
    let (starter, grant) = (node.caller(), signed(&node.grant(), 10));
    let idler = NodeTokenIdentifier { attempt: "appattempt_5_0002_000001".parse().unwrap(), ..node.caller() };
    node.keys.retain_for(&starter).unwrap();
    let mut valid_after_roll = |id| {
        assert!(node.keys.nodes.roll(Some(key(id))) && node.keys.containers.roll(Some(key(id))));
        assert!(!node.keys.nodes.roll(Some(key(id))) && !node.keys.nodes.roll(None));
        let valid = |caller: &NodeTokenIdentifier| node.password(&caller.encode_to_vec()).is_ok();
        (valid(&starter), valid(&idler), node.verifier().container_token(&grant).is_ok())
    };
    assert_eq!(valid_after_roll(20), (true, true, true));
    assert_eq!(valid_after_roll(21), (true, false, false));
    node.keys.forget(starter.attempt.application);
    assert!(node.password(&starter.encode_to_vec()).is_err());
}
