//! The publisher's side of exactly-once delivery: acknowledgements count only at the commit.
//!
//! One rejected record spoils a whole Kafka transaction. It is then aborted, and the events that had
//! been acknowledged in it go back to their lanes.

use std::time::Duration;

use super::Publisher;
use super::lane::Pending;
use crate::error::{Error, Result};
use crate::kafka::transactions::{Answer, Call};
use crate::task::Task;

/// Where the transactions' positions go.
#[derive(Clone)]
pub struct Identity {
    /// The transactional id, and the position's key.
    pub id: String,
    pub topic: String,
}

pub struct Transaction<T> {
    pub identity: Identity,
    pub acknowledged: Vec<Pending<T>>,
    pub call: Task<(Call, Result<Answer>)>,
    /// Whether the last commit took effect, until that is asked.
    outcome: Option<bool>,
    is_aborted: bool,
}

impl<T> Transaction<T> {
    pub fn new(identity: Identity) -> Transaction<T> {
        Transaction {
            identity,
            acknowledged: Vec::new(),
            call: Task::default(),
            outcome: None,
            is_aborted: false,
        }
    }
}

impl<T: Send + Sync + 'static> Publisher<T> {
    /// Shuts out every earlier instance. It must come before the first event.
    pub async fn fence(&mut self) -> Result<()> {
        let _ = self.ordered.greet().await;
        match self.ordered.call(Call::Init).await? {
            Answer::Done => Ok(()),
            Answer::MustAbort(why) | Answer::Unanswered(why) => Err(Error::outage(format!(
                "Kafka does not begin transactions yet ({why}). With fewer than three brokers, lower their \
                 transaction.state.log.replication.factor and transaction.state.log.min.isr"
            ))),
        }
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
            (Call::Commit, Answer::Done) => transaction.outcome = Some(true),
            (_, Answer::Done) => transaction.is_aborted = true,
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
        let Some(transaction) = self.transaction.as_mut().filter(|t| t.outcome == Some(true))
        else {
            return;
        };
        for pending in std::mem::take(&mut transaction.acknowledged) {
            self.pronounce_acknowledged(pending);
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
