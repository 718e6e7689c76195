//! Real programs, with the results that they give without Wharf.

use std::{env, net::TcpListener};

use crate::support::{Daemon, Ran, skip};

#[test]
fn cargo_builds_a_crate() {
    let daemon = Daemon::start();
    daemon.write("Cargo.toml", "[package]\nname = 'hello'\nedition = '2021'\n[workspace]");
    daemon.write("src/main.rs", "fn main() { println!(\"built\") }");
    let mut build = daemon.command(["run", "--cpu", "2", "--mem", "2G", "--", env!("CARGO"), "build", "--offline"]);
    Ran::of(
        build
            .envs(env::vars_os().filter(|(name, _)| name == "HOME" || name.as_encoded_bytes().starts_with(b"RUSTUP_"))),
    )
    .says("Compiling hello")
    .ok();
    assert_eq!(Ran::of(&mut daemon.shell("target/debug/hello")).ok(), "built\n");
}

#[test]
fn a_second_exec_queries_a_web_server_in_the_same_allocation() {
    let daemon = Daemon::start();
    if !Ran::of(&mut daemon.shell("command -v python3 && command -v curl")).status.success() {
        return skip("needs python3 and curl");
    }
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    daemon.write("page", "served\n");
    let script = format!(
        "set -e; A=$(wharf alloc --cpu 2 --mem 512M)
         wharf exec $A -d --name web --ready-tcp {port} -- python3 -m http.server -b 127.0.0.1 {port} > id
         wharf exec $A --after web:ready -- curl -sS 127.0.0.1:{port}/page
         test $(cat id) = $A/web; wharf stop $A; wharf logs $A/web"
    );
    assert_eq!(Ran::of(&mut daemon.shell(&script)).says("GET /page").ok(), "served\n");
}

#[test]
fn a_thousand_tasks_hash_files_as_xargs_does() {
    let daemon = Daemon::start();
    (0..1_000).for_each(|number| drop(daemon.write(&format!("in/file {number}"), number.to_string().repeat(number))));
    let script = r#"set -e; find in -type f > list
        A=$(wharf submit --each-line list --wait -- sh -c 'sha256sum "$WHARF_ITEM"')
        wharf logs $A | sort > wharf; xargs -d '\n' sha256sum < list | sort > xargs"#;
    Ran::of(&mut daemon.shell(script)).ok();
    assert_eq!(daemon.read("xargs").lines().count(), 1_000);
    assert_eq!(daemon.read("wharf"), daemon.read("xargs"));
}
