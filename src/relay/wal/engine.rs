//! The loop that runs while the slot is held. One thread does everything, one [`Engine::turn`] at
//! a time, so nothing is locked and no event crosses a channel.

use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, Interval};

use super::feed::Feed;
use super::inspection::{Findings, Inspection};
use super::start::Hold;
use super::witness::Witness;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::postgres::catalog;
use crate::postgres::state::Leader;
use crate::postgres::stream::{Item, Stream};
use crate::protocol::replication;
use crate::relay::Memory;
use crate::relay::delivery::Delivery;
use crate::relay::delivery::cleanup::Cleanup;
use crate::relay::gauges::Gauges;
use crate::row::Relation;
use crate::shutdown::Shutdown;
use crate::source::{Catalog, Source, Unseen};
use crate::task::Task;

const INSPECTION_INTERVAL: Duration = Duration::from_secs(1);

enum Done {
    Inspection(Findings),
    Catalog(Catalog),
}

pub struct Engine<'a> {
    config: &'a Config,
    pub shutdown: &'a Shutdown,
    memory: &'a mut Memory,
    stream: Stream,
    walsender_pid: i32,
    feed: Feed,
    /// A changed relation. Reading waits until the catalog has been asked about it.
    changed: Option<(u32, Relation)>,
    pub delivery: Delivery,
    /// Events were submitted since the last position.
    has_events: bool,
    leader: Rc<Leader>,
    job: Task<Result<Done>>,
    source: Source,
    /// Rows that bypassed the log, and the record to store once they are published.
    pub unseen: Option<(Vec<Unseen>, Source)>,
    witness: Witness,
    confirmed: Lsn,
    /// `None` until the first has ended.
    inspection_due: Option<Instant>,
    failover_warning: Option<&'static str>,
    tick: Interval,
    gauges: Gauges,
}

