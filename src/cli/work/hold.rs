//! `wharf alloc` and `wharf reserve`: resources that are held apart from any one process.

use std::{
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::ExitStatusExt,
    process::{self, Command},
    sync::Arc,
    thread,
    time::Duration,
};

use clap::Args;
use nix::{
    sys::{
        signal::{Signal, kill},
        wait::{Id, WaitPidFlag, waitid},
    },
    unistd::Pid,
};
use parking_lot::Mutex;

use super::{CLIENT_LEASE, CommonOptions, ENDING, keep_renewing};
use crate::{
    cli::{
        Result, connect,
        error::{Context, explain},
        options::{AllocationOptions, FileOptions},
        output::{self, note},
        wait::{self, Work},
    },
    client::{Client, Endpoint, Handle, View},
    model::{Allocation, AllocationRequest, ContainerRequest, OWN_FAILURE, Reason, ShownId, Until},
    platform::interrupts::{self, Interrupts},
};

/// How long a client that was told to end keeps trying to give its allocation back.
const PARTING: Duration = Duration::from_secs(5);

const ALLOC_EXAMPLES: &str = "\
Examples:
  A=$(wharf alloc --cpu 2 --mem 1G)    Hold it until `wharf stop $A`
  wharf alloc --cpu 2 -- ./steps.sh    Each `wharf run` in the script runs inside it";

#[derive(Args)]
#[command(after_help = ALLOC_EXAMPLES)]
pub struct Alloc {
    /// Run this here, with WHARF_ALLOCATION set, and release the allocation when it ends
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    common: CommonOptions,
    #[command(flatten)]
    allocation: AllocationOptions,
    #[command(flatten)]
    files: FileOptions,
}

impl Alloc {
    pub fn execute(self) -> Result<u8> {
        let client = connect::patient_client()?;
        let files = self.files.specs(client.endpoint())?;
        let request = self.common.over(AllocationRequest { reusable: true, files, ..self.allocation.request()? });
        let Some(hold) = Hold::obtain(&client, request, !self.command.is_empty())? else { return Ok(OWN_FAILURE) };
        if self.command.is_empty() {
            return hold.announce().map(|()| 0);
        }
        let status = hold.run(&self.command, client.endpoint());
        let released = hold.handle.stop(None).and_then(|_| hold.handle.wait(Until::Finished))?;
        if released.outcome.as_ref().is_some_and(|outcome| outcome.reason != Reason::Stopped) {
            released.conclude();
        }
        let status = status?;
        match status.signal() {
            Some(libc::SIGINT) => interrupts::die_by(Signal::SIGINT),
            Some(signal) => Ok(128 + signal as u8),
            None => Ok(status.code().map_or(OWN_FAILURE, |code| code as u8)),
        }
    }
}

const RESERVE_EXAMPLES: &str = "\
Prints the id once it is granted, then blocks. Exits 0 when it is stopped, and 125 when it is lost, as by preemption.

Examples:
  wharf reserve --mem 4G --name cache
  wharf reserve --cpu 2 --opportunistic || ./shrink-the-pool
  wharf reserve -d --cpu 1 --lease 30s";

#[derive(Args)]
#[command(after_help = RESERVE_EXAMPLES)]
pub struct Reserve {
    /// Exit once it is granted, and leave it held
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    common: CommonOptions,
    #[command(flatten)]
    allocation: AllocationOptions,
}

impl Reserve {
    pub fn execute(self) -> Result<u8> {
        let client = connect::patient_client()?;
        let containers = vec![ContainerRequest::default()];
        let request = self.common.over(AllocationRequest { containers, ..self.allocation.request()? });
        let Some(hold) = Hold::obtain(&client, request, !self.detach)? else { return Ok(OWN_FAILURE) };
        *hold.stage.lock() = Stage::Reserving;
        hold.announce()?;
        if self.detach {
            return Ok(0);
        }
        let ending = hold.handle.wait(Until::Releasing)?;
        // Whoever takes its place waits until the owner lets go.
        hold.hasty.stop(None).ok();
        match &ending.outcome {
            Some(outcome) if outcome.reason == Reason::Stopped => Ok(0),
            _ => Ok(lost(&ending)),
        }
    }
}

