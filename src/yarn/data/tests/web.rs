use std::os::unix::fs::symlink;

use super::*;
use crate::yarn::proto::{Access, Acl};

impl Bench {
    /// Gives the status, and the body or where it redirects to.
    pub(super) fn get(&self, path: &str) -> (u16, String) {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).max_redirects(0);
        let url = format!("http://127.0.0.1:{}{}", self.data.http_port(), path.replace("ID", CONTAINER));
        let mut reply = config.build().new_agent().get(url).call().unwrap();
        let location = reply.headers().get("location").map(|value| value.to_str().unwrap().to_owned());
        (reply.status().as_u16(), location.unwrap_or_else(|| reply.body_mut().read_to_string().unwrap()))
    }
}

#[test]
fn a_log_is_served_whole_or_from_either_end() {
    let bench = Bench::new(&[]);
    let places = bench.launch(&LaunchContext::default(), None);
    let long = "0123456789".repeat(30_000);
    bench.write(places.log_dirs[1].join("stdout"), &long);
    let listed: serde_json::Value = serde_json::from_str(&bench.get("/ws/v1/node/containers/ID/logs").1).unwrap();
    assert_eq!(listed["containerLogsInfo"]["containerLogInfo"][0]["fileSize"], "300000");
    for (query, part) in [("", &*long), ("?size=3", "012"), ("?size=-3", "789"), ("?size=-9223372036854775808", &long)]
    {
        let (_, text) = bench.get(&format!("/ws/v1/node/containers/ID/logs/stdout{query}"));
        assert!(text.contains(&format!("LogContents:\n{part}End of LogType:stdout")), "{query}");
    }
}

#[test]
fn names_and_output_stay_text_on_the_pages() {
    let bench = Bench::new(&[]);
    let places = bench.launch(&LaunchContext::default(), None);
    bench.write(places.log.join("\"><b> 100%"), "<script>&é");
    let (_, list) = bench.get("/node/containerlogs/ID/%22%3Cb%3E");
    assert!(!list.contains("<b>") && list.contains("\">&lt;b> 100%</a>"), "{list}");
    let (_, page) = bench.get(list.split('"').nth(1).unwrap());
    assert!(!page.contains("<b>") && page.ends_with("<pre>\n&lt;script>&amp;é</pre>"), "{page}");
}

#[test]
fn links_and_pipes_among_the_logs_are_neither_listed_nor_served() {
    let bench = Bench::new(&[]);
    let places = bench.launch(&LaunchContext::default(), None);
    let (log, outsider) = (&places.log_dirs[0], bench.outsider());
    bench.write(log.join("plain"), "");
    symlink(&outsider, log.join("soft")).unwrap();
    fs::hard_link(&outsider, log.join("hard")).unwrap();
    nix::unistd::mkfifo(&log.join("pipe"), nix::sys::stat::Mode::all()).unwrap();
    fs::remove_dir(&places.log_dirs[1]).unwrap();
    symlink(outsider.parent().unwrap(), &places.log_dirs[1]).unwrap();

    assert_eq!(bench.get("/ws/v1/node/containers/ID/logs").1.matches("fileName").count(), 1);
    for name in ["soft", "hard", "pipe", "secret", "..%2F..%2F..%2Foutside%2Fsecret"] {
        assert_eq!(bench.get(&format!("/ws/v1/node/containers/ID/logs/{name}")).0, 404, "{name}");
    }
}

#[test]
fn with_access_control_on_logs_are_for_the_owner_its_list_and_administrators() {
    let bench = Bench::new(&[
        ("yarn.acl.enable", "true"),
        ("yarn.admin.acl", "boss wheel"),
        ("yarn.webapp.filter-entity-list-by-user", "true"),
        ("hadoop.http.authentication.simple.anonymous.allowed", "false"),
    ]);
    let acls = vec![Acl { access: Access::View as i32, acl: "friend,other".into() }];
    let places = bench.launch(&LaunchContext { acls, ..Default::default() }, None);
    bench.write(places.log.join("stdout"), "");
    assert_eq!(bench.get("/ws/v1/node/containers/ID/logs/stdout").0, 401);
    for (caller, status) in [(USER, 200), ("friend", 200), ("boss", 200), ("wheel", 403), ("stranger", 403)] {
        for path in ["/ws/v1/node/containers/ID/logs/stdout", "/node/containerlogs/ID/ada"] {
            assert_eq!(bench.get(&format!("{path}?user.name={caller}")).0, status, "{caller}");
        }
        assert_eq!(bench.get(&format!("/ws/v1/node/apps?user.name={caller}")).1.contains(USER), status == 200);
    }
}

#[test]
fn logs_that_have_left_the_node_lead_to_the_log_server() {
    let bench = Bench::new(&[("yarn.log.server.url", "http://history/jobhistory/logs/")]);
    let there = format!("http://history/jobhistory/logs/node:8041/{CONTAINER}/{CONTAINER}/ada/stdout");
    assert_eq!(bench.get("/node/containerlogs/ID/ada/stdout/?start=-4096"), (307, there));
}
