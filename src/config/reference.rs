//! Every setting, declared once: the parser takes its names and defaults from here.

pub struct Setting {
    pub name: &'static str,
    /// Empty if there is none.
    pub default: &'static str,
    #[cfg_attr(not(test), expect(dead_code))]
    pub meaning: &'static str,
}

macro_rules! settings {
    ($($constant:ident = $default:literal, $meaning:literal;)*) => {
        $(pub const $constant: &Setting = &Setting {
            name: concat!("WALPOST_", stringify!($constant)),
            default: $default,
            meaning: $meaning,
        };)*
        pub const ALL: &[&Setting] = &[$($constant),*];
    };
}

settings! {
    DATABASE_URL = "",
        "The database, as a URL or `key=value` pairs with libpq's meanings. Falls back on \
         `DATABASE_URL`, then on libpq's `PG*` variables.";
    DATABASE_URL_FILE = "", "A file that holds the URL.";
    DATABASE_PASSWORD = "", "Overrides the URL's password.";
    DATABASE_PASSWORD_FILE = "", "A file that holds the password.";
    DATABASE_PASSWORD_COMMAND = "",
        "A shell command that prints the password, such as a cloud IAM token.";
    DATABASE_TIMEOUT = "20s",
        "How long Postgres bears with a silent walpost before it frees the slot. walpost bears \
         with a silent Postgres 1.5 times as long, and with a stalled backfill 3 times.";
    KAFKA_BOOTSTRAP_SERVERS = "",
        "The brokers. Any `WALPOST_KAFKA_A_B` sets the librdkafka property `a.b`, and \
         `WALPOST_KAFKA_A_B_FILE` reads it from a file.";
    KAFKA_OAUTH_TOKEN_FILE = "", "A file that holds the token for SASL OAUTHBEARER.";
    KAFKA_OAUTH_TOKEN_COMMAND = "", "A shell command that prints that token.";
    TABLE = "outbox_event", "One or more tables, comma-separated, as SQL would name them.";
    SLOT = "walpost", "The replication slot.";
    PUBLICATION = "walpost", "The publication.";
    TOPIC = "outbox.event.{aggregate_type}", "The topic: a template over any columns.";
    TOPIC_PARTITIONS = "",
        "Makes walpost create missing topics, with this many partitions (-1: the broker's default).";
    TOPIC_REPLICATION = "",
        "Makes walpost create missing topics, with this many replicas (-1: the broker's default).";
    TOPIC_GRACE = "10s",
        "How long a reachable cluster may call a topic missing or denied before its events count \
         as bad.";
    COLUMN_ID = "id", "The event's id.";
    COLUMN_KEY = "aggregate_id", "The record's key.";
    COLUMN_PAYLOAD = "payload", "The record's value.";
    COLUMN_EVENT_TYPE = "event_type", "The `event_type` header.";
    COLUMN_OCCURRED_AT = "occurred_at", "The `occurred_at` header.";
    COLUMN_HEADERS = "headers", "A JSON object of further headers.";
    COLUMN_SEQUENCE = "seq", "Orders rows that are read from the table.";
    COLUMN_STATUS = "status", "Rows where it is `PUBLISHED` are left out of a backfill.";
    COLUMN_PUBLISHED_AT = "published_at",
        "Without a status column, rows where it is set are left out of a backfill.";
    ON_BAD_EVENT = "park",
        "`park` sets an event that cannot be published aside; `halt` exits 3 before it.";
    PARK_MAX_EVENTS = "100000", "With this many events parked, walpost holds the slot.";
    PARK_MAX_BYTES = "1GiB", "With this much parked, walpost holds the slot.";
    MAX_IN_FLIGHT = "4MiB",
        "How much may wait for Kafka's answer, counting 512 bytes extra for each event.";
    DRAIN_TIMEOUT = "25s", "How long a stop may take. Past it walpost exits 1, with nothing lost.";
    LOG_LEVEL = "info", "`error`, `warn`, `info` or `debug`.";
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_the_same_table() {
        let row = |setting: &&super::Setting| {
            let default = match setting.default {
                "" => String::new(),
                default => format!("`{default}` "),
            };
            format!("| `{}` | {default}| {} |\n", setting.name, setting.meaning)
        };
        let table: String = super::ALL.iter().map(row).collect();
        let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
        let manual = std::fs::read_to_string(manual).unwrap();
        assert!(manual.contains(&format!("---|\n{table}\n")), "docs/settings.md needs:\n{table}");
    }
}
