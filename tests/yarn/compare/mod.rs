//! One master makes the same calls on a stock node and on Wharf, and what it sees is compared.
//!
//! Whatever may differ is named by the test, with both values, and is in `docs/yarn-differences.md`.

mod changes;
mod contract;
mod endings;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use serde::Serialize;
use serde_json::{Value, json};

use crate::cluster::{self, Cluster, Container, Failure, Kind, Master, Node, Options, wait_until};

/// What is noted under a name: by stock, and by Wharf.
type Difference = (&'static str, Value, Value);

struct Probe<'a> {
    cluster: &'a Cluster,
    node: &'a Node<'a>,
    master: Master,
    /// Holds scripts and whatever they write. They start with it in `$OUT`.
    out: PathBuf,
    granted: Vec<Container>,
    notes: BTreeMap<String, Value>,
}

fn compare(options: Options, scenario: fn(&mut Probe), differences: &[Difference]) {
    cluster::run(options, |cluster| {
        let [mut stock, mut wharf] = [Kind::Stock, Kind::Wharf].map(|kind| {
            let node = cluster.start_node(kind, &[]);
            let out = node.root.join("out");
            fs::create_dir(&out).unwrap();
            fs::set_permissions(&out, fs::Permissions::from_mode(0o777)).unwrap();
            let master = cluster.master();
            let mut probe = Probe { cluster, node: &node, master, out, granted: Vec::new(), notes: BTreeMap::new() };
            scenario(&mut probe);
            probe.master.finish();
            probe.notes
        });
        let mut wrong = Vec::new();
        for (name, by_stock, by_wharf) in differences {
            let seen = [&mut stock, &mut wharf].map(|notes| notes.remove(*name).unwrap_or_default());
            if [&seen[0], &seen[1]] != [by_stock, by_wharf] {
                wrong.push(format!("{name}: should be {by_stock} and {by_wharf}, but is {} and {}", seen[0], seen[1]));
            }
        }
        let names: BTreeSet<_> = stock.keys().chain(wharf.keys()).collect();
        assert!(!names.is_empty(), "the scenario noted nothing");
        for name in names.into_iter().filter(|name| stock.get(*name) != wharf.get(*name)) {
            let [stock, wharf] = [&stock, &wharf].map(|notes| notes.get(name).unwrap_or(&Value::Null));
            wrong.push(format!("{name}:\n  stock {stock}\n  Wharf {wharf}"));
        }
        assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
    });
}

impl Probe<'_> {
    fn note(&mut self, name: impl Into<String>, value: impl Serialize) {
        let name = name.into();
        assert!(self.notes.insert(name.clone(), json!(value)).is_none(), "{name} is noted twice");
    }

    /// Notes "ok", or the class of the exception.
    fn note_reply(&mut self, name: &str, reply: Result<Value, Failure>) {
        self.note(name, reply.map_or_else(|failure| failure.class, |_| "ok".into()));
    }

    /// Makes a call, and notes how it is answered.
    fn try_call(&mut self, name: &str, container: &Container, call: &str, arguments: Value) {
        let reply = self.master.on(container, call, arguments);
        self.note_reply(name, reply);
    }

    /// Notes the status, but for its wording.
    fn note_status(&mut self, name: &str, container: &Container) {
        let status = self.master.status(container);
        self.note(name, ["state", "sub_state", "exit", "type", "memory"].map(|field| &status[field]));
    }

    /// Waits for the end, and notes the exit status at the node and at the ResourceManager.
    fn note_end(&mut self, name: &str, container: &Container) {
        let at_node = self.master.reach(container, "DONE");
        let at_resourcemanager = self.master.completed(container);
        self.note(name, [&at_node["state"], &at_node["exit"], &at_resourcemanager["exit"]]);
    }

    /// A container of 128 MB.
    fn grant(&mut self) -> Container {
        if self.granted.is_empty() {
            self.granted = self.master.grants(self.node, 8, 128);
        }
        self.granted.remove(0)
    }

    /// A launch context that runs a shell script as its main process. `more` is added to it.
    fn launch(&self, script: &str, mut more: Value) -> Value {
        let (_, path) = tempfile::Builder::new().prefix("script").tempfile_in(&self.out).unwrap().keep().unwrap();
        fs::write(&path, script).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        more["commands"] = json!([format!("exec bash {}", path.display())]);
        more["env"]["OUT"] = json!(self.out);
        more
    }

    fn start(&mut self, script: &str, more: Value) -> Container {
        let (container, launch) = (self.grant(), self.launch(script, more));
        self.master.on(&container, "start", launch).unwrap();
        container
    }

    /// Starts a script that goes on running, and waits until it has got through `first`.
    fn start_lasting(&mut self, first: &str, more: Value) -> Container {
        let container = self.start(&format!("{first}\necho >> $OUT/$CONTAINER_ID\n{LINGER}"), more);
        self.wait_for_lines(&container.id, 1);
        self.master.reach(&container, "RUNNING");
        container
    }

    /// What a script has written to `$OUT/NAME`.
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.out.join(name)).unwrap_or_default()
    }

    fn wait_for_lines(&self, name: &str, count: usize) {
        wait_until(&format!("{count} lines in {name}"), || self.read(name).lines().count() >= count);
    }

    /// Writes a file that everyone may read, and gives its URL.
    fn source(&self, name: &str, content: &[u8]) -> String {
        let path = self.out.join("sources").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        file_url(&path)
    }
}

/// Runs for five minutes, and acts on a trapped signal at once.
const LINGER: &str = "for _ in {1..300}; do sleep 1 & wait $!; done";

fn file_url(path: &Path) -> String {
    format!("file://{}", path.display())
}
