//! Commands that start work.

mod attached;
mod hold;
mod pty;
mod remote;
mod run;
mod submit;

use std::{ffi::OsString, thread};

use clap::Args;
use nix::sys::signal::Signal;

pub use self::{
    hold::{Alloc, Reserve},
    run::{Exec, Run},
    submit::Submit,
};
use super::{
    Result,
    options::{AllocationOptions, Caller, ContainerOptions, FileOptions},
};
use crate::{
    client::Endpoint,
    model::{After, AllocationRequest, ContainerRequest, Name, Span},
};

/// How long work outlives a client that holds it by a lease and is killed.
const CLIENT_LEASE: Span = Span::seconds(15);

/// Signals that ask a process to end.
const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];

/// Renews a lease for as long as this process lives, often enough that two renewals may fail.
fn keep_renewing(lease: Span, mut renew: impl FnMut() + Send + 'static) {
    thread::spawn(move || {
        loop {
            thread::sleep(lease.0 / 3);
            renew();
        }
    });
}

// What both an allocation and a container can be given.
#[derive(Args)]
struct CommonOptions {
    /// A name to show, and to use in place of its id
    #[arg(long)]
    name: Option<Name>,
    /// End it after this long
    #[arg(long, value_name = "DURATION")]
    time_limit: Option<Span>,
    /// Wait until that has succeeded, or with ID:ended or ID:ready, until that
    #[arg(long, value_name = "ID")]
    after: Vec<After>,
}

impl CommonOptions {
    fn over(self, request: AllocationRequest) -> AllocationRequest {
        AllocationRequest { name: self.name, time_limit: self.time_limit, after: self.after, ..request }
    }
}

// All that `run` and `submit` share.
#[derive(Args)]
struct WorkOptions {
    #[command(flatten)]
    common: CommonOptions,
    #[command(flatten)]
    allocation: AllocationOptions,
    #[command(flatten)]
    files: FileOptions,
    #[command(flatten)]
    container: ContainerOptions,
}

/// An allocation and its one container, as the options alone describe them.
struct Plan {
    allocation: AllocationRequest,
    container: ContainerRequest,
    private: bool,
}

impl WorkOptions {
    fn plan(self, command: Vec<OsString>, endpoint: &Endpoint) -> Result<Plan> {
        let files = self.files.specs(endpoint)?;
        let private = self.container.private || !files.is_empty();
        let allocation = self.common.over(AllocationRequest { files, ..self.allocation.request()? });
        let container =
            ContainerRequest { name: allocation.name.clone(), ..self.container.request(command, endpoint)? };
        Ok(Plan { allocation, container, private })
    }
}

impl Plan {
    fn alone(mut self, caller: &Caller) -> Result<AllocationRequest> {
        caller.complete(&mut self.container, self.private)?;
        Ok(AllocationRequest { containers: vec![self.container], ..self.allocation })
    }
}
