//! Captured output: its format on disk, writing it and reading it.

mod directory;
mod format;
mod writer;

pub use directory::Directory;
pub use writer::LogWriter;
