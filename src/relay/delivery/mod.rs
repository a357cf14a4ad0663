//! Sees each event through to Kafka or to the parking table, and its row through its clean-up, and
//! knows how far that has got. Both sources feed it.

mod batch;
pub mod cleanup;
mod commit;
pub mod parking;
mod purge;
mod replay;
mod resume;
mod retries;

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

pub use self::batch::Settings as ExactlyOnce;
use self::batch::{Batch, Phase};
use self::cleanup::{Cleanup, Fate};
use self::parking::{Origin, Parking, Receipt};
use self::replay::Replay;
pub use self::resume::Holder;
use self::resume::Resumed;
use super::Memory;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::position::Progress;
use crate::postgres::parked;
use crate::postgres::state::Leader;
use crate::protocol::pgoutput::Transaction;
use crate::publisher::{Publisher, Standing, Verdict};
use crate::route::Event;
use crate::route::Plan;
use crate::task::{self, Task};

/// Bounds the bookkeeping for events that have overtaken one on another topic.
const MAX_SPAN: usize = 200_000;

pub struct Delivery {
    pub publisher: Publisher<Origin>,
    checkpoint: Checkpoint,
    pub parking: Parking,
    cleanup: Cleanup<Origin>,
    leader: Rc<Leader>,
    chore: Task<Result<parking::Done>>,
    /// These four are for exactly-once delivery.
    batch: Option<Batch>,
    gathering: Task<()>,
    replay: Option<Replay>,
    staged: Vec<(Receipt, Event)>,
    pub acknowledged: u64,
}

impl Delivery {
    pub async fn at_least_once(
        config: &Config,
        leader: &Rc<Leader>,
        cleanup: Cleanup<Origin>,
        memory: &Memory,
    ) -> Result<Delivery> {
        if leader.leads() {
            resume::at_least_once(leader).await?;
        }
        Delivery::new(
            config,
            leader,
            cleanup,
            Publisher::new(config.publishing()?, memory.kafka, None)?,
        )
        .await
    }

    pub async fn exactly_once(
        config: &Config,
        settings: &ExactlyOnce,
        leader: &Rc<Leader>,
        holder: &Holder,
        mut cleanup: Cleanup<Origin>,
        memory: &mut Memory,
    ) -> Result<Delivery> {
        let Resumed { publisher, mut position, skipping } =
            resume::exactly_once(config, settings, leader, holder, memory).await?;
        let released: Vec<Vec<u8>> =
            position.released.drain(..).filter_map(|digest| hex::decode(digest).ok()).collect();
        conclude_releases(config, leader, &mut cleanup, &released).await?;
        let unpublished = match config.cleanup.is_on() && skipping.is_some() {
            true => parked::unpublished_ids(&leader.sql, &leader.slot).await?,
            false => HashSet::new(),
        };
        Ok(Delivery {
            batch: Some(Batch::new(position, settings)),
            replay: skipping.map(|skipping| Replay::new(skipping, holder.witness, unpublished)),
            ..Delivery::new(config, leader, cleanup, publisher).await?
        })
    }

    async fn new(
        config: &Config,
        leader: &Rc<Leader>,
        cleanup: Cleanup<Origin>,
        mut publisher: Publisher<Origin>,
    ) -> Result<Delivery> {
        Ok(Delivery {
            parking: Parking::open(config, leader, &mut publisher).await?,
            publisher,
            checkpoint: Checkpoint::default(),
            cleanup,
            leader: leader.clone(),
            chore: Task::default(),
            batch: None,
            gathering: Task::default(),
            replay: None,
            staged: Vec::new(),
            acknowledged: 0,
        })
    }

    pub fn has_room(&self) -> bool {
        let fits = match &self.batch {
            // Nothing settles before the batch ends, and its own limit bounds what it holds.
            Some(batch) => {
                batch.phase == Phase::Open
                    && self.publisher.has_room(0)
                    && !self.parking.is_overfull()
            }
            None => {
                self.publisher.has_room(self.parking.held_bytes())
                    && self.checkpoint.span() < MAX_SPAN
            }
        };
        fits && self.cleanup.has_room() && self.halt().is_none()
    }

    /// An event from the log. `time` is when it was committed.
    pub fn submit_logged(
        &mut self,
        event: Event,
        time: i64,
        transaction: Option<Transaction>,
    ) -> Result<()> {
        let Some(replay) = &mut self.replay else {
            self.admit(event, time, transaction);
            return Ok(());
        };
        let (rows, is_over) = replay.event(&event, transaction, || self.cleanup.target(&event))?;
        for (row, xid) in rows {
            let receipt = Receipt { ticket: self.checkpoint.issue(time), xid: Some(xid) };
            self.cleanup.push(Origin::Source(receipt), row, receipt.xid, Fate::Published);
        }
        if let (Some(replay), Some(batch)) = (self.replay.take_if(|_| is_over), &mut self.batch) {
            batch.resume_after(replay.events_seen());
        }
        Ok(())
    }

    /// A row from the table. `time` is when it was read.
    pub fn submit(&mut self, event: Event, time: i64) {
        self.admit(event, time, None);
    }

