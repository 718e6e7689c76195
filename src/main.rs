use std::process::ExitCode;

fn main() -> ExitCode {
    wharfd::store::inspector_main();
    wharfd::cli::main()
}
