//! A connection for work on the outbox's rows. Each call is one transaction in one message, and
//! leaves nothing in the session, so it passes any pooler.

use super::connect::{self, within};
use super::login::Purpose;
use super::settings::Settings;
use super::wire::Wire;
use crate::error::{Error, Kind, Result};
use crate::protocol::frame::{self, Frame};
use crate::row::Row;

pub const LOCKED: &str = "55P03";

/// - A queue's statistics are always stale, so the planner gets no choice.
/// - In a deadlock with the application, walpost gives way before Postgres picks a victim.
/// - A lease or mark that a crash undoes gives a duplicate. The witness write flushes marks.
const TUNING: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; \
    SET LOCAL enable_sort = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; \
    SET LOCAL lock_timeout = '200ms'; SET LOCAL synchronous_commit = off;";

pub struct Link {
    wire: Wire,
    begin: String,
    deadline: std::time::Duration,
    /// The rows of [`Link::start`] have not ended.
    is_reading: bool,
}

impl Link {
    pub async fn connect(settings: &Settings) -> Result<Link> {
        let (wire, _) = connect::connect(settings, Purpose::Reading).await?;
        let begin = format!(
            "{} {TUNING} SET LOCAL tcp_user_timeout = {};",
            connect::begin(settings, "READ COMMITTED"),
            (settings.timeout * 6).as_millis(),
        );
        Ok(Link { wire, begin, deadline: settings.silence_deadline(), is_reading: false })
    }

    /// `statements` end in a semicolon.
    pub async fn run(&mut self, statements: &str) -> Result<Vec<Row>> {
        let transaction = format!("{} {statements} COMMIT", self.begin);
        within(self.deadline, async {
            let outcome = self.wire.query(&transaction).await;
            if outcome.as_ref().is_err_and(|error| error.is(LOCKED)) {
                self.wire.query("ROLLBACK").await?;
            }
            outcome.map_err(after_migration)
        })
        .await
    }

    /// Starts a query whose rows are taken one by one, at the caller's pace.
    pub async fn start(&mut self, query: &str) -> Result<()> {
        self.is_reading = true;
        self.wire
            .start_query(&format!("{} SET LOCAL lock_timeout = 0; {query}; COMMIT", self.begin))
            .await
    }

    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    /// Waits until [`Link::next`] may have something. Cancel-safe.
    pub async fn receive(&mut self) -> Result<()> {
        self.wire.receive().await
    }

    pub fn next(&mut self) -> Result<Option<Row>> {
        while let Some(Frame { tag, body }) = self.wire.buffered().map_err(after_migration)? {
            match tag {
                frame::DATA_ROW => return Ok(Some(frame::parse_data_row(&body)?)),
                frame::READY => self.is_reading = false,
                _ => {}
            }
        }
        Ok(None)
    }

    /// Does nothing behind a pooler, which would hand the notifications to its other clients.
    pub async fn listen(&mut self, channel: &str) -> Result<()> {
        within(self.deadline, async {
            // A pooler makes up the process id that it gives at login.
            if self.wire.query_text("SELECT pg_backend_pid()", 0).await?
                == self.wire.pid.to_string()
            {
                self.wire.query(&format!("LISTEN {channel}")).await?;
            }
            Ok(())
        })
        .await
    }

    /// Whether a notification has come since this was last asked.
    pub fn take_notification(&mut self) -> bool {
        std::mem::take(&mut self.wire.is_notified)
    }
}

/// A table or a column has gone. The next session reads the catalog afresh.
fn after_migration(error: Error) -> Error {
    if error.is("42P01") || error.is("42703") { error.with_kind(Kind::Outage) } else { error }
}

/// One value of a row, parsed.
pub fn value<T: std::str::FromStr>(row: Option<&Row>, column: usize) -> Result<T> {
    let text = row.and_then(|row| str::from_utf8(row.get(column)?).ok());
    text.and_then(|text| text.parse().ok())
        .ok_or_else(|| Error::other("Postgres returned no value"))
}
