//! Fetching, unpacking and caching the files that work needs.
