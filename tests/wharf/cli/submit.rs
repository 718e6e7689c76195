//! `wharf submit`, `wait` and `retry`, and the commands that change running work.

use serde_json::json;
use wharfd::model::{AllocationRequest, Application, ContainerRequest, Text};

use super::{awkward_arguments, live, nul_ended};
use crate::support::{Daemon, Ran, until};

#[test]
fn wait_gives_the_first_status_that_is_not_zero() {
    let daemon = Daemon::start();
    let ids = ["exit 0", "exit 5", "exit 6"].map(|script| daemon.wharf(["submit", "--", "sh", "-c", script]).line());
    daemon.wharf(["wait", &ids[0], &ids[1], &ids[2]]).exits(5);
    daemon.wharf(["wait", &format!("{}/main", ids[2])]).exits(6);
    daemon.wharf(["wait", &format!("app-{}", ids[1])]).exits(5);
    daemon.wharf(["wait", "999999"]).exits(125).says("999999");
    let ran = daemon.wharf(["submit", "--wait", "--", "no-such-program"]);
    assert!(ran.exits(127).text().trim().parse::<u64>().is_ok(), "{ran:?}");
}

#[test]
fn arguments_arrive_byte_for_byte_through_the_command_and_the_api() {
    let (daemon, arguments) = (Daemon::start(), awkward_arguments());
    let submitted = Ran::of(daemon.command(["submit", "--", "printf", "%s\\0"]).args(&arguments)).line();
    let command = ["printf".into(), "%s\\0".into()].into_iter().chain(arguments.iter().map(Text::from)).collect();
    let request = AllocationRequest {
        containers: vec![ContainerRequest { command, ..Default::default() }],
        ..Default::default()
    };
    let posted = daemon.http("POST /v1/allocations", json!(request).to_string()).is(201).json();
    for id in [submitted.as_str(), posted["id"].as_str().unwrap()] {
        assert_eq!(daemon.wharf(["logs", "-f", id]).exits(0).stdout, nul_ended(&arguments));
    }
}

#[test]
fn an_array_tells_its_failures_and_retry_runs_only_those() {
    let daemon = Daemon::start();
    let script = "echo $WHARF_INDEX >> ran; test -e mended || test $WHARF_INDEX -ne 3 || exit 9";
    let ran = daemon.wharf(["submit", "--array", "1-5%1", "--wait", "--", "sh", "-c", script]);
    let id = ran.exits(9).says("4 succeeded, 1 failed").text().trim().to_owned();
    assert_eq!(daemon.wharf(["ps", "-q", "--state", "failed", &id]).ok().lines().count(), 1);
    daemon.write("mended", "");
    daemon.wharf(["retry", "--wait", &id]).ok();
    assert_eq!(daemon.read("ran"), "1\n2\n3\n4\n5\n3\n");
}

#[test]
fn an_array_shows_progress_on_a_terminal() {
    let daemon = Daemon::start();
    let task = "test $WHARF_INDEX = 1 || until test -e go; do sleep 0.05; done";
    daemon.write("task", task);
    let submit = "script -qec 'stty cols 100 rows 30; TERM=xterm wharf submit --array 1-3 --wait -- sh task' /dev/null";
    let mut waiting = crate::support::Running::start(&mut daemon.shell(submit));
    waiting.until_prints("1/3");
    daemon.write("go", "");
    waiting.until_prints("3 succeeded");
    waiting.finish().ok();
}

#[test]
fn each_line_reads_a_list_as_people_save_it() {
    let daemon = Daemon::start();
    daemon.write("list", "\u{feff}a b\r\n\r\n$c\r\n");
    let echo = ["--at-once", "1", "--wait", "--", "sh", "-c", "echo \"<$WHARF_ITEM>\" >> items"];
    daemon.wharf([&["submit", "--each-line", "list"][..], &echo].concat()).ok();
    daemon.spawn([&["submit", "--each-line", "-"][..], &echo].concat()).write("piped").finish().ok();
    assert_eq!(daemon.read("items"), "<a b>\n<$c>\n<piped>\n");
}

