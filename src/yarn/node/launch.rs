//! Turns a grant and a launch context into an allocation.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::task::spawn_blocking;

use super::{
    Manager, now_ms,
    roster::{APPLICATIONS, Application, End, Note},
    script::Launch,
};
use crate::{
    actors::{Admission, Sender},
    model::{
        AllocationId, AllocationRequest, Class, Constraints, ContainerRequest, Cpu, Refusal, ResourceRequest, Restart,
        Size, Span, Text,
        records::{Outside, Owner},
    },
    yarn::{
        data::{DataError, Places, resources::file_specs},
        proto::{ExecutionType, Grant, LaunchContext, NodeTokenIdentifier, RetryContext, RetryPolicy, exit},
        rpc::Exception,
        tokens,
    },
};

pub const TOKEN: &str = "WHARF_ALLOCATION_TOKEN";
pub const LONG_LIVED: &str = "WHARF_LONG_LIVED";
const RUNTIME: &str = "YARN_CONTAINER_RUNTIME_TYPE";
const TOKEN_LENGTH: std::ops::RangeInclusive<usize> = 32..=1_024;
const SCRIPT: &str = "launch_container.sh";
const CREDENTIALS: &str = "container_tokens";
/// A credentials file with no token and no secret.
const NO_CREDENTIALS: &[u8] = b"HDTS\0\0\0";
/// How long long-lived work may wait for a place before it is handed back.
const LONG_LIVED_WAIT: Span = Span::seconds(5);
/// A retry context with no window never forgets a failure.
const FOR_EVER: Span = Span::seconds(10 * 365 * 24 * 3_600);
/// The statuses of KILL and TERM, which YARN never retries.
const NEVER_RETRIED: [i32; 2] = [137, 143];

/// What a launch asks of Wharf through its environment.
pub struct Wishes {
    token: Option<String>,
    long_lived: bool,
}

impl Wishes {
    pub fn read(launch: &LaunchContext) -> Result<Self, Exception> {
        let get = |name| launch.environment.iter().rfind(|entry| entry.key == name).map(|entry| entry.value.trim());
        if let Some(runtime) = get(RUNTIME).filter(|runtime| !["", "default"].contains(runtime)) {
            return Err(Exception::yarn(format!("{RUNTIME} is {runtime:?}: Wharf runs plain processes only")));
        }
        let is_fit =
            |token: &str| TOKEN_LENGTH.contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_graphic());
        if get(TOKEN).is_some_and(|token| !is_fit(token)) {
            let (least, most) = TOKEN_LENGTH.into_inner();
            return Err(Exception::yarn(format!("{TOKEN} must be {least} to {most} ASCII characters, with no space")));
        }
        let long_lived = match get(LONG_LIVED).map(str::to_ascii_lowercase).as_deref() {
            None | Some("" | "0" | "false") => false,
            Some("1" | "true") => true,
            Some(other) => return Err(Exception::yarn(format!("{LONG_LIVED} is {other:?}: write 1 or 0"))),
        };
        Ok(Self { token: get(TOKEN).map(String::from), long_lived })
    }
}

pub fn size_and_class(grant: &Grant) -> (ResourceRequest, Class) {
    let resources = ResourceRequest {
        cpu: Some(Cpu(grant.resource.vcores.max(0) as u64 * Cpu::ONE.0)),
        memory: Some(Size::mib(grant.resource.memory_mb.clamp(0, i32::MAX.into()) as u64)),
        ..ResourceRequest::default()
    };
    let opportunistic = grant.execution_type() == ExecutionType::Opportunistic;
    (resources, if opportunistic { Class::Opportunistic } else { Class::Guaranteed })
}

impl Manager {
    /// Returns once the allocation exists. Its files are fetched, and its process started, after that.
    pub(super) async fn start(
        self: &Arc<Self>,
        caller: &NodeTokenIdentifier,
        grant: Grant,
        launch: LaunchContext,
    ) -> Result<(), Exception> {
        let (id, wishes) = (grant.id, self.admit(caller, &grant, &launch)?);
        let reusable = wishes.token.is_some();
        let mut made = self.run(&grant, launch, wishes).await;
        if let Err(refusal) = made {
            let note = Note { grant, places: None, refusal: Some(refusal) };
            let empty = AllocationRequest { containers: vec![ContainerRequest::default()], ..Default::default() };
            made = self.submit(empty, note, None).await.map_err(|error| End::new(exit::ABORTED, error));
        }
        let tracked = made.map(|(allocation, note)| self.track(allocation, note));
        self.roster.lock().starting.remove(&id);
        // The next master inherits only what the ResourceManager knows to be running, and tasks begin here at once.
        if reusable {
            self.news.notify_one();
        }
        tracked.map_err(|end| Exception::yarn(end.diagnostics))
    }

