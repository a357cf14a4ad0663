//! `check`, `status`, `tail`, and what the terminal and the log show.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Arc;

use serde_json::Value;

use crate::support::kafka::{self, Kafka};
use crate::support::postgres::Postgres;
use crate::support::process::free_port;
use crate::support::stack::{COLUMNS, Stack, key};
use crate::support::walpost::Walpost;

/// Expects one failing line for each pair of cause and fix, and no other.
#[track_caller]
fn finds(walpost: &Walpost, problems: &[(&str, &str)]) {
    let mut check = walpost.spawn(&["check"]);
    let (code, output) = (check.wait(), check.log());
    let failures: Vec<&str> = output.lines().filter(|line| line.starts_with("FAIL")).collect();
    assert_eq!((code == 0, failures.len()), (problems.is_empty(), problems.len()), "{output}");
    for (cause, fix) in problems {
        assert!(
            failures.iter().any(|line| line.contains(cause) && line.contains(fix)),
            "{cause}\n{output}"
        );
    }
}

#[test]
fn check_passes_a_sound_set_up_and_changes_nothing() {
    let stack = Stack::bare(Postgres::start(), kafka::SHARED.clone());
    stack.postgres.run(include_str!("../../sql/outbox.sql"));
    stack.insert(10);
    let output = stack.walpost.succeeds(&["check"]);
    assert!(
        output.contains("max_slot_wal_keep_size") && output.contains("will be created"),
        "{output}"
    );
    assert!(stack.postgres.holds(
        "to_regnamespace('walpost') IS NULL AND NOT EXISTS (SELECT FROM pg_replication_slots)"
    ));
    assert_eq!(kafka::end_offsets(&stack.kafka.consumer(), &stack.topic), None);

    let _relay = stack.walpost.start();
    stack.verify();
    assert!(stack.walpost.succeeds(&["check"]).contains("3 replicas and min.insync.replicas=2"));
}

#[test]
fn check_reports_every_problem_at_once() {
    let settings = "wal_level = replica\nsynchronous_standby_names = '*'\nsynchronous_commit = local\nmax_replication_slots = 0";
    let stack = Stack::bare(Postgres::start_with(settings), kafka::SHARED.clone());
    stack.postgres.run("CREATE UNLOGGED TABLE first (id int, aggregate_type text)");
    stack.postgres.set("default_transaction_read_only", "on");
    let nowhere = format!("127.0.0.1:{}", free_port());
    finds(
        &stack.walpost.with("TABLE", "first,second").with("KAFKA_BOOTSTRAP_SERVERS", nowhere),
        &[
            ("wal_level is replica", "ALTER SYSTEM SET wal_level"),
            ("synchronous_standby_names", "List the real standbys"),
            ("no replication slot is free", "max_replication_slots"),
            ("read-only", "default_transaction_read_only"),
            ("no table second", "walpost init"),
            ("no column payload", "WALPOST_COLUMN_PAYLOAD"),
            ("is unlogged", "SET LOGGED"),
            ("cannot reach Kafka", "WALPOST_KAFKA_BOOTSTRAP_SERVERS"),
        ],
    );
}

#[test]
fn check_names_the_fix_for_logins_privileges_publications_and_slots() {
    let stack = Stack::new();
    let (postgres, url) = (&stack.postgres, stack.postgres.url());
    let at = |url: String| stack.walpost.with("DATABASE_URL", url);
    finds(
        &at(format!("postgres://u@127.0.0.1:{}/d", free_port())),
        &[("cannot connect", "refused")],
    );
    finds(&at(format!("{url}?sslmode=require")), &[("no TLS", "sslmode")]);
    finds(&at(format!("{url}_gone")), &[("does not exist", "WALPOST_DATABASE_URL")]);
    postgres.run("CREATE ROLE relay LOGIN");
    let relay = at(url.replace("postgres@", "relay@"));
    finds(
        &relay,
        &[
            ("cannot connect", "REPLICATION"),
            ("may not read", "GRANT SELECT"),
            ("may not make", "DBA"),
        ],
    );

    postgres.run("CREATE PUBLICATION theirs FOR TABLE outbox_event WITH (publish = 'update'); CREATE PUBLICATION empty");
    finds(
        &stack.walpost.with("PUBLICATION", "theirs"),
        &[("leaves out inserts", "SET (publish = 'insert')")],
    );
    finds(&stack.walpost.with("PUBLICATION", "empty"), &[("is not in publication", "ADD TABLE")]);
    postgres.run("SELECT pg_create_physical_replication_slot('theirs')");
    finds(
        &stack.walpost.with("SLOT", "theirs"),
        &[("physical", "WALPOST_SLOT"), ("no publication", "walpost init")],
    );

    stack.walpost.start().stop();
    finds(&stack.walpost, &[]);
    postgres.wait_for_free_slot();
    postgres.run("SELECT pg_drop_replication_slot('walpost')");
    finds(&stack.walpost, &[("slot walpost is gone", "walpost recover")]);
}

