//! The master's port: a page for anyone, and calls for the holders of the application's tokens.

use std::{fmt::Write, net::TcpListener, sync::Arc};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer,
    http::header::{self, ContentType},
    web::{self, Data, Json, Path, Query},
};
use serde::Deserialize;
use subtle::ConstantTimeEq;

use super::{Master, holding::Order};
use crate::{
    cluster::{Status, StopOrder},
    http::Answer,
    model::{ApplicationState, Code, Counts, Refusal, Span, yarn_ids::ContainerId},
    yarn::html,
};

const MOST_CONNECTIONS: usize = 1_024;

pub fn serve(master: Arc<Master>, listener: TcpListener) {
    let master = Data::from(master);
    let app = move || {
        App::new()
            .app_data(master.clone())
            .route("/", web::get().to(page))
            .route("/status", web::get().to(status))
            .route("/stop", web::post().to(stop))
            .route("/workers/{container}/{port}", web::post().to(worker))
    };
    let server = HttpServer::new(app).workers(1).max_connections(MOST_CONNECTIONS).disable_signals();
    let served = actix::System::new().block_on(async { server.listen(listener)?.run().await });
    served.expect("a listening socket can be served");
}

fn require(request: &HttpRequest, token: &str) -> Answer<()> {
    let given = request.headers().get(header::AUTHORIZATION).map(|value| value.as_bytes()).unwrap_or_default();
    match given.ct_eq(format!("Bearer {token}").as_bytes()).into() {
        true => Ok(()),
        false => Err(Refusal::new(Code::Unauthorized, "this needs a token of the application").into()),
    }
}

#[derive(Deserialize)]
struct Wait {
    timeout: Span,
}

/// Answers when it has ended, or after the timeout.
async fn status(master: Data<Master>, request: HttpRequest, wait: Query<Wait>) -> Answer<Json<Status>> {
    require(&request, &master.spec.client_token())?;
    let mut published = master.published.subscribe();
    let ended = published.wait_for(|status| status.application.state == ApplicationState::Finished);
    tokio::time::timeout(wait.timeout.0, ended).await.ok();
    Ok(Json(master.published.borrow().clone()))
}

/// Answers when the order is on record.
async fn stop(master: Data<Master>, request: HttpRequest, order: web::Bytes) -> Answer<Json<()>> {
    require(&request, &master.spec.client_token())?;
    let order: StopOrder = crate::model::validate::decode(&order)?;
    master.decide(|dispatcher, now| dispatcher.stop(order, now));
    master.recording.ring();
    master.published.subscribe().wait_for(|status| status.application.state != ApplicationState::Active).await.ok();
    Ok(Json(()))
}

async fn worker(master: Data<Master>, request: HttpRequest, path: Path<(ContainerId, u16)>) -> Answer<Json<()>> {
    let (id, port) = path.into_inner();
    require(&request, &master.spec.token(id))?;
    let told = master.state.lock().holders.get(&id).and_then(|(orders, _)| orders.send(Order::Listening(port)).ok());
    Ok(Json(told.ok_or_else(|| Refusal::new(Code::NotFound, format!("{id} is no longer wanted")))?))
}

/// Like the ResourceManager's own page, it is open to all, and so shows no command, variable or output.
async fn page(master: Data<Master>) -> HttpResponse {
    let Status { application, cluster } = master.published.borrow().clone();
    let Counts { total, queued, running, succeeded, failed, stopped } = application.counts;
    let mut body = format!(
        "<meta http-equiv=refresh content=5><p><progress max={total} value={}></progress> {}: of {total} tasks, \
         {queued} queued, {running} running, {succeeded} succeeded, {failed} failed and {stopped} stopped.\
         <table><tr><th>Host<th>Running<th>Ended",
        succeeded + failed + stopped,
        application.state,
    );
    for (host, tasks) in &cluster.hosts {
        write!(body, "<tr><td>{}<td>{}<td>{}", html::text(host), tasks.running, tasks.ended).ok();
    }
    write!(body, "</table><p>For more: <code>wharf show {}</code>", application.id).ok();
    let title =
        application.name.map_or_else(|| application.id.to_string(), |name| format!("{name}: {}", application.id));
    HttpResponse::Ok().content_type(ContentType::html()).body(html::top(&title) + &body)
}
