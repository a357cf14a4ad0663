//! The log, on standard error.

use std::io::{IsTerminal, Write};

use crate::error::Error;
use crate::{progress, text};

#[derive(Clone, Copy)]
pub struct Settings {
    pub level: tracing::Level,
    pub json: bool,
}

pub fn start(settings: Settings) {
    let is_terminal = std::io::stderr().is_terminal();
    let writer = move || {
        let _ = write!(std::io::stderr(), "{}", if is_terminal { progress::ERASE } else { "" });
        std::io::stderr()
    };
    let log = tracing_subscriber::fmt()
        .with_max_level(settings.level)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(writer);
    if settings.json {
        return log.json().flatten_event(true).init();
    }
    // Messages quote names and ids that users chose, so every line is escaped here.
    let escaped = tracing_subscriber::fmt::format::debug_fn(|writer, _, value| {
        writer.write_str(&text::printable(&format!("{value:?}")))
    });
    log.fmt_fields(escaped).init();
}

/// The error that ends the program.
pub fn last_words(error: &Error, json: bool) {
    if json {
        return tracing::error!(exit_code = error.exit_code(), sql = error.sql(), "{error}");
    }
    let message = format!("walpost: {error}");
    for line in [message.as_str()].into_iter().chain(error.sql().into_iter().flat_map(str::lines)) {
        let _ = writeln!(std::io::stderr(), "{}", text::printable(line));
    }
}
