//! `/openapi.json`: what the handlers say of themselves, and what holds for all of them.

use actix_web::HttpResponse;
use utoipa::{
    OpenApi as _, ToSchema,
    openapi::{
        Content, InfoBuilder, ObjectBuilder, OpenApi, Ref, Required, ResponseBuilder, Type,
        path::{Operation, ParameterBuilder, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};

use super::{access::Caller, errors::Answer, routes};
use crate::model::{self, ErrorBody};

const DESCRIPTION: &str =
    "The API is the same on the Unix socket, which knows its caller, and on TCP, which needs a token.";

/// The types that only queries, streams and errors use, which utoipa does not find by itself.
#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(
    ErrorBody,
    model::Until,
    model::Selection,
    model::Order,
    model::Stream,
    model::Event,
    model::LogPiece
)))]
struct Others;

/// This document
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, body = Object)))]
pub async fn read(_: Caller) -> Answer {
    // Built for each call and not kept: it is seldom asked for, and would add to the daemon's resting size.
    let text = document().to_pretty_json().expect("a schema is plain data") + "\n";
    Ok(HttpResponse::Ok().content_type("application/json").body(text))
}

fn document() -> OpenApi {
    let mut api = routes::Described::openapi().merge_from(Others::openapi());
    api.info =
        InfoBuilder::new().title("Wharf").version(env!("CARGO_PKG_VERSION")).description(Some(DESCRIPTION)).build();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("token", bearer);
    api.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    for (path, item) in &mut api.paths.paths {
        let operations = [&mut item.get, &mut item.post, &mut item.patch, &mut item.delete];
        operations.into_iter().flatten().for_each(|operation| complete(path, operation));
    }
    api
}

fn complete(path: &str, operation: &mut Operation) {
    // Handlers' names repeat, so each gets that of its module in front.
    let module = operation.tags.iter().flatten().next().cloned().unwrap_or_default();
    operation.operation_id = operation.operation_id.take().map(|name| format!("{module}_{name}"));

    let id = if path.starts_with("/v1/applications") { ("An id or a name", "app-1") } else { ("The allocation", "1") };
    for (name, (meaning, example)) in [("name", ("The container's name", "main")), ("id", id)] {
        if path.contains(&format!("{{{name}}}")) {
            let parameter = ParameterBuilder::new().name(name).parameter_in(ParameterIn::Path).required(Required::True);
            let text = ObjectBuilder::new().schema_type(Type::String).examples([example]);
            let parameter = parameter.description(Some(meaning)).schema(Some(text)).build();
            operation.parameters.get_or_insert_default().insert(0, parameter.into());
        }
    }

    for (status, meaning) in [("4XX", "Refused"), ("503", "Draining, unhealthy, or caught in a restart")] {
        let body = Content::new(Some(Ref::from_schema_name(ErrorBody::name())));
        let response = ResponseBuilder::new().description(meaning).content("application/json", body).build();
        operation.responses.responses.insert(status.into(), response.into());
    }
}
