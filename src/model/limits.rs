//! Stated limits on input. Anything past one is refused before it is stored.

/// Bytes in one request body: room for a million-line `--each-line` list.
pub const BODY_BYTES: usize = 128 << 20;
/// Bytes in a body that holds no list of items: twice what Linux passes to a program.
pub const SMALL_BODY_BYTES: usize = 4 << 20;
pub const ARRAY_TASKS: u64 = 10_000_000;
pub const NAME_BYTES: usize = 128;
pub const TAG_BYTES: usize = 256;
pub const TAGS: usize = 64;
/// Unfinished containers in one allocation.
pub const LIVE_CONTAINERS: usize = 1_000;
/// Finished containers that a live allocation is sure to remember; those that ended first are dropped with their logs.
pub const FINISHED_CONTAINERS: usize = 1_000;
/// Tasks in one sequence.
pub const SEQUENCE: usize = 256;
pub const JOB_ALLOCATIONS: usize = 10_000;
pub const DEPENDENCIES: usize = 1_000;
pub const FILES: usize = 1_000;
/// An application's files times the allocations in one request, since each gets a copy of the list. An array is one.
pub const SHARED_FILES: usize = 100_000;
/// Bytes in one argument, variable or item: the kernel's `MAX_ARG_STRLEN`, less the final NUL.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
pub const PRIORITY: i32 = 1_000;
pub const PAGE: usize = 1_000;
pub const DEFAULT_PAGE: usize = 100;
