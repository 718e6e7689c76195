//! Turns a launch's local resources into files for Wharf's localizer.

use std::{path::Path, sync::LazyLock};

use regex::Regex;
use url::Url;
use xxhash_rust::xxh3::xxh3_128;

use super::{DataError, Places, cache::CACHE};
use crate::{
    files::hdfs::{SCHEMES, set_path},
    model::{FileScope, FileSpec, YarnRules},
    platform::clock,
    yarn::proto::{self, LocalResource, NamedResource, ResourceType, Visibility},
};

const ARCHIVE_SUFFIXES: [&str; 5] = [".jar", ".zip", ".tar", ".tar.gz", ".tgz"];

static BOOT: LazyLock<Option<String>> = LazyLock::new(|| clock::boot_id().ok());

pub fn file_specs(user: &str, places: &Places, resources: &[NamedResource]) -> Result<Vec<FileSpec>, DataError> {
    let convert = |NamedResource { name, resource }: &NamedResource| {
        file_spec(user, places, name, resource).map_err(|why| DataError::Resource { name: name.clone(), why })
    };
    resources.iter().map(convert).collect()
}

fn file_spec(user: &str, places: &Places, name: &str, resource: &LocalResource) -> Result<FileSpec, String> {
    let location = resource.url.as_ref().ok_or("it has no URL")?;
    let source = source(location)?;
    let kind = resource.kind.and_then(|kind| ResourceType::try_from(kind).ok()).ok_or("it has no type")?;
    let visibility = resource.visibility.and_then(|number| Visibility::try_from(number).ok());
    let visibility = visibility.ok_or("it has no visibility")?;

    let file_name = location.file.split('/').rfind(|part| !matches!(*part, "" | "." | ".."));
    let file_name = file_name.ok_or("its path names no file")?;
    let suffix = ARCHIVE_SUFFIXES.into_iter().find(|suffix| file_name.to_lowercase().ends_with(suffix));
    let archive = kind != ResourceType::File && suffix.is_some();
    let pattern = (kind == ResourceType::Pattern && suffix == Some(".jar"))
        .then(|| format!("^(?:{})$", resource.pattern.as_deref().unwrap_or(".*")));
    pattern.as_deref().map(Regex::new).transpose().map_err(|why| format!("its pattern is not understood: {why}"))?;

    // Copies are not synced to the disk, so those from before a reboot are not used.
    let identity = (&*BOOT, &source, resource.timestamp, archive, &pattern, visibility);
    let identity = xxh3_128(format!("{identity:?}").as_bytes());
    let disk = (identity % places.application_dirs.len() as u128) as usize;
    let (application_dir, user_dir) = (&places.application_dirs[disk], &places.user_dirs[disk]);
    let slot = |above: &Path| above.join(CACHE).join(format!("{identity:032x}"));
    let shared = match visibility {
        Visibility::Application => None,
        // The daemon fills the node's cache, and must not read a local path with its own rights.
        Visibility::Public if !source.starts_with('/') => user_dir.ancestors().nth(2).map(slot),
        Visibility::Public | Visibility::Private => Some(slot(user_dir)),
    };
    let rules = YarnRules {
        user: (visibility != Visibility::Public).then(|| user.into()),
        modified_ms: resource.timestamp,
        pattern,
        copy: slot(application_dir).join(file_name),
        shared,
    };
    let scope = match visibility {
        Visibility::Public => FileScope::Node,
        Visibility::Private => FileScope::User,
        Visibility::Application => FileScope::Application,
    };
    Ok(FileSpec {
        source,
        name: Some(name.into()),
        archive,
        sha256: None,
        scope: Some(scope),
        yarn: Some(rules.into()),
    })
}

fn source(location: &proto::Url) -> Result<String, String> {
    let scheme = location.scheme.as_deref().unwrap_or("file").to_lowercase();
    if !location.file.starts_with('/') {
        return Err(format!("{:?} is not an absolute path", location.file));
    }
    if scheme == "file" {
        return Ok(location.file.clone());
    }
    if !SCHEMES.contains(&scheme.as_str()) {
        return Err(format!("Wharf can't use `{scheme}:` file systems, only file, {}", SCHEMES.join(", ")));
    }
    let host = location.host.as_deref().unwrap_or_default();
    let port = location.port.filter(|&port| port > 0).map(|port| format!(":{port}")).unwrap_or_default();
    let mut url =
        Url::parse(&format!("{scheme}://{host}{port}/")).map_err(|why| format!("its host is wrong: {why}"))?;
    set_path(&mut url, &location.file);
    Ok(url.into())
}
