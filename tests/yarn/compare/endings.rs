//! The ways a container ends, and the calls that are refused.

use serde_json::json;

use super::{Probe, compare, file_url};
use crate::cluster::{Options, wait_for};

#[test]
fn containers_end_with_the_same_statuses() {
    let scenario = |probe: &mut Probe| {
        by_themselves(probe);
        by_the_master(probe);
        before_they_start(probe);
        after_retries(probe);
    };
    let differences = [
        ("over its memory", json!(["COMPLETE", 0, 0]), json!(["COMPLETE", -104, -104])),
        ("stopped, exits 42", json!(["COMPLETE", 42, 42]), json!(["COMPLETE", -105, -105])),
        ("with no commands, it lasts", json!(false), json!(true)),
    ];
    // The default leaves a trap too little time on a busy machine.
    let settings = vec![("yarn.nodemanager.sleep-delay-before-sigkill.ms", "3000".into())];
    compare(Options { settings, ..Options::default() }, scenario, &differences);
}

fn by_themselves(probe: &mut Probe) {
    let scripts = [
        ("exit 0", "true"),
        ("exit 3", "exit 3"),
        ("exit 137", "exit 137"),
        ("no such program", "no-such-program"),
        ("killed", "kill -KILL $$"),
        ("crashed", "ulimit -c 0; kill -SEGV $$"),
        ("over its memory", "exec /usr/bin/python3 -c 'import time; held = b\"x\" * (400 << 20); time.sleep(4)'"),
    ];
    let containers = scripts.map(|(name, script)| (name, probe.start(script, json!({}))));
    for (name, container) in containers {
        probe.note_end(name, &container);
    }

    let failing = probe.grant();
    probe.master.start(&failing, "ls /no-such-file 2><LOG_DIR>/stderr");
    let diagnostics = probe.master.reach(&failing, "DONE")["diagnostics"].to_string();
    probe.note("diagnostics hold the end of stderr", diagnostics.contains("cannot access '/no-such-file'"));

    // By the time a later container has come and gone, stock has ended an empty one.
    let empty = probe.grant();
    probe.master.on(&empty, "start", json!({})).unwrap();
    let later = probe.start("sleep 3", json!({}));
    probe.master.reach(&later, "DONE");
    let running = probe.master.on(&empty, "status", json!({})).is_ok_and(|status| status["state"] == "RUNNING");
    probe.note("with no commands, it lasts", running);
}

fn by_the_master(probe: &mut Probe) {
    let traps = [("stopped", ""), ("stopped, exits 42", "trap 'exit 42' TERM"), ("stopped, holds on", "trap '' TERM")];
    for (name, trap) in traps {
        let container = probe.start_lasting(trap, json!({}));
        probe.note_status(&format!("before it is {name}"), &container);
        probe.master.on(&container, "stop", json!({})).unwrap();
        probe.note_end(name, &container);
        probe.try_call(&format!("a second stop once {name}"), &container, "stop", json!({}));
    }

    let released = probe.start_lasting("", json!({}));
    probe.master.on(&released, "release", json!({})).unwrap();
    let exit = probe.master.completed(&released)["exit"].take();
    probe.note("released", exit);
    // The node may forget it as soon as it has ended.
    wait_for("the node to end it", || {
        probe
            .master
            .on(&released, "status", json!({}))
            .map_or(Some(()), |status| (status["sub_state"] == "DONE").then_some(()))
    });

    for command in ["GRACEFUL_SHUTDOWN", "FORCEFUL_SHUTDOWN"] {
        let container = probe.start_lasting("", json!({}));
        probe.master.on(&container, "signal", json!({"command": command})).unwrap();
        probe.note_end(command, &container);
    }

    // A stock node's containers start with this signal blocked.
    let script = "import signal, sys, time\n\
                  signal.signal(signal.SIGQUIT, lambda *_: print('quit', flush=True))\n\
                  signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGQUIT])\n\
                  print('ready', flush=True)\n\
                  time.sleep(300)";
    let dumping = probe.start(&format!("exec /usr/bin/python3 -c \"{script}\" > $OUT/dumps"), json!({}));
    probe.wait_for_lines("dumps", 1);
    probe.master.reach(&dumping, "RUNNING");
    probe.master.on(&dumping, "signal", json!({"command": "OUTPUT_THREAD_DUMP"})).unwrap();
    probe.wait_for_lines("dumps", 2);
    probe.note_status("after a thread dump", &dumping);
}

