//! Measuring what allocations use, at next to no cost while they sleep.

use std::{
    cell::LazyCell,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::home::KeeperId;
use crate::{
    model::{AllocationId, Usage},
    platform::{
        isolation::{Memory, Site, resident_memory},
        process::{Family, Stat},
    },
};

/// A sleeping allocation is read after half the time that it has slept, and at least this often.
const LONGEST_GAP: Duration = Duration::from_secs(8);

#[derive(Debug, Clone)]
pub struct SampleTarget {
    pub allocation: AllocationId,
    pub(super) keeper: KeeperId,
    pub keeper_pid: u32,
    pub(super) site: Arc<Site>,
}

#[derive(Default)]
pub struct Sampler {
    readings: HashMap<(AllocationId, KeeperId), Reading>,
    /// The CPU time of each root cgroup at the last sample.
    totals: Vec<(Arc<Site>, Duration)>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    cpu_time: Duration,
    last_ran: Instant,
    /// Nothing under its root cgroup has run since.
    current: bool,
    usage: Usage,
}

impl Sampler {
    /// An allocation's first sample shows no CPU use, there being nothing to compare it with.
    pub fn sample(&mut self, targets: &[SampleTarget]) -> Vec<(AllocationId, Usage)> {
        let (now, family) = (Instant::now(), LazyCell::<Family>::new(Family::read));
        let still = self.still_sites(targets);
        let mut readings = HashMap::with_capacity(targets.len());
        for target in targets {
            let key = (target.allocation, target.keeper);
            let last = self
                .readings
                .get(&key)
                .map(|&last| Reading { current: last.current && still.contains(&target.site), ..last });
            let sleeps = |last: &Reading| {
                let gap = ((last.at - last.last_ran) / 2).min(LONGEST_GAP);
                last.usage.cpu == 0.0 && (last.current || now - last.at < gap)
            };
            readings
                .extend(last.filter(sleeps).or_else(|| read(target, last, now, &family)).map(|reading| (key, reading)));
        }
        self.readings = readings;
        let usage = |target: &SampleTarget| {
            Some((target.allocation, self.readings.get(&(target.allocation, target.keeper))?.usage))
        };
        targets.iter().filter_map(usage).collect()
    }

    /// Those in which nothing at all has run since the last sample.
    fn still_sites(&mut self, targets: &[SampleTarget]) -> Vec<Arc<Site>> {
        let before = std::mem::take(&mut self.totals);
        for SampleTarget { site, .. } in targets {
            if !self.totals.iter().any(|(known, _)| known == site) {
                self.totals
                    .extend(site.cgroups().and_then(|it| it.cpu_time("").ok()).map(|total| (Arc::clone(site), total)));
            }
        }
        before.into_iter().filter(|total| self.totals.contains(total)).map(|(site, _)| site).collect()
    }
}

fn read(target: &SampleTarget, last: Option<Reading>, now: Instant, family: &LazyCell<Family>) -> Option<Reading> {
    let name = target.keeper.to_string();
    let cgroups = target.site.cgroups();
    let work = if cgroups.is_none() { family.descendants(target.keeper_pid) } else { Vec::new() };
    let cpu_time = match cgroups {
        Some(cgroups) => cgroups.cpu_time(&name).ok()?,
        // The keeper's time includes that of the trees it has reaped.
        None => work.iter().chain(&Stat::of(target.keeper_pid)).map(|stat| stat.cpu_time).sum(),
    };
    // Memory changes only by running. Without cgroups, though, a short run may not show in the ticks.
    if let Some(last) = last.filter(|last| last.cpu_time == cpu_time && cgroups.is_some()) {
        return Some(Reading { at: now, current: true, usage: Usage { cpu: 0.0, ..last.usage }, ..last });
    }
    let memory = match cgroups {
        Some(cgroups) => cgroups.memory(&name).ok()?,
        None => {
            let each =
                work.iter().filter(|stat| stat.parent != target.keeper_pid).map(|stat| resident_memory(stat.pid));
            each.fold(Memory::default(), |sum, one| Memory {
                held_bytes: sum.held_bytes + one.held_bytes,
                cache_bytes: sum.cache_bytes + one.cache_bytes,
            })
        }
    };
    let cpu = last
        .filter(|last| now > last.at)
        .map_or(0.0, |last| cpu_time.saturating_sub(last.cpu_time).div_duration_f64(now - last.at));
    let last_ran = last.filter(|last| last.cpu_time == cpu_time).map_or(now, |last| last.last_ran);
    let usage = Usage { cpu, memory_bytes: memory.held_bytes, cache_bytes: memory.cache_bytes };
    Some(Reading { at: now, cpu_time, last_ran, current: true, usage })
}
