//! One connection's conversation, with no I/O.
//!
//! ```text
//! new --NEGOTIATE--> challenged --INITIATE--> authenticated --calls...
//! ```
//! Anything else ends it.

use bytes::Bytes;
use hadoop_native::proto::common::{
    RequestHeaderProto, RpcKindProto, RpcRequestHeaderProto, RpcResponseHeaderProto, RpcSaslProto,
    rpc_response_header_proto::{RpcErrorCodeProto as ErrorCode, RpcStatusProto as Status},
    rpc_sasl_proto::{SaslAuth, SaslState},
};
use prost::Message;

use super::{
    Exception,
    digest::{Challenge, REALM},
};

const VERSION: u8 = 9;
const SASL_CALL: i32 = -33;
const CONTEXT_CALL: i32 = -3;
const PING_CALL: i32 = -4;
/// The call id under which a client hears that its whole connection is refused.
const NO_CALL: i32 = -1;

/// Knows the password of each token that is valid here.
pub trait Passwords {
    type Caller: Clone + 'static;

    /// Who would hold the token with this identifier, and its password.
    fn password(&self, identifier: &[u8]) -> Result<(Self::Caller, Vec<u8>), Exception>;
}

#[derive(Default)]
pub enum Session<C> {
    #[default]
    New,
    Challenged(Challenge),
    Authenticated(C),
}

pub enum Step<C> {
    Nothing,
    /// A whole frame to write.
    Send(Vec<u8>),
    Call(C, Box<Call>),
    /// A last frame to write, and the reason in it.
    Close(Vec<u8>, Exception),
}

pub struct Call {
    header: RpcRequestHeaderProto,
    pub protocol: String,
    pub method: String,
    /// The request, with its length before it.
    pub body: Bytes,
}

impl Call {
    /// The frame that answers it. A reply has its length before it.
    pub fn answer(&self, result: Result<Vec<u8>, Exception>) -> Vec<u8> {
        match result {
            Ok(reply) => frame(&reply_header(&self.header, Status::Success), &reply),
            Err(exception) => failure(&self.header, Status::Error, &exception),
        }
    }
}

impl<C: Clone> Session<C> {
    /// Checks the seven bytes that open a connection.
    pub fn greet(preamble: [u8; 7]) -> Step<C> {
        match preamble {
            [b'h', b'r', b'p', b'c', VERSION, _, auth] if auth == SASL_CALL as u8 => Step::Nothing,
            [b'h', b'r', b'p', b'c', VERSION, ..] => Self::refuse(needs_token()),
            _ => Self::refuse(Exception::new(Exception::RPC, "this port speaks version 9 of Hadoop's RPC")),
        }
    }

    /// Ends the connection for a reason that belongs to no one call.
    pub fn refuse(why: Exception) -> Step<C> {
        let header = RpcRequestHeaderProto { call_id: NO_CALL, ..Default::default() };
        Step::Close(failure(&header, Status::Fatal, &why), why)
    }

    pub fn is_authenticated(&self) -> bool {
        matches!(self, Self::Authenticated(_))
    }

    /// Takes one frame, without its length.
    pub fn receive(&mut self, mut frame: Bytes, passwords: &impl Passwords<Caller = C>) -> Step<C> {
        match RpcRequestHeaderProto::decode_length_delimited(&mut frame) {
            Ok(header) => self
                .advance(&header, frame, passwords)
                .unwrap_or_else(|why| Step::Close(failure(&header, Status::Fatal, &why), why)),
            Err(error) => Self::refuse(error.into()),
        }
    }