fn before_they_start(probe: &mut Probe) {
    let source = probe.source("file", b"text");
    let resources = [
        ("a missing source", json!({"url": file_url(&probe.out.join("missing")), "timestamp": 1})),
        ("a changed source", json!({"url": source, "timestamp": 1})),
        ("a broken archive", json!({"url": probe.source("broken.tgz", b"text"), "type": "ARCHIVE"})),
    ];
    for (name, resource) in resources {
        let container = probe.start("echo >> $OUT/started", json!({"resources": {"link": resource}}));
        probe.note_end(name, &container);
    }
    probe.note("started without its files", probe.read("started"));
}

fn after_retries(probe: &mut Probe) {
    let some = json!({"policy": "RETRY_ON_SPECIFIC_ERROR_CODES", "codes": [5], "times": 1});
    let cases = [
        ("all-errors", 4, json!({"times": 2})),
        ("listed-error", 5, some.clone()),
        ("other-error", 6, some),
        ("success", 0, json!({"times": 2})),
        ("as-if-terminated", 143, json!({"times": 2})),
        ("never", 4, json!({"policy": "NEVER_RETRY", "times": 2})),
    ];
    let containers = cases.map(|(name, status, retry)| {
        (name, probe.start(&format!("echo >> $OUT/{name}; exit {status}"), json!({"retry": retry})))
    });
    for (name, container) in containers {
        probe.note_end(&format!("retry: {name}"), &container);
        probe.note(format!("attempts: {name}"), probe.read(name).lines().count());
    }
}

#[test]
fn wrong_calls_are_refused_with_the_same_exceptions() {
    compare(Options::default(), wrong_calls, &[("a stranger's signal", json!("ok"), json!("YarnException"))]);
}

fn wrong_calls(probe: &mut Probe) {
    let launch = probe.launch("true", json!({}));
    let unstarted = probe.grant();
    for call in ["status", "stop", "restart", "commit", "rollback", "update", "localizations"] {
        probe.try_call(&format!("{call} before a start"), &unstarted, call, json!({}));
    }
    probe.try_call("signal before a start", &unstarted, "signal", json!({"command": "GRACEFUL_SHUTDOWN"}));
    probe.try_call("a forged token", &unstarted, "start", probe.launch("true", json!({"forge": true})));
    let (other, unknown) = (probe.grant(), probe.launch("true", json!({"services": {"no_such_service": "secret"}})));
    probe.try_call("an unknown service", &other, "start", unknown);

    let running = probe.start_lasting("", json!({}));
    probe.try_call("a second start", &running, "start", launch.clone());
    for call in ["commit", "rollback", "update"] {
        probe.try_call(&format!("{call} with no change"), &running, call, json!({}));
    }

    let ended = probe.start("true", json!({}));
    probe.master.reach(&ended, "DONE");
    for call in ["start", "restart", "reinitialize", "localize"] {
        probe.try_call(&format!("{call} after the end"), &ended, call, launch.clone());
    }

    // A grant gives the stranger a token for this node.
    let mut stranger = probe.cluster.master();
    stranger.grants(probe.node, 1, 64);
    for call in ["status", "stop", "restart"] {
        probe.note_reply(&format!("a stranger's {call}"), stranger.on(&running, call, json!({})));
    }
    probe.note_status("after all those calls", &running);
    probe.note_reply("a stranger's signal", stranger.on(&running, "signal", json!({"command": "GRACEFUL_SHUTDOWN"})));
    stranger.finish();
}
