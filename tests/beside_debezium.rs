//! walpost beside real Debezium, on Kafka Connect.

mod support;

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::{Value, json};
use support::debezium::{Connect, STRING_CONVERTER, connector};
use support::kafka::{self, Record};
use support::postgres::Postgres;
use support::process::Folder;
use support::stack::Stack;
use support::walpost::Walpost;
use support::writers::Writers;

const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

static CONNECT: LazyLock<Connect> = LazyLock::new(|| Connect::start(&kafka::SHARED));

fn walpost_for(config: &Value, folder: &Folder) -> Walpost {
    let file =
        folder.write("connector.json", json!({"name": "outbox", "config": config}).to_string());
    Walpost::default()
        .with("DEBEZIUM_CONFIG", file)
        .with("KAFKA_BOOTSTRAP_SERVERS", &kafka::SHARED.bootstrap)
}

/// Leaves out the documented differences: Debezium's context headers, and the time of sending.
fn comparable(mut record: Record) -> String {
    record.headers.retain(|(name, _)| !name.starts_with("__debezium.context."));
    record.to_string()
}

#[test]
fn the_cut_over_and_the_way_back_under_load() {
    let (stack, folder) = (Stack::new(), Folder::new("debezium"));
    let config = connector(
        &stack.postgres,
        &json!({
            "table.include.list": "public.outbox_event",
            "snapshot.mode": "no_data",
            "transforms.outbox.route.by.field": "aggregate_type",
            "transforms.outbox.table.field.event.key": "aggregate_id",
            "transforms.outbox.table.fields.additional.placement": "event_type:header:type,seq:header",
        }),
    );
    let streaming = "EXISTS (SELECT FROM pg_stat_replication WHERE application_name LIKE 'Debezium%' AND state = 'streaming')";
    CONNECT.add("outbox", &config);
    stack.postgres.wait_until(streaming);
    let writers = Writers::start(&stack);
    let flows = || {
        writers.wait_for_more(1_000);
        stack.kafka.wait_for_count(&stack.topic, writers.written());
    };
    flows();

    let walpost = walpost_for(&config, &folder);
    let mut relay = walpost.spawn(&[]);
    relay.wait_for_log("waiting as a standby");
    CONNECT.command("PUT", "outbox", "stop");
    relay.wait_for_log("adopted slot debezium");
    flows();
    stack.postgres.wait_for_confirmation(&stack.postgres.position());

    CONNECT.command("DELETE", "outbox", "offsets");
    relay.stop();
    CONNECT.command("PUT", "outbox", "resume");
    stack.postgres.wait_until(streaming);
    flows();
    drop(writers);
    stack.verify();
    CONNECT.remove("outbox");

    // Each event again through walpost, to compare with what Debezium made of it.
    let before = stack.records(1).len();
    walpost.succeeds(&["replay", "--since", "2000-01-01"]);
    let mut forms: HashMap<String, String> = HashMap::new();
    let records = stack.records(before + 1);
    assert!(records.iter().any(|record| record.header("__debezium.context.taskId").is_some()));
    for record in records {
        let id = record.header("id").unwrap().to_owned();
        let form = comparable(record);
        assert_eq!(*forms.entry(id).or_insert_with(|| form.clone()), form);
    }
}

const ROWS: usize = 3_000;

