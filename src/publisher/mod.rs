//! Takes events in order, and gives each one verdict: Kafka acknowledged it, or it is rejected.
//!
//! No event overtakes an earlier one with its topic and key; [`lane`] has the rules. An outage is
//! never a verdict: events wait.

mod abort;
mod lane;
mod outcomes;
mod transaction;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::JoinSet;

use self::lane::{Gate, Lane, Pending, Step};
use self::outcomes::{Health, Recovery};
pub use self::transaction::Identity;
use self::transaction::{Transaction, transactional_producer};
use crate::error::Result;
use crate::kafka::producer::{Mode, Producer};
use crate::kafka::topics::Lookup;
use crate::metrics::{self, METRICS};
use crate::record::is_legal_topic;
use crate::rejection::{Cause, Queue, Reason, Rejection};
use crate::route::{Event, Router};

/// Roughly what an event in flight costs beyond its row, here and in librdkafka.
const EVENT_OVERHEAD_BYTES: usize = 1024;
const MAX_LOOKUPS: usize = 16;
/// Topics are looked up again this often, since a broker forgets producers that were idle.
const TOPIC_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Settings {
    pub kafka: crate::kafka::settings::Settings,
    /// `None` leaves it to the number of topics.
    pub max_in_flight_bytes: Option<usize>,
    /// How long a reachable cluster may call a topic missing or denied before events are rejected.
    pub topic_grace: Duration,
}

/// What one publisher passes on to the next of the same process.
#[derive(Clone, Copy, Default)]
pub struct Lessons {
    /// Until then, a refused login is an error.
    pub has_worked: bool,
    batch_bytes: Option<usize>,
}

pub enum Verdict<T> {
    Acknowledged(T, Event),
    Rejected(T, Box<Rejection>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    New,
    /// It was parked for this cause, and may pass a gate that [`Publisher::admit_parked`] set.
    Parked(Cause),
}

pub struct Publisher<T: Send + Sync + 'static> {
    settings: Settings,
    router: Router,
    hasher: RandomState,
    lanes: Vec<Lane<T>>,
    lane_of: HashMap<String, usize>,
    /// The lanes that have waiting events.
    backed_up: BTreeSet<usize>,
    lanes_expire: Instant,
    ordered: Producer<Pending<T>>,
    batch_bytes: usize,
    max_record_bytes: usize,
    recovery: Recovery,
    trial: Option<Producer<Pending<T>>>,
    transaction: Option<Transaction<T>>,
    lookups: JoinSet<(usize, Lookup)>,
    wake: Arc<Notify>,
    health: Health,
    /// In microseconds since 1970. It is read once for a burst of events, not for each.
    clock: i64,
    last_tally: Option<&'static metrics::Tally>,
    submitted: u64,
    /// Those with no verdict yet.
    events: usize,
    /// Of those that the broker has not acknowledged.
    bytes: usize,
    verdicts: VecDeque<Verdict<T>>,
}

pub fn weight(event: &Event) -> usize {
    event.row.as_bytes().len() + EVENT_OVERHEAD_BYTES
}

