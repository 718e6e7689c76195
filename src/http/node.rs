//! The calls about the node as a whole.

use actix_web::{
    HttpResponse,
    web::{Data, Payload},
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    access::{Access, Caller},
    errors::Answer,
};
use crate::{
    model::{self, Code, DrainRequest, LoadHistory, Refusal, Timestamp, limits},
    platform::clock,
};

/// Say that the daemon is alive
#[utoipa::path(get, path = "/healthz", security(()),
    responses((status = 200, body = String, content_type = "text/plain")))]
pub async fn alive() -> HttpResponse {
    HttpResponse::Ok().content_type("text/plain").body("ok\n")
}

/// Read the node's capacity, load and health
#[utoipa::path(get, path = "/v1/node", responses((status = 200, body = model::Node)))]
pub async fn describe(caller: Caller) -> Answer {
    caller.must_be_a_user()?;
    Ok(HttpResponse::Ok().json(caller.describe().await?))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct HistoryQuery {
    /// Only the samples after this time.
    since: Option<Timestamp>,
}

/// Read what was granted and used in the last hour
#[utoipa::path(get, path = "/v1/node/history", params(HistoryQuery), responses((status = 200, body = LoadHistory)))]
pub async fn history(caller: Caller) -> Answer {
    caller.must_be_a_user()?;
    let since = caller.query::<HistoryQuery>()?.since;
    let samples = caller.board.lock().load.iter().filter(|sample| Some(sample.time) > since).copied().collect();
    Ok(HttpResponse::Ok().json(LoadHistory { now: clock::wall(), samples }))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct QueueQuery {
    /// 100 by default, and 1,000 at most.
    limit: Option<usize>,
}

/// List what waits, why, and for how long
#[utoipa::path(get, path = "/v1/queue", params(QueueQuery), responses((status = 200, body = model::Queue)))]
pub async fn queue(caller: Caller) -> Answer {
    let limit = caller.query::<QueueQuery>()?.limit.unwrap_or(limits::DEFAULT_PAGE).min(limits::PAGE);
    Ok(HttpResponse::Ok().json(caller.queue(limit, caller.only_uid()?).await?))
}

async fn set_drain(caller: Caller, request: Option<DrainRequest>) -> Answer {
    caller.drain(request.map(|request| request.deadline.map(|span| span.0))).await?;
    caller.saved_change().await?;
    describe(caller).await
}

/// Stop admitting work (administrator)
#[utoipa::path(post, path = "/v1/drain", request_body = DrainRequest, responses((status = 200, body = model::Node)))]
pub async fn drain(caller: Caller, payload: Payload) -> Answer {
    caller.must_be_admin()?;
    let request = caller.json(payload).await?;
    set_drain(caller, Some(request)).await
}

/// Admit work again (administrator)
#[utoipa::path(delete, path = "/v1/drain", responses((status = 200, body = model::Node)))]
pub async fn undrain(caller: Caller) -> Answer {
    caller.must_be_admin()?;
    set_drain(caller, None).await
}

/// Make the daemon exit (administrator)
#[utoipa::path(post, path = "/v1/shutdown", request_body = model::ShutdownRequest,
    responses((status = 202, body = model::Node)))]
pub async fn shutdown(caller: Caller, payload: Payload) -> Answer {
    caller.must_be_admin()?;
    let (request, before) = (caller.json(payload).await?, caller.describe().await?);
    caller.shutdown(&request, &caller.sender.owner.name).await?;
    Ok(HttpResponse::Accepted().force_close().json(before))
}

#[derive(Serialize, ToSchema)]
struct NewToken {
    token: String,
}

/// Replace the caller's token, and end their dashboard sessions
#[utoipa::path(post, path = "/v1/token", responses((status = 200, body = NewToken)))]
pub async fn rotate_token(caller: Caller, access: Data<Access>) -> Answer {
    caller.must_be_a_user()?;
    let token = access.rotate(caller.account());
    let token = token.map_err(|error| Refusal::new(Code::Unhealthy, format!("could not write the token: {error}")))?;
    caller.saved_change().await?;
    Ok(HttpResponse::Ok().json(NewToken { token }))
}

/// List the actors and their restarts (administrator)
#[utoipa::path(get, path = "/v1/actors", responses((status = 200, body = Vec<model::ActorStatus>)))]
pub async fn actors(caller: Caller) -> Answer {
    caller.must_be_admin()?;
    Ok(HttpResponse::Ok().json(caller.actors()))
}

/// Inject a fault, under `--faults` (administrator)
#[utoipa::path(post, path = "/v1/faults", request_body = model::FaultRequest, responses((status = 200, body = Object)))]
pub async fn inject(caller: Caller, payload: Payload) -> Answer {
    caller.must_be_admin()?;
    if !caller.settings.faults {
        return Err(Refusal::new(Code::NotFound, "faults are served only by a daemon started with --faults").into());
    }
    caller.inject(&caller.json(payload).await?)?;
    Ok(HttpResponse::Ok().json(serde_json::json!({})))
}
