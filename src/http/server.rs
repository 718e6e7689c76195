//! The listeners. Each has threads and a limit of its own, so that a flood on one never holds up another.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::net::UnixListener,
    sync::Arc,
    time::Duration,
};

use actix_web::{App, HttpServer, dev::ServerHandle, web::Data};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{Access, Tcp, connections, routes, tcp};
use crate::actors::{Node, Seats};

/// More would only contend for the board.
const MOST_WORKERS: usize = 8;
/// For a request's line and headers, and for a TLS handshake.
const HEAD_TIME: Duration = Duration::from_secs(10);
const IDLE_TIME: Duration = Duration::from_secs(30);
/// Connections to the socket beyond its limit, which last only until they have been turned away.
const TURNING_AWAY: usize = 128;
const DASHBOARD_CONNECTIONS: usize = 256;

/// Marks a connection to the port that `wharf ui` opened. Only a browser's session is good there.
pub struct DashboardOnly;

enum Listener {
    Socket(UnixListener),
    Tcp(Box<Tcp>),
    Dashboard(TcpListener),
}

pub struct Server {
    node: Node,
    access: Data<Access>,
    running: Mutex<Vec<ServerHandle>>,
    /// A port on loopback that serves plain HTTP, once there is one.
    loopback: Mutex<Option<SocketAddr>>,
}

impl Server {
    pub fn start(node: Node, access: Access, socket: UnixListener, tcp: Option<Tcp>) -> io::Result<Arc<Self>> {
        let loopback = Mutex::new(tcp.as_ref().filter(|tcp| tcp.tls.is_none()).map(|tcp| tcp.address));
        let server = Arc::new(Self { node, access: Data::new(access), running: Mutex::default(), loopback });
        server.serve(Listener::Socket(socket))?;
        tcp.map(|tcp| server.serve(Listener::Tcp(Box::new(tcp)))).transpose()?;
        Ok(server)
    }

    /// Where a browser on this machine finds the dashboard. A port is opened if there is none.
    pub(super) fn loopback(self: &Arc<Self>) -> io::Result<SocketAddr> {
        let mut loopback = self.loopback.lock();
        if let Some(address) = *loopback {
            return Ok(address);
        }
        let listener = tcp::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = listener.local_addr()?;
        self.serve(Listener::Dashboard(listener))?;
        tracing::info!("serving the dashboard at http://{address}");
        Ok(*loopback.insert(address))
    }

    fn serve(self: &Arc<Self>, listener: Listener) -> io::Result<()> {
        let workers = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4).min(MOST_WORKERS));
        let most = connections::limit(&self.node.settings);
        let (access, this) = (self.access.clone(), Data::from(self.clone()));
        let app = move || App::new().app_data(access.clone()).app_data(this.clone()).configure(routes::all);
        let server = HttpServer::new(app)
            .workers(workers)
            .keep_alive(IDLE_TIME)
            .client_request_timeout(HEAD_TIME)
            .tls_handshake_timeout(HEAD_TIME)
            // So that a wait is dropped as soon as its client hangs up.
            .h1_allow_half_closed(false)
            .disable_signals();
        let server = match listener {
            Listener::Socket(socket) => {
                let seats = Seats::new(most, nix::unistd::Uid::effective().as_raw());
                let server = server.on_connect(move |connection, data| connections::admit(&seats, connection, data));
                server.max_connections(most.div_ceil(workers) + TURNING_AWAY).listen_uds(socket)
            }
            Listener::Tcp(tcp) => {
                let Tcp { listener, tls, .. } = *tcp;
                let server = server.max_connections(most.div_ceil(workers));
                match tls {
                    Some(tls) => server.listen_rustls_0_23(listener, tls),
                    None => server.listen(listener),
                }
            }
            Listener::Dashboard(listener) => {
                let server = server.on_connect(|_, data| _ = data.insert(DashboardOnly));
                server.workers(1).max_connections(DASHBOARD_CONNECTIONS).listen(listener)
            }
        };
        let server = server?.run();
        self.running.lock().push(server.handle());
        actix::spawn(server);
        Ok(())
    }

    /// Takes no more connections, and returns when the last reply has gone.
    pub async fn stop(&self) {
        let running = std::mem::take(&mut *self.running.lock());
        join_all(running.iter().map(|server| server.stop(true))).await;
    }
}
