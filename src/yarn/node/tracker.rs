//! The node's standing with the ResourceManager.
//!
//! ```text
//!    ┌──────── resync, or a drain begins or is undone ────────┐
//!    ▼                                                        │
//! register ──► heartbeats ────────────────────────────────────┘
//!    ▲  │          ├── drained or shutting down, and idle ──► unregister ──► away
//!    │  └──────────┴── told to shut down: all work is aborted ─────────────► away
//!    └─────────────────────────────────────────────────────────────────────────┘
//! ```
//!
//! A heartbeat with a wrong number aborts every container, and so does unregistering. So a daemon that starts
//! registers first, which keeps them, and one that is merely stopped says nothing.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use prost::Message;
use sysinfo::System;
use tokio::time::{Instant, sleep, timeout};

use super::{Manager, audit, now_ms, roster::SAVED, status::Stopper};
use crate::yarn::proto::*;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);
/// A container's end, or a reusable one's start, is told at once, but a stream of them no more often than this.
const LEAST_INTERVAL: Duration = Duration::from_millis(20);
/// The time of the last answer is stored this many times in each expiry.
const NOTES_PER_EXPIRY: i64 = 10;

/// Why a run of heartbeats ended.
enum Change {
    Resync,
    Resize,
    Leave,
    Dismissed(String),
}

pub struct Tracker {
    node: Arc<Manager>,
    machine: System,
    /// The ResourceManager did not know the node at its last heartbeat.
    unknown: bool,
}

impl Tracker {
    /// Returns when the daemon is shutting down with no work left, or with the reason if the ResourceManager refuses
    /// a node that has never been let in.
    pub async fn run(node: Arc<Manager>) -> Result<(), String> {
        let mut this =
            Self { node: node.clone(), machine: System::new().expect("sysinfo supports Linux"), unknown: false };
        if node.is_draining() {
            tracing::warn!("the node is still draining, so YARN gives it no work until `wharf drain --undo`");
        }
        loop {
            while node.wants_out() && node.roster.lock().applications.is_empty() {
                if node.closing.load(Ordering::Relaxed) {
                    return Ok(());
                }
                _ = timeout(DEFAULT_INTERVAL, node.news.notified()).await;
            }
            let draining = node.is_draining();
            let change = match this.register(draining).await {
                Ok(()) => this.beat(draining).await,
                Err(why) if !*node.admitted.borrow() && node.core.board.lock().live_count() == 0 => return Err(why),
                Err(why) => Change::Dismissed(why),
            };
            match change {
                Change::Resize => {}
                Change::Resync => (node.roster.lock().registered, this.unknown) = (false, true),
                Change::Leave => {
                    this.withdraw().await;
                    this.call::<Empty>("unRegisterNodeManager", &UnregisterRequest { node: node.id.clone() }).await;
                    tracing::info!("left the YARN cluster");
                }
                Change::Dismissed(why) => {
                    let why = format!("the ResourceManager has shut this node out: {why}");
                    node.warn(Some(why.clone()));
                    node.abort_all(&why);
                    this.withdraw().await;
                    if !node.wants_out() {
                        _ = timeout(node.settings.retry_interval, node.news.notified()).await;
                    }
                }
            }
        }
    }

    /// Sends the same request until it is answered. The ResourceManager replays its reply to a repeated heartbeat
    /// without reading it, so nothing may be added meanwhile.
    async fn call<R: Message + Default>(&self, method: &'static str, request: &impl Message) -> R {
        let (node, began, mut pause) = (&self.node, Instant::now(), FIRST_RETRY);
        let mut given_up = false;
        loop {
            let error = match node.resource_manager.call(method, request).await {
                Ok(reply) if pause == FIRST_RETRY => return reply,
                Ok(reply) => {
                    node.warn(None);
                    return reply;
                }
                Err(error) => error,
            };
            if pause == FIRST_RETRY {
                node.warn(Some(format!("the ResourceManager does not answer: {error}")));
            }
            if !given_up && node.settings.max_silence.is_some_and(|most| began.elapsed() > most) {
                node.abort_all("the ResourceManager was out of reach for yarn.resourcemanager.connect.max-wait.ms");
                given_up = true;
            }
            sleep(pause.min(node.settings.retry_interval)).await;
            pause = pause.saturating_mul(2);
        }
    }

    async fn register(&mut self, draining: bool) -> Result<(), String> {
        let node = self.node.clone();
        let request = node.registration(&mut self.machine, draining).await;
        let reply: RegisterReply = self.call("registerNodeManager", &request).await;
        if reply.action() == NodeAction::Shutdown {
            return Err(reply.diagnostics);
        }
        let (now, expiry_ms) = (now_ms(), node.settings.expiry.as_millis() as i64);
        let dropped = {
            let saved = &mut node.roster.lock().saved;
            let expired = now - saved.heard_ms > expiry_ms + expiry_ms / NOTES_PER_EXPIRY;
            let dropped =
                saved.resource_manager == reply.resource_manager && (std::mem::take(&mut self.unknown) || expired);
            (saved.resource_manager, saved.heard_ms, self.unknown) = (reply.resource_manager, now, false);
            saved.keys.containers.roll(reply.container_key);
            saved.keys.nodes.roll(reply.node_key);
            node.core.board.lock().set_note(SAVED, Some(&*saved));
            dropped
        };
        // It has told the masters that these are lost, and yet it would take them up again.
        if dropped {
            node.abort_all("the ResourceManager had given it up");
        }
        node.roster.lock().registered = true;
        node.admitted.send_replace(true);
        node.warn(None);
        node.note_size(reply.resource);
        let Resource { memory_mb, vcores } = request.resource;
        tracing::info!("registered with YARN as {}, offering {memory_mb} MiB and {vcores} vcores", node.id);
        if !reply.diagnostics.trim().is_empty() {
            tracing::warn!("the ResourceManager says: {}", reply.diagnostics.trim());
        }
        Ok(())
    }

