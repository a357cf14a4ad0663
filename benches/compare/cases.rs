//! What is measured.

use crate::contenders::Contender::{self, *};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Load {
    /// Events that wait in the slot when the relay starts, so many to a transaction.
    Backlog(usize),
    /// Rows that are in the table before there is a slot.
    Table,
    /// Events per second.
    Steady(u32),
    /// Calls of the Rust API.
    Library,
}

/// Something unusual about the servers or the events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Twist {
    None,
    Tls,
    Distance,
    /// 99% of the log belongs to another table.
    BusyDatabase,
    Messages,
    /// This many of the events have no legal topic.
    Parked(usize),
    /// This many published rows are in the table, and half of the events have one key.
    History(usize),
}

#[derive(Clone)]
pub struct Case {
    pub name: &'static str,
    pub about: &'static str,
    pub load: Load,
    pub twist: Twist,
    pub events: usize,
    pub payload_bytes: usize,
    pub keys: usize,
    pub topics: usize,
    /// The first is the subject, and is compared with each of the others.
    pub contenders: &'static [Contender],
    /// Each relay's settings for the same records.
    pub walpost: Vec<(&'static str, &'static str)>,
    pub debezium: Vec<(&'static str, &'static str)>,
}

const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

pub fn all() -> Vec<Case> {
    let case = |name, about| Case {
        name,
        about,
        load: Load::Backlog(1),
        twist: Twist::None,
        events: 200_000,
        payload_bytes: 276,
        keys: 10_000,
        topics: 1,
        contenders: &[Walpost, Debezium],
        walpost: Vec::new(),
        debezium: Vec::new(),
    };
    let json = |name, about, schemas: bool, expand: bool| {
        let flag = |on| if on { "true" } else { "false" };
        Case {
            walpost: vec![
                ("VALUE_FORMAT", if schemas { "json,schema" } else { "json" }),
                ("EXPAND_JSON", flag(expand)),
            ],
            debezium: vec![
                ("value.converter", JSON_CONVERTER),
                ("value.converter.schemas.enable", flag(schemas)),
                ("transforms.outbox.table.expand.json.payload", flag(expand)),
            ],
            ..case(name, about)
        }
    };
    let headline = |name, about, load| Case {
        load,
        events: 500_000,
        contenders: &[Walpost, Debezium, Decoding],
        ..case(name, about)
    };
    let steady = |name, about, rate, contenders| Case {
        load: Load::Steady(rate),
        contenders,
        ..case(name, about)
    };
    let mut messages =
        Case { twist: Twist::Messages, ..json("messages", "Logical messages", false, false) };
    messages.walpost.push(("MESSAGE_PREFIX", "outbox"));
    messages.debezium.extend([
        ("transforms", "decode,outbox"),
        (
            "transforms.decode.type",
            "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent",
        ),
    ]);
    vec![
        // These come first, so that both JVMs are thoroughly warm for the headline figures.
        Case { payload_bytes: 100, ..case("100b", "Payloads of 100 B") },
        Case { payload_bytes: 10_000, events: 30_000, ..case("10kb", "Payloads of 10 kB") },
        Case { payload_bytes: 900_000, events: 400, ..case("900kb", "Payloads of 900 kB") },
        Case { keys: 1, ..case("one-key", "One key") },
        Case {
            keys: 1_000_000,
            events: 1_000_000,
            load: Load::Backlog(100),
            ..case("million-keys", "A million keys, 100 per transaction")
        },
        Case { topics: 500, ..case("topics", "500 topics") },
        Case { twist: Twist::Tls, ..case("tls", "TLS on both sides") },
        json("json", "JSON converter", false, false),
        json("json-schema", "JSON converter with schemas", true, false),
        json("expand", "Expanded JSON", false, true),
        json("expand-schema", "Expanded JSON with schemas", true, true),
        messages,
        Case {
            twist: Twist::BusyDatabase,
            events: 20_000,
            ..case("busy", "The outbox is 1% of the log")
        },
        Case { twist: Twist::Distance, ..case("distant", "Postgres 20 ms away") },
        Case {
            twist: Twist::Parked(10_000),
            contenders: &[Walpost],
            ..case("parked", "10,000 events get parked")
        },
        headline("single", "Drain, 1 event per transaction", Load::Backlog(1)),
        headline("batch", "Drain, 100 per transaction", Load::Backlog(100)),
        Case {
            contenders: &[Walpost, Debezium, Replay],
            ..headline("backfill", "Backfill of existing rows", Load::Table)
        },
        steady("latency", "1,000 events/s", 1_000, &[Walpost, Debezium]),
        steady("latency-10k", "10,000 events/s", 10_000, &[Walpost, Debezium]),
        Case {
            events: 10_000,
            contenders: &[Walpost, ColdDebezium],
            ..case("start", "From a stopped process")
        },
        Case { contenders: &[Marking, Walpost, Updating], ..case("mark", "Marking") },
        Case { contenders: &[Polling, Textbook], ..case("poll", "Polling") },
        Case {
            twist: Twist::History(2_000_000),
            contenders: &[Polling],
            ..case("poll-history", "Polling beside 2 million published rows")
        },
        Case {
            contenders: &[ExactlyOnce, Walpost, DebeziumExactlyOnce],
            ..headline("once", "Exactly-once, 1 per transaction", Load::Backlog(1))
        },
        Case {
            contenders: &[ExactlyOnce, Walpost],
            ..headline("once-batch", "Exactly-once, 100 per transaction", Load::Backlog(100))
        },
        steady(
            "once-latency",
            "Exactly-once at 1,000 events/s",
            1_000,
            &[ExactlyOnce, DebeziumExactlyOnce],
        ),
        Case { contenders: &[Shards, Walpost], events: 500_000, ..case("shards", "Two shards") },
        Case {
            contenders: &[Walpost],
            events: 5_000_000,
            load: Load::Backlog(100),
            ..case("tenfold", "Ten times the backlog, 100 per transaction")
        },
        Case {
            load: Load::Library,
            events: 20_000,
            contenders: &[Library, PlainSql],
            ..case("library", "The Rust API")
        },
    ]
}
