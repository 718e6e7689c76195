//! What a program is given, and how its failures are told.

use std::{
    fs::{self, File, Permissions},
    io::{BufRead, BufReader, Write},
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        net::UnixStream,
    },
    sync::Arc,
    time::Duration,
};

use wharfd::{
    keeper::{Attachment, Cwd, KeeperError},
    model::{AllocationId, Attached, Outcome, Reason, Rlimit, RunId, TerminalSize},
    platform::{clock, users},
};

use super::rig::Rig;
use crate::support::{Account, back_ends, for_each_isolation, is_alive, is_root, skip};

#[test]
fn a_program_gets_what_its_launch_names_and_nothing_else() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let run = rig.script_with(1, "echo $(umask) $(ulimit -n) >said; exec sleep 999", |start| {
            start.launch.env = Arc::new([("A".into(), "base".into()), ("B".into(), "b=\n".into())].into());
            start.launch.extra_env = vec![("A".into(), "extra".into())];
            start.launch.umask = 0o027;
            start.launch.rlimits.insert(Rlimit::Nofile, (Some(77), Some(99)));
        });
        rig.until("it reports", |_| rig.read("said") == "0027 77\n");
        rig.stop(run, Duration::ZERO);

        let mut start = rig.request(2, &["sleep", "999"]);
        start.launch.extra_env = vec![("PATH".into(), "/nowhere".into()), ("PATH".into(), "/bin".into())];
        let pid = rig.running(rig.start(start));
        let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        rig.until("it sleeps", |_| read("cmdline").starts_with("sleep") && read("stat").contains(") S "));
        assert_eq!(read("environ"), "PATH=/bin\0");
        assert_eq!(fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(), 3);
        for mask in ["SigBlk", "SigIgn"] {
            assert!(read("status").contains(&format!("{mask}:\t0000000000000000")), "{}", read("status"));
        }
    });
}

#[test]
fn failures_to_start_name_their_cause() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        for (name, text, mode) in [("plain", "exit 7", 0o755), ("data", "", 0o644), ("odd", "#!/no/such\n", 0o755)] {
            fs::write(rig.path(name), text).unwrap();
            fs::set_permissions(rig.path(name), Permissions::from_mode(mode)).unwrap();
        }
        let run = |command| rig.outcome(rig.start(rig.request(1, &[command])));
        for (command, code, why) in
            [("absent", 127, "not found"), ("./data", 126, "denied"), ("./odd", 127, "interpreter")]
        {
            let outcome = run(command);
            assert_eq!((outcome.reason, outcome.exit_code), (Reason::FailedToStart, Some(code)));
            assert!(outcome.message.contains(command) && outcome.message.contains(why), "{outcome:?}");
        }
        assert_eq!(run("./plain"), Outcome::exited(7));
        let outcome = rig.outcome(rig.script_with(1, "", |start| start.launch.cwd = Cwd::Given("/no/such".into())));
        assert!(outcome.exit_code.is_none() && outcome.message.contains("/no/such"), "{outcome:?}");
        assert_eq!(rig.outcome(rig.script(1, "kill -40 $$")).signal, Some(40));
    });
}

#[test]
fn another_users_work_has_that_users_rights_and_a_private_directory() {
    if !is_root() {
        return skip("needs root");
    }
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let user = Arc::new(users::by_uid(Account::FIRST.uid, Account::FIRST.gid).unwrap());
        let private = rig.settings.state_dir.join("work/1");
        let script = format!("echo $(id -u) $(id -G) >{} && echo hi >/dev/stdout", rig.path("said").display());
        let run = rig.script_with(1, &script, |start| {
            (start.launch.user, start.launch.cwd) = (user.clone(), Cwd::Private(private.clone()));
        });
        assert_eq!((rig.outcome(run), rig.read("said")), (Outcome::exited(0), "61001 61001\n".into()));
        let made = fs::metadata(&private).unwrap();
        assert_eq!((made.uid(), made.mode() & 0o777), (user.uid, 0o700));
        rig.pool(|pool| pool.release(AllocationId(1)));
        rig.until("the empty directory goes", |_| !private.exists());

        let closed = Cwd::Given(rig.settings.state_dir.join("keepers").into());
        let run = rig.script_with(2, "", |start| (start.launch.user, start.launch.cwd) = (user.clone(), closed));
        assert!(rig.outcome(run).message.contains("denied"));
    });
}

