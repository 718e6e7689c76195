//! How near the estimate in the reply to a request comes to the wait that follows.

use serde_json::json;
use wharfd::model::Until;

use crate::support::{Daemon, Outcome, percentile, report, request};

const REQUESTS: usize = 80;
/// Three kinds of command, by CPUs and usual seconds. Each run takes up to 30% more or less.
const KINDS: [(u32, f64); 3] = [(1, 0.15), (1, 0.6), (2, 0.3)];

pub fn accuracy() -> Outcome {
    for (name, hints, earlier_runs) in [
        ("with hints", true, 0),
        ("no hints, after 5 runs of each command", false, 5),
        ("no hints or history", false, 0),
    ] {
        let daemon = Daemon::start(&["--cpu", "4"])?;
        let mut random = fastrand::Rng::with_seed(1);
        let mut submit = |kind: usize| {
            let (cpu, usual) = KINDS[kind];
            let seconds = usual * (0.7 + 0.6 * random.f64());
            daemon.client.allocate(&request(json!({
                "resources": {"cpu": cpu},
                "expect": hints.then(|| format!("{}ms", usual * 1e3)),
                "containers": [{
                    "command": ["sh", "-c", format!("exec sleep $TAKES # kind {kind}")],
                    "env": {"TAKES": format!("{seconds:.3}")},
                }],
            })))
        };
        let earlier = (0..earlier_runs * KINDS.len()).map(|run| submit(run % KINDS.len()));
        for allocation in earlier.collect::<Result<Vec<_>, _>>()? {
            daemon.client.allocation(allocation.id).wait(Until::Finished)?;
        }

        let mut kinds = fastrand::Rng::with_seed(2);
        let replies = (0..REQUESTS).map(|_| submit(kinds.usize(..KINDS.len()))).collect::<Result<Vec<_>, _>>()?;
        let (mut waited, mut errors) = (0, Vec::new());
        for reply in replies {
            let Some(waiting) = reply.waiting else { continue };
            let granted = daemon.client.allocation(reply.id).wait(Until::Active)?;
            let wait = granted.granted_at.ok_or("a request was never granted")?.since(granted.submitted_at);
            waited += 1;
            errors.extend(waiting.estimated_wait_seconds.map(|told| 100.0 * (told / wait.as_secs_f64() - 1.0).abs()));
        }
        let mut figure = format!("{} of {waited} had an estimate", errors.len());
        if !errors.is_empty() {
            figure += &format!("; error p50 {:.1}%, p90 {:.1}%", percentile(&errors, 50), percentile(&errors, 90));
        }
        report(name, figure);
    }
    Ok(())
}
