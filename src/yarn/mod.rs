//! The second front door: Wharf as a NodeManager in a Hadoop YARN cluster.

pub mod conf;
pub mod data;
pub mod filesystem;
pub mod html;
pub mod node;
pub mod proto;
pub mod rpc;
pub mod tokens;

pub use crate::model::yarn_ids as ids;
