//! Logical messages, and the ways to shape a record beyond the default.

use crate::support::kafka;
use crate::support::postgres::Postgres;
use crate::support::stack::{COLUMNS, Stack, key};

fn emit(prefix: &str, content: &str) -> String {
    format!("SELECT pg_logical_emit_message(true, '{prefix}', $${content}$$);")
}

fn message(stack: &Stack, id: u32, payload: &str) -> String {
    let key = stack.postgres.run(&format!("SELECT {}", key(1)));
    format!(
        r#"{{"id": {id}, "aggregate_type": "{}", "aggregate_id": "{key}", "payload": {payload}}}"#,
        stack.kind
    )
}

#[test]
fn messages_are_off_by_default_and_otherwise_keep_their_place_among_rows() {
    let stack = Stack::new();
    let row = format!(
        "INSERT INTO outbox_event {COLUMNS} VALUES ('{}', {}, 'Row', '2');",
        stack.kind,
        key(1)
    );
    let (first, last) =
        (message(&stack, 1, r#"{"a": 1.50, "b": null}"#), message(&stack, 3, r#""three""#));
    let workload = emit("orders", &first) + &row + &emit("orders2", &last) + &emit("orders", &last);
    for (prefix, count) in [("", 1), ("orders", 4)] {
        let mut relay = stack.walpost.with("MESSAGE_PREFIX", prefix).start();
        stack.postgres.run(&workload);
        stack.postgres.wait_for_confirmation(&stack.postgres.position());
        assert_eq!(stack.records(count).len(), count);
        relay.stop();
    }
    let values: Vec<String> =
        stack.records(4).iter().map(|record| record.text().to_owned()).collect();
    assert_eq!(values, ["2", r#"{"a":1.50,"b":null}"#, "2", "three"]);
}

#[test]
fn with_no_table_bad_messages_are_parked_whatever_they_hold() {
    let mut postgres = Postgres::start();
    postgres.run("CREATE DATABASE shop ENCODING 'LATIN1' TEMPLATE template0");
    postgres.database = "shop".to_owned();
    let stack = Stack::bare(postgres, kafka::SHARED.clone());
    let walpost = stack.walpost.with("TABLE", "-").with("MESSAGE_PREFIX", "~ord.*");
    let _relay = walpost.start();
    for bad in [
        "not json",
        "[]",
        r#"{"id": 5}"#,
        r#"{"id": "\u0000\u6771", "\u0000": 1, "aggregate_type": "\u6771", "payload": 1}"#,
    ] {
        stack.postgres.run(&emit("orders", bad));
    }
    stack.postgres.run(r"SELECT pg_logical_emit_message(true, 'orders', '\xff00'::bytea)");
    stack.postgres.run(&emit("orders", &message(&stack, 1, "1")));
    assert_eq!(stack.records(1)[0].header("id"), Some("1"));
    stack.wait_for_parked(5);
    let list = walpost.succeeds(&["parked", "list"]);
    assert!(list.contains("not a JSON object") && list.contains("has no column payload"), "{list}");
    walpost.succeeds(&["parked", "discard", "5"]);
    stack.wait_for_parked(4);
}

#[test]
fn cloud_events_trace_context_and_the_timestamp() {
    let stack = Stack::new();
    stack.postgres.run("ALTER TABLE outbox_event ADD trace text");
    let walpost = (stack.walpost.with("CLOUDEVENTS_SOURCE", "/{@table}/{aggregate_type}"))
        .with("STANDARD_HEADERS", "id")
        .with("COLUMN_TRACE", "trace")
        .with("COLUMN_TIMESTAMP", "occurred_at");
    let _relay = walpost.start();
    stack.postgres.run(&format!(
        r#"INSERT INTO outbox_event (aggregate_type, aggregate_id, event_type, payload, occurred_at, trace)
           SELECT '{}', {}, 'Placed', '1', date_trunc('second', now()), unnest(ARRAY[
               '00-ab-cd-01', '{{"traceparent": "00-ab-cd-01", "tracestate": "a=b"}}',
               E'#saved\ntraceparent=00-ab-cd-01\ntracestate=a\\=b\n', 'nonsense'])"#,
        stack.kind,
        key(1)
    ));
    let records = stack.records(4);
    let traces: Vec<_> =
        records.iter().map(|r| (r.header("traceparent"), r.header("tracestate"))).collect();
    let parent = Some("00-ab-cd-01");
    assert_eq!(
        traces,
        [(parent, None), (parent, Some("a=b")), (parent, Some("a=b")), (None, None)]
    );

    let record = &records[3];
    let time = jiff::Timestamp::from_millisecond(record.timestamp).unwrap();
    assert_eq!(time.subsec_nanosecond(), 0);
    let (id, key) =
        (record.header("id").unwrap(), str::from_utf8(record.key.as_ref().unwrap()).unwrap());
    let expected = format!(
        "value 1 | id: {id} | ce_specversion: 1.0 | ce_id: {id} | ce_source: /outbox_event/{} | ce_type: Placed \
         | ce_subject: {key} | ce_time: {time:.6} | content-type: application/json",
        stack.kind
    );
    assert!(record.to_string().ends_with(&expected), "{record}");
}

#[test]
fn nesting_past_the_limit_parks_the_event() {
    let stack = Stack::new();
    let _relay =
        stack.walpost.with("EXPAND_JSON", true).with("VALUE_FORMAT", "json,schema").start();
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event {COLUMNS} SELECT '{}', {}, 'Deep', (repeat('[', n) || repeat(']', n))::jsonb \
         FROM unnest(ARRAY[257, 5000, 256]) n",
        stack.kind,
        key("n")
    ));
    stack.wait_for_parked(2);
    assert!(stack.walpost.succeeds(&["parked", "list"]).contains("more than 256 levels"));
    assert!(stack.records(1)[0].text().ends_with(&format!(
        "{}{}}}",
        "[".repeat(256),
        "]".repeat(256)
    )));
}

#[test]
fn a_partition_that_the_topic_lacks_parks_the_event_and_topic_rules_apply() {
    let stack = Stack::bare(Postgres::start(), kafka::SHARED.clone());
    stack
        .postgres
        .run("CREATE TABLE outbox_event (id int, aggregate_id int, payload text, shard int)");
    let rules = r#"[{"include": "other"}, {"include": "outbox.*", "partitions": 4, "config": {"max.message.bytes": "2000"}}]"#;
    let walpost = stack
        .walpost
        .with("TOPIC", &stack.topic)
        .with("COLUMN_PARTITION", "shard")
        .with("TOPIC_RULES", rules);
    let _relay = walpost.start();
    stack.postgres.run("INSERT INTO outbox_event VALUES (1, 1, '', 4), (2, 2, '', -1), (3, 3, repeat('x', 3000), 0), (4, 4, '', 3)");
    stack.wait_for_parked(3);
    assert_eq!(stack.records(1)[0].partition, 3);
    assert!(walpost.succeeds(&["parked", "list"]).contains("has no partition 4"));
}

#[test]
fn a_type_that_has_no_debezium_form_here_is_refused_at_start() {
    let stack = Stack::new();
    stack.postgres.run("ALTER TABLE outbox_event ADD wait interval");
    stack.walpost.with("ENVELOPE", "wait").fails(&[], 2, &["column wait", "interval"]);
}
