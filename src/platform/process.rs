//! Looking at processes, proving which is which, and signalling them.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Read},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
    time::Duration,
};

use nix::{
    errno::Errno,
    time::{ClockId, clock_gettime},
    unistd::{Pid, SysconfVar, getpgid, sysconf},
};
use serde::{Deserialize, Serialize};

/// The unit of times in `/proc`: `USER_HZ` is 100 on every architecture in use.
const TICK: Duration = Duration::from_millis(10);

/// One process, as `/proc/PID/stat` shows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stat {
    pub pid: u32,
    pub parent: u32,
    pub session: u32,
    /// It has exited, and waits to be reaped.
    pub dead: bool,
    /// Its own, and that of the children it has reaped.
    pub cpu_time: Duration,
    pub resident_bytes: u64,
    born: u64,
}

impl Stat {
    /// None if there is no such process, or `pid` names a thread.
    pub fn of(pid: u32) -> Option<Self> {
        let mut buffer = [0; 1024];
        let length = File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut buffer).ok()?;
        Self::parse(pid, &buffer[..length])
    }

    fn parse(pid: u32, line: &[u8]) -> Option<Self> {
        // The name, in brackets, may hold anything.
        let rest = line.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<&str> = str::from_utf8(rest).ok()?.split_ascii_whitespace().collect();
        // Numbered as in proc_pid_stat(5). A thread's exit signal, field 38, is -1.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        field(38)?;
        Some(Self {
            pid,
            parent: field(4)? as u32,
            session: field(6)? as u32,
            dead: matches!(fields[0], "Z" | "X") && field(20)? <= 1,
            cpu_time: Duration::from_millis((14..=17).filter_map(field).sum::<u64>() * TICK.as_millis() as u64),
            resident_bytes: field(24)? * page_bytes(),
            born: field(22)?,
        })
    }

    pub fn identity(&self) -> Identity {
        Identity { pid: self.pid, born_by: self.born }
    }
}

pub fn page_bytes() -> u64 {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().expect("Linux always has a page size") as u64
}

pub fn pids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// A process's parent, that one's parent, and so on. None if one of them ended meanwhile.
pub fn ancestors(mut pid: u32) -> Option<Vec<u32>> {
    let mut ancestors = Vec::new();
    // Zero stands for whatever is outside this PID namespace.
    while pid != 0 {
        pid = Stat::of(pid).filter(|stat| !stat.dead && !ancestors.contains(&stat.parent))?.parent;
        ancestors.push(pid);
    }
    Some(ancestors)
}

/// Every process, by its parent.
pub struct Family(HashMap<u32, Vec<Stat>>);

impl Family {
    pub fn read() -> Self {
        let mut children = HashMap::<_, Vec<_>>::new();
        for stat in pids().filter_map(Stat::of) {
            children.entry(stat.parent).or_default().push(stat);
        }
        Self(children)
    }

    pub fn all(&self) -> impl Iterator<Item = &Stat> {
        self.0.values().flatten()
    }

    pub fn children(&self, pid: u32) -> &[Stat] {
        self.0.get(&pid).map_or(&[], Vec::as_slice)
    }

    /// Parents come before their children.
    pub fn descendants(&self, root: u32) -> Vec<Stat> {
        let mut found = self.children(root).to_vec();
        let mut next = 0;
        while let Some(&Stat { pid, .. }) = found.get(next) {
            // The table is not read in one instant, so a reused pid could lead back to the root.
            found.extend(self.children(pid).iter().filter(|child| child.pid != root && pid != root));
            next += 1;
        }
        found
    }
}

/// All beneath `root`, at a cost that follows their number and not the machine's. The kernel's lists of
/// children can leave one out while another exits, so a walk counts only if the next agrees with it.
/// Failing that, or on a kernel built without the lists, all of `/proc` is read.
pub fn descendants(root: u32) -> Vec<u32> {
    const WALKS: usize = 5;
    let mut last = None;
    for found in (0..WALKS).map_while(|_| walk_down(root)) {
        if last.as_ref() == Some(&found) {
            return found;
        }
        last = Some(found);
    }
    Family::read().descendants(root).iter().map(|stat| stat.pid).collect()
}

fn walk_down(root: u32) -> Option<Vec<u32>> {
    fs::metadata(format!("/proc/{root}/task/{root}/children")).ok()?;
    let (mut found, mut known, mut next) = (vec![root], HashSet::from([root]), 0);
    while let Some(pid) = found.get(next) {
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let listed = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            let children = listed.split_ascii_whitespace().filter_map(|child| child.parse::<u32>().ok());
            found.extend(children.filter(|child| known.insert(*child)));
        }
        next += 1;
    }
    Some(found.split_off(1))
}

/// Whether the two have one address space, as from a `vfork` until its `exec`. False if the kernel won't say.
pub fn share_memory(pid: u32, other: u32) -> bool {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: the call takes five integers.
    unsafe { libc::syscall(libc::SYS_kcmp, pid, other, KCMP_VM, 0_usize, 0_usize) == 0 }
}

/// Names one process within one boot: whatever takes its pid later is born later.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub pid: u32,
    /// In ticks since boot.
    born_by: u64,
}

impl Identity {
    /// Of a process that is known to hold `pid` at this moment. It costs no system call.
    pub fn of_living(pid: u32) -> Self {
        let uptime = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux always has a boot clock"));
        Self { pid, born_by: (uptime.as_millis() / TICK.as_millis()) as u64 }
    }

