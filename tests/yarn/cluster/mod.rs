//! A stock ResourceManager and HDFS, with stock or Wharf nodes, in namespaces of their own.
//!
//! ```ignore
//! cluster::run(Options { hdfs: true, ..Options::default() }, |cluster| {
//!     let node = cluster.start_node(Kind::Wharf, &[]);
//!     let mut master = cluster.master();
//! });
//! ```

mod clients;
mod installed;
mod isolation;
mod master;
mod node;
mod process;
mod site;
mod words;

use std::{
    cell::{Cell, RefCell},
    fs,
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
    thread,
    time::{Duration, Instant},
};

pub use clients::SparkMode;
pub use installed::wharf as wharf_binary;
pub use isolation::isolated;
pub use master::{Container, Failure, Master};
pub use node::{Kind, Node};
pub use process::{Finished, Process};
use serde_json::Value;
pub use words::{Job, Words};

/// How long anything may take on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(300);

const RESOURCEMANAGER: &str = "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager";
const NAMENODE: &str = "org.apache.hadoop.hdfs.server.namenode.NameNode";
/// That file is always in `/tmp`, and stays when its JVM is killed.
const NO_PERF_FILE: &str = "-XX:-UsePerfData";

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Without it the default file system is the local one.
    pub hdfs: bool,
    /// Keep the ResourceManager's state across a restart.
    pub recovery: bool,
    /// Run two ResourceManagers. Implies `recovery`.
    pub high_availability: bool,
    /// Roll both master keys every 31 s. Hadoop allows that only if silent nodes expire after 10 s.
    pub quick_key_roll: bool,
    /// Leave the scheduler's settings as Hadoop ships them: 1 GiB steps and no opportunistic grants.
    pub scheduler_defaults: bool,
    /// Run JVMs as operators do, and not tuned for a quick start. For measurements.
    pub usual_jvm: bool,
    /// Set last in `yarn-site.xml`.
    pub settings: Vec<(&'static str, String)>,
}

pub struct Cluster {
    /// Holds configuration, data and every daemon's log. It is kept when the test fails.
    pub root: PathBuf,
    options: Options,
    resourcemanagers: RefCell<Vec<Process>>,
    active: Cell<usize>,
    namenode: Option<Process>,
    datanode: RefCell<Option<Process>>,
    nodes_made: Cell<u8>,
    clients_made: Cell<u32>,
}

/// Runs the calling test's body on a cluster of its own. Call it once, as the whole of the test.
pub fn run(options: Options, body: impl FnOnce(&Cluster)) {
    let current = thread::current();
    let test = current.name().expect("the test runner names each test's thread");
    isolated(&["--exact", test, "--include-ignored", "--nocapture"], || body(&Cluster::start(options)));
}

/// Polls until `probe` gives something.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited {PATIENCE:?} for {what}");
        thread::sleep(Duration::from_millis(100));
    }
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// A client that ignores proxy variables and gives back replies of any status.
pub fn http() -> ureq::Agent {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    config.timeout_global(Some(PATIENCE)).build().into()
}

impl Cluster {
    /// Only inside [`isolated`], since the ports are Hadoop's defaults.
    pub fn start(options: Options) -> Self {
        let root = tempfile::Builder::new().prefix("wharf-yarn-").tempdir().unwrap().keep();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let mut cluster = Self {
            root,
            options,
            resourcemanagers: RefCell::default(),
            active: Cell::new(0),
            namenode: None,
            datanode: RefCell::default(),
            nodes_made: Cell::new(0),
            clients_made: Cell::new(0),
        };
        site::write(&cluster);
        let count = if cluster.options.high_availability { 2 } else { 1 };
        cluster.resourcemanagers.replace((0..count).map(|index| cluster.spawn_resourcemanager(index)).collect());
        if cluster.options.hdfs {
            cluster.start_hdfs();
        }
        cluster.activate(0);
        cluster
    }

    /// What `HADOOP_CONF_DIR` names.
    pub fn conf_dir(&self) -> PathBuf {
        self.root.join("conf")
    }

    fn classpath(&self) -> String {
        format!("{}:{}/*", self.conf_dir().display(), installed::hadoop().display())
    }

