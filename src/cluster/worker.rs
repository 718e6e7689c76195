//! What a master starts on a stock node: Wharf's own actors around that one YARN container, so that it can be used
//! as a reusable allocation on a Wharf node is.

use std::{
    env, fs, io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
    time::Duration,
};

use actix_web::{App, HttpServer};
use tokio::signal::unix::{SignalKind, signal};

use super::{ClusterError, Result, cannot, master::credentials};
use crate::{
    actors::{Admission, Command, Exit, Granter, Node, Runtime, Sender},
    client::{Client, Method},
    http,
    keeper::Zygote,
    model::{
        AllocationId, AllocationRequest, Cpu, Isolation, LogLevel, Reason, Resources, Settings, Span,
        records::{Ending, Outside, Owner},
    },
    platform::{machine, users},
};

/// The name of the allocation's token among the container's credentials.
pub const SECRET: &str = "wharf.allocation";
/// A stock node kills only the worker's process group. The keeper ends the tasks this long after.
const LEAK_GRACE: Span = Span::seconds(10);
/// After its allocation has ended, for the master to fetch the last output.
const LINGER: Duration = Duration::from_secs(30);

/// Call it before any thread is started.
pub fn run(master: &str) -> Result {
    let zygote = Zygote::start().map_err(cannot("start the zygote"))?;
    let token = credentials()?.secret_key(SECRET).map(|key| String::from_utf8_lossy(key).into_owned());
    let token = token.ok_or_else(|| ClusterError::Refused("only a master starts a worker".into()))?;
    actix::System::new().block_on(serve(zygote, master, token)).map_err(cannot("serve its container"))
}

async fn serve(zygote: Zygote, master: &str, token: String) -> io::Result<()> {
    let variable = |name| env::var(name).map_err(io::Error::other);
    let (id, host, work_dir) = (variable("CONTAINER_ID")?, variable("NM_HOST")?, env::current_dir()?);
    let settings = Settings {
        state_dir: work_dir.join(".wharf"),
        // Whatever cgroup it is in is the NodeManager's, which would not remove others beneath it.
        isolation: Some(Isolation::Polling),
        leak_grace: LEAK_GRACE,
        log_level: LogLevel::Warn,
        ..Settings::default()
    };
    crate::daemon::start_logging(&settings);
    machine::raise_open_files_limit()?;
    fs::create_dir(&settings.state_dir)?;
    let mut terminate = signal(SignalKind::terminate())?;
    // No client is ever attached, and the directory's path is too long for a socket.
    let attach = UnixListener::bind_addr(&SocketAddr::from_abstract_name(http::secret())?)?;
    attach.set_nonblocking(true)?;
    let (user, share) = (users::current()?, Resources { cpu: Cpu::ONE, ..Resources::default() });
    let granter = Granter { share, uid: user.uid, local_work: false, file_settings: Default::default() };
    let runtime = Runtime::start(settings, zygote, attach.try_into()?, None, Some(granter)).await;
    let runtime = runtime.map_err(io::Error::other)?;
    let node = runtime.node();

    let owner = Owner { name: user.name.clone(), uid: user.uid };
    let sender = Sender { owner, user: user.into(), admin: false, confined: None };
    // Each task has a limit of its own.
    let outside =
        Outside { id: id.clone(), note: ().into(), work_dir, log_dir: None, limit_memory: false, acknowledged: false };
    let request = AllocationRequest { reusable: true, ..AllocationRequest::default() };
    let work = Admission::new(&node, &sender).granted(request, outside, Some(token.clone()));
    let allocation = AllocationId(node.submit(work.map_err(io::Error::other)?).await.map_err(io::Error::other)?.number);

    let routes = http::outside_routes(node.clone())?;
    let server = HttpServer::new(move || App::new().configure(routes.clone())).workers(1).disable_signals();
    let server = server.bind((host.as_str(), 0))?;
    let path = format!("/workers/{id}/{}", server.addrs()[0].port());
    actix::spawn(server.run());
    let client = Client::remote(&format!("http://{master}"), None).map_err(io::Error::other)?.with_token(token);
    let told = tokio::task::spawn_blocking(move || client.call(Method::POST, path).fetch::<()>()).await?;
    if told.is_ok() {
        let lingered = async {
            released(&node, allocation).await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            () = lingered => {}
            _ = terminate.recv() => {}
        }
    }
    // A stock node's KILL follows its TERM by a quarter of a second.
    let ending = Ending { grace: Some(Duration::ZERO), ..Ending::given(Reason::Stopped, "its YARN container ended") };
    node.command(allocation, Command::End(ending)).await.ok();
    released(&node, allocation).await;
    runtime.close(Exit::Empty).await;
    told.map_err(io::Error::other)
}

async fn released(node: &Node, id: AllocationId) {
    node.board.until_entry(id, |_| false).await;
}