    pub fn matches(&self, stat: &Stat) -> bool {
        stat.pid == self.pid && stat.born <= self.born_by
    }

    pub fn is_alive(&self) -> bool {
        Stat::of(self.pid).is_some_and(|stat| self.matches(&stat) && !stat.dead)
    }

    /// None if it is gone. An error, such as a lack of descriptors, says nothing either way.
    pub fn open(&self) -> io::Result<Option<Handle>> {
        let Some(handle) = Handle::open(self.pid)? else { return Ok(None) };
        match fs::read(format!("/proc/{}/stat", self.pid)) {
            Ok(line) => {
                Ok(Stat::parse(self.pid, &line).filter(|stat| self.matches(stat) && !stat.dead).map(|_| handle))
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Does nothing if it is gone.
    pub fn signal(&self, signal: i32) {
        if let Ok(Some(handle)) = self.open() {
            handle.signal(signal);
        }
    }
}

/// A pidfd. It is readable once the process has exited.
#[derive(Debug)]
pub struct Handle(OwnedFd);

impl Handle {
    fn open(pid: u32) -> io::Result<Option<Self>> {
        // SAFETY: the call takes two integers.
        match Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }) {
            // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
            Ok(raw) => Ok(Some(Self(unsafe { OwnedFd::from_raw_fd(raw as RawFd) }))),
            // The last two mean that a thread has the number now.
            Err(Errno::ESRCH | Errno::EINVAL | Errno::ENOENT) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn signal(&self, signal: i32) {
        let no_details = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the call accepts a null pointer.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal, no_details, 0) };
    }
}

impl From<Handle> for OwnedFd {
    fn from(handle: Handle) -> Self {
        handle.0
    }
}

/// Signals each process that `list` names, and never one that took its pid since: each is pinned by
/// a pidfd, and must then still be listed.
pub fn signal_listed(list: impl Fn() -> Vec<u32>, signals: &[i32]) {
    const PINNED_AT_ONCE: usize = 512;
    for some in list().chunks(PINNED_AT_ONCE) {
        let pinned: Vec<_> = some.iter().filter_map(|&pid| Some((pid, Handle::open(pid).ok()??))).collect();
        let listed: HashSet<u32> = list().into_iter().collect();
        for (_, handle) in pinned.iter().filter(|(pid, _)| listed.contains(pid)) {
            signals.iter().for_each(|&signal| handle.signal(signal));
        }
    }
}

/// For a process that has not been reaped, so that its pid is still its own.
pub fn signal_unreaped(pid: u32, signal: i32) {
    // SAFETY: the call takes two integers.
    unsafe { libc::kill(pid as i32, signal) };
}

/// For a group whose leader has not been reaped. No process that is being forked escapes it.
pub fn signal_group(leader: u32, signal: i32) {
    // SAFETY: the call takes two integers.
    unsafe { libc::killpg(leader as i32, signal) };
}

pub fn group_of(pid: u32) -> Option<u32> {
    getpgid(Some(Pid::from_raw(pid as i32))).ok().map(|group| group.as_raw() as u32)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reaped {
    Child(u32, ExitStatus),
    NoneExited,
    Childless,
}

/// Reaps `pid`, or any child. nix's `waitpid` loses the status of a child that a real-time signal ended.
pub fn reap(pid: Option<u32>, wait: bool) -> Reaped {
    let (which, flags) = (pid.map_or(-1, |pid| pid as i32), libc::__WALL | if wait { 0 } else { libc::WNOHANG });
    let mut status = 0;
    loop {
        // SAFETY: `status` outlives the call.
        match Errno::result(unsafe { libc::waitpid(which, &mut status, flags) }) {
            Ok(0) => return Reaped::NoneExited,
            Ok(pid) => return Reaped::Child(pid as u32, ExitStatus::from_raw(status)),
            Err(Errno::EINTR) => {}
            Err(_) => return Reaped::Childless,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let tail: Vec<String> = (4..=52).map(|number| number.to_string()).collect();
        let line = format!("7 (a) Z 1 (b) S {}\n", tail.join(" "));
        let stat = Stat::parse(7, line.as_bytes()).unwrap();
        assert_eq!((stat.parent, stat.session, stat.born, stat.dead), (4, 6, 22, false));
    }

    #[test]
    fn descendants_are_found_beneath_any_thread_and_at_any_depth() {
        let mut command = Command::new("sh");
        command.args(["-c", "setsid sh -c 'echo $$; read line'; true"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        // A child is listed under the thread that made it, for as long as that lives.
        let check = move || {
            let mut child = command.spawn().unwrap();
            let grandchild = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
            let grandchild: u32 = grandchild.parse().unwrap();
            let (below, all) = (descendants(child.id()), descendants(std::process::id()));
            child.wait().unwrap();
            assert_eq!(below, [grandchild]);
            assert!(all.contains(&child.id()) && all.contains(&grandchild));
        };
        std::thread::spawn(check).join().unwrap();
    }

    #[test]
    fn an_identity_does_not_match_a_later_holder_of_its_pid() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let identity = Identity::of_living(child.id());
        let earlier = Identity { born_by: Stat::of(child.id()).unwrap().born - 1, ..identity };
        assert!(identity.is_alive() && !earlier.is_alive());
        earlier.signal(libc::SIGKILL);
        identity.signal(libc::SIGTERM);
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
        assert!(identity.open().unwrap().is_none());
    }
}
