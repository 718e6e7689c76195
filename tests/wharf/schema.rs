//! The OpenAPI document says what the daemon serves.

use std::{env, fs};

use serde_json::Value;

use crate::support::Daemon;

const CHECKED_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json");

#[test]
fn the_checked_in_schema_is_the_one_served() {
    let served = Daemon::start().http("GET /openapi.json", "").is(200).text();
    if env::var_os("REWRITE_SCHEMA").is_some() {
        fs::write(CHECKED_IN, &served).unwrap();
    }
    assert!(
        fs::read_to_string(CHECKED_IN).unwrap() == served,
        "docs/openapi.json is out of date. Rewrite it with: REWRITE_SCHEMA=1 cargo test --test wharf schema::"
    );
}

#[test]
fn each_path_takes_the_methods_in_the_schema_and_all_but_two_need_a_token() {
    let daemon = Daemon::builder().tcp().start();
    let schema = daemon.http("GET /openapi.json", "").json();
    let mut open = Vec::new();
    for (path, calls) in schema["paths"].as_object().unwrap() {
        for method in ["GET", "POST", "PUT", "PATCH", "DELETE"] {
            let request = format!("{method} {}", path.replace("{id}", "1").replace("{name}", "main"));
            let status = daemon.http_tcp(&request, &[], "").status;
            match calls.get(method.to_lowercase()) {
                None => assert_eq!(status, 405, "{request}"),
                Some(call) if call.get("security").is_none() => assert_eq!(status, 401, "{request}"),
                Some(_) => open.push((request, status)),
            }
        }
    }
    assert_eq!(open, [("GET /healthz".into(), 200), ("POST /v1/sessions".into(), 400)]);
}

#[test]
fn every_reference_in_the_schema_resolves() {
    let text = Daemon::start().http("GET /openapi.json", "").text();
    let schema: Value = serde_json::from_str(&text).unwrap();
    let targets: Vec<_> = text.split("\"$ref\": \"#").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert!(!targets.is_empty());
    targets.iter().for_each(|target| assert!(schema.pointer(target).is_some(), "{target}"));
}
