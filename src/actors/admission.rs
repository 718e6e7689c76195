//! Turning a checked request into records. This runs on the front door's thread and stores nothing.

use std::{collections::HashMap, sync::Arc};

use super::{Node, board::Array, directories::Directories};
use crate::{
    model::{
        After, AllocationId, AllocationRequest, ApplicationId, ApplicationRequest, ArraySpec, Code, ContainerId,
        ContainerRequest, Cpu, Environment, Name, Refusal, Resources, User,
        records::{
            AllocationRecord, AllocationSpec, ApplicationRecord, ArrayPlan, ContainerRecord, ContainerSpec, Dependency,
            Digest, Entry, Outside, Owner, Receipt, Target,
        },
        validate,
    },
    platform::clock,
};

/// Who a request comes from.
#[derive(Debug, Clone)]
pub struct Sender {
    pub owner: Owner,
    /// What the work runs as.
    pub user: Arc<User>,
    pub admin: bool,
    /// The holder of this allocation's token, who may name nothing outside it.
    pub confined: Option<AllocationId>,
}

impl Sender {
    pub fn may_see(&self, owner: &Owner) -> bool {
        self.confined.is_none() && (self.admin || owner.uid == self.owner.uid)
    }

    pub fn may_use(&self, record: &AllocationRecord) -> bool {
        self.confined == Some(record.id) || self.may_see(&record.spec.owner)
    }
}

pub type Environments = HashMap<Digest, Arc<Environment>>;

#[derive(Clone)]
pub enum Member {
    One(Entry),
    Array(Array),
}

/// Which application new allocations go into.
#[derive(Clone)]
pub enum Group {
    Implicit,
    New(ApplicationRecord),
    /// The live one that this names. Failing that, a name opens the new one.
    Join(Name, ApplicationRecord),
}

#[derive(Clone)]
pub struct NewWork {
    pub group: Group,
    pub members: Vec<Member>,
    pub environments: Environments,
    /// The receipt for an application. A lone request's is in its record.
    pub receipt: Option<Receipt>,
    pub directories: Directories,
}

pub struct NewContainer {
    pub spec: Arc<ContainerSpec>,
    pub env: Environments,
    pub receipt: Receipt,
    pub directories: Directories,
}

impl NewContainer {
    /// The container that the same request has already made.
    pub fn made_earlier(&self, entry: &Entry) -> Result<Option<Name>, Refusal> {
        let mut receipts = entry.containers.iter().rev().filter_map(|record| Some((record.receipt?, &record.name)));
        let found = receipts.find(|(receipt, _)| receipt.key == self.receipt.key);
        found.map(|(receipt, name)| self.receipt.repeats(receipt).map(|()| name.clone())).transpose()
    }
}

/// Refuses to wait for any of `own`, which hold the one that waits.
pub fn refuse_own<'a>(after: impl IntoIterator<Item = &'a Dependency>, own: &[Target]) -> Result<(), Refusal> {
    let Some(Dependency { label, .. }) = after.into_iter().find(|each| own.contains(&each.target)) else {
        return Ok(());
    };
    Err(Refusal::invalid(format!("after: this would be part of {label}, and so would wait for itself")))
}

pub struct Admission<'a> {
    node: &'a Node,
    sender: &'a Sender,
    environments: Environments,
    directories: Directories,
    /// The named allocations of the job being admitted.
    names: HashMap<Name, Target>,
}

impl<'a> Admission<'a> {
    pub fn new(node: &'a Node, sender: &'a Sender) -> Self {
        let directories = Directories::new(sender.user.clone());
        Self { node, sender, environments: Environments::new(), directories, names: HashMap::new() }
    }

    /// `adjust` is where a front door sets the token, the receipt and anything else of its own.
    pub fn allocation(
        mut self,
        request: AllocationRequest,
        adjust: impl FnOnce(&mut AllocationRecord),
    ) -> Result<NewWork, Refusal> {
        validate::allocation(&request)?;
        let group = match request.application.clone() {
            Some(name) => Group::Join(name, self.application_record()),
            None => Group::Implicit,
        };
        let id = AllocationId(self.node.board.take_ids(1));
        let (spec, containers) = self.specs(request, id)?;
        let mut allocation = AllocationRecord::new(id, ApplicationId(id.0), spec, clock::now());
        adjust(&mut allocation);
        let members = vec![Member::One(Entry { allocation, containers })];
        Ok(NewWork { group, members, environments: self.environments, receipt: None, directories: self.directories })
    }

