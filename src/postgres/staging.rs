//! What exactly-once delivery keeps in the relay's record, under the key `once` of its `source`.
//!
//! Events are parked before the Kafka transaction that passes them commits. Until then they are
//! *staged*: the slot still has them, and if that commit never comes they are taken out again, so that
//! a replay meets them in their order, and once.

use serde::Deserialize;

use super::state::Leader;
use crate::error::Result;

#[derive(Debug, Deserialize)]
pub struct Staging {
    /// Tells this relay from one on a copy of the cluster.
    pub id: String,
    /// How many Kafka transactions have had events parked, the staged one included.
    pub parkings: i64,
    /// Parked events after this one are staged.
    pub staged_after: Option<i64>,
    /// Not all of them are written. If Kafka has their commit, the log has lost the rest.
    #[serde(default)]
    pub is_partial: bool,
}

/// `changes` is a jsonb expression.
fn update(changes: &str) -> String {
    format!(
        "UPDATE walpost.relay SET source = jsonb_set(source, '{{once}}', coalesce(source -> 'once', '{{}}') || {changes})
         WHERE slot = $1 AND epoch = $2 RETURNING true"
    )
}

pub async fn read(leader: &Leader) -> Result<Option<Staging>> {
    let query = "SELECT source -> 'once' FROM walpost.relay WHERE slot = $1 AND source ? 'once'";
    leader.sql.json(query, &[&leader.slot]).await
}

pub async fn create(leader: &Leader) -> Result<Staging> {
    let id = format!("{:016x}", uuid::Uuid::now_v7().as_u128() as u64);
    leader.write(0, &update("jsonb_build_object('id', $3::text, 'parkings', 0)"), &[&id]).await?;
    Ok(Staging { id, parkings: 0, staged_after: None, is_partial: false })
}

/// Events that are parked from now on are staged.
pub async fn stage(leader: &Leader, parkings: i64) -> Result<()> {
    let changes = "jsonb_build_object('parkings', $3::bigint, 'is_partial', true,
        'staged_after', (SELECT coalesce(max(seq), 0) FROM walpost.parked WHERE slot = $1))";
    leader.write(0, &update(changes), &[&parkings]).await.map(drop)
}

pub async fn complete(leader: &Leader) -> Result<()> {
    leader.write(0, &update("jsonb_build_object('is_partial', false)"), &[]).await.map(drop)
}

/// Keeps the staged events, or removes those after `remove_after`.
pub async fn conclude(leader: &Leader, parkings: i64, remove_after: Option<i64>) -> Result<()> {
    let query = format!(
        "WITH leading_now AS ({}), gone AS (DELETE FROM walpost.parked USING leading_now WHERE slot = $1 AND seq > $4)
         SELECT FROM leading_now",
        update("jsonb_build_object('parkings', $3::bigint, 'staged_after', NULL, 'is_partial', false)"),
    );
    leader.write(0, &query, &[&parkings, &remove_after]).await.map(drop)
}
