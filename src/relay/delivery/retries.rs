//! When parked events are tried again: one topic at a time, a page at a time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::rejection::{Cause, Reason};

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// Asking for a topic again is cheap, unlike sending records that may be rejected again.
const LONGEST_TOPIC_WAIT: Duration = Duration::from_secs(5);
const PAGE_EVENTS: i64 = 2_000;

/// The events of a page that Kafka took, and those that failed for a reason of their own.
pub type Outcomes = (Vec<i64>, Vec<(i64, Reason)>);

#[derive(Default)]
pub struct Retries {
    due: HashMap<String, (Instant, Backoff)>,
    /// The earliest time in `due`, or before it.
    earliest: Option<Instant>,
    sweep: Option<Sweep>,
}

/// One pass over a topic's parked events.
struct Sweep {
    topic: String,
    started: Instant,
    after: i64,
    outstanding: usize,
    outcomes: Outcomes,
    record_failed: bool,
    topic_failed: bool,
}

impl Retries {
    pub fn schedule(&mut self, topic: &str) {
        if !self.due.contains_key(topic) {
            let mut backoff = BACKOFF;
            self.set_due(topic.to_owned(), Instant::now() + backoff.wait(), backoff);
        }
    }

    /// Makes exactly these topics due now. No page may be out.
    pub fn restart(&mut self, topics: impl Iterator<Item = String>) {
        *self = Retries::default();
        let now = Instant::now();
        topics.for_each(|topic| self.set_due(topic, now, BACKOFF));
    }

    fn set_due(&mut self, topic: String, at: Instant, backoff: Backoff) {
        self.due.insert(topic, (at, backoff));
        self.earliest = Some(self.earliest.map_or(at, |earliest| earliest.min(at)));
    }

    /// No page is out, and none has outcomes to store.
    pub fn is_quiet(&self) -> bool {
        self.sweep.as_ref().is_none_or(|sweep| sweep.outstanding == 0 && !sweep.has_outcomes())
    }

    /// The topic, the event to start after, and how many to read.
    pub fn next_page(&mut self) -> Option<(String, i64, i64)> {
        if !self.is_quiet() {
            return None;
        }
        if self.sweep.as_ref().is_some_and(|sweep| sweep.topic_failed) {
            self.end_sweep(Instant::now());
        }
        if self.sweep.is_none() {
            self.sweep = self.begin_sweep();
        }
        let sweep = self.sweep.as_ref()?;
        // One event shows whether the topic is back.
        Some((sweep.topic.clone(), sweep.after, if sweep.after == 0 { 1 } else { PAGE_EVENTS }))
    }

    fn begin_sweep(&mut self) -> Option<Sweep> {
        let now =
            self.earliest.map(|_| Instant::now()).filter(|now| Some(*now) >= self.earliest)?;
        let first = self.due.iter().min_by_key(|(_, (at, _))| *at);
        self.earliest = first.map(|(_, (at, _))| *at);
        let (topic, _) = first.filter(|(_, (at, _))| *at <= now)?;
        Some(Sweep {
            topic: topic.clone(),
            started: now,
            after: 0,
            outstanding: 0,
            outcomes: Outcomes::default(),
            record_failed: false,
            topic_failed: false,
        })
    }

    pub fn page_arrived(&mut self, last: Option<i64>, events: usize, now: Instant) {
        match (&mut self.sweep, last) {
            (Some(sweep), Some(last)) => (sweep.after, sweep.outstanding) = (last, events),
            _ => self.end_sweep(now),
        }
    }

    fn end_sweep(&mut self, now: Instant) {
        let Some(sweep) = self.sweep.take() else { return };
        let Some((_, mut backoff)) = self.due.remove(&sweep.topic) else { return };
        let wait = match sweep {
            Sweep { topic_failed: true, .. } => backoff.wait().min(LONGEST_TOPIC_WAIT),
            // Hopeless retries take a twentieth of the time at most.
            Sweep { record_failed: true, .. } => {
                backoff.wait().max(((now - sweep.started) * 20).min(Duration::from_secs(600)))
            }
            _ => return,
        };
        self.set_due(sweep.topic, now + wait, backoff);
    }

    pub fn record(&mut self, seq: i64, outcome: Result<(), Reason>) {
        let Some(sweep) = &mut self.sweep else { return };
        sweep.outstanding -= 1;
        match outcome {
            Ok(()) => sweep.outcomes.0.push(seq),
            Err(Reason { cause: Cause::Behind, .. }) => {}
            Err(reason) => {
                sweep.topic_failed |= reason.cause == Cause::Topic;
                sweep.record_failed |= reason.cause == Cause::Record;
                sweep.outcomes.1.push((seq, reason));
            }
        }
    }

    /// The outcomes of a page, once it has them all.
    pub fn take_outcomes(&mut self) -> Option<Outcomes> {
        let sweep = self.sweep.as_mut().filter(|s| s.outstanding == 0 && s.has_outcomes())?;
        Some(std::mem::take(&mut sweep.outcomes))
    }
}

impl Sweep {
    fn has_outcomes(&self) -> bool {
        !self.outcomes.0.is_empty() || !self.outcomes.1.is_empty()
    }
}
