//! What a request must satisfy before it is stored, whatever node it is sent to.
//!
//! Every check is linear in the request, and a key's path is built only once something is wrong.

mod dependencies;
mod files;
mod json;
mod requests;
#[cfg(test)]
mod tests;

use std::fmt;

pub use files::{Origin, files};
pub use json::{decode, explain};
pub use requests::{
    allocation, application, container, container_names, replacement, resources, sequence, shared_files,
};

use super::{Code, Refusal};

/// One step on the way to a value in a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Key {
    Field(String),
    Index(usize),
}

/// Prints as `allocations[1].containers[0].cwd`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct KeyPath(pub Vec<Key>);

impl fmt::Display for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(depth, key)| match key {
            Key::Field(name) => write!(f, "{}{}", if depth > 0 { "." } else { "" }, name.escape_debug()),
            Key::Index(index) => write!(f, "[{index}]"),
        })
    }
}

/// What is wrong with a request, and where.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{path}{}{message}", if path.0.is_empty() { "" } else { ": " })]
pub struct Invalid {
    pub path: KeyPath,
    pub message: String,
    /// It is past one of [`super::limits`].
    pub too_large: bool,
}

impl Invalid {
    fn new(message: impl Into<String>) -> Self {
        Self { path: KeyPath::default(), message: message.into(), too_large: false }
    }

    /// The same fault, seen from the table that holds it under `field`.
    fn under(mut self, field: &str) -> Self {
        self.path.0.insert(0, Key::Field(field.into()));
        self
    }

    /// The same fault, seen from the table that holds it in the list `field`.
    fn within(mut self, field: &str, index: usize) -> Self {
        self.path.0.insert(0, Key::Index(index));
        self.under(field)
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Self {
        Self::new(if invalid.too_large { Code::TooLarge } else { Code::Invalid }, invalid.to_string())
    }
}

type Checked = Result<(), Invalid>;

fn require(holds: bool, field: &str, message: &str) -> Checked {
    if holds { Ok(()) } else { Err(Invalid::new(message).under(field)) }
}

fn at_most(count: usize, limit: usize, things: &str) -> Checked {
    if count <= limit {
        return Ok(());
    }
    Err(Invalid { too_large: true, ..Invalid::new(format!("{count} {things} are too many; the limit is {limit}")) })
}

/// Checks the length of the list `field`, and then each of its entries.
fn list<'a, T>(field: &str, entries: &'a [T], limit: usize, mut check: impl FnMut(&'a T) -> Checked) -> Checked {
    at_most(entries.len(), limit, "entries").map_err(|invalid| invalid.under(field))?;
    let mut entries = entries.iter().enumerate();
    entries.try_for_each(|(index, entry)| check(entry).map_err(|invalid| invalid.within(field, index)))
}
