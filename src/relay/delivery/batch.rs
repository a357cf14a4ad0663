//! Exactly-once delivery: which events make one Kafka transaction, and the position that it carries.
//!
//! A batch is *open* to events until it is sealed, which happens between Postgres transactions unless
//! one is too large. Then its rejected events are staged and its position is sent. The next opens
//! while it commits, or afterwards if anything was staged.

use std::time::{Duration, Instant};

use crate::position::{Part, Position, Progress};
use crate::protocol::pgoutput::Transaction;
use crate::publisher;
use crate::route::Event;

/// A backlog goes in batches of this age, so that commits take little of the time.
const LONGEST_OPEN: Duration = Duration::from_millis(100);
/// librdkafka waits 1 ms before it tells the broker of a transaction, so until then events and the
/// position join it at no cost.
const FREELY_OPEN: Duration = Duration::from_micros(800);

#[derive(Clone, Debug)]
pub struct Settings {
    pub prefix: String,
    pub topic: String,
    pub max_transaction_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Open,
    Sealed,
    /// Its position is sent, and Kafka has not acknowledged everything yet.
    Closed,
    /// From its commit on, while the database still has its parked events as staged.
    Concluding,
}

/// How far the database has the batch's rejected events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Staging {
    None,
    Partial,
    Whole,
}

pub struct Batch {
    pub phase: Phase,
    pub position: Position,
    pub staging: Staging,
    /// The position's releases are of this batch, not an earlier one.
    pub has_releases: bool,
    limit: usize,
    /// `None` while it is empty.
    opened: Option<Instant>,
    bytes: usize,
    /// Of the Postgres transaction that has not ended, in this batch.
    unfinished_bytes: usize,
    /// Of that transaction, in all batches.
    unfinished_events: u64,
    is_wanted: bool,
}

impl Batch {
    pub fn new(position: Position, settings: &Settings) -> Batch {
        Batch {
            phase: Phase::Open,
            position,
            staging: Staging::None,
            has_releases: false,
            limit: settings.max_transaction_bytes,
            opened: None,
            bytes: 0,
            unfinished_bytes: 0,
            unfinished_events: 0,
            is_wanted: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.opened.is_none()
    }

    /// A split transaction goes on after this many events.
    pub fn resume_after(&mut self, events: u64) {
        self.unfinished_events = events;
    }

    /// Something other than an event from the source has joined it.
    pub fn touch(&mut self) {
        self.opened.get_or_insert_with(Instant::now);
    }

    /// `transaction` is `None` for a row from the table, which has no position.
    pub fn add(&mut self, event: &Event, transaction: Option<Transaction>) {
        self.touch();
        let bytes = publisher::weight(event);
        self.bytes += bytes;
        let Some(transaction) = transaction else { return self.boundary() };
        self.unfinished_bytes += bytes;
        self.unfinished_events += 1;
        let is_split = self.unfinished_bytes > self.limit;
        let part = is_split.then(|| Part::ending_with(event, self.unfinished_events));
        self.position.last = Some(Progress { transaction, part });
        if is_split {
            self.phase = Phase::Sealed;
        }
    }

    /// No Postgres transaction is half read.
    pub fn boundary(&mut self) {
        (self.unfinished_bytes, self.unfinished_events) = (0, 0);
        if self.is_wanted || self.bytes >= self.limit {
            self.seal();
        }
    }

    /// Seals it now, or at the end of the transaction that is being read.
    pub fn seal(&mut self) {
        self.is_wanted = !self.is_empty();
        if self.is_wanted && self.phase == Phase::Open && self.unfinished_bytes == 0 {
            self.phase = Phase::Sealed;
        }
    }

    /// Until then, staying open costs it no time.
    pub fn free_until(&self) -> Option<Instant> {
        Some(self.opened? + FREELY_OPEN).filter(|until| Instant::now() < *until)
    }

    pub fn seal_if_old(&mut self) {
        if self.opened.is_some_and(|opened| opened.elapsed() >= LONGEST_OPEN) {
            self.seal();
        }
    }

    pub fn reopen(&mut self) {
        (self.phase, self.staging) = (Phase::Open, Staging::None);
        (self.has_releases, self.is_wanted) = (false, false);
        (self.opened, self.bytes, self.unfinished_bytes) = (None, 0, 0);
    }
}
