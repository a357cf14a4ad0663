//! Every setting, declared once: the parser takes its names and defaults from here.

pub struct Setting {
    pub name: &'static str,
    /// Empty if there is none.
    pub default: &'static str,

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
    KAFKA_SSL_TRUSTSTORE_LOCATION = "", "A PKCS #12 file of trusted authorities, as Java uses.";
    KAFKA_SSL_TRUSTSTORE_PASSWORD = "", "Its password.";
    DEBEZIUM_CONFIG = "", "A Debezium configuration, which `WALPOST_*` variables override.";
    TABLE = "outbox_event",
        "One or more tables, comma-separated, as SQL would name them, or patterns. `-` for none.";
    MESSAGE_PREFIX = "", "Logical messages with these prefixes, or patterns, are events.";
    BACKFILL = "true", "Whether a first start publishes the rows that are already there.";
    SOURCE = "wal", "`wal` reads the log. `poll` leases rows, and needs no slot.";
    SLOT = "walpost", "The replication slot. It also names the relay's state, so workers share it.";
    PUBLICATION = "walpost", "The publication.";
    SHARD = "", "This relay's share of the keys, such as `0/4` to `3/4`. It is added to those two names.";
    DELIVERY = "at-least-once", "Or `exactly-once`, which publishes in Kafka transactions.";
    MAX_TRANSACTION = "16MiB",
        "With exactly-once, a larger Postgres transaction becomes visible in parts. Each event counts \
         1 KiB extra.";
    POSITION_TOPIC = "walpost.positions", "The compacted topic for exactly-once positions.";
    TRANSACTION_PREFIX = "walpost", "How transactional ids begin.";
    AFTER_PUBLISH = "", "`keep`, `mark` or `delete` a published row. `keep` unless polling, then `mark`.";
    RETENTION = "", "Purges marked rows that were published longer ago than this, such as `7d`.";
    ARCHIVE_TABLE = "", "Rows that are deleted or purged move to this table.";
    LEASE = "30s", "How long a polling worker has to publish the rows that it claims.";
    POLL_BATCH = "5000", "The most new rows in one claim.";
    POLL_INTERVAL = "100ms", "The longest wait between claims.";
    TOPIC = "outbox.event.{aggregate_type}", "The topic: a template over any columns.";
    TOPIC_REGEX = "", "If it matches all of that text, `WALPOST_TOPIC_REPLACEMENT` replaces it.";
    TOPIC_REPLACEMENT = "", "May use the groups, as `${name}` or `$1`.";
    TOPIC_PARTITIONS = "",
        "Makes walpost create missing topics, with this many partitions (-1: the broker's default).";
    TOPIC_REPLICATION = "",
        "Makes walpost create missing topics, with this many replicas (-1: the broker's default).";
    TOPIC_RULES = "", "Makes walpost create missing topics, with settings that depend on their names.";
    TOPIC_GRACE = "10s",
        "How long a reachable cluster may call a topic missing or denied before its events count \
         as bad.";
    COLUMN_ID = "id", "The event's id.";
    COLUMN_KEY = "aggregate_id", "The record's key.";
    COLUMN_PAYLOAD = "payload", "The record's value.";
    COLUMN_EVENT_TYPE = "event_type", "The `event_type` header.";
    COLUMN_OCCURRED_AT = "occurred_at", "The `occurred_at` header.";
    COLUMN_HEADERS = "headers", "A JSON object of further headers.";
    COLUMN_TRACE = "", "A W3C trace context, carried into the headers.";
    COLUMN_PARTITION = "", "An integer that picks the partition. NULL leaves it to the key.";
    COLUMN_TIMESTAMP = "", "The record's timestamp: a time, a date, or milliseconds since 1970.";
    COLUMN_SCHEMA_VERSION = "", "The version of the envelope's schema.";
    COLUMN_SEQUENCE = "seq", "Orders rows that are read from the table.";
    COLUMN_STATUS = "status", "`NEW`, `LEASED` or `PUBLISHED`. A backfill leaves out the last.";
    COLUMN_PUBLISHED_AT = "published_at",
        "When the row was marked. Without a status column, it is the mark.";
    COLUMN_LEASE_OWNER = "lease_owner", "The worker that has leased the row.";
    COLUMN_LEASE_UNTIL = "lease_until", "When that lease ends.";
    STANDARD_HEADERS = "id,event_type,occurred_at", "Which of these a record gets. `id` is a must.";
    HEADERS = "", "Further headers, as a list of `column` or `column:name`.";
    ENVELOPE = "", "Wraps the payload in a JSON object with these fields, listed likewise.";
    MISSING_COLUMNS = "error", "`ignore` skips absent columns in those two lists.";
    KEY_FORMAT = "raw", "How the key is written.";
    VALUE_FORMAT = "raw", "How the value is written.";
    HEADER_FORMAT = "raw", "How `id` and the headers of `WALPOST_HEADERS` are written.";
    DECIMALS = "precise", "`precise`, `string` or `double`.";
    BYTEA = "bytes", "`bytes`, `hex`, `base64` or `base64-url-safe`.";
    TIMES = "adaptive", "`adaptive`, `adaptive_time_microseconds` or `connect`.";
    SCHEMA_NAME = "{@schema}.{@table}.Value", "The name of the envelope's schema: a template.";
    EXPAND_JSON = "false", "Whether a payload that is a JSON object or array is written as one.";
    JSON_NULLS = "keep", "`drop` leaves null fields out of an expanded payload.";
    JSON_EMPTY_ARRAYS = "keep", "`drop` leaves fields that are empty arrays out of it.";
    MESSAGE_NULLS = "keep", "`drop` leaves null fields out of objects inside a logical message.";
    TOMBSTONES = "false", "Whether a NULL or blank payload gives a null value in every format.";
    CLOUDEVENTS_SOURCE = "", "Adds CloudEvents headers, with this template as their `source`.";
    ON_BAD_EVENT = "park",
        "`park` sets an event that cannot be published aside; `halt` exits 3 before it.";
    PARK_MAX_EVENTS = "100000", "With this many events parked, walpost holds the slot.";
    PARK_MAX_BYTES = "1GiB", "With this much parked, walpost holds the slot.";
    MAX_IN_FLIGHT = "",
        "How much may wait for Kafka's answer, counting 1 KiB extra for each event. Unset, it is 32 KiB \
         for each topic, from 4 to 16 MiB.";
    DRAIN_TIMEOUT = "25s", "How long a stop may take. Past it walpost exits 1, with nothing lost.";
    HTTP_ADDR = "127.0.0.1:9464", "Serves `/metrics`, `/healthz` and `/readyz`. `off` for none.";
    LOG_FORMAT = "text", "`text` or `json`.";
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
