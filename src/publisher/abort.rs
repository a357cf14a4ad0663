//! Ends a spoiled Kafka transaction, and has its events sent again by a new producer.
//!
//! The old one would lose events. At an abort librdkafka takes back the sequence numbers of unanswered
//! batches, and a broker that did store one acknowledges its successor as a repeat, storing nothing.
//! A new producer has a new epoch. But getting that fences, so the caller must then show again that
//! it leads.

use std::time::Duration;

use super::Publisher;
use super::transaction::transactional_producer;
use crate::error::Result;
use crate::kafka::transactions::{Answer, Call};
use crate::task::Task;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Unaborted,
    Aborted,
    Replaced,
    Initialized,
}

#[derive(Default)]
pub struct Abort {
    stage: Stage,
    pub call: Task<(Call, Result<Answer>)>,
    has_fenced: bool,
}

impl Abort {
    pub fn note_done(&mut self, call: Call) {
        self.stage = if call == Call::Abort { Stage::Aborted } else { Stage::Initialized };
    }
}

impl<T: Send + Sync + 'static> Publisher<T> {
    /// Whether it has fenced since this was last asked. If so, it may have shut out a successor.
    pub fn take_fencing(&mut self) -> bool {
        self.transaction.as_mut().is_some_and(|open| std::mem::take(&mut open.abort.has_fenced))
    }

    /// Spares consumers the wait for the open transaction's timeout.
    pub async fn abandon(&mut self) {
        self.recovery.begin_for_good();
        let abort = async {
            while self.is_committing()
                || self.transaction.as_ref().is_some_and(|t| t.abort.stage == Stage::Unaborted)
            {
                self.advance()?;
                self.ready().await?;
            }
            Result::<()>::Ok(())
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), abort).await;
    }

    /// Takes the next step, and returns true once the transaction's events are back in their lanes.
    pub(super) fn start_over(&mut self, may_resume: bool) -> Result<bool> {
        let Some(open) = self.transaction.as_mut().filter(|t| !t.abort.call.is_running()) else {
            return Ok(false);
        };
        match open.abort.stage {
            Stage::Unaborted => {
                let attempt = self.ordered.call(Call::Abort);
                open.abort.call.start(async { (Call::Abort, attempt.await) });
            }
            _ if self.ordered.in_flight() > 0 || !may_resume => {}
            Stage::Aborted | Stage::Replaced => {
                if std::mem::replace(&mut open.abort.stage, Stage::Replaced) == Stage::Aborted {
                    let id = open.identity.of_turn(open.turn);
                    self.ordered =
                        transactional_producer(&self.settings, self.batch_bytes, &id, &self.wake)?;
                }
                let greeting = self.ordered.lookup(&open.identity.topic);
                let attempt = self.ordered.call(Call::Init);
                open.abort.call.start(async {
                    let _ = tokio::task::spawn_blocking(greeting).await;
                    (Call::Init, attempt.await)
                });
            }
            Stage::Initialized => {
                open.abort = Abort { has_fenced: true, ..Abort::default() };
                for pending in open.reopen() {
                    self.bytes += pending.bytes;
                    self.backed_up.insert(pending.lane);
                    self.lanes[pending.lane].waiting.push_back(Box::new(pending));
                }
                for &index in &self.backed_up {
                    self.lanes[index].waiting.make_contiguous().sort_by_key(|each| each.order);
                }
                return Ok(true);
            }
        }
        Ok(false)
    }
}