/// Each column's type, and SQL that makes a value from the random numbers `r` and `s` and the random
/// text `t`. Defaults are on columns that are never NULL, since Debezium would put them in.
const COLUMNS: &[(&str, &str)] = &[
    ("text", "t"),
    ("varchar(300) NOT NULL DEFAULT 'it''s'", "t"),
    ("text NOT NULL DEFAULT current_user", "t"),
    ("text NOT NULL DEFAULT md5('x')", "t"),
    ("char(20)", "left(t, 9)"),
    ("smallint NOT NULL DEFAULT -3", "(r - 0.5) * 65000"),
    ("integer NOT NULL DEFAULT 7", "(r - 0.5) * 4e9"),
    ("bigserial", "(r - 0.5) * 10 ^ (s * 19)"),
    ("boolean NOT NULL DEFAULT true", "r < 0.5"),
    ("real", "round(((r - 0.5) * 1000)::numeric, 2)"),
    ("float8", "(r - 0.5) * 10 ^ (s * 24 - 9)"),
    ("numeric(10,2) NOT NULL DEFAULT 1.5", "(r - 0.5) * 10 ^ (s * 8)"),
    ("numeric(40,12)", "(r - 0.5) * 10 ^ (s * 28 - 14)"),
    ("numeric", "round(((r - 0.5) * 10 ^ (s * 9))::numeric, (r * 1000)::int % 5)"),
    ("uuid NOT NULL DEFAULT gen_random_uuid()", "md5(t)::uuid"),
    ("timestamptz NOT NULL DEFAULT now()", "to_timestamp((r - 0.3) * 5e9)"),
    ("timestamp NOT NULL DEFAULT CURRENT_TIMESTAMP", "to_timestamp((r - 0.3) * 5e9)"),
    ("timestamp(3)", "to_timestamp(round(r * 1000) * 21600)"),
    ("date", "to_timestamp((r - 0.3) * 5e9)"),
    ("time", "to_timestamp(r * 5e9)::time"),
    ("time(3)", "to_timestamp(r * 5e9)::time"),
    ("jsonb NOT NULL DEFAULT '{}'", "jsonb_build_object(t, r)"),
    ("json", "to_json(t)"),
    ("text[]", "ARRAY[t, NULL, 'NULL', '']"),
    ("integer[]", "ARRAY[(r * 100)::int, NULL]"),
    ("uuid[]", "ARRAY[md5(t)::uuid]"),
    ("mood", "(enum_range(NULL::mood))[1 + (r < 0.5)::int]"),
    ("amount", "r * 100"),
    ("inet", "'127.0.0.1'::inet + (r * 1000)::int"),
    ("bytea", "convert_to(t, 'UTF8')"),
];

fn generate(postgres: &Postgres) {
    let values: Vec<String> = (COLUMNS.iter().enumerate())
        .map(|(at, (kind, value))| match kind.contains("NOT NULL") || kind.contains("serial") {
            true => (*value).to_owned(),
            false => format!("CASE WHEN (n + {at}) % 11 <> 0 THEN {value} END"),
        })
        .collect();
    // Expansion sees none of its documented differences: no empty or mixed array, no long number.
    postgres.run(&format!(
        r#"SELECT setseed(0.42);
           INSERT INTO outbox SELECT md5(n::text)::uuid, 'order', left(t, 3), jsonb_build_object(
                   'text', t, 'n', n, 'big', n * 10000000000, 'half', n + 0.5, 'ok', r < 0.5, 'none', NULL,
                   'list', jsonb_build_array(jsonb_build_object('a', t), jsonb_build_object('a', 'b')),
                   'inner', jsonb_build_object('grid', ARRAY[[1, n], [3, 4]])), {}
           FROM (SELECT n, random() AS r, random() AS s, (
                    SELECT string_agg(substr(E'ab ,{{}}"\\/''\n\t\x01\x7fé東😀', 1 + (random() * 16)::int, 1), '')
                    FROM generate_series(0, n % 25)) AS t
                 FROM generate_series(1, {ROWS}) n) seeded"#,
        values.join(", ")
    ));
}

