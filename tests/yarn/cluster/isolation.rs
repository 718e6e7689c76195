//! Gives a cluster its own network, host name and process ids, so that it reaches nothing and leaves nothing.

use std::{env, process::Command};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, Uid},
};

const MARK: &str = "YARN_TEST_ISOLATED";

/// The shell stays as process 1, where it reaps orphans. Its exit ends everything in the namespace.
const INIT: &str =
    r#"ip link set lo up && hostname localhost && setpriv --inh-caps=-all --ambient-caps=-all "$@"; exit $?"#;

fn inside() -> bool {
    env::var_os(MARK).is_some() && Pid::parent().as_raw() == 1
}

/// Runs this program again in new namespaces with `arguments`, which must lead it back here to run `body`.
pub fn isolated(arguments: &[&str], body: impl FnOnce()) {
    if inside() {
        return body();
    }
    let mut unshare = Command::new("unshare");
    if !Uid::effective().is_root() {
        unshare.args(["--map-current-user", "--keep-caps"]);
    }
    unshare.args(["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", INIT, "init"]);
    unshare.arg(env::current_exe().unwrap()).args(arguments).env(MARK, "1");
    let status = unshare.status().expect("unshare, from util-linux, runs");
    assert!(status.success(), "the isolated run ended with {status}; its output is above");
}

/// Kills what is left in the namespace, such as a stock node's containers.
pub fn end_all_others() {
    assert!(inside(), "outside the namespace, these processes are not ours");
    let ids = std::fs::read_dir("/proc").unwrap().flatten();
    for id in ids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw) {
        if id != Pid::this() && id != Pid::parent() {
            // It may have ended since the listing.
            let _ = kill(id, Signal::SIGKILL);
        }
    }
}
