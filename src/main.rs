use std::process::ExitCode;

fn main() -> ExitCode {
    wharfd::store::inspector_main();
    wharfd::keeper::helper_main().unwrap_or_else(wharfd::cli::main)
}
