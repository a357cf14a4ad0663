//! The publisher's side of exactly-once delivery: acknowledgements count only at the commit.
//!
//! A commit is asked for only when the broker has itself acknowledged every record and the position.
//! Any other outcome spoils the whole Kafka transaction. Then [`super::abort`] takes over.
//!
//! Producers take turns, so one fills its transaction while another commits. Order holds, since each
//! sends only once the one before has all its records in the log, and commits only after that one has.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::abort::{Abort, Stage};
use super::lane::Pending;
use super::{Publisher, Settings};
use crate::error::{Error, Result};
use crate::kafka::producer::{Failure, Mode, Outcome, Producer};
use crate::kafka::transactions::{Answer, Call};
use crate::task::Task;

/// How the transactional ids end. A broker finishes a commit after it has answered, and librdkafka
/// waits a fixed 20 ms if it meets that with the next transaction, so each producer rests for a turn.
const TURNS: [&str; 3] = ["a", "b", "c"];
const TIMEOUT: Duration = Duration::from_secs(50);

/// Where the transactions' positions go.
#[derive(Clone)]
pub struct Identity {
    /// The position's key, and how the transactional ids begin.
    pub id: String,
    pub topic: String,
}

impl Identity {
    pub(super) fn of_turn(&self, turn: usize) -> String {
        format!("{}.{}", self.id, TURNS[turn])
    }
}

pub fn transactional_producer<T: Send + Sync + 'static>(
    settings: &Settings,
    batch_bytes: usize,
    id: &str,
    wake: &Arc<Notify>,
) -> Result<Producer<T>> {
    // A transaction stays open while one of its topics has its grace.
    let timeout = settings.topic_grace + TIMEOUT;
    Producer::new(&settings.kafka, Mode::Transactional { batch_bytes, id, timeout }, wake.clone())
}

pub struct Transaction<T: Send + Sync + 'static> {
    /// The other producers, in the order of their turns. The last may be committing.
    resting: VecDeque<Producer<Pending<T>>>,
    pub identity: Identity,
    pub turn: usize,
    pub acknowledged: Vec<Pending<T>>,
    /// The open transaction's position is sent. No event follows it.
    is_closed: bool,
    /// Whether the last closed transaction went on to its commit, until that is asked.
    outcome: Option<bool>,
    commit: Task<Result<Answer>>,
    committing: Vec<Pending<T>>,
    pub abort: Abort,
    /// A topic has used up its grace. If others had theirs after it, the transaction would time out.
    pub is_out_of_grace: bool,
    last_progress: Instant,
}

impl<T: Send + Sync + 'static> Transaction<T> {
    /// Also returns the producer that has the first turn.
    pub fn new(
        identity: Identity,
        producer: impl Fn(&str) -> Result<Producer<Pending<T>>>,
    ) -> Result<(Producer<Pending<T>>, Transaction<T>)> {
        let [first, resting @ ..]: [_; TURNS.len()] =
            std::array::from_fn(|turn| producer(&identity.of_turn(turn)));
        let transaction = Transaction {
            turn: 0,
            resting: resting.into_iter().collect::<Result<_>>()?,
            identity,
            acknowledged: Vec::new(),
            is_closed: false,
            outcome: None,
            commit: Task::default(),
            committing: Vec::new(),
            abort: Abort::default(),
            is_out_of_grace: false,
            last_progress: Instant::now(),
        };
        Ok((first?, transaction))
    }

    /// After an abort. Returns the events that had been acknowledged.
    pub fn reopen(&mut self) -> Vec<Pending<T>> {
        if std::mem::take(&mut self.is_closed) {
            self.outcome = Some(false);
        }
        std::mem::take(&mut self.acknowledged)
    }

    pub fn takes_events(&self) -> bool {
        !self.is_closed
    }

    /// Cancel-safe.
    pub async fn answered(&mut self) -> (Call, Result<Answer>) {
        tokio::select! {
            biased;
            answer = self.commit.finished() => (Call::Commit, answer),
            answered = self.abort.call.finished() => answered,
        }
    }

    fn ask_for_commit(&mut self) {
        if let Some(producer) = self.resting.back() {
            self.commit.start(producer.call(Call::Commit));
        }
    }
}

