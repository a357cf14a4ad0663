//! The forms of a Debezium configuration, and what is said about its options.

use serde_json::{Value, json};

use crate::support::debezium::{STRING_CONVERTER, connector};
use crate::support::process::Folder;
use crate::support::stack::Stack;
use crate::support::walpost::Walpost;

const OPTIONS: &[(&str, &str)] = &[
    ("connector.class", "io.debezium.connector.postgresql.PostgresConnector"),
    ("plugin.name", "pgoutput"),
    ("database.hostname", "db"),
    ("database.port", "6543"),
    ("database.user", "zoë"),
    ("database.password", "hunter2"),
    ("database.dbname", "shop"),
    ("table.include.list", "public.outbox,sales.out.*"),
    ("transforms", "outbox"),
    ("transforms.outbox.type", "io.debezium.transforms.outbox.EventRouter"),
    ("transforms.outbox.table.expand.json.payload", "true"),
    ("transforms.outbox.route.topic.replacement", "${routedByValue}.events"),
    ("key.converter", STRING_CONVERTER),
    ("value.converter", "org.apache.kafka.connect.json.JsonConverter"),
    ("value.converter.schemas.enable", "false"),
    ("header.converter", STRING_CONVERTER),
    ("producer.override.bootstrap.servers", "kafka:9092"),
];

const MIGRATED: &str = "\
WALPOST_BACKFILL=true
WALPOST_COLUMN_HEADERS=-
WALPOST_COLUMN_KEY=aggregateid
# WALPOST_DATABASE_PASSWORD is secret: set it, or WALPOST_DATABASE_PASSWORD_FILE
WALPOST_DATABASE_URL='postgres://zo%C3%AB@db:6543/shop'
WALPOST_EXPAND_JSON=true
WALPOST_HEADER_FORMAT=string
WALPOST_HTTP_ADDR=off
WALPOST_JSON_NULLS=drop
WALPOST_KAFKA_BOOTSTRAP_SERVERS=kafka:9092
WALPOST_KEY_FORMAT=string
WALPOST_PUBLICATION=dbz_publication
WALPOST_SLOT=debezium
WALPOST_STANDARD_HEADERS=id
WALPOST_TABLE='~public.outbox,~sales.out.*'
WALPOST_TOPIC='{aggregatetype}.events'
WALPOST_VALUE_FORMAT=json
";

fn options(changes: &Value) -> Value {
    let typed = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| json!(text));
    let mut options: Value = OPTIONS.iter().map(|(name, value)| (*name, typed(value))).collect();
    options.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    options
}

fn with_file(folder: &Folder, contents: impl AsRef<[u8]>) -> Walpost {
    Walpost::default().with("DEBEZIUM_CONFIG", folder.write("config", contents))
}

fn server_options() -> Vec<(String, String)> {
    let rename = |(name, value): &(&str, &str)| match name.split_once(".converter") {
        Some((part, "")) => (
            format!("format.{part}"),
            if value.contains("Json") { "json" } else { "simplestring" }.to_owned(),
        ),
        Some((part, rest)) => (format!("format.{part}{rest}"), (*value).to_owned()),
        None if name.starts_with("transforms") => ((*name).to_owned(), value.replace("${", "$${")),
        None if name.starts_with("producer") => {
            (format!("sink.kafka.{}", name.replace("override.", "")), (*value).to_owned())
        }
        None => (format!("source.{name}"), (*value).to_owned()),
    };
    let all = OPTIONS.iter().map(rename).chain([("sink.type".to_owned(), "kafka".to_owned())]);
    all.map(|(name, value)| (format!("debezium.{name}"), value)).collect()
}

