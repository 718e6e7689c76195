//! Threads for blocking work, which exist only while there is some.
//!
//! The runtime's own blocking threads would hold up a shutdown for as long as a download stalls.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::FileError;

const LINGER: Duration = Duration::from_secs(10);

/// Runs jobs in order, on at most so many threads. Each job stands for live work, which bounds the queue.
#[derive(Clone)]
pub struct Pool(Arc<Inner>);

struct Inner {
    name: &'static str,
    most: usize,
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

impl Pool {
    pub fn new(name: &'static str, most: usize) -> Self {
        Self(Arc::new(Inner { name, most: most.max(1), state: Mutex::default(), wake: Condvar::new() }))
    }

    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        state.jobs.push_back(Box::new(job));
        if self.0.wake.notify_one() || state.threads == self.0.most {
            return;
        }
        let inner = self.0.clone();
        match thread::Builder::new().name(self.0.name.into()).spawn(move || inner.serve()) {
            Ok(_) => state.threads += 1,
            Err(_) if state.threads > 0 => {}
            Err(error) => {
                // Dropping the job tells whoever waits for it, and may spawn another.
                let job = state.jobs.pop_back();
                drop(state);
                drop(job);
                tracing::error!(%error, "can't start a thread for localization");
            }
        }
    }

    /// Runs `job`, which can ask whether this future has been dropped.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Fn() -> bool) -> T + Send + 'static,
    ) -> Result<T, FileError> {
        let (sender, receiver) = oneshot::channel();
        self.spawn(move || {
            let result = job(&|| sender.is_closed());
            sender.send(result).ok();
        });
        receiver.await.map_err(|_| FileError::Interrupted)
    }
}

impl Inner {
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                // The panic hook has reported it, and whoever waits for the job sees it dropped.
                MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(job)).ok());
            } else if self.wake.wait_for(&mut state, LINGER).timed_out() && state.jobs.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }
}
