//! What the publisher makes of Kafka's answers.

use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode;

use super::lane::{Lane, Pending};
use super::{Publisher, Verdict};
use crate::backoff::{Backoff, Throttle};
use crate::error::{Error, Result};
use crate::kafka::producer::{Failure, Mode, News, Outcome, Producer};
use crate::kafka::topics::{self, Lookup};
use crate::metrics::{Fate, METRICS};
use crate::rejection::{Cause, Reason};

/// How long a stopped producer's requests may still be answered, which saves duplicates.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
const RECOVERY_POLL: Duration = Duration::from_millis(20);
const REPLACEMENTS: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_secs(2));
const MIN_BATCH_BYTES: usize = 256;
const STALL_ALARM: Duration = Duration::from_secs(10);

/// The time between a failure of the ordered producer and its replacement.
pub struct Recovery {
    since: Option<Instant>,
    pause: Duration,
    backoff: Backoff,
}

impl Default for Recovery {
    fn default() -> Recovery {
        Recovery { since: None, pause: Duration::ZERO, backoff: REPLACEMENTS }
    }
}

impl Recovery {
    pub fn is_active(&self) -> bool {
        self.since.is_some()
    }

    pub fn begin(&mut self) {
        if self.since.is_none() {
            (self.since, self.pause) = (Some(Instant::now()), self.backoff.wait());
        }
    }

    pub fn begin_for_good(&mut self) {
        (self.since, self.pause) = (Some(Instant::now()), Duration::MAX);
    }

    pub fn next_check(&self) -> Option<Instant> {
        // A recovery that lasts is looked at less often.
        self.since
            .map(|since| Instant::now() + RECOVERY_POLL.min(self.pause.max(since.elapsed() / 8)))
    }
}

/// Tells the log of an outage: when it begins, twice a minute, and when it ends.
pub struct Health {
    pub has_worked: bool,
    waiting_since: Option<Instant>,
    trouble: Option<String>,
    complaints: Throttle,
}

impl Health {
    pub fn new(has_worked: bool) -> Health {
        Health { has_worked, waiting_since: None, trouble: None, complaints: Throttle::default() }
    }

    pub fn trouble(&self) -> &str {
        self.trouble.as_deref().unwrap_or("the brokers do not answer")
    }

    /// For the alarm, if the trouble lasts.
    pub fn note(&mut self, trouble: String) {
        self.trouble = Some(trouble);
    }

    /// For what may only follow from an earlier trouble.
    pub fn note_first(&mut self, trouble: String) {
        self.trouble.get_or_insert(trouble);
    }

    pub fn progressed(&mut self) {
        self.waiting_since = None;
    }

    fn acknowledged(&mut self) {
        if self.waiting_since.take().is_some_and(|since| since.elapsed() > Duration::from_secs(1))
            && self.complaints.reset()
        {
            tracing::info!("Kafka acknowledges events again");
            METRICS.kafka_reconnects.inc();
        }
        (self.has_worked, self.trouble) = (true, None);
    }

    fn hear<T>(&mut self, news: &mut News<T>) -> Result<()> {
        let Some(trouble) = news.trouble.take() else { return Ok(()) };
        if news.refused && !self.has_worked {
            return Err(Error::kafka_login(&trouble));
        }
        // A rejected batch stops the producer by design, and the event is named instead.
        if !trouble.contains("gap-less") && !trouble.contains("Current transaction failed") {
            self.complain(trouble);
        }
        Ok(())
    }

    fn complain(&mut self, trouble: String) {
        if self.complaints.allows() {
            tracing::warn!("Kafka: {trouble}");
        }
        self.trouble = Some(trouble);
    }

    fn watch(&mut self, now: Instant) {
        let stalled = now - *self.waiting_since.get_or_insert(now);
        if stalled >= STALL_ALARM && self.complaints.allows() {
            tracing::warn!(
                "Kafka has acknowledged nothing for {} s, and events wait: {}",
                stalled.as_secs(),
                self.trouble(),
            );
        }
    }
}

