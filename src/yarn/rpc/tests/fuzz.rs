//! Mutates good conversations, tokens and requests. `FUZZ_CASES` and `FUZZ_SEED` make a longer or another run.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use fastrand::Rng;
use hadoop_native::proto::common::{
    RequestHeaderProto, RpcRequestHeaderProto, RpcResponseHeaderProto, RpcSaslProto, rpc_sasl_proto::SaslState,
};
use md5::{Digest, Md5};
use prost::Message;

use super::{Echo, MANAGER, genuine, signed};
use crate::yarn::{
    proto::{
        ContainerIds, HeartbeatReply, LaunchContext, NamedResource, NodeTokenIdentifier, ReinitializeRequest,
        RetryContext, StartRequest, StartRequests, TextEntry, Token, UpdateRequest,
    },
    rpc::{Session, Step},
    tokens::check_use,
};

/// Runs `case` on each seed, and names the one that fails.
fn fuzz(case: impl Fn(&mut Rng) + std::panic::RefUnwindSafe) {
    let number = |name, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = number("FUZZ_SEED", 0);
    for seed in first..first + number("FUZZ_CASES", 2_000) {
        let outcome = std::panic::catch_unwind(|| case(&mut Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "run it again with FUZZ_SEED={seed} FUZZ_CASES=1");
    }
}

fn mutate(random: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    const AWKWARD: [&[u8]; 7] =
        [b"\0", b"\x80", b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", b",", b"\"", b"=", b"\x0b"];
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + random.usize(1..9));
        match random.u8(..6) {
            0 if start < end => bytes[start] ^= 1 << random.u8(..8),
            1 => bytes[start..end].fill_with(|| random.u8(..)),
            2 => drop(bytes.drain(start..end)),
            3 => bytes.truncate(start),
            4 => drop(bytes.splice(start..start, bytes[start..end].repeat(random.usize(1..200)))),
            _ => drop(bytes.splice(start..start, AWKWARD[random.usize(..AWKWARD.len())].iter().copied())),
        }
    }
    bytes
}

fn request(call_id: i32, message: &impl Message) -> Vec<u8> {
    let header = RpcRequestHeaderProto { call_id, rpc_kind: Some(2), ..Default::default() };
    [header.encode_length_delimited_to_vec(), message.encode_length_delimited_to_vec()].concat()
}

fn sasl(state: SaslState, token: Option<Vec<u8>>) -> Vec<u8> {
    request(-33, &RpcSaslProto { state: state.into(), token, ..Default::default() })
}

fn call() -> Vec<u8> {
    request(0, &RequestHeaderProto { method_name: "echo".into(), ..Default::default() })
}

