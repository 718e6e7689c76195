//! `/v1/allocations/{id}/sequence`: short tasks one after another, for one call and one sync.

use actix_web::{HttpResponse, web::Payload};
use tokio::time::Instant;

use super::{access::Caller, allocations, audit, containers::view_when, errors::Answer, input::WaitQuery};
use crate::{
    actors::Admission,
    model::{
        Code, ContainerId, ContainerRequest, ContainerState, Refusal, SequenceReply, SequenceRequest, SequenceStep,
        Span, Until, limits, validate,
    },
};

/// Run containers one after another
///
/// It answers when all have finished or `timeout` has passed, with those that were started. None is started in the
/// second half of that time, nor after the answer. A name that exists is not started again, so the call can be repeated.
#[utoipa::path(post, path = "/v1/allocations/{id}/sequence", request_body = SequenceRequest,
    responses((status = 200, body = SequenceReply)))]
pub async fn run(caller: Caller, payload: Payload) -> Answer {
    let allocation = caller.allocation_id()?;
    let request: SequenceRequest = validate::decode(&caller.description(payload, limits::SMALL_BODY_BYTES).await?)?;
    validate::sequence(&request).map_err(Refusal::from)?;
    let (sender, began, timeout) =
        (allocations::sender_within(&caller, allocation)?, Instant::now(), request.timeout.0);
    let mut started: Vec<SequenceStep> = Vec::new();
    for task in request.tasks {
        let id = ContainerId { allocation, name: task.name };
        let exists = || -> Answer<bool> {
            Ok(caller.board.read(allocation, |entry, _| entry.container(&id.name).is_some())? == Some(true))
        };
        let in_time = started
            .last()
            .is_none_or(|last| last.container.state == ContainerState::Finished && began.elapsed() < timeout / 2);
        let added: Answer<bool> = if in_time {
            let (name, index, item) = (Some(id.name.clone()), task.index, task.item);
            let container = ContainerRequest { name, index, item, ..request.container.clone() };
            let new = Admission::new(&caller, &sender).container(container, allocation, caller.unique_receipt())?;
            match caller.add_container(allocation, new).await {
                Err(refusal) if refusal.code == Code::Conflict && exists()? => Ok(true),
                Err(refusal) if started.is_empty() => Err(refusal.into()),
                added => Ok(added.is_ok()),
            }
        } else {
            exists()
        };
        if !added? {
            break;
        }
        let left = timeout.saturating_sub(began.elapsed());
        let container =
            view_when(&caller, &id, &WaitQuery { wait: Some(Until::Finished), timeout: Some(Span(left)) }).await?;
        // The directory is made at the first byte.
        started.push(SequenceStep { container, printed: caller.layout.container_logs(&id).exists() });
    }
    audit::created(&caller.request, started.len());
    caller.saved_change().await?;
    Ok(HttpResponse::Ok().json(SequenceReply { started }))
}
