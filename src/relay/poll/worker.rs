//! One session of a polling worker: lease, publish, mark.
//!
//! Only the *keeper*, the longest-serving worker, parks events and sends them again. While any is
//! parked it takes every key, since it alone knows which are closed. Another worker that meets a bad
//! event gives its rows back and rests, so that they come to the keeper.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::claims::Claims;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::metrics::{self, METRICS, Role};
use crate::postgres::catalog;
use crate::postgres::crew::{self, Crew, State};
use crate::postgres::lease::{Claimant, Queue, Settings};
use crate::postgres::link::Link;
use crate::postgres::sql::Sql;
use crate::postgres::state::{self, Activity, Leader};
use crate::relay::delivery::Delivery;
use crate::relay::delivery::cleanup::Cleanup;
use crate::relay::gauges::Gauges;
use crate::relay::{self, Memory};
use crate::shutdown::Shutdown;
use crate::source::Catalog;
use crate::task::Task;

const ROUND: Duration = Duration::from_secs(1);

struct Round {
    crew: Crew,
    activity: Option<Activity>,
    catalog: Catalog,
}

pub struct Worker<'a> {
    config: &'a Config,
    settings: Settings,
    name: String,
    owner: String,
    leader: Rc<Leader>,
    catalog: Catalog,
    queues: Vec<Queue>,
    /// `None` once it has given up the rows that it has not read.
    claims: Option<Claims>,
    delivery: Delivery,
    crew: Crew,
    state: State,
    /// The session ends once what is in flight has its verdict.
    is_ending: bool,
    round: Task<Result<Round>>,
    round_due: Instant,
    gauges: Gauges,
}

impl<'a> Worker<'a> {
    pub async fn join(
        config: &'a Config,
        settings: Settings,
        memory: &mut Memory,
    ) -> Result<Worker<'a>> {
        let (database, slot) = (config.database()?, &config.names.slot);
        let sql = Sql::connect(database).await?;
        memory.has_connected = true;
        let catalog = super::prepare(&sql, config).await?;
        let mut link = Link::connect(database).await?;
        let queues = super::queues(&mut link, &catalog, config).await?;
        let identity = &mut memory.worker;
        if let Some(owner) = &identity.last_owner {
            release(&mut link, &queues, owner, &settings).await?;
        }
        let owner = identity.next_owner();
        identity.last_owner = Some(owner.clone());
        let (name, rests) = (identity.name.clone(), identity.rests_until > Some(Instant::now()));
        let cleanup = Cleanup::open(config, database, &catalog, Some(&owner)).await?;

