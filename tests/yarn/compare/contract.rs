//! What a container finds when it starts, and what the web port says about it.

use std::{
    fs,
    io::{Cursor, Write},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{Probe, compare};
use crate::cluster::{Container, Options, as_list, http, wait_until};

const SCRIPT: &str = r#"
env -0 > $OUT/environment
echo $$ > $OUT/pid
umask > $OUT/umask
cp $HADOOP_TOKEN_FILE_LOCATION $OUT/tokens; chmod a+r $OUT/tokens
find -L . -mindepth 1 ! -name '.*.crc' -printf '%P\t%y %m\n' > $OUT/work
find . -type l ! -name '.*.crc' -printf '%P\n' | sort > $OUT/links
cat file deep/er/file tgz/lib/a zip/classes/B job.jar/lib/a directory/sub/two one > $OUT/contents
printf 'some output' > $LOG_DIRS/stdout
ls $LOG_DIRS > $OUT/logs
"#;

#[test]
fn a_container_finds_the_same_environment_and_directories() {
    let differences = [
        ("$PATH", json!("the shell's"), json!("the node's")),
        ("$WHARF_ALLOCATION", json!(null), json!("set")),
        ("$WHARF_CONTAINER", json!(null), json!("set")),
        ("$WHARF_STATE_DIR", json!(null), json!("set")),
        ("./container_tokens", json!("f 644"), json!("f 600")),
        ("./default_container_executor.sh", json!("f 700"), json!(null)),
        ("./default_container_executor_session.sh", json!("f 700"), json!(null)),
    ];
    compare(Options { hdfs: true, ..Options::default() }, scenario, &differences);
}

fn scenario(probe: &mut Probe) {
    let env = json!({
        "PLAIN": "two words",
        "A_REFERS_ON": "{{Z_LATER}}<CPS>$PWD/lib",
        "Z_LATER": "${JAVA_HOME}/x",
        "MARKS": "<LOG_DIR> <ADD_OPENS>",
        "COMPUTED": "$(echo run)",
        "LANG": "C",
        "CONTAINER_ID": "the node's own wins",
    });
    let services = json!({"mapreduce_shuffle": "secret"});
    let more = json!({"env": env, "resources": resources(probe), "services": services, "secret": "a credential"});
    let container = probe.start_lasting(SCRIPT, more);

    for variable in probe.read("environment").split_terminator('\0') {
        let (name, value) = variable.split_once('=').unwrap();
        let value = match name {
            // This counts the shells on the way.
            "SHLVL" => continue,
            "PATH" => if value.ends_with(":/usr/bin:/bin") { "the node's" } else { "the shell's" }.into(),
            _ if name.starts_with("WHARF_") => "set".into(),
            "JVM_PID" => (value == probe.read("pid").trim()).to_string(),
            "LOCALIZATION_COUNTERS" => format!("{} numbers", value.split(',').flat_map(str::parse::<i64>).count()),
            "NM_AUX_SERVICE_mapreduce_shuffle" => {
                let port = i32::from(probe.node.shuffle_port).to_be_bytes();
                BASE64_STANDARD.decode(value).unwrap().starts_with(&port).to_string()
            }
            _ => neutral(probe, &container, value),
        };
        probe.note(format!("${name}"), value);
    }
    for line in probe.read("work").lines() {
        let (path, kind_and_mode) = line.split_once('\t').unwrap();
        probe.note(format!("./{path}"), kind_and_mode);
    }
    for name in ["links", "contents", "logs", "umask"] {
        probe.note(name, probe.read(name));
    }
    probe.note("credentials", fs::read(probe.out.join("tokens")).unwrap());
    web(probe, &container);

    let quoting = probe.grant();
    let commands = [
        r#"printf '%s|' 'a b' \"c  d\" '\$HOME' '{{NM_HTTP_PORT}}' a<CPS>b"#,
        &format!("> {}/quoting", probe.out.display()),
    ];
    let mut metadata = probe.master.on(&quoting, "start", json!({"commands": commands})).unwrap();
    probe.master.reach(&quoting, "DONE");
    probe.note("a command is parsed twice", probe.read("quoting"));
    probe
        .note("the shuffle's port", metadata["mapreduce_shuffle"].take() == format!("{:08x}", probe.node.shuffle_port));
}

fn resources(probe: &Probe) -> Value {
    let entries = ["lib/a", "classes/B", "META-INF/c"];
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    for entry in entries {
        zip.start_file(entry, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(entry.as_bytes()).unwrap();
        let mut header = tar::Header::new_gnu();
        header.set_size(entry.len() as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, entry, entry.as_bytes()).unwrap();
    }
    let (zip, tar) = (zip.finish().unwrap().into_inner(), tar.into_inner().unwrap().finish().unwrap());
    let put = |name: &str, bytes: &[u8]| probe.cluster.put(&format!("/sources/{name}"), bytes);
    put("directory/sub/two", b"two");
    let directory = put("directory/one", b"one").replace("/one", "");
    json!({
        "file": {"url": put("a file", b"from HDFS"), "visibility": "PUBLIC"},
        "deep/er/file": {"url": probe.source("local", b"from a local disk"), "visibility": "PRIVATE"},
        "tgz": {"url": put("a.tar.gz", &tar), "type": "ARCHIVE", "visibility": "PUBLIC"},
        "zip": {"url": put("a.ZIP", &zip), "type": "ARCHIVE", "visibility": "PRIVATE"},
        "not-unpacked": {"url": put("a.bin", &zip), "type": "ARCHIVE"},
        "job.jar": {"url": put("job.jar", &zip), "type": "PATTERN", "pattern": "(?:classes/|lib/).*"},
        "directory": {"url": directory},
        "anywhere/*": {"url": directory},
    })
}

/// Takes out what is particular to the node and the run.
fn neutral(probe: &Probe, container: &Container, text: &str) -> String {
    let port = container.node.rsplit(':').next().unwrap();
    let particular = [
        (probe.node.root.to_str().unwrap(), "ROOT"),
        (&container.id, "CONTAINER"),
        (&probe.master.application, "APPLICATION"),
        (&probe.node.host, "HOST"),
        (port, "PORT"),
    ];
    particular.into_iter().fold(text.into(), |text, (found, name)| text.replace(found, name))
}

fn web(probe: &mut Probe, container: &Container) {
    let get = |probe: &Probe, path: &str| {
        let url = probe.node.url(&path.replace("CONTAINER", &container.id));
        let mut reply = http().get(url).header("Accept", "application/json, text/plain").call().unwrap();
        (reply.status().as_u16(), neutral(probe, container, &reply.body_mut().read_to_string().unwrap()))
    };
    let json = |probe: &Probe, path: &str| serde_json::from_str::<Value>(&get(probe, path).1).unwrap();
    let pick = |value: &Value, fields: &str| fields.split(' ').map(|field| value[field].clone()).collect::<Vec<_>>();

    let info = json(probe, "/ws/v1/node/info");
    let fields = "id nodeHostName nodeHealthy totalPmemAllocatedContainersMB totalVCoresAllocatedContainers";
    probe.note("web: node", pick(&info["nodeInfo"], fields));
    let applications = as_list(&json(probe, "/ws/v1/node/apps")["apps"]["app"]);
    probe.note("web: application", pick(&applications[0], "id state user"));
    wait_until("the web port to hear that it runs", || get(probe, "/ws/v1/node/containers").1.contains("RUNNING"));
    let containers = as_list(&json(probe, "/ws/v1/node/containers")["containers"]["container"]);
    let fields = "id state exitCode user totalMemoryNeededMB totalVCoresNeeded executionType nodeId";
    probe.note("web: container", pick(&containers[0], fields));

    let (_, log) = get(probe, "/ws/v1/node/containers/CONTAINER/logs/stdout?size=-6");
    let (log, _) = log.split_once("End of LogType:stdout.").unwrap();
    probe.note(
        "web: log",
        log.lines().filter(|line| !line.starts_with(['=']) && !line.contains("Time:")).collect::<Vec<_>>(),
    );
    for path in [
        "/ws/v1/node/containers/CONTAINER",
        "/ws/v1/node/containers/CONTAINER/logs/missing",
        "/ws/v1/node/containers/container_1_0001_01_000001",
        "/ws/v1/node/containers/nonsense",
        "/node/containerlogs/CONTAINER/user/stdout/?start=0",
    ] {
        probe.note(format!("web: {path}"), get(probe, path).0);
    }
}
