//! Requests that change something. Each returns once the change is made; [`Node::saved`] waits for the disk.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use super::{Exit, Node, insist};
use crate::{
    actors::{
        admission::{NewContainer, NewWork},
        allocation::AllocationActor,
        commands::{Addressed, Answer, Command, ContainerCommand},
        queue::{self, Accepted, Queue},
        supervision::Key,
    },
    model::{
        AllocationId, ApplicationId, Failure, Name, Reason, Refusal, ResizeRequest, ShutdownRequest,
        records::{ApplicationRecord, Ending},
    },
    platform::clock,
};

/// The number of the lone allocation, or of the application, that a request made.
#[derive(Debug, Clone, Copy)]
pub struct Submitted {
    pub number: u64,
    /// An earlier request with the same receipt made it.
    pub repeated: bool,
}

impl Node {
    pub async fn submit(&self, work: NewWork) -> Result<Submitted, Refusal> {
        work.directories.check().await?;
        let (receipt, lone) = (work.subject().0, work.receipt.is_none());
        let submit = queue::Submit { work, dry_run: false };
        // Without a receipt, a second delivery could not be told from the first.
        let accepted = match receipt {
            Some(_) => self.ask_queue(submit).await??,
            None => self.ask_once::<Queue, _>(&Key::Queue, submit).await??,
        };
        let (Accepted::Earlier(number), Some(receipt)) = (&accepted, receipt) else {
            return Ok(Submitted { number: accepted.number(), repeated: false });
        };
        let earlier = if lone {
            self.board.read(AllocationId(*number), |entry, _| entry.allocation.receipt)?.flatten()
        } else {
            let receipts = self.board.application(ApplicationId(*number))?.map(|record| record.receipts);
            receipts.into_iter().flatten().find(|earlier| earlier.key == receipt.key)
        };
        receipt.repeats(earlier.unwrap_or_default())?;
        Ok(Submitted { number: *number, repeated: true })
    }

    /// The application as it would be, if it would be accepted.
    pub async fn rehearse(&self, work: NewWork) -> Result<Option<ApplicationRecord>, Refusal> {
        work.directories.check().await?;
        Ok(match self.ask_queue(queue::Submit { work, dry_run: true }).await?? {
            Accepted::Would(record) => Some(*record),
            earlier => self.board.application(ApplicationId(earlier.number()))?,
        })
    }

    /// Returns once what has been changed so far is on disk.
    pub async fn saved(&self) -> Result<(), Refusal> {
        self.board.durable().await
    }

    /// Says that these rows are on disk, so that what is read next has their real reason for waiting.
    pub async fn start_saved(&self, rows: Vec<AllocationId>) {
        // A queue that is being rebuilt finds them by itself.
        _ = self.ask_once::<Queue, _>(&Key::Queue, queue::Saved(rows)).await;
    }

    /// Ends what one request added to an application.
    pub async fn withdraw(&self, ids: Range<u64>, ending: Ending) -> Result<(), Refusal> {
        self.ask_queue(queue::Withdraw(ids, ending)).await
    }

    async fn send(&self, id: AllocationId, command: Command) -> Result<Answer, Refusal> {
        insist(async || {
            let (key, message) = (Key::Allocation(id), Addressed(id, command.clone()));
            if self.registry.address::<AllocationActor>(&key).is_some() {
                self.ask_once::<AllocationActor, _>(&key, message).await?
            } else {
                self.ask_once::<Queue, _>(&Key::Queue, message).await?
            }
        })
        .await
    }

    pub async fn command(&self, id: AllocationId, command: Command) -> Result<(), Refusal> {
        self.send(id, command).await.map(drop)
    }

    /// Answers with its name, and whether an earlier request with the same receipt made it.
    pub async fn add_container(&self, id: AllocationId, new: NewContainer) -> Result<(Name, bool), Refusal> {
        new.directories.check().await?;
        let new = Arc::new(new);
        match self.send(id, Command::Add(new.clone())).await {
            Ok(Answer::Added { name, repeated }) => Ok((name, repeated)),
            Ok(_) => unreachable!("adding a container answers with its name"),
            // A repeat still gets its answer when the allocation has ended since.
            Err(refusal) => {
                let earlier = self.board.read(id, |entry, _| new.made_earlier(entry))?.transpose()?.flatten();
                Ok((earlier.ok_or(refusal)?, true))
            }
        }
    }