#[test]
fn generated_rows_give_the_same_records() {
    let postgres = Postgres::start_with("max_replication_slots = 20\nmax_wal_senders = 20");
    let columns: Vec<String> =
        COLUMNS.iter().enumerate().map(|(at, (kind, _))| format!("c{at} {kind}")).collect();
    postgres.run(&format!(
        "CREATE TYPE mood AS ENUM ('low', 'high'); CREATE DOMAIN amount AS numeric(8,3);
         CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text NOT NULL, payload jsonb, {});
         CREATE PUBLICATION dbz_publication FOR TABLE outbox",
        columns.join(", ")
    ));
    let placed =
        |place| (0..COLUMNS.len()).map(|at| format!("c{at}:{place}")).collect::<Vec<_>>().join(",");
    let placement = "transforms.outbox.table.fields.additional.placement";
    let expand = "transforms.outbox.table.expand.json.payload";
    let modes = [
        json!({placement: placed("header")}),
        json!({placement: placed("envelope"), "key.converter": JSON_CONVERTER, "value.converter": JSON_CONVERTER}),
        json!({
            placement: placed("envelope") + "," + &placed("header"), "value.converter": JSON_CONVERTER,
            "header.converter": JSON_CONVERTER, "header.converter.schemas.enable": "false",
            "value.converter.decimal.format": "NUMERIC", "binary.handling.mode": "hex", "time.precision.mode": "connect",
        }),
        json!({
            placement: placed("header"), "header.converter": STRING_CONVERTER, "decimal.handling.mode": "double",
            "binary.handling.mode": "base64", "time.precision.mode": "adaptive_time_microseconds",
        }),
        // Without the columns that reach back before 1970.
        json!({placement: "c11:header,c13:header,c17:header,c19:header", "time.precision.mode": "connect", "decimal.handling.mode": "string"}),
        json!({expand: "true", "value.converter": JSON_CONVERTER, "value.converter.schemas.enable": "false"}),
        json!({expand: "true", "value.converter": JSON_CONVERTER, "transforms.outbox.table.json.payload.null.behavior": "optional_bytes"}),
    ];
    let config = |mode: usize, who: &str| {
        let mut config = connector(&postgres, &modes[mode]);
        config["table.include.list"] = json!("public.outbox");
        config["snapshot.mode"] = json!("no_data");
        config["slot.name"] = json!(format!("{who}{mode}"));
        config["transforms.outbox.route.topic.replacement"] = json!(format!("{who}{mode}"));
        config
    };
    for name in (0..modes.len()).flat_map(|mode| [format!("theirs{mode}"), format!("ours{mode}")]) {
        postgres.run(&format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')"));
        kafka::SHARED.create_topic(&name, 12, &[]);
    }
    generate(&postgres);

    let mut differences = Vec::new();
    for mode in 0..modes.len() {
        let (folder, name) = (Folder::new("debezium"), format!("generated{mode}"));
        let _relay = walpost_for(&config(mode, "ours"), &folder).start();
        CONNECT.add(&name, &config(mode, "theirs"));
        let client = kafka::SHARED.consumer();
        support::wait_until("Debezium", || {
            CONNECT.assert_not_failed(&name);
            kafka::end_offsets(&client, &format!("theirs{mode}"))
                .is_some_and(|ends| ends.iter().sum::<i64>() >= ROWS as i64)
        });
        let [theirs, ours] = ["theirs", "ours"].map(|who| {
            let mut records = kafka::SHARED.records(&format!("{who}{mode}"), ROWS);
            records.sort_by_key(|record| record.partition);
            records.into_iter().map(comparable).collect::<Vec<_>>()
        });
        CONNECT.remove(&name);
        assert_eq!(theirs.len(), ours.len());
        let unlike = theirs.iter().zip(&ours).filter(|(theirs, ours)| theirs != ours);
        differences.extend(unlike.take(2).map(|(theirs, ours)| {
            let same = theirs.chars().zip(ours.chars()).take_while(|(a, b)| a == b).count();
            let around = |text: &str| {
                text.chars().skip(same.saturating_sub(90)).take(220).collect::<String>()
            };
            format!("mode {mode}\n  Debezium {:?}\n  walpost  {:?}", around(theirs), around(ours))
        }));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
