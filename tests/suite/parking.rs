//! Events that cannot be published.

use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::support::kafka;
use crate::support::postgres::Postgres;
use crate::support::stack::{COLUMNS, Stack, key};
use crate::support::writers::Writers;

const UNPARKED: &str =
    "outbox_event WHERE id::text NOT IN (SELECT encode(event_id, 'escape') FROM walpost.parked)";

fn with_limit(bytes: &str) -> Stack {
    let stack = Stack::new();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", bytes);
    stack
}

#[test]
fn a_mended_row_is_replayed_in_place_of_its_parked_copy() {
    let stack = with_limit("50000");
    let _relay = stack.walpost.start();
    for bytes in [60_000, 10, 10] {
        stack.insert_sized(1, bytes);
    }
    stack.wait_for_parked(3);
    stack.postgres.run("UPDATE outbox_event SET payload = '{}' WHERE seq = 1");
    let [mended, last] = [1, 3]
        .map(|seq| stack.postgres.run(&format!("SELECT id FROM outbox_event WHERE seq = {seq}")));
    for overtaking in [&["replay", "--id", &last][..], &["replay", "--id", &mended, "--id", &last]]
    {
        assert!(stack.walpost.fails(overtaking, 1, &[]).contains("waits behind"));
    }
    stack.walpost.succeeds(&["replay", "--id", &mended]);
    stack.walpost.succeeds(&["parked", "discard", &mended]);
    stack.wait_for_parked(0);
    assert_eq!(stack.verify(), 0);
}

#[test]
fn an_oversize_event_stops_only_its_key_until_the_limit_is_raised() {
    let stack = with_limit("50000");
    let mut relay = stack.walpost.start();
    // The very first record of a partition, with followers right behind it: a broker checks no
    // sequence numbers yet.
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event {COLUMNS} VALUES ('{}', {}, 'Big', to_jsonb(repeat('secret', 100000))); {}",
        stack.kind,
        key(1),
        stack.insert_sql("outbox_event", 100),
    ));
    stack.postgres.wait_for_confirmation(&stack.insert(100));
    stack.wait_for_parked(21);
    stack.tally(UNPARKED).assert_sound();
    let id = stack.postgres.run("SELECT id FROM outbox_event WHERE seq = 1");
    let list = stack.walpost.succeeds(&["parked", "list"]);
    assert!(
        list.lines().next().unwrap().contains(&id) && list.contains("max.message.bytes"),
        "{list}"
    );
    assert!(relay.log().contains(&id) && !relay.log().contains("secret"));

    // The key stays closed over a restart, and the parked rows do not need the table.
    relay.kill();
    stack.postgres.run("CREATE TABLE kept AS TABLE outbox_event; TRUNCATE outbox_event");
    let _relay = stack.walpost.start();
    stack.insert(100);
    stack.wait_for_parked(31);
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    stack.wait_for_parked(0);
    stack.insert(100);
    stack.tally("(TABLE kept UNION ALL TABLE outbox_event) all_rows").assert_sound();
}

#[test]
fn a_busy_key_is_released_in_order_under_load() {
    let stack = with_limit("50000");
    let _relay = stack.walpost.start();
    (0..20).for_each(|key| drop(stack.insert_sized(key, 60_000)));
    let writers = Writers::start(&stack);
    writers.wait_for_more(5_000);
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    stack.wait_for_parked(0);
    writers.wait_for_more(500);
    drop(writers);
    stack.verify();
}

#[test]
fn illegal_topics_and_headers_are_parked_and_named_safely() {
    let stack = Stack::new();
    stack.postgres.run(
        "ALTER TABLE outbox_event ALTER aggregate_type DROP NOT NULL, ALTER aggregate_type TYPE text,
         DROP CONSTRAINT outbox_event_headers_check",
    );
    let walpost = stack.walpost.with("TOPIC", "{aggregate_type}");
    let mut relay = walpost.start();
    let kinds = r"'a b', '', NULL, repeat('x', 5000), E'\n\x1b[2J', '..'";
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event {COLUMNS} SELECT unnest(ARRAY[{kinds}]), {0}, 'Odd', '1';
         INSERT INTO outbox_event (aggregate_type, aggregate_id, event_type, payload, headers)
         VALUES ('{1}', {0}, 'Odd', '1', '[]')",
        key(99),
        stack.kind
    ));
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    stack.wait_for_parked(7);
    assert_eq!(stack.kafka.records(&stack.kind, 10).len(), 10);
    let list = walpost.succeeds(&["parked", "list"]);
    assert_eq!(list.lines().count(), 7);
    assert!(list.contains("aggregate_type is NULL") && list.contains("not a JSON object"));
    let json = walpost.succeeds(&["parked", "list", "--json"]);
    let fifth: serde_json::Value = serde_json::from_str(json.lines().nth(4).unwrap()).unwrap();
    assert_eq!(fifth["topic"], r"\n\u{1b}[2J");
    assert!(!(list + &json + &relay.stop()).contains('\u{1b}'));

    // New settings give them a topic, where they come before newer events of their key.
    stack
        .postgres
        .run("CREATE TABLE expected AS SELECT * FROM outbox_event WHERE event_type = 'Odd'");
    let id = stack.insert_sized(99, 1);
    stack
        .postgres
        .run(&format!("INSERT INTO expected SELECT * FROM outbox_event WHERE id = '{id}'"));
    let _relay = walpost.with("TOPIC", &stack.topic).with("COLUMN_HEADERS", "lease_owner").start();
    stack.tally("expected").assert_sound();
    stack.wait_for_parked(0);
}

