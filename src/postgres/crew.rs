//! The polling workers that are alive, in `walpost.worker`. Leases keep events safe whatever this
//! says: it divides the keys, and picks the worker that sees to parked events.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::sql::Sql;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Working,
    /// It leaves its keys to the others, because its session is ending or it met a bad event.
    Resting,
    /// Kafka does not answer it.
    Stalled,
}

impl State {
    pub fn name(self) -> &'static str {
        ["working", "resting", "stalled"][self as usize]
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub state: State,
}

/// The keeper comes first.
#[derive(Debug, Default, Deserialize)]
pub struct Crew(pub Vec<Member>);

impl Crew {
    pub fn is_kept_by(&self, name: &str) -> bool {
        self.0.first().is_some_and(|keeper| keeper.name == name)
    }

    /// A worker's number, and how many work.
    pub fn share(&self, name: &str) -> Option<(usize, usize)> {
        let mut working = self.0.iter().filter(|member| member.state == State::Working);
        let count = working.clone().count();
        Some((working.position(|member| member.name == name)?, count))
    }
}

pub async fn exists(sql: &Sql) -> Result<bool> {
    let query = "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'walpost' AND tablename = 'worker')";
    Ok(sql.row(query, &[]).await?.get(0))
}

pub async fn read(sql: &Sql, slot: &str) -> Result<Crew> {
    let query = "
        SELECT coalesce(json_agg(w ORDER BY state = 'stalled', joined), '[]') FROM walpost.worker w
        WHERE slot = $1 AND seen > clock_timestamp() - interval '4 s'";
    Ok(sql.json(query, &[&slot]).await?.unwrap_or_default())
}

/// Outwaits a worker that was killed, which counts for 4 s more.
pub async fn require_stopped(sql: &Sql, slot: &str) -> Result<()> {
    for _ in 0..60 {
        if !exists(sql).await? || read(sql, slot).await?.0.is_empty() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Err(Error::operator("workers are polling, with WALPOST_SOURCE=poll. Stop them first"))
}

/// Call it once a second.
pub async fn report(sql: &Sql, slot: &str, name: &str, state: State) -> Result<Crew> {
    let query = "
        WITH gone AS (DELETE FROM walpost.worker WHERE name <> $2 AND seen < now() - interval '1 hour')
        INSERT INTO walpost.worker (slot, name, state) VALUES ($1, $2, $3)
        ON CONFLICT (slot, name) DO UPDATE SET state = $3, seen = excluded.seen";
    sql.rows(query, &[&slot, &name, &state.name()]).await?;
    read(sql, slot).await
}

pub async fn leave(sql: &Sql, slot: &str, name: &str) -> Result<()> {
    sql.rows("DELETE FROM walpost.worker WHERE slot = $1 AND name = $2", &[&slot, &name])
        .await
        .map(drop)
}
