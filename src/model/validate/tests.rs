use serde_json::{Value, json};

use super::*;
use crate::model::{AllocationRequest, ApplicationRequest, limits};

fn lone(request: Value) -> Checked {
    allocation(&serde_json::from_value(request).unwrap())
}

fn job(allocations: Value) -> Checked {
    application(&serde_json::from_value(json!({ "allocations": allocations })).unwrap())
}

#[track_caller]
fn assert_refused(checked: Checked, path: &str, words: &str) {
    let invalid = checked.expect_err(path);
    assert_eq!(invalid.path.to_string(), path, "{invalid}");
    assert!(invalid.message.contains(words), "{invalid}");
}

#[test]
fn a_bad_container_setting_is_named_by_its_path() {
    let cases = [
        (json!({"command": ["a", "b\0"]}), "command[1]", "NUL"),
        (json!({"command": [""]}), "command", "empty"),
        (json!({"cwd": "here"}), "cwd", "absolute"),
        (json!({"env": {"A=secret": ""}}), "env.A", "`=`"),
        (json!({"lease": "0s"}), "lease", "zero"),
        (json!({"rlimits": {"nofile": [null, 5]}}), "rlimits.nofile", "soft"),
        (json!({"readiness": {}}), "readiness", "exactly one"),
        (json!({"liveness": {"tcp": 1, "command": ["true"]}}), "liveness", "exactly one"),
        (json!({"readiness": {"http": "http://127.0.0.1@example.invalid/"}}), "readiness.http", "loopback"),
        (json!({"restart": "always", "attach": "1"}), "restart", "attached"),
        (json!({"restart_on": [3]}), "restart_on", "on-failure"),
        (json!({"command": [], "restart": "always"}), "restart", "needs a process"),
        (json!({"files": [{"source": "a"}]}), "files[0].source", "absolute"),
        (json!({"files": [{"source": "ftp://host/a"}]}), "files[0].source", "ftp"),
        (json!({"files": [{"source": "http://host/"}]}), "files[0].name", "needed"),
        (json!({"files": [{"source": "/a", "name": "b/../../c"}]}), "files[0].name", "leads out"),
        (json!({"files": [{"source": "/a", "sha256": "abc"}]}), "files[0].sha256", "64"),
        (json!({"files": [{"source": "/a"}, {"source": "/b/a/"}]}), "files[1].name", "two files"),
        (json!({"files": [{"source": "/a"}, {"source": "/b", "name": "./a/b"}]}), "files[1].name", "inside"),
        (json!({"after": ["nobody"]}), "after[0]", "not a name in this job"),
    ];
    for (mut container, key, words) in cases {
        container.as_object_mut().unwrap().entry("command").or_insert(json!(["true"]));
        let checked = job(json!([{}, {"containers": [container]}]));
        assert_refused(checked, &format!("allocations[1].containers[0].{key}"), words);
    }
}

#[test]
fn arrays_and_sizes_are_checked() {
    assert_refused(lone(json!({"array": "1-2"})), "array", "application");
    assert_refused(job(json!([{"array": "1-2", "items": ["a"]}])), "allocations[0].items", "together");
    assert_refused(job(json!([{"items": []}])), "allocations[0].items", "empty");
    assert_refused(lone(json!({"reusable": true, "resources": {"memory": "4K"}})), "resources.memory", "too little");
    assert_eq!(lone(json!({"resources": {"memory": "4K"}, "containers": [{}]})), Ok(()));
    let refusal = Refusal::from(lone(json!({"tags": vec!["a"; limits::TAGS + 1]})).unwrap_err());
    assert_eq!(refusal.code, Code::TooLarge);
}

#[test]
fn an_allocation_of_a_job_needs_something_to_end_it() {
    assert_refused(job(json!([{"reusable": true}, {}])), "allocations[1].containers", "for ever");
    assert_eq!(lone(json!({})), Ok(()));
}