#[test]
fn check_names_the_fix_for_topics() {
    let stack =
        Stack::on(Postgres::start(), Arc::new(Kafka::start("auto.create.topics.enable=false")));
    stack.insert_sized(1, 2_000_000);
    stack
        .postgres
        .run(&format!("INSERT INTO outbox_event {COLUMNS} VALUES ('other', {}, 'A', '1')", key(1)));
    let too_large = ("has a record of", "max.message.bytes");
    finds(
        &stack.walpost,
        &[too_large, ("outbox.event.other does not exist", "WALPOST_TOPIC_PARTITIONS")],
    );
    finds(&stack.walpost.with("TOPIC_PARTITIONS", 1), &[too_large]);
    finds(
        &stack.walpost.with("KAFKA_SECURITY_PROTOCOL", "ssl"),
        &[("cannot reach Kafka", "SECURITY_PROTOCOL")],
    );
}

#[test]
fn status_tells_the_states_apart() {
    let stack = Stack::new();
    let reaches = |state: &str| {
        crate::support::wait_for(state, || {
            let status: Value =
                serde_json::from_str(&stack.walpost.succeeds(&["status", "--json"])).unwrap();
            (status["state"] == state).then_some(status)
        })
    };
    reaches("not started");
    let mut relay = stack.walpost.start();
    stack.insert(10);
    assert_eq!(reaches("flowing")["active"]["client_addr"], "127.0.0.1");
    stack.insert_sized(1, 2_000_000);
    assert_eq!(reaches("parked")["parked_events"], 1);
    relay.stop();
    stack.insert(1_000);
    assert!(reaches("stopped")["lag_bytes"].as_u64().unwrap() > 100_000);

    let mut relay =
        stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", format!("127.0.0.1:{}", free_port())).start();
    reaches("stalled");
    relay.kill();
    stack.postgres.run("DROP PUBLICATION walpost");
    let text = stack.walpost.succeeds(&["status"]);
    assert!(
        text.starts_with("state         blocked\n") && text.contains("walpost recover"),
        "{text}"
    );
}

#[test]
fn tail_shows_records_safely_with_no_broker_and_ends_with_its_reader() {
    let stack = Stack::new();
    let _relay = stack.walpost.start();
    let walpost = stack.walpost.with("KAFKA_BOOTSTRAP_SERVERS", "");
    let mut tails =
        [walpost.spawn(&["tail", "-n", "1"]), walpost.spawn(&["tail", "--json", "-n", "1"])];
    tails.iter_mut().for_each(|tail| tail.wait_for_log("waiting for new events"));
    stack.postgres.run(&format!(
        r"INSERT INTO outbox_event {COLUMNS} VALUES ('{}', {}, E'a\n\x1b[2J\u009b', '[1]')",
        stack.kind,
        key(1)
    ));
    let [text, json] = tails.map(|mut tail| tail.exits(0, &[]));
    assert!(text.contains(&stack.topic) && text.contains(r"event_type=a\n\u{1b}[2J"), "{text}");
    let record: Value = serde_json::from_str(json.lines().last().unwrap()).unwrap();
    assert_eq!(
        (&record["value"], &record["headers"][1][1]),
        (&"[1]".into(), &"a\n\u{1b}[2J\u{9b}".into())
    );
    assert!(!(text + &json).contains(['\u{1b}', '\u{9b}']));

    let mut tail =
        walpost.command(&["tail"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(tail.stdout.take());
    BufReader::new(tail.stderr.take().unwrap()).read_line(&mut String::new()).unwrap();
    stack.insert(1);
    assert!(tail.wait().unwrap().success());
    stack.postgres.wait_until("count(*) = 1 FROM pg_replication_slots");
    assert_eq!(stack.verify(), 0);
}

#[test]
fn a_json_log_is_json_to_the_last_line_and_long_work_reports_progress() {
    let stack = Stack::new();
    stack.insert(200_000);
    stack.postgres.run("ANALYZE outbox_event");
    let mut relay = stack.walpost.with("LOG_FORMAT", "json").with("MAX_IN_FLIGHT", 1).spawn(&[]);
    relay.wait_for_log("of about 200000 rows");
    stack.postgres.run("DROP PUBLICATION walpost");
    let lines: Vec<Value> =
        relay.exits(3, &[]).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.last().unwrap()["message"].as_str().unwrap().contains("was dropped"));
}

#[test]
fn help_needs_no_settings() {
    let broken = Walpost::default().with("NONSENSE", 1);
    assert!(broken.succeeds(&["--help"]).contains("WALPOST_DATABASE_URL"));
    assert!(broken.succeeds(&["--version"]).contains(env!("CARGO_PKG_VERSION")));
    assert!(broken.succeeds(&["settings"]).contains("WALPOST_HTTP_ADDR  127.0.0.1:9464"));
    assert!(broken.succeeds(&["completions", "bash"]).contains("--print-sql"));
}
