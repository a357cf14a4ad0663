//! The commands other than `run`.

pub mod init;
pub mod migrate;
pub mod parked;
pub mod repair;
pub mod replay;

use std::io::Write;

use crate::text;

/// Prints a line of results. A reader that has gone away is not an error.
pub fn say(line: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", text::printable(line.as_ref()));
}

pub fn say_lines(lines: &str) {
    lines.lines().for_each(say);
}

/// Prints one line of JSON, in which what could steer a terminal is escaped as JSON allows.
pub fn say_json(value: &impl serde::Serialize) {
    let json = serde_json::to_string(value).unwrap_or_default();
    let escape = |c: char| match text::is_printable(c) {
        true => c.to_string(),
        false => format!("\\u{:04x}", u32::from(c)),
    };
    say(json.chars().map(escape).collect::<String>());
}
