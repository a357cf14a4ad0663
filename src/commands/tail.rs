//! `walpost tail`: the records that new events would become, from a temporary slot or the tables.

use base64::Engine as _;
use serde_json::{Value, json};

use super::{Tone, say_in_tones, say_json};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::postgres::catalog::{self, Names};
use crate::postgres::reader::{Reader, Snapshot};
use crate::postgres::server;
use crate::postgres::sql::Sql;
use crate::postgres::stream::{Item, Stream};
use crate::record::Record;
use crate::relay::tables;
use crate::relay::wal::feed::Feed;
use crate::relay::wal::start::Primary;
use crate::route::{Event, Router};

/// Ends after `count` records, or when its reader goes away.
pub async fn run(config: &Config, json: bool, count: Option<u64>) -> Result<()> {
    let mut printer = Printer { router: Router::default(), json, left: count.unwrap_or(u64::MAX) };
    match config.polling {
        Some(_) => follow_tables(config, &mut printer).await,
        None => follow_log(config, &mut printer).await,
    }
}

struct Printer {
    router: Router,
    json: bool,
    left: u64,
}

impl Printer {
    fn show(&mut self, event: &Event) {
        let record = self.router.route(event);
        let is_read = if self.json { say_json(&as_json(record)) } else { print(record) };
        self.left = if is_read { self.left - 1 } else { 0 };
    }
}

/// Workers change a row's status at once, so new rows are found by the column that orders them.
async fn follow_tables(config: &Config, printer: &mut Printer) -> Result<()> {
    let database = config.database()?;
    let catalog = catalog::read(&Sql::connect(database).await?, &config.names).await?;
    catalog.require_tables()?;
    let mut followed = Vec::new();
    for table in &catalog.tables {
        let (plan, rows) =
            (tables::plan(table, &config.routing)?, tables::selection(table, config)?);
        let column = config.reading.order(&plan)?.map(str::to_owned).ok_or_else(|| {
            Error::settings(format!(
                "{} has no order. Name a column in WALPOST_COLUMN_SEQUENCE",
                table.name
            ))
        })?;
        let newest = Reader::open(database, Snapshot::Now).await?.highest(&rows, &column).await?;
        followed.push((rows, plan.relation.position(&column).unwrap_or_default(), column, newest));
    }
    tracing::info!("waiting for new events");
    while printer.left > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        for (rows, position, column, newest) in &mut followed {
            let mut reader = Reader::open(database, Snapshot::Now).await?;
            reader.start(&[rows.clone().after(column, newest.as_deref())]).await?;
            while printer.left > 0 && !reader.is_finished() {
                reader.receive().await?;
                if let Some(event) = reader.next()? {
                    let value = event.row.get(*position).map(String::from_utf8_lossy);
                    *newest = value.map(String::from).or(newest.take());
                    printer.show(&event);
                }
            }
        }
    }
    Ok(())
}

async fn follow_log(config: &Config, printer: &mut Printer) -> Result<()> {
    let primary = Primary::connect(config).await?;
    server::read(&primary.sql).await?.require_safe()?;
    let catalog = primary.catalog(config).await?;
    if catalog.publication.is_none() {
        let advice =
            "`tail` needs the relay's WALPOST_SOURCE, WALPOST_SHARD and WALPOST_PUBLICATION";
        return Err(catalog.no_publication().context(advice));
    }
    let mut feed = Feed::new(&catalog, &mut catalog.accept(None)?, config)?;
    let Primary { mut walsender, sql } = primary;
    drop(sql);
    let names = Names { slot: format!("walpost_tail_{}", walsender.pid), ..config.names.clone() };
    walsender.create_temporary_slot(&names.slot).await?;
    Stream::request(&mut walsender, &names).await?;
    tracing::info!("waiting for new events");

    let mut stream = Stream::new(walsender);
    while printer.left > 0 {
        let event = match stream.next()? {
            None => stream.idle().await.map(|()| None)?,
            Some(Item::Relation { oid, relation }) => {
                feed.describe(oid, relation).map(|()| None)?
            }
            Some(Item::Insert { oid, tuple }) => feed.insert(oid, tuple)?,
            Some(Item::Logical(message)) => feed.message(&message),
            Some(Item::Position(position)) => {
                stream.confirm(position);
                None
            }
        };
        event.iter().for_each(|event| printer.show(event));
    }
    Ok(())
}

fn print(record: Record<'_>) -> bool {
    let text =
        |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or(b"NULL")).into_owned();
    let headers =
        record.headers().map(|(name, value)| format!("{}={}", text(Some(name)), text(value)));
    let (topic_tone, topic) = match record.defect() {
        Some(defect) => (Tone::Bad, format!("would be parked: {defect}")),
        None => (Tone::Good, record.topic().to_owned()),
    };
    say_in_tones(&[
        (topic_tone, &topic),
        (Tone::Warning, &text(record.key())),
        (Tone::Plain, &text(record.value())),
        (Tone::Faint, &headers.collect::<Vec<_>>().join(" ")),
    ])
}

/// Bytes that are not UTF-8 appear as `{"base64": …}`.
fn as_json(record: Record<'_>) -> Value {
    let bytes = |bytes: Option<&[u8]>| {
        let encoded =
            |bytes| json!({"base64": base64::engine::general_purpose::STANDARD.encode(bytes)});
        bytes.map(|bytes| str::from_utf8(bytes).map_or_else(|_| encoded(bytes), Value::from))
    };
    let headers: Vec<_> =
        record.headers().map(|(name, value)| [bytes(Some(name)), bytes(value)]).collect();
    json!({
        "topic": record.topic(), "partition": record.partition(), "timestamp": record.timestamp(),
        "key": bytes(record.key()), "value": bytes(record.value()), "headers": headers,
        "defect": record.defect(),
    })
}
