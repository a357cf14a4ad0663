//! Writes events in the transaction that causes them.
//!
//! ```no_run
//! use walpost::Uuid;
//! use walpost::outbox::{self, Event, Fact, Outbox};
//!
//! #[derive(serde::Serialize)]
//! struct OrderPlaced {
//!     event_id: Uuid,
//!     quantity: i32,
//! }
//!
//! impl Fact for OrderPlaced {
//!     const AGGREGATE_TYPE: &str = "order";
//!     const EVENT_TYPE: &str = "OrderPlaced";
//!     const SCHEMA_VERSION: u32 = 1;
//! }
//!
//! # async fn place(client: &mut tokio_postgres::Client, order: Uuid) -> Result<(), walpost::Error> {
//! let mut transaction = client.transaction().await?;
//! // ...insert the order...
//! let event_id = outbox::new_id();
//! let event = Event::new(event_id, order, &OrderPlaced { event_id, quantity: 2 })?;
//! Outbox::default().append(&mut transaction, &event).await?;
//! transaction.commit().await?;
//! # Ok(()) }
//! ```

use serde::Serialize;
use serde::ser::Error as _;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{Error, Transaction, quote_table};

/// A batch goes in statements of about this size, far below what Postgres takes in one value.
const STATEMENT_BYTES: usize = 4 << 20;

/// Something that has happened. It serializes to a JSON object, and never changes once written.
pub trait Fact: Serialize {
    /// By default the topic is `outbox.event.` and this.
    const AGGREGATE_TYPE: &str;
    /// The `event_type` header.
    const EVENT_TYPE: &str;
    /// Added to the payload as `schema_version`. Raise it when the fields change.
    const SCHEMA_VERSION: u32;
}

/// A UUIDv7. It is made before the insert, so the payload can carry it.
pub fn new_id() -> Uuid {
    Uuid::now_v7()
}

/// A fact that is ready to be appended.
#[derive(Clone, Serialize)]
pub struct Event {
    id: Uuid,
    aggregate_type: &'static str,
    aggregate_id: String,
    event_type: &'static str,
    payload: Box<RawValue>,
}

impl Event {
    /// `aggregate_id` is the record's key: a uuid, text or an integer, as the table's column is.
    pub fn new<F: Fact>(id: Uuid, aggregate_id: impl ToString, fact: &F) -> Result<Event, Error> {
        #[derive(Serialize)]
        struct Versioned<'a, F> {
            #[serde(flatten)]
            fact: &'a F,
            schema_version: u32,
        }
        let payload = Versioned { fact, schema_version: F::SCHEMA_VERSION };
        let payload = serde_json::value::to_raw_value(&payload).map_err(Error::Payload)?;
        if holds_nul(payload.get()) {
            let why = "it holds a NUL character, which Postgres cannot store";
            return Err(Error::Payload(serde_json::Error::custom(why)));
        }
        Ok(Event {
            id,
            aggregate_type: F::AGGREGATE_TYPE,
            aggregate_id: aggregate_id.to_string(),
            event_type: F::EVENT_TYPE,
            payload,
        })
    }

    /// The `id` header, on which consumers deduplicate.
    pub fn id(&self) -> Uuid {
        self.id
    }

    /// As JSON, with its `schema_version`.
    pub fn payload(&self) -> &str {
        self.payload.get()
    }
}

/// Leaves the payload out, so that it stays out of logs.
impl std::fmt::Debug for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut event = f.debug_struct("Event");
        event.field("id", &self.id).field("event_type", &self.event_type).finish_non_exhaustive()
    }
}

fn holds_nul(json: &str) -> bool {
    json.contains(r"\u0000") && json.replace(r"\\", "").contains(r"\u0000")
}

/// An outbox table. The default is `outbox_event`.
#[derive(Clone, Debug)]
pub struct Outbox {
    insert: String,
}

impl Default for Outbox {
    fn default() -> Outbox {
        Outbox::of("outbox_event")
    }
}

impl Outbox {
    /// `table` or `schema.table`, spelled as the catalog has it, without quotes.
    pub fn in_table(name: &str) -> Result<Outbox, Error> {
        Ok(Outbox::of(&quote_table(name)?))
    }

    fn of(table: &str) -> Outbox {
        const COLUMNS: &str = "id, aggregate_type, aggregate_id, event_type, payload";
        // The table's own row type gives each value its column's type.
        let insert = format!(
            "INSERT INTO {table} ({COLUMNS}, occurred_at) SELECT {COLUMNS}, clock_timestamp() \
             FROM json_populate_recordset(NULL::{table}, $1::json)"
        );
        Outbox { insert }
    }

    /// The event is published if the transaction commits, and only then.
    pub async fn append(
        &self,
        transaction: &mut impl Transaction,
        event: &Event,
    ) -> Result<(), Error> {
        self.append_all(transaction, std::slice::from_ref(event)).await
    }

    /// Appends events in their order, with one statement for every 4 MiB of them.
    pub async fn append_all(
        &self,
        transaction: &mut impl Transaction,
        events: &[Event],
    ) -> Result<(), Error> {
        let mut bytes = 0;
        let ends_statement = |event: &Event| {
            bytes = bytes % STATEMENT_BYTES + (event.payload().len() + 200).min(STATEMENT_BYTES);
            bytes >= STATEMENT_BYTES
        };
        for batch in events.split_inclusive(ends_statement) {
            let rows = serde_json::to_string(batch).map_err(Error::Payload)?;
            transaction.run(&self.insert, &[&rows]).await?;
        }
        Ok(())
    }
}
