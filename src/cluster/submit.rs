//! The client's side of a cluster: submitting, retrying and listing.

use std::{collections::BTreeMap, env, io, sync::Arc, thread, time::Duration};

use url::Url;

use super::{
    ClusterError, Host, Listing, Remote, Result, admission, cannot,
    directory::{Directory, ITEMS, PROGRAM, SPEC},
    items,
    manager::{self, Manager},
    settings::{STAGING_DIR, Settings, staging_dir},
    spec::{Awaited, FORMAT, KIND, Spec},
    staging::{self, Source},
};
use crate::{
    http::secret,
    model::{ApplicationRequest, ApplicationState, Constraints, Resources, Size, Text},
    platform::{clock, users},
    yarn::{
        conf::{Conf, Override},
        ids::ApplicationId,
        node::{LONG_LIVED, check_wire_protection},
        proto::{ApplicationPhase, LaunchContext, Submission},
    },
};

pub const MASTER_MEMORY: Size = Size::mib(512);
/// A default ResourceManager gives up after two failed masters. It forgets a failure that is older than this.
pub const FAILURE_WINDOW: Duration = Duration::from_secs(30);
const BETWEEN_LOOKS: Duration = Duration::from_millis(10);

/// The cluster that Hadoop's files describe.
pub struct Cluster {
    pub(super) manager: Arc<Manager>,
    /// Who Hadoop takes the caller for.
    pub(super) user: String,
}

/// What is to be written before an application is submitted.
struct Cargo {
    files: BTreeMap<String, Source>,
    items: Items,
}

enum Items {
    Given(Vec<Text>),
    Earlier(Source),
}

impl Cluster {
    /// `warn` is told why a call is kept waiting.
    pub fn find(overrides: &[Override], warn: fn(String)) -> Result<Self> {
        let conf = Conf::load(overrides)?;
        check_wire_protection(&conf)?;
        let own = || users::current().map(|user| user.name).map_err(cannot("look up this account"));
        Ok(Self { manager: Manager::new(conf, warn)?.into(), user: env::var("HADOOP_USER_NAME").or_else(|_| own())? })
    }

    pub fn hosts(&self) -> Result<Vec<Host>> {
        self.manager.hosts()
    }

    pub fn applications(&self, ended_too: bool) -> Result<Vec<Listing>> {
        self.manager.applications(ended_too)
    }

    pub fn application(&self, id: ApplicationId) -> Result<Remote> {
        Remote::open(self.manager.clone(), self.staging()?.join(&id.to_string()), id)
    }

    fn open(&self, url: &Url) -> io::Result<Directory> {
        Directory::connect(url, &self.user, &self.manager.conf.resolved())
    }

    fn staging(&self) -> Result<Directory> {
        let url = staging_dir(&self.manager.conf, &self.user)?;
        self.open(&url).map_err(cannot(format!("reach {url}")))
    }

    /// Refuses what `submit` would, and gives the number of tasks.
    pub fn check(&self, request: ApplicationRequest, queue: Option<String>) -> Result<u64> {
        let (mut spec, _) = self.admit(request, queue)?;
        self.prepare(&mut spec).map(|_| spec.task_count())
    }

    pub fn submit(&self, request: ApplicationRequest, queue: Option<String>) -> Result<Remote> {
        let (spec, cargo) = self.admit(request, queue)?;
        self.launch(spec, cargo)
    }

    /// A new application that runs what did not succeed in an ended one.
    pub fn retry(&self, id: ApplicationId) -> Result<Remote> {
        let earlier = self.application(id)?;
        let application = earlier.status()?.application;
        if application.state != ApplicationState::Finished {
            return Err(ClusterError::Refused(format!("{id} has not ended: wait for it, or stop it")));
        }
        if application.first_failure.is_none() {
            return Err(ClusterError::Refused(format!("everything in {id} succeeded, so there is nothing to retry")));
        }
        let spec = Spec { retried: Some((id, earlier.succeeded()?)), ..Spec::clone(&earlier.spec) };
        let again = || Source::Earlier(earlier.directory.clone());
        let mut files = BTreeMap::new();
        for file in &spec.files {
            let shared = || self.open(&file.url.parse().map_err(io::Error::other)?).map(Source::Shared);
            let staged = earlier.directory.join(&file.name).url().as_str() == file.url;
            let source = if staged { Ok(again()) } else { shared() };
            files.insert(file.name.clone(), source.map_err(cannot(format!("read {}", file.url)))?);
        }
        self.launch(spec, Cargo { files, items: Items::Earlier(again()) })
    }

    fn admit(&self, mut request: ApplicationRequest, queue: Option<String>) -> Result<(Spec, Cargo)> {
        let (mut members, items) = admission::members(&mut request)?;
        let files = staging::gather(&mut members, &|url| self.open(url))?;
        let ApplicationRequest { name, tags, .. } = request;
        let name = name.or_else(|| members[0].name.clone().filter(|_| members.len() == 1));
        let long_lived = members.iter().all(|member| member.long_lived).then_some(true);
        let constraints = Constraints { long_lived, ..Constraints::default() };
        let spec = Spec { name, tags, constraints, queue, members, ..Spec::default() };
        Ok((spec, Cargo { files, items: Items::Given(items) }))
    }

