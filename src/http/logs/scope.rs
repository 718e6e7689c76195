//! Whose logs a call names, and whether the caller may read them.

use std::{collections::BTreeSet, io};

use super::{on_disk, unreadable};
use crate::{
    actors::{Node, board::State},
    http::{
        access::Caller,
        errors::{Answer, not_found},
    },
    logs::{Archive, Label, OwnFiles, Roots},
    model::{AllocationId, ApplicationId, ContainerId, Event, Name, records::Entry},
};

#[derive(Clone)]
pub enum Scope {
    Container(ContainerId),
    Allocation(AllocationId),
    Application(ApplicationId),
}

/// The label of an aggregated copy stands in for a record that is gone.
fn may_read(caller: &Caller, label: Label) -> bool {
    caller.only_uid().is_ok_and(|uid| uid.is_none_or(|uid| uid == label.uid))
}

pub async fn allocation(caller: &Caller) -> Answer<AllocationId> {
    let recorded = caller.allocation_id();
    if let (Err(_), Some(archive), Ok(id)) = (&recorded, Archive::find(&caller.settings), caller.path("id").parse())
        && caller.board.read(id, |_, _| ())?.is_none()
        && on_disk(move || archive.label(id)).await.map_err(unreadable)?.is_some_and(|label| may_read(caller, label))
    {
        return Ok(id);
    }
    recorded
}

pub async fn container(caller: &Caller) -> Answer<ContainerId> {
    if let Ok(id) = caller.container_id() {
        return Ok(id);
    }
    let (allocation, roots) = (allocation(caller).await?, Roots::of(&caller.settings));
    let names = on_disk(move || roots.containers(allocation)).await.map_err(unreadable)?;
    let name = names.into_iter().find(|name| name.as_str() == caller.path("name"));
    let name =
        name.ok_or_else(|| not_found(format_args!("container {}/{}", caller.path("id"), caller.path("name"))))?;
    Ok(ContainerId { allocation, name })
}

pub async fn application(caller: &Caller) -> Answer<Scope> {
    let recorded = caller.application_record();
    if let (Err(_), Some(archive), Ok(id)) = (&recorded, Archive::find(&caller.settings), caller.path("id").parse())
        && caller.board.application(id)?.is_none()
    {
        // An application's members all have its owner.
        let first = move || archive.members(id)?.first().map_or(Ok(None), |member| archive.label(*member));
        if on_disk(first).await.map_err(unreadable)?.is_some_and(|label| may_read(caller, label)) {
            return Ok(Scope::Application(id));
        }
    }
    Ok(Scope::Application(recorded?.id))
}

impl Scope {
    pub fn allocation(&self) -> Option<AllocationId> {
        match self {
            Self::Container(id) => Some(id.allocation),
            Self::Allocation(id) => Some(*id),
            Self::Application(_) => None,
        }
    }

    /// Where its logs are. It may block on the disk.
    pub fn roots(&self, node: &Node) -> io::Result<Roots> {
        let own = |entry: &Entry, _: &State| {
            let record = &entry.allocation;
            // One that was added by a request, and so has a receipt, is captured like any other.
            entry.container(&Name::main()).filter(|main| main.receipt.is_none())?;
            Some(OwnFiles {
                container: ContainerId { allocation: record.id, name: Name::main() },
                directory: record.outside.as_ref()?.log_dir.clone()?,
                user: record.spec.user.clone(),
                since: record.submitted.wall,
            })
        };
        let own = self.allocation().map(|id| node.board.read(id, own)).transpose().map_err(io::Error::other)?;
        Ok(Roots { own: own.flatten().flatten(), ..Roots::of(&node.settings) })
    }

    /// The container of this scope that an event is about.
    pub fn subject(&self, event: &Event) -> Option<ContainerId> {
        let id = ContainerId { allocation: event.allocation_number()?, name: event.container.clone()? };
        self.holds(event.application?, &id).then_some(id)
    }

    fn holds(&self, application: ApplicationId, container: &ContainerId) -> bool {
        match self {
            Self::Container(id) => id == container,
            Self::Allocation(id) => *id == container.allocation,
            Self::Application(id) => *id == application,
        }
    }

    /// Whether no other container's lines can come between one's.
    pub fn is_lone(&self, state: &State) -> bool {
        match self {
            Self::Container(_) => true,
            Self::Allocation(id) => state.entry(*id).is_some_and(|entry| entry.containers.len() == 1),
            Self::Application(_) => false,
        }
    }

    /// Returns once there can be no more output, or none of that attempt.
    pub async fn until_finished(&self, node: &Node, attempt: Option<u32>) {
        match self {
            Self::Container(id) => {
                let name = id.name.clone();
                let over = move |entry: &Entry| {
                    entry.container(&name).is_none_or(|record| {
                        entry.final_outcome(record).is_some()
                            || attempt.is_some_and(|attempt| attempt < record.attempts)
                    })
                };
                node.board.until_entry(id.allocation, over).await;
            }
            Self::Allocation(id) => node.board.until_entry(*id, |_| false).await,
            Self::Application(id) => node.board.until_settled(*id).await,
        }
    }

    /// The containers that are running or have printed. It blocks on the disk.
    pub fn containers(&self, node: &Node) -> io::Result<BTreeSet<ContainerId>> {
        let mut found = BTreeSet::new();
        let state = node.board.lock();
        let entries: Vec<_> =
            self.allocation().map_or_else(|| state.granted().collect(), |id| Vec::from_iter(state.entry(id)));
        for Entry { allocation, containers, .. } in entries {
            let running = containers.iter().filter(|record| record.is_underway());
            let ids = running.map(|record| ContainerId { allocation: allocation.id, name: record.name.clone() });
            found.extend(ids.filter(|id| self.holds(allocation.application, id)));
        }
        drop(state);
        let allocations = match self {
            Self::Container(id) => return Ok([id.clone()].into()),
            Self::Allocation(id) => [*id].into(),
            Self::Application(id) => members(node, *id)?,
        };
        let roots = self.roots(node)?;
        for allocation in allocations {
            found.extend(roots.containers(allocation)?.into_iter().map(|name| ContainerId { allocation, name }));
        }
        Ok(found)
    }
}

/// The allocations of an application that have printed.
fn members(node: &Node, application: ApplicationId) -> io::Result<BTreeSet<AllocationId>> {
    let Some(record) = node.board.application(application).map_err(io::Error::other)? else {
        return Archive::find(&node.settings).map_or(Ok(BTreeSet::new()), |archive| archive.members(application));
    };
    let (mut lookup, archive, mut members) = (node.board.lookup(), Archive::find(&node.settings), BTreeSet::new());
    for id in Roots::of(&node.settings).allocations(|id| record.span.contains(&id.0))? {
        let label = match (lookup.label(id).map_err(io::Error::other)?, &archive) {
            (None, Some(archive)) => archive.label(id)?,
            (label, _) => label,
        };
        members.extend(label.filter(|label| label.application == application).map(|_| id));
    }
    Ok(members)
}
