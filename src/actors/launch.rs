//! Turning records into what a keeper needs to start a process.

use std::sync::Arc;

use super::Node;
use crate::{
    keeper::{self, Cwd, Launch, Limits, Start},
    model::{
        ContainerId, ContainerRequest, Environment, GPU, Moment, ShownContainerId, Text,
        records::{AllocationRecord, ContainerRecord, Entry},
    },
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_UMASK: u32 = 0o022;

pub fn limits(record: &AllocationRecord) -> Limits {
    let spec = &record.spec;
    let limited = record.outside.as_ref().is_none_or(|outside| outside.limit_memory);
    Limits {
        cpu: spec.resources.cpu,
        cpu_cap: spec.cpu_cap,
        memory_bytes: if limited { spec.resources.memory_bytes } else { 0 },
        idle: spec.class == crate::model::Class::Opportunistic,
    }
}

impl Node {
    pub(super) fn launch(
        &self,
        entry: &Entry,
        container: &ContainerRecord,
        env: Arc<Environment>,
        now: Moment,
    ) -> Launch {
        let (record, request) = (&entry.allocation, &container.spec.request);
        let id = ContainerId { allocation: record.id, name: container.name.clone() };
        let cwd = match entry.private_dir(container, &self.layout) {
            Some(path) if request.scratch => Cwd::Scratch(path),
            Some(path) if record.outside.is_some() => Cwd::Given(path.into()),
            Some(path) => Cwd::Private(path),
            None => Cwd::Given(request.cwd.clone().unwrap_or_default()),
        };
        Launch {
            command: request.command.clone(),
            extra_env: self.variables(record, request, &id, &env, &cwd),
            env,
            cwd,
            user: record.spec.user.clone(),
            memory_bytes: request.memory.map_or(0, |size| size.0),
            umask: request.umask.unwrap_or(DEFAULT_UMASK),
            rlimits: request.rlimits.clone(),
            logs: self.layout.container_logs(&id),
            attempt: container.attempts,
            deadline: request.time_limit.map(|limit| now + limit.0).into_iter().chain(record.deadline()).min(),
            stop_grace: request.stop_grace.unwrap_or(self.settings.stop_grace).0,
            stdin: request.stdin,
            terminal: request.terminal,
        }
    }

    pub(super) fn start(
        &self,
        entry: &Entry,
        container: &ContainerRecord,
        env: Arc<Environment>,
        now: Moment,
    ) -> Start {
        let record = &entry.allocation;
        Start {
            allocation: record.id,
            run: container.run,
            limits: limits(record),
            leak_grace: record.spec.leak_grace.unwrap_or(self.settings.leak_grace).0,
            launch: self.launch(entry, container, env, now),
            allocation_record: keeper::record(record),
            container_record: keeper::record(container),
            attachment: None,
        }
    }

    /// What Wharf sets over the request's environment, and the defaults for what that lacks.
    fn variables(
        &self,
        record: &AllocationRecord,
        request: &ContainerRequest,
        id: &ContainerId,
        env: &Environment,
        cwd: &Cwd,
    ) -> Vec<(String, Text)> {
        let (user, allocation) = (&record.spec.user, record.shown_id());
        let mut variables: Vec<(&str, Text)> = vec![
            ("PATH", DEFAULT_PATH.into()),
            ("HOME", user.home.clone()),
            ("USER", (&user.name).into()),
            ("LOGNAME", (&user.name).into()),
        ];
        variables.retain(|(name, _)| !env.contains_key(*name));
        variables.extend([
            ("WHARF_ALLOCATION", allocation.to_string().into()),
            ("WHARF_CONTAINER", ShownContainerId { allocation, name: id.name.clone() }.to_string().into()),
            ("WHARF_STATE_DIR", (&self.layout.0).into()),
        ]);
        if let Cwd::Private(path) | Cwd::Scratch(path) = cwd {
            variables.push(("PWD", path.into()));
        }
        let (index, item) = match &record.task {
            Some(task) => (Some(task.index), &task.item),
            None => (request.index, &request.item),
        };
        variables.extend(index.map(|index| ("WHARF_INDEX", index.to_string().into())));
        variables.extend(item.clone().map(|item| ("WHARF_ITEM", item)));
        if !self.gpus.is_empty() {
            let own = record.devices.get(GPU).into_iter().flatten().filter_map(|unit| self.gpus.get(*unit as usize));
            variables.push(("CUDA_VISIBLE_DEVICES", own.map(String::as_str).collect::<Vec<_>>().join(",").into()));
        }
        let mut variables: Vec<_> = variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        for (name, units) in &record.devices {
            let units = units.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
            variables
                .push((format!("WHARF_RESOURCE_{}", name.to_ascii_uppercase().replace(['-', '.'], "_")), units.into()));
        }
        variables
    }
}
