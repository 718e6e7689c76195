use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use tempfile::TempDir;

use super::{reader::container_path, *};
use crate::model::{
    AllocationId, ApplicationId, ContainerId, LogQuery, Name, Settings, Size,
    Stream::{self, Stderr, Stdout},
    Timestamp,
};

const SMALL_CAP: Size = Size(32 << 10);

struct Node(TempDir);

fn id(number: u64) -> ContainerId {
    ContainerId { allocation: AllocationId(number), name: Name::main() }
}

fn second(number: u64) -> Timestamp {
    Timestamp(number * 1_000_000)
}

impl Node {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn logs(&self) -> PathBuf {
        self.0.path().join("logs")
    }

    fn path(&self, number: u64) -> PathBuf {
        container_path(&self.logs(), &id(number))
    }

    fn roots(&self) -> Roots {
        Roots::at(self.logs())
    }

    fn writer(&self, number: u64, cap: Size, attempt: u32) -> LogWriter {
        LogWriter::new(self.path(number), cap, attempt)
    }

    /// Container 1's standard output as text.
    fn text(&self, query: LogQuery) -> String {
        let mut log = self.roots().open(&id(1), query.attempt).unwrap();
        let (mut offset, mut printer, mut out) = (log.start(Stdout, &query).unwrap(), Printer::new(&query), Vec::new());
        loop {
            let block = log.read(Stdout, offset, 1_000, true).unwrap();
            if block.end() == offset {
                return String::from_utf8(out).unwrap();
            }
            printer.block(&(id(1), Stdout), block.offset - offset, &block, &mut out);
            offset = block.end();
        }
    }
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn drain(merge: &mut Merge) -> Vec<Piece> {
    std::iter::from_fn(|| merge.next_piece().unwrap()).collect()
}

#[test]
fn silence_costs_no_file_and_one_line_costs_one() {
    let node = Node::new();
    let (pipe, input) = std::io::pipe().unwrap();
    drop(input);
    let mut silent = node.writer(1, SMALL_CAP, 1);
    assert_eq!(silent.pump(Stdout, &pipe, second(1)).unwrap(), 0);
    silent.finish();
    assert!(!node.logs().exists());

    let mut writer = node.writer(1, SMALL_CAP, 1);
    writer.write(Stdout, b"hello\n", second(1));
    writer.finish();
    assert_eq!(files(&node.path(1)).iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>(), [b"hello\n"]);
}

#[test]
fn what_is_kept_reads_back_exactly_with_its_times_through_rotations_and_attempts() {
    for seed in 0..20 {
        let (node, mut random) = (Node::new(), Rng::with_seed(seed));
        let mut written: [Vec<(u8, Timestamp)>; 2] = Default::default();
        for attempt in 1..=3 {
            let mut writer = node.writer(1, SMALL_CAP, attempt);
            for step in 0..random.u64(..60) {
                let (stream, time) = (Stream::ALL[random.usize(..2)], second(u64::from(attempt) * 100 + step));
                let bytes: Vec<u8> = (0..1 << random.u32(..14)).map(|_| random.u8(..)).collect();
                writer.write(stream, &bytes, time);
                written[stream as usize].extend(bytes.iter().map(|byte| (*byte, time)));
            }
            writer.finish();
        }
        let mut log = node.roots().open(&id(1), None).unwrap();
        for &stream in Stream::ALL {
            let written = &written[stream as usize];
            assert_eq!(log.end(stream).unwrap(), written.len() as u64, "seed {seed}");
            let kept = log.read(stream, 0, 1 << 20, false).unwrap();
            assert!((written.len().min(16 << 10)..=32 << 10).contains(&kept.bytes.len()), "seed {seed}");
            for _ in 0..20 {
                let (offset, most) = (random.u64(kept.offset..=kept.end()), random.usize(1..6_000));
                let block = log.read(stream, offset, most, true).unwrap();
                let read = block.bytes.iter().enumerate().map(|(place, byte)| (*byte, block.time_at(place).0));
                assert!(read.eq(written[offset as usize..].iter().take(most).copied()), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_pumped_pipe_is_captured_exactly_while_a_follower_reads_it() {
    let node = Node::new();
    let sent: Vec<u8> = (0..500_000_u64).flat_map(u64::to_le_bytes).collect();
    let (pipe, mut input) = std::io::pipe().unwrap();
    let mut writer = node.writer(1, Size::mib(4), 1);
    let mut seen = Vec::new();
    std::thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || std::io::Write::write_all(&mut input, sent).unwrap());
        scope.spawn(move || while writer.pump(Stdout, &pipe, second(1)).unwrap() > 0 {});
        while seen.len() < sent.len() {
            let block =
                node.roots().open(&id(1), None).unwrap().read(Stdout, seen.len() as u64, 100_000, false).unwrap();
            assert_eq!(block.offset, seen.len() as u64);
            seen.extend(block.bytes);
        }
    });
    assert!(seen == sent);
}

#[test]
fn tiny_writes_and_endless_restarts_stay_near_the_cap() {
    let node = Node::new();
    let mut writer = node.writer(1, SMALL_CAP, 1);
    (0..20_000).for_each(|step| writer.write(Stdout, b".", second(step)));
    let bytes: u64 = files(&node.path(1)).iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!(bytes <= SMALL_CAP.0, "{bytes}");
    (2..50).for_each(|attempt| node.writer(1, SMALL_CAP, attempt).write(Stdout, b".", second(30_000)));
    assert_eq!(files(&node.path(1)).len(), 8);
}

#[test]
fn bytes_that_could_not_be_stored_leave_a_marked_gap() {
    let node = Node::new();
    node.writer(1, SMALL_CAP, 1).write(Stdout, b"one", second(1));
    let away = node.0.path().join("away");
    let blocked = |writer: &mut LogWriter| {
        fs::rename(node.path(1), &away).unwrap();
        fs::write(node.path(1), "").unwrap();
        writer.write(Stdout, b"lost\n", second(2));
        fs::remove_file(node.path(1)).unwrap();
        fs::rename(&away, node.path(1)).unwrap();
    };
    let mut writer = node.writer(1, SMALL_CAP, 2);
    blocked(&mut writer);
    writer.write(Stdout, b"two\n", second(3));
    let mut writer = node.writer(1, SMALL_CAP, 3);
    blocked(&mut writer);
    writer.finish();
    let gap = "[wharf: 5 bytes of stdout were dropped]\n";
    assert_eq!(node.text(LogQuery::default()), format!("one\n{gap}two\n{gap}"));
}

#[test]
fn tail_since_attempt_and_timestamps_choose_whole_lines() {
    let node = Node::new();
    let lines = |numbers: std::ops::Range<u64>| numbers.map(|number| format!("{number:099}\n")).collect::<String>();
    for attempt in 1..=2 {
        let mut writer = node.writer(1, SMALL_CAP, attempt);
        for number in u64::from(attempt - 1) * 100..u64::from(attempt) * 100 {
            let line = lines(number..number + 1);
            writer.write(Stdout, &line.as_bytes()[..50], second(number * 2));
            writer.write(Stdout, &line.as_bytes()[50..], second(number * 2 + 1));
        }
    }
    let query = LogQuery::default;
    for tail in [0, 1, 41, 150, 200, 999] {
        assert_eq!(node.text(LogQuery { tail: Some(tail), ..query() }), lines(200_u64.saturating_sub(tail)..200));
    }
    for since in [0, 1, 80, 81, 82, 199, 200, 399, 400] {
        assert_eq!(node.text(LogQuery { since: Some(second(since)), ..query() }), lines(since / 2..200), "{since}");
    }
    assert_eq!(node.text(LogQuery { attempt: Some(2), ..query() }), lines(100..200));
    assert_eq!(node.text(LogQuery { attempt: Some(1), tail: Some(2), ..query() }), lines(98..100));
    node.writer(1, SMALL_CAP, 3).write(Stdout, b"end", second(500));
    assert_eq!(
        node.text(LogQuery { tail: Some(2), timestamps: true, ..query() }),
        format!("1970-01-01T00:06:38.000000Z {}1970-01-01T00:08:20.000000Z end", lines(199..200))
    );
}

#[test]
fn a_merge_gives_every_line_whole_and_in_order_of_time() {
    let (node, mut random) = (Node::new(), Rng::with_seed(3));
    let mut writers: Vec<_> = (0..30).map(|number| node.writer(number, Size::mib(2), 1)).collect();
    let mut expected = Vec::new();
    for step in 0..2_000 {
        let (number, stream) = (random.usize(..30), Stream::ALL[random.usize(..2)]);
        let line = format!("{step} {}\n", "x".repeat(if step % 100 == 0 { 70_000 } else { random.usize(..2_000) }));
        // The rest of the line comes after the next line of some other container has begun.
        writers[number].write(stream, &line.as_bytes()[..1], Timestamp(step * 10_000));
        writers[number].write(stream, &line.as_bytes()[1..], Timestamp(step * 10_000 + 15_000));
        expected.push(format!("{number}/main | {line}"));
    }
    let query = LogQuery { prefix: true, ..LogQuery::default() };
    let (mut printer, mut merge, mut out) = (Printer::new(&query), Merge::new(node.roots(), query), Vec::new());
    (0..31).for_each(|number| merge.add(&id(number), true).unwrap());
    drain(&mut merge).iter().for_each(|piece| printer.piece(piece, &mut out));
    assert!(out == expected.concat().as_bytes());
}

#[test]
fn a_followed_merge_holds_an_unfinished_line_until_it_ends() {
    let node = Node::new();
    let mut writer = node.writer(1, SMALL_CAP, 1);
    let mut merge = Merge::new(node.roots(), LogQuery { follow: true, tail: Some(1), ..LogQuery::default() });
    let mut round = |bytes: &[u8], complete| {
        writer.write(Stderr, bytes, second(1));
        merge.add(&id(1), complete).unwrap();
        drain(&mut merge).into_iter().flat_map(|piece| piece.bytes).collect::<Vec<u8>>()
    };
    assert_eq!(round(b"", false), b"");
    assert_eq!(round(b"a\nb\nc", false), b"a\nb\n");
    assert_eq!(round(b"d", false), b"");
    assert_eq!(round(b"\ne", true), b"cd\ne");
    assert_eq!(round(b"", true), b"");
}

#[tokio::test]
async fn a_bell_rings_for_output_in_a_directory_that_does_not_exist_yet() {
    let node = Node::new();
    let (bell, mut writer) = (Bell::new(&node.roots()), node.writer(1, SMALL_CAP, 1));
    for _ in 0..3 {
        bell.arm(&id(1));
        writer.write(Stdout, b"x", second(1));
        let rung = tokio::time::timeout(Duration::from_secs(60), bell.rung()).await.unwrap();
        assert_eq!(rung, [id(1)].into());
    }
}

#[test]
fn aggregation_keeps_what_rotation_drops_until_it_expires() {
    let node = Node::new();
    let settings = Settings {
        state_dir: node.0.path().into(),
        aggregate_dir: Some(node.0.path().join("copies")),
        ..Settings::default()
    };
    let (archive, label) =
        (Archive::open(&settings, "host").unwrap().unwrap(), Label { uid: 7, application: ApplicationId(1) });
    let (mut writer, mut written) = (node.writer(1, SMALL_CAP, 1), Vec::new());
    for step in 0..40 {
        writer.write(Stdout, &[step as u8; 3_000], second(step));
        written.extend([step as u8; 3_000]);
        archive.copy(AllocationId(1), Some(label)).unwrap();
    }
    fs::remove_dir_all(node.logs()).unwrap();
    archive.expire(SystemTime::now()).unwrap();
    let block = Roots::of(&settings).open(&id(1), None).unwrap().read(Stdout, 0, 1 << 20, true).unwrap();
    assert!(block.bytes == written && (0..40).all(|step| block.time_at(step * 3_000).0 == second(step as u64)));
    assert_eq!(archive.label(AllocationId(1)).unwrap(), Some(label));
    archive.expire(SystemTime::now() + settings.aggregate_retention.0 + Duration::from_secs(2)).unwrap();
    assert!(files(archive.root()).is_empty());
}

#[test]
fn links_and_pipes_in_place_of_logs_are_never_read_written_or_copied() {
    type Plant = fn(&Path, &Path, &Path);
    let plants: [Plant; 5] = [
        |secret, file, _| symlink(secret, file).unwrap(),
        |secret, file, _| fs::hard_link(secret, file).unwrap(),
        |_, file, _| nix::unistd::mkfifo(file, nix::sys::stat::Mode::S_IRWXU).unwrap(),
        |secret, _, container| {
            fs::remove_dir(container).unwrap();
            symlink(secret.parent().unwrap(), container).unwrap();
        },
        |secret, _, container| {
            fs::remove_dir_all(container.parent().unwrap()).unwrap();
            symlink(secret.ancestors().nth(2).unwrap(), container.parent().unwrap()).unwrap();
        },
    ];
    for plant in plants {
        let node = Node::new();
        node.writer(1, SMALL_CAP, 1).write(Stdout, b"x", second(1));
        let file = files(&node.path(1)).remove(0);
        let secret = node.0.path().join("private/main").join(file.file_name().unwrap());
        fs::create_dir_all(secret.parent().unwrap()).unwrap();
        fs::write(&secret, "secret").unwrap();
        fs::remove_file(&file).unwrap();
        plant(&secret, &file, &node.path(1));

        assert_eq!(node.text(LogQuery::default()), "");
        let copy = node.0.path().join("copies/1/main");
        aggregate(&node.path(1), &copy, SystemTime::UNIX_EPOCH).unwrap();
        assert!(!copy.exists() || files(&copy).is_empty());
        node.writer(1, SMALL_CAP, 1).write(Stdout, b"overwritten", second(1));
        assert_eq!(
            files(secret.parent().unwrap()).iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>(),
            [b"secret"]
        );
    }
}

#[test]
fn a_log_in_a_newer_format_is_refused_by_name() {
    let node = Node::new();
    fs::create_dir_all(node.path(1)).unwrap();
    fs::write(node.path(1).join("stdout.v2.0.log"), "x").unwrap();
    assert!(node.roots().open(&id(1), None).is_err_and(|error| error.to_string().contains("stdout.v2.0.log")));
}
