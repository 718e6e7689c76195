//! Limits and stops through the real daemon, on every back end that the machine has.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    process::Command,
};

use nix::sys::signal::Signal;
use wharfd::model::{Container, ContainerRequest, ContainerState, Enforcer, Isolation, Node, Outcome, Reason, Until};
use wharfd::platform::process;

use crate::support::{
    Account, Daemon, Ran, Running, for_each_isolation, is_alive, is_root, keeper_of, send_signal, skip, until,
};

/// Touches this many MiB, and keeps them in use for good.
fn hog(mib: u32) -> String {
    format!("exec dd if=/dev/zero of=/dev/null bs={mib}M")
}

/// Holds this many MiB while it waits on a pipe, and writes the file `name` once it does. Its main
/// process is the one with the memory, and lasts until it is killed.
fn holder(mib: u32, name: &str) -> String {
    format!("exec dd if=/dev/zero bs={mib}M count=1 > >(head -c1 >/dev/null; echo $$ >{name}; exec sleep 999)")
}

fn on_each(test: impl Fn(&Daemon)) {
    for_each_isolation(|isolation| {
        let daemon = Daemon::builder().setting("isolation", isolation.as_str()).setting("stop_grace", "10m").start();
        assert_eq!(daemon.node().isolation, isolation);
        test(&daemon);
    });
}

fn submit(daemon: &Daemon, options: &[&str], script: &str) -> String {
    format!("{}/main", daemon.wharf([&["submit"], options, &["--", "bash", "-c", script]].concat()).line())
}

fn exec(daemon: &Daemon, allocation: &str, script: &str) -> String {
    daemon.wharf(["exec", allocation, "-d", "--", "bash", "-c", script]).line()
}

/// Like [`exec`], with a memory limit of its own.
fn exec_within(daemon: &Daemon, allocation: &str, memory: &str, script: &str) -> String {
    let (command, cwd) = (["bash", "-c", script].map(Into::into).into(), Some(daemon.dir().into()));
    let request = ContainerRequest { command, cwd, memory: memory.parse().ok(), ..Default::default() };
    daemon.client().allocation(allocation).start(&request).unwrap().id.to_string()
}

fn has_python(daemon: &Daemon) -> bool {
    Ran::of(&mut daemon.shell("command -v python3")).status.success()
}

fn container(daemon: &Daemon, id: &str) -> Container {
    let (allocation, name) = id.split_once('/').unwrap();
    daemon.client().allocation(allocation).container(name).get().unwrap()
}

fn outcome(daemon: &Daemon, id: &str) -> Outcome {
    until("it ends", || container(daemon, id).outcome)
}

fn pid_in(daemon: &Daemon, name: &str) -> u32 {
    until("it writes a pid", || daemon.read(name).strip_suffix('\n')?.parse().ok())
}

/// Files are cached only if they are on a disk, and the usual temporary directory may not be.
fn on_disk() -> tempfile::TempDir {
    tempfile::tempdir_in("/var/tmp").unwrap()
}

#[test]
fn no_descendant_is_left_once_the_resources_show_as_free() {
    on_each(|daemon| {
        let id =
            submit(daemon, &[], "(setsid sleep 999 & echo $! >orphan); setsid sleep 999 & echo $! >child; sleep 999");
        let pids = [pid_in(daemon, "orphan"), pid_in(daemon, "child")];
        let mut stop = daemon.spawn(["stop", &id]);
        until("its CPU is free", || daemon.node().allocated.cpu.0 == 0);
        assert!(!pids.into_iter().any(is_alive));
        stop.finish().ok();
    });
}

#[test]
fn what_a_command_leaves_running_is_killed_when_it_exits() {
    on_each(|daemon| {
        let left = daemon.wharf(["run", "--", "sh", "-c", "trap '' TERM; setsid sleep 999 & echo $!"]).line();
        assert!(!is_alive(left.parse().unwrap()));
    });
}

#[test]
fn a_tree_that_ignores_term_and_keeps_forking_is_killed_whole() {
    on_each(|daemon| {
        let script = "trap '' TERM; for i in {1..200}; do (setsid sleep 999 & echo $! >>pids); done; sleep 999";
        let id = submit(daemon, &[], script);
        until("it forks", || daemon.read("pids").lines().count() >= 5);
        daemon.wharf(["stop", "--grace", "50ms", &id]).ok();
        assert_eq!(outcome(daemon, &id).signal, Some(9));
        assert!(!daemon.read("pids").lines().any(|pid| is_alive(pid.parse().unwrap())));
    });
}