    /// Has the ResourceManager name it, and makes every check that needs the cluster. Gives its master's hosts.
    fn prepare(&self, spec: &mut Spec) -> Result<Vec<(String, String)>> {
        let settings = Settings::read(&self.manager.conf)?;
        let new = self.manager.new_application()?;
        admission::within(&spec.members, new.maximum)?;
        spec.queue.iter().try_for_each(|queue| self.manager.check_queue(queue))?;
        for dependency in spec.members.iter().flat_map(|member| &member.after) {
            if let Awaited::Application(id) = dependency.target {
                self.application(id)?;
            }
        }
        let (hosts, long_lived) = (self.manager.hosts()?, spec.has_long_lived());
        let (fit, unfit): (Vec<_>, Vec<_>) = hosts.into_iter().partition(|host| host.takes(long_lived));
        // A list is fixed for good, so it is given only when needed. An unfit Wharf node hands a master back anyway.
        let listed = long_lived && unfit.iter().any(|host| host.transient);
        let hosts: Vec<_> = fit.into_iter().filter(|_| listed).map(|host| (host.host, host.rack)).collect();
        (spec.format, spec.id, spec.owner, spec.secret) = (FORMAT, new.id, self.user.clone(), secret());
        (spec.submitted, spec.settings) = (clock::wall(), settings);
        spec.master_hosts = hosts.iter().map(|(host, _)| host.clone()).collect();
        Ok(hosts)
    }

    fn launch(&self, mut spec: Spec, cargo: Cargo) -> Result<Remote> {
        let hosts = self.prepare(&mut spec)?;
        let directory = self.staging()?.join(&spec.id.to_string());
        spec.directory = directory.url().to_string();
        directory.make().map_err(cannot(format!("make {} ({STAGING_DIR} names another place)", spec.directory)))?;
        let staged = stage(&mut spec, &cargo, &directory).map_err(cannot(format!("stage in {}", spec.directory)));
        let submitted = staged.and_then(|launch| self.hand_over(&spec, launch, &hosts));
        // After a call that was cut off, the application may exist, and needs its directory.
        if submitted.as_ref().is_err_and(|error| !error.is_outage()) {
            directory.remove().ok();
        }
        submitted.map(|()| Remote::submitted(self.manager.clone(), directory, spec))
    }

    /// Returns once the ResourceManager has stored the application, and its scheduler has accepted it.
    fn hand_over(&self, spec: &Spec, launch: LaunchContext, hosts: &[(String, String)]) -> Result {
        let size = Resources { memory_bytes: MASTER_MEMORY.0, ..Resources::default() };
        let submission = Submission {
            id: spec.id,
            name: spec.name.as_ref().map_or_else(|| "wharf".into(), ToString::to_string),
            queue: spec.queue.clone(),
            launch,
            kind: KIND.into(),
            keep_containers: true,
            tags: spec.tags.clone(),
            failure_window_ms: FAILURE_WINDOW.as_millis() as i64,
            master: manager::asks(-1, &size, hosts, 1),
        };
        // The ResourceManager ignores a repeat. The warning has the id, since the application may be running by now.
        let (patience, subject) = (self.manager.patience, format!("word of whether {} was accepted", spec.id));
        patience.persist(&subject, ClusterError::is_outage, || self.manager.submit(submission.clone()))?;
        loop {
            let why = match patience.persist(&subject, ClusterError::is_outage, || self.manager.report(spec.id))? {
                Some(report) if report.phase() < ApplicationPhase::Accepted => None,
                Some(report) if report.phase() == ApplicationPhase::Failed => Some(report.diagnostics),
                Some(_) => return Ok(()),
                None => Some("it restarted before it had stored the application".into()),
            };
            match why {
                Some(why) => return Err(ClusterError::Refused(format!("the ResourceManager refused it: {why}"))),
                None => thread::sleep(BETWEEN_LOOKS),
            }
        }
    }
}

/// Writes the directory, and gives the launch of a master that reads it.
fn stage(spec: &mut Spec, cargo: &Cargo, directory: &Directory) -> io::Result<LaunchContext> {
    let has_items = spec.members.iter().any(|member| member.first_item.is_some());
    let stage_items = || match &cargo.items {
        Items::Earlier(source) => source.stage(directory, ITEMS),
        Items::Given(given) => {
            directory.create(ITEMS, |to| items::write(given, to))?;
            directory.join(ITEMS).brought_as(ITEMS)
        }
    };
    spec.program = Source::Local { path: "/proc/self/exe".into(), packed: false }.stage(directory, PROGRAM)?;
    spec.files = cargo.files.iter().map(|(name, source)| source.stage(directory, name)).collect::<io::Result<_>>()?;
    let items = has_items.then(stage_items).transpose()?;
    directory.put_json(SPEC, spec)?;
    let brought = [spec.program.clone(), directory.join(SPEC).brought_as(SPEC)?].into_iter().chain(items);
    Ok(LaunchContext {
        resources: brought.map(|file| file.resource()).collect(),
        environment: spec.has_long_lived().then(|| manager::variable(LONG_LIVED, 1)).into_iter().collect(),
        commands: manager::own_command("yarn-master"),
        ..LaunchContext::default()
    })
}
