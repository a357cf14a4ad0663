//! The cases in `tests/debezium`. Their records are what Debezium 3.6.3 produced or, where
//! `records_from` says so, what walpost produces instead on purpose.

use std::collections::HashMap;

use base64::Engine as _;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::debezium;
use crate::support::kafka::{Kafka, Record, Tail};
use crate::support::postgres::Postgres;
use crate::support::process::Folder;
use crate::support::walpost::Walpost;

#[derive(Deserialize)]
struct Case {
    setup: Vec<String>,
    options: Value,
    workload: Vec<String>,
    records: Vec<Expected>,
    #[serde(default)]
    parked: usize,
    #[serde(default)]
    refused: Vec<String>,
    #[serde(default)]
    logged: Vec<String>,
}

#[derive(Debug, Deserialize)]
struct Expected {
    topic: String,
    partition: Option<i32>,
    key: Value,
    value: Value,
    headers: Vec<(String, Value)>,
    timestamp: Option<i64>,
}

fn same(expected: &Value, actual: &Option<Vec<u8>>) -> bool {
    let Some(actual) = actual else { return expected.is_null() };
    let base64 = base64::engine::general_purpose::STANDARD.encode(actual);
    let digest =
        json!({"sha256": hex::encode(openssl::sha::sha256(actual)), "length": actual.len()});
    expected.as_str().map(str::as_bytes) == Some(actual)
        || *expected == json!({"base64": base64})
        || *expected == digest
}

impl Expected {
    fn is(&self, record: &Record) -> bool {
        let mut headers = self.headers.iter().zip(&record.headers);
        self.partition.is_none_or(|partition| partition == record.partition)
            && self
                .timestamp
                .map_or(record.timestamp > 1_750_000_000_000, |time| time == record.timestamp)
            && same(&self.key, &record.key)
            && same(&self.value, &record.value)
            && self.headers.len() == record.headers.len()
            && headers
                .all(|(expected, actual)| expected.0 == actual.0 && same(&expected.1, &actual.1))
    }
}

/// The cases share topics, so they take turns on one broker.
struct Bench {
    postgres: Postgres,
    kafka: Kafka,
    tails: HashMap<String, Tail>,
}

#[test]
fn every_case_gives_its_records() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/debezium");
    let mut paths: Vec<_> =
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    assert!(!paths.is_empty());
    let mut bench =
        Bench { postgres: Postgres::start(), kafka: Kafka::start(""), tails: HashMap::new() };
    for (number, path) in paths.iter().enumerate() {
        println!("{}", path.display());
        let case: Case = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        bench.postgres.run(&format!("CREATE DATABASE case_{number}"));
        bench.postgres.database = format!("case_{number}");
        bench.run(&case);
    }
}

impl Bench {
    fn run(&mut self, case: &Case) {
        let Bench { postgres, kafka, tails } = self;
        for Expected { topic, .. } in &case.records {
            tails.entry(topic.clone()).or_insert_with(|| {
                kafka.create_topic(topic, 12, &[]);
                Tail::new(kafka, topic)
            });
        }
        case.setup.iter().for_each(|sql| drop(postgres.run(sql)));
        let folder = Folder::new("case");
        let file = folder
            .write("connector.json", debezium::connector(postgres, &case.options).to_string());
        let walpost = Walpost::default()
            .with("DEBEZIUM_CONFIG", file)
            .with("KAFKA_BOOTSTRAP_SERVERS", &kafka.bootstrap);
        if !case.refused.is_empty() {
            walpost.fails(&[], 2, &case.refused.iter().map(String::as_str).collect::<Vec<_>>());
            return;
        }

        let mut relay = walpost.start();
        let mut client = postgres.client();
        case.workload.iter().for_each(|sql| client.batch_execute(sql).unwrap());
        postgres
            .wait_until(&format!("sent_lsn >= '{}' FROM pg_stat_replication", postgres.position()));
        let mut records = Vec::new();
        for Expected { topic, .. } in &case.records {
            let tail = tails.get_mut(topic).unwrap();
            records.push(crate::support::wait_for("a record", || {
                tail.poll(std::time::Duration::from_millis(100))
            }));
        }
        postgres.wait_until(&format!("count(*) = {} FROM walpost.parked", case.parked));
        let log = relay.stop();
        assert!(log.contains(&format!("acknowledged {} events", records.len())), "{log}");
        assert!(case.logged.iter().all(|text| log.matches(text).count() == 1), "{log}");

        for expected in &case.records {
            let at = records
                .iter()
                .position(|record| record.topic == expected.topic && expected.is(record));
            let shown = || records.iter().map(Record::to_string).collect::<Vec<_>>().join("\n");
            let at = at.unwrap_or_else(|| panic!("missing {expected:?}\namong\n{}", shown()));
            let record = records.remove(at);
            let overtook = |other: &Record| {
                (&other.topic, other.partition) == (&record.topic, record.partition)
            };
            assert!(!records[..at].iter().any(overtook), "{expected:?} is out of order");
        }
        postgres.wait_for_free_slot();
        postgres.run("SELECT pg_drop_replication_slot('debezium')");
    }
}
