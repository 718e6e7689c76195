//! YARN's ids. Each is its own wire message, and prints as Hadoop prints it.

use std::{fmt, str::FromStr};

use super::{ParseError, text_form};

/// The low bits of a container's number count within its attempt; the rest count ResourceManager restarts.
const SEQUENCE_BITS: u32 = 40;

/// `application_1700000000000_0001`
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
pub struct ApplicationId {
    #[prost(int64, required, tag = "2")]
    pub cluster_timestamp: i64,
    #[prost(int32, required, tag = "1")]
    pub number: i32,
}

/// `appattempt_1700000000000_0001_000001`
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
pub struct AttemptId {
    #[prost(message, required, tag = "1")]
    pub application: ApplicationId,
    #[prost(int32, required, tag = "2")]
    pub number: i32,
}

/// `container_1700000000000_0001_01_000001`, with `e01_` after the prefix once the ResourceManager has restarted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
pub struct ContainerId {
    #[prost(message, required, tag = "2")]
    pub attempt: AttemptId,
    #[prost(int64, required, tag = "3")]
    pub number: i64,
}

/// `host:port`, where the port is that of the container RPC server.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message)]
pub struct NodeId {
    #[prost(string, required, tag = "1")]
    pub host: String,
    #[prost(int32, required, tag = "2")]
    pub port: i32,
}

impl ContainerId {
    pub fn application(self) -> ApplicationId {
        self.attempt.application
    }
}

impl fmt::Display for ApplicationId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "application_{}_{:04}", self.cluster_timestamp, self.number)
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "appattempt_{}_{:04}_{:06}", self.application.cluster_timestamp, self.application.number, self.number)
    }
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (epoch, sequence) = (self.number >> SEQUENCE_BITS, self.number & ((1 << SEQUENCE_BITS) - 1));
        f.write_str("container_")?;
        if epoch != 0 {
            write!(f, "e{epoch:02}_")?;
        }
        let ApplicationId { cluster_timestamp, number } = self.application();
        write!(f, "{cluster_timestamp}_{number:04}_{:02}_{sequence:06}", self.attempt.number)
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Exactly `N` numbers, joined by `_`.
fn numbers<const N: usize>(text: &str) -> Option<[i64; N]> {
    let digits = |part: &str| part.parse().ok().filter(|_| part.bytes().all(|byte| byte.is_ascii_digit()));
    text.split('_').map(digits).collect::<Option<Vec<i64>>>()?.try_into().ok()
}

fn application(cluster_timestamp: i64, number: i64) -> Option<ApplicationId> {
    Some(ApplicationId { cluster_timestamp, number: number.try_into().ok()? })
}

fn attempt(cluster_timestamp: i64, application_number: i64, number: i64) -> Option<AttemptId> {
    Some(AttemptId {
        application: application(cluster_timestamp, application_number)?,
        number: number.try_into().ok()?,
    })
}

fn container(text: &str) -> Option<ContainerId> {
    let [epoch, timestamp, application, attempt_number, sequence] = match text.strip_prefix('e') {
        Some(rest) => numbers(rest)?,
        None => numbers(text).map(|[a, b, c, d]| [0, a, b, c, d])?,
    };
    let number = epoch.checked_mul(1 << SEQUENCE_BITS).filter(|_| sequence >> SEQUENCE_BITS == 0)? | sequence;
    Some(ContainerId { attempt: attempt(timestamp, application, attempt_number)?, number })
}

impl FromStr for ApplicationId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let id = text.strip_prefix("application_").and_then(numbers).and_then(|[a, b]| application(a, b));
        id.ok_or_else(|| ParseError(format!("{text:?} is not an id such as application_1700000000000_0001")))
    }
}

impl FromStr for AttemptId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let id = text.strip_prefix("appattempt_").and_then(numbers).and_then(|[a, b, c]| attempt(a, b, c));
        id.ok_or_else(|| ParseError(format!("{text:?} is not an id such as appattempt_1700000000000_0001_000001")))
    }
}

impl FromStr for ContainerId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let id = text.strip_prefix("container_").and_then(container);
        id.ok_or_else(|| ParseError(format!("{text:?} is not an id such as container_1700000000000_0001_01_000001")))
    }
}

text_form!(ApplicationId, "a YARN application id", "application_1700000000000_0001");
text_form!(AttemptId, "a YARN attempt id", "appattempt_1700000000000_0001_000001");
text_form!(ContainerId, "a YARN container id", "container_1700000000000_0001_01_000001");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_read_back_as_they_print() {
        for text in ["container_1700000000000_0001_01_000001", "container_e17_5_12345_100_1234567"] {
            assert_eq!(text.parse::<ContainerId>().unwrap().to_string(), text);
        }
        let id: ContainerId = "container_e02_9_0003_04_000005".parse().unwrap();
        assert_eq!(id.number, (2 << 40) + 5);
        assert_eq!(id.attempt.to_string(), "appattempt_9_0003_000004");
        assert_eq!("application_9_0003".parse(), Ok(id.application()));
    }

    #[test]
    fn near_misses_are_not_ids() {
        for text in ["container_1_1_1", "container_1_1_1_1_1", "container_1_+1_1_1", "container_1_1_1_1099511627776"] {
            assert!(text.parse::<ContainerId>().is_err(), "{text}");
        }
    }
}
