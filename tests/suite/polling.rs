//! The leasing relay.

use crate::support::pooler::Pooler;
use crate::support::postgres::Postgres;
use crate::support::process::free_port;
use crate::support::stack::{COLUMNS, PLAIN_OUTBOX, Stack, key};
use crate::support::writers::Writers;
use crate::support::{http, kafka, wait_until};

const MINIMAL: &str = "wal_level = minimal\nmax_wal_senders = 0";

fn stack() -> Stack {
    let mut stack = Stack::on(Postgres::start_with(MINIMAL), kafka::SHARED.clone());
    stack.walpost = stack.walpost.with("SOURCE", "poll").with("LEASE", "3s");
    stack
}

/// Until the client is dropped, marking a row waits and then fails.
fn block_marks(stack: &Stack) -> postgres::Client {
    let mut blocker = stack.postgres.client();
    let trigger = "
        CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN new; END';
        CREATE TRIGGER wait BEFORE UPDATE ON outbox_event FOR EACH ROW
            WHEN (new.status = 'PUBLISHED') EXECUTE FUNCTION wait();
        SELECT pg_advisory_lock(7)";
    blocker.batch_execute(trigger).unwrap();
    blocker
}

#[test]
fn killed_after_commit_lease_send_and_mark() {
    let stack = stack();
    let mut relay = stack.walpost.start();
    relay.freeze();
    stack.insert(10);
    relay.kill();
    stack.postgres.wait_until("max(seen) < now() - interval '4 s' FROM walpost.worker");

    let mut relay =
        stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", free_port())).start();
    stack.postgres.wait_until("bool_and(status = 'LEASED') FROM outbox_event");
    relay.kill();
    stack.postgres.wait_until("max(seen) < now() - interval '4 s' FROM walpost.worker");
    assert_eq!(stack.records(0).len(), 0);

    let blocker = block_marks(&stack);
    let mut relay = stack.walpost.with("LEASE", "1m").start();
    relay.wait_for_log("waits for a lock");
    stack.kafka.wait_for_count(&stack.topic, 10);
    relay.kill();
    assert!(stack.postgres.holds("bool_and(status = 'LEASED') FROM outbox_event"));
    stack.postgres.run("UPDATE outbox_event SET lease_until = lease_until - interval '1 min'");
    drop(blocker);

    let mut relay = stack.walpost.with("LEASE", "1m").start();
    stack.wait_for_marks();
    relay.kill();
    assert_eq!(stack.verify(), 10, "what was sent and not marked comes again");

    stack.insert(10);
    let mut relay = stack.walpost.with("LEASE", "1m").start();
    stack.wait_for_marks();
    relay.stop();
    assert_eq!(stack.verify(), 10, "what was marked does not");
    assert!(
        stack
            .postgres
            .holds("bool_and(published_at IS NOT NULL AND lease_owner IS NULL) FROM outbox_event")
    );
}

#[test]
fn a_worker_whose_lease_has_expired_or_passed_on_cannot_mark() {
    for change in ["lease_until = now() - interval '1 s'", "lease_owner = 'another'"] {
        let stack = stack();
        let mut blocker = block_marks(&stack);
        stack.insert(10);
        // It claims once, and then sleeps.
        let mut relay = stack.walpost.with("LEASE", "1h").with("POLL_INTERVAL", "1h").start();
        relay.wait_for_log("waits for a lock");
        stack.kafka.wait_for_count(&stack.topic, 10);
        relay.freeze();
        stack.postgres.run(&format!("UPDATE outbox_event SET {change} WHERE seq <= 4"));
        // Keeps the worker from claiming them afresh.
        stack.postgres.run(
            "CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
             CREATE TRIGGER skip BEFORE UPDATE ON outbox_event FOR EACH ROW
                 WHEN (new.status = 'LEASED') EXECUTE FUNCTION skip()",
        );
        blocker.batch_execute("SELECT pg_advisory_unlock_all()").unwrap();
        relay.thaw();
        relay.stop();
        let leased = "SELECT array_agg(seq ORDER BY seq) FROM outbox_event WHERE status = 'LEASED'";
        assert_eq!(stack.postgres.run(leased), "{1,2,3,4}", "{change}");
    }
}

