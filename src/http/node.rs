//! The calls about the node as a whole.

use actix_web::{
    HttpResponse,
    web::{Data, Payload},
};
use serde::Deserialize;

use super::{
    access::{Access, Caller},
    errors::Answer,
};
use crate::model::{Code, DrainRequest, Refusal, limits};

pub async fn alive() -> HttpResponse {
    HttpResponse::Ok().content_type("text/plain").body("ok\n")
}

pub async fn describe(caller: Caller) -> Answer {
    caller.must_be_a_user()?;
    Ok(HttpResponse::Ok().json(caller.describe().await?))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct QueueQuery {
    limit: Option<usize>,
}

pub async fn queue(caller: Caller) -> Answer {
    let limit = caller.query::<QueueQuery>()?.limit.unwrap_or(limits::DEFAULT_PAGE).min(limits::PAGE);
    Ok(HttpResponse::Ok().json(caller.queue(limit, caller.only_uid()?).await?))
}

async fn set_drain(caller: Caller, request: Option<DrainRequest>) -> Answer {
    caller.drain(request.map(|request| request.deadline.map(|span| span.0))).await?;
    caller.saved_change().await?;
    describe(caller).await
}

pub async fn drain(caller: Caller, payload: Payload) -> Answer {
    caller.must_be_admin()?;
    let request = caller.json(payload).await?;
    set_drain(caller, Some(request)).await
}

pub async fn undrain(caller: Caller) -> Answer {
    caller.must_be_admin()?;
    set_drain(caller, None).await
}

pub async fn shutdown(caller: Caller, payload: Payload) -> Answer {
    caller.must_be_admin()?;
    let (request, before) = (caller.json(payload).await?, caller.describe().await?);
    caller.shutdown(&request, &caller.sender.owner.name).await?;
    Ok(HttpResponse::Accepted().force_close().json(before))
}

pub async fn rotate_token(caller: Caller, access: Data<Access>) -> Answer {
    caller.must_be_a_user()?;
    let token = access.rotate((caller.sender.user.uid, caller.sender.user.gid));
    let token = token.map_err(|error| Refusal::new(Code::Unhealthy, format!("could not write the token: {error}")))?;
    caller.saved_change().await?;
    Ok(HttpResponse::Ok().json(serde_json::json!({ "token": token })))
}

pub async fn actors(caller: Caller) -> Answer {
    caller.must_be_admin()?;
    Ok(HttpResponse::Ok().json(caller.actors()))
}

pub async fn inject(caller: Caller, payload: Payload) -> Answer {
    caller.must_be_admin()?;
    if !caller.settings.faults {
        return Err(Refusal::new(Code::NotFound, "faults are served only by a daemon started with --faults").into());
    }
    caller.inject(&caller.json(payload).await?)?;
    Ok(HttpResponse::Ok().json(serde_json::json!({})))
}