#[test]
fn a_stop_keeps_the_exit_code_of_a_command_that_traps_it() {
    on_each(|daemon| {
        let id = submit(daemon, &[], "trap 'exit 42' TERM; echo $$ >ready; while :; do sleep 0.1; done");
        pid_in(daemon, "ready");
        daemon.wharf(["stop", &id]).ok();
        let outcome = outcome(daemon, &id);
        assert_eq!((outcome.reason, outcome.exit_code), (Reason::Stopped, Some(42)));
    });
}

#[test]
fn a_hundred_commands_over_their_limit_all_say_oom() {
    on_each(|daemon| {
        // Polling acts late, and could let a hundred exhaust the machine. An emulated one stalls under as many.
        let array = if daemon.node().isolation == Isolation::Polling || in_guest() { "1-100%10" } else { "1-100" };
        let application = daemon
            .wharf(["submit", "--array", array, "--cpu", "0.01", "--mem", "32M", "--", "sh", "-c", &hog(200)])
            .line();
        daemon.client().application(&application).wait(Until::Finished).unwrap();
        let listed = daemon
            .http(&format!("GET /v1/allocations?application={application}&state=all&limit=200"), "")
            .is(200)
            .json();
        let reasons =
            listed["allocations"].as_array().unwrap().iter().map(|task| &task["containers"][0]["outcome"]["reason"]);
        assert_eq!(reasons.collect::<Vec<_>>(), ["oom"; 100]);
    });
}

#[test]
fn neither_exit_137_nor_a_forced_stop_nor_a_siblings_oom_is_an_oom() {
    on_each(|daemon| {
        let allocation = daemon.wharf(["alloc", "--mem", "48M"]).line();
        let clean = exec(daemon, &allocation, "trap 'exit 1' TERM; echo $$ >clean; while :; do sleep 0.1; done");
        let stubborn = exec(daemon, &allocation, "trap '' TERM; echo $$ >stubborn; exec sleep 999");
        assert!(is_alive(pid_in(daemon, "clean")) && is_alive(pid_in(daemon, "stubborn")));
        assert_eq!(outcome(daemon, &exec(daemon, &allocation, &hog(200))).reason, Reason::Oom);

        assert_eq!(outcome(daemon, &exec(daemon, &allocation, "exit 137")), Outcome::exited(137));
        assert_eq!(outcome(daemon, &exec(daemon, &allocation, "kill -KILL $$")).reason, Reason::Signaled);
        daemon.wharf(["stop", &clean]).ok();
        daemon.wharf(["stop", "--grace", "50ms", &stubborn]).ok();
        let ends = [clean, stubborn].map(|id| outcome(daemon, &id)).map(|end| (end.reason, end.exit_code, end.signal));
        assert_eq!(ends, [(Reason::Stopped, Some(1), None), (Reason::Stopped, None, Some(9))]);
    });
}

#[test]
fn file_cache_kills_nothing_and_is_shown_apart() {
    on_each(|daemon| {
        let directory = on_disk();
        let file = directory.path().join("big").display().to_string();
        let script = format!(
            "for part in {{0..15}}; do dd if=/dev/zero of={file} bs=1M count=64 seek=$((part * 64)) || exit; echo >>steps; done
             for part in {{0..15}}; do dd if={file} of=/dev/null bs=1M count=64 skip=$((part * 64)) || exit; echo >>steps; done; exec sleep 999"
        );
        let id = submit(daemon, &["--mem", "256M"], &script);
        for step in 1..=32 {
            until("it has written or read a part", || {
                assert_eq!(container(daemon, &id).outcome, None);
                daemon.read("steps").len() >= step
            });
        }
        // Without cgroups, cache is nobody's.
        let least_cache = if daemon.node().isolation == Isolation::Polling { 0 } else { 64 << 20 };
        let usage = || daemon.allocation(id.split_once('/').unwrap().0).usage;
        let usage = until("its cache shows", || usage().filter(|usage| usage.cache_bytes > least_cache));
        assert!(usage.memory_bytes < 32 << 20, "{usage:?}");
        assert_eq!(container(daemon, &id).state, ContainerState::Running);
    });
}

