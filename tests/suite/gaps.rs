//! Changes that could let events bypass the slot. Each is made once under a running relay and once
//! while it is down.

use crate::support::kafka;
use crate::support::postgres::Postgres;
use crate::support::proxy::Proxy;
use crate::support::stack::Stack;
use crate::support::walpost::Relay;

const PARTITIONED: &str = "
    CREATE TABLE outbox_event (
        id uuid DEFAULT gen_random_uuid(), aggregate_type text, aggregate_id uuid, event_type text,
        payload jsonb, seq bigserial, day int NOT NULL DEFAULT 1) PARTITION BY LIST (day);
    CREATE TABLE day_1 PARTITION OF outbox_event FOR VALUES IN (1);";

const LIKE_OUTBOX: &str = "(LIKE outbox_event INCLUDING DEFAULTS)";

fn partitioned() -> Stack {
    let stack = Stack::without_table();
    stack.postgres.run(PARTITIONED);
    stack
}

/// Runs `harm`, in which `INSERT` stands for ten events, and returns a relay that has met it.
fn meet(stack: &Stack, running: bool, harm: &[&str]) -> Relay {
    let mut relay = stack.walpost.start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    if running {
        // So that all of the harm falls between two of its looks at the catalog.
        relay.freeze();
    } else {
        relay.stop();
        stack.postgres.wait_for_free_slot();
    }
    for step in harm {
        match step.strip_prefix("INSERT") {
            Some("") => stack.postgres.run(&stack.insert_sql("outbox_event", 10)),
            Some(table) => stack.postgres.run(&stack.insert_sql(table, 10)),
            None => stack.postgres.run(step),
        };
    }
    relay.thaw();
    if running { relay } else { stack.walpost.spawn(&[]) }
}

/// The gap is reported, stays reported, and `recover` closes it. Its rows may come late.
fn reported_and_recovered(new: fn() -> Stack, harm: &[&str], words: &str, mend: &str, rows: &str) {
    for running in [true, false] {
        let stack = new();
        meet(&stack, running, harm).exits(3, &["walpost recover"]);
        stack.walpost.fails(&[], 3, &[words, "walpost recover"]);
        stack.postgres.run(mend);
        stack.walpost.succeeds(&["recover"]);
        let _relay = stack.walpost.start();
        stack.insert(10);
        stack.tally(rows).assert_sound();
    }
}

fn reported(harm: &[&str], words: &str) {
    reported_and_recovered(Stack::new, harm, words, "", "outbox_event");
}

fn carries_on(new: fn() -> Stack, change: &[&str], most_duplicates: usize) {
    for running in [true, false] {
        let stack = new();
        let mut relay = meet(&stack, running, change);
        stack.verify();
        stack.postgres.wait_for_rounds(2);
        stack.postgres.wait_for_confirmation(&stack.insert(10));
        relay.stop();
        let _relay = stack.walpost.start();
        stack.postgres.wait_for_rounds(2);
        let duplicates = stack.verify();
        assert!(duplicates <= most_duplicates, "{duplicates} duplicates; running: {running}");
    }
}

const END_WALSENDER: &str = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_replication";
const DROP_SLOT: &str = "SELECT pg_drop_replication_slot('walpost')";

#[test]
fn a_missing_slot() {
    reported(&[END_WALSENDER, "INSERT", DROP_SLOT], "slot walpost is gone");
}

#[test]
fn a_recreated_slot() {
    let create = "SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')";
    reported(&[END_WALSENDER, "INSERT", DROP_SLOT, create], "advanced or recreated");
}

#[test]
fn an_advanced_slot() {
    let advance = "SELECT pg_replication_slot_advance('walpost', pg_current_wal_flush_lsn())";
    reported(&[END_WALSENDER, "INSERT", advance], "advanced or recreated");
}

#[test]
fn an_invalidated_slot() {
    let capped =
        || Stack::on(Postgres::start_with("max_slot_wal_keep_size = 16MB"), kafka::SHARED.clone());
    let switch = "SELECT pg_logical_emit_message(true, 'filler', ''); SELECT pg_switch_wal()";
    let harm = ["INSERT", switch, switch, switch, switch, "CHECKPOINT", "CHECKPOINT"];
    reported_and_recovered(capped, &harm, "max_slot_wal_keep_size", "", "outbox_event");
}

