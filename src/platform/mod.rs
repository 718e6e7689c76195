//! Every system call that needs care, and all `unsafe`.

pub mod clock;
pub mod descriptors;
pub mod detach;
pub mod directory;
pub mod helper;
pub mod interrupts;
pub mod isolation;
mod linking;
pub mod machine;
pub mod process;
pub mod pty;
pub mod readiness;
pub mod rights;
pub mod rlimits;
pub mod script;
pub mod spawn;
pub mod terminal;
pub mod users;
