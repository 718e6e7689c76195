//! The MapReduce shuffle service: reducers fetch their partition of each map's output.
//!
//! It answers on the socket itself, and not through actix-web, so that the kernel can send the files.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::TcpStream,
    sync::Arc,
    time::Duration,
};

use actix_web::http::StatusCode;
use base64::{Engine, prelude::BASE64_STANDARD};
use nix::{
    errno::Errno,
    sys::{
        sendfile::sendfile,
        socket::{setsockopt, sockopt},
    },
};
use subtle::ConstantTimeEq;
use tokio::{io::AsyncReadExt, net::TcpListener, sync::Semaphore, time};

use super::{Application, Shared, blocking, settings::SHUFFLE_SERVICE, writable};
use crate::{
    logs::Directory,
    platform::rights::as_user,
    yarn::{proto::BytesEntry, tokens::Algorithm},
};

/// Both sides send these.
const PROTOCOL: [(&str, &str); 2] = [("name", "mapreduce"), ("version", "1.0.0")];
const MOST_HEAD_BYTES: usize = 64 << 10;
const MOST_HEADERS: usize = 32;
/// Callers that have not yet sent their request. Further ones wait in the kernel's queue.
const MOST_UNHEARD: usize = 512;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// As long as a reducer waits for us.
const STALL_TIMEOUT: Duration = Duration::from_secs(180);
const DATA: &str = "file.out";
const INDEX: &str = "file.out.index";
const INDEX_ENTRY_BYTES: usize = 24;
/// Enough for a million reducers.
const MOST_INDEX_BYTES: u64 = 32 << 20;

pub fn metadata(port: u16) -> BytesEntry {
    BytesEntry { key: SHUFFLE_SERVICE.into(), value: i32::from(port).to_be_bytes().into() }
}

pub fn serve(shared: Arc<Shared>) -> io::Result<()> {
    let Some((listener, settings)) = shared.shuffle.as_ref().zip(shared.settings.shuffle.as_ref()) else {
        return Ok(());
    };
    let listener = TcpListener::from_std(listener.try_clone()?)?;
    let (port, algorithm) = (listener.local_addr()?.port(), settings.algorithm);
    let service = Arc::new(Service { transfers: Semaphore::new(settings.transfers), shared, port, algorithm });
    tokio::spawn(async move {
        let unheard = Arc::new(Semaphore::new(MOST_UNHEARD));
        while let Ok(place) = Arc::clone(&unheard).acquire_owned().await {
            let Ok((mut socket, _)) = listener.accept().await else {
                // Most likely there is no descriptor to spare.
                time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let service = Arc::clone(&service);
            tokio::spawn(async move {
                let head = time::timeout(HEAD_TIMEOUT, read_head(&mut socket)).await??;
                drop(place);
                service.answer(socket.into_std()?, &head).await
            });
        }
    });
    Ok(())
}

/// Reads up to the blank line, or to the limit.
async fn read_head(socket: &mut tokio::net::TcpStream) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(2_048);
    while !head.ends_with(b"\r\n\r\n") && head.len() < MOST_HEAD_BYTES && socket.read_buf(&mut head).await? > 0 {}
    Ok(head)
}

struct Service {
    shared: Arc<Shared>,
    port: u16,
    algorithm: Algorithm,
    transfers: Semaphore,
}

/// A request whose sender knows the job's secret.
struct Fetch {
    application: Arc<Application>,
    maps: Vec<String>,
    reduce: u32,
    /// Shows the reducer that this node knows the secret too.
    proof: String,
}

struct Refusal(StatusCode, String);

struct Partition<'a> {
    map: &'a str,
    header: Vec<u8>,
    offset: u64,
    length: u64,
}

impl Service {
    async fn answer(&self, socket: TcpStream, head: &[u8]) -> io::Result<()> {
        let busy = |_| Refusal(StatusCode::TOO_MANY_REQUESTS, "too many transfers are under way".into());
        match self.check(head).and_then(|fetch| Ok((fetch, self.transfers.try_acquire().map_err(busy)?))) {
            // A refusal fits the socket's buffer, so this does not block.
            Err(refusal) => refuse(&socket, &refusal),
            Ok((fetch, _turn)) => {
                let shared = Arc::clone(&self.shared);
                blocking(move || as_user(&shared.dirs.run_as, || fetch.send(&shared, &socket))).await
            }
        }
    }

