//! Loading settings: flags over `WHARF_*` variables over the config file over defaults.

use std::{
    env,
    fs::File,
    io::{self, ErrorKind, Read},
    path::{self, Path, PathBuf},
};

use serde_json::{Map, Value};
use toml::{
    Spanned,
    de::{DeTable, Deserializer},
};

use super::Place;
use crate::{
    cli::{
        Result,
        options::named_count,
        toml_errors::{offset, syntax},
    },
    client::Home,
    model::{Settings, Size},
};

const FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("can't read {}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    /// `place` is a file with its line and key, a variable or a flag.
    #[error("{place}: {why}")]
    Invalid { place: String, why: String },
}

/// All but the flags that have names of their own. `assignments` are the values of `--set`.
pub fn load(place: &Place, assignments: &[String]) -> Result<Settings> {
    let home = Home::own();
    let named =
        place.config.clone().or_else(|| env::var_os("WHARF_CONFIG").filter(|it| !it.is_empty()).map(Into::into));
    let mut settings = match (named, &home) {
        (Some(path), _) => from_file(&path)?,
        (None, Ok(home)) => match from_file(&home.config_file) {
            Err(SettingsError::Unreadable { source, .. }) if is_absent(&source, &home.config_file) => {
                Settings::default()
            }
            read => read?,
        },
        (None, Err(_)) => Settings::default(),
    };
    let mut table = table_of(&settings)?;
    for (key, variable) in variables() {
        if let Some(value) = env::var_os(&variable).filter(|value| !value.is_empty()) {
            let text = value.to_str().ok_or_else(|| "it is not UTF-8".to_owned());
            let assigned = text.and_then(|text| assign(&mut table, &key, text));
            settings = assigned.map_err(|why| SettingsError::Invalid { place: variable, why })?;
        }
    }
    for assignment in assignments {
        let parts = assignment.split_once('=').ok_or_else(|| "write KEY=VALUE".to_owned());
        let assigned = parts.and_then(|(key, text)| assign(&mut table, &plain_key(key), text));
        settings = assigned.map_err(|why| SettingsError::Invalid { place: format!("--set {assignment}"), why })?;
    }
    if let Some(state_dir) = &place.state_dir {
        settings.state_dir = state_dir.clone();
    } else if settings.state_dir.as_os_str().is_empty() {
        settings.state_dir = home?.state_dir;
    }
    for path in paths(&mut settings) {
        *path = path::absolute(&path).map_err(|source| SettingsError::Unreadable { path: path.clone(), source })?;
    }
    Ok(settings)
}

/// A home that can't be entered, as after `su` without `-`, holds no config file for this user.
fn is_absent(error: &io::Error, path: &Path) -> bool {
    error.kind() == ErrorKind::NotFound || path.symlink_metadata().is_err()
}

/// Each setting's key, and the variable that sets it.
pub fn variables() -> impl Iterator<Item = (String, String)> {
    let keys = table_of(&Settings::default()).into_iter().flatten().map(|(key, _)| key);
    keys.map(|key| (key.clone(), format!("WHARF_{}", key.to_ascii_uppercase())))
}

fn table_of(settings: &Settings) -> Result<Map<String, Value>, SettingsError> {
    let table = serde_json::to_value(settings).and_then(serde_json::from_value);
    table.map_err(|why| SettingsError::Invalid { place: "settings".into(), why: why.to_string() })
}

/// The settings that are paths in the file system, and are set.
fn paths(settings: &mut Settings) -> impl Iterator<Item = &mut PathBuf> {
    let Settings { state_dir, tls_certificate, tls_key, health_script, aggregate_dir, .. } = settings;
    let optional = [tls_certificate, tls_key, health_script, aggregate_dir].into_iter().flatten();
    optional.chain((!state_dir.as_os_str().is_empty()).then_some(state_dir))
}

fn plain_key(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace('-', "_")
}

