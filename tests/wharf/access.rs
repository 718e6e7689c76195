//! Who may do what: users of a root daemon, holders of tokens, and browsers' sessions.

use std::{
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
};

use serde_json::{Value, json};
use wharfd::model::{AllocationState, SignInLink};

use crate::support::{Account, Daemon, Ran, Reply, is_alive, is_root, skip, until};

const SECRET: &str = "for-the-first-user-only";

fn call(daemon: &Daemon, token: &str, request: &str, body: Value) -> Reply {
    daemon.http_tcp(request, &[("Authorization", &format!("Bearer {token}"))], body.to_string())
}

/// Every call in the schema whose path begins so, made on `id`, with a body that would be valid.
fn calls(daemon: &Daemon, beginning: &str, id: &str) -> Vec<(String, Value)> {
    let schema = daemon.http("GET /openapi.json", "").json();
    let paths = schema["paths"].as_object().unwrap().iter().filter(|(path, _)| path.starts_with(beginning));
    let all: Vec<_> = paths
        .flat_map(|(path, methods)| methods.as_object().unwrap().keys().map(move |method| (method, path)))
        .map(|(method, path)| {
            let body = match path.rsplit('/').next().unwrap() {
                "signal" => json!({"signal": "KILL"}),
                "terminal" => json!({"rows": 1, "columns": 1}),
                "containers" | "replace" => json!({"command": ["true"]}),
                _ => json!({}),
            };
            (format!("{} {}", method.to_uppercase(), path.replace("{id}", id).replace("{name}", "main")), body)
        })
        .collect();
    assert!(!all.is_empty());
    all
}

/// Has the first user run something that prints a secret and leaves it in a file, and gives its id and pid.
fn start_private_work(daemon: &Daemon) -> (String, u32) {
    daemon.write("input", SECRET);
    let script = "cat input | tee output; exec sleep 999";
    let words = ["submit", "--app", "mine", "--name", "private", "--file", "input", "--", "sh", "-c", script];
    let id = daemon.wharf_as(Account::FIRST, words).line();
    until("its owner reads its log", || daemon.wharf_as(Account::FIRST, ["logs", &id]).text() == SECRET);
    let pid = until("it has a pid", || daemon.allocation(&id).containers[0].pid);
    (id, pid)
}

#[test]
fn a_user_cannot_see_stop_or_enter_anothers_work() {
    if !is_root() {
        return skip("needs root, to be two users");
    }
    let daemon = Daemon::start();
    let (id, pid) = start_private_work(&daemon);
    let application = daemon.allocation(&id).application.to_string();
    let queued = daemon.wharf_as(Account::FIRST, ["submit", "--name", "private", "--cpu", "4", "--", "true"]).line();
    let second = |words: &[&str]| daemon.wharf_as(Account::SECOND, words);

    for target in [&id, &format!("{id}/main"), &application, &queued, "private", "mine"] {
        for verb in ["show", "logs", "wait", "stop", "pause", "restart"] {
            let ran = second(&[verb, target]);
            assert!(!ran.status.success() && ran.text().is_empty(), "{verb} {target}");
        }
    }
    second(&["exec", &id, "--", "touch", "entered"]).exits(125);
    second(&["submit", "--app", &application, "--", "true"]).exits(125);
    second(&["submit", "--after", &id, "--", "true"]).exits(125);
    for list in [&["ps", "-a", "--json"][..], &["queue", "--json"], &["node", "--json"]] {
        assert!(!second(list).ok().contains("private"), "{list:?}");
    }
    assert!(daemon.wharf_as(Account::FIRST, ["ps", "--json"]).ok().contains("private"));
    assert!(is_alive(pid));
    assert_eq!(daemon.allocation(&id).containers.len(), 1);
    assert_eq!(daemon.allocation(&queued).state, AllocationState::Queued);
}

