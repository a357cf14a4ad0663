//! Applies each event once, however often Kafka delivers it.
//!
//! One insert into `processed_message` decides, in the same transaction as the handler's work. Commit
//! the Kafka offset only afterwards: a crash in between then gives a duplicate, which is skipped.
//!
//! ```no_run
//! use walpost::inbox::Inbox;
//!
//! # async fn consume(client: &mut tokio_postgres::Client, id: walpost::Uuid) -> Result<(), walpost::Error> {
//! if let Some(transaction) = Inbox::new("inventory").begin(client, id).await? {
//!     transaction.execute("UPDATE stock SET quantity = quantity - 1", &[]).await?;
//!     transaction.commit().await?;
//! }
//! // ...now commit the offset...
//! # Ok(()) }
//! ```

use std::time::Duration;

use uuid::Uuid;

use super::{Connection, Error, Transaction, quote_table};

/// One consumer's markers, in the table that `sql/inbox.sql` creates.
#[derive(Clone, Debug)]
pub struct Inbox {
    consumer: String,
    table: String,
}

impl Inbox {
    /// Every instance of one consumer gives the same name, of at most 100 characters.
    pub fn new(consumer: impl Into<String>) -> Inbox {
        Inbox { consumer: consumer.into(), table: "processed_message".to_owned() }
    }

    /// `table` or `schema.table`, spelled as the catalog has it, without quotes.
    pub fn in_table(self, name: &str) -> Result<Inbox, Error> {
        Ok(Inbox { table: quote_table(name)?, ..self })
    }

    /// The transaction in which to handle the event, or `None` if it was handled before.
    pub async fn begin<C: Connection>(
        &self,
        connection: C,
        event_id: Uuid,
    ) -> Result<Option<Handling<C::Transaction>>, Error> {
        let mut transaction = connection.start().await?;
        match self.claim(&mut transaction, event_id).await? {
            true => Ok(Some(Handling(transaction))),
            false => transaction.finish().await.map(|()| None),
        }
    }

    /// For a transaction of your own: whether it is the one to handle the event.
    ///
    /// If another transaction is handling the event, this waits for its outcome.
    #[must_use = "the event must be skipped unless this is true"]
    pub async fn claim(
        &self,
        transaction: &mut impl Transaction,
        event_id: Uuid,
    ) -> Result<bool, Error> {
        let insert = format!(
            "INSERT INTO {} (consumer_name, event_id) VALUES ($1, $2::uuid) ON CONFLICT DO NOTHING",
            self.table
        );
        Ok(transaction.run(&insert, &[&self.consumer, &event_id.to_string()]).await? == 1)
    }

    /// Removes up to `limit` of this consumer's markers that are older than `age`, and returns how
    /// many. An event that comes again after that is applied again, so choose an age beyond the
    /// topic's retention and any replay.
    pub async fn purge(
        &self,
        connection: impl Connection,
        age: Duration,
        limit: u32,
    ) -> Result<u64, Error> {
        let delete = format!(
            "DELETE FROM {table} WHERE consumer_name = $1 AND event_id = ANY (ARRAY(
                SELECT event_id FROM {table}
                WHERE consumer_name = $1 AND processed_at < now() - $2::float8 * interval '1 s'
                LIMIT {limit} FOR UPDATE SKIP LOCKED))",
            table = self.table
        );
        // Postgres's times begin 6,000 years ago.
        let seconds = age.as_secs_f64().min(1e11).to_string();
        let mut transaction = connection.start().await?;
        let removed = transaction.run(&delete, &[&self.consumer, &seconds]).await?;
        transaction.finish().await.map(|()| removed)
    }
}

/// The driver's transaction, which holds an event's marker. Dropping it, as an early return does,
/// rolls back the handler's work and the marker together.
#[must_use = "nothing is applied until `commit`"]
pub struct Handling<T>(T);

impl<T: Transaction> Handling<T> {
    /// Fails if any statement of the transaction has failed, even one whose error was ignored.
    pub async fn commit(self) -> Result<(), Error> {
        self.0.finish().await
    }
}

impl<T> std::ops::Deref for Handling<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> std::ops::DerefMut for Handling<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// The `schema_version` of a payload, by which a consumer picks the type to read it as.
pub fn schema_version(payload: &[u8]) -> Result<u32, Error> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        schema_version: u32,
    }
    let versioned: Versioned = serde_json::from_slice(payload).map_err(Error::Payload)?;
    Ok(versioned.schema_version)
}