#[test]
fn innocent_members_of_a_rejected_batch_are_not_blamed_and_a_null_key_blocks_nothing() {
    let stack = Stack::new();
    // A compacted topic rejects any batch that has a record without a key.
    stack.kafka.configure_topic(&stack.topic, "cleanup.policy", "compact");
    stack.postgres.run("ALTER TABLE outbox_event ALTER aggregate_id DROP NOT NULL");
    let _relay = stack.walpost.start();
    let insert = stack.insert_sql("outbox_event", 3_000);
    let keyless = format!("CASE WHEN n % 500 <> 0 THEN {} END", key("n % 10"));
    stack.postgres.run(&insert.replace(&key("n % 10"), &keyless));
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    assert_eq!(
        stack.postgres.run("SELECT count(*) || ' ' || count(key) FROM walpost.parked"),
        "6 0"
    );
    stack.tally(UNPARKED).assert_sound();
}

#[test]
fn a_topic_limit_below_the_batch_size_parks_nothing() {
    let stack = with_limit("2000");
    let _relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(3_000));
    assert!(stack.postgres.holds("NOT EXISTS (SELECT FROM walpost.parked)"));
    stack.verify();
}

#[test]
fn events_of_a_missing_topic_are_parked_and_follow_by_themselves() {
    let stack = Stack::bare(Postgres::start(), kafka::SHARED.clone());
    stack.walpost.succeeds(&["init"]);
    // The backfill parks too.
    stack.insert(5_000);
    let walpost =
        stack.walpost.with("KAFKA_ALLOW_AUTO_CREATE_TOPICS", false).with("TOPIC_GRACE", "1s");
    let mut relay = walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(100));
    stack.wait_for_parked(5_100);
    relay.wait_for_log("does not exist. Create it");

    stack.kafka.create_topic(&stack.topic, 3, &[]);
    stack.wait_for_parked(0);
    stack.insert(100);
    assert_eq!(stack.verify(), 0);

    // So are those of a topic that is deleted under a running producer.
    stack.kafka.delete_topic(&stack.topic);
    let client = stack.kafka.consumer();
    crate::support::wait_until("the deletion", || {
        kafka::end_offsets(&client, &stack.topic).is_none()
    });
    stack.postgres.run("TRUNCATE outbox_event");
    stack.insert(100);
    stack.wait_for_parked(100);
    stack.kafka.create_topic(&stack.topic, 3, &[]);
    stack.verify();
}

#[test]
fn parking_is_idempotent_and_a_discard_is_remembered() {
    let stack = with_limit("50000");
    let mut relay = stack.walpost.start();
    // With this the slot never moves, so every restart replays everything.
    stack.postgres.run(&format!(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
         CREATE TRIGGER stall BEFORE UPDATE ON walpost.relay FOR EACH ROW
         WHEN (NEW.witness > '{}'::pg_lsn + 100000) EXECUTE FUNCTION stall()",
        stack.postgres.position()
    ));
    stack.postgres.run("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 200000))");
    let bad = stack.insert_sized(1, 60_000);
    stack.insert(20);
    stack.wait_for_parked(3);
    relay.wait_for_log_count("streaming from slot", 3);
    assert!(relay.log().contains("free disk space"));
    assert_eq!(stack.postgres.run("SELECT count(*) FROM walpost.parked"), "3");

    stack.walpost.fails(&["parked", "discard", "no-such-id"], 2, &["no parked event"]);
    stack.walpost.succeeds(&["parked", "discard", &bad]);
    stack.wait_for_parked(0);
    // Now the broker would take it, and the log still holds it.
    relay.kill();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    stack.postgres.run("DROP TRIGGER stall ON walpost.relay");
    let _relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    stack.tally(&format!("outbox_event WHERE id <> '{bad}'")).assert_sound();
}

