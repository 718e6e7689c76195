//! Unmodified clients: Spark, Hadoop's commands and HDFS.

use std::{
    io::{Read, Write},
    process::Command,
};

use hdfs_native::{WriteOptions, sync};

use super::{Cluster, Finished, installed, site};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SparkMode {
    Client,
    Cluster,
}

impl Cluster {
    /// `spark-submit` with two executors. Add options, then a [`Self::job`] and its arguments.
    pub fn spark_submit(&self, mode: SparkMode) -> Command {
        let home = installed::spark_home();
        let jvm = self.jvm_flags().join(" ");
        let mut command = self.command(home.join("bin/spark-submit"));
        command.env("SPARK_HOME", &home).env("SPARK_LOCAL_IP", "127.0.0.1");
        command.env("SPARK_SUBMIT_OPTS", format!("{jvm} {}", self.temporary_files_flag()));
        command.env("SPARK_LAUNCHER_OPTS", &jvm).env("PYSPARK_PYTHON", installed::PYTHON);
        command.args(["--master", "yarn", "--deploy-mode", &format!("{mode:?}").to_lowercase()]);
        // A second attempt at anything would hide a node's fault.
        let settings = [
            ("yarn.jars", &*format!("local:{}/jars/*", home.display())),
            ("pyspark.python", installed::PYTHON),
            ("ui.enabled", "false"),
            ("executor.instances", "2"),
            ("executor.memory", "512m"),
            ("driver.memory", "512m"),
            ("scheduler.minRegisteredResourcesRatio", "1"),
            ("scheduler.maxRegisteredResourcesWaitingTime", "300s"),
            ("yarn.am.waitTime", "300s"),
            ("yarn.scheduler.heartbeat.interval-ms", "500ms"),
            ("yarn.report.interval", "250ms"),
            ("yarn.maxAppAttempts", "1"),
            ("task.maxFailures", "1"),
            ("driver.extraJavaOptions", &jvm),
            ("executor.extraJavaOptions", &jvm),
            ("yarn.am.extraJavaOptions", &jvm),
        ];
        for (key, value) in settings {
            command.arg("--conf").arg(format!("spark.{key}={value}"));
        }
        command
    }

    /// The path of a program in `tests/yarn/jobs`.
    pub fn job(&self, name: &str) -> String {
        installed::source("jobs").join(name).display().to_string()
    }

    /// `yarn logs`.
    pub fn yarn_logs(&self, arguments: &[&str]) -> Finished {
        self.spawn("logs", self.java("org.apache.hadoop.yarn.client.cli.LogsCLI").args(arguments)).finish()
    }

    /// `yarn rmadmin`.
    pub fn rmadmin(&self, arguments: &[&str]) -> Finished {
        self.spawn("rmadmin", self.java("org.apache.hadoop.yarn.client.cli.RMAdminCLI").args(arguments)).succeed()
    }

    /// `hdfs dfsadmin -safemode`, with `enter` or `leave`.
    pub fn safe_mode(&self, action: &str) {
        self.spawn("dfsadmin", self.java("org.apache.hadoop.hdfs.tools.DFSAdmin").args(["-safemode", action]))
            .succeed();
    }

    pub fn hdfs(&self) -> sync::Client {
        sync::ClientBuilder::new().with_url(site::HDFS).build().unwrap()
    }

    /// Writes a file to HDFS, and gives its URL.
    pub fn put(&self, path: &str, bytes: &[u8]) -> String {
        let mut file = self.hdfs().create(path, WriteOptions::default().overwrite(true).replication(1)).unwrap();
        file.write_all(bytes).unwrap();
        file.close().unwrap();
        format!("{}{path}", site::HDFS)
    }

    /// The text of each `part-*` file that a job wrote to HDFS.
    pub fn parts(&self, directory: &str) -> Vec<String> {
        let hdfs = self.hdfs();
        let files = hdfs.list_status(directory, false).unwrap().into_iter().filter(|file| file.path.contains("/part-"));
        let read = |path: &str| {
            let mut text = String::new();
            hdfs.read(path).unwrap().read_to_string(&mut text).unwrap();
            text
        };
        files.map(|file| read(&file.path)).collect()
    }
}
