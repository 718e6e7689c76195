//! Puts the daemon together and runs it.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::{
        fs::{OpenOptionsExt, PermissionsExt},
        net::UnixListener,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::OptionFuture;
use nix::unistd::Uid;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{
    Layer,
    filter::{LevelFilter, Targets},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::{
    actors::{Exit, Node, Runtime, StartError},
    http::{self, Access, Server, Tcp, TcpError},
    keeper::Zygote,
    model::{Layout, LogFormat, LogLevel, Settings},
    platform::{directory, machine},
    yarn::node::{self as yarn, Door, NodeError},
};

/// A daemon that was just killed takes a moment to let go of its lock.
const LOCK_TRIES: u32 = 50;
const LOCK_WAIT: Duration = Duration::from_millis(5);
/// For replies that are already on their way. Waits and streams are cut, and their clients resume.
const LAST_REPLIES: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error("another daemon is already running on {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error("Wharf needs Linux 5.6 or later, with the openat2 system call allowed: {0}")]
    Kernel(io::Error),
    #[error(transparent)]
    Tcp(#[from] TcpError),
    #[error("could not {action}: {source}")]
    Io { action: String, source: io::Error },
    #[error(transparent)]
    Start(#[from] StartError),
    #[error(transparent)]
    Yarn(#[from] NodeError),
}

fn could_not(action: impl std::fmt::Display) -> impl FnOnce(io::Error) -> DaemonError {
    move |source| DaemonError::Io { action: action.to_string(), source }
}

/// Call it before any thread is started. It returns when the daemon has been told to exit.
pub fn run(settings: Settings, yarn: Option<yarn::Options>) -> Result<(), DaemonError> {
    // A daemon that has restarted itself would be called `exe`.
    _ = nix::sys::prctl::set_name(c"wharf");
    directory::check_kernel().map_err(DaemonError::Kernel)?;
    let zygote = Zygote::start().map_err(could_not("start the zygote"))?;
    start_logging(&settings);
    machine::raise_open_files_limit().map_err(could_not("raise the limit on open files"))?;
    let layout = Layout(settings.state_dir.clone());
    let _lock = lock(&layout)?;
    // Bound before recovery, so that clients wait for it and are not refused.
    let tcp = Tcp::open(&settings)?;
    let door = yarn.map(|options| Door::prepare(&options, &settings)).transpose()?;
    let sockets = (listen(&layout.socket())?, listen(&layout.attach_socket())?);
    let served = actix::System::new().block_on(serve(settings, zygote, sockets, tcp, door));
    [layout.socket(), layout.attach_socket()].iter().for_each(|socket| _ = fs::remove_file(socket));
    served
}

async fn serve(
    settings: Settings,
    zygote: Zygote,
    (socket, attach): (UnixListener, UnixListener),
    tcp: Option<Tcp>,
    door: Option<Door>,
) -> Result<(), DaemonError> {
    let watch = |kind| signal(kind).map_err(could_not("watch for signals"));
    let (mut terminate, mut interrupt) = (watch(SignalKind::terminate())?, watch(SignalKind::interrupt())?);
    let attach = tokio::net::UnixListener::from_std(attach).map_err(could_not("listen for attached clients"))?;
    let address = tcp.as_ref().map(Tcp::url);
    let runtime = Runtime::start(settings, zygote, attach, address, door.as_ref().map(Door::granter)).await?;
    let node = runtime.node();
    let access = Access::open(node.clone()).map_err(could_not(format!("use {}", node.layout.token().display())))?;
    let door = match open_yarn(door, &node).await {
        Ok(door) => door,
        Err(error) => {
            runtime.close(Exit::Signal).await;
            return Err(error);
        }
    };
    let server = Server::start(node.clone(), access, socket, tcp).map_err(could_not("start the HTTP server"))?;
    tracing::info!(
        socket = %node.layout.socket().display(),
        http = node.report.http,
        isolation = %node.report.isolation,
        "serving {}",
        node.policy.capacity
    );
    _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let exit = tokio::select! {
        exit = node.exiting() => exit,
        _ = terminate.recv() => Exit::Signal,
        _ = interrupt.recv() => Exit::Signal,
    };
    let left = OptionFuture::from(door.map(|door| door.close(exit))).await;
    _ = tokio::time::timeout(LAST_REPLIES, server.stop()).await;
    runtime.close(exit).await;
    Ok(left.unwrap_or(Ok(()))?)
}

async fn open_yarn(door: Option<Door>, node: &Node) -> Result<Option<yarn::OpenDoor>, DaemonError> {
    let Some(door) = door else {
        yarn::end_abandoned(node);
        return Ok(None);
    };
    let routes = http::outside_routes(node.clone()).map_err(could_not("look up the daemon's account"))?;
    Ok(Some(door.open(node.clone(), routes).await?))
}

/// A root daemon serves every user, so they must be able to reach its sockets and their work directories.
fn serves_everyone() -> bool {
    Uid::effective().is_root()
}

fn lock(layout: &Layout) -> Result<File, DaemonError> {
    let failed = || could_not(format!("use the state directory {}", layout.0.display()));
    let mode = if serves_everyone() { 0o711 } else { 0o700 };
    if !layout.0.is_dir() {
        DirBuilder::new().recursive(true).create(&layout.0).map_err(failed())?;
        fs::set_permissions(&layout.0, Permissions::from_mode(mode)).map_err(failed())?;
    }
    let file = File::options().create(true).append(true).mode(0o600).open(layout.lock()).map_err(failed())?;
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_WAIT),
            Err(TryLockError::Error(error)) => return Err(failed()(error)),
        }
    }
    Err(DaemonError::AlreadyRunning(layout.0.clone()))
}

fn listen(path: &Path) -> Result<UnixListener, DaemonError> {
    let bind = || {
        _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(if serves_everyone() { 0o666 } else { 0o600 }))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    bind().map_err(could_not(format!("listen on {}", path.display())))
}

pub fn start_logging(settings: &Settings) {
    let level = match settings.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let targets = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level).with_default(level.min(Level::WARN));
    // It reports each malformed request as an error, with which any stranger could fill the log.
    let targets = if level == Level::DEBUG { targets } else { targets.with_target("actix_http", LevelFilter::OFF) };
    // A log that can't be written, as on a full disk, must not take the daemon down.
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let layer = match settings.log_format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(targets).init();
}
