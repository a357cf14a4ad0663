//! Exactly-once delivery, as a `read_committed` consumer sees it.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::Consumer;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::support::kafka::{self, Kafka, Options, Tail};
use crate::support::postgres::Postgres;
use crate::support::process::{run, unprivileged};
use crate::support::proxy::Edit;
use crate::support::stack::{COLUMNS, Stack, key};
use crate::support::writers::Writers;
use crate::support::{PATIENCE, chaos};

fn stack() -> Stack {
    let mut stack = Stack::new();
    stack.walpost = stack.walpost.with("DELIVERY", "exactly-once");
    stack
}

/// Until the client is dropped, statements of this kind wait.
fn block(stack: &Stack, statements: &str, condition: &str) -> postgres::Client {
    let mut blocker = stack.postgres.client();
    let trigger = format!(
        "CREATE OR REPLACE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN coalesce(new, old); END';
         CREATE TRIGGER wait BEFORE {statements} FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION wait();
         SELECT pg_advisory_lock(7)"
    );
    blocker.batch_execute(&trigger).unwrap();
    blocker
}

fn wait_for_block(stack: &Stack) {
    stack.postgres.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
}

/// Ends the sessions of a killed relay, so that what they waited to do is never done.
fn end_sessions(stack: &Stack) {
    stack.postgres.run("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'walpost'");
}

fn keep_slot(stack: &Stack) {
    stack.postgres.run("SELECT pg_copy_logical_replication_slot('walpost', 'earlier')");
}

/// As a crash can.
fn rewind_slot(stack: &Stack) {
    stack.postgres.wait_for_free_slot();
    stack.postgres.run(
        "SELECT pg_drop_replication_slot('walpost'); SELECT pg_copy_logical_replication_slot('earlier', 'walpost');
         SELECT pg_drop_replication_slot('earlier')",
    );
}

#[test]
fn a_short_run_of_random_faults_gives_no_duplicate() {
    let plan =
        chaos::Plan { events: 20_000, faults: chaos::FAULTS.len(), seed: 2, exactly_once: true };
    assert_eq!(chaos::run(&plan, |_, _| {}).assert_sound(), 0);
}

