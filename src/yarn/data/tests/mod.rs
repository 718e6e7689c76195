//! The data services on real sockets and directories, with no cluster. As root, the workload is `nobody`.

mod ending;
mod resources;
mod shuffle;
mod web;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::*;
use crate::platform::{rights::as_user, users};

const USER: &str = "ada";
const CONTAINER: &str = "container_1700000000000_0012_01_000002";

struct Bench {
    data: Data,
    runtime: Runtime,
    root: Arc<TempDir>,
}

fn container() -> ContainerId {
    CONTAINER.parse().unwrap()
}

fn workload() -> User {
    let own = users::current().unwrap();
    if own.uid == 0 { users::by_name("nobody").unwrap().unwrap() } else { own }
}

fn bind(root: &Path, settings: &[(&str, &str)]) -> Result<Data, DataError> {
    let usual = [
        ("hadoop.tmp.dir", root.to_str().unwrap()),
        ("yarn.nodemanager.local-dirs", "${hadoop.tmp.dir}/local0, file://${hadoop.tmp.dir}/local1"),
        ("yarn.nodemanager.log-dirs", "${hadoop.tmp.dir}/logs0,${hadoop.tmp.dir}/logs1"),
        ("yarn.nodemanager.remote-app-log-dir", "${hadoop.tmp.dir}/remote/logs"),
        ("yarn.nodemanager.bind-host", "127.0.0.1"),
        ("yarn.nodemanager.webapp.address", "localhost:0"),
        ("yarn.nodemanager.aux-services", "mapreduce_shuffle"),
        ("mapreduce.shuffle.port", "0"),
    ];
    Data::bind(&Conf::of(usual.iter().chain(settings).copied()), workload(), &root.join("ended"))
}

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "waited too long until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Bench {
    fn new(settings: &[(&str, &str)]) -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        Self::on(root.into(), settings)
    }

    fn on(root: Arc<TempDir>, settings: &[(&str, &str)]) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let bench = Self { data: bind(root.path(), settings).unwrap(), runtime, root };
        let facts = NodeFacts { id: NodeId { host: "node".into(), port: 8041 }, ..NodeFacts::default() };
        bench.call(|data| data.serve(facts, |_| ())).unwrap();
        bench
    }

    fn restart(self, settings: &[(&str, &str)]) -> Self {
        drop(self.runtime);
        Self::on(self.root, settings)
    }

    fn call<T>(&self, call: impl FnOnce(&Data) -> T) -> T {
        let _inside = self.runtime.enter();
        call(&self.data)
    }

    fn launch(&self, launch: &LaunchContext, logs: Option<&LogAggregationContext>) -> Places {
        self.data.add(self.data.application(container().application(), USER, launch, logs).unwrap());
        self.data.dirs().prepare(USER, container()).unwrap()
    }

    fn write(&self, path: PathBuf, bytes: impl AsRef<[u8]>) {
        as_user(&workload(), || fs::create_dir_all(path.parent().unwrap())).unwrap();
        self.data.dirs().write(&path, bytes.as_ref(), 0o600).unwrap();
    }

    /// A file outside YARN's directories that the workload may read.
    fn outsider(&self) -> PathBuf {
        let path = self.root.path().join("outside/secret");
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::set_permissions(path.parent().unwrap(), fs::Permissions::from_mode(0o777)).unwrap();
        fs::write(&path, "not yours").unwrap();
        path
    }
}

#[test]
fn what_wharf_cannot_serve_stops_the_start_and_names_the_setting() {
    let root = tempfile::tempdir().unwrap();
    for setting in [
        ("yarn.http.policy", "HTTPS_ONLY"),
        ("hadoop.http.authentication.type", "kerberos"),
        ("hadoop.http.filter.initializers", "com.example.Guard"),
        ("mapreduce.shuffle.ssl.enabled", "true"),
        ("yarn.nodemanager.aux-services", "mapreduce_shuffle,spark_shuffle"),
        ("yarn.nodemanager.aux-services.mapreduce_shuffle.class", "com.example.Shuffle"),
        ("yarn.nodemanager.remote-app-log-dir", "s3a://bucket/logs"),
        ("yarn.log-aggregation.file-formats", "IFile"),
    ] {
        let error = bind(root.path(), &[("yarn.log-aggregation-enable", "true"), setting]).err().unwrap();
        assert!(error.to_string().starts_with(setting.0), "{error}");
    }
}

#[test]
fn a_launch_is_refused_for_an_unknown_service_or_a_user_that_is_a_path() {
    let (bench, id) = (Bench::new(&[]), container().application());
    let service_data = vec![BytesEntry { key: "spark_shuffle".into(), value: Vec::new() }];
    let refused = bench.data.application(id, USER, &LaunchContext { service_data, ..Default::default() }, None);
    assert!(matches!(refused, Err(DataError::UnknownService(_))));
    for user in ["", "..", "a/b", "/etc", "a/"] {
        let refused = bench.data.application(id, user, &LaunchContext::default(), None);
        assert!(matches!(refused, Err(DataError::UserName(_))), "{user}");
    }
}

#[test]
fn containers_keep_off_a_disk_that_has_failed_or_is_avoided() {
    let bench = Bench::new(&[]);
    let dirs = bench.data.dirs();
    fs::remove_dir_all(&dirs.local[0]).unwrap();
    fs::write(&dirs.local[0], "").unwrap();
    dirs.avoid(vec![dirs.logs[1].clone()]);
    let places = bench.launch(&LaunchContext::default(), None);
    let application = dirs.local[1].join("usercache/ada/appcache/application_1700000000000_0012");
    assert_eq!((places.work, places.application_dirs), (application.join(CONTAINER), vec![application]));
    assert_eq!(places.log_dirs, [dirs.logs[0].join("application_1700000000000_0012").join(CONTAINER)]);

    dirs.avoid(dirs.logs.clone());
    assert!(dirs.prepare(USER, container()).is_err());
}
