//! Writing results and output to the application's directory, in batches.

use std::{io, sync::Arc, thread, time::Duration};

use parking_lot::{Condvar, Mutex};

use super::Master;
use crate::{
    cluster::{
        directory::{Directory, OUTPUT, RESULTS},
        output::Line,
        spec::Spec,
        tape,
    },
    model::ApplicationState,
};

/// Each batch is a file, which costs the NameNode several calls.
const BETWEEN_BATCHES: Duration = Duration::from_millis(500);
/// With this much output unwritten, runners wait. What they have not copied yet stays on their nodes.
const SPOOL_BYTES: usize = 2 << 20;
const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Output that is not written yet.
#[derive(Default)]
pub struct Spool {
    lines: Mutex<Vec<u8>>,
    emptied: Condvar,
}

pub struct Tapes {
    results: tape::Writer,
    output: tape::Writer,
}

impl Tapes {
    pub fn open(directory: &Directory, spec: &Spec) -> io::Result<Self> {
        Ok(Self {
            results: tape::Writer::open(directory.join(RESULTS), u64::MAX)?,
            output: tape::Writer::open(directory.join(OUTPUT), spec.settings.output_bytes)?,
        })
    }
}

impl Master {
    pub(super) fn keep(&self, line: &Line) {
        let mut lines = self.spool.lines.lock();
        while lines.len() >= SPOOL_BYTES {
            self.recording.ring();
            self.spool.emptied.wait(&mut lines);
        }
        tape::push_line(&mut lines, line);
    }

    /// Until the last result is written. A task's output is written before its result.
    pub(super) fn record(self: &Arc<Self>, mut tapes: Tapes) {
        loop {
            let ((entries, counts), mut status) = {
                let dispatcher = &mut self.state.lock().dispatcher;
                (dispatcher.take_unsaved(), dispatcher.status())
            };
            let output = std::mem::take(&mut *self.spool.lines.lock());
            self.spool.emptied.notify_all();
            let mut results = Vec::new();
            entries.into_iter().for_each(|entry| tape::push_line(&mut results, &entry));
            self.insist(|| tapes.output.append(&output));
            self.insist(|| tapes.results.append(&results));
            if status.application.state == ApplicationState::Finished {
                status.cluster.allocations = 0;
                self.state.lock().last_status = Some(status);
                return self.heartbeat.ring();
            }
            status.cluster.master = Some(self.host.clone());
            self.published.send_replace(status);
            self.decide(|dispatcher, now| dispatcher.saved(&counts, now));
            self.recording.rest(BETWEEN_BATCHES);
        }
    }

    /// While the file system is away, tasks run on until their nodes could remember no more results.
    pub(super) fn insist(&self, mut write: impl FnMut() -> io::Result<()>) {
        while let Err(error) = write() {
            let warning = format!("can't write in {}: {error}", self.spec.directory);
            assert!(error.kind() != io::ErrorKind::AlreadyExists, "{warning}");
            if self
                .published
                .send_if_modified(|status| status.cluster.warning.replace(warning.clone()).as_ref() != Some(&warning))
            {
                tracing::warn!("{warning}");
            }
            thread::sleep(AFTER_FAILURE);
        }
    }
}
