//! The waiting ids of one row, as ranges: an array costs what one request does.

use std::{collections::VecDeque, ops::Range};

#[derive(Debug, Clone, Default)]
pub(super) struct IdSet {
    /// In order, and none touches the next.
    ranges: VecDeque<Range<u64>>,
    len: u64,
}

impl IdSet {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn first(&self) -> Option<u64> {
        self.ranges.front().map(|range| range.start)
    }

    /// The lowest `most` ids.
    pub fn lowest(&self, mut most: u64) -> impl Iterator<Item = Range<u64>> {
        self.ranges.iter().map_while(move |range| {
            let count = most.min(range.end - range.start);
            most -= count;
            (count > 0).then(|| range.start..range.start + count)
        })
    }

    pub fn insert(&mut self, mut ids: Range<u64>) {
        let first = self.ranges.partition_point(|range| range.end < ids.start);
        let end = self.ranges.partition_point(|range| range.start <= ids.end);
        for range in self.ranges.drain(first..end) {
            self.len -= range.end - range.start;
            ids = ids.start.min(range.start)..ids.end.max(range.end);
        }
        self.len += ids.end - ids.start;
        // Most rows have one range, and would get room for four.
        self.ranges.reserve_exact(usize::from(self.ranges.is_empty()));
        self.ranges.insert(first, ids);
    }

    pub fn remove(&mut self, id: u64) {
        let index = self.ranges.partition_point(|range| range.end <= id);
        let Some(range) = self.ranges.get_mut(index).filter(|range| range.contains(&id)) else { return };
        self.len -= 1;
        match (range.start..id, id + 1..range.end) {
            (below, above) if below.is_empty() && above.is_empty() => drop(self.ranges.remove(index)),
            (below, above) if below.is_empty() => *range = above,
            (below, above) => {
                *range = below;
                if !above.is_empty() {
                    self.ranges.insert(index + 1, above);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ranges_behave_as_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ranges, mut plain) = (IdSet::default(), BTreeSet::new());
        for _ in 0..2_000 {
            let id = random.u64(..60);
            if random.u8(..4) == 0 {
                let ids = id..id + random.u64(1..6);
                plain.extend(ids.clone());
                ranges.insert(ids);
            } else {
                plain.remove(&id);
                ranges.remove(id);
            }
            assert!(ranges.lowest(20).flatten().eq(plain.iter().copied().take(20)));
            assert_eq!(ranges.len(), plain.len() as u64);
        }
    }
}
