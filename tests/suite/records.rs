//! What a row becomes.

use crate::support::kafka::{self, Kafka};
use crate::support::postgres::Postgres;
use crate::support::stack::{COLUMNS, Stack};

const ID: &str = "00000000-0000-4000-8000-000000000001";
const KEY: &str = "9f1c2d3e-0000-4000-8000-00000000000a";

fn headers(record: &kafka::Record) -> Vec<(&str, Option<&str>)> {
    let text = |bytes| std::str::from_utf8(bytes).unwrap();
    record.headers.iter().map(|(name, value)| (&**name, value.as_deref().map(text))).collect()
}

#[test]
fn the_plain_table_gives_the_default_record_from_both_the_table_and_the_log() {
    let stack = Stack::without_table();
    stack.postgres.run(
        "CREATE TABLE outbox_event (
            id uuid PRIMARY KEY, aggregate_type varchar(80) NOT NULL, aggregate_id uuid NOT NULL,
            event_type varchar(120) NOT NULL, payload jsonb NOT NULL,
            occurred_at timestamptz NOT NULL, status varchar(16) NOT NULL DEFAULT 'NEW',
            lease_owner varchar(80), lease_until timestamptz, published_at timestamptz)",
    );
    let insert = format!(
        r#"INSERT INTO outbox_event VALUES ('{ID}', '{}', '{KEY}', 'Placed',
           '{{"n": 123456789012345678901234567890, "a": [null, [], 19.90, "é"]}}',
           '2001-03-05 12:15:30.1234+02')"#,
        stack.kind
    );
    stack.postgres.run(&insert);
    let _relay = stack.walpost.start();
    stack.postgres.run(&format!("DELETE FROM outbox_event; {insert}"));

    let records = stack.records(2);
    assert_eq!(records.len(), 2);
    for record in records {
        assert_eq!(record.key.as_deref(), Some(KEY.as_bytes()));
        assert_eq!(
            record.text(),
            r#"{"a": [null, [], 19.90, "é"], "n": 123456789012345678901234567890}"#
        );
        let time = Some("2001-03-05T10:15:30.123400Z");
        assert_eq!(
            headers(&record),
            [("id", Some(ID)), ("event_type", Some("Placed")), ("occurred_at", time)]
        );
        assert!(record.timestamp > 1_700_000_000_000, "the timestamp is the time of sending");
    }
}