    fn jvm_flags(&self) -> &'static [&'static str] {
        if self.options.usual_jvm {
            &[NO_PERF_FILE]
        } else {
            &["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", NO_PERF_FILE]
        }
    }

    /// For JVMs outside containers. Jetty, LevelDB and Spark leave files there when they are killed.
    fn temporary_files_flag(&self) -> String {
        format!("-Djava.io.tmpdir={}/shared", self.root.display())
    }

    /// A program with the environment of a machine in this cluster, and no other.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let java_home = installed::java_home();
        let mut command = Command::new(program);
        command.current_dir(&self.root).env_clear().env("LANG", "C.UTF-8");
        command.env("PATH", format!("{}/bin:/usr/bin:/bin", java_home.display())).env("JAVA_HOME", java_home);
        command.env("HADOOP_CONF_DIR", self.conf_dir()).env("HADOOP_HOME", &self.root);
        command
    }

    /// Runs a class from Hadoop's jars, or from `classes` in the cluster's directory.
    pub fn java(&self, main: &str) -> Command {
        let mut command = self.command("java");
        command.args((!self.options.usual_jvm).then_some("-Xmx1g"));
        command
            .args(self.jvm_flags())
            .arg(self.temporary_files_flag())
            .arg("--add-opens=java.base/java.lang=ALL-UNNAMED");
        command.args(["dns", "util"].map(|package| format!("--add-exports=java.base/sun.net.{package}=ALL-UNNAMED")));
        command.arg("-cp").arg(format!("{}:{}/classes", self.classpath(), self.root.display())).arg(main);
        command
    }

    /// Starts a client, with its output in numbered files beside the daemons' logs.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Process {
        Process::spawn(command, self.client_log(name))
    }

    fn client_log(&self, name: &str) -> PathBuf {
        self.root.join(format!("{name}{}", self.clients_made.replace(self.clients_made.get() + 1)))
    }

    fn start_hdfs(&mut self) {
        self.spawn("format", self.java(NAMENODE).args(["-format", "-force"])).succeed();
        self.namenode = Some(Process::spawn(&mut self.java(NAMENODE), self.root.join("namenode")));
        self.start_datanode();
    }

    pub fn start_datanode(&self) {
        let mut datanode = self.spawn("datanode", &mut self.java("org.apache.hadoop.hdfs.server.datanode.DataNode"));
        datanode.wait_for_log("Successfully sent block report");
        self.datanode.replace(Some(datanode));
    }

    pub fn kill_datanode(&self) {
        self.datanode.take();
    }

    fn spawn_resourcemanager(&self, index: usize) -> Process {
        let mut command = self.java(RESOURCEMANAGER);
        if self.options.high_availability {
            command.arg(format!("-Dyarn.resourcemanager.ha.id=rm{index}"));
        }
        Process::spawn(&mut command, self.root.join(format!("resourcemanager{index}")))
    }

    fn activate(&self, index: usize) {
        let wait_for_port = |port: u16| {
            wait_until("the ResourceManager", || {
                self.resourcemanagers.borrow_mut()[index].assert_running();
                TcpStream::connect((site::RESOURCEMANAGER_HOSTS[index], port)).is_ok()
            });
        };
        [8033, 8088].into_iter().for_each(wait_for_port);
        if self.options.high_availability {
            self.rmadmin(&["-transitionToActive", "--forceactive", &format!("rm{index}")]);
        }
        [8030, 8031, 8032].into_iter().for_each(wait_for_port);
        self.active.set(index);
    }

    /// Kills the active ResourceManager and starts it again.
    pub fn restart_resourcemanager(&self) {
        let index = self.active.get();
        self.resourcemanagers.borrow_mut()[index].kill();
        self.resourcemanagers.borrow_mut()[index] = self.spawn_resourcemanager(index);
        self.activate(index);
    }

    /// Kills the active one of the pair for good, and promotes the other.
    pub fn fail_over(&self) {
        self.resourcemanagers.borrow_mut()[self.active.get()].kill();
        self.activate(1 - self.active.get());
    }

    /// All that the active ResourceManager has logged, across restarts.
    pub fn resourcemanager_log(&self) -> String {
        self.resourcemanagers.borrow()[self.active.get()].log()
    }

    /// Reads `/ws/v1/cluster/PATH` from the active ResourceManager.
    pub fn rest(&self, path: &str) -> Value {
        let url = format!("http://{}:8088/ws/v1/cluster/{path}", site::RESOURCEMANAGER_HOSTS[self.active.get()]);
        let mut reply = http().get(&url).header("Accept", "application/json").call().unwrap();
        let body = reply.body_mut().read_to_string().unwrap();
        assert_eq!(reply.status(), 200, "{url}: {body}");
        serde_json::from_str(&body).unwrap()
    }

    /// The ResourceManager's reports of nodes in any state.
    pub fn nodes(&self) -> Vec<Value> {
        as_list(&self.rest("nodes")["nodes"]["node"])
    }

    /// The ResourceManager's reports of applications, oldest first.
    pub fn applications(&self) -> Vec<Value> {
        let mut applications = as_list(&self.rest("apps")["apps"]["app"]);
        applications.sort_by_key(|application| application["id"].to_string());
        applications
    }
}

/// Hadoop's JSON gives a list of one as the item alone, and leaves out an empty one.
pub fn as_list(value: &Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items.clone(),
        Value::Object(_) => vec![value.clone()],
        _ => Vec::new(),
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.resourcemanagers.get_mut().clear();
        self.kill_datanode();
        self.namenode.take();
        isolation::end_all_others();
        if thread::panicking() {
            eprintln!("the cluster's logs are in {}", self.root.display());
        } else {
            // Localized files are read-only, directories too.
            Command::new("chmod").args(["-R", "u+rwX"]).arg(&self.root).status().unwrap();
            fs::remove_dir_all(&self.root).unwrap();
        }
    }
}
