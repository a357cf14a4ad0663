//! The publisher's side of exactly-once delivery: acknowledgements count only at the commit.
//!
//! One rejected record spoils a whole Kafka transaction. It is then aborted, and the events that had
//! been acknowledged in it go back to their lanes.
//!
//! Two producers take turns. A broker finishes a commit after it has answered, and librdkafka waits a
//! fixed 20 ms if it meets that with the next transaction. Order holds, since one sends only once the
//! other has committed.

use std::time::{Duration, Instant};

use super::Publisher;
use super::lane::{Lane, Pending};
use crate::error::{Error, Result};
use crate::kafka::producer::Producer;
use crate::kafka::transactions::{Answer, Call};
use crate::task::Task;

/// Where the transactions' positions go.
#[derive(Clone)]
pub struct Identity {
    /// The position's key, and how the transactional ids begin.
    pub id: String,
    pub topic: String,
}

pub struct Transaction<T: Send + Sync + 'static> {
    pub resting: Producer<Pending<T>>,
    pub identity: Identity,
    pub acknowledged: Vec<Pending<T>>,
    pub call: Task<(Call, Result<Answer>)>,
    /// Whether the last commit took effect, until that is asked.
    outcome: Option<bool>,
    /// The broker has answered so, and the publisher has not acted on it yet.
    is_committed: bool,
    is_aborted: bool,
    /// The lane whose trial is out, or was recalled. Nothing else is sent beside a trial, because a
    /// broker that denies a topic fails the whole transaction, and librdkafka does not say which.
    pub trial: Option<usize>,
    last_progress: Instant,
}

impl<T: Send + Sync + 'static> Transaction<T> {
    pub fn new(identity: Identity, resting: Producer<Pending<T>>) -> Transaction<T> {
        Transaction {
            resting,
            identity,
            acknowledged: Vec::new(),
            call: Task::default(),
            outcome: None,
            is_committed: false,
            is_aborted: false,
            trial: None,
            last_progress: Instant::now(),
        }
    }
}

