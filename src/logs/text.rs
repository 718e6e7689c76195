//! Output as text for people: labels before lines, and a line for each gap.

use super::{Block, Piece};
use crate::model::{ContainerId, LogQuery, Stream, Timestamp};

pub struct Printer {
    prefix: bool,
    timestamps: bool,
    /// The stream whose line is unfinished.
    open_line: Option<(ContainerId, Stream)>,
}

impl Printer {
    pub fn new(query: &LogQuery) -> Self {
        Self { prefix: query.prefix, timestamps: query.timestamps, open_line: None }
    }

    pub fn piece(&mut self, piece: &Piece, out: &mut Vec<u8>) {
        let source = (piece.container.clone(), piece.stream);
        self.gap(&source, piece.time, piece.dropped, out);
        self.lines(&source, piece.time, &piece.bytes, out);
    }

    pub fn block(&mut self, source: &(ContainerId, Stream), dropped: u64, block: &Block, out: &mut Vec<u8>) {
        self.gap(source, block.time_at(0).0, dropped, out);
        let mut start = 0;
        while start < block.bytes.len() {
            let (time, end) = block.time_at(start);
            self.lines(source, time, &block.bytes[start..end], out);
            start = end;
        }
    }

    fn gap(&mut self, source: &(ContainerId, Stream), time: Timestamp, dropped: u64, out: &mut Vec<u8>) {
        if dropped > 0 {
            out.extend(self.open_line.take().map(|_| b'\n'));
            self.lines(
                source,
                time,
                format!("[wharf: {dropped} bytes of {} were dropped]\n", source.1).as_bytes(),
                out,
            );
        }
    }

    fn lines(&mut self, source: &(ContainerId, Stream), time: Timestamp, bytes: &[u8], out: &mut Vec<u8>) {
        let Some(&last) = bytes.last() else { return };
        out.extend(self.open_line.take_if(|open| open != source).map(|_| b'\n'));
        let mut label = if self.prefix { format!("{} | ", source.0) } else { String::new() };
        if self.timestamps {
            label += &format!("{time} ");
        }
        if label.is_empty() {
            out.extend_from_slice(bytes);
        } else {
            for line in bytes.split_inclusive(|byte| *byte == b'\n') {
                if self.open_line.take().is_none() {
                    out.extend_from_slice(label.as_bytes());
                }
                out.extend_from_slice(line);
            }
        }
        self.open_line = (last != b'\n').then(|| source.clone());
    }
}
