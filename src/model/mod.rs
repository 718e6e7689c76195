//! Ids, resources, requests, lifecycles, events and settings. Nothing here does I/O.

mod array;
mod attach;
mod constraints;
mod events;
mod ids;
pub mod limits;
mod outcome;
#[doc(hidden)]
pub mod records;
mod refusal;
mod request;
mod resources;
mod settings;
mod text;
mod time;
mod units;
mod user;
pub mod validate;
mod views;
pub mod yarn_ids;

pub use array::*;
pub use attach::*;
pub use constraints::*;
pub use events::*;
pub use ids::*;
pub use outcome::*;
pub use refusal::*;
pub use request::*;
pub use resources::*;
pub use settings::*;
pub use text::*;
pub use time::*;
pub use units::*;
pub use user::*;
pub use views::*;

/// A value that a user typed and that can't be read. The message quotes it and gives the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub String);

/// Gives a type with `FromStr` and `Display` the same text form in JSON, TOML and the schema.
macro_rules! text_form {
    ($name:ident, $expected:literal, $example:literal $(, $pattern:literal)?) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::model::FromText::new($expected))
            }
        }

        impl utoipa::PartialSchema for $name {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                utoipa::openapi::ObjectBuilder::new()
                    .schema_type(utoipa::openapi::Type::String)
                    .description(Some($expected))
                    .examples([$example])
                    $(.pattern(Some($pattern)))?
                    .into()
            }
        }

        impl utoipa::ToSchema for $name {}
    };
}
pub(crate) use text_form;

/// Parses a string. A number is parsed as its digits, so that the type's own message explains it.
pub(crate) struct FromText<T> {
    expected: &'static str,
    target: std::marker::PhantomData<T>,
}

impl<T> FromText<T> {
    pub(crate) fn new(expected: &'static str) -> Self {
        Self { expected, target: std::marker::PhantomData }
    }
}

impl<T: std::str::FromStr<Err = ParseError>> serde::de::Visitor<'_> for FromText<T> {
    type Value = T;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: serde::de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: serde::de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// An enum of plain words, spelled the same in JSON, TOML and flags, and read in any letter case.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, utoipa::ToSchema)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] #[schema(rename = $word)] $variant),+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::ParseError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $crate::model::word_index(text, &[$($word),+]).map(|index| Self::ALL[index])
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str($crate::model::FromText::new(concat!("one of", $(" `", $word, "`"),+)))
            }
        }
    };
}
pub(crate) use words;

pub(crate) fn word_index(text: &str, words: &[&str]) -> Result<usize, ParseError> {
    let plain = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    let wanted = text.trim().bytes().map(plain);
    words
        .iter()
        .position(|word| word.bytes().map(plain).eq(wanted.clone()))
        .ok_or_else(|| ParseError(format!("{text:?} is not one of: {}", words.join(", "))))
}

/// Lets records and requests leave out what is at its default.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
