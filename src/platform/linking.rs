//! What `build.rs` links in, in place of a shared library.

/// Libraries call `pow`, and nothing else in libm. To load that for it would cost every command a dozen page faults.
// SAFETY: no other symbol has this name.
#[unsafe(no_mangle)]
extern "C" fn wharf_pow(base: f64, exponent: f64) -> f64 {
    libm::pow(base, exponent)
}
