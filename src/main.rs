use std::process::ExitCode;

fn main() -> ExitCode {
    wharfd::cli::main()
}