/// Sets one key from text that has no quotes to tell its type, and gives the settings that result.
fn assign(table: &mut Map<String, Value>, key: &str, text: &str) -> Result<Settings, String> {
    let slot = table.get_mut(key).ok_or_else(|| format!("there is no setting `{key}`"))?;
    *slot = match slot {
        Value::Bool(_) => match text.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => true.into(),
            "false" | "no" | "off" | "0" => false.into(),
            _ => return Err(format!("{text:?} is not true or false")),
        },
        Value::Object(_) => {
            let pairs = text.split(',').map(|pair| named_count(pair).map(|(name, count)| (name.to_string(), count)));
            pairs.collect::<Result<_, _>>().map_err(|why| why.0)?
        }
        Value::String(_) => text.into(),
        _ => text.trim().parse::<u64>().map_or_else(|_| text.into(), Value::from),
    };
    serde_json::from_value(Value::Object(table.clone())).map_err(|why| why.to_string())
}

fn from_file(path: &Path) -> Result<Settings, SettingsError> {
    let unreadable = |source| SettingsError::Unreadable { path: path.into(), source };
    let mut text = String::new();
    File::open(path).and_then(|file| file.take(FILE_BYTES + 1).read_to_string(&mut text)).map_err(unreadable)?;
    if text.len() as u64 > FILE_BYTES {
        return Err(unreadable(io::Error::other(format!("it is larger than {}", Size(FILE_BYTES)))));
    }
    let mut settings = parse(&text).map_err(|(offset, key, why)| {
        let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let key = key.map(|key| format!(": {key}")).unwrap_or_default();
        SettingsError::Invalid { place: format!("{}:{line}{key}", path.display()), why }
    })?;
    // The daemon's directory is an accident of how it was started. The file's is not.
    for each in paths(&mut settings) {
        *each = path.with_file_name("").join(&each);
    }
    Ok(settings)
}

/// A fault is given as its offset in the text, its key, and what is wrong.
fn parse(text: &str) -> Result<Settings, (usize, Option<String>, String)> {
    let document = DeTable::parse(text).map_err(|error| syntax(text, &error))?;
    let (span, mut table) = (document.span(), DeTable::new());
    let mut entries: Vec<_> = document.into_inner().into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    for (key, value) in entries {
        let (at, name) = (key.span(), plain_key(key.get_ref()));
        if table.insert(Spanned::new(at.clone(), name.clone().into()), value).is_some() {
            return Err((at.start, Some(name), "it is given twice".into()));
        }
    }
    let read = serde_path_to_error::deserialize(Deserializer::from(Spanned::new(span, table)));
    let mut settings: Settings =
        read.map_err(|error| (offset(error.inner()), Some(error.path().to_string()), error.inner().message().into()))?;
    // Requests name resources in lower case.
    for (name, count) in std::mem::take(&mut settings.resources) {
        let refuse = |why: String| (text.find(name.as_str()).unwrap_or(0), Some(format!("resources.{name}")), why);
        let (plain, count) = named_count(&format!("{name}={count}")).map_err(|why| refuse(why.0))?;
        if settings.resources.insert(plain, count).is_some() {
            return Err(refuse("it is given twice".into()));
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_file_only_adds_tcp_and_its_comments_hold_valid_settings() {
        let shipped = include_str!("../../../config.toml");
        let listen = Some("127.0.0.1:7842".parse().unwrap());
        assert_eq!(parse(shipped), Ok(Settings { listen, ..Settings::default() }));
        let enabled: Vec<_> = shipped
            .lines()
            .map(|line| line.strip_prefix('#').filter(|it| !it.starts_with(' ')).unwrap_or(line))
            .collect();
        assert!(parse(&enabled.join("\n")).unwrap().cpu.is_some());
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = parse("mem = \"1G\"\nleak_grace = \"5m\"\n[resources]\ngpu = 2\n").unwrap();
        assert_eq!(parse("\u{feff}MEM = \"1gb\"\r\n\r\nLeak-Grace = \"5M\"\r\n[Resources]\r\nGPU = 2"), Ok(clean));
    }

    #[test]
    fn every_setting_can_be_given_as_text() {
        let mut table = table_of(&Settings::default()).unwrap();
        for (key, text) in [("cpu", "1.5"), ("max_long_lived", "3"), ("transient", "Yes"), ("resources", "GPU=2, a=1")]
        {
            assign(&mut table, key, text).unwrap();
        }
        let settings = assign(&mut table, "listen", "[::1]:0").unwrap();
        assert_eq!((settings.cpu.unwrap().0, settings.max_long_lived, settings.transient), (1_500, Some(3), true));
        assert_eq!(settings.resources[&"gpu".parse().unwrap()], 2);
        assert!(assign(&mut table, "mem", "512").unwrap_err().contains("ambiguous"));
    }
}
