//! Commands that read, and those that operate the node.

use nix::sys::signal::Signal;
use serde_json::Value;
use wharfd::model::{AllocationPage, Event, LogPiece};

use crate::support::{Daemon, Ran, is_alive, until};

#[test]
fn json_is_what_the_api_returns() {
    let daemon = Daemon::start();
    let id = daemon.wharf(["submit", "--wait", "--tag", "t", "--", "true"]).line();
    let (container, application) = (format!("{id}/main"), format!("app-{id}"));
    for (arguments, path) in [
        (&["show", &id][..], format!("/v1/allocations/{id}")),
        (&["show", &container], format!("/v1/allocations/{id}/containers/main")),
        (&["show", &application], format!("/v1/applications/{application}")),
        (&["ps", "-a"], "/v1/allocations?state=all".into()),
        (&["ps", "-a", "--apps"], "/v1/applications?state=all".into()),
        (&["queue"], "/v1/queue".into()),
    ] {
        let printed: Value = daemon.wharf([arguments, &["--json"]].concat()).json();
        assert_eq!(printed, daemon.http(&format!("GET {path}"), "").is(200).json());
    }
    assert_eq!(daemon.wharf(["node", "--json"]).json::<Value>()["capacity"]["cpu"], 4);
}

#[test]
fn ps_lists_every_page_or_only_the_newest() {
    let daemon = Daemon::start();
    daemon.wharf(["submit", "--array", "1-1010", "--wait", "--", "true"]).ok();
    let indices = |arguments: &[&str]| -> Vec<u64> {
        let page: AllocationPage = daemon.wharf([&["ps", "-a", "--json"], arguments].concat()).json();
        page.allocations.iter().filter_map(|allocation| allocation.index).collect()
    };
    assert_eq!(indices(&[]), (1..=1_010).collect::<Vec<_>>());
    assert_eq!(indices(&["-n", "2"]), [1_009, 1_010]);
}

