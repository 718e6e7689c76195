//! Captured output: its format on disk, writing it and reading it.

mod aggregate;
mod directory;
mod format;
mod merge;
mod own;
mod reader;
mod start;
#[cfg(test)]
mod tests;
mod text;
mod watch;
mod writer;

pub use aggregate::{Archive, Label, aggregate};
pub use directory::Directory;
pub use merge::{Merge, Piece};
pub use own::OwnFiles;
pub use reader::{Block, Log, Roots};
pub use text::Printer;
pub use watch::Bell;
pub use writer::LogWriter;
