//! What a command inherits from the shell that it was typed in.

use std::env;

use nix::sys::stat::{Mode, umask};

use crate::{
    cli::{Result, error::Context, output::note},
    client::Endpoint,
    model::{ContainerRequest, Environment, Rlimits, Text},
    platform::rlimits,
};

/// The way to the daemon is not the workload's to have. It gets `WHARF_STATE_DIR` instead.
const WITHHELD: [&str; 2] = ["WHARF_TOKEN", "WHARF_HOST"];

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
    pub fn of(endpoint: &Endpoint) -> Self {
        if !endpoint.is_this_machine() {
            return Self::default();
        }
        let mask = umask(Mode::all());
        umask(mask);
        let mut caller = Self { here: true, umask: Some(mask.bits()), rlimits: rlimits::current(), ..Self::default() };
        for (name, value) in env::vars_os() {
            match name.into_string() {
                Ok(name) if WITHHELD.contains(&name.as_str()) => {}
                Ok(name) => drop(caller.env.insert(name, value.into())),
                Err(name) => note(format!("the variable {name:?} is left out, since its name is not UTF-8")),
            }
        }
        caller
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
