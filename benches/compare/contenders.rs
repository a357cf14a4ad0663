//! The two relays, set up to publish the same records with the same guarantees.

use std::cell::Cell;
use std::sync::Arc;

use serde_json::json;

use crate::cases::{Case, Load};
use crate::support::debezium::{self, Connect};
use crate::support::kafka::Kafka;
use crate::support::postgres::Postgres;
use crate::support::process::Process;
use crate::support::stack::{COLUMNS, Stack, key};
use crate::support::walpost::Relay;

const PARTITIONS: i32 = 6;

/// One case's database. Each heat reads its own copy of the slot `template`, or a new slot.
pub struct Arena {
    pub case: Case,
    pub stack: Stack,
    heats: Cell<u32>,
}

impl Arena {
    pub fn new(case: &Case, kafka: Arc<Kafka>) -> Arena {
        let stack = Stack::bare(Postgres::start_with("shared_buffers = 512MB"), kafka);
        stack.walpost.succeeds(&["init"]);
        if matches!(case.load, Load::Backlog { .. }) {
            stack.postgres.run("SELECT pg_create_logical_replication_slot('template', 'pgoutput')");
        }
        Arena { case: case.clone(), stack, heats: Cell::new(0) }
    }

    /// Inserts an event for each `n` in `numbers`, an SQL source. Payloads do not compress well.
    pub fn insert_sql(&self, numbers: &str) -> String {
        let filler = self.case.payload_bytes.saturating_sub(76);
        format!(
            "INSERT INTO outbox_event {COLUMNS} SELECT 'order', {}, 'OrderPlaced', \
             jsonb_build_object('order', 1000000 + n, 'currency', 'EUR', 'lines', '[1, 2, 3]'::jsonb, \
             'note', (SELECT left(string_agg(md5((n + i)::text), ''), {filler}) \
                      FROM generate_series(0, {filler} / 32) i)) FROM {numbers}",
            key(format!("n % {}", self.case.keys)),
        )
    }
}

pub enum Contender<'a> {
    Walpost,
    Debezium(&'a Connect),
}

/// One relay at work, with a slot and a topic of its own.
pub struct Heat<'a> {
    arena: &'a Arena,
    relay: Running<'a>,
    pub slot: String,
    pub topic: String,
    pub started: std::time::Instant,
}

enum Running<'a> {
    Walpost(Relay),
    Debezium(&'a Connect),
}

impl<'a> Contender<'a> {
    pub fn start(&self, arena: &'a Arena) -> Heat<'a> {
        let Stack { postgres, kafka, walpost, kind, .. } = &arena.stack;
        let slot = format!("{kind}_{}", arena.heats.replace(arena.heats.get() + 1));
        let topic = format!("{slot}.order");
        kafka.create_topic(&topic, PARTITIONS, &[]);
        let steady = matches!(arena.case.load, Load::Steady { .. });
        postgres.run(&match steady {
            true => format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"),
            false => format!("SELECT pg_copy_logical_replication_slot('template', '{slot}')"),
        });
        let started = std::time::Instant::now();
        let relay = match self {
            Contender::Walpost => {
                let walpost =
                    walpost.with("SLOT", &slot).with("TOPIC", format!("{slot}.{{aggregate_type}}"));
                let walpost = arena
                    .case
                    .walpost
                    .iter()
                    .fold(walpost, |all, (name, value)| all.with(name, value));
                Running::Walpost(walpost.spawn(&[]))
            }
            Contender::Debezium(connect) => {
                let mut tuned = json!({
                    "slot.name": slot,
                    "publication.name": "walpost",
                    "publication.autocreate.mode": "disabled",
                    "snapshot.mode": "no_data",
                    "table.include.list": "public.outbox_event",
                    "transforms.outbox.route.by.field": "aggregate_type",
                    "transforms.outbox.route.topic.replacement": format!("{slot}.${{routedByValue}}"),
                    "transforms.outbox.table.field.event.key": "aggregate_id",
                    "transforms.outbox.table.fields.additional.placement": "event_type:header,occurred_at:header",
                    "max.batch.size": "16384",
                    "max.queue.size": "65536",
                    "poll.interval.ms": "5",
                    "extended.headers.enabled": "false",
                    "producer.override.acks": "all",
                    "producer.override.enable.idempotence": "true",
                    "producer.override.batch.size": "500000",
                    "producer.override.linger.ms": if steady { "0" } else { "5" },
                });
                arena.case.debezium.iter().for_each(|(name, value)| tuned[name] = json!(value));
                connect.add(&slot, &debezium::connector(postgres, &tuned));
                Running::Debezium(connect)
            }
        };
        Heat { arena, relay, slot, topic, started }
    }
}

impl Heat<'_> {
    pub fn process(&self) -> &Process {
        match &self.relay {
            Running::Walpost(relay) => relay,
            Running::Debezium(connect) => &connect.process,
        }
    }

    /// Stops the relay, and checks that every row of the table arrived, in order.
    pub fn finish(mut self) {
        let Stack { postgres, kafka, .. } = &self.arena.stack;
        match &mut self.relay {
            Running::Walpost(relay) => drop(relay.stop()),
            Running::Debezium(connect) => connect.remove(&self.slot),
        }
        // A converted value is not the payload, so only ids and keys are compared then.
        let rows = match self.arena.case.walpost.iter().any(|(name, _)| *name == "VALUE_FORMAT") {
            true => "(SELECT id, aggregate_id, NULL AS payload, seq FROM outbox_event) keys",
            false => "outbox_event",
        };
        crate::support::ledger::tally(postgres, rows, kafka, &self.topic).assert_sound();
        postgres.wait_for_free_slot();
        postgres.run(&format!("SELECT pg_drop_replication_slot('{}')", self.slot));
        kafka.delete_topic(&self.topic);
    }
}
