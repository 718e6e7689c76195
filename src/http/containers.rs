//! `/v1/allocations/{id}/containers`.

use std::sync::Arc;

use actix_web::{HttpResponse, web::Payload};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    access::Caller,
    allocations, audit,
    errors::{Answer, not_found},
    input::{IdempotencyKey, StopQuery, WaitQuery, signal_number},
};
use crate::{
    actors::{Admission, Command, ContainerCommand},
    model::{
        self, Container, ContainerId, ContainerState, InputProgress, Reason, Refusal, ReplaceRequest, SignalRequest,
        Until, limits,
        records::{ContainerPhase, Ending, Entry, Then},
        validate,
    },
};

/// How long input waits for its container to start. One that waits for other work may never do so.
const START_WAIT: model::Span = model::Span::seconds(10);

fn has_reached(entry: &Entry, id: &ContainerId, until: Until) -> bool {
    let Some(container) = entry.container(&id.name) else { return true };
    match (&container.phase, until) {
        (ContainerPhase::Finished(_), _) if entry.final_outcome(container).is_none() => until == Until::Releasing,
        // The end of an allocation's last container is not told before the capacity is free.
        (ContainerPhase::Finished(_), _) => entry.verdict().is_none(),
        (_, Until::Finished) => false,
        (ContainerPhase::Stopping { stop, .. }, _) => stop.then == Then::Finish,
        (ContainerPhase::Running { ready, .. }, Until::Ready) => *ready,
        (ContainerPhase::Running { .. } | ContainerPhase::Backoff { .. }, Until::Active) => true,
        _ => false,
    }
}

pub async fn view_when(caller: &Caller, id: &ContainerId, query: &WaitQuery) -> Answer<Container> {
    let watched = id.clone();
    query.wait(|until| caller.board.until_entry(id.allocation, move |entry| has_reached(entry, &watched, until))).await;
    let view = caller
        .board
        .read(id.allocation, |entry, state| Some(state.container_view(entry, entry.container(&id.name)?)))?;
    view.flatten().ok_or_else(|| not_found(format_args!("container {id}")))
}

async fn send(caller: &Caller, id: &ContainerId, command: ContainerCommand) -> Answer<()> {
    Ok(caller.command(id.allocation, Command::Container(Some(id.name.clone()), command)).await?)
}

/// For a command that changes the record.
async fn change(caller: Caller, command: ContainerCommand) -> Answer {
    let (id, query) = (caller.container_id()?, caller.query::<WaitQuery>()?);
    send(&caller, &id, command).await?;
    let view = view_when(&caller, &id, &query).await?;
    caller.saved_change().await?;
    Ok(HttpResponse::Ok().json(view))
}

/// For a command that stores nothing.
async fn pass_on(caller: Caller, command: ContainerCommand) -> Answer {
    let id = caller.container_id()?;
    send(&caller, &id, command).await?;
    Ok(HttpResponse::Ok().json(view_when(&caller, &id, &WaitQuery::default()).await?))
}

/// Start a container in an allocation
#[utoipa::path(post, path = "/v1/allocations/{id}/containers", params(WaitQuery, IdempotencyKey),
    request_body = model::ContainerRequest, responses((status = 201, body = Container)))]
pub async fn create(caller: Caller, payload: Payload) -> Answer {
    let (allocation, query) = (caller.allocation_id()?, caller.query::<WaitQuery>()?);
    let body = caller.description(payload, limits::SMALL_BODY_BYTES).await?;
    let (sender, receipt) = (allocations::sender_within(&caller, allocation)?, caller.receipt(&body)?);
    let receipt = receipt.unwrap_or_else(|| caller.unique_receipt());
    let new = Admission::new(&caller, &sender).container(validate::decode(&body)?, allocation, receipt)?;
    let (name, repeated) = caller.add_container(allocation, new).await?;
    let id = ContainerId { allocation, name };
    audit::created(&caller.request, &id);
    let view = view_when(&caller, &id, &query).await?;
    match caller.saved().await {
        // An earlier request made it, and may have been answered.
        Err(refusal) if view.state != ContainerState::Finished && repeated => Err(refusal.into()),
        Err(refusal) if view.state != ContainerState::Finished => {
            send(&caller, &id, ContainerCommand::Stop(Ending::given(Reason::Stopped, &refusal.message))).await?;
            Err(Refusal::new(refusal.code, format!("{refusal}; the container was withdrawn, but may have begun"))
                .into())
        }
        _ => Ok(HttpResponse::Created().json(view)),
    }
}

