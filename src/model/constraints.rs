//! What changes where work may be placed. Tags never do.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Name;

/// A new constraint is a field here and a rule in `scheduling`. An unknown one is refused.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Constraints {
    /// A service: kept off transient nodes, and counted against the node's cap on such work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long_lived: Option<bool>,
    /// Never shares a node with another allocation of the same owner that names this group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub apart: Option<Name>,
}

impl Constraints {
    pub fn is_long_lived(&self) -> bool {
        self.long_lived == Some(true)
    }

    /// These, with an application's `defaults` wherever they are silent.
    pub fn or(&self, defaults: &Self) -> Self {
        Self {
            long_lived: self.long_lived.or(defaults.long_lived),
            apart: self.apart.clone().or_else(|| defaults.apart.clone()),
        }
    }
}