fn lost(allocation: &Allocation) -> u8 {
    allocation.conclude();
    OWN_FAILURE
}

/// Decides what a signal to this client does.
enum Stage {
    /// It withdraws the request, and the client dies by it.
    Waiting,
    /// It is the usual way to stop.
    Reserving,
    /// It goes to the command.
    Running(Pid),
}

/// An allocation that is given back when this client is told to end.
struct Hold {
    id: ShownId,
    handle: Handle<Allocation>,
    hasty: Handle<Allocation>,
    stage: Arc<Mutex<Stage>>,
}

impl Hold {
    /// Waits for the grant. `None` if it ended first, which has been told. With `tied`, a lease ends it with us.
    fn obtain(client: &Client, mut request: AllocationRequest, tied: bool) -> Result<Option<Self>> {
        if tied {
            request.lease.get_or_insert(CLIENT_LEASE);
        }
        // Held from before the request, so that no signal falls between the grant and knowing its id.
        let signals = Interrupts::hold(ENDING).to("catch signals")?;
        let hasty = client.clone().with_patience(PARTING).with_timeout(PARTING);
        let created = client.clone().with_patience(PARTING).allocate(&request)?;
        let (id, stage) = (created.id, Arc::new(Mutex::new(Stage::Waiting)));
        let hold = Self { id, handle: client.allocation(id), hasty: hasty.allocation(id), stage };
        if let Some(lease) = request.lease {
            let handle = hold.handle.clone();
            keep_renewing(lease, move || drop(handle.renew(None)));
        }
        hold.answer(signals);
        let granted =
            if created.has_reached(Until::Active) { created } else { wait::until(&hold.handle, Until::Active)? };
        if granted.has_reached(Until::Releasing) {
            // If a signal withdrew it, that thread holds this lock until it has ended the process.
            let _stage = hold.stage.lock();
            lost(&granted);
            return Ok(None);
        }
        Ok(Some(hold))
    }

    fn answer(&self, signals: Interrupts) {
        let (handle, stage) = (self.hasty.clone(), self.stage.clone());
        thread::spawn(move || {
            while let Ok(interrupt) = signals.take() {
                let stage = stage.lock();
                if let Stage::Running(child) = *stage {
                    kill(child, (!interrupt.from_terminal).then_some(interrupt.signal)).ok();
                    continue;
                }
                if let Err(error) = handle.stop(None) {
                    note(format!("can't release the allocation: {}", explain(&error)));
                }
                match *stage {
                    Stage::Reserving => process::exit(0),
                    _ => interrupts::die_by(interrupt.signal),
                }
            }
        });
    }

    /// Prints the id. If nobody can learn it, nobody could release it, so it is given back.
    fn announce(&self) -> Result {
        output::line(self.id).inspect_err(|_| drop(self.hasty.stop(None)))
    }

    /// Runs the command here, outside the allocation's limits, as a script that drives it.
    fn run(&self, words: &[OsString], endpoint: &Endpoint) -> Result<process::ExitStatus> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env("WHARF_ALLOCATION", self.id.to_string());
        if let Endpoint::Local(layout) = endpoint {
            command.env("WHARF_STATE_DIR", std::path::absolute(&layout.0).to("find the state directory")?);
        }
        let mut stage = self.stage.lock();
        let mut child = match interrupts::release_in(&mut command).spawn() {
            Ok(child) => child,
            Err(error) => {
                note(format!("can't run {}: {error}", words[0].display()));
                let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                return Ok(process::ExitStatus::from_raw(code << 8));
            }
        };
        let pid = Pid::from_raw(child.id() as i32);
        *stage = Stage::Running(pid);
        drop(stage);
        // The pid stays ours until it is reaped, so signals stop going to it before that.
        waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).ok();
        *self.stage.lock() = Stage::Waiting;
        child.wait().to("wait for the command")
    }
}
