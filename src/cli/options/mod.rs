//! Options that several commands share, and the requests that they make.
//!
//! These structs have no doc comments, since clap would show them in place of a command's summary.

mod allocation;
mod caller;
mod container;
mod files;

pub use allocation::{AllocationOptions, ResourceOptions, named_count};
pub use caller::Caller;
pub use container::{ContainerOptions, EnvOptions};
pub use files::FileOptions;

/// Parses one of the model's enums of words, and lists them for help and completion.
macro_rules! one_of {
    ($words:ty) => {
        clap::builder::TypedValueParser::try_map(
            clap::builder::PossibleValuesParser::new(<$words>::ALL.iter().map(|word| word.as_str())),
            |word| word.parse::<$words>(),
        )
    };
}
pub(super) use one_of;
