//! Every system call that needs care, and all `unsafe`.

pub mod clock;
pub mod descriptors;
pub mod detach;
pub mod directory;
pub mod interrupts;
pub mod machine;
pub mod rights;
pub mod script;
pub mod terminal;
pub mod users;
