//! The environment that Hadoop's start scripts would give a daemon.

use std::{
    collections::BTreeMap,
    env, io,
    path::Path,
    process::{Command, Stdio},
};

use super::ConfError;

const SCRIPTS: [&str; 2] = ["hadoop-env.sh", "yarn-env.sh"];
/// What the scripts print must not mix with the variables.
const READ_SCRIPTS: &str = r#"set -a; for script; do . "$script"; done >&2; /usr/bin/env -0"#;
const HOMES: [&str; 4] = ["HADOOP_COMMON_HOME", "HADOOP_HDFS_HOME", "HADOOP_YARN_HOME", "HADOOP_MAPRED_HOME"];

/// This process's variables, after the `*-env.sh` files in `dir`, where clusters keep `JAVA_HOME` and the like.
pub(super) fn read(dir: &Path) -> Result<BTreeMap<String, String>, ConfError> {
    let text =
        |(name, value): (std::ffi::OsString, std::ffi::OsString)| name.into_string().ok().zip(value.into_string().ok());
    let mut variables: BTreeMap<_, _> = env::vars_os().filter_map(text).collect();
    variables.insert("HADOOP_CONF_DIR".into(), dir.display().to_string());
    let scripts: Vec<_> = SCRIPTS.iter().map(|name| dir.join(name)).filter(|path| path.exists()).collect();
    if let Some(first) = scripts.first() {
        let failed = |source| ConfError::Read { path: first.clone(), source };
        let mut bash = Command::new("/bin/bash");
        bash.args(["-c", READ_SCRIPTS, "bash"]).args(&scripts).envs(&variables).stdin(Stdio::null());
        let output = bash.output().map_err(failed)?;
        if !output.status.success() || output.stdout.is_empty() {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(failed(io::Error::other(format!("it ended early, with {}: {}", output.status, said.trim()))));
        }
        let listing = String::from_utf8_lossy(&output.stdout);
        let pairs = listing.split('\0').filter_map(|pair| pair.split_once('='));
        // A file saved with CRLF leaves the CR at the end of each value.
        variables = pairs.map(|(name, value)| (name.into(), value.trim_end_matches('\r').into())).collect();
    }
    let installed = variables.get("HADOOP_HOME").filter(|home| Path::new(home).join("share/hadoop").is_dir());
    if let Some(home) = installed.cloned() {
        for (name, value) in HOMES.map(|name| (name, home.as_str())).into_iter().chain([("MALLOC_ARENA_MAX", "4")]) {
            variables.entry(name.into()).or_insert_with(|| value.into());
        }
    }
    Ok(variables)
}
