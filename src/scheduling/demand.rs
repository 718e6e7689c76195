//! What the scheduler is told, and what it answers.

use std::time::Duration;

use crate::model::{AllocationId, Class, Constraints, Cpu, Devices, Moment, OnPreempt, Overcommit, Resources, Size};

/// The node's size and rules.
#[derive(Debug, Clone)]
pub struct Policy {
    pub capacity: Resources,
    pub overcommit: Overcommit,
    /// How long a guaranteed grant must leave something idle before that is lent.
    pub lend_after: Duration,
    pub transient: bool,
    pub max_long_lived: Option<u32>,
    /// Waiting rows. An array counts once.
    pub max_queue: usize,
    pub user_cpu: Option<Cpu>,
    pub user_mem: Option<Size>,
    /// The part of `capacity` that YARN grants.
    pub outside_share: Option<Resources>,
}

/// What one request, or each task of an array, asks of the node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Demand {
    pub user: u32,
    pub class: Class,
    pub resources: Resources,
    pub priority: i32,
    pub on_preempt: OnPreempt,
    /// False for attached, reusable, process-less and outside work, which ends when it is preempted.
    pub requeueable: bool,
    pub process_less: bool,
    /// Granted by YARN, from its share.
    pub outside: bool,
    pub constraints: Constraints,
    pub expect: Option<Duration>,
    pub time_limit: Option<Duration>,
    /// A hash of the command. A user's demands of one shape are taken to run about as long as each other.
    pub shape: u64,
    /// How many ids of the row may be granted at once.
    pub at_once: Option<u32>,
}

/// A grant that was made before the scheduler was.
#[derive(Debug, Clone, Default)]
pub struct Held {
    pub devices: Devices,
    pub since: Moment,
    pub paused_by_preemption: bool,
    pub releasing: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Freeze it. It keeps its memory and devices, and a `Resume` follows.
    Pause,
    /// Stop it, `free` it, and `enqueue` it again.
    Requeue,
    /// Stop it as `preempted` and `free` it.
    Kill,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    Grant {
        id: AllocationId,
        row: AllocationId,
        devices: Devices,
    },
    /// A victim that is stopping with grace may be named once more, without.
    Preempt {
        id: AllocationId,
        action: Action,
        /// False when guaranteed work waits for what it holds.
        grace: bool,
        message: String,
    },
    Resume {
        id: AllocationId,
    },
}