#[test]
fn shared_files_are_limited_by_their_copies() {
    let files: Vec<_> = (0..limits::FILES).map(|index| json!({"source": format!("/{index}")})).collect();
    let check = |members| {
        let request = json!({"files": files, "allocations": vec![json!({"reusable": true}); members]});
        application(&serde_json::from_value(request).unwrap())
    };
    let most = limits::SHARED_FILES / limits::FILES;
    assert_eq!(check(most), Ok(()));
    assert_refused(check(most + 1), "files", "too many");
}

#[test]
fn names_are_unique_and_generated_ones_give_way() {
    assert_refused(lone(json!({"containers": [{}, {"name": "main"}]})), "containers[1].name", "first has no name");
    assert_refused(job(json!([{"name": "a"}, {"name": "a"}])), "allocations[1].name", "two allocations");
    let request: AllocationRequest = decode(br#"{"containers": [{}, {}, {"name": "c1"}, {}]}"#).unwrap();
    let names = container_names(&request.containers);
    assert_eq!(names.iter().map(|name| name.as_str()).collect::<Vec<_>>(), ["main", "c2", "c1", "c3"]);
}

#[test]
fn a_cycle_is_named() {
    let pair = json!([{"name": "a", "after": ["b"]}, {"name": "b", "after": ["7", "a:ended"]}]);
    assert_refused(job(pair), "allocations[0].after[0]", ": a -> b -> a");
    assert_refused(job(json!([{"name": "7", "after": ["7"]}])), "allocations[0].after[0]", ": 7 -> 7");
    let through = json!([{"name": "a", "after": ["b"]}, {"name": "b", "containers": [{"after": ["a"]}]}]);
    assert_refused(job(through), "allocations[0].after[0]", ": a -> b -> b/main -> a");
    let siblings = json!({"containers": [{"after": ["side"]}, {"name": "side", "after": ["main:ready"]}]});
    assert_refused(lone(siblings), "containers[0].after[0]", ": main -> side -> main");
}

#[test]
fn allocations_may_wait_for_parts_of_each_other() {
    let a = json!({"name": "a", "containers": [{"name": "a"}, {"after": ["a", "b/main", "42/main", "app-7"]}]});
    assert_eq!(job(json!([a, {"name": "b", "after": ["a/a:ready"], "containers": [{}]}])), Ok(()));
}

#[test]
fn the_longest_chain_and_cycle_fit_on_the_stack() {
    let count = limits::JOB_ALLOCATIONS;
    let link = |index: usize| json!({"name": format!("a{index}"), "reusable": true, "after": [format!("a{}", (index + 1) % count)]});
    let mut chain: Vec<Value> = (0..count).map(link).collect();
    assert_refused(job(json!(chain)), "allocations[0].after[0]", "a20 -> ... -> a0");
    chain[count - 1]["after"] = json!([]);
    assert_eq!(job(json!(chain)), Ok(()));
}

#[test]
fn bodies_are_read_as_people_save_them() {
    for body in ["", " \r\n", "\u{feff}{}\r\n"] {
        assert_eq!(decode(body.as_bytes()), Ok(ApplicationRequest::default()));
    }
}

#[test]
fn an_unreadable_body_names_the_key_and_no_secret() {
    let cases = [
        (r#"{"containers": [{"comand": []}]}"#, "containers[0].comand: unknown field"),
        (r#"{"resources": {"memory": 5}}"#, "resources.memory: "),
        (r#"{"containers": [{"env": {"PIN": 31337}}]}"#, "containers[0].env.PIN: must be"),
        (r#"{"containers": [{"env": "PIN=31337"}]}"#, "containers[0].env: must be"),
        (r#"{"env": {"PIN": "31337"}}"#, "env: unknown field"),
        ("[]", "the body must be a JSON object"),
        ("{} {}", "the body is not valid JSON"),
    ];
    for (body, start) in cases {
        let message = decode::<AllocationRequest>(body.as_bytes()).unwrap_err().message;
        assert!(message.starts_with(start) && !message.contains("31337"), "{message}");
    }
}
