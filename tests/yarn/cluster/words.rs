//! A text in HDFS, jobs that count its words, and the right answer.

use std::{
    collections::BTreeMap,
    fs,
    io::{Cursor, Write},
    path::PathBuf,
};

use super::{Cluster, Process, SparkMode, wait_until};

const INPUT: &str = "/words/input";
/// Spark's job leaves this word out, if it can read its archive.
const SKIPPED: &str = "word7";

pub struct Words<'a> {
    cluster: &'a Cluster,
    counts: BTreeMap<String, u64>,
    archive: String,
}

/// A job whose first tasks log [`Job::HELD`] and then wait until they are let go.
pub struct Job<'a> {
    pub process: Process,
    cluster: &'a Cluster,
    expected: BTreeMap<String, u64>,
    output: String,
    gate: PathBuf,
    held_tasks: usize,
}

impl Cluster {
    /// Writes three files of seeded text.
    pub fn words(&self) -> Words<'_> {
        let mut random = fastrand::Rng::with_seed(9);
        let mut counts = BTreeMap::new();
        for file in 0..3 {
            let mut text = String::new();
            for position in 1..=30_000 {
                let word = format!("word{}", random.u32(..2_000));
                text += &word;
                text.push(if position % 10 == 0 { '\n' } else { ' ' });
                *counts.entry(word).or_default() += 1;
            }
            self.put(&format!("{INPUT}/{file}.txt"), text.as_bytes());
        }
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        zip.start_file("skip.txt", zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(SKIPPED.as_bytes()).unwrap();
        let archive = self.put("/words/skip.zip", zip.finish().unwrap().get_ref());
        Words { cluster: self, counts, archive }
    }
}

impl<'a> Words<'a> {
    /// Starts MapReduce's WordCount with three maps and three reducers. Each job needs its own `name`.
    pub fn mapreduce(&self, name: &str) -> Job<'a> {
        let (output, gate) = self.places(name);
        // A node expands the environment in a shell, which holds an unmodified task before it starts.
        let hold = format!(
            "echo {} >&2; mktemp {1}.held.XXXX; until [ -e {1} ]; do sleep 0.1; done",
            Job::HELD,
            gate.display()
        );
        let mut command = self.cluster.java("org.apache.hadoop.mapred.WordCount");
        command.arg(format!("-Dmapreduce.map.env.HOLD=$({hold})")).args(["-r", "3", INPUT, &output]);
        let process = self.cluster.spawn("wordcount", &mut command);
        Job { process, cluster: self.cluster, expected: self.counts.clone(), output, gate, held_tasks: 3 }
    }

    /// Starts `jobs/count_words.py` on two executors, with more options for `spark-submit`.
    pub fn spark(&self, name: &str, mode: SparkMode, options: &[&str]) -> Job<'a> {
        let (output, gate) = self.places(name);
        let mut command = self.cluster.spark_submit(mode);
        command.args(options).args(["--archives", &format!("{}#words", self.archive)]);
        command.args([&self.cluster.job("count_words.py"), INPUT, &output]).arg(&gate);
        let mut expected = self.counts.clone();
        assert!(expected.remove(SKIPPED).is_some());
        let process = self.cluster.spawn("spark", &mut command);
        Job { process, cluster: self.cluster, expected, output, gate, held_tasks: 2 }
    }

    fn places(&self, name: &str) -> (String, PathBuf) {
        (format!("/words/{name}"), self.cluster.root.join("shared").join(name))
    }
}

impl Job<'_> {
    pub const HELD: &'static str = "holding-this-task";

    /// Waits until every executor, or every map, is in the middle of its work.
    pub fn wait_until_held(&mut self) {
        let directory = self.gate.parent().unwrap();
        let mark = format!("{}.held.", self.gate.file_name().unwrap().display());
        wait_until("the first tasks to run", || {
            self.process.assert_running();
            let names = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name());
            names.filter(|name| name.to_string_lossy().starts_with(&mark)).count() >= self.held_tasks
        });
    }

    pub fn let_go(&self) {
        fs::write(&self.gate, "").unwrap();
    }

    /// Lets it go, checks its result, and gives its client's log. A lost task fails the job.
    pub fn finish(mut self) -> String {
        self.let_go();
        let log = self.process.succeed().stderr;
        let parts = self.cluster.parts(&self.output);
        assert_eq!(parts.iter().filter(|part| !part.is_empty()).count(), 3, "each reducer writes a part");
        let mut counts = BTreeMap::new();
        for (word, count) in parts.iter().flat_map(|part| part.lines()).map(|line| line.split_once('\t').unwrap()) {
            assert_eq!(counts.insert(word.to_owned(), count.parse().unwrap()), None, "{word} is there twice");
        }
        assert!(counts == self.expected, "{} holds wrong counts", self.output);
        log
    }
}
