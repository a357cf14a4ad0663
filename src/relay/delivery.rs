//! Sees each event through to Kafka or to the parking table, and its row through its clean-up, and
//! knows how far that has got. Both sources feed it.

use std::rc::Rc;

use super::Memory;
use super::cleanup::{Cleanup, Fate};
use super::parking::{self, Origin, Parking, Receipt};
use super::task::Task;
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
    cleanup: Cleanup<Origin>,
    leader: Rc<Leader>,
    chore: Task<Result<parking::Done>>,
    pub acknowledged: u64,
}

impl Delivery {
    pub async fn new(
        config: &Config,
        leader: &Rc<Leader>,
        cleanup: Cleanup<Origin>,
        memory: &Memory,
    ) -> Result<Delivery> {
        let mut publisher = Publisher::new(config.publishing()?, memory.kafka_has_worked)?;
        Ok(Delivery {
            parking: Parking::open(config, leader, &mut publisher).await?,
            publisher,
            checkpoint: Checkpoint::default(),
            cleanup,
            leader: leader.clone(),
            chore: Task::default(),
            acknowledged: 0,
        })
    }

    pub fn has_room(&self) -> bool {
        self.publisher.has_room(self.parking.held_bytes())
            && self.checkpoint.span() < MAX_SPAN
            && self.cleanup.has_room()
            && self.halt().is_none()
    }

    /// `time` is when it was committed or, for a row from the table, read.
    pub fn submit(&mut self, event: Event, time: i64, xid: Option<u32>) {
        let origin = Origin::Source(Receipt { ticket: self.checkpoint.issue(time), xid });
        if self.parking.was_discarded(&event) {
            return self.clean_up(origin, &event, Fate::Parked);
        }
        self.publisher.submit(event, origin, Standing::New);
        self.take_verdicts();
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
        self.publisher.is_idle()
            && self.parking.is_quiet()
            && self.cleanup.is_idle()
            && !self.uses_sql()
    }

    pub fn uses_sql(&self) -> bool {
        self.chore.is_running()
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

    /// Waits for one answer from either server, and acts on it. Cancel-safe.
    pub async fn work(&mut self, may_release: bool) -> Result<()> {
        if !self.chore.is_running()
            && let Some(chore) =
                self.parking.next_chore(&self.leader, may_release && self.halt().is_none())
        {
            self.chore.start(chore);
        }
        tokio::select! {
            biased;
            () = self.publisher.ready() => self.publisher.advance()?,
            done = self.chore.finished() => self.finish_chore(done?),
            cleaned = self.cleanup.work() => cleaned?.into_iter().for_each(|origin| self.settle(origin)),
        }
        self.take_verdicts();
        Ok(())
    }

    /// Call it at least once a second.
    pub fn tick(&mut self, memory: &mut Memory) -> Result<()> {
        self.publisher.advance()?;
        self.take_verdicts();
        memory.kafka_has_worked = self.publisher.has_worked();
        Ok(())
    }

    fn finish_chore(&mut self, done: parking::Done) {
        // Reopening a key relies on knowing every event that waits on it.
        self.take_verdicts();
        self.publisher.read_clock();
        for (receipt, event) in self.parking.finish(done, &mut self.publisher) {
            self.clean_up(Origin::Source(receipt), &event, Fate::Parked);
        }
    }

    fn take_verdicts(&mut self) {
        while let Some(verdict) = self.publisher.next_verdict() {
            match verdict {
                Verdict::Acknowledged(origin @ Origin::Source(_), event) => {
                    self.acknowledged += 1;
                    self.clean_up(origin, &event, Fate::Published);
                }
                Verdict::Acknowledged(origin, event) => {
                    self.clean_up(origin, &event, Fate::Released)
                }
                Verdict::Rejected(Origin::Source(receipt), rejection) => {
                    self.parking.hold(receipt, *rejection)
                }
                Verdict::Rejected(Origin::Parked(seq), rejection) => {
                    self.parking.released(seq, Err(rejection.reason));
                }
            }
        }
    }

    fn clean_up(&mut self, origin: Origin, event: &Event, fate: Fate) {
        let xid = match origin {
            Origin::Source(receipt) => receipt.xid,
            Origin::Parked(_) => None,
        };
        if let Some(origin) = self.cleanup.add(origin, event, xid, fate) {
            self.settle(origin);
        }
    }

    fn settle(&mut self, origin: Origin) {
        match origin {
            Origin::Source(receipt) => self.checkpoint.settle(receipt.ticket),
            Origin::Parked(seq) => self.parking.released(seq, Ok(())),
        }
    }
}
