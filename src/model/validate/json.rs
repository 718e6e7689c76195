//! Reading request bodies, and explaining why one can't be read.

use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;

use super::{Invalid, Key, KeyPath};
use crate::model::Refusal;

/// A parser quotes what it could not read, and that may be megabytes.
const MESSAGE_BYTES: usize = 1_000;

/// Reads a JSON object. An empty body is `{}`.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let body = match body.trim_ascii_start() {
        [] => b"{}",
        [b'{', ..] => body,
        // serde would take a list for the fields in order.
        _ => return Err(Refusal::invalid("the body must be a JSON object in UTF-8, beginning with `{`")),
    };
    serde_json::from_slice(body).map_err(|error| {
        // Tracking the path costs an allocation per key, so only a failure pays for it.
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(body)) {
            Err(traced) if error.is_data() => explain(traced.path(), &error.to_string()).into(),
            _ => Refusal::invalid(format!("the body is not valid JSON: {error}")),
        }
    })
}

/// A parser's complaint about the value at `path`, with no environment value in it.
pub fn explain(path: &serde_path_to_error::Path, complaint: &str) -> Invalid {
    let shorten = |text: &str| match text.floor_char_boundary(MESSAGE_BYTES) {
        end if end < text.len() => format!("{}...", &text[..end]),
        _ => text.to_owned(),
    };
    let keys = path.iter().filter_map(|segment| match segment {
        Segment::Seq { index } => Some(Key::Index(*index)),
        // What follows `=` in a variable's name is a misplaced value.
        Segment::Map { key } => key.split('=').next().map(|key| Key::Field(shorten(key))),
        Segment::Enum { .. } | Segment::Unknown => None,
    });
    let path = KeyPath(keys.collect());
    let secret = path.0.contains(&Key::Field("env".into())) && !complaint.starts_with("unknown field `env`");
    let message = if secret { "must be a table of variables, each a string in quotes" } else { complaint };
    Invalid { path, ..Invalid::new(shorten(message)) }
}
