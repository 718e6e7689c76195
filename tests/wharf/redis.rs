//! The example in `examples/redis`, with a real server.

use std::{fs, net::TcpListener, path::Path};

use nix::sys::signal::Signal;
use wharfd::model::Class;

use crate::{
    jobs::member,
    services::ready,
    support::{Daemon, Ran, send_signal, skip, until},
};

#[test]
fn the_example_survives_both_kills_and_takes_a_new_config() {
    let mut daemon = Daemon::start();
    if !Ran::of(&mut daemon.shell("command -v redis-server && command -v redis-cli")).status.success() {
        return skip("redis-server and redis-cli are not installed");
    }
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    for name in ["job.toml", "redis.conf", "reload.sh"] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/redis").join(name);
        daemon.write(name, fs::read_to_string(path).unwrap().replace("6390", &port));
    }
    let ask = |daemon: &Daemon, query: &str| Ran::of(&mut daemon.shell(&format!("redis-cli -p {port} {query}"))).ok();

    let job = daemon.wharf(["submit", "-f", "job.toml"]).line();
    until("the batch is done", || daemon.client().application(&job).get().unwrap().counts.succeeded == 20);
    assert_eq!(member(&daemon, "squares").class, Class::Opportunistic);
    assert_eq!([ask(&daemon, "hlen squares"), ask(&daemon, "hget squares 12")], ["20\n", "144\n"]);

    let id = member(&daemon, "redis").id.to_string();
    send_signal(ready(&daemon, &id, 0).pid.unwrap(), Signal::SIGKILL);
    let pid = ready(&daemon, &id, 1).pid;
    daemon.kill();
    assert_eq!(ask(&daemon, "hlen squares"), "20\n");
    daemon.start_again();

    daemon.write("bigger.conf", daemon.read("redis.conf").replace("64mb", "128mb"));
    daemon.wharf(["localize", "redis", "bigger.conf#redis.conf"]).ok();
    daemon.wharf(["exec", "redis", "--", "sh", "reload.sh"]).ok();
    assert_eq!(ready(&daemon, &id, 1).pid, pid);
    assert_eq!(ask(&daemon, "config get maxmemory"), "maxmemory\n134217728\n");

    daemon.wharf(["restart", "redis/server"]).ok();
    ready(&daemon, &id, 2);
    assert_eq!(ask(&daemon, "config get maxmemory"), "maxmemory\n134217728\n");
    daemon.wharf(["stop", "redis-demo"]).ok();
}
