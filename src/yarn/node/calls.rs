//! `ContainerManagementProtocol`. A caller reaches only the containers of its own application.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use tokio::task::spawn_blocking;

use super::{
    Manager,
    audit::Audit,
    launch, now_ms,
    roster::{Note, SAVED},
    status::Stopper,
};
use crate::{
    actors::{Command, ContainerCommand},
    model::{AllocationId, Class, FileSpec, Name, Reason, ReplaceRequest, records::ContainerPhase},
    yarn::{
        data::{Places, resources::file_specs},
        ids::ContainerId,
        proto::*,
        rpc::{Exception, Passwords, Protocol},
        tokens::{Verifier, check_owner, check_use},
    },
};

type Caller = NodeTokenIdentifier;

/// A running container that a master may change.
struct Changeable {
    allocation: AllocationId,
    grant: Grant,
    places: Places,
    /// How often its process was started.
    attempts: u32,
}

impl Passwords for Manager {
    type Caller = Caller;

    fn password(&self, identifier: &[u8]) -> Result<(Caller, Vec<u8>), Exception> {
        self.verifying(|verifier| verifier.node_token(identifier))
    }
}

impl Protocol for Manager {
    const NAME: &'static str = CONTAINER_PROTOCOL;

    async fn call(self: Arc<Self>, caller: Caller, method: &str, body: Bytes) -> Result<Vec<u8>, Exception> {
        fn read<M: Message + Default>(body: Bytes) -> Result<M, Exception> {
            Ok(M::decode_length_delimited(body)?)
        }
        fn write(reply: impl Message) -> Vec<u8> {
            reply.encode_length_delimited_to_vec()
        }
        let caller = &caller;
        let audit = Audit { caller, method };
        let done = |id, result| audit.about(id, result).map(|()| write(Empty {}));
        let reply = match method {
            "getContainerStatuses" => return Ok(write(self.statuses(caller, read(body)?))),
            "getLocalizationStatuses" => return Ok(write(self.localizations(caller, read(body)?))),
            "startContainers" => write(self.start_all(audit, read(body)?).await?),
            "stopContainers" => write(self.stop_all(audit, read(body)?).await),
            "updateContainer" | "increaseContainersResource" => write(self.update_all(audit, read(body)?).await?),
            "signalToContainer" => {
                let request: SignalRequest = read(body)?;
                done(request.id, self.signal_own(caller, request).await)?
            }
            "localize" => {
                let request: LocalizeRequest = read(body)?;
                done(request.id, self.localize(caller, request))?
            }
            "reInitializeContainer" => {
                let request: ReinitializeRequest = read(body)?;
                done(request.id, self.reinitialize(caller, request).await)?
            }
            "restartContainer" => {
                let id = read(body)?;
                done(id, self.restart(caller, id).await)?
            }
            "rollbackLastReInitialization" => {
                let id = read(body)?;
                done(id, self.change(caller, id, ContainerCommand::RollBack).await)?
            }
            "commitLastReInitialization" => {
                let id = read(body)?;
                done(id, self.change(caller, id, ContainerCommand::Commit).await)?
            }
            _ => return Err(Exception::new(Exception::NO_SUCH_METHOD, format!("there is no method {method:?}"))),
        };
        // What is acknowledged is on disk.
        self.core.saved().await.map_err(Exception::yarn)?;
        Ok(reply)
    }
}

/// Parts a batch into what succeeded and what did not.
fn sort<T>(results: impl IntoIterator<Item = (ContainerId, Result<T, Exception>)>) -> (Vec<T>, Vec<ContainerFailure>) {
    let (mut succeeded, mut failed) = (Vec::new(), Vec::new());
    for (id, result) in results {
        match result {
            Ok(value) => succeeded.push(value),
            Err(Exception { class, message }) => {
                failed.push(ContainerFailure { id, exception: SerializedException { class: class.into(), message } });
            }
        }
    }
    (succeeded, failed)
}

impl Manager {
    fn verifying<T>(&self, check: impl FnOnce(Verifier) -> T) -> T {
        check(Verifier { keys: &self.roster.lock().saved.keys, node: &self.id, algorithm: self.settings.algorithm })
    }