#[test]
fn app_gathers_requests_under_one_name() {
    let daemon = Daemon::start();
    daemon.wharf(["submit", "--app", "nightly", "--", "sleep", "999"]).ok();
    daemon.wharf(["submit", "--app", "nightly", "--array", "1-2", "--", "sleep", "999"]).ok();
    assert_eq!(daemon.wharf(["show", "nightly", "--json"]).json::<Application>().counts.total, 3);
    daemon.wharf(["stop", "nightly"]).ok();
    assert_eq!(live(&daemon), [""; 0]);
}

#[test]
fn a_job_runs_with_the_callers_context_and_a_dry_run_stores_nothing() {
    let daemon = Daemon::start();
    let job = "[[allocations]]\n[[allocations.containers]]\ncommand = ['sh', '-c', 'echo $A $B $C > out']\nenv = { B = 'job', C = 'job' }";
    daemon.write("job.toml", job);
    assert!(daemon.wharf(["submit", "-f", "job.toml", "--dry-run"]).line().contains("1 allocation"));
    daemon.wharf(["submit", "--dry-run", "--cpu", "64", "--", "true"]).exits(125).says("64");
    daemon.wharf(["submit", "-f", "job.toml", "--cpu", "2"]).exits(125).says("in the job file");
    assert_eq!(daemon.wharf(["ps", "-aq"]).ok(), "");
    let mut submit = daemon.command(["submit", "-f", "job.toml", "--env", "C=flag", "--wait"]);
    Ran::of(submit.env("A", "caller").env("B", "caller")).ok();
    assert_eq!(daemon.read("out"), "caller job flag\n");
}

#[test]
fn wait_rides_out_a_crash_of_the_daemon() {
    let mut daemon = Daemon::start();
    let mut waiting =
        daemon.spawn(["submit", "--wait", "--", "sh", "-c", "until test -e go; do sleep 0.05; done; exit 4"]);
    let id = waiting.next_line();
    until("it runs", || daemon.allocation(&id).containers[0].pid);
    daemon.kill();
    waiting.until_says("the daemon is away");
    daemon.write("go", "");
    daemon.start_again();
    waiting.finish().exits(4);
}

#[test]
fn files_are_named_from_the_callers_directory_and_checked() {
    let daemon = Daemon::start();
    daemon.write("data/in.txt", "abc");
    let sum = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(daemon.wharf(["run", "--file", "data/in.txt#x", "--sha256", sum, "--", "cat", "x"]).ok(), "abc");
    let wrong = format!("in.txt={}", sum.replace('b', "c"));
    daemon.wharf(["run", "--file", "data/in.txt", "--sha256", &wrong, "--", "true"]).exits(125).says(sum);
    let id = daemon.wharf(["alloc"]).line();
    daemon.wharf(["localize", &id, "data/in.txt"]).ok();
    assert_eq!(daemon.wharf(["exec", &id, "--private", "--", "cat", "in.txt"]).ok(), "abc");
}

#[test]
fn replace_says_whether_the_new_command_took() {
    let daemon = Daemon::start();
    let serve = |version| format!("echo {version} > version; touch ready; exec sleep 999");
    let ready = ["--ready-cmd", "rm ready", "--check-interval", "50ms"];
    daemon.wharf([&["submit", "--name", "web"][..], &ready, &["--", "sh", "-c", &serve(1)]].concat()).ok();
    daemon.wharf(["wait", "--until", "ready", "web"]).ok();
    daemon.wharf(["replace", "web", "--", "sh", "-c", &serve(2)]).ok();
    assert_eq!(daemon.read("version"), "2\n");
    daemon.wharf(["rollback", "web/web"]).ok();
    until("the first is back", || daemon.read("version") == "1\n");
    daemon.wharf(["wait", "--until", "ready", "web"]).ok();
    daemon.wharf(["replace", "web", "--commit", "--", "sh", "-c", &serve(3)]).ok();
    daemon.wharf(["replace", "web", "--commit", "--", "false"]).exits(1).says("rolled back");
    assert_eq!(daemon.read("version"), "3\n");
}

#[test]
fn stop_tries_every_id_and_fails_if_one_did() {
    let daemon = Daemon::start();
    let id = daemon.wharf(["submit", "--", "sh", "-c", "trap '' TERM; touch deaf; sleep 999"]).line();
    until("it ignores TERM", || daemon.path("deaf").exists());
    daemon.wharf(["stop", "--grace", "0s", "nonesuch", &id]).exits(1).says("nonesuch");
    assert_eq!(daemon.allocation(&id).outcome.unwrap().signal, Some(9));
}
