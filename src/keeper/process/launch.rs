//! Starting a run, exactly once.

use std::{
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, PermissionsExt, lchown},
    path::Path,
    time::Duration,
};

use super::{
    Keeper, Tenant,
    client::{Client, Farewell},
    run::Run,
    streams::Streams,
};
use crate::{
    keeper::{Attachment, Cwd, Launch, Limits, RunStatus, journal::Entry, protocol::Request},
    model::{AllocationId, Outcome, Reason, User},
    platform::{clock, isolation::Tree},
};

/// The wait before the first look at a new tree, where limits are polled.
const FIRST_LOOK: Duration = Duration::from_millis(10);

/// Long enough that a keeper busy with short runs keeps its pages.
const TRIM_AFTER: Duration = Duration::from_secs(1);

pub(super) fn failure(message: String) -> Outcome {
    Outcome::without_status(Reason::FailedToStart, message)
}

impl Keeper<'_> {
    pub(super) fn start(&mut self, request: Request, attachment: Option<Attachment>) {
        let Request { allocation, run, limits, launch, allocation_record, container_record, .. } = request;
        if self.told.contains_key(&run) {
            return;
        }
        let recorded =
            self.journal.begin(allocation, run, self.programs.environment(), allocation_record, container_record);
        // A later daemon begins its epoch before it reads the journal. So until then it is sure to see the entry,
        // and from then on it may have started the run elsewhere. The link alone would not do, since a fork of
        // the last daemon may hold it open; nor the epoch, since its file may have been deleted.
        if !self.link.is_open() || self.charter.home.is_past(request.epoch) {
            self.withdrew = true;
            return self.journal.append(&Entry::Dropped(vec![run]));
        }
        self.told.insert(run, (allocation, RunStatus::Starting));
        self.link.watch.set_grace(request.leak_grace);
        let (handed, client) = match attachment {
            Some(Attachment { streams, connection, terminal }) => {
                (Some((streams, terminal)), Some(Client::new(connection)))
            }
            None => (None, None),
        };
        let launched = recorded
            .map_err(|error| {
                failure(format!("could not record its start in {}: {error}", self.charter.home.journals().display()))
            })
            .and_then(|()| self.admit(allocation, limits))
            .and_then(|()| {
                let streams = match handed {
                    Some((streams, terminal)) => Ok(Streams::handed(streams, terminal)),
                    None => Streams::captured(&launch, self.charter.log_size, self.programs.other_user(&launch.user)),
                };
                self.launch(&launch, streams.map_err(|error| failure(format!("could not make its streams: {error}")))?)
            });
        client.as_ref().inspect(|client| client.say_started());
        let now = clock::now();
        self.trim_at = Some(now.moment + TRIM_AFTER);
        match launched {
            Ok((tree, streams)) => {
                self.police_at = self.charter.site.cgroups().is_none().then_some(now.moment + FIRST_LOOK);
                self.runs.push(Run::new(allocation, run, tree, &launch, streams, client, self.last_was_brief));
            }
            Err(outcome) => {
                self.farewells.extend(client.map(|client| Farewell::new(run, client, outcome.clone(), now.moment)));
                self.report(allocation, run, RunStatus::Ended { outcome, started: None, ended: now }, None);
            }
        }
    }

    /// An allocation that is already here keeps its limits: an update may be ahead of this start.
    fn admit(&mut self, allocation: AllocationId, limits: Limits) -> Result<(), Outcome> {
        let limited = match &self.tenant {
            Some(tenant) if tenant.allocation == allocation => self.cell.limit(tenant.limits),
            _ => {
                self.release();
                let tenant = Tenant { allocation, limits, frozen: false, directories: Vec::new() };
                self.cell.renew(limits).map(|()| self.tenant = Some(tenant))
            }
        };
        limited.map_err(|error| failure(format!("could not set its limits: {error}")))
    }

    fn launch(&mut self, launch: &Launch, mut streams: Streams) -> Result<(Tree, Streams), Outcome> {
        if let (Cwd::Private(path) | Cwd::Scratch(path), Some(tenant)) = (&launch.cwd, &mut self.tenant) {
            create_private(path, self.programs.other_user(&launch.user))
                .map_err(|error| failure(format!("could not make its directory {}: {error}", path.display())))?;
            if matches!(launch.cwd, Cwd::Private(_)) && !tenant.directories.contains(path) {
                tenant.directories.push(path.clone());
            }
        }
        let (theirs, terminal) = streams.theirs(&self.null);
        let tree = self.programs.spawn(&mut *self.cell, &self.charter.rlimits, launch, theirs, terminal)?;
        streams.spawned();
        Ok((tree, streams))
    }
}

fn create_private(path: &Path, owner: Option<&User>) -> io::Result<()> {
    let create = || DirBuilder::new().mode(0o700).create(path);
    let created = create().or_else(|error| match path.parent() {
        Some(parent) if error.kind() == ErrorKind::NotFound => {
            fs::create_dir_all(parent)?;
            // Every user must pass through it, whatever the daemon's umask.
            fs::set_permissions(parent, Permissions::from_mode(0o711))?;
            create()
        }
        _ => Err(error),
    });
    match created {
        Ok(()) => owner.map_or(Ok(()), |user| lchown(path, Some(user.uid), Some(user.gid))),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}
