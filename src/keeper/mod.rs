//! The lingering process that parents containers, and the daemon's side of it.
