//! Waits that actors share.

use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, SpawnHandle};

use crate::{model::Moment, platform::clock};

pub async fn sleep_until(moment: Moment) {
    tokio::time::sleep(moment.since(clock::moment())).await;
}

/// Returns when a lease of this length, renewed now, has run out.
pub async fn lease_runs_out(length: Duration) {
    /// A timer this late means that the daemon was frozen and could hear no renewal.
    const FROZEN: Duration = Duration::from_secs(1);
    loop {
        let due = clock::moment() + length;
        sleep_until(due).await;
        if clock::moment().since(due) < FROZEN {
            return;
        }
    }
}

/// The one wait of some kind that an actor has under way, and what it is for.
pub struct Chore<K>(Option<(K, SpawnHandle)>);

impl<K> Default for Chore<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: PartialEq> Chore<K> {
    pub fn cancel<A: Actor<Context = Context<A>>>(&mut self, context: &mut Context<A>) {
        if let Some((_, handle)) = self.0.take() {
            context.cancel_future(handle);
        }
    }

    /// Begins `work` in place of the present chore, unless that one was for the same purpose.
    pub fn ensure<A: Actor<Context = Context<A>>, F: Future + 'static>(
        &mut self,
        purpose: K,
        context: &mut Context<A>,
        work: impl FnOnce() -> F,
        then: impl FnOnce(F::Output, &mut A, &mut Context<A>) + 'static,
    ) {
        if self.0.as_ref().is_none_or(|(present, _)| *present != purpose) {
            self.cancel(context);
            self.0 = Some((purpose, context.spawn(actix::fut::wrap_future(work()).map(then))));
        }
    }
}

/// A task that ends when this is dropped. An actor polls all its own futures whenever it wakes, so
/// one that has thousands of waits keeps them in these.
pub struct Errand(tokio::task::JoinHandle<()>);

impl Errand {
    pub fn new(work: impl Future<Output = ()> + 'static) -> Self {
        Self(actix::spawn(work))
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.0.abort();
    }
}
