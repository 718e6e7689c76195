//! What the queue, allocation and container actors share on the launch thread.

use std::{
    cell::{Cell, OnceCell},
    ops::Deref,
    rc::{Rc, Weak},
};

use super::{Node, attachments::Attachments, container, queue, recovery};
use crate::{
    keeper::{Keepers, Owner},
    model::{AllocationId, ContainerId, RunId},
};

pub struct Launcher {
    pub node: Node,
    pub keepers: Keepers,
    pub attachments: Attachments,
    /// The daemon is about to exit, and starts nothing more.
    pub closing: Cell<bool>,
}

impl Deref for Launcher {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Launcher {
    /// The container that takes this run to be its present one.
    fn container_of(&self, allocation: AllocationId, run: RunId) -> Option<ContainerId> {
        let state = self.board.lock();
        let container =
            state.entry(allocation)?.unfinished().find(|record| record.run == run && record.is_underway())?;
        Some(ContainerId { allocation, name: container.name.clone() })
    }
}

/// Hears from the keepers. They exist before the launcher does, and are silent until it is set.
#[derive(Default)]
pub struct Listener(pub OnceCell<Weak<Launcher>>);

impl Listener {
    fn launcher(&self) -> Option<Rc<Launcher>> {
        self.0.get()?.upgrade()
    }
}

impl Owner for Listener {
    fn changed(&self, allocation: AllocationId, run: RunId) {
        let Some(launcher) = self.launcher() else { return };
        if let Some(id) = launcher.container_of(allocation, run) {
            container::wake(&launcher, &id);
        } else if !launcher.keepers.is_relayed(allocation) && recovery::adopt(&launcher, allocation, run) {
            queue::tell(&launcher, queue::Rebuild);
        }
    }

    fn strayed(&self) {
        self.launcher().into_iter().for_each(|launcher| queue::tell(&launcher, queue::Reconsider));
    }

    fn wants(&self, allocation: AllocationId, run: RunId) -> bool {
        self.launcher().is_none_or(|launcher| {
            launcher.keepers.is_relayed(allocation) || launcher.container_of(allocation, run).is_some()
        })
    }
}
