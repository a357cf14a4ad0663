//! Publishes rows that the slot will never send.

use super::engine::Engine;
use crate::config::Config;
use crate::error::Result;
use crate::postgres::reader::{Reader, Selection, Snapshot};
use crate::postgres::schema;
use crate::postgres::settings::Settings;
use crate::postgres::sql::Sql;
use crate::progress::Progress;
use crate::relay::tables;
use crate::source::{Source, Unseen};

/// The rows that were in the tables before the slot. `reader` is the new slot's own snapshot.
pub async fn earlier_rows(
    engine: &mut Engine<'_>,
    database: &Settings,
    selections: &[Selection],
    mut reader: Option<Reader>,
) -> Result<()> {
    let tables = selections.iter().map(Selection::table).collect::<Vec<_>>().join(", ");
    tracing::info!("publishing the rows that are already in {tables}");
    let rows = loop {
        let opened = match reader.take() {
            Some(reader) => Some(reader),
            None => engine.beside(Reader::open(database, Snapshot::AfterOpenTransactions)).await?,
        };
        let Some(opened) = opened else { return Ok(()) };
        if let Some(rows) = publish(engine, database, opened, selections).await? {
            break rows;
        }
    };
    engine.record(|source| source.tables.iter_mut().for_each(|t| t.backfill = None)).await?;
    tracing::info!("backfilled {rows} rows");
    Ok(())
}

/// The rows of partitions that joined a table, or the log, with rows in them.
///
/// Some of those rows are in the log too. The stream passes the snapshot first, so they arrive in
/// commit order and come from the table only as duplicates.
pub async fn unseen_rows(
    engine: &mut Engine<'_>,
    config: &Config,
    database: &Settings,
    (unseen, next): (Vec<Unseen>, Source),
) -> Result<()> {
    engine.catch_up().await?;
    let open = async {
        if unseen.iter().any(|unseen| unseen.written_from.is_none()) {
            schema::refresh_walsenders(&Sql::connect(database).await?).await?;
        }
        let mut reader = Reader::open(database, Snapshot::Now).await?;
        let mut selections = Vec::new();
        for unseen in &unseen {
            let bounds = reader.bounds(unseen.leaf.identity.oid).await?;
            selections.push(
                tables::selection(&unseen.table, config)?.unpublished().in_leaf(unseen, bounds),
            );
        }
        Ok((reader, selections))
    };
    let Some((reader, selections)) = engine.beside(open).await? else { return Ok(()) };
    engine.catch_up().await?;
    if engine.shutdown.is_requested() {
        return Ok(());
    }
    let Some(rows) = publish(engine, database, reader, &selections).await? else { return Ok(()) };
    engine.record(|source| *source = next).await?;
    if rows > 0 {
        let names: Vec<&str> = unseen.iter().map(|unseen| unseen.leaf.name.as_str()).collect();
        tracing::info!(
            "published {rows} rows of {} that may have bypassed the log",
            names.join(", ")
        );
    }
    Ok(())
}

/// Returns the number of rows, or `None` if Kafka stalled and the reading must start over.
/// A shutdown does not end it: stopping half-way would send every row twice.
async fn publish(
    engine: &mut Engine<'_>,
    database: &Settings,
    mut reader: Reader,
    selections: &[Selection],
) -> Result<Option<u64>> {
    let patience = database.timeout * 3;
    let mut rows = 0;
    let mut progress = Progress::of_rows("backfilling");
    let estimate = selections.iter().map(|selection| selection.estimate).sum();
    let mut last_row = tokio::time::Instant::now();
    reader.start(selections).await?;
    while !reader.is_finished() {
        if engine.delivery.has_room() {
            if engine.turn(false, reader.receive()).await?.transpose()?.is_none() {
                continue;
            }
            let read_at = engine.delivery.publisher.read_clock();
            while engine.delivery.has_room()
                && let Some(event) = reader.next()?
            {
                engine.delivery.submit(event, read_at);
                rows += 1;
            }
            last_row = tokio::time::Instant::now();
            progress.report(rows, estimate);
        } else if last_row.elapsed() < patience {
            engine.turn(false, std::future::pending::<()>()).await?;
        } else {
            tracing::warn!(
                "the backfill has stalled for {patience:?} and gives up its snapshot, so that \
                 vacuum can run. It starts over when events flow again"
            );
            drop(reader);
            engine.wait_until(|engine| engine.delivery.is_settled()).await?;
            return Ok(None);
        }
    }
    Ok(Some(rows))
}