impl<T: Send + Sync + 'static> Publisher<T> {
    /// With an `identity`, it publishes in transactions.
    pub fn new(
        settings: &Settings,
        lessons: Lessons,
        identity: Option<Identity>,
    ) -> Result<Publisher<T>> {
        let wake = Arc::new(Notify::new());
        let batch_bytes = lessons.batch_bytes.unwrap_or(settings.kafka.batch_bytes());
        let (ordered, transaction) = match identity {
            Some(identity) => {
                let producer = |id: &str| transactional_producer(settings, batch_bytes, id, &wake);
                let (first, transaction) = Transaction::new(identity, producer)?;
                (first, Some(transaction))
            }
            None => {
                (Producer::new(&settings.kafka, Mode::Ordered { batch_bytes }, wake.clone())?, None)
            }
        };
        Ok(Publisher {
            router: Router::default(),
            hasher: RandomState::new(),
            lanes: Vec::new(),
            lane_of: HashMap::new(),
            backed_up: BTreeSet::new(),
            lanes_expire: Instant::now() + TOPIC_LIFETIME,
            ordered,
            transaction,
            batch_bytes,
            max_record_bytes: settings.kafka.max_record_bytes(),
            recovery: Recovery::default(),
            trial: None,
            lookups: JoinSet::new(),
            wake,
            health: Health::new(lessons.has_worked),
            clock: metrics::now(),
            last_tally: None,
            submitted: 0,
            events: 0,
            bytes: 0,
            verdicts: VecDeque::new(),
            settings: settings.clone(),
        })
    }

    /// Whether more may be submitted, given that the caller still keeps `kept` bytes of events.
    pub fn has_room(&self, kept: usize) -> bool {
        // Each partition takes a request of its own, so many topics need more to fill their batches.
        let by_topics = || (self.lanes.len() * (32 << 10)).clamp(4 << 20, 16 << 20);
        self.bytes + kept < self.settings.max_in_flight_bytes.unwrap_or_else(by_topics)
    }

    /// Every submitted event's verdict has been taken.
    pub fn is_idle(&self) -> bool {
        self.events == 0 && self.verdicts.is_empty() && !self.is_committing()
    }

    pub fn lessons(&self) -> Lessons {
        let batch_bytes = self.transaction.as_ref().map(|_| self.batch_bytes);
        Lessons { has_worked: self.health.has_worked, batch_bytes }
    }

    /// The last thing that went wrong.
    pub fn trouble(&self) -> &str {
        self.health.trouble()
    }

    fn may_send(&self) -> bool {
        !self.recovery.is_active()
            && !self.ordered.has_refused()
            && self.transaction.as_ref().is_none_or(Transaction::takes_events)
    }

    pub fn next_verdict(&mut self) -> Option<Verdict<T>> {
        self.verdicts.pop_front()
    }

    /// Call it before a burst of submissions.
    pub fn read_clock(&mut self) -> i64 {
        self.clock = metrics::now();
        self.clock
    }

    pub fn submit(&mut self, event: Event, ticket: T, standing: Standing) {
        let may_send = self.may_send();
        let record = self.router.route(&event);
        let record_bytes = record.size();
        let flaw = match record.defect() {
            Some(defect) => Some(Reason::new(Cause::Unroutable, defect)),
            None => too_large(record_bytes, self.max_record_bytes),
        };
        if let Some(flaw) = flaw.as_ref().filter(|_| !is_legal_topic(record.topic())) {
            return self.pronounce_rejected(event, ticket, flaw.clone());
        }
        let index = match self.lane_of.get(record.topic()) {
            Some(index) => *index,
            None => add_lane(&mut self.lanes, &mut self.lane_of, record.topic()),
        };
        let lane = &mut self.lanes[index];
        match record.key().and_then(|key| lane.gates.get(key)) {
            Some(Gate::ParkedOnly) if standing != Standing::New => {}
            Some(_) => return self.pronounce_rejected(event, ticket, Reason::behind()),
            None => {}
        }
        let same_type = self.last_tally.filter(|tally| tally.is_for(record.event_type()));
        let tally = *self
            .last_tally
            .insert(same_type.unwrap_or_else(|| METRICS.tally_of(record.event_type())));
        let key_hash = record.key().map(|key| self.hasher.hash_one(key));
        let partition = record.partition();
        let path = key_hash.map(|key| key ^ partition.map_or(0, |number| number as u64 + 1));
        let pending = Box::new(Pending {
            ticket,
            event: event.clone(),
            order: self.submitted,
            lane: index,
            key_hash,
            path: path.filter(|_| self.transaction.is_none()),
            partition,
            bytes: weight(&event),
            record_bytes,
            tally,
            occurred_at: record.occurred_at(),
            submitted_at: self.clock,
            suspect: standing == Standing::Parked(Cause::Record),
            is_on_trial: false,
            flaw,
        });
        self.submitted += 1;
        self.bytes += pending.bytes;
        self.events += 1;
        if !lane.waiting.is_empty() {
            lane.waiting.push_back(pending);
        } else if may_send && lane.step(&pending) == Step::Send {
            lane.sent(pending.path);
            self.ordered.send(record, pending);
        } else {
            lane.waiting.push_back(pending);
            self.backed_up.insert(index);
            self.wake.notify_one();
        }
    }

    /// Where `event` would go.
    pub fn queue_of(&mut self, event: &Event) -> Queue {
        let record = self.router.route(event);
        Queue::new(record.topic(), record.key())
    }

    /// Rejects what is submitted to `queue` from now on. A rejection does this by itself.
    pub fn close(&mut self, queue: &Queue) {
        self.set_gate(queue, Gate::Closed);
    }

    pub fn admit_parked(&mut self, queue: &Queue) {
        self.set_gate(queue, Gate::ParkedOnly);
    }

    /// Lets new events follow the parked ones, unless one of those was rejected again.
    pub fn reopen(&mut self, queue: &Queue) -> bool {
        let (Some(&index), Some(key)) = (self.lane_of.get(&queue.topic), &queue.key) else {
            return false;
        };
        let gates = &mut self.lanes[index].gates;
        gates.get(key) == Some(&Gate::ParkedOnly) && gates.remove(key).is_some()
    }

    pub fn gated_queues(&self) -> Vec<Queue> {
        let gated =
            self.lanes.iter().flat_map(|lane| lane.gates.keys().map(move |key| (lane, key)));
        gated.map(|(lane, key)| Queue::new(&lane.topic, Some(key))).collect()
    }

    fn set_gate(&mut self, queue: &Queue, gate: Gate) {
        let Some(key) = queue.key.as_ref().filter(|_| is_legal_topic(&queue.topic)) else { return };
        let index = match self.lane_of.get(&queue.topic) {
            Some(index) => *index,
            None => add_lane(&mut self.lanes, &mut self.lane_of, &queue.topic),
        };
        self.lanes[index].gates.insert(key.clone(), gate);
    }

    /// Waits until [`Publisher::advance`] has work. Cancel-safe.
    pub async fn ready(&mut self) -> Result<()> {
        let retries = self.backed_up.iter().filter_map(|&index| self.lanes[index].retry_at);
        let next = retries.chain(self.recovery.next_check()).min();
        let timer = async {
            match next {
                Some(at) => tokio::time::sleep_until(at.into()).await,
                None => std::future::pending().await,
            }
        };
        let call = async {
            match &mut self.transaction {
                Some(transaction) => transaction.answered().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            (call, answer) = call => self.take_answer(call, answer?)?,
            () = self.wake.notified() => {}
            Some(Ok((index, lookup))) = self.lookups.join_next() => self.take_lookup(index, lookup),
            () = timer => {}
        }
        Ok(())
    }

    /// Reads Kafka's answers and moves waiting events on. Call it at least once a second.
    pub fn advance(&mut self) -> Result<()> {
        let now = Instant::now();
        self.read_clock();
        self.take_outcomes(now)?;
        METRICS.in_flight.set(self.events as i64);
        if now >= self.lanes_expire {
            self.lanes.iter_mut().for_each(Lane::forget_topic);
            self.lanes_expire = now + TOPIC_LIFETIME;
        }
        for index in std::mem::take(&mut self.backed_up) {
            self.work_off(index, now)?;
            if !self.lanes[index].waiting.is_empty() {
                self.backed_up.insert(index);
            }
        }
        Ok(())
    }

    fn work_off(&mut self, index: usize, now: Instant) -> Result<()> {
        self.lanes[index].retry_at.take_if(|at| *at <= now);
        while let may_send = self.may_send()
            && let lane = &mut self.lanes[index]
            && let Some(mut next) = lane.waiting.pop_front()
        {
            match lane.step(&next) {
                Step::Send if may_send => {
                    lane.sent(next.path);
                    self.ordered.send(self.router.route(&next.event.clone()), next);
                }
                // Outside the transaction, a trial that succeeds would be seen twice.
                Step::Try if may_send && self.transaction.is_some() => {
                    lane.ask();
                    next.is_on_trial = true;
                    self.ordered.send(self.router.route(&next.event.clone()), next);
                }
                Step::Try if self.transaction.is_none() => {
                    lane.ask();
                    let trial = match &mut self.trial {
                        Some(trial) => trial,
                        none => none.insert(Producer::new(
                            &self.settings.kafka,
                            Mode::Trial,
                            self.wake.clone(),
                        )?),
                    };
                    trial.send(self.router.route(&next.event.clone()), next);
                }
                Step::Reject => {
                    let reason = next.flaw.take().unwrap_or_else(|| {
                        // The next try sees whether the topic has grown.
                        lane.forget_topic();
                        let partition = next.partition.unwrap_or_default();
                        Reason::new(
                            Cause::Record,
                            format!("topic {} has no partition {partition}", lane.topic),
                        )
                    });
                    self.reject_with_followers(*next, reason);
                }
                step => {
                    lane.waiting.push_front(next);
                    if step == Step::LookUp && self.lookups.len() < MAX_LOOKUPS {
                        lane.ask();
                        let lookup = self.ordered.lookup(&lane.topic);
                        self.lookups.spawn_blocking(move || (index, lookup()));
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    fn reject_with_followers(&mut self, pending: Pending<T>, reason: Reason) {
        let followers = pending.key_hash.map(|key| self.lanes[pending.lane].take_key(key));
        self.reject(pending, reason);
        for follower in followers.into_iter().flatten() {
            self.reject(*follower, Reason::behind());
        }
    }

    fn reject(&mut self, pending: Pending<T>, reason: Reason) {
        self.bytes -= pending.bytes;
        self.events -= 1;
        self.health.progressed();
        self.pronounce_rejected(pending.event, pending.ticket, reason);
    }

    fn pronounce_rejected(&mut self, event: Event, ticket: T, reason: Reason) {
        let queue = self.queue_of(&event);
        if reason.cause != Cause::Behind {
            self.close(&queue);
        }
        let rejection = Rejection { event, queue, reason };
        self.verdicts.push_back(Verdict::Rejected(ticket, Box::new(rejection)));
    }
}

fn add_lane<T>(lanes: &mut Vec<Lane<T>>, names: &mut HashMap<String, usize>, topic: &str) -> usize {
    names.insert(topic.to_owned(), lanes.len());
    lanes.push(Lane::new(topic));
    lanes.len() - 1
}

fn too_large(bytes: usize, limit: usize) -> Option<Reason> {
    (bytes > limit).then(|| {
        let text =
            format!("it has {bytes} bytes, over the {limit} of WALPOST_KAFKA_MESSAGE_MAX_BYTES");
        Reason::new(Cause::Unroutable, text)
    })
}
