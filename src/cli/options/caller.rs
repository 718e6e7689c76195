//! What a command inherits from the shell that it was typed in.

use std::env;

use nix::sys::{
    resource::{RLIM_INFINITY, Resource, getrlimit},
    stat::{Mode, umask},
};

use crate::{
    cli::{Result, error::Context, output::note},
    client::Endpoint,
    model::{ContainerRequest, Environment, Rlimit, Rlimits, Text},
};

/// The way to the daemon is not the workload's to have. It gets `WHARF_STATE_DIR` instead.
const WITHHELD: [&str; 2] = ["WHARF_TOKEN", "WHARF_HOST"];

const RESOURCES: [(Rlimit, Resource); 16] = [
    (Rlimit::As, Resource::RLIMIT_AS),
    (Rlimit::Core, Resource::RLIMIT_CORE),
    (Rlimit::Cpu, Resource::RLIMIT_CPU),
    (Rlimit::Data, Resource::RLIMIT_DATA),
    (Rlimit::Fsize, Resource::RLIMIT_FSIZE),
    (Rlimit::Locks, Resource::RLIMIT_LOCKS),
    (Rlimit::Memlock, Resource::RLIMIT_MEMLOCK),
    (Rlimit::Msgqueue, Resource::RLIMIT_MSGQUEUE),
    (Rlimit::Nice, Resource::RLIMIT_NICE),
    (Rlimit::Nofile, Resource::RLIMIT_NOFILE),
    (Rlimit::Nproc, Resource::RLIMIT_NPROC),
    (Rlimit::Rss, Resource::RLIMIT_RSS),
    (Rlimit::Rtprio, Resource::RLIMIT_RTPRIO),
    (Rlimit::Rttime, Resource::RLIMIT_RTTIME),
    (Rlimit::Sigpending, Resource::RLIMIT_SIGPENDING),
    (Rlimit::Stack, Resource::RLIMIT_STACK),
];

/// Empty for a daemon on another machine, where none of it would mean the same.
#[derive(Default)]
pub struct Caller {
    env: Environment,
    here: bool,
    umask: Option<u32>,
    rlimits: Rlimits,
}

impl Caller {
    /// Call it before starting any thread: the umask can only be read by setting it.
    pub fn of(endpoint: &Endpoint) -> Result<Self> {
        if !endpoint.is_this_machine() {
            return Ok(Self::default());
        }
        let mask = umask(Mode::all());
        umask(mask);
        let mut caller = Self { here: true, umask: Some(mask.bits()), ..Self::default() };
        for (name, value) in env::vars_os() {
            match name.into_string() {
                Ok(name) if WITHHELD.contains(&name.as_str()) => {}
                Ok(name) => drop(caller.env.insert(name, value.into())),
                Err(name) => note(format!("the variable {name:?} is left out, since its name is not UTF-8")),
            }
        }
        for (name, resource) in RESOURCES {
            let finite = |limit| (limit != RLIM_INFINITY).then_some(limit);
            let (soft, hard) = getrlimit(resource).to("read this shell's limits")?;
            caller.rlimits.insert(name, (finite(soft), finite(hard)));
        }
        Ok(caller)
    }

    /// Fills in what the request leaves open. With `private`, or files of its own, that is not the directory.
    pub fn complete(&self, request: &mut ContainerRequest, private: bool) -> Result {
        if request.command.is_empty() {
            return Ok(());
        }
        let mut env = self.env.clone();
        if self.here && request.cwd.is_none() && !private && request.files.is_empty() {
            request.cwd = Some(Text::from(env::current_dir().to("read the current directory")?));
        } else {
            env.remove("PWD");
        }
        env.append(&mut request.env);
        request.env = env;
        request.umask = request.umask.or(self.umask);
        for (name, limits) in &self.rlimits {
            request.rlimits.entry(*name).or_insert(*limits);
        }
        Ok(())
    }
}
