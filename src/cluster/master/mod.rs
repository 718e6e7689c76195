//! The ApplicationMaster: the threads that carry out what `dispatch` decides.
//!
//! | Thread | Does |
//! |---|---|
//! | main (`heartbeat`) | Talks to the ResourceManager |
//! | `holding`, one per YARN container | Starts it, keeps it alive and stops it |
//! | `runner`, one per running task | Starts a task, copies its output, reports its end, and takes the next |
//! | `recorder` | Writes results and output, and only then lets clients see them |
//! | `web` | Answers clients, workers and browsers |

mod heartbeat;
mod holding;
mod neighbours;
mod recorder;
mod runner;
mod web;

use std::{
    collections::HashMap,
    env, fs, io,
    path::Path,
    process,
    sync::{Arc, mpsc::Sender},
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

pub(super) use self::heartbeat::credentials;
use self::{holding::Link, recorder::Spool};
use super::{
    ClusterError, Result, Status,
    book::Book,
    cannot,
    directory::{self, Directory, ITEMS, PROGRAM, RESULTS, SPEC, SUMMARY},
    dispatch::{Dispatcher, Effect},
    items::Items,
    manager::Manager,
    remote::{Summary, replay},
    spec::{FORMAT, Spec},
    tape,
};
use crate::{
    model::{Now, yarn_ids::ContainerId},
    platform::{clock, machine},
    yarn::conf::Conf,
};

/// Enough for a thread that only makes HTTP calls, and little enough for thousands.
const STACK_BYTES: usize = 512 << 10;
/// For the replies to clients that waited for the end.
const LAST_REPLIES: Duration = Duration::from_millis(100);

struct Master {
    spec: Arc<Spec>,
    manager: Arc<Manager>,
    directory: Directory,
    items: Option<Items>,
    /// By member: something waits for more than its end.
    watched: Vec<bool>,
    host: String,
    port: u16,
    state: Mutex<State>,
    heartbeat: Alarm,
    recording: Alarm,
    spool: Spool,
    /// All of it is on the shared file system.
    published: watch::Sender<Status>,
}

struct State {
    dispatcher: Dispatcher,
    /// Each holding's thread ends when its sender is dropped.
    holders: HashMap<ContainerId, (Sender<holding::Order>, Option<Arc<Link>>)>,
    releases: Vec<ContainerId>,
    /// Set when its last result has been recorded.
    last_status: Option<Status>,
}

/// Cuts a thread's rest short.
#[derive(Default)]
struct Alarm(Mutex<bool>, Condvar);

impl Alarm {
    fn ring(&self) {
        *self.0.lock() = true;
        self.1.notify_one();
    }

    fn rest(&self, most: Duration) {
        let mut rung = self.0.lock();
        self.1.wait_while_for(&mut rung, |rung| !*rung, most);
        *rung = false;
    }
}

/// Runs in the container that YARN has made for it, where its files are.
pub fn run() -> Result {
    crate::daemon::start_logging(&Default::default());
    // A thread that died would leave its tasks waiting for good. The next master loses nothing.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(1);
    }));
    machine::raise_open_files_limit().map_err(cannot("raise the limit on open files"))?;
    let spec: Arc<Spec> =
        fs::read(SPEC).and_then(|bytes| directory::decode(&bytes)).map_err(cannot("read its spec"))?;
    let warn = |why| tracing::warn!("{why}");
    let manager = Arc::new(Manager::new(Conf::of(&spec.settings.hadoop), warn)?);
    let mut book = Book::new(spec.clone());
    let open = |book: &mut Book| {
        let url = spec.directory.parse().map_err(io::Error::other)?;
        let directory = Directory::connect(&url, &spec.owner, &manager.conf.resolved())?;
        let mut results = tape::Reader::new(directory.join(RESULTS).patient(warn));
        replay(&mut results, |entry| book.apply(&entry)).map(|()| directory)
    };
    let directory = open(&mut book).map_err(cannot(format!("read {}", spec.directory)))?;
    let has_items = spec.members.iter().any(|member| member.first_item.is_some());
    let items = has_items.then(|| Items::open(Path::new(ITEMS))).transpose().map_err(cannot("read its items"))?;
    // The recorder has a patience of its own, which tells clients why they hear nothing.
    let tapes = directory.clone().patient(warn).persist(|| recorder::Tapes::open(&directory, &spec));
    let tapes = tapes.map_err(cannot(format!("write in {}", spec.directory)))?;
    let host = env::var("NM_HOST").map_err(|_| ClusterError::Refused("only YARN starts a master".into()))?;
    let listener = std::net::TcpListener::bind((host.as_str(), 0)).map_err(cannot(format!("listen on {host}")))?;
    let port = listener.local_addr().map_err(cannot("find its port"))?.port();

    let (mut session, rules) = heartbeat::Session::register(&manager, &spec, &host, port)?;
    let (published, watched) = (watch::Sender::new(book.status().unfinished()), spec.closely_watched());
    let (holders, releases, heartbeat, recording, spool) = Default::default();
    let state = State { dispatcher: Dispatcher::new(book, rules), holders, releases, last_status: None }.into();
    let master = Arc::new(Master {
        spec,
        manager,
        directory,
        items,
        watched,
        host,
        port,
        state,
        heartbeat,
        recording,
        spool,
        published,
    });
    session.take_over(&master);
    master.spawn("web", move |master| web::serve(master, listener));
    master.spawn("recorder", move |master| master.record(tapes));
    master.await_others();
    master.spawn("sweep", |master| master.sweep().unwrap_or_else(|error| tracing::warn!("{error}")));
    let Some(status) = session.run(&master)? else { return Ok(()) };

    let summary = Summary { format: FORMAT, status };
    master.insist(|| master.directory.put_json(SUMMARY, &summary));
    session.finish(&master, &summary.status)?;
    master.published.send_replace(summary.status);
    thread::sleep(LAST_REPLIES);
    master.directory.join(PROGRAM).remove().map_err(cannot("remove the staged binary"))
}

