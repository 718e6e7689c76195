//! A pool in the test's own thread. It does nothing between calls, like a daemon that hangs.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use tempfile::TempDir;
use tokio::{runtime::Runtime, task::LocalSet};
use wharfd::{
    keeper::{self, Cwd, Keepers, Launch, Limits, Owner, RunStatus, Start, Zygote},
    model::{AllocationId, Cause, Cpu, Isolation, Outcome, Reason, RunId, Settings},
    platform::users,
};

use crate::support::{Condition, PATIENCE};

#[derive(Default)]
pub struct Records {
    pub changed: RefCell<Vec<RunId>>,
    pub unwanted: RefCell<BTreeSet<RunId>>,
}

impl Owner for Records {
    fn changed(&self, _: AllocationId, run: RunId) {
        self.changed.borrow_mut().push(run);
    }

    fn strayed(&self) {}

    fn wants(&self, _: AllocationId, run: RunId) -> bool {
        !self.unwanted.borrow().contains(&run)
    }
}

struct Life {
    pool: Keepers,
    tasks: LocalSet,
    runtime: Runtime,
}

pub struct Rig {
    life: Option<Life>,
    root: TempDir,
    pub settings: Settings,
    pub records: Rc<Records>,
    runs: Cell<u64>,
}

impl Rig {
    pub fn new(isolation: Isolation) -> Self {
        let root = tempfile::Builder::new().prefix("wharf-").tempdir().unwrap();
        fs::set_permissions(root.path(), Permissions::from_mode(0o777)).unwrap();
        // Too long for a socket's address.
        let state_dir = root.path().join("s".repeat(120));
        fs::create_dir(&state_dir).unwrap();
        let settings = Settings { state_dir, isolation: Some(isolation), ..Settings::default() };
        let mut rig = Self { life: None, root, settings, records: Rc::default(), runs: Cell::new(0) };
        rig.open(false);
        rig
    }

    pub fn open(&mut self, search: bool) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (tasks, zygote) = (LocalSet::new(), Zygote::from_program(env!("CARGO_BIN_EXE_wharf").into()).unwrap());
        let pool = tasks.block_on(&runtime, Keepers::open(zygote, &self.settings, search, self.records.clone()));
        self.life = Some(Life { pool: pool.unwrap(), tasks, runtime });
    }

    /// Every link closes, with nothing flushed.
    pub fn crash(&mut self) {
        self.life = None;
    }

    /// A crash after which the links stay open for as long as the result lives, as a fork would keep them.
    pub fn crash_leaving_links(&mut self) -> impl Sized + use<> {
        self.life.take()
    }

    pub fn close(&mut self) {
        self.wait(async |pool| pool.close().await);
        self.crash();
    }

    pub fn wait<T>(&self, act: impl AsyncFnOnce(&Keepers) -> T) -> T {
        let Life { pool, tasks, runtime } = self.life.as_ref().expect("the pool is open");
        tasks
            .block_on(runtime, async { tokio::time::timeout(PATIENCE * 3 / 2, act(pool)).await })
            .expect("it ends in time")
    }

    /// Calls the pool, and lets none of its tasks run.
    pub fn pool<T>(&self, act: impl FnOnce(&Keepers) -> T) -> T {
        let life = self.life.as_ref().expect("the pool is open");
        let _contexts = (life.runtime.enter(), life.tasks.enter());
        act(&life.pool)
    }

    pub fn until<C: Condition>(&self, what: &str, mut condition: impl FnMut(&Keepers) -> C) -> C::Value {
        let began = Instant::now();
        self.wait(async |pool| {
            loop {
                match condition(pool).value() {
                    Some(value) => return value,
                    None if began.elapsed() > PATIENCE => panic!("gave up waiting until {what}"),
                    None => tokio::time::sleep(Duration::from_millis(3)).await,
                }
            }
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The pid that a script writes to a file.
    pub fn pid_in(&self, name: &str) -> u32 {
        self.until("it writes a pid", |_| self.read(name).strip_suffix('\n')?.parse().ok())
    }

    pub fn request(&self, allocation: u64, command: &[&str]) -> Start {
        self.runs.set(self.runs.get() + 1);
        let run = RunId(self.runs.get());
        let launch = Launch {
            command: command.iter().map(Into::into).collect(),
            env: Arc::new([("PATH".into(), "/usr/bin:/bin".into())].into()),
            extra_env: Vec::new(),
            cwd: Cwd::Given(self.root.path().into()),
            memory_bytes: 0,
            user: Arc::new(users::current().unwrap()),
            umask: 0o022,
            rlimits: Default::default(),
            logs: self.settings.state_dir.join(format!("logs/{allocation}/c{run}")),
            attempt: 1,
            deadline: None,
            stop_grace: PATIENCE * 2,
            stdin: false,
            terminal: None,
        };
        Start {
            allocation: AllocationId(allocation),
            run,
            limits: Limits { cpu: Cpu::ONE, ..Limits::default() },
            leak_grace: PATIENCE * 4,
            launch,
            allocation_record: wharfd::keeper::record(&format!("allocation {allocation}")),
            container_record: wharfd::keeper::record(&format!("run {run}")),
            attachment: None,
        }
    }

    pub fn start(&self, start: Start) -> RunId {
        let run = start.run;
        self.pool(|pool| pool.start(start));
        run
    }

    pub fn script(&self, allocation: u64, script: &str) -> RunId {
        self.script_with(allocation, script, |_| {})
    }

    pub fn script_with(&self, allocation: u64, script: &str, adjust: impl FnOnce(&mut Start)) -> RunId {
        let mut start = self.request(allocation, &["sh", "-c", script]);
        adjust(&mut start);
        self.start(start)
    }

    pub fn running(&self, run: RunId) -> u32 {
        self.until("it runs", |pool| match pool.status(run) {
            Some(RunStatus::Running { pid, .. }) => Some(pid),
            Some(RunStatus::Starting) => None,
            other => panic!("it should run, but is {other:?}"),
        })
    }

    pub fn outcome(&self, run: RunId) -> Outcome {
        self.until("it ends", |pool| match pool.status(run).expect("the run is known") {
            RunStatus::Ended { outcome, .. } => Some(outcome),
            _ => None,
        })
    }

    pub fn stop(&self, run: RunId, grace: Duration) {
        self.pool(|pool| pool.stop(run, Cause::new(Reason::Stopped, "by the test"), grace));
    }

    pub fn leaks(&self) -> Vec<keeper::Leak> {
        keeper::leaks(&self.settings, false).unwrap()
    }

    pub fn keeper_of(&self, run: RunId) -> u32 {
        let pid = self.running(run);
        self.leaks().iter().find(|leak| leak.processes.contains(&pid)).unwrap().keeper.unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if self.life.is_some() && !std::thread::panicking() {
            self.close();
        }
        self.crash();
        let cleaned = keeper::leaks(&self.settings, true).map(|_| self.leaks());
        assert!(std::thread::panicking() || cleaned.as_ref().is_ok_and(Vec::is_empty), "left behind: {cleaned:?}");
    }
}
