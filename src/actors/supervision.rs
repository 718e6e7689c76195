//! The register of actors, and the task that stands behind each.
//!
//! actix's own supervisor does not survive a panic. Here every actor runs inside a task on its own
//! thread that catches its death, asks the supervisor how long to wait, and builds a fresh one.

use std::{
    any::Any,
    collections::HashMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message, Recipient, WrapFuture};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    model::{ActorKind, ActorStatus, AllocationId, ContainerId, Fault, Moment},
    platform::clock,
};

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// An actor that lives this long has its earlier deaths forgiven.
const STABLE: Duration = Duration::from_secs(10);
/// Deaths in a row that make a crash loop.
const CRASH_LOOP: u32 = 5;
/// Stalls are counted in patrols, not in time, so that a suspended daemon blames nobody.
const STALLED: u32 = 4;
/// Patrols for which a stalled actor's thread may ignore the order to drop it.
const BLOCKED: u32 = 10;
/// Allocation and container actors probed per patrol. They take turns, so that thousands cost little.
const PROBES: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Key {
    Supervisor,
    Queue,
    Monitor(&'static str),
    Allocation(AllocationId),
    Container(ContainerId),
}

impl Key {
    fn kind(&self) -> ActorKind {
        match self {
            Self::Supervisor => ActorKind::Supervisor,
            Self::Queue => ActorKind::Queue,
            Self::Monitor(_) => ActorKind::Monitor,
            Self::Allocation(_) => ActorKind::Allocation,
            Self::Container(_) => ActorKind::Container,
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Supervisor | Self::Queue => self.kind().fmt(f),
            Self::Monitor(name) => write!(f, "monitor:{name}"),
            Self::Allocation(id) => write!(f, "allocation:{id}"),
            Self::Container(id) => write!(f, "container:{id}"),
        }
    }
}

/// What the supervisor sends to every actor. [`supervised!`] handles it.
pub enum Probe {
    Ping(Arc<Vitals>),
    Fault(Fault),
}

impl Message for Probe {
    type Result = ();
}

impl Probe {
    pub fn answer<A: Actor<Context = Context<A>>>(self, actor: &A, context: &mut Context<A>) {
        match self {
            Self::Ping(vitals) => vitals.unanswered.store(0, Relaxed),
            Self::Fault(Fault::Hang) => context.wait(std::future::pending().into_actor(actor)),
            Self::Fault(Fault::Stop) => context.stop(),
            Self::Fault(Fault::Block) => loop {
                std::thread::park();
            },
            Self::Fault(_) => panic!("injected fault"),
        }
    }
}

/// Makes a type an actor that the supervisor can watch, with the method to call when it starts.
macro_rules! supervised {
    ($actor:ty, $start:ident) => {
        impl actix::Actor for $actor {
            type Context = actix::Context<Self>;

            fn started(&mut self, context: &mut Self::Context) {
                self.$start(context);
            }
        }

        impl actix::Handler<$crate::actors::supervision::Probe> for $actor {
            type Result = ();

            fn handle(&mut self, probe: $crate::actors::supervision::Probe, context: &mut Self::Context) {
                probe.answer(self, context);
            }
        }
    };
}
pub(super) use supervised;

/// Shared by an actor's entry in the register and the task behind it.
#[derive(Default)]
pub struct Vitals {
    /// Patrols since a probe that has not been answered.
    unanswered: AtomicU32,
    retired: AtomicBool,
    drop_it: Notify,
}

struct Registered {
    /// An `Addr` of the actor's own type.
    address: Box<dyn Any + Send>,
    probe: Recipient<Probe>,
    vitals: Arc<Vitals>,
    restarts: u32,
    deaths_in_a_row: u32,
    born: Moment,
    /// Between its death and its rebirth.
    resting: bool,
}

#[derive(Default)]
pub struct Registry {
    actors: Mutex<HashMap<Key, Registered>>,
    /// By kind, including those of actors that have since retired.
    restarts: Mutex<HashMap<ActorKind, u64>>,
}

/// What a patrol found.
#[derive(Default)]
pub struct Findings {
    pub crash_looping: Option<Key>,
    /// Its thread runs nothing any more.
    pub blocked: Option<Key>,
}

impl Registry {
    /// Starts an actor on this thread, and builds it anew whenever it ends without having retired.
    pub fn start<A>(self: &Arc<Self>, key: Key, build: impl Fn() -> A + 'static)
    where
        A: Actor<Context = Context<A>> + Handler<Probe>,
    {
        let (registry, vitals) = (self.clone(), Arc::<Vitals>::default());
        let mut context = self.enrol(&key, &vitals);
        actix::spawn(async move {
            loop {
                let how = live(context, &build, &vitals).await;
                let Some(wait) = registry.died(&key, &vitals, how) else { return };
                tokio::time::sleep(wait).await;
                context = registry.enrol(&key, &vitals);
            }
        });
    }

    fn enrol<A>(&self, key: &Key, vitals: &Arc<Vitals>) -> Context<A>
    where
        A: Actor<Context = Context<A>> + Handler<Probe>,
    {
        let context = Context::new();
        let address: Addr<A> = context.address();
        let mut all = self.actors.lock();
        let (restarts, deaths_in_a_row) = all.get(key).map_or((0, 0), |dead| (dead.restarts + 1, dead.deaths_in_a_row));
        let (probe, address, vitals) = (address.clone().recipient(), Box::new(address), vitals.clone());
        vitals.unanswered.store(0, Relaxed);
        let born = clock::moment();
        all.insert(key.clone(), Registered { address, probe, vitals, restarts, deaths_in_a_row, born, resting: false });
        context
    }

    /// How long to wait before the actor is rebuilt, unless it retired.
    fn died(&self, key: &Key, vitals: &Vitals, how: &str) -> Option<Duration> {
        if vitals.retired.load(Relaxed) {
            return None;
        }
        let mut all = self.actors.lock();
        let dead = all.get_mut(key)?;
        if clock::moment().since(dead.born) >= STABLE {
            dead.deaths_in_a_row = 0;
        }
        let wait = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(dead.deaths_in_a_row)).min(LONGEST_BACKOFF);
        (dead.deaths_in_a_row, dead.resting) = (dead.deaths_in_a_row + 1, true);
        *self.restarts.lock().entry(key.kind()).or_default() += 1;
        tracing::error!(actor = %key, "an actor {how}; rebuilding it in {wait:?}");
        Some(wait)
    }

    /// Ends an actor for good. Only the actor itself calls this.
    pub fn retire<A: Actor<Context = Context<A>>>(&self, key: &Key, context: &mut Context<A>) {
        if let Some(retired) = self.actors.lock().remove(key) {
            retired.vitals.retired.store(true, Relaxed);
        }
        context.stop();
    }

    pub fn address<A: Actor>(&self, key: &Key) -> Option<Addr<A>> {
        self.actors.lock().get(key)?.address.downcast_ref().cloned()
    }

    /// Says whether there is such an actor. One that is being rebuilt misses the message.
    pub fn tell<A, M>(&self, key: &Key, message: M) -> bool
    where
        A: Actor<Context = Context<A>> + Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        let all = self.actors.lock();
        let address = all.get(key).and_then(|actor| actor.address.downcast_ref::<Addr<A>>());
        address.map(|address| address.do_send(message)).is_some()
    }

    pub fn statuses(&self) -> Vec<ActorStatus> {
        let mut all: Vec<_> = self.actors.lock().iter().map(|(key, actor)| (key.clone(), actor.restarts)).collect();
        all.sort();
        all.into_iter()
            .map(|(key, restarts)| ActorStatus { name: key.to_string(), kind: key.kind(), restarts })
            .collect()
    }

    pub fn restarts(&self, kind: ActorKind) -> u64 {
        self.restarts.lock().get(&kind).copied().unwrap_or(0)
    }

    pub fn find(&self, name: &str) -> Option<Key> {
        self.actors.lock().keys().find(|key| key.to_string() == name).cloned()
    }

    pub fn inject(&self, key: &Key, fault: Fault) {
        if let Some(actor) = self.actors.lock().get(key) {
            actor.probe.do_send(Probe::Fault(fault));
            actor.ping();
        }
    }

    /// Probes the actors that `watched` accepts, and has those dropped that have stopped answering.
    pub fn patrol(&self, round: usize, watched: impl Fn(&Key) -> bool) -> Findings {
        let (all, now, mut findings) = (self.actors.lock(), clock::moment(), Findings::default());
        let turns = all.len().div_ceil(PROBES);
        for (index, (key, actor)) in all.iter().enumerate().filter(|(_, (key, _))| watched(key)) {
            if actor.deaths_in_a_row >= CRASH_LOOP && (actor.resting || now.since(actor.born) < STABLE) {
                findings.crash_looping = Some(key.clone());
            }
            let takes_turns = matches!(key, Key::Allocation(_) | Key::Container(_));
            match actor.vitals.unanswered.load(Relaxed) {
                _ if actor.resting => {}
                0 if takes_turns && index % turns != round % turns => {}
                0 => actor.ping(),
                _ => match actor.vitals.unanswered.fetch_add(1, Relaxed) {
                    missed if missed >= STALLED + BLOCKED => findings.blocked = Some(key.clone()),
                    missed if missed >= STALLED => actor.vitals.drop_it.notify_waiters(),
                    _ => {}
                },
            }
        }
        findings
    }
}

impl Registered {
    fn ping(&self) {
        self.vitals.unanswered.fetch_max(1, Relaxed);
        self.probe.do_send(Probe::Ping(self.vitals.clone()));
    }
}

/// Runs one life of an actor, and says how it ended.
async fn live<A: Actor<Context = Context<A>>>(
    context: Context<A>,
    build: &impl Fn() -> A,
    vitals: &Vitals,
) -> &'static str {
    let Ok(mut actor) = catch_unwind(AssertUnwindSafe(|| context.into_future(build()))) else {
        return "could not be built";
    };
    let stalled = async {
        // An actor whose thread was only busy has answered by the time this runs.
        loop {
            vitals.drop_it.notified().await;
            if vitals.unanswered.load(Relaxed) >= STALLED {
                return;
            }
        }
    };
    let how = tokio::select! {
        biased;
        ended = AssertUnwindSafe(&mut actor).catch_unwind() => if ended.is_ok() { "stopped" } else { "panicked" },
        () = stalled => "stalled",
    };
    // Dropping a live actor polls it once more, which may panic again.
    _ = catch_unwind(AssertUnwindSafe(|| drop(actor)));
    how
}
