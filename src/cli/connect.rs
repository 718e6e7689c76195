//! Reaching the daemon.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use super::{Result, daemon, output::note};
use crate::{
    client::{Client, Found},
    model::{Layout, Settings},
};

/// The daemon that the environment points to. The caller's own is started if it is not running.
pub fn client() -> Result<Client> {
    let found = Found::from_env()?;
    if let Found::Own(state_dir) = &found {
        daemon::ensure_running(&Layout(state_dir.clone()))?;
    }
    Ok(Client::of(&found)?.on_outage(|_| note_outage()))
}

/// For commands that last as long as the work does. They wait for an absent daemon as long as work would.
pub fn patient_client() -> Result<Client> {
    Ok(client()?.with_patience(long_patience()))
}

/// Connects at the first use, since a command may name only work on a cluster.
pub struct Lazy(fn() -> Result<Client>, Option<Client>);

impl Lazy {
    pub fn new(connect: fn() -> Result<Client>) -> Self {
        Self(connect, None)
    }

    pub fn get(&mut self) -> Result<&Client> {
        let client = self.1.take().map_or_else(self.0, Ok)?;
        Ok(self.1.insert(client))
    }
}

pub fn long_patience() -> Duration {
    Settings::default().leak_grace.0
}

/// Several threads may notice one outage. They say so once between them.
pub fn note_outage() {
    static SAID: Mutex<Option<Instant>> = Mutex::new(None);
    if let Ok(mut said) = SAID.lock()
        && said.is_none_or(|then| then.elapsed() > Duration::from_secs(60))
    {
        *said = Some(Instant::now());
        note("the daemon is away; waiting for it to return");
    }
}
