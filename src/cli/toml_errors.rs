//! What the TOML parser says of a job file or a config file, made fit to show.

use toml::de::Error;

pub fn offset(error: &Error) -> usize {
    error.span().map_or(0, |span| span.start)
}

/// A syntax error's offset, the key on its line and its cause, but never the value, which may be a secret.
pub fn syntax(text: &str, error: &Error) -> (usize, Option<String>, String) {
    let at = text.floor_char_boundary(offset(error));
    let line = text[text[..at].rfind('\n').map_or(0, |end| end + 1)..].lines().next().unwrap_or_default();
    let is_key = |key: &&str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let key = line.split_once('=').map(|(key, _)| key.trim()).filter(is_key);
    // These come with text that is copied from a web page, and the parser's complaint would not point to them.
    let lookalike = line.chars().find(|c| !c.is_ascii() && (c.is_whitespace() || "\u{200b}‘’“”".contains(*c)));
    let hint = lookalike.map(|c| format!("; the line holds U+{:04X}, which is not a plain space or quote", c as u32));
    (at, key.map(String::from), error.message().to_owned() + &hint.unwrap_or_default())
}