    fn check(&self, head: &[u8]) -> Result<Fetch, Refusal> {
        let bad = |why: &str| Refusal(StatusCode::BAD_REQUEST, why.into());
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        if !request.parse(head).is_ok_and(|status| status.is_complete()) {
            return Err(bad("this is not a whole HTTP request of at most 64 KiB"));
        }
        if request.method != Some("GET") {
            return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "only GET is served".into()));
        }
        let header = |name: &str| Some(request.headers.iter().find(|each| each.name.eq_ignore_ascii_case(name))?.value);
        if PROTOCOL.iter().any(|(name, value)| header(name) != Some(value.as_bytes())) {
            return Err(bad("the headers `name: mapreduce` and `version: 1.0.0` are needed"));
        }

        let target = request.path.unwrap_or_default();
        let query = url::form_urlencoded::parse(target.split_once('?').unwrap_or_default().1.as_bytes());
        let values = |name: &'static str| query.filter(move |(key, _)| key == name).map(|(_, value)| value);
        let job = values("job").next().and_then(|job| job.replacen("job_", "application_", 1).parse().ok());
        let reduce = values("reduce").next().and_then(|reduce| reduce.parse().ok());
        let maps: Vec<_> =
            values("map").flat_map(|maps| maps.split(',').map(String::from).collect::<Vec<_>>()).collect();
        let is_name = |map: &String| !map.is_empty() && !map.contains(['/', '.']);
        let (Some(job), Some(reduce), true) = (job, reduce, !maps.is_empty() && maps.iter().all(is_name)) else {
            return Err(bad("the query needs a job id, a reduce number and map attempt ids"));
        };

        let unknown = || Refusal(StatusCode::UNAUTHORIZED, "the job is unknown here, or the UrlHash is wrong".into());
        let application = self.shared.registry.lock().application(job).ok_or_else(unknown)?;
        let secret = application.shuffle_secret.as_deref().ok_or_else(unknown)?;
        let sign = |text: &str| BASE64_STANDARD.encode(self.algorithm.sign(secret, text.as_bytes()));
        let hash = sign(&format!("{}{target}", self.port));
        if !bool::from(hash.as_bytes().ct_eq(header("UrlHash").unwrap_or_default())) {
            return Err(unknown());
        }
        Ok(Fetch { proof: sign(&hash), application, maps, reduce })
    }
}

impl Fetch {
    fn send(&self, shared: &Shared, mut socket: &TcpStream) -> io::Result<()> {
        socket.set_nonblocking(false)?;
        socket.set_write_timeout(Some(STALL_TIMEOUT))?;
        // Headers leave with the data that follows them, and closing sends the rest.
        setsockopt(socket, sockopt::TcpCork, &true)?;
        let disks = shared.dirs.map_outputs(&self.application.user, self.application.id);
        let find =
            |map: &str| disks.iter().find_map(|disk| disk.child(map).ok()).ok_or(io::Error::from(ErrorKind::NotFound));
        let mut partitions = Vec::new();
        for map in &self.maps {
            match find(map).and_then(|output| self.locate(map, &output)) {
                Ok(partition) => partitions.push(partition),
                Err(error) => {
                    tracing::warn!(application = %self.application.id, map, %error, "can't serve a map's output");
                    let why = format!("can't read the output of {map}: {error}");
                    return refuse(socket, &Refusal(StatusCode::INTERNAL_SERVER_ERROR, why));
                }
            }
        }
        let length =
            partitions.iter().fold(0, |sum: u64, each| sum.saturating_add(each.header.len() as u64 + each.length));
        socket.write_all(head(StatusCode::OK, length, &format!("ReplyHash: {}", self.proof)).as_bytes())?;
        for Partition { map, header, offset, length } in partitions {
            socket.write_all(&header)?;
            let (data, mut position, end) = (find(map)?.open(DATA)?, offset as i64, (offset + length) as i64);
            while position < end {
                let count = (end - position) as usize;
                match sendfile(socket, &data, Some(&mut position), count) {
                    Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                    Ok(_) | Err(Errno::EINTR) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
        }
        Ok(())
    }

    /// An index has three numbers per partition, and ends with their checksum.
    fn locate<'a>(&self, map: &'a str, output: &Directory) -> io::Result<Partition<'a>> {
        let mut bytes = Vec::new();
        output.open(INDEX)?.take(MOST_INDEX_BYTES).read_to_end(&mut bytes)?;
        let sound =
            |(entries, sum): &(&[u8], &[u8; 8])| u64::from(crc32fast::hash(entries)) == u64::from_be_bytes(**sum);
        let (entries, _) =
            bytes.split_last_chunk().filter(sound).ok_or_else(|| io::Error::other("its index is damaged"))?;
        let entry = entries.as_chunks::<INDEX_ENTRY_BYTES>().0.get(self.reduce as usize);
        let numbers = entry.ok_or_else(|| io::Error::other("it has no such partition"))?.as_chunks().0;
        let [offset, uncompressed, length] = [0, 1, 2].map(|position| u64::from_be_bytes(numbers[position]));
        if offset.saturating_add(length) > output.stat(DATA)?.st_size.unsigned_abs() {
            return Err(io::Error::other("it is shorter than its index says"));
        }
        let mut header = Vec::new();
        writable::put_text(&mut header, map.as_bytes());
        [length, uncompressed, self.reduce.into()].into_iter().for_each(|each| writable::put_vlong(&mut header, each));
        Ok(Partition { map, header, offset, length })
    }
}

fn head(status: StatusCode, length: u64, header: &str) -> String {
    let protocol: String = PROTOCOL.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("HTTP/1.1 {status}\r\n{protocol}{header}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n")
}

fn refuse(mut socket: &TcpStream, Refusal(status, why): &Refusal) -> io::Result<()> {
    // Reducers take this one's wait to be in milliseconds.
    let header =
        if *status == StatusCode::TOO_MANY_REQUESTS { "Retry-After: 1000" } else { "Content-Type: text/plain" };
    socket.write_all((head(*status, why.len() as u64, header) + why).as_bytes())
}
