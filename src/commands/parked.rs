//! `walpost parked`. These commands only flag rows: the active relay alone sends, so order holds.

use super::{Tone, say};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::parked::{self, Request};
use crate::postgres::sql::Sql;
use crate::postgres::state;
use crate::text::quoted;

const TITLES: [&str; 4] = ["id", "topic", "key", "size"];

async fn connect(config: &Config) -> Result<Sql> {
    let sql = Sql::connect(config.database()?).await?;
    let slot = &config.names.slot;
    match state::read(&sql, slot).await? {
        Some(_) => Ok(sql),
        None => Err(Error::settings(format!(
            "walpost has not run on slot {slot} in this database. Check WALPOST_SLOT and WALPOST_SHARD"
        ))),
    }
}

pub async fn list(config: &Config, json: bool) -> Result<()> {
    let events = parked::list(&connect(config).await?, &config.names.slot).await?;
    if events.is_empty() && !json {
        say("Nothing is parked.");
    }
    let text = |value: Option<&String>| quoted(value.map(String::as_bytes));
    let cells = |event: &parked::Listed| {
        [
            text(event.id.as_ref()),
            text(Some(&event.topic)),
            text(event.key.as_ref()),
            crate::text::size(event.bytes as u64),
        ]
    };
    let widths = events.iter().map(cells).fold(TITLES.map(str::len), |widths, cells| {
        std::array::from_fn(|at| widths[at].max(cells[at].chars().count()))
    });
    if !json && !events.is_empty() && std::io::IsTerminal::is_terminal(&std::io::stdout()) {
        let titles = TITLES.iter().zip(widths).map(|(title, width)| format!("{title:width$}  "));
        super::say_in_tones(&[(
            Tone::Faint,
            &format!("{:22}{}reason", "parked at", titles.collect::<String>()),
        )]);
    }
    for event in &events {
        if json {
            super::say_json(event);
            continue;
        }
        let padded = cells(event)
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect::<Vec<_>>();
        let request = event
            .request
            .as_ref()
            .map_or(String::new(), |request| format!("[{request} requested] "));
        let tone = if event.cause == "behind" { Tone::Faint } else { Tone::Warning };
        super::say_in_tones(&[
            (Tone::Faint, &event.parked_at),
            (Tone::Plain, &padded.join("  ")),
            (tone, &(request + &event.reason)),
        ]);
    }
    Ok(())
}

/// `ids` is `None` for all events.
pub async fn flag(config: &Config, request: Request, ids: Option<&[String]>) -> Result<()> {
    let sql = connect(config).await?;
    let flagged = parked::flag(&sql, &config.names.slot, request, ids).await?;
    let action = match request {
        Request::Retry => "retry",
        Request::Discard => "discard",
    };
    say(format!("Flagged {} events. The active relay will {action} them.", flagged.len()));
    match ids.into_iter().flatten().find(|id| !flagged.iter().flatten().any(|found| found == *id)) {
        Some(id) => Err(Error::settings(format!(
            "no parked event has the id {}. `walpost parked list` shows those there are",
            quoted(Some(id.as_bytes()))
        ))),
        None => Ok(()),
    }
}
