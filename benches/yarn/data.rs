//! Localization from HDFS, and the shuffle service.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    time::Instant,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use wharfd::yarn::tokens::Algorithm;

use crate::{
    Figures,
    cluster::{Cluster, Master, Node},
    median,
};

const SAMPLES: usize = 5;
const SECRET: &str = "secret";

fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
}

/// A tar.gz of 2,000 text files of 16 KiB.
fn archive() -> Vec<u8> {
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (number, bytes) in noise(2_000 * (8 << 10)).chunks(8 << 10).enumerate() {
        let (mut header, text) = (tar::Header::new_gnu(), hex::encode(bytes));
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, format!("{}/{number}", number / 100), text.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

/// Each figure is from start to finish of a `/bin/true` that needs one resource.
pub fn localization(cluster: &Cluster, node: &mut Node) -> Figures {
    let put = |name: &str, bytes: &[u8]| -> Vec<String> {
        (0..SAMPLES).map(|sample| cluster.put(&format!("/sources/{sample}/{name}"), bytes)).collect()
    };
    let (files, archives) = (put("file", &noise(200 << 20)), put("archive.tar.gz", &archive()));
    nix::unistd::sync();
    let time = |master: &mut Master, urls: &[String], resource: Value| {
        let containers = master.grants(node, SAMPLES, 64);
        let run = |(container, url)| {
            let mut call =
                json!({"containers": [container], "commands": ["/bin/true"], "resources": {"link": resource}});
            call["resources"]["link"]["url"] = json!(url);
            master.call("run", call).unwrap().as_f64().unwrap() * 1e3
        };
        median(containers.iter().zip(urls).map(run).collect())
    };
    let (first, second) = (&mut cluster.master(), &mut cluster.master());
    let (public, archive) = (json!({"visibility": "PUBLIC"}), json!({"visibility": "PUBLIC", "type": "ARCHIVE"}));
    vec![
        ("an application's 200 MiB file, first use (ms)", time(first, &files, json!({}))),
        ("a public 200 MiB file, first use (ms)", time(first, &files, public.clone())),
        ("a public archive of 2,000 files, first use (ms)", time(first, &archives, archive.clone())),
        ("that archive again (ms)", time(first, &archives, archive.clone())),
        ("that archive, in another application (ms)", time(second, &archives, archive)),
        ("that public file, in another application (ms)", time(second, &files, public)),
    ]
}

/// One reducer fetches from twenty maps per request, as MapReduce's do.
pub fn shuffle(cluster: &Cluster, node: &mut Node) -> Figures {
    const PARTITIONS: [u64; 2] = [16 << 20, 4 << 10];
    let mut master = cluster.master();
    let containers = master.grants(node, 1, 64);
    let services = json!({"mapreduce_shuffle": SECRET});
    master.call("run", json!({"containers": containers, "commands": ["/bin/true"], "services": services})).unwrap();

    let user = fs::read_dir(node.root.join("local/usercache")).unwrap().next().unwrap().unwrap().path();
    let [large, small] = PARTITIONS;
    let mut index: Vec<u8> =
        [0, large, large, large, small, small].iter().flat_map(|each| each.to_be_bytes()).collect();
    index.extend(u64::from(crc32fast::hash(&index)).to_be_bytes());
    let attempt = master.application.replace("application", "attempt");
    let maps: Vec<String> = (0..20).map(|map| format!("{attempt}_m_{map:06}_0")).collect();
    let output = noise((large + small) as usize);
    for map in &maps {
        let directory = user.join("appcache").join(&master.application).join("output").join(map);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("file.out"), &output).unwrap();
        fs::write(directory.join("file.out.index"), &index).unwrap();
    }
    nix::unistd::sync();

    let mut buffer = vec![0; 1 << 20];
    let job = master.application.replace("application", "job");
    let mut seconds_per_request = |reduce: usize, requests: usize| {
        let target = format!("/mapOutput?job={job}&reduce={reduce}&map={}", maps.join(","));
        let hash = Algorithm::Sha1.sign(SECRET.as_bytes(), format!("{}{target}", node.shuffle_port).as_bytes());
        let hash = BASE64_STANDARD.encode(hash);
        let request = format!("GET {target} HTTP/1.1\r\nname: mapreduce\r\nversion: 1.0.0\r\nUrlHash: {hash}\r\n\r\n");
        let fetch = |_| {
            let began = Instant::now();
            let mut socket = TcpStream::connect((&*node.host, node.shuffle_port)).unwrap();
            socket.write_all(request.as_bytes()).unwrap();
            let received: usize =
                std::iter::from_fn(|| Some(socket.read(&mut buffer).unwrap()).filter(|&n| n > 0)).sum();
            assert!(received as u64 > 20 * PARTITIONS[reduce], "the fetch was refused");
            began.elapsed().as_secs_f64()
        };
        median((0..requests).map(fetch).collect())
    };
    vec![
        ("partitions of 16 MiB (MiB/s)", 20.0 * 16.0 / seconds_per_request(0, 31)),
        ("partitions of 4 KiB (partitions/s)", 20.0 / seconds_per_request(1, 5_001)),
    ]
}
