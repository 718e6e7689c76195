//! The child process that reads a store before the daemon trusts it.
//!
//! A thread would not do: on a damaged file sled may spin, abort, or block while holding a lock that all its
//! databases share. The memory that reading every record takes also goes back to the system with the process.

use std::{
    ffi::OsString,
    fs,
    io::{ErrorKind, Write},
    ops::{
        Bound::{self, Excluded, Included, Unbounded},
        ControlFlow,
    },
    os::unix::process::{CommandExt, ExitStatusExt},
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    process::{Command, Stdio},
};

use nix::{
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigSet, Signal},
    },
    unistd::{alarm, getppid},
};
use serde::{Deserialize, Serialize};

use super::{Change, StoreError, engine::Engine, files, tally::Contents};

const PROGRAM_NAME: &str = "wharf-store-check";
/// Bounds on the child, each for an empty store and then for every MiB of it. They are far above a sound store's needs.
const CPU_SECONDS: (u64, u64) = (5, 1);
const WALL_SECONDS: (u64, u64) = (120, 2);
const MEMORY_BYTES: (u64, u64) = (1 << 30, 8 << 20);
const SALVAGE_BATCH_BYTES: usize = 256 << 10;
/// How much of a key is varied in the search for the next page that can be read.
const PROBED_KEY_BYTES: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub enum Finding {
    /// The records match the tally.
    Sound(Claim),
    Damaged {
        cause: String,
        claim: Option<Claim>,
    },
}

/// What the tally says.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Claim {
    pub commits: u64,
    pub next_id: u64,
    pub records: u64,
    pub digest: u64,
}

/// Why the child could not tell, which is no sign of damage.
#[derive(Debug, Serialize, Deserialize)]
enum Obstacle {
    Full,
    Newer(u32),
    Locked,
    Other(String),
}

/// Checks `store`. With `salvage`, copies what can be read of it into that store instead.
pub fn run(program: &Path, store: &Path, salvage: Option<&Path>) -> Result<Finding, StoreError> {
    let mut command = Command::new(program);
    command.arg0(PROGRAM_NAME).arg(std::process::id().to_string()).arg(store).args(salvage).stdin(Stdio::null());
    let output = command.output().map_err(|error| StoreError::Unchecked(format!("{program:?}: {error}")))?;
    let damaged = |cause: &str| Ok(Finding::Damaged { cause: cause.into(), claim: None });
    match output.status.signal().and_then(|number| Signal::try_from(number).ok()) {
        Some(Signal::SIGXCPU | Signal::SIGALRM) => damaged("sled hung while reading it"),
        Some(Signal::SIGABRT | Signal::SIGSEGV | Signal::SIGBUS | Signal::SIGILL) => {
            damaged("sled crashed while reading it")
        }
        _ => match serde_json::from_slice(&output.stdout) {
            Ok(Ok(finding)) => Ok(finding),
            Ok(Err(Obstacle::Full)) => Err(StoreError::Full),
            Ok(Err(Obstacle::Newer(version))) => Err(StoreError::Newer(version)),
            Ok(Err(Obstacle::Locked)) => Err(StoreError::Locked(store.into())),
            Ok(Err(Obstacle::Other(cause))) => Err(StoreError::Unchecked(cause)),
            Err(_) => Err(StoreError::Unchecked(format!("{program:?} gave no answer ({})", output.status))),
        },
    }
}

/// Returns at once, unless this process was started to inspect a store. Then it does that and exits.
pub fn inspector_main() {
    let mut arguments = std::env::args_os();
    if arguments.next().is_none_or(|name| name != PROGRAM_NAME) {
        return;
    }
    let answer = match &arguments.collect::<Vec<OsString>>()[..] {
        [parent, store, salvage @ ..] => match confine(parent, store.as_ref()) {
            Ok(()) => inspect(store.as_ref(), salvage.first().map(Path::new)),
            Err(errno) => Err(Obstacle::Other(errno.to_string())),
        },
        _ => Err(Obstacle::Other("no store was named".into())),
    };
    let mut stdout = std::io::stdout();
    let answered = serde_json::to_writer(&mut stdout, &answer).is_ok() && stdout.flush().is_ok();
    std::process::exit(i32::from(!answered));
}

fn confine(parent: &OsString, store: &Path) -> nix::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if *parent != *getppid().to_string() {
        return Err(nix::errno::Errno::ESRCH);
    }
    SigSet::empty().thread_set_mask()?;
    let mib = files::size_of(store) >> 20;
    let scaled = |(base, per_mib): (u64, u64)| base + per_mib * mib;
    let limits = [
        (Resource::RLIMIT_CPU, scaled(CPU_SECONDS)),
        (Resource::RLIMIT_DATA, scaled(MEMORY_BYTES)),
        (Resource::RLIMIT_CORE, 0),
    ];
    for (resource, limit) in limits {
        let (_, hard) = getrlimit(resource)?;
        setrlimit(resource, limit.min(hard), hard)?;
    }
    alarm::set(scaled(WALL_SECONDS) as u32);
    // A panic is reported as a finding, not printed.
    std::panic::set_hook(Box::new(|_| {}));
    Ok(())
}

