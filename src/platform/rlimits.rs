//! Resource limits, and which of them a new program must be given.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, rlim_t, setrlimit};

use crate::model::{Rlimit, Rlimits};

fn resource(limit: Rlimit) -> Resource {
    match limit {
        Rlimit::As => Resource::RLIMIT_AS,
        Rlimit::Core => Resource::RLIMIT_CORE,
        Rlimit::Cpu => Resource::RLIMIT_CPU,
        Rlimit::Data => Resource::RLIMIT_DATA,
        Rlimit::Fsize => Resource::RLIMIT_FSIZE,
        Rlimit::Locks => Resource::RLIMIT_LOCKS,
        Rlimit::Memlock => Resource::RLIMIT_MEMLOCK,
        Rlimit::Msgqueue => Resource::RLIMIT_MSGQUEUE,
        Rlimit::Nice => Resource::RLIMIT_NICE,
        Rlimit::Nofile => Resource::RLIMIT_NOFILE,
        Rlimit::Nproc => Resource::RLIMIT_NPROC,
        Rlimit::Rss => Resource::RLIMIT_RSS,
        Rlimit::Rtprio => Resource::RLIMIT_RTPRIO,
        Rlimit::Rttime => Resource::RLIMIT_RTTIME,
        Rlimit::Sigpending => Resource::RLIMIT_SIGPENDING,
        Rlimit::Stack => Resource::RLIMIT_STACK,
    }
}

/// This process's limits.
pub fn current() -> Rlimits {
    let finite = |value: rlim_t| (value != RLIM_INFINITY).then_some(value);
    let read = |&limit| getrlimit(resource(limit)).ok().map(|(soft, hard)| (limit, (finite(soft), finite(hard))));
    Rlimit::ALL.iter().filter_map(read).collect()
}

/// Lets this process open as many files as its hard limit allows.
pub fn raise_open_files() -> std::io::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

/// One limit to set in a new process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Change {
    resource: Resource,
    wanted: (rlim_t, rlim_t),
    /// Within the hard limit that the daemon started with, so it needs no privilege.
    allowed: (rlim_t, rlim_t),
}

impl Change {
    /// Safe between `vfork` and `exec`.
    pub(super) fn apply(&self) -> nix::Result<()> {
        let set = |(soft, hard)| setrlimit(self.resource, soft, hard);
        set(self.wanted).or_else(|_| set(self.allowed))
    }
}

/// What turns `own` limits into those `asked` for, with `initial` for the rest. Only if `may_raise`
/// does a hard limit go above its initial value.
pub fn changes(own: &Rlimits, initial: &Rlimits, asked: &Rlimits, may_raise: bool) -> Vec<Change> {
    let raw = |&(soft, hard): &(Option<u64>, Option<u64>)| {
        let hard = hard.unwrap_or(RLIM_INFINITY);
        (soft.unwrap_or(RLIM_INFINITY).min(hard), hard)
    };
    let change = |(limit, initial)| {
        let (ceiling, (soft, hard)) = (raw(initial).1, raw(asked.get(limit).unwrap_or(initial)));
        let allowed = (soft.min(ceiling), hard.min(ceiling));
        let wanted = if may_raise { (soft, hard) } else { allowed };
        (own.get(limit).map(raw) != Some(wanted)).then(|| Change { resource: resource(*limit), wanted, allowed })
    };
    initial.iter().filter_map(change).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_root_goes_past_the_initial_hard_limit_and_raised_limits_are_put_back() {
        let files = |soft, hard| Rlimits::from([(Rlimit::Nofile, (Some(soft), Some(hard)))]);
        let wanted = |asked: &Rlimits, may_raise| {
            changes(&files(90, 90), &files(10, 90), asked, may_raise).first().map(|change| change.wanted)
        };
        assert_eq!(wanted(&Rlimits::new(), false), Some((10, 90)));
        assert_eq!(wanted(&files(50, 500), false), Some((50, 90)));
        assert_eq!(wanted(&files(50, 500), true), Some((50, 500)));
        assert_eq!(wanted(&files(500, 500), false), None);
    }
}