#[test]
fn finished_tasks_keep_their_own_items_and_outcomes() {
    let daemon = Daemon::start();
    let items: Vec<_> = (0..300).map(|number| number.to_string()).collect();
    let command = ["sh", "-c", "exit $((WHARF_ITEM % 7))"];
    let job = serde_json::json!({"allocations": [{"items": items, "containers": [{"command": command}]}]});
    daemon.http("POST /v1/applications?wait=finished", job.to_string()).is(201);
    let page: AllocationPage = daemon.wharf(["ps", "-a", "--json"]).json();
    let found =
        page.allocations.into_iter().map(|task| (task.item.unwrap().to_string(), task.outcome.unwrap().exit_code));
    let expected = (0..300).map(|number| (number.to_string(), Some(number % 7)));
    assert_eq!(found.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
}

#[test]
fn ps_shows_what_runs_and_the_head_of_a_long_queue_and_says_so() {
    let daemon = Daemon::start();
    daemon.wharf(["alloc", "--cpu", "3"]).ok();
    let queue = |count| {
        (0..count).for_each(|_| {
            _ = daemon.http("POST /v1/allocations", r#"{"reusable": true, "resources": {"cpu": 4}}"#).is(201)
        })
    };
    queue(100);
    let whole = daemon.wharf(["ps"]);
    assert_eq!((whole.ok().matches("queued").count(), whole.stderr.as_str()), (100, ""));

    queue(20);
    let newest = daemon.wharf(["alloc", "--cpu", "1", "--priority", "1"]).line();
    let table = daemon.wharf(["ps"]).says("holds 120; add --state live").ok();
    assert_eq!((table.matches("queued").count(), table.matches("active").count()), (100, 2));
    assert!(table.lines().last().unwrap().starts_with(&newest));
    for (option, lines) in [(&["--state", "live"][..], 123), (&["-a"], 123), (&["-q"], 122)] {
        let all = daemon.wharf([&["ps"], option].concat());
        assert_eq!((all.ok().lines().count(), all.stderr.as_str()), (lines, ""));
    }
    assert_eq!(daemon.wharf(["ps", "--json"]).json::<AllocationPage>().allocations.len(), 122);
}

#[test]
fn users_text_cannot_drive_the_terminal() {
    let daemon = Daemon::start();
    daemon.wharf(["alloc", "--cpu", "4"]).ok();
    let hostile = "\u{1b}[2J\nforged\u{7}";
    let id = daemon.wharf(["submit", "--", hostile, hostile]).says("waiting for CPU").line();
    for arguments in [&["ps"][..], &["queue"], &["show", &id]] {
        let printed = daemon.wharf(arguments).ok();
        assert!(printed.contains("\\u{1b}[2J\\n") && !printed.contains(['\u{1b}', '\u{7}']), "{printed:?}");
    }
}

#[test]
fn logs_keep_the_streams_apart_and_label_lines() {
    let daemon = Daemon::start();
    let id = daemon.wharf(["submit", "--wait", "--", "sh", "-c", "echo 1; echo 2; echo err >&2; printf 3"]).line();
    let container = format!("{id}/main");
    for target in [&id, &container, &format!("app-{id}")] {
        let all = daemon.wharf(["logs", target]);
        assert_eq!((all.ok().as_str(), all.stderr.as_str()), ("1\n2\n3", "err\n"));
        let tail = daemon.wharf(["logs", target, "--tail", "2", "--stream", "stdout", "--since", "1h"]);
        assert_eq!((tail.ok().as_str(), tail.stderr.as_str()), ("2\n3", ""));
        let labelled = daemon.wharf(["logs", target, "--prefix"]).ok();
        assert_eq!(labelled, format!("{container} | 1\n{container} | 2\n{container} | 3\n"));
    }
    let stamped = daemon.wharf(["logs", &container, "--timestamps", "--stream", "stdout", "--tail", "1"]).line();
    assert!(stamped.strip_suffix(" 3").unwrap().parse::<wharfd::model::Timestamp>().is_ok(), "{stamped}");
    assert_eq!(daemon.wharf(["logs", &id, "--json", "--stream", "stderr"]).json::<LogPiece>().text.0, b"err\n");
}

#[test]
fn followers_lose_and_repeat_nothing_across_a_crash_of_the_daemon() {
    let mut daemon = Daemon::start();
    let script =
        "seq 5; until test -e go; do sleep 0.05; done; seq 6 50000; touch done; until test -e end; do sleep 0.05; done";
    let id = daemon.wharf(["submit", "--", "sh", "-c", script]).line();
    until("it has printed", || daemon.wharf(["logs", &id]).ok().ends_with("5\n"));
    let container = format!("{id}/main");
    let mut followers = [(&id, 5), (&id, 2), (&container, 5), (&container, 2)]
        .map(|(target, tail)| (daemon.spawn(["logs", "-f", target, "--tail", &tail.to_string()]), 6 - tail));
    followers.iter_mut().for_each(|(follower, _)| follower.until_prints("5\n"));
    daemon.kill();
    daemon.write("go", "");
    until("the rest is written", || daemon.path("done").exists());
    daemon.start_again();
    daemon.write("end", "");
    for (follower, first) in &mut followers {
        let expected: String = (*first..=50_000).map(|number| format!("{number}\n")).collect();
        let ran = follower.finish();
        assert!(ran.ok() == expected, "{ran:?}");
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let daemon = Daemon::start();
    let id = daemon.wharf(["submit", "--wait", "--", "seq", "500000"]).line();
    let ran = Ran::of(&mut daemon.shell(&format!("wharf logs {id} | head -1; wharf logs -f {id}/main | head -1")));
    assert_eq!((ran.ok().as_str(), ran.stderr.as_str()), ("1\n1\n", ""));
}

#[test]
fn events_carry_on_after_a_restart() {
    let mut daemon = Daemon::start();
    let mut events = daemon.spawn(["events", "--after", "0", "--json"]);
    let mut last = 0;
    for _ in 0..2 {
        let id = daemon.wharf(["submit", "--wait", "--", "true"]).line();
        loop {
            let event: Event = serde_json::from_str(&events.next_line()).unwrap();
            assert!(std::mem::replace(&mut last, event.id) < event.id, "{event:?} came twice or out of order");
            if event.state == "released" && event.allocation.is_some_and(|each| each.to_string() == id) {
                break;
            }
        }
        daemon.restart();
    }
}

#[test]
fn drain_waits_for_an_empty_node_and_can_be_undone() {
    let daemon = Daemon::start();
    let id = daemon.wharf(["submit", "--", "sleep", "999"]).line();
    let pid = until("it runs", || daemon.allocation(&id).containers[0].pid);
    daemon.wharf(["drain", "--deadline", "100ms", "--wait"]).ok();
    assert!(!is_alive(pid));
    assert!(daemon.wharf(["node"]).ok().contains("Draining"));
    daemon.wharf(["drain", "--undo"]).ok();
    daemon.wharf(["run", "--", "true"]).ok();
}

#[test]
fn shutdown_needs_a_word_about_live_work_and_frees_the_state_directory() {
    let mut daemon = Daemon::start();
    let id = daemon.wharf(["submit", "--", "sleep", "999"]).line();
    let pid = until("it runs", || daemon.allocation(&id).containers[0].pid);
    daemon.wharf(["shutdown"]).exits(1).says("stop");
    daemon.wharf(["shutdown", "--stop-all"]).ok();
    assert!(!is_alive(pid));
    std::fs::File::open(daemon.layout().lock()).unwrap().try_lock().unwrap();
    assert!(daemon.exited().success());
}

#[test]
fn doctor_lists_leaks_and_ends_them_only_when_told_and_the_daemon_is_down() {
    let mut daemon = Daemon::start();
    let id = daemon.wharf(["submit", "--", "sleep", "999"]).line();
    let pid = until("it runs", || daemon.allocation(&id).containers[0].pid);
    assert!(daemon.wharf(["doctor", "--clean"]).ok().contains("nothing was ended"));
    daemon.signal(Signal::SIGKILL);
    daemon.exited();
    let found = daemon.wharf(["doctor"]).exits(1).text();
    assert!(found.contains(&pid.to_string()) && found.contains("--clean") && is_alive(pid), "{found}");
    daemon.wharf(["doctor", "--clean"]).ok();
    assert!(!is_alive(pid));
    assert_eq!(daemon.wharf(["doctor", "--json"]).json::<Value>()["leaks"], Value::Array(Vec::new()));
}

#[test]
fn completions_and_manual_pages_know_each_commands_options() {
    let daemon = Daemon::builder().prepare();
    for shell in ["bash", "zsh", "fish"] {
        assert!(daemon.wharf(["completions", shell]).ok().contains("queue-timeout"));
    }
    assert!(daemon.wharf(["man"]).ok().contains("wharf\\-submit(1)"));
    daemon.wharf(["man", "--dir", "pages"]).ok();
    assert!(daemon.read("pages/wharf-submit.1").contains("each\\-line"));
    assert_eq!(daemon.wharf(["man", "submit"]).ok(), daemon.read("pages/wharf-submit.1"));
}
