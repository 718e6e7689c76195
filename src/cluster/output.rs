//! What tasks have printed, as it is kept in the application's directory.

use std::{
    collections::{HashMap, VecDeque},
    io,
    ops::Range,
};

use serde::{Deserialize, Serialize};

use super::tape;
use crate::{
    client::Chunk,
    model::{ContainerId, LogPiece, LogQuery, Stream, yarn_ids},
};

/// In `piece`, the allocation is the task's number.
#[derive(Serialize, Deserialize)]
pub struct Line {
    /// Tells a task's attempts apart: no two share a YARN container.
    pub run: (i32, i64),
    pub piece: LogPiece,
}

pub fn run_in(container: yarn_ids::ContainerId) -> (i32, i64) {
    (container.attempt.number, container.number)
}

type Source = ((i32, i64), ContainerId, Stream);

/// Gives each byte once, though a new master copies a running task's output from the start.
pub struct Output {
    tape: tape::Reader,
    tasks: Range<u64>,
    query: LogQuery,
    positions: HashMap<Source, u64>,
    ready: VecDeque<Chunk<LogPiece>>,
    /// Some of the oldest output was no longer kept.
    pub trimmed: bool,
}

impl Output {
    pub fn new(tape: tape::Reader, tasks: Range<u64>, query: LogQuery) -> Self {
        Self { tape, tasks, query, positions: HashMap::new(), ready: VecDeque::new(), trimmed: false }
    }

    /// `None` at the present end.
    pub fn next(&mut self) -> io::Result<Option<Chunk<LogPiece>>> {
        let mut tails = self.query.tail.take().map(Tails::new);
        while self.ready.is_empty()
            && let Some((dropped, batch)) = self.tape.next()?
        {
            self.trimmed |= dropped > 0 && tails.is_none();
            for line in tape::lines(&batch) {
                match (self.unseen(line?), &mut tails) {
                    (Some(chunk), Some(tails)) => tails.add(chunk.output),
                    (chunk, _) => self.ready.extend(chunk),
                }
            }
        }
        if let Some(tails) = tails {
            self.ready.extend(tails.pieces().into_iter().map(|output| Chunk { dropped: 0, output }));
        }
        Ok(self.ready.pop_front())
    }

    fn unseen(&mut self, Line { run, piece }: Line) -> Option<Chunk<LogPiece>> {
        let LogQuery { stream, since, .. } = self.query;
        if !self.tasks.contains(&piece.container.allocation.0) || stream.is_some_and(|only| only != piece.stream) {
            return None;
        }
        let position = self.positions.entry((run, piece.container.clone(), piece.stream)).or_default();
        Chunk::past(position, piece).filter(|chunk| since <= Some(chunk.output.time))
    }
}

/// The last lines of each stream of each container.
struct Tails {
    most: u64,
    added: u64,
    streams: HashMap<(ContainerId, Stream), Tail>,
}

#[derive(Default)]
struct Tail {
    /// Each with its place among those of every stream.
    pieces: VecDeque<(u64, LogPiece)>,
    ends: u64,
}

fn line_ends(piece: &LogPiece) -> u64 {
    memchr::memchr_iter(b'\n', &piece.text.0).count() as u64
}

impl Tails {
    fn new(most: u64) -> Self {
        Self { most, added: 0, streams: HashMap::new() }
    }

    fn add(&mut self, piece: LogPiece) {
        let Tail { pieces, ends } = self.streams.entry((piece.container.clone(), piece.stream)).or_default();
        (self.added, *ends) = (self.added + 1, *ends + line_ends(&piece));
        pieces.push_back((self.added, piece));
        while let Some((_, old)) = pieces.pop_front_if(|(_, old)| *ends - line_ends(old) > self.most) {
            *ends -= line_ends(&old);
        }
    }

    fn pieces(self) -> Vec<LogPiece> {
        let mut kept = Vec::new();
        for Tail { pieces, ends } in self.streams.into_values() {
            let unended = pieces.back().is_some_and(|(_, last)| !last.text.0.ends_with(b"\n"));
            let mut surplus = (ends + u64::from(unended)).saturating_sub(self.most);
            for (place, piece) in pieces {
                let mut lines = piece.text.0.split_inclusive(|byte| *byte == b'\n');
                let mut position = piece.offset;
                while surplus > 0
                    && let Some(line) = lines.next()
                {
                    position += line.len() as u64;
                    surplus -= u64::from(line.ends_with(b"\n"));
                }
                kept.extend(Chunk::past(&mut position, piece).map(|chunk| (place, chunk.output)));
            }
        }
        kept.sort_by_key(|(place, _)| *place);
        kept.into_iter().map(|(_, piece)| piece).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_counts_lines_however_they_were_cut_into_pieces() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let text: Vec<u8> = (0..random.usize(1..30)).map(|_| *random.choice(b"ab\n").unwrap()).collect();
            let (most, size) = (random.usize(..5), random.usize(1..6));
            let mut tails = Tails::new(most as u64);
            for (part, offset) in text.chunks(size).zip((0..).step_by(size)) {
                let (container, text) = ("1/main".parse().unwrap(), crate::model::Text(part.into()));
                tails.add(LogPiece { container, stream: Stream::Stdout, offset, time: Default::default(), text });
            }
            let lines: Vec<_> = text.split_inclusive(|byte| *byte == b'\n').collect();
            let kept: Vec<u8> = tails.pieces().into_iter().flat_map(|piece| piece.text.0).collect();
            assert_eq!(kept, lines[lines.len().saturating_sub(most)..].concat());
        }
    }
}
