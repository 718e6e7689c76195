//! The `wharf` command.

pub mod job;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "wharf", version, about, arg_required_else_help = true)]
struct Cli {}

pub fn main() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}
