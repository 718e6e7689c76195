//! The `logs` calls. They answer from aggregated copies too, even when the record of the work is gone.

mod merged;
mod raw;
mod scope;

use std::{io, time::Duration};

use actix_web::{
    HttpResponse, HttpResponseBuilder,
    http::header,
    web::{self, Bytes},
};
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;

use self::{merged::Merged, raw::Raw, scope::Scope};
use super::{
    access::Caller,
    errors::{Answer, Refused},
};
use crate::model::{Code, LogQuery, Refusal};

/// About what is read and sent at a time.
const CHUNK_BYTES: usize = 256 << 10;
/// The least time between a follower's looks, so that a busy writer does not wake it for every line.
const PACE: Duration = Duration::from_millis(10);
/// Threads that read logs at once, however many followers wake together.
static READERS: Semaphore = Semaphore::const_new(4);

/// Read a container's output
///
/// The header `Wharf-Offset` gives the offset of the first byte.
#[utoipa::path(get, path = "/v1/allocations/{id}/containers/{name}/logs", params(LogQuery),
    responses((status = 200, content((String = "text/plain"), ("application/x-ndjson")))))]
pub async fn container(caller: Caller) -> Answer {
    let (id, query) = (scope::container(&caller).await?, query(&caller)?);
    if query.json || query.prefix {
        return merged(caller, Scope::Container(id), query).await;
    }
    let (feed, offset, first) = Raw::open(caller.node, id, query).await.map_err(unreadable)?;
    let rest = stream::try_unfold(feed, Raw::next);
    let body = stream::iter([Ok(Bytes::from(first))]).chain(rest);
    Ok(reply("text/plain; charset=utf-8").insert_header(("Wharf-Offset", offset)).streaming(body))
}

/// Read an allocation's output, merged by time
#[utoipa::path(get, path = "/v1/allocations/{id}/logs", params(LogQuery),
    responses((status = 200, content((String = "text/plain"), ("application/x-ndjson")))))]
pub async fn allocation(caller: Caller) -> Answer {
    let (id, query) = (scope::allocation(&caller).await?, query(&caller)?);
    merged(caller, Scope::Allocation(id), query).await
}

/// Read an application's output, merged by time
#[utoipa::path(get, path = "/v1/applications/{id}/logs", params(LogQuery),
    responses((status = 200, content((String = "text/plain"), ("application/x-ndjson")))))]
pub async fn application(caller: Caller) -> Answer {
    let (scope, query) = (scope::application(&caller).await?, query(&caller)?);
    merged(caller, scope, query).await
}

async fn merged(caller: Caller, scope: Scope, query: LogQuery) -> Answer {
    if query.offset.is_some() {
        return Err(
            Refusal::invalid("offset: it counts one stream of one container, and this view merges several").into()
        );
    }
    let kind = if query.json { "application/x-ndjson" } else { "text/plain; charset=utf-8" };
    let feed = Merged::open(caller.node, scope, query).await.map_err(unreadable)?;
    Ok(reply(kind).streaming(stream::try_unfold(feed, Merged::next)))
}

fn query(caller: &Caller) -> Answer<LogQuery> {
    match caller.query::<LogQuery>()? {
        LogQuery { attempt: Some(0), .. } => Err(Refusal::invalid("attempt: the first is 1").into()),
        query => Ok(query),
    }
}

/// A workload chooses these bytes, so a browser must never take them for a page.
fn reply(kind: &'static str) -> HttpResponseBuilder {
    let mut reply = HttpResponse::Ok();
    reply
        .content_type(kind)
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((header::CACHE_CONTROL, "no-store"));
    reply
}

fn unreadable(error: io::Error) -> Refused {
    Refusal::new(Code::Unhealthy, format!("could not read the logs: {error}")).into()
}

async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    let permit = READERS.acquire().await.map_err(io::Error::other)?;
    web::block(move || (work(), permit).0).await.map_err(io::Error::other)?
}
