//! The cluster's `HADOOP_CONF_DIR`.

use std::{collections::BTreeMap, fs, os::unix::fs::PermissionsExt};

use super::Cluster;

/// Only the first is used without high availability.
pub const RESOURCEMANAGER_HOSTS: [&str; 2] = ["127.0.0.1", "127.0.0.200"];
pub const HDFS: &str = "hdfs://localhost:8020";

const LOG4J: &str = "\
log4j.rootLogger=INFO,stderr
log4j.logger.org.apache.hadoop.yarn.server.resourcemanager.scheduler.distributed.NodeQueueLoadMonitor=DEBUG
log4j.appender.stderr=org.apache.log4j.ConsoleAppender
log4j.appender.stderr.target=System.err
log4j.appender.stderr.layout=org.apache.log4j.PatternLayout
log4j.appender.stderr.layout.ConversionPattern=%d{HH:mm:ss.SSS} %p %c{1}: %m%n
";

#[derive(Default)]
struct Site(BTreeMap<String, String>);

impl Site {
    fn set(&mut self, key: impl Into<String>, value: impl ToString) -> &mut Self {
        self.0.insert(key.into(), value.to_string());
        self
    }

    fn xml(&self) -> String {
        let properties = self.0.iter().map(|(key, value)| {
            format!("  <property><name>{key}</name><value><![CDATA[{value}]]></value></property>\n")
        });
        format!("<configuration>\n{}</configuration>\n", properties.collect::<String>())
    }
}

pub fn write(cluster: &Cluster) {
    // Stands in for HDFS, so every user writes here.
    let shared = cluster.root.join("shared");
    fs::create_dir(&shared).unwrap();
    fs::set_permissions(&shared, fs::Permissions::from_mode(0o1777)).unwrap();

    let directory = cluster.conf_dir();
    fs::create_dir(&directory).unwrap();
    fs::write(directory.join("log4j.properties"), LOG4J).unwrap();
    let sites = [
        ("core-site", core(cluster)),
        ("hdfs-site", hdfs()),
        ("capacity-scheduler", scheduler(cluster)),
        ("mapred-site", mapreduce(cluster)),
        ("yarn-site", yarn(cluster)),
    ];
    for (name, site) in sites {
        fs::write(directory.join(format!("{name}.xml")), site.xml()).unwrap();
    }
}

/// A path on the default file system.
fn shared(cluster: &Cluster, name: &str) -> String {
    if cluster.options.hdfs { format!("/{name}") } else { format!("{}/shared/{name}", cluster.root.display()) }
}

fn core(cluster: &Cluster) -> Site {
    let mut site = Site::default();
    site.set("fs.defaultFS", if cluster.options.hdfs { HDFS } else { "file:///" })
        .set("hadoop.tmp.dir", cluster.root.join("data").display())
        .set("ipc.client.connect.retry.interval", 250)
        .set("ipc.client.connect.max.retries", 40);
    site
}

fn hdfs() -> Site {
    let mut site = Site::default();
    site.set("dfs.replication", 1).set("dfs.namenode.http-address", "localhost:9870");
    for (key, port) in [("address", 9866), ("http.address", 9864), ("ipc.address", 9867)] {
        site.set(format!("dfs.datanode.{key}"), format!("localhost:{port}"));
    }
    site
}

fn scheduler(cluster: &Cluster) -> Site {
    let mut site = Site::default();
    site.set("yarn.scheduler.capacity.root.queues", "default")
        .set("yarn.scheduler.capacity.root.default.capacity", 100);
    if !cluster.options.scheduler_defaults {
        site.set("yarn.scheduler.capacity.maximum-am-resource-percent", 1)
            .set("yarn.scheduler.capacity.per-node-heartbeat.maximum-offswitch-assignments", 100);
    }
    site
}

