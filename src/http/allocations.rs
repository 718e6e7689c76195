//! `/v1/allocations`.

use std::sync::Arc;

use actix_web::{HttpResponse, web::Payload};

use super::{
    access::{Caller, secret},
    audit,
    errors::{Answer, not_found},
    input::{IdempotencyKey, StopQuery, WaitQuery, signal_number},
};
use crate::{
    actors::{Admission, Command, ContainerCommand, Sender, board::Filter},
    model::{
        self, Allocation, AllocationId, AllocationState, Class, Code, ListQuery, LocalizeRequest, Reason, Refusal,
        RenewRequest, ResizeRequest, SignalRequest, Until, limits,
        records::{AllocationPhase, AllocationSpec, Ending, Entry},
        validate,
    },
};

fn has_reached(entry: &Entry, until: Until) -> bool {
    let releasing = matches!(entry.allocation.phase, AllocationPhase::Releasing(_));
    match until {
        Until::Active => entry.allocation.is_granted(),
        Until::Ready => releasing || (entry.may_launch() && entry.unfinished().all(|container| container.is_ready())),
        Until::Releasing => releasing,
        Until::Finished => false,
    }
}

async fn wait(caller: &Caller, id: AllocationId, query: &WaitQuery) {
    query.wait(|until| caller.board.until_entry(id, move |entry| has_reached(entry, until))).await;
}

async fn view(caller: &Caller, id: AllocationId) -> Answer<Allocation> {
    caller.allocation(id).await?.ok_or_else(|| not_found(format_args!("allocation {id}")))
}

/// Answers a change once it is on disk.
async fn acknowledge(caller: &Caller, id: AllocationId) -> Answer {
    let view = view(caller, id).await?;
    caller.saved_change().await?;
    Ok(HttpResponse::Ok().json(view))
}

async fn order(caller: Caller, command: Command) -> Answer {
    let id = caller.allocation_id()?;
    caller.command(id, command).await?;
    acknowledge(&caller, id).await
}

/// Request an allocation
#[utoipa::path(post, path = "/v1/allocations", params(WaitQuery, IdempotencyKey),
    request_body = model::AllocationRequest, responses((status = 201, body = Allocation)))]
pub async fn create(caller: Caller, payload: Payload) -> Answer {
    caller.must_be_a_user()?;
    let (query, body) = (caller.query::<WaitQuery>()?, caller.description(payload, limits::SMALL_BODY_BYTES).await?);
    let (receipt, mut token) = (caller.receipt(&body)?, None);
    let work = Admission::new(&caller, &caller.sender).allocation(validate::decode(&body)?, |record| {
        token = Some(format!("{}.{}", record.id, secret()));
        (record.token, record.receipt) = (token.clone(), receipt);
    })?;
    let made = work.subject().1;
    let submitted = caller.submit(work).await?;
    let id = AllocationId(submitted.number);
    audit::created(&caller.request, id);
    if submitted.repeated {
        token = caller.board.read(id, |entry, _| entry.allocation.token.clone())?.flatten();
    }
    wait(&caller, id, &query).await;
    let view = view(&caller, id).await?;
    match caller.saved().await {
        // An earlier request made it, and may have been answered.
        Err(refusal) if view.state != AllocationState::Released && id.0 != made => Err(refusal.into()),
        Err(refusal) if view.state != AllocationState::Released => {
            // Its caller will not hear its id, so nobody else would ever end it.
            caller.command(id, Command::End(Ending::given(Reason::Stopped, &refusal.message).by("wharf"))).await?;
            Err(Refusal::new(refusal.code, format!("{refusal}; the request was withdrawn, but may have begun")).into())
        }
        _ => Ok(HttpResponse::Created().json(Allocation { token, ..view })),
    }
}

pub fn filter(caller: &Caller) -> Answer<Filter> {
    let (uid, query) = (caller.only_uid()?, caller.query::<ListQuery>()?);
    let application = query.application.as_ref().map(|name| {
        caller
            .find_application(&caller.sender, name.as_str())?
            .ok_or_else(|| not_found(format_args!("application {name}")))
    });
    Ok(Filter { uid, application: application.transpose()?, query })
}

/// List allocations
#[utoipa::path(get, path = "/v1/allocations", params(ListQuery),
    responses((status = 200, body = model::AllocationPage)))]
pub async fn list(caller: Caller) -> Answer {
    Ok(HttpResponse::Ok().json(caller.allocations(filter(&caller)?).await?))
}

/// Read an allocation
#[utoipa::path(get, path = "/v1/allocations/{id}", params(WaitQuery), responses((status = 200, body = Allocation)))]
pub async fn read(caller: Caller) -> Answer {
    let (id, query) = (caller.allocation_id()?, caller.query::<WaitQuery>()?);
    wait(&caller, id, &query).await;
    let view = view(&caller, id).await?;
    caller.saved_if_awaited(&query).await;
    Ok(HttpResponse::Ok().json(view))
}

