//! Rows that are older than the slot.

use crate::support::process::free_port;
use crate::support::stack::Stack;
use crate::support::writers::Writers;

const PHASE: &str = "SELECT phase FROM walpost.relay";

#[test]
fn the_snapshot_meets_the_stream_with_no_gap_and_no_overlap() {
    let stack = Stack::new();
    stack.insert(20_000);
    let writers = Writers::start(&stack);
    writers.wait_for_more(100);
    let mut relay = stack.walpost.start();
    writers.wait_for_more(500);
    drop(writers);
    assert_eq!(stack.verify(), 0);
    assert_eq!(stack.postgres.run(PHASE), "streaming");

    // Nothing is read from the table again.
    relay.stop();
    let _relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(1));
    assert_eq!(stack.verify(), 0);
}

#[test]
fn published_rows_are_left_out_and_the_rest_go_by_time_without_a_sequence() {
    let stack = Stack::without_table();
    stack.postgres.run(
        "CREATE TABLE outbox_event (id int, aggregate_id int, payload text, occurred_at timestamptz, status text);
         INSERT INTO outbox_event VALUES
            (1, 0, 'c', '2020-01-02', 'NEW'), (2, 0, 'sent', '2020-01-01', 'PUBLISHED'),
            (3, 0, 'd', '2020-01-02', 'LEASED'), (4, 0, 'a', '2019-01-01', NULL), (0, 0, 'b', '2020-01-01', 'NEW')",
    );
    let _relay = stack.walpost.with("TOPIC", &stack.topic).start();
    assert_eq!(stack.records(4).iter().map(|record| record.text()).collect::<String>(), "abcd");
}

#[test]
fn a_backfill_that_is_killed_half_way_is_repeated_on_the_same_slot() {
    let stack = Stack::new();
    stack.insert(50_000);
    let mut relay = stack.walpost.with("MAX_IN_FLIGHT", "2KiB").spawn(&[]);
    stack.kafka.wait_for_count(&stack.topic, 100);
    relay.kill();
    assert_eq!(stack.postgres.run(PHASE), "backfilling");

    // Only the slot knows of these.
    stack.insert(10);
    stack
        .postgres
        .run("CREATE TABLE kept AS TABLE outbox_event; DELETE FROM outbox_event WHERE seq > 50000");
    let _relay = stack.walpost.start();
    stack.tally("kept").assert_sound();
}

#[test]
fn a_first_start_waits_for_open_transactions_and_survives_a_kill_meanwhile() {
    let stack = Stack::new();
    let mut open = stack.postgres.client();
    open.batch_execute(&format!("BEGIN; {}", stack.insert_sql("outbox_event", 10))).unwrap();
    let mut relay = stack.walpost.spawn(&[]);
    relay.wait_for_log("waits for open write transactions");
    assert_eq!(stack.postgres.run(PHASE), "creating");
    relay.kill();

    let _relay = stack.walpost.spawn(&[]);
    open.batch_execute("COMMIT").unwrap();
    stack.verify();
}

#[test]
fn a_stalled_backfill_gives_up_its_snapshot() {
    let stack = Stack::with_own_kafka();
    stack.insert(100_000);
    stack.kafka.node(0).freeze();
    let mut relay = stack.walpost.with("DATABASE_TIMEOUT", "2s").spawn(&[]);
    relay.wait_for_log("gives up its snapshot");
    stack.postgres.wait_until(
        "NOT EXISTS (SELECT FROM pg_stat_activity WHERE query LIKE '%tableoid, ctid;' AND backend_xmin IS NOT NULL)",
    );
    stack.kafka.node(0).thaw();
    stack.verify();
}

