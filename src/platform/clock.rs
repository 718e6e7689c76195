//! The two clocks.

use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_gettime};

use crate::model::{Moment, Now, Timestamp};

pub fn moment() -> Moment {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux always has a monotonic clock");
    Moment::default() + Duration::from(time)
}

pub fn wall() -> Timestamp {
    SystemTime::now().into()
}

pub fn now() -> Now {
    Now { moment: moment(), wall: wall() }
}

/// The CPU time that this thread has used.
pub fn thread_cpu() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("Linux always has a clock per thread").into()
}

/// Differs after each boot. A [`Moment`] or a pid means nothing under another.
pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}
