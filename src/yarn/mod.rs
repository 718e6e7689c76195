//! The front door for Hadoop YARN.
