//! Taking in new work: all of a request is accepted, or none of it.

use std::{ops::Range, sync::Arc};

use actix::Context;

use super::{Queue, handle, rows};
use crate::{
    actors::{
        admission::{Group, Member, NewWork, refuse_own},
        board::State,
    },
    model::{
        AllocationId, ApplicationId, ApplicationState, Code, Refusal, Step,
        records::{AllocationSpec, ApplicationRecord, Receipt, Target, with_files},
        validate,
    },
};

/// Receipts that an open application keeps, for the requests that added to it.
const RECEIPTS: usize = 16;

#[derive(Clone)]
pub struct Submit {
    pub work: NewWork,
    /// Only say whether it would be accepted.
    pub dry_run: bool,
}
handle!(Submit => submit -> Result<Accepted, Refusal>);

/// Each with the number of the application, or of the lone allocation.
pub enum Accepted {
    New(u64),
    /// A request with the same key came before.
    Earlier(u64),
    Would(Box<ApplicationRecord>),
}

impl Accepted {
    pub fn number(&self) -> u64 {
        match self {
            Self::New(number) | Self::Earlier(number) => *number,
            Self::Would(record) => record.id.0,
        }
    }
}

impl NewWork {
    /// The receipt and the number that the answer is about, unless it joins an application.
    pub fn subject(&self) -> (Option<Receipt>, u64) {
        match (&self.group, &self.members[..]) {
            (_, [Member::One(entry)]) if self.receipt.is_none() => (entry.allocation.receipt, entry.allocation.id.0),
            (Group::New(record) | Group::Join(_, record), _) => (self.receipt, record.id.0),
            (Group::Implicit, _) => unreachable!("an implicit application holds one allocation"),
        }
    }

    pub fn rows(&self) -> Vec<AllocationId> {
        self.members.iter().map(|member| AllocationId(member.ids().start)).collect()
    }

    /// Those of all its members, which are consecutive.
    pub fn ids(&self) -> Range<u64> {
        self.members.iter().map(Member::ids).reduce(|first, next| first.start..next.end).unwrap_or_default()
    }
}

/// The application that new work goes into.
fn application_for(state: &State, group: Group) -> Result<Option<ApplicationRecord>, Refusal> {
    let (name, new) = match group {
        Group::Implicit => return Ok(None),
        Group::New(record) => return Ok(Some(record)),
        Group::Join(name, record) => (name, record),
    };
    let Ok(id) = name.as_str().parse::<ApplicationId>() else {
        let live = state.application_named(new.owner.uid, &name).cloned();
        return Ok(live.or(Some(ApplicationRecord { name: Some(name), open: true, ..new })));
    };
    let takes_work = |record: &&ApplicationRecord| {
        record.owner.uid == new.owner.uid && matches!(record.state(), ApplicationState::Active | ApplicationState::Idle)
    };
    let live = state.application(id).filter(takes_work).cloned().map(Some);
    live.ok_or_else(|| Refusal::new(Code::NotFound, format!("you have no application {id} that takes new work")))
}

fn inherit(spec: &mut Arc<AllocationSpec>, application: &ApplicationRecord) {
    let spec = Arc::make_mut(spec);
    spec.constraints = spec.constraints.or(&application.constraints);
    spec.files = with_files(&application.files, &spec.files);
    let tags: Vec<_> = application.tags.iter().filter(|tag| !spec.tags.contains(tag)).cloned().collect();
    spec.tags.extend(tags);
}

impl Member {
    fn join(&mut self, application: &ApplicationRecord) -> Result<(), Refusal> {
        let (spec, containers) = match self {
            Self::One(entry) => {
                entry.allocation.application = application.id;
                (&mut entry.allocation.spec, &entry.containers)
            }
            Self::Array(array) => {
                let plan = Arc::make_mut(&mut array.plan);
                plan.application = application.id;
                (&mut plan.spec, &plan.containers)
            }
        };
        inherit(spec, application);
        let after = spec.after.iter().chain(containers.iter().flat_map(|container| &container.spec.after));
        refuse_own(after, &[Target::Application(application.id)])
    }

    fn ids(&self) -> Range<u64> {
        match self {
            Self::One(entry) => entry.allocation.id.alone(),
            Self::Array(array) => array.plan.ids(),
        }
    }
}

impl Queue {
    fn check(&self, members: &[Member]) -> Result<(), Refusal> {
        let demands = members.iter().map(|member| match member {
            Member::One(entry) => rows::demand(entry),
            Member::Array(array) => rows::demand(&array.plan.task(array.plan.first, None)),
        });
        let mut outside = !members.is_empty();
        for demand in demands {
            self.scheduler.check(&demand)?;
            outside &= demand.outside;
        }
        // What another granter has promised is not this node's to refuse.
        if outside {
            return Ok(());
        }
        if self.launcher.granter.as_ref().is_some_and(|granter| !granter.local_work) {
            let why = "YARN's work runs as this daemon's own account, and could reach local work: \
                       run the daemon as root, or with --yarn-local-work";
            return Err(Refusal::new(Code::Forbidden, why));
        }
        self.launcher.closed().map_or(Ok(()), Err)?;
        self.scheduler.has_room(self.held_back.len() + members.len())
    }

    fn submit(&mut self, Submit { work, dry_run }: Submit, context: &mut Context<Self>) -> Result<Accepted, Refusal> {
        let launcher = self.launcher.clone();
        let (key, mut number) = work.subject();
        let rows = work.rows();
        let NewWork { group, mut members, environments, receipt, .. } = work;
        let application = {
            let state = launcher.board.lock();
            if let Some(earlier) = key.and_then(|receipt| state.receipt(receipt.key)) {
                return Ok(Accepted::Earlier(earlier));
            }
            application_for(&state, group)?
        };
        if let Some(record) = &application {
            validate::shared_files(record.files.len(), members.len())?;
            members.iter_mut().try_for_each(|member| member.join(record))?;
        }
        self.check(&members)?;
        if let Some(mut record) = application.clone().filter(|_| dry_run) {
            members.iter().for_each(|member| record.admit(member.ids()));
            return Ok(Accepted::Would(Box::new(record)));
        }

        let mut state = launcher.board.lock();
        environments.into_iter().for_each(|(digest, env)| state.keep_environment(digest, env));
        if let Some(mut record) = application {
            number = if receipt.is_some() { record.id.0 } else { number };
            record.receipts.extend(receipt);
            if record.receipts.len() > RECEIPTS {
                state.drop_receipt(record.receipts.remove(0));
            }
            state.put_application(record);
        }
        for member in members {
            match member {
                Member::One(entry) => {
                    self.expect_clients(&entry);
                    state.insert(entry);
                }
                Member::Array(array) => state.insert_array(array),
            }
        }
        drop(state);
        launcher.faults.reach(Step::Admitted);
        // A keeper's copy can bring back a lone request that a crash took, but not a whole application.
        rows.into_iter().for_each(|row| self.admit(row, receipt.is_some(), context));
        Ok(Accepted::New(number))
    }
}
