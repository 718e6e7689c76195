use std::{
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::symlink,
};

use base64::{Engine, prelude::BASE64_STANDARD};

use super::*;
use crate::yarn::tokens::Algorithm;

const SECRET: &str = "the job's secret";

fn sign(secret: &str, text: &str) -> String {
    BASE64_STANDARD.encode(Algorithm::Sha1.sign(secret.as_bytes(), text.as_bytes()))
}

/// A job with the outputs of maps `a` and `b`, one on each disk.
fn job() -> (Bench, Places) {
    let bench = Bench::new(&[]);
    let mut value = Vec::new();
    ["id", SECRET, "kind", "service"].iter().for_each(|part| writable::put_text(&mut value, part.as_bytes()));
    let service_data = vec![BytesEntry { key: "mapreduce_shuffle".into(), value }];
    // As with MapReduce's master, the first launch brings no secret.
    bench.launch(&LaunchContext::default(), None);
    let places = bench.launch(&LaunchContext { service_data, ..Default::default() }, None);
    for (disk, map) in places.application_dirs.iter().zip(["a", "b"]) {
        let mut index: Vec<u8> = [0_u64, 9, 2, 2, 9, 3].iter().flat_map(|number| number.to_be_bytes()).collect();
        index.extend(u64::from(crc32fast::hash(&index)).to_be_bytes());
        bench.write(disk.join("output").join(map).join("file.out.index"), index);
        bench.write(disk.join("output").join(map).join("file.out"), format!("00{}", map.to_uppercase().repeat(3)));
    }
    (bench, places)
}

fn port(bench: &Bench) -> u16 {
    u16::from_be_bytes(*bench.data.services_meta_data()[0].value.last_chunk().unwrap())
}

/// Gives the hash that was sent, and the reply.
fn fetch(bench: &Bench, secret: &str, query: &str) -> (String, String) {
    let target = format!("/mapOutput?job=job_1700000000000_0012&{query}");
    let hash = sign(secret, &format!("{}{target}", port(bench)));
    let mut socket = TcpStream::connect(("127.0.0.1", port(bench))).unwrap();
    write!(socket, "GET {target} HTTP/1.1\r\nname: mapreduce\r\nversion: 1.0.0\r\nUrlHash: {hash}\r\n\r\n").unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    (hash, reply)
}

#[test]
fn a_reducer_gets_its_partition_of_each_map_though_another_caller_is_silent() {
    let (bench, _) = job();
    let _silent = TcpStream::connect(("127.0.0.1", port(&bench))).unwrap();
    let (hash, reply) = fetch(&bench, SECRET, "reduce=1&map=a,b");
    assert!(reply.contains(&format!("ReplyHash: {}\r\nContent-Length: 16\r\n", sign(SECRET, &hash))), "{reply}");
    assert!(reply.ends_with("\r\n\r\n\x01a\x03\x09\x01AAA\x01b\x03\x09\x01BBB"), "{reply:?}");
}

#[test]
fn only_the_holder_of_a_live_jobs_secret_is_served() {
    let (bench, _) = job();
    assert!(fetch(&bench, "a guess", "reduce=1&map=a").1.starts_with("HTTP/1.1 401"));
    assert!(fetch(&bench, SECRET, "reduce=1&map=../output/a").1.starts_with("HTTP/1.1 400"));
    bench.call(|data| data.application_ended(container().application()));
    assert!(fetch(&bench, SECRET, "reduce=1&map=a").1.starts_with("HTTP/1.1 401"));
}

#[test]
fn damaged_output_and_links_are_errors_and_not_data() {
    let (bench, places) = job();
    let refusal =
        |query| Some(fetch(&bench, SECRET, query).1).filter(|reply| reply.starts_with("HTTP/1.1 500")).unwrap();
    let output = places.application_dirs[0].join("output/a");
    assert!(refusal("reduce=2&map=a").ends_with("no such partition"));
    bench.write(output.join("file.out"), "00A");
    assert!(refusal("reduce=1&map=b,a").ends_with("shorter than its index says"));
    bench.write(output.join("file.out.index"), [1; 56]);
    assert!(refusal("reduce=1&map=a").ends_with("its index is damaged"));

    let data = places.application_dirs[1].join("output/b/file.out");
    fs::remove_file(&data).unwrap();
    symlink(bench.outsider(), data).unwrap();
    assert!(refusal("reduce=1&map=b").contains("is a link"));
}
