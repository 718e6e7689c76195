//! `/metrics`. Labels come from fixed lists and the node's own settings, never from a request.

use std::sync::atomic::AtomicU64;

use actix_web::HttpResponse;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::{access::Caller, errors::Answer};
use crate::model::{self, ActorKind, Class, ClassLoad};

type Labels = Vec<(&'static str, String)>;

/// Metrics for Prometheus
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "text/plain")))]
pub async fn read(caller: Caller) -> Answer {
    caller.must_be_a_user()?;
    let mut registry = Registry::with_prefix("wharf");
    add_node(&mut registry, &caller.describe().await?);
    caller.board.lock().counters.register(&mut registry);
    let restarts = Family::<Labels, Counter>::default();
    for kind in ActorKind::ALL {
        restarts.get_or_create(&vec![("kind", kind.to_string())]).inc_by(caller.actor_restarts(*kind));
    }
    registry.register("actor_restarts", "Actors rebuilt after a panic, a stop or a stall", restarts);
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    Ok(HttpResponse::Ok().content_type(prometheus_text::CONTENT_TYPE).body(text))
}

fn gauge(registry: &mut Registry, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
    registry.register(name, help, family);
}

fn add_node(registry: &mut Registry, node: &model::Node) {
    let build = vec![("version", node.version.clone()), ("isolation", node.isolation.to_string())];
    gauge(registry, "build_info", "The daemon's version and how it enforces limits", [(build, 1.0)]);

    let (capacity, wait) = (&node.capacity, node.queue.estimated_wait_seconds);
    for (name, help, value) in [
        ("start_time_seconds", "When the daemon started, since 1970", node.started_at.0 as f64 / 1e6),
        ("healthy", "1 unless a problem keeps the node from admitting work", node.healthy.into()),
        ("draining", "1 while the node drains", node.drain.is_some().into()),
        ("cpu_capacity_cores", "CPU that the node offers", capacity.cpu.cores()),
        ("memory_capacity_bytes", "Memory that the node offers", capacity.memory_bytes as f64),
        ("queue_length", "Requests and tasks that wait", node.queue.length as f64),
        ("queue_estimated_wait_seconds", "The wait of a new one-CPU request, or NaN", wait.unwrap_or(f64::NAN)),
    ] {
        let value_gauge = Gauge::<f64, AtomicU64>::default();
        value_gauge.set(value);
        registry.register(name, help, value_gauge);
    }

    let classes = [(Class::Guaranteed, &node.guaranteed), (Class::Opportunistic, &node.opportunistic)];
    let mut by_class = |name, help, value: fn(&ClassLoad) -> f64| {
        gauge(registry, name, help, classes.map(|(class, load)| (vec![("class", class.to_string())], value(load))));
    };
    by_class("allocations", "Allocations that hold resources", |load| load.allocations as f64);
    by_class("cpu_granted_cores", "CPU that is granted", |load| load.allocated.cpu.cores());
    by_class("cpu_used_cores", "CPU in use at the latest sample", |load| load.used.cpu);
    by_class("memory_granted_bytes", "Memory that is granted", |load| load.allocated.memory_bytes as f64);
    by_class("memory_used_bytes", "Memory in use, without file cache", |load| load.used.memory_bytes as f64);
    by_class("memory_cache_bytes", "File cache that is charged to work", |load| load.used.cache_bytes as f64);

    let offered = capacity.named.iter().map(|(name, count)| (vec![("resource", name.clone())], f64::from(*count)));
    gauge(registry, "resource_capacity", "Countable resources that the node offers", offered);
    let granted = capacity.named.keys().flat_map(|name| {
        classes.map(|(class, load)| {
            let count = load.allocated.named.get(name).copied().unwrap_or(0);
            (vec![("resource", name.clone()), ("class", class.to_string())], f64::from(count))
        })
    });
    gauge(registry, "resource_granted", "Countable resources that are granted", granted);
}
