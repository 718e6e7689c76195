//! Logs and events. When a reply breaks off, each asks again from where it was.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, ErrorKind},
    time::{Duration, Instant},
};

use serde::Serialize;
use ureq::BodyReader;

use super::{Call, Client, Error, Method, call::Outage};
use crate::{
    model::{ContainerId, Event, LogPiece, LogQuery, Stream, Timestamp},
    platform::clock,
};

const BUFFER_BYTES: usize = 64 << 10;
/// A reply that stayed open this long came from a working daemon, even if it held nothing.
const HEALTHY: Duration = Duration::from_secs(1);

/// A reply that is read as it comes, and opened again when it breaks off.
struct Feed {
    client: Client,
    path: String,
    reply: Option<(BufReader<BodyReader<'static>>, Instant)>,
    outage: Outage,
}

impl Feed {
    fn new(client: &Client, path: String) -> Self {
        Self { client: client.clone(), path, reply: None, outage: Outage::default() }
    }

    /// Opens the reply and gives its `Wharf-Offset`, if it has one.
    fn open(&mut self, shape: impl FnOnce(Call) -> Call) -> Result<Option<u64>, Error> {
        let response = shape(self.client.call(Method::GET, &self.path)).open()?;
        let offset = response.headers().get("wharf-offset").and_then(|value| value.to_str().ok()?.parse().ok());
        self.reply = Some((BufReader::with_capacity(BUFFER_BYTES, response.into_body().into_reader()), Instant::now()));
        Ok(offset)
    }

    /// What `take` reads, or `None` when the reply has to be opened again.
    fn read<T>(&mut self, take: impl FnOnce(&mut dyn BufRead) -> io::Result<T>) -> Result<Option<T>, Error> {
        let Some((reader, opened)) = &mut self.reply else { return Ok(None) };
        let taken = take(reader);
        if taken.is_ok() || opened.elapsed() >= HEALTHY {
            self.outage = Outage::default();
        }
        taken.map(Some).or_else(|error| {
            self.reply = None;
            self.outage.pause(&self.client, Error::of_transport(&self.client.endpoint, error.into())).map(|()| None)
        })
    }
}

fn line(reader: &mut dyn BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).map(|_| line)
}

/// Whether the first byte that `query` asks for is one that the client can't know beforehand.
fn starts_midway(query: &LogQuery) -> bool {
    query.tail.is_some() || query.since.is_some() || query.attempt.is_some()
}

/// Some output, and what was lost before it.
#[derive(Debug, Clone, PartialEq)]
pub struct Chunk<T> {
    /// Bytes of this stream that were rotated away before they could be read.
    pub dropped: u64,
    pub output: T,
}

/// One stream of one container, with no byte repeated and every gap told.
pub struct Logs {
    feed: Feed,
    query: LogQuery,
}

impl Logs {
    /// Offsets count the stream's own bytes, so timestamps are not asked for. [`MergedLogs`] has them.
    pub(super) fn new(client: &Client, path: String, query: LogQuery) -> Self {
        Self { feed: Feed::new(client, path), query: LogQuery { timestamps: false, ..query } }
    }

    fn advance(&mut self) -> Result<Option<Chunk<Vec<u8>>>, Error> {
        loop {
            let taken = self.feed.read(|reader| {
                let bytes = reader.fill_buf()?.to_vec();
                reader.consume(bytes.len());
                Ok(bytes)
            })?;
            if let Some(output) = taken {
                *self.query.offset.get_or_insert(0) += output.len() as u64;
                return Ok((!output.is_empty()).then_some(Chunk { dropped: 0, output }));
            }
            let wanted = self.query.offset.or((!starts_midway(&self.query)).then_some(0));
            // With no offset at all, the daemon would mark gaps with text among the bytes.
            self.query.offset.get_or_insert(0);
            let first = self.feed.open(|call| call.query(&self.query))?.or(wanted);
            (self.query.offset, self.query.tail, self.query.since) = (first, None, None);
            if let (Some(first), Some(wanted)) = (first, wanted)
                && first > wanted
            {
                return Ok(Some(Chunk { dropped: first - wanted, output: Vec::new() }));
            }
        }
    }
}

impl Iterator for Logs {
    type Item = Result<Chunk<Vec<u8>>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}