#[test]
fn the_keeper_is_not_charged_to_work_that_prints_without_pause() {
    on_each(|daemon| {
        let id = submit(daemon, &["--mem", "50M"], "exec dd if=/dev/zero bs=42M count=4");
        assert_eq!(outcome(daemon, &id), Outcome::exited(0));
    });
}

#[test]
fn memory_is_limited_while_the_daemon_is_down() {
    for_each_isolation(|isolation| {
        let mut daemon = Daemon::builder().setting("isolation", isolation.as_str()).start();
        let id = submit(
            &daemon,
            &["--mem", "32M"],
            &format!("echo $$ >pid; until [ -e go ]; do sleep 0.05; done; {}", hog(200)),
        );
        let pid = pid_in(&daemon, "pid");
        daemon.kill();
        daemon.write("go", "");
        until("it is killed", || !is_alive(pid));
        daemon.start_again();
        assert_eq!(outcome(&daemon, &id).reason, Reason::Oom);
    });
}

#[test]
fn a_container_with_a_limit_of_its_own_overruns_alone() {
    on_each(|daemon| {
        let allocation = daemon.wharf(["alloc", "--mem", "400M"]).line();
        let limited = |memory: &str, script: &str| exec_within(daemon, &allocation, memory, script);
        let larger = exec(daemon, &allocation, &holder(150, "larger"));
        pid_in(daemon, "larger");
        let end = outcome(daemon, &limited("32M", &hog(100)));
        assert_eq!((end.reason, end.message.as_str()), (Reason::Oom, "ran out of memory; its limit is 32 MiB"));
        // The leaf of a small limit must not pass it on to the next container.
        assert!(outcome(daemon, &limited("32M", "true")).succeeded());
        for memory in ["200M", "none"] {
            assert!(outcome(daemon, &limited(memory, &format!("{} count=20", hog(100)))).succeeded(), "{memory}");
        }
        assert_eq!(container(daemon, &larger).state, ContainerState::Running);
    });
}

#[test]
fn an_oom_names_the_allocations_limit_when_that_is_the_one_that_was_hit() {
    on_each(|daemon| {
        let allocation = daemon.wharf(["alloc", "--mem", "100M"]).line();
        exec(daemon, &allocation, &holder(30, "smaller"));
        pid_in(daemon, "smaller");
        let end = outcome(daemon, &exec_within(daemon, &allocation, "95M", &hog(85)));
        assert!(end.message.starts_with("ran out of memory; its allocation's limit is 100 MiB"), "{end:?}");
    });
}

#[test]
fn polling_kills_no_sibling_for_the_memory_of_a_container_that_it_has_just_killed() {
    let daemon = &Daemon::builder().setting("isolation", "polling").start();
    let allocation = daemon.wharf(["alloc", "--mem", "200M"]).line();
    let larger = exec(daemon, &allocation, &holder(150, "larger"));
    pid_in(daemon, "larger");
    let script = format!("echo $$ >waiting; until [ -e go ]; do sleep 0.05; done; {}", holder(120, "held"));
    let victim = exec_within(daemon, &allocation, "32M", &script);
    // So that one look finds both limits passed.
    let keeper = keeper_of(pid_in(daemon, "waiting"));
    send_signal(keeper, Signal::SIGSTOP);
    daemon.write("go", "");
    pid_in(daemon, "held");
    send_signal(keeper, Signal::SIGCONT);
    assert_eq!(outcome(daemon, &victim).reason, Reason::Oom);
    daemon.wharf(["stop", &larger]).ok();
    let end = outcome(daemon, &larger);
    assert_eq!((end.reason, end.signal), (Reason::Stopped, Some(15)));
}

