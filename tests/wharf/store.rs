//! The store on its own: commits, crashes, damage and a full disk. It needs the real binary as its inspector.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufRead, BufReader},
    ops::ControlFlow,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use fastrand::Rng;
use wharfd::store::{Change, Opened, Store, StoreError};

use crate::support::skip;

type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// Names the directory in which a test that was started again as a child process does its part.
const CHILD: &str = "WHARF_TEST_STORE_CHILD";

fn try_open(state: &Path) -> Result<Opened, StoreError> {
    Store::open_with(&state.join("store"), env!("CARGO_BIN_EXE_wharf").as_ref())
}

fn open(state: &Path) -> Opened {
    try_open(state).unwrap()
}

fn records(store: &Store) -> Records {
    let mut records = Records::new();
    let each = |key: &[u8], value: &[u8]| {
        records.insert(key.to_vec(), value.to_vec());
        ControlFlow::Continue(())
    };
    store.scan::<&[u8]>(.., false, each).unwrap();
    records
}

/// The same for the same number. Now and then a value is large enough for a file of its own.
fn changes(commit: u64) -> Vec<Change> {
    let mut random = Rng::with_seed(commit);
    let mut change = || {
        let length = if random.u32(..300) == 0 { 100_000 } else { random.usize(..1_400) };
        (random.u64(..400).to_be_bytes().to_vec(), (random.u32(..4) > 0).then(|| vec![commit as u8; length]))
    };
    (0..1 + commit % 16).map(|_| change()).collect::<BTreeMap<_, _>>().into_iter().collect()
}

