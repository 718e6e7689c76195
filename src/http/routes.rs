//! The list of calls. A handler's own annotation gives both its route and its place in the schema.

use actix_web::{
    FromRequest, Handler, HttpRequest, Responder, Route,
    http::{Method, header},
    web::{self, ServiceConfig},
};
use utoipa::openapi::HttpMethod;

use super::{
    allocations, applications, audit, containers, dashboard,
    errors::{Answer, Refused},
    events, logs, metrics, node, schema, sequence,
};
use crate::model::{Code, Refusal};

macro_rules! calls {
    ($($module:ident::{$($handler:ident),+},)+) => {
        #[derive(utoipa::OpenApi)]
        #[openapi(paths($($($module::$handler),+),+))]
        pub struct Described;

        fn calls() -> Vec<Call> {
            pastey::paste! { vec![$($(Call::of::<$module::[<__path_ $handler>], _, _>($module::$handler)),+),+] }
        }
    };
}

calls! {
    allocations::{create, list, read, release, resize, renew, pause, resume, signal, restart, localize},
    containers::{create, read, stop, input, renew, signal, restart, replace, commit, roll_back, resize_terminal},
    sequence::{run},
    logs::{container, allocation, application},
    applications::{create, list, read, stop, retry},
    node::{describe, history, queue, drain, undrain, shutdown, rotate_token, actors, inject, alive},
    events::{stream},
    metrics::{read},
    schema::{read},
    dashboard::{link, sign_in},
}

/// These carry a stream or a heartbeat. An audit line for each would drown the rest.
const UNAUDITED: [&str; 3] = ["/stdin", "/terminal", "/renew"];

struct Call {
    path: String,
    method: Method,
    route: Route,
}

impl Call {
    fn of<P: utoipa::Path, H: Handler<A, Output: Responder + 'static>, A: FromRequest + 'static>(handler: H) -> Self {
        let method = match P::methods()[..] {
            [HttpMethod::Get] => Method::GET,
            [HttpMethod::Post] => Method::POST,
            [HttpMethod::Patch] => Method::PATCH,
            [HttpMethod::Delete] => Method::DELETE,
            _ => unreachable!("a handler serves one of these methods"),
        };
        Self { path: P::path(), route: web::method(method.clone()).to(handler), method }
    }
}

fn mount(config: &mut ServiceConfig, mut calls: Vec<Call>) {
    // Paths are tried in order. Fixed ones cost next to nothing, and of the others the short ones are the busiest.
    calls.sort_by_key(|call| (call.path.contains('{'), call.path.matches('/').count()));
    while let Some(path) = calls.first().map(|call| call.path.clone()) {
        let served: Vec<_> = calls.extract_if(.., |call| call.path == path).collect();
        let allowed = served.iter().map(|call| call.method.as_str()).collect::<Vec<_>>().join(", ");
        let resource = web::resource(&path).default_service(web::to(move |request: HttpRequest| {
            let why = format!("{} does not take {}, only {allowed}", request.path(), request.method());
            let refusal = Err::<&str, _>(Refused(Refusal::new(Code::MethodNotAllowed, why)));
            std::future::ready(refusal.customize().insert_header((header::ALLOW, allowed.clone())))
        }));
        let resource = served.into_iter().fold(resource, |resource, call| resource.route(call.route));
        if UNAUDITED.iter().any(|end| path.ends_with(end)) {
            config.service(resource);
        } else {
            config.service(resource.wrap_fn(audit::record));
        }
    }
}

pub fn all(config: &mut ServiceConfig) {
    mount(config, calls());
    config.service(web::resource(["/", "/ui/{file}"]).get(dashboard::file));
    config.default_service(web::to(async |request: HttpRequest| -> Answer {
        Err(Refusal::new(Code::NotFound, format!("there is nothing at {}", request.path())).into())
    }));
}

/// All that the holder of an allocation's token can reach.
pub fn one_allocation(config: &mut ServiceConfig) {
    mount(config, calls().into_iter().filter(|call| call.path.starts_with("/v1/allocations/{id}")).collect());
}
