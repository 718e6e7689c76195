//! Tests of the real binary with real processes: a module per subject.
mod files;
mod keeper;
mod logs;
mod retention;
mod store;

pub mod support;