    async fn beat(&mut self, draining: bool) -> Change {
        let (node, mut response_id, mut credentials) = (self.node.clone(), 0, 0);
        loop {
            let (drains, closes) = (node.is_draining(), node.closing.load(Ordering::Relaxed));
            // Read first, so that this heartbeat carries every end.
            let last = (drains || closes) && node.roster.lock().wind_down();
            if !last && drains != draining {
                return Change::Resize;
            }
            let mut request = node.heartbeat(&mut self.machine, response_id, credentials).await;
            request.attributes = last.then(|| node.settings.attributes.left_behind());
            let reply: HeartbeatReply = self.call("nodeHeartbeat", &request).await;
            match reply.action() {
                NodeAction::Resync => return Change::Resync,
                NodeAction::Shutdown => return Change::Dismissed(reply.diagnostics),
                NodeAction::Normal => (response_id, credentials) = (reply.response_id, reply.credentials_sequence),
            }
            let interval = u64::try_from(reply.interval_ms)
                .ok()
                .filter(|ms| *ms > 0)
                .map_or(DEFAULT_INTERVAL, Duration::from_millis);
            node.obey(&request, reply);
            node.forget().await;
            if last {
                return Change::Leave;
            }
            if timeout(interval, node.news.notified()).await.is_ok() {
                sleep(LEAST_INTERVAL).await;
            }
        }
    }

    /// Ends every application here once no work is left, which aggregates its logs.
    async fn withdraw(&self) {
        let node = &self.node;
        node.roster.lock().registered = false;
        while !node.roster.lock().is_idle() {
            _ = timeout(DEFAULT_INTERVAL, node.news.notified()).await;
        }
        {
            let mut roster = node.roster.lock();
            roster.applications.values_mut().for_each(|application| application.finished = true);
            roster.containers.values_mut().for_each(|tracked| tracked.reported_ms = Some(now_ms()));
        }
        node.forget().await;
    }
}

impl Manager {
    /// Each order comes once.
    fn obey(self: &Arc<Self>, sent: &Heartbeat, reply: HeartbeatReply) {
        let (now, mut roster) = (now_ms(), self.roster.lock());
        let saved = &mut roster.saved;
        let rolled = saved.keys.containers.roll(reply.container_key) | saved.keys.nodes.roll(reply.node_key);
        if rolled || (now - saved.heard_ms).abs() * NOTES_PER_EXPIRY > self.settings.expiry.as_millis() as i64 {
            saved.heard_ms = now;
            self.core.board.lock().set_note(SAVED, Some(&*saved));
        }
        for status in sent.status.containers.iter().filter(|status| status.state() == ContainerState::Complete) {
            roster.containers.entry(status.id).and_modify(|tracked| tracked.reported_ms = Some(now));
        }
        for id in reply.forget {
            roster.containers.entry(id).and_modify(|tracked| tracked.delivered = true);
        }
        for tracked in reply.stop.iter().filter_map(|id| roster.containers.get(id)) {
            audit::order("stop", tracked.note.grant.id);
            self.stop_soon(tracked.allocation, Stopper::ResourceManager, None);
        }
        for id in reply.finished_applications {
            audit::order("finish", id);
            self.finish_application(&mut roster, id);
        }
        drop(roster);
        for request in reply.signals {
            audit::order("signal", request.id);
            let this = self.clone();
            tokio::task::spawn_local(async move { this.signal(&request).await });
        }
        for token in reply.updates.into_iter().filter_map(|container| container.token) {
            match Grant::decode(&*token.identifier) {
                Ok(grant) => {
                    audit::order("update", grant.id);
                    tokio::task::spawn_local(self.clone().update_as_ordered(grant));
                }
                Err(error) => tracing::warn!("the ResourceManager sent a container token that can't be read: {error}"),
            }
        }
        if let Some(limit) = reply.queue_limit.and_then(|limit| usize::try_from(limit.length).ok()) {
            let why = format!("the ResourceManager lets {limit} containers wait on a node");
            self.queued().into_iter().skip(limit).for_each(|id| self.stop_soon(id, Stopper::QueueLimit, Some(&why)));
        }
        self.note_size(reply.resource);
    }

    /// An administrator can set a node's size at the ResourceManager, but YARN's share of the ledger is fixed.
    fn note_size(&self, size: Option<Resource>) {
        if let Some(Resource { memory_mb, .. }) = size.filter(|size| size.memory_mb > self.settings.share.memory_mb) {
            let setting = "yarn.nodemanager.resource.memory-mb";
            tracing::warn!(
                "the ResourceManager counts {memory_mb} MiB here; what it grants beyond {setting} will wait"
            );
        }
    }
}
