//! Job files: an [`ApplicationRequest`] in TOML.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use super::toml_errors::{offset, syntax};
use crate::model::{
    ApplicationRequest, FileSpec, Size, limits,
    validate::{self, Invalid, Key},
};

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("can't read {file}: {error}")]
    Unreadable { file: String, error: io::Error },
    #[error("{file} is too large; the limit is {}", Size(limits::BODY_BYTES as u64))]
    TooLarge { file: String },
    #[error("{file}, line {line}: {message}")]
    Invalid { file: String, line: usize, message: String },
}

/// Reads and checks a job file, or standard input for `-`. Its relative paths are taken from its own directory.
pub fn load(path: &Path) -> Result<ApplicationRequest, JobError> {
    let piped = path == Path::new("-");
    let file = if piped { "standard input".to_owned() } else { path.display().to_string() };
    let read = || -> io::Result<(Vec<u8>, PathBuf)> {
        let input: Box<dyn Read> = if piped { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        input.take(limits::BODY_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        // What a shell makes of `<(...)` is in no directory either.
        let home = if piped || !path.is_file() { Path::new("-") } else { path };
        Ok((bytes, std::path::absolute(home)?.parent().unwrap_or(Path::new("/")).to_owned()))
    };
    let (bytes, directory) = read().map_err(|error| JobError::Unreadable { file: file.clone(), error })?;
    if bytes.len() > limits::BODY_BYTES {
        return Err(JobError::TooLarge { file });
    }
    let invalid = |bytes: &[u8], offset: usize, message: String| {
        let line = 1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count();
        JobError::Invalid { file: file.clone(), line, message }
    };
    let text = str::from_utf8(&bytes).map_err(|why| invalid(&bytes, why.valid_up_to(), "this is not UTF-8".into()))?;
    // The parser would keep the CR in a script of several lines, and no shell copes with that.
    let text = text.replace("\r\n", "\n");
    parse(&text, &directory).map_err(|(offset, message)| invalid(text.as_bytes(), offset, message))
}

/// An error comes with its offset in the text.
fn parse(text: &str, directory: &Path) -> Result<ApplicationRequest, (usize, String)> {
    let document = || {
        DeTable::parse(text).map_err(|error| match syntax(text, &error) {
            (offset, Some(key), why) => (offset, format!("{key}: {why}")),
            (offset, None, why) => (offset, why),
        })
    };
    let mut job: ApplicationRequest =
        serde_path_to_error::deserialize(Deserializer::from(document()?)).map_err(|error| {
            (offset(error.inner()), validate::explain(error.path(), error.inner().message()).to_string())
        })?;
    if job.allocations.is_empty() {
        return Err((0, "allocations: there is nothing to run; add an [[allocations]] table".into()));
    }
    anchor(&mut job, directory);
    match validate::application(&job) {
        Ok(()) => Ok(job),
        Err(invalid) => Err((locate(document()?, &invalid), invalid.to_string())),
    }
}

/// Where the value at fault begins or, if it was left out, the table that lacks it.
fn locate(document: Spanned<DeTable>, invalid: &Invalid) -> usize {
    let top = Spanned::new(0..0, DeValue::Table(document.into_inner()));
    let mut value = &top;
    for key in &invalid.path.0 {
        let inner = match key {
            Key::Field(name) => value.get_ref().get(name.as_str()),
            Key::Index(index) => value.get_ref().get(*index),
        };
        let Some(inner) = inner else { break };
        value = inner;
    }
    value.span().start
}

fn anchor(job: &mut ApplicationRequest, directory: &Path) {
    let anchor_files = |files: &mut Vec<FileSpec>| {
        for file in files.iter_mut().filter(|file| !file.source.is_empty() && !file.source.contains("://")) {
            file.source = directory.join(&file.source).to_string_lossy().into_owned();
        }
    };
    anchor_files(&mut job.files);
    for allocation in &mut job.allocations {
        anchor_files(&mut allocation.files);
        for container in &mut allocation.containers {
            anchor_files(&mut container.files);
            container.cwd = container.cwd.take().map(|cwd| directory.join(cwd.as_path()).into());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const JOB: &str = r#"files = [{ source = "data/in.txt" }, { source = "http://127.0.0.1/a" }]

[[allocations]]
name = "first"

[[allocations.containers]]
command = ["sh", "-c", """
echo one
echo two"""]
cwd = "out"

[[allocations]]
name = "second"
after = [
  "first",
]
reusable = true
"#;

    fn load_text(directory: &Path, text: &str) -> Result<ApplicationRequest, String> {
        let path = directory.join("job.toml");
        fs::write(&path, text).unwrap();
        load(&path).map_err(|error| error.to_string())
    }

    #[test]
    fn relative_paths_start_at_the_job_file_however_it_was_saved() {
        let home = tempfile::tempdir().unwrap();
        let job = load_text(home.path(), JOB).unwrap();
        assert_eq!(Path::new(&job.files[0].source), home.path().join("data/in.txt"));
        assert_eq!(job.files[1].source, "http://127.0.0.1/a");
        assert_eq!(job.allocations[0].containers[0].cwd, Some(home.path().join("out").into()));
        assert_eq!(load_text(home.path(), &format!("\u{feff}{}", JOB.replace('\n', "\r\n"))), Ok(job));
    }

    #[test]
    fn an_error_names_the_file_the_line_and_the_key() {
        let home = tempfile::tempdir().unwrap();
        let cases = [
            ("cwd = \"out\"", "cdw = \"out\"", "line 10: allocations[0].containers[0].cdw: unknown field"),
            ("cwd = \"out\"", "cwd = out", "line 10: cwd: "),
            (
                "cwd = \"out\"",
                "cwd\u{a0}= 'out'",
                "line 10: cwd: invalid unquoted key, expected letters, numbers, `-`, `_`; the line holds U+00A0",
            ),
            ("cwd = \"out\"", "lease = 5", "line 10: allocations[0].containers[0].lease: \"5\" is not a duration"),
            ("cwd = \"out\"", "lease = \"0s\"", "line 10: allocations[0].containers[0].lease: must be longer"),
            ("cwd = \"out\"", "env.PIN = 31337", "line 10: allocations[0].containers[0].env.PIN: must be"),
            ("  \"first\",", "\"first\",\n\"frist\"", "line 16: allocations[1].after[1]: `frist` is not a name"),
            ("name = \"first\"", "name = \"first\"\nafter = [\"second\"]", "line 5: allocations[0].after[0]: these"),
            (JOB, "name = \"idle\"", "line 1: allocations: there is nothing to run"),
        ];
        for (good, bad, expected) in cases {
            let message = load_text(home.path(), &JOB.replace(good, bad)).unwrap_err();
            assert!(message.contains(&format!("job.toml, {expected}")) && !message.contains("31337"), "{message}");
        }
    }
}
