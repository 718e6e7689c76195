//! `/v1/events`: server-sent events, resumable by id.

use std::{convert::Infallible, fmt::Write, time::Duration};

use actix_web::{HttpResponse, http::header, web::Bytes};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    access::Caller,
    errors::{Answer, not_found},
};
use crate::model::{Event, Name, Refusal, ShownId};

/// A comment is sent after this much quiet, which also finds out a client that has gone.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// The pause between batches, so that a busy node is not woken per event and reader.
const PACE: Duration = Duration::from_millis(5);

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct EventQuery {
    /// The id of the last event seen. Without it, the stream begins now.
    after: Option<u64>,
    allocation: Option<ShownId>,
    application: Option<Name>,
}

fn frames(events: &[Event]) -> Bytes {
    let mut text = String::new();
    for event in events {
        _ = write!(
            text,
            "id: {}\ndata: {}\n\n",
            event.id,
            serde_json::to_string(event).expect("events are plain data")
        );
    }
    text.into()
}

/// Follow changes of state
///
/// The `data` of each server-sent event is an `Event`.
#[utoipa::path(get, path = "/v1/events", params(EventQuery),
    responses((status = 200, content_type = "text/event-stream")))]
pub async fn stream(caller: Caller) -> Answer {
    let query = caller.query::<EventQuery>()?;
    let (confined, allocation) =
        (caller.sender.confined, caller.sender.confined.map(ShownId::Own).or(query.allocation));
    let uid = if confined.is_some() { Some(caller.sender.owner.uid) } else { caller.only_uid()? };
    let application = query.application.map(|name| {
        let found = caller.find_application(&caller.sender, name.as_str())?;
        found.map(|record| record.id).ok_or_else(|| not_found(format_args!("application {name}")))
    });
    let application = application.transpose()?;
    let wanted = move |owner: Option<u32>, event: &Event| {
        uid.zip(owner).is_none_or(|(uid, owner)| uid == owner)
            && allocation.is_none_or(|id| [event.allocation, event.number.map(ShownId::Own)].contains(&Some(id)))
            && application.is_none_or(|id| event.application == Some(id))
    };
    let resumed =
        caller.request.headers().get("last-event-id").map(|text| text.to_str().ok().and_then(|id| id.parse().ok()));
    let resumed =
        resumed.map(|id| id.ok_or_else(|| Refusal::invalid("Last-Event-ID must be an event's id"))).transpose()?;
    let cursor = resumed.or(query.after).unwrap_or_else(|| caller.board.lock().last_event());
    let batches = stream::unfold((caller.node, cursor), move |(node, mut cursor)| async move {
        tokio::time::sleep(PACE).await;
        let events = tokio::time::timeout(KEEP_ALIVE, node.board.next_events(&mut cursor, wanted)).await;
        Some((events.map_or(Bytes::from_static(b":\n\n"), |events| frames(&events)), (node, cursor)))
    });
    // The opening id lets a client resume even if it is cut off before the first event.
    let body = stream::iter([Bytes::from(format!("id: {cursor}\n\n"))]).chain(batches).map(Ok::<_, Infallible>);
    Ok(HttpResponse::Ok()
        .content_type("text/event-stream")
        .insert_header((header::CACHE_CONTROL, "no-store"))
        .streaming(body))
}
