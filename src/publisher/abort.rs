//! Ends a spoiled Kafka transaction, and has its events sent again by a new producer.
//!
//! The old one would lose events. At an abort librdkafka takes back the sequence numbers of unanswered
//! batches, and a broker that did store one acknowledges its successor as a repeat, storing nothing.
//! A new producer has a new epoch. But getting that fences, so the caller must then show again that
//! it leads.

use std::time::Duration;

use tokio::task::JoinHandle;

use super::Publisher;
use super::transaction::transactional_producer;
use crate::error::Result;
use crate::kafka::producer::Producer;
use crate::kafka::transactions::{Answer, Call};
use crate::task::Task;

/// librdkafka asks for an epoch again whenever metadata arrives, or else after this long.
const PRODDING: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Unaborted,
    Unanswered,
    Aborted,
    Replaced,
    Initialized,
}

#[derive(Default)]
pub struct Abort {
    pub stage: Stage,
    pub call: Task<(Call, Result<Answer>)>,
    refresh: Option<JoinHandle<()>>,
    has_fenced: bool,
}

impl Abort {
    fn start<T: Send + Sync + 'static>(&mut self, call: Call, producer: &Producer<T>) {
        let attempt = producer.call(call);
        self.call.start(async move { (call, attempt.await) });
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
                || self.transaction.as_ref().is_some_and(|t| t.abort.stage < Stage::Aborted)
            {
                self.advance()?;
                self.ready().await?;
            }
            Result::<()>::Ok(())
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), abort).await;
    }

    /// Takes the next step, and returns true once the transaction's events are back in their lanes.
    /// `resumed` is how long ago the pause after the failure ended, if it has.
    pub(super) fn start_over(&mut self, resumed: Option<Duration>) -> Result<bool> {
        let Some(open) = &mut self.transaction else { return Ok(false) };
        match open.abort.stage {
            _ if open.abort.call.is_running() => {
                if resumed.is_some_and(|time| time < PRODDING)
                    && open.abort.refresh.as_ref().is_none_or(JoinHandle::is_finished)
                {
                    let refresh = self.ordered.refresh(&open.identity.topic);
                    open.abort.refresh = Some(tokio::task::spawn_blocking(refresh));
                }
            }
            Stage::Unaborted => open.abort.start(Call::Abort, &self.ordered),
            Stage::Unanswered if resumed.is_none() => open.abort.start(Call::Abort, &self.ordered),
            _ if resumed.is_none() => {}
            _ if self.ordered.in_flight() > 0 => self.ordered.recall(true),
            Stage::Unanswered | Stage::Aborted | Stage::Replaced => {
                if std::mem::replace(&mut open.abort.stage, Stage::Replaced) < Stage::Replaced {
                    let id = open.identity.of_turn(open.turn);
                    self.ordered =
                        transactional_producer(&self.settings, self.batch_bytes, &id, &self.wake)?;
                }
                open.abort.start(Call::Init, &self.ordered);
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
