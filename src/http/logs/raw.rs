//! The body that is one stream of one container.

use std::io;

use actix_web::web::Bytes;
use futures_util::FutureExt;

use super::{CHUNK_BYTES, PACE, on_disk, scope::Scope};
use crate::{
    actors::Node,
    logs::{Bell, Block, Printer, Roots},
    model::{ContainerId, LogQuery, Stream},
};

pub struct Raw {
    node: Node,
    roots: Roots,
    source: (ContainerId, Stream),
    query: LogQuery,
    printer: Printer,
    bell: Bell,
    /// Of the next byte to send.
    offset: u64,
    /// Where the stream ended when it was asked for. Only a follower goes past it.
    until: u64,
    /// The last read found less than a chunk.
    caught_up: bool,
}

impl Raw {
    /// Also gives the first bytes, and their offset.
    pub async fn open(node: Node, id: ContainerId, query: LogQuery) -> io::Result<(Self, u64, Vec<u8>)> {
        let (roots, stream) = (Scope::Container(id.clone()).roots(&node)?, query.stream.unwrap_or(Stream::Stdout));
        let (source, asked, places) = ((id.clone(), stream), query.clone(), roots.clone());
        let (offset, until) = on_disk(move || {
            let log = places.open(&id, asked.attempt)?;
            Ok((log.start(stream, &asked)?, log.end(stream)?))
        })
        .await?;
        let (printer, bell) = (Printer::new(&query), Bell::new(&roots));
        let mut feed = Self { node, roots, source, query, printer, bell, offset, until, caught_up: false };
        let block = feed.read().await?;
        if feed.query.offset.is_some() {
            feed.offset = block.offset;
        }
        let (offset, first) = (block.offset, feed.print(block));
        Ok((feed, offset, first))
    }

    pub async fn next(mut self) -> io::Result<Option<(Bytes, Self)>> {
        let (node, scope) = (self.node.clone(), Scope::Container(self.source.0.clone()));
        if self.query.follow && self.caught_up {
            tokio::time::sleep(PACE).await;
        }
        while self.query.follow || self.offset < self.until {
            // Asked before reading: all that a finished container printed is on disk.
            let last_look =
                !self.query.follow || scope.until_finished(&node, self.query.attempt).now_or_never().is_some();
            if !last_look {
                self.bell.arm(&self.source.0);
            }
            let block = self.read().await?;
            if block.offset > self.offset && self.query.offset.is_some() {
                // Chasing a writer that outruns the reader would never end.
                if !self.query.follow && block.offset > self.until {
                    break;
                }
                return Err(io::Error::other("the log has a gap here; the client must ask again from its offset"));
            }
            if block.end() > self.offset {
                return Ok(Some((self.print(block).into(), self)));
            }
            if last_look {
                break;
            }
            tokio::select! {
                _ = self.bell.rung() => {}
                () = scope.until_finished(&node, self.query.attempt) => {}
            }
        }
        Ok(None)
    }

    async fn read(&mut self) -> io::Result<Block> {
        let (roots, (id, stream), offset) = (self.roots.clone(), self.source.clone(), self.offset);
        let (attempt, timed) = (self.query.attempt, self.query.timestamps);
        // A time is many times longer than the shortest line.
        let most = if timed { CHUNK_BYTES / 8 } else { CHUNK_BYTES };
        let block = on_disk(move || roots.open(&id, attempt)?.read(stream, offset, most, timed)).await?;
        self.caught_up = block.bytes.len() < most;
        Ok(block)
    }

    fn print(&mut self, block: Block) -> Vec<u8> {
        // An attempt that began after the request begins wherever the one before it ended.
        let awaited = self.query.attempt.is_some() && self.offset == 0;
        let mut text = Vec::new();
        self.printer.block(&self.source, if awaited { 0 } else { block.offset - self.offset }, &block, &mut text);
        self.offset = block.end();
        text
    }
}
