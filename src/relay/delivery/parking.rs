//! Keeps rejected events in the database, and sends them again in their order.
//!
//! A rejected event is *held* in memory, with the slot, until its row is committed. Its key stays
//! closed until the last parked event of that key has been handed to the publisher. Database work
//! is done one [`Chore`] at a time, so what a chore returns is still true when it is acted on.

use std::collections::{HashMap, HashSet, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::retries::Retries;
use crate::backoff::Throttle;
use crate::checkpoint::Ticket;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::metrics::{Fate, METRICS};
use crate::postgres::parked::{self, Stored, Totals};
use crate::postgres::state::Leader;
use crate::publisher::{self, Publisher, Standing};
use crate::rejection::{Cause, Queue, Reason, Rejection};
use crate::route::{self, Event, Plan};

const BATCH_EVENTS: usize = 2_000;
/// This many events are named in the log one by one before it falls back to a line now and then.
const NAMED_EVENTS: u32 = 20;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Stop at a bad event instead of parking it.
    pub halt: bool,
    pub max_events: i64,
    pub max_bytes: i64,
}

/// Stands for an event from the log or the table.
#[derive(Clone, Copy)]
pub struct Receipt {
    pub ticket: Ticket,
    /// The transaction that inserted it, if it came from the log.
    pub xid: Option<u32>,
}

#[derive(Clone, Copy)]
pub enum Origin {
    Source(Receipt),
    Parked(i64),
}

pub type Chore = Pin<Box<dyn Future<Output = Result<Done>>>>;

pub enum Done {
    Added {
        tickets: Vec<Receipt>,
        rejections: Vec<Rejection>,
        added: Totals,
    },
    Page(Vec<Stored>),
    Concluded {
        removed: Totals,
    },
    Loaded(Inventory),
    /// These two are exactly-once delivery's.
    Step,
    Unstaged,
}

pub struct Inventory {
    totals: Totals,
    queues: Vec<Queue>,
    discarded: Vec<(Option<Vec<u8>>, Vec<u8>)>,
}

async fn inventory(leader: &Leader) -> Result<Inventory> {
    parked::serve_requests(leader).await?;
    let (sql, slot) = (&leader.sql, &leader.slot);
    let (totals, queues, discarded) = tokio::try_join!(
        parked::count(sql, slot),
        parked::queues(sql, slot, &[]),
        parked::discarded(sql, slot),
    )?;
    Ok(Inventory { totals, queues, discarded })
}

pub struct Parking {
    settings: Settings,
    /// Otherwise another polling worker does the parking, and this only holds.
    leads: bool,
    routing: Arc<route::Settings>,
    routing_digest: [u8; 32],
    /// The plan of the parked event that was read last.
    plan: Option<Arc<Plan>>,
    totals: Totals,
    held: VecDeque<(Receipt, Rejection)>,
    /// Also counts those that a chore is writing.
    held_bytes: usize,
    /// Digests by event id, which is cheaper to look up than a digest is to make.
    discarded: HashMap<Option<Vec<u8>>, Vec<Vec<u8>>>,
    retries: Retries,
    pub has_requests: bool,
    /// Writing and releasing take turns, so that a busy key cannot starve its own release.
    wrote_last: bool,
    pub halt: Option<Error>,
    named: u32,
    complaints: Throttle,
    limit_complaints: Throttle,
}

impl Parking {
    pub async fn open(
        config: &Config,
        leader: &Leader,
        publisher: &mut Publisher<Origin>,
    ) -> Result<Parking> {
        let limit = config.publishing()?.kafka.max_record_bytes();
        let mut parking = Parking {
            settings: config.parking,
            leads: leader.leads(),
            routing: config.routing.clone(),
            routing_digest: route::digest(&[format!("{:?} {limit}", config.routing).as_bytes()]),
            plan: None,
            totals: Totals::default(),
            held: VecDeque::new(),
            held_bytes: 0,
            discarded: HashMap::new(),
            retries: Retries::default(),
            has_requests: false,
            wrote_last: false,
            halt: None,
            named: 0,
            complaints: Throttle::default(),
            limit_complaints: Throttle::default(),
        };
        if !parking.leads {
            parking.remember(parked::discarded(&leader.sql, &leader.slot).await?);
            return Ok(parking);
        }
        parking.reroute(leader, publisher).await?;
        parking.load(inventory(leader).await?, publisher);
        if parking.totals.events > 0 {
            let count = parking.totals.events;
            tracing::warn!("{count} events are parked; `walpost parked list` shows why");
        }
        Ok(parking)
    }

