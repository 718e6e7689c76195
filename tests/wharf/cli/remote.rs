//! Commands over TCP and TLS.

use std::net::TcpListener;

use nix::sys::signal::Signal;

use super::{awkward_arguments, interruptible, live, nul_ended};
use crate::support::{Daemon, Ran, Running, is_alive, skip, until};

#[test]
fn tcp_needs_the_token_and_beyond_loopback_tls() {
    let daemon = Daemon::builder().tcp().start();
    Ran::of(daemon.remote_command(["submit", "--", "true"]).env_remove("WHARF_TOKEN")).exits(125).says("WHARF_TOKEN");
    Ran::of(daemon.remote_command(["submit", "--", "true"]).env("WHARF_TOKEN", "wrong")).exits(125);
    daemon.http_tcp("POST /v1/allocations", &[], "{}").is(401);
    assert_eq!(daemon.wharf(["ps", "-aq"]).ok(), "");

    let open = Daemon::builder().setting("listen", "0.0.0.0:0").prepare();
    Ran::of(&mut open.daemon_command()).exits(1).says("tls_certificate");
}

#[test]
fn a_rotated_token_replaces_the_old_one() {
    let daemon = Daemon::builder().tcp().start();
    let mut stale = daemon.remote_command(["node"]);
    assert_eq!(daemon.wharf(["token", "rotate"]).line(), daemon.token());
    Ran::of(&mut stale).exits(1);
    Ran::of(&mut daemon.remote_command(["node"])).ok();
}

#[test]
fn a_proxy_in_the_environment_is_never_used() {
    let (daemon, proxy) = (Daemon::builder().tcp().start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", proxy.local_addr().unwrap());
    Ran::of(daemon.remote_command(["node"]).envs(["http_proxy", "HTTP_PROXY", "ALL_PROXY"].map(|name| (name, &url))))
        .ok();
    proxy.set_nonblocking(true).unwrap();
    assert!(proxy.accept().is_err());
}

#[test]
fn tls_is_trusted_only_with_the_right_authority() {
    let mut daemon = Daemon::builder().tcp().prepare();
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1";
    let script = format!(
        "{new} -subj /CN=ca -keyout ca.key -out ca.pem && {new} -subj /CN=node -keyout node.key -out node.pem \
         -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    );
    if !Ran::of(&mut daemon.shell(&script)).status.success() {
        return skip("needs OpenSSL 3's command to make a certificate");
    }
    let [certificate, key] = ["node.pem", "node.key"].map(|name| daemon.path(name).display().to_string());
    daemon.reconfigure(|builder| builder.setting("tls_certificate", certificate).setting("tls_key", key));
    daemon.start_again();
    let hello = || daemon.remote_command(["run", "--", "echo", "hello"]);
    assert_eq!(Ran::of(hello().env("WHARF_CA_FILE", "ca.pem")).ok(), "hello\n");
    Ran::of(&mut hello()).exits(125).says("certificate");
    Ran::of(hello().env("WHARF_CA_FILE", "ca.key")).exits(125).says("ca.key");
}

#[test]
fn run_carries_arguments_input_both_outputs_and_the_status() {
    let (daemon, arguments) = (Daemon::builder().tcp().start(), awkward_arguments());
    let echoed = Ran::of(daemon.remote_command(["run", "--", "printf", "%s\\0"]).args(&arguments));
    assert_eq!(echoed.exits(0).stdout, nul_ended(&arguments));
    let mut random = fastrand::Rng::with_seed(1);
    let input: Vec<u8> = (0..3 << 20).map(|_| random.u8(..)).collect();
    let mut run = Running::start(&mut daemon.remote_command(["run", "--", "sh", "-c", "cat; echo err >&2; exit 7"]));
    let ran = run.write(&input).finish();
    assert!(ran.exits(7).stdout == input, "{} of {} bytes came back", ran.stdout.len(), input.len());
    assert_eq!(ran.stderr, "err\n");
    Ran::of(&mut daemon.remote_command(["run", "--", "no-such-program"])).exits(127);
    assert!(!Ran::of(&mut daemon.remote_command(["run", "--", "env"])).ok().contains(&daemon.token()));
}

#[test]
fn exec_passes_on_an_interrupt() {
    let daemon = Daemon::builder().tcp().start();
    let id = daemon.wharf(["alloc"]).line();
    let command = daemon.remote_command(["exec", &id, "--", "sh", "-c", "echo $$; exec sleep 999"]);
    let mut exec = Running::start(&mut interruptible(&daemon, &command));
    let pid = exec.next_line().parse().unwrap();
    exec.signal(Signal::SIGINT);
    exec.finish().died_by(Signal::SIGINT);
    assert!(!is_alive(pid));
    assert_eq!(live(&daemon), [id]);
}

#[test]
fn the_work_ends_with_a_killed_client() {
    let daemon = Daemon::builder().tcp().start();
    let arguments = ["run", "--lease", "3s", "--", "sh", "-c", "echo $$; exec sleep 999"];
    let mut run = Running::start(&mut daemon.remote_command(arguments));
    let pid = run.next_line().parse().unwrap();
    run.signal(Signal::SIGKILL);
    until("the command and its allocation are gone", || !is_alive(pid) && live(&daemon).is_empty());
}

#[test]
fn run_loses_and_repeats_nothing_across_crashes_of_the_daemon() {
    let mut daemon = Daemon::builder().tcp().start();
    let address = daemon.url().replace("http://", "");
    daemon.reconfigure(|builder| builder.setting("listen", address));
    let mut run = Running::start(&mut daemon.remote_command(["run", "--", "sh", "-c", "cat; exit 3"]));
    let mut sent = String::new();
    for round in 0..3 {
        let [before, during] = ["before", "during"].map(|when| format!("{when} {round}\n"));
        run.write(&before).until_prints(&before);
        daemon.kill();
        run.write(&during);
        daemon.start_again();
        sent += &(before + &during);
    }
    assert_eq!(run.finish().exits(3).text(), sent);
}
