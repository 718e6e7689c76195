//! `wharf logs`.

use std::{collections::BTreeMap, sync::mpsc, thread};

use clap::Args;

use crate::{
    cli::{
        Error, Result,
        cluster::Hadoop,
        connect,
        options::one_of,
        output::{self, note},
        target::{Id, Target},
    },
    client::{Chunk, Handle},
    model::{Container, ContainerId, LogPiece, LogQuery, ParseError, Size, Span, Stream, Timestamp},
    platform::clock,
};

/// A labelled line is held until it ends, so that containers never share one. A longer one is split.
const LINE_BYTES: usize = 64 << 10;

const EXAMPLES: &str = "\
An allocation's or an application's containers are merged in order of time.

Examples:
  wharf logs -f 42
  wharf logs 42/web --tail 100 --timestamps
  wharf logs app-43 --prefix --since 10m";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Logs {
    /// An allocation, a container or an application
    #[arg(value_name = "ID")]
    id: Id,
    /// Keep printing until it has finished
    #[arg(short, long)]
    follow: bool,
    /// Begin this many lines before the end
    #[arg(short = 'n', long, value_name = "LINES")]
    tail: Option<u64>,
    /// Begin this long ago, as in 10m, or at a UTC time, as in 2030-01-31T12:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = past)]
    since: Option<Timestamp>,
    /// Only this attempt. The first is 1
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Only this stream
    #[arg(long, ignore_case = true, value_parser = one_of!(Stream))]
    stream: Option<Stream>,
    /// Put the time before each line
    #[arg(short, long)]
    timestamps: bool,
    /// Put the container's id before each line
    #[arg(short, long)]
    prefix: bool,
    /// Print what the API returns: pieces of output, one to a line
    #[arg(long, conflicts_with_all = ["timestamps", "prefix"])]
    json: bool,
    #[command(flatten)]
    hadoop: Hadoop,
}

fn past(text: &str) -> Result<Timestamp, ParseError> {
    if text.contains(':') {
        return text.parse();
    }
    Ok(Timestamp(clock::wall().0.saturating_sub(text.parse::<Span>()?.0.as_micros() as u64)))
}

impl Logs {
    pub fn execute(self) -> Result {
        let Self { follow, tail, since, attempt, stream, .. } = self;
        let query = LogQuery { follow, tail, since, attempt, stream, ..Default::default() };
        if let Some((id, part)) = self.id.on_cluster() {
            return self.merged(self.hadoop.application(id)?.output(part, query, note)?);
        }
        let client = if self.follow { connect::patient_client() } else { connect::client() }?;
        match self.id.resolve(&client)? {
            Target::Application(id) => self.merged(client.application(id).logs(query)),
            Target::Allocation(id) => {
                let allocation = client.allocation(id);
                // Aggregated logs outlast the record, so its absence is for the logs call to report.
                allocation.get().iter().for_each(|found| note_attached(&found.containers));
                self.merged(allocation.logs(query))
            }
            Target::Container(id, name) => {
                let allocation = client.allocation(id);
                let container = allocation.container(&name);
                note_attached(container.get().ok().as_slice());
                if self.timestamps || self.prefix || self.json {
                    self.merged(container.merged_logs(query))
                } else {
                    both_streams(&container, &query)
                }
            }
        }
    }

    fn merged<E>(&self, pieces: impl Iterator<Item = Result<Chunk<LogPiece>, E>>) -> Result
    where
        Error: From<E>,
    {
        let mut lines = Lines { timestamps: self.timestamps, prefix: self.prefix, open: BTreeMap::new() };
        for chunk in pieces {
            let Chunk { dropped, output: piece } = chunk?;
            note_gap(dropped, format_args!("{}'s {}", piece.container, piece.stream));
            if self.json {
                output::json_line(&piece)?;
            } else if self.timestamps || self.prefix {
                output::write(piece.stream, &lines.label(&piece))?;
            } else {
                output::write(piece.stream, &piece.text.0)?;
            }
        }
        let mut unended = lines.open.into_iter();
        unended.try_for_each(|((_, stream), line)| output::write(stream, &[&line[..], b"\n"].concat()))
    }
}

fn note_attached(containers: &[Container]) {
    if !containers.is_empty() && containers.iter().all(|container| container.attached) {
        note("its output went straight to the client that ran it, and is not logged");
    }
}

fn note_gap(dropped: u64, what: impl std::fmt::Display) {
    if dropped > 0 {
        note(format!("{} of {what} are missing here: the log outgrew its cap", Size(dropped).rounded()));
    }
}

fn both_streams(container: &Handle<Container>, query: &LogQuery) -> Result {
    let wanted = Stream::ALL.iter().filter(|stream| query.stream.is_none_or(|only| only == **stream));
    let mut queries = wanted.map(|stream| LogQuery { stream: Some(*stream), ..query.clone() });
    if !query.follow {
        return queries.try_for_each(|query| copy_stream(container, query));
    }
    // Not joined: a failure of one must end the command while the other is still waiting.
    let (sender, results) = mpsc::channel();
    for query in queries {
        let (container, sender) = (container.clone(), sender.clone());
        thread::spawn(move || sender.send(copy_stream(&container, query)).ok());
    }
    drop(sender);
    results.iter().collect()
}

/// Copies one stream of a container to the same one of ours.
pub fn copy_stream(container: &Handle<Container>, query: LogQuery) -> Result {
    let stream = query.stream.unwrap_or(Stream::Stdout);
    for chunk in container.logs(query) {
        let chunk = chunk?;
        note_gap(chunk.dropped, stream);
        output::write(stream, &chunk.output)?;
    }
    Ok(())
}

/// Turns pieces of output into whole, labelled lines.
struct Lines {
    timestamps: bool,
    prefix: bool,
    /// The line that each stream is in the middle of, with its label.
    open: BTreeMap<(ContainerId, Stream), Vec<u8>>,
}

impl Lines {
    /// The lines that this piece completes.
    fn label(&mut self, piece: &LogPiece) -> Vec<u8> {
        let time = if self.timestamps { format!("{} ", piece.time) } else { String::new() };
        let label = if self.prefix { format!("{} | {time}", piece.container) } else { time };
        let key = (piece.container.clone(), piece.stream);
        let (mut line, mut complete) = (self.open.remove(&key).unwrap_or_default(), Vec::new());
        for part in piece.text.0.split_inclusive(|byte| *byte == b'\n') {
            if line.is_empty() {
                line.extend(label.as_bytes());
            }
            line.extend(part);
            if line.len() >= LINE_BYTES && !part.ends_with(b"\n") {
                line.push(b'\n');
            }
            if line.ends_with(b"\n") {
                complete.append(&mut line);
            }
        }
        if !line.is_empty() {
            self.open.insert(key, line);
        }
        complete
    }
}
