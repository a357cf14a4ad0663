//! A slot being streamed.

use std::time::{Duration, SystemTime};

use postgres_protocol::escape::escape_identifier;
use postgres_protocol::message::frontend;
use tokio::time::Instant;

use super::catalog::Names;
use super::connect::within;
use super::pacing::Pacer;
use super::slot::Walsender;
use super::wire::Wire;
use crate::backoff::Throttle;
use crate::error::{Error, Kind, Result};
use crate::lsn::Lsn;
use crate::protocol::frame::{self, Frame, Notice};
use crate::protocol::{pgoutput, replication};
use crate::row::Relation;

const STATUS_INTERVAL: Duration = Duration::from_secs(1);

pub enum Item {
    Relation {
        oid: u32,
        relation: Relation,
    },
    Insert {
        oid: u32,
        tuple: pgoutput::Tuple,
    },
    Logical(pgoutput::LogicalMessage),
    /// Everything before this position has been handed over, and no transaction is open.
    Position(Lsn),
}

pub struct Stream {
    wire: Wire,
    pacer: Pacer,
    /// The one that is being received.
    transaction: Option<pgoutput::Transaction>,
    status: replication::Status,
    status_due: Instant,
    status_interval: Duration,
    /// When the present wait for input began. Time spent not listening does not count.
    waiting_since: Option<Instant>,
    deadline: Duration,
    warnings: Throttle,
}

