//! Why work is refused, waits or is preempted, in words.

use super::{
    Demand, Policy,
    limits::{Ask, Limit, Scope},
    node::Node,
};
use crate::model::{AllocationId, Class, Code, Cpu, Refusal, Size};

const YARN_SETTINGS: &str = "yarn.nodemanager.resource.*";

/// What a limit counts.
fn noun(limit: Limit, demand: &Demand) -> String {
    match limit {
        Limit::Cpu(_) => "CPU".into(),
        Limit::Memory(_) => "memory".into(),
        Limit::Named(_) => demand.resources.named.keys().filter(|name| Limit::named(name) == limit).cloned().collect(),
        Limit::LongLived => "long-lived place".into(),
        Limit::Apart(_) => demand.constraints.apart.iter().map(|group| format!("place in group {group}")).collect(),
        Limit::AtOnce(..) => "place in the array".into(),
    }
}

fn quantity(limit: Limit, demand: &Demand, amount: i64) -> String {
    let amount = amount.max(0) as u64;
    match limit {
        Limit::Cpu(_) => format!("{} CPU", Cpu(amount)),
        Limit::Memory(_) => Size(amount).rounded(),
        _ => format!("{amount} {}", noun(limit, demand)),
    }
}

fn within(limit: Limit) -> &'static str {
    match limit {
        Limit::Cpu(scope) | Limit::Memory(scope) => match scope {
            Scope::Node => "",
            Scope::Local => " outside YARN's share",
            Scope::Outside => " in YARN's share",
            Scope::User(_) => " under the cap per user",
        },
        _ => "",
    }
}

/// Why `ask` can never run here, if so.
pub(super) fn refusal(policy: &Policy, ask: &Ask) -> Option<Refusal> {
    let demand = &*ask.demand;
    // The node's own size, which comes last, is the plainest reason.
    let mut claims = ask.claims.iter().rev();
    let &(limit, amount) =
        claims.find(|&&(limit, amount)| policy.binds(limit, ask.class()) && amount > policy.bound(limit))?;
    let (mut asked, mut most) = (quantity(limit, demand, amount), quantity(limit, demand, policy.bound(limit)));
    if asked == most {
        (asked, most) = (format!("{amount} bytes"), format!("{} bytes", policy.bound(limit)));
    }
    let why = match limit {
        Limit::LongLived => {
            let why = if policy.transient { "this node is transient" } else { "max_long_lived is 0" };
            return Some(Refusal::new(Code::Unsatisfiable, format!("{why}, so it takes no long_lived work")));
        }
        Limit::Cpu(Scope::User(_)) => format!("one user may hold {most} here (user_cpu)"),
        Limit::Memory(Scope::User(_)) => format!("one user may hold {most} here (user_mem)"),
        Limit::Cpu(Scope::Local) | Limit::Memory(Scope::Local) => {
            format!(
                "YARN's share ({YARN_SETTINGS}) leaves {most} for local guaranteed work; opportunistic work may use the rest"
            )
        }
        Limit::Cpu(Scope::Outside) | Limit::Memory(Scope::Outside) => {
            format!("YARN's share ({YARN_SETTINGS}) is {most}")
        }
        Limit::Named(_) if policy.bound(limit) == 0 => format!("this node has no {}", noun(limit, demand)),
        _ => format!("this node has {most}"),
    };
    Some(Refusal::new(Code::ExceedsCapacity, format!("asked for {asked}; {why}")))
}

pub(super) fn taken(limit: Limit, demand: &Demand) -> String {
    format!("guaranteed work needed its {}", noun(limit, demand))
}

pub(super) fn no_room_to_grow(limit: Limit, demand: &Demand, more: i64, room: i64) -> String {
    let (more, room) = (quantity(limit, demand, more), quantity(limit, demand, room));
    format!("needs {more} more as {} work; {room} is free{}", demand.class, within(limit))
}

/// Why a row waits. None if it doesn't.
pub(super) fn waiting(node: &Node, row: AllocationId) -> Option<String> {
    let promised = node.promised_to(row).next().is_some();
    let queued = node.queue.row(row);
    if let Some(reason) =
        node.closed_to(queued.is_some_and(|row| row.ask.demand.outside)).filter(|_| promised || queued.is_some())
    {
        return Some(reason.clone());
    }
    if promised {
        return Some("waiting for preempted work to stop".into());
    }
    let ask = &*queued?.ask;
    let demand = &*ask.demand;
    if !ask.possible {
        return refusal(&node.ledger.policy, ask).map(|refusal| refusal.message);
    }
    if demand.class == Class::Opportunistic && node.memory_is_short {
        return Some("the machine is short of memory, so no opportunistic work starts".into());
    }
    Some(match node.ledger.obstacle(ask) {
        Some(Limit::AtOnce(_, most)) => format!("waiting for its own tasks: {most} may run at once"),
        Some(limit @ Limit::Apart(_)) => {
            format!("waiting to run apart: another allocation has its {}", noun(limit, demand))
        }
        Some(limit @ Limit::LongLived) => {
            format!("waiting for a long-lived place: max_long_lived is {}", node.ledger.policy.bound(limit))
        }
        Some(limit) => format!(
            "waiting for {}: needs {}; {} is free{}",
            noun(limit, demand),
            quantity(limit, demand, ask.amount(limit)),
            quantity(limit, demand, node.ledger.room(limit, demand.class)),
            within(limit),
        ),
        None => match node.head(demand.pool()) {
            Some((head, _)) if head != row => format!("waiting behind request {head}, which it could delay"),
            Some(_) => "waiting behind paused work".into(),
            None => "waiting behind an earlier request of its owner".into(),
        },
    })
}