impl<T: Send + Sync + 'static> Publisher<T> {
    pub(super) fn take_outcomes(&mut self, now: Instant) -> Result<()> {
        let mut news = self.ordered.poll();
        self.health.hear(&mut news)?;
        if news.fatal {
            self.recovery.begin();
        }
        self.watch_transaction(!news.outcomes.is_empty(), now);
        let shrunk = self.shrink_batches(&news.outcomes);
        if shrunk && self.transaction.is_some() {
            // All its producers must be made anew, which a new session does.
            let bytes = self.batch_bytes;
            return Err(Error::outage(format!(
                "a topic takes only small batches, so they are cut to {bytes} bytes"
            )));
        }
        for (mut pending, outcome) in news.outcomes {
            if !std::mem::take(&mut pending.is_on_trial) {
                self.take_ordered(pending, outcome, shrunk);
                continue;
            }
            self.take_trial(pending, outcome, now);
            if outcome.is_err() {
                self.recovery.begin();
            }
        }
        news.position.map_or(Ok(()), |outcome| self.take_position(outcome))?;
        self.commit_if_acknowledged();
        if let Some(mut news) = self.trial.as_mut().map(Producer::poll) {
            self.health.hear(&mut news)?;
            for (pending, outcome) in news.outcomes {
                self.take_trial(pending, outcome, now);
            }
        }
        if self.events > 0 {
            self.health.watch(now);
        }
        self.recover(now)
    }

    /// A topic may allow less than one batch. Halving finds a size that fits, with no need for the
    /// right to read the topic's configuration.
    fn shrink_batches(&mut self, outcomes: &[(Box<Pending<T>>, Outcome)]) -> bool {
        let (count, bytes) = outcomes
            .iter()
            .filter(|(_, outcome)| outcome.map_err(Failure::from) == Err(Failure::TooLarge))
            .filter(|(pending, _)| !pending.is_on_trial)
            .map(|(pending, _)| pending.event.row.as_bytes().len())
            .filter(|&bytes| bytes < self.batch_bytes)
            .fold((0, 0), |(count, sum), bytes| (count + 1, sum + bytes));
        let shrinks = count > 1 && self.batch_bytes > MIN_BATCH_BYTES;
        if shrinks {
            self.batch_bytes = (self.batch_bytes.min(bytes) / 2).max(MIN_BATCH_BYTES);
        }
        shrinks
    }

    fn take_ordered(&mut self, mut pending: Box<Pending<T>>, outcome: Outcome, shrunk: bool) {
        let lane = &mut self.lanes[pending.lane];
        let code = match outcome {
            Ok(partition) => {
                lane.acknowledged(pending.path, partition);
                return self.acknowledge(*pending);
            }
            Err(code) => code,
        };
        match Failure::from(code) {
            Failure::TooLarge if shrunk => {}
            Failure::TooLarge | Failure::Rejected => pending.suspect = true,
            Failure::TopicMissing => lane.forget_topic(),
            Failure::TopicDenied => lane.deny(),
            Failure::Blameless => self.health.note_first(code.to_string()),
        }
        self.backed_up.insert(pending.lane);
        lane.returned(pending);
        self.recovery.begin();
    }

    fn take_trial(&mut self, pending: Box<Pending<T>>, outcome: Outcome, now: Instant) {
        let index = pending.lane;
        let lane = &mut self.lanes[index];
        let Err(code) = outcome else {
            lane.answered();
            return self.acknowledge(*pending);
        };
        let failure = Failure::from(code);
        if matches!(failure, Failure::TooLarge | Failure::Rejected) {
            lane.answered();
            self.recovery.backoff = REPLACEMENTS;
            let reason = rejected(code, &lane.topic, pending.record_bytes);
            return self.reject_with_followers(*pending, reason);
        }
        lane.put_back(pending);
        self.backed_up.insert(index);
        if failure == Failure::TopicDenied {
            self.take_denial(index, now);
        } else if failure == Failure::Blameless && self.transaction.is_some() {
            lane.recalled();
        } else {
            lane.forget_topic();
            lane.unanswered(now);
            self.health.complain(code.to_string());
        }
    }

    pub(super) fn take_lookup(&mut self, index: usize, lookup: Lookup) {
        match lookup {
            Lookup::Found { partitions } => self.lanes[index].found(partitions),
            Lookup::Refused(why) => self.take_refusal(index, why, Instant::now()),
            Lookup::Unanswered => self.lanes[index].unanswered(Instant::now()),
        }
    }

    fn take_denial(&mut self, index: usize, now: Instant) {
        self.lanes[index].deny();
        self.take_refusal(index, topics::denied(&self.lanes[index].topic), now);
    }

    fn take_refusal(&mut self, index: usize, why: String, now: Instant) {
        self.health.has_worked = true;
        let lane = &mut self.lanes[index];
        let lasted = lane.refused(now);
        if lasted >= self.settings.topic_grace
            || self.transaction.as_ref().is_some_and(|open| open.is_out_of_grace)
        {
            self.transaction.iter_mut().for_each(|open| open.is_out_of_grace = true);
            lane.retry_at = None;
            for pending in std::mem::take(&mut lane.waiting) {
                self.reject(*pending, Reason::new(Cause::Topic, &why));
            }
        } else if lasted >= Duration::from_secs(1) {
            // A broker that creates the topic calls it missing for a moment too.
            self.health.complain(why);
        }
    }

    fn acknowledge(&mut self, mut pending: Pending<T>) {
        self.bytes -= pending.bytes;
        pending.suspect = false;
        match &mut self.transaction {
            Some(transaction) => transaction.acknowledged.push(pending),
            None => self.pronounce_acknowledged(pending),
        }
    }

    pub(super) fn pronounce_acknowledged(&mut self, pending: Pending<T>) {
        self.events -= 1;
        pending.tally.count(Fate::Published, pending.record_bytes);
        METRICS.time_acknowledgement(pending.occurred_at, pending.submitted_at, self.clock);
        self.health.acknowledged();
        self.recovery.backoff = REPLACEMENTS;
        self.verdicts.push_back(Verdict::Acknowledged(pending.ticket, pending.event));
    }

    /// Takes everything back from a failed producer, and then starts a new one.
    fn recover(&mut self, now: Instant) -> Result<()> {
        let Some(since) = self.recovery.since else { return Ok(()) };
        if self.transaction.is_some() {
            if self.start_over((now - since).checked_sub(self.recovery.pause))? {
                self.recovery.since = None;
            }
        } else if self.ordered.in_flight() > 0 {
            self.ordered.recall(now - since >= ANSWER_WAIT);
        } else if now - since >= self.recovery.pause {
            let mode = Mode::Ordered { batch_bytes: self.batch_bytes };
            self.ordered = Producer::new(&self.settings.kafka, mode, self.wake.clone())?;
            self.backed_up.iter().for_each(|&index| self.lanes[index].forget_topic());
            self.lanes.iter_mut().for_each(Lane::forget_proofs);
            self.recovery.since = None;
        }
        Ok(())
    }
}

fn rejected(code: RDKafkaErrorCode, topic: &str, bytes: usize) -> Reason {
    let text = match Failure::from(code) {
        Failure::TooLarge => format!(
            "it has {bytes} bytes, more than topic {topic} allows. Raise the topic's \
             max.message.bytes"
        ),
        _ => format!("Kafka rejects it for topic {topic}: {code}"),
    };
    Reason::new(Cause::Record, text)
}