#[test]
fn workers_share_the_load_and_keep_order_while_they_die_and_freeze() {
    let stack = stack();
    let walpost = stack.walpost.with("LEASE", "2s").with("POLL_BATCH", "40");
    let mut workers = [walpost.start(), walpost.start(), walpost.start()];
    let writers = Writers::start(&stack);
    let mut random = fastrand::Rng::with_seed(5);
    for round in 0..6 {
        writers.wait_for_more(random.usize(100..500));
        let worker = &mut workers[random.usize(..3)];
        if round % 2 == 0 {
            *worker = walpost.start();
        } else {
            worker.freeze();
            let now = stack.postgres.run("SELECT now()");
            stack.postgres.wait_until(&format!("now() > '{now}'::timestamptz + '2.5 s'"));
            worker.thaw();
        }
    }
    drop(writers);
    stack.wait_for_marks();
    stack.verify();

    workers.iter_mut().for_each(|worker| drop(worker.stop()));
    let mut workers = [(); 3].map(|()| stack.walpost.with("LEASE", "1m").start());
    stack.postgres.wait_until("count(*) = 3 AND min(seen) > max(joined) FROM walpost.worker WHERE seen > now() - interval '4 s'");
    let duplicates = stack.verify();
    let writers = Writers::start(&stack);
    writers.wait_for_more(3_000);
    drop(writers);
    stack.wait_for_marks();
    assert!(workers.iter_mut().all(|worker| !worker.stop().contains("acknowledged 0 events")));
    assert_eq!(stack.verify(), duplicates);
}

#[test]
fn a_locked_or_leased_row_holds_back_its_key_alone() {
    let stack = stack();
    stack.insert(100);
    stack.postgres.run(
        "UPDATE outbox_event SET status = 'LEASED', lease_owner = 'another', lease_until = now() + '1h' WHERE seq = 2;
         UPDATE outbox_event SET status = 'LEASED' WHERE seq = 3",
    );
    let mut application = stack.postgres.client();
    application.batch_execute("BEGIN; SELECT FROM outbox_event WHERE seq = 1 FOR UPDATE").unwrap();
    let _relay = stack.walpost.start();
    stack.postgres.wait_until("count(*) = 80 FROM outbox_event WHERE status = 'PUBLISHED'");
    assert_eq!(stack.records(80).len(), 80);
    application
        .batch_execute("UPDATE outbox_event SET lease_until = now() WHERE seq = 2; COMMIT")
        .unwrap();
    stack.wait_for_marks();
    stack.verify();
}

#[test]
fn the_plain_table_works_through_pgbouncer_with_every_command() {
    let settings = format!("{MINIMAL}\nDateStyle = 'German'\nTimeZone = 'Asia/Tokyo'");
    let stack = Stack::bare(Postgres::start_with(&settings), kafka::SHARED.clone());
    stack.kafka.create_topic(&stack.topic, 3, &[]);
    stack.postgres.run(PLAIN_OUTBOX);
    let pooler = Pooler::start(
        &stack.postgres,
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1",
    );
    let port = free_port();
    let walpost = stack.walpost.with("SOURCE", "poll").with("DATABASE_URL", &pooler.url);
    walpost.succeeds(&["init"]);
    assert!(walpost.succeeds(&["check"]).contains("CREATE INDEX CONCURRENTLY"));
    assert!(walpost.succeeds(&["status"]).contains("not started"));
    stack.postgres.run(
        "CREATE INDEX ON outbox_event (occurred_at) WHERE status = 'NEW';
         CREATE INDEX ON outbox_event (lease_until) WHERE status = 'LEASED'",
    );
    let mut tail = walpost.spawn(&["tail", "-n", "1"]);
    tail.wait_for_log("waiting for new events");
    let mut relay =
        walpost.with("POLL_BATCH", "300").with("HTTP_ADDR", format!("127.0.0.1:{port}")).start();
    // All at one time, so that only physical order is left.
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event SELECT gen_random_uuid(), '{}', {}, 'Placed', to_jsonb(n), '2027-01-02T03:04:05Z'
         FROM generate_series(1, 2000) n",
        stack.kind,
        key("n % 3"),
    ));
    stack.wait_for_marks();
    assert_eq!(
        stack.tally("(SELECT *, payload::int AS seq FROM outbox_event) e").assert_sound(),
        0
    );
    assert!(stack.records(1)[0].header("occurred_at").unwrap().starts_with("2027-01-02T03:04:05"));
    assert!(tail.exits(0, &[]).contains(&stack.topic));
    let (_, metrics) = http::request(port, "GET", "/metrics", "").unwrap();
    assert!(
        metrics.contains("walpost_rows_leased_total 2000\n")
            && metrics.contains("walpost_lease_batch_size_count 7\n"),
        "{metrics}"
    );
    let status = walpost.succeeds(&["status"]);
    assert!(status.contains("flowing") && status.contains("(working)"), "{status}");
    assert!(walpost.succeeds(&["replay", "--since", "2027-01-01"]).contains("Published 2000"));
    assert!(walpost.succeeds(&["parked", "list"]).contains("Nothing is parked"));
    walpost.fails(&["drop"], 3, &["Stop them first"]);

    let mut application = postgres::Client::connect(&pooler.url, postgres::NoTls).unwrap();
    for _ in 0..4 {
        let leaks = "DO $$ BEGIN ASSERT current_setting('TimeZone') = 'Asia/Tokyo' AND current_setting('enable_sort')::bool
            AND NOT EXISTS (SELECT FROM pg_listening_channels()) AND NOT EXISTS (TABLE pg_prepared_statements); END $$";
        application.batch_execute(leaks).unwrap();
    }
    assert!(!relay.stop().contains("WARN"), "{}", relay.log());
    walpost.succeeds(&["drop"]);
    assert!(stack.postgres.holds("to_regnamespace('walpost') IS NULL"));
}

