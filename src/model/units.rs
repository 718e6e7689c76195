//! Amounts of CPU and memory.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};

use super::{FromText, ParseError, text_form};

/// CPU in thousandths of a core. Users write cores: `0.5`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cpu(pub u64);

impl Cpu {
    pub const ONE: Self = Self(1_000);
    const MOST_CORES: f64 = 1e6;

    pub fn cores(self) -> f64 {
        self.0 as f64 / 1e3
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.cores().fmt(f)
    }
}

impl FromStr for Cpu {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.trim().parse::<f64>() {
            Ok(cores) if cores == 0.0 || (0.001..=Self::MOST_CORES).contains(&cores) => {
                Ok(Self((cores * 1e3).round() as u64))
            }
            _ => Err(ParseError(format!(
                "{text:?} is not a number of CPUs: use 0, or 0.001 to {}, such as 0.5 or 2",
                Self::MOST_CORES
            ))),
        }
    }
}

impl Serialize for Cpu {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_multiple_of(1_000) {
            serializer.serialize_u64(self.0 / 1_000)
        } else {
            serializer.serialize_f64(self.cores())
        }
    }
}

impl<'de> Deserialize<'de> for Cpu {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FromText::new("a number of CPUs"))
    }
}

impl utoipa::PartialSchema for Cpu {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new().schema_type(Type::Number).minimum(Some(0)).description(Some("CPU cores")).into()
    }
}

impl utoipa::ToSchema for Cpu {}

/// Bytes, written with a binary unit: `256M`, `1.5GiB`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub u64);

const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

impl Size {
    /// Far above any machine, and low enough that sums of sizes can't overflow.
    pub const MOST: Self = Self(1 << 52);

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    /// Three digits or so, for people. `Display` is exact.
    pub fn rounded(self) -> String {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let number = self.0 as f64 / (1_u64 << (10 * power)) as f64;
        let scale = if number < 10.0 {
            100.0
        } else if number < 100.0 {
            10.0
        } else {
            1.0
        };
        format!("{} {}", (number * scale).round() / scale, UNITS[power])
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
        write!(f, "{} {}", self.0 >> (10 * power), UNITS[power])
    }
}

impl FromStr for Size {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let refuse = |why: &str| ParseError(format!("{text:?} is not a size: {why}"));
        let trimmed = text.trim();
        let digits = trimmed.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let number: f64 = digits.trim_end().parse().map_err(|_| refuse("write it like 256M or 1.5G"))?;
        if number < 0.0 {
            return Err(refuse("it is negative"));
        }
        let unit = trimmed[digits.len()..].to_ascii_uppercase();
        let power = match unit.as_str() {
            "" if number == 0.0 => 0,
            "" => return Err(refuse(&format!("a bare number is ambiguous; add a unit, as in {digits}M"))),
            "B" => 0,
            _ => match ("KMGTP".find(&unit[..1]), &unit[1..]) {
                (Some(index), "" | "B" | "I" | "IB") => index + 1,
                _ => return Err(refuse("the units are B, K, M, G, T and P")),
            },
        };
        let bytes = (number * (1_u64 << (10 * power)) as f64).ceil();
        if bytes > Self::MOST.0 as f64 {
            return Err(refuse(&format!("the limit is {}", Self::MOST)));
        }
        Ok(Self(bytes as u64))
    }
}

text_form!(Size, "a size with a binary unit", "256M");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_in_any_spelling() {
        for text in ["256M", "256m", "256MB", "256MiB", " 256 mib ", "256Mi", "0.25G", "262144k"] {
            assert_eq!(text.parse(), Ok(Size::mib(256)), "{text}");
        }
    }

    #[test]
    fn bad_sizes_say_why() {
        for (text, why) in
            [("256", "ambiguous"), ("-1G", "negative"), ("1X", "units"), ("G", "like"), ("9e9P", "limit")]
        {
            assert!(text.parse::<Size>().unwrap_err().0.contains(why), "{text}");
        }
    }

    #[test]
    fn printed_amounts_read_back_exactly() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1_000 {
            let size = Size(random.u64(..1 << 20) << random.u32(..32));
            assert_eq!(size.to_string().parse(), Ok(size));
            let cpu = Cpu(random.u64(..100_000));
            assert_eq!(serde_json::from_str::<Cpu>(&serde_json::to_string(&cpu).unwrap()).unwrap(), cpu);
        }
    }

    #[test]
    fn cpu_refuses_what_is_not_an_amount() {
        for text in ["-1", "NaN", "inf", "0.0001", "two"] {
            assert!(text.parse::<Cpu>().is_err(), "{text}");
        }
    }
}
