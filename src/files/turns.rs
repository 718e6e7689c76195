//! One thread at a time in a work directory, so that filling, emptying and deleting it never overlap.

use std::path::{Path, PathBuf};

use parking_lot::{Condvar, Mutex};

/// Holds the paths of at most one turn for each thread.
static BUSY: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
static FREED: Condvar = Condvar::new();

pub struct Turn<'a>(Vec<&'a Path>);

/// Waits until no other thread is at work in, above or beneath `directory`.
pub fn take(directory: &Path) -> Turn<'_> {
    take_all(vec![directory])
}

/// Takes all in one step, so that no thread holds one while it waits for another.
pub fn take_all(directories: Vec<&Path>) -> Turn<'_> {
    let overlaps = |other: &PathBuf| directories.iter().any(|own| other.starts_with(own) || own.starts_with(other));
    let mut busy = BUSY.lock();
    while busy.iter().any(overlaps) {
        FREED.wait(&mut busy);
    }
    busy.extend(directories.iter().map(PathBuf::from));
    Turn(directories)
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        BUSY.lock().retain(|other| !self.0.contains(&other.as_path()));
        FREED.notify_all();
    }
}
