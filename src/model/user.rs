//! Accounts on this machine.

use serde::{Deserialize, Serialize};

use super::Text;

/// An account, with the rights that work run as it gets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// The uid in digits, for an account that the user database does not know.
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: Text,
}
