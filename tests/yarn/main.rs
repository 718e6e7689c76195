//! Wharf against real Hadoop daemons. Run these with `tests/yarn/run`, which installs what they need.

pub mod cluster;

mod compare;
mod data;
mod extensions;
mod jobs;
mod membership;
mod recovery;
mod submit;