    fn advance(
        &mut self,
        header: &RpcRequestHeaderProto,
        mut body: Bytes,
        passwords: &impl Passwords<Caller = C>,
    ) -> Result<Step<C>, Exception> {
        match (header.call_id, &*self) {
            (SASL_CALL, _) => {
                let reply = self.negotiate(RpcSaslProto::decode_length_delimited(body)?, passwords)?;
                Ok(Step::Send(frame(&reply_header(header, Status::Success), &reply.encode_length_delimited_to_vec())))
            }
            // The token alone says who calls, so the connection's context adds nothing.
            (CONTEXT_CALL | PING_CALL, Self::Authenticated(_)) => Ok(Step::Nothing),
            (0.., Self::Authenticated(caller)) if header.rpc_kind() == RpcKindProto::RpcProtocolBuffer => {
                let request = RequestHeaderProto::decode_length_delimited(&mut body)?;
                let (protocol, method) = (request.declaring_class_protocol_name, request.method_name);
                Ok(Step::Call(caller.clone(), Box::new(Call { header: header.clone(), protocol, method, body })))
            }
            (_, Self::Authenticated(_)) => Err(Exception::new(Exception::RPC, "this is not a protobuf call")),
            _ => Err(needs_token()),
        }
    }

    fn negotiate(
        &mut self,
        message: RpcSaslProto,
        passwords: &impl Passwords<Caller = C>,
    ) -> Result<RpcSaslProto, Exception> {
        match (SaslState::try_from(message.state), std::mem::take(self)) {
            (Ok(SaslState::Negotiate), Self::New) => {
                let challenge = Challenge::new().map_err(|error| Exception::new(Exception::RPC, error))?;
                let offer = SaslAuth {
                    method: "TOKEN".into(),
                    mechanism: "DIGEST-MD5".into(),
                    protocol: Some(String::new()),
                    server_id: Some(REALM.into()),
                    challenge: Some(challenge.text().into()),
                };
                *self = Self::Challenged(challenge);
                Ok(RpcSaslProto { state: SaslState::Negotiate.into(), auths: vec![offer], ..Default::default() })
            }
            (Ok(SaslState::Initiate), Self::Challenged(challenge)) => {
                let response = challenge.read(message.token())?;
                let (caller, password) = passwords.password(&response.identifier)?;
                let proof = challenge.verify(&response, &password)?;
                *self = Self::Authenticated(caller);
                Ok(RpcSaslProto { state: SaslState::Success.into(), token: Some(proof.into()), ..Default::default() })
            }
            _ => Err(Exception::new(Exception::SASL, "the SASL messages came out of order")),
        }
    }
}

fn needs_token() -> Exception {
    Exception::new(Exception::ACCESS, "this port admits only clients that hold a token")
}

fn reply_header(request: &RpcRequestHeaderProto, status: Status) -> RpcResponseHeaderProto {
    RpcResponseHeaderProto {
        // Signed in a request, unsigned in its reply.
        call_id: request.call_id as u32,
        status: status.into(),
        server_ipc_version_num: Some(VERSION.into()),
        client_id: Some(request.client_id.clone()),
        retry_count: request.retry_count,
        ..Default::default()
    }
}

fn failure(request: &RpcRequestHeaderProto, status: Status, exception: &Exception) -> Vec<u8> {
    let code = match (status, exception.class) {
        (Status::Fatal, Exception::RPC) => ErrorCode::FatalInvalidRpcHeader,
        (Status::Fatal, _) => ErrorCode::FatalUnauthorized,
        (_, Exception::NO_SUCH_METHOD) => ErrorCode::ErrorNoSuchMethod,
        (_, Exception::NO_SUCH_PROTOCOL) => ErrorCode::ErrorNoSuchProtocol,
        _ => ErrorCode::ErrorApplication,
    };
    let header = RpcResponseHeaderProto {
        exception_class_name: Some(exception.class.into()),
        error_msg: Some(exception.message.clone()),
        error_detail: Some(code.into()),
        ..reply_header(request, status)
    };
    frame(&header, &[])
}

fn frame(header: &RpcResponseHeaderProto, body: &[u8]) -> Vec<u8> {
    let header = header.encode_length_delimited_to_vec();
    [&((header.len() + body.len()) as u32).to_be_bytes(), header.as_slice(), body].concat()
}