#[test]
fn a_dropped_publication() {
    reported(&["DROP PUBLICATION walpost", "INSERT"], "publication walpost was dropped");
}

#[test]
fn a_recreated_publication() {
    let create = "CREATE PUBLICATION walpost FOR TABLE outbox_event";
    reported(&["DROP PUBLICATION walpost", "INSERT", create], "created again");
}

#[test]
fn a_publication_that_left_inserts_out_for_a_moment() {
    let set = |what| format!("ALTER PUBLICATION walpost SET (publish = '{what}')");
    reported(&[&set("delete"), "INSERT", &set("insert")], "was altered");
    reported(&[&set("delete"), "INSERT"], "leaves out inserts");
}

#[test]
fn a_table_taken_out_of_the_publication() {
    let out = "ALTER PUBLICATION walpost DROP TABLE outbox_event";
    reported(&[out, "INSERT"], "is not in publication");
    reported(&[out, "INSERT", &out.replace("DROP", "ADD")], "for a time");
}

#[test]
fn a_row_filter_or_a_column_list() {
    let set = "ALTER PUBLICATION walpost SET TABLE outbox_event";
    let filter = format!("{set} WHERE (seq < 0)");
    let stack = Stack::new();
    if stack.postgres.version() < 15 {
        // There is nothing to guard against: the server has neither.
        return assert!(stack.postgres.client().batch_execute(&filter).is_err());
    }
    reported(&[&filter, "INSERT"], "row filter");
    stack
        .postgres
        .run("CREATE PUBLICATION walpost FOR TABLE outbox_event (id, aggregate_type, payload)");
    stack.walpost.fails(&[], 3, &["aggregate_id", "column list"]);
}

#[test]
fn a_dropped_and_recreated_table() {
    let keep = "CREATE TABLE kept AS TABLE outbox_event";
    let create = include_str!("../../sql/outbox.sql").to_owned()
        + "ALTER TABLE outbox_event ALTER seq RESTART 100";
    let rows = "(TABLE kept UNION ALL TABLE outbox_event) all_rows";
    reported_and_recovered(
        Stack::new,
        &[keep, "DROP TABLE outbox_event", &create, "INSERT"],
        "recreated",
        "",
        rows,
    );
    // These ten are gone with the table, but the slot still has them.
    reported_and_recovered(
        Stack::new,
        &["INSERT", keep, "DROP TABLE outbox_event"],
        "dropped or renamed",
        &create,
        rows,
    );
}

#[test]
fn a_swapped_or_renamed_table() {
    let rename = "ALTER TABLE outbox_event RENAME TO old";
    let swap = "CREATE TABLE outbox_event (LIKE old INCLUDING ALL); ALTER TABLE outbox_event ALTER seq RESTART 100";
    let rows = "(TABLE old UNION ALL TABLE outbox_event) all_rows";
    reported_and_recovered(Stack::new, &[rename, swap, "INSERT"], "swapped", "", rows);

    // Given its new name, a renamed table carries on where it was.
    let stack = Stack::new();
    meet(&stack, true, &[rename]).exits(3, &["dropped or renamed"]);
    stack.postgres.run(&stack.insert_sql("old", 10));
    let _relay = stack.walpost.with("TABLE", "old").start();
    assert_eq!(stack.tally("old").assert_sound(), 0);
}

#[test]
fn a_renamed_key_column_stops_the_relay_until_both_names_are_given() {
    let stack = Stack::new();
    let rename = "ALTER TABLE outbox_event RENAME aggregate_id TO owner";
    let insert = stack.insert_sql("outbox_event", 10);
    let harm =
        format!("BEGIN; {insert} {rename}; {} COMMIT", insert.replace("aggregate_id", "owner"));
    meet(&stack, true, &[&harm]).exits(3, &["no column aggregate_id", "both names"]);
    // The default name is optional, but not for a table that had it.
    stack.walpost.fails(&[], 3, &["no column aggregate_id"]);
    let _relay = stack.walpost.with("COLUMN_KEY", "owner,aggregate_id").start();
    stack.tally("(SELECT *, owner AS aggregate_id FROM outbox_event) renamed").assert_sound();
}

#[test]
fn an_unlogged_partition() {
    let create = "CREATE UNLOGGED TABLE day_2 PARTITION OF outbox_event FOR VALUES IN (2);
                  ALTER TABLE outbox_event ALTER day SET DEFAULT 2";
    let mend = "ALTER TABLE public.day_2 SET LOGGED";
    reported_and_recovered(partitioned, &[create, "INSERT"], mend, mend, "outbox_event");
    carries_on(partitioned, &[create, "INSERT", mend], 0);
}

