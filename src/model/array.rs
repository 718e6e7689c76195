//! The indices of an array of tasks.

use std::{fmt, str::FromStr};

use super::{ParseError, limits, text_form};

/// Indices such as `1-500`, `1,4,10-20` or `0-100:10`. A final `%8` runs eight tasks at a time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ArraySpec {
    /// Ascending, with no overlap.
    ranges: Vec<Range>,
    pub at_once: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Range {
    first: u64,
    step: u64,
    count: u64,
    /// How many indices the ranges before this one hold.
    position: u64,
}

impl Range {
    fn last(&self) -> u64 {
        self.first + (self.count - 1) * self.step
    }
}

impl ArraySpec {
    /// The indices 1 to `count`, which is at least 1.
    pub fn counting(count: u64, at_once: Option<u32>) -> Self {
        Self { ranges: vec![Range { first: 1, step: 1, count, position: 0 }], at_once }
    }

    pub fn count(&self) -> u64 {
        self.ranges.last().map_or(0, |range| range.position + range.count)
    }

    /// The index of the task at `position`, which counts from zero.
    pub fn index(&self, position: u64) -> u64 {
        let range = &self.ranges[self.ranges.partition_point(|range| range.position <= position) - 1];
        range.first + (position - range.position) * range.step
    }
}

impl fmt::Display for ArraySpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for range in &self.ranges {
            write!(f, "{}{}", if range.position > 0 { "," } else { "" }, range.first)?;
            if range.count > 1 {
                write!(f, "-{}", range.last())?;
            }
            if range.count > 1 && range.step > 1 {
                write!(f, ":{}", range.step)?;
            }
        }
        self.at_once.map_or(Ok(()), |count| write!(f, "%{count}"))
    }
}

impl FromStr for ArraySpec {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let refuse = |why: String| ParseError(format!("not an array such as 1-500 or 1-500%8: {why}"));
        let number =
            |part: &str| part.trim().parse::<u64>().map_err(|_| refuse(format!("{part:?} is not a whole number")));
        let positive = |part: &str| {
            let count = u32::try_from(number(part)?).ok().filter(|count| *count > 0);
            count.ok_or_else(|| refuse(format!("{part:?} must be from 1 to {}", u32::MAX)))
        };
        let (list, at_once) = match text.split_once('%') {
            Some((list, count)) => (list, Some(positive(count)?)),
            None => (text, None),
        };
        let mut ranges = Vec::new();
        for part in list.split(',') {
            let (bounds, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = bounds.split_once('-').unwrap_or((bounds, bounds));
            let (first, last, step) = (number(first)?, number(last)?, u64::from(positive(step)?));
            let width = last.checked_sub(first).ok_or_else(|| refuse(format!("{part:?} runs backwards")))?;
            ranges.push(Range { first, step, count: (width / step).saturating_add(1), position: 0 });
        }
        ranges.sort_by_key(|range| range.first);
        let mut total: u64 = 0;
        for range in &mut ranges {
            range.position = total;
            total = total.saturating_add(range.count);
        }
        if total > limits::ARRAY_TASKS {
            return Err(ParseError(format!(
                "an array of {total} tasks is too large; the limit is {}",
                limits::ARRAY_TASKS
            )));
        }
        match ranges.windows(2).find(|pair| pair[0].last() >= pair[1].first) {
            Some(pair) => Err(refuse(format!("two ranges overlap at {}", pair[1].first))),
            None => Ok(Self { ranges, at_once }),
        }
    }
}

text_form!(ArraySpec, "array indices, and optionally % and how many run at once", "1-500%8");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_follow_ranges_and_steps() {
        let spec: ArraySpec = "10-20:5, 1,3-4%2".parse().unwrap();
        let indices: Vec<u64> = (0..spec.count()).map(|position| spec.index(position)).collect();
        assert_eq!(indices, [1, 3, 4, 10, 15, 20]);
        assert_eq!(spec.to_string(), "1,3-4,10-20:5%2");
    }

    #[test]
    fn bad_arrays_say_why() {
        let cases = [
            ("5-1", "backwards"),
            ("1-5,5", "overlap"),
            ("1-5%0", "from 1"),
            ("0-18446744073709551615", "limit"),
            ("", "whole"),
        ];
        for (text, why) in cases {
            assert!(text.parse::<ArraySpec>().unwrap_err().0.contains(why), "{text}");
        }
    }
}
