//! Records as the API shows them. Reasons for waiting come from the queue and are added later.

use super::{Array, State};
use crate::model::{
    Allocation, Container, ContainerId, ContainerState, ShownContainerId, Text, WaitingArray,
    records::{AllocationPhase, ContainerRecord, Entry},
};

impl State {
    pub fn view(&self, entry: &Entry) -> Allocation {
        let (record, spec) = (&entry.allocation, &entry.allocation.spec);
        Allocation {
            id: record.shown_id(),
            number: record.outside.is_some().then_some(record.id),
            directory: record.outside.as_ref().map(|outside| (&outside.work_dir).into()),
            name: spec.name.clone(),
            application: record.application,
            index: record.task.as_ref().map(|task| task.index),
            item: record.task.as_ref().and_then(|task| task.item.clone()),
            owner: spec.owner.name.clone(),
            state: record.state(),
            class: spec.class,
            on_preempt: spec.on_preempt,
            reusable: spec.reusable,
            priority: spec.priority,
            resources: spec.resources.clone(),
            devices: record.devices.clone(),
            usage: self.usage.get(&record.id).copied(),
            constraints: spec.constraints.clone(),
            tags: spec.tags.clone(),
            waiting: None,
            lease_seconds: spec.lease.map(|lease| lease.0.as_secs_f64()),
            requeues: record.requeues,
            submitted_at: record.submitted.wall,
            granted_at: record.granted.map(|granted| granted.wall),
            ended_at: record.ended,
            stopped_by: record.stopped_by.clone(),
            outcome: match &record.phase {
                AllocationPhase::Releasing(cause) => Some(cause.clone().into()),
                _ => record.outcome().cloned(),
            },
            containers: entry.containers.iter().map(|container| self.container_view(entry, container)).collect(),
            token: None,
        }
    }

    pub fn container_view(&self, entry: &Entry, record: &ContainerRecord) -> Container {
        let (id, request) =
            (ContainerId { allocation: entry.allocation.id, name: record.name.clone() }, &record.spec.request);
        let cwd = entry.private_dir(record, &self.layout).map(Text::from).or_else(|| request.cwd.clone());
        // One that is about to be requeued is shown as it will be, so that nobody takes it for ended.
        let requeued = record.outcome().filter(|_| entry.final_outcome(record).is_none());
        Container {
            name: record.name.clone(),
            state: if requeued.is_some() { ContainerState::Pending } else { record.state() },
            command: request.command.clone(),
            cwd: cwd.filter(|_| !record.spec.is_process_less()),
            pid: record.pid(),
            ready: record.is_ready(),
            detail: self.details.get(&id).cloned(),
            attached: request.attach.is_some(),
            restart: request.restart,
            restarts: record.restarts,
            uncommitted: record.trial.is_some(),
            started_at: record.started.map(|started| started.wall),
            ended_at: record.ended.filter(|_| requeued.is_none()),
            outcome: record.outcome().filter(|_| requeued.is_none()).cloned(),
            previous_outcome: requeued.or(record.previous.as_ref()).cloned(),
            id: ShownContainerId { allocation: entry.allocation.shown_id(), name: id.name },
        }
    }

    pub(super) fn array_view(&self, array: &Array) -> WaitingArray {
        let plan = &array.plan;
        let application = self.application(plan.application);
        WaitingArray {
            application: plan.application,
            name: plan.spec.name.clone().or_else(|| application?.name.clone()),
            first: plan.first,
            owner: plan.spec.owner.name.clone(),
            class: plan.spec.class,
            resources: plan.spec.resources.clone(),
            command: plan
                .containers
                .first()
                .map(|container| container.spec.request.command.clone())
                .unwrap_or_default(),
            queued: array.progress.waiting.count(),
            waiting: None,
        }
    }
}
