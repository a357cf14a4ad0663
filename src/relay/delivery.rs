//! Sees each event through to Kafka or to the parking table, and knows how far that has got.

use std::rc::Rc;

use super::parking::{self, Chore, Origin, Parking};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::postgres::state::Leader;
use crate::publisher::{Publisher, Standing, Verdict};
use crate::route::Event;

/// Bounds the bookkeeping for events that have overtaken one on another topic.
const MAX_SPAN: usize = 200_000;

pub struct Delivery {
    pub publisher: Publisher<Origin>,
    checkpoint: Checkpoint,
    pub parking: Parking,
    pub acknowledged: u64,
}

impl Delivery {
    pub async fn new(config: &Config, leader: &Leader, kafka_has_worked: bool) -> Result<Delivery> {
        let mut publisher = Publisher::new(config.publishing()?, kafka_has_worked)?;
        let parking = Parking::open(config, leader, &mut publisher).await?;
        Ok(Delivery { publisher, checkpoint: Checkpoint::default(), parking, acknowledged: 0 })
    }

    pub fn has_room(&self) -> bool {
        self.publisher.has_room(self.parking.held_bytes())
            && self.checkpoint.span() < MAX_SPAN
            && self.halt().is_none()
    }

    /// `time` is when it was committed or, for a row from the table, read.
    pub fn submit(&mut self, event: Event, time: i64) {
        if !self.parking.was_discarded(&event) {
            self.publisher.submit(
                event,
                Origin::Source(self.checkpoint.issue(time)),
                Standing::New,
            );
            self.take_verdicts();
        }
    }

    pub fn mark(&mut self, position: Lsn) {
        self.checkpoint.mark(position);
    }

    /// Every event before this is in Kafka or parked.
    pub fn safe(&self) -> Lsn {
        self.checkpoint.safe()
    }

    /// Nothing is on its way anywhere. Events that the parking limit holds back do not count.
    pub fn is_quiet(&self) -> bool {
        self.publisher.is_idle() && self.parking.is_quiet()
    }

    /// Every submitted event is in Kafka or parked.
    pub fn is_settled(&self) -> bool {
        self.checkpoint.span() == 0
    }

    pub fn oldest_time(&self) -> Option<i64> {
        self.checkpoint.oldest_time()
    }

    pub fn halt(&self) -> Option<&Error> {
        self.parking.halt.as_ref()
    }

    pub fn advance(&mut self) -> Result<()> {
        self.publisher.advance()?;
        self.take_verdicts();
        Ok(())
    }

    pub fn next_chore(&mut self, leader: &Rc<Leader>, may_release: bool) -> Option<Chore> {
        self.parking.next_chore(leader, may_release)
    }

    pub fn finish_chore(&mut self, done: parking::Done) {
        // Reopening a key relies on knowing every event that waits on it.
        self.take_verdicts();
        self.publisher.read_clock();
        for ticket in self.parking.finish(done, &mut self.publisher) {
            self.checkpoint.settle(ticket);
        }
        self.take_verdicts();
    }

    fn take_verdicts(&mut self) {
        while let Some(verdict) = self.publisher.next_verdict() {
            match verdict {
                Verdict::Acknowledged(Origin::Source(ticket)) => {
                    self.acknowledged += 1;
                    self.checkpoint.settle(ticket);
                }
                Verdict::Rejected(Origin::Source(ticket), rejection) => {
                    self.parking.hold(ticket, *rejection);
                }
                Verdict::Acknowledged(Origin::Parked(seq)) => self.parking.released(seq, Ok(())),
                Verdict::Rejected(Origin::Parked(seq), rejection) => {
                    self.parking.released(seq, Err(rejection.reason));
                }
            }
        }
    }
}
