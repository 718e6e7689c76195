//! Captured output: the cap, following, choosing, merging, aggregating, and what a workload can do to it.

use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use wharfd::model::{ContainerState, LogPiece, Timestamp};

use crate::support::{Account, Daemon, PATIENCE, is_root, skip, until};

const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.02; done";

fn submit(daemon: &Daemon, options: &[&str], script: &str) -> String {
    daemon.wharf([&["submit"], options, &["--", "sh", "-c", script]].concat()).line()
}

fn finished(daemon: &Daemon, options: &[&str], script: &str) -> String {
    let id = submit(daemon, options, script);
    daemon.wharf(["wait", &id]).ok();
    id
}

fn raw(id: &str, query: &str) -> String {
    format!("GET /v1/allocations/{id}/containers/main/logs?{query}")
}

fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() && !path.is_symlink() { files_in(&path) } else { vec![path] }).collect()
}

fn bytes_in(directory: &Path) -> u64 {
    files_in(directory).iter().filter_map(|file| file.symlink_metadata().ok()).map(|metadata| metadata.len()).sum()
}

fn aggregating() -> (tempfile::TempDir, crate::support::Builder) {
    let copies = tempfile::tempdir().unwrap();
    let builder = Daemon::builder().setting("aggregate_dir", copies.path().to_str().unwrap());
    (copies, builder)
}

#[test]
fn endless_output_stays_near_the_cap_with_the_daemon_down_and_the_gap_is_marked() {
    let mut daemon = Daemon::builder().setting("log_size", "10M").start();
    let id = submit(
        &daemon,
        &[],
        &format!("yes | head -c 30000000; touch first; {AWAIT_GO}; yes | head -c 70000000; touch second"),
    );
    let logs = daemon.layout().logs();
    let watch_until = |daemon: &Daemon, file| {
        until(file, || {
            assert!(bytes_in(&logs) <= 13 << 20, "{}", bytes_in(&logs));
            daemon.path(file).exists()
        })
    };
    watch_until(&daemon, "first");
    daemon.kill();
    daemon.write("go", "");
    watch_until(&daemon, "second");
    daemon.start_again();
    daemon.wharf(["wait", &id]).ok();

    let exact = daemon.http(&raw(&id, "offset=0"), "");
    let dropped: usize = exact.header("wharf-offset").unwrap().parse().unwrap();
    assert_eq!(dropped + exact.body.len(), 100_000_000);
    assert!((8 << 20..=10 << 20).contains(&exact.body.len()) && exact.body.chunks(2).all(|line| line == b"y\n"));
    let marked = daemon.http(&raw(&id, ""), "").text();
    assert!(marked.starts_with(&format!("[wharf: {dropped} bytes of stdout were dropped]\ny\n")), "{marked:.100}");
    assert!(daemon.wharf(["logs", &id]).says("missing").stdout == exact.body);
}

#[test]
fn a_follower_sees_each_number_once_through_rotations_and_a_daemon_crash() {
    let mut daemon = Daemon::builder().setting("log_size", "64K").start();
    // Each batch is more than a segment and less than the cap, and waits until the one before has been seen.
    let script = "for batch in 1 2 3 4 5 6 7 8; do seq ${batch}0001 ${batch}3000; \
        until [ -e seen$batch ]; do sleep 0.02; done; done; printf end";
    let id = submit(&daemon, &[], script);
    let mut followers = [daemon.spawn(["logs", "-f", &id]), daemon.spawn(["logs", "-f", &format!("{id}/main")])];
    for batch in 1..=8 {
        followers.iter().for_each(|follower| follower.until_prints(&format!("{batch}3000\n")));
        if batch == 4 {
            daemon.kill();
        }
        daemon.write(&format!("seen{batch}"), "");
        if batch == 4 {
            daemon.start_again();
        }
    }
    let expected =
        (1..=8).map(|batch| numbers(batch * 10_000 + 1..=batch * 10_000 + 3_000)).collect::<String>() + "end";
    for follower in &mut followers {
        assert!(follower.finish().ok() == expected);
    }
    assert_ne!(daemon.http(&raw(&id, "offset=0"), "").header("wharf-offset"), Some("0"));
}

