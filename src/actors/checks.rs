//! Readiness and liveness checks.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use super::launcher::Launcher;
use crate::{
    keeper::Launch,
    model::{
        Check, ContainerId, Reason,
        records::{ContainerEvent, Ending, Stop, Then},
    },
    platform::clock,
};

const INTERVAL: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(5);
const FAILURES: u32 = 3;
const FIRST_READINESS_WAIT: Duration = Duration::from_millis(20);

/// Checks until a container that is not ready passes, or one that is ready has failed too often.
pub async fn watch(launcher: Rc<Launcher>, id: ContainerId, check: Check, ready: bool) -> Option<ContainerEvent> {
    let interval = check.interval.map_or(INTERVAL, |span| span.0);
    let (mut wait, mut failures) = (if ready { interval } else { FIRST_READINESS_WAIT.min(interval) }, 0);
    loop {
        tokio::time::sleep(wait).await;
        wait = (wait + wait / 4).min(interval);
        match (run(&launcher, &id, &check).await, ready) {
            (Ok(()), false) => return Some(ContainerEvent::Ready),
            (Ok(()), true) => failures = 0,
            (Err(why), false) => launcher.board.lock().set_detail(&id, format!("not ready: {why}")),
            (Err(_), true) if failures + 1 < check.failures.unwrap_or(FAILURES) => failures += 1,
            (Err(why), true) => {
                let ending = Ending::given(Reason::Timeout, format!("its liveness check failed: {why}"));
                let spec = launcher.board.lock().container(&id)?.spec.clone();
                let stop = ending.stop(&spec, launcher.settings.stop_grace.0, clock::moment());
                return Some(ContainerEvent::Stop(Stop { then: Then::FollowPolicy, ..stop }));
            }
        }
    }
}

async fn run(launcher: &Launcher, id: &ContainerId, check: &Check) -> Result<(), String> {
    let timeout = check.timeout.map_or(TIMEOUT, |span| span.0);
    match (check.tcp, check.http.clone()) {
        (Some(port), _) => connect(port, timeout).await,
        (_, Some(url)) => {
            tokio::task::spawn_blocking(move || get(&url, timeout)).await.map_err(|error| error.to_string())?
        }
        (None, None) => command(launcher, id, check, timeout).await,
    }
}

async fn connect(port: u16, timeout: Duration) -> Result<(), String> {
    let addresses = [SocketAddr::from((Ipv6Addr::LOCALHOST, port)), SocketAddr::from((Ipv4Addr::LOCALHOST, port))];
    match tokio::time::timeout(timeout, tokio::net::TcpStream::connect(&addresses[..])).await {
        Ok(connected) => connected.map(drop).map_err(|error| format!("port {port}: {error}")),
        Err(_) => Err(format!("port {port} did not answer in time")),
    }
}

/// A redirect passes without being followed, so a check never leaves loopback.
fn get(url: &str, timeout: Duration) -> Result<(), String> {
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(timeout));
    config.build().new_agent().get(url).call().map(drop).map_err(|error| format!("{url}: {error}"))
}

async fn command(launcher: &Launcher, id: &ContainerId, check: &Check, timeout: Duration) -> Result<(), String> {
    let gone = "the container is gone";
    let record = launcher.board.lock().container(id).cloned().ok_or(gone)?;
    let env = launcher.board.environment(record.spec.env).map_err(|error| error.to_string())?.unwrap_or_default();
    let now = clock::moment();
    let launch = launcher
        .board
        .lock()
        .entry(id.allocation)
        .map(|entry| launcher.launch(entry, &record, env, now))
        .ok_or(gone)?;
    let launch = Launch {
        command: check.command.clone(),
        deadline: Some(now + timeout),
        stdin: false,
        terminal: None,
        ..launch
    };
    launcher.keepers.probe(record.run, launch).await
}