/// Read a container
#[utoipa::path(get, path = "/v1/allocations/{id}/containers/{name}", params(WaitQuery),
    responses((status = 200, body = Container)))]
pub async fn read(caller: Caller) -> Answer {
    let (id, query) = (caller.container_id()?, caller.query::<WaitQuery>()?);
    let view = view_when(&caller, &id, &query).await?;
    caller.saved_if_awaited(&query).await;
    Ok(HttpResponse::Ok().json(view))
}

/// Stop a container
#[utoipa::path(delete, path = "/v1/allocations/{id}/containers/{name}", params(StopQuery),
    responses((status = 200, body = Container)))]
pub async fn stop(caller: Caller) -> Answer {
    let (id, query) = (caller.container_id()?, caller.query::<StopQuery>()?);
    if view_when(&caller, &id, &WaitQuery::default()).await?.state != ContainerState::Finished {
        send(&caller, &id, ContainerCommand::Stop(allocations::ending(&caller, id.allocation, &query)?)).await?;
        caller.board.hurry();
    }
    let view = view_when(&caller, &id, &query.waiting()).await?;
    caller.saved_change().await?;
    Ok(HttpResponse::Ok().json(view))
}

/// Restart a container in place
#[utoipa::path(post, path = "/v1/allocations/{id}/containers/{name}/restart", params(WaitQuery),
    responses((status = 200, body = Container)))]
pub async fn restart(caller: Caller) -> Answer {
    let by = caller.sender.owner.name.clone();
    change(caller, ContainerCommand::Restart(by)).await
}

/// Restart a container with a new command, variables or files
#[utoipa::path(post, path = "/v1/allocations/{id}/containers/{name}/replace", params(WaitQuery),
    request_body = ReplaceRequest, responses((status = 200, body = Container)))]
pub async fn replace(caller: Caller, payload: Payload) -> Answer {
    let request = caller.json::<ReplaceRequest>(payload).await?;
    validate::replacement(&request).map_err(Refusal::from)?;
    change(caller, ContainerCommand::Replace(Arc::new(request))).await
}

/// Keep a replacement for good
#[utoipa::path(post, path = "/v1/allocations/{id}/containers/{name}/commit", params(WaitQuery),
    responses((status = 200, body = Container)))]
pub async fn commit(caller: Caller) -> Answer {
    change(caller, ContainerCommand::Commit).await
}

/// Go back to what ran before a replacement
#[utoipa::path(post, path = "/v1/allocations/{id}/containers/{name}/rollback", params(WaitQuery),
    responses((status = 200, body = Container)))]
pub async fn roll_back(caller: Caller) -> Answer {
    change(caller, ContainerCommand::RollBack).await
}

/// Start a container's lease afresh
#[utoipa::path(post, path = "/v1/allocations/{id}/containers/{name}/renew",
    responses((status = 200, body = Container)))]
pub async fn renew(caller: Caller) -> Answer {
    pass_on(caller, ContainerCommand::Renew).await
}

/// Send a signal to a container
#[utoipa::path(post, path = "/v1/allocations/{id}/containers/{name}/signal", request_body = SignalRequest,
    responses((status = 200, body = Container)))]
pub async fn signal(caller: Caller, payload: Payload) -> Answer {
    let signal = signal_number(&caller.json::<SignalRequest>(payload).await?.signal)?;
    pass_on(caller, ContainerCommand::Signal(signal)).await
}

/// Resize a container's terminal
#[utoipa::path(post, path = "/v1/allocations/{id}/containers/{name}/terminal", request_body = model::TerminalSize,
    responses((status = 200, body = Container)))]
pub async fn resize_terminal(caller: Caller, payload: Payload) -> Answer {
    let size = caller.json(payload).await?;
    pass_on(caller, ContainerCommand::Resize(size)).await
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct InputQuery {
    /// Of the body's first byte. Bytes that were taken before are passed over.
    offset: u64,
    /// Close standard input after these bytes.
    end: bool,
}

/// Write to a container's standard input
#[utoipa::path(post, path = "/v1/allocations/{id}/containers/{name}/stdin", params(InputQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, body = InputProgress)))]
pub async fn input(caller: Caller, payload: Payload) -> Answer {
    let (id, query) = (caller.container_id()?, caller.query::<InputQuery>()?);
    let bytes = caller.bytes(payload, limits::SMALL_BODY_BYTES).await?;
    view_when(&caller, &id, &WaitQuery { wait: Some(Until::Active), timeout: Some(START_WAIT) }).await?;
    let offset = caller.input(id.allocation, id.name, query.offset, &bytes, query.end).await?;
    Ok(HttpResponse::Ok().json(InputProgress { offset }))
}
