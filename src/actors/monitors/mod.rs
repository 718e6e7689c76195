//! Monitors: actors that look at the machine now and then, on a thread of their own, and only report.

mod health;
mod pressure;
mod retention;
mod usage;

use actix::{Actor, Context, Handler};

use super::{
    Node,
    supervision::{Key, Probe},
};

pub fn start(node: &Node) {
    watch(node, "usage", usage::Usage::new);
    watch(node, "pressure", pressure::Pressure::new);
    watch(node, "health", health::Health::new);
    watch(node, "retention", retention::Retention::new);
}

fn watch<A: Actor<Context = Context<A>> + Handler<Probe>>(node: &Node, name: &'static str, build: fn(Node) -> A) {
    let shared = node.clone();
    node.registry.start(Key::Monitor(name), move || build(shared.clone()));
}
