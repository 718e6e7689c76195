//! Checks on a request that need no knowledge of the node.