#[test]
fn polling_counts_memory_once_while_the_child_of_a_vfork_shares_it() {
    let daemon = &Daemon::builder().setting("isolation", "polling").start();
    if !has_python(daemon) {
        return if in_guest() { leave_to_host() } else { skip("needs python3") };
    }
    // The child waits to open a pipe, which comes before its `exec`.
    let program = "import os; held = b'x' * (100 << 20); os.mkfifo('gate'); print(os.getpid(), flush=True); \
        os.posix_spawn('/bin/true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 9, 'gate', os.O_RDONLY, 0)])";
    let allocation = daemon.wharf(["alloc", "--mem", "1G"]).line();
    let spawner = exec_within(daemon, &allocation, "160M", &format!("exec python3 -c \"{program}\" >pid"));
    let pid = pid_in(daemon, "pid");
    until("it has a child", || !process::descendants(pid).is_empty() || !is_alive(pid));
    // This proves that the keeper has looked since.
    assert_eq!(outcome(daemon, &exec_within(daemon, &allocation, "32M", &hog(100))).reason, Reason::Oom);
    let _open = fs::File::options().read(true).write(true).open(daemon.path("gate")).unwrap();
    assert_eq!(outcome(daemon, &spawner), Outcome::exited(0));
}

#[test]
fn on_a_kernel_without_openat2_the_daemon_says_which_it_needs() {
    let daemon = Daemon::builder().prepare();
    if !has_python(&daemon) {
        return if in_guest() { leave_to_host() } else { skip("needs python3") };
    }
    // A seccomp filter answers call 437 with ENOSYS, as a kernel before 5.6 does.
    let old_kernel = "import ctypes, os, struct
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 437), (6, 0, 0, 0x50000 + 38), (6, 0, 0, 0x7fff0000)]
code = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *step) for step in steps))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack('HP', len(steps), ctypes.addressof(code))) == 0
os.execvp('wharf', ['wharf', 'daemon'])";
    daemon.binary();
    Ran::of(daemon.program("python3", None).args(["-c", old_kernel])).exits(1).says("needs Linux 5.6 or later");
    assert!(!daemon.state_dir().exists());
}

#[test]
fn a_scratch_directory_is_its_containers_alone_and_goes_with_it() {
    let daemon = Daemon::builder().start();
    let allocation = daemon.client().allocation(daemon.wharf(["alloc"]).line());
    let command = ["sh", "-c", "test -z \"$(ls)\" && touch mine && test \"$WHARF_INDEX $WHARF_ITEM\" = '7 a b'"];
    let (command, index, item) = (command.map(Into::into).into(), Some(7), Some("a b".into()));
    let request = ContainerRequest { command, scratch: true, index, item, ..Default::default() };
    for started in [allocation.start(&request).unwrap(), allocation.start(&request).unwrap()] {
        assert_eq!(outcome(&daemon, &started.id.to_string()), Outcome::exited(0));
        until("its directory is removed", || !started.cwd.as_ref().unwrap().as_path().exists());
    }
}

#[test]
fn siblings_share_one_limit_and_the_allocation_outlives_an_oom() {
    on_each(|daemon| {
        let allocation = daemon.wharf(["alloc", "--mem", "100M"]).line();
        let first = exec(daemon, &allocation, &holder(60, "first"));
        pid_in(daemon, "first");
        let second = exec(daemon, &allocation, &holder(60, "second"));
        let end =
            until("one of them ends", || [&first, &second].into_iter().find_map(|id| container(daemon, id).outcome));
        assert_eq!(end.reason, Reason::Oom);
        assert_eq!(daemon.wharf(["exec", &allocation, "--", "echo", "still here"]).line(), "still here");
    });
}

#[test]
fn stopping_one_sibling_ends_its_tree_and_leaves_the_other_alone() {
    on_each(|daemon| {
        let allocation = daemon.wharf(["alloc"]).line();
        let tree = |name| exec(daemon, &allocation, &format!("(setsid sleep 999 & echo $! >{name}); sleep 999"));
        let [first, second] = ["first", "second"].map(tree);
        let orphans = ["first", "second"].map(|name| pid_in(daemon, name));
        daemon.wharf(["stop", &first]).ok();
        assert_eq!(orphans.map(is_alive), [false, true]);
        assert_eq!(container(daemon, &second).state, ContainerState::Running);
    });
}

#[test]
fn the_kernel_caps_cpu_and_processes() {
    for_each_isolation(|isolation| {
        let daemon = Daemon::builder().setting("isolation", isolation.as_str()).setting("max_processes", 8).start();
        let enforcement = daemon.node().enforcement;
        if enforcement.processes == Enforcer::Kernel {
            let forks = "for i in 1 2 3 4 5 6 7 8 9 10 11 12; do sleep 999 & echo $i; done";
            assert!(daemon.wharf(["run", "--", "sh", "-c", forks]).text().lines().count() < 8);
        }
        if enforcement.cpu_cap == Enforcer::Kernel {
            let spin = "TIMEFORMAT=%P; { time while ((SECONDS < 3)); do :; done; } 2>&1";
            let percent = daemon.wharf(["run", "--cpu", "0.05", "--cpu-cap", "--", "bash", "-c", spin]).line();
            assert!(percent.parse::<f64>().unwrap() < 10.0, "{percent}");
        }
    });
}