impl Master {
    fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce(Arc<Self>) + Send + 'static) {
        let (master, builder) = (self.clone(), thread::Builder::new().name(name.into()).stack_size(STACK_BYTES));
        builder.spawn(move || work(master)).expect("the master's container allows a thread for each task");
    }

    /// Has the dispatcher decide something, and carries out what follows.
    fn decide<T>(self: &Arc<Self>, event: impl FnOnce(&mut Dispatcher, Now) -> T) -> T {
        let (answer, runs) = self.decide_runs(event);
        self.run_each(runs);
        answer
    }

    /// Leaves the tasks that are to start to the caller.
    fn decide_runs<T>(&self, event: impl FnOnce(&mut Dispatcher, Now) -> T) -> (T, Vec<(u64, Arc<Link>)>) {
        let (state, mut runs) = (&mut *self.state.lock(), Vec::new());
        let answer = event(&mut state.dispatcher, clock::now());
        for effect in state.dispatcher.effects.drain(..) {
            match effect {
                Effect::Run { task, holding } => {
                    let link = state.holders.get(&holding).and_then(|(_, link)| link.clone());
                    runs.push((task, link.expect("a holding is ready only once it has a link")));
                }
                Effect::Stop { holding, grace } => {
                    state.holders.get(&holding).map(|(orders, _)| orders.send(holding::Order::Stop(grace)));
                }
                Effect::Check { holding, tasks, ended } => {
                    state.holders.get(&holding).map(|(orders, _)| orders.send(holding::Order::Check(tasks, ended)));
                }
                Effect::Release(id) => {
                    state.holders.remove(&id);
                    state.releases.push(id);
                    self.heartbeat.ring();
                }
            }
        }
        if state.dispatcher.book.has_ended() {
            self.recording.ring();
        }
        (answer, runs)
    }
}
