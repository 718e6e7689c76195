//! `/v1/applications`.

use actix_web::{
    HttpResponse,
    web::{self, Payload},
};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    access::Caller,
    allocations, audit,
    errors::{Answer, not_found},
    input::{IdempotencyKey, StopQuery, WaitQuery},
};
use crate::{
    actors::Admission,
    model::{
        self, Application, ApplicationId, Code, Reason, Refusal, Span, Until, limits,
        records::{ApplicationRecord, Ending},
        validate,
    },
};

/// A body up to this size is read on the worker's own thread.
const QUICK_BYTES: usize = 64 << 10;
/// How often a wait for `active` or `ready` looks, since members' changes wake nobody.
const LOOK: std::time::Duration = std::time::Duration::from_millis(20);

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct CreateQuery {
    wait: Option<Until>,
    timeout: Option<Span>,
    /// Check it and store nothing.
    dry_run: bool,
}

async fn reached(caller: &Caller, id: ApplicationId, until: Until) {
    if let Until::Releasing | Until::Finished = until {
        return caller.board.until_settled(id).await;
    }
    while caller.board.application(id).ok().flatten().is_some_and(|record| !has_reached(caller, &record, until)) {
        tokio::time::sleep(LOOK).await;
    }
}

fn has_reached(caller: &Caller, record: &ApplicationRecord, until: Until) -> bool {
    record.counts.queued == 0 && (until == Until::Active || caller.board.lock().is_ready(record))
}

async fn view_when(caller: &Caller, id: ApplicationId, query: &WaitQuery) -> Answer<Application> {
    query.wait(|until| reached(caller, id, until)).await;
    let record = caller.board.application(id)?.ok_or_else(|| not_found(format_args!("application {id}")))?;
    Ok(caller.application(record).await?)
}

/// Submit an array or a job
#[utoipa::path(post, path = "/v1/applications", params(CreateQuery, IdempotencyKey),
    request_body = model::ApplicationRequest,
    responses((status = 201, body = Application), (status = 200, body = Application, description = "A dry run")))]
pub async fn create(caller: Caller, payload: Payload) -> Answer {
    caller.must_be_a_user()?;
    let (query, body) = (caller.query::<CreateQuery>()?, caller.description(payload, limits::BODY_BYTES).await?);
    let receipt = caller.receipt(&body)?.unwrap_or_else(|| caller.unique_receipt());
    let (node, sender, quick) = (caller.node.clone(), caller.sender.clone(), body.len() <= QUICK_BYTES);
    let admit = move || Admission::new(&node, &sender).application(validate::decode(&body)?, receipt);
    let work = if quick {
        admit()
    } else {
        web::block(admit).await.map_err(|error| Refusal::new(Code::Retry, error.to_string()))?
    }?;
    if query.dry_run {
        let record = caller.rehearse(work).await?.ok_or_else(|| not_found("such application any more"))?;
        return Ok(HttpResponse::Ok().json(Application::from(record)));
    }
    let (made, rows, ids) = (work.subject().1, work.rows(), work.ids());
    let id = ApplicationId(caller.submit(work).await?.number);
    audit::created(&caller.request, id);
    if let Err(refusal) = caller.saved().await {
        // None of it starts before it is saved. A repeated request has made nothing, and so ends nothing.
        let ending = Ending::given(Reason::Stopped, &refusal.message).by("wharf");
        match caller.board.application(id)?.filter(|_| id.0 == made) {
            Some(record) => caller.stop_application(record, ending).await?,
            None => caller.withdraw(ids, ending).await?,
        }
        return Err(refusal.into());
    }
    caller.start_saved(rows).await;
    let query = WaitQuery { wait: query.wait, timeout: query.timeout };
    let view = view_when(&caller, id, &query).await?;
    caller.saved_if_awaited(&query).await;
    Ok(HttpResponse::Created().json(view))
}

/// List applications
#[utoipa::path(get, path = "/v1/applications", params(model::ListQuery),
    responses((status = 200, body = model::ApplicationPage)))]
pub async fn list(caller: Caller) -> Answer {
    Ok(HttpResponse::Ok().json(caller.applications(allocations::filter(&caller)?).await?))
}

/// Read an application
#[utoipa::path(get, path = "/v1/applications/{id}", params(WaitQuery), responses((status = 200, body = Application)))]
pub async fn read(caller: Caller) -> Answer {
    let (record, query) = (caller.application_record()?, caller.query::<WaitQuery>()?);
    let view = view_when(&caller, record.id, &query).await?;
    caller.saved_if_awaited(&query).await;
    Ok(HttpResponse::Ok().json(view))
}

/// Stop all that is in an application
#[utoipa::path(delete, path = "/v1/applications/{id}", params(StopQuery),
    responses((status = 200, body = Application)))]
pub async fn stop(caller: Caller) -> Answer {
    let (record, query) = (caller.application_record()?, caller.query::<StopQuery>()?);
    let (id, ending) = (record.id, query.ending(&caller, &record.owner));
    caller.stop_application(record, ending).await?;
    caller.board.hurry();
    let view = view_when(&caller, id, &query.waiting()).await?;
    caller.saved_change().await?;
    Ok(HttpResponse::Ok().json(view))
}

/// Run again what failed in an application
#[utoipa::path(post, path = "/v1/applications/{id}/retry", params(WaitQuery),
    responses((status = 200, body = Application)))]
pub async fn retry(caller: Caller) -> Answer {
    let (id, query) = (caller.application_record()?.id, caller.query::<WaitQuery>()?);
    let rows = caller.retry(id).await?;
    caller.saved_change().await?;
    caller.start_saved(rows).await;
    let view = view_when(&caller, id, &query).await?;
    caller.saved_if_awaited(&query).await;
    Ok(HttpResponse::Ok().json(view))
}
