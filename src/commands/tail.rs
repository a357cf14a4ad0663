//! `walpost tail`: the records that new events would become, from a temporary slot.

use base64::Engine as _;
use serde_json::{Value, json};

use super::{Tone, say_in_tones, say_json};
use crate::config::Config;
use crate::error::Result;
use crate::postgres::catalog::Names;
use crate::postgres::server;
use crate::postgres::stream::{Item, Stream};
use crate::record::Record;
use crate::relay::feed::Feed;
use crate::relay::start::Primary;
use crate::route::Router;

/// Ends after `count` records, or when its reader goes away.
pub async fn run(config: &Config, json: bool, count: Option<u64>) -> Result<()> {
    let primary = Primary::connect(config).await?;
    server::read(&primary.sql).await?.require_safe()?;
    let catalog = primary.catalog(config).await?;
    let mut feed = Feed::new(&catalog, &mut catalog.accept(None)?, config)?;
    let Primary { mut walsender, sql } = primary;
    drop(sql);
    let names = Names { slot: format!("walpost_tail_{}", walsender.pid), ..config.names.clone() };
    walsender.create_temporary_slot(&names.slot).await?;
    Stream::request(&mut walsender, &names).await?;
    tracing::info!("waiting for new events");

    let (mut stream, mut router) = (Stream::new(walsender), Router::default());
    let mut left = count.unwrap_or(u64::MAX);
    while left > 0 {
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
        if let Some(event) = event {
            let record = router.route(&event);
            let is_read = if json { say_json(&as_json(record)) } else { print(record) };
            left = if is_read { left - 1 } else { 0 };
        }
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
