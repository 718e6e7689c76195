//! Reading a container's logs for a caller.

use std::{
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

use super::{WebError, caller::Caller};
use crate::{
    model::Timestamp,
    yarn::{data::blocking, ids::ContainerId},
};

const PIECE_BYTES: u64 = 128 << 10;

pub struct Listed {
    pub name: String,
    pub length: u64,
    pub modified: Timestamp,
}

pub async fn list(caller: &Caller, id: ContainerId) -> Result<Vec<Listed>, WebError> {
    caller.application(id.application())?;
    let node = caller.node.clone();
    let files = blocking(move || node.dirs.log_files(id)).await?;
    if files.is_empty() && caller.node.registry.lock().container(id).is_none() {
        return Err(WebError::Unknown(id.to_string()));
    }
    let listed = files.into_iter().filter_map(|(name, status)| {
        let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(u32::try_from(status.st_mtime).unwrap_or(0).into());
        Some(Listed {
            name: name.into_string().ok()?,
            length: status.st_size.unsigned_abs(),
            modified: modified.into(),
        })
    });
    Ok(listed.collect())
}

pub struct Log {
    file: Arc<File>,
    pub length: u64,
    pub modified: Timestamp,
}

pub async fn open(caller: &Caller, id: ContainerId, name: &str) -> Result<Log, WebError> {
    caller.application(id.application())?;
    let (node, wanted) = (caller.node.clone(), name.to_owned());
    let opened = blocking(move || {
        let file = node.dirs.open_log(id, wanted.as_ref())?;
        let metadata = file.metadata()?;
        Ok(Log { file: Arc::new(file), length: metadata.len(), modified: metadata.modified()?.into() })
    });
    opened.await.map_err(|error| match error.kind() {
        // All but the first are links, pipes and paths, which are never served.
        ErrorKind::NotFound | ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::NotADirectory => {
            WebError::Unknown(format!("the log {name:?} of {id}"))
        }
        _ => error.into(),
    })
}

impl Log {
    /// A position within the file. A negative one counts from its end.
    pub fn position(&self, at: i64) -> u64 {
        if at < 0 { self.length.saturating_sub(at.unsigned_abs()) } else { self.length.min(at.unsigned_abs()) }
    }

    /// Streams a range, a piece at a time. It ends early if the file has shrunk.
    pub fn read(self, range: Range<u64>) -> impl Stream<Item = io::Result<Bytes>> {
        stream::try_unfold(range, move |range| {
            let file = Arc::clone(&self.file);
            blocking(move || {
                let mut piece = vec![0; range.end.saturating_sub(range.start).min(PIECE_BYTES) as usize];
                let count = file.read_at(&mut piece, range.start)?;
                piece.truncate(count);
                Ok((count > 0).then(|| (piece.into(), range.start + count as u64..range.end)))
            })
        })
    }
}

pub fn between(
    before: String,
    body: impl Stream<Item = io::Result<Bytes>>,
    after: String,
) -> impl Stream<Item = io::Result<Bytes>> {
    stream::iter([Ok(before.into())]).chain(body).chain(stream::iter([Ok(after.into())]))
}
