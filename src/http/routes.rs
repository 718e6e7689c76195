//! Which handler serves which path. Paths are tried in order, so the busiest come first.

use actix_web::{
    HttpRequest, Resource,
    web::{self, ServiceConfig, delete, get, patch, post},
};

use super::{allocations, applications, containers, errors::Answer, events, logs, node};
use crate::model::{Code, Refusal};

fn at(path: &str) -> Resource {
    web::resource(path).default_service(web::to(async |request: HttpRequest| -> Answer {
        Err(Refusal::new(Code::MethodNotAllowed, format!("{} does not take {}", request.path(), request.method()))
            .into())
    }))
}

pub fn all(config: &mut ServiceConfig) {
    config
        .service(at("/v1/allocations").route(post().to(allocations::create)).route(get().to(allocations::list)))
        .configure(one_allocation)
        .service(at("/v1/applications").route(post().to(applications::create)).route(get().to(applications::list)))
        .service(at("/v1/applications/{id}").route(get().to(applications::read)).route(delete().to(applications::stop)))
        .service(at("/v1/applications/{id}/retry").route(post().to(applications::retry)))
        .service(at("/v1/applications/{id}/logs").route(get().to(logs::application)))
        .service(at("/v1/node").route(get().to(node::describe)))
        .service(at("/v1/queue").route(get().to(node::queue)))
        .service(at("/v1/events").route(get().to(events::stream)))
        .service(at("/v1/drain").route(post().to(node::drain)).route(delete().to(node::undrain)))
        .service(at("/v1/shutdown").route(post().to(node::shutdown)))
        .service(at("/v1/token").route(post().to(node::rotate_token)))
        .service(at("/v1/actors").route(get().to(node::actors)))
        .service(at("/v1/faults").route(post().to(node::inject)))
        .service(at("/healthz").route(get().to(node::alive)))
        .default_service(web::to(async |request: HttpRequest| -> Answer {
            Err(Refusal::new(Code::NotFound, format!("there is nothing at {}", request.path())).into())
        }));
}

/// All that the holder of an allocation's token can reach.
pub fn one_allocation(config: &mut ServiceConfig) {
    let container = web::scope("/containers/{name}")
        .service(at("").route(get().to(containers::read)).route(delete().to(containers::stop)))
        .service(at("/logs").route(get().to(logs::container)))
        .service(at("/stdin").route(post().to(containers::input)))
        .service(at("/renew").route(post().to(containers::renew)))
        .service(at("/signal").route(post().to(containers::signal)))
        .service(at("/restart").route(post().to(containers::restart)))
        .service(at("/replace").route(post().to(containers::replace)))
        .service(at("/commit").route(post().to(containers::commit)))
        .service(at("/rollback").route(post().to(containers::roll_back)))
        .service(at("/terminal").route(post().to(containers::resize_terminal)));
    let whole = at("").route(get().to(allocations::read)).route(delete().to(allocations::release));
    config.service(
        web::scope("/v1/allocations/{id}")
            .service(whole.route(patch().to(allocations::resize)))
            .service(at("/containers").route(post().to(containers::create)))
            .service(at("/renew").route(post().to(allocations::renew)))
            .service(at("/pause").route(post().to(allocations::pause)))
            .service(at("/resume").route(post().to(allocations::resume)))
            .service(at("/signal").route(post().to(allocations::signal)))
            .service(at("/restart").route(post().to(allocations::restart)))
            .service(at("/logs").route(get().to(logs::allocation)))
            .service(at("/files").route(post().to(allocations::localize)))
            .service(container),
    );
}
