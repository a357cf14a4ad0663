//! `init`, and the messages for bad settings and unfit servers.

use crate::support::kafka;
use crate::support::postgres::Postgres;
use crate::support::stack::Stack;
use crate::support::walpost::Walpost;

#[test]
fn bad_settings_exit_2_with_one_line_that_names_the_fix() {
    let port = crate::support::process::free_port();
    let walpost = (Walpost::default()
        .with("DATABASE_URL", format!("postgres://u:hunter2@127.0.0.1:{port}/d")))
    .with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{port}"))
    .with("PORT_9464_TCP", "tcp://127.0.0.1:9464")
    .with("SERVICE_HOST", "127.0.0.1");
    for (name, value, words) in [
        ("DATABASE_URL", "", "WALPOST_DATABASE_URL is not set"),
        ("DATABASE_URL", "mysql://u:hunter2@h/d", "postgres://"),
        ("DATABASE_URL", "jdbc:postgresql://h/d?password=hunter2", "jdbc:"),
        ("DATABASE_URL", "postgres://u:hunter2@h:port/d", "a port must be a number"),
        ("DATABASE_URL", "postgres://u:hunter2@h/d?sslmod=require", "Did you mean sslmode?"),
        ("DATABASE_URL", "postgres://u:hunter2@h/d?sslmode=verify-full", "needs sslrootcert"),
        ("DATABASE_URL_FILE", "/nowhere", "several ways"),
        ("DATABASE_PASSWORD_FILE", "/nowhere", "WALPOST_DATABASE_PASSWORD_FILE"),
        ("DATABASE_PASSWORD_COMMAND", "echo hunter2 >&2; false", "PASSWORD_COMMAND failed"),
        ("KAFKA_BOOTSTRAP_SERVERS", " ", "WALPOST_KAFKA_BOOTSTRAP_SERVERS is not set"),
        ("KAFKA_ACKS", "1", "WALPOST_KAFKA_ACKS is refused"),
        ("KAFKA_REQUEST_REQUIRED_ACKS", "0", "is refused"),
        ("KAFKA_TOPIC_ACKS", "0", "is refused"),
        ("KAFKA_ENABLE_IDEMPOTENCE", "false", "is refused"),
        ("KAFKA_DELIVERY_TIMEOUT_MS", "1000", "is refused"),
        ("KAFKA_PARTITIONER", "random", "is refused"),
        ("KAFKA_TEST_MOCK_NUM_BROKERS", "1", "is refused"),
        ("KAFKA_SASL_PASWORD", "hunter2", "Did you mean sasl.password?"),
        ("KAFKA_LINGER_MS", "soon", "WALPOST_KAFKA_LINGER_MS"),
        ("KAFKA_SECURITY_PROTOCOL", "sasl_plaintext", "WALPOST_KAFKA_*"),
        ("TABEL", "t", "Did you mean WALPOST_TABLE?"),
        ("TABLE", "t; DROP TABLE x", "expected names"),
        ("SLOT", "My-Slot", "lower-case letters"),
        ("TOPIC", "events {kind}", "cannot hold ' '"),
        ("TOPIC", "events.{kind", "no closing"),
        ("TOPIC_PARTITIONS", "0", "from 1 to"),
        ("DRAIN_TIMEOUT", "25", "such as 500ms"),
        ("MAX_IN_FLIGHT", "99999999999999999999G", "such as 512KiB"),
        ("ON_BAD_EVENT", "skip\n\u{1b}[2J", "one of park, halt"),
    ] {
        let output = walpost.with(name, value).fails(&[], 2, &[words]);
        assert_eq!(output.lines().count(), 1, "{output}");
        assert!(!output.contains("hunter2") && !output.contains('\u{1b}'), "{output}");
    }
}

#[test]
fn a_missing_table_or_column_is_named_and_nothing_is_created() {
    let stack = Stack::without_table();
    stack.walpost.fails(&[], 2, &["no table outbox_event", "walpost init"]);
    stack.postgres.run("CREATE TABLE outbox_event (id int, aggregatetype text, body text)");
    stack.walpost.fails(&[], 2, &["no column payload", "WALPOST_COLUMN_PAYLOAD"]);
    let walpost = stack.walpost.with("COLUMN_PAYLOAD", "body");
    walpost.fails(&[], 2, &["Did you mean aggregatetype?", "WALPOST_TOPIC"]);
    let walpost = walpost.with("TOPIC", "t");
    walpost.with("COLUMN_KEY", "key").fails(&[], 2, &["no column key", "WALPOST_COLUMN_KEY"]);
    stack
        .postgres
        .run("ALTER TABLE outbox_event ADD aggregate_id int GENERATED ALWAYS AS (id) STORED");
    walpost.fails(&[], 3, &["aggregate_id", "generated"]);
    stack.postgres.run("ALTER TABLE outbox_event DROP aggregate_id, SET UNLOGGED");
    walpost.fails(&[], 3, &["SET LOGGED"]);
    stack
        .postgres
        .run("ALTER TABLE outbox_event SET LOGGED; CREATE TABLE heir () INHERITS (outbox_event)");
    walpost.fails(&[], 3, &["inherit"]);
    assert!(stack.postgres.holds(
        "NOT EXISTS (SELECT FROM pg_replication_slots) AND to_regnamespace('walpost') IS NULL"
    ));
}

