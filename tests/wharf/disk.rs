//! A disk that is slow, full or has damaged the store.

use std::{fs, path::Path};

use serde_json::json;
use wharfd::model::{Allocation, Code, ListQuery, Reason, Selection};

use crate::support::{Daemon, Ran, is_root, skip, until};

#[test]
fn while_writes_fail_new_work_is_refused_and_running_work_goes_on() {
    let mut daemon = Daemon::builder().flags(["--faults"]).start();
    let id = daemon.submit_script(&[], "until [ -e go ]; do sleep 0.02; done; exit 5");
    daemon.running_pid(&id);
    daemon.fault(json!({"fault": "fail_writes"}));
    for _ in 0..2 {
        daemon.wharf(["submit", "--", "sleep", "999"]).exits(125).says("store");
    }
    daemon.wharf(["submit", "--array", "1-3", "--", "touch", "never"]).exits(125).says("store");
    daemon.write("go", "");
    daemon.wharf(["wait", &id]).exits(5);
    assert!(!daemon.node().healthy);

    daemon.fault(json!({"fault": "heal"}));
    until("it is healthy again", || daemon.node().healthy);
    daemon.wharf(["submit", "--wait", "--", "true"]).ok();
    daemon.kill_and_restart();
    daemon.wharf(["wait", &id]).exits(5);
    until("what was refused has left nothing running", || daemon.node().allocated.cpu.0 == 0);
    assert!(!daemon.path("never").exists());
}

#[test]
fn a_process_starts_before_its_sync_and_is_acknowledged_after_it() {
    let daemon = Daemon::builder().flags(["--faults"]).start();
    daemon.fault(json!({"fault": "slow_writes", "delay": "5s"}));
    let began = std::time::Instant::now();
    let mut client = daemon.spawn(["submit", "--", "touch", "started"]);
    until("it has run", || daemon.path("started").exists());
    assert_eq!(client.stdout(), "", "it was acknowledged before it was on disk");
    client.finish().line();
    assert!(began.elapsed().as_secs() >= 5);
    daemon.fault(json!({"fault": "heal"}));
}

fn damage(store: &Path, random: &mut fastrand::Rng) -> String {
    let files = fs::read_dir(store).unwrap().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = files.filter(|path| path.is_file() && path.metadata().unwrap().len() > 0).collect();
    files.sort();
    let path = if random.bool() { store.join("db") } else { random.choice(files).unwrap() };
    let mut bytes = fs::read(&path).unwrap();
    // Most of the file is unused room, where damage would test nothing.
    let used: Vec<usize> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
    let at = random.choice(used).unwrap();
    let how = *random.choice(&["flipped", "flipped", "truncated", "zeroed", "emptied"]).unwrap();
    match how {
        "flipped" => bytes[at] ^= 1 << random.u8(..8),
        "truncated" => bytes.truncate(at),
        "zeroed" => bytes.iter_mut().skip(at).take(4_096).for_each(|byte| *byte = 0),
        _ => bytes.clear(),
    }
    fs::write(&path, bytes).unwrap();
    format!("{} {how} at {at}", path.display())
}

#[test]
fn a_hundred_damaged_stores_each_start_and_recover_whole_or_say_what_was_lost() {
    let mut daemon = Daemon::builder().setting("cpu", 1).start();
    for _ in 0..20 {
        daemon.wharf(["submit", "--wait", "--", "true"]).ok();
    }
    let tree = daemon.start_tree(&[]);
    let queued = [(); 5].map(|()| daemon.submit_script(&[], "echo ran >> ledger"));
    let everything = |daemon: &Daemon| {
        let all = daemon.client().allocations(&ListQuery { state: Selection::All, ..Default::default() }).unwrap();
        all.allocations.into_iter().map(|each: Allocation| (each.id, each.state)).collect::<Vec<_>>()
    };
    let whole = everything(&daemon);
    daemon.kill();
    Ran::of(&mut daemon.shell("mkdir sound; cp -a $WHARF_STATE_DIR/store* sound")).ok();
    let mut damaged = 0;
    for seed in 0..100 {
        Ran::of(&mut daemon.shell("rm -r $WHARF_STATE_DIR/store*; cp -a sound/* $WHARF_STATE_DIR")).ok();
        let how = damage(&daemon.layout().store(), &mut fastrand::Rng::with_seed(seed));
        daemon.start_again();
        assert_eq!(daemon.allocation(&tree.id).containers[0].pid, Some(tree.main), "seed {seed}: {how}");
        if let Some(warning) = daemon.node().warnings.first() {
            let kept =
                warning.split([' ', ':']).find(|word| word.contains("store.damaged")).expect("it names the files");
            assert!(Path::new(kept).is_dir(), "seed {seed}: {warning}");
            // What can still be read may be out of date, so it is never run.
            for id in &queued {
                match daemon.client().allocation(id).get() {
                    Ok(_) => assert_eq!(daemon.outcome(id).reason, Reason::Lost, "seed {seed}: {how}"),
                    Err(error) => assert_eq!(error.code(), Some(Code::NotFound), "seed {seed}: {how}"),
                }
            }
            damaged += 1;
        } else {
            assert_eq!(everything(&daemon), whole, "seed {seed}: a silent loss, with {how}");
        }
        daemon.kill();
    }
    println!("{damaged} of 100 stores were set aside, and the rest recovered whole");
    assert!(damaged >= 25 && tree.is_alive() && daemon.read("ledger").is_empty());
}

#[test]
fn on_a_full_disk_work_runs_on_and_the_daemon_recovers_by_itself() {
    if !is_root() {
        return skip("mounting a small disk needs root");
    }
    let daemon = Daemon::builder().setting("min_free_disk", "1M").setting("health_interval", "200ms").prepare();
    let script = r#"mkdir $WHARF_STATE_DIR; mount -t tmpfs -o size=48M none $WHARF_STATE_DIR
        up
        id=$(wharf submit -- sh -c 'touch began; until [ -e go ]; do sleep 0.02; done; seq 100000; exit 6')
        until_true '[ -e began ]'
        cat /dev/zero > $WHARF_STATE_DIR/filler || true
        wharf submit -- sleep 999 2> refusal && exit 1
        touch go
        wharf wait $id || echo $?
        rm $WHARF_STATE_DIR/filler
        until_true 'wharf submit --wait -- true > /dev/null 2>&1'
        kill -KILL $daemon; up
        wharf wait $id || echo $?
        wharf shutdown --stop-all"#;
    assert_eq!(daemon.in_namespaces(script).ok(), "6\n6\n");
    let refusal = daemon.read("refusal");
    assert!(["full", "free"].iter().any(|word| refusal.contains(word)), "{refusal}");
}

#[test]
fn work_runs_on_a_large_disk_that_is_92_percent_full() {
    if !is_root() || !Path::new("/dev/loop-control").exists() {
        return skip("mounting an image needs root and loop devices");
    }
    let daemon = Daemon::builder().prepare();
    let script = r#"truncate -s 100G image
        mkfs.ext4 -q -m 0 -N 4096 -O ^has_journal -E lazy_itable_init=1,nodiscard image
        mkdir $WHARF_STATE_DIR; mount -o loop image $WHARF_STATE_DIR
        fallocate -l 92G $WHARF_STATE_DIR/filler
        df --output=pcent $WHARF_STATE_DIR | grep -q '9[23]%'
        up
        wharf logs -f $(wharf submit -- echo ran)
        until_true 'wharf shutdown 2> /dev/null'"#;
    assert_eq!(daemon.in_namespaces(script).ok(), "ran\n");
}