/// The output of several containers in order of time, with no byte repeated and every gap told.
pub struct MergedLogs {
    feed: Feed,
    query: LogQuery,
    midway: bool,
    /// The offset that comes next in each stream.
    positions: HashMap<(ContainerId, Stream), u64>,
    /// The earliest time that the first reply covered.
    began: Option<Timestamp>,
}

impl MergedLogs {
    pub(super) fn new(client: &Client, path: String, query: LogQuery) -> Self {
        let query = LogQuery { json: true, timestamps: false, prefix: false, ..query };
        let (feed, midway) = (Feed::new(client, path), starts_midway(&query));
        Self { feed, query, midway, positions: HashMap::new(), began: None }
    }

    fn advance(&mut self) -> Result<Option<Chunk<LogPiece>>, Error> {
        loop {
            let Some(line) = self.feed.read(line)? else {
                // Counted from a later end, the same tail would skip what came in between.
                if self.began.is_some() && self.query.tail.take().is_some() {
                    self.query.since = self.query.since.max(self.began);
                }
                let asked = clock::wall();
                self.feed.open(|call| call.query(&self.query).unhurried())?;
                self.began.get_or_insert(asked);
                continue;
            };
            if line.is_empty() {
                return Ok(None);
            }
            if let Some(chunk) = self.unseen(serde_json::from_slice(&line)?) {
                return Ok(Some(chunk));
            }
        }
    }

    fn unseen(&mut self, piece: LogPiece) -> Option<Chunk<LogPiece>> {
        self.began = self.began.min(Some(piece.time));
        let start = if self.midway { piece.offset } else { 0 };
        Chunk::past(self.positions.entry((piece.container.clone(), piece.stream)).or_insert(start), piece)
    }
}

impl Chunk<LogPiece> {
    /// What `piece` holds from `position` in its stream on, if anything. It moves the position to its end.
    pub(crate) fn past(position: &mut u64, mut piece: LogPiece) -> Option<Self> {
        let end = piece.offset + piece.text.0.len() as u64;
        if end <= *position {
            return None;
        }
        let dropped = piece.offset.saturating_sub(*position);
        piece.text.0.drain(..position.saturating_sub(piece.offset) as usize);
        piece.offset = piece.offset.max(*position);
        *position = end;
        Some(Self { dropped, output: piece })
    }
}

impl Iterator for MergedLogs {
    type Item = Result<Chunk<LogPiece>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}

/// Events as they happen. It never ends, but for an error.
pub struct Events {
    feed: Feed,
    query: EventQuery,
}

#[derive(Default, Serialize)]
struct EventQuery {
    after: Option<u64>,
    allocation: Option<String>,
    application: Option<String>,
}

impl Client {
    /// Events from now on. The stream opens when the first is asked for.
    pub fn events(&self) -> Events {
        Events { feed: Feed::new(self, "/v1/events".into()), query: EventQuery::default() }
    }
}

impl Events {
    /// Begins after the event with this id. Zero gives all that the daemon remembers.
    pub fn after(mut self, id: u64) -> Self {
        self.query.after = Some(id);
        self
    }

    pub fn of_allocation(mut self, id: impl ToString) -> Self {
        self.query.allocation = Some(id.to_string());
        self
    }

    pub fn of_application(mut self, id: impl ToString) -> Self {
        self.query.application = Some(id.to_string());
        self
    }

    fn advance(&mut self) -> Result<Event, Error> {
        // A daemon that exits closes the stream cleanly, and its successor has more.
        let endless = |reader: &mut dyn BufRead| match line(reader)? {
            line if line.ends_with(b"\n") => Ok(line),
            _ => Err(ErrorKind::UnexpectedEof.into()),
        };
        let mut id = None;
        loop {
            let Some(line) = self.feed.read(endless)? else {
                id = None;
                self.feed.open(|call| call.query(&self.query))?;
                continue;
            };
            if let Some(data) = line.strip_prefix(b"data:") {
                let event: Event = serde_json::from_slice(data)?;
                self.query.after = Some(event.id);
                return Ok(event);
            } else if let Some(number) = line.strip_prefix(b"id:") {
                id = Some(serde_json::from_slice(number)?);
            } else if line == b"\n" {
                // An id with no data marks where the stream stands.
                self.query.after = id.take().or(self.query.after);
            }
        }
    }
}

impl Iterator for Events {
    type Item = Result<Event, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.advance())
    }
}
