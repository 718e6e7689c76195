//! A ResourceManager, HDFS and three Wharf nodes, in namespaces of their own, for as long as one command runs.

pub mod cluster;

use std::{env, process::Command};

use cluster::{Cluster, Kind, Options};

const TOUR: &str = r#"
set -ex
wharf node --yarn
id=$(wharf submit --yarn --array 1-6 --wait -- sh -c 'sleep 1; echo task $WHARF_INDEX ran on $WHARF_NODE')
wharf logs "$id"
wharf show "$id"
{ set +x; } 2>/dev/null
if [ -t 0 ]; then
    echo "This shell is on the cluster, which goes away when you exit."
    PS1='cluster$ ' bash --norc || true
fi"#;

fn main() {
    let given: Vec<String> = env::args().skip(1).filter(|argument| argument != "--quiet").collect();
    let given: Vec<&str> = given.iter().map(String::as_str).collect();
    cluster::isolated(&given, || {
        eprintln!("Starting a ResourceManager, HDFS and three nodes, of which one is transient.");
        let cluster = Cluster::start(Options { hdfs: true, scheduler_defaults: true, ..Options::default() });
        let _nodes = [&[][..], &[], &["--transient"]].map(|flags| cluster.start_node(Kind::Wharf, flags));
        let words = if given.is_empty() { &["bash", "-c", TOUR][..] } else { &given };
        let own = cluster::wharf_binary().with_file_name("");
        let path = env::join_paths([own].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())));
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env("PATH", path.unwrap()).env("HADOOP_CONF_DIR", cluster.conf_dir());
        let status = command.status().unwrap_or_else(|error| panic!("can't run {}: {error}", words[0]));
        assert!(status.success(), "it ended with {status}");
    });
}
