//! Marking, deleting and purging rows that came through the log.

use crate::support::stack::{COLUMNS, Stack, key};
use crate::support::writers::Writers;

#[test]
fn no_row_is_stranded_or_marked_early_by_a_crash() {
    let stack = Stack::new();
    let walpost = stack.walpost.with("AFTER_PUBLISH", "mark");
    let writers = Writers::start(&stack);
    let mut random = fastrand::Rng::with_seed(11);
    for _ in 0..12 {
        let mut relay = walpost.start();
        writers.wait_for_more(random.usize(1..1500));
        relay.kill();
        stack.postgres.run("CREATE TABLE IF NOT EXISTS seen (LIKE outbox_event); TRUNCATE seen; INSERT INTO seen TABLE outbox_event");
        let ids: std::collections::HashSet<_> =
            stack.records(0).iter().map(|r| r.header("id").unwrap().to_owned()).collect();
        let marked = stack
            .postgres
            .run("SELECT string_agg(id::text, ' ') FROM seen WHERE status = 'PUBLISHED'");
        assert!(marked.split_whitespace().all(|id| ids.contains(id)));
    }
    drop(writers);
    let _relay = walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(1));
    assert!(
        stack
            .postgres
            .holds("bool_and(status = 'PUBLISHED' AND published_at IS NOT NULL) FROM outbox_event")
    );
    stack.verify();
}

#[test]
fn a_commit_that_is_decoded_before_it_is_visible_is_still_marked() {
    let stack = Stack::new();
    let _relay = stack.walpost.with("AFTER_PUBLISH", "mark").start();
    // A commit that waits for a standby is in the log, and hidden from other connections.
    stack.postgres.set("synchronous_standby_names", "absent");
    let (mut client, insert) = (stack.postgres.client(), stack.insert_sql("outbox_event", 10));
    let writer = std::thread::spawn(move || client.batch_execute(&insert).unwrap());
    stack.kafka.wait_for_count(&stack.topic, 10);
    stack.postgres.wait_for_rounds(2);
    stack.postgres.set("synchronous_standby_names", "");
    writer.join().unwrap();
    stack.wait_for_marks();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_parked_row_is_deleted_only_after_its_release() {
    let stack = Stack::new();
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "50000");
    stack.insert(10);
    let walpost = stack.walpost.with("AFTER_PUBLISH", "delete");
    let _relay = walpost.start();
    stack.insert_sized(1, 60_000);
    stack.postgres.wait_for_confirmation(&stack.insert(100));
    assert_eq!(stack.postgres.run("SELECT count(*) FROM outbox_event"), "11");
    stack.kafka.configure_topic(&stack.topic, "max.message.bytes", "1000000");
    stack.wait_for_parked(0);
    assert!(stack.postgres.holds("NOT EXISTS (TABLE outbox_event)"));
    assert_eq!(stack.records(111).len(), 111);
}

