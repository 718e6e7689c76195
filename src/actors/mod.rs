//! The daemon's actors and the state they share.
