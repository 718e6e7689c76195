//! Finding which functions a session calls.

use std::{
    collections::{BTreeMap, HashSet},
    error::Error,
    fs::{self, File},
    io::Write,
    os::unix::fs::FileExt,
    path::Path,
    process::{Command, Stdio},
};

use nix::{
    sys::{
        ptrace::{self, Options},
        signal::Signal,
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const BREAKPOINT: u8 = 0xcc;
/// By a process's first argument. Those that start most often come first, and all others last.
const RANKS: [&str; 3] = ["run", "--zygote", "daemon"];

/// It waits for a line of input, by when it is traced. What an idle daemon runs comes before what a busy one does,
/// and the short grace makes a keeper check on the daemon.
const SESSION: &str = r#"
read traced
"$0" daemon --config /dev/null --cpu 2 --leak-grace 8s 2>/dev/null &
trap '"$0" shutdown --stop-all; wait' EXIT
until [ -S "$WHARF_STATE_DIR/wharf.sock" ]; do kill -0 $!; sleep 0.1; done
"$0" run --mem 256M -- true
sleep 3
"$0" submit --wait --mem 256M --array 1-1000 -- true
held=$("$0" alloc --mem 256M)
"$0" exec "$held" -- true
"$0" wait "$("$0" exec "$held" -d -- true)"
"$0" submit --wait -- echo line
"$0" submit -- sleep 60
sleep 5
"$0" ps
"$0" node
"#;

pub fn names_in_use(program: &Path) -> Outcome<Vec<String>> {
    let (program, state_dir) = (program.canonicalize()?, tempfile::tempdir()?);
    let functions = functions(&program)?;
    let mut session = Command::new("sh");
    session.args(["-ec", SESSION]).arg(&program).env("WHARF_STATE_DIR", state_dir.path());
    let mut shell = session.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    let root = Pid::from_raw(shell.id() as i32);
    let children = Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
    ptrace::seize(root, children | Options::PTRACE_O_TRACEEXEC)?;
    shell.stdin.take().ok_or("the shell has no input")?.write_all(b"\n")?;

    let mut tracer = Tracer { program: &program, functions: &functions, code: Vec::new(), calls: Vec::new() };
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::__WALL)) {
        // A process may be killed at any moment, and then each of these calls fails.
        match status {
            WaitStatus::Exited(pid, 1..) if pid == root => return Err("the session failed".into()),
            WaitStatus::PtraceEvent(pid, _, event) => {
                if event == libc::PTRACE_EVENT_EXEC {
                    _ = tracer.plant(pid);
                }
                _ = ptrace::cont(pid, None);
            }
            WaitStatus::Stopped(pid, signal) => {
                let ours = signal == Signal::SIGTRAP && tracer.hit(pid).is_ok();
                _ = ptrace::cont(pid, (!ours).then_some(signal));
            }
            _ => {}
        }
    }
    tracer.calls.sort_by_key(|(rank, _)| *rank);
    let (names, mut seen) = (tracer.calls.iter().map(|(_, address)| bare(&functions[address])), HashSet::new());
    Ok(names.filter(|name| seen.insert(*name)).map(String::from).collect())
}

fn functions(program: &Path) -> Outcome<BTreeMap<u64, String>> {
    let listing = String::from_utf8(Command::new("nm").arg("--format=sysv").arg(program).output()?.stdout)?;
    let function = |line: &str| match line.split('|').map(str::trim).collect::<Vec<_>>()[..] {
        [name, address, "t" | "T", "FUNC", ..] => Some((u64::from_str_radix(address, 16).ok()?, name.to_owned())),
        _ => None,
    };
    Ok(listing.lines().filter_map(function).collect())
}

/// A name without the number that differs between builds.
fn bare(name: &str) -> &str {
    let hash = name.rfind("17h").filter(|_| name.starts_with("_ZN")).unwrap_or(0);
    &name[..name[hash..].find('.').map_or(name.len(), |dot| hash + dot)]
}

struct Tracer<'a> {
    program: &'a Path,
    functions: &'a BTreeMap<u64, String>,
    /// From the first function to the last, without breakpoints.
    code: Vec<u8>,
    /// Each function's address, with the rank of the process that called it.
    calls: Vec<(usize, u64)>,
}

impl Tracer<'_> {
    fn start(&self) -> u64 {
        self.functions.keys().next().copied().unwrap_or(0)
    }

    fn plant(&mut self, pid: Pid) -> Outcome {
        if fs::read_link(format!("/proc/{pid}/exe"))? != self.program {
            return Ok(());
        }
        let (memory, start) = (memory(pid)?, self.start());
        let last = self.functions.keys().next_back().ok_or("the program has no symbols")?;
        self.code.resize((last - start) as usize + 1, 0);
        memory.read_exact_at(&mut self.code, start)?;
        let mut planted = self.code.clone();
        self.functions.keys().for_each(|address| planted[(address - start) as usize] = BREAKPOINT);
        Ok(memory.write_all_at(&planted, start)?)
    }

    /// Notes the call, and takes the breakpoint out of this process.
    fn hit(&mut self, pid: Pid) -> Outcome {
        let mut registers = ptrace::getregs(pid)?;
        registers.rip -= 1;
        let address = registers.rip;
        self.functions.get(&address).ok_or("not one of our breakpoints")?;
        memory(pid)?.write_all_at(&[self.code[(address - self.start()) as usize]], address)?;
        ptrace::setregs(pid, registers)?;
        let arguments = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let rank = RANKS.iter().position(|role| arguments.split('\0').nth(1) == Some(role));
        self.calls.push((rank.unwrap_or(RANKS.len()), address));
        Ok(())
    }
}

fn memory(pid: Pid) -> std::io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))
}
