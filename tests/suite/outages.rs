//! Servers that go away, and what walpost must not do to Postgres meanwhile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::support::kafka::{self, Kafka, Options};
use crate::support::postgres::Postgres;
use crate::support::proxy::{Edit, Proxy};
use crate::support::stack::Stack;
use crate::support::writers::Writers;

const MIB: u64 = 1 << 20;

fn assert_nothing_parked_and_few_lines(stack: &Stack, log: &str) {
    assert!(!log.contains("parked") && log.lines().count() < 40, "{log}");
    assert!(stack.postgres.holds("NOT EXISTS (SELECT FROM walpost.parked)"));
}

#[test]
fn kafka_stops_crashes_and_freezes_under_load() {
    let stack = Stack::with_own_kafka();
    let mut relay = stack.walpost.with("TOPIC_GRACE", "3s").start();
    let writers = Writers::start(&stack);
    let flows = || {
        writers.wait_for_more(100);
        stack.postgres.wait_for_confirmation(&stack.postgres.position());
    };
    flows();
    stack.kafka.stop(0);
    stack.postgres.wait_for_rounds(4);
    stack.kafka.resume(0);
    flows();
    stack.kafka.node(0).kill();
    stack.kafka.resume(0);
    flows();
    stack.kafka.node(0).freeze();
    stack.postgres.wait_for_rounds(4);
    stack.kafka.node(0).thaw();
    flows();
    drop(writers);
    stack.verify();
    assert_nothing_parked_and_few_lines(&stack, &relay.stop());
}

#[test]
fn leaders_move_in_a_three_broker_cluster() {
    let settings =
        "min.insync.replicas=2\nbroker.session.timeout.ms=6000\nbroker.heartbeat.interval.ms=500";
    let kafka = Kafka::start_with(&Options { brokers: 3, settings, ..Options::default() });
    let stack = Stack::on(Postgres::start(), Arc::new(kafka));
    let mut relay = stack.walpost.start();
    let writers = Writers::start(&stack);
    writers.wait_for_more(500);
    assert!(stack.kafka.leaders(&stack.topic).contains(&1));
    stack.kafka.stop(1);
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    assert!(!stack.kafka.leaders(&stack.topic).contains(&1));
    stack.kafka.resume(1);
    writers.wait_for_more(500);
    stack.kafka.node(2).kill();
    writers.wait_for_more(500);
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    drop(writers);
    stack.verify();
    assert_nothing_parked_and_few_lines(&stack, &relay.stop());
}

#[test]
fn postgres_is_late_restarts_and_crashes_under_load() {
    let mut stack = Stack::new();
    stack.postgres.stop();
    let mut relay = stack.walpost.spawn(&[]);
    relay.wait_for_log("cannot connect to Postgres");
    stack.postgres.resume();
    let writers = Writers::start(&stack);
    for fault in [Postgres::stop, Postgres::crash, Postgres::crash] {
        writers.wait_for_more(300);
        stack.postgres.wait_for_confirmation(&stack.postgres.position());
        fault(&mut stack.postgres);
        stack.postgres.resume();
    }
    writers.wait_for_more(300);
    drop(writers);
    stack.verify();
    assert_nothing_parked_and_few_lines(&stack, &relay.log());
    assert_eq!(relay.exit_code(), None);
}

#[test]
fn half_open_connections_are_noticed() {
    for strand in [Proxy::strand, Proxy::strand_oldest] {
        let stack = Stack::new();
        let proxy = Proxy::to(stack.postgres.port);
        let url = format!("postgres://postgres@127.0.0.1:{}", proxy.port);
        let mut relay =
            stack.walpost.with("DATABASE_URL", url).with("DATABASE_TIMEOUT", "3s").start();
        stack.postgres.wait_for_confirmation(&stack.insert(10));
        strand(&proxy);
        stack.insert(10);
        stack.verify();
        relay.wait_for_log_count("streaming from slot", 2);
    }
}

#[test]
fn a_fast_shutdown_is_not_held_up_by_an_idle_relay_or_by_full_buffers() {
    let mut stack = Stack::with_own_kafka();
    let relay = stack.walpost.start();
    let restart = |postgres: &mut Postgres| {
        let started = Instant::now();
        postgres.stop();
        assert!(started.elapsed() < Duration::from_secs(10), "{:?}", started.elapsed());
        postgres.resume();
    };
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    stack.postgres.run("CREATE TABLE other AS SELECT 1");
    restart(&mut stack.postgres);

    stack.kafka.node(0).freeze();
    (0..100).for_each(|key| drop(stack.insert_sized(key, 900_000)));
    stack.insert(100_000);
    stack.postgres.wait_until(
        "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event ILIKE 'WalSenderWriteData')",
    );
    stack.postgres.wait_for_rounds(2);
    assert!(relay.peak_rss_bytes() < 64 * MIB, "{} MiB", relay.peak_rss_bytes() / MIB);
    restart(&mut stack.postgres);

    stack.kafka.node(0).thaw();
    stack.verify();
}

