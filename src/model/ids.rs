//! Names and numbers that identify things.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{ParseError, limits, text_form, yarn_ids};

/// Allocations and applications draw their numbers from one sequence, which never repeats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AllocationId(pub u64);

impl AllocationId {
    /// The range of ids that holds only this one.
    pub fn alone(self) -> std::ops::Range<u64> {
        self.0..self.0 + 1
    }
}

impl fmt::Display for AllocationId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for AllocationId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse().map(Self).map_err(|_| ParseError(format!("{text:?} is not an allocation id, such as 42")))
    }
}

text_form!(AllocationId, "an allocation id", "42");

/// Prints as `app-42`. A lone request's implicit application has the number of its allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ApplicationId(pub u64);

impl fmt::Display for ApplicationId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "app-{}", self.0)
    }
}

impl FromStr for ApplicationId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let number = text.strip_prefix("app-").and_then(|number| number.parse().ok());
        number.map(Self).ok_or_else(|| ParseError(format!("{text:?} is not an application id, such as app-42")))
    }
}

text_form!(ApplicationId, "an application id", "app-42");

/// A name that is safe as one segment of a path or a URL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// What an allocation's first container is called unless it is given a name.
    pub fn main() -> Self {
        Self("main".into())
    }

    pub fn numbered(number: u64) -> Self {
        Self(format!("c{number}").into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl FromStr for Name {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.len() > limits::NAME_BYTES {
            let (length, most) = (text.len(), limits::NAME_BYTES);
            return Err(ParseError(format!("a name of {length} bytes is too long; the limit is {most}")));
        }
        let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if text.starts_with(word) && text.chars().all(|c| word(c) || c == '-' || c == '.') {
            return Ok(Self(text.into()));
        }
        Err(ParseError(format!(
            "{text:?} is not a name: use letters, digits, `_`, `-` and `.`, and begin with a letter or digit"
        )))
    }
}

text_form!(Name, "a name of letters, digits, `_`, `-` and `.`", "web", "^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$");

/// Prints as `ALLOC/NAME`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContainerId {
    pub allocation: AllocationId,
    pub name: Name,
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.allocation, self.name)
    }
}

impl FromStr for ContainerId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        split_container_id(text).map(|(allocation, name)| Self { allocation, name })
    }
}

fn split_container_id<A: FromStr<Err = ParseError>>(text: &str) -> Result<(A, Name), ParseError> {
    let parts = text.split_once('/');
    let (allocation, name) =
        parts.ok_or_else(|| ParseError(format!("{text:?} is not a container id, such as 42/main")))?;
    Ok((allocation.parse()?, name.parse()?))
}

text_form!(ContainerId, "a container id", "42/main");

/// An allocation's id as callers see it. One that YARN granted goes by YARN's id, though its number works too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ShownId {
    Own(AllocationId),
    Yarn(yarn_ids::ContainerId),
}

impl fmt::Display for ShownId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Own(id) => id.fmt(f),
            Self::Yarn(id) => id.fmt(f),
        }
    }
}

impl FromStr for ShownId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse().map(Self::Yarn).or_else(|_| text.parse().map(Self::Own))
    }
}

text_form!(ShownId, "an allocation id, or a YARN container id", "42");

/// An application's id as callers see it. One that runs across a cluster goes by YARN's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ShownApplicationId {
    Own(ApplicationId),
    Yarn(yarn_ids::ApplicationId),
}

impl fmt::Display for ShownApplicationId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Own(id) => id.fmt(f),
            Self::Yarn(id) => id.fmt(f),
        }
    }
}

impl FromStr for ShownApplicationId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.parse().map(Self::Yarn).or_else(|_| text.parse().map(Self::Own))
    }
}

text_form!(ShownApplicationId, "an application id", "app-42");

/// A [`ContainerId`] as callers see it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShownContainerId {
    pub allocation: ShownId,
    pub name: Name,
}

impl fmt::Display for ShownContainerId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.allocation, self.name)
    }
}

impl FromStr for ShownContainerId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        split_container_id(text).map(|(allocation, name)| Self { allocation, name })
    }
}

text_form!(ShownContainerId, "a container id", "42/main");

/// One attempt to run one process tree. Later runs have higher numbers, across daemon restarts too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId(pub u64);

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A random number, made by an attached client, that pairs its request with its descriptors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket(pub u128);

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for Ticket {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        u128::from_str_radix(text, 16).map(Self).map_err(|_| ParseError("a ticket is 32 hexadecimal digits".into()))
    }
}

text_form!(Ticket, "32 hexadecimal digits", "000102030405060708090a0b0c0d0e0f");
