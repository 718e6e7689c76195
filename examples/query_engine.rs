//! A toy query engine that shares a node with Wharf's own work.
//!
//! Its threads and its cache live in this process, which Wharf did not start. It reserves CPU for
//! the one and memory for the other, separately, as opportunistic process-less containers. When
//! guaranteed work needs either, the engine stops using it, lets go, and queues for it again.
//!
//! ```text
//! cargo run --example query_engine -- [SECONDS]
//! ```
//!
//! It finds the daemon as `wharf` does. Take something from it with `wharf run --cpu N --mem SIZE`.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use wharfd::{
    client::{Client, Error, Handle},
    model::{
        Allocation, AllocationRequest, AllocationState, Class, ContainerRequest, Cpu, ResourceRequest, Size, Span,
        Until,
    },
};

const CACHE: Size = Size::mib(64);
const ROWS: u64 = CACHE.0 / size_of::<u64>() as u64;
const ROWS_PER_QUERY: u64 = 1 << 16;
/// If the engine dies, what it reserved is free again within this time.
const LEASE: Span = Span::seconds(15);
const RENEW_EVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Engine {
    /// The table's one column, while there is memory for it.
    cache: RwLock<Vec<u64>>,
    answered: AtomicU64,
}

impl Engine {
    /// Stands for a read from slow storage.
    fn read_row(row: u64) -> u64 {
        row.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54
    }

    /// `SELECT sum(value) WHERE value > 900`, over one block of rows.
    fn answer_a_query(&self) -> u64 {
        let first = self.answered.fetch_add(1, Relaxed) * ROWS_PER_QUERY % ROWS;
        let cache = self.cache.read();
        let value = |row| cache.get(row as usize).copied().unwrap_or_else(|| Self::read_row(row));
        (first..first + ROWS_PER_QUERY).map(value).filter(|value| *value > 900).sum()
    }

    fn use_cpu(&self, until_lost: &dyn Fn()) {
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    std::hint::black_box(self.answer_a_query());
                }
            });
            until_lost();
            stop.store(true, Relaxed);
        });
    }

    fn use_memory(&self, until_lost: &dyn Fn()) {
        let column = (0..ROWS).map(Self::read_row).collect();
        *self.cache.write() = column;
        until_lost();
        *self.cache.write() = Vec::new();
    }
}

/// Renews the lease until the reservation reaches `until`, or `end` comes.
fn keep(reservation: &Handle<Allocation>, until: Until, end: Instant) -> Result<Allocation, Error> {
    let state = if until == Until::Active { AllocationState::Queued } else { AllocationState::Active };
    loop {
        let seen = reservation.poll(until, RENEW_EVERY.min(end.saturating_duration_since(Instant::now())))?;
        if seen.state != state || Instant::now() >= end {
            return Ok(seen);
        }
        // A refusal means that it has just been lost, which the next poll reports.
        if let Err(error) = reservation.renew(None)
            && error.code().is_none()
        {
            return Err(error);
        }
    }
}

/// Holds `resources` whenever the node can spare them, and runs `user` for as long as it does.
fn reserve(
    client: &Client,
    name: &str,
    resources: ResourceRequest,
    end: Instant,
    user: impl Fn(&dyn Fn()),
) -> Result<(), Error> {
    let request = AllocationRequest {
        resources,
        class: Class::Opportunistic,
        lease: Some(LEASE),
        // A container with no command is process-less.
        containers: vec![ContainerRequest::default()],
        ..AllocationRequest::default()
    };
    while Instant::now() < end {
        let reservation = client.allocation(client.allocate(&request)?.id);
        let granted = keep(&reservation, Until::Active, end)?;
        if granted.state == AllocationState::Active {
            println!("{name}: using reservation {}", granted.id);
            user(&|| match keep(&reservation, Until::Releasing, end).map(|lost| lost.outcome) {
                Ok(Some(outcome)) => println!("{name}: lost it: {}", outcome.message),
                Ok(None) => {}
                Err(error) => println!("{name}: can't renew it: {error}"),
            });
            println!("{name}: stopped using it");
        }
        // Only now, with the resource really free, may the work that waits for it start.
        reservation.stop(None)?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let seconds = std::env::args().nth(1).map_or(Ok(60), |text| text.parse::<u32>())?;
    let end = Instant::now() + Duration::from_secs(seconds.into());
    let (client, engine) = (Client::from_env()?, Engine::default());

    let cpu = ResourceRequest { cpu: Some(Cpu::ONE), ..ResourceRequest::default() };
    let memory = ResourceRequest { memory: Some(CACHE), ..ResourceRequest::default() };
    thread::scope(|scope| {
        let cache = scope.spawn(|| reserve(&client, "memory", memory, end, |held| engine.use_memory(held)));
        reserve(&client, "cpu", cpu, end, |held| engine.use_cpu(held))?;
        cache.join().expect("the cache's thread doesn't panic")
    })?;
    println!("answered {} queries", engine.answered.load(Relaxed));
    Ok(())
}
