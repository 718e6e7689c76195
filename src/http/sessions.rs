//! Browsers' sign-ins.
//!
//! A session is a bearer token that the page keeps in its own origin's storage. It is not a cookie, which a browser
//! would also send to every other port on the host, and attach to other sites' requests. So a page from elsewhere has
//! nothing to ride on. Sessions are kept in memory only: whoever takes the port after the daemon gets none that works.

use std::time::Duration;

use actix_web::{HttpRequest, http::Method};
use parking_lot::Mutex;

use super::access::{Account, digest, secret};
use crate::model::{Moment, records::Digest};

pub const CODE_LIFE: Duration = Duration::from_secs(10 * 60);
/// Counted from its last use.
const SESSION_LIFE: Duration = Duration::from_secs(12 * 3_600);
/// Codes and sessions. A user's next one ends their oldest.
const PER_USER: usize = 32;

#[derive(PartialEq)]
enum Kind {
    Code,
    Session,
}

struct Pass {
    kind: Kind,
    secret: Digest,
    account: Account,
    until: Moment,
}

#[derive(Default)]
pub struct Sessions(Mutex<Vec<Pass>>);

impl Sessions {
    fn issue(&self, kind: Kind, account: Account, until: Moment, now: Moment) -> String {
        let (text, mut passes) = (secret(), self.0.lock());
        passes.retain(|pass| pass.until > now);
        let mut own = passes.iter().enumerate().filter(|(_, pass)| pass.account.0 == account.0);
        if let Some((oldest, _)) = own.next().filter(|_| own.count() + 1 >= PER_USER) {
            passes.remove(oldest);
        }
        passes.push(Pass { kind, secret: digest(&text), account, until });
        text
    }

    fn find(passes: &[Pass], kind: Kind, text: &str, now: Moment) -> Option<usize> {
        let secret = digest(text);
        passes.iter().position(|pass| pass.kind == kind && pass.secret == secret && pass.until > now)
    }

    pub fn invite(&self, account: Account, now: Moment) -> String {
        self.issue(Kind::Code, account, now + CODE_LIFE, now)
    }

    /// Spends a code on a session.
    pub fn sign_in(&self, code: &str, now: Moment) -> Option<(Account, String)> {
        let account = {
            let mut passes = self.0.lock();
            Self::find(&passes, Kind::Code, code, now).map(|index| passes.remove(index).account)?
        };
        Some((account, self.issue(Kind::Session, account, now + SESSION_LIFE, now)))
    }

    pub fn holder(&self, token: &str, now: Moment) -> Option<Account> {
        let mut passes = self.0.lock();
        let index = Self::find(&passes, Kind::Session, token, now)?;
        passes[index].until = now + SESSION_LIFE;
        Some(passes[index].account)
    }

    pub fn end_all(&self, uid: u32) {
        self.0.lock().retain(|pass| pass.account.0 != uid);
    }
}

/// A session may look, stop, pause and drain. It may not start a command or make a token.
pub fn may(request: &HttpRequest) -> bool {
    let controls = ["/v1/allocations/{id}/pause", "/v1/allocations/{id}/resume", "/v1/drain"];
    matches!(*request.method(), Method::GET | Method::DELETE)
        || request.match_pattern().is_some_and(|pattern| controls.contains(&pattern.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ACCOUNT: Account = (7, 7);

    #[test]
    fn a_code_works_once_and_not_after_its_time() {
        let (sessions, now) = (Sessions::default(), Moment(0));
        let (code, late) = (sessions.invite(ACCOUNT, now), sessions.invite(ACCOUNT, now));
        assert_eq!(sessions.holder(&code, now), None);
        let (_, token) = sessions.sign_in(&code, now).unwrap();
        assert_eq!(sessions.sign_in(&code, now), None);
        assert_eq!(sessions.sign_in(&token, now), None);
        assert_eq!(sessions.sign_in(&late, now + CODE_LIFE), None);
    }

    #[test]
    fn a_session_lasts_while_it_is_used() {
        let (sessions, now) = (Sessions::default(), Moment(0));
        let (_, token) = sessions.sign_in(&sessions.invite(ACCOUNT, now), now).unwrap();
        assert_eq!(sessions.holder(&token, now + SESSION_LIFE / 2), Some(ACCOUNT));
        assert_eq!(sessions.holder(&token, now + SESSION_LIFE), Some(ACCOUNT));
        assert_eq!(sessions.holder(&token, now + SESSION_LIFE * 2), None);
    }

    #[test]
    fn many_codes_push_out_only_their_own_users() {
        let (sessions, now) = (Sessions::default(), Moment(0));
        let other = sessions.invite((8, 8), now);
        (0..100).for_each(|_| drop(sessions.invite(ACCOUNT, now)));
        assert_eq!(sessions.0.lock().len(), PER_USER + 1);
        assert!(sessions.sign_in(&other, now).is_some());
    }
}
