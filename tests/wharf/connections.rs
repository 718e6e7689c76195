//! Limits on connections, bodies and slow clients.

use std::{
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
};

use wharfd::platform::machine::raise_open_files_limit;

use crate::support::{Account, Daemon, PATIENCE, Running, is_root, skip, until};

fn send(daemon: &Daemon, head: &str) -> UnixStream {
    let mut stream = UnixStream::connect(daemon.layout().socket()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(head.as_bytes()).unwrap();
    stream
}

fn get(daemon: &Daemon, path: &str) -> UnixStream {
    send(daemon, &format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"))
}

fn reply(mut stream: impl Read) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn thousands_of_waits_and_hundreds_of_followers_are_all_answered() {
    raise_open_files_limit().unwrap();
    if nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE).unwrap().0 < 10_000 {
        return skip("needs a limit of 10,000 open files");
    }
    let daemon = Daemon::start();
    let id = daemon.wharf(["submit", "--", "sh", "-c", "until [ -e go ]; do sleep 0.1; done; echo last"]).line();
    let many = |count, path: &str| (0..count).map(|_| get(&daemon, &format!("/v1/allocations/{id}{path}"))).collect();
    let (waits, followers): (Vec<_>, Vec<_>) =
        (many(3_000, "?wait=finished"), many(200, "/containers/main/logs?follow=true"));
    daemon.wharf(["run", "--", "touch", "go"]).ok();
    waits.into_iter().for_each(|wait| assert!(reply(wait).contains(r#""state":"released""#)));
    followers.into_iter().for_each(|follower| assert!(reply(follower).contains("last\n")));
}

#[test]
fn a_full_tcp_port_leaves_the_socket_open() {
    let daemon = Daemon::builder().tcp().setting("max_connections", 8).start();
    let (url, token) = (daemon.url(), daemon.token());
    let hold = |_| {
        let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
        write!(stream, "GET /v1/events HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
        stream
    };
    let held: Vec<_> = (0..32).map(hold).collect();
    assert_eq!(daemon.wharf(["run", "--", "echo", "through"]).line(), "through");
    drop(held);
    daemon.http_tcp("GET /healthz", &[], "").is(200);
}

#[test]
fn one_user_cannot_take_every_connection() {
    if !is_root() {
        return skip("needs root, to be two users");
    }
    let daemon = Daemon::builder().setting("max_connections", 8).start();
    let follow = |_| Running::start(daemon.program(daemon.binary(), Some(Account::FIRST)).arg("events"));
    let held: Vec<_> = (0..8).map(follow).collect();
    until("the first user is turned away", || held.iter().any(|events| !events.stderr().is_empty()));

    daemon.wharf_as(Account::SECOND, ["run", "--", "true"]).ok();
    daemon.wharf(["run", "--", "true"]).ok();
    drop(held);
    until("the first user is let in again", || daemon.wharf_as(Account::FIRST, ["node"]).status.success());
}

#[test]
fn a_client_that_never_finishes_its_request_is_dropped() {
    let daemon = Daemon::start();
    for stream in ["", "GET /v1/node HTTP/1.1\r\nHost: loc"].map(|head| send(&daemon, head)) {
        assert!(reply(stream).starts_with("HTTP/1.1 408"));
    }
}

#[test]
fn a_body_past_the_limit_is_refused_before_it_is_sent() {
    let daemon = Daemon::start();
    for (path, limit) in [("allocations", "4 MiB"), ("applications", "128 MiB")] {
        let head = format!("POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000000\r\n\r\n");
        let text = reply(send(&daemon, &head));
        assert!(text.starts_with("HTTP/1.1 413") && text.contains(limit), "{text}");
    }
}
