//! Commands that act on live work.

use std::{ffi::OsString, thread};

use clap::Args;

use super::{
    Error, Result,
    cluster::{self, Hadoop},
    connect,
    options::{EnvOptions, FileOptions, ResourceOptions},
    output::{self, note},
    target::{self, Target},
    wait::{self, Source, Work},
};
use crate::{
    client::{Client, Handle, View},
    model::{Class, ContainerState, ReplaceRequest, ResizeRequest, Span, Text, Until},
};

/// Tries every id, as `rm` does, and gives 1 if any failed.
fn each<T>(ids: impl IntoIterator<Item = T>, mut act: impl FnMut(T) -> Result) -> Result<u8> {
    let mut status = 0;
    for id in ids {
        match act(id) {
            Ok(()) => {}
            Err(Error::Client(error)) if error.code().is_none() => return Err(error.into()),
            Err(error) => {
                error.report();
                status = 1;
            }
        }
    }
    Ok(status)
}

/// Makes the same call on each allocation or container.
macro_rules! on_each {
    ($ids:expr, $call:ident($($argument:expr),*)) => {{
        let client = connect::client()?;
        each($ids, |id| match id.resolve(&client)? {
            Target::Allocation(id) => Ok(client.allocation(id).$call($($argument),*).map(drop)?),
            Target::Container(id, name) => Ok(client.allocation(id).container(name).$call($($argument),*).map(drop)?),
            Target::Application(_) => Err(id.not("an allocation or a container")),
        })
    }};
}

#[derive(Args)]
pub struct Ids {
    /// What to act on
    #[arg(required = true, value_name = "ID")]
    ids: Vec<target::Id>,
}

impl Ids {
    pub fn pause(self) -> Result<u8> {
        let client = connect::client()?;
        each(self.ids, |id| Ok(id.allocation(&client)?.pause().map(drop)?))
    }

    pub fn resume(self) -> Result<u8> {
        let client = connect::client()?;
        each(self.ids, |id| Ok(id.allocation(&client)?.resume().map(drop)?))
    }

    pub fn restart(self) -> Result<u8> {
        on_each!(self.ids, restart())
    }
}

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf stop 42 43/web app-44\n  wharf stop --grace 0s 42")]
pub struct Stop {
    /// Allocations, containers or applications
    #[arg(required = true, value_name = "ID")]
    ids: Vec<target::Id>,
    /// The time from TERM to KILL, in place of its own
    #[arg(long, value_name = "DURATION")]
    grace: Option<Span>,
    /// Return at once, and not when its processes are gone
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    hadoop: Hadoop,
}

type Pending = Box<dyn FnOnce() -> Result>;

impl Stop {
    pub fn execute(self) -> Result<u8> {
        let mut node = connect::Lazy::new(connect::client);
        // All are told first, so that their graces run side by side.
        let mut pending = Vec::new();
        let told = each(&self.ids, |id| {
            if let Some(number) = id.whole_on_cluster()? {
                let remote = self.hadoop.application(number)?;
                remote.stop(self.grace)?;
                pending.extend((!self.no_wait).then(|| Self::follow(id, remote)));
                return Ok(());
            }
            let client = node.get()?;
            pending.extend(match id.resolve(client)? {
                Target::Allocation(number) => self.begin(id, client.allocation(number)),
                Target::Container(number, name) => self.begin(id, client.allocation(number).container(name)),
                Target::Application(number) => self.begin(id, client.application(number)),
            }?);
            Ok(())
        })?;
        Ok(told.max(each(pending, |finish| finish())?))
    }

    fn begin<T: Work + 'static>(&self, id: &target::Id, handle: Handle<T>) -> Result<Option<Pending>> {
        let ended = handle.stop(self.grace)?.has_reached(Until::Finished);
        Ok((!ended && !self.no_wait).then(|| Self::follow(id, handle)))
    }

    fn follow(id: &target::Id, source: impl Source + 'static) -> Pending {
        let id = id.clone();
        let has_ended =
            move || Ok::<_, Error>(source.look(Until::Finished, wait::LATER_LOOKS)?.has_reached(Until::Finished));
        Box::new(move || {
            if !has_ended()? {
                note(format!("{id} is still stopping; what is left when its grace is over will be ended by force"));
                while !has_ended()? {}
            }
            Ok(())
        })
    }
}

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf signal 42/web HUP\n  wharf signal 42 9")]
pub struct SendSignal {
    /// An allocation or a container
    #[arg(value_name = "ID")]
    id: target::Id,
    /// A name, such as HUP or SIGHUP, or a number
    signal: String,
}

impl SendSignal {
    pub fn execute(self) -> Result<u8> {
        on_each!([self.id], signal(&self.signal))
    }
}

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf renew 42\n  wharf renew 42 --lease 5m")]
pub struct Renew {
    #[command(flatten)]
    ids: Ids,
    /// A new length for the lease
    #[arg(long, value_name = "DURATION")]
    lease: Option<Span>,
}

impl Renew {
    pub fn execute(self) -> Result<u8> {
        on_each!(self.ids.ids, renew(self.lease))
    }
}

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf resize 42 --cpu 4 --mem 2G\n  wharf resize 42 --guaranteed")]
pub struct Resize {
    /// The allocation
    #[arg(value_name = "ID")]
    id: target::Id,
    /// Promote it, so that it is never preempted
    #[arg(long)]
    guaranteed: bool,
    /// Demote it, so that it yields to guaranteed work
    #[arg(long, conflicts_with = "guaranteed")]
    opportunistic: bool,
    #[command(flatten)]
    resources: ResourceOptions,
}

