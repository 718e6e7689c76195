//! Every rule of placement is a limit: a bound on the sum of what grants claim of it.
//!
//! A new constraint is a variant of [`Limit`], its bound, and a line in [`Ask::new`]. Waiting,
//! backfill and preemption then follow from the ledger.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use super::{Demand, Policy};
use crate::model::{AllocationId, Class, Resources};

/// A user who holds the whole node ranks as one who holds nothing and was served this much later.
/// So the smaller holder goes first, yet nobody is passed over for longer than this.
const WHOLE_NODE_HANDICAP: Duration = Duration::from_secs(3_600);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Limit {
    Cpu(Scope),
    Memory(Scope),
    /// A countable resource, by the hash of its name.
    Named(u64),
    LongLived,
    /// One place for each owner and group, by their hash.
    Apart(u64),
    AtOnce(AllocationId, u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Scope {
    Node,
    /// What YARN's share leaves for local guaranteed work.
    Local,
    Outside,
    User(u32),
}

impl Limit {
    pub fn named(name: &str) -> Self {
        Self::Named(hash(name))
    }

    /// CPU is a weight, so nothing ever waits for its holder to let go.
    pub fn is_cpu(self) -> bool {
        matches!(self, Self::Cpu(_))
    }

    pub fn is_lendable(self) -> bool {
        matches!(self, Self::Cpu(Scope::Node | Scope::Outside) | Self::Memory(Scope::Node | Scope::Outside))
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Amounts are signed, since room can be less than none.
pub(super) fn signed(amount: u64) -> i64 {
    amount.min(UNLIMITED as u64) as i64
}

/// Above any amount, with space left for sums.
pub(super) const UNLIMITED: i64 = 1 << 60;

impl Policy {
    pub(super) fn bound(&self, limit: Limit) -> i64 {
        let split = |scope, amount: fn(&Resources) -> u64, cap: Option<u64>| {
            let (node, outside) = (amount(&self.capacity), self.outside_share.as_ref().map_or(0, amount));
            match scope {
                // YARN's share is honoured even where it is more than the node.
                Scope::Node => node.max(outside),
                Scope::Local => node.saturating_sub(outside),
                Scope::Outside => outside,
                Scope::User(_) => cap.unwrap_or(u64::MAX),
            }
        };
        signed(match limit {
            Limit::Cpu(scope) => split(scope, |of| of.cpu.0, self.user_cpu.map(|cpu| cpu.0)),
            Limit::Memory(scope) => split(scope, |of| of.memory_bytes, self.user_mem.map(|size| size.0)),
            Limit::Named(_) => {
                let found = self.capacity.named.iter().find(|(name, _)| Limit::named(name) == limit);
                found.map_or(0, |(_, count)| u64::from(*count))
            }
            Limit::LongLived if self.transient => 0,
            Limit::LongLived => self.max_long_lived.map_or(u64::MAX, u64::from),
            Limit::Apart(_) => 1,
            Limit::AtOnce(_, most) => most.max(1).into(),
        })
    }

    /// A default ResourceManager counts only memory, so its guaranteed grants never wait for CPU,
    /// and local ones never wait for what those take beyond their share.
    pub(super) fn binds(&self, limit: Limit, class: Class) -> bool {
        class == Class::Opportunistic
            || self.outside_share.is_none()
            || !matches!(limit, Limit::Cpu(Scope::Node | Scope::Outside))
    }
}

/// Work waits in one of four lines, which are served in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Pool {
    pub class: Class,
    pub outside: bool,
}

impl Pool {
    pub const ALL: [Self; 4] = [
        Self { class: Class::Guaranteed, outside: true },
        Self { class: Class::Guaranteed, outside: false },
        Self { class: Class::Opportunistic, outside: true },
        Self { class: Class::Opportunistic, outside: false },
    ];

    pub fn index(self) -> usize {
        2 * usize::from(self.class == Class::Opportunistic) + usize::from(!self.outside)
    }

    /// The narrowest part of the node that this pool's work must fit in.
    pub fn scope(self, policy: &Policy) -> Scope {
        match (&policy.outside_share, self.outside, self.class) {
            (Some(_), true, _) => Scope::Outside,
            (Some(_), false, Class::Guaranteed) => Scope::Local,
            _ => Scope::Node,
        }
    }
}

/// A demand, as claims on limits.
#[derive(Debug)]
pub(super) struct Ask {
    pub demand: Arc<Demand>,
    /// No amount is zero. Narrow limits come before the node's, so that they are named first.
    pub claims: Vec<(Limit, i64)>,
    /// Its largest share of any resource, as microseconds of handicap.
    pub weight: u64,
    /// Asks in one lane claim about the same for about as long, so only the oldest is tried.
    pub lane: u64,
    /// False if it claims more than a bound, as a restored request can.
    pub possible: bool,
}

impl Ask {
    pub fn new(policy: &Policy, row: AllocationId, demand: Arc<Demand>) -> Self {
        let (cpu, memory) = (signed(demand.resources.cpu.0), signed(demand.resources.memory_bytes));
        // Most claim only CPU and memory, and a long queue holds many of these.
        let mut claims = Vec::with_capacity(2);
        let mut claim =
            |applies: bool, limit, amount| claims.extend((applies && amount > 0).then_some((limit, amount)));

        claim(demand.at_once.is_some(), Limit::AtOnce(row, demand.at_once.unwrap_or(0)), 1);
        if let Some(group) = &demand.constraints.apart {
            claim(true, Limit::Apart(hash((demand.user, group))), 1);
        }
        claim(demand.constraints.is_long_lived(), Limit::LongLived, 1);
        claim(!demand.outside && policy.user_mem.is_some(), Limit::Memory(Scope::User(demand.user)), memory);
        claim(!demand.outside && policy.user_cpu.is_some(), Limit::Cpu(Scope::User(demand.user)), cpu);
        for (name, count) in &demand.resources.named {
            claim(true, Limit::named(name), i64::from(*count));
        }
        let scope = demand.pool().scope(policy);
        claim(scope != Scope::Node, Limit::Memory(scope), memory);
        claim(scope != Scope::Node, Limit::Cpu(scope), cpu);
        claim(true, Limit::Memory(Scope::Node), memory);
        claim(true, Limit::Cpu(Scope::Node), cpu);

        let (mut share, mut possible, mut lane) = (0.0_f64, true, DefaultHasher::new());
        for &(limit, amount) in &claims {
            let bound = policy.bound(limit);
            possible &= amount <= bound || !policy.binds(limit, demand.class);
            if matches!(limit, Limit::Cpu(Scope::Node) | Limit::Memory(Scope::Node) | Limit::Named(_)) {
                share = share.max((amount as f64 / bound as f64).min(1.0));
            }
            (limit, three_leading_bits(amount)).hash(&mut lane);
        }
        (possible, demand.stated_time().map(|time| time.as_millis().checked_ilog2())).hash(&mut lane);
        let weight = (share * WHOLE_NODE_HANDICAP.as_micros() as f64) as u64;
        Self { demand, claims, weight, lane: lane.finish(), possible }
    }

    pub fn class(&self) -> Class {
        self.demand.class
    }

    pub fn amount(&self, limit: Limit) -> i64 {
        self.claims.iter().find(|claim| claim.0 == limit).map_or(0, |claim| claim.1)
    }
}

fn three_leading_bits(amount: i64) -> i64 {
    let dropped = amount.ilog2().saturating_sub(2);
    amount >> dropped << dropped
}

impl Demand {
    pub(super) fn pool(&self) -> Pool {
        Pool { class: self.class, outside: self.outside }
    }

    /// How long its owner says that it runs.
    pub(super) fn stated_time(&self) -> Option<Duration> {
        self.expect.into_iter().chain(self.time_limit).min()
    }
}