#[test]
fn a_headers_column_adds_headers_but_cannot_shadow_the_id() {
    let stack = Stack::new();
    let _relay = stack.walpost.start();
    stack.postgres.run(&format!(
        r#"INSERT INTO outbox_event (id, aggregate_type, aggregate_id, event_type, payload, headers)
           VALUES ('{ID}', '{}', '{KEY}', 'Placed', '1',
                   '{{"a": "x\"y", "b": null, "c": 1.50, "d": {{"e": []}}, "id": "other"}}')"#,
        stack.kind
    ));
    let record = stack.records(1).remove(0);
    assert_eq!(record.header("id"), Some(ID));
    let added =
        [("a", Some("x\"y")), ("b", None), ("c", Some("1.50")), ("d", Some(r#"{"e": []}"#))];
    assert_eq!(headers(&record)[3..], added);
}

#[test]
fn keys_land_where_the_java_client_puts_them() {
    let stack = Stack::bare(Postgres::start(), kafka::SHARED.clone());
    stack.kafka.create_topic(&stack.topic, 12, &[]);
    stack.postgres.run(
        "CREATE TABLE outbox_event (id serial, aggregate_id text, payload text);
         INSERT INTO outbox_event (aggregate_id, payload) VALUES ('parcel-1', '9'), ('inv-907', '2')",
    );
    let _relay = stack.walpost.with("TOPIC", &stack.topic).start();
    for record in stack.records(2) {
        assert_eq!(record.partition.to_string(), record.text());
    }
}

#[test]
fn several_tables_with_other_names_and_types_share_a_relay() {
    let stack = Stack::without_table();
    stack.postgres.run(
        r#"CREATE SCHEMA "My, Shop"; CREATE DOMAIN blob AS bytea;
           CREATE TABLE "My, Shop"."Out""box" ("Event Id" bigint, "Key" int, body blob, a text, b text);
           CREATE TABLE second ("Event Id" text, "Key" text, body json, a text, b text)"#,
    );
    let insert = format!(
        r#"INSERT INTO "My, Shop"."Out""box" VALUES (7, 42, '\x00ff5c', 'event', '{0}');
           INSERT INTO second VALUES ('e', '42', ' {{"kept" :1 }}', 'event', '{0}'),
                                     ('f', '42', NULL, 'event', '{0}')"#,
        stack.kind
    );
    stack.postgres.run(&insert);
    let walpost = (stack.walpost.with("TABLE", r#" "My, Shop"."Out""box" , Second"#))
        .with("PUBLICATION", r#"It's "mine""#)
        .with("TOPIC", "outbox.{a}.{ b }\r")
        .with("COLUMN_ID", "Event Id")
        .with("COLUMN_KEY", "\"Key\"")
        .with("COLUMN_PAYLOAD", "body");
    let _relay = walpost.start();
    stack.postgres.run(&insert);

    let records = stack.records(6);
    let seen: Vec<_> =
        records.iter().map(|r| (r.header("id").unwrap(), r.value.as_deref())).collect();
    let once = [("7", Some(&b"\x00\xff\\"[..])), ("e", Some(br#" {"kept" :1 }"#)), ("f", None)];
    assert_eq!(seen, [once, once].concat());
    assert!(records.iter().all(|record| record.key.as_deref() == Some(b"42")));
}

#[test]
fn only_committed_inserts_are_events() {
    let stack = Stack::new();
    let _relay = stack.walpost.start();
    let (one, kind) = (stack.insert_sql("outbox_event", 1), &stack.kind);
    stack.postgres.run(&format!("BEGIN; {one} ROLLBACK"));
    stack.postgres.run(&format!("BEGIN; SAVEPOINT s; {one} ROLLBACK TO s; {one} COMMIT"));
    stack.postgres.run("UPDATE outbox_event SET event_type = 'Changed'; TRUNCATE outbox_event");
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event {COLUMNS} VALUES ('{kind}', '{KEY}', 'Deleted', '1');
         DELETE FROM outbox_event"
    ));
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    let records = stack.records(2);
    let mut types: Vec<_> = records.iter().map(|r| r.header("event_type").unwrap()).collect();
    types.sort();
    assert_eq!(types, ["Deleted", "Placed"]);
}

#[test]
fn the_servers_formats_and_encodings_do_not_show() {
    for (encoding, stored, published) in [
        ("LATIN1", r"\351", "é".as_bytes()),
        ("SQL_ASCII", r"\351", b"\xe9"),
        ("UTF8", "é", "é".as_bytes()),
    ] {
        let mut postgres = Postgres::start_with(
            "timezone = 'Asia/Kathmandu'\n datestyle = 'German, DMY'\n bytea_output = escape",
        );
        postgres.run(&format!("CREATE DATABASE shop ENCODING '{encoding}' TEMPLATE template0"));
        postgres.database = "shop".to_owned();
        let stack = Stack::bare(postgres, kafka::SHARED.clone());
        stack.postgres.run(
            "CREATE TABLE outbox_event (id int, aggregate_id bytea, payload text, occurred_at timestamptz)",
        );
        let insert = format!(
            r"INSERT INTO outbox_event VALUES (1, '\x01', E'{stored}', '2024-03-05 10:15:30Z')"
        );
        stack.postgres.run(&insert);
        let _relay = stack.walpost.with("TOPIC", &stack.topic).start();
        stack.postgres.run(&insert);
        for record in stack.records(2) {
            assert_eq!(record.value.as_deref(), Some(published), "{encoding}");
            assert_eq!(record.key.as_deref(), Some(&[1][..]));
            assert_eq!(record.header("occurred_at"), Some("2024-03-05T10:15:30.000000Z"));
        }
    }
}

#[test]
fn the_broker_or_walpost_creates_a_missing_topic() {
    let stack = Stack::bare(Postgres::start(), kafka::SHARED.clone());
    stack.walpost.succeeds(&["init"]);
    let mut relay = stack.walpost.start();
    stack.insert(20);
    stack.verify();
    assert_eq!(stack.kafka.leaders(&stack.topic).len(), 3, "the broker's own number");
    relay.stop();

    let topic = format!("{}.made", stack.topic);
    let mut relay = stack.walpost.with("TOPIC", &topic).with("TOPIC_PARTITIONS", 5).start();
    stack.insert(20);
    relay.wait_for_log("created topic");
    assert_eq!(stack.kafka.records(&topic, 20).len(), 20);
    assert_eq!(stack.kafka.leaders(&topic).len(), 5);
}

#[test]
fn every_compression_reaches_a_consumer() {
    let stack = Stack::new();
    let broker: &Kafka = &stack.kafka;
    // A record over the topic's limit gets in only if it really is compressed.
    broker.configure_topic(&stack.topic, "max.message.bytes", "20000");
    for (codec, count) in ["gzip", "snappy", "lz4", "zstd"].into_iter().zip(1..) {
        let mut relay = stack.walpost.with("KAFKA_COMPRESSION_TYPE", codec).start();
        stack.insert_sized(1, 100_000);
        broker.wait_for_count(&stack.topic, count);
        relay.stop();
    }
    assert_eq!(stack.verify(), 0);
}