/// A new session that has been challenged, and the answer that the holder of `token` would give.
fn challenged(node: &Echo, token: &Token) -> (Session<NodeTokenIdentifier>, Vec<u8>) {
    let mut session = Session::default();
    let Step::Send(frame) = session.receive(sasl(SaslState::Negotiate, None).into(), node) else { panic!() };
    let mut frame = Bytes::from(frame).slice(4..);
    RpcResponseHeaderProto::decode_length_delimited(&mut frame).unwrap();
    let offer = RpcSaslProto::decode_length_delimited(frame).unwrap();
    let nonce = str::from_utf8(offer.auths[0].challenge()).unwrap().split('"').nth(3).unwrap();
    let [user, password] = [&token.identifier, &token.password].map(|bytes| BASE64_STANDARD.encode(bytes));
    let a1 = [&Md5::digest(format!("{user}:default:{password}"))[..], format!(":{nonce}:c").as_bytes()].concat();
    let (a1, a2) = (hex::encode(Md5::digest(a1)), hex::encode(Md5::digest("AUTHENTICATE:/default")));
    let digest = hex::encode(Md5::digest(format!("{a1}:{nonce}:00000001:c:auth:{a2}")));
    let fixed = r#"realm="default",nc=00000001,cnonce="c",digest-uri="/default",qop=auth"#;
    (session, format!(r#"username="{user}",nonce="{nonce}",{fixed},response={digest}"#).into())
}

#[test]
fn an_answer_opens_its_own_connection_and_no_other() {
    let node = Echo::new();
    let ((mut own, answer), (mut other, _)) = (challenged(&node, &genuine()), challenged(&node, &genuine()));
    let frame = Bytes::from(sasl(SaslState::Initiate, Some(answer)));
    assert!(matches!(other.receive(frame.clone(), &node), Step::Close(..)));
    assert!(matches!(own.receive(frame, &node), Step::Send(_)));
    assert!(matches!(own.receive(call().into(), &node), Step::Call(caller, _) if caller == node.caller()));
}

#[test]
fn no_conversation_gets_a_call_through_without_the_password() {
    let node = Echo::new();
    fuzz(|random| {
        let mut token = genuine();
        let part = if random.bool() { &mut token.password } else { &mut token.identifier };
        *part = mutate(random, part.clone());
        if token == genuine() {
            return;
        }
        let (mut session, answer) = challenged(&node, &token);
        for _ in 0..4 {
            let frame = match random.u8(..5) {
                0 => sasl(SaslState::Negotiate, None),
                1 => call(),
                2 => sasl(SaslState::Initiate, Some(mutate(random, answer.clone()))),
                _ => sasl(SaslState::Initiate, Some(answer.clone())),
            };
            let frame = if random.bool() { mutate(random, frame) } else { frame };
            let step = session.receive(frame.into(), &node);
            assert!(!matches!(step, Step::Call(..)) && !session.is_authenticated());
        }
    });
}

#[test]
fn no_frame_changes_who_an_authenticated_caller_is() {
    let node = Echo::new();
    fuzz(|random| {
        let (mut session, answer) = challenged(&node, &genuine());
        let initiate = sasl(SaslState::Initiate, Some(answer));
        session.receive(initiate.clone().into(), &node);
        assert!(session.is_authenticated());
        let frame = if random.bool() { call() } else { initiate };
        if let Step::Call(caller, _) = session.receive(mutate(random, frame).into(), &node) {
            assert_eq!(caller, node.caller());
        }
    });
}

#[test]
fn no_changed_request_yields_a_grant_that_was_not_signed() {
    let node = Echo::new();
    let token = signed(&node.grant(), 10);
    let launch = LaunchContext {
        resources: vec![NamedResource::default()],
        environment: vec![TextEntry { key: "A".into(), value: "$B".into() }],
        commands: vec!["true".into()],
        retry: Some(RetryContext { error_codes: vec![1, -1], ..RetryContext::default() }),
        ..LaunchContext::default()
    };
    let good = StartRequests { requests: vec![StartRequest { launch, token: token.clone() }] }.encode_to_vec();
    fuzz(|random| {
        let bytes = mutate(random, good.clone());
        let starts = StartRequests::decode(&*bytes).unwrap_or_default().requests.into_iter().map(|start| start.token);
        let updates = UpdateRequest::decode(&*bytes).unwrap_or_default().tokens;
        let changed = Token { identifier: mutate(random, token.identifier.clone()), ..token.clone() };
        for candidate in starts.chain(updates).chain([changed]) {
            if let Ok(grant) = node.verifier().container_token(&candidate) {
                assert_eq!(candidate.identifier, token.identifier);
                check_use(&grant, &node.caller(), 0, MANAGER).unwrap();
            }
        }
        // Any id that decodes becomes part of a path.
        let mut ids = ContainerIds::decode(&*bytes).unwrap_or_default().ids;
        ids.extend(HeartbeatReply::decode(&*bytes).unwrap_or_default().stop);
        ids.extend(ReinitializeRequest::decode(&*bytes).map(|request| request.id));
        assert!(ids.iter().all(|id| !id.to_string().contains(['/', '.'])));
    });
}
