//! What every test is built from: a daemon of its own, the command, and ways to wait.
//!
//! ```ignore
//! let daemon = Daemon::builder().flags(["--cpu", "1"]).setting("log_size", "1M").start();
//! let id = daemon.wharf(["submit", "--", "sleep", "999"]).line();
//! let pid = until("it runs", || daemon.allocation(&id).containers[0].pid);
//! daemon.wharf(["stop", &id]).ok();
//! assert!(!is_alive(pid));
//! ```

mod account;
mod back_ends;
mod command;
mod daemon;
mod http;
mod processes;
mod work;

use std::{
    env,
    io::{self, Write},
    thread,
    time::{Duration, Instant},
};

pub use self::{
    account::{Account, is_root},
    back_ends::{back_ends, for_each_isolation},
    command::{Ran, Running},
    daemon::{Builder, Daemon},
    http::Reply,
    processes::{is_alive, processes_of, send_signal},
    work::{Tree, cgroup_roots_of, is_named, keeper_of, parent_of, with_each_back_end},
};

/// How long anything may take before its test fails. Generous, since machines that test are busy.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// What a condition gives: `true`, or `Some` value, once it holds.
pub trait Condition {
    type Value;
    fn value(self) -> Option<Self::Value>;
}

impl Condition for bool {
    type Value = ();

    fn value(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Condition for Option<T> {
    type Value = T;

    fn value(self) -> Option<T> {
        self
    }
}

/// Waits until `condition` holds, and fails the test with `what` if it never does.
#[track_caller]
pub fn until<C: Condition>(what: &str, condition: impl FnMut() -> C) -> C::Value {
    match within(PATIENCE, condition) {
        Some(value) => value,
        None => panic!("gave up after {PATIENCE:?} of waiting until {what}"),
    }
}

/// Like [`until`], but gives `None` when `limit` has passed.
pub fn within<C: Condition>(limit: Duration, mut condition: impl FnMut() -> C) -> Option<C::Value> {
    let began = Instant::now();
    loop {
        let value = condition().value();
        if value.is_some() || began.elapsed() > limit {
            return value;
        }
        thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

/// Says that this machine can't run the test: `return skip("needs root");`. Under CI that is a failure.
#[track_caller]
pub fn skip(why: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(env::var_os("CI").is_none_or(|value| value.is_empty()), "{test} can't run in CI: {why}");
    // Not `eprintln!`, which the test runner hides for a test that passes.
    io::stderr().write_all(format!("\nSKIPPED {test}: {why}\n").as_bytes()).unwrap();
}
