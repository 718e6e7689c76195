//! What is set on each process, where no cgroup file does the job.

use std::fs;

use super::Limits;
use crate::platform::spawn::{Spawner, set_idle};

/// Who goes first when the machine runs out of memory. A point is worth a thousandth of it.
pub(super) fn oom_score(limits: Limits) -> i32 {
    match limits {
        Limits { idle: true, .. } => 1_000,
        Limits { memory_bytes: 0, .. } => 600,
        _ => 100,
    }
}

/// Brings running processes in line with new limits, as far as we have the right to.
/// `by_policy` is for where no CPU controller sets the class.
pub(super) fn change(spawner: &Spawner, from: Limits, to: Limits, by_policy: bool, members: impl Fn() -> Vec<u32>) {
    if oom_score(from) == oom_score(to) {
        return;
    }
    for pid in members() {
        _ = fs::write(format!("/proc/{pid}/oom_score_adj"), spawner.score_above(oom_score(to)).to_string());
        if by_policy && from.idle != to.idle {
            set_session_idle(pid, to.idle);
            let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            for thread in threads.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
                set_idle(thread, to.idle);
            }
        }
    }
}

/// Where the kernel groups tasks by session, a policy ranks a task only within its own session.
pub(super) fn set_session_idle(pid: u32, idle: bool) {
    _ = fs::write(format!("/proc/{pid}/autogroup"), if idle { "19" } else { "0" });
}
