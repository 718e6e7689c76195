//! Starting a program, `vfork`-style: the child borrows this process's memory until it executes.
//!
//! The caller must be a [helper](super::helper): one thread, every signal blocked, none handled, and
//! every descriptor set to close on exec.

use std::{
    cell::Cell,
    ffi::{CStr, CString, c_char, c_int, c_void},
    fs::File,
    io::{self, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::fs::FileExt,
    },
    ptr,
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, openat},
    sys::{prctl, signal::SigSet, stat::Mode},
};

use super::{process, rlimits::Change};
use crate::model::User;

const SHELL: &CStr = c"/bin/sh";

pub struct Program<'a> {
    /// Where to look for it, in order.
    pub paths: Vec<CString>,
    pub arguments: Vec<CString>,
    /// `NAME=value` entries, each ended by a NUL.
    pub environment: &'a [u8],
    pub cwd: CString,
    /// None to stay who we are.
    pub user: Option<&'a User>,
    /// A limit on its tree alone. Zero is none.
    pub memory_bytes: u64,
    pub umask: u32,
    pub rlimits: Vec<Change>,
    /// None may be a standard descriptor of this process.
    pub streams: [BorrowedFd<'a>; 3],
    /// Standard input becomes its controlling terminal.
    pub terminal: bool,
}

/// How a new process gets into its cgroups.
pub enum Entry {
    None,
    /// A cgroup v2 directory.
    Directory(File),
    /// Files to which the child writes `0`. A thread that moves itself by v1's `tasks` takes no global lock.
    Files(Vec<File>),
}

pub struct Placement<'a> {
    pub entry: &'a Entry,
    pub oom_score: i32,
    /// Run under `SCHED_IDLE`.
    pub idle: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Step {
    Fork,
    Cgroup,
    Streams,
    Rlimits,
    User,
    Directory,
    Execute,
    /// The file is there, but not the interpreter or loader that it names.
    Interpreter,
    /// The reaper that was to start it died without saying whether it had.
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct SpawnError {
    pub step: Step,
    pub errno: i32,
}

impl Step {
    pub fn failed(self, error: impl Into<io::Error>) -> SpawnError {
        SpawnError { step: self, errno: error.into().raw_os_error().unwrap_or(libc::EIO) }
    }
}

pub struct Spawner {
    /// `oom_score_adj`. A child inherits it, and to set our own costs less than to open the child's.
    score_file: File,
    own_score: i32,
}

impl Spawner {
    pub fn new() -> io::Result<Self> {
        let mut score_file = File::options().read(true).write(true).open("/proc/self/oom_score_adj")?;
        let mut text = String::new();
        score_file.read_to_string(&mut text)?;
        Ok(Self { score_file, own_score: text.trim().parse().map_err(io::Error::other)? })
    }

    /// `score`, raised if need be to stay above this process's own.
    pub fn score_above(&self, score: i32) -> i32 {
        score.max(self.own_score + 1).min(1_000)
    }

    /// Returns once the program runs, as the leader of a new session.
    pub fn spawn(&self, program: &Program, placement: &Placement) -> Result<u32, SpawnError> {
        // The shell comes first, for a script that names no interpreter.
        let arguments = [SHELL].into_iter().chain(program.arguments.iter().map(CString::as_c_str));
        let mut rest = program.environment;
        let entries = std::iter::from_fn(|| {
            CStr::from_bytes_until_nul(rest).ok().inspect(|entry| rest = &rest[entry.count_bytes() + 1..])
        });
        let mut child = Child {
            program,
            arguments: arguments.map(CStr::as_ptr).chain([ptr::null()]).map(Cell::new).collect(),
            environment: entries.map(CStr::as_ptr).chain([ptr::null()]).collect(),
            joins: if let Entry::Files(files) = placement.entry { files } else { &[] },
            idle: placement.idle,
            failure: Cell::new(None),
        };
        let cgroup = if let Entry::Directory(directory) = placement.entry { Some(directory) } else { None };
        let procs;
        self.set_score(self.score_above(placement.oom_score));
        let mut cloned = clone3(&child, cgroup);
        // Older kernels, and the seccomp filters of container engines.
        if let Err(Errno::ENOSYS | Errno::E2BIG | Errno::EPERM) = cloned {
            let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
            cloned = match cgroup.map(|directory| openat(directory, "cgroup.procs", flags, Mode::empty())) {
                None => clone(&child),
                Some(Err(errno)) => Err(errno),
                Some(Ok(file)) => {
                    procs = [File::from(file)];
                    child.joins = &procs;
                    clone(&child)
                }
            };
        }
        self.set_score(self.own_score);
        if program.user.is_some() {
            // The child's change of user marked the memory that it shared with us.
            _ = prctl::set_dumpable(true);
        }
        let pid = cloned.map_err(|errno| match errno {
            Errno::EAGAIN | Errno::ENOMEM => Step::Fork.failed(errno),
            _ => Step::Cgroup.failed(errno),
        })?;
        child.failure.get().map_or(Ok(pid), |failure| {
            process::reap(Some(pid), true);
            Err(failure)
        })
    }

    /// A score that can't be set is no reason to refuse work.
    fn set_score(&self, score: i32) {
        _ = self.score_file.write_at(score.to_string().as_bytes(), 0);
    }
}

/// All that the child uses. It may not allocate, lock or panic.
struct Child<'a> {
    program: &'a Program<'a>,
    arguments: Vec<Cell<*const c_char>>,
    environment: Vec<*const c_char>,
    joins: &'a [File],
    idle: bool,
    failure: Cell<Option<SpawnError>>,
}

