//! The node's attributes, by which masters choose it. The ResourceManager keeps them per host, until it gets others.

use crate::yarn::{
    conf::{Conf, ConfError},
    proto::{AttributeKey, AttributeType, NodeAttribute, NodeAttributes},
};

const CONFIGURED: &str = "yarn.nodemanager.node-attributes.provider.configured-node-attributes";
const TRANSIENT: &str = "transient";
const DRAINING: &str = "draining";
const WHARF: &str = "wharf";
const MOST_NAME_BYTES: usize = 255;

/// Those that describe the machine. There is always one, since an empty set would replace nothing.
pub struct Attributes(Vec<NodeAttribute>);

impl Attributes {
    pub fn read(conf: &Conf, transient: bool) -> Result<Self, ConfError> {
        let mut attributes = vec![attribute(TRANSIENT, transient)];
        let configured = conf.get("yarn.nodemanager.node-attributes.provider").and_then(|_| conf.get(CONFIGURED));
        for item in configured.iter().flat_map(|list| list.split(':')) {
            let why = match item.split(',').map(str::trim).collect::<Vec<_>>()[..] {
                [name @ (TRANSIENT | DRAINING | WHARF), ..] => format!("Wharf sets `{name}` itself"),
                // For one bad attribute, the ResourceManager would drop them all.
                [name, "STRING", value] if is_word(name, "-_") && (value.is_empty() || is_word(value, "-_.")) => {
                    attributes.push(attribute(name, value));
                    continue;
                }
                _ => "write NAME,STRING,VALUE in letters, digits, `-` and `_`, with `:` between attributes".into(),
            };
            return Err(conf.refuse(CONFIGURED, why));
        }
        Ok(Self(attributes))
    }

    pub fn of_member(&self, draining: bool) -> NodeAttributes {
        let own = [attribute(DRAINING, draining), attribute(WHARF, env!("CARGO_PKG_VERSION"))];
        NodeAttributes { attributes: self.0.iter().cloned().chain(own).collect() }
    }

    /// What stays true of the host once Wharf has left it, perhaps to a stock NodeManager that reports none.
    pub fn left_behind(&self) -> NodeAttributes {
        NodeAttributes { attributes: self.0.clone() }
    }
}

fn attribute(name: &str, value: impl ToString) -> NodeAttribute {
    NodeAttribute {
        key: AttributeKey { prefix: "nm.yarn.io".into(), name: name.into() },
        kind: AttributeType::String.into(),
        value: value.to_string(),
    }
}

fn is_word(text: &str, marks: &str) -> bool {
    text.len() <= MOST_NAME_BYTES
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|each| each.is_ascii_alphanumeric() || marks.contains(each))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attribute_that_the_resourcemanager_would_refuse_or_that_is_wharfs_own_stops_the_start() {
        let read = |list| {
            Attributes::read(
                &Conf::of([("yarn.nodemanager.node-attributes.provider", "config"), (CONFIGURED, list)]),
                true,
            )
        };
        assert_eq!(read("os,STRING,debian-12.1: bare,STRING,").unwrap().left_behind().attributes.len(), 3);
        for list in ["os,STRING,two words", "a.b,STRING,c", "os,debian", "draining,STRING,false"] {
            assert!(read(list).err().unwrap().to_string().starts_with(CONFIGURED), "{list}");
        }
    }
}
