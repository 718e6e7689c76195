//! Captured output: its format on disk, writing it and reading it.
