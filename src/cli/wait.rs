//! `wharf wait`, and the waiting that other commands do: always with the reason on stderr.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    Result,
    cluster::{self, Hadoop},
    connect,
    options::one_of,
    output::{self, note},
    target::{Id, Target},
};
use crate::{
    client::{Handle, View},
    model::{
        Allocation, AllocationId, Application, Container, ContainerState, Counts, OWN_FAILURE, Outcome, Reason,
        ShownApplicationId, Until, Waiting,
    },
};

/// A shorter wait passes in silence.
pub const FIRST_LOOK: Duration = Duration::from_millis(250);
pub const LATER_LOOKS: Duration = Duration::from_secs(2);
const BETWEEN_REASONS: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "\
Exits with the command's status: 128+N for signal N, 126 not executable, 127 not found, 125 for Wharf's own \
failure. Over several, it is the first that is not 0.

Examples:
  wharf wait 42 app-43
  wharf wait --until ready web";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Wait {
    /// Allocations, containers or applications
    #[arg(required = true, value_name = "ID")]
    ids: Vec<Id>,
    /// The state to wait for
    #[arg(long, value_name = "STATE", default_value = "finished", ignore_case = true, value_parser = one_of!(Until))]
    until: Until,
    #[command(flatten)]
    hadoop: Hadoop,
}

impl Wait {
    pub fn execute(self) -> Result<u8> {
        let (mut node, wanted) = (connect::Lazy::new(connect::patient_client), self.until);
        // All are looked up first, so that a slip shows at once.
        let mut waits: Vec<Box<dyn FnOnce() -> Result<u8>>> = Vec::new();
        for id in &self.ids {
            if let Some(id) = id.whole_on_cluster()? {
                let remote = self.hadoop.application(id)?;
                waits.push(Box::new(move || cluster::wait(remote, wanted)));
                continue;
            }
            let client = node.get()?.clone();
            waits.push(match id.resolve(&client)? {
                Target::Allocation(id) => Box::new(move || status(&client.allocation(id), wanted)),
                Target::Container(id, name) => Box::new(move || status(&client.allocation(id).container(name), wanted)),
                Target::Application(id) if wanted == Until::Finished => {
                    Box::new(move || application(&client.application(id)))
                }
                Target::Application(id) => Box::new(move || status(&client.application(id), wanted)),
            });
        }
        let statuses = waits.into_iter().map(|wait| wait()).collect::<Result<Vec<_>>>()?;
        Ok(statuses.into_iter().find(|status| *status != 0).unwrap_or(0))
    }
}

/// Where the state of some work is read: a node, or a cluster.
pub trait Source {
    type Work: Work;

    /// Its state once it reaches `until`, or when about `timeout` has passed.
    fn look(&self, until: Until, timeout: Duration) -> Result<Self::Work>;
}

impl<T: Work> Source for Handle<T> {
    type Work = T;

    fn look(&self, until: Until, timeout: Duration) -> Result<T> {
        Ok(self.poll(until, timeout)?)
    }
}

/// What can be waited for.
pub trait Work: View {
    /// Its id and why it waits, if it does.
    fn delay(&self) -> Option<(String, Waiting)>;
    /// The status that its end stands for. What the status leaves unsaid goes to stderr.
    fn conclude(&self) -> u8;
}

impl Work for Allocation {
    fn delay(&self) -> Option<(String, Waiting)> {
        let own = self.waiting.clone().map(|waiting| (self.id.to_string(), waiting));
        own.or_else(|| self.containers.iter().find_map(Work::delay))
    }

    fn conclude(&self) -> u8 {
        self.outcome.as_ref().map_or(OWN_FAILURE, |outcome| conclude(self.id, outcome))
    }
}

impl Work for Container {
    fn delay(&self) -> Option<(String, Waiting)> {
        let reason = self.detail.clone().filter(|_| self.state != ContainerState::Finished)?;
        Some((self.id.to_string(), Waiting { reason, estimated_wait_seconds: None }))
    }

    fn conclude(&self) -> u8 {
        self.outcome.as_ref().map_or(OWN_FAILURE, |outcome| conclude(&self.id, outcome))
    }
}

impl Work for Application {
    fn delay(&self) -> Option<(String, Waiting)> {
        // While some of it runs, the rest is only waiting its turn.
        Some((self.id.to_string(), self.waiting.clone().filter(|_| self.counts.running == 0)?))
    }