fn spec(caller: &Caller, id: AllocationId) -> Answer<Arc<AllocationSpec>> {
    caller
        .board
        .read(id, |entry, _| entry.allocation.spec.clone())?
        .ok_or_else(|| not_found(format_args!("allocation {id}")))
}

pub fn ending(caller: &Caller, id: AllocationId, query: &StopQuery) -> Answer<Ending> {
    Ok(query.ending(caller, &spec(caller, id)?.owner))
}

/// Work in an allocation runs as its user, whoever starts it.
pub fn sender_within(caller: &Caller, id: AllocationId) -> Answer<Sender> {
    Ok(Sender { user: spec(caller, id)?.user.clone(), ..caller.sender.clone() })
}

/// Stop all that runs in an allocation, and release it
#[utoipa::path(delete, path = "/v1/allocations/{id}", params(StopQuery), responses((status = 200, body = Allocation)))]
pub async fn release(caller: Caller) -> Answer {
    let (id, query) = (caller.allocation_id()?, caller.query::<StopQuery>()?);
    caller.command(id, Command::End(ending(&caller, id, &query)?)).await?;
    caller.board.hurry();
    wait(&caller, id, &query.waiting()).await;
    acknowledge(&caller, id).await
}

/// Change an allocation's resources or class
#[utoipa::path(patch, path = "/v1/allocations/{id}", request_body = ResizeRequest,
    responses((status = 200, body = Allocation)))]
pub async fn resize(caller: Caller, payload: Payload) -> Answer {
    let (id, request) = (caller.allocation_id()?, caller.json::<ResizeRequest>(payload).await?);
    validate::resources(&request.resources).map_err(Refusal::from)?;
    if caller.board.read(id, |entry, _| entry.allocation.outside.is_some())? == Some(true) {
        return Err(Refusal::new(Code::Forbidden, "YARN granted this allocation, so only YARN can resize it").into());
    }
    let spec = spec(&caller, id)?;
    let promotes = request.class == Some(Class::Guaranteed) && spec.class != Class::Guaranteed;
    if caller.sender.confined.is_some()
        && (promotes || request.resources.over(&spec.resources).exceeds(&spec.resources))
    {
        return Err(Refusal::new(Code::Forbidden, "an allocation's token can't grow or promote it").into());
    }
    caller.resize(id, request).await?;
    acknowledge(&caller, id).await
}

/// Start an allocation's lease afresh
#[utoipa::path(post, path = "/v1/allocations/{id}/renew", request_body = RenewRequest,
    responses((status = 200, body = Allocation)))]
pub async fn renew(caller: Caller, payload: Payload) -> Answer {
    let (id, request) = (caller.allocation_id()?, caller.json::<RenewRequest>(payload).await?);
    caller.command(id, Command::Renew(request.lease)).await?;
    // A plain renewal stores nothing, so it works while the disk is full.
    match request.lease {
        Some(_) => acknowledge(&caller, id).await,
        None => Ok(HttpResponse::Ok().json(view(&caller, id).await?)),
    }
}

/// Freeze an allocation's processes
#[utoipa::path(post, path = "/v1/allocations/{id}/pause", responses((status = 200, body = Allocation)))]
pub async fn pause(caller: Caller) -> Answer {
    order(caller, Command::Pause).await
}

/// Thaw a paused allocation
#[utoipa::path(post, path = "/v1/allocations/{id}/resume", responses((status = 200, body = Allocation)))]
pub async fn resume(caller: Caller) -> Answer {
    order(caller, Command::Resume).await
}

/// Send a signal to every container
#[utoipa::path(post, path = "/v1/allocations/{id}/signal", request_body = SignalRequest,
    responses((status = 200, body = Allocation)))]
pub async fn signal(caller: Caller, payload: Payload) -> Answer {
    let signal = signal_number(&caller.json::<SignalRequest>(payload).await?.signal)?;
    order(caller, Command::Container(None, ContainerCommand::Signal(signal))).await
}

/// Restart every container in place
#[utoipa::path(post, path = "/v1/allocations/{id}/restart", responses((status = 200, body = Allocation)))]
pub async fn restart(caller: Caller) -> Answer {
    let by = caller.sender.owner.name.clone();
    order(caller, Command::Container(None, ContainerCommand::Restart(by))).await
}

/// Add or replace files
#[utoipa::path(post, path = "/v1/allocations/{id}/files", request_body = LocalizeRequest,
    responses((status = 200, body = Allocation)))]
pub async fn localize(caller: Caller, payload: Payload) -> Answer {
    let files = caller.json::<LocalizeRequest>(payload).await?.files;
    validate::files(&files).map_err(Refusal::from)?;
    order(caller, Command::Localize(files)).await
}
