//! The relay: the only place where Postgres and Kafka meet.

pub mod delivery;
mod gauges;
pub mod poll;
pub mod survey;
pub mod tables;
pub mod wal;

use std::time::Duration;

pub use self::delivery::ExactlyOnce;
use crate::backoff::{Backoff, Throttle};
use crate::config::Config;
use crate::error::{Error, Kind, Result};
use crate::metrics::{METRICS, Role};
use crate::shutdown::Shutdown;

const RECONNECT: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Relay until a shutdown.
    Relay,
    /// Stop once the rows in the tables are published.
    Backfill,
    /// Stop once everything that is committed now has been read from the log and published.
    CatchUp,
}

/// What outlives a connection.
pub struct Memory {
    has_connected: bool,
    has_record: bool,
    kafka: crate::publisher::Lessons,
    /// A position in Kafka that a replay failed to reach.
    doubted: Option<crate::position::Progress>,
    reconnect: Backoff,
    complaints: Throttle,
    last_complaint: String,
    worker: poll::Identity,
}

impl Memory {
    fn recovered(&mut self) {
        self.reconnect = RECONNECT;
        self.complaints.reset();
    }

    fn complain(&mut self, error: &Error) {
        let complaint = error.to_string();
        if self.complaints.allows() || complaint != self.last_complaint {
            tracing::warn!("{complaint}; retrying");
            self.last_complaint = complaint;
        }
    }
}

/// The timer of a relay's loop.
fn ticks() -> tokio::time::Interval {
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    ticks
}

/// Runs through every outage, until the goal is reached or something needs a person.
pub async fn run(config: &Config, goal: Goal, shutdown: &Shutdown) -> Result<()> {
    // Settings that only librdkafka can judge must fail before a slot is made.
    crate::kafka::producer::try_settings(&config.publishing()?.kafka)?;
    let overdue = async {
        shutdown.overdue(config.drain_timeout).await;
        Err(Error::other(
            "stopped before everything in flight was acknowledged. Nothing is lost: the next \
             start sends it again",
        ))
    };
    tokio::select! {
        outcome = persist(config, goal, shutdown) => outcome,
        outcome = overdue => outcome,
    }
}

async fn persist(config: &Config, goal: Goal, shutdown: &Shutdown) -> Result<()> {
    let mut memory = Memory {
        has_connected: false,
        has_record: false,
        kafka: Default::default(),
        doubted: None,
        reconnect: RECONNECT,
        complaints: Throttle::default(),
        last_complaint: String::new(),
        worker: poll::Identity::default(),
    };
    loop {
        let outcome = match config.polling.filter(|_| goal == Goal::Relay) {
            Some(settings) => poll::work(config, settings, shutdown, &mut memory).await,
            None => wal::session(config, goal, shutdown, &mut memory).await,
        };
        let Err(error) = outcome else { return Ok(()) };
        let passing =
            error.kind() == Kind::Outage || (error.kind() == Kind::Refused && memory.has_connected);
        if !passing || shutdown.is_requested() {
            return Err(error);
        }
        memory.complain(&error);
        METRICS.set_role(Role::Disconnected);
        METRICS.postgres_reconnects.inc();
        if shutdown.unless_requested(tokio::time::sleep(memory.reconnect.wait())).await.is_none() {
            return Ok(());
        }
    }
}
