//! What files cost: a cached one at launch, and an archive to unpack.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use wharfd::{
    client::Method,
    model::{Allocation, Until},
};

use crate::support::{Daemon, Outcome, millis, percentile, report};

const LAUNCHES: usize = 300;
const UNPACKINGS: usize = 5;

/// Milliseconds from the request until `/bin/true` has finished in a private directory with these files.
fn launch(daemon: &Daemon, files: &Value) -> Outcome<f64> {
    let body = json!({"files": files, "containers": [{"command": ["/bin/true"]}]});
    let call = daemon.client.call(Method::POST, "/v1/allocations").json(&body);
    let began = Instant::now();
    let allocation: Allocation = call.wait(Until::Finished, Duration::from_secs(600)).fetch()?;
    match allocation.outcome {
        Some(outcome) if outcome.succeeded() => Ok(millis(began.elapsed())),
        outcome => Err(format!("a launch failed: {outcome:?}").into()),
    }
}

/// Text that compresses about as well as programs do.
fn filler(random: &mut fastrand::Rng, bytes: usize) -> Vec<u8> {
    let words: Vec<[u8; 8]> = (0..(bytes / 32).clamp(1, 4_096)).map(|_| random.u64(..).to_le_bytes()).collect();
    (0..bytes / 8).flat_map(|_| words[random.usize(..words.len())]).collect()
}

/// Answers one request with `body`, and no more: a file with a checksum is never asked for again.
fn serve_once(body: Vec<u8>) -> Outcome<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}/file", listener.local_addr()?);
    thread::spawn(move || {
        let (mut stream, _) = listener.accept()?;
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len())?;
        stream.write_all(&body)
    });
    Ok(url)
}

fn tree(path: &Path, files: usize, bytes: usize) -> Outcome {
    let mut random = fastrand::Rng::with_seed(1);
    for index in 0..files {
        let directory = path.join(format!("d{}", index / 50));
        fs::create_dir_all(&directory)?;
        fs::write(directory.join(format!("f{index}")), filler(&mut random, bytes))?;
    }
    Ok(())
}

fn run(command: &mut Command) -> Outcome {
    if command.status()?.success() { Ok(()) } else { Err(format!("{command:?} failed").into()) }
}

pub fn cached_file() -> Outcome {
    let (daemon, scratch) = (Daemon::start(&[])?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
    let path = |name: &str| scratch.path().join(name);
    let large = filler(&mut fastrand::Rng::with_seed(1), 64 << 20);
    fs::write(path("small"), &large[..4 << 10])?;
    fs::write(path("large"), &large)?;
    tree(&path("tree"), 100, 64 << 10)?;
    run(Command::new("tar").arg("-czf").arg(path("tree.tgz")).arg("-C").arg(path("tree")).arg("."))?;
    let checksum = hex::encode(Sha256::digest(&large));
    let cases = [
        ("no file", json!([])),
        ("a local file of 4 KiB", json!([{"source": path("small")}])),
        ("a local file of 64 MiB", json!([{"source": path("large")}])),
        ("a URL of 64 MiB, with its checksum", json!([{"source": serve_once(large)?, "sha256": checksum}])),
        ("an archive of 100 files", json!([{"source": path("tree.tgz"), "archive": true}])),
    ];
    // In turns, so that a drift in the machine's speed falls on all alike.
    let mut samples = vec![Vec::new(); cases.len()];
    for _ in 0..LAUNCHES {
        for ((_, files), times) in cases.iter().zip(&mut samples) {
            times.push(launch(&daemon, files)?);
        }
    }
    let bare = percentile(&samples[0], 50);
    for ((name, _), times) in cases.iter().zip(&samples) {
        let median = percentile(times, 50);
        report(format!("launch with {name}, p50"), format!("{median:.2} ms ({:+.2})", median - bare));
    }
    Ok(())
}

pub fn unpacking() -> Outcome {
    let (daemon, scratch) = (Daemon::start(&[])?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
    let path = |name: &str| scratch.path().join(name);
    for (shape, files, bytes) in [("5,000 files of 8 KiB", 5_000, 8 << 10), ("8 files of 16 MiB", 8, 16 << 20)] {
        tree(&path(shape), files, bytes)?;
        for format in ["tar", "tar.gz", "tar.zst"] {
            let archive = path(&format!("{files}.{format}"));
            run(Command::new("tar").arg("-caf").arg(&archive).arg("-C").arg(path(shape)).arg("."))?;
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            for round in 0..UNPACKINGS {
                // A source of another name is another source, so that nothing comes from the cache.
                let (source, out) =
                    (path(&format!("{files}.{format}.{round}")), tempfile::tempdir_in(&scratch)?.keep());
                fs::hard_link(&archive, &source)?;
                // No side pays for writing back the other's files, and a source this old is not deleted after use.
                run(Command::new("sync").arg("-f").arg(&archive))?;
                thread::sleep(Duration::from_millis(50));
                ours.push(launch(&daemon, &json!([{"source": source, "archive": true}]))?);
                run(Command::new("sync").arg("-f").arg(&archive))?;
                let began = Instant::now();
                run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(out))?;
                theirs.push(millis(began.elapsed()));
            }
            let (ours, theirs) = (percentile(&ours, 50), percentile(&theirs, 50));
            let figure = format!("{ours:.0} ms, tar {theirs:.0} ms ({:.2} times as fast)", theirs / ours);
            report(format!("{format} of {shape}, whole launch"), figure);
        }
    }
    Ok(())
}
