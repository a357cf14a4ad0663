//! From the log to polling, and back.

use crate::support::stack::Stack;
use crate::support::writers::Writers;

#[test]
fn with_marks_either_switch_loses_and_repeats_nothing() {
    let stack = Stack::new();
    let (wal, poll) =
        (stack.walpost.with("AFTER_PUBLISH", "mark"), stack.walpost.with("SOURCE", "poll"));
    let writers = Writers::start(&stack);
    for command in ["adopt", "recover"] {
        let mut relay = wal.start();
        writers.wait_for_more(500);
        relay.stop();
        writers.wait_for_more(500);
        poll.fails(&[], 3, &["keep the log for ever", "walpost adopt"]);
        poll.succeeds(&[command]);
        assert!(stack.postgres.holds("NOT EXISTS (TABLE pg_replication_slots)"));
        let mut worker = poll.start();
        writers.wait_for_more(500);
        worker.stop();
        writers.wait_for_more(500);
    }
    let _relay = wal.with("BACKFILL", "false").start();
    drop(writers);
    stack.wait_for_marks();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn the_log_relay_takes_over_only_from_workers_that_are_gone() {
    let stack = Stack::new();
    let mut worker = stack.walpost.with("SOURCE", "poll").start();
    let writers = Writers::start(&stack);
    writers.wait_for_more(500);
    stack.walpost.fails(&["adopt"], 3, &["pass over their unpublished rows"]);
    // A worker that misses its reports for 4 s counts as gone, as a slow machine could make this one.
    stack.postgres.run("INSERT INTO walpost.worker (slot, name, state, seen) VALUES ('walpost', 'other', 'resting', 'infinity')");
    for command in ["run", "check", "recover"] {
        assert!(stack.walpost.fails(&[command], 3, &[]).contains("workers are polling"));
    }
    stack.postgres.run("DELETE FROM walpost.worker WHERE name = 'other'");
    worker.freeze();
    let _relay = stack.walpost.with("AFTER_PUBLISH", "mark").start();
    worker.thaw();
    worker.exits(3, &["keep the log for ever"]);
    drop(writers);
    stack.wait_for_marks();
    stack.verify();
}

#[test]
fn rows_that_keep_left_unmarked_are_not_polled_again() {
    let stack = Stack::new();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    let mut relay = stack.walpost.start();
    stack.insert_sized(1, 60_000);
    stack.postgres.wait_for_confirmation(&stack.insert(100));
    relay.stop();
    // As the first release stored them.
    stack.postgres.run(
        r#"UPDATE walpost.relay SET source = source - 'marked' - 'polled';
           UPDATE walpost.parked SET relation = convert_to((convert_from(relation, 'UTF8')::jsonb - 'table_oid')::text, 'UTF8')"#,
    );
    // Marking from now on does not mend the past.
    stack.walpost.with("AFTER_PUBLISH", "mark").start().stop();
    stack.insert(100);

    let poll = stack.walpost.with("SOURCE", "poll");
    poll.fails(&[], 3, &["unmarked", "walpost adopt"]);
    for command in ["run", "adopt"] {
        poll.with("SLOT", "other").fails(&[command], 3, &["WALPOST_SLOT=walpost"]);
    }
    poll.fails(&["drop"], 3, &["unmarked", "walpost adopt"]);
    poll.succeeds(&["adopt"]);
    assert!(stack.postgres.holds("count(*) = 21 FROM outbox_event WHERE status = 'NEW'"));
    stack.insert(100);
    let _worker = poll.start();
    stack.postgres.wait_until("count(*) = 31 FROM outbox_event WHERE lease_owner = 'parked'");
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    stack.wait_for_marks();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn rows_whose_parked_copies_were_dropped_are_polled_again() {
    let stack = Stack::new();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    let poll = stack.walpost.with("SOURCE", "poll");
    let mut worker = poll.start();
    stack.insert_sized(1, 60_000);
    stack.insert_sized(1, 10);
    stack.postgres.wait_until("count(*) = 2 FROM outbox_event WHERE lease_owner = 'parked'");
    worker.stop();
    poll.succeeds(&["drop", "--force"]);
    stack.postgres.run("UPDATE outbox_event SET payload = '{}' WHERE seq = 1");
    stack.insert_sized(1, 10);
    let _worker = poll.start();
    stack.wait_for_marks();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn polling_can_begin_without_the_rows_that_are_there() {
    let stack = Stack::new();
    stack.insert(10);
    let poll = stack.walpost.with("SOURCE", "poll").with("BACKFILL", "false");
    poll.fails(&[], 3, &["walpost adopt"]);
    assert!(poll.succeeds(&["adopt"]).contains("Took 10 rows"));
    stack.insert(10);
    let _worker = poll.start();
    stack.wait_for_marks();
    assert_eq!(stack.tally("outbox_event WHERE seq > 10").assert_sound(), 0);
}

#[test]
fn rows_that_the_log_never_gave_are_not_taken_as_published() {
    let stack = Stack::without_table();
    stack.postgres.run(&include_str!("../../sql/outbox.sql").replace("outbox_event", "part"));
    stack.postgres.run(
        "ALTER TABLE part ALTER seq DROP IDENTITY, ADD COLUMN n serial;
         CREATE TABLE outbox_event (LIKE part INCLUDING ALL) PARTITION BY HASH (id); ALTER TABLE part ALTER seq SET DEFAULT nextval('part_n_seq')",
    );
    stack.walpost.start().stop();
    stack.postgres.run(&stack.insert_sql("part", 10));
    stack.postgres.run(
        "ALTER TABLE outbox_event ATTACH PARTITION part FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
    );
    let poll = stack.walpost.with("SOURCE", "poll");
    poll.succeeds(&["adopt"]);
    assert_eq!(stack.verify(), 0);

    stack.walpost.start().stop();
    stack.postgres.run(&stack.insert_sql("part", 10));
    stack.postgres.wait_for_free_slot();
    stack.postgres.run("SELECT pg_drop_replication_slot('walpost')");
    poll.fails(&["adopt"], 3, &["may never have been sent", "walpost recover"]);
    poll.succeeds(&["recover"]);
    let _worker = poll.start();
    stack.verify();
}
