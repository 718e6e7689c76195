//! The `*-site.xml` format.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use roxmltree::{Document, Node, ParsingOptions};

use super::ConfError;

const XINCLUDE: &str = "http://www.w3.org/2001/XInclude";
/// Stops a file that includes itself.
const MAX_INCLUDE_DEPTH: usize = 16;

pub(super) struct Property {
    pub name: String,
    /// A property with no value sets nothing, but can still be final.
    pub value: Option<String>,
    pub is_final: bool,
}

/// The properties of a file and of those it includes, in order. `None` if there is no such file.
pub(super) fn read(path: &Path, depth: usize) -> Result<Option<Vec<Property>>, ConfError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(|source| ConfError::Read { path: path.into(), source })?,
    };
    let text = String::from_utf8_lossy(&bytes);
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(text.trim_start(), options)
        .map_err(|source| ConfError::Xml { path: path.into(), source })?;
    let mut properties = Vec::new();
    collect(document.root(), path, depth, &mut properties)?;
    Ok(Some(properties))
}

fn collect(parent: Node, path: &Path, depth: usize, into: &mut Vec<Property>) -> Result<(), ConfError> {
    for node in parent.children().filter(Node::is_element) {
        if node.has_tag_name((XINCLUDE, "include")) {
            include(node, path, depth, into)?;
        } else if node.has_tag_name("property") {
            into.extend(field(node, "name").map(|name| Property {
                name: name.trim().into(),
                value: field(node, "value").filter(|value| !value.is_empty()),
                is_final: field(node, "final").is_some_and(|word| word.trim() == "true"),
            }));
        } else {
            collect(node, path, depth, into)?;
        }
    }
    Ok(())
}

fn include(node: Node, path: &Path, depth: usize, into: &mut Vec<Property>) -> Result<(), ConfError> {
    let href = node.attribute("href").unwrap_or_default();
    let refuse = |why| ConfError::Include { path: path.into(), href: href.into(), why };
    if depth == MAX_INCLUDE_DEPTH {
        return Err(refuse("the includes form a loop"));
    }
    let target = match url::Url::parse(href) {
        Ok(url) => url.to_file_path().map_err(|()| refuse("only local files can be included"))?,
        Err(_) => PathBuf::from(href),
    };
    match read(&path.with_file_name(target), depth + 1)? {
        Some(properties) => into.extend(properties),
        None => {
            let fallback = node.children().find(|child| child.has_tag_name((XINCLUDE, "fallback")));
            collect(fallback.ok_or_else(|| refuse("there is no such file, and no fallback"))?, path, depth, into)?;
        }
    }
    Ok(())
}

/// Hadoop takes each part of a property as a child element or as an attribute.
fn field(property: Node, name: &str) -> Option<String> {
    match property.children().find(|child| child.has_tag_name(name)) {
        Some(element) => Some(element.children().filter(Node::is_text).filter_map(|text| text.text()).collect()),
        None => property.attribute(name).map(String::from),
    }
}
