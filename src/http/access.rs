//! Who is calling: by peer credentials on the socket, and by bearer token anywhere.

use std::{
    collections::HashMap,
    io::{self, Write},
    ops::Deref,
    sync::Arc,
    time::Duration,
};

use actix_web::{FromRequest, HttpRequest, dev::Payload, http::header, web::Data};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use super::{
    audit,
    connections::{Peer, TurnedAway},
    errors::{Answer, Refused, not_found},
    server::DashboardOnly,
    sessions::{self, Sessions},
};
use crate::{
    actors::{Node, Sender},
    model::{
        AllocationId, Code, ContainerId, Moment, Refusal, User,
        records::{AllocationRecord, Digest, Owner},
    },
    platform::{clock, users},
};

/// How long an answer from the user database is believed.
const USER_CACHE: Duration = Duration::from_secs(60);
const TOKEN_NOTES: &str = "token/";

/// A uid and its group.
pub type Account = (u32, u32);

pub fn secret() -> String {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).expect("Linux always has random bytes");
    hex::encode(bytes)
}

pub fn digest(token: &str) -> Digest {
    Digest::of([token.as_bytes()])
}

fn confined_to(record: &AllocationRecord) -> Sender {
    Sender { owner: record.spec.owner.clone(), user: record.spec.user.clone(), admin: false, confined: Some(record.id) }
}

pub struct Access {
    node: Node,
    /// The account that the daemon runs as.
    own: Account,
    /// Admit only the tokens of allocations that were granted from outside.
    outside_only: bool,
    /// Users' tokens by their digests, so that a look-up's timing tells nothing about them.
    tokens: Mutex<HashMap<Digest, Account>>,
    users: Mutex<HashMap<Account, (Arc<User>, Moment)>>,
    pub(super) sessions: Sessions,
}

impl Access {
    /// Reads the daemon's own token, or makes one.
    pub fn open(node: Node) -> io::Result<Self> {
        let own = users::current().map(|user| (user.uid, user.gid))?;
        let others = node.board.notes::<(Digest, Account)>(TOKEN_NOTES).map_err(io::Error::other)?;
        let tokens = Mutex::new(others.into_iter().map(|(_, token)| token).collect());
        let access =
            Self { node, own, outside_only: false, tokens, users: Mutex::default(), sessions: Sessions::default() };
        match std::fs::read_to_string(access.node.layout.token()) {
            Ok(token) if !token.trim().is_empty() => _ = access.tokens.lock().insert(digest(token.trim()), own),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => _ = access.rotate(own)?,
        }
        Ok(access)
    }

    /// For a port that the cluster can reach. It knows no account, the daemon's included.
    pub(super) fn for_outside_tokens(node: Node) -> io::Result<Self> {
        let own = users::current().map(|user| (user.uid, user.gid))?;
        Ok(Self {
            node,
            own,
            outside_only: true,
            tokens: Mutex::default(),
            users: Mutex::default(),
            sessions: Sessions::default(),
        })
    }

    /// Gives the account a new token in place of any that it had.
    pub(super) fn rotate(&self, account: Account) -> io::Result<String> {
        let (token, mut tokens) = (secret(), self.tokens.lock());
        if account.0 == self.own.0 {
            let mut file = tempfile::NamedTempFile::new_in(&self.node.layout.0)?;
            writeln!(file, "{token}")?;
            file.as_file().sync_all()?;
            file.persist(self.node.layout.token())?;
        } else {
            self.node.board.lock().set_note(&format!("{TOKEN_NOTES}{}", account.0), Some(&(digest(&token), account)));
        }
        self.sessions.end_all(account.0);
        tokens.retain(|_, holder| holder.0 != account.0);
        tokens.insert(digest(&token), account);
        Ok(token)
    }

    /// Also says how the caller proved it.
    fn identify(&self, request: &HttpRequest) -> Result<(Sender, &'static str), Refusal> {
        let unknown = |why: &str| Refusal::new(Code::Unauthorized, why);
        if request.conn_data::<TurnedAway>().is_some() {
            return Err(Refusal::new(Code::Retry, "too many connections are open"));
        }
        let Some(authorization) = request.headers().get(header::AUTHORIZATION) else {
            let peer =
                request.conn_data::<Peer>().ok_or_else(|| unknown("over TCP, send `Authorization: Bearer TOKEN`"))?;
            return Ok((self.account(peer.account)?, "socket"));
        };
        let words = authorization.to_str().ok().and_then(|text| text.split_once(' '));
        let token = words.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        let token = token.ok_or_else(|| unknown("the Authorization header must be `Bearer TOKEN`"))?;
        if let Some(account) = self.sessions.holder(token, clock::moment()) {
            if !sessions::may(request) {
                return Err(Refusal::new(
                    Code::Forbidden,
                    "the dashboard's session may only read, stop, pause and drain",
                ));
            }
            return Ok((self.account(account)?, "dashboard"));
        }
        if request.conn_data::<DashboardOnly>().is_some() {
            return Err(unknown("this port serves only the dashboard; `wharf ui` prints a link that signs in"));
        }
        let account = self.tokens.lock().get(&digest(token)).copied();
        if let Some(account) = account {
            return Ok((self.account(account)?, "token"));
        }
        // Wharf's own allocation tokens begin with the id. One that a granter chose is known only by the path.
        let named = [token.split('.').next(), request.match_info().get("id")];
        for id in named.into_iter().flatten().filter_map(|text| self.node.find_allocation(text)) {
            if let Some(sender) = self.holder(id, token)? {
                return Ok((sender, "allocation-token"));
            }
        }
        Err(unknown("the token is not valid"))
    }

