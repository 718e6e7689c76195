//! Work with a known appetite. The benchmark program runs itself as the command.

use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

const MARK: &str = "workload";
/// No workload outlives this, whatever becomes of the benchmark.
const LONGEST: Duration = Duration::from_secs(300);
const HALF_PERIOD: Duration = Duration::from_millis(10);

/// Computes for this many million rounds, and exits.
pub fn compute(millions: u64) -> Vec<String> {
    command(&["compute", &millions.to_string()])
}

pub fn spin() -> Vec<String> {
    command(&["spin"])
}

/// Is busy and asleep in turn, for 10 ms each.
pub fn half_idle() -> Vec<String> {
    command(&["half-idle"])
}

fn command(arguments: &[&str]) -> Vec<String> {
    let program = std::env::current_exe().expect("the program has a path").display().to_string();
    [program.as_str(), MARK].iter().chain(arguments).map(|argument| argument.to_string()).collect()
}

pub fn run_if_asked(arguments: &[String]) -> bool {
    let began = Instant::now();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [MARK, "compute", millions] => rounds(millions.parse::<u64>().expect("a number") * 1_000_000),
        [MARK, "spin"] => busy_for(LONGEST),
        [MARK, "half-idle"] => {
            while began.elapsed() < LONGEST {
                busy_for(HALF_PERIOD);
                thread::sleep(HALF_PERIOD);
            }
        }
        _ => return false,
    }
    true
}

fn busy_for(time: Duration) {
    let began = Instant::now();
    while began.elapsed() < time {
        rounds(10_000);
    }
}

fn rounds(count: u64) {
    black_box(
        (0..count).fold(black_box(1_u64), |state, round| (state ^ round).wrapping_mul(0x9e37_79b9).rotate_left(7)),
    );
}
