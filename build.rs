//! Every `wharf run` pays for loading the binary, so it is linked to load quickly.

use std::{collections::HashSet, env, fs, io, path::Path};

const ORDER: &str = "link-order.txt";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if setting("CARGO_CFG_TARGET_ENV") != "gnu" {
        return Ok(());
    }
    // At a fixed address there are no relocations to apply, and so no pages to copy.
    link("-no-pie");
    // With the unwinder and `pow` linked in, libc is the only shared library to find and map.
    link("-Wl,--push-state,--whole-archive,-Bstatic,-lgcc_eh,--pop-state");
    link("-Wl,--defsym=pow=wharf_pow");
    // Of the linkers that someone may have chosen, mold and gold can't read the script.
    let chosen = setting("CARGO_ENCODED_RUSTFLAGS") + &setting("RUSTC_LINKER");
    if setting("PROFILE") == "release" && !chosen.contains("mold") && !chosen.contains("gold") {
        gather_what_runs()?;
    }
    Ok(())
}

/// Everyday use runs a small part of the code. Side by side, that part takes far fewer pages and page faults.
fn gather_what_runs() -> io::Result<()> {
    println!("cargo::rerun-if-changed={ORDER}");
    let rule = |stem| format!("*(.text.{stem}* .text.unlikely.{stem}* .text.startup.{stem}*)\n");
    let (names, mut seen) = (fs::read_to_string(ORDER)?, HashSet::new());
    // Another compiler or dependency gives other hashes. A name without one matches all instances of a generic.
    let stems = names.lines().filter_map(|name| Some(&name[..name.rfind("17h")? + "17h".len()]));
    let rules: String = names.lines().chain(stems).filter(|stem| seen.insert(*stem)).map(rule).collect();
    let script = Path::new(&setting("OUT_DIR")).join("order.ld");
    fs::write(&script, format!("SECTIONS {{ .text.everyday : {{\n{rules}}} }} INSERT BEFORE .text;\n"))?;
    link(&format!("-T{}", script.display()));
    Ok(())
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn link(argument: &str) {
    println!("cargo::rustc-link-arg-bins={argument}");
}