        let crew =
            crew::report(&sql, slot, &name, if rests { State::Resting } else { State::Working })
                .await?;
        let leader = Rc::new(match crew.is_kept_by(&name) {
            true => Leader::claim(sql, slot).await?.0,
            false => Leader::onlooker(sql, slot),
        });
        queues.iter().filter_map(Queue::slowness).for_each(|warning| tracing::warn!("{warning}"));
        let worker = Worker {
            delivery: Delivery::at_least_once(config, &leader, cleanup, memory).await?,
            claims: Some(Claims::new(link, queues.clone(), settings).await?),
            config,
            settings,
            name,
            owner,
            leader,
            catalog,
            queues,
            crew,
            state: State::Working,
            is_ending: false,
            round: Task::default(),
            round_due: Instant::now() + ROUND,
            gauges: Gauges::default(),
        };
        METRICS.set_role(Role::Leader);
        tracing::info!("polling {} as {}", worker.catalog.table_names().join(", "), worker.owner);
        Ok(worker)
    }

    pub async fn run(mut self, shutdown: &Shutdown, memory: &mut Memory) -> Result<()> {
        let mut tick = relay::ticks();
        while !(self.is_ending && self.is_quiet()) {
            let may_read = self.delivery.has_room();
            let share = if self.delivery.parking.parked() > 0 {
                Some((0, 1))
            } else {
                self.crew.share(&self.name)
            };
            let claimant = share.filter(|_| !self.is_ending).map(|share| Claimant {
                owner: &self.owner,
                share,
                slot: &self.config.names.slot,
                epoch: self.leader.epoch(),
            });
            let rows = async {
                match &mut self.claims {
                    Some(claims) if may_read => claims.receive(claimant).await,
                    _ => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                worked = self.delivery.work(!self.is_ending, memory) => worked?,
                round = self.round.finished() => self.finish_round(round?, memory),
                _ = tick.tick() => self.tick(shutdown, memory)?,
                received = rows => received.and_then(|()| self.read_rows())?,
            }
        }
        self.leave(shutdown).await
    }

    fn is_quiet(&self) -> bool {
        self.delivery.is_quiet()
            && !self.round.is_running()
            && self.claims.as_ref().is_none_or(|claims| !claims.is_busy())
    }

    fn read_rows(&mut self) -> Result<()> {
        let Some(claims) = &mut self.claims else { return Ok(()) };
        self.delivery.publisher.read_clock();
        while self.delivery.has_room()
            && let Some(event) = claims.next()?
        {
            self.delivery.submit(event, claims.claimed_at());
        }
        Ok(())
    }

    fn tick(&mut self, shutdown: &Shutdown, memory: &mut Memory) -> Result<()> {
        self.delivery.tick(memory)?;
        self.gauges.show_delivery(&self.delivery, true);
        self.is_ending |= shutdown.is_requested();

        let unread = self.claims.as_ref().filter(|claims| claims.is_busy()).map(Claims::claimed_at);
        let oldest = self.delivery.oldest_time().or(unread);
        let grace = self.config.publishing()?.topic_grace;
        let waited =
            Duration::from_micros(oldest.map_or(0, |time| (metrics::now() - time).max(0)) as u64);
        let is_stalled = waited > self.settings.lease / 2;
        if self.delivery.parking.is_stuck() && !self.leader.leads() {
            memory.worker.rests_until = Some(Instant::now() + 3 * grace + 10 * ROUND);
            (self.claims, self.is_ending) = (None, true);
        } else if is_stalled || self.delivery.halt().is_some() {
            (self.claims, self.is_ending) = (None, true);
        }
        let rests = memory.worker.rests_until > Some(Instant::now()) && !self.leader.leads();
        // The keeper stays the keeper while it waits out a topic's grace.
        self.state =
            match is_stalled && waited > grace + 3 * ROUND && !self.delivery.publisher.is_idle() {
                true => State::Stalled,
                _ if rests || self.is_ending => State::Resting,
                _ => State::Working,
            };
        if Instant::now() >= self.round_due && !self.round.is_running() {
            self.start_round();
        }
        Ok(())
    }

    fn start_round(&mut self) {
        let (leader, names) = (self.leader.clone(), self.config.names.clone());
        let (name, state) = (self.name.clone(), self.state);
        self.round.start(async move {
            let sql = &leader.sql;
            if !state::read(sql, &names.slot).await?.is_some_and(|record| record.source.polled) {
                return Err(Error::outage("the relay's record has changed"));
            }
            Ok(Round {
                crew: crew::report(sql, &names.slot, &name, state).await?,
                activity: if leader.leads() { Some(leader.activity().await?) } else { None },
                catalog: catalog::read(sql, &names).await?,
            })
        });
    }

    fn finish_round(&mut self, round: Round, memory: &mut Memory) {
        memory.recovered();
        self.round_due = Instant::now() + ROUND;
        if let Some(activity) = round.activity {
            self.delivery.parking.has_requests = activity.has_requests;
            self.gauges.note_parked(activity.oldest_parked_micros);
        }
        let shapes = |catalog: &Catalog| {
            catalog
                .tables
                .iter()
                .map(|table| (table.relation.clone(), table.indexes.clone()))
                .collect::<Vec<_>>()
        };
        self.is_ending |= round.crew.is_kept_by(&self.name) != self.leader.leads()
            || shapes(&round.catalog) != shapes(&self.catalog);
        self.crew = round.crew;
        if !self.is_ending && self.state == State::Resting {
            // The others answer for the events.
            METRICS.current_at.store(metrics::now(), Relaxed);
        }
    }

    async fn leave(self, shutdown: &Shutdown) -> Result<()> {
        let mut link = Link::connect(self.config.database()?).await?;
        release(&mut link, &self.queues, &self.owner, &self.settings).await?;
        if shutdown.is_requested() || self.delivery.halt().is_some() {
            crew::leave(&self.leader.sql, &self.config.names.slot, &self.name).await?;
            self.delivery.halt().cloned().map_or(Ok(()), Err)?;
            tracing::info!("stopped; Kafka acknowledged {} events", self.delivery.acknowledged);
        }
        Ok(())
    }
}

async fn release(
    link: &mut Link,
    queues: &[Queue],
    owner: &str,
    settings: &Settings,
) -> Result<()> {
    let statements: String = queues.iter().map(|queue| queue.release(owner, settings)).collect();
    match link.run(&statements).await {
        // They run out by themselves.
        Err(error) if error.is(crate::postgres::link::LOCKED) => Ok(()),
        outcome => outcome.map(drop),
    }
}