    /// An allocation that was granted from outside. Its files follow the granter's rules, which the localizer checks.
    pub fn granted(
        self,
        mut request: AllocationRequest,
        outside: Outside,
        token: Option<String>,
    ) -> Result<NewWork, Refusal> {
        let shared = std::mem::take(&mut request.files);
        let own: Vec<_> = request.containers.iter_mut().map(|container| std::mem::take(&mut container.files)).collect();
        let key = Digest::of_outside_id(&outside.id);
        let mut work = self.allocation(request, |record| {
            Arc::make_mut(&mut record.spec).files = shared;
            (record.token, record.receipt) = (token, Some(Receipt { key, body: key }));
            record.outside = Some(Box::new(outside));
        })?;
        if let [Member::One(entry)] = &mut work.members[..] {
            for (container, files) in entry.containers.iter_mut().zip(own) {
                Arc::make_mut(&mut container.spec).request.files = files;
            }
        }
        Ok(work)
    }

    pub fn application(mut self, request: ApplicationRequest, receipt: Receipt) -> Result<NewWork, Refusal> {
        validate::application(&request)?;
        let ApplicationRequest { name, join, tags, constraints, files, allocations } = request;
        let record = ApplicationRecord {
            name,
            tags,
            constraints,
            files,
            open: allocations.is_empty(),
            ..self.application_record()
        };
        let indices = |request: &AllocationRequest| {
            request.array.clone().or_else(|| Some(ArraySpec::counting(request.items.as_ref()?.len() as u64, None)))
        };
        let count = |request: &AllocationRequest| indices(request).map_or(1, |indices| indices.count());
        let mut next = self.node.board.take_ids(allocations.iter().map(count).sum());
        let mut placed = Vec::new();
        for request in allocations {
            let (id, indices) = (AllocationId(next), indices(&request));
            next += count(&request);
            let target = if indices.is_some() { Target::Array(id) } else { Target::Allocation(id) };
            self.names.extend(request.name.clone().map(|name| (name, target)));
            placed.push((id, indices, request));
        }
        let (application, submitted, mut members) = (record.id, clock::now(), Vec::new());
        for (id, indices, mut request) in placed {
            let items = request.items.take();
            let (spec, containers) = self.specs(request, id)?;
            members.push(match indices {
                None => Member::One(Entry {
                    allocation: AllocationRecord::new(id, application, spec, submitted),
                    containers,
                }),
                Some(indices) => {
                    let plan = ArrayPlan {
                        first: id,
                        application,
                        indices,
                        spec,
                        containers,
                        submitted,
                        has_items: items.is_some(),
                        results_per_key: ArrayPlan::RESULTS_PER_KEY,
                    };
                    Member::Array(Array::new(plan, &items.unwrap_or_default()))
                }
            });
        }
        let group = match record.name.clone() {
            Some(name) if join => Group::Join(name, record),
            _ => Group::New(record),
        };
        Ok(NewWork {
            group,
            members,
            environments: self.environments,
            receipt: Some(receipt),
            directories: self.directories,
        })
    }

    pub fn container(
        mut self,
        request: ContainerRequest,
        allocation: AllocationId,
        receipt: Receipt,
    ) -> Result<NewContainer, Refusal> {
        validate::container(&request)?;
        let (mut siblings, mut own) = (Vec::new(), Vec::new());
        if !request.after.is_empty() {
            self.node.board.read(allocation, |entry, _| {
                siblings.extend(entry.containers.iter().map(|record| record.name.clone()));
                own.extend([Target::Allocation(allocation), Target::Application(entry.allocation.application)]);
            })?;
        }
        let spec = self.container_spec(request, allocation, &siblings, false)?;
        refuse_own(&spec.after, &own)?;
        Ok(NewContainer { spec, env: self.environments, receipt, directories: self.directories })
    }

    fn application_record(&self) -> ApplicationRecord {
        ApplicationRecord::new(ApplicationId(self.node.board.take_ids(1)), self.sender.owner.clone(), clock::wall())
    }

