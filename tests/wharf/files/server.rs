//! An HTTP server on loopback that can stall, break off and fail on request.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use parking_lot::{Condvar, Mutex};

use crate::support::PATIENCE;

#[derive(Clone, Default)]
pub struct Page {
    pub body: Vec<u8>,
    pub headers: Vec<(&'static str, String)>,
    /// Answers with these, one for each request, before it serves the body.
    pub statuses: Vec<u16>,
    /// Closes the connection halfway through so many bodies.
    pub breaks: usize,
    /// Stops halfway through the body until [`Server::release`].
    pub held: bool,
}

impl Page {
    /// With an ETag that follows its content.
    pub fn tagged(body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { headers: vec![("ETag", format!("\"{:x}\"", crc32fast::hash(&body)))], body, ..Self::default() }
    }
}

#[derive(Default)]
struct Site {
    pages: HashMap<String, Page>,
    bodies: HashMap<String, usize>,
    requests: usize,
}

#[derive(Clone)]
pub struct Server {
    address: SocketAddr,
    site: Arc<(Mutex<Site>, Condvar)>,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), site: Arc::default() };
        let serving = server.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serving = serving.clone();
                thread::spawn(move || serving.answer(stream));
            }
        });
        server
    }

    /// Serves `page` from now on, and returns its URL.
    pub fn put(&self, name: &str, page: Page) -> String {
        self.site.0.lock().pages.insert(name.into(), page);
        self.url(name)
    }

    pub fn url(&self, name: &str) -> String {
        format!("http://{}/{name}", self.address)
    }

    /// How often it began to send this page's body.
    pub fn bodies(&self, name: &str) -> usize {
        self.site.0.lock().bodies.get(name).copied().unwrap_or(0)
    }

    pub fn requests(&self) -> usize {
        self.site.0.lock().requests
    }

    pub fn release(&self, name: &str) {
        self.site.0.lock().pages.get_mut(name).unwrap().held = false;
        self.site.1.notify_all();
    }

    fn answer(&self, mut stream: TcpStream) -> io::Result<()> {
        let head: Vec<String> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some((method, rest)) = head.first().and_then(|line| line.split_once(" /")) else { return Ok(()) };
        let name = rest.split([' ', '?']).next().unwrap();

        let mut site = self.site.0.lock();
        site.requests += 1;
        let mut missing = Page { statuses: vec![404], ..Page::default() };
        let stored = site.pages.get_mut(name).unwrap_or(&mut missing);
        let page = stored.clone();
        let asks_for = |tag: &str| head.iter().any(|line| line.eq_ignore_ascii_case(&format!("if-none-match: {tag}")));
        let unchanged = page.headers.iter().any(|(header, tag)| *header == "ETag" && asks_for(tag));
        let status = (!stored.statuses.is_empty()).then(|| stored.statuses.remove(0));
        let status = status.unwrap_or(if unchanged { 304 } else { 200 });
        let sends = status == 200 && method == "GET";
        stored.breaks = stored.breaks.saturating_sub(sends.into());
        *site.bodies.entry(name.into()).or_default() += usize::from(sends);
        drop(site);

        let length = if status == 200 { page.body.len() } else { 0 };
        let headers: String = page.headers.iter().map(|(header, value)| format!("{header}: {value}\r\n")).collect();
        let head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n");
        stream.write_all(head.as_bytes())?;
        if !sends {
            return Ok(());
        }
        let (first, second) = page.body.split_at(length / 2);
        stream.write_all(first)?;
        self.site.1.wait_while_for(&mut self.site.0.lock(), |site| site.pages[name].held, PATIENCE);
        if page.breaks == 0 { stream.write_all(second) } else { Ok(()) }
    }
}
