//! The handle through which front doors reach the actors and the board, from any thread.

mod reading;
mod requests;

use std::{ops::Deref, sync::Arc, time::Duration};

use actix::{Actor, Context, Handler, Message};
pub use requests::Submitted;
use tokio::sync::watch;

use super::{
    board::Board,
    faults::Faults,
    queue::{self, Queue},
    supervision::{Key, Registry},
};
use crate::{
    files::Files,
    model::{Code, Enforcement, Isolation, Layout, Refusal, Resources, Settings, Timestamp},
    scheduling::Policy,
};

/// How long a request waits for an actor to be rebuilt before its caller is told to retry.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Node(Arc<Shared>);

pub struct Shared {
    pub settings: Settings,
    pub layout: Layout,
    pub board: Board,
    pub files: Files,
    pub policy: Policy,
    pub report: Report,
    pub granter: Option<Granter>,
    /// What each `gpu` unit is called in `CUDA_VISIBLE_DEVICES`.
    pub(super) gpus: Vec<String>,
    pub(super) registry: Arc<Registry>,
    pub(super) faults: Faults,
    pub(super) exit: watch::Sender<Option<Exit>>,
    /// `shutdown --stop-all` is waiting for the work to end.
    pub(super) stopping: std::sync::atomic::AtomicBool,
}

/// What the node sets aside for work that is granted from outside.
pub struct Granter {
    pub share: Resources,
    /// The account that its work runs as.
    pub uid: u32,
    /// Whether the node takes other work too.
    pub local_work: bool,
    /// Hadoop's settings, for files on its file systems.
    pub file_settings: std::collections::HashMap<String, String>,
}

/// What does not change while the daemon runs.
pub struct Report {
    pub hostname: String,
    pub started_at: Timestamp,
    pub http: Option<String>,
    pub isolation: Isolation,
    pub enforcement: Enforcement,
}

/// Why the daemon exits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// Work runs on for the leak grace.
    Signal,
    /// Work runs on until a daemon is back.
    Hold,
    /// No work is left.
    Empty,
}

impl Deref for Node {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl From<Shared> for Node {
    fn from(shared: Shared) -> Self {
        Self(Arc::new(shared))
    }
}

fn caught_in_restart(key: &Key) -> Refusal {
    Refusal::new(Code::Retry, format!("the actor {key} is being restarted; send the request again"))
}

/// Tries until the answer is something other than `retry`, or patience runs out.
async fn insist<T>(attempt: impl AsyncFn() -> Result<T, Refusal>) -> Result<T, Refusal> {
    let (began, mut wait) = (tokio::time::Instant::now(), Duration::from_millis(1));
    loop {
        match attempt().await {
            Err(refusal) if refusal.code == Code::Retry && began.elapsed() < PATIENCE => tokio::time::sleep(wait).await,
            answer => return answer,
        }
        wait = (wait * 2).min(Duration::from_millis(100));
    }
}

impl Node {
    /// A stalled actor is dropped by the supervisor, which fails this, so it can't hang.
    async fn ask_once<A, M>(&self, key: &Key, message: M) -> Result<M::Result, Refusal>
    where
        A: Actor<Context = Context<A>> + Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        let address = self.registry.address::<A>(key).ok_or_else(|| caught_in_restart(key))?;
        address.send(message).await.map_err(|_| caught_in_restart(key))
    }

    /// For messages that are harmless when repeated.
    pub(super) async fn ask_queue<M>(&self, message: M) -> Result<M::Result, Refusal>
    where
        Queue: Handler<M>,
        M: Message<Result: Send> + Clone + Send + 'static,
    {
        insist(async || self.ask_once::<Queue, M>(&Key::Queue, message.clone()).await).await
    }

    /// Sets or clears what one source has against the node's health.
    pub fn set_problem(&self, source: &str, problem: Option<String>) {
        let mut state = self.board.lock();
        if state.problems.get(source) == problem.as_ref() {
            return;
        }
        match problem {
            Some(problem) => {
                tracing::error!("the node is unhealthy: {problem}");
                state.tell_node("unhealthy", Some(problem.clone()));
                state.problems.insert(source.into(), problem);
            }
            None => {
                tracing::info!("no longer a problem: {}", state.problems.remove(source).unwrap_or_default());
                if state.problems.is_empty() {
                    state.tell_node("healthy", None);
                }
            }
        }
        drop(state);
        queue::tell(self, queue::Reconsider);
    }

    /// Why the node admits and grants nothing just now.
    pub fn closed(&self) -> Option<Refusal> {
        if self.stopping.load(std::sync::atomic::Ordering::Relaxed) {
            return Some(Refusal::new(Code::Draining, "the daemon is shutting down"));
        }
        let state = self.board.lock();
        let unhealthy = |problem| Refusal::new(Code::Unhealthy, format!("the node is unhealthy: {problem}"));
        let draining = || state.meta().draining.then(|| Refusal::new(Code::Draining, "the node is draining"));
        state.problems.values().next().map(unhealthy).or_else(draining)
    }

    /// The first reason to exit stands.
    pub fn exit(&self, why: Exit) {
        self.exit.send_if_modified(|exit| exit.is_none() && exit.replace(why).is_none());
    }

    pub async fn exiting(&self) -> Exit {
        self.exit.subscribe().wait_for(Option::is_some).await.ok().and_then(|exit| *exit).unwrap_or(Exit::Signal)
    }
}