impl<T: Send + Sync + 'static> Publisher<T> {
    /// Spares [`Publisher::fence`] a wait. It would have a broker create the position topic.
    pub async fn greet(&mut self) {
        let Some(Transaction { resting, identity, .. }) = &mut self.transaction else { return };
        let lookups = [&mut self.ordered, resting]
            .map(|producer| tokio::task::spawn_blocking(producer.lookup(&identity.topic)));
        for lookup in lookups {
            let _ = lookup.await;
        }
    }

    /// Shuts out every earlier instance. It must come before the first event.
    pub async fn fence(&mut self) -> Result<()> {
        let Some(transaction) = &self.transaction else { return Ok(()) };
        let init = async |producer: &Producer<Pending<T>>| match producer.call(Call::Init).await? {
            Answer::Done | Answer::AbortedForDenial => Ok(()),
            Answer::MustAbort(why) | Answer::Unanswered(why) => Err(Error::outage(format!(
                "Kafka does not begin transactions yet ({why}). With fewer than three brokers, \
                     lower their transaction.state.log.replication.factor and transaction.state.log.min.isr"
            ))),
        };
        let (first, second) = tokio::join!(init(&self.ordered), init(&transaction.resting));
        first.and(second)
    }

    /// Every event has left for the broker, or is rejected.
    pub fn is_sent(&self) -> bool {
        self.may_send() && self.backed_up.iter().all(|&index| self.lanes[index].waiting.is_empty())
    }

    /// The events of the open transaction, once the broker has acknowledged them all.
    pub fn all_acknowledged(&self) -> Option<&[Pending<T>]> {
        let transaction = self
            .transaction
            .as_ref()
            .filter(|_| self.is_sent() && self.ordered.in_flight() == 0)?;
        Some(&transaction.acknowledged)
    }

    /// Commits what [`Publisher::is_sent`], together with `position`.
    pub fn commit(&mut self, position: &[u8]) {
        let Some(transaction) = &self.transaction else { return };
        let Identity { id, topic } = transaction.identity.clone();
        if self.ordered.send_position(&topic, id.as_bytes(), position) {
            self.start_call(Call::Commit);
        } else {
            self.take_answer(
                Call::Commit,
                Answer::MustAbort(format!("topic {topic} takes no position")),
            );
        }
    }

    /// True if the commit took effect. If false, the events are being sent again.
    pub fn take_commit(&mut self) -> Option<bool> {
        self.transaction.as_mut()?.outcome.take()
    }

    /// Spares consumers the wait for the open transaction's timeout.
    pub async fn abandon(&mut self) {
        if self.transaction.is_none() {
            return;
        }
        self.recovery.begin_for_good();
        let abort = async {
            while self.transaction.as_ref().is_some_and(|transaction| !transaction.is_aborted) {
                self.advance()?;
                self.ready().await?;
            }
            Ok::<_, Error>(())
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), abort).await;
    }

    fn start_call(&mut self, call: Call) {
        let attempt = self.ordered.call(call);
        if let Some(transaction) = &mut self.transaction {
            transaction.call.start(async move { (call, attempt.await) });
        }
    }

    pub(super) fn take_answer(&mut self, call: Call, answer: Answer) {
        let Some(transaction) = &mut self.transaction else { return };
        match (call, answer) {
            (Call::Commit, Answer::Done) => transaction.is_committed = true,
            (_, Answer::Done) => (transaction.is_aborted, transaction.trial) = (true, None),
            (_, Answer::AbortedForDenial) => {
                transaction.is_aborted = true;
                match transaction.trial.take() {
                    Some(index) => self.take_denial(index, Instant::now()),
                    None => self.backed_up.iter().for_each(|&index| self.lanes[index].deny()),
                }
            }
            (Call::Commit, Answer::MustAbort(why)) => {
                transaction.outcome = Some(false);
                self.health.note(why);
                self.recovery.begin();
            }
            (_, Answer::MustAbort(why) | Answer::Unanswered(why)) => {
                self.health.note(why);
                self.start_call(call);
            }
        }
    }

    /// Call it after the delivery reports are read, which all come before the commit's answer.
    pub(super) fn conclude_commit(&mut self) {
        let Some(transaction) = self.transaction.as_mut().filter(|t| t.is_committed) else {
            return;
        };
        (transaction.is_committed, transaction.outcome) = (false, Some(true));
        std::mem::swap(&mut self.ordered, &mut transaction.resting);
        self.lanes.iter_mut().for_each(Lane::swap_producers);
        self.ordered.forget_passing_trouble();
        // What else it has heard while resting would not wake anyone again.
        self.wake.notify_one();
        for pending in std::mem::take(&mut transaction.acknowledged) {
            self.pronounce_acknowledged(pending);
        }
    }

    /// librdkafka retries a deleted topic's partitions until fresh metadata shows that it is gone.
    pub(super) fn watch_transaction(&mut self, has_outcomes: bool, now: Instant) {
        let Some(transaction) = &mut self.transaction else { return };
        let is_waiting = !has_outcomes && self.ordered.in_flight() > 0;
        if is_waiting && now - transaction.last_progress < Duration::from_secs(3) {
            return;
        }
        transaction.last_progress = now;
        if is_waiting {
            for lane in self.lanes.iter().filter(|lane| lane.is_busy()).take(super::MAX_LOOKUPS) {
                drop(tokio::task::spawn_blocking(self.ordered.lookup(&lane.topic)));
            }
        }
    }

    /// Aborts, and returns true once the transaction's events are back in their lanes.
    pub(super) fn start_over(&mut self, may_resume: bool) -> bool {
        let Some(transaction) = self.transaction.as_mut().filter(|t| !t.call.is_running()) else {
            return false;
        };
        if !transaction.is_aborted {
            self.start_call(Call::Abort);
            return false;
        } else if self.ordered.in_flight() > 0 || !may_resume {
            return false;
        }
        transaction.is_aborted = false;
        for pending in transaction.acknowledged.drain(..) {
            self.bytes += pending.bytes;
            self.backed_up.insert(pending.lane);
            self.lanes[pending.lane].waiting.push_back(Box::new(pending));
        }
        for &index in &self.backed_up {
            self.lanes[index].waiting.make_contiguous().sort_by_key(|pending| pending.order);
        }
        true
    }
}
