//! What is measured.

#[derive(Clone, Copy)]
pub enum Load {
    /// Events that wait in the slot when the relay starts.
    Backlog {
        events: usize,
        per_transaction: usize,
    },
    Steady {
        per_second: u32,
    },
}

#[derive(Clone)]
pub struct Case {
    pub name: &'static str,
    pub about: &'static str,
    pub load: Load,
    pub payload_bytes: usize,
    pub keys: usize,
    /// Each relay's settings for the same records.
    pub walpost: Vec<(&'static str, &'static str)>,
    pub debezium: Vec<(&'static str, &'static str)>,
}

pub fn all() -> Vec<Case> {
    let case = |name, about, load| Case {
        name,
        about,
        load,
        payload_bytes: 276,
        keys: 10_000,
        walpost: Vec::new(),
        debezium: Vec::new(),
    };
    let backlog = |per_transaction| Load::Backlog { events: 500_000, per_transaction };
    let json = |name, about, schemas: bool, expand: bool| {
        let flag = |on| if on { "true" } else { "false" };
        Case {
            walpost: vec![
                ("VALUE_FORMAT", if schemas { "json,schema" } else { "json" }),
                ("EXPAND_JSON", flag(expand)),
            ],
            debezium: vec![
                ("value.converter", "org.apache.kafka.connect.json.JsonConverter"),
                ("value.converter.schemas.enable", flag(schemas)),
                ("transforms.outbox.table.expand.json.payload", flag(expand)),
            ],
            ..case(name, about, Load::Backlog { events: 300_000, per_transaction: 1 })
        }
    };
    vec![
        case("single", "drain, 1 event per transaction", backlog(1)),
        case("batch", "drain, 100 events per transaction", backlog(100)),
        case("latency", "1,000 events/s", Load::Steady { per_second: 1_000 }),
        json("json", "drain, JSON converter", false, false),
        json("json-schema", "drain, JSON converter with schemas", true, false),
        json("expand", "drain, expanded JSON", false, true),
        json("expand-schema", "drain, expanded JSON with schemas", true, true),
    ]
}
