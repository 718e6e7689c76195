//! Puts the daemon together and runs it.
