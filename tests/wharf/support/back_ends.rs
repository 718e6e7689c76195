//! The isolation back ends that this machine has.

use wharfd::model::{Isolation, Settings};

/// Those that the test's own user can use, best first. `WHARF_TEST_ISOLATION` insists on just one.
pub fn back_ends() -> Vec<Isolation> {
    let works = |isolation: &Isolation| {
        wharfd::keeper::isolation(&Settings { isolation: Some(*isolation), ..Settings::default() }).is_ok()
    };
    let usable: Vec<_> = Isolation::ALL.iter().copied().filter(works).collect();
    let Ok(named) = std::env::var("WHARF_TEST_ISOLATION") else { return usable };
    let named = named.parse().unwrap();
    assert!(usable.contains(&named), "{named} can't be used here");
    vec![named]
}

/// Runs `test` once for each, and says which in the output of a failure.
pub fn for_each_isolation(test: impl Fn(Isolation)) {
    for isolation in back_ends() {
        eprintln!("-- on {isolation}");
        test(isolation);
    }
}