#[test]
fn one_transaction_of_five_million_rows_takes_bounded_memory() {
    const ROWS: usize = 5_000_000;
    let kafka = Kafka::start_with(&Options { jvm: kafka::SERVER_JVM, ..Options::default() });
    let stack = Stack::bare(Postgres::start(), Arc::new(kafka));
    stack.postgres.run("CREATE TABLE outbox_event (id int, aggregate_id int, payload text)");
    let relay = stack.walpost.with("TOPIC", &stack.topic).start();
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event SELECT n, n % 100, '' FROM generate_series(1, {ROWS}) n"
    ));
    (1..=5).for_each(|fifth| stack.kafka.wait_for_count(&stack.topic, ROWS / 5 * fifth));
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    assert!(relay.peak_rss_bytes() < 64 * MIB, "{} MiB", relay.peak_rss_bytes() / MIB);

    // Each key must count up in steps of 100, which is the shared check without its memory.
    let mut next: Vec<usize> = (0..100).map(|key| if key == 0 { 100 } else { key }).collect();
    kafka::Tail::new(&stack.kafka, &stack.topic).read_to_end(|record| {
        let id: usize = record.header("id").unwrap().parse().unwrap();
        assert_eq!(next[id % 100], id);
        next[id % 100] += 100;
    });
    assert!(next.iter().all(|&id| id > ROWS));
}

#[test]
fn becoming_a_synchronous_standby_is_refused_while_running() {
    let stack = Stack::new();
    let mut relay = stack.walpost.start();
    stack.postgres.set("synchronous_standby_names", "walpost");
    relay.exits(3, &["synchronous_standby_names"]);
}

#[test]
fn a_read_only_database_holds_the_slot_until_it_is_writable() {
    let stack = Stack::new();
    let mut relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    stack.postgres.set("default_transaction_read_only", "on");
    stack
        .postgres
        .run(&format!("BEGIN READ WRITE; {} COMMIT", stack.insert_sql("outbox_event", 10)));
    let last = stack.postgres.position();
    relay.wait_for_log("make the database writable");
    assert!(stack.postgres.holds(&format!("'{}'::pg_lsn < '{last}'", stack.postgres.confirmed())));
    stack.postgres.set("default_transaction_read_only", "off");
    stack.postgres.wait_for_confirmation(&last);
    stack.verify();
}

#[test]
fn the_databases_own_timeouts_and_a_long_table_lock_do_not_disturb_the_relay() {
    let stack = Stack::new();
    stack.insert(50_000);
    stack.postgres.run(
        "CREATE ROLE relay LOGIN SUPERUSER; ALTER ROLE relay SET statement_timeout = 1;
         ALTER ROLE relay SET idle_session_timeout = 1; ALTER ROLE relay SET lock_timeout = 1",
    );
    if stack.postgres.version() >= 17 {
        stack.postgres.run("ALTER ROLE relay SET transaction_timeout = 900");
    }
    let url = stack.postgres.url().replace("postgres@", "relay@");
    let mut relay = stack.walpost.with("DATABASE_URL", url).start();
    let mut migration = stack.postgres.client();
    migration.batch_execute("BEGIN; LOCK outbox_event").unwrap();
    stack.postgres.run("CREATE TABLE other AS SELECT 1");
    stack.postgres.wait_for_confirmation(&stack.postgres.position());
    drop(migration);
    assert_eq!(stack.verify(), 0);
    assert!(!relay.stop().contains("retrying"));
}

/// A broker takes any sequence number from a producer that it does not know yet.
#[test]
fn a_failed_first_batch_is_sent_again_though_the_next_succeeds() {
    // The delay has the second batch leave before the first is answered.
    let (kafka, proxy) = Kafka::start_behind_proxy(Duration::from_millis(20));
    let duplicates = |delivery| {
        let stack = Stack::bare(Postgres::start(), kafka.clone());
        stack.postgres.run(include_str!("../../sql/outbox.sql"));
        kafka.create_topic(&stack.topic, 1, &[]);
        let walpost = (stack.walpost.with("DELIVERY", delivery))
            .with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", proxy.port))
            .with("KAFKA_BATCH_NUM_MESSAGES", 1);
        let _relay = walpost.start();
        // An unknown topic is an error that passes.
        proxy.edit(&[Edit::misspelling(&stack.topic, "Placed")]);
        stack.postgres.wait_for_confirmation(&stack.insert(30));
        assert!(proxy.has_edited());
        stack.verify()
    };
    duplicates("at-least-once");
    assert_eq!(duplicates("exactly-once"), 0);
}
