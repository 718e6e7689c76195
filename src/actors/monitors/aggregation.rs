//! The aggregation monitor: it copies logs into `aggregate_dir` as containers end, and now and then while they run.
//!
//! Copying twice is harmless. So whenever it may have missed an end, it goes through every log on the node.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, SystemTime},
};

use actix::{AsyncContext, Context, WrapFuture};
use tokio::time::{Instant, sleep, timeout_at};

use super::blocking;
use crate::{
    actors::{Node, supervision::supervised},
    logs::{Archive, Label, Roots},
    model::{AllocationId, ContainerState, Event, EventKind},
};

/// Between passes, so that a busy node copies in batches.
const PACE: Duration = Duration::from_millis(20);
/// After a failure, such as a full or missing disk.
const RETRY: Duration = Duration::from_secs(10);
/// Expiry reads the whole archive, so it runs this many times per retention, within these bounds.
const EXPIRIES: u32 = 24;
const EXPIRY_PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(6 * 3_600));
const WARNING: &str = "logs are not being aggregated";

pub struct Aggregation(Node);

supervised!(Aggregation, begin);

impl Aggregation {
    pub fn new(node: Node) -> Self {
        Self(node)
    }

    fn begin(&mut self, context: &mut Context<Self>) {
        if self.0.settings.aggregate_dir.is_some() {
            context.spawn(copy_forever(self.0.clone()).into_actor(self));
            context.spawn(expire_forever(self.0.clone()).into_actor(self));
        }
    }
}

/// `None` stands for every log on the node.
type Due = Option<BTreeMap<AllocationId, Label>>;

async fn copy_forever(node: Node) {
    let (mut cursor, interval) = (node.board.lock().last_event(), node.settings.aggregate_interval.0);
    let (mut due, mut roll_at) = (None, Instant::now() + interval);
    loop {
        let copied = blocking(&node, move |node| copy(node, due)).await;
        report(&node, copied.as_ref().err());
        if copied.is_err() {
            sleep(RETRY).await;
            due = None;
            continue;
        }
        sleep(PACE).await;
        due = timeout_at(roll_at, ended(&node, &mut cursor)).await.unwrap_or(Some(BTreeMap::new()));
        if Instant::now() >= roll_at {
            roll_at = Instant::now() + interval;
            due.iter_mut().for_each(|due| due.extend(running(&node)));
        }
    }
}

/// Waits for allocations in which a container has ended.
async fn ended(node: &Node, cursor: &mut u64) -> Due {
    let due = std::cell::RefCell::new(BTreeMap::new());
    let note = |owner: Option<u32>, event: &Event| {
        let is_end = event.kind == EventKind::Container && event.state == ContainerState::Finished.as_str();
        let found = owner.zip(event.application).zip(event.allocation).filter(|_| is_end);
        due.borrow_mut().extend(found.map(|((uid, application), id)| (id, Label { uid, application })));
        found.is_some()
    };
    let events = node.board.next_events(cursor, note).await;
    events.iter().all(|event| event.kind != EventKind::Gap).then(|| due.into_inner())
}

fn running(node: &Node) -> Vec<(AllocationId, Label)> {
    let state = node.board.lock();
    let records = state.granted().map(|entry| &entry.allocation);
    records.map(|record| (record.id, Label { uid: record.spec.owner.uid, application: record.application })).collect()
}

/// Goes on past a failure, so that one allocation's strange files hold up no other's.
fn copy(node: &Node, due: Due) -> io::Result<()> {
    let Some(archive) = Archive::open(&node.settings, &node.report.hostname)? else { return Ok(()) };
    let mut result = Ok(());
    if let Some(due) = due {
        for (id, label) in due {
            result = result.and(archive.copy(id, Some(label)));
        }
        return result;
    }
    let mut lookup = node.board.lookup();
    for id in Roots::at(node.layout.logs()).allocations(|_| true)? {
        result = result.and(archive.copy(id, lookup.label(id).map_err(io::Error::other)?));
    }
    result
}

fn report(node: &Node, failure: Option<&io::Error>) {
    let mut state = node.board.lock();
    let was_failing = state.warnings.extract_if(.., |warning| warning.starts_with(WARNING)).count() > 0;
    if let Some((error, directory)) = failure.zip(node.settings.aggregate_dir.as_ref()) {
        let warning = format!("{WARNING} in {}: {error}", directory.display());
        if !was_failing {
            tracing::warn!("{warning}");
        }
        state.warnings.push(warning);
    }
}

async fn expire_forever(node: Node) {
    loop {
        let expire =
            |node: &Node| Archive::find(&node.settings).map_or(Ok(()), |archive| archive.expire(SystemTime::now()));
        if let Err(error) = blocking(&node, expire).await {
            tracing::warn!("could not remove old aggregated logs: {error}");
        }
        sleep((node.settings.aggregate_retention.0 / EXPIRIES).clamp(EXPIRY_PAUSE.0, EXPIRY_PAUSE.1)).await;
    }
}
