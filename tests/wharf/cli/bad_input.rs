//! Bad input gets an error that names it. Nothing is stored, and other work is untouched.

use serde_json::json;

use crate::support::{Daemon, is_alive, until};

#[test]
fn a_bad_request_is_named_and_changes_nothing() {
    let daemon = Daemon::start();
    let id = daemon.wharf(["alloc"]).line();
    daemon.wharf(["exec", &id, "-d", "--name", "web", "--", "sleep", "999"]).ok();
    let pid = until("it runs", || daemon.allocation(&id).containers[0].pid);
    let long_name = "n".repeat(200);
    daemon.write("empty", "\n");
    let cases: &[(&[&str], &str)] = &[
        (&["run", "--mem", "-1G"], "negative"),
        (&["run", "--mem", "256"], "ambiguous"),
        (&["run", "--mem", "lots"], "lots"),
        (&["run", "--cpu", "-1"], "-1"),
        (&["run", "--mem", "12G"], "12 GiB"),
        (&["run", "--gpu", "99"], "gpu"),
        (&["run", "--resource", "licence"], "licence"),
        (&["run", "--memmory", "1G"], "--memmory"),
        (&["run", "--cwd", "/no/such/directory"], "/no/such/directory"),
        (&["run", "--env", "UNSET"], "UNSET"),
        (&["submit", "--time-limit", "5"], "duration"),
        (&["submit", "--name", "a/b"], "a/b"),
        (&["submit", "--name", &long_name], "limit"),
        (&["submit", "--after", "999999"], "999999"),
        (&["submit", "--array", "9-1"], "backwards"),
        (&["submit", "--array", "1-99999999999"], "limit"),
        (&["submit", "--each-line", "missing.txt"], "missing.txt"),
        (&["submit", "--each-line", "empty"], "empty"),
        (&["submit", "--sha256", "abc"], "--sha256"),
        (&["exec", &id, "--name", "web"], "web"),
        (&["exec", "999999"], "999999"),
        (&["exec", "../node"], "../node"),
    ];
    for (start, named) in cases {
        let ran = daemon.wharf([start, &["--", "true"][..]].concat());
        assert_eq!(ran.exits(125).says(named).text(), "");
    }
    let unknown = daemon.http("POST /v1/allocations", json!({"containers": [{"comand": ["true"]}]}).to_string());
    assert!(unknown.is(400).text().contains("comand"));
    assert_eq!(daemon.wharf(["ps", "-aq"]).line(), id);
    assert_eq!(daemon.allocation(&id).containers.len(), 1);
    assert!(is_alive(pid));
}

#[test]
fn usage_errors_have_a_status_that_commands_do_not() {
    let daemon = Daemon::builder().prepare();
    for command in ["run", "exec", "submit", "wait"] {
        daemon.wharf([command]).exits(125).says("Usage");
        assert!(daemon.wharf([command, "--help"]).ok().contains("Examples:"));
    }
    daemon.wharf(["ps", "--nonsense"]).exits(2);
}

#[test]
fn with_no_daemon_a_command_says_where_it_looked_and_starts_none() {
    let daemon = Daemon::builder().prepare();
    let socket = daemon.layout().socket().display().to_string();
    daemon.wharf(["run", "--", "true"]).exits(125).says(&socket);
    daemon.wharf(["events"]).exits(1).says(&socket);
    assert!(!daemon.state_dir().exists());
}
