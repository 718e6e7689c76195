//! What the typed client sends again, against a scripted stand-in that fails at chosen moments.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixListener,
    thread::{self, JoinHandle},
    time::Duration,
};

use tempfile::TempDir;
use wharfd::{
    client::{Client, Error, Method},
    model::{Code, Layout, LogQuery},
};

/// Answers one connection with each reply in turn and closes it. Gives the heads of the requests.
fn scripted(replies: Vec<String>) -> (TempDir, Client, JoinHandle<Vec<String>>) {
    let directory = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(Layout(directory.path().into()).socket()).unwrap();
    let server = thread::spawn(move || {
        let answer = |reply: String| {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let mut head = String::new();
            while stream.read_line(&mut head).unwrap() > 2 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            stream.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
            stream.get_mut().write_all(reply.as_bytes()).unwrap();
            head
        };
        replies.into_iter().map(answer).collect()
    });
    let client = Client::local(directory.path());
    (directory, client, server)
}

fn whole(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

fn streamed(offset: u64, body: &str, complete: bool) -> String {
    let end = if complete { "0\r\n\r\n" } else { "" };
    format!(
        "HTTP/1.1 200 -\r\nwharf-offset: {offset}\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n{end}",
        body.len()
    )
}

#[test]
fn a_creation_is_repeated_under_one_key_until_it_is_answered() {
    let retry = whole(503, r#"{"error": {"code": "retry", "message": "restarting"}}"#);
    let cut_short = whole(201, "12345").replace("345", "");
    let (_directory, client, server) = scripted(vec![String::new(), retry, cut_short, whole(201, "7")]);
    assert_eq!(client.call(Method::POST, "/v1/allocations").json(&()).keyed().fetch::<u32>().unwrap(), 7);
    let heads = server.join().unwrap();
    assert!(heads[0].contains("idempotency-key: ") && heads.iter().all(|head| *head == heads[0]), "{heads:?}");
}

#[test]
fn a_signal_that_may_have_arrived_is_not_sent_again() {
    let (_directory, client, server) = scripted(vec![String::new()]);
    assert!(matches!(client.allocation(1).signal("HUP"), Err(Error::Interrupted { .. })));
    assert_eq!(server.join().unwrap().len(), 1);
}

#[test]
fn a_refusal_is_final_and_patience_has_an_end() {
    let (_directory, client, server) = scripted(vec![whole(404, r#"{"error": {"code": "not_found", "message": ""}}"#)]);
    assert_eq!(client.allocation("../x").get().unwrap_err().code(), Some(Code::NotFound));
    assert!(server.join().unwrap()[0].starts_with("GET /v1/allocations/..%2Fx "));
    assert!(client.with_patience(Duration::from_millis(50)).node().unwrap_err().is_transient());
}

#[test]
fn a_log_resumes_where_it_broke_off_and_tells_the_gap() {
    let (_directory, client, server) = scripted(vec![streamed(10, "abc", false), streamed(20, "def", true)]);
    let logs = client.allocation(1).container("main").logs(LogQuery { tail: Some(1), ..Default::default() });
    let chunks: Vec<_> = logs.map(Result::unwrap).map(|chunk| (chunk.dropped, chunk.output)).collect();
    assert_eq!(chunks, [(0, b"abc".to_vec()), (7, Vec::new()), (0, b"def".to_vec())]);
    assert!(server.join().unwrap()[1].contains("/logs?offset=13 "));
}