#[test]
fn one_keeper_serves_allocations_in_turn_and_leaves_nothing() {
    for_each_isolation(|isolation| {
        let mut rig = Rig::new(isolation);
        let mut keepers = Vec::new();
        for allocation in 0..20 {
            let run = rig.script(allocation, "exec sleep 999");
            keepers.push(rig.keeper_of(run));
            rig.pool(|pool| pool.release(AllocationId(allocation)));
            assert_eq!(rig.outcome(run).signal, Some(9));
            assert!(rig.records.changed.borrow().contains(&run));
            rig.pool(|pool| pool.forget(&[run]));
        }
        keepers.dedup();
        assert_eq!(keepers.len(), 1);
        rig.close();
        assert!(!is_alive(keepers[0]));
        assert_eq!(rig.leaks(), []);
        assert_eq!(fs::read_dir(rig.settings.state_dir.join("keepers")).unwrap().count(), 0);
    });
}

#[test]
fn input_is_taken_once_by_offset_across_a_restart() {
    let mut rig = Rig::new(back_ends()[0]);
    let run = rig.script_with(1, "cat >got", |start| start.launch.stdin = true);
    let all: Vec<u8> = (0..500_000_u32).map(|number| (number % 251) as u8).collect();
    let feed = |rig: &Rig, from: usize, to: usize, end| {
        rig.wait(async |pool| pool.input(run, from as u64, all[from..to].to_vec(), end).await).unwrap()
    };
    assert_eq!(feed(&rig, 0, 200_000, false), 200_000);
    rig.crash();
    rig.open(false);
    assert_eq!(feed(&rig, 300_000, 400_000, true), 200_000, "nothing is taken after a gap");
    assert_eq!(feed(&rig, 10, 500_000, true), 500_000);
    assert!(rig.outcome(run).succeeded());
    assert!(fs::read(rig.path("got")).unwrap() == all);

    let closed = rig.script(1, "sleep 999");
    assert!(matches!(rig.wait(async |pool| pool.input(closed, 0, vec![1], false).await), Err(KeeperError::NoInput)));
}

#[test]
fn a_detached_terminal_takes_input_and_a_new_size() {
    let rig = Rig::new(back_ends()[0]);
    let run = rig.script_with(1, "read word; echo $word $(stty size </dev/tty) >said", |start| {
        (start.launch.stdin, start.launch.terminal) = (true, Some(TerminalSize { rows: 1, columns: 2 }));
    });
    rig.pool(|pool| pool.resize_terminal(run, TerminalSize { rows: 30, columns: 90 }));
    rig.wait(async |pool| pool.input(run, 0, b"hello\n".into(), false).await).unwrap();
    assert_eq!((rig.outcome(run), rig.read("said")), (Outcome::exited(0), "hello 30 90\n".into()));
}

fn attach(rig: &Rig, script: &str) -> (RunId, BufReader<UnixStream>) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let out = || File::options().create(true).append(true).open(rig.path("out")).unwrap().into();
    let streams = [File::open("/dev/null").unwrap().into(), out(), out()];
    let attachment = Attachment { streams, connection: theirs.into(), terminal: false };
    (rig.script_with(1, script, |start| start.attachment = Some(attachment)), BufReader::new(ours))
}

#[test]
fn an_attached_run_obeys_its_client_and_ends_with_it() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let (_, mut client) = attach(&rig, "trap 'exit 3' USR1; echo $$; while :; do sleep 0.1; done");
        rig.pid_in("out");
        client.get_mut().write_all(b"{\"signal\":10}\n").unwrap();
        // The pool never settles it, so the keeper speaks up by itself.
        let heard: Vec<Attached> = client.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
        assert!(
            matches!(&heard[..], [Attached::Started, Attached::Ended(end)] if end.exit_code == Some(3)),
            "{heard:?}"
        );

        let (run, client) = attach(&rig, "sleep 999");
        rig.running(run);
        drop(client);
        assert_eq!(rig.outcome(run).reason, Reason::Stopped);
    });
}

#[test]
fn a_probe_passes_fails_or_is_killed_whole_at_its_deadline() {
    for_each_isolation(|isolation| {
        let rig = Rig::new(isolation);
        let run = rig.script(1, "sleep 999");
        let probe = |script, limit: Option<u64>| {
            let mut launch = rig.request(1, &["sh", "-c", script]).launch;
            launch.deadline = limit.map(|seconds| clock::moment() + Duration::from_secs(seconds));
            rig.wait(async |pool| pool.probe(run, launch).await)
        };
        assert_eq!(probe("true", None), Ok(()));
        assert_eq!(probe("echo unwell; exit 2", None), Err("exited with code 2: \"unwell\"".into()));
        assert_eq!(probe("setsid sleep 999 & sleep 999", Some(1)), Err("timed out".into()));
        let pid = rig.running(run);
        let left: Vec<u32> = rig.leaks().into_iter().flat_map(|leak| leak.processes).collect();
        assert!(left.contains(&pid) && left.len() <= 2, "{left:?}");
    });
}
