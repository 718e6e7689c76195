//! Errors that callers can act on.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::words;

words! {
    Code {
        Invalid = "invalid",
        Unauthorized = "unauthorized",
        Forbidden = "forbidden",
        NotFound = "not_found",
        MethodNotAllowed = "method_not_allowed",
        /// The thing is not in a state for this, or the name is taken.
        Conflict = "conflict",
        TooLarge = "too_large",
        /// More than this node, or this user's share of it, could ever grant.
        ExceedsCapacity = "exceeds_capacity",
        /// A constraint that this node can never meet.
        Unsatisfiable = "unsatisfiable",
        QueueFull = "queue_full",
        Draining = "draining",
        Unhealthy = "unhealthy",
        /// Caught in a restart. Send it again, with the same `Idempotency-Key`.
        Retry = "retry",
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

impl Refusal {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::Invalid, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(Code::Conflict, message)
    }
}

/// The body of every reply that is not a success.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: Refusal,
}
