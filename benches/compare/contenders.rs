//! The relays, set up to publish the same records with the same guarantees, and their yardsticks.

use std::rc::Rc;
use std::time::Instant;

use serde_json::{Value, json};

use crate::arena::Arena;
use crate::cases::{Load, Twist};
use crate::support::debezium::{self, Connect};
use crate::support::process::Process;
use crate::support::stack::Stack;
use crate::support::walpost::{Relay, Walpost};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Walpost,
    ExactlyOnce,
    Marking,
    Polling,
    Replay,
    Shards,
    Library,
    Debezium,
    DebeziumExactlyOnce,
    /// Its worker starts with the heat.
    ColdDebezium,
    /// Postgres decodes the backlog through SQL, for nobody.
    Decoding,
    /// Postgres marks the rows by id, with no relay.
    Updating,
    /// Lease 100, send and await each, mark each.
    Textbook,
    PlainSql,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Contender::Walpost => "walpost",
            Contender::ExactlyOnce => "walpost, exactly-once",
            Contender::Marking => "walpost, marking",
            Contender::Polling => "walpost, polling",
            Contender::Replay => "walpost replay",
            Contender::Shards => "walpost, 2 shards",
            Contender::Library => "the library",
            Contender::Debezium => "Debezium",
            Contender::DebeziumExactlyOnce => "Debezium, exactly-once",
            Contender::ColdDebezium => "Debezium, cold",
            Contender::Decoding => "Postgres decoding alone",
            Contender::Updating => "Postgres marking alone",
            Contender::Textbook => "the textbook loop",
            Contender::PlainSql => "prepared SQL",
        }
    }

    pub fn is_debezium(self) -> bool {
        matches!(
            self,
            Contender::Debezium | Contender::DebeziumExactlyOnce | Contender::ColdDebezium
        )
    }

    pub fn marks(self) -> bool {
        matches!(self, Contender::Marking | Contender::Polling)
    }
}

/// One relay at work, with a slot and topics of its own.
pub struct Heat<'a> {
    arena: &'a Arena<'a>,
    relays: Vec<Relay>,
    connect: Option<Rc<Connect>>,
    slot: String,
    pub topics: Vec<String>,
    pub started: Instant,
}

