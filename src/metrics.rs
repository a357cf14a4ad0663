//! Every metric, declared once, and what the health checks read.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

/// Further event types are counted as `other`.
const MAX_EVENT_TYPES: usize = 200;
const MAX_LABEL_BYTES: usize = 120;
/// The stream shows about once a second that it is current.
const CURRENT_FOR_MICROS: i64 = 5_000_000;
const LOOP_DEADLINE_MICROS: i64 = 60_000_000;
const SECONDS: [f64; 16] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0, 120.0, 600.0,
    3600.0,
];

const ROWS: [f64; 8] = [1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16384.0];

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type Labels<const N: usize> = [(&'static str, String); N];

/// Microseconds since 1970.
pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as i64)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Leader,
    Standby,
    Disconnected,
}

const ROLES: [(Role, &str); 3] =
    [(Role::Leader, "leader"), (Role::Standby, "standby"), (Role::Disconnected, "disconnected")];

pub struct Metrics {
    registry: Registry,
    events: Family<Labels<2>, Counter>,
    event_bytes: Family<Labels<2>, Counter>,
    event_types: std::sync::Mutex<HashMap<Vec<u8>, &'static Tally>>,
    ack_latency: Histogram,
    event_age: Histogram,
    oldest_age: Gauge<f64, AtomicU64>,
    pub slot_lag: Gauge,
    pub retained_wal: Gauge,
    pub safe_wal: Gauge,
    pub in_flight: Gauge,
    pub parked: Gauge,
    rows_leased: Counter,
    lease_batch: Histogram,
    pub postgres_reconnects: Counter,
    pub kafka_reconnects: Counter,
    role: Family<Labels<1>, Gauge>,
    /// When the oldest event that is known and unpublished was committed, or `i64::MAX`.
    pub oldest_known: AtomicI64,
    /// Everything that was committed before this time has been read.
    pub current_at: AtomicI64,
    /// When the relay's thread last ran.
    pub heartbeat: AtomicI64,
}

/// One event type's counters of events and bytes, by [`Fate`].
pub struct Tally {
    event_type: Vec<u8>,
    counters: [(Counter, Counter); 2],
}

impl Tally {
    pub fn is_for(&self, event_type: &[u8]) -> bool {
        self.event_type == event_type
    }

    pub fn count(&self, fate: Fate, bytes: usize) {
        let (events, event_bytes) = &self.counters[fate as usize];
        events.inc();
        event_bytes.inc_by(bytes as u64);
    }
}

#[derive(Clone, Copy)]
pub enum Fate {
    Published,
    Parked,
}

impl Metrics {
    fn new() -> Metrics {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("walpost");
        let r = &mut registry;
        let build: Family<Labels<1>, Gauge> =
            add(r, "build_info", "The version", Family::default());
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION").to_owned())]).set(1);
        let reconnects: Family<Labels<1>, Counter> =
            add(r, "reconnects", "Outages, and attempts to end them", Family::default());
        let reconnects =
            |server: &str| reconnects.get_or_create(&[("server", server.to_owned())]).clone();
        let metrics = Metrics {
            events: add(r, "events", "Events published or parked", Family::default()),
            event_bytes: add(r, "event_bytes", "Their keys, values and headers", Family::default()),
            event_types: std::sync::Mutex::default(),
            ack_latency: add(
                r,
                "ack_latency_seconds",
                "From reading an event to its acknowledgement",
                Histogram::new(SECONDS),
            ),
            event_age: add(
                r,
                "event_age_seconds",
                "From occurred_at to the acknowledgement",
                Histogram::new(SECONDS),
            ),
            oldest_age: add(
                r,
                "oldest_unpublished_age_seconds",
                "0 when nothing waits",
                Gauge::default(),
            ),
            slot_lag: add(
                r,
                "slot_lag_bytes",
                "Log after the confirmed position",
                Gauge::default(),
            ),
            retained_wal: add(
                r,
                "slot_retained_wal_bytes",
                "Log that the slot keeps",
                Gauge::default(),
            ),
            safe_wal: add(
                r,
                "slot_safe_wal_bytes",
                "Log left before the slot is invalidated, or -1 with no cap",
                Gauge::default(),
            ),
            in_flight: add(r, "in_flight_events", "Events that wait for Kafka", Gauge::default()),
            parked: add(r, "parked_events", "Events that are parked", Gauge::default()),
            rows_leased: add(
                r,
                "rows_leased",
                "Rows that this worker has leased",
                Counter::default(),
            ),
            lease_batch: add(
                r,
                "lease_batch_size",
                "Rows in each claim that found any",
                Histogram::new(ROWS),
            ),
            postgres_reconnects: reconnects("postgres"),
            kafka_reconnects: reconnects("kafka"),
            role: add(r, "role", "1 for this instance's role", Family::default()),
            oldest_known: i64::MAX.into(),
            current_at: now().into(),
            heartbeat: now().into(),
            registry,
        };
        metrics.safe_wal.set(-1);
        metrics.set_role(Role::Disconnected);
        metrics
    }

