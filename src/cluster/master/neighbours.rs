//! What a master has to do with its owner's other applications.

use std::{
    collections::BTreeSet,
    process,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::Master;
use crate::{
    cluster::{
        ClusterError, Remote, Result, cannot,
        directory::SPEC,
        spec::{Awaited, Spec},
        submit::FAILURE_WINDOW,
    },
    model::{ApplicationState, Counts, yarn_ids::ApplicationId},
    platform::clock,
};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// A directory with no spec may still be being staged for this long.
const STAGING: Duration = Duration::from_secs(24 * 3_600);

impl Master {
    /// Begins to watch the applications that tasks wait for.
    pub(super) fn await_others(self: &Arc<Self>) {
        let targets = self.spec.members.iter().flat_map(|member| &member.after).map(|each| &each.target);
        let ids = targets.filter_map(|target| if let Awaited::Application(id) = target { Some(*id) } else { None });
        for id in ids.collect::<BTreeSet<_>>() {
            self.spawn("other", move |master| {
                let counts = loop {
                    match master.until_ended(id) {
                        Ok(counts) => break counts,
                        // Its directory is gone, so nothing can show that it succeeded.
                        Err(ClusterError::Refused(_)) => break Counts { failed: 1, ..Counts::default() },
                        Err(_) => thread::sleep(BETWEEN_LOOKS),
                    }
                };
                master.decide(|dispatcher, _| dispatcher.book.other_ended(id, counts));
                master.heartbeat.ring();
            });
        }
    }

    fn until_ended(&self, id: ApplicationId) -> Result<Counts> {
        let other = Remote::open(self.manager.clone(), self.directory.parent().join(&id.to_string()), id)?;
        let mut unhindered = Instant::now();
        loop {
            let application = other.poll(BETWEEN_LOOKS)?.application;
            if application.state == ApplicationState::Finished {
                return Ok(application.counts);
            }
            let is_idle = || self.state.lock().dispatcher.book.counts().running == 0;
            if !self.manager.report(id)?.is_some_and(|report| report.awaits_a_turn() && is_idle()) {
                unhindered = Instant::now();
            }
            // A queue runs only so many masters, oldest first. By now an exit costs no attempt that counts.
            if unhindered.elapsed() > 2 * FAILURE_WINDOW {
                tracing::warn!("making way for the master of {id}, which this application waits for");
                process::exit(1);
            }
        }
    }

    /// Removes the owner's directories that have outlived their own retention.
    pub(super) fn sweep(&self) -> Result {
        let (staging, now_ms) = (self.directory.parent(), (clock::wall().0 / 1_000) as i64);
        let failed = || cannot(format!("sweep {}", staging.url()));
        let is_past =
            |ms: i64, retention: Duration| u128::try_from(now_ms - ms).is_ok_and(|age| age > retention.as_millis());
        let own = self.spec.settings.retention;
        for listed in staging.list().map_err(failed())?.into_iter().filter(|listed| is_past(listed.modified_ms, own)) {
            let (Ok(id), directory) = (listed.name.parse(), staging.join(&listed.name)) else { continue };
            let ended_ms = match self.manager.report(id)? {
                Some(report) if !report.has_ended() => continue,
                report => report.map_or(0, |report| report.finished_ms).max(listed.modified_ms),
            };
            // One that a later release wrote is left to that.
            let Ok(spec) = directory.read_json::<Spec>(SPEC) else { continue };
            if is_past(ended_ms, spec.map_or(own.max(STAGING), |spec| spec.settings.retention)) {
                directory.remove().map_err(failed())?;
            }
        }
        Ok(())
    }
}
