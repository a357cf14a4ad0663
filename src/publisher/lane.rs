//! One topic's events, and the rules for when the next may go.
//!
//! A later acknowledgement proves nothing about an earlier record, so order rests on three rules.
//!
//! 1. The ordered producer stops at the first rejected batch, and the broker refuses the batches
//!    behind it for their sequence numbers.
//! 2. A broker that has not yet stored a batch of this producer in a partition accepts any sequence
//!    number. So until a key's partition is known to have one, that key has one record in flight.
//!    A transaction needs no such care, since it is aborted unless every batch is acknowledged.
//! 3. Anything but a plain send waits until the topic has nothing in flight. An event is therefore
//!    rejected only after every earlier one has its verdict.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::rejection::Reason;
use crate::route::Event;

const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
const MAX_PROVEN_KEYS: usize = 50_000;

pub struct Pending<T> {
    pub ticket: T,
    pub event: Event,
    /// Its place among all submitted events.
    pub order: u64,
    pub lane: usize,
    pub key_hash: Option<u64>,
    /// For rule 2: the same for records whose order in a partition matters.
    pub path: Option<u64>,
    /// Set by a column, not by the key.
    pub partition: Option<i32>,
    /// Its share of the limit on what is in flight.
    pub bytes: usize,
    pub record_bytes: usize,
    pub tally: &'static crate::metrics::Tally,
    /// These two are in microseconds since 1970.
    pub occurred_at: Option<i64>,
    pub submitted_at: i64,
    /// It was in a rejected batch, and must be tried alone.
    pub suspect: bool,
    pub is_on_trial: bool,
    pub flaw: Option<Reason>,
}

impl<T> crate::kafka::producer::Ticket for Pending<T> {
    fn topic_number(&self) -> usize {
        self.lane
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    LookUp,
    Send,
    Try,
    Reject,
}

/// Who may pass on a key that has parked events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Closed,
    ParkedOnly,
}

/// Where the brokers are known to check one producer's sequence numbers.
#[derive(Default)]
struct Proofs {
    partitions: HashSet<i32>,
    /// For each key that was sent while some partition was unproven: whether it was acknowledged.
    keys: HashMap<u64, bool>,
}

pub struct Lane<T> {
    pub topic: String,
    pub waiting: VecDeque<Box<Pending<T>>>,
    pub gates: HashMap<Vec<u8>, Gate>,
    in_flight: usize,
    /// A lookup or a trial is out.
    asking: bool,
    /// `None` until the topic is found.
    partitions: Option<usize>,
    proofs: Proofs,
    /// Writes were denied, which no lookup shows.
    denied: bool,
    refused_since: Option<Instant>,
    pub retry_at: Option<Instant>,
    retry: Backoff,
}

impl<T> Lane<T> {
    pub fn new(topic: &str) -> Lane<T> {
        Lane {
            topic: topic.to_owned(),
            waiting: VecDeque::new(),
            gates: HashMap::new(),
            in_flight: 0,
            asking: false,
            partitions: None,
            proofs: Proofs::default(),
            denied: false,
            refused_since: None,
            retry_at: None,
            retry: RETRY,
        }
    }

    /// What to do with the event at the front.
    pub fn step(&self, next: &Pending<T>) -> Step {
        let step = match self.partitions {
            _ if self.asking || self.retry_at.is_some() => return Step::Wait,
            _ if next.flaw.is_some() => Step::Reject,
            None => Step::LookUp,
            Some(count) if next.partition.is_some_and(|partition| partition as usize >= count) => {
                Step::Reject
            }
            Some(_) if next.suspect || self.denied => Step::Try,
            Some(_) if self.is_proven() => return Step::Send,
            Some(_) => match next.path.and_then(|key| self.proofs.keys.get(&key)) {
                Some(false) => return Step::Wait,
                _ => return Step::Send,
            },
        };
        if self.in_flight == 0 { step } else { Step::Wait }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight > 0 || self.asking
    }

    fn is_proven(&self) -> bool {
        self.partitions.is_some_and(|count| self.proofs.partitions.len() >= count)
    }

    pub fn sent(&mut self, path: Option<u64>) {
        self.in_flight += 1;
        if let Some(key) = path.filter(|_| !self.is_proven()) {
            self.proofs.keys.entry(key).or_insert(false);
        }
    }

    pub fn acknowledged(&mut self, path: Option<u64>, partition: i32) {
        self.in_flight -= 1;
        if self.is_proven() {
            return;
        }
        self.proofs.partitions.insert(partition);
        self.proofs.keys.extend(path.map(|key| (key, true)));
        if self.is_proven() {
            self.proofs.keys = HashMap::new();
        } else if self.proofs.keys.len() > MAX_PROVEN_KEYS {
            self.proofs.keys.retain(|_, proven| !*proven);
        }
    }

    /// A sent event has come back without an acknowledgement.
    pub fn returned(&mut self, pending: Box<Pending<T>>) {
        self.in_flight -= 1;
        self.put_back(pending);
    }

    pub fn put_back(&mut self, pending: Box<Pending<T>>) {
        let place = self.waiting.partition_point(|other| other.order < pending.order);
        self.waiting.insert(place, pending);
    }

    /// Removes the waiting events of one key, in order.
    pub fn take_key(&mut self, key_hash: u64) -> VecDeque<Box<Pending<T>>> {
        let (same, rest) = self.waiting.drain(..).partition(|p| p.key_hash == Some(key_hash));
        self.waiting = rest;
        same
    }

    /// For a new producer, of which no broker knows anything.
    pub fn forget_proofs(&mut self) {
        self.proofs = Proofs::default();
    }

    pub fn forget_topic(&mut self) {
        self.partitions = None;
    }

    pub fn ask(&mut self) {
        self.asking = true;
    }

    pub fn found(&mut self, partitions: usize) {
        self.forget_proofs();
        self.partitions = Some(partitions);
        if self.denied {
            self.asking = false;
        } else {
            self.answered();
        }
    }

    /// The topic took a trial, or judged it on its merits.
    pub fn answered(&mut self) {
        (self.asking, self.denied, self.refused_since, self.retry) = (false, false, None, RETRY);
    }

    /// An outage says nothing about the topic, so its grace starts over.
    pub fn unanswered(&mut self, now: Instant) {
        (self.asking, self.refused_since) = (false, None);
        self.retry_at = Some(now + self.retry.wait());
    }

    /// A trial was recalled with its transaction.
    pub fn recalled(&mut self) {
        self.asking = false;
    }

    pub fn deny(&mut self) {
        self.denied = true;
    }

    /// The cluster calls the topic missing or denied. Returns how long it has done so.
    pub fn refused(&mut self, now: Instant) -> Duration {
        self.asking = false;
        self.retry_at = Some(now + self.retry.wait());
        now - *self.refused_since.get_or_insert(now)
    }
}
