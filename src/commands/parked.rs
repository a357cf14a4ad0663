//! `walpost parked`. These commands only flag rows: the active relay alone sends, so order holds.

use super::say;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::parked::{self, Request};
use crate::postgres::sql::Sql;
use crate::postgres::state;
use crate::text::quoted;

async fn connect(config: &Config) -> Result<Sql> {
    let sql = Sql::connect(config.database()?).await?;
    let slot = &config.names.slot;
    match state::read(&sql, slot).await? {
        Some(_) => Ok(sql),
        None => Err(Error::settings(format!(
            "walpost has not run on slot {slot} in this database. Check WALPOST_SLOT"
        ))),
    }
}

pub async fn list(config: &Config, json: bool) -> Result<()> {
    let events = parked::list(&connect(config).await?, &config.names.slot).await?;
    if events.is_empty() && !json {
        say("Nothing is parked.");
    }
    for event in events {
        if json {
            super::say_json(&event);
            continue;
        }
        let text = |value: &Option<String>| quoted(value.as_deref().map(str::as_bytes));
        say(format!(
            "{}  id {}  topic {}  key {}  {} bytes  {}{}",
            event.parked_at,
            text(&event.id),
            quoted(Some(event.topic.as_bytes())),
            text(&event.key),
            event.bytes,
            event.request.map_or(String::new(), |request| format!("[{request} requested]  ")),
            event.reason,
        ));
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
