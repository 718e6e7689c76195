//! The HTTP front door. It translates requests into calls on [`Node`], and decides nothing itself.

mod access;
mod allocations;
mod applications;
mod containers;
mod errors;
mod events;
mod input;
mod logs;
mod node;
mod routes;

use std::{io, net::TcpListener, os::unix::net::UnixListener, time::Duration};

pub use access::Access;
use actix_web::{
    App, HttpServer,
    dev::Server,
    web::{Data, ServiceConfig},
};

use crate::actors::Node;

/// More would only contend for the board.
const MOST_WORKERS: usize = 8;

/// The routes that the holder of an outside allocation's token may use, for the granter's own server.
pub fn outside_routes(node: Node) -> io::Result<impl Fn(&mut ServiceConfig) + Clone + Send + 'static> {
    let (access, node) = (Data::new(Access::for_outside_tokens(node.clone())?), Data::new(node));
    Ok(move |config: &mut ServiceConfig| {
        config.app_data(node.clone()).app_data(access.clone()).configure(routes::one_allocation);
    })
}

pub fn serve(node: Node, access: Access, socket: UnixListener, tcp: Option<TcpListener>) -> io::Result<Server> {
    let workers = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4).min(MOST_WORKERS));
    let connections = node.settings.max_connections.div_ceil(workers);
    let (node, access) = (Data::new(node), Data::new(access));
    let app = move || App::new().app_data(node.clone()).app_data(access.clone()).configure(routes::all);
    let mut server = HttpServer::new(app)
        .workers(workers)
        .max_connections(connections)
        .keep_alive(Duration::from_secs(30))
        .tcp_nodelay(true)
        // So that a wait is dropped as soon as its client hangs up.
        .h1_allow_half_closed(false)
        .disable_signals()
        .on_connect(access::note_peer)
        .listen_uds(socket)?;
    if let Some(tcp) = tcp {
        server = server.listen(tcp)?;
    }
    Ok(server.run())
}
