//! `recover`, `adopt`, `replay` and `drop`.

use crate::support::stack::Stack;

/// Ten events of 2020 that Kafka has, and five of 2021 that a lost slot took with it.
fn with_gap() -> Stack {
    let stack = Stack::new();
    stack.insert(10);
    stack.walpost.start().stop();
    stack.insert(5);
    stack.postgres.wait_for_free_slot();
    stack.postgres.run(
        "UPDATE outbox_event SET occurred_at = CASE WHEN seq > 10 THEN date '2021-06-01' ELSE '2020-06-01' END;
         SELECT pg_drop_replication_slot('walpost')",
    );
    stack
}

#[test]
fn recover_counts_first_and_takes_a_starting_point() {
    let stack = with_gap();
    let preview = stack.walpost.succeeds(&["recover", "--dry-run"]);
    assert!(preview.contains("15 rows will be sent") && preview.contains("cannot be brought back"));
    stack.walpost.fails(&["recover", "--since", "the day'; --"], 2, &["invalid input syntax"]);
    stack.walpost.fails(&[], 3, &["is gone"]);

    assert!(
        stack
            .walpost
            .succeeds(&["recover", "--since", "2021-01-01"])
            .contains("5 rows will be sent")
    );
    assert_eq!(stack.verify(), 0);
    let _relay = stack.walpost.start();
    stack.walpost.fails(&["recover"], 3, &["is in use"]);
    stack.insert(5);
    assert_eq!(stack.verify(), 0);
}

#[test]
fn adopt_accepts_the_gap_and_replay_fills_it_by_id_or_time() {
    let stack = with_gap();
    assert!(stack.walpost.succeeds(&["adopt"]).contains("Created slot"));
    let _relay = stack.walpost.start();
    stack.postgres.wait_for_rounds(1);
    assert_eq!(stack.records(10).len(), 10);

    stack.walpost.fails(&["replay"], 2, &[]);
    assert!(
        stack
            .walpost
            .succeeds(&["replay", "--until", "2021-01-01", "--dry-run"])
            .contains("10 rows match")
    );
    assert!(
        stack.walpost.succeeds(&["replay", "--since", "2021-01-01"]).contains("Published 5 rows")
    );
    assert_eq!(stack.verify(), 0);

    let id = stack
        .postgres
        .run("UPDATE outbox_event SET status = 'PUBLISHED' WHERE seq = 1 RETURNING id");
    stack.walpost.succeeds(&["replay", "--id", &id]);
    assert_eq!(stack.verify(), 1);
    stack.walpost.fails(&["replay", "--id", &id, &"0".repeat(32)], 2, &["match no row"]);
    stack.walpost.fails(&["replay", "--id", "x') OR true --"], 2, &["invalid input syntax"]);
}

#[test]
fn drop_refuses_while_events_are_undelivered() {
    let stack = Stack::new();
    let mut relay = stack.walpost.start();
    stack.walpost.fails(&["drop"], 3, &["is in use"]);
    relay.stop();
    let last = stack.insert(5);
    stack.walpost.fails(&["drop"], 3, &["undelivered", "--force"]);

    let mut relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&last);
    relay.stop();
    stack.walpost.succeeds(&["drop"]);
    assert!(stack.postgres.holds(
        "NOT EXISTS (SELECT FROM pg_replication_slots) AND NOT EXISTS (SELECT FROM pg_publication) \
         AND to_regnamespace('walpost') IS NULL"
    ));
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_forced_drop_spares_what_is_not_its_own() {
    let stack = Stack::new();
    stack.postgres.run("CREATE PUBLICATION walpost FOR TABLE outbox_event");
    let _other = stack.walpost.with("SLOT", "other").start();
    let mut relay = stack.walpost.start();
    stack.insert_sized(1, 2_000_000);
    stack.wait_for_parked(2);
    relay.stop();
    stack.walpost.fails(&["drop"], 3, &["1 events are parked"]);
    stack.walpost.succeeds(&["drop", "--force"]);
    assert_eq!(stack.postgres.run("SELECT string_agg(slot, ',') FROM walpost.parked"), "other");
    assert_eq!(
        stack.postgres.run("SELECT string_agg(slot_name, ',') FROM pg_replication_slots"),
        "other"
    );
    assert_eq!(stack.postgres.run("SELECT count(*) FROM pg_publication"), "1");
}

#[test]
fn a_starting_point_does_not_cancel_an_unfinished_backfill() {
    let stack = Stack::new();
    stack.insert(10);
    let nowhere = format!("127.0.0.1:{}", crate::support::process::free_port());
    stack
        .walpost
        .with("KAFKA_BOOTSTRAP_SERVERS", nowhere)
        .spawn(&[])
        .wait_for_log("publishing the rows");
    stack.postgres.wait_for_free_slot();
    stack.postgres.run("SELECT pg_drop_replication_slot('walpost')");
    stack.walpost.succeeds(&["recover", "--since", "now"]);
    stack.verify();
}

#[test]
fn recover_keeps_a_readable_slot_whose_record_is_gone() {
    let stack = Stack::new();
    stack.walpost.start().stop();
    stack.insert(10);
    stack.postgres.run("CREATE TABLE kept AS TABLE outbox_event; DELETE FROM outbox_event; DROP SCHEMA walpost CASCADE");
    stack.walpost.succeeds(&["recover"]);
    let _relay = stack.walpost.start();
    stack.tally("kept").assert_sound();
}
