//! One copy of a spec for all the requests that ask alike, as most in a long queue do.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use crate::model::records::{AllocationRecord, AllocationSpec};

const KINDS: usize = 1_024;

/// The latest spec of each owner, CPU, memory and priority.
#[derive(Default)]
pub(super) struct Specs(HashMap<(u32, u64, u64, i32), Weak<AllocationSpec>>);

impl Specs {
    pub fn share(&mut self, record: &mut AllocationRecord) {
        if self.0.len() == KINDS {
            self.0.clear();
        }
        let spec = &mut record.spec;
        let kind = (spec.owner.uid, spec.resources.cpu.0, spec.resources.memory_bytes, spec.priority);
        let latest = self.0.entry(kind).or_default();
        match latest.upgrade().filter(|latest| latest == spec) {
            Some(same) => *spec = same,
            None => *latest = Arc::downgrade(spec),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::{AllocationId, ApplicationId, Now, Resources};

    #[test]
    fn only_equal_specs_are_shared() {
        let mut specs = Specs::default();
        let [first, same, other] = ["a", "a", "b"].map(|tag| {
            let user = json!({"name": "u", "uid": 1, "gid": 1, "groups": [], "home": "/"});
            let spec = json!({"owner": {"name": "u", "uid": 1}, "user": user, "resources": Resources::default(), "tags": [tag]});
            let spec = serde_json::from_value(spec).unwrap();
            let mut record = AllocationRecord::new(AllocationId(1), ApplicationId(1), spec, Now::default());
            specs.share(&mut record);
            record.spec
        });
        assert!(Arc::ptr_eq(&first, &same));
        assert_eq!(other.tags, ["b"]);
    }
}