    /// One forged token fails the whole call, before anything is done.
    fn grants<'a>(&self, caller: &Caller, tokens: impl Iterator<Item = &'a Token>) -> Result<Vec<Grant>, Exception> {
        if !self.roster.lock().registered {
            return Err(Exception::new(Exception::NOT_READY, "the node is not registered with the ResourceManager"));
        }
        let grants =
            self.verifying(|verifier| tokens.map(|token| verifier.container_token(token)).collect::<Result<_, _>>())?;
        let mut roster = self.roster.lock();
        if roster.saved.keys.retain_for(caller)? {
            self.core.board.lock().set_note(SAVED, Some(&roster.saved));
        }
        Ok(grants)
    }

    async fn start_all(
        self: &Arc<Self>,
        audit: Audit<'_>,
        StartRequests { requests }: StartRequests,
    ) -> Result<StartReply, Exception> {
        let grants = self
            .grants(audit.caller, requests.iter().map(|request| &request.token))
            .inspect_err(|why| audit.refused(why))?;
        let mut results = Vec::new();
        // In turn, so that a batch queues in its own order.
        for (grant, request) in grants.into_iter().zip(requests) {
            let id = grant.id;
            results.push((id, audit.about(id, self.start(audit.caller, grant, request.launch).await.map(|()| id))));
        }
        let (succeeded, failed) = sort(results);
        Ok(StartReply { services: self.data.services_meta_data().to_vec(), succeeded, failed })
    }

    async fn stop_all(&self, audit: Audit<'_>, ContainerIds { ids }: ContainerIds) -> ChangeReply {
        let stop = async |id| (id, audit.about(id, self.stop_own(audit.caller, id).await));
        let (succeeded, failed) = sort(join_all(ids.into_iter().map(stop)).await);
        ChangeReply { succeeded, failed }
    }

    async fn stop_own(&self, caller: &Caller, id: ContainerId) -> Result<ContainerId, Exception> {
        check_owner(id.application(), caller)?;
        let allocation = {
            let mut roster = self.roster.lock();
            if roster.was_spent(id) {
                return Ok(id);
            }
            roster.find(id)?.allocation
        };
        self.stop(allocation, Stopper::Master, None).await.map(|()| id).map_err(Exception::yarn)
    }

    async fn update_all(
        &self,
        audit: Audit<'_>,
        UpdateRequest { tokens }: UpdateRequest,
    ) -> Result<ChangeReply, Exception> {
        let mut results = Vec::new();
        for grant in self.grants(audit.caller, tokens.iter()).inspect_err(|why| audit.refused(why))? {
            let id = grant.id;
            let mut result = check_use(&grant, audit.caller, now_ms(), self.roster.lock().saved.resource_manager);
            if result.is_ok() {
                result = self.update(grant).await;
            }
            results.push((id, audit.about(id, result.map(|()| id))));
        }
        let (succeeded, failed) = sort(results);
        Ok(ChangeReply { succeeded, failed })
    }

    fn statuses(&self, caller: &Caller, ContainerIds { ids }: ContainerIds) -> StatusReply {
        let status = |id: ContainerId| {
            check_owner(id.application(), caller)?;
            let mut status = self.roster.lock().find(id)?.status(&self.core.board.lock());
            status.attributes.push(TextEntry { key: "HOST".into(), value: self.id.host.clone() });
            Ok(status)
        };
        let (statuses, failed) = sort(ids.into_iter().map(|id| (id, status(id))));
        StatusReply { statuses, failed }
    }

    fn localizations(&self, caller: &Caller, ContainerIds { ids }: ContainerIds) -> LocalizationReply {
        let (containers, failed) = sort(ids.into_iter().map(|id| (id, self.localization(caller, id))));
        LocalizationReply { containers, failed }
    }

    fn localization(&self, caller: &Caller, id: ContainerId) -> Result<ContainerLocalization, Exception> {
        check_owner(id.application(), caller)?;
        let (mut roster, state) = (self.roster.lock(), self.core.board.lock());
        let Ok(tracked) = roster.find(id) else { return Ok(ContainerLocalization { id, statuses: Vec::new() }) };
        let mut statuses = tracked.fetches.clone();
        if let Some(entry) = state.entry(tracked.allocation) {
            let failure = entry.allocation.outcome().filter(|outcome| outcome.reason == Reason::FailedToStart);
            let own = entry.container(&Name::main()).map(|main| (&main.spec.request.files, main.prepared));
            for (files, prepared) in own.into_iter().chain([(&entry.allocation.spec.files, entry.allocation.prepared)])
            {
                let result = if prepared { Some(Ok(())) } else { failure.map(|outcome| Err(outcome.message.clone())) };
                for (name, status) in files.iter().map(|file| fetch_status(file, result.clone())) {
                    statuses.entry(name).or_insert(status);
                }
            }
        }
        Ok(ContainerLocalization { id, statuses: statuses.into_values().collect() })
    }

    /// A stock node lets any application signal any container.
    async fn signal_own(&self, caller: &Caller, request: SignalRequest) -> Result<(), Exception> {
        check_owner(request.id.application(), caller)?;
        self.signal(&request).await;
        Ok(())
    }

    fn changeable(&self, caller: &Caller, id: ContainerId) -> Result<Changeable, Exception> {
        check_owner(id.application(), caller)?;
        let (mut roster, state) = (self.roster.lock(), self.core.board.lock());
        let tracked = roster.find(id)?;
        let found = state.entry(tracked.allocation).and_then(|entry| {
            let (spec, main) = (&entry.allocation.spec, entry.container(&Name::main()));
            let running = spec.reusable || matches!(main?.phase, ContainerPhase::Running { .. });
            let Note { grant, places, .. } = tracked.note.clone();
            let attempts = main.map_or(0, |main| main.attempts);
            let changeable = Changeable { allocation: tracked.allocation, grant, places: places?, attempts };
            (running && entry.may_launch() && spec.class == Class::Guaranteed).then_some(changeable)
        });
        found.ok_or_else(|| Exception::yarn(format!("{id} can be changed only while it is running and guaranteed")))
    }

    async fn change(&self, caller: &Caller, id: ContainerId, command: ContainerCommand) -> Result<(), Exception> {
        let allocation = self.changeable(caller, id)?.allocation;
        self.core.command(allocation, Command::Container(Some(Name::main()), command)).await.map_err(Exception::yarn)
    }

    async fn restart(&self, caller: &Caller, id: ContainerId) -> Result<(), Exception> {
        self.change(caller, id, ContainerCommand::Restart(caller.attempt.to_string())).await
    }

    async fn reinitialize(self: &Arc<Self>, caller: &Caller, request: ReinitializeRequest) -> Result<(), Exception> {
        let Some(context) = request.launch else { return self.restart(caller, request.id).await };
        let Changeable { grant, places, attempts, .. } = self.changeable(caller, request.id)?;
        launch::Wishes::read(&context)?;
        if context.commands.is_empty() {
            return Err(Exception::yarn("the new launch context has no commands"));
        }
        let files = file_specs(&grant.user, &places, &context.resources).map_err(Exception::yarn)?;
        // The script that runs now stays, for a rollback.
        let (script, this) = (format!("launch_container.{attempts}.sh"), self.clone());
        let replacement =
            ReplaceRequest { command: launch::command(&script), files, commit: request.commit, ..Default::default() };
        let written = spawn_blocking(move || this.write_script(&script, &grant, &places, &context)).await;
        written
            .map_err(Exception::yarn)?
            .map_err(|why| Exception::yarn(format!("can't write the launch script: {why}")))?;
        self.change(caller, request.id, ContainerCommand::Replace(Arc::new(replacement))).await
    }

    /// Returns at once. `getLocalizationStatuses` tells how it went.
    fn localize(
        self: &Arc<Self>,
        caller: &Caller,
        LocalizeRequest { id, resources }: LocalizeRequest,
    ) -> Result<(), Exception> {
        let Changeable { allocation, grant, places, .. } = self.changeable(caller, id)?;
        let files = file_specs(&grant.user, &places, &resources).map_err(Exception::yarn)?;
        self.roster.lock().find(id)?.fetches.extend(files.iter().map(|file| fetch_status(file, None)));
        // One by one, since each has a status of its own.
        for file in files {
            let this = self.clone();
            tokio::task::spawn_local(async move {
                let result = this.core.command(allocation, Command::Localize(vec![file.clone()])).await;
                if let Ok(tracked) = this.roster.lock().find(id) {
                    tracked.fetches.extend([fetch_status(&file, Some(result.map_err(|refusal| refusal.message)))]);
                }
            });
        }
        Ok(())
    }
}

/// With no result yet, the file is pending.
fn fetch_status(file: &FileSpec, result: Option<Result<(), String>>) -> (String, LocalizationStatus) {
    let (state, diagnostics) = match result {
        None => (LocalizationState::Pending, None),
        Some(Ok(())) => (LocalizationState::Completed, None),
        Some(Err(why)) => (LocalizationState::Failed, Some(why)),
    };
    let name = file.name.clone().unwrap_or_default();
    (name.clone(), LocalizationStatus { name, state: state.into(), diagnostics })
}
