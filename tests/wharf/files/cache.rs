//! What the cache keeps, for how long, and that it never serves the wrong bytes.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use futures_util::FutureExt;
use serde_json::json;
use wharfd::{
    files::Ended,
    model::{ContainerId, Name, Settings, Size},
};

use super::{
    archives::{self, PACKAGE},
    rig::{APPLICATION, Rig, block_on, read, sha256},
    server::{Page, Server},
};
use crate::support::until;

/// Rewrites a file as a careful vandal would: the same length, and the old time put back.
fn tamper(path: &Path) {
    let before = fs::metadata(path).unwrap();
    until("the change time moves", || {
        fs::write(path, vec![b'x'; before.len() as usize]).unwrap();
        fs::File::open(path).unwrap().set_modified(before.modified().unwrap()).unwrap();
        fs::metadata(path).unwrap().ctime_nsec() != before.ctime_nsec()
    });
}

#[test]
fn a_url_is_fetched_again_only_when_it_has_changed() {
    let (mut rig, server) = (Rig::new(), Server::start());
    let dated = |body: &str, day: u8| Page {
        body: body.into(),
        headers: vec![("Last-Modified", format!("Wed, {day} Jan 2020 00:00:00 GMT"))],
        ..Page::default()
    };
    // The new page is the older one, as after a rollback on the server.
    for (name, old, new) in
        [("tag", Page::tagged("old"), Page::tagged("new")), ("date", dated("old", 22), dated("new", 15))]
    {
        let files = json!([{"source": server.put(name, old)}]);
        assert_eq!(read(&rig.place(files.clone()), name), "old");
        rig.restart();
        assert_eq!(read(&rig.place(files.clone()), name), "old");
        assert_eq!(server.bodies(name), 1);
        server.put(name, new);
        assert_eq!(read(&rig.place(files), name), "new");
    }
}

#[test]
fn a_url_with_no_sound_validator_is_never_kept() {
    let (rig, server) = (Rig::new(), Server::start());
    let now = "Wed, 15 Jan 2020 00:00:00 GMT".to_owned();
    for headers in [vec![], vec![("Last-Modified", now.clone()), ("Date", now)]] {
        for body in ["old", "new"] {
            let url = server.put("page", Page { body: body.into(), headers: headers.clone(), ..Page::default() });
            assert_eq!(read(&rig.place(json!([{"source": url}])), "page"), body);
        }
        until("the cache is empty", || rig.cached().is_empty());
    }
}

#[test]
fn a_redirect_to_another_file_with_the_same_tag_is_fetched() {
    let (rig, server) = (Rig::new(), Server::start());
    for body in ["v1", "v2"] {
        let onward = server.put(body, Page { body: body.into(), ..Page::tagged("same") });
        let moved = Page { statuses: vec![302; 2], headers: vec![("Location", onward)], ..Page::default() };
        assert_eq!(read(&rig.place(json!([{"source": server.put("latest", moved)}])), "latest"), body);
    }
}

#[test]
fn a_checksum_spares_the_request() {
    let (rig, server) = (Rig::new(), Server::start());
    let url = server.put("page", Page { body: "text".into(), ..Page::default() });
    for checksum in [sha256("text"), sha256("text").to_uppercase()] {
        assert_eq!(read(&rig.place(json!([{"source": url, "sha256": checksum}])), "page"), "text");
    }
    assert_eq!(server.requests(), 1);
}

#[test]
fn an_untouched_copy_is_reused_and_a_changed_one_stays_where_it_is() {
    let (rig, server) = (Rig::new(), Server::start());
    let files = json!([{"source": server.put("package", Page::tagged(archives::tar(PACKAGE))), "archive": true}]);
    let first = rig.place(files.clone());
    let held = fs::File::open(first.directory.join("package/twin")).unwrap();
    rig.give_back(&first, "package");

    let second = rig.place(files.clone());
    let twin = second.directory.join("package/twin");
    assert_eq!(fs::metadata(&twin).unwrap().ino(), held.metadata().unwrap().ino());
    let third = rig.place(files.clone());
    tamper(&twin);
    assert_eq!(read(&third, "package/twin"), "data\n");
    rig.files.end(Ended::Allocation(second.allocation));
    rig.give_back(&third, "package");
    assert_eq!(read(&second, "package/twin"), "xxxxx");
    for _ in 0..2 {
        assert_eq!(read(&rig.place(files.clone()), "package/twin"), "data\n");
    }
}

#[test]
fn what_is_altered_or_deleted_in_the_cache_is_fetched_again() {
    let (rig, server) = (Rig::new(), Server::start());
    let files = json!([{"source": server.put("page", Page::tagged("text")), "sha256": sha256("text")}]);
    rig.give_back(&rig.place(files.clone()), "page");
    let copies: Vec<_> = rig.cached().into_iter().filter(|path| fs::read(path).unwrap() == b"text").collect();
    assert_eq!(copies.len(), 2, "the download and the spare");
    for path in copies.iter().rev() {
        tamper(path);
        assert_eq!(read(&rig.place(files.clone()), "page"), "text");
    }
    wharfd::files::remove_tree(&rig.layout.cache()).unwrap();
    assert_eq!(read(&rig.place(files), "page"), "text");
    assert_eq!(server.bodies("page"), 3);
}

