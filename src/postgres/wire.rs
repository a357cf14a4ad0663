//! A connection that walpost frames itself: for replication, which tokio-postgres cannot do, and
//! for reading a table as the same text that replication gives.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::connect::Transport;
use crate::error::{Error, Result};
use crate::protocol::frame::{self, Frame, Notice};
use crate::row::Row;

/// Postgres cannot build a larger message.
const MAX_FRAME_BYTES: usize = (1 << 30) + 1024;
const READ_BYTES: usize = 128 * 1024;

pub struct Wire {
    transport: Transport,
    inbox: BytesMut,
    /// The major version.
    pub version: u32,
    /// As the server, or a pooler, gave it at login.
    pub pid: i32,
    pub is_notified: bool,
}

impl Wire {
    pub(super) fn new(transport: Transport) -> Wire {
        Wire { transport, inbox: BytesMut::new(), version: 0, pid: 0, is_notified: false }
    }

    pub fn socket(&self) -> &Socket {
        &self.transport.socket
    }

    pub async fn send(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut out = BytesMut::new();
        encode(&mut out).map_err(|error| Error::settings(format!("cannot send that: {error}")))?;
        self.transport.io.write_all(&out).await.map_err(lost)?;
        self.transport.io.flush().await.map_err(lost)
    }

    /// For a message whose encoding cannot fail.
    pub async fn send_bare(&mut self, encode: impl FnOnce(&mut BytesMut)) -> Result<()> {
        self.send(|out| {
            encode(out);
            Ok(())
        })
        .await
    }

    /// The next frame, if it has arrived. An error from the server is returned as one.
    pub fn buffered(&mut self) -> Result<Option<Frame>> {
        match frame::split(&mut self.inbox, MAX_FRAME_BYTES)? {
            Some(Frame { tag: frame::ERROR, body }) => Err(Notice::parse(body)?.into()),
            Some(frame) if frame.tag == frame::NOTIFICATION => {
                self.is_notified = true;
                Ok(Some(frame))
            }
            Some(frame) if frame.body.len() > 4 * READ_BYTES => {
                // Let go of the large buffer, so that it is freed with the frame.
                self.inbox = BytesMut::from(&self.inbox[..]);
                Ok(Some(frame))
            }
            frame => Ok(frame),
        }
    }

    pub fn has_frame(&self) -> bool {
        frame::size(&self.inbox).is_some_and(|size| size <= self.inbox.len())
    }

    /// Waits until [`Wire::buffered`] may have something. Cancel-safe.
    pub async fn receive(&mut self) -> Result<()> {
        if !self.has_frame() {
            self.fill().await?;
        }
        Ok(())
    }

    /// Waits for bytes and reads as many as are there, up to a buffer's worth. Cancel-safe.
    pub async fn fill(&mut self) -> Result<usize> {
        let pending = frame::size(&self.inbox).filter(|&size| size <= MAX_FRAME_BYTES);
        let missing = pending.unwrap_or(0).saturating_sub(self.inbox.len());
        if self.inbox.capacity() - self.inbox.len() < missing.max(1) || missing < READ_BYTES / 2 {
            self.inbox.reserve(missing.max(READ_BYTES));
        }
        poll_fn(|cx| {
            let mut total = 0;
            // TLS yields one record for each read.
            while total < READ_BYTES && self.inbox.len() < self.inbox.capacity() {
                match pin!(self.transport.io.read_buf(&mut self.inbox)).poll(cx) {
                    Poll::Ready(Ok(count)) if count > 0 => total += count,
                    _ if total > 0 => break,
                    Poll::Ready(Ok(_)) => return Poll::Ready(Err(lost("the server closed it"))),
                    Poll::Ready(Err(error)) => return Poll::Ready(Err(lost(error))),
                    Poll::Pending => return Poll::Pending,
                }
            }
            Poll::Ready(Ok(total))
        })
        .await
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.buffered()? {
                return Ok(frame);
            }
            self.fill().await?;
        }
    }

    pub async fn start_query(&mut self, sql: &str) -> Result<()> {
        self.send(|out| frontend::query(sql, out)).await
    }

    /// Runs statements and returns their rows.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.start_query(sql).await?;
        self.answer(frame::READY).await
    }

    /// Reads up to the frame `last`. After an error the connection is ready for another query.
    pub async fn answer(&mut self, last: u8) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        loop {
            match self.next().await {
                Ok(Frame { tag: frame::DATA_ROW, body }) => {
                    rows.push(frame::parse_data_row(&body)?)
                }
                Ok(frame) if frame.tag == last => return Ok(rows),
                Ok(_) => {}
                Err(error) => {
                    while self.next().await.is_ok_and(|frame| frame.tag != frame::READY) {}
                    return Err(error);
                }
            }
        }
    }

    /// One column of the last row that `sql` returns.
    pub async fn query_text(&mut self, sql: &str, column: usize) -> Result<String> {
        let rows = self.query(sql).await?;
        let value = rows.last().and_then(|row| row.get(column));
        let value = value.ok_or_else(|| Error::other("Postgres returned no value"))?;
        Ok(String::from_utf8_lossy(value).into_owned())
    }
}

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::outage(format!("lost the connection to Postgres: {cause}"))
}