impl<'a> Heat<'a> {
    pub fn prepare(arena: &'a Arena<'a>) -> Heat<'a> {
        let slot = format!("{}_{}", arena.stack.kind, arena.heats.replace(arena.heats.get() + 1));
        let topics: Vec<String> =
            (0..arena.case.topics).map(|number| format!("{slot}.order{number}")).collect();
        arena.stack.kafka.create_topics(&topics, if topics.len() == 1 { 6 } else { 1 }, &[]);
        Heat { arena, relays: Vec::new(), connect: None, slot, topics, started: Instant::now() }
    }

    pub fn start(arena: &'a Arena<'a>, contender: Contender) -> Heat<'a> {
        let mut heat = Heat::prepare(arena);
        let (postgres, slot) = (&arena.stack.postgres, heat.slot.clone());
        let copy_slot = |slot: &str| {
            postgres.run(&format!("SELECT pg_copy_logical_replication_slot('template', '{slot}')"))
        };
        match (arena.case.load, contender) {
            (Load::Table, _) | (_, Contender::Polling) => {}
            (Load::Steady(_), _) => {
                drop(postgres.run(&format!(
                    "SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"
                )))
            }
            (_, Contender::Shards) => {
                (0..2).for_each(|shard| drop(copy_slot(&format!("{slot}_{shard}_of_2"))))
            }
            _ => drop(copy_slot(&slot)),
        }
        heat.connect = match contender {
            Contender::Debezium => Some(arena.venue.connect(false)),
            Contender::DebeziumExactlyOnce => Some(arena.venue.connect(true)),
            _ => None,
        };
        let walpost = heat.walpost();
        heat.started = Instant::now();
        heat.relays = match contender {
            Contender::Walpost => vec![walpost.spawn(&[])],
            Contender::ExactlyOnce => vec![walpost.with("DELIVERY", "exactly-once").spawn(&[])],
            Contender::Marking => vec![walpost.with("AFTER_PUBLISH", "mark").spawn(&[])],
            Contender::Polling => vec![walpost.with("SOURCE", "poll").spawn(&[])],
            Contender::Replay => vec![walpost.spawn(&["replay", "--since", "2000-01-01"])],
            Contender::Shards => {
                ["0/2", "1/2"].map(|shard| walpost.with("SHARD", shard).spawn(&[])).into()
            }
            _ => Vec::new(),
        };
        if contender == Contender::ColdDebezium {
            heat.connect = Some(Rc::new(Connect::start(&arena.stack.kafka)));
        }
        if let Some(connect) = &heat.connect {
            connect.add(&slot, &debezium::connector(postgres, &heat.tuned(contender)));
        }
        heat
    }

    fn walpost(&self) -> Walpost {
        let Arena { venue, case, stack, port, .. } = self.arena;
        let mut walpost = (stack.walpost.with("SLOT", &self.slot))
            .with("TOPIC", format!("{}.{{aggregate_type}}", self.slot))
            .with("DATABASE_URL", format!("postgres://postgres@127.0.0.1:{port}/postgres"));
        if case.twist == Twist::Tls {
            walpost = (walpost.with_variable("PGSSLMODE", "require"))
                .with("KAFKA_BOOTSTRAP_SERVERS", &venue.tls_bootstrap)
                .with("KAFKA_SECURITY_PROTOCOL", "ssl")
                .with("KAFKA_SSL_CA_LOCATION", &venue.authority.root);
        }
        // For trying settings out.
        let given = std::env::vars().filter(|(name, _)| name.starts_with("WALPOST_"));
        let walpost = given.fold(walpost, |all, (name, value)| all.with_variable(&name, value));
        case.walpost.iter().fold(walpost, |all, (name, value)| all.with(name, value))
    }

    fn tuned(&self, contender: Contender) -> Value {
        let Arena { venue, case, port, .. } = self.arena;
        let mut tuned = json!({
            "database.port": port.to_string(),
            "slot.name": self.slot,
            "publication.name": "walpost",
            "publication.autocreate.mode": "disabled",
            "snapshot.mode": if case.load == Load::Table { "initial" } else { "no_data" },
            "table.include.list": "public.outbox_event",
            "transforms.outbox.route.by.field": "aggregate_type",
            "transforms.outbox.route.topic.replacement": format!("{}.${{routedByValue}}", self.slot),
            "transforms.outbox.table.field.event.key": "aggregate_id",
            "transforms.outbox.table.fields.additional.placement": "event_type:header,occurred_at:header",
            "max.batch.size": "16384",
            "max.queue.size": "65536",
            "poll.interval.ms": "5",
            "extended.headers.enabled": "false",
            "producer.override.acks": "all",
            "producer.override.enable.idempotence": "true",
            // Each partition takes a whole batch from the buffer.
            "producer.override.batch.size": if case.topics == 1 { "500000" } else { "32768" },
            "producer.override.linger.ms": if matches!(case.load, Load::Steady(_)) { "0" } else { "5" },
        });
        let mut more = case.debezium.clone();
        if contender == Contender::DebeziumExactlyOnce {
            more.push(("exactly.once.support", "required"));
        }
        if case.twist == Twist::Tls {
            more.extend([
                ("database.sslmode", "require"),
                ("producer.override.bootstrap.servers", &venue.tls_bootstrap),
                ("producer.override.security.protocol", "SSL"),
                ("producer.override.ssl.truststore.type", "PEM"),
                ("producer.override.ssl.truststore.location", &venue.authority.root),
            ]);
        }
        more.iter().for_each(|(name, value)| tuned[name] = json!(value));
        tuned
    }

    pub fn processes(&self) -> Vec<&Process> {
        self.relays
            .iter()
            .map(|relay| &**relay)
            .chain(self.connect.as_ref().map(|connect| &connect.process))
            .collect()
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        self.connect.iter().for_each(|connect| connect.assert_not_failed(&self.slot));
        self.relays
            .iter_mut()
            .for_each(|relay| assert!(relay.exit_code().is_none_or(|code| code == 0)));
    }

    /// Stops the relay. If it `verifies`, the first topic must hold all of its rows, in order.
    pub fn finish(mut self, verifies: bool) {
        let Stack { postgres, kafka, .. } = &self.arena.stack;
        for relay in &mut self.relays {
            relay.signal(libc::SIGTERM);
            assert!(relay.wait() <= 0);
        }
        self.connect.iter().for_each(|connect| connect.remove(&self.slot));
        if verifies {
            let case = &self.arena.case;
            // A converted value is not the payload, so only ids and keys are compared then.
            let payload = if case.walpost.iter().any(|(name, _)| *name == "VALUE_FORMAT") {
                "NULL"
            } else {
                "payload"
            };
            let table = if case.twist == Twist::Messages { "emitted" } else { "outbox_event" };
            let rows = format!(
                "(SELECT id, aggregate_id, {payload} AS payload, seq FROM {table} WHERE aggregate_type = 'order0') e"
            );
            crate::support::ledger::tally(postgres, &rows, kafka, &self.topics[0]).assert_sound();
        }
        postgres.wait_for_free_slot();
        postgres.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name <> 'template'");
        postgres.run("DELETE FROM walpost.relay");
        kafka.delete_topics(&self.topics);
    }
}
