//! The node's web port: what `yarn logs` calls, and the pages that the ResourceManager links to.

mod caller;
mod content;
mod pages;
mod services;

use std::{io, sync::Arc};

use actix_web::{
    App, HttpResponse, HttpServer, ResponseError, Route,
    http::{Method, StatusCode, header},
    middleware::DefaultHeaders,
    web::{self, ServiceConfig},
};
use nix::sys::resource::{Resource, getrlimit};

use super::Shared;
use crate::yarn::ids::ContainerId;

/// A master holds one or two for each running task. They may take this part of the limit on open files.
const FILE_SHARE: u64 = 8;

type Node = web::Data<Shared>;

#[derive(Debug, thiserror::Error)]
pub enum WebError {
    #[error("{0}")]
    Invalid(String),
    #[error("name yourself with ?user.name=NAME: hadoop.http.authentication.simple.anonymous.allowed is false")]
    Anonymous,
    #[error("{0} may not see this application")]
    Forbidden(String),
    #[error("{0} is not on this node")]
    Unknown(String),
    #[error("the logs have moved to {0}")]
    Moved(String),
    #[error("can't read the logs: {0}")]
    Io(#[from] io::Error),
}

impl ResponseError for WebError {
    fn status_code(&self) -> StatusCode {
        match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Anonymous => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::Unknown(_) => StatusCode::NOT_FOUND,
            Self::Moved(_) => StatusCode::TEMPORARY_REDIRECT,
            Self::Io(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn error_response(&self) -> HttpResponse {
        let mut reply = HttpResponse::build(self.status_code());
        if let Self::Moved(url) = self {
            reply.insert_header((header::LOCATION, url.as_str()));
        }
        reply.content_type(header::ContentType::plaintext()).body(format!("{self}\n"))
    }
}

impl WebError {
    /// Sends the caller to the log server, if there is one and the logs are not here.
    fn or_moved(self, to: Option<String>) -> Self {
        match (self, to) {
            (Self::Unknown(_), Some(url)) => Self::Moved(url),
            (error, _) => error,
        }
    }
}

fn container_id(text: &str) -> Result<ContainerId, WebError> {
    text.parse::<ContainerId>().map_err(|why| WebError::Invalid(why.to_string()))
}

pub fn serve(shared: Arc<Shared>, api: impl Fn(&mut ServiceConfig) + Clone + Send + 'static) -> io::Result<()> {
    let listener = shared.web.try_clone()?;
    let node = Node::from(shared);
    let most = (getrlimit(Resource::RLIMIT_NOFILE)?.0 / FILE_SHARE) as usize;
    let server = HttpServer::new(move || {
        let headers = DefaultHeaders::new()
            .add((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
            .add((header::CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'"));
        App::new().app_data(node.clone()).wrap(headers).configure(routes).configure(api.clone())
    });
    let server = server.workers(1).max_connections(most).disable_signals().listen(listener)?;
    tokio::spawn(server.run());
    Ok(())
}

fn routes(config: &mut ServiceConfig) {
    let mut add = |paths: &[&str], route: fn(Route) -> Route| {
        let paths: Vec<String> = paths.iter().flat_map(|path| [path.to_string(), format!("{path}/")]).collect();
        // `yarn logs` sees with a nameless HEAD that the node is up, signs in with OPTIONS, and only then GETs.
        let resource = web::resource(paths).route(route(web::get())).route(web::head().to(HttpResponse::Ok));
        config.service(resource.route(web::method(Method::OPTIONS).to(caller::sign_in)));
    };
    add(&["/ws/v1/node", "/ws/v1/node/info"], |route| route.to(services::info));
    add(&["/ws/v1/node/apps"], |route| route.to(services::applications));
    add(&["/ws/v1/node/apps/{id}"], |route| route.to(services::application));
    add(&["/ws/v1/node/containers"], |route| route.to(services::containers));
    add(&["/ws/v1/node/containers/{id}"], |route| route.to(services::container));
    add(&["/ws/v1/node/containers/{id}/logs"], |route| route.to(services::log_list));
    add(&["/ws/v1/node/containers/{id}/logs/{file}", "/ws/v1/node/containerlogs/{id}/{file}"], |route| {
        route.to(services::log)
    });
    add(&["", "/node", "/node/node"], |route| route.to(pages::node));
    add(&["/node/containerlogs/{id}/{user}"], |route| route.to(pages::log_list));
    add(&["/node/containerlogs/{id}/{user}/{file}"], |route| route.to(pages::log));
}
