//! Wharf shares one Linux machine between services, batch work and outside engines.
//!
//! Programs use [`client`] with the types in [`model`]. The other modules are the daemon's
//! insides and may change in any release; `docs/architecture.md` describes them.

pub mod model;

#[doc(hidden)]
pub mod scheduling;

#[doc(hidden)]
pub mod logs;

#[doc(hidden)]
#[allow(unsafe_code)]
pub mod platform;

#[doc(hidden)]
pub mod files;

#[doc(hidden)]
pub mod keeper;

#[doc(hidden)]
pub mod store;

#[doc(hidden)]
pub mod actors;

pub mod client;

#[doc(hidden)]
pub mod http;

#[doc(hidden)]
pub mod yarn;

#[doc(hidden)]
pub mod daemon;

#[doc(hidden)]
pub mod cluster;

#[doc(hidden)]
pub mod cli;
