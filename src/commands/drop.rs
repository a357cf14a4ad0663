//! `walpost drop`.

use postgres_protocol::escape::escape_identifier;

use super::repair::take_over;
use super::say;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::slot::Walsender;
use crate::postgres::sql::Sql;
use crate::postgres::state::{self, Phase};
use crate::postgres::stream::{Item, Stream};
use crate::postgres::{parked, schema, slot};
use crate::relay::survey::Survey;

pub async fn run(config: &Config, force: bool) -> Result<()> {
    let (sql, names) = (Sql::connect(config.database()?).await?, &config.names);
    // Polling may have no right to a replication connection.
    let mut primary =
        match config.polling.is_none() || slot::read(&sql, &names.slot).await?.is_some() {
            true => Some(take_over(config).await?.0),
            false => None,
        };
    let survey = Survey::take(&sql, config).await?;
    survey.require_no_workers(&sql, config).await?;
    let is_unmarked = survey.record.as_ref().is_some_and(|record| !record.source.marked);
    if is_unmarked && config.polling.is_some() && !force {
        return Err(Error::operator(
            "published rows are unmarked, and polling would then send them again. Run `walpost \
             adopt` instead, or accept that with --force",
        ));
    }
    if !force && let Some(what) = undelivered(config, &sql, &survey).await? {
        return Err(Error::operator(format!(
            "{what}. Run walpost until they are delivered, or give them up with --force"
        )));
    }
    if let Some(primary) = primary.as_mut().filter(|_| survey.slot.is_some()) {
        primary.walsender.drop_slot(&names.slot).await?;
        say(format!("Dropped slot {}.", names.slot));
    }
    let has_state = schema::has_state(&sql).await?;
    let in_use = if has_state { state::remove(&sql, &names.slot).await? } else { Vec::new() };
    let (mut statements, mut dropped) = (String::new(), Vec::new());
    if survey.catalog.publication.is_some_and(|p| p.ours) && !in_use.contains(&names.publication) {
        statements += &format!("DROP PUBLICATION {};\n", escape_identifier(&names.publication));
        dropped.push(format!("Dropped publication {}.", names.publication));
    }
    if has_state && in_use.is_empty() {
        statements += schema::DROP_STATE;
        dropped.push("Dropped the walpost schema.".to_owned());
    }
    schema::apply(&sql, &statements, "").await?;
    dropped.iter().for_each(say);
    let others: Vec<&str> =
        survey.known_slots.iter().filter(|slot| **slot != names.slot).map(String::as_str).collect();
    if !others.is_empty() {
        say(format!(
            "These remain, under another WALPOST_SLOT or WALPOST_SHARD: {}.",
            others.join(", ")
        ));
    }
    say("The outbox table is untouched.");
    if is_unmarked {
        say(
            "Its published rows are not marked, so a new first start, or polling, would send them again.",
        );
    }
    Ok(())
}

async fn undelivered(config: &Config, sql: &Sql, survey: &Survey) -> Result<Option<String>> {
    let unknown = || Ok(Some("there is a gap, so events may be undelivered".to_owned()));
    let (slot, catalog) = (survey.slot.as_ref(), &survey.catalog);
    if survey.has_run()
        && let parked @ 1.. = parked::count(sql, &config.names.slot).await?.events
    {
        return Ok(Some(format!("{parked} events are parked")));
    }
    if let Some(record) = &survey.record {
        if record.phase != Phase::Streaming {
            return Ok(Some("rows from before the slot are not all published".to_owned()));
        } else if slot.is_none_or(|slot| slot.confirmed_flush_lsn > Some(record.witness))
            || record.source.require_no_gap(catalog).is_err()
        {
            return unknown();
        }
    }
    match slot {
        None => Ok(None),
        Some(slot) if slot.is_invalidated() || !catalog.missing.is_empty() => unknown(),
        Some(_) => {
            let holds = slot_holds_events(config, survey).await?;
            Ok(holds.then(|| "the slot holds undelivered events".to_owned()))
        }
    }
}

/// Reads the slot to the present, confirming nothing.
async fn slot_holds_events(config: &Config, survey: &Survey) -> Result<bool> {
    let (now, catalog) = (survey.server.flushed, &survey.catalog);
    let mut walsender = Walsender::connect(config.database()?).await?;
    Stream::request(&mut walsender, &config.names).await?;
    let mut stream = Stream::new(walsender);
    while stream.received() < now {
        stream.idle().await?;
        while let Some(item) = stream.next()? {
            let is_event = match item {
                Item::Insert { oid, .. } => catalog.tables.iter().any(|table| table.oid == oid),
                Item::Logical(message) => config.message_prefixes.accept(&message.prefix),
                _ => false,
            };
            if is_event {
                return Ok(true);
            }
        }
    }
    stream.close().await?;
    Ok(false)
}