impl Stream {
    /// Fails with SQLSTATE 55006 while another client holds the slot.
    pub async fn request(walsender: &mut Walsender, names: &Names) -> Result<()> {
        // 0/0 lets the slot decide: a later position would skip events without a word.
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL 0/0 (proto_version '1', publication_names '{}', \
             messages '{}')",
            escape_identifier(&names.slot),
            escape_identifier(&names.publication).replace('\'', "''"),
            names.reads_messages,
        );
        within(walsender.settings.silence_deadline(), async {
            walsender.wire.start_query(&command).await?;
            walsender.wire.answer(frame::COPY_BOTH).await.map(drop)
        })
        .await
    }

    /// For a walsender whose [`Stream::request`] succeeded.
    pub fn new(walsender: Walsender) -> Stream {
        Stream {
            pacer: Pacer::new(walsender.wire.socket()),
            wire: walsender.wire,
            transaction: None,
            status: replication::Status::default(),
            status_due: Instant::now(),
            status_interval: STATUS_INTERVAL.min(walsender.settings.timeout / 4),
            waiting_since: None,
            deadline: walsender.settings.silence_deadline(),
            warnings: Throttle::default(),
        }
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub fn transaction(&self) -> Option<pgoutput::Transaction> {
        self.transaction
    }

    /// The last event came from a backlog.
    pub fn is_behind(&self) -> bool {
        self.pacer.is_behind()
    }

    pub fn received(&self) -> Lsn {
        self.status.received
    }

    /// Waits until [`Stream::next`] may have something. Cancel-safe.
    pub async fn receive(&mut self) -> Result<()> {
        if self.wire.has_frame() {
            return Ok(());
        }
        self.waiting_since.get_or_insert_with(Instant::now);
        self.pacer.rest(self.wire.socket()).await;
        let bytes = self.wire.fill().await?;
        self.pacer.count_bytes(bytes);
        self.waiting_since = None;
        Ok(())
    }

    /// For a reader with nothing else to do: waits a moment for input, and keeps the server answered.
    pub async fn idle(&mut self) -> Result<()> {
        self.tend(true).await?;
        tokio::time::timeout(Duration::from_millis(100), self.receive()).await.unwrap_or(Ok(()))
    }

    /// The next item that has arrived.
    pub fn next(&mut self) -> Result<Option<Item>> {
        while let Some(Frame { tag, body }) = self.wire.buffered().map_err(decoding_failure)? {
            match tag {
                frame::COPY_DATA => {
                    if let Some(item) = self.interpret(replication::parse(body)?)? {
                        return Ok(Some(item));
                    }
                }
                frame::NOTICE => self.heed(Notice::parse(body)?)?,
                frame::COPY_DONE | frame::COMMAND_COMPLETE => {
                    return Err(Error::outage("Postgres ended the stream"));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn interpret(&mut self, message: replication::Message) -> Result<Option<Item>> {
        let position = match message {
            replication::Message::Data { sent_at, payload } => match pgoutput::parse(payload)? {
                pgoutput::Message::Begin(transaction) => {
                    self.transaction = Some(transaction);
                    return Ok(None);
                }
                pgoutput::Message::Insert { oid, tuple } => {
                    self.count_event(sent_at);
                    return Ok(Some(Item::Insert { oid, tuple }));
                }
                pgoutput::Message::Logical(message) => {
                    self.count_event(sent_at);
                    return Ok(Some(Item::Logical(message)));
                }
                pgoutput::Message::Relation { oid, relation } => {
                    return Ok(Some(Item::Relation { oid, relation }));
                }
                pgoutput::Message::Commit { end } => {
                    self.transaction = None;
                    end
                }
                pgoutput::Message::Other => return Ok(None),
            },
            // Inside a transaction a keepalive can carry that transaction's own commit position.
            replication::Message::Keepalive { .. } if self.in_transaction() => return Ok(None),
            replication::Message::Keepalive { position } => position,
        };
        self.status.received = self.status.received.max(position);
        Ok(Some(Item::Position(position)))
    }

    fn count_event(&mut self, sent_at: i64) {
        let committed_at = self.transaction.map_or(sent_at, |transaction| transaction.committed_at);
        self.pacer.count_event(sent_at.saturating_sub(committed_at));
    }

    fn heed(&mut self, notice: Notice) -> Result<()> {
        // Postgres 18 skips changes that are older than the publication, and only warns.
        if notice.routine == "LoadPublications" {
            return Err(decoding_failure(Error::other(notice.message)));
        }
        if self.warnings.allows() {
            tracing::warn!("Postgres warns: {}", notice.message);
        }
        Ok(())
    }

    /// For `walpost status` to see. It does not move the slot.
    pub fn report_delivered(&mut self, position: Lsn) {
        self.status.delivered = position;
    }

    pub fn confirm(&mut self, position: Lsn) {
        if position > self.status.confirmed {
            self.status.confirmed = position;
            self.status_due = Instant::now();
        }
    }

    /// Reports to the server when that is due. It runs on a timer, not on the server's requests:
    /// those queue behind data, and come thousands of times a second during a shutdown.
    pub async fn tend(&mut self, listening: bool) -> Result<()> {
        if !listening {
            self.waiting_since = None;
        }
        let now = Instant::now();
        self.pacer.note_listening(self.wire.socket(), listening, now);
        if now < self.status_due {
            return Ok(());
        }
        if self.waiting_since.is_some_and(|since| now - since > self.deadline) {
            let silence = self.deadline;
            return Err(Error::outage(format!("Postgres has been silent for {silence:?}")));
        }
        self.status_due = now + self.status_interval;
        self.send_status().await
    }

    /// Keeps the slot without reading it, until that fails.
    pub async fn keep_alive(&mut self) -> Error {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            if let Err(error) = self.tend(false).await {
                return error;
            }
        }
    }

    async fn send_status(&mut self) -> Result<()> {
        let status = self.wire.send_bare(|out| {
            replication::put_status(out, self.status, SystemTime::now());
        });
        within(self.deadline, status).await
    }

    /// Ends the stream. The server answers in order, so its end shows that it took the last status.
    pub async fn close(&mut self) -> Result<()> {
        self.send_status().await?;
        self.wire.send_bare(frontend::copy_done).await?;
        within(self.deadline, self.wire.answer(frame::COPY_DONE)).await?;
        self.wire.send_bare(frontend::terminate).await
    }
}

/// An error that is not an outage will come again at the same place in the log.
fn decoding_failure(error: Error) -> Error {
    if error.kind() == Kind::Outage {
        return error;
    }
    Error::operator(format!(
        "events may be missing: the slot cannot be read past a change in it ({error}). Run \
         `walpost recover --new-slot` to publish what the table still holds"
    ))
}
