//! `wharf drain`, `wharf shutdown`, `wharf ui` and `wharf token`.

use std::{
    fs::{File, TryLockError},
    thread,
    time::{Duration, Instant},
};

use clap::{Args, Subcommand};

use super::{
    Error, Result, connect,
    output::{self, note},
};
use crate::{
    client::{self, Client, Endpoint, Found},
    model::{Node, ShutdownRequest, Span},
};

const DRAIN_POLL: Duration = Duration::from_millis(200);
const EXIT_POLL: Duration = Duration::from_millis(10);

fn granted(node: &Node) -> u64 {
    node.guaranteed.allocations + node.opportunistic.allocations
}

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf drain --deadline 90s --wait\n  wharf drain --undo")]
pub struct Drain {
    /// Stop whatever still runs after this long
    #[arg(long, value_name = "DURATION")]
    deadline: Option<Span>,
    /// Return when nothing runs any more
    #[arg(short, long)]
    wait: bool,
    /// Admit work again
    #[arg(long, conflicts_with_all = ["deadline", "wait"])]
    undo: bool,
}

impl Drain {
    pub fn execute(self) -> Result {
        let client = connect::client()?;
        if self.undo {
            client.undo_drain()?;
            note("the node admits work again");
            return Ok(());
        }
        let mut node = client.drain(self.deadline)?;
        note(format!("draining: {} left", output::count(granted(&node), "allocation")));
        while self.wait && granted(&node) > 0 {
            thread::sleep(DRAIN_POLL);
            node = client.node()?;
            if node.drain.is_none() {
                return Err(Error::Usage("the drain was undone before the node was empty".into()));
            }
        }
        Ok(())
    }
}

#[derive(Args)]
#[command(after_help = "With live work, one of --stop-all and --hold is needed. Returns when the daemon has exited.")]
pub struct Shutdown {
    /// Stop all work first
    #[arg(long)]
    stop_all: bool,
    /// Keep work running for as long as the daemon is away
    #[arg(long, conflicts_with = "stop_all")]
    hold: bool,
}

impl Shutdown {
    pub fn execute(self) -> Result {
        let found = Found::from_env()?;
        let client = Client::of(&found)?;
        let node = match client.shutdown(&ShutdownRequest { stop_all: self.stop_all, hold: self.hold }) {
            Err(client::Error::Unreachable { .. }) if matches!(found, Found::Own(_)) => {
                note("no daemon is running");
                return Ok(());
            }
            answer => answer?,
        };
        let (client, mut quiet_until) =
            (client.with_patience(Duration::ZERO), Some(Instant::now() + super::wait::LATER_LOOKS));
        while is_alive(&client, &node) {
            if quiet_until.take_if(|until| Instant::now() > *until).is_some() {
                note("waiting for the daemon to stop its work and exit");
            }
            thread::sleep(EXIT_POLL);
        }
        Ok(())
    }
}

/// Whether that same daemon is still there. One that no longer answers may still hold its state directory.
fn is_alive(client: &Client, daemon: &Node) -> bool {
    match (client.node(), client.endpoint()) {
        (Ok(node), _) => node.started_at == daemon.started_at,
        (Err(_), Endpoint::Local(layout)) => {
            File::open(layout.lock()).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
        }
        (Err(error), Endpoint::Remote { .. }) => error.code().is_some(),
    }
}

#[derive(Args)]
#[command(after_help = "A daemon with no port on loopback opens one.\n\nExamples:\n  wharf ui\n  wharf ui --json")]
pub struct Ui {
    /// Print what the API returns
    #[arg(long)]
    json: bool,
}

impl Ui {
    pub fn execute(self) -> Result {
        let link = connect::client()?.sign_in_link()?;
        if self.json {
            return output::json(&link);
        }
        note(format!("open this link within {}; it signs in as you, once", Span::seconds(link.expires_in_seconds)));
        output::line(link.url)
    }
}

#[derive(Subcommand)]
pub enum Token {
    /// Replace the token, and print the new one. The old one stops working at once
    Rotate,
}

impl Token {
    pub fn execute(self) -> Result {
        match self {
            Self::Rotate => output::line(connect::client()?.rotate_token()?),
        }
    }
}
