//! Durable key-value storage that notices its own damage.