#[test]
fn discarding_the_only_parked_event_opens_its_key_and_retry_clears_its_flag() {
    let stack = Stack::new();
    let _relay = stack.walpost.with("KAFKA_MESSAGE_MAX_BYTES", 10_000).start();
    let bad = stack.insert_sized(1, 20_000);
    stack.wait_for_parked(1);
    stack.walpost.succeeds(&["parked", "retry", "--all"]);
    stack.postgres.wait_until("request IS NULL AND cause = 'unroutable' FROM walpost.parked");
    stack.walpost.succeeds(&["parked", "discard", &bad]);
    stack.wait_for_parked(0);
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    assert_eq!(stack.tally(&format!("outbox_event WHERE id <> '{bad}'")).assert_sound(), 0);
    assert!(stack.walpost.succeeds(&["parked", "list"]).contains("Nothing is parked"));
}

#[test]
fn past_the_limit_the_slot_is_held() {
    let stack = with_limit("50000");
    let mut relay = stack.walpost.with("PARK_MAX_EVENTS", 5).start();
    let bad = stack.insert_sized(1, 60_000);
    let last = stack.insert(200);
    relay.wait_for_log("parking limit is reached");
    stack.postgres.wait_for_rounds(2);
    assert_eq!(stack.postgres.run("SELECT count(*) FROM walpost.parked"), "5");
    assert!(stack.postgres.holds(&format!("'{}'::pg_lsn < '{last}'", stack.postgres.confirmed())));

    stack.walpost.succeeds(&["parked", "discard", &bad]);
    stack.postgres.wait_for_confirmation(&last);
    stack.tally(&format!("outbox_event WHERE id <> '{bad}'")).assert_sound();
}

#[test]
fn halting_names_the_event_and_holds_the_slot_before_it() {
    let stack = with_limit("50000");
    let walpost = stack.walpost.with("ON_BAD_EVENT", "HALT");
    let mut relay = walpost.start();
    let before = stack.insert(10);
    let bad = stack.insert_sized(1, 60_000);
    let after = stack.postgres.position();
    stack.insert(10);
    relay.exits(3, &[&bad, "max.message.bytes"]);
    let confirmed = stack.postgres.confirmed();
    assert!(stack.postgres.holds(&format!(
        "'{confirmed}'::pg_lsn >= '{before}' AND '{confirmed}'::pg_lsn < '{after}'"
    )));
    walpost.fails(&[], 3, &[&bad]);
    assert!(stack.postgres.holds("NOT EXISTS (SELECT FROM walpost.parked)"));

    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    let _relay = stack.walpost.start();
    stack.verify();
}

#[test]
fn payloads_work_up_to_the_topics_limit_and_a_huge_one_is_parked_whole() {
    let stack = with_limit("12000000");
    let _relay = stack.walpost.start();
    stack.insert_sized(1, 1_000_000);
    stack.insert_sized(1, 11_000_000);
    stack.insert_sized(99, 200_000_000);
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    assert_eq!(stack.postgres.run("SELECT length(row_values[5]) FROM walpost.parked"), "200000002");
    stack.tally(UNPARKED).assert_sound();
}

/// The mock checks no sequence numbers, so this looks only at what is acknowledged and parked.
#[test]
fn fatal_and_unknown_producer_errors_park_nothing_and_lose_nothing() {
    use RDKafkaRespErr::*;
    let stack = Stack::new();
    let mock = MockCluster::new(1).unwrap();
    mock.create_topic(&stack.topic, 1, 1).unwrap();
    let mut relay = stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", mock.bootstrap_servers()).start();
    let errors = [
        RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER,
        RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED,
        RD_KAFKA_RESP_ERR_UNKNOWN,
        RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART,
        RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS,
        RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED,
    ];
    for error in errors {
        mock.request_errors(RDKafkaApiKey::Produce, &[error; 3]);
        stack.postgres.wait_for_confirmation(&stack.insert(20));
    }
    assert!(stack.postgres.holds("NOT EXISTS (SELECT FROM walpost.parked)"));
    relay.stop();
    let mocked = kafka::Kafka::at(mock.bootstrap_servers());
    let tally =
        crate::support::ledger::tally(&stack.postgres, "outbox_event", &mocked, &stack.topic);
    assert_eq!((tally.events, tally.lost, tally.invented), (120, 0, 0));
}