#[test]
fn every_form_gives_the_same_variables_also_when_saved_on_windows() {
    let folder = Folder::new("debezium");
    let typed = options(&json!({}));
    let strings: Value = OPTIONS.iter().copied().collect();
    let yaml: String =
        OPTIONS[1..].iter().map(|(name, value)| format!("    {name}: {value}\n")).collect();
    let forms = [
        format!("{strings:#}"),
        format!("{:#}", json!({"name": "outbox", "config": typed})),
        OPTIONS
            .iter()
            .map(|(name, value)| format!("# A comment\n\n  {name} = {value} \n"))
            .collect(),
        format!(
            "---\nkind: Secret\n---\napiVersion: kafka.strimzi.io/v1\nkind: KafkaConnector\nspec:\n  class: {}\n  tasksMax: 1\n  config:\n{yaml}",
            OPTIONS[0].1
        ),
        server_options().iter().map(|(name, value)| format!("{name}={value}\n")).collect(),
    ];
    for form in forms {
        let windows = format!("\u{feff}{}", form.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [form.as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(with_file(&folder, bytes).succeeds(&["migrate"]), MIGRATED, "{form}");
        }
    }
    let in_environment = |walpost: Walpost, (name, value): &(String, String)| {
        walpost.with_variable(&name.replace('.', "_").to_uppercase(), value)
    };
    assert_eq!(
        server_options().iter().fold(Walpost::default(), in_environment).succeeds(&["migrate"]),
        MIGRATED
    );
}

#[test]
fn placeholders_resolve_and_walpost_variables_override() {
    let folder = Folder::new("debezium");
    let secrets = folder.write("secrets.properties", "user=zoë\r\n");
    let changes = json!({
        "database.hostname": "${env:HOST}",
        "database.user": format!("${{file:{secrets}:user}}"),
        "database.password": "${secrets:shop/db:password}",
    });
    let walpost = with_file(&folder, options(&changes).to_string());
    walpost.fails(&["migrate"], 2, &["database.password", "no secrets provider"]);
    let walpost = walpost.with("DATABASE_PASSWORD", "hunter2");
    walpost.fails(&["migrate"], 2, &["database.hostname", "HOST is not set"]);
    let walpost = walpost.with_variable("HOST", "db");
    assert_eq!(walpost.succeeds(&["migrate"]), MIGRATED);
    assert_eq!(
        walpost.with("SLOT", "other").succeeds(&["migrate"]),
        MIGRATED.replace("=debezium", "=other")
    );
}

#[test]
fn only_required_exactly_once_support_selects_that_mode() {
    for (support, selects) in [("required", true), ("requested", false)] {
        let folder = Folder::new("debezium");
        let config = options(&json!({"exactly.once.support": support})).to_string();
        let variables = with_file(&folder, config).succeeds(&["migrate"]);
        assert_eq!(variables.contains("WALPOST_DELIVERY=exactly-once"), selects);
    }
}

#[test]
fn what_would_change_records_is_refused_by_name() {
    let folder = Folder::new("debezium");
    for (changes, words) in [
        (json!({"value.converter": "io.confluent.connect.avro.AvroConverter"}), "AvroConverter"),
        (json!({"key.converter": null}), "no key.converter, so it is in the Connect worker's"),
        (
            json!({"transforms": "outbox,mask", "transforms.mask.type": "MaskField"}),
            "transforms.mask.type=MaskField",
        ),
        (json!({"transforms": null}), "EventRouter"),
        (json!({"column.mask.with.3.chars": "public.outbox.payload"}), "column.mask.with.3.chars"),
        (json!({"provide.transaction.metadata": true}), "provide.transaction.metadata"),
        (json!({"snapshot.mode": "always"}), "snapshot.mode=always"),
        (json!({"time.precision.mode": "nanoseconds"}), "time.precision.mode"),
        (
            json!({"producer.override.partitioner.class": "RoundRobinPartitioner"}),
            "partitioner.class",
        ),
        (
            json!({"producer.override.sasl.jaas.config": "IAMLoginModule required;"}),
            "OAUTH_TOKEN_COMMAND",
        ),
        (
            json!({"transforms.outbox.route.topic.regex": "(?=a)(?<routedByValue>.*)"}),
            "route.topic.regex",
        ),
        (
            json!({"transforms.outbox.table.fields.additional.placement": "type:footer"}),
            "type:footer",
        ),
        (json!({"slot.nmae": "orders"}), "Did you mean slot.name?"),
        (json!({"database.password": ["hunter2"]}), "database.password must be"),
    ] {
        let output = with_file(&folder, options(&changes).to_string()).fails(&[], 2, &[words]);
        assert!(!output.contains("hunter2"));
    }
    for (contents, words) in [
        (&b"{\"database.password\": hunter2}"[..], "line 1"),
        (b"a=\xe9", "not UTF-8"),
        (b"// Ours\n{}", "no comments"),
        (b"\n", "no options"),
    ] {
        assert!(!with_file(&folder, contents).fails(&[], 2, &[words]).contains("hunter2"));
    }
}

#[test]
fn producer_settings_and_topic_creation_carry_over_and_the_rest_is_listed() {
    let folder = Folder::new("debezium");
    let changes = json!({
        "heartbeat.interval.ms": 1000,
        "producer.override.acks": 1,
        "producer.override.security.protocol": "SASL_SSL",
        "producer.override.sasl.mechanism": "SCRAM-SHA-512",
        "producer.override.sasl.jaas.config": r#"ScramLoginModule required password="hunter2 username=x" username='re\'lay';"#,
        "producer.override.ssl.truststore.location": "/etc/ca.pem",
        "producer.override.ssl.truststore.type": "PEM",
        "producer.override.ssl.endpoint.identification.algorithm": "",
        "topic.creation.default.partitions": 6,
        "topic.creation.groups": "audit",
        "topic.creation.audit.include": "audit.*",
        "topic.creation.audit.retention.ms": -1,
    });
    let output = with_file(&folder, options(&changes).to_string()).succeeds(&["migrate"]);
    for line in [
        "# These Debezium options have no effect in walpost: heartbeat.interval.ms, producer.override.acks",
        "WALPOST_KAFKA_SASL_MECHANISM=SCRAM-SHA-512",
        r"WALPOST_KAFKA_SASL_USERNAME='re'\''lay'",
        "WALPOST_KAFKA_SSL_CA_LOCATION=/etc/ca.pem",
        "WALPOST_KAFKA_SSL_ENDPOINT_IDENTIFICATION_ALGORITHM=none",
        "WALPOST_TOPIC_PARTITIONS=6",
        r#"WALPOST_TOPIC_RULES='[{"config":{"retention.ms":"-1"},"include":"audit.*"}]'"#,
    ] {
        assert!(output.lines().any(|printed| printed == line), "{line}\n{output}");
    }
    assert!(!output.contains("hunter2"));
}

#[test]
fn the_printed_variables_relay_as_the_configuration_does_and_patterns_follow_the_tables() {
    let (stack, folder) = (Stack::new(), Folder::new("debezium"));
    stack.postgres.run("CREATE SCHEMA other; CREATE TABLE other.outbox_x (n int); CREATE TABLE outbox_skipped (n int)");
    let config = connector(
        &stack.postgres,
        &json!({
            "database.password": null,
            "schema.include.list": "public",
            "table.include.list": ".*\\.OUTBOX_.*",
            "table.exclude.list": "public.outbox_skipped",
            "transforms.outbox.route.by.field": "aggregate_type",
            "transforms.outbox.table.field.event.key": "aggregate_id",
            "producer.override.bootstrap.servers": stack.kafka.bootstrap,
        }),
    );
    let configured = with_file(&folder, config.to_string());
    let mut relay = configured.start();
    stack.postgres.wait_for_confirmation(&stack.insert(10));
    relay.stop();

    let script = format!("set -a\n{}\nenv", configured.succeeds(&["migrate"]));
    let variables = crate::support::process::run(
        std::process::Command::new("sh").env_clear().args(["-c", &script]),
    );
    let pairs = variables.lines().filter_map(|line| line.split_once('='));
    let mut relay =
        pairs.fold(Walpost::default(), |all, (name, value)| all.with_variable(name, value)).start();
    stack.postgres.run("CREATE TABLE outbox_new (LIKE outbox_event INCLUDING ALL); ALTER TABLE outbox_new ALTER seq RESTART 100");
    stack.postgres.run(&stack.insert_sql("outbox_new", 10));
    stack.tally("(TABLE outbox_event UNION ALL TABLE outbox_new) all_rows").assert_sound();
    assert!(stack.records(20).iter().all(|record| record.headers.len() == 1));
    stack.postgres.run("DROP TABLE outbox_new");
    relay.exits(3, &["outbox_new was dropped"]);
}
