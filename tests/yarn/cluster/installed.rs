//! Where `tests/yarn/install` puts things.

use std::{env, path::PathBuf};

use nix::unistd::Uid;

/// An interpreter that containers can read, whoever they run as.
pub const PYTHON: &str = "/usr/bin/python3";

pub fn cache() -> PathBuf {
    env::var("YARN_TEST_CACHE").unwrap_or_else(|_| format!("/var/tmp/wharf-yarn-tests-{}", Uid::current())).into()
}

fn cached(name: &str) -> PathBuf {
    let path = cache().join(name);
    assert!(path.exists(), "{} is missing: run tests/yarn/install", path.display());
    path
}

/// The directory of Hadoop's jars.
pub fn hadoop() -> PathBuf {
    cached(&format!("hadoop-{}", env::var("HADOOP_VERSION").as_deref().unwrap_or("3.5.0")))
}

pub fn spark_home() -> PathBuf {
    cached("pyspark-4.3.0/pyspark")
}

pub fn java_home() -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let javac = env::split_paths(&path).find_map(|directory| directory.join("javac").canonicalize().ok());
    javac.expect("javac is on the PATH").ancestors().nth(2).unwrap().into()
}

/// The binary under test: this build's, unless `YARN_TEST_BINARY` names another.
pub fn wharf() -> PathBuf {
    PathBuf::from(env::var_os("YARN_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_wharf").into()))
}

/// A file under `tests/yarn`.
pub fn source(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/yarn", name].iter().collect()
}
