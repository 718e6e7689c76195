//! The process table, as a judge that is outside Wharf.

use std::{fs, os::unix::ffi::OsStrExt, path::Path};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// A zombie is not alive.
pub fn is_alive(pid: u32) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let state = stat.iter().rposition(|byte| *byte == b')').and_then(|end| stat.get(end + 2));
    state.is_some_and(|state| !b"ZX".contains(state))
}

/// Does nothing if the process has gone.
pub fn send_signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).ok();
}

/// Live processes that were given this state directory: a test's daemon, its clients and its work.
pub fn processes_of(state_dir: &Path) -> Vec<u32> {
    let marker = [b"WHARF_STATE_DIR=", state_dir.as_os_str().as_bytes()].concat();
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid: &u32| {
        let holds = |file: &str, wanted: &[u8]| {
            let words = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            words.split(|byte| *byte == 0).any(|word| word == wanted)
        };
        holds("environ", &marker) || holds("cmdline", state_dir.as_os_str().as_bytes())
    })
    .collect()
}
