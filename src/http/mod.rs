//! The HTTP front door. It translates requests into calls on [`Node`], and decides nothing itself.

mod access;
mod allocations;
mod applications;
mod audit;
mod connections;
mod containers;
mod dashboard;
mod errors;
mod events;
mod input;
mod logs;
mod metrics;
mod node;
mod routes;
mod schema;
mod sequence;
mod server;
mod sessions;
mod tcp;

use std::io;

use actix_web::web::{Data, ServiceConfig};

pub use self::{
    access::{Access, secret},
    errors::Answer,
    server::Server,
    tcp::{Tcp, TcpError},
};
use crate::actors::Node;

/// The routes that the holder of an outside allocation's token may use, for the granter's own server.
pub fn outside_routes(node: Node) -> io::Result<impl Fn(&mut ServiceConfig) + Clone + Send + 'static> {
    let access = Data::new(Access::for_outside_tokens(node)?);
    Ok(move |config: &mut ServiceConfig| _ = config.app_data(access.clone()).configure(routes::one_allocation))
}
