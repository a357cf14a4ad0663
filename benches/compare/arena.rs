//! The servers, and one case's database with its events.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::cases::{Case, Load, Twist};
use crate::support::certificates::Authority;
use crate::support::debezium::Connect;
use crate::support::kafka::{Kafka, Options, SERVER_JVM};
use crate::support::postgres::Postgres;
use crate::support::process::free_port;
use crate::support::proxy::Proxy;
use crate::support::stack::{COLUMNS, Stack, key};

/// What all cases share. Connect starts when it is first needed, and stays warm.
pub struct Venue {
    pub kafka: Arc<Kafka>,
    pub authority: Authority,
    pub tls_bootstrap: String,
    connect: [OnceCell<Rc<Connect>>; 2],
}

impl Venue {
    pub fn new() -> Venue {
        let (authority, port) = (Authority::new(), free_port());
        let settings = format!(
            "ssl.keystore.type=PEM\nssl.keystore.location={}",
            authority.issue("127.0.0.1").both
        );
        let options = Options {
            jvm: SERVER_JVM,
            listeners: &[("SECURE", "SSL", port, port)],
            settings: &settings,
            ..Options::default()
        };
        Venue {
            kafka: Arc::new(Kafka::start_with(&options)),
            tls_bootstrap: format!("127.0.0.1:{port}"),
            authority,
            connect: Default::default(),
        }
    }

    pub fn connect(&self, exactly_once: bool) -> Rc<Connect> {
        let start = if exactly_once { Connect::start_exactly_once } else { Connect::start };
        self.connect[usize::from(exactly_once)].get_or_init(|| Rc::new(start(&self.kafka))).clone()
    }
}

/// Each heat reads its own copy of the slot `template`, or a new slot.
pub struct Arena<'a> {
    pub venue: &'a Venue,
    pub case: Case,
    pub stack: Stack,
    /// Where the relays find Postgres.
    pub port: u16,
    _proxy: Option<Proxy>,
    pub heats: Cell<u32>,
    /// No heat has changed the rows.
    pub is_loaded: Cell<bool>,
}

impl<'a> Arena<'a> {
    pub fn new(venue: &'a Venue, case: &Case) -> Arena<'a> {
        let mut settings = "shared_buffers = 512MB\nmax_wal_size = 16GB\n".to_owned();
        if case.twist == Twist::Tls {
            let identity = venue.authority.issue("postgres");
            settings += &format!(
                "ssl = on\nssl_cert_file = '{}'\nssl_key_file = '{}'",
                identity.certificate, identity.key
            );
        }
        let stack = Stack::bare(Postgres::start_with(&settings), venue.kafka.clone());
        stack.walpost.succeeds(&["init"]);
        let proxy = (case.twist == Twist::Distance)
            .then(|| Proxy::delayed(stack.postgres.port, Duration::from_millis(10)));
        let port = proxy.as_ref().map_or(stack.postgres.port, |proxy| proxy.port);
        let arena = Arena {
            venue,
            case: case.clone(),
            stack,
            port,
            _proxy: proxy,
            heats: Cell::new(0),
            is_loaded: Cell::new(false),
        };
        if let Twist::History(rows) = case.twist {
            let columns = COLUMNS.replace(')', ", status)");
            let insert = format!(
                "INSERT INTO outbox_event {columns} SELECT 'old', {}, 'Old', '{{}}', 'PUBLISHED' FROM generate_series(1, {rows}) n",
                key("n % 10000")
            );
            arena.stack.postgres.run(&insert);
        }
        arena
    }

    /// The columns of an event for each `n` in `numbers`, an SQL source. Payloads do not compress well.
    pub fn select_sql(&self, numbers: &str) -> String {
        let Case { keys, topics, events, twist, .. } = self.case;
        let filler = self.case.payload_bytes.saturating_sub(76);
        let kind = match twist {
            Twist::Parked(count) => {
                format!("CASE WHEN n % {} = 0 THEN 'no topic' ELSE 'order0' END", events / count)
            }
            _ => format!("'order' || n % {topics}"),
        };
        let key = key(if matches!(twist, Twist::History(_)) {
            format!("n % 2 * n % {keys}")
        } else {
            format!("n % {keys}")
        });
        format!(
            "SELECT {kind} AS aggregate_type, {key} AS aggregate_id, 'OrderPlaced' AS event_type, \
             jsonb_build_object('order', 1000000 + n, 'currency', 'EUR', 'lines', '[1, 2, 3]'::jsonb, 'note', \
                 (SELECT left(string_agg(md5((n + i)::text), ''), {filler}) FROM generate_series(0, {filler} / 32) i)) AS payload \
             FROM {numbers}"
        )
    }

    pub fn load(&self) {
        if self.is_loaded.replace(true) {
            return;
        }
        let postgres = &self.stack.postgres;
        postgres.run(match self.case.twist {
            Twist::History(_) => "DELETE FROM outbox_event WHERE aggregate_type <> 'old'",
            _ => "TRUNCATE outbox_event",
        });
        postgres.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
        postgres.run("CREATE TABLE IF NOT EXISTS other (filler text); CREATE TABLE IF NOT EXISTS emitted (LIKE outbox_event INCLUDING ALL)");
        let per_transaction = if let Load::Backlog(count) = self.case.load { count } else { 1_000 };
        let select =
            self.select_sql(&format!("generate_series(low, low + {per_transaction} - 1) n"));
        let mut write = format!("INSERT INTO outbox_event {COLUMNS} {select}");
        if self.case.twist == Twist::BusyDatabase {
            write +=
                "; COMMIT; INSERT INTO other SELECT repeat('x', 1000) FROM generate_series(1, 72)";
        } else if self.case.twist == Twist::Messages {
            let all = self.select_sql(&format!("generate_series(1, {}) n", self.case.events));
            postgres.run(&format!("INSERT INTO emitted {COLUMNS} {all}"));
            write = "PERFORM pg_logical_emit_message(true, 'outbox', row_to_json(e)::text) FROM (
                SELECT id, aggregate_type, aggregate_id, event_type, payload, occurred_at
                FROM emitted WHERE status = 'NEW' AND seq = low) e"
                .to_owned();
        }
        postgres.run("SELECT pg_create_logical_replication_slot('template', 'pgoutput')");
        postgres.run(&format!("DO $$ BEGIN FOR low IN 1..{} BY {per_transaction} LOOP {write}; COMMIT; END LOOP; END $$", self.case.events));
        postgres.run("VACUUM ANALYZE");
        postgres.run("CHECKPOINT");
    }

    /// Those that can be published.
    pub fn good_events(&self) -> usize {
        self.case.events - if let Twist::Parked(count) = self.case.twist { count } else { 0 }
    }
}