fn mapreduce(cluster: &Cluster) -> Site {
    let jvm = format!("-Xmx400m {}", cluster.jvm_flags().join(" "));
    let mut site = Site::default();
    site.set("mapreduce.framework.name", "yarn")
        .set("mapreduce.application.classpath", cluster.classpath())
        .set("mapreduce.client.completion.pollinterval", 200)
        .set("yarn.app.mapreduce.am.staging-dir", shared(cluster, "staging"))
        .set("yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms", 250)
        .set("yarn.app.mapreduce.am.resource.mb", 1024)
        .set("yarn.app.mapreduce.am.command-opts", &jvm)
        .set("mapreduce.task.io.sort.mb", 16);
    // A second attempt would hide a node's fault.
    for task in ["map", "reduce"] {
        site.set(format!("mapreduce.{task}.memory.mb"), 1024)
            .set(format!("mapreduce.{task}.java.opts"), &jvm)
            .set(format!("mapreduce.{task}.maxattempts"), 1)
            .set(format!("mapreduce.{task}.speculative"), false);
    }
    site
}

fn yarn(cluster: &Cluster) -> Site {
    let options = &cluster.options;
    let mut site = Site::default();
    site.set("yarn.application.classpath", cluster.classpath())
        .set("yarn.resourcemanager.connect.retry-interval.ms", 500)
        .set("yarn.node-attribute.fs-store.root-dir", format!("file://{}/attributes", cluster.root.display()))
        .set("yarn.log-aggregation-enable", true)
        .set("yarn.nodemanager.remote-app-log-dir", shared(cluster, "app-logs"))
        .set("yarn.nodemanager.aux-services", "mapreduce_shuffle")
        .set("yarn.nodemanager.resource.memory-mb", 4096)
        .set("yarn.nodemanager.resource.cpu-vcores", 4)
        .set("yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage", 100);
    if !options.scheduler_defaults {
        site.set("yarn.scheduler.minimum-allocation-mb", 64)
            .set("yarn.resourcemanager.opportunistic-container-allocation.enabled", true)
            .set("yarn.resourcemanager.nm-container-queuing.min-queue-length", 1000)
            .set("yarn.resourcemanager.nm-container-queuing.max-queue-length", 1000)
            .set("yarn.nodemanager.opportunistic-containers-max-queue-length", 1000);
    }
    if options.recovery || options.high_availability {
        let store = "org.apache.hadoop.yarn.server.resourcemanager.recovery.FileSystemRMStateStore";
        site.set("yarn.resourcemanager.recovery.enabled", true)
            .set("yarn.resourcemanager.store.class", store)
            .set("yarn.resourcemanager.fs.state-store.uri", format!("file://{}/rm-state", cluster.root.display()))
            .set("yarn.resourcemanager.work-preserving-recovery.scheduling-wait-ms", 1000);
    }
    if options.high_availability {
        // The test decides who is active, so no ZooKeeper is needed.
        site.set("yarn.resourcemanager.ha.enabled", true)
            .set("yarn.resourcemanager.ha.automatic-failover.enabled", false)
            .set("yarn.resourcemanager.cluster-id", "test")
            .set("yarn.resourcemanager.ha.rm-ids", "rm0,rm1");
        for (index, host) in RESOURCEMANAGER_HOSTS.iter().enumerate() {
            site.set(format!("yarn.resourcemanager.hostname.rm{index}"), host)
                .set(format!("yarn.resourcemanager.webapp.address.rm{index}"), format!("{host}:8088"));
        }
    } else {
        site.set("yarn.resourcemanager.hostname", RESOURCEMANAGER_HOSTS[0]);
    }
    if options.quick_key_roll {
        // A new key comes into use after 1.5 times the expiry, and a roll must take over twice that.
        site.set("yarn.nm.liveness-monitor.expiry-interval-ms", 10_000)
            .set("yarn.resourcemanager.container-tokens.master-key-rolling-interval-secs", 31)
            .set("yarn.resourcemanager.nm-tokens.master-key-rolling-interval-secs", 31);
    }
    for (key, value) in &options.settings {
        site.set(*key, value);
    }
    site
}
