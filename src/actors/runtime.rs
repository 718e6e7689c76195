//! Starting the actors over what the last daemon left, and stopping them.

use std::{cell::Cell, io, rc::Rc, sync::Arc};

use actix::Arbiter;

use super::{
    Exit, Granter, Node, Report, attachments,
    board::{Board, BoardError},
    launcher::{Launcher, Listener},
    monitors,
    node::Shared,
    queue,
    recovery::{self, Trust},
    supervision::Key,
    supervisor::{self, Supervisor},
};
use crate::{
    files::{Ended, FileError, Files},
    keeper::{KeeperError, Keepers, Zygote},
    model::{AllocationId, ApplicationState, GPU, Layout, Resources, Settings, records::IdSet},
    platform::{clock, helper, machine},
    scheduling::Policy,
    store::{Store, StoreError},
};

/// The supervisor is watched at a slower pace than it watches others, since a slow disk blocks it.
const SUPERVISOR_PATIENCE: u32 = 3;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Board(#[from] BoardError),
    #[error(transparent)]
    Keeper(#[from] KeeperError),
    #[error(transparent)]
    Files(#[from] FileError),
    #[error("could not read the boot id: {0}")]
    Boot(io::Error),
}

/// Lives on the launch thread.
pub struct Runtime(Rc<Launcher>);

/// The node's size and rules, and the names of its GPUs.
fn survey(settings: &Settings, granter: Option<&Granter>) -> (Policy, Vec<String>) {
    let (cpu, memory) = machine::capacity();
    let mut named: std::collections::BTreeMap<_, _> =
        settings.resources.iter().map(|(name, count)| (name.as_str().to_ascii_lowercase(), *count)).collect();
    let mut gpus = machine::gpus();
    let count = *named.entry(GPU.into()).or_insert(gpus.len() as u32) as usize;
    if gpus.len() < count {
        gpus = (0..count).map(|unit| unit.to_string()).collect();
    }
    named.retain(|_, count| *count > 0);
    let policy = Policy {
        capacity: Resources { cpu: settings.cpu.unwrap_or(cpu), memory_bytes: settings.mem.unwrap_or(memory).0, named },
        overcommit: settings.overcommit,
        lend_after: settings.lend_after.0,
        transient: settings.transient,
        max_long_lived: settings.max_long_lived,
        max_queue: settings.max_queue,
        user_cpu: settings.user_cpu,
        user_mem: settings.user_mem,
        outside_share: granter.map(|granter| granter.share.clone()),
    };
    (policy, gpus)
}

impl Runtime {
    /// The caller holds the lock on the state directory. `http` is the address that the API will have on TCP.
    pub async fn start(
        settings: Settings,
        zygote: Zygote,
        attach: tokio::net::UnixListener,
        http: Option<String>,
        mut granter: Option<Granter>,
    ) -> Result<Self, StartError> {
        let layout = Layout(settings.state_dir.clone());
        // sled's tables are large and nearly empty. On the heap, their zeros would be written out.
        helper::map_blocks_from(128 << 10);
        let opened = Store::open(&layout.store())?;
        helper::map_blocks_from(2 << 20);
        let trust = match (&opened.damage, opened.fresh) {
            (Some(_), _) if opened.next_id > 1 => Trust::Damaged,
            (None, false) => Trust::Whole,
            _ => Trust::Absent,
        };
        let board = Board::load(opened.store, opened.next_id, layout.clone())?;
        if let Some(damage) = opened.damage {
            tracing::error!("{}", damage.message);
            board.lock().warnings.push(damage.message);
        }
        let (files, boot) = (Files::open(&settings)?, clock::boot_id().map_err(StartError::Boot)?);
        granter.iter_mut().for_each(|granter| files.use_hadoop_settings(std::mem::take(&mut granter.file_settings)));
        let listener = Rc::<Listener>::default();
        let keepers = Keepers::open(zygote, &settings, trust != Trust::Whole, listener.clone()).await?;
        let (isolation, enforcement, notes) = keepers.isolation();
        notes.iter().for_each(|note| tracing::debug!("{note}"));
        let (policy, gpus) = survey(&settings, granter.as_ref());
        let report = Report { hostname: machine::hostname(), started_at: clock::wall(), http, isolation, enforcement };
        let (registry, faults, exit, stopping) = Default::default();
        let node = Node::from(Shared {
            settings,
            layout,
            board,
            files,
            policy,
            report,
            granter,
            gpus,
            registry,
            faults,
            exit,
            stopping,
        });
        let launcher = Rc::new(Launcher { node, keepers, attachments: Default::default(), closing: Cell::new(false) });
        _ = listener.0.set(Rc::downgrade(&launcher));

        recovery::recover(&launcher, trust, boot);
        let runtime = Self(launcher);
        runtime.drop_ended_files();
        runtime.drop_ended_scratch();
        runtime.supervise();
        // The mark of a clean exit must be off the disk before anything starts.
        _ = runtime.0.saved().await;
        queue::start(&runtime.0);
        actix::spawn(attachments::serve(runtime.0.clone(), attach));
        let node = runtime.node();
        thread("monitors").spawn_fn(move || monitors::start(&node));
        Ok(runtime)
    }

    pub fn node(&self) -> Node {
        self.0.node.clone()
    }

    fn drop_ended_files(&self) {
        let state = self.0.board.lock();
        let live = |id: AllocationId| state.entry(id).is_some_and(|entry| entry.allocation.outcome().is_none());
        self.0.files.retain(|scope| match scope {
            Ended::Container(id) => state.container(id).is_some_and(|record| !record.is_finished()),
            Ended::Allocation(id) => live(*id),
            Ended::Application(id) => state
                .application(*id)
                .map_or_else(|| live(AllocationId(id.0)), |record| record.state() != ApplicationState::Finished),
        });
    }

    /// A container that is revived meanwhile waits for this, as for any other discard.
    fn drop_ended_scratch(&self) {
        let node = self.node();
        let is_spent = move |directory: &str| {
            let (allocation, name) = directory.split_once('.')?;
            let spent = node.board.read(allocation.parse().ok()?, |entry, _| {
                let record = entry.containers.iter().rfind(|record| record.name.as_str() == name);
                record.is_some_and(|record| record.spec.request.scratch && record.is_finished())
            });
            spent.ok()?
        };
        self.0.files.discard_among(&self.0.layout.work(), move |directory| is_spent(directory) == Some(true));
    }

    fn supervise(&self) {
        let (node, (committed, mut forgettable)) = (self.node(), tokio::sync::mpsc::unbounded_channel());
        thread("supervisor").spawn_fn(move || {
            Arc::clone(&node.registry).start(Key::Supervisor, move || Supervisor::new(node.clone(), committed.clone()));
        });
        let launcher = self.0.clone();
        actix::spawn(async move {
            while let Some(runs) = forgettable.recv().await {
                launcher.keepers.forget(&runs);
            }
        });
        let node = self.node();
        actix::spawn(async move {
            loop {
                tokio::time::sleep(supervisor::PATROL * SUPERVISOR_PATIENCE).await;
                if let Some(key) = node.registry.patrol(0, |key| *key == Key::Supervisor).blocked {
                    supervisor::restart_daemon(&key);
                }
            }
        });
    }

    /// Saves everything and lets go of the keepers. Their work runs on.
    pub async fn close(self, exit: Exit) {
        let launcher = &self.0;
        launcher.closing.set(true);
        launcher.record_relays();
        let running = {
            let mut state = launcher.board.lock();
            state.set_marks(IdSet::default());
            state.change_meta(|meta| meta.clean = true);
            state.granted().count()
        };
        if let Err(error) = launcher.saved().await {
            tracing::error!("{error}");
        }
        // Lets the keepers hear which runs that commit took in.
        tokio::task::yield_now().await;
        if exit == Exit::Hold {
            launcher.keepers.hold();
            tracing::info!("{running} allocations run on until a daemon is back");
        } else if running > 0 {
            let grace = launcher.settings.leak_grace;
            let end = crate::model::Timestamp::from(std::time::SystemTime::now() + grace.0);
            tracing::warn!(
                "{running} allocations run on; unless a daemon is back, the leak grace of {grace} ends them at {end}"
            );
        }
        launcher.keepers.close().await;
    }
}

fn thread(name: &'static str) -> Arbiter {
    Arbiter::builder().name(move |_, _| name.to_owned()).build()
}
