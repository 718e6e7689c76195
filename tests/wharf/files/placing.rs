//! What reaches a work directory, with whose rights, and what bad sources leave behind.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    sync::Arc,
};

use nix::sys::stat::Mode;
use serde_json::json;
use wharfd::{
    files::{Placement, Verdict, remove_tree},
    model::{Settings, Size, User},
    platform::{directory::Directory, rights::as_user},
};

use super::{
    archives::{self, Entry, PACKAGE},
    rig::{Rig, block_on, files_beneath, read, sha256},
    server::{Page, Server},
};
use crate::support::{is_root, skip};

/// An account that is not root: the test's own if it can't be another.
fn ordinary(rig: &Rig) -> Arc<User> {
    let stranger = User { name: "stranger".into(), uid: 54_321, gid: 54_321, groups: vec![], home: "/".into() };
    if is_root() { Arc::new(stranger) } else { rig.user.clone() }
}

#[test]
fn every_archive_format_is_known_by_its_content() {
    let rig = Rig::new();
    let jar = [b"#!/bin/sh\nexec java -jar $0\n".to_vec(), archives::zip(PACKAGE)].concat();
    let packed = [archives::tar, archives::tar_gz, archives::tar_zst, archives::zip].map(|pack| pack(PACKAGE));
    for bytes in packed.into_iter().chain([jar]) {
        let placed = rig.place(json!([{"source": rig.write("package", bytes), "archive": true, "name": "lib/it"}]));
        assert_eq!(read(&placed, "lib/it/share/deep/data"), "data\n");
        let script = fs::metadata(placed.directory.join("lib/it/share/greet")).unwrap();
        assert_eq!(script.mode() & 0o7777, 0o755);
        assert!(script.mtime() > 0);
    }
}

#[test]
fn an_archive_that_points_outside_writes_nothing() {
    let rig = Rig::new();
    let victim = rig.write("outside/victim", "safe");
    let (outside, victim_path) = (rig.path("outside"), victim.to_str().unwrap());
    let cases: [(&[Entry], &str); 8] = [
        (&[Entry::File("../../../../../../outside/victim", 0o644, b"hit")], "outside the archive"),
        (&[Entry::File(victim_path, 0o644, b"hit")], "outside the archive"),
        (&[Entry::Symlink("a", outside.to_str().unwrap()), Entry::File("a/victim", 0o644, b"hit")], "outside the"),
        (&[Entry::Symlink("a/b", "../../c")], "outside the archive"),
        (&[Entry::Symlink("out", "here/.."), Entry::Symlink("here", ".")], "outside the archive"),
        (&[Entry::Symlink("here", "."), Entry::Symlink("here/out", "..")], "link is in the way"),
        (&[Entry::Symlink("a/up", "../gone"), Entry::HardLink("up", "a/up")], "outside the archive"),
        (&[Entry::HardLink("a", victim_path)], "outside the archive"),
    ];
    for (entries, words) in cases {
        let error = rig.refusal(json!([{"source": rig.write("bad", archives::tar(entries)), "archive": true}]));
        assert!(error.contains(words), "{error}");
    }
    let error = rig.refusal(json!([{"source": rig.write("bad", archives::zip(cases[0].0)), "archive": true}]));
    assert!(error.contains("outside the archive"), "{error}");
    assert_eq!(files_beneath(&outside), std::slice::from_ref(&victim));
    assert_eq!(fs::read(victim).unwrap(), b"safe");
}

#[test]
fn a_bad_source_is_named_with_its_cause_and_leaves_nothing() {
    let (rig, server) = (Rig::with(Settings { max_file_size: Size::mib(1), ..Settings::default() }), Server::start());
    let (good, pipe) = (rig.write("good", "text"), rig.path("pipe"));
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let half = vec![0; 600 << 10];
    let bomb = [Entry::File("a", 0o644, &half), Entry::File("b", 0o644, &half)];
    let mut flipped = archives::tar_gz(PACKAGE);
    *flipped.iter_mut().nth_back(5).unwrap() ^= 1;
    let archive = |name, bytes: &[u8]| json!({"source": server.put(name, Page::tagged(bytes)), "archive": true});
    let cases = [
        (json!({"source": rig.path("absent")}), "No such file"),
        (json!({"source": pipe}), "a pipe"),
        (json!({"source": "/proc/self/environ"}), "/proc"),
        (json!({"source": rig.write("big", half.repeat(2))}), "limit is 1 MiB"),
        (json!({"source": good, "name": "other", "sha256": sha256("")}), "checksum"),
        (json!({"source": server.url("absent")}), "404"),
        (json!({"source": server.put("big", Page::tagged(half.repeat(2)))}), "limit is 1 MiB"),
        (json!({"source": server.put("wrong", Page::tagged("text")), "sha256": sha256("")}), "checksum"),
        (json!({"source": server.put("broken", Page { breaks: 99, ..Page::tagged("text") })}), "broke off"),
        (archive("bomb.tgz", &archives::tar_gz(&bomb)), "limit is 1 MiB"),
        (archive("bomb.zip", &archives::zip(&bomb)), "limit is 1 MiB"),
        (archive("short.tar", &archives::tar(&bomb)[..2_000]), "cut short"),
        (archive("flipped.tgz", &flipped), "not a whole tar"),
        (archive("pipe.tar", &archives::tar(&[Entry::Pipe("pipe")])), "a pipe"),
        (archive("page.zip", b"<html>"), "not a whole zip"),
    ];
    for (file, words) in cases {
        let error = rig.refusal(json!([{"source": good}, file]));
        assert!(error.contains(file["source"].as_str().unwrap()) && error.contains(words), "{error}");
    }
    let error = rig.refusal(json!([{"source": server.url("absent?key=secret").replace("//", "//me:secret@")}]));
    assert!(!error.contains("secret"), "{error}");
}

