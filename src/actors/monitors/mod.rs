//! Monitors: actors that look at the machine now and then, on a thread of their own, and only report.

mod aggregation;
mod disk;
mod health;
mod history;
mod pressure;
mod retention;
mod usage;

use actix::{Actor, Context, Handler};
pub use disk::highest_id_on_disk;

use super::{
    Node,
    supervision::{Key, Probe},
};

pub fn start(node: &Node) {
    watch(node, "usage", usage::Usage::new);
    watch(node, "pressure", pressure::Pressure::new);
    watch(node, "health", health::Health::new);
    watch(node, "history", history::History::new);
    watch(node, "retention", retention::Retention::new);
    watch(node, "aggregation", aggregation::Aggregation::new);
}

fn watch<A: Actor<Context = Context<A>> + Handler<Probe>>(node: &Node, name: &'static str, build: fn(Node) -> A) {
    let shared = node.clone();
    node.registry.start(Key::Monitor(name), move || build(shared.clone()));
}

/// Runs `work` where it may block. Its panic is the monitor's.
async fn blocking<T: Send + 'static>(node: &Node, work: impl FnOnce(&Node) -> T + Send + 'static) -> T {
    let node = node.clone();
    tokio::task::spawn_blocking(move || work(&node))
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