fn assert_polls(daemon: &Daemon) {
    let node: Node = daemon.wharf(["node", "--json"]).json();
    assert_eq!((node.isolation, node.enforcement.memory), (Isolation::Polling, Enforcer::Polling));
    assert_eq!((node.enforcement.cpu_cap, node.enforcement.processes), (Enforcer::Nobody, Enforcer::Nobody));
    daemon.wharf(["run", "--mem", "32M", "--", "sh", "-c", &hog(200)]).exits(137).says("memory");
    assert_eq!(daemon.wharf(["run", "--mem", "32M", "--", "echo", "hello"]).line(), "hello");
}

#[test]
fn with_no_cgroup_to_use_it_polls_and_says_what_it_cannot_enforce() {
    let builder = Daemon::builder();
    assert_polls(
        &if is_root() { builder.user(Account::FIRST) } else { builder.setting("cgroup", "/not/there") }.start(),
    );
}

/// Only there may a test change mounts, or make cgroups beside its own.
fn in_guest() -> bool {
    std::env::var_os("WHARF_TEST_GUEST").is_some()
}

/// Unlike `skip` it is no failure in CI, which also runs the guest.
fn leave_to_guest() {
    leave("tests/guest/run runs it");
}

fn leave_to_host() {
    leave("it runs outside the guest");
}

fn leave(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    io::stderr().write_all(format!("\nSKIPPED {test}: {why}\n").as_bytes()).unwrap();
}

/// Runs `setup` in a shell, which then becomes the daemon.
fn start_after(daemon: &Daemon, wrapper: &[&str], setup: &str) -> Running {
    let mut command: Command = daemon.program(wrapper[0], None);
    command.args(&wrapper[1..]).args(["sh", "-ec", &format!("{setup}; exec \"$0\" daemon")]).arg(daemon.binary());
    let running = Running::start(&mut command);
    until("the daemon answers", || daemon.client().node().is_ok());
    running
}

#[test]
fn under_a_read_only_cgroup_tree_it_polls() {
    if !in_guest() || !is_root() {
        return leave_to_guest();
    }
    let daemon = Daemon::builder().prepare();
    // With `bind`, only this namespace's view changes, and not the hierarchy itself.
    let _running = start_after(&daemon, &["unshare", "--mount"], "mount -o remount,bind,ro /sys/fs/cgroup");
    assert_polls(&daemon);
}

#[test]
fn on_v2_it_makes_room_in_its_own_cgroup_but_never_moves_a_stranger() {
    if !in_guest() {
        return leave_to_guest();
    }
    // Leaves the controllers enabled for children of the test's base cgroup.
    drop(Daemon::start());
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let base = own.trim().trim_start_matches("0::").trim_end_matches("/wharf-daemon");
    let scope =
        Path::new("/sys/fs/cgroup").join(base.trim_start_matches('/')).join(format!("scope-{}", std::process::id()));
    fs::create_dir(&scope).unwrap();
    let join = format!("echo 0 >{}/cgroup.procs", scope.display());
    for crowded in [true, false] {
        let daemon = Daemon::builder().prepare();
        let stranger = crowded.then(|| Running::start(&mut daemon.shell(&format!("{join}; echo in; exec sleep 999"))));
        stranger.iter().for_each(|stranger| stranger.until_prints("in"));
        let _running = start_after(&daemon, &["env"], &join);
        assert_eq!(daemon.node().isolation, if crowded { Isolation::Polling } else { Isolation::CgroupV2 });
        assert_eq!(scope.join("wharf-daemon").exists(), !crowded);
        assert_eq!(outcome(&daemon, &submit(&daemon, &["--mem", "32M"], &hog(200))).reason, Reason::Oom);
        Ran::of(&mut daemon.command(["shutdown"])).ok();
    }
    until("its cgroups are empty", || {
        fs::remove_dir(scope.join("wharf-daemon")).ok();
        fs::remove_dir(&scope).is_ok()
    });
}