    fn holder(&self, id: AllocationId, token: &str) -> Result<Option<Sender>, Refusal> {
        let sender = self.node.board.read(id, |entry, _| {
            let record = &entry.allocation;
            let held = record.token.as_ref()?.as_bytes().ct_eq(token.as_bytes());
            (bool::from(held) && (record.outside.is_some() || !self.outside_only)).then(|| confined_to(record))
        });
        Ok(sender?.flatten())
    }

    /// Anyone in the cluster can run work as YARN's account, so on the socket that reaches only its own allocation.
    async fn confine(&self, request: &HttpRequest, sender: Sender) -> Result<Sender, Refusal> {
        let is_yarns = |uid| self.node.granter.as_ref().is_some_and(|granter| granter.uid == uid);
        if sender.confined.is_some() || !is_yarns(sender.owner.uid) {
            return Ok(sender);
        }
        let mut inside = None;
        if let Some(peer) = request.conn_data::<Peer>()
            && let Some(id) = self.node.allocation_of(peer.pid).await?
        {
            let confine = |record: &AllocationRecord| record.outside.is_some().then(|| confined_to(record));
            inside = self.node.board.read(id, |entry, _| confine(&entry.allocation))?.flatten();
        }
        let why = "YARN's work runs as this account, which therefore reaches only the allocation that it runs in";
        inside.or(sender.admin.then_some(sender)).ok_or_else(|| Refusal::new(Code::Forbidden, why))
    }

    pub(super) fn account(&self, account: Account) -> Result<Sender, Refusal> {
        let (uid, own) = (account.0, self.own.0);
        if own != 0 && uid != own {
            return Err(Refusal::new(Code::Forbidden, format!("this daemon is not root, so it serves only uid {own}")));
        }
        let now = clock::moment();
        let cached = self.users.lock().get(&account).filter(|(_, at)| now.since(*at) < USER_CACHE).cloned();
        let user = match cached {
            Some((user, _)) => user,
            None => {
                let found = users::by_uid(uid, account.1);
                let user = Arc::new(
                    found
                        .map_err(|error| Refusal::new(Code::Retry, format!("could not look up uid {uid}: {error}")))?,
                );
                self.users.lock().insert(account, (user.clone(), now));
                user
            }
        };
        Ok(Sender { owner: Owner { name: user.name.clone(), uid }, user, admin: uid == own, confined: None })
    }
}

/// Anyone who has proved who they are, the holder of an allocation's token included.
pub struct Caller {
    pub node: Node,
    pub sender: Sender,
    pub request: HttpRequest,
}

impl FromRequest for Caller {
    type Error = Refused;
    type Future = LocalBoxFuture<'static, Answer<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let access = request.app_data::<Data<Access>>().expect("the server is given its access rules");
            let (sender, via) = access.identify(&request)?;
            let sender = access.confine(&request, sender).await?;
            audit::name_caller(&request, &sender, via);
            Ok(Self { node: access.node.clone(), sender, request })
        })
    }
}

impl Deref for Caller {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Caller {
    pub fn account(&self) -> Account {
        (self.sender.user.uid, self.sender.user.gid)
    }

    pub fn must_be_a_user(&self) -> Answer<()> {
        match self.sender.confined {
            Some(id) => {
                Err(Refusal::new(Code::Forbidden, format!("this caller may reach allocation {id} only")).into())
            }
            None => Ok(()),
        }
    }

    pub fn must_be_admin(&self) -> Answer<()> {
        if self.sender.admin {
            Ok(())
        } else {
            Err(Refusal::new(Code::Forbidden, "only an administrator may do this").into())
        }
    }

    /// The uid whose work the caller sees, or none for everyone's.
    pub fn only_uid(&self) -> Answer<Option<u32>> {
        self.must_be_a_user()?;
        Ok((!self.sender.admin).then_some(self.sender.owner.uid))
    }

    pub fn path(&self, part: &str) -> &str {
        self.request.match_info().query(part)
    }

    /// The allocation in the path. Another user's is not found, as if it did not exist.
    pub fn allocation_id(&self) -> Answer<AllocationId> {
        let id = self.find_allocation(self.path("id"));
        if self.sender.confined != id {
            self.must_be_a_user()?;
        }
        let usable = id.map(|id| self.board.read(id, |entry, _| self.sender.may_use(&entry.allocation))).transpose()?;
        id.filter(|_| usable.flatten() == Some(true))
            .ok_or_else(|| not_found(format_args!("allocation {}", self.path("id"))))
    }

    pub fn container_id(&self) -> Answer<ContainerId> {
        let allocation = self.allocation_id()?;
        let name = self.path("name").parse().ok();
        let name =
            self.board.read(allocation, |entry, _| name.filter(|name| entry.container(name).is_some()))?.flatten();
        let name =
            name.ok_or_else(|| not_found(format_args!("container {}/{}", self.path("id"), self.path("name"))))?;
        Ok(ContainerId { allocation, name })
    }

    pub fn application_record(&self) -> Answer<crate::model::records::ApplicationRecord> {
        self.must_be_a_user()?;
        self.find_application(&self.sender, self.path("id"))?
            .ok_or_else(|| not_found(format_args!("application {}", self.path("id"))))
    }
}
