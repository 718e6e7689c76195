//! What the machine can do with no scheduler at all, and how figures are set beside it.

use std::{
    ffi::CString,
    fmt,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::{
    spawn::{PosixSpawnAttr, PosixSpawnFileActions, posix_spawn},
    sys::wait::{WaitStatus, waitpid},
};

use crate::support::{Outcome, millis, percentile};

pub const TRUE: &str = "/bin/true";
pub const SLOTS: usize = 2;
pub const ROUNDS: usize = 5;
/// Everything that is timed gets this environment. Cargo's own would slow every `exec` with its library paths.
pub const ENVIRONMENT: [(&str, &str); 3] = [("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"), ("HOME", "/tmp"), ("LANG", "C")];
/// Between two samples of a latency, so that each finds the machine idle.
const PAUSE: Duration = Duration::from_millis(5);
/// HyperQueue spaces its rounds of scheduling, so a submit that follows another sooner waits for the next round.
pub const LONG_PAUSE: Duration = Duration::from_millis(150);

/// Runs a program, by its full path, to a successful end with `posix_spawn` and `waitpid`.
pub struct Spawn(Vec<CString>, Vec<CString>);

impl Spawn {
    pub fn new(words: &[&str], extra: &[(&str, &str)]) -> Self {
        let text = |text: String| CString::new(text).expect("no NUL");
        let env = ENVIRONMENT.iter().chain(extra).map(|(name, value)| text(format!("{name}={value}")));
        Self(words.iter().map(|word| text(word.to_string())).collect(), env.collect())
    }

    pub fn run(&self) -> Outcome {
        let pid = posix_spawn(
            self.0[0].as_c_str(),
            &PosixSpawnFileActions::init()?,
            &PosixSpawnAttr::init()?,
            &self.0,
            &self.1,
        )?;
        match waitpid(pid, None)? {
            WaitStatus::Exited(_, 0) => Ok(()),
            status => Err(format!("{:?}: {status:?}", self.0).into()),
        }
    }
}

/// A command with the common environment and no input.
pub fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env_clear().envs(ENVIRONMENT).stdin(Stdio::null());
    command
}

/// Tasks a second, with `count` of them shared among `threads`.
pub fn rate_of(count: usize, threads: usize, task: impl Fn() -> Outcome + Sync) -> Outcome<f64> {
    let share = || (0..count / threads).try_for_each(|_| task()).map_err(|error| error.to_string());
    per_second(count / threads * threads, || {
        Ok(thread::scope(|scope| {
            let all: Vec<_> = (0..threads).map(|_| scope.spawn(share)).collect();
            all.into_iter().try_for_each(|thread| thread.join().expect("a task does not panic"))
        })?)
    })
}

pub fn per_second(count: usize, work: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let began = Instant::now();
    work()?;
    Ok(count as f64 / began.elapsed().as_secs_f64())
}

pub fn time(work: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let began = Instant::now();
    work()?;
    Ok(millis(began.elapsed()))
}

/// Samples of a figure, each beside the floor as it was at that moment.
pub struct Beside {
    pub own: Vec<f64>,
    floor: Vec<f64>,
    is_rate: bool,
}

/// Takes a rate and the floor's in turn, so that a drift in the machine's speed falls on both.
pub fn rates(rounds: usize, mut rate: impl FnMut() -> Outcome<f64>) -> Outcome<Beside> {
    let (spawn, mut beside) = (Spawn::new(&[TRUE], &[]), Beside { own: Vec::new(), floor: Vec::new(), is_rate: true });
    for _ in 0..rounds {
        beside.floor.push(rate_of(4_000, SLOTS, || spawn.run())?);
        beside.own.push(rate()?);
    }
    Ok(beside)
}

/// Times `work` and a direct spawn in turn, each on an idle machine.
pub fn latencies(samples: usize, work: impl FnMut() -> Outcome) -> Outcome<Beside> {
    latencies_after(PAUSE, samples, work)
}

pub fn latencies_after(pause: Duration, samples: usize, mut work: impl FnMut() -> Outcome) -> Outcome<Beside> {
    let (spawn, mut beside) = (Spawn::new(&[TRUE], &[]), Beside { own: Vec::new(), floor: Vec::new(), is_rate: false });
    for _ in 0..samples {
        thread::sleep(pause);
        beside.floor.push(time(|| spawn.run())?);
        thread::sleep(pause);
        beside.own.push(time(&mut work)?);
    }
    Ok(beside)
}

impl fmt::Display for Beside {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (own, floor) = (|percent| percentile(&self.own, percent), percentile(&self.floor, 50));
        if self.is_rate {
            let share = 100.0 * own(50) / floor;
            write!(f, "{:.0}/s ({:.0} to {:.0}): {share:.1}% of the floor, {floor:.0}/s", own(50), own(0), own(100))
        } else {
            let times = own(50) / floor;
            write!(
                f,
                "p50 {:.2} ms (p10 {:.2}, p90 {:.2}): {times:.1} direct spawns of {floor:.2} ms",
                own(50),
                own(10),
                own(90)
            )
        }
    }
}