#[test]
fn skipped_events_are_still_cleaned_up_and_parked_rows_stay() {
    let stack = stack();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    let walpost = stack.walpost.with("AFTER_PUBLISH", "mark");
    let mut relay = walpost.start();
    let blocker = block(&stack, "UPDATE ON outbox_event", "true");
    stack.insert(100);
    stack.insert_sized(1, 60_000);
    stack.insert(100);
    stack.wait_for_parked(11);
    let unparked = "outbox_event WHERE seq <= 100 OR aggregate_id <> md5('1')::uuid";
    stack.tally(unparked).assert_sound();
    relay.kill();
    end_sessions(&stack);
    drop(blocker);

    let _relay = walpost.start();
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    assert!(stack.postgres.holds("count(*) = 11 FROM outbox_event WHERE status = 'NEW'"));
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    stack.wait_for_marks();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_transaction_is_seen_whole_up_to_the_limit_and_a_larger_one_resumes_exactly() {
    let stack = Stack::bare(Postgres::start(), kafka::SHARED.clone());
    stack.kafka.create_topic(&stack.topic, 1, &[]);
    stack.postgres.run(include_str!("../../sql/outbox.sql"));
    let walpost = stack.walpost.with("DELIVERY", "exactly-once").with("MAX_TRANSACTION", "512KiB");
    walpost.start().stop();
    (0..20).for_each(|_| drop(stack.insert(300)));
    let mut relay = walpost.start();
    assert_eq!(stack.verify(), 0);
    // A commit takes an offset, so a gap inside a Postgres transaction would be a split.
    let (consumer, mut start) = (stack.kafka.consumer(), TopicPartitionList::new());
    start.add_partition_offset(&stack.topic, 0, Offset::Beginning).unwrap();
    consumer.assign(&start).unwrap();
    let offsets: Vec<i64> =
        (0..6000).map(|_| consumer.poll(PATIENCE).unwrap().unwrap().offset()).collect();
    assert!(offsets.chunks(300).all(|transaction| transaction[299] - transaction[0] == 299));
    assert!(offsets[5999] > 6005, "the backlog went in several commits");

    let mut tail = Tail::new(&stack.kafka, &stack.topic);
    tail.read_to_end(drop);
    stack.insert(60_000);
    for _ in 0..4 {
        (0..2_000).for_each(|_| drop(tail.poll(PATIENCE).unwrap()));
        relay.kill();
        relay = walpost.start();
    }
    stack.postgres.wait_for_confirmation(&stack.insert(1));
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_frozen_instance_gets_nothing_through_after_a_takeover() {
    let stack = stack();
    let walpost = stack.walpost.with("DATABASE_TIMEOUT", "3s");
    let mut first = walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    let mut second = walpost.spawn(&[]);
    first.freeze();
    // These wait in the frozen instance's socket.
    stack.insert(100);
    second.wait_for_log("streaming from slot");
    stack.verify();
    first.thaw();
    first.wait_for_log("waiting as a standby");
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    assert_eq!(stack.verify(), 0);
    assert!(!second.stop().contains("retrying"), "the successor is not fenced in turn");
}

#[test]
fn when_a_commit_fails_the_transaction_behind_it_does_not_commit() {
    // A request's kind and version.
    const END_TRANSACTION: &str = "\0\x1a\0\x01";
    let (kafka, proxy) = Kafka::start_behind_proxy(Duration::from_millis(5));
    let stack = Stack::on(Postgres::start(), kafka);
    let mut relay = (stack.walpost.with("DELIVERY", "exactly-once"))
        .with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", proxy.port))
        .start();
    let writers = Writers::start(&stack);
    writers.wait_for_more(300);
    proxy.edit(&[Edit::misspelling("walpost.walpost", END_TRANSACTION)]);
    relay.wait_for_log("Kafka did not commit");
    drop(writers);
    stack.postgres.wait_for_confirmation(&stack.insert(1));
    assert_eq!(stack.verify(), 0);
}

/// An abort rewinds the sequence numbers of unanswered batches. Within one epoch, a broker that did
/// store such a batch takes the next for a repeat of it.
#[test]
fn a_batch_that_was_stored_unanswered_and_aborted_is_stored_again() {
    const STORED_BUT_NOT_REPLICATED: u8 = 20;
    let (kafka, proxy) = Kafka::start_behind_proxy(Duration::from_millis(5));
    let stack = Stack::bare(Postgres::start(), kafka);
    stack.postgres.run(include_str!("../../sql/outbox.sql"));
    stack.kafka.create_topic(&stack.topic, 1, &[]);
    stack.kafka.create_topic("outbox.event.strict", 1, &[("max.message.bytes", "50000")]);
    let _relay = (stack.walpost.with("DELIVERY", "exactly-once"))
        .with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", proxy.port))
        .with("KAFKA_RETRY_BACKOFF_MS", 1000)
        .start();
    let insert_beside = |bytes: usize| {
        let strict = format!(
            "INSERT INTO outbox_event {COLUMNS} VALUES ('strict', {}, 'Big', to_jsonb(repeat('x', {bytes})))",
            key(1)
        );
        stack.postgres.run(&(stack.insert_sql("outbox_event", 1) + &strict));
        stack.postgres.wait_for_confirmation(&stack.postgres.position());
    };
    // Each producer learns of both topics.
    (0..3).for_each(|_| insert_beside(1));

    // The answer for one partition, number 0, up to its error code.
    let answer = format!("{}\x02\0\0\0\0\0\0", stack.topic);
    let failure = Edit { text: answer.clone(), beside: answer, amount: STORED_BUT_NOT_REPLICATED };
    // The bad event spoils two transactions.
    proxy.edit(&[failure.clone(), failure]);
    insert_beside(60_000);
    assert!(proxy.has_edited());
    assert_eq!(stack.tally("outbox_event WHERE aggregate_type <> 'strict'").assert_sound(), 0);
}

#[test]
fn copies_of_one_cluster_with_one_slot_name_do_not_fence_each_other() {
    let stacks = [stack(), stack()];
    let mut relays = stacks.each_ref().map(|stack| stack.walpost.start());
    for stack in stacks.iter().cycle().take(4) {
        stack.postgres.wait_for_confirmation(&stack.insert(10));
    }
    assert!(relays.iter_mut().all(|relay| !relay.stop().contains("retrying")));
    assert_eq!(stacks.each_ref().map(Stack::verify), [0, 0]);
}

#[test]
fn after_a_restore_nothing_is_skipped() {
    // The restored log ends before the position, or has grown past it with other transactions.
    for events_after in [1, 2_000] {
        let mut stack = stack();
        stack.walpost.start().stop();
        stack.postgres.stop();
        let (data, backup) = (stack.postgres.data(), stack.postgres.folder.join("backup"));
        run(unprivileged("cp").arg("-a").args([&data, &backup]));
        stack.postgres.resume();
        let mut relay = stack.walpost.start();
        stack.postgres.wait_for_confirmation(&stack.insert(500));
        relay.stop();

        stack.postgres.stop();
        std::fs::remove_dir_all(&data).unwrap();
        std::fs::rename(backup, data).unwrap();
        stack.postgres.resume();
        stack.insert(10);
        stack.insert(events_after);
        let mut relay = stack.walpost.start();
        relay.wait_for_log("there may be duplicates");
        let tally = stack.tally("outbox_event");
        assert_eq!(
            (tally.lost, tally.out_of_order, tally.duplicates, tally.invented),
            (0, 0, 0, 500)
        );
    }
}

#[test]
fn a_parked_event_that_a_failover_took_back_is_not_skipped() {
    // It took back all of the parking, or all but its beginning.
    [r#"{"parkings": 0}"#, r#"{"staged_after": 0, "is_partial": true}"#]
        .into_iter()
        .for_each(take_back_parking);
}

fn take_back_parking(state: &str) {
    let stack = stack();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    let mut relay = stack.walpost.start();
    keep_slot(&stack);
    stack.insert(10);
    stack.insert_sized(1, 60_000);
    stack.wait_for_parked(1);
    relay.stop();
    rewind_slot(&stack);
    stack.postgres.run(&format!(
        "DELETE FROM walpost.parked; UPDATE walpost.relay SET source = jsonb_set(source, '{{once}}', source -> 'once' || '{state}')"
    ));

    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    let mut relay = stack.walpost.start();
    relay.wait_for_log("there may be duplicates");
    assert_eq!(stack.verify(), 10);
}

#[test]
fn killed_between_parking_and_the_commit_and_between_a_release_and_its_removal() {
    let stack = stack();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    let mut relay = stack.walpost.start();
    let blocker = block(&stack, "INSERT ON walpost.parked", "true");
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event {COLUMNS} SELECT '{}', {}, 'Big', to_jsonb(repeat('x', size)) FROM unnest(ARRAY[1, 60000, 1]) size",
        stack.kind,
        key(1),
    ));
    wait_for_block(&stack);
    relay.freeze();
    drop(blocker);
    stack.wait_for_parked(2);
    relay.kill();
    stack.postgres.run("DROP TRIGGER wait ON walpost.parked");

    // The first event must not land behind the two that were staged.
    let mut relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    assert_eq!(stack.tally("outbox_event WHERE seq = 1").assert_sound(), 0);
    let blocker = block(&stack, "DELETE ON walpost.parked", "true");
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    wait_for_block(&stack);
    relay.kill();
    end_sessions(&stack);
    drop(blocker);
    stack.wait_for_parked(2);

    let _relay = stack.walpost.start();
    stack.wait_for_parked(0);
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_missing_topic_is_parked_under_load_and_released_once() {
    let kafka = Arc::new(Kafka::start("auto.create.topics.enable=false"));
    let stack = Stack::bare(Postgres::start(), kafka);
    stack.postgres.run(include_str!("../../sql/outbox.sql"));
    let walpost = stack
        .walpost
        .with("DELIVERY", "exactly-once")
        .with("TOPIC_GRACE", "200ms")
        .with("PARK_MAX_EVENTS", "500");
    stack.insert(100);
    let mut relay = walpost.start();
    let writers = Writers::start(&stack);
    relay.wait_for_log("the parking limit is reached");
    stack.kafka.create_topic(&stack.topic, 3, &[]);
    stack.wait_for_parked(0);
    writers.wait_for_more(500);
    drop(writers);
    stack.postgres.wait_for_confirmation(&stack.insert(1));
    assert_eq!(stack.verify(), 0);

    stack.kafka.delete_topic(&stack.topic);
    stack.postgres.run("TRUNCATE outbox_event");
    stack.insert(20);
    stack.wait_for_parked(20);
    stack.kafka.create_topic(&stack.topic, 3, &[]);
    stack.wait_for_parked(0);
    assert_eq!(stack.verify(), 0);
}

#[test]
fn missing_topics_in_a_row_do_not_outlast_the_transaction() {
    let stack = stack();
    let _relay = (stack.walpost.with("KAFKA_ALLOW_AUTO_CREATE_TOPICS", "false"))
        .with("TOPIC_GRACE", "1s")
        .with("KAFKA_TRANSACTION_TIMEOUT_MS", 10_000)
        .with("MAX_IN_FLIGHT", "64KiB")
        .start();
    // Each topic's events fill the room, so the next is met only afterwards.
    let insert = stack.insert_sql("outbox_event", 100);
    let missing = (0..30).map(|n| insert.replace(&stack.kind, &format!("{}x{n}", stack.kind)));
    stack.postgres.run(&(insert.clone() + &missing.collect::<String>()));
    stack.wait_for_parked(3_000);
    let published = format!("outbox_event WHERE aggregate_type = '{}'", stack.kind);
    assert_eq!(stack.tally(&published).assert_sound(), 0);
}

#[test]
fn a_deleted_position_topic_is_made_again() {
    let stack = stack();
    let topic = format!("{}.positions", stack.kind);
    let walpost = stack.walpost.with("POSITION_TOPIC", &topic).with("TOPIC_PARTITIONS", 3);
    let mut relay = walpost.start();
    (0..3).for_each(|_| stack.postgres.wait_for_confirmation(&stack.insert(10)));
    stack.kafka.delete_topic(&topic);
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    relay.stop();
    let _relay = walpost.start();
    stack.verify();
}

#[test]
fn an_outage_that_has_ended_is_not_reported_again() {
    let kafka = Kafka::start_with(&Options { release: "kafka-4.2", ..Options::default() });
    let stack = Stack::on(Postgres::start(), Arc::new(kafka));
    let mut relay = stack.walpost.with("DELIVERY", "exactly-once").start();
    stack.postgres.wait_for_confirmation(&stack.insert(1));
    stack.kafka.stop(0);
    stack.insert(1);
    relay.wait_for_log("WARN Kafka");
    stack.kafka.resume(0);
    // One commit for each producer.
    (0..2).for_each(|_| stack.postgres.wait_for_confirmation(&stack.insert(1)));
    assert_eq!(stack.verify(), 0);
    let log = relay.stop();
    let (_, afterwards) = log.split_once("acknowledges events again").unwrap();
    assert!(!afterwards.contains("Connection refused"), "{log}");
}

#[test]
fn the_events_of_a_table_that_newly_matches_are_not_skipped() {
    let stack = stack();
    stack.postgres.run("CREATE PUBLICATION walpost FOR ALL TABLES WITH (publish = 'insert')");
    let mut relay = stack.walpost.with("TABLE", "~public.outbox_.*").start();
    // Keeps the relay from noticing the table before it has committed a later position.
    let blocker = block(&stack, "UPDATE ON walpost.relay", "true");
    stack.insert(1);
    wait_for_block(&stack);
    stack.postgres.run(&format!(
        "CREATE TABLE outbox_new (LIKE outbox_event INCLUDING ALL); {} CREATE TABLE kept AS TABLE outbox_new; DELETE FROM outbox_new",
        stack.insert_sql("outbox_new", 10)
    ));
    stack.insert(1);
    stack.tally("outbox_event").assert_sound();
    drop(blocker);
    relay.wait_for_log("a table that is new");
    assert_eq!(stack.tally("kept").lost, 0);
}

#[test]
fn halting_leaves_no_transaction_open() {
    let stack = stack();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    let mut relay = stack.walpost.with("ON_BAD_EVENT", "halt").start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    let bad = format!(
        "INSERT INTO outbox_event {COLUMNS} VALUES ('{}', {}, 'Big', to_jsonb(repeat('x', 60000)))",
        stack.kind,
        key(1)
    );
    stack.postgres.run(&(stack.insert_sql("outbox_event", 10) + &bad));
    relay.exits(3, &["max.message.bytes"]);
    let all: rdkafka::consumer::BaseConsumer =
        stack.kafka.client_config().set("isolation.level", "read_uncommitted").create().unwrap();
    let committed = stack.kafka.consumer();
    let started = std::time::Instant::now();
    crate::support::wait_until("the abort", || {
        kafka::end_offsets(&all, &stack.topic) == kafka::end_offsets(&committed, &stack.topic)
    });
    assert!(started.elapsed().as_secs() < 45, "it ended by its timeout");
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    let _relay = stack.walpost.start();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn the_position_is_found_behind_other_relays_records() {
    let stack = stack();
    let topic = format!("{}.positions", stack.kind);
    let walpost = stack.walpost.with("POSITION_TOPIC", &topic);
    let mut relay = walpost.start();
    let other: BaseProducer =
        stack.kafka.client_config().set("transactional.id", &topic).create().unwrap();
    other.init_transactions(PATIENCE).unwrap();
    other.begin_transaction().unwrap();
    let write = |count| {
        (0..count)
            .for_each(|_| other.send(BaseRecord::to(&topic).key("other").payload("x")).unwrap());
        other.flush(PATIENCE).unwrap();
    };
    write(1);
    keep_slot(&stack);
    stack.insert(100);
    stack.verify();
    relay.stop();
    rewind_slot(&stack);
    write(5_000);

    let mut relay = walpost.spawn(&[]);
    relay.wait_for_log("an open transaction hides");
    other.commit_transaction(PATIENCE).unwrap();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    assert_eq!(stack.verify(), 0);
}

#[test]
fn switching_the_mode_loses_nothing() {
    let stack = stack();
    let writers = Writers::start(&stack);
    for (delivery, is_killed) in [
        ("exactly-once", false),
        ("at-least-once", true),
        ("exactly-once", true),
        ("at-least-once", false),
    ] {
        let mut relay = stack.walpost.with("DELIVERY", delivery).start();
        writers.wait_for_more(500);
        if !is_killed {
            relay.stop();
        }
    }
    drop(writers);
    let _relay = stack.walpost.start();
    stack.verify();
}

#[test]
fn what_cannot_keep_the_guarantee_is_refused() {
    let stack = stack();
    let report = stack.walpost.succeeds(&["check"]);
    assert!(report.contains("Kafka allows transactions"), "{report}");
    stack.walpost.with("SOURCE", "poll").fails(&[], 2, &["cannot deliver exactly once"]);
    stack.walpost.with("KAFKA_TRANSACTION_TIMEOUT_MS", "5000").fails(
        &[],
        2,
        &["WALPOST_TOPIC_GRACE"],
    );
    let expiring = stack.walpost.with("POSITION_TOPIC", &stack.topic);
    assert!(expiring.fails(&["check"], 3, &[]).contains("Set it to compact"));
    expiring.fails(&[], 3, &["positions would expire"]);

    let lone = Kafka::start("transaction.state.log.replication.factor=3");
    let report =
        stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", &lone.bootstrap).fails(&["check"], 1, &[]);
    assert!(report.contains("transaction.state.log.replication.factor"), "{report}");
}
