//! What the daemon stores about work, and the lifecycles that change it.
//!
//! These types are the store's format and travel in keepers' journals. A field may be added with a
//! default; any other change needs a new [`FORMAT`] and a migration.

mod allocation;
mod application;
mod container;
mod dependency;
mod id_set;
mod spec;
#[cfg(test)]
mod tests;
mod trial;

pub use allocation::*;
pub use application::*;
pub use container::*;
pub use dependency::*;
pub use id_set::*;
pub use spec::*;
pub use trial::*;

pub const FORMAT: u32 = 1;