#[test]
fn a_partition_that_was_unlogged_for_a_moment() {
    let harm = [
        "ALTER TABLE day_1 SET UNLOGGED",
        "INSERT",
        "ALTER TABLE day_1 SET LOGGED",
        "GRANT SELECT ON day_1 TO PUBLIC",
    ];
    // Which of its rows came in that moment cannot be told, so all come again.
    carries_on(partitioned, &harm, 10);
}

#[test]
fn a_partition_attached_with_rows_in_it() {
    let create =
        format!("CREATE TABLE day_2 {LIKE_OUTBOX}; ALTER TABLE day_2 ALTER day SET DEFAULT 2;");
    let attach = "ALTER TABLE outbox_event ATTACH PARTITION day_2 FOR VALUES IN (2)";
    carries_on(partitioned, &[&create, "INSERT day_2", attach], 0);
    let again = [
        "ALTER TABLE outbox_event DETACH PARTITION day_1",
        "INSERT day_1",
        &attach.replace('2', "1"),
    ];
    // A running walsender of Postgres 14 goes on sending the rows of a detached partition.
    carries_on(partitioned, &again, 20);
}

#[test]
fn harmless_changes_raise_no_alarm_and_no_duplicate() {
    let changes = [
        "ALTER TABLE outbox_event ADD note text, ADD rewritten float DEFAULT random()",
        "CREATE INDEX ON outbox_event (event_type)",
        "CREATE TABLE day_2 PARTITION OF outbox_event FOR VALUES IN (2)",
        &format!(
            "CREATE TABLE day_3 {LIKE_OUTBOX}; ALTER TABLE outbox_event ATTACH PARTITION day_3 FOR VALUES IN (3)"
        ),
        "ALTER TABLE outbox_event ALTER day SET DEFAULT 2",
        "INSERT",
        "CREATE TABLE other (n int); ALTER PUBLICATION walpost ADD TABLE other",
        "GRANT SELECT ON outbox_event TO PUBLIC",
    ];
    carries_on(partitioned, &changes, 0);
    carries_on(partitioned, &["VACUUM FULL day_1"], 0);
    carries_on(Stack::new, &["INSERT", "VACUUM (FULL, FREEZE)", "INSERT"], 0);
}

#[test]
fn another_cluster_behind_the_same_address() {
    let stack = Stack::new();
    let proxy = Proxy::to(stack.postgres.port);
    let walpost =
        stack.walpost.with("DATABASE_URL", format!("postgres://postgres@127.0.0.1:{}", proxy.port));
    let mut relay = walpost.start();
    let other = Postgres::start_unrelated();
    other.run(include_str!("../../sql/outbox.sql"));
    proxy.redirect(other.port);
    relay.exits(3, &["another cluster"]);

    // A restored dump brings the record along, and someone has made a slot to go with it.
    walpost.succeeds(&["init"]);
    let record = stack.postgres.run("SELECT to_json(r) FROM walpost.relay r");
    other.run(&format!("INSERT INTO walpost.relay SELECT * FROM json_populate_record(NULL::walpost.relay, '{record}')"));
    other.run("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
    walpost.fails(&[], 3, &["another cluster", "walpost adopt"]);
    walpost.succeeds(&["adopt"]);
    let _relay = walpost.start();
    other.run(&stack.insert_sql("outbox_event", 10));
    crate::support::ledger::tally(&other, "outbox_event", &stack.kafka, &stack.topic)
        .assert_sound();
}

#[test]
fn a_slot_that_is_older_than_its_publication() {
    let stack = Stack::new();
    stack.postgres.run("SELECT pg_create_logical_replication_slot('walpost', 'pgoutput')");
    let first = stack.insert(10);
    stack.walpost.fails(&[], 3, &["no publication walpost"]);
    stack.walpost.succeeds(&["init"]);
    stack.walpost.fails(&[], 3, &["recover --new-slot"]);
    assert!(stack.postgres.holds(&format!("'{}'::pg_lsn < '{first}'", stack.postgres.confirmed())));
    stack.walpost.succeeds(&["recover", "--new-slot"]);
    let _relay = stack.walpost.start();
    stack.insert(10);
    stack.verify();
}