    fn conclude(&self) -> u8 {
        let Some(failure) = &self.first_failure else { return 0 };
        let (id, first) = (self.id, member(self.id, failure.allocation));
        note(format!("{id}: {}; the first that did not succeed was {first}", tally(self.counts)));
        note(format!("{first}: {}", describe(&failure.outcome)));
        failure.outcome.status()
    }
}

/// What to call one of an application's allocations. On a cluster each application numbers its own.
pub fn member(application: ShownApplicationId, allocation: AllocationId) -> String {
    match application {
        ShownApplicationId::Own(_) => allocation.to_string(),
        ShownApplicationId::Yarn(id) => format!("{id}/{allocation}"),
    }
}

/// An exit is the command's own business. Any other end is told.
pub fn conclude(subject: impl std::fmt::Display, outcome: &Outcome) -> u8 {
    if outcome.reason != Reason::Exited {
        note(format!("{subject}: {}", describe(outcome)));
    }
    outcome.status()
}

pub fn describe(outcome: &Outcome) -> String {
    match outcome.reason {
        Reason::Exited | Reason::Signaled => outcome.message.clone(),
        reason if outcome.message.starts_with(reason.as_str()) => outcome.message.clone(),
        reason => format!("{} ({reason})", outcome.message),
    }
}

/// `3 running, 7 succeeded`.
pub fn tally(counts: Counts) -> String {
    let Counts { queued, running, succeeded, failed, stopped, .. } = counts;
    let parts =
        [(queued, "queued"), (running, "running"), (succeeded, "succeeded"), (failed, "failed"), (stopped, "stopped")];
    let parts: Vec<_> = parts.iter().filter(|(count, _)| *count > 0).map(|(n, state)| format!("{n} {state}")).collect();
    if parts.is_empty() { "empty".into() } else { parts.join(", ") }
}

pub fn with_estimate(waiting: &Waiting) -> String {
    match waiting.estimated_wait_seconds {
        Some(wait) => format!("{} (about {})", waiting.reason, output::seconds(wait)),
        None => waiting.reason.clone(),
    }
}

/// Tells why work waits, and again when the reason has changed, but not so often that it floods.
#[derive(Default)]
pub struct Reasons(Option<(String, Instant)>);

impl Reasons {
    pub fn tell(&mut self, work: &impl Work) {
        let Some((id, waiting)) = work.delay() else { return };
        if self.0.as_ref().is_none_or(|(said, when)| *said != waiting.reason && when.elapsed() >= BETWEEN_REASONS) {
            note(format!("{id}: {}", with_estimate(&waiting)));
            self.0 = Some((waiting.reason, Instant::now()));
        }
    }
}

pub fn until<S: Source>(handle: &S, until: Until) -> Result<S::Work> {
    let (mut reasons, mut timeout) = (Reasons::default(), FIRST_LOOK);
    loop {
        let work = handle.look(until, timeout)?;
        if work.has_reached(until) {
            return Ok(work);
        }
        reasons.tell(&work);
        timeout = LATER_LOOKS;
    }
}

/// 0 if it is at `wanted` and still live. Otherwise the status of its end.
pub fn status(handle: &impl Source, wanted: Until) -> Result<u8> {
    let work = until(handle, wanted)?;
    if work.has_reached(Until::Finished) {
        Ok(work.conclude())
    } else if wanted < Until::Releasing && work.has_reached(Until::Releasing) {
        Ok(until(handle, Until::Finished)?.conclude())
    } else {
        Ok(0)
    }
}

/// Waits for an application to end, with a progress bar on a terminal.
pub fn application(handle: &impl Source<Work = Application>) -> Result<u8> {
    if !io::stderr().is_terminal() {
        return status(handle, Until::Finished);
    }
    let style = ProgressStyle::with_template("{prefix} [{bar:30}] {pos}/{len} {elapsed} {wide_msg}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid").progress_chars("=> "));
    let ended = loop {
        let application = handle.look(Until::Finished, FIRST_LOOK).inspect_err(|_| bar.finish_and_clear())?;
        if application.has_reached(Until::Finished) {
            break application;
        }
        let counts = application.counts;
        bar.update(|state| {
            state.set_len(counts.total);
            state.set_pos(counts.succeeded + counts.failed + counts.stopped);
        });
        bar.set_prefix(application.id.to_string());
        bar.set_message(match application.delay() {
            Some((_, waiting)) => output::escape(with_estimate(&waiting)),
            None => tally(counts),
        });
    };
    bar.finish_and_clear();
    if ended.first_failure.is_none() {
        note(format!(
            "{}: {} in {}",
            ended.id,
            tally(ended.counts),
            output::elapsed(ended.submitted_at, ended.ended_at)
        ));
    }
    Ok(ended.conclude())
}