    /// Answers with the offset that the container's input has reached.
    pub async fn input(
        &self,
        id: AllocationId,
        name: Name,
        offset: u64,
        bytes: &[u8],
        end: bool,
    ) -> Result<u64, Refusal> {
        let input = ContainerCommand::Input { offset, bytes: bytes.into(), end };
        match self.send(id, Command::Container(Some(name), input)).await? {
            Answer::Taken(offset) => Ok(offset),
            _ => unreachable!("input answers with its offset"),
        }
    }

    pub async fn resize(&self, id: AllocationId, request: ResizeRequest) -> Result<(), Refusal> {
        let resize = queue::Resize(id, request);
        insist(async || self.ask_once::<Queue, _>(&Key::Queue, resize.clone()).await?.map(drop)).await
    }

    pub async fn stop_application(&self, record: ApplicationRecord, ending: Ending) -> Result<(), Refusal> {
        self.ask_queue(queue::StopApplication(record, ending)).await
    }

    /// Answers with the rows that were queued again.
    pub async fn retry(&self, id: ApplicationId) -> Result<Vec<AllocationId>, Refusal> {
        insist(async || self.retry_once(id).await).await
    }

    async fn retry_once(&self, id: ApplicationId) -> Result<Vec<AllocationId>, Refusal> {
        let gone = || Refusal::conflict(format!("{id} is no longer known"));
        let (node, record) = (self.clone(), self.board.application(id)?.ok_or_else(gone)?);
        // In this order, any other retry is either on disk or missing from `record`.
        self.saved().await?;
        let read = tokio::task::spawn_blocking(move || node.board.failures(&record).map(|failures| (record, failures)));
        let (seen, mut failures) = read.await.map_err(|_| gone())??;
        if failures.entries.is_empty() && failures.arrays.is_empty() {
            return Err(Refusal::conflict(format!("nothing in {id} has failed")));
        }
        let left: Vec<_> = failures.entries.extract_if(.., |entry| !entry.is_requeueable()).collect();
        let left = left.first().and_then(|entry| {
            Some(Failure { allocation: entry.allocation.id, outcome: entry.allocation.outcome()?.clone() })
        });
        if failures.entries.is_empty() && failures.arrays.is_empty() {
            return Err(Refusal::conflict(format!(
                "what failed in {id} was attached, reusable or process-less, so it needs its owner"
            )));
        }
        self.ask_once::<Queue, _>(&Key::Queue, queue::Retry { seen, failures, left }).await?
    }

    /// `None` undoes it. A drain ends whatever is left after its deadline, if it has one.
    pub async fn drain(&self, deadline: Option<Option<Duration>>) -> Result<(), Refusal> {
        {
            let mut state = self.board.lock();
            state.change_meta(|meta| {
                (meta.draining, meta.drain_deadline) =
                    (deadline.is_some(), deadline.flatten().map(|after| clock::moment() + after));
            });
            state.tell_node(if deadline.is_some() { "draining" } else { "undrained" }, None);
        }
        // A question is dropped unheard if the client that asked hangs up.
        queue::tell(self, queue::Reconsider);
        self.ask_queue(queue::Reconsider).await
    }

    /// Returns when the daemon is about to exit.
    pub async fn shutdown(&self, request: &ShutdownRequest, by: &str) -> Result<(), Refusal> {
        let live = self.board.lock().live_count();
        match (request.stop_all, request.hold) {
            (true, true) => return Err(Refusal::invalid("stop_all and hold can't be given together")),
            (false, true) => self.exit(Exit::Hold),
            (false, false) if live > 0 => {
                return Err(Refusal::conflict(format!(
                    "{live} allocations are live: use --stop-all to end them, or --hold to keep them while the daemon is away"
                )));
            }
            _ => {
                let (node, ending) =
                    (self.clone(), Ending::taken(Reason::Stopped, format!("{by} shut the node down")).by(by));
                // In a task of its own, so that a client that hangs up can't leave the node half shut.
                _ = actix::spawn(async move { node.stop_everything(ending).await }).await;
            }
        }
        Ok(())
    }

    async fn stop_everything(&self, ending: Ending) {
        self.stopping.store(true, Ordering::Relaxed);
        queue::tell(self, queue::Reconsider);
        loop {
            _ = self.ask_queue(queue::Sweep(ending.clone())).await;
            let live: Vec<_> = self.board.lock().granted().map(|entry| entry.allocation.id).collect();
            for id in live {
                self.board.until_entry(id, |entry| !entry.allocation.is_granted()).await;
            }
            if self.board.lock().live_count() == 0 {
                return self.exit(Exit::Empty);
            }
        }
    }
}
