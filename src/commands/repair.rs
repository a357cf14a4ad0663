//! `recover` and `adopt`: the commands that mend the slot and its record.

use std::time::Duration;

use super::say;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::reader::{Reader, Snapshot};
use crate::postgres::slot::Slot;
use crate::postgres::state::{self, Record};
use crate::postgres::{catalog, crew, schema, server};
use crate::relay::wal::start::Primary;
use crate::relay::{self, Goal, tables};
use crate::shutdown::Shutdown;
use crate::source::Backfill;

/// A relay that has just exited, or that a supervisor keeps restarting, holds the slot briefly.
const RELEASE_WAIT: Duration = Duration::from_secs(3);

/// Takes the lock at a moment when no relay holds the slot.
pub(super) async fn take_over(config: &Config) -> Result<(Primary, Option<Slot>, Option<Record>)> {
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

    let (mut primary, slot, mut record) = take_over(config).await?;
    server::read(&primary.sql).await?.require_safe()?;
    let name = &config.names.slot;
    // The workers' record says nothing of a slot.
    if record.take_if(|record| record.source.polled).is_some() {
        crew::require_stopped(&primary.sql, name).await?;
    }
    let grants = tables::grants(config, &catalog.table_names());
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
    if record.as_ref().is_some_and(|record| record.source.polled) {
        return Err(Error::operator(
            "these tables were polled, and adopting would pass over their unpublished rows. To go to \
             the log, stop the workers and start walpost with WALPOST_AFTER_PUBLISH=mark",
        ));
    }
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
