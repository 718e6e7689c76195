//! Every system call that needs care, and all `unsafe`.

pub mod clock;
pub mod descriptors;
pub mod machine;
pub mod users;
