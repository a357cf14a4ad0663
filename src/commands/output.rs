//! Results, on standard output: coloured on a terminal, plain in a pipe, and never able to steer one.

use std::io::{IsTerminal, Write};

use crate::text;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain = 0,
    Faint = 2,
    Bad = 31,
    Good = 32,
    Warning = 33,
}

/// Prints the cells on one line. Returns false if the reader has gone away, which is no error.
pub fn say_in_tones(cells: &[(Tone, &str)]) -> bool {
    let colours = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|flag| flag.is_empty());
    let paint = |(tone, cell): &(Tone, &str)| match text::printable(cell) {
        cell if colours && *tone != Tone::Plain => format!("\x1b[{}m{cell}\x1b[0m", *tone as u8),
        cell => cell,
    };
    writeln!(std::io::stdout(), "{}", cells.iter().map(paint).collect::<Vec<_>>().join("  "))
        .is_ok()
}

pub fn say(line: impl AsRef<str>) {
    say_in_tones(&[(Tone::Plain, line.as_ref())]);
}

pub fn say_lines(lines: &str) {
    lines.lines().for_each(say);
}

/// Prints one line of JSON, in which what could steer a terminal is escaped as JSON allows.
pub fn say_json(value: &impl serde::Serialize) -> bool {
    let mut line = String::new();
    for c in serde_json::to_string(value).unwrap_or_default().chars() {
        match text::is_printable(c) {
            true => line.push(c),
            false => line += &format!("\\u{:04x}", u32::from(c)),
        }
    }
    say_in_tones(&[(Tone::Plain, &line)])
}