/// What a store holds after commits 1 to `last`.
fn expected(last: u64) -> Records {
    let all: BTreeMap<_, _> = (1..=last).flat_map(changes).collect();
    all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// Makes the next `count` commits. Each leaves the number of the one after it as the next id.
fn extend(state: &Path, count: u64) {
    let Opened { store, next_id, damage, .. } = open(state);
    assert_eq!(damage, None);
    (next_id..next_id + count).for_each(|commit| store.commit(&changes(commit), commit + 1).unwrap());
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

fn copy_tree(from: &Path, to: &Path) {
    for file in files_in(from).iter().filter(|file| !file.ends_with("store.reserve")) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
}

fn child(launcher: &[&str], test: &str, state: &Path) -> Command {
    let mut command = Command::new("env");
    command
        .args(launcher)
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", test, "--nocapture"])
        .env(CHILD, state);
    command
}

#[test]
fn commits_survive_reopening_and_scan_in_either_order() {
    let state = tempfile::tempdir().unwrap();
    let first = open(state.path());
    assert!(first.fresh && first.next_id == 1 && records(&first.store).is_empty());
    assert!(matches!(first.store.commit(&[(vec![], None)], 1), Err(StoreError::EmptyKey)));
    drop(first);
    extend(state.path(), 100);

    let Opened { store, fresh, damage, next_id } = open(state.path());
    assert_eq!((fresh, damage, next_id), (false, None, 101));
    assert_eq!(fs::metadata(state.path().join("store")).unwrap().permissions().mode() & 0o777, 0o700);
    let expected = expected(100);
    assert_eq!(records(&store), expected);
    let mut random = Rng::with_seed(1);
    for _ in 0..100 {
        let low = random.u64(..400);
        let range = low.to_be_bytes().to_vec()..(low + random.u64(..100)).to_be_bytes().to_vec();
        assert_eq!(store.get(&range.start).unwrap().as_deref(), expected.get(&range.start).map(|value| &value[..]));
        let mut keys = Vec::new();
        let each = |key: &[u8], _: &[u8]| {
            keys.push(key.to_vec());
            if keys.len() < 30 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        store.scan(range.clone(), true, each).unwrap();
        assert!(keys.iter().eq(expected.range(range).rev().take(30).map(|(key, _)| key)));
    }
}

#[test]
fn a_hundred_damaged_stores_each_recover_whole_or_say_what_was_lost() {
    let sound = tempfile::tempdir().unwrap();
    // Twice, so that there is a snapshot and a log that goes on past it.
    extend(sound.path(), 60);
    extend(sound.path(), 60);
    let whole = expected(120);
    let ever: Vec<Change> = (1..=120).flat_map(changes).collect();
    let (mut reported, mut kept) = (0, 0);

    for seed in 0..100 {
        let (state, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(seed));
        copy_tree(sound.path(), state.path());
        let files = files_in(state.path());
        let path =
            if random.u32(..3) > 0 { &state.path().join("store/db") } else { &files[random.usize(..files.len())] };
        let file = File::options().read(true).write(true).open(path).unwrap();
        let length = file.metadata().unwrap().len();
        let at = random.u64(..length);
        match seed % 10 {
            0 => file.set_len(0).unwrap(),
            1..=3 => file.set_len(at).unwrap(),
            4..=5 => file.write_all_at(&vec![0; (length - at).min(4_096) as usize], at).unwrap(),
            _ => file.write_all_at(&[fs::read(path).unwrap()[at as usize] ^ 1 << random.u32(..8)], at).unwrap(),
        }

        let opened = try_open(state.path()).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let found = records(&opened.store);
        assert_eq!((opened.fresh, opened.next_id), (false, 121), "seed {seed}");
        if let Some(damage) = &opened.damage {
            assert!(damage.set_aside.join("db").exists(), "seed {seed}");
            assert!(found == whole || damage.message.contains("lost"), "seed {seed}: {}", damage.message);
            assert!(
                found.iter().all(|(key, value)| ever.iter().any(|(k, v)| k == key && v.as_ref() == Some(value))),
                "seed {seed}"
            );
            (reported, kept) = (reported + 1, kept + found.len());
        } else {
            assert!(found == whole, "seed {seed}: silent loss");
        }
        opened.store.commit(&[], 122).unwrap();
        drop(opened);
        let again = open(state.path());
        assert!(again.damage.is_none() && records(&again.store) == found, "seed {seed}");
    }
    println!("{reported} of 100 reported damage, and kept {kept} of {} records", reported * whole.len());
    assert!(reported >= 50 && kept >= reported * whole.len() / 4);
}

#[test]
fn one_unreadable_page_costs_only_its_own_records() {
    let state = tempfile::tempdir().unwrap();
    let all: Vec<Change> =
        (0..1_000_u64).map(|id| (id.to_be_bytes().to_vec(), Some(format!("<{id:0700}>").into()))).collect();
    let store = open(state.path()).store;
    all.chunks(10).for_each(|changes| store.commit(changes, 1).unwrap());
    drop(store);
    drop(open(state.path()));
    let (path, victim) = (state.path().join("store/db"), all[300].1.as_ref().unwrap());
    let mut bytes = fs::read(&path).unwrap();
    let copies: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(victim)).collect();
    copies.iter().for_each(|&at| bytes[at] = b'!');
    fs::write(&path, bytes).unwrap();

    let opened = open(state.path());
    let kept = records(&opened.store).len();
    assert!((960..1_000).contains(&kept), "{:?}", opened.damage);
    assert!(opened.damage.unwrap().message.contains(&format!("{kept} of its 1000 records were kept")));
}

#[test]
fn a_store_that_went_back_in_time_is_reported_until_the_next_commit() {
    let (state, backup) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    extend(state.path(), 10);
    copy_tree(&state.path().join("store"), backup.path());
    extend(state.path(), 5);
    fs::remove_dir_all(state.path().join("store")).unwrap();
    copy_tree(backup.path(), &state.path().join("store"));

    for _ in 0..2 {
        let opened = open(state.path());
        assert_eq!((opened.next_id, records(&opened.store)), (16, expected(10)));
        assert!(opened.damage.unwrap().message.contains("the last 5 of its 15 commits are lost"));
    }
    open(state.path()).store.commit(&[], 16).unwrap();
    assert_eq!(open(state.path()).damage, None);
}

#[test]
fn a_deleted_store_keeps_its_next_id_and_few_damaged_ones_are_kept() {
    let state = tempfile::tempdir().unwrap();
    extend(state.path(), 3);
    for _ in 0..5 {
        fs::remove_dir_all(state.path().join("store")).unwrap();
        let opened = open(state.path());
        assert_eq!((opened.fresh, opened.next_id), (false, 4));
        assert!(opened.damage.unwrap().message.contains("All of its records are lost"));
    }
    let names = fs::read_dir(state.path()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    assert_eq!(names.filter(|name| name.starts_with("store.damaged-")).count(), 3);
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let state = tempfile::tempdir().unwrap();
    extend(state.path(), 3);
    let mut counter = [&2_u32.to_le_bytes()[..], b"whatever comes next"].concat();
    counter.extend(xxhash_rust::xxh3::xxh3_64(&counter).to_le_bytes());
    fs::write(state.path().join("store.commits"), counter).unwrap();
    let before = files_in(state.path());
    assert!(matches!(try_open(state.path()), Err(StoreError::Newer(2))));
    assert_eq!(files_in(state.path()), before);
}

#[test]
fn a_commit_succeeds_again_once_an_injected_fault_is_lifted() {
    let state = tempfile::tempdir().unwrap();
    extend(state.path(), 20);
    let store = open(state.path()).store;
    store.inject(true, Duration::ZERO);
    assert!(matches!(store.commit(&changes(21), 22), Err(StoreError::Injected)));
    assert_eq!(records(&store), expected(20));
    store.inject(false, Duration::ZERO);
    store.commit(&changes(21), 22).unwrap();
    assert_eq!(records(&store), expected(21));
}

#[test]
fn sigkill_at_any_point_loses_no_commit_and_is_not_damage() {
    if let Some(state) = std::env::var_os(CHILD) {
        println!("\nat 0");
        let Opened { store, next_id, damage, .. } = open(state.as_ref());
        assert_eq!(damage, None);
        for commit in next_id..next_id + 1_000 {
            store.commit(&changes(commit), commit + 1).unwrap();
            println!("at {commit}");
        }
        return;
    }
    let mut random = Rng::with_seed(7);
    for _ in 0..8 {
        let (state, mut acknowledged) = (tempfile::tempdir().unwrap(), 0);
        for _ in 0..6 {
            let mut command = child(&[], "store::sigkill_at_any_point_loses_no_commit_and_is_not_damage", state.path());
            let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
            let lines = BufReader::new(process.stdout.take().unwrap()).lines();
            let mut commits = lines.filter_map(|line| line.unwrap().strip_prefix("at ")?.parse::<u64>().ok());
            // Half of the kills fall while it opens.
            let seen = commits.nth(if random.bool() { 0 } else { random.usize(1..30) }).expect("the child failed");
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
            process.kill().unwrap();
            process.wait().unwrap();
            acknowledged = commits.fold(acknowledged.max(seen), u64::max);
        }
        let Opened { store, next_id, damage, .. } = open(state.path());
        assert_eq!(damage, None);
        assert!(next_id > acknowledged && records(&store) == expected(next_id - 1));
    }
}

#[test]
fn a_full_disk_refuses_commits_but_not_reads_or_a_restart() {
    let Some(state) = std::env::var_os(CHILD).map(PathBuf::from) else {
        let state = tempfile::tempdir().unwrap();
        let mount = format!(r#"mount -t tmpfs -o size=16m tmpfs "${CHILD}" && exec "$@""#);
        let launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", &mount, "sh"];
        if !Command::new("env").args(launcher).arg("true").env(CHILD, state.path()).status().unwrap().success() {
            return skip("this machine can't mount a small disk in a namespace");
        }
        let output = child(&launcher, "store::a_full_disk_refuses_commits_but_not_reads_or_a_restart", state.path())
            .output()
            .unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    };
    let filler = state.join("filler");
    let fill = || assert!(fs::write(&filler, vec![0; 16 << 20]).is_err());
    extend(&state, 50);
    fill();
    let Opened { store, damage, .. } = open(&state);
    assert_eq!(damage, None);
    fill();
    assert!(matches!(store.commit(&changes(51), 52), Err(StoreError::Full)));
    assert_eq!(records(&store), expected(50));

    // The disk also fills in the middle of commits, where sled itself meets the error.
    for commit in 51..150 {
        fs::remove_file(&filler).unwrap();
        let filling = std::thread::scope(|scope| {
            let filling = scope.spawn(|| {
                File::create(&filler)
                    .map(|file| (0..).take_while(|&part| file.write_at(&[0; 1 << 16], part << 16).is_ok()).count())
            });
            while !filling.is_finished() && store.commit(&changes(commit), commit + 1).is_ok() {}
            filling.join().unwrap()
        });
        assert!(filling.unwrap() > 0);
        File::create(&filler).unwrap();
        store.commit(&changes(commit), commit + 1).unwrap();
    }
    drop(store);
    let opened = open(&state);
    assert_eq!(opened.damage, None);
    assert!(records(&opened.store) == expected(149));
}
