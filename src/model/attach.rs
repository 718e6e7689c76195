//! The protocol of `attach.sock`: one JSON value per line.
//!
//! A client connects and sends [`Attach`] with its three standard descriptors, then names the same
//! ticket in an API request. The daemon passes the descriptors and the connection to the keeper.
//! If the connection closes before [`Attached::Started`], the client connects and sends them again.

use serde::{Deserialize, Serialize};

use super::{Outcome, Ticket};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attach {
    pub ticket: Ticket,
    /// Standard input is a terminal that becomes the container's controlling one.
    pub terminal: bool,
}

/// From the client. Closing the connection stops the container.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    /// For the container's process group.
    Signal(i32),
}

/// To the client. Nothing follows `Ended`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attached {
    /// The keeper holds the connection from here on.
    Started,
    Ended(Outcome),
}
