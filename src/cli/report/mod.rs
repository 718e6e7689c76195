//! Commands that read. Each takes `--json`, which prints what the API returns.

mod logs;
mod node;
mod ps;
mod show;

pub use logs::{Logs, copy_stream};
pub use node::{Events, ShowNode, ShowQueue};
pub use ps::Ps;
pub use show::Show;

use super::output;
use crate::model::{Container, Outcome, Reason, Resources, Size, Text};

/// A few words for a column: `exited 3`, `oom`.
fn brief(outcome: &Outcome) -> String {
    match (outcome.reason, outcome.exit_code, outcome.signal) {
        (Reason::Exited, Some(code), _) => format!("exited {code}"),
        (Reason::Signaled, _, Some(signal)) => format!("signal {signal}"),
        (reason, ..) => reason.to_string(),
    }
}

fn container_state(container: &Container) -> String {
    let state = container.outcome.as_ref().map_or_else(|| container.state.to_string(), brief);
    match container.restarts {
        0 => state,
        restarts => format!("{state} ({})", output::count(restarts.into(), "restart")),
    }
}

fn command(words: &[Text]) -> String {
    if words.is_empty() { "(process-less)".into() } else { output::command(words) }
}

fn memory(bytes: u64) -> String {
    output::or_dash((bytes > 0).then(|| Size(bytes).rounded()))
}

/// CPU, and any countable resources beside it: `2 +1 gpu`.
fn cpu(resources: &Resources) -> String {
    resources.named.iter().fold(resources.cpu.to_string(), |text, (name, count)| format!("{text} +{count} {name}"))
}