#[test]
fn old_marked_rows_move_to_the_archive_and_the_rest_stay() {
    let stack = Stack::without_table();
    stack.postgres.run(
        r#"CREATE TABLE "Out box" (id text NOT NULL, aggregate_type text, aggregate_id uuid, event_type text, payload jsonb,
               seq bigint GENERATED ALWAYS AS IDENTITY, published_at timestamptz) PARTITION BY HASH (id);
           CREATE INDEX ON "Out box" (id);
           CREATE TABLE a PARTITION OF "Out box" FOR VALUES WITH (MODULUS 2, REMAINDER 0);
           CREATE TABLE b PARTITION OF "Out box" FOR VALUES WITH (MODULUS 2, REMAINDER 1)"#,
    );
    let insert = |kind: &str, published_at: &str| {
        let columns = COLUMNS.replace(')', ", id, published_at)");
        stack.postgres.run(&format!(
            r#"INSERT INTO "Out box" {columns} SELECT '{kind}', {}, 'Placed', '1', $$'",\{{ $$ || gen_random_uuid(), {published_at}
               FROM generate_series(1, 3000) n"#,
            key("n % 10"),
        ))
    };
    insert("old", "now() - interval '8 days'");
    insert("recent", "now() - interval '6 days'");
    let walpost = stack
        .walpost
        .with("TABLE", "\"Out box\"")
        .with("RETENTION", "7d")
        .with("ARCHIVE_TABLE", "archive");
    walpost.fails(&[], 2, &["WALPOST_AFTER_PUBLISH=mark"]);
    let walpost = walpost.with("AFTER_PUBLISH", "mark");
    walpost.fails(&[], 2, &["WALPOST_ARCHIVE_TABLE", "walpost init"]);
    walpost.with("ARCHIVE_TABLE", "\"Out box\"").fails(&[], 2, &["published again"]);
    assert!(stack.postgres.holds("NOT EXISTS (TABLE pg_replication_slots)"));
    walpost.succeeds(&["init"]);
    let mut relay = walpost.start();
    insert(&stack.kind, "NULL");
    stack.postgres.wait_until("count(*) = 3000 AND bool_and(aggregate_type = 'old') FROM archive");
    stack.postgres.wait_until(r#"count(*) = 6000 AND count(published_at) = 6000 FROM "Out box""#);
    relay.stop();

    let _relay = walpost.with("RETENTION", "1s").start();
    insert("not a topic", "NULL");
    stack.wait_for_parked(3000);
    stack.postgres.wait_until("count(*) = 9000 FROM archive");
    assert!(stack.postgres.holds(r#"count(*) = 3000 FROM "Out box""#));
    stack.tally("archive WHERE seq > 6000").assert_sound();
}

#[test]
fn a_column_that_is_added_meanwhile_reaches_the_archive() {
    for settings in
        [&[("AFTER_PUBLISH", "delete")][..], &[("AFTER_PUBLISH", "mark"), ("RETENTION", "1s")]]
    {
        let stack = Stack::new();
        let archiving = stack.walpost.with("ARCHIVE_TABLE", "archive");
        let walpost = settings.iter().fold(archiving, |all, (name, value)| all.with(name, value));
        walpost.succeeds(&["init"]);
        let mut relay = walpost.start();
        stack.postgres.run("ALTER TABLE archive ADD tenant text");
        stack.postgres.run("ALTER TABLE outbox_event ADD tenant text DEFAULT 'acme'");
        stack.insert(10);
        stack.postgres.wait_until("count(*) = 10 FROM archive");
        assert!(stack.postgres.holds("count(tenant) = 10 FROM archive"));

        stack.postgres.run("ALTER TABLE outbox_event ADD region text");
        stack.insert(10);
        relay.exits(2, &["region", "WALPOST_ARCHIVE_TABLE"]);
        assert!(stack.postgres.holds("count(*) = 10 FROM outbox_event"));
    }
}

#[test]
fn cleaning_up_gives_way_in_a_deadlock_with_the_application() {
    let stack = Stack::new();
    stack.insert(100);
    let mut application = stack.postgres.client();
    let mut relay = stack.walpost.with("AFTER_PUBLISH", "mark").start();
    stack.wait_for_marks();
    relay.freeze();
    stack.insert(100);
    let last = "SELECT FROM outbox_event WHERE status = 'NEW' ORDER BY id DESC LIMIT 1 FOR UPDATE";
    application.batch_execute(&format!("BEGIN; {last}")).unwrap();
    relay.thaw();
    relay.wait_for_log("waits for a lock");
    application.batch_execute("UPDATE outbox_event SET headers = '{}'; COMMIT").unwrap();
    stack.wait_for_marks();
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_table_or_role_that_cannot_be_cleaned_is_refused() {
    let stack = Stack::new();
    let walpost = stack.walpost.with("AFTER_PUBLISH", "delete");
    walpost.succeeds(&["init"]);
    stack.postgres.run("CREATE ROLE reader LOGIN REPLICATION; GRANT pg_read_all_data TO reader");
    let url = stack.postgres.url().replace("//postgres@", "//reader@");
    let report = walpost.with("DATABASE_URL", url).fails(&["check"], 3, &[]);
    assert!(report.contains("GRANT SELECT, DELETE ON outbox_event"), "{report}");
    stack.postgres.run("ALTER TABLE outbox_event DROP CONSTRAINT outbox_event_pkey");
    walpost.fails(&[], 3, &["ADD PRIMARY KEY"]);
}
