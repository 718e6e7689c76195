//! `wharf run` and `wharf exec`.

use std::{env, ffi::OsString, io, mem};

use clap::Args;
use nix::sys::signal::Signal;

use super::{CommonOptions, ENDING, Plan, WorkOptions, attached, remote};
use crate::{
    cli::{
        Error, Result, connect,
        options::{Caller, ContainerOptions, FileOptions},
        output::{self, note},
        target::Id,
        wait::{self, Reasons},
    },
    client::{self, Call, Client, Endpoint, Method},
    model::{
        Allocation, AllocationRequest, Container, ContainerRequest, Name, Outcome, Reason, ResourceRequest,
        TerminalSize, validate,
    },
    platform::{interrupts, terminal},
};

const RUN_EXAMPLES: &str = "\
The command keeps this directory, environment, umask, limits, input and output, and ends when `wharf run` does. \
Inside an allocation, with no resources named, it runs there as `wharf exec` would.

Exits with the command's status: 128+N for signal N, 126 not executable, 127 not found, 125 for Wharf's own failure.

Examples:
  wharf run --cpu 2 --mem 1G -- make -j2
  wharf run --opportunistic --time-limit 1h -- xz big.tar
  wharf run -t --mem 512M -- bash";

#[derive(Args)]
#[command(after_help = RUN_EXAMPLES)]
pub struct Run {
    /// The program and its arguments, passed on byte for byte with no shell
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    /// Give it a terminal of its own
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    work: WorkOptions,
}

impl Run {
    pub fn execute(self) -> Result<u8> {
        let client = connect::patient_client()?;
        let caller = Caller::of(client.endpoint());
        let plan = self.work.plan(self.command, client.endpoint())?;
        let around = env::var("WHARF_ALLOCATION").ok().filter(|id| !id.is_empty());
        let launch = match around.filter(|_| plan.allocation.resources == ResourceRequest::default()) {
            Some(id) => {
                let id: Id = id.parse().map_err(|why| Error::Usage(format!("WHARF_ALLOCATION: {why}")))?;
                inside(id.allocation_id(&client)?, plan, &caller)?
            }
            None => Launch::Alone(Box::new(plan.alone(&caller)?)),
        };
        launch.attend(&client, self.tty)
    }
}

/// Makes a container of what was planned as a whole allocation.
fn inside(id: String, plan: Plan, caller: &Caller) -> Result<Launch> {
    let Plan { mut allocation, container, private } = plan;
    let mut container = ContainerRequest {
        name: allocation.name.take(),
        time_limit: allocation.time_limit.take(),
        after: mem::take(&mut allocation.after),
        files: mem::take(&mut allocation.files),
        ..container
    };
    if allocation != AllocationRequest::default() {
        note(format!("scheduling options have no effect inside allocation {id}; name --cpu or --mem to get a new one"));
    }
    caller.complete(&mut container, private)?;
    Ok(Launch::Inside(id, Box::new(container)))
}

const EXEC_EXAMPLES: &str = "\
Examples:
  A=$(wharf alloc --cpu 2 --mem 1G)
  wharf exec $A -d --name web --ready-tcp 8000 -- python3 -m http.server 8000
  wharf exec $A --after web:ready -- curl -s localhost:8000
  wharf exec $A -t -- bash";

#[derive(Args)]
#[command(after_help = EXEC_EXAMPLES)]
pub struct Exec {
    /// The allocation, by id or name
    #[arg(value_name = "ALLOC")]
    allocation: Id,
    /// The program and its arguments, passed on byte for byte with no shell
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    /// Leave it running with its output logged, and print ALLOC/NAME
    #[arg(short, long)]
    detach: bool,
    /// Give it a terminal of its own
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    common: CommonOptions,
    #[command(flatten)]
    files: FileOptions,
    #[command(flatten)]
    container: ContainerOptions,
}

impl Exec {
    pub fn execute(self) -> Result<u8> {
        let client = if self.detach { connect::client() } else { connect::patient_client() }?;
        let (endpoint, private) = (client.endpoint(), self.container.private);
        let mut request = ContainerRequest {
            name: self.common.name,
            time_limit: self.common.time_limit,
            after: self.common.after,
            files: self.files.specs(endpoint)?,
            ..self.container.request(self.command, endpoint)?
        };
        Caller::of(endpoint).complete(&mut request, private)?;
        let id = self.allocation.allocation_id(&client)?;
        if !self.detach {
            return Launch::Inside(id, Box::new(request)).attend(&client, self.tty);
        }
        request.terminal = self.tty.then(terminal_size);
        let container = client.allocation(&id).start(&request)?;
        output::line(format!("{id}/{}", container.name))?;
        Reasons::default().tell(&container);
        Ok(0)
    }
}

/// Of the caller's terminal, or the classic size without one.
pub(super) fn terminal_size() -> TerminalSize {
    let own = terminal::size(io::stdin()).or_else(|| terminal::size(io::stdout()));
    own.unwrap_or(TerminalSize { rows: 24, columns: 80 })
}

/// Signals that are meant for the command.
pub(super) fn forwarded() -> impl Iterator<Item = Signal> {
    ENDING.into_iter().chain([Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGWINCH])
}

/// A command that a client stays with until it ends.
pub(super) enum Launch {
    Alone(Box<AllocationRequest>),
    Inside(String, Box<ContainerRequest>),
}

/// How the client's stay ended.
pub(super) enum Ending {
    Finished {
        outcome: Outcome,
        /// The client got SIGINT and passed it on.
        interrupted: bool,
    },
    /// A signal came when there was no process to take it.
    Cancelled(Signal),
}

impl Launch {
    pub fn container(&mut self) -> &mut ContainerRequest {
        match self {
            Self::Alone(request) => &mut request.containers[0],
            Self::Inside(_, request) => request,
        }
    }

    /// The request that creates it, which may be sent any number of times.
    pub fn call<'a>(&self, client: &'a Client) -> Call<'a> {
        match self {
            Self::Alone(request) => client.call(Method::POST, "/v1/allocations").json(request),
            Self::Inside(id, request) => {
                client.call(Method::POST, format!("/v1/allocations/{id}/containers")).json(request)
            }
        }
        .keyed()
    }

    /// Sends it, and gives the allocation's id and the container's name.
    pub fn send(&self, call: &Call) -> Result<(String, Name), client::Error> {
        Ok(match self {
            Self::Alone(request) => {
                (call.fetch::<Allocation>()?.id.to_string(), validate::container_names(&request.containers).remove(0))
            }
            Self::Inside(id, _) => (id.clone(), call.fetch::<Container>()?.name),
        })
    }

    fn attend(mut self, client: &Client, tty: bool) -> Result<u8> {
        let program = self.container().command[0].clone();
        let ending = match client.endpoint() {
            Endpoint::Local(layout) => attached::attend(client, layout, self, tty),
            Endpoint::Remote { .. } => remote::attend(client, self, tty),
        };
        let (outcome, interrupted) = match ending? {
            Ending::Finished { outcome, interrupted } => (outcome, interrupted),
            Ending::Cancelled(signal) => interrupts::die_by(signal),
        };
        Ok(match (outcome.reason, outcome.signal) {
            (Reason::Signaled, Some(libc::SIGINT)) if interrupted => interrupts::die_by(Signal::SIGINT),
            // A shell says nothing of these either.
            (Reason::Signaled, Some(libc::SIGINT | libc::SIGPIPE)) => outcome.status(),
            _ => wait::conclude(program, &outcome),
        })
    }
}