fn inspect(store: &Path, salvage: Option<&Path>) -> Result<Finding, Obstacle> {
    let mut claim = None;
    let checked = guarded(|| {
        let engine = if salvage.is_some() { open_somehow(store)? } else { open(store)? };
        let tally = guarded(|| engine.catch_up().and_then(|()| engine.tally()));
        claim = tally.as_ref().ok().map(|tally| Claim {
            commits: tally.commits,
            next_id: tally.next_id,
            records: tally.contents.records,
            digest: tally.contents.digest,
        });
        let found = match salvage {
            Some(new) => copy(engine, open(new)?)?,
            None => count(engine)?,
        };
        match claim.filter(|claim| (claim.records, claim.digest) == (found.records, found.digest)) {
            Some(claim) => Ok(claim),
            None => {
                Err(tally.err().unwrap_or(StoreError::Damaged("its records are not those that were committed".into())))
            }
        }
    });
    let cause = match checked {
        Ok(claim) => return Ok(Finding::Sound(claim)),
        Err(error) => cause_of_damage(error)?,
    };
    Ok(Finding::Damaged { cause, claim })
}

fn cause_of_damage(error: StoreError) -> Result<String, Obstacle> {
    use ErrorKind::{InvalidData, InvalidInput, IsADirectory, NotADirectory, NotFound, UnexpectedEof};
    match error {
        StoreError::Damaged(cause) => Ok(cause),
        StoreError::Sled(sled::Error::Corruption { .. }) => Ok("sled found corrupt data in it".into()),
        StoreError::Sled(error) => Ok(format!("sled can't read it ({error})")),
        StoreError::Io(error)
            if matches!(
                error.kind(),
                InvalidData | InvalidInput | IsADirectory | NotADirectory | NotFound | UnexpectedEof
            ) || error.raw_os_error() == Some(libc::EIO) =>
        {
            Ok(format!("sled can't read it ({error})"))
        }
        StoreError::Full => Err(Obstacle::Full),
        StoreError::Newer(version) => Err(Obstacle::Newer(version)),
        StoreError::Locked(_) => Err(Obstacle::Locked),
        error => Err(Obstacle::Other(error.to_string())),
    }
}

fn guarded<T>(action: impl FnOnce() -> Result<T, StoreError>) -> Result<T, StoreError> {
    catch_unwind(AssertUnwindSafe(action))
        .unwrap_or_else(|_| Err(StoreError::Damaged("sled panicked while reading it".into())))
}

/// Never closed: the process is about to exit, and closing a damaged store is one more chance to hang.
fn open(store: &Path) -> Result<&'static Engine, StoreError> {
    guarded(|| Ok(&*Box::leak(Box::new(Engine::open(store)?))))
}

/// sled can do without its settings and its snapshot, by reading all of its log.
fn open_somehow(store: &Path) -> Result<&'static Engine, StoreError> {
    match open(store) {
        Err(StoreError::Damaged(_) | StoreError::Sled(_) | StoreError::Io(_)) => {}
        opened => return opened,
    }
    for path in files::entries(store)? {
        if let Some(name) = path.file_name().and_then(|name| name.to_str())
            && (name == "conf" || name.starts_with("snap."))
        {
            fs::rename(&path, store.join(format!("ignored.{name}")))?;
        }
    }
    open(store)
}

fn count(engine: &Engine) -> Result<Contents, StoreError> {
    let mut found = Contents::default();
    engine.scan::<&[u8]>(.., false, |key, value| {
        found.add(key, value);
        ControlFlow::Continue(())
    })?;
    Ok(found)
}

/// Copies in batches, so that a crash part of the way through keeps what came before it.
fn copy(old: &Engine, new: &Engine) -> Result<Contents, StoreError> {
    let mut copier = Copier { old, new, batch: Vec::new(), bytes: 0, failure: None };
    let mut reached = Vec::new();
    while !copier.copy((Excluded(&reached.clone()), Unbounded), false, &mut reached)? {
        let Some(beyond) = next_readable(old, &reached) else { break };
        copier.copy((Excluded(&reached), Included(&beyond)), true, &mut Vec::new())?;
        reached = beyond;
    }
    copier.copy((Excluded(&reached), Unbounded), true, &mut Vec::new())?;
    Ok(new.tally()?.contents)
}

struct Copier<'a> {
    old: &'a Engine,
    new: &'a Engine,
    batch: Vec<Change>,
    bytes: usize,
    failure: Option<StoreError>,
}

impl Copier<'_> {
    /// Says whether the whole range could be read. `last` is left at the last key that could.
    fn copy(
        &mut self,
        range: (Bound<&Vec<u8>>, Bound<&Vec<u8>>),
        backward: bool,
        last: &mut Vec<u8>,
    ) -> Result<bool, StoreError> {
        let old = self.old;
        let read = guarded(|| {
            old.scan::<Vec<u8>>(range, backward, |key, value| {
                key.clone_into(last);
                self.batch.push((key.to_vec(), Some(value.to_vec())));
                self.bytes += key.len() + value.len();
                if self.bytes >= SALVAGE_BATCH_BYTES {
                    self.failure = self.flush().err();
                }
                if self.failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })
        });
        self.failure.take().map_or_else(|| self.flush(), Err)?;
        Ok(read.is_ok())
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        self.bytes = 0;
        self.new.commit(&std::mem::take(&mut self.batch), 0).map(drop)
    }
}

/// A key past the unreadable page that follows `key`, found by seeking ever further ahead.
fn next_readable(engine: &Engine, key: &[u8]) -> Option<Vec<u8>> {
    let mut padded = key.to_vec();
    padded.resize(PROBED_KEY_BYTES.min(key.len() + 1), 0);
    let padded = &padded;
    let probes = (0..padded.len())
        .rev()
        .flat_map(|place| (padded[place]..u8::MAX).map(move |byte| [&padded[..place], &[byte + 1]].concat()));
    probes.into_iter().find_map(|probe| {
        let mut first = None;
        let _ = guarded(|| {
            engine.scan(probe.., false, |key, _| {
                first = Some(key.to_vec());
                ControlFlow::Break(())
            })
        });
        first
    })
}
