//! The body that merges streams in order of time.

use std::{collections::BTreeSet, io};

use actix_web::web::Bytes;
use futures_util::FutureExt;

use super::{CHUNK_BYTES, PACE, on_disk, scope::Scope};
use crate::{
    actors::Node,
    logs::{Bell, Merge, Piece, Printer},
    model::{ContainerId, Event, EventKind, LogPiece, LogQuery, Text},
};

/// Containers looked at per turn on a reading thread, so that a large array holds none for long.
const ADDED_AT_ONCE: usize = 256;

pub struct Merged {
    follower: Follower,
    output: Output,
}

/// The part that goes to a reading thread and back.
struct Output {
    merge: Merge,
    /// `None` for JSON.
    printer: Option<Printer>,
    /// The merge has nothing more in this round.
    drained: bool,
}

/// Knows which containers to look at next.
struct Follower {
    node: Node,
    scope: Scope,
    query: LogQuery,
    bell: Bell,
    /// The last event seen.
    cursor: u64,
    /// This round is the last.
    finished: bool,
}

impl Merged {
    pub async fn open(node: Node, scope: Scope, query: LogQuery) -> io::Result<Self> {
        let printer = (!query.json).then(|| Printer::new(&query));
        let roots = scope.roots(&node)?;
        let (bell, cursor) = (Bell::new(&roots), node.board.lock().last_event());
        let output = Output { merge: Merge::new(roots, query.clone()), printer, drained: false };
        let mut follower = Follower { node, scope, query, bell, cursor, finished: false };
        follower.note_finish();
        let mut output = follower.add(follower.everything().await?, output).await?;
        output.merge.stop_tailing();
        Ok(Self { follower, output })
    }

    pub async fn next(self) -> io::Result<Option<(Bytes, Self)>> {
        let Self { mut follower, mut output } = self;
        loop {
            if output.drained && follower.finished {
                return Ok(None);
            }
            if output.drained {
                let changed = follower.changed().await?;
                output = follower.add(changed, output).await?;
            }
            let chunk;
            (chunk, output) = on_disk(move || Ok((output.chunk()?, output))).await?;
            if !chunk.is_empty() {
                return Ok(Some((chunk.into(), Self { follower, output })));
            }
        }
    }
}

impl Output {
    fn chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut chunk = Vec::new();
        self.drained = false;
        while chunk.len() < CHUNK_BYTES && !self.drained {
            match (self.merge.next_piece()?, &mut self.printer) {
                (None, _) => self.drained = true,
                (Some(piece), Some(printer)) => printer.piece(&piece, &mut chunk),
                (Some(Piece { container, stream, offset, time, bytes, .. }), None) => {
                    serde_json::to_writer(
                        &mut chunk,
                        &LogPiece { container, stream, offset, time, text: Text(bytes) },
                    )?;
                    chunk.push(b'\n');
                }
            }
        }
        Ok(chunk)
    }
}

impl Follower {
    /// Comes before the events and the files are read: by then they hold everything.
    fn note_finish(&mut self) {
        self.finished =
            !self.query.follow || self.scope.until_finished(&self.node, self.query.attempt).now_or_never().is_some();
    }

    async fn everything(&self) -> io::Result<BTreeSet<ContainerId>> {
        let (node, scope) = (self.node.clone(), self.scope.clone());
        on_disk(move || scope.containers(&node)).await
    }

    /// Begins a round with these containers, and listens for more from those that run.
    async fn add(&self, containers: BTreeSet<ContainerId>, mut output: Output) -> io::Result<Output> {
        let mut containers = containers.into_iter().peekable();
        while containers.peek().is_some() {
            let (batch, eager): (Vec<_>, _) = {
                let state = self.node.board.lock();
                let runs =
                    |id: &ContainerId| !self.finished && state.container(id).is_some_and(|record| record.is_underway());
                let batch = containers.by_ref().take(ADDED_AT_ONCE).map(|id| (runs(&id), id));
                // A prompt or a progress bar has no newline, and JSON keeps it apart from the other stream.
                (batch.collect(), self.query.json && self.scope.is_lone(&state))
            };
            batch.iter().filter(|(runs, _)| *runs).for_each(|(_, id)| self.bell.arm(id));
            let add =
                move || batch.iter().try_for_each(|(runs, id)| output.merge.add(id, eager || !runs)).map(|()| output);
            output = on_disk(add).await?;
        }
        Ok(output)
    }

    /// Waits for containers that have printed, started or ended, or for the end of the whole.
    async fn changed(&mut self) -> io::Result<BTreeSet<ContainerId>> {
        tokio::time::sleep(PACE).await;
        let (node, scope) = (self.node.clone(), self.scope.clone());
        let wanted = |_, event: &Event| scope.subject(event).is_some();
        let (mut changed, mut events) = (BTreeSet::new(), Vec::new());
        loop {
            self.note_finish();
            while let Some(more) = node.board.next_events(&mut self.cursor, wanted).now_or_never() {
                events.extend(more);
            }
            if events.iter().any(|event| event.kind == EventKind::Gap) {
                return self.everything().await;
            }
            changed.extend(events.iter().filter_map(|event| scope.subject(event)));
            changed.extend(self.bell.rung().now_or_never().unwrap_or_default());
            if self.finished || !changed.is_empty() {
                return Ok(changed);
            }
            let (seen, cursor) = (self.cursor, &mut self.cursor);
            let event = async {
                match scope.allocation() {
                    // Unlike a reader of events, this is not woken by the rest of the node.
                    Some(id) => node.board.until(id.0, move |state| state.last_event() > seen).await,
                    None => events = node.board.next_events(cursor, wanted).await,
                }
            };
            tokio::select! {
                rung = self.bell.rung() => changed = rung,
                () = event => {}
                () = scope.until_finished(&node, self.query.attempt) => {}
            }
        }
    }
}
