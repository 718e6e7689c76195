//! Files to fetch into a work directory.

use std::path;

use clap::Args;

use super::one_of;
use crate::{
    cli::{Error, Result, error::Context},
    client::Endpoint,
    model::{FileScope, FileSpec},
};

#[derive(Args)]
#[command(next_help_heading = "Files")]
pub struct FileOptions {
    /// Put a file, a directory or a URL's content in a private work directory, where commands then start
    #[arg(long = "file", value_name = "SOURCE[#NAME]")]
    files: Vec<String>,
    /// Like --file, but unpack it: zip, jar, tar, tar.gz or tar.zst
    #[arg(long = "archive", value_name = "SOURCE[#NAME]")]
    archives: Vec<String>,
    /// The checksum that a source must have. With several sources, say which by its NAME
    #[arg(long, value_name = "[NAME=]HEX")]
    sha256: Vec<String>,
    /// Who shares one fetched copy [default: user]
    #[arg(long, value_name = "SCOPE", ignore_case = true, value_parser = one_of!(FileScope))]
    scope: Option<FileScope>,
}

impl FileOptions {
    /// Adds sources that were given without `--file`.
    pub fn and(mut self, files: Vec<String>) -> Self {
        self.files.extend(files);
        self
    }

    pub fn specs(self, endpoint: &Endpoint) -> Result<Vec<FileSpec>> {
        let plain = self.files.iter().map(|text| (text, false));
        let mut specs = Vec::new();
        for (text, archive) in plain.chain(self.archives.iter().map(|text| (text, true))) {
            let (source, name) = text.rsplit_once('#').unwrap_or((text, ""));
            let name = (!name.is_empty()).then(|| name.to_owned());
            specs.push(FileSpec {
                source: locate(source, endpoint)?,
                name,
                archive,
                scope: self.scope,
                ..FileSpec::default()
            });
        }
        if specs.is_empty() && self.scope.is_some() {
            return Err(Error::Usage("--scope needs a --file or an --archive".into()));
        }
        for checksum in &self.sha256 {
            let (spec, digits) = match (checksum.rsplit_once('='), &mut specs[..]) {
                (Some((name, digits)), specs) => {
                    (specs.iter_mut().find(|spec| spec.target().is_ok_and(|path| path.as_os_str() == name)), digits)
                }
                (None, [only]) => (Some(only), checksum.as_str()),
                (None, _) => (None, checksum.as_str()),
            };
            let refuse = |why| Error::Usage(format!("--sha256 {checksum} {why}"));
            let spec =
                spec.ok_or_else(|| refuse("does not say which --file or --archive it is for: write NAME=HEX"))?;
            if spec.sha256.replace(digits.into()).is_some() {
                return Err(refuse("is a second checksum for one source"));
            }
        }
        Ok(specs)
    }
}

/// A relative path means something only on this machine. Elsewhere it is left for the daemon to refuse.
fn locate(source: &str, endpoint: &Endpoint) -> Result<String> {
    if source.contains("://") || !endpoint.is_this_machine() {
        return Ok(source.into());
    }
    let path = path::absolute(source).to(format_args!("find the file {source:?}"))?.into_os_string();
    path.into_string().map_err(|path| Error::Usage(format!("the path of a source must be UTF-8, unlike {path:?}")))
}
