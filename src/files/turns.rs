//! One thread at a time in a work directory, so that filling, emptying and deleting it never overlap.

use std::path::{Path, PathBuf};

use parking_lot::{Condvar, Mutex};

/// Holds at most one path for each thread.
static BUSY: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
static FREED: Condvar = Condvar::new();

pub struct Turn<'a>(&'a Path);

/// Waits until no other thread is at work in, above or beneath `directory`.
pub fn take(directory: &Path) -> Turn<'_> {
    let mut busy = BUSY.lock();
    while busy.iter().any(|other| other.starts_with(directory) || directory.starts_with(other)) {
        FREED.wait(&mut busy);
    }
    busy.push(directory.to_owned());
    Turn(directory)
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        BUSY.lock().retain(|other| other != self.0);
        FREED.notify_all();
    }
}
