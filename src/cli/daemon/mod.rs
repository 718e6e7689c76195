//! Running the daemon: its settings, starting it on demand, and checking its machine.

mod doctor;
mod settings;
mod start;
mod supervise;

use std::{net::SocketAddr, path::PathBuf};

use clap::Args;

pub use self::{doctor::Doctor, settings::SettingsError, start::ensure_running, supervise::Supervise};
use super::{
    Error, Result,
    options::{named_count, one_of},
};
use crate::{
    model::{Cpu, Isolation, LogFormat, Name, Overcommit, Settings, Size, Span},
    yarn::{conf::Override, node::Options},
};

/// The exit status of a daemon whose state directory is in use by another.
const ALREADY_RUNNING: u8 = 3;

const EXAMPLES: &str = "\
Flags beat WHARF_* variables, which beat the config file. SIGTERM ends the daemon and leaves its work running.

Examples:
  wharf daemon --state-dir /tmp/wharf --listen 127.0.0.1:7842
  wharf daemon --cpu 6 --mem 24G --resource licence=2 --set log_size=1G
  wharf daemon --yarn -Dyarn.nodemanager.resource.memory-mb=16384
  wharf daemon --config config.toml --check";

// Which daemon is meant.
#[derive(Args)]
struct Place {
    /// The config file [default: /etc/wharf/config.toml for root, else ~/.config/wharf/config.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where its socket, store and logs are [default: /var/lib/wharf for root, else ~/.local/state/wharf]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Daemon {
    #[command(flatten)]
    place: Place,
    /// Also serve TCP here. Port 0 picks a free one
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Cores to offer [default: the machine's]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    cpu: Option<Cpu>,
    /// Memory to offer [default: the machine's]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    mem: Option<Size>,
    /// Offer a countable resource
    #[arg(long = "resource", value_name = "NAME=N", value_parser = named_count)]
    resources: Vec<(Name, u32)>,
    /// What idle guaranteed work lends to opportunistic work [default: cpu]
    #[arg(long, value_name = "WHAT", ignore_case = true, value_parser = one_of!(Overcommit))]
    overcommit: Option<Overcommit>,
    /// This machine may vanish, so refuse long-lived work
    #[arg(long)]
    transient: bool,
    /// How long work outlives an absent daemon [default: 1h]
    #[arg(long, value_name = "DURATION")]
    leak_grace: Option<Span>,
    /// How limits are enforced [default: the best that works]
    #[arg(long, value_name = "KIND", ignore_case = true, value_parser = one_of!(Isolation))]
    isolation: Option<Isolation>,
    /// The form of its own log [default: text]
    #[arg(long, value_name = "FORMAT", ignore_case = true, value_parser = one_of!(LogFormat))]
    log_format: Option<LogFormat>,
    /// Serve POST /v1/faults, for tests
    #[arg(long)]
    faults: bool,
    /// Any other setting of the config file
    #[arg(long = "set", value_name = "KEY=VALUE")]
    others: Vec<String>,
    /// Also serve as this machine's NodeManager, on the configuration in HADOOP_CONF_DIR
    #[arg(long)]
    yarn: bool,
    /// The account that a root daemon runs YARN's work as [default: nobody]
    #[arg(long, value_name = "USER", requires = "yarn")]
    yarn_user: Option<String>,
    /// Take local work even though the daemon is not root, so that YARN's work can reach it
    #[arg(long, requires = "yarn")]
    yarn_local_work: bool,
    /// Override a setting in Hadoop's files
    #[arg(short = 'D', value_name = "KEY=VALUE", requires = "yarn")]
    hadoop: Vec<Override>,
    /// Print the settings that it would run with, and exit
    #[arg(long)]
    check: bool,
}

impl Daemon {
    pub fn execute(self) -> Result<u8> {
        let (check, local_work) = (self.check, self.yarn_local_work);
        let yarn =
            self.yarn.then(|| Options { user: self.yarn_user.clone(), local_work, overrides: self.hadoop.clone() });
        let settings = self.settings()?;
        if check {
            let text =
                toml::to_string(&settings).map_err(|why| Error::Usage(format!("can't print the settings: {why}")))?;
            return super::output::write(crate::model::Stream::Stdout, text.as_bytes()).map(|()| 0);
        }
        serve(settings, yarn)
    }

    fn settings(self) -> Result<Settings> {
        let mut settings = settings::load(&self.place, &self.others)?;
        settings.listen = self.listen.or(settings.listen);
        settings.cpu = self.cpu.or(settings.cpu);
        settings.mem = self.mem.or(settings.mem);
        settings.resources.extend(self.resources);
        settings.overcommit = self.overcommit.unwrap_or(settings.overcommit);
        settings.transient |= self.transient;
        settings.leak_grace = self.leak_grace.unwrap_or(settings.leak_grace);
        settings.isolation = self.isolation.or(settings.isolation);
        settings.log_format = self.log_format.unwrap_or(settings.log_format);
        settings.faults |= self.faults;
        Ok(settings)
    }
}

fn serve(settings: Settings, yarn: Option<Options>) -> Result<u8> {
    let Err(error) = crate::daemon::run(settings, yarn) else { return Ok(0) };
    super::output::note(super::error::explain(&error));
    Ok(if matches!(error, crate::daemon::DaemonError::AlreadyRunning(_)) { ALREADY_RUNNING } else { 1 })
}
