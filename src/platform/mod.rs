//! Every system call that needs care, and all `unsafe`.

pub mod clock;
pub mod descriptors;
pub mod directory;
pub mod machine;
pub mod rights;
pub mod users;
