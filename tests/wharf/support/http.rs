//! Raw HTTP, for what the typed client would never send or would hide.

use std::{
    fmt,
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
};

use serde_json::Value;

use super::{Daemon, PATIENCE};

pub struct Reply {
    pub status: u16,
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    /// Asserts its status.
    #[track_caller]
    pub fn is(&self, status: u16) -> &Self {
        assert_eq!(self.status, status, "{self:?}");
        self
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:.4000}", self.status, self.text())
    }
}

impl Daemon {
    /// One request on the Unix socket, such as `http("POST /v1/allocations", json!({}).to_string())`.
    #[track_caller]
    pub fn http(&self, request: &str, body: impl AsRef<[u8]>) -> Reply {
        self.http_with(request, &[], body)
    }

    #[track_caller]
    pub fn http_with(&self, request: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Reply {
        let stream = UnixStream::connect(self.layout().socket()).expect("the daemon listens");
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        exchange(stream, "localhost", request, headers, body.as_ref())
    }

    /// One request over plain TCP, with no token unless `headers` has one.
    #[track_caller]
    pub fn http_tcp(&self, request: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Reply {
        let url = self.url();
        let address = url.trim_start_matches("http://");
        let stream = TcpStream::connect(address).expect("the daemon listens");
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        exchange(stream, address, request, headers, body.as_ref())
    }
}

#[track_caller]
fn exchange(mut stream: impl Read + Write, host: &str, request: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
    let length = body.len().to_string();
    let usual =
        [("Host", host), ("Connection", "close"), ("Content-Type", "application/json"), ("Content-Length", &length)];
    let usual = usual.iter().filter(|(name, _)| !headers.iter().any(|(given, _)| given.eq_ignore_ascii_case(name)));
    let head: String = usual.chain(headers).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    // A daemon may answer and close before it has read a body that it refuses.
    stream.write_all(&[format!("{request} HTTP/1.1\r\n{head}\r\n").as_bytes(), body].concat()).ok();
    let mut bytes = Vec::new();
    let read = stream.read_to_end(&mut bytes);
    let Some(end) = bytes.windows(4).position(|window| window == b"\r\n\r\n") else {
        panic!("no answer to {request}: {read:?}");
    };
    let mut lines = str::from_utf8(&bytes[..end]).unwrap().lines();
    let status = lines.next().unwrap().split(' ').nth(1).unwrap().parse().unwrap();
    let headers = lines.filter_map(|line| line.split_once(':')).map(|(name, value)| (name.into(), value.trim().into()));
    let mut reply = Reply { status, headers: headers.collect(), body: bytes[end + 4..].to_vec() };
    if reply.header("transfer-encoding") == Some("chunked") {
        reply.body = join_chunks(&reply.body);
    }
    reply
}

/// The whole chunks, even of a reply that broke off.
fn join_chunks(mut rest: &[u8]) -> Vec<u8> {
    let mut body = Vec::new();
    while let Some(end) = rest.windows(2).position(|window| window == b"\r\n") {
        let size = usize::from_str_radix(str::from_utf8(&rest[..end]).unwrap(), 16).unwrap();
        let Some((chunk, after)) = rest[end + 2..].split_at_checked(size + 2) else { break };
        body.extend(&chunk[..size]);
        rest = after;
    }
    body
}
