//! What the pages that the ResourceManager links to have in common.

const STYLE: &str = ":root{color-scheme:light dark}body{font:15px system-ui;margin:2em}h1{font-size:1.2em}\
                     td,th{text-align:left;padding:.2em 1.5em .2em 0}pre{white-space:pre-wrap;overflow-wrap:anywhere}";

/// Works on bytes, as a piece of a log may end inside a character.
pub fn escape(bytes: &[u8]) -> Vec<u8> {
    let escaped = bytes.iter().flat_map(|byte| match byte {
        b'<' => b"&lt;",
        b'&' => &b"&amp;"[..],
        _ => std::slice::from_ref(byte),
    });
    escaped.copied().collect()
}

/// For the content of an element, and never for an attribute.
pub fn text(text: &str) -> String {
    String::from_utf8_lossy(&escape(text.as_bytes())).into()
}

pub fn top(title: &str) -> String {
    let title = text(title);
    format!("<!doctype html><html lang=en><title>{title}</title><style>{STYLE}</style><h1>{title}</h1>")
}
