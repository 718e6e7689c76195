//! The server's side of SASL DIGEST-MD5 (RFC 2831), with authentication only.

use std::{collections::BTreeMap, io};

use base64::{Engine, prelude::BASE64_STANDARD};
use md5::{Digest, Md5};
use subtle::ConstantTimeEq;

use super::Exception;

pub const REALM: &str = "default";
const URI: &str = "/default";
/// A nonce serves one exchange.
const COUNT: &str = "00000001";

pub struct Challenge {
    nonce: String,
}

/// What a client answered.
pub struct Response {
    /// The token's identifier.
    pub identifier: Vec<u8>,
    user: String,
    client_nonce: String,
    digest: String,
}

impl Challenge {
    pub fn new() -> io::Result<Self> {
        let mut random = [0; 30];
        getrandom::fill(&mut random).map_err(io::Error::other)?;
        Ok(Self { nonce: BASE64_STANDARD.encode(random) })
    }

    pub fn text(&self) -> String {
        format!(r#"realm="{REALM}",nonce="{}",qop="auth",charset=utf-8,algorithm=md5-sess"#, self.nonce)
    }

    pub fn read(&self, response: &[u8]) -> Result<Response, Exception> {
        let fields = str::from_utf8(response).ok().and_then(fields).ok_or_else(|| refuse("it can't be read"))?;
        let field = |name| fields.get(name).copied().ok_or_else(|| refuse(&format!("it has no {name}")));
        for (name, expected) in [("nonce", self.nonce.as_str()), ("realm", REALM), ("digest-uri", URI), ("nc", COUNT)] {
            if field(name)? != expected {
                return Err(refuse(&format!("its {name} is not that of the challenge")));
            }
        }
        if fields.get("qop").is_some_and(|qop| *qop != "auth") || fields.contains_key("authzid") {
            return Err(refuse("it asks for more than authentication"));
        }
        Ok(Response {
            identifier: BASE64_STANDARD.decode(field("username")?).map_err(|_| refuse("its user is not a token"))?,
            user: field("username")?.into(),
            client_nonce: field("cnonce")?.into(),
            digest: field("response")?.into(),
        })
    }

    /// Checks that the client knows the token's password, and returns the proof that the server does.
    pub fn verify(&self, response: &Response, password: &[u8]) -> Result<String, Exception> {
        let Response { user, client_nonce, .. } = response;
        let secret = Md5::digest(format!("{user}:{REALM}:{}", BASE64_STANDARD.encode(password)));
        let session = hex::encode(
            Md5::new_with_prefix(secret).chain_update(format!(":{}:{client_nonce}", self.nonce)).finalize(),
        );
        let digest = |method: &str| {
            let request = hex::encode(Md5::digest(format!("{method}:{URI}")));
            hex::encode(Md5::digest(format!("{session}:{}:{COUNT}:{client_nonce}:auth:{request}", self.nonce)))
        };
        if bool::from(digest("AUTHENTICATE").as_bytes().ct_eq(response.digest.as_bytes())) {
            Ok(format!("rspauth={}", digest("")))
        } else {
            Err(refuse("the token's password is wrong"))
        }
    }
}

fn refuse(why: &str) -> Exception {
    Exception::new(Exception::SASL, format!("the DIGEST-MD5 response is refused: {why}"))
}

/// `name=value` or `name="value"`, between commas. Hadoop's values are base64 or words, so none holds a comma.
fn fields(text: &str) -> Option<BTreeMap<&str, &str>> {
    let mut fields = BTreeMap::new();
    for field in text.split(',') {
        let (name, value) = field.split_once('=')?;
        if fields.insert(name.trim(), value.trim().trim_matches('"')).is_some() {
            return None;
        }
    }
    Some(fields)
}