#[test]
fn an_edited_local_source_is_read_again() {
    let rig = Rig::new();
    let inner = rig.write("tree/a/b", "old");
    for (source, name) in [(rig.path("tree"), "it/a/b"), (inner.clone(), "it")] {
        fs::write(&inner, "old").unwrap();
        let files = json!([{"source": source, "name": "it"}]);
        until("a copy is kept", || {
            let kept = rig.cached().len();
            rig.give_back(&rig.place(files.clone()), "it");
            rig.cached().len() > kept
        });
        tamper(&inner);
        assert_eq!(read(&rig.place(files), name), "xxx");
        until("the stale copy is dropped", || rig.cached().is_empty());
    }
}

#[test]
fn each_scope_is_cleaned_when_it_ends() {
    let (rig, server) = (Rig::new(), Server::start());
    let scopes = ["container", "allocation", "application", "user", "node"];
    let files = scopes.map(|scope| json!({"source": server.put(scope, Page::tagged(scope)), "scope": scope}));
    let mut placement = rig.placement(json!(files));
    placement.container = Some(Name::main());
    rig.try_place(&placement).unwrap();
    let holds = |scope: &str| rig.cached().iter().any(|path| fs::read(path).is_ok_and(|read| read == scope.as_bytes()));

    let allocation = placement.allocation;
    let container = Ended::Container(ContainerId { allocation, name: Name::main() });
    for (index, ended) in [container, Ended::Allocation(allocation), Ended::Application(APPLICATION)].iter().enumerate()
    {
        rig.files.end(ended.clone());
        until("its files are gone", || {
            !holds(scopes[index]) && fs::read_dir(&placement.directory).unwrap().count() == 0
        });
        assert!(scopes[index + 1..].iter().all(|scope| holds(scope)), "after {ended:?}");
    }
}

#[test]
fn pins_outlive_a_restart_and_the_cap_until_their_scope_is_gone() {
    let (mut rig, server) = (Rig::with(Settings { cache_size: Size(0), ..Settings::default() }), Server::start());
    let files = json!([{"source": server.put("page", Page::tagged("text")), "scope": "application"}]);
    rig.place(files.clone());
    rig.restart();
    rig.files.retain(|_| true);
    rig.place(files);
    assert_eq!(server.bodies("page"), 1);
    rig.restart();
    rig.files.retain(|scope| *scope != Ended::Application(APPLICATION));
    until("the cache is empty", || rig.cached().is_empty());
}

#[test]
fn the_least_recently_used_goes_when_the_cache_is_full() {
    let (rig, server) = (Rig::with(Settings { cache_size: Size(250 << 10), ..Settings::default() }), Server::start());
    let placed = ["a", "b", "a", "huge", "c", "a", "b"].map(|name| {
        let body = name.repeat(100 << 10);
        (rig.place(json!([{"source": server.put(name, Page::tagged(body.clone()))}])), name, body)
    });
    assert_eq!(["a", "b", "c"].map(|name| server.bodies(name)), [1, 2, 1]);
    assert!(placed.iter().all(|(placement, name, body)| read(placement, name) == *body));
    let bytes = || rig.cached().iter().flat_map(fs::metadata).map(|file| file.len()).sum::<u64>();
    until("it is under its cap", || bytes() <= 250 << 10);
}

#[test]
fn a_download_that_a_crash_cut_short_is_deleted() {
    let mut rig = Rig::new();
    rig.write("state/cache/downloads/half/data", "te");
    rig.write("state/cache/downloads/torn/record.json", "{\"format\":");
    rig.restart();
    until("the cache is empty", || rig.cached().is_empty());
}

#[test]
fn all_who_want_a_url_at_once_share_a_fetch_and_fetches_are_bounded() {
    let (rig, server) = (Rig::with(Settings { parallel_fetches: 1, ..Settings::default() }), Server::start());
    let slow = server.put("slow", Page { held: true, ..Page::tagged("text") });
    let other = server.put("other", Page::tagged("more"));
    let [first, second, third] = [&slow, &slow, &other].map(|url| rig.placement(json!([{"source": url}])));
    let mut waiting = [&first, &second, &third].map(|placement| Box::pin(rig.files.place(placement.clone(), drop)));
    assert!(waiting.iter_mut().all(|future| future.now_or_never().is_none()));
    until("the fetch has begun", || server.bodies("slow") == 1);
    assert_eq!(server.requests(), 1);

    let [began_it, rest @ ..] = waiting;
    drop(began_it);
    server.release("slow");
    rest.into_iter().for_each(|future| block_on(future).unwrap());
    assert_eq!((read(&second, "slow"), server.requests()), ("text".into(), 2));
    assert!(!first.directory.exists());
}