#[test]
fn a_failing_server_is_tried_again() {
    let (rig, server) = (Rig::new(), Server::start());
    let url = server.put("page", Page { statuses: vec![503], breaks: 1, ..Page::tagged("text") });
    assert_eq!(read(&rig.place(json!([{"source": url}])), "page"), "text");
    assert_eq!(server.requests(), 3);
}

#[test]
fn sources_are_read_and_copies_are_owned_as_the_caller() {
    let (mut rig, server) = (Rig::new(), Server::start());
    rig.user = ordinary(&rig);
    let secret = rig.write("tree/secret", "text");
    fs::set_permissions(&secret, Permissions::from_mode(0o000)).unwrap();
    for source in [&secret, &rig.path("tree")] {
        let error = rig.refusal(json!([{"source": source}]));
        assert!(error.contains("Permission denied") && error.contains("secret"), "{error}");
    }
    fs::set_permissions(&secret, Permissions::from_mode(0o644)).unwrap();
    let files = json!([{"source": rig.path("tree")}, {"source": server.put("page", Page::tagged("text"))}]);
    for _ in 0..2 {
        let placed = rig.place(files.clone());
        for name in ["", "tree", "tree/secret", "page"] {
            assert_eq!(fs::metadata(placed.directory.join(name)).unwrap().uid(), rig.user.uid, "{name}");
        }
        assert_eq!(fs::metadata(&placed.directory).unwrap().mode() & 0o777, 0o700);
        rig.give_back(&placed, "page");
    }
}

#[test]
fn links_that_a_workload_plants_are_not_followed() {
    let rig = Rig::new();
    let (victim, source) = (rig.write("outside/victim", "safe"), rig.write("source", "text"));
    let placed = rig.place(json!([]));
    symlink(rig.path("outside"), placed.directory.join("way")).unwrap();
    symlink(&victim, placed.directory.join("name")).unwrap();
    let named = |names: &[&str]| Placement {
        files: rig.placement(names.iter().map(|name| json!({"source": source, "name": name})).collect()).files,
        ..placed.clone()
    };
    assert!(rig.try_place(&named(&["name", "new", "way/victim"])).unwrap_err().contains("link is in the way"));
    assert!(placed.directory.join("name").is_symlink() && !placed.directory.join("new").exists());
    rig.try_place(&named(&["name"])).unwrap();
    assert_eq!(read(&placed, "name"), "text");
    assert_eq!(fs::read(victim).unwrap(), b"safe");
}

#[test]
fn a_rollback_brings_back_the_old_bytes_though_the_source_was_edited() {
    let mut rig = Rig::new();
    let placed =
        rig.place(json!([{"source": rig.write("config", "old")}, {"source": rig.write("dir/a", "old").parent()}]));
    for (verdict, expected) in [(Verdict::RollBack, "old"), (Verdict::Commit, "new")] {
        rig.write("config", "new");
        rig.write("dir/a", "new");
        // Each step is done twice, as it may be after a crash.
        for _ in 0..2 {
            block_on(rig.files.replace(placed.clone(), drop)).unwrap();
            assert_eq!(read(&placed, "config"), "new");
        }
        rig.restart();
        for _ in 0..2 {
            block_on(rig.files.conclude(placed.clone(), verdict)).unwrap();
            assert_eq!([read(&placed, "config"), read(&placed, "dir/a")], [expected; 2]);
        }
        assert_eq!(fs::read_dir(&placed.directory).unwrap().count(), 2);
    }
}

#[test]
fn a_directory_on_another_mount_is_filled_and_emptied_too() {
    let rig = Rig::new();
    let Ok(elsewhere) = tempfile::tempdir_in("/dev/shm") else { return skip("/dev/shm is not usable") };
    let mut placement = rig.placement(json!([{"source": rig.write("it", archives::tar(PACKAGE)), "archive": true}]));
    placement.directory = elsewhere.path().join("application/container");
    rig.try_place(&placement).unwrap();
    assert_eq!(read(&placement, "it/twin"), "data\n");
    assert_eq!(fs::read_dir(&placement.directory).unwrap().count(), 1);
    rig.give_back(&placement, "it");
}

#[test]
fn a_deep_read_only_tree_is_removed_and_its_links_are_not_followed() {
    let rig = Rig::new();
    let (victim, home) = (rig.write("outside/victim", "safe"), rig.path("home"));
    fs::create_dir(&home).unwrap();
    fs::set_permissions(&home, Permissions::from_mode(0o777)).unwrap();
    as_user(&ordinary(&rig), || {
        let mut current = Directory::open(&home)?;
        for depth in 0..3_000 {
            current.make("deeper".as_ref(), 0o700)?;
            let inner = current.enter("deeper")?;
            inner.symlink("out".as_ref(), &rig.path("outside"))?;
            if depth > 0 {
                current.set_own_mode([0o000, 0o500][depth % 2])?;
            }
            current = inner;
        }
        remove_tree(&home.join("deeper"))?;
        remove_tree(&home.join("deeper"))
    })
    .unwrap();
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
    assert!(victim.exists());
}
