//! Writing for people and for scripts. Users' text never reaches a terminal as a control sequence.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use serde::Serialize;
use tabwriter::TabWriter;

use super::{Error, Result};
use crate::{
    model::{Stream, Text, Timestamp},
    platform::{clock, terminal},
};

/// Bytes as they are, at once.
pub fn write(stream: Stream, bytes: &[u8]) -> Result {
    let written = match stream {
        Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    };
    written.map_err(Error::Output)
}

/// One line of result.
pub fn line(text: impl Display) -> Result {
    write(Stream::Stdout, format!("{}\n", escape(text)).as_bytes())
}

/// One line on stderr. If that is closed, there is nobody to tell.
pub fn note(text: impl Display) {
    write(Stream::Stderr, format!("wharf: {}\n", escape(text)).as_bytes()).ok();
}

/// Indented on a terminal, and otherwise on one line.
pub fn json(value: &impl Serialize) -> Result {
    if io::stdout().is_terminal() { encoded(serde_json::to_vec_pretty(value)) } else { json_line(value) }
}

pub fn json_line(value: &impl Serialize) -> Result {
    encoded(serde_json::to_vec(value))
}

fn encoded(json: serde_json::Result<Vec<u8>>) -> Result {
    let mut bytes = json.expect("a view has only strings for keys");
    bytes.push(b'\n');
    write(Stream::Stdout, &bytes)
}

/// Spells out control characters, and those that reorder text.
pub fn escape(text: impl Display) -> String {
    let mut escaped = String::new();
    for character in text.to_string().chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// A command with the bounds of its arguments made plain.
pub fn command(words: &[Text]) -> String {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-+=%@:,./".contains(byte);
    let quote = |word: &Text| match str::from_utf8(&word.0) {
        Ok(text) if !text.is_empty() && word.0.iter().all(plain) => text.to_owned(),
        Ok(text) if !text.contains('\'') => format!("'{text}'"),
        _ => format!("{word:?}"),
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// The two largest units: `0.3s`, `42s`, `5m07s`, `3h20m`, `2d04h`.
pub fn duration(length: Duration) -> String {
    match length.as_secs() {
        0..10 => format!("{:.1}s", length.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3_600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3_600..86_400 => format!("{}h{:02}m", seconds / 3_600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3_600 % 24),
    }
}

pub fn seconds(count: f64) -> String {
    duration(Duration::try_from_secs_f64(count).unwrap_or_default())
}

/// From `start` to `end`, or to now.
pub fn elapsed(start: Timestamp, end: Option<Timestamp>) -> String {
    duration(end.unwrap_or_else(clock::wall).since(start))
}

/// `2030-01-31T12:00:00Z (5m07s ago)`.
pub fn time(then: Timestamp) -> String {
    format!("{} ({} ago)", humantime::format_rfc3339_seconds(then.into()), elapsed(then, None))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// `1 task`, `2 tasks`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Aligned columns.
#[derive(Default)]
pub struct Table(String);

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self(headings.join("\t") + "\n")
    }

    pub fn row(&mut self, cells: &[&dyn Display]) {
        self.0 += &(cells.iter().map(escape).collect::<Vec<_>>().join("\t") + "\n");
    }

    /// A row of a two-column description.
    pub fn field(&mut self, label: &str, value: impl Display) {
        self.row(&[&label, &value]);
    }

    /// A field that is left out when it has no value.
    pub fn optional(&mut self, label: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.field(label, value));
    }

    pub fn blank_line(&mut self) {
        self.0.push('\n');
    }

    pub fn render(&self) -> String {
        let mut writer = TabWriter::new(Vec::new()).minwidth(0).padding(2);
        let aligned = writer.write_all(self.0.as_bytes()).ok().and_then(|()| writer.into_inner().ok());
        let aligned = aligned.expect("writing to memory can't fail");
        String::from_utf8_lossy(&aligned).lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
    }

    pub fn print(&self) -> Result {
        write(Stream::Stdout, self.render().as_bytes())
    }

    /// On a terminal, cuts each row at the edge so that the columns stay readable.
    pub fn print_clipped(&self) -> Result {
        let Some(size) = terminal::size(io::stdout()) else { return self.print() };
        let clipped: String = self.render().lines().map(|line| clip(line, size.columns) + "\n").collect();
        write(Stream::Stdout, clipped.as_bytes())
    }
}

pub fn clip(line: &str, columns: u16) -> String {
    match line.chars().nth(columns.into()) {
        Some(_) => line.chars().take(usize::from(columns).saturating_sub(1)).chain(['…']).collect(),
        None => line.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_stays_in_its_cell() {
        let mut table = Table::new(&["A", "B"]);
        table.row(&[&"x\ty\n", &"\u{1b}[2J\u{9b}\u{202e}日本"]);
        assert_eq!(table.render(), "A       B\nx\\ty\\n  \\u{1b}[2J\\u{9b}\\u{202e}日本\n");
    }

    #[test]
    fn a_command_shows_where_each_argument_ends() {
        let words = ["sh", "-c", "echo $X", "", "it's"].map(Text::from);
        assert_eq!(command(&words), r#"sh -c 'echo $X' '' "it's""#);
        assert_eq!(command(&[Text(vec![0xff])]), r#""\xFF""#);
    }
}