impl Child<'_> {
    fn prepare(&self) -> Result<(), SpawnError> {
        let check = |step: Step, result: c_int| Errno::result(result).map(drop).map_err(|errno| step.failed(errno));
        let program = self.program;
        for file in self.joins {
            nix::unistd::write(file, b"0").map_err(|errno| Step::Cgroup.failed(errno))?;
        }
        // SAFETY: these are plain system calls on integers, and on memory that the suspended parent keeps alive.
        // With one thread, libc's set*id functions are no more than that either.
        unsafe {
            for (target, stream) in (0..).zip(program.streams) {
                check(Step::Streams, libc::dup2(stream.as_raw_fd(), target))?;
            }
            check(Step::Streams, libc::setsid())?;
            if program.terminal {
                check(Step::Streams, libc::ioctl(0, libc::TIOCSCTTY, 0))?;
            }
            libc::umask(program.umask);
            for change in &program.rlimits {
                change.apply().map_err(|errno| Step::Rlimits.failed(errno))?;
            }
            if let Some(user) = program.user {
                check(Step::User, libc::setgroups(user.groups.len(), user.groups.as_ptr()))?;
                check(Step::User, libc::setresgid(user.gid, user.gid, user.gid))?;
                check(Step::User, libc::setresuid(user.uid, user.uid, user.uid))?;
            }
            check(Step::Directory, libc::chdir(program.cwd.as_ptr()))?;
        }
        if self.idle {
            set_idle(0, true);
        }
        SigSet::empty().thread_set_mask().map_err(|errno| Step::Streams.failed(errno))
    }

    /// Searches as `execvp` does, except that a directory the user can't enter counts as empty.
    fn execute(&self) -> SpawnError {
        let (arguments, environment) = (self.arguments.as_ptr().cast::<*const c_char>(), self.environment.as_ptr());
        let searching = self.program.paths.len() > 1;
        let mut failure = Step::Execute.failed(Errno::ENOENT);
        for path in &self.program.paths {
            // SAFETY: both arrays end in null, and point at strings that the suspended parent keeps alive.
            // A `Cell` has the layout of what it holds, and `arguments` has at least two entries.
            unsafe { libc::execve(path.as_ptr(), arguments.add(1), environment) };
            let errno = Errno::last();
            // SAFETY: `path` is a C string.
            let exists = || unsafe { libc::access(path.as_ptr(), libc::F_OK) } == 0;
            match errno {
                Errno::ENOEXEC => {
                    self.arguments[1].set(path.as_ptr());
                    // SAFETY: as for the first call.
                    unsafe { libc::execve(SHELL.as_ptr(), arguments, environment) };
                    return Step::Execute.failed(errno);
                }
                Errno::ENOENT if exists() => failure = Step::Interpreter.failed(errno),
                Errno::EACCES if !searching || exists() => failure = Step::Execute.failed(errno),
                Errno::ENOENT | Errno::EACCES | Errno::ENOTDIR | Errno::ESTALE | Errno::ENODEV => {}
                _ => return Step::Execute.failed(errno),
            }
        }
        failure
    }
}

extern "C" fn run_child(child: *mut c_void) -> c_int {
    // SAFETY: both callers pass a `Child`, which the suspended parent keeps alive.
    let child = unsafe { &*child.cast::<Child>() };
    child.failure.set(Some(child.prepare().err().unwrap_or_else(|| child.execute())));
    // SAFETY: it ends the child and touches none of the memory that it shares.
    unsafe { libc::_exit(127) }
}

/// libc has no wrapper for `clone3`, which alone can start a process inside a cgroup.
#[cfg(target_arch = "x86_64")]
fn clone3(child: &Child, cgroup: Option<&File>) -> nix::Result<u32> {
    const INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: the struct holds only integers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | cgroup.map_or(0, |_| INTO_CGROUP);
    arguments.exit_signal = libc::SIGCHLD as u64;
    arguments.cgroup = cgroup.map_or(0, |directory| directory.as_raw_fd() as u64);
    let result: i64;
    // SAFETY: the child runs on our stack, below all that is in use (the block does not claim `nostack`), and
    // never returns. We are suspended until it has executed or exited.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {run}",
            "2:",
            run = sym run_child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of::<libc::clone_args>(),
            in("rdx") ptr::from_ref(child),
            out("rcx") _,
            out("r11") _,
        );
    }
    u32::try_from(result).map_err(|_| Errno::from_raw(-result as i32))
}

#[cfg(not(target_arch = "x86_64"))]
fn clone3(_: &Child, _: Option<&File>) -> nix::Result<u32> {
    Err(Errno::ENOSYS)
}

/// Not inlined, so that its stack is touched only where it is needed.
#[inline(never)]
fn clone(child: &Child) -> nix::Result<u32> {
    let mut stack = MaybeUninit::<[u128; 2_048]>::uninit();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the stack is aligned, and ample for a child that calls no deep function. It and `child` stay
    // alive, since we are suspended until the child has executed or exited.
    let pid = unsafe {
        libc::clone(run_child, stack.as_mut_ptr().add(1).cast(), flags, ptr::from_ref(child).cast_mut().cast())
    };
    Errno::result(pid).map(|pid| pid as u32)
}

/// Moves a thread (0 for this one) into or out of `SCHED_IDLE`. Without privilege, the way out
/// is open only if `RLIMIT_NICE` is 20 or more.
pub(super) fn set_idle(thread: u32, idle: bool) {
    let policy = if idle { libc::SCHED_IDLE } else { libc::SCHED_OTHER };
    let priority: c_int = 0;
    // SAFETY: the kernel's `sched_param` is one integer, which outlives the call.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, thread, policy, &raw const priority) };
}
