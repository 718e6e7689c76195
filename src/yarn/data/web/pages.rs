//! The pages for browsers.

use actix_web::{
    HttpResponse,
    http::header::ContentType,
    web::{Path, Query},
};
use bytes::Bytes;
use futures_util::TryStreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::{WebError, caller::Caller, container_id, content, services};
use crate::model::Size;
use crate::yarn::html::{escape, text, top};

/// What the link to a log shows of it.
const TAIL_BYTES: i64 = 4_096;
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.').remove(b':');

/// An absolute path that is safe in a header and in an attribute.
pub fn link(parts: &[&str]) -> String {
    parts.iter().map(|part| format!("/{}", utf8_percent_encode(part, ESCAPED_IN_PATHS))).collect()
}

fn page(title: &str, body: &str) -> HttpResponse {
    HttpResponse::Ok().content_type(ContentType::html()).body(top(title) + body)
}

pub async fn node(caller: Caller) -> HttpResponse {
    let facts = caller.node.node.lock().clone();
    let health = facts.trouble.map_or("Healthy".into(), |trouble| format!("Unhealthy: {}", text(&trouble)));
    let mut body =
        format!("<p>{} MB and {} vcores for YARN. {health}.", facts.resource.memory_mb, facts.resource.vcores);
    body += "<table><tr><th>Container<th>User<th>State<th>MB<th>vcores";
    for (user, status) in services::live(&caller, |_| true) {
        let (id, size) = (status.id.to_string(), status.resource);
        let (logs, state) = (link(&["node", "containerlogs", &id, &user]), services::state(&status));
        let user = text(&user);
        body += &format!(
            "<tr><td><a href=\"{logs}\">{id}</a><td>{user}<td>{state}<td>{}<td>{}",
            size.memory_mb, size.vcores
        );
    }
    page(&format!("Wharf on {}", facts.id), &(body + "</table>"))
}

fn at_log_server(caller: &Caller, id: &str, rest: &[&str]) -> Option<String> {
    let server = caller.node.settings.web.log_server.as_deref()?.trim_end_matches('/');
    let node = caller.node.node.lock().id.to_string();
    Some(format!("{server}{}{}", link(&[&node, id, id]), link(rest)))
}

pub async fn log_list(caller: Caller, path: Path<(String, String)>) -> Result<HttpResponse, WebError> {
    let (id, user) = &*path;
    let files = content::list(&caller, container_id(id)?).await;
    let mut body = String::from("<table><tr><th>Log<th>Size<th>Last written");
    for file in files.map_err(|error| error.or_moved(at_log_server(&caller, id, &[user])))? {
        let target = link(&["node", "containerlogs", id, user, &file.name]);
        let (name, size) = (text(&file.name), Size(file.length).rounded());
        body += &format!("<tr><td><a href=\"{target}?start=-{TAIL_BYTES}\">{name}</a><td>{size}<td>{}", file.modified);
    }
    Ok(page(&format!("Logs of {id}"), &(body + "</table>")))
}

#[derive(Deserialize)]
pub struct Part {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn log(
    caller: Caller,
    path: Path<(String, String, String)>,
    part: Query<Part>,
) -> Result<HttpResponse, WebError> {
    let (id, user, name) = &*path;
    let log = content::open(&caller, container_id(id)?, name).await;
    let log = log.map_err(|error| error.or_moved(at_log_server(&caller, id, &[user, name])))?;
    let range = log.position(part.start.unwrap_or(-TAIL_BYTES))..log.position(part.end.unwrap_or(i64::MAX));
    let mut before = top(&format!("{name} of {id}"));
    before += &format!("<p><a href=\"{}\">All logs</a>.", link(&["node", "containerlogs", id, user]));
    if range != (0..log.length) {
        let shown = range.end.saturating_sub(range.start);
        before += &format!(" Showing {shown} of {} bytes: <a href=\"?start=0\">show all</a>.", log.length);
    }
    let body = log.read(range).map_ok(|piece| Bytes::from(escape(&piece)));
    let whole = content::between(before + "<pre>\n", body, "</pre>".into());
    Ok(HttpResponse::Ok().content_type(ContentType::html()).streaming(whole))
}
