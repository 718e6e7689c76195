//! Output that a workload sends to files of its own, as YARN's containers do.

use std::{fs::File, io, path::PathBuf, sync::Arc};

use super::{Directory, directory::if_usable, format::Segment};
use crate::{
    model::{ContainerId, Stream, Timestamp, User},
    platform::rights::as_user,
};

/// Each stream reads as one segment with no marks.
#[derive(Debug, Clone)]
pub struct OwnFiles {
    pub container: ContainerId,
    /// Its last two parts are the workload's, and so is all that is in it.
    pub directory: PathBuf,
    pub user: Arc<User>,
    /// The time that all its bytes are given.
    pub since: Timestamp,
}

impl OwnFiles {
    pub(super) fn segments(&self) -> impl Iterator<Item = Segment> {
        Stream::ALL.iter().map(|&stream| Segment { stream, offset: 0, attempt: 1, time: self.since })
    }

    /// Frameworks redirect to the first name. A command that does not is left writing to the second.
    pub(super) fn open(&self, stream: Stream) -> io::Result<Option<File>> {
        let names = match stream {
            Stream::Stdout => ["stdout", "prelaunch.out"],
            Stream::Stderr => ["stderr", "prelaunch.err"],
        };
        as_user(&self.user, || {
            let Some(directory) = if_usable(Directory::of_container(&self.directory))? else { return Ok(None) };
            names.iter().find_map(|name| if_usable(directory.open(name)).transpose()).transpose()
        })
    }
}