#[test]
fn an_exact_follower_that_falls_into_a_gap_is_cut_off() {
    let daemon = Daemon::builder().setting("log_size", "64K").start();
    let id = submit(&daemon, &[], &format!("echo first; {AWAIT_GO}; head -c 50000000 /dev/zero"));
    let mut socket = UnixStream::connect(daemon.layout().socket()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    write!(socket, "{} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n", raw(&id, "offset=0&follow=true"))
        .unwrap();
    let mut reply = Vec::new();
    while !String::from_utf8_lossy(&reply).contains("first") {
        assert_eq!((&socket).take(1).read_to_end(&mut reply).unwrap(), 1);
    }
    daemon.write("go", "");
    daemon.wharf(["wait", &id]).ok();
    socket.read_to_end(&mut reply).unwrap();
    assert!(reply.len() < 50_000_000 && !reply.ends_with(b"\r\n0\r\n\r\n"));
}

#[test]
fn any_bytes_read_back_exactly_from_every_offset() {
    let daemon = Daemon::start();
    let bytes = [b"\x1b[31mred\x1b[0m \0 \xff\r\n", "日本語".as_bytes()].concat();
    daemon.write("bytes", &bytes);
    let id = finished(&daemon, &[], "cat bytes; echo trouble >&2");
    for offset in 0..=bytes.len() + 1 {
        let reply = daemon.http(&raw(&id, &format!("offset={offset}")), "");
        assert_eq!(reply.is(200).body, bytes[offset.min(bytes.len())..]);
        assert_eq!(reply.header("wharf-offset"), Some(&*offset.to_string()));
        assert_eq!(reply.header("x-content-type-options"), Some("nosniff"));
    }
    assert_eq!(daemon.http(&raw(&id, "stream=stderr"), "").text(), "trouble\n");
    for target in [id.clone(), format!("{id}/main")] {
        let ran = daemon.wharf(["logs", &target]);
        assert_eq!((&ran.stdout, &*ran.stderr), (&bytes, "trouble\n"));
    }
}

#[test]
fn ten_quick_restarts_and_ten_mebibytes_leave_a_whole_log() {
    let daemon = Daemon::start();
    let script =
        "echo >> tries; n=$(wc -l < tries); echo try $n; [ $n -le 10 ] && exec sleep 999; head -c 10485760 /dev/zero";
    let id = submit(&daemon, &[], script);
    for attempt in 1..=10 {
        until("it prints", || {
            daemon.http(&raw(&id, &format!("attempt={attempt}")), "").text() == format!("try {attempt}\n")
        });
        daemon.wharf(["restart", &format!("{id}/main")]).ok();
    }
    daemon.wharf(["wait", &id]).ok();
    let expected = (1..=11).map(|attempt| format!("try {attempt}\n")).collect::<String>() + &"\0".repeat(10 << 20);
    assert!(daemon.wharf(["logs", &id]).ok() == expected);
    assert_eq!(daemon.wharf(["logs", &id, "--attempt", "3"]).ok(), "try 3\n");
}

#[test]
fn tail_since_and_timestamps_choose_and_label_lines() {
    let daemon = Daemon::start();
    let id = submit(&daemon, &[], &format!("seq 1 100; {AWAIT_GO}; seq 101 103"));
    until("it prints", || daemon.wharf(["logs", &id, "--tail", "2"]).ok() == "99\n100\n");
    let between = Timestamp::from(std::time::SystemTime::now());
    daemon.write("go", "");
    daemon.wharf(["wait", &id]).ok();
    for target in [id.clone(), format!("{id}/main")] {
        assert_eq!(daemon.wharf(["logs", &target, "--tail", "5"]).ok(), numbers(99..=103));
        assert_eq!(daemon.wharf(["logs", &target, "--since", &between.to_string()]).ok(), numbers(101..=103));
    }
    for text in
        [daemon.wharf(["logs", &id, "-t", "-n", "4"]).ok(), daemon.http(&raw(&id, "tail=4&timestamps=true"), "").text()]
    {
        let lines = text.lines().map(|line| line.split_once(' ').unwrap());
        let later: Vec<_> =
            lines.map(|(time, number)| (number, time.parse::<Timestamp>().unwrap() > between)).collect();
        assert_eq!(later, [("100", false), ("101", true), ("102", true), ("103", true)]);
    }
}

#[test]
fn following_an_array_takes_in_later_tasks_and_no_one_elses() {
    let daemon = Daemon::start();
    let script = format!("printf 'task '; [ $WHARF_INDEX = 2 ] && {{ {AWAIT_GO}; }}; echo $WHARF_INDEX");
    let application = submit(&daemon, &["--array", "1-40%1"], &script);
    finished(&daemon, &[], "echo stranger");
    let mut follower = daemon.spawn(["logs", "-f", &application]);
    follower.until_prints("task 1\n");
    daemon.write("go", "");
    let expected: String = (1..=40).map(|index| format!("task {index}\n")).collect();
    assert_eq!(follower.finish().ok(), expected);

    let merged = |query| daemon.http(&format!("GET /v1/applications/{application}/logs?{query}"), "").is(200).text();
    assert_eq!(merged(""), expected);
    let pieces = merged("json=true");
    let pieces = pieces.lines().map(|line| serde_json::from_str::<LogPiece>(line).unwrap());
    assert_eq!(
        merged("prefix=true"),
        pieces.map(|piece| format!("{} | {}", piece.container, piece.text)).collect::<String>()
    );
}

#[test]
fn following_an_allocation_takes_in_later_containers_and_ends_with_it() {
    let daemon = Daemon::start();
    let id = daemon.wharf(["alloc"]).line();
    let mut follower = daemon.spawn(["logs", "-f", "--prefix", &id]);
    for name in ["one", "two"] {
        daemon.wharf(["exec", &id, "-d", "--name", name, "--", "sh", "-c", "echo $0; exec sleep 999", name]).ok();
        assert_eq!(follower.next_line(), format!("{id}/{name} | {name}"));
    }
    let mut lone = daemon.spawn(["logs", "-f", "--prefix", &format!("{id}/two")]);
    daemon.wharf(["stop", &format!("{id}/two")]).ok();
    assert_eq!(lone.finish().ok(), format!("{id}/two | two\n"));
    daemon.wharf(["stop", &id]).ok();
    assert_eq!(follower.finish().ok().lines().count(), 2);
}

#[test]
fn a_lone_containers_unfinished_line_is_followed_at_once() {
    let daemon = Daemon::start();
    let id = submit(&daemon, &[], "printf 'working...'; exec sleep 999");
    daemon.spawn(["logs", "-f", &id]).until_prints("working...");
}

#[test]
fn bad_log_requests_say_why() {
    let daemon = Daemon::start();
    let id = finished(&daemon, &[], "true");
    assert_eq!(daemon.http(&raw(&id, ""), "").is(200).text(), "");
    for (request, status, part) in [
        (raw("999", ""), 404, "999"),
        (format!("GET /v1/allocations/{id}/containers/other/logs"), 404, "other"),
        ("GET /v1/applications/app-999/logs".into(), 404, "app-999"),
        (raw(&id, "tial=1"), 400, "tial"),
        (raw(&id, "attempt=0"), 400, "attempt"),
        (format!("GET /v1/allocations/{id}/logs?offset=5"), 400, "offset"),
    ] {
        assert!(daemon.http(&request, "").is(status).text().contains(part), "{request}");
    }
}

#[test]
fn aggregated_logs_outlast_the_local_ones_and_the_record_until_they_expire() {
    let (copies, builder) = aggregating();
    let mut daemon = builder.setting("retention", "1s").start();
    let id = submit(&daemon, &[], "echo kept");
    let array = submit(&daemon, &["--array", "1-3%1"], "echo task $WHARF_INDEX");
    until("the records and local logs are gone", || {
        let gone = |path: String| daemon.http(&format!("GET /v1/{path}"), "").status == 404;
        gone(format!("allocations/{id}"))
            && gone(format!("applications/{array}"))
            && files_in(&daemon.layout().logs()).is_empty()
    });
    daemon.restart();
    assert_eq!(daemon.wharf(["logs", &id]).ok(), "kept\n");
    assert_eq!(daemon.wharf(["logs", "-f", &format!("{id}/main")]).ok(), "kept\n");
    assert_eq!(daemon.wharf(["logs", "-f", &array]).ok(), "task 1\ntask 2\ntask 3\n");
    if is_root() {
        daemon.wharf_as(Account::FIRST, ["logs", &id]).exits(1).says("there is no");
        daemon.wharf_as(Account::FIRST, ["logs", &array]).exits(1).says("there is no");
    }

    daemon.reconfigure(|builder| builder.setting("aggregate_retention", "1s"));
    daemon.restart();
    until("the copies expire", || files_in(copies.path()).is_empty());
    daemon.http(&raw(&id, ""), "").is(404);
}

#[test]
fn rolling_aggregation_keeps_what_rotation_drops() {
    let (copies, builder) = aggregating();
    let daemon = builder.setting("aggregate_interval", "100ms").setting("log_size", "32K").start();
    let script =
        "for batch in 1 2 3 4 5; do seq ${batch}0001 ${batch}3000; until [ -e seen$batch ]; do sleep 0.02; done; done";
    let id = submit(&daemon, &["--long-lived"], script);
    for batch in 1..=5 {
        let last = format!("{batch}3000\n");
        until("it is copied", || {
            files_in(copies.path()).iter().any(|file| fs::read(file).unwrap().ends_with(last.as_bytes()))
        });
        assert_eq!(daemon.allocation(&id).containers[0].state, ContainerState::Running);
        daemon.write(&format!("seen{batch}"), "");
    }
    assert!(bytes_in(&daemon.layout().logs()) < 40 << 10);
    let expected: String = (1..=5).map(|batch| numbers(batch * 10_000 + 1..=batch * 10_000 + 3_000)).collect();
    assert!(daemon.wharf(["logs", &id]).ok() == expected);
}

#[test]
fn work_that_ended_while_the_daemon_was_down_is_aggregated() {
    let (copies, builder) = aggregating();
    let mut daemon = builder.start();
    submit(&daemon, &[], &format!("touch began; {AWAIT_GO}; echo late"));
    until("it runs", || daemon.path("began").exists());
    daemon.kill();
    daemon.write("go", "");
    until("it prints", || bytes_in(&daemon.layout().logs()) > 0);
    daemon.start_again();
    until("it is copied", || files_in(copies.path()).iter().any(|file| fs::read(file).unwrap() == b"late\n"));
}

#[test]
fn aggregation_warns_while_it_fails_and_then_catches_up() {
    let parent = tempfile::tempdir().unwrap();
    let copies = parent.path().join("copies");
    fs::write(&copies, "in the way").unwrap();
    let daemon = Daemon::builder().setting("aggregate_dir", copies.to_str().unwrap()).start();
    let id = finished(&daemon, &[], "echo patient");
    let warned = || daemon.node().warnings.iter().any(|warning| warning.contains(copies.to_str().unwrap()));
    until("it warns", warned);
    assert_eq!(daemon.wharf(["logs", &id]).ok(), "patient\n");
    fs::remove_file(&copies).unwrap();
    until("the warning is withdrawn", || !warned());
    assert!(files_in(&copies).iter().any(|file| fs::read(file).unwrap() == b"patient\n"));
}

#[test]
fn a_log_replaced_with_a_link_to_the_token_never_reveals_it() {
    let (copies, builder) = aggregating();
    let daemon = builder.tcp().start();
    let (token, logs) = (daemon.layout().token(), daemon.layout().logs());
    for plant in [
        "ln -s $token $log",
        "ln $token $log",
        "mkfifo $log",
        "mkdir ../.x; ln $token ../.x/$log; rm -r ../main; ln -s .x ../main",
    ] {
        let script = format!(
            "echo harmless; token={token:?}; until cd {logs:?}/$WHARF_ALLOCATION/main && log=$(ls stdout*.log) && [ -s $log ]; do sleep 0.02; done 2>/dev/null; \
             rm $log; {plant}"
        );
        let id = finished(&daemon, &[], &script);
        for request in
            [raw(&id, ""), raw(&id, "tail=1&follow=true"), format!("GET /v1/allocations/{id}/logs?json=true")]
        {
            assert_eq!(daemon.http(&request, "").is(200).text(), "", "{plant}");
        }
        let label = |file: &PathBuf| file.parent().unwrap().ends_with(&id);
        until("it is aggregated", || files_in(copies.path()).iter().any(label));
    }
    finished(&daemon, &[], "echo last");
    until("all is aggregated", || files_in(copies.path()).iter().any(|file| fs::read(file).unwrap() == b"last\n"));
    for file in files_in(copies.path()) {
        assert!(!String::from_utf8_lossy(&fs::read(file).unwrap()).contains(&daemon.token()));
    }
}

#[test]
fn users_read_only_their_own_logs() {
    if !is_root() {
        return skip("needs root");
    }
    let daemon = Daemon::start();
    let id = daemon.wharf_as(Account::FIRST, ["submit", "--", "echo", "mine"]).line();
    assert_eq!(daemon.wharf_as(Account::FIRST, ["logs", "-f", &id]).ok(), "mine\n");
    for target in [id.clone(), format!("{id}/main"), format!("app-{id}")] {
        assert_eq!(daemon.wharf_as(Account::SECOND, ["logs", &target]).exits(1).says("there is no").text(), "");
        assert_eq!(daemon.wharf(["logs", &target]).ok(), "mine\n");
    }
}