#[test]
fn an_added_table_alone_is_backfilled() {
    let stack = Stack::new();
    stack.insert(100);
    stack.walpost.start().stop();
    stack.postgres.run("CREATE TABLE second (LIKE outbox_event INCLUDING ALL); ALTER TABLE second ALTER seq RESTART 1000");
    stack.postgres.run(&stack.insert_sql("second", 50));
    // Its insert is too early for the publication, and its commit too late for a prompt snapshot.
    let mut open = stack.postgres.client();
    open.batch_execute(&format!("BEGIN; {}", stack.insert_sql("second", 5))).unwrap();
    let mut relay = stack.walpost.with("TABLE", "outbox_event,second").spawn(&[]);
    // Later servers make the publication's change wait instead.
    crate::support::wait_until("walpost to wait", || {
        relay.log().contains("waits for open")
            || stack.postgres.holds("EXISTS (SELECT FROM pg_locks WHERE NOT granted)")
    });
    open.batch_execute("COMMIT").unwrap();
    relay.wait_for_log("backfilled 55 rows");
    stack.postgres.run(&stack.insert_sql("second", 7));
    let duplicates =
        stack.tally("(TABLE outbox_event UNION ALL TABLE second) both_tables").assert_sound();
    assert!(duplicates <= 5, "only the open transaction can be in both: {duplicates}");
}

#[test]
fn a_slot_without_a_record_is_adopted_with_no_backfill() {
    let stack = Stack::new();
    stack.insert(10);
    stack.postgres.run("CREATE PUBLICATION walpost FOR ALL TABLES");
    stack.postgres.run("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
    stack.insert(5);
    stack.postgres.run("CREATE TABLE other AS SELECT 1; UPDATE outbox_event SET status = 'LEASED'");
    let mut relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(5));
    assert_eq!(stack.tally("outbox_event WHERE seq > 10").assert_sound(), 0);
    assert!(relay.stop().contains("adopted slot walpost"));
}

#[test]
fn two_first_starts_make_one_leader_and_one_standby() {
    let stack = Stack::new();
    stack.insert(5_000);
    let mut relays = [stack.walpost.spawn(&[]), stack.walpost.spawn(&[])];
    let logging = |relays: &[crate::support::walpost::Relay], text| {
        crate::support::wait_for(text, || {
            relays.iter().position(|relay| relay.log().contains(text))
        })
    };
    let leader = logging(&relays, "streaming from slot");
    relays[1 - leader].wait_for_log("waiting as a standby");
    assert_eq!(stack.verify(), 0);
    assert_eq!(stack.postgres.run("SELECT count(*) FROM pg_replication_slots"), "1");
    assert_eq!(relays[1 - leader].exit_code(), None);
}

#[test]
fn an_empty_table_needs_no_broker_to_finish_its_first_start() {
    let stack = Stack::new();
    let mut relay =
        stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", free_port())).start();
    relay.wait_for_log("Connection refused");
    assert_eq!(stack.postgres.run(PHASE), "streaming");
    relay.stop();
}

#[test]
fn a_table_that_is_rewritten_after_the_snapshot_is_still_read() {
    let stack = Stack::new();
    stack.insert(100);
    let nowhere = format!("127.0.0.1:{}", free_port());
    stack
        .walpost
        .with("KAFKA_BOOTSTRAP_SERVERS", nowhere)
        .spawn(&[])
        .wait_for_log("publishing the rows");
    // The first transaction delays the snapshot, so that the second can commit between it and the read.
    let (mut first, mut second) = (stack.postgres.client(), stack.postgres.client());
    first.batch_execute("BEGIN; SELECT pg_current_xact_id()").unwrap();
    let mut relay = stack.walpost.spawn(&[]);
    relay.wait_for_log("waits for open write transactions");
    second
        .batch_execute("BEGIN; ALTER TABLE outbox_event ADD noise float DEFAULT random()")
        .unwrap();
    first.batch_execute("COMMIT").unwrap();
    stack.postgres.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    second.batch_execute("COMMIT").unwrap();
    relay.wait_for_log("was rewritten");
    stack.verify();
}