#[test]
fn expired_rows_with_equal_times_are_leased_again_together() {
    let mut stack = stack();
    stack.walpost =
        stack.walpost.with("COLUMN_SEQUENCE", "-").with("POLL_BATCH", "10").with("LEASE", "1m");
    stack.insert(100);
    stack.postgres.run(
        "UPDATE outbox_event SET status = 'LEASED', lease_owner = 'dead', occurred_at = '2027-01-01',
             lease_until = '2000-01-01'::timestamptz + seq * interval '1 microsecond'",
    );
    // A worker that dies after its first claim.
    let mut relay = stack
        .walpost
        .with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", free_port()))
        .with("MAX_IN_FLIGHT", "1")
        .start();
    stack.postgres.wait_until("bool_or(lease_owner <> 'dead') FROM outbox_event");
    relay.kill();
    stack.postgres.run("UPDATE outbox_event SET lease_until = lease_until - interval '1 min' WHERE lease_owner <> 'dead'");
    let _relay = stack.walpost.start();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_missing_topic_is_parked_though_its_grace_outlasts_the_lease() {
    let mut stack = stack();
    stack.kind += "x";
    let walpost = stack
        .walpost
        .with("KAFKA_ALLOW_AUTO_CREATE_TOPICS", "false")
        .with("LEASE", "1s")
        .with("TOPIC_GRACE", "4s");
    let _workers = [walpost.start(), walpost.start()];
    stack.insert(20);
    stack.wait_for_parked(20);
}

#[test]
fn every_column_can_have_another_name() {
    let mut stack = stack();
    let renames = [
        ("status", "State"),
        ("lease_owner", "who"),
        ("lease_until", "until"),
        ("published_at", "sent"),
        ("event_type", "type"),
        ("occurred_at", "at"),
    ];
    stack.insert(100);
    for (old, new) in renames {
        stack.postgres.run(&format!(r#"ALTER TABLE outbox_event RENAME {old} TO "{new}""#));
        stack.walpost = stack.walpost.with(&format!("COLUMN_{}", old.to_uppercase()), new);
    }
    let mut relay = stack
        .walpost
        .with("LEASE", "1m")
        .with("LOG_LEVEL", "warn")
        .with("PARK_MAX_BYTES", "1MiB")
        .spawn(&[]);
    stack
        .postgres
        .wait_until(r#"bool_and("State" = 'PUBLISHED' AND sent IS NOT NULL) FROM outbox_event"#);
    assert_eq!(stack.verify(), 0);
    assert_eq!(stack.records(1)[0].header("event_type"), Some("Placed"));
    assert_eq!(relay.stop(), "");
}

#[test]
fn a_notification_wakes_a_sleeping_worker() {
    let stack = stack();
    stack.postgres.run(include_str!("../../sql/notify.sql"));
    let _relay = stack.walpost.with("POLL_INTERVAL", "1h").start();
    for _ in 0..2 {
        stack.postgres.wait_until(
            "bool_and(query_start < now() - interval '0.5 s') FROM pg_stat_activity
             WHERE application_name = 'walpost' AND query ~ 'AS MATERIALIZED'",
        );
        stack.insert(10);
        stack.wait_for_marks();
    }
    assert_eq!(stack.verify(), 0);
}

#[test]
fn bad_events_are_parked_and_released_in_order_whichever_worker_meets_them() {
    let stack = stack();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    let walpost = stack
        .walpost
        .with("LEASE", "1m")
        .with("AFTER_PUBLISH", "delete")
        .with("ARCHIVE_TABLE", "old");
    walpost.succeeds(&["init"]);
    let [mut keeper, mut other] = [walpost.start(), walpost.start()];
    stack.postgres.wait_until("min(seen) > max(joined) FROM walpost.worker");
    // Each worker has some of these keys.
    stack.postgres.run(&format!(
        "INSERT INTO outbox_event {COLUMNS} SELECT '{}', {}, 'Big', to_jsonb(repeat('x', 60000)) FROM generate_series(0, 7) n",
        stack.kind,
        key("n"),
    ));
    stack.insert(100);
    stack.wait_for_parked(88);
    stack
        .postgres
        .wait_until("count(*) = 88 AND bool_and(lease_owner = 'parked') FROM outbox_event");
    assert!(walpost.succeeds(&["status"]).contains("Events flow, except"));

    keeper.kill();
    stack.insert(100);
    stack.wait_for_parked(168);
    let discarded = stack.postgres.run("SELECT id FROM outbox_event WHERE seq = 1");
    walpost.succeeds(&["parked", "discard", &discarded]);
    stack.wait_for_parked(147);
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    walpost.succeeds(&["parked", "retry", "--all"]);
    stack.wait_for_parked(0);
    stack.insert(100);
    stack.postgres.wait_until("count(*) = 1 FROM outbox_event");
    other.stop();
    assert_eq!(stack.tally("old").assert_sound(), 0);
    assert!(stack.postgres.holds("count(*) = 307 AND bool_and(status = 'PUBLISHED') FROM old"));
}

#[test]
fn a_worker_that_cannot_reach_kafka_leaves_its_keys_to_the_others() {
    let stack = stack();
    let lost = stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", free_port()));
    let _lost = lost.with("TOPIC_GRACE", "0s").start();
    stack.insert(100);
    wait_until("the stall", || stack.walpost.succeeds(&["status"]).contains("(stalled)"));
    let _relay = stack.walpost.start();
    stack.insert(100);
    stack.wait_for_marks();
    stack.verify();
}

#[test]
fn claims_stay_on_the_indexes_beside_published_rows_and_a_hot_key() {
    let stack = stack();
    let insert = |rows: usize, status: &str| {
        stack.postgres.run(&format!(
            "INSERT INTO outbox_event (aggregate_type, aggregate_id, event_type, payload, status)
             SELECT '{}', {}, 'Placed', '1', '{status}' FROM generate_series(1, {rows})",
            stack.kind,
            key(1),
        ))
    };
    insert(100_000, "PUBLISHED");
    // The statistics say that nothing waits.
    stack.postgres.run("ANALYZE outbox_event");
    insert(20_000, "NEW");
    let mut workers =
        [(); 2].map(|()| stack.walpost.with("LEASE", "1m").with("POLL_BATCH", "1000").start());
    stack.kafka.wait_for_count(&stack.topic, 20_000);
    workers.iter_mut().for_each(|worker| drop(worker.stop()));
    stack
        .postgres
        .wait_until("n_tup_upd = 40000 FROM pg_stat_user_tables WHERE relname = 'outbox_event'");
    let read = stack
        .postgres
        .run("SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'outbox_event'");
    assert!(read.parse::<u32>().unwrap() < 100_000, "{read}");
    assert_eq!(stack.tally("outbox_event WHERE seq > 100000").assert_sound(), 0);
}

#[test]
fn what_polling_cannot_do_is_refused() {
    let stack = stack();
    let refuses = |name, value, words| stack.walpost.with(name, value).fails(&[], 2, &[words]);
    refuses("AFTER_PUBLISH", "keep", "mark or delete");
    refuses("MESSAGE_PREFIX", "outbox", "only in the log");
    refuses("COLUMN_LEASE_OWNER", "-", "polling needs the columns");
    stack.insert(1);
    stack.postgres.run("ALTER TABLE outbox_event DROP CONSTRAINT outbox_event_status_check; UPDATE outbox_event SET status = 'PENDING'");
    stack.walpost.fails(&[], 3, &["PENDING", "inserted as NEW"]);
}
