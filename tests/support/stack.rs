//! A database with an outbox, a topic of its own, and walpost's settings for both.

use std::sync::Arc;

use super::kafka::{self, Kafka, Record};
use super::ledger::{self, Tally};
use super::postgres::Postgres;
use super::walpost::Walpost;

pub const COLUMNS: &str = "(aggregate_type, aggregate_id, event_type, payload)";

/// An outbox as applications already have it, with no defaults and no sequence.
pub const PLAIN_OUTBOX: &str = "CREATE TABLE outbox_event (
    id uuid PRIMARY KEY, aggregate_type varchar(80) NOT NULL, aggregate_id uuid NOT NULL,
    event_type varchar(120) NOT NULL, payload jsonb NOT NULL, occurred_at timestamptz NOT NULL,
    status varchar(16) NOT NULL DEFAULT 'NEW', lease_owner varchar(80), lease_until timestamptz,
    published_at timestamptz)";

pub struct Stack {
    pub postgres: Postgres,
    pub kafka: Arc<Kafka>,
    pub walpost: Walpost,
    /// The aggregate type, which no other stack uses.
    pub kind: String,
    pub topic: String,
}

/// SQL for the uuid of key number `n`.
pub fn key(n: impl std::fmt::Display) -> String {
    format!("md5(({n})::text)::uuid")
}

impl Stack {
    pub fn new() -> Stack {
        Stack::on(Postgres::start(), kafka::SHARED.clone())
    }

    /// With a broker that the test may harm.
    pub fn with_own_kafka() -> Stack {
        Stack::on(Postgres::start(), Arc::new(Kafka::start("")))
    }

    pub fn on(postgres: Postgres, kafka: Arc<Kafka>) -> Stack {
        let stack = Stack::bare(postgres, kafka);
        stack.postgres.run(include_str!("../../sql/outbox.sql"));
        stack.kafka.create_topic(&stack.topic, 3, &[]);
        stack
    }

    /// With no table and no topic.
    pub fn bare(postgres: Postgres, kafka: Arc<Kafka>) -> Stack {
        let kind = format!("order{:08x}", fastrand::u32(..));
        let walpost = Walpost::default()
            .with("DATABASE_URL", postgres.url())
            .with("KAFKA_BOOTSTRAP_SERVERS", &kafka.bootstrap);
        Stack { postgres, kafka, walpost, topic: format!("outbox.event.{kind}"), kind }
    }

    pub fn without_table() -> Stack {
        let stack = Stack::bare(Postgres::start(), kafka::SHARED.clone());
        stack.kafka.create_topic(&stack.topic, 3, &[]);
        stack
    }

    /// One statement that inserts `count` events over ten keys.
    pub fn insert_sql(&self, table: &str, count: usize) -> String {
        format!(
            "INSERT INTO {table} {COLUMNS} SELECT '{}', {}, 'Placed', jsonb_build_object('n', n) \
             FROM generate_series(1, {count}) n;",
            self.kind,
            key("n % 10"),
        )
    }

    /// Returns the position just after the commit.
    pub fn insert(&self, count: usize) -> String {
        self.postgres.run(&self.insert_sql("outbox_event", count));
        self.postgres.position()
    }

    /// Inserts one event whose payload has about `bytes` bytes, and returns its id.
    pub fn insert_sized(&self, key_number: u32, bytes: usize) -> String {
        self.postgres.run(&format!(
            "INSERT INTO outbox_event {COLUMNS} \
             VALUES ('{}', {}, 'Placed', to_jsonb(repeat('x', {bytes}))) RETURNING id",
            self.kind,
            key(key_number),
        ))
    }

    pub fn records(&self, count: usize) -> Vec<Record> {
        self.kafka.records(&self.topic, count)
    }

    pub fn tally(&self, rows: &str) -> Tally {
        ledger::tally(&self.postgres, rows, &self.kafka, &self.topic)
    }

    /// Checks the whole table against the topic, and returns the number of duplicates.
    #[track_caller]
    pub fn verify(&self) -> usize {
        self.tally("outbox_event").assert_sound()
    }

    #[track_caller]
    pub fn wait_for_marks(&self) {
        self.postgres
            .wait_until("NOT EXISTS (SELECT FROM outbox_event WHERE status <> 'PUBLISHED')");
    }

    #[track_caller]
    pub fn wait_for_parked(&self, count: usize) {
        self.postgres.wait_until(&format!("count(*) = {count} FROM walpost.parked"));
    }
}