#[test]
fn an_unfit_server_exits_3_with_the_fix() {
    for (settings, words) in [
        ("wal_level = replica", "SET wal_level = logical"),
        ("wal_level = minimal\n max_wal_senders = 0", "SET wal_level = logical"),
        ("synchronous_standby_names = 'ANY 1 (*)'", "List the real standbys by name"),
    ] {
        let stack = Stack::bare(Postgres::start_with(settings), kafka::SHARED.clone());
        stack.walpost.fails(&[], 3, &[words]);
    }
    let stack = Stack::on(Postgres::start_with("max_replication_slots = 1"), kafka::SHARED.clone());
    stack.postgres.run("SELECT pg_create_logical_replication_slot('other', 'test_decoding')");
    stack.walpost.fails(&[], 3, &["max_replication_slots"]);
    stack.walpost.with("SLOT", "other").fails(&[], 2, &["test_decoding", "pgoutput"]);
}

#[test]
fn init_can_be_repeated_and_leaves_the_applications_statements_working() {
    let stack = Stack::without_table();
    stack.postgres.run(
        "CREATE SCHEMA shop; CREATE TABLE keyless (id int, aggregate_type text, payload text)",
    );
    let walpost = stack.walpost.with("TABLE", "outbox_event, shop.\"Events\", keyless");
    assert!(walpost.succeeds(&["init"]).contains("Created table shop.\"Events\""));
    assert!(!walpost.succeeds(&["init"]).contains("Created"));
    assert_eq!(stack.postgres.run("SELECT count(*) FROM pg_publication_tables"), "3");
    assert!(stack.postgres.holds("NOT EXISTS (SELECT FROM pg_replication_slots)"));
    stack
        .postgres
        .run("INSERT INTO keyless VALUES (1); UPDATE keyless SET id = 2; DELETE FROM keyless");

    let _relay = walpost.start();
    stack.insert(10);
    stack.verify();
}

#[test]
fn a_least_privilege_role_gets_the_sql_for_a_dba_and_then_works() {
    for printed in [false, true] {
        let stack = Stack::new();
        stack.insert(10);
        stack.postgres.run(r#"CREATE ROLE "Relay" LOGIN"#);
        let walpost =
            stack.walpost.with("DATABASE_URL", stack.postgres.url().replace("postgres@", "Relay@"));
        walpost.fails(&[], 2, &["REPLICATION"]);
        stack.postgres.run(r#"ALTER ROLE "Relay" REPLICATION"#);
        if printed {
            let sql = walpost.succeeds(&["init", "--print-sql"]);
            stack.postgres.run(&sql.repeat(2));
        } else {
            let output = walpost.fails(&[], 3, &["DBA"]);
            stack.postgres.run(output.split_once('\n').unwrap().1);
        }
        let _relay = walpost.start();
        stack.insert_sized(99, 2_000_000);
        stack.wait_for_parked(1);
        stack.postgres.wait_for_confirmation(&stack.insert(10));
        stack.tally("outbox_event WHERE length(payload::text) < 1000").assert_sound();
    }
}

#[test]
fn a_row_policy_cannot_hide_rows_from_a_backfill() {
    let stack = Stack::new();
    stack.insert(10);
    stack.postgres.run(
        "CREATE ROLE relay LOGIN REPLICATION; ALTER TABLE outbox_event ENABLE ROW LEVEL SECURITY",
    );
    let walpost =
        stack.walpost.with("DATABASE_URL", stack.postgres.url().replace("postgres@", "relay@"));
    stack.postgres.run(&walpost.succeeds(&["init", "--print-sql"]));
    walpost.fails(&[], 3, &["BYPASSRLS"]);
    stack.postgres.run("ALTER ROLE relay BYPASSRLS");
    let _relay = walpost.start();
    stack.verify();
}

#[test]
fn a_newer_state_schema_is_refused() {
    let stack = Stack::new();
    stack.walpost.succeeds(&["init"]);
    stack.postgres.run("UPDATE walpost.version SET version = 999");
    stack.walpost.fails(&[], 3, &["version 999", "Upgrade walpost"]);
}