    /// The checks that fail the start itself. Passing them spends the token.
    fn admit(&self, caller: &NodeTokenIdentifier, grant: &Grant, launch: &LaunchContext) -> Result<Wishes, Exception> {
        let (id, application, mut roster) = (grant.id, grant.id.application(), self.roster.lock());
        tokens::check_use(grant, caller, now_ms(), roster.saved.resource_manager)?;
        if roster.knows(id) {
            return Err(Exception::yarn(format!("{id} has already been started on this node")));
        }
        let wishes = Wishes::read(launch)?;
        let described = self.data.application(application, &grant.user, launch, grant.log_aggregation.as_ref());
        let record = described.map_err(|error| match error {
            DataError::UnknownService(_) => Exception::new(Exception::INVALID_SERVICE, error),
            _ => Exception::yarn(error),
        })?;
        // The first launch describes the application, but a later one may bring its shuffle secret.
        let known = roster.applications.get(&application);
        if known.is_none_or(|known| !launch.service_data.is_empty() && known.record != record) {
            self.core.board.lock().set_note(&format!("{APPLICATIONS}{application}"), Some(&record));
            self.data.add(record.clone());
            let finished = roster.has_finished(application);
            roster.applications.insert(application, Application { record, finished });
        }
        roster.starting.insert(id);
        Ok(wishes)
    }

    /// An error is how the container ends instead.
    async fn run(
        self: &Arc<Self>,
        grant: &Grant,
        launch: LaunchContext,
        wishes: Wishes,
    ) -> Result<(AllocationId, Note), End> {
        let (resources, class) = size_and_class(grant);
        if self.is_draining() {
            return Err(End::new(exit::ABORTED, "the node is draining"));
        }
        if wishes.long_lived && self.core.settings.transient {
            return Err(End::new(exit::ABORTED, format!("it is marked {LONG_LIVED}, and this node is transient")));
        }
        if class == Class::Opportunistic && self.queued().len() >= self.settings.max_queue {
            let why = "the node's queue is full: see yarn.nodemanager.opportunistic-containers-max-queue-length";
            return Err(End::new(exit::BY_NODE_SCHEDULER, why));
        }
        let (launch, (this, owned)) = (Arc::new(launch), (self.clone(), grant.clone()));
        let context = launch.clone();
        let prepared = spawn_blocking(move || this.prepare(&owned, &context)).await.map_err(std::io::Error::from);
        let places = prepared
            .flatten()
            .map_err(|why| End::new(exit::DISKS_FAILED, format!("can't make its directories: {why}")))?;
        let files = file_specs(&grant.user, &places, &launch.resources).map_err(|why| End::new(exit::UNSET, why))?;

        let (reusable, has_process) = (wishes.token.is_some(), !launch.commands.is_empty());
        let mut main = ContainerRequest::default();
        if has_process {
            (main.command, main.stop_grace) = (command(SCRIPT), Some(Span(self.settings.stop_grace)));
            launch.retry.iter().for_each(|retry| restart(&mut main, retry, self.settings.min_retry_interval));
        }
        // A container's own files can be rolled back; an allocation's outlive its containers.
        let mut shared = files;
        if has_process && !reusable {
            main.files = std::mem::take(&mut shared);
        }
        let request = AllocationRequest {
            resources,
            class,
            reusable,
            constraints: Constraints { long_lived: wishes.long_lived.then_some(true), ..Constraints::default() },
            queue_timeout: (wishes.long_lived && class == Class::Guaranteed).then_some(LONG_LIVED_WAIT),
            leak_grace: Some(self.core.settings.leak_grace.min(Span(self.settings.expiry))),
            files: shared,
            containers: if has_process || !reusable { vec![main] } else { Vec::new() },
            ..AllocationRequest::default()
        };
        let note = Note { grant: grant.clone(), places: Some(places), refusal: None };
        self.submit(request, note, wishes.token).await.map_err(|refusal| {
            self.data.container_ended(&grant.user, grant.id);
            End::new(if refusal.code == crate::model::Code::Invalid { exit::UNSET } else { exit::ABORTED }, refusal)
        })
    }