    fn admit(&mut self, event: Event, time: i64, transaction: Option<Transaction>) {
        let receipt =
            Receipt { ticket: self.checkpoint.issue(time), xid: transaction.map(|t| t.xid) };
        if let Some(batch) = &mut self.batch {
            batch.add(&event, transaction);
        }
        if self.parking.was_discarded(&event) {
            return self.clean_up(Origin::Source(receipt), &event, Fate::Parked);
        }
        self.publisher.submit(event, Origin::Source(receipt), Standing::New);
        self.take_verdicts();
    }

    /// Everything in the log before `position` has been submitted.
    pub fn mark(&mut self, position: Lsn) -> Result<()> {
        if let Some(replay) = &self.replay {
            if !replay.boundary(position)? {
                return Ok(());
            }
            self.replay = None;
        }
        self.batch.iter_mut().for_each(Batch::boundary);
        self.checkpoint.mark(position);
        Ok(())
    }

    /// No more is waiting to be read, so a batch gains little by staying open.
    pub fn hurry(&mut self) {
        let Some(batch) = &mut self.batch else { return };
        match batch.free_until() {
            Some(_) if self.gathering.is_running() => {}
            // The sleep can overrun, which is worth it only when events come close together.
            Some(until) if self.publisher.is_committing() => {
                self.gathering.start(task::sleep_finely(until))
            }
            _ => {
                self.gathering = Task::default();
                batch.seal();
            }
        }
    }

    /// The position that a replay was skipping to.
    pub fn replay_goal(&self) -> Option<&Progress> {
        self.replay.as_ref().map(Replay::goal)
    }

    /// Every event before this is in Kafka or parked.
    pub fn safe(&self) -> Lsn {
        self.checkpoint.safe()
    }

    /// Nothing is on its way anywhere. Events that the parking limit holds back do not count.
    pub fn is_quiet(&self) -> bool {
        self.batch.as_ref().is_none_or(Batch::is_empty)
            && self.publisher.is_idle()
            && self.parking.is_quiet()
            && self.cleanup.is_idle()
            && !self.uses_sql()
    }

    /// The cause, once nothing more will be delivered before a bad event that may not be parked.
    pub fn halted(&self) -> Option<&Error> {
        self.halt().filter(|_| self.is_quiet() || (self.batch.is_some() && !self.uses_sql()))
    }

    /// Gives up what has not reached its commit.
    pub async fn abandon(&mut self) {
        self.publisher.abandon().await;
        self.take_verdicts();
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
    pub async fn work(&mut self, may_release: bool, memory: &mut Memory) -> Result<()> {
        self.advance_batch()?;
        let is_open = self.batch.as_ref().is_none_or(|batch| batch.phase == Phase::Open);
        let may_release = may_release && is_open && self.halt().is_none();
        if !self.chore.is_running()
            && let Some(chore) =
                self.parking.next_chore(&self.leader, may_release, self.batch.is_none())
        {
            self.chore.start(chore);
        }
        tokio::select! {
            biased;
            ready = self.publisher.ready() => ready.and_then(|()| self.tick(memory))?,
            () = self.gathering.finished() => self.hurry(),
            done = self.chore.finished() => self.finish_chore(done?),
            cleaned = self.cleanup.work() => cleaned?.into_iter().for_each(|origin| self.settle(origin)),
        }
        self.take_verdicts();
        self.advance_batch()
    }

    /// Call it ten times a second.
    pub fn tick(&mut self, memory: &mut Memory) -> Result<()> {
        let advanced = self.publisher.advance();
        memory.kafka = self.publisher.lessons();
        self.take_verdicts();
        self.batch.iter_mut().for_each(Batch::seal_if_old);
        advanced
    }

    fn finish_chore(&mut self, done: parking::Done) {
        // Reopening a key relies on knowing every event that waits on it.
        self.take_verdicts();
        self.publisher.read_clock();
        self.note_chore(&done);
        let parked = self.parking.finish(done, &mut self.publisher);
        let Some(batch) = &mut self.batch else {
            return parked.iter().for_each(|(receipt, event)| {
                self.clean_up(Origin::Source(*receipt), event, Fate::Parked)
            });
        };
        self.staged.extend(parked);
        if !self.publisher.is_idle() {
            batch.touch();
            batch.seal();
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

/// Removes the parked events that Kafka has, which the last instance may not have got to.
async fn conclude_releases(
    config: &Config,
    leader: &Leader,
    cleanup: &mut Cleanup<Origin>,
    digests: &[Vec<u8>],
) -> Result<()> {
    while !digests.is_empty()
        && let page @ [_, ..] = &parked::with_digests(leader, digests).await?[..]
    {
        for stored in page {
            let plan = Arc::new(Plan::or_unroutable(&config.routing, stored.relation.clone()));
            cleanup.add(
                Origin::Parked(stored.seq),
                &Event { plan, row: stored.row.clone() },
                None,
                Fate::Released,
            );
        }
        while !cleanup.is_idle() {
            cleanup.work().await?;
        }
        parked::conclude(leader, &page.iter().map(|stored| stored.seq).collect::<Vec<_>>(), &[])
            .await?;
    }
    Ok(())
}
