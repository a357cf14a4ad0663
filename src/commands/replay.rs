//! `walpost replay`. It reads the table and writes to Kafka, and touches neither slot nor state.

use std::time::Duration;

use super::say;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::reader::{Reader, Selection, Snapshot};
use crate::postgres::sql::Sql;
use crate::postgres::{catalog, parked, schema};
use crate::publisher::{Publisher, Standing, Verdict};
use crate::relay::tables;

const NAMED_EVENTS: u64 = 20;

#[derive(Debug)]
pub struct Rows {
    pub ids: Vec<String>,
    pub since: Option<String>,
    pub until: Option<String>,
}

pub async fn run(config: &Config, rows: &Rows, dry_run: bool) -> Result<()> {
    let database = config.database()?;
    let sql = Sql::connect(database).await?;
    let catalog = catalog::read(&sql, &config.names).await?;
    catalog.require_tables()?;
    let select = |table| {
        let timed = tables::selection(table, config)?
            .between(rows.since.as_deref(), rows.until.as_deref())?;
        Ok(if rows.ids.is_empty() { timed } else { timed.with_ids(&rows.ids) })
    };
    let selections: Vec<Selection> = catalog.tables.iter().map(select).collect::<Result<_>>()?;

    let mut reader = Reader::open(database, Snapshot::Now).await?;
    let total = reader.count(&selections).await?;
    say(format!("{total} rows match."));
    let distinct: std::collections::HashSet<&String> = rows.ids.iter().collect();
    if total < distinct.len() as u64 {
        let scope = if config.names.shard.is_some() { " of this shard" } else { "" };
        return Err(Error::settings(format!(
            "some of those ids match no row{scope}, so nothing was sent"
        )));
    }
    if dry_run {
        return Ok(());
    }

    let mut publisher = Publisher::new(config.publishing()?, Default::default(), None)?;
    if schema::has_state(&sql).await? {
        // A row must not overtake the parked events of its key.
        let queues = parked::queues(&sql, &config.names.slot, &rows.ids).await?;
        queues.iter().for_each(|queue| publisher.close(queue));
    }
    drop(sql);
    reader.start(&selections).await?;
    let rejected = publish(reader, publisher, total, database.timeout * 3).await?;
    say(format!("Published {} rows.", total - rejected));
    match rejected {
        0 => Ok(()),
        _ => Err(Error::other(format!("{rejected} rows could not be published"))),
    }
}

/// Returns how many rows were rejected.
async fn publish(
    mut reader: Reader,
    mut publisher: Publisher<()>,
    total: u64,
    patience: Duration,
) -> Result<u64> {
    let (mut done, mut rejected) = (0, 0);
    let mut progress = crate::progress::Progress::of_rows("replaying");
    let mut last_progress = tokio::time::Instant::now();
    while !(reader.is_finished() && publisher.is_idle()) {
        let may_read = publisher.has_room(0) && !reader.is_finished();
        tokio::select! {
            biased;
            ready = tokio::time::timeout(Duration::from_secs(1), publisher.ready()) => {
                ready.unwrap_or(Ok(())).and_then(|()| publisher.advance())?;
            }
            received = reader.receive(), if may_read => {
                received?;
                publisher.read_clock();
                while publisher.has_room(0) && let Some(event) = reader.next()? {
                    publisher.submit(event, (), Standing::New);
                }
            }
        }
        if publisher.is_idle() {
            last_progress = tokio::time::Instant::now();
        }
        while let Some(verdict) = publisher.next_verdict() {
            last_progress = tokio::time::Instant::now();
            done += 1;
            if let Verdict::Rejected((), rejection) = verdict {
                rejected += 1;
                if rejected <= NAMED_EVENTS {
                    tracing::warn!("{rejection}");
                }
            }
        }
        progress.report(done, total);
        // The snapshot keeps vacuum from its work.
        if last_progress.elapsed() > patience {
            return Err(Error::other(format!(
                "Kafka has acknowledged nothing for {patience:?}. Run this again when it is back"
            )));
        }
    }
    Ok(rejected)
}
