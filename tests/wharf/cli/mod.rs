//! The `wharf` command and the typed client, as a person or a script uses them.

mod auto_start;
mod bad_input;
mod client;
mod holding;
mod reading;
mod real_work;
mod remote;
mod run;
mod settings;
mod submit;

use std::{ffi::OsString, os::unix::ffi::OsStringExt, process::Command};

use crate::support::Daemon;

/// Arguments that a shell, a parser or an encoder would be tempted to change.
fn awkward_arguments() -> Vec<OsString> {
    let text = ["", "a b", "$$", "*", "'", "\"", "a\nb", "--help", "--", "-t", "\\", "日本"].map(OsString::from);
    text.into_iter().chain([OsString::from_vec(vec![0xff, b'x'])]).collect()
}

/// What `printf '%s\0'` prints for them.
fn nul_ended(arguments: &[OsString]) -> Vec<u8> {
    arguments.iter().flat_map(|argument| [argument.as_encoded_bytes(), b"\0"].concat()).collect()
}

/// `command`, with SIGINT at its default even where the tests run as a background job, which ignores it.
fn interruptible(daemon: &Daemon, command: &Command) -> Command {
    let mut wrapped = daemon.program("env", None);
    wrapped.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    wrapped.arg("--default-signal").arg(command.get_program()).args(command.get_args());
    wrapped
}

/// The ids of the allocations that have not ended.
fn live(daemon: &Daemon) -> Vec<String> {
    daemon.wharf(["ps", "-q"]).ok().lines().map(String::from).collect()
}
