//! Takes a sealed batch through staging and its commit.

use super::Delivery;
use super::batch::{Phase, Staging};
use super::cleanup::Fate;
use super::parking::{Done, Origin};
use crate::error::{Error, Result};
use crate::postgres::staging;

impl Delivery {
    /// Does what the batch is ready for. Call it after anything that may have changed that.
    pub(super) fn advance_batch(&mut self) -> Result<()> {
        let Some(batch) = &mut self.batch else { return Ok(()) };
        let leader = self.leader.clone();
        match self.publisher.take_closing() {
            // One that was acknowledged might be rejected next time, and be parked out of order.
            Some(false) if batch.staging != Staging::None => {
                return Err(Error::outage(format!(
                    "Kafka did not commit: {}",
                    self.publisher.trouble()
                )));
            }
            Some(false) => {
                batch.phase = Phase::Sealed;
                if std::mem::take(&mut batch.has_releases) {
                    batch.position.released.clear();
                }
            }
            Some(true) if batch.staging != Staging::None => batch.phase = Phase::Concluding,
            Some(true) => batch.reopen(),
            None => {}
        }
        if self.chore.is_running() || self.parking.halt.is_some() {
            return Ok(());
        }
        let parkings = batch.position.parkings;
        match batch.phase {
            Phase::Open | Phase::Closed => {}
            Phase::Concluding if self.publisher.is_committing() => {}
            Phase::Concluding => {
                self.chore.start(async move {
                    staging::conclude(&leader, parkings, None).await.map(|()| Done::Unstaged)
                });
            }
            // As in `resume`: a successor has either shown by now, or fences later.
            Phase::Sealed if self.publisher.take_fencing() => {
                self.chore.start(async move { leader.activity().await.map(|_| Done::Step) });
            }
            Phase::Sealed if self.parking.holds_events() => {
                if self.publisher.all_acknowledged().is_none() {
                    // An earlier event may yet be rejected.
                } else if std::mem::replace(&mut batch.staging, Staging::Partial) != Staging::None {
                    self.chore.start(self.parking.write_in_order(&leader));
                } else {
                    batch.position.parkings += 1;
                    self.chore.start(async move {
                        staging::stage(&leader, parkings + 1).await.map(|()| Done::Step)
                    });
                }
            }
            Phase::Sealed if batch.staging == Staging::Partial => {
                batch.staging = Staging::Whole;
                self.chore
                    .start(async move { staging::complete(&leader).await.map(|()| Done::Step) });
            }
            Phase::Sealed => {
                if self.parking.has_page_out() {
                    let Some(events) = self.publisher.all_acknowledged() else { return Ok(()) };
                    let mut released = events
                        .iter()
                        .filter(|pending| matches!(pending.ticket, Origin::Parked(_)))
                        .peekable();
                    if released.peek().is_some() {
                        batch.has_releases = true;
                        batch.position.released =
                            released.map(|pending| hex::encode(pending.event.digest())).collect();
                    }
                }
                if self.publisher.is_sent() {
                    batch.phase = Phase::Closed;
                    self.publisher.close_transaction(
                        &serde_json::to_vec(&batch.position).unwrap_or_default(),
                    );
                }
            }
        }
        Ok(())
    }

    /// Notes a chore that bears on the batch.
    pub(super) fn note_chore(&mut self, done: &Done) {
        let Some(batch) = &mut self.batch else { return };
        match done {
            Done::Concluded { .. } => batch.position.released.clear(),
            Done::Unstaged => {
                batch.reopen();
                for (receipt, event) in std::mem::take(&mut self.staged) {
                    self.clean_up(Origin::Source(receipt), &event, Fate::Parked);
                }
            }
            _ => {}
        }
    }
}
