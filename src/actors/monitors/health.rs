//! The health monitor: a failed disk or health script closes the node to new work, and says why.

use std::{
    io::{self, Write},
    path::Path,
    time::Duration,
};

use actix::{AsyncContext, Context, WrapFuture};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::{
    actors::{Node, supervision::supervised},
    model::{Settings, Span},
    platform::{machine, script},
};

/// How long the disk or the script may take before it counts as failed.
const PATIENCE: Span = Span::seconds(60);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// Characters of the script's output that are passed on.
const REPORT_CHARS: usize = 500;

pub struct Health(Node);

supervised!(Health, begin);

impl Health {
    pub fn new(node: Node) -> Self {
        Self(node)
    }

    fn begin(&mut self, context: &mut Context<Self>) {
        context.spawn(watch_disk(self.0.clone()).into_actor(self));
        context.spawn(watch_script(self.0.clone()).into_actor(self));
    }
}

async fn rest(node: &Node) {
    sleep(node.settings.health_interval.0.max(SHORTEST_INTERVAL)).await;
}

async fn watch_disk(node: Node) {
    loop {
        let shared = node.clone();
        let mut check = spawn_blocking(move || check_disk(&shared.settings));
        let checked = match timeout(PATIENCE.0, &mut check).await {
            Ok(checked) => checked,
            // A hung disk keeps this one thread, and gets no more.
            Err(_) => {
                node.set_problem(
                    "disk",
                    Some(disk_problem(&node, io::Error::other(format!("no answer in {PATIENCE}")))),
                );
                check.await
            }
        };
        let failure = checked.unwrap_or_else(|error| Err(error.into())).err();
        node.set_problem("disk", failure.map(|error| disk_problem(&node, error)));
        rest(&node).await;
    }
}

fn disk_problem(node: &Node, error: io::Error) -> String {
    format!("the disk of {} can't take more work: {error}", node.settings.state_dir.display())
}

/// Free space counts in bytes, never as a share: a large disk that is nearly full has plenty.
fn check_disk(settings: &Settings) -> io::Result<()> {
    if machine::free_disk(&settings.state_dir)? < settings.min_free_disk {
        return Err(io::Error::other(format!("less than min_free_disk ({}) is free", settings.min_free_disk)));
    }
    // Not synced, so that an idle disk stays idle. The store reports syncs that fail.
    tempfile::tempfile_in(&settings.state_dir)?.write_all(b"health")
}

async fn watch_script(node: Node) {
    while let Some(path) = &node.settings.health_script {
        let failure = check_script(path).await;
        node.set_problem("script", failure.map(|why| format!("the health script {} failed: {why}", path.display())));
        rest(&node).await;
    }
}

/// Scripts written for Hadoop exit with 0 and print a line that begins with `ERROR`.
async fn check_script(path: &Path) -> Option<String> {
    let (status, output) = match script::run(path, &[], PATIENCE.0).await {
        Ok(ran) => ran,
        Err(error) => return Some(error.to_string()),
    };
    let error = output.lines().find(|line| line.starts_with("ERROR"));
    if status.success() && error.is_none() {
        return None;
    }
    let said = error.or_else(|| output.trim().lines().next_back());
    Some(said.map_or_else(|| status.to_string(), |line| line.chars().take(REPORT_CHARS).collect()))
}
