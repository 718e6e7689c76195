//! The daemon's actors, and the state they share.
//!
//! ```text
//! front doors ─► Node ─► queue ─► allocation ─► container ─► keepers     the launch thread
//!                  │       └──────────┴────────────┘
//!                  └─ reads ─────►  Board  ◄─ commits ─ supervisor       its own thread
//!                                              monitors                  their own thread
//! ```
//!
//! An actor acts on what its record says, not on what it was told: a message only makes it look.
//! So a message that is lost with a dead actor costs nothing once a fresh one has looked.

mod admission;
mod allocation;
mod attachments;
pub mod board;
mod checks;
mod commands;
mod container;
mod directories;
mod faults;
mod launch;
mod launcher;
mod monitors;
mod node;
mod queue;
mod recovery;
mod runtime;
mod seats;
mod supervision;
mod supervisor;
mod timers;

pub use admission::{Admission, Sender};
pub use commands::{Command, ContainerCommand};
pub use node::{Exit, Granter, Node, Report, Submitted};
pub use runtime::{Runtime, StartError};
pub use seats::Seats;