    async fn submit(
        &self,
        request: AllocationRequest,
        note: Note,
        token: Option<String>,
    ) -> Result<(AllocationId, Note), Refusal> {
        let id = note.grant.id.to_string();
        // It belongs to the daemon's account, so that the one it runs as has no rights over it.
        let owner = Owner { name: format!("yarn:{}", note.grant.user.escape_debug()), uid: self.daemon_uid };
        let sender = Sender { owner, user: self.account.clone(), admin: false, confined: None };
        let request =
            AllocationRequest { application: note.grant.id.application().to_string().parse().ok(), ..request };
        let outside = Outside {
            id,
            note: note.to_json(),
            work_dir: note.places.as_ref().map(|places| places.work.clone()).unwrap_or_default(),
            log_dir: note.places.as_ref().map(|places| places.log.clone()),
            limit_memory: self.settings.limit_memory,
            acknowledged: false,
        };
        let work = Admission::new(&self.core, &sender).granted(request, outside, token)?;
        Ok((AllocationId(self.core.submit(work).await?.number), note))
    }

    /// Makes the container's directories and what starts in them. It blocks.
    fn prepare(&self, grant: &Grant, launch: &LaunchContext) -> std::io::Result<Places> {
        let places = self.data.dirs().prepare(&grant.user, grant.id)?;
        let credentials = launch.tokens.as_deref().filter(|bytes| !bytes.is_empty()).unwrap_or(NO_CREDENTIALS);
        self.data.dirs().write(&places.work.join(CREDENTIALS), credentials, 0o600)?;
        if !launch.commands.is_empty() {
            self.write_script(SCRIPT, grant, &places, launch)?;
        }
        Ok(places)
    }

    /// It blocks.
    pub(super) fn write_script(
        &self,
        name: &str,
        grant: &Grant,
        places: &Places,
        launch: &LaunchContext,
    ) -> std::io::Result<()> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let list = |paths: &[PathBuf]| paths.iter().map(|path| text(path)).collect::<Vec<_>>().join(",");
        let fixed = [
            ("HADOOP_TOKEN_FILE_LOCATION", text(&places.work.join(CREDENTIALS))),
            ("CONTAINER_ID", grant.id.to_string()),
            ("NM_HOST", self.id.host.clone()),
            ("NM_PORT", self.id.port.to_string()),
            ("NM_HTTP_PORT", self.data.http_port().to_string()),
            ("LOCAL_DIRS", list(&places.application_dirs)),
            ("LOCAL_USER_DIRS", list(&places.user_dirs)),
            ("LOG_DIRS", list(&places.log_dirs)),
            ("USER", grant.user.clone()),
            ("LOGNAME", grant.user.clone()),
            ("HOME", self.template.home.clone()),
            ("PWD", text(&places.work)),
            // The script is written before any file is fetched.
            ("LOCALIZATION_COUNTERS", "0,0,0,0,0".into()),
        ];
        let mut fixed: BTreeMap<_, _> = fixed.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        for service in self.data.services_meta_data() {
            fixed.insert(format!("NM_AUX_SERVICE_{}", service.key), BASE64_STANDARD.encode(&service.value));
        }
        let requested = launch.environment.iter().filter(|entry| entry.key != TOKEN);
        let requested = requested.map(|entry| (entry.key.clone(), entry.value.clone())).collect();
        let script =
            self.template.render(Launch { fixed, requested, commands: &launch.commands, log_dir: &places.log });
        self.data.dirs().write(&places.work.join(name), script.as_bytes(), 0o700)?;
        if self.template.debug_files {
            self.data.dirs().write(&places.log.join(SCRIPT), script.as_bytes(), 0o640)?;
        }
        Ok(())
    }
}

/// Runs a script in the work directory.
pub fn command(script: &str) -> Vec<Text> {
    vec!["/bin/bash".into(), script.into()]
}

/// A retry context, as a restart policy.
fn restart(main: &mut ContainerRequest, retry: &RetryContext, least: Duration) {
    let listed = |code: &i32| match retry.policy() {
        RetryPolicy::Never => false,
        RetryPolicy::AllErrors => true,
        RetryPolicy::SomeErrors => retry.error_codes.contains(code),
    };
    main.restart_on = (1..=255).filter(|code| listed(code) && !NEVER_RETRIED.contains(code)).collect();
    if main.restart_on.is_empty() {
        return;
    }
    let millis = |count: i64| Duration::from_millis(count.max(1) as u64);
    let interval = Some(Span(millis(retry.interval_ms.into()).max(least)));
    (main.restart, main.restart_backoff, main.restart_backoff_max) = (Restart::OnFailure, interval, interval);
    main.restart_limit = Some(if retry.max_retries == -1 { u32::MAX } else { retry.max_retries.max(0) as u32 });
    main.restart_window =
        Some(if retry.window_ms > 0 { Span(millis(retry.window_ms)).min(FOR_EVER) } else { FOR_EVER });
}