impl<'a> Engine<'a> {
    pub async fn new(
        config: &'a Config,
        shutdown: &'a Shutdown,
        memory: &'a mut Memory,
        mut hold: Hold,
    ) -> Result<Engine<'a>> {
        let leader = Rc::new(hold.leader);
        let open = async {
            let cleanup = Cleanup::open(config, &hold.database, &hold.catalog, None).await?;
            match &config.exactly_once {
                Some(settings) => {
                    Delivery::exactly_once(config, settings, &leader, &hold.holder, cleanup, memory)
                        .await
                }
                None => Delivery::at_least_once(config, &leader, cleanup, memory).await,
            }
        };
        // Exactly-once delivery waits for Kafka here, and the walsender must hear from us meanwhile.
        let delivery = tokio::select! {
            biased;
            delivery = open => delivery?,
            error = hold.stream.keep_alive() => return Err(error),
        };
        Ok(Engine {
            feed: hold.feed,
            delivery,
            config,
            shutdown,
            memory,
            stream: hold.stream,
            walsender_pid: hold.holder.pid,
            changed: None,
            has_events: false,
            leader,
            job: Task::default(),
            source: hold.source,
            unseen: None,
            witness: Witness::new(hold.holder.witness),
            confirmed: Lsn::ZERO,
            inspection_due: None,
            failover_warning: None,
            gauges: Gauges::default(),
            tick: crate::relay::ticks(),
        })
    }

    /// Waits for one thing and handles it. The order of priority is: Kafka's answers, the SQL
    /// connection, the timer, then input, which is the log if `read_log` and else `other`.
    pub async fn turn<T>(
        &mut self,
        read_log: bool,
        other: impl Future<Output = T>,
    ) -> Result<Option<T>> {
        self.start_job();
        let listening = read_log && self.delivery.has_room() && self.changed.is_none();
        self.stream.tend(listening).await?;
        tokio::select! {
            biased;
            worked = self.delivery.work(!self.shutdown.is_requested(), self.memory) => worked?,
            done = self.job.finished() => self.finish_job(done?)?,
            _ = self.tick.tick() => self.on_tick()?,
            received = self.stream.receive(), if listening => received.and_then(|()| self.read_log())?,
            output = other => return Ok(Some(output)),
        }
        match self.delivery.halted() {
            Some(halt) => Err(self.halt(halt.clone()).await),
            _ => Ok(None),
        }
    }

    fn on_tick(&mut self) -> Result<()> {
        self.delivery.tick(self.memory)?;
        self.stream.report_delivered(self.delivery.safe());
        self.gauges.update(self.stream.received(), &self.delivery);
        Ok(())
    }

    fn read_log(&mut self) -> Result<()> {
        let (stopping, now) = (self.shutdown.is_requested(), self.delivery.publisher.read_clock());
        while self.delivery.has_room()
            && (self.stream.in_transaction() || !stopping)
            && let Some(item) = self.stream.next()?
        {
            let event = match item {
                Item::Insert { oid, tuple } => self.feed.insert(oid, tuple)?,
                Item::Logical(message) => self.feed.message(&message),
                Item::Relation { oid, relation } if self.feed.is_news(oid, &relation) => {
                    self.changed = Some((oid, relation));
                    break;
                }
                Item::Relation { oid, relation } => {
                    self.feed.describe(oid, relation).map(|()| None)?
                }
                Item::Position(position) => {
                    self.delivery.mark(position).inspect_err(|_| self.doubt())?;
                    if std::mem::take(&mut self.has_events) {
                        self.witness.note_events(position);
                    }
                    None
                }
            };
            if let Some(event) = event {
                self.has_events = true;
                let transaction = self.stream.transaction();
                let time = transaction.map_or(now, |t| replication::unix_micros(t.committed_at));
                self.delivery
                    .submit_logged(event, time, transaction)
                    .inspect_err(|_| self.doubt())?;
            }
        }
        if !self.stream.is_behind() {
            self.delivery.hurry();
        }
        Ok(())
    }

    /// Has the next session send what this one skipped.
    fn doubt(&mut self) {
        self.memory.doubted = self.delivery.replay_goal().cloned();
    }

    fn start_job(&mut self) {
        if self.job.is_running() {
            return;
        }
        let now = Instant::now();
        if Some(now) >= self.inspection_due {
            let inspection = self.inspection();
            self.job.start(async { inspection.run().await.map(Done::Inspection) });
        } else if self.changed.is_some() {
            let (leader, names) = (self.leader.clone(), self.config.names.clone());
            let read = async move { catalog::read(&leader.sql, &names).await.map(Done::Catalog) };
            self.job.start(read);
        }
    }

    /// The one place where the position to confirm is chosen.
    fn inspection(&self) -> Inspection {
        let safe = self.delivery.safe();
        let witness = self.witness.next(safe);
        let confirm = safe.min(witness.unwrap_or(self.witness.written()));
        Inspection {
            leader: self.leader.clone(),
            names: self.config.names.clone(),
            walsender_pid: self.walsender_pid,
            source: self.source.clone(),
            witness,
            confirm: (confirm > self.confirmed).then_some(confirm),
        }
    }

    fn finish_job(&mut self, done: Done) -> Result<()> {
        match done {
            Done::Inspection(findings) => self.take_findings(findings),
            Done::Catalog(catalog) => {
                self.feed.refresh(catalog);
                if let Some((oid, relation)) = self.changed.take() {
                    self.feed.describe(oid, relation)?;
                }
            }
        }
        Ok(())
    }

    fn take_findings(&mut self, findings: Findings) {
        let now = Instant::now();
        self.inspection_due = Some(now + INSPECTION_INTERVAL);
        self.memory.recovered();
        self.witness.wrote(findings.witness.unwrap_or_default());
        let activity = findings.activity;
        self.gauges.note_inspection(findings.flushed, activity.oldest_parked_micros);
        self.witness.note_transactions(activity.other_transactions, findings.flushed, now.into());
        if let Some(position) = findings.confirm {
            self.confirmed = position;
            self.stream.confirm(position);
        }
        self.delivery.parking.has_requests = activity.has_requests;
        if findings.unseen.is_empty() {
            self.source = findings.source;
        } else {
            self.unseen.get_or_insert((findings.unseen, findings.source));
        }
        if std::mem::replace(&mut self.failover_warning, findings.failover_warning).is_none()
            && let Some(warning) = findings.failover_warning
        {
            tracing::warn!("{warning}");
        }
    }

    /// Relays the log until `done`, or a shutdown, holds between two transactions.
    pub async fn follow(&mut self, done: impl Fn(&Engine<'a>) -> bool) -> Result<()> {
        let shutdown = self.shutdown;
        while self.stream.in_transaction() || !(shutdown.is_requested() || done(self)) {
            self.turn(true, pending::<()>()).await?;
        }
        Ok(())
    }

    pub fn has_inspected(&self) -> bool {
        self.inspection_due.is_some()
    }

    /// The connection answers in order, so an answer that nobody reads would block the next.
    fn is_sql_free(&self) -> bool {
        !self.job.is_running() && !self.delivery.uses_sql()
    }

    /// Relays everything that is committed now.
    pub async fn catch_up(&mut self) -> Result<()> {
        self.wait_until(Engine::is_sql_free).await?;
        let now = crate::postgres::server::read(&self.leader.sql).await?.flushed;
        self.follow(|engine| engine.stream.received() >= now).await
    }

    /// Keeps the slot and the deliveries going, without reading the log, until `done` holds.
    pub async fn wait_until(&mut self, done: impl Fn(&Engine<'a>) -> bool) -> Result<()> {
        while !done(self) {
            self.turn(false, pending::<()>()).await?;
        }
        Ok(())
    }

    /// The same until `work` ends. Returns `None` at a shutdown.
    pub async fn beside<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let mut work = pin!(work);
        while !self.shutdown.is_requested() {
            if let Some(output) = self.turn(false, &mut work).await? {
                return output.map(Some);
            }
        }
        Ok(None)
    }

    /// Changes the record once everything that was submitted is in Kafka or parked.
    pub async fn record(&mut self, change: impl FnOnce(&mut Source)) -> Result<()> {
        self.wait_until(|engine| engine.delivery.is_settled() && engine.is_sql_free()).await?;
        change(&mut self.source);
        self.unseen = None;
        self.leader.store_source(&self.source).await
    }

    /// Waits for what is in flight, confirms it and hangs up.
    pub async fn drain(mut self) -> Result<()> {
        self.wait_until(|engine| engine.delivery.is_quiet() && engine.is_sql_free()).await?;
        self.confirm_and_close().await?;
        if !self.delivery.is_settled() {
            return Err(Error::other(
                "stopped with events that the parking limit holds back; the slot still has them",
            ));
        }
        tracing::info!("stopped; Kafka acknowledged {} events", self.delivery.acknowledged);
        Ok(())
    }

    /// Confirms what came before the bad event, so that a restart does not send that again.
    async fn halt(&mut self, cause: Error) -> Error {
        self.delivery.abandon().await;
        if let Err(error) = self.confirm_and_close().await {
            tracing::warn!("{error}");
        }
        cause
    }

    async fn confirm_and_close(&mut self) -> Result<()> {
        if self.job.is_running() {
            let done = self.job.finished().await?;
            self.finish_job(done)?;
        }
        let findings = self.inspection().run().await?;
        self.take_findings(findings);
        self.stream.close().await
    }
}
