//! The dashboard's files, which are part of the binary, and signing in to it.

use actix_web::{
    HttpRequest, HttpResponse,
    http::header,
    web::{Data, Payload},
};
use serde::{Deserialize, Serialize};
use url::Host;
use utoipa::ToSchema;

use super::{
    Access, Server,
    access::Caller,
    audit,
    connections::Peer,
    errors::{Answer, not_found},
    input, sessions,
};
use crate::{
    model::{Code, Refusal, SignInLink, validate},
    platform::clock,
};

const SIGN_IN_BYTES: usize = 1 << 10;
/// Nothing from elsewhere, nothing inline, no frames, and no way to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($kind:literal => [$($name:literal),+]),+ $(,)?) => {
        &[$($(($name, concat!($kind, "; charset=utf-8"), include_str!(concat!("../../ui/", $name)))),+),+]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "text/html" => ["index.html"],
    "text/css" => ["base.css", "views.css"],
    "image/svg+xml" => ["icon.svg"],
    "text/javascript" => [
        "main.js", "api.js", "dom.js", "format.js", "store.js", "table.js", "tables.js", "capacity.js", "timeline.js",
        "detail.js", "logs.js", "actions.js"
    ],
};

/// Another site can point a name of its own at loopback. Under TLS the certificate gives that away.
fn must_be_addressed_directly(request: &HttpRequest) -> Answer<()> {
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    let url = host.and_then(|host| url::Url::parse(&format!("http://{host}")).ok());
    let direct = matches!(
        url.as_ref().and_then(url::Url::host),
        Some(Host::Domain("localhost") | Host::Ipv4(_) | Host::Ipv6(_))
    );
    if direct || request.app_config().secure() {
        return Ok(());
    }
    Err(Refusal::new(Code::Forbidden, "without TLS, the dashboard is served only as localhost or by address").into())
}

pub async fn file(request: HttpRequest) -> Answer {
    must_be_addressed_directly(&request)?;
    let name = request.match_info().get("file").unwrap_or("index.html");
    let (_, kind, text) = FILES.iter().find(|file| file.0 == name).ok_or_else(|| not_found("such file"))?;
    Ok(HttpResponse::Ok()
        .content_type(*kind)
        .insert_header((header::CONTENT_SECURITY_POLICY, POLICY))
        .insert_header((header::CROSS_ORIGIN_OPENER_POLICY, "same-origin"))
        .insert_header((header::CROSS_ORIGIN_RESOURCE_POLICY, "same-origin"))
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((header::REFERRER_POLICY, "no-referrer"))
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .body(*text))
}

/// Make a link that signs a browser in to the dashboard, once
///
/// Asked on the socket of a daemon with no plain port on loopback, it opens one.
#[utoipa::path(post, path = "/v1/ui", responses((status = 201, body = SignInLink)))]
pub async fn link(caller: Caller, access: Data<Access>, server: Data<Server>) -> Answer {
    caller.must_be_a_user()?;
    let origin = if caller.request.conn_data::<Peer>().is_some() {
        let failed = |error| Refusal::new(Code::Unhealthy, format!("could not open a port on loopback: {error}"));
        format!("http://{}", server.into_inner().loopback().map_err(failed)?)
    } else {
        let connection = caller.request.connection_info();
        format!("{}://{}", connection.scheme(), connection.host())
    };
    // In the fragment, which a browser sends to no server or proxy.
    let url = format!("{origin}/#code={}", access.sessions.invite(caller.account(), clock::moment()));
    Ok(HttpResponse::Created().json(SignInLink { url, expires_in_seconds: sessions::CODE_LIFE.as_secs() }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SignInRequest {
    /// From the link.
    code: String,
}

#[derive(Serialize, ToSchema)]
struct Session {
    /// A bearer token that may read, stop, pause, resume and drain.
    token: String,
    user: String,
    admin: bool,
}

/// Exchange a link's code for a browser's session
#[utoipa::path(post, path = "/v1/sessions", security(()), request_body = SignInRequest,
    responses((status = 201, body = Session)))]
pub async fn sign_in(request: HttpRequest, access: Data<Access>, payload: Payload) -> Answer {
    must_be_addressed_directly(&request)?;
    let SignInRequest { code } = validate::decode(&input::body(&request, payload, SIGN_IN_BYTES).await?)?;
    let spent =
        || Refusal::new(Code::Unauthorized, "this link has been used or has expired; `wharf ui` prints another");
    let (account, token) = access.sessions.sign_in(&code, clock::moment()).ok_or_else(spent)?;
    let sender = access.account(account)?;
    audit::name_caller(&request, &sender, "link");
    Ok(HttpResponse::Created().json(Session { token, user: sender.owner.name, admin: sender.admin }))
}
