//! `wharf completions` and `wharf man`, both made from the definitions of the commands.

use std::{fs, path::PathBuf};

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Cli, Error, Result, error::Context, output};
use crate::model::Stream;

fn definition() -> clap::Command {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    command
}

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(wharf completions bash)
  wharf completions fish > ~/.config/fish/completions/wharf.fish";

#[derive(Args)]
#[command(after_help = COMPLETIONS_EXAMPLES)]
pub struct Completions {
    /// The shell to write for
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Result {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut definition(), "wharf", &mut script);
        output::write(Stream::Stdout, &script)
    }
}

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf man submit | man -l -\n  wharf man --dir ~/.local/share/man/man1")]
pub struct Man {
    /// Print this command's page, and not the main one
    command: Option<String>,
    /// Write every page into this directory
    #[arg(long, conflicts_with = "command")]
    dir: Option<PathBuf>,
}

impl Man {
    pub fn execute(self) -> Result {
        let all = definition();
        if let Some(dir) = &self.dir {
            let written = fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(all, dir));
            return written.to(format_args!("write pages into {}", dir.display()));
        }
        let chosen = match &self.command {
            Some(name) => {
                all.find_subcommand(name).ok_or_else(|| Error::Usage(format!("there is no command {name}")))?
            }
            None => &all,
        };
        let mut page = Vec::new();
        clap_mangen::Man::new(chosen.clone()).render(&mut page).map_err(Error::Output)?;
        output::write(Stream::Stdout, &page)
    }
}