    /// Under new settings a parked event may have a new topic and key, which new events must not
    /// reach first.
    async fn reroute(&mut self, leader: &Leader, publisher: &mut Publisher<Origin>) -> Result<()> {
        let mut after = 0;
        loop {
            let page = parked::misrouted(leader, &self.routing_digest, after).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.seq;
            let mut queue = |stored| publisher.queue_of(&self.event(stored));
            let moves: Vec<_> = page.iter().map(|stored| (stored.seq, queue(stored))).collect();
            parked::reroute(leader, &self.routing_digest, &moves).await?;
        }
    }

    fn event(&mut self, stored: &Stored) -> Event {
        let plan = match self.plan.take().filter(|plan| plan.relation == stored.relation) {
            Some(plan) => plan,
            None => Arc::new(Plan::or_unroutable(&self.routing, stored.relation.clone())),
        };
        Event { plan: self.plan.insert(plan).clone(), row: stored.row.clone() }
    }

    pub fn parked(&self) -> i64 {
        self.totals.events
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn holds_events(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn has_page_out(&self) -> bool {
        !self.retries.is_quiet()
    }

    /// A whole batch is parked or none of it, so exactly-once delivery can go over the limits.
    pub fn is_overfull(&self) -> bool {
        self.totals.events > self.settings.max_events || self.totals.bytes > self.settings.max_bytes
    }

    /// Events are held that may not be parked.
    pub fn is_stuck(&self) -> bool {
        !self.held.is_empty() && !self.can_write()
    }

    pub fn is_quiet(&self) -> bool {
        (self.held.is_empty() || self.is_stuck()) && self.retries.is_quiet()
    }

    pub fn was_discarded(&self, event: &Event) -> bool {
        if self.discarded.is_empty() {
            return false;
        }
        let id = event.id().map(<[u8]>::to_vec);
        self.discarded.get(&id).is_some_and(|digests| digests.contains(&event.digest().to_vec()))
    }

    pub fn hold(&mut self, ticket: Receipt, rejection: Rejection) {
        if self.settings.halt && self.halt.is_none() {
            self.halt = Some(Error::operator(format!(
                "{rejection}. The slot is held before it. Mend the cause, or set \
                 WALPOST_ON_BAD_EVENT=park to set such events aside"
            )));
        }
        self.held_bytes += publisher::weight(&rejection.event);
        self.held.push_back((ticket, rejection));
    }

    pub fn released(&mut self, seq: i64, outcome: Result<(), Reason>) {
        self.retries.record(seq, outcome);
    }

    fn can_write(&self) -> bool {
        let Settings { halt, max_events, max_bytes } = self.settings;
        self.leads && !halt && self.totals.events < max_events && self.totals.bytes < max_bytes
    }

    pub fn next_chore(
        &mut self,
        leader: &Rc<Leader>,
        may_release: bool,
        may_write: bool,
    ) -> Option<Chore> {
        self.complain_if_full();
        if let Some((delivered, failed)) = self.retries.take_outcomes() {
            let leader = leader.clone();
            return Some(Box::pin(async move {
                let removed = parked::conclude(&leader, &delivered, &failed).await?;
                Ok(Done::Concluded { removed })
            }));
        }
        let release_first = std::mem::take(&mut self.wrote_last) && may_release;
        (release_first.then(|| self.release(leader)).flatten())
            .or_else(|| {
                (may_write && self.holds_events() && self.can_write()).then(|| {
                    self.write(leader, (self.settings.max_events - self.totals.events) as usize)
                })
            })
            .or_else(|| may_release.then(|| self.release(leader)).flatten())
    }

    fn complain_if_full(&mut self) {
        let is_full = self.is_overfull() || self.is_stuck();
        if is_full && self.leads && !self.settings.halt && self.limit_complaints.allows() {
            tracing::error!(
                "the parking limit is reached ({} events, {} bytes), so the slot is held{}. Mend or \
                 discard parked events, or raise WALPOST_PARK_MAX_EVENTS and WALPOST_PARK_MAX_BYTES",
                self.totals.events,
                self.totals.bytes,
                self.held.front().map_or(String::new(), |(_, first)| format!(": {first}")),
            );
        }
    }

    /// An aborted Kafka transaction can have an event rejected after a later one.
    fn sort_held(&mut self) {
        self.held.make_contiguous().sort_by_key(|(receipt, _)| receipt.ticket);
    }

    pub fn write_in_order(&mut self, leader: &Rc<Leader>) -> Chore {
        self.sort_held();
        self.write(leader, BATCH_EVENTS)
    }

    fn write(&mut self, leader: &Rc<Leader>, room: usize) -> Chore {
        let count = self.held.len().min(BATCH_EVENTS).min(room);
        let (tickets, rejections): (Vec<_>, Vec<_>) = self.held.drain(..count).unzip();
        let (leader, routing) = (leader.clone(), self.routing_digest);
        self.wrote_last = true;
        Box::pin(async move {
            let added = parked::add(&leader, &routing, &rejections).await?;
            Ok(Done::Added { tickets, rejections, added })
        })
    }

    fn release(&mut self, leader: &Rc<Leader>) -> Option<Chore> {
        if self.retries.is_quiet() && std::mem::take(&mut self.has_requests) {
            let leader = leader.clone();
            return Some(Box::pin(async move { Ok(Done::Loaded(inventory(&leader).await?)) }));
        }
        let (topic, after, limit) = self.retries.next_page()?;
        let leader = leader.clone();
        Some(Box::pin(async move {
            Ok(Done::Page(parked::releasable(&leader, &topic, after, limit).await?))
        }))
    }

    /// Returns the events that are now parked durably.
    pub fn finish(
        &mut self,
        done: Done,
        publisher: &mut Publisher<Origin>,
    ) -> Vec<(Receipt, Event)> {
        match done {
            Done::Added { tickets, rejections, added } => {
                self.totals.events += added.events;
                self.totals.bytes += added.bytes;
                rejections.iter().for_each(|rejection| self.note_parked(rejection));
                return tickets.into_iter().zip(rejections.into_iter().map(|r| r.event)).collect();
            }
            Done::Concluded { removed } => {
                self.totals.events -= removed.events;
                self.totals.bytes -= removed.bytes;
                if removed.events > 0 && self.totals.events == 0 {
                    tracing::info!("every parked event is now published");
                    self.named = 0;
                }
            }
            Done::Step | Done::Unstaged => {}
            Done::Page(page) => self.submit_page(page, publisher),
            Done::Loaded(inventory) => self.load(inventory, publisher),
        }
        Vec::new()
    }

    fn note_parked(&mut self, rejection: &Rejection) {
        self.held_bytes -= publisher::weight(&rejection.event);
        METRICS
            .tally_of(rejection.event.event_type())
            .count(Fate::Parked, rejection.event.row.as_bytes().len());
        self.retries.schedule(&rejection.queue.topic);
        if rejection.reason.cause != Cause::Behind && self.named < NAMED_EVENTS {
            self.named += 1;
            tracing::warn!("{rejection}. It is parked");
        } else if self.complaints.allows() {
            tracing::warn!("{rejection}. It is parked, as are {} in all", self.totals.events);
        }
    }

    fn submit_page(&mut self, page: Vec<Stored>, publisher: &mut Publisher<Origin>) {
        self.retries.page_arrived(page.last().map(|last| last.seq), page.len(), Instant::now());
        let mut admitted = HashSet::new();
        let mut emptied = Vec::new();
        for stored in page {
            let event = self.event(&stored);
            let queue = publisher.queue_of(&event);
            if admitted.insert(queue.clone()) {
                publisher.admit_parked(&queue);
            }
            publisher.submit(event, Origin::Parked(stored.seq), Standing::Parked(stored.cause));
            emptied.extend(stored.is_last.then_some(queue));
        }
        self.reopen(emptied, publisher);
    }

    fn load(&mut self, inventory: Inventory, publisher: &mut Publisher<Origin>) {
        self.totals = inventory.totals;
        self.remember(inventory.discarded);
        let parked: HashSet<Queue> = inventory.queues.into_iter().collect();
        let mut emptied = publisher.gated_queues();
        emptied.retain(|queue| !parked.contains(queue));
        emptied.iter().for_each(|queue| publisher.admit_parked(queue));
        self.reopen(emptied, publisher);
        parked.iter().for_each(|queue| publisher.close(queue));
        self.retries.restart(parked.into_iter().map(|queue| queue.topic));
    }

    fn remember(&mut self, discarded: Vec<(Option<Vec<u8>>, Vec<u8>)>) {
        self.discarded.clear();
        for (id, digest) in discarded {
            self.discarded.entry(id).or_default().push(digest);
        }
    }

    /// Opens keys that have no parked event left to send. Their held events go first.
    fn reopen(&mut self, queues: Vec<Queue>, publisher: &mut Publisher<Origin>) {
        let open: HashSet<Queue> = queues.into_iter().filter(|q| publisher.reopen(q)).collect();
        self.sort_held();
        for (ticket, rejection) in std::mem::take(&mut self.held) {
            if open.contains(&rejection.queue) {
                self.held_bytes -= publisher::weight(&rejection.event);
                publisher.submit(rejection.event, Origin::Source(ticket), Standing::New);
            } else {
                self.held.push_back((ticket, rejection));
            }
        }
    }
}