impl<T: Send + Sync + 'static> Publisher<T> {
    /// Spares [`Publisher::fence`] a wait. It would have a broker create the position topic.
    pub async fn greet(&mut self) {
        let Some(Transaction { resting, identity, .. }) = &mut self.transaction else { return };
        let producers = resting.iter_mut().chain([&mut self.ordered]);
        let lookups: Vec<_> = producers
            .map(|each| tokio::task::spawn_blocking(each.lookup(&identity.topic)))
            .collect();
        for lookup in lookups {
            let _ = lookup.await;
        }
    }

    /// Shuts out every earlier instance. It must come before the first event.
    pub async fn fence(&mut self) -> Result<()> {
        let Some(transaction) = &self.transaction else { return Ok(()) };
        let producers = transaction.resting.iter().chain([&self.ordered]);
        let calls: tokio::task::JoinSet<_> = producers.map(|each| each.call(Call::Init)).collect();
        calls.join_all().await.into_iter().try_for_each(|answer| match answer? {
            Answer::Done => Ok(()),
            Answer::MustAbort(why) | Answer::Unanswered(why) => Err(Error::outage(format!(
                "Kafka does not begin transactions yet ({why}). With fewer than three brokers, \
                     lower their transaction.state.log.replication.factor and transaction.state.log.min.isr"
            ))),
        })
    }

    /// Every event has left for the broker, or is rejected.
    pub fn is_sent(&self) -> bool {
        self.may_send() && self.backed_up.iter().all(|&index| self.lanes[index].waiting.is_empty())
    }

    /// The events of the open transaction, once the broker has acknowledged them all, and every
    /// earlier transaction has committed.
    pub fn all_acknowledged(&self) -> Option<&[Pending<T>]> {
        let is_all = self.is_sent() && self.ordered.in_flight() == 0 && !self.is_committing();
        self.transaction.as_ref().filter(|_| is_all).map(|open| &open.acknowledged[..])
    }

    /// Has what [`Publisher::is_sent`] committed, together with `position`.
    pub fn close_transaction(&mut self, position: &[u8]) {
        let Some(transaction) = &mut self.transaction else { return };
        let Identity { id, topic } = &transaction.identity;
        self.ordered.send_position(topic, id.as_bytes(), position);
        transaction.is_closed = true;
    }

    /// True once the closed transaction is being committed, and the next takes events. If that
    /// commit fails, so does the publisher. False if it was aborted, and its events are sent again.
    pub fn take_closing(&mut self) -> Option<bool> {
        self.transaction.as_mut()?.outcome.take()
    }

    pub fn is_committing(&self) -> bool {
        self.transaction.as_ref().is_some_and(|transaction| transaction.commit.is_running())
    }

    pub(super) fn take_answer(&mut self, call: Call, answer: Answer) -> Result<()> {
        let Some(transaction) = &mut self.transaction else { return Ok(()) };
        match (call, answer) {
            (Call::Commit, Answer::Done) => {
                let committed = std::mem::take(&mut transaction.committing);
                self.read_clock();
                committed.into_iter().for_each(|pending| self.pronounce_acknowledged(pending));
            }
            (Call::Commit, Answer::Unanswered(why)) => {
                self.health.note(why);
                transaction.ask_for_commit();
            }
            // Later events may be out already, so it takes a new session, which fences them off.
            (Call::Commit, Answer::MustAbort(why)) => {
                return Err(Error::outage(format!("Kafka did not commit: {why}")));
            }
            (Call::Abort, Answer::Done) => transaction.abort.stage = Stage::Aborted,
            (Call::Abort, _) => transaction.abort.stage = Stage::Unanswered,
            (Call::Init, Answer::Done) => transaction.abort.stage = Stage::Initialized,
            (Call::Init, Answer::MustAbort(why) | Answer::Unanswered(why)) => self.health.note(why),
        }
        Ok(())
    }

    pub(super) fn take_position(&mut self, outcome: Outcome) -> Result<()> {
        let Some(transaction) = &self.transaction else { return Ok(()) };
        let topic = &transaction.identity.topic;
        match outcome {
            Ok(_) => {}
            // The next session creates it.
            Err(code) if Failure::from(code) == Failure::TopicMissing => {
                return Err(Error::outage(format!("topic {topic} is gone")));
            }
            Err(code) => {
                self.health.note_first(format!("topic {topic}: {code}"));
                self.recovery.begin();
            }
        }
        Ok(())
    }

    /// Starts the commit if it is due, and gives the next producer its turn.
    pub(super) fn commit_if_acknowledged(&mut self) {
        // The position is in flight like any record, and any failure begins a recovery.
        let is_sound = !self.recovery.is_active() && self.ordered.in_flight() == 0;
        let is_due = |t: &&mut Transaction<T>| is_sound && t.is_closed && !t.commit.is_running();
        let Some(transaction) = self.transaction.as_mut().filter(is_due) else { return };
        let Some(next) = transaction.resting.pop_front() else { return };
        transaction.resting.push_back(std::mem::replace(&mut self.ordered, next));
        transaction.turn = (transaction.turn + 1) % TURNS.len();
        transaction.is_out_of_grace = false;
        transaction.committing = std::mem::take(&mut transaction.acknowledged);
        (transaction.is_closed, transaction.outcome) = (false, Some(true));
        transaction.ask_for_commit();
    }

    /// librdkafka retries a deleted topic's partitions until fresh metadata shows that it is gone.
    pub(super) fn watch_transaction(&mut self, has_outcomes: bool, now: Instant) {
        let Some(transaction) = &mut self.transaction else { return };
        transaction.resting.iter().for_each(Producer::forget_passing_trouble);
        let is_waiting = !has_outcomes && self.ordered.in_flight() > 0;
        if is_waiting && now - transaction.last_progress < Duration::from_secs(3) {
            return;
        }
        transaction.last_progress = now;
        if is_waiting {
            let busy = self.lanes.iter().filter(|lane| lane.is_busy()).map(|lane| &lane.topic);
            for topic in busy.take(super::MAX_LOOKUPS).chain([&transaction.identity.topic]) {
                drop(tokio::task::spawn_blocking(self.ordered.refresh(topic)));
            }
        }
    }
}
