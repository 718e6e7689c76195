//! Writes `link-order.txt`: the functions that everyday use runs, in the order in which to link them.
//!
//! It runs a short session under `ptrace`, with a breakpoint on every function. It needs `nm`, and x86-64.

#[cfg(target_arch = "x86_64")]
mod trace;

#[cfg(target_arch = "x86_64")]
fn main() -> trace::Outcome {
    let named = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let names = trace::names_in_use(named.as_deref().unwrap_or(env!("CARGO_BIN_EXE_wharf")).as_ref())?;
    println!("{} names", names.len());
    Ok(std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/link-order.txt"), names.join("\n") + "\n")?)
}

#[cfg(not(target_arch = "x86_64"))]
fn main() {
    panic!("the order is recorded on x86-64, and serves every architecture");
}
