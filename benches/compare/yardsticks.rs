//! What the same work costs without a relay, or with the simplest one.

use std::time::Instant;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use walpost::inbox::Inbox;
use walpost::outbox::{self, Event, Fact, Outbox};

use crate::arena::Arena;
use crate::contenders::Heat;
use crate::report::{Figure, RATE};
use crate::support::PATIENCE;

fn rate(name: &'static str, events: usize, work: impl FnOnce()) -> Figure {
    let start = Instant::now();
    work();
    Figure::new(name, events as f64 / start.elapsed().as_secs_f64())
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn decoding(arena: &Arena<'_>) -> Vec<Figure> {
    arena.load();
    let peek = "SET work_mem = '1GB'; SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
        'template', NULL, NULL, 'proto_version', '1', 'publication_names', 'walpost')";
    vec![rate(RATE, arena.case.events, || drop(arena.stack.postgres.run(peek)))]
}

pub fn updating(arena: &Arena<'_>) -> Vec<Figure> {
    arena.load();
    arena.is_loaded.set(false);
    let mut client = arena.stack.postgres.client();
    let batches =
        "SELECT array_agg(id)::text FROM outbox_event GROUP BY seq / 5000 ORDER BY seq / 5000";
    let batches = client.query(batches, &[]).unwrap();
    client.batch_execute("SET enable_seqscan = off; SET enable_bitmapscan = off").unwrap();
    let mark = "UPDATE outbox_event SET status = 'PUBLISHED', published_at = now() WHERE id = ANY ($1::text::uuid[])";
    vec![rate(RATE, arena.case.events, || {
        for ids in &batches {
            client.execute(mark, &[&ids.get::<_, &str>(0)]).unwrap();
        }
    })]
}

/// It is timed over the first tenth of the backlog.
pub fn textbook(arena: &Arena<'_>) -> Vec<Figure> {
    arena.load();
    arena.is_loaded.set(false);
    let (heat, runtime, mut client) =
        (Heat::prepare(arena), runtime(), arena.stack.postgres.client());
    let mut config = arena.stack.kafka.client_config();
    let producer: FutureProducer =
        config.set("enable.idempotence", "true").set("linger.ms", "0").create().unwrap();
    let lease = "UPDATE outbox_event SET status = 'LEASED', lease_owner = 'me', lease_until = now() + '30 s'
        WHERE id IN (SELECT id FROM outbox_event WHERE status = 'NEW' ORDER BY occurred_at LIMIT 100 FOR UPDATE SKIP LOCKED)
        RETURNING id::text, aggregate_id::text, payload::text, event_type, occurred_at::text";
    let mark = "UPDATE outbox_event SET status = 'PUBLISHED', published_at = now() WHERE id = $1::text::uuid AND lease_owner = 'me'";
    let [lease, mark] = [lease, mark].map(|sql| client.prepare(sql).unwrap());
    let mut batch = || {
        for row in client.query(&lease, &[]).unwrap() {
            let text = |column| row.get::<_, &str>(column);
            let headers = [("id", 0), ("event_type", 3), ("occurred_at", 4)].into_iter();
            let headers = headers.fold(OwnedHeaders::new(), |all, (key, column)| {
                all.insert(Header { key, value: Some(text(column)) })
            });
            let record =
                FutureRecord::to(&heat.topics[0]).key(text(1)).payload(text(2)).headers(headers);
            runtime.block_on(producer.send(record, PATIENCE)).unwrap();
            client.execute(&mark, &[&text(0)]).unwrap();
        }
    };
    batch();
    let figure =
        rate(RATE, arena.case.events / 10, || (0..arena.case.events / 1000).for_each(|_| batch()));
    heat.finish(false);
    vec![figure]
}

#[derive(serde::Serialize)]
struct Placed<'a> {
    note: &'a str,
}

impl Fact for Placed<'_> {
    const AGGREGATE_TYPE: &'static str = "order";
    const EVENT_TYPE: &'static str = "OrderPlaced";
    const SCHEMA_VERSION: u32 = 1;
}

/// One connection's transactions, through the library or as prepared statements.
pub fn writing(arena: &Arena<'_>, uses_library: bool) -> Vec<Figure> {
    let (postgres, runtime, events) = (&arena.stack.postgres, runtime(), arena.case.events);
    postgres.run(concat!(
        include_str!("../../sql/inbox.sql"),
        "TRUNCATE outbox_event, processed_message"
    ));
    let (mut client, connection) =
        runtime.block_on(tokio_postgres::connect(&postgres.url(), tokio_postgres::NoTls)).unwrap();
    runtime.spawn(connection);
    let insert = "INSERT INTO outbox_event (id, aggregate_type, aggregate_id, event_type, payload)
        SELECT id::uuid, 'order', id::uuid, 'OrderPlaced', payload::jsonb FROM unnest($1::text[], $2::text[]) e (id, payload)";
    let claim =
        "INSERT INTO processed_message VALUES ('bench', $1::text::uuid) ON CONFLICT DO NOTHING";
    let [insert, claim] = [insert, claim].map(|sql| runtime.block_on(client.prepare(sql)).unwrap());
    let (outbox, inbox, note) =
        (Outbox::default(), Inbox::new("bench"), "x".repeat(arena.case.payload_bytes));
    let mut append = async |count: usize| {
        let event =
            |_| Event::new(outbox::new_id(), outbox::new_id(), &Placed { note: &note }).unwrap();
        let (batch, mut transaction): (Vec<Event>, _) =
            ((0..count).map(event).collect(), client.transaction().await.unwrap());
        if uses_library {
            outbox.append_all(&mut transaction, &batch).await.unwrap();
        } else {
            let (ids, payloads): (Vec<String>, Vec<&str>) =
                batch.iter().map(|event| (event.id().to_string(), event.payload())).unzip();
            transaction.execute(&insert, &[&ids, &payloads]).await.unwrap();
        }
        transaction.commit().await.unwrap();
    };
    let mut figures = vec![
        rate(RATE, events, || (0..events).for_each(|_| runtime.block_on(append(1)))),
        rate("events/s, 1,000 at once", events * 5, || {
            (0..events / 200).for_each(|_| runtime.block_on(append(1_000)))
        }),
    ];
    let mut handle = async || match uses_library {
        true => inbox
            .begin(&mut client, outbox::new_id())
            .await
            .unwrap()
            .unwrap()
            .commit()
            .await
            .unwrap(),
        false => {
            let transaction = client.transaction().await.unwrap();
            transaction.execute(&claim, &[&outbox::new_id().to_string()]).await.unwrap();
            transaction.commit().await.unwrap();
        }
    };
    figures.push(rate("claims/s", events, || (0..events).for_each(|_| runtime.block_on(handle()))));
    figures
}
