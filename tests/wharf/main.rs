//! Tests of the real binary with real processes: a module per subject.
mod access;
mod chaos;
mod cli;
mod clock;
mod connections;
mod disk;
mod files;
mod isolation;
mod jobs;
mod keeper;
mod leaks;
mod logs;
mod monitoring;
mod recovery;
mod redis;
mod relays;
mod replacing;
mod requests;
mod retention;
mod scheduling;
mod schema;
mod services;
mod store;
mod supervisor;

pub mod support;
