//! `recover`, `adopt` and `drop`: the commands that change the slot or its record.

use std::time::Duration;

use postgres_protocol::escape::escape_identifier;

use super::say;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::reader::{Reader, Snapshot};
use crate::postgres::slot::{Slot, Walsender};
use crate::postgres::state::{self, Phase, Record};
use crate::postgres::stream::{Item, Stream};
use crate::postgres::{catalog, parked, schema, server};
use crate::relay::start::Primary;
use crate::relay::{self, Goal, tables};
use crate::shutdown::Shutdown;
use crate::source::{Backfill, Catalog};

/// A relay that has just exited, or that a supervisor keeps restarting, holds the slot briefly.
const RELEASE_WAIT: Duration = Duration::from_secs(3);

/// Takes the lock at a moment when no relay holds the slot.
async fn take_over(config: &Config) -> Result<(Primary, Option<Slot>, Option<Record>)> {
    let mut primary = Primary::connect(config).await?;
    let name = &config.names.slot;
    let deadline = tokio::time::Instant::now() + RELEASE_WAIT;
    loop {
        if primary.walsender.try_lock(name).await? {
            let slot = primary.slot(config).await?;
            if slot.as_ref().is_none_or(|slot| slot.active_pid.is_none()) {
                let record = state::read(&primary.sql, name).await?;
                return Ok((primary, slot, record));
            }
        }
        if tokio::time::Instant::now() >= deadline {
            return Err(Error::operator(format!("slot {name} is in use. Stop its reader first")));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[derive(Debug)]
pub struct Recovery {
    pub since: Option<String>,
    pub new_slot: bool,
    pub dry_run: bool,
}

pub async fn recover(config: &Config, recovery: &Recovery) -> Result<()> {
    if !recovery.dry_run {
        config.publishing()?;
    }
    let mut reader = Reader::open(config.database()?, Snapshot::Now).await?;
    let since = match &recovery.since {
        Some(time) => Some(reader.resolve_time(time).await?),
        None => None,
    };
    let catalog = Primary::connect(config).await?.catalog(config).await?;
    let select =
        |table| tables::selection(table, config)?.unpublished().between(since.as_deref(), None);
    let selections = catalog.tables.iter().map(select).collect::<Result<Vec<_>>>()?;
    let rows = reader.count(&selections).await?;
    std::mem::drop(reader);
    let from =
        since.as_ref().map_or(String::new(), |since| format!(" that occurred from {since} on"));
    say(format!("{rows} rows will be sent: all those{from} that are not marked as published."));
    say("Rows that Kafka already has arrive again, with the same id header.");
    say("Events that were missed and whose rows are deleted cannot be brought back.");
    if recovery.dry_run {
        return Ok(());
    }

    let (mut primary, slot, record) = take_over(config).await?;
    server::read(&primary.sql).await?.require_safe()?;
    let name = &config.names.slot;
    let grants = schema::grants(&primary.walsender.settings.user, &catalog.table_names());
    schema::apply(&primary.sql, &schema::mending(&catalog), &grants).await?;
    let had_publication = catalog.publication.is_some();
    let catalog = primary
        .set_up(config, &catalog::read(&primary.sql, &config.names).await?, |_| true)
        .await?;
    let mut source = catalog.accept(Some(&Backfill { since }))?;
    for table in &mut source.tables {
        // Rows that were owed before the gap are still owed, however old.
        if let (Some(owed), Some(backfill)) =
            (owed_backfill(record.as_ref(), &table.name), &mut table.backfill)
        {
            backfill.since = owed.since.min(backfill.since.take());
            say(format!("The unfinished backfill of {} is sent too.", table.name));
        }
    }

    // A slot that can still be read may hold events whose rows are gone, so it is kept.
    let same_publication = record.map_or(had_publication, |record| {
        record.system_id == primary.walsender.system_id
            && record.source.publication_oid == source.publication_oid
    });
    match slot {
        Some(slot) if same_publication && !slot.is_invalidated() && !recovery.new_slot => {
            // A role that may not do this was told to have a DBA do it.
            let _ = schema::refresh_walsenders(&primary.sql).await;
            say(format!("Slot {name} can still be read, so it is kept."));
        }
        Some(_) => primary.walsender.drop_slot(name).await?,
        None => {}
    }
    state::reset(&primary.sql, name, &primary.walsender.system_id, &source, None).await?;
    primary.walsender.unlock().await?;
    std::mem::drop(primary);

    let shutdown = Shutdown::on_signals()?;
    relay::run(config, Goal::Backfill, &shutdown).await?;
    if shutdown.is_requested() {
        return Err(Error::other("interrupted. `walpost run` will finish the recovery"));
    }
    say("Recovered. Start walpost again.");
    Ok(())
}

fn owed_backfill(record: Option<&Record>, table: &str) -> Option<Backfill> {
    record?.source.tables.iter().find(|known| known.name == table)?.backfill.clone()
}

pub async fn adopt(config: &Config) -> Result<()> {
    let (mut primary, slot, record) = take_over(config).await?;
    server::read(&primary.sql).await?.require_safe()?;
    let name = &config.names.slot;
    if slot.as_ref().is_some_and(Slot::is_invalidated) {
        return Err(Error::operator(format!(
            "slot {name} is invalidated, so it cannot be adopted. Run `walpost recover`; with \
             `--since now` it republishes nothing"
        )));
    }
    let catalog = primary.catalog(config).await?;
    let catalog = primary.set_up(config, &catalog, |_| slot.is_none()).await?;
    let mut source = catalog.accept(None)?;
    // A backfill that was owed is no part of the gap.
    for table in &mut source.tables {
        table.backfill = owed_backfill(record.as_ref(), &table.name);
    }
    if slot.is_none() {
        primary.walsender.create_slot(name).await?;
        say(format!("Created slot {name}. Rows inserted before now are not published."));
    }
    let position = primary.slot(config).await?.and_then(|slot| slot.confirmed_flush_lsn);
    let position = position.ok_or_else(state::superseded)?;
    state::reset(&primary.sql, name, &primary.walsender.system_id, &source, Some(position)).await?;
    say(format!("Adopted slot {name} at {position}. Start walpost again."));
    Ok(())
}

pub async fn drop(config: &Config, force: bool) -> Result<()> {
    let (mut primary, slot, record) = take_over(config).await?;
    let names = &config.names;
    let catalog = catalog::read(&primary.sql, names).await?;
    if !force {
        let undelivered = undelivered(config, &primary, slot.as_ref(), record.as_ref(), &catalog);
        if let Some(what) = undelivered.await? {
            return Err(Error::operator(format!(
                "{what}. Run walpost until they are delivered, or give them up with --force"
            )));
        }
    }
    if slot.is_some() {
        primary.walsender.drop_slot(&names.slot).await?;
        say(format!("Dropped slot {}.", names.slot));
    }
    let has_state = schema::has_state(&primary.sql).await?;
    let in_use =
        if has_state { state::remove(&primary.sql, &names.slot).await? } else { Vec::new() };
    let (mut statements, mut dropped) = (String::new(), Vec::new());
    if catalog.publication.is_some_and(|p| p.ours) && !in_use.contains(&names.publication) {
        statements += &format!("DROP PUBLICATION {};\n", escape_identifier(&names.publication));
        dropped.push(format!("Dropped publication {}.", names.publication));
    }
    if has_state && in_use.is_empty() {
        statements += schema::DROP_STATE;
        dropped.push("Dropped the walpost schema.".to_owned());
    }
    schema::apply(&primary.sql, &statements, "").await?;
    dropped.iter().for_each(say);
    say("The outbox table is untouched.");
    Ok(())
}

async fn undelivered(
    config: &Config,
    primary: &Primary,
    slot: Option<&Slot>,
    record: Option<&Record>,
    catalog: &Catalog,
) -> Result<Option<String>> {
    let unknown = || Ok(Some("there is a gap, so events may be undelivered".to_owned()));
    if let Some(record) = record {
        let parked = parked::count(&primary.sql, &config.names.slot).await?.events;
        if parked > 0 {
            return Ok(Some(format!("{parked} events are parked")));
        } else if record.phase != Phase::Streaming {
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
            let holds = slot_holds_events(config, primary, catalog).await?;
            Ok(holds.then(|| "the slot holds undelivered events".to_owned()))
        }
    }
}

/// Reads the slot to the present, confirming nothing.
async fn slot_holds_events(config: &Config, primary: &Primary, catalog: &Catalog) -> Result<bool> {
    let now = server::read(&primary.sql).await?.flushed;
    let mut walsender = Walsender::connect(&primary.walsender.settings).await?;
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
