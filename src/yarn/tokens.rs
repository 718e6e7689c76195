//! The ResourceManager's keys, and the checks of the two kinds of token that it signs with them.

use std::collections::BTreeMap;

use hmac::{Hmac, KeyInit, Mac};
use prost::Message;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::{
    ids::{ApplicationId, AttemptId, NodeId},
    proto::{Grant, MasterKey, NodeTokenIdentifier, Token},
    rpc::Exception,
};
use crate::model::words;

words! {
    /// Java's names. Neither keys nor tokens say which one a cluster uses.
    Algorithm {
        Sha1 = "HmacSHA1",
        Sha256 = "HmacSHA256",
        Sha384 = "HmacSHA384",
        Sha512 = "HmacSHA512",
    }
}

impl Algorithm {
    pub fn sign(self, secret: &[u8], identifier: &[u8]) -> Vec<u8> {
        fn sign<M: Mac + KeyInit>(secret: &[u8], identifier: &[u8]) -> Vec<u8> {
            let mac = M::new_from_slice(secret).expect("HMAC takes a key of any length");
            mac.chain_update(identifier).finalize().into_bytes().to_vec()
        }
        match self {
            Self::Sha1 => sign::<Hmac<sha1::Sha1>>(secret, identifier),
            Self::Sha256 => sign::<Hmac<sha2::Sha256>>(secret, identifier),
            Self::Sha384 => sign::<Hmac<sha2::Sha384>>(secret, identifier),
            Self::Sha512 => sign::<Hmac<sha2::Sha512>>(secret, identifier),
        }
    }
}

/// A key and the one before it. The ResourceManager goes on signing with the old one for a while after a roll.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ring {
    pub current: Option<MasterKey>,
    previous: Option<MasterKey>,
}

impl Ring {
    /// Says whether the key is new.
    pub fn roll(&mut self, key: Option<MasterKey>) -> bool {
        let new = key.is_some() && key != self.current;
        if new {
            self.previous = std::mem::replace(&mut self.current, key);
        }
        new
    }

    fn find(&self, id: i32) -> Option<&MasterKey> {
        self.current.iter().chain(&self.previous).find(|key| key.id == id)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Keys {
    pub containers: Ring,
    pub nodes: Ring,
    /// The key that each attempt last started a container with. Its NMToken stays good for the other calls until
    /// its application ends, however many rolls later.
    attempts: BTreeMap<AttemptId, MasterKey>,
}

/// Checks tokens for one node.
pub struct Verifier<'a> {
    pub keys: &'a Keys,
    pub node: &'a NodeId,
    pub algorithm: Algorithm,
}

impl Keys {
    /// Keeps the caller's key for as long as its application lives. Says whether that changed anything.
    pub fn retain_for(&mut self, caller: &NodeTokenIdentifier) -> Result<bool, Exception> {
        if self.attempts.get(&caller.attempt).is_some_and(|key| key.id == caller.key_id) {
            return Ok(false);
        }
        let key =
            self.nodes.find(caller.key_id).ok_or_else(|| invalid("the NMToken is too old to start a container"))?;
        self.attempts.insert(caller.attempt, key.clone());
        Ok(true)
    }

    pub fn forget(&mut self, application: ApplicationId) {
        self.attempts.retain(|attempt, _| attempt.application != application);
    }
}

impl Verifier<'_> {
    /// What an NMToken says, and the password that its holder must know.
    pub fn node_token(&self, identifier: &[u8]) -> Result<(NodeTokenIdentifier, Vec<u8>), Exception> {
        let token = NodeTokenIdentifier::decode(identifier).map_err(|_| invalid("the NMToken can't be read"))?;
        if token.node != *self.node {
            return Err(invalid(format!("the NMToken is for {:?}, and this is {}", token.node.to_string(), self.node)));
        }
        let retained = || self.keys.attempts.get(&token.attempt).filter(|key| key.id == token.key_id);
        let key = self.keys.nodes.find(token.key_id).or_else(retained);
        let key = key.ok_or_else(|| invalid("the NMToken is signed with a key that this node does not have"))?;
        // The bytes as they came are what was signed: they may hold fields that were not decoded.
        Ok((token, self.algorithm.sign(&key.secret, identifier)))
    }

    /// The grant in a container token that the ResourceManager signed for this node.
    pub fn container_token(&self, token: &Token) -> Result<Grant, Exception> {
        let grant = Grant::decode(&*token.identifier).map_err(|_| invalid("the container token can't be read"))?;
        let key = self.keys.containers.find(grant.key_id);
        let key =
            key.ok_or_else(|| invalid("the container token is signed with a key that this node does not have"))?;
        if !bool::from(self.algorithm.sign(&key.secret, &token.identifier).ct_eq(&token.password)) {
            return Err(invalid("the container token's password is wrong"));
        }
        if grant.node != self.node.to_string() {
            return Err(invalid(format!("the container token is for {}, and this is {}", grant.node, self.node)));
        }
        Ok(grant)
    }
}

/// Whether this caller may use this genuine grant now, under the ResourceManager that the node is registered with.
pub fn check_use(grant: &Grant, caller: &NodeTokenIdentifier, now_ms: i64, manager: i64) -> Result<(), Exception> {
    check_owner(grant.id.application(), caller)?;
    if grant.expires_ms < now_ms {
        let late = now_ms.saturating_sub(grant.expires_ms);
        return Err(Exception::yarn(format!("the token of {} expired {late} ms ago by this node's clock", grant.id)));
    }
    if grant.resource_manager != manager {
        let why = format!("{} was granted by an earlier ResourceManager", grant.id);
        return Err(Exception::new(Exception::INVALID_CONTAINER, why));
    }
    Ok(())
}

pub fn check_owner(application: ApplicationId, caller: &NodeTokenIdentifier) -> Result<(), Exception> {
    if application == caller.attempt.application {
        return Ok(());
    }
    Err(Exception::yarn(format!("{} may not reach a container of {application}", caller.attempt)))
}

fn invalid(why: impl ToString) -> Exception {
    Exception::new(Exception::INVALID_TOKEN, why)
}