#[test]
fn no_call_of_the_api_reaches_anothers_work() {
    if !is_root() {
        return skip("needs root, to be two users");
    }
    let daemon = Daemon::builder().tcp().flags(["--faults"]).start();
    let (id, pid) = start_private_work(&daemon);
    let application = daemon.allocation(&id).application.to_string();
    let token = daemon.wharf_as(Account::SECOND, ["token", "rotate"]).line();
    let aimed = [calls(&daemon, "/v1/allocations/", &id), calls(&daemon, "/v1/applications/", &application)];
    for (request, body) in aimed.into_iter().flatten() {
        assert_eq!(call(&daemon, &token, &request, body).status, 404, "{request}");
    }
    for request in ["POST /v1/drain", "DELETE /v1/drain", "POST /v1/shutdown", "GET /v1/actors", "POST /v1/faults"] {
        assert_eq!(call(&daemon, &token, request, json!({})).status, 403, "{request}");
    }
    assert_eq!(call(&daemon, &token, "GET /v1/applications?state=all", json!({})).json()["applications"], json!([]));
    assert!(is_alive(pid));

    let own = call(&daemon, &token, "POST /v1/allocations", json!({"reusable": true})).is(201).json();
    assert_eq!(own["owner"], Account::SECOND.uid.to_string());
    let mut stream = TcpStream::connect(daemon.url().trim_start_matches("http://")).unwrap();
    write!(stream, "GET /v1/events?after=0 HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n")
        .unwrap();
    let first = BufReader::new(stream).lines().map(Result::unwrap).find(|line| line.contains(r#""allocation":""#));
    assert!(first.unwrap().contains(&format!(r#""allocation":{}"#, own["id"])));
}

#[test]
fn a_user_cannot_read_anothers_logs_or_files_from_the_disk() {
    if !is_root() {
        return skip("needs root, to be two users");
    }
    let daemon = Daemon::start();
    let (id, pid) = start_private_work(&daemon);
    let found = Ran::of(daemon.program("grep", None).args(["-rl", "-D", "skip", SECRET]).arg(daemon.state_dir())).ok();
    let output = daemon.allocation(&id).containers[0].cwd.clone().unwrap().as_path().join("output");
    assert!(found.contains("/logs/") && found.contains(output.to_str().unwrap()), "{found}");
    assert_eq!(Ran::of(daemon.program("cat", Some(Account::FIRST)).arg(&output)).ok(), SECRET);

    let (token, records) = (daemon.layout().token(), daemon.layout().store().join("db"));
    let through_proc = ["environ", "cwd/output"].map(|name| format!("/proc/{pid}/{name}"));
    let paths = found.lines().chain(through_proc.iter().map(String::as_str)).map(OsStr::new);
    for path in paths.chain([token.as_os_str(), records.as_os_str()]) {
        let path = path.to_str().unwrap();
        Ran::of(daemon.program("cat", Some(Account::SECOND)).arg(path)).exits(1).says("Permission denied");
        // Nor by having the daemon, which is root, fetch it.
        let fetched = daemon.wharf_as(Account::SECOND, ["run", "--file", &format!("{path}#it"), "--", "cat", "it"]);
        assert!(!fetched.status.success() && fetched.text().is_empty(), "{path}");
    }
}

#[test]
fn a_daemon_that_is_not_root_is_closed_to_other_users() {
    if !is_root() {
        return skip("needs root, to be two users");
    }
    let daemon = Daemon::builder().user(Account::FIRST).start();
    daemon.wharf(["node"]).ok();
    assert!(!daemon.wharf_as(Account::SECOND, ["node"]).status.success());
    // Root passes the socket's permissions, and is refused by the daemon itself.
    daemon.http("GET /v1/node", "").is(403);
    daemon.wharf(["shutdown"]).ok();
}

#[test]
fn an_allocations_token_reaches_that_allocation_only() {
    let daemon = Daemon::builder().tcp().start();
    let request = json!({"reusable": true, "class": "opportunistic", "resources": {"cpu": 1, "memory": "64M"}});
    let [own, other] = [(); 2].map(|()| daemon.http("POST /v1/allocations?wait=active", request.to_string()).json());
    let (id, token) = (own["id"].as_str().unwrap(), own["token"].as_str().unwrap());
    let path = format!("/v1/allocations/{id}");

    let start = format!("POST {path}/containers?wait=finished");
    call(&daemon, token, &start, json!({"name": "x", "command": ["echo", "hi"]})).is(201);
    assert_eq!(call(&daemon, token, &format!("GET {path}/containers/x/logs"), json!({})).text(), "hi\n");
    assert!(!call(&daemon, token, &format!("GET {path}"), json!({})).is(200).text().contains(token));
    for change in
        [json!({"resources": {"cpu": 2}}), json!({"resources": {"memory": "0"}}), json!({"class": "guaranteed"})]
    {
        call(&daemon, token, &format!("PATCH {path}"), change).is(403);
    }
    let open = ["GET /v1/events", "POST /v1/sessions"];
    for (request, body) in calls(&daemon, "/v1/", other["id"].as_str().unwrap()) {
        if !open.contains(&request.as_str()) {
            assert_eq!(call(&daemon, token, &request, body).status, 403, "{request}");
        }
    }
    call(&daemon, &format!("{id}.guess"), &format!("GET {path}"), json!({})).is(401);
    call(&daemon, token, &format!("DELETE {path}?wait=finished"), json!({})).is(200);
}

#[test]
fn rotation_ends_the_old_token_for_good() {
    let mut daemon = Daemon::builder().tcp().start();
    let (old, new) = (daemon.token(), daemon.wharf(["token", "rotate"]).line());
    assert_eq!(daemon.token(), new);
    assert_eq!(fs::metadata(daemon.layout().token()).unwrap().permissions().mode() & 0o777, 0o600);
    let mut pairs = vec![(old, new)];
    if is_root() {
        pairs.push([(); 2].map(|()| daemon.wharf_as(Account::FIRST, ["token", "rotate"]).line()).into());
    }
    for _ in 0..2 {
        for (old, new) in &pairs {
            call(&daemon, old, "GET /v1/node", json!({})).is(401);
            call(&daemon, new, "GET /v1/node", json!({})).is(200);
        }
        daemon.kill_and_restart();
    }
}

#[test]
fn a_browsers_session_can_stop_work_but_start_none() {
    let daemon = Daemon::builder().tcp().start();
    let id = daemon.wharf(["alloc"]).line();
    let link: SignInLink = daemon.wharf(["ui", "--json"]).json();
    let code = json!({"code": link.url.split_once("#code=").unwrap().1}).to_string();
    daemon.http_tcp("POST /v1/sessions", &[("Host", "rebound.example")], &code).is(403);
    let reply = daemon.http_tcp("POST /v1/sessions", &[], &code);
    assert_eq!(reply.is(201).header("set-cookie"), None);
    daemon.http_tcp("POST /v1/sessions", &[], &code).is(401);

    let token = reply.json()["token"].as_str().unwrap().to_owned();
    let mut allowed = Vec::new();
    for (request, body) in calls(&daemon, "/v1/", &id).into_iter().filter(|(request, _)| request.starts_with('P')) {
        if call(&daemon, &token, &request, body).status != 403 {
            allowed.push(request.rsplit('/').next().unwrap().to_owned());
        }
    }
    assert_eq!(allowed, ["pause", "resume", "drain", "sessions"]);
    call(&daemon, &token, &format!("DELETE /v1/allocations/{id}"), json!({})).is(200);
}

#[test]
fn the_port_that_ui_opens_takes_no_token_but_a_sessions() {
    let daemon = Daemon::start();
    let [first, second] = [(); 2].map(|()| daemon.wharf(["ui"]).line().split_once("/#").unwrap().0.to_owned());
    assert_eq!(first, second);
    let mut command = daemon.command(["node"]);
    Ran::of(command.env("WHARF_HOST", first).env("WHARF_TOKEN", daemon.token())).exits(1).says("only the dashboard");
}

#[test]
fn a_fault_in_the_tls_settings_stops_the_daemon_and_is_named() {
    let mut daemon = Daemon::builder().tcp().prepare();
    let path = daemon.write("not.pem", "not PEM").display().to_string();
    daemon.reconfigure(|builder| builder.setting("tls_certificate", path.clone()));
    Ran::of(&mut daemon.daemon_command()).exits(1).says("tls_key");
    daemon.reconfigure(|builder| builder.setting("tls_key", path.clone()));
    Ran::of(&mut daemon.daemon_command()).exits(1).says("tls_certificate").says(&path);
}