    fn specs(
        &mut self,
        request: AllocationRequest,
        id: AllocationId,
    ) -> Result<(Arc<AllocationSpec>, Vec<ContainerRecord>), Refusal> {
        if request.priority > 0 && !self.sender.admin {
            return Err(Refusal::new(Code::Forbidden, "priority: only an administrator may go above 0"));
        }
        let most = self.node.settings.max_leak_grace.max(self.node.settings.leak_grace);
        if request.leak_grace.is_some_and(|grace| grace > most) {
            return Err(Refusal::invalid(format!("leak_grace: this node's max_leak_grace is {most}")));
        }
        let process_less =
            !request.containers.is_empty() && request.containers.iter().all(|each| each.command.is_empty());
        let defaults = Resources { cpu: if process_less { Cpu(0) } else { Cpu::ONE }, ..Resources::default() };
        let (names, waits) = (validate::container_names(&request.containers), !request.after.is_empty());
        let mut containers = Vec::with_capacity(names.len());
        for ((number, name), container) in (0..).zip(&names).zip(request.containers) {
            containers.push(ContainerRecord::new(
                name.clone(),
                number,
                self.container_spec(container, id, &names, waits)?,
            ));
        }
        let spec = AllocationSpec {
            owner: self.sender.owner.clone(),
            user: self.sender.user.clone(),
            resources: request.resources.over(&defaults),
            name: request.name,
            cpu_cap: request.cpu_cap,
            class: request.class,
            on_preempt: request.on_preempt,
            reusable: request.reusable,
            constraints: request.constraints,
            tags: request.tags,
            priority: request.priority,
            expect: request.expect,
            time_limit: request.time_limit,
            queue_timeout: request.queue_timeout,
            lease: request.lease,
            leak_grace: request.leak_grace,
            at_once: request.at_once.or(request.array.and_then(|array| array.at_once)),
            after: self.dependencies(&request.after, id, &[])?,
            files: request.files,
        };
        Ok((Arc::new(spec), containers))
    }

    fn container_spec(
        &mut self,
        mut request: ContainerRequest,
        allocation: AllocationId,
        siblings: &[Name],
        waits: bool,
    ) -> Result<Arc<ContainerSpec>, Refusal> {
        let after = self.dependencies(&std::mem::take(&mut request.after), allocation, siblings)?;
        // What it waits for may be what makes the directory.
        if let Some(cwd) = request.cwd.as_ref().filter(|_| !waits && after.is_empty()) {
            self.directories.add(cwd.as_path().into());
        }
        let env = Some(std::mem::take(&mut request.env)).filter(|env| !env.is_empty()).map(|env| {
            let digest = Digest::of_environment(&env);
            self.environments.entry(digest).or_insert_with(|| Arc::new(env));
            digest
        });
        Ok(Arc::new(ContainerSpec { request, env, after }))
    }

    fn dependencies(&self, after: &[After], own: AllocationId, siblings: &[Name]) -> Result<Vec<Dependency>, Refusal> {
        let resolve = |after: &After| {
            let target = self
                .by_name(&after.target, own, siblings)
                .map_or_else(|| self.by_id(&after.target), |found| Ok(Some(found)))?;
            let target = target.ok_or_else(|| Refusal::invalid(format!("after: there is no {:?}", after.target)))?;
            Ok(Dependency { target, milestone: after.milestone, label: after.target.clone() })
        };
        after.iter().map(resolve).collect()
    }

    fn by_name(&self, text: &str, own: AllocationId, siblings: &[Name]) -> Option<Target> {
        if let Some(name) = siblings.iter().find(|name| name.as_str() == text) {
            return Some(Target::Container(ContainerId { allocation: own, name: name.clone() }));
        }
        let (allocation, container) =
            text.split_once('/').map_or((text, None), |(first, second)| (first, Some(second)));
        match (self.names.get(&allocation.parse().ok()?)?, container) {
            (Target::Allocation(id), Some(name)) => {
                Some(Target::Container(ContainerId { allocation: *id, name: name.parse().ok()? }))
            }
            (target, _) => Some(target.clone()),
        }
    }

    /// Another user's work is not found, as if it did not exist.
    fn by_id(&self, text: &str) -> Result<Option<Target>, Refusal> {
        let (board, sender) = (&self.node.board, self.sender);
        if let Ok(id) = text.parse::<AllocationId>() {
            return Ok(board
                .read(id, |entry, _| sender.may_use(&entry.allocation).then_some(Target::Allocation(id)))?
                .flatten());
        }
        if let Ok(id) = text.parse::<ContainerId>() {
            let known = board.read(id.allocation, |entry, _| {
                sender.may_use(&entry.allocation) && entry.container(&id.name).is_some()
            })?;
            return Ok((known == Some(true)).then_some(Target::Container(id)));
        }
        Ok(self.node.find_application(sender, text)?.map(|record| Target::Application(record.id)))
    }
}
