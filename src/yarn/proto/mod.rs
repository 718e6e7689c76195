//! The fields of YARN's protobuf messages that Wharf uses.
//!
//! Hadoop's are proto2 and nearly all optional. Here `required` means that the field is always written, and reads
//! as its default when it is absent.

mod applications;
mod containers;
mod records;
mod tracker;

pub use applications::*;
pub use containers::*;
pub use hadoop_native::proto::common::TokenProto as Token;
pub use records::*;
pub use tracker::*;

/// Each field is its number, its wire form in prost's words, its name and its type.
macro_rules! messages {
    ($($(#[$meta:meta])* $name:ident {
        $($(#[$each:meta])* $tag:literal ($($form:tt)+) $field:ident: $kind:ty,)*
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name {
            $($(#[$each])* #[prost($($form)+, tag = $tag)] pub $field: $kind,)*
        }
    )+};
}
use messages;

macro_rules! enumerations {
    ($($name:ident { $($variant:ident = $number:tt),+ })+) => {$(
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, prost::Enumeration)]
        #[repr(i32)]
        pub enum $name {
            $($variant = $number),+
        }
    )+};
}
use enumerations;