    pub fn set_role(&self, role: Role) {
        for (each, name) in ROLES {
            self.role.get_or_create(&[("role", name.to_owned())]).set((each == role).into());
        }
        if role == Role::Standby {
            // The leader answers for the events.
            self.oldest_known.store(i64::MAX, Relaxed);
            self.current_at.store(now(), Relaxed);
            self.in_flight.set(0);
            self.parked.set(0);
        }
    }

    /// The counters of one event type. They last as long as the process, and their number is bounded.
    pub fn tally_of(&self, event_type: &[u8]) -> &'static Tally {
        let mut known = self.event_types.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let name = &event_type[..event_type.len().min(MAX_LABEL_BYTES)];
        if let Some(tally) = known.get(name) {
            return tally;
        }
        let name = if known.len() >= MAX_EVENT_TYPES { b"other" } else { name };
        known.entry(name.to_vec()).or_insert_with(|| Box::leak(Box::new(self.tally(name))))
    }

    fn tally(&self, event_type: &[u8]) -> Tally {
        let is_unsafe = |c: char| c == '"' || c == '\\' || !crate::text::is_printable(c);
        let label = String::from_utf8_lossy(event_type).replace(is_unsafe, "_");
        let counters = ["published", "parked"].map(|result| {
            let labels = [("event_type", label.clone()), ("result", result.to_owned())];
            let events = self.events.get_or_create(&labels).clone();
            (events, self.event_bytes.get_or_create(&labels).clone())
        });
        Tally { event_type: event_type.to_vec(), counters }
    }

    /// All three are in microseconds since 1970.
    pub fn time_acknowledgement(&self, occurred_at: Option<i64>, read_at: i64, now: i64) {
        self.ack_latency.observe(seconds(read_at, now));
        if let Some(occurred_at) = occurred_at {
            self.event_age.observe(seconds(occurred_at, now));
        }
    }

    pub fn count_claim(&self, rows: usize, leaves_backlog: bool) {
        if rows > 0 {
            self.rows_leased.inc_by(rows as u64);
            self.lease_batch.observe(rows as f64);
        }
        if !leaves_backlog {
            self.current_at.store(now(), Relaxed);
        }
    }

    /// False only if the relay's thread is stuck, which no outage causes.
    pub fn is_alive(&self) -> bool {
        now() - self.heartbeat.load(Relaxed) < LOOP_DEADLINE_MICROS
    }

    pub fn is_ready(&self) -> bool {
        self.is_alive()
            && self.role.get_or_create(&[("role", "disconnected".to_owned())]).get() == 0
    }

    /// The age is worked out here, so that it rises whatever the relay is doing. A stream that has
    /// not shown lately that it is current may hide an event of any time since.
    pub fn render(&self) -> String {
        let (now, current_at) = (now(), self.current_at.load(Relaxed));
        let hidden = if now - current_at > CURRENT_FOR_MICROS { current_at } else { now };
        self.oldest_age.set(seconds(self.oldest_known.load(Relaxed).min(hidden), now));
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}

fn seconds(from: i64, to: i64) -> f64 {
    to.saturating_sub(from).max(0) as f64 / 1e6
}