impl Resize {
    pub fn execute(self) -> Result {
        let class = self.guaranteed.then_some(Class::Guaranteed).or(self.opportunistic.then_some(Class::Opportunistic));
        let request = ResizeRequest { resources: self.resources.request()?, class };
        if request == ResizeRequest::default() {
            return Err(Error::Usage("say what to change, as with --cpu, --mem or --guaranteed".into()));
        }
        Ok(self.id.allocation(&connect::client()?)?.resize(&request).map(drop)?)
    }
}

const LOCALIZE_EXAMPLES: &str = "\
A file of the same name is replaced in one step, so a reader sees the old one or the new one.

Examples:
  wharf localize 42 new.conf#redis.conf
  wharf localize 42 --archive site.tar.gz#site";

#[derive(Args)]
#[command(after_help = LOCALIZE_EXAMPLES)]
pub struct Localize {
    /// The allocation
    #[arg(value_name = "ID")]
    id: target::Id,
    /// The same as --file
    #[arg(value_name = "SOURCE[#NAME]", required_unless_present_any = ["files", "archives"])]
    sources: Vec<String>,
    #[command(flatten)]
    files: FileOptions,
}

impl Localize {
    pub fn execute(self) -> Result {
        let client = connect::client()?;
        let files = self.files.and(self.sources).specs(client.endpoint())?;
        let allocation = self.id.allocation(&client)?;
        // The thread ends with the process, so a quick fetch passes in silence.
        thread::spawn(|| {
            thread::sleep(wait::LATER_LOOKS);
            note("waiting for the files to be fetched");
        });
        Ok(allocation.localize(files).map(drop)?)
    }
}

const REPLACE_EXAMPLES: &str = "\
Waits until the new attempt is ready. Until it is committed, a failure brings the old one back.

Examples:
  wharf replace 42/web -- ./server-v2 && wharf commit 42/web
  wharf replace 42/web --commit --env LOG=debug";

#[derive(Args)]
#[command(after_help = REPLACE_EXAMPLES)]
pub struct Replace {
    /// A container, or an allocation that has only one
    #[arg(value_name = "ID")]
    id: target::Id,
    /// The new program and its arguments. Without them it keeps its own
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    /// Commit as soon as the new attempt is ready
    #[arg(long)]
    commit: bool,
    /// Return at once, and not when the new attempt is ready
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    env: EnvOptions,
    #[command(flatten)]
    files: FileOptions,
}

impl Replace {
    pub fn execute(self) -> Result<u8> {
        let client = connect::client()?;
        let request = ReplaceRequest {
            command: self.command.into_iter().map(Text::from).collect(),
            env: self.env.environment(),
            files: self.files.specs(client.endpoint())?,
            // A client that waits commits by itself, since afterwards it could not tell a commit from a rollback.
            commit: self.commit && self.no_wait,
        };
        let handle = self.id.container(&client)?;
        handle.replace(&request)?;
        if self.no_wait {
            return Ok(0);
        }
        let container = wait::until(&handle, Until::Ready)?;
        if container.state == ContainerState::Finished {
            return Ok(container.conclude().max(1));
        }
        if !container.uncommitted {
            let why = container.previous_outcome.as_ref().map(|outcome| format!(": {}", wait::describe(outcome)));
            note(format!("{}: the replacement failed and was rolled back{}", container.id, why.unwrap_or_default()));
            return Ok(1);
        }
        if self.commit {
            handle.commit()?;
        }
        Ok(0)
    }
}

#[derive(Args)]
pub struct Id {
    /// A container, or an allocation that has only one
    #[arg(value_name = "ID")]
    id: target::Id,
}

impl Id {
    pub fn commit(self) -> Result {
        Ok(self.id.container(&connect::client()?)?.commit().map(drop)?)
    }

    pub fn rollback(self) -> Result {
        Ok(self.id.container(&connect::client()?)?.rollback().map(drop)?)
    }
}

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf retry app-42 --wait")]
pub struct Retry {
    /// An application, or an allocation in it
    #[arg(value_name = "ID")]
    id: target::Id,
    /// Wait for it too, and exit with its status
    #[arg(short, long)]
    wait: bool,
    #[command(flatten)]
    hadoop: Hadoop,
}

impl Retry {
    pub fn execute(self) -> Result<u8> {
        if let Some(id) = self.id.whole_on_cluster()? {
            return cluster::announce(self.hadoop.cluster()?.retry(id)?, self.wait);
        }
        let client = connect::patient_client()?;
        let application = client.application(self.application(&client)?).retry()?;
        output::line(application.id)?;
        if self.wait { wait::application(&client.application(application.id)) } else { Ok(0) }
    }

    fn application(&self, client: &Client) -> Result<String> {
        match self.id.resolve(client)? {
            Target::Application(id) => Ok(id),
            Target::Allocation(id) => Ok(client.allocation(id).get()?.application.to_string()),
            Target::Container(..) => Err(self.id.not("an application")),
        }
    }
}
