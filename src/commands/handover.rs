//! `adopt` and `recover` with `WALPOST_SOURCE=poll`: from the log, or from nothing, to polling.

use std::collections::HashSet;

use super::repair::{Recovery, take_over};
use super::say;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::reader::{Reader, Selection, Snapshot};
use crate::postgres::sql::Sql;
use crate::postgres::{parked, schema};
use crate::progress::Progress;
use crate::relay::delivery::cleanup::{Cleanup, Fate};
use crate::relay::survey::Survey;
use crate::relay::{self, Goal, tables};
use crate::shutdown::Shutdown;

/// Polling goes on from here without sending old rows again.
pub async fn adopt(config: &Config) -> Result<()> {
    let (sql, survey, unmarked) = look(config).await?;
    let is_marked =
        survey.is_polled || survey.record.as_ref().is_some_and(|record| record.source.marked);
    // The log is read past this snapshot, so each row in it is published, or parked, before it is marked.
    let reader = match is_marked {
        true => None,
        false => Some(Reader::open(config.database()?, Snapshot::Held).await?),
    };
    let is_caught_up = catch_up(config, &survey).await?;
    if let Some(reader) = reader {
        if !is_caught_up && (survey.record.is_some() || survey.slot.is_some()) {
            return Err(Error::operator(
                "the slot is gone or has a gap, so some unmarked rows may never have been sent. Run \
                 `walpost recover` to send them all, or first mend the gap with WALPOST_SOURCE=wal",
            ));
        }
        let rows = mark(config, &sql, &survey, reader, &unmarked).await?;
        say(format!("Took {rows} rows as published."));
    }
    switch(config, &sql, &survey).await
}

/// Polling sends every row that is not marked.
pub async fn recover(config: &Config, recovery: &Recovery) -> Result<()> {
    if recovery.since.is_some() || recovery.new_slot {
        return Err(Error::settings(
            "polling sends every unmarked row and has no slot. Leave out --since and --new-slot",
        ));
    }
    let (sql, survey, unmarked) = look(config).await?;
    let rows = Reader::open(config.database()?, Snapshot::Now).await?.count(&unmarked).await?;
    say(format!("{rows} rows will be sent: all those that are not marked as published."));
    if recovery.dry_run {
        return Ok(());
    }
    catch_up(config, &survey).await?;
    switch(config, &sql, &survey).await
}

async fn look(config: &Config) -> Result<(Sql, Survey, Vec<Selection>)> {
    let sql = Sql::connect(config.database()?).await?;
    let survey = Survey::take(&sql, config).await?;
    survey.catalog.require_tables()?;
    survey.require_no_other_slot(&config.names.slot)?;
    let unmarked = |table| {
        tables::queue(table, config).and(Ok(tables::selection(table, config)?.unpublished()))
    };
    let unmarked = survey.catalog.tables.iter().map(unmarked).collect::<Result<_>>()?;
    Ok((sql, survey, unmarked))
}

/// Publishes what the slot holds, whose rows may be gone. Returns false if it cannot be read.
async fn catch_up(config: &Config, survey: &Survey) -> Result<bool> {
    if survey.slot.is_none() || survey.is_polled {
        return Ok(false);
    }
    if survey.log_problems(config, None).iter().any(Error::is_gap) {
        say("The slot has a gap, so it is not read.");
        return Ok(false);
    }
    // A relay that is still running would be waited for without end.
    take_over(config).await?.0.walsender.unlock().await?;
    let shutdown = Shutdown::on_signals()?;
    relay::run(config, Goal::CatchUp, &shutdown).await?;
    match shutdown.is_requested() {
        true => Err(Error::other("interrupted. Run the command again")),
        false => Ok(true),
    }
}

async fn mark(
    config: &Config,
    sql: &Sql,
    survey: &Survey,
    mut reader: Reader,
    rows: &[Selection],
) -> Result<u64> {
    let unpublished = match schema::has_state(sql).await? {
        true => parked::unpublished_ids(sql, &config.names.slot).await?,
        false => HashSet::new(),
    };
    let mut cleanup = Cleanup::open(config, config.database()?, &survey.catalog, None).await?;
    let (mut marked, mut progress) = (0, Progress::of_rows("marking"));
    reader.start(rows).await?;
    while !(reader.is_finished() && cleanup.is_idle()) {
        tokio::select! {
            biased;
            done = cleanup.work() => marked += done?.len() as u64,
            received = reader.receive(), if cleanup.has_room() && !reader.is_finished() => {
                received?;
                while let Some(event) = reader.next()? {
                    if event.id().is_some_and(|id| !unpublished.contains(id)) {
                        cleanup.add((), &event, None, Fate::Released);
                    }
                }
            }
        }
        progress.report(marked, 0);
    }
    Ok(marked)
}

async fn switch(config: &Config, sql: &Sql, survey: &Survey) -> Result<()> {
    let name = &config.names.slot;
    let primary = if survey.slot.is_some() { Some(take_over(config).await?.0) } else { None };
    relay::poll::set_up(sql, config, survey).await?;
    if let Some(mut primary) = primary {
        primary.walsender.drop_slot(name).await?;
        say(format!("Dropped slot {name}."));
    }
    say("Ready to poll. Start walpost.");
    Ok(())
}
