//! Turning a launch into a program to execute, and a failure to do so into words.

use std::{
    ffi::{CString, NulError},
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
    sync::Arc,
    thread,
    time::Duration,
};

use nix::{errno::Errno, unistd::Uid};

use super::launch::failure;
use crate::{
    keeper::{Cwd, Launch},
    model::{Environment, Outcome, Reason, Rlimits, Text, User},
    platform::{
        isolation::{Cell, Tree},
        rlimits,
        spawn::{Program, SpawnError, Step},
    },
};

/// For a launch with no `PATH`, as in `execvp`.
const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";
/// The most of a command or a path that a message quotes, so that it fits the journal's reserve.
const QUOTED_CHARS: usize = 120;

/// A file that the daemon has just written stays open for a moment in any child that it forked meanwhile.
const BUSY_TRIES: u32 = 20;
const BUSY_WAIT: Duration = Duration::from_millis(5);

pub struct Programs {
    env: Arc<Environment>,
    own_rlimits: Rlimits,
    uid: u32,
}

impl Programs {
    pub fn new() -> Self {
        Self { env: Arc::default(), own_rlimits: rlimits::current(), uid: Uid::effective().as_raw() }
    }

    pub fn environment(&self) -> &Arc<Environment> {
        &self.env
    }

    pub fn set_environment(&mut self, env: Arc<Environment>) {
        self.env = env;
    }

    /// `user`, unless we already run as that.
    pub fn other_user<'a>(&self, user: &'a User) -> Option<&'a User> {
        (user.uid != self.uid).then_some(user)
    }

    pub fn spawn(
        &self,
        cell: &mut dyn Cell,
        initial_rlimits: &Rlimits,
        launch: &Launch,
        streams: [BorrowedFd; 3],
        terminal: bool,
    ) -> Result<Tree, Outcome> {
        let has_nul = |_| failure("its command, environment or directory holds a NUL byte".into());
        let name = launch.command.first().ok_or_else(|| failure("it has no command".into()))?;
        let extra = &launch.extra_env;
        let last_of_each =
            (0..).zip(extra).filter(|(at, (key, _))| extra[at + 1..].iter().all(|later| later.0 != *key));
        let base = self.env.iter().filter(|(key, _)| extra.iter().all(|(extra_key, _)| extra_key != *key));
        // One block, since an environment has dozens of entries.
        let (mut block, mut search) = (Vec::new(), DEFAULT_PATH);
        for (key, Text(value)) in base.chain(last_of_each.map(|(_, (key, value))| (key, value))) {
            if key.contains('\0') || value.contains(&0) {
                return Err(failure("its environment holds a NUL byte".into()));
            }
            [key.as_bytes(), b"=", value, b"\0"].into_iter().for_each(|part| block.extend_from_slice(part));
            if key == "PATH" {
                search = value;
            }
        }
        let program = Program {
            paths: paths(&name.0, search).map_err(has_nul)?,
            arguments: launch
                .command
                .iter()
                .map(|word| CString::new(&*word.0))
                .collect::<Result<_, _>>()
                .map_err(has_nul)?,
            environment: &block,
            cwd: CString::new(directory(launch)).map_err(has_nul)?,
            user: self.other_user(&launch.user),
            memory_bytes: launch.memory_bytes,
            umask: launch.umask,
            rlimits: rlimits::changes(&self.own_rlimits, initial_rlimits, &launch.rlimits, launch.user.uid == 0),
            streams,
            terminal,
        };
        let mut spawned = cell.spawn(&program);
        for _ in 0..BUSY_TRIES {
            if !spawned.is_err_and(|error| error.errno == libc::ETXTBSY) {
                break;
            }
            thread::sleep(BUSY_WAIT);
            spawned = cell.spawn(&program);
        }
        spawned.map_err(|error| explain(error, launch))
    }
}

fn directory(launch: &Launch) -> &[u8] {
    match &launch.cwd {
        Cwd::Given(text) => &text.0,
        Cwd::Private(path) | Cwd::Scratch(path) => path.as_os_str().as_bytes(),
    }
}

fn paths(name: &[u8], search: &[u8]) -> Result<Vec<CString>, NulError> {
    if name.is_empty() || name.contains(&b'/') {
        return Ok(vec![CString::new(name)?]);
    }
    let directories = search.split(|&byte| byte == b':').map(|each| if each.is_empty() { b"." } else { each });
    directories.map(|directory| CString::new([directory, b"/", name].concat())).collect()
}

fn quote(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let mut escaped = text.escape_debug();
    let shown: String = escaped.by_ref().take(QUOTED_CHARS).collect();
    format!("\"{shown}{}\"", if escaped.next().is_some() { "..." } else { "" })
}

fn explain(SpawnError { step, errno }: SpawnError, launch: &Launch) -> Outcome {
    let (name, errno) = (quote(&launch.command[0].0), Errno::from_raw(errno));
    let why = errno.desc();
    let (exit_code, message) = match step {
        Step::Execute if errno == Errno::ENOENT => (Some(127), format!("command {name} not found")),
        Step::Execute => (Some(126), format!("could not execute {name}: {why}")),
        Step::Interpreter => (Some(127), format!("the interpreter that {name} names was not found")),
        Step::Directory => (None, format!("could not enter the directory {}: {why}", quote(directory(launch)))),
        Step::User => (None, format!("could not become the user {}: {why}", launch.user.name)),
        Step::Rlimits => (None, format!("could not set its rlimits: {why}")),
        Step::Streams => (None, format!("could not set up its streams or terminal: {why}")),
        Step::Cgroup => (None, format!("could not put it in its cgroup: {why}")),
        Step::Unknown => return Outcome::without_status(Reason::Lost, "its parent process was killed as it started"),
        Step::Fork => (None, format!("could not create its process: {why}")),
    };
    Outcome { exit_code, ..failure(message) }
}
