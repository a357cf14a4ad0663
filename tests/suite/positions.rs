//! What is confirmed, and when.

use std::io::Write;

use crate::support::stack::{COLUMNS, Stack, key};
use crate::support::writers::Writers;

#[test]
fn a_frozen_broker_holds_the_slot_still_while_postgres_is_answered() {
    let stack = Stack::with_own_kafka();
    let _relay = stack.walpost.with("DATABASE_TIMEOUT", "4s").start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    let walsender = stack.postgres.run("SELECT pid FROM pg_stat_replication");

    stack.kafka.node(0).freeze();
    let held = stack.insert(10);
    // Later positions, from other work and from keepalives, must not pass the events either.
    stack.postgres.run("CREATE TABLE other AS SELECT generate_series(1, 100000)");
    stack.postgres.wait_for_reading(&stack.postgres.position());
    stack.postgres.wait_for_rounds(2);
    let confirmed = stack.postgres.confirmed();
    assert!(stack.postgres.holds(&format!("'{confirmed}'::pg_lsn < '{held}'")));

    // With its buffers full walpost stops reading, for longer than the server would bear silence.
    let last = stack.insert(50_000);
    stack.postgres.wait_for_rounds(6);
    assert_eq!(stack.postgres.confirmed(), confirmed);
    assert_eq!(stack.postgres.run("SELECT pid FROM pg_stat_replication"), walsender);

    stack.kafka.node(0).thaw();
    stack.postgres.wait_for_confirmation(&last);
    assert_eq!(stack.verify(), 0);
}

#[test]
fn an_acknowledgement_on_one_topic_does_not_confirm_an_earlier_event_on_another() {
    let stack = Stack::new();
    let strict =
        stack.walpost.with("KAFKA_ALLOW_AUTO_CREATE_TOPICS", false).with("TOPIC_GRACE", "1h");
    let _relay = strict.start();
    let late = format!("{}late", stack.kind);
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event {COLUMNS} VALUES ('{late}', {}, 'A', '1')",
        key(1)
    ));
    let held = stack.postgres.position();
    let last = stack.insert(10);
    stack.kafka.wait_for_count(&stack.topic, 10);
    stack.postgres.wait_for_rounds(3);
    assert!(stack.postgres.holds(&format!("'{}'::pg_lsn < '{held}'", stack.postgres.confirmed())));

    stack.kafka.create_topic(&format!("outbox.event.{late}"), 1, &[]);
    stack.postgres.wait_for_confirmation(&last);
    assert_eq!(stack.kafka.records(&format!("outbox.event.{late}"), 1).len(), 1);
}

#[test]
fn interleaved_transactions_arrive_in_commit_order_across_a_crash() {
    let stack = Stack::new();
    let mut relay = stack.walpost.start();
    let insert = |name| {
        format!(
            "INSERT INTO outbox_event {COLUMNS} VALUES ('{}', {}, '{name}', '1')",
            stack.kind,
            key(1)
        )
    };
    let mut slow = stack.postgres.client();
    slow.batch_execute(&format!("BEGIN; {}", insert("first in, last out"))).unwrap();
    stack.postgres.run(&insert("overtakes"));
    // The slot passes the open transaction's row.
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    relay.kill();
    slow.batch_execute("COMMIT").unwrap();

    let _relay = stack.walpost.start();
    let records = stack.records(2);
    let types: Vec<_> = records.iter().map(|r| r.header("event_type").unwrap()).collect();
    assert_eq!(types, ["overtakes", "first in, last out"]);
}

#[test]
fn rows_of_a_copy_survive_a_crash_after_the_first_acknowledgements() {
    let stack = Stack::new();
    let mut relay = stack.walpost.with("MAX_IN_FLIGHT", "4KiB").start();
    let mut client = stack.postgres.client();
    let mut copy = client.copy_in(&format!("COPY outbox_event {COLUMNS} FROM STDIN")).unwrap();
    for n in 0..30_000 {
        writeln!(copy, "{}\t00000000-0000-0000-0000-00000000000{}\tPlaced\t{n}", stack.kind, n % 7)
            .unwrap();
    }
    copy.finish().unwrap();
    stack.kafka.wait_for_count(&stack.topic, 1);
    relay.kill();

    let _relay = stack.walpost.start();
    stack.verify();
}

#[test]
fn an_idle_slot_follows_other_work_and_then_leaves_the_database_alone() {
    let stack = Stack::new();
    stack.postgres.set("autovacuum", "off");
    stack.postgres.run("CREATE DATABASE other");
    let _relay = stack.walpost.start();

    stack.postgres.run("CREATE TABLE busy AS SELECT 1");
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    let mut elsewhere =
        stack.postgres.client_config().dbname("other").connect(postgres::NoTls).unwrap();
    elsewhere.batch_execute("CREATE TABLE busy AS SELECT generate_series(1, 100000)").unwrap();
    let position = stack.postgres.position();
    stack.postgres.wait_for_confirmation(&position);

    // Its own writes are no reason for more.
    let writes = || stack.postgres.run("SELECT writes FROM walpost.relay");
    stack.postgres.wait_for_rounds(6);
    let settled = writes();
    stack.postgres.wait_for_rounds(5);
    assert_eq!(writes(), settled);

    crate::support::wait_until("the log to be released", || {
        stack.postgres.run("CHECKPOINT; INSERT INTO busy VALUES (1)");
        stack.postgres.holds(&format!("restart_lsn >= '{position}' FROM pg_replication_slots"))
    });
}

#[test]
fn clean_stops_give_no_duplicates_under_load_or_in_a_backlog() {
    let stack = Stack::new();
    let mut relay = stack.walpost.start();
    let writers = Writers::start(&stack);
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGTERM] {
        writers.wait_for_more(300);
        relay.signal(signal);
        relay.exits(0, &[]);
        relay = stack.walpost.start();
    }
    drop(writers);
    relay.stop();

    let before = stack.records(0).len();
    let batch = stack.insert_sql("outbox_event", 100);
    stack
        .postgres
        .run(&format!("DO $$ BEGIN FOR i IN 1..500 LOOP {batch} COMMIT; END LOOP; END $$"));
    let mut relay = stack.walpost.with("MAX_IN_FLIGHT", "8KiB").start();
    stack.kafka.wait_for_count(&stack.topic, before + 500);
    relay.stop();
    let _relay = stack.walpost.start();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_drain_past_its_deadline_exits_1_and_loses_nothing() {
    let stack = Stack::new();
    let nowhere = format!("127.0.0.1:{}", crate::support::process::free_port());
    let mut relay =
        stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", nowhere).with("DRAIN_TIMEOUT", "1s").start();
    stack.postgres.wait_for_reading(&stack.insert(10));
    relay.signal(libc::SIGTERM);
    relay.exits(1, &["Nothing is lost"]);

    let _relay = stack.walpost.start();
    assert_eq!(stack.verify(), 0);
}
