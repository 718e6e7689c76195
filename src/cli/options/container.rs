//! How a command is run, restarted and checked.

use std::{
    env,
    ffi::OsString,
    os::unix::ffi::OsStrExt,
    path::{self, PathBuf},
};

use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};

use super::one_of;
use crate::{
    cli::{Error, Result, error::Context},
    client::Endpoint,
    model::{Check, ContainerRequest, Environment, ParseError, Restart, Span, Text},
};

#[derive(Args)]
pub struct EnvOptions {
    /// Set a variable. With no value, pass on the one that it has here
    #[arg(short = 'e', long = "env", value_name = "K=V", value_parser = OsStringValueParser::new().try_map(variable))]
    variables: Vec<(String, Text)>,
}

fn variable(text: OsString) -> Result<(String, Text), ParseError> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok()).filter(|name| !name.is_empty());
    let name = name.ok_or_else(|| ParseError("a variable needs a name, as in NAME=VALUE".into()))?;
    let value = parts.next().map(|value| Text(value.to_vec())).or_else(|| env::var_os(name).map(Text::from));
    Ok((name.into(), value.ok_or_else(|| ParseError(format!("{name} is not set here: write {name}=VALUE")))?))
}

impl EnvOptions {
    pub fn environment(self) -> Environment {
        self.variables.into_iter().collect()
    }
}

#[derive(Args)]
#[command(next_help_heading = "Process")]
pub struct ContainerOptions {
    #[command(flatten)]
    env: EnvOptions,
    /// Start in this directory, and not in the current one
    #[arg(long, value_name = "DIR", conflicts_with_all = ["files", "archives"])]
    cwd: Option<PathBuf>,
    /// Start in the allocation's private directory, where its files are
    #[arg(long, conflicts_with = "cwd")]
    pub private: bool,
    /// The time from TERM to KILL when it is stopped
    #[arg(long, value_name = "DURATION")]
    stop_grace: Option<Span>,

    /// When to start it again after it ends
    #[arg(long, value_name = "WHEN", ignore_case = true, value_parser = one_of!(Restart), help_heading = "Restarts")]
    restart: Option<Restart>,
    /// With on-failure, restart for these exit codes only
    #[arg(long, value_name = "CODES", value_delimiter = ',', help_heading = "Restarts")]
    restart_on: Vec<i32>,
    /// Give up after this many restarts in a row [default: 10 for on-failure]
    #[arg(long, value_name = "N", help_heading = "Restarts")]
    restart_limit: Option<u32>,
    /// The first wait before a restart, which doubles up to a minute [default: 1s]
    #[arg(long, value_name = "DURATION", help_heading = "Restarts")]
    restart_backoff: Option<Span>,
    /// An attempt this long resets the backoff and the limit [default: 1m]
    #[arg(long, value_name = "DURATION", help_heading = "Restarts")]
    restart_window: Option<Span>,

    #[command(flatten)]
    checks: CheckOptions,
}

impl ContainerOptions {
    /// Only what the options say. [`Caller`](super::Caller) adds the rest.
    pub fn request(self, command: Vec<OsString>, endpoint: &Endpoint) -> Result<ContainerRequest> {
        let (readiness, liveness) = self.checks.checks()?;
        let cwd = match self.cwd {
            Some(cwd) if endpoint.is_this_machine() => Some(path::absolute(cwd).to("find the directory of --cwd")?),
            cwd => cwd,
        };
        Ok(ContainerRequest {
            command: command.into_iter().map(Text::from).collect(),
            env: self.env.environment(),
            cwd: cwd.map(Text::from),
            stop_grace: self.stop_grace,
            restart: self.restart.unwrap_or_default(),
            restart_on: self.restart_on,
            restart_limit: self.restart_limit,
            restart_backoff: self.restart_backoff,
            restart_window: self.restart_window,
            readiness,
            liveness,
            ..Default::default()
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Checks")]
struct CheckOptions {
    /// It is ready once this shell command succeeds
    #[arg(long, value_name = "SCRIPT", group = "readiness")]
    ready_cmd: Option<OsString>,
    /// It is ready once this loopback port accepts a connection
    #[arg(long, value_name = "PORT", group = "readiness")]
    ready_tcp: Option<u16>,
    /// It is ready once this loopback URL answers 2xx or 3xx
    #[arg(long, value_name = "URL", group = "readiness")]
    ready_http: Option<String>,
    /// Stop it as failed when this shell command keeps failing
    #[arg(long, value_name = "SCRIPT", group = "liveness")]
    live_cmd: Option<OsString>,
    /// Stop it as failed when this loopback port keeps refusing
    #[arg(long, value_name = "PORT", group = "liveness")]
    live_tcp: Option<u16>,
    /// Stop it as failed when this loopback URL keeps failing
    #[arg(long, value_name = "URL", group = "liveness")]
    live_http: Option<String>,
    /// The time between checks [default: 10s]
    #[arg(long, value_name = "DURATION")]
    check_interval: Option<Span>,
    /// The time that one check may take [default: 5s]
    #[arg(long, value_name = "DURATION")]
    check_timeout: Option<Span>,
    /// Failures in a row that fail a liveness check [default: 3]
    #[arg(long, value_name = "N", requires = "liveness")]
    check_failures: Option<u32>,
}

impl CheckOptions {
    /// Readiness, then liveness.
    fn checks(self) -> Result<(Option<Check>, Option<Check>)> {
        let (interval, timeout) = (self.check_interval, self.check_timeout);
        let check = |script: Option<OsString>, tcp: Option<u16>, http: Option<String>, failures| {
            let given = script.is_some() || tcp.is_some() || http.is_some();
            let command = script.map_or_else(Vec::new, |script| vec!["/bin/sh".into(), "-c".into(), script.into()]);
            given.then_some(Check { command, tcp, http, interval, timeout, failures })
        };
        let readiness = check(self.ready_cmd, self.ready_tcp, self.ready_http, None);
        let liveness = check(self.live_cmd, self.live_tcp, self.live_http, self.check_failures);
        if readiness.is_none() && liveness.is_none() && interval.or(timeout).is_some() {
            return Err(Error::Usage("--check-interval and --check-timeout need a --ready-* or --live-* check".into()));
        }
        Ok((readiness, liveness))
    }
}
