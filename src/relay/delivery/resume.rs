//! Taking up exactly-once delivery where the last instance left it.
//!
//! The order matters. The slot and the epoch are taken first, then Kafka is fenced, and then both are
//! checked again. So an instance that froze on the way either fails that check, or is fenced by its
//! successor afterwards.

use std::sync::Arc;
use std::time::Duration;

use super::batch::Settings;
use super::parking::Origin;
use crate::config::Config;
use crate::error::{Error, Kind, Result};
use crate::kafka::inspect::Cluster;
use crate::kafka::positions;
use crate::position::{self, Position, Skipping};
use crate::postgres::staging::{self, Staging};
use crate::postgres::state::{self, Leader};
use crate::postgres::{server, slot};
use crate::publisher::{Identity, Publisher};
use crate::relay::Memory;

const RETRY: Duration = Duration::from_millis(200);

/// The walsender that holds the slot, and its server.
#[derive(Clone)]
pub struct Holder {
    pub pid: i32,
    pub system_id: String,
    pub timeline: u32,
    /// Where the slot was last confirmed, even if a crash has moved it back.
    pub witness: crate::lsn::Lsn,
    pub has_new_tables: bool,
}

pub struct Resumed {
    pub publisher: Publisher<Origin>,
    pub position: Position,
    pub skipping: Option<Skipping>,
}

/// Without positions nothing is skipped, so staged events come again, and the count means nothing.
pub async fn at_least_once(leader: &Leader) -> Result<()> {
    match staging::read(leader).await? {
        Some(Staging { parkings: 1.., staged_after, .. }) => {
            staging::conclude(leader, 0, staged_after).await
        }
        _ => Ok(()),
    }
}

pub async fn exactly_once(
    config: &Config,
    settings: &Settings,
    leader: &Leader,
    holder: &Holder,
    memory: &mut Memory,
) -> Result<Resumed> {
    let (staging, is_new) = match staging::read(leader).await? {
        Some(staging) => (staging, false),
        None => (staging::create(leader).await?, true),
    };
    let id = format!("{}.{}.{}.{}", settings.prefix, leader.slot, holder.system_id, staging.id);
    let identity = Identity { id, topic: settings.topic.clone() };
    let mut publisher = Publisher::new(config.publishing()?, memory.kafka, Some(identity.clone()))?;
    let stored = fence(config, &mut publisher, &identity, (leader, holder), memory).await?;
    let stored = stored.as_deref().map(parse).transpose()?;
    if stored.is_none() && !is_new {
        tracing::warn!(
            "topic {} has no position of this relay, so what the slot holds is sent, perhaps again",
            settings.topic
        );
    }

    let slot = require_lead(leader, holder).await?.confirmed_flush_lsn.unwrap_or_default();
    let mut position = stored.unwrap_or_default();
    let is_committed = position.parkings == staging.parkings && !staging.is_partial;
    let is_undone = position.parkings + 1 == staging.parkings && staging.staged_after.is_some();
    let flushed = server::read(&leader.sql).await?.flushed;
    let doubt = position.last.as_ref().and_then(|last| {
        if flushed < last.transaction.commit || memory.doubted.as_ref() == Some(last) {
            Some(format!(
                "the position in Kafka ({} on timeline {}) is not on this server's history (timeline {}), \
                 as after a failover or a restore",
                last.transaction.commit, position.timeline, holder.timeline,
            ))
        } else if !(is_committed || is_undone) {
            Some("the database and the position in Kafka disagree on parked events".to_owned())
        } else {
            holder.has_new_tables.then(|| "the position in Kafka passed over a table that is new".to_owned())
        }
    });
    let mut skipping = position.last.clone().and_then(|last| Skipping::towards(last, slot));
    if let Some(doubt) = doubt {
        position.last = None;
        if skipping.take().is_some() {
            tracing::warn!(
                "{doubt}. What the slot holds is sent again, so there may be duplicates"
            );
        }
    }
    if !is_undone {
        position.parkings = staging.parkings;
    }
    (position.version, position.timeline) = (position::VERSION, holder.timeline);
    position.system_id.clone_from(&holder.system_id);
    // Before the database changes, so that a crash in between cannot make a doubted position look sound.
    store(&mut publisher, &position).await?;
    if staging.staged_after.is_some() {
        staging::conclude(
            leader,
            position.parkings,
            staging.staged_after.filter(|_| !is_committed),
        )
        .await?;
    }
    Ok(Resumed { publisher, position, skipping })
}

/// Waits out Kafka's outages, and returns the stored position.
async fn fence(
    config: &Config,
    publisher: &mut Publisher<Origin>,
    identity: &Identity,
    (leader, holder): (&Leader, &Holder),
    memory: &mut Memory,
) -> Result<Option<Vec<u8>>> {
    let (kafka, started) = (&config.publishing()?.kafka, std::time::Instant::now());
    let mut is_fenced = false;
    loop {
        // An instance that has lost the slot must not disturb its successor.
        require_lead(leader, holder).await?;
        let attempt = async {
            let cluster = Arc::new(Cluster::connect(kafka).await?);
            let (asked, topic) = (cluster.clone(), identity.topic.clone());
            let provided = tokio::task::spawn_blocking(move || positions::provide(&asked, &topic));
            provided.await.map_err(|error| Error::other(error.to_string()))??;
            if !is_fenced {
                publisher.greet().await;
                publisher.fence().await?;
                is_fenced = true;
            }
            positions::read(cluster, kafka, &identity.topic, &identity.id).await
        };
        match attempt.await {
            Err(error)
                if error.kind() == Kind::Outage
                    || (error.is_kafka_login() && memory.kafka.has_worked) =>
            {
                // A cluster's first transaction takes a moment.
                if started.elapsed() > 15 * RETRY {
                    memory.complain(&error);
                }
                tokio::time::sleep(RETRY).await;
            }
            outcome => return outcome,
        }
    }
}

async fn require_lead(leader: &Leader, holder: &Holder) -> Result<slot::Slot> {
    leader.activity().await?;
    let slot = slot::read(&leader.sql, &leader.slot).await?;
    slot.filter(|slot| slot.active_pid == Some(holder.pid)).ok_or_else(state::superseded)
}

fn parse(stored: &[u8]) -> Result<Position> {
    let position = serde_json::from_slice::<Position>(stored).ok();
    position.filter(|position| position.version <= position::VERSION).ok_or_else(|| {
        Error::operator("this release cannot read the position in Kafka. Upgrade walpost, or start afresh with `walpost adopt`")
    })
}

async fn store(publisher: &mut Publisher<Origin>, position: &Position) -> Result<()> {
    publisher.close_transaction(&serde_json::to_vec(position).unwrap_or_default());
    loop {
        match publisher.take_closing() {
            Some(true) => break,
            Some(false) => {
                return Err(Error::outage(format!(
                    "Kafka takes no position: {}",
                    publisher.trouble()
                )));
            }
            None => publisher.ready().await.and_then(|()| publisher.advance())?,
        }
    }
    while publisher.is_committing() {
        publisher.ready().await?;
    }
    Ok(())
}
