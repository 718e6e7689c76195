//! The aggregation monitor: it copies logs into `aggregate_dir` as containers end, and now and then while they run.
//!
//! Copying twice is harmless. So whenever it may have missed an end, it goes through every log on the node.

use std::{
    cell::RefCell,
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

/// Allocations to copy. One with no label has it looked up.
type Due = BTreeMap<AllocationId, Option<Label>>;

/// What is to be copied, or is left after a pass.
#[derive(Default)]
struct Work {
    everything: bool,
    due: Due,
}

async fn copy_forever(node: Node) {
    let (mut cursor, interval) = (node.board.lock().last_event(), node.settings.aggregate_interval.0);
    let (mut work, mut failed) = (Work { everything: true, due: Due::new() }, Work::default());
    let (mut roll_at, mut retry_at) = (Instant::now() + interval, None);
    loop {
        let (left, error) = blocking(&node, move |node| copy(node, work)).await;
        failed.add(left);
        if error.is_some() {
            retry_at.get_or_insert(Instant::now() + RETRY);
        }
        if error.is_some() || retry_at.is_none() {
            report(&node, error.as_ref());
        }
        sleep(PACE).await;
        let deadline = retry_at.unwrap_or(roll_at).min(roll_at);
        work = timeout_at(deadline, ended(&node, &mut cursor)).await.unwrap_or_default();
        if retry_at.take_if(|at| *at <= Instant::now()).is_some() {
            work.add(std::mem::take(&mut failed));
        }
        if roll_at <= Instant::now() {
            roll_at = Instant::now() + interval;
            work.due.extend(node.board.lock().granted().map(|entry| (entry.allocation.id, None)));
        }
    }
}

impl Work {
    fn add(&mut self, more: Self) {
        self.everything |= more.everything;
        self.due.extend(more.due);
    }
}

/// Waits for allocations in which a container has ended. Their labels are noted now, while they have records.
async fn ended(node: &Node, cursor: &mut u64) -> Work {
    let due = RefCell::new(Due::new());
    let note = |owner: Option<u32>, event: &Event| {
        let is_end = event.kind == EventKind::Container && event.state == ContainerState::Finished.as_str();
        let found = owner.zip(event.application).zip(event.allocation_number()).filter(|_| is_end);
        due.borrow_mut().extend(found.map(|((uid, application), id)| (id, Some(Label { uid, application }))));
        found.is_some()
    };
    let events = node.board.next_events(cursor, note).await;
    Work { everything: events.iter().any(|event| event.kind == EventKind::Gap), due: due.into_inner() }
}

/// Gives what failed, and one cause. One allocation's strange files hold up no other's.
fn copy(node: &Node, mut work: Work) -> (Work, Option<io::Error>) {
    let archive = match Archive::open(&node.settings, &node.report.hostname) {
        Ok(Some(archive)) => archive,
        unopened => return (work, unopened.err()),
    };
    let mut cause = None;
    if work.everything {
        match Roots::at(node.layout.logs()).allocations(|_| true) {
            Ok(ids) => ids.into_iter().for_each(|id| _ = work.due.entry(id).or_default()),
            Err(error) => cause = Some(error),
        }
        work.everything = cause.is_some();
    }
    let mut lookup = node.board.lookup();
    work.due.retain(|&id, known| {
        let label = if known.is_some() { Ok(*known) } else { lookup.label(id).map_err(io::Error::other) };
        label.and_then(|label| archive.copy(id, label)).map_err(|error| cause = Some(error)).is_err()
    });
    (work, cause)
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
