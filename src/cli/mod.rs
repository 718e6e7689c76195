//! The `wharf` command. Results go to stdout; progress, reasons and errors go to stderr.

mod act;
mod cluster;
mod connect;
mod daemon;
mod error;
pub mod job;
mod manual;
mod operate;
mod options;
mod output;
mod report;
mod target;
mod toml_errors;
mod wait;
mod work;

use std::{env, io::ErrorKind, process::ExitCode};

use clap::{Parser, Subcommand};
use nix::sys::signal::Signal;

use self::error::{Error, Result};
use crate::{model::OWN_FAILURE, platform::interrupts};

/// These pass on a command's status, so their own failures need one that commands seldom use.
const PASSING_STATUS: [&str; 6] = ["run", "exec", "submit", "wait", "alloc", "reserve"];

const OVERVIEW: &str = "\
Examples:
  wharf run --cpu 2 --mem 1G -- make -j2       Run a command within limits
  wharf submit --array 1-100 --wait -- ./task  Run a hundred tasks, as many at once as fit
  wharf ps --watch                             See what runs, and what it uses

An ID is an allocation (42), a container (42/main), an application (app-42) or a name. \
One that `submit --yarn` printed (application_...) is looked up on the cluster.

Commands go to WHARF_HOST with WHARF_TOKEN, else to the daemon of WHARF_STATE_DIR, else to the system's \
daemon, else to your own, which is started when it is needed.";

#[derive(Parser)]
#[command(name = "wharf", version, about, after_help = OVERVIEW, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Deferred, so that only the options of the command in use are built.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a command within limits, as if it had been typed here
    Run(Box<work::Run>),
    /// Queue a command, an array or a job file, and print its id
    Submit(Box<work::Submit>),
    /// Hold resources that many commands can run in
    Alloc(Box<work::Alloc>),
    /// Run a command inside an allocation
    Exec(Box<work::Exec>),
    /// Set resources aside for a program that Wharf does not run
    Reserve(Box<work::Reserve>),

    /// List allocations or applications
    Ps(report::Ps),
    /// Describe an allocation, a container or an application
    Show(report::Show),
    /// Print output: stdout to stdout, and stderr to stderr
    Logs(report::Logs),
    /// Wait for work to end, and exit with its status
    Wait(wait::Wait),
    /// Stop work or release an allocation
    Stop(act::Stop),
    /// Send a signal
    Signal(act::SendSignal),
    /// Freeze an allocation's processes
    Pause(act::Ids),
    /// Thaw a paused allocation
    Resume(act::Ids),
    /// Stop containers and start them again in place
    Restart(act::Ids),
    /// Change a live allocation's resources or class
    Resize(act::Resize),
    /// Start a lease afresh
    Renew(act::Renew),
    /// Add or replace files in a live allocation
    Localize(act::Localize),
    /// Restart a container with a new command, variables or files
    Replace(act::Replace),
    /// Keep a replacement for good
    Commit(act::Id),
    /// Go back to what ran before a replacement
    Rollback(act::Id),
    /// Run again what failed in an application
    Retry(act::Retry),

    /// Show the node's capacity, load and health
    Node(report::ShowNode),
    /// Show what waits, why, and for how long
    Queue(report::ShowQueue),
    /// Print changes of state as they happen
    Events(report::Events),
    /// Stop admitting work, before maintenance or a spot machine's end
    Drain(operate::Drain),
    /// Print a link that signs in to the dashboard
    Ui(operate::Ui),
    /// Manage the bearer token for TCP
    #[command(subcommand)]
    Token(operate::Token),
    /// Check this machine's set-up, and find or end leaked processes
    Doctor(daemon::Doctor),
    /// Run the daemon in the foreground
    Daemon(Box<daemon::Daemon>),
    /// Make the daemon exit
    Shutdown(operate::Shutdown),
    /// Print a shell's completion script
    Completions(manual::Completions),
    /// Print the manual page
    Man(manual::Man),
    #[command(hide = true)]
    Supervise(daemon::Supervise),
    #[command(hide = true)]
    YarnMaster,
    #[command(hide = true)]
    YarnWorker { master: String },
}

impl Command {
    /// Gives the exit status.
    fn execute(self) -> Result<u8> {
        let done = match self {
            Self::Run(command) => return command.execute(),
            Self::Submit(command) => return command.execute(),
            Self::Alloc(command) => return command.execute(),
            Self::Exec(command) => return command.execute(),
            Self::Reserve(command) => return command.execute(),
            Self::Wait(command) => return command.execute(),
            Self::Stop(command) => return command.execute(),
            Self::Signal(command) => return command.execute(),
            Self::Pause(ids) => return ids.pause(),
            Self::Resume(ids) => return ids.resume(),
            Self::Restart(ids) => return ids.restart(),
            Self::Renew(command) => return command.execute(),
            Self::Replace(command) => return command.execute(),
            Self::Retry(command) => return command.execute(),
            Self::Doctor(command) => return command.execute(),
            Self::Daemon(command) => return command.execute(),
            Self::Supervise(command) => return command.execute(),
            Self::YarnMaster => Ok(crate::cluster::master::run()?),
            Self::YarnWorker { master } => Ok(crate::cluster::worker::run(&master)?),
            Self::Ps(command) => command.execute(),
            Self::Show(command) => command.execute(),
            Self::Logs(command) => command.execute(),
            Self::Resize(command) => command.execute(),
            Self::Localize(command) => command.execute(),
            Self::Commit(id) => id.commit(),
            Self::Rollback(id) => id.rollback(),
            Self::Node(command) => command.execute(),
            Self::Queue(command) => command.execute(),
            Self::Events(command) => command.execute(),
            Self::Drain(command) => command.execute(),
            Self::Ui(command) => command.execute(),
            Self::Token(command) => command.execute(),
            Self::Shutdown(command) => command.execute(),
            Self::Completions(command) => command.execute(),
            Self::Man(command) => command.execute(),
        };
        done.map(|()| 0)
    }
}

pub fn main() -> ExitCode {
    let passes_status = || env::args_os().nth(1).is_some_and(|name| PASSING_STATUS.iter().any(|each| name == *each));
    let failure = |usual| if passes_status() { OWN_FAILURE } else { usual };
    ExitCode::from(match Cli::try_parse().map(|cli| cli.command.execute()) {
        Ok(Ok(status)) => status,
        Ok(Err(Error::Output(error))) if error.kind() == ErrorKind::BrokenPipe => interrupts::die_by(Signal::SIGPIPE),
        Ok(Err(error)) => {
            error.report();
            failure(1)
        }
        Err(usage) => {
            usage.print().ok();
            if usage.use_stderr() { failure(2) } else { 0 }
        }
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_is_well_formed() {
        let mut command = super::Cli::command();
        command.build();
        command.debug_assert();
    }
}
