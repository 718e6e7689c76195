//! Monitors: actors that look at the machine now and then, on a thread of their own, and only report.

mod retention;

use actix::{Actor, Context, Handler};

use super::{
    Node,
    supervision::{Key, Probe},
};

pub fn start(node: &Node) {
    watch(node, "retention", retention::Retention::new);
}

fn watch<A: Actor<Context = Context<A>> + Handler<Probe>>(node: &Node, name: &'static str, build: fn(Node) -> A) {
    let shared = node.clone();
    node.registry.start(Key::Monitor(name), move || build(shared.clone()));
}
