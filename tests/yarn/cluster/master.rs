//! Drives `java/Master.java`, which lists the calls and their arguments.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{BufRead, BufReader, Write},
    os::unix::fs::symlink,
    path::PathBuf,
    process::{ChildStdin, ChildStdout, Stdio},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Cluster, Node, Process, installed, process::tail, wait_for};

/// An unmanaged ApplicationMaster on Hadoop's own client libraries.
pub struct Master {
    pub application: String,
    process: Process,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
}

/// What the ResourceManager granted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    /// The node's RPC address.
    pub node: String,
    /// The node's web address.
    pub http: String,
}

/// The exception that a call threw.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Failure {
    pub class: String,
    pub message: String,
}

impl Cluster {
    /// Compiles the master once for each state of its sources and each Hadoop.
    fn compile_master(&self) -> PathBuf {
        let sources = ["Master", "Grants", "Launches"].map(|class| installed::source(&format!("java/{class}.java")));
        let mut hasher = DefaultHasher::new();
        (sources.each_ref().map(|path| fs::read(path).unwrap()), installed::hadoop(), installed::java_home())
            .hash(&mut hasher);
        let classes = installed::cache().join(format!("master-{:016x}", hasher.finish()));
        if !classes.exists() {
            let partial = tempfile::Builder::new().prefix("partial.").tempdir_in(installed::cache()).unwrap();
            let mut javac = self.command("javac");
            javac.args(["-Xlint:all", "-Werror", "-proc:none", "-cp", &self.classpath(), "-d"]).arg(partial.path());
            javac.args(self.jvm_flags().iter().map(|flag| format!("-J{flag}")));
            self.spawn("javac", javac.args(sources)).succeed();
            // Another test may have been quicker.
            assert!(fs::rename(&partial, &classes).is_ok() || classes.exists());
        }
        classes
    }

    /// Submits an application and registers as its master.
    pub fn master(&self) -> Master {
        if !self.root.join("classes").exists() {
            symlink(self.compile_master(), self.root.join("classes")).unwrap();
        }
        let mut java = self.java("Master");
        java.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process::spawn_logging_stderr(&mut java, self.client_log("master"));
        let requests = process.child().stdin.take().unwrap();
        let replies = BufReader::new(process.child().stdout.take().unwrap());
        let mut master = Master { application: String::new(), process, requests, replies };
        master.application = master.call("application", json!({})).unwrap().as_str().unwrap().into();
        master
    }
}

impl Master {
    pub fn call(&mut self, name: &str, mut arguments: Value) -> Result<Value, Failure> {
        arguments["call"] = name.into();
        writeln!(self.requests, "{arguments}").unwrap();
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "the master ended during {name}:\n{}", tail(&self.process.log()));
        let mut reply: Value = serde_json::from_str(&line).unwrap();
        match reply.get("failure") {
            Some(failure) => Err(Failure::deserialize(failure).unwrap()),
            None => Ok(reply["result"].take()),
        }
    }

    /// A call about one container, which may be another master's.
    pub fn on(&mut self, container: &Container, name: &str, mut arguments: Value) -> Result<Value, Failure> {
        arguments["container"] = json!(container);
        self.call(name, arguments)
    }

    /// Asks the ResourceManager for containers, and waits for them all.
    pub fn ask(&mut self, arguments: Value) -> Vec<Container> {
        serde_json::from_value(self.call("ask", arguments).unwrap()).unwrap()
    }

    /// Guaranteed containers on this node.
    pub fn grants(&mut self, node: &Node, count: usize, memory_mb: u32) -> Vec<Container> {
        self.ask(json!({"host": node.host, "count": count, "memory": memory_mb}))
    }

    /// Starts a shell command and nothing else.
    pub fn start(&mut self, container: &Container, command: &str) {
        self.on(container, "start", json!({"commands": [command]})).unwrap();
    }

    pub fn status(&mut self, container: &Container) -> Value {
        self.on(container, "status", json!({})).unwrap()
    }

    /// Waits for the node to report this sub-state: `SCHEDULED`, `RUNNING` or `DONE`.
    pub fn reach(&mut self, container: &Container, sub_state: &str) -> Value {
        wait_for(&format!("{} to be {sub_state}", container.id), || {
            let status = match self.on(container, "status", json!({})) {
                // A node forgets a container once the master has heard of its end.
                Err(failure) if sub_state == "DONE" && failure.message.contains("recently stopped") => {
                    return Some(self.completed(container));
                }
                status => status.unwrap(),
            };
            assert!(sub_state == "DONE" || status["sub_state"] != "DONE", "it ended first: {status}");
            (status["sub_state"] == sub_state).then_some(status)
        })
    }

    /// Waits for the ResourceManager to report the container's end, and gives that status.
    pub fn completed(&mut self, container: &Container) -> Value {
        self.on(container, "completed", json!({})).unwrap()
    }

    /// Ends the application as succeeded.
    pub fn finish(mut self) {
        self.call("finish", json!({})).unwrap();
    }
}
