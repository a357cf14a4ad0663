//! The relay's record in `walpost.relay`.

use std::collections::BTreeMap;

use serde::Deserialize;
use tokio_postgres::Row;
use tokio_postgres::types::{Json, ToSql};

use super::schema;
use super::sql::{Parameters, Sql};
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::source::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Creating,
    Backfilling,
    Streaming,
}

#[derive(Debug, Deserialize)]
pub struct Record {
    pub phase: Phase,
    pub epoch: i64,
    pub system_id: String,
    pub source: Source,
    pub witness: Lsn,
}

pub async fn read(sql: &Sql, slot: &str) -> Result<Option<Record>> {
    if !schema::has_state(sql).await? {
        return Ok(None);
    }
    sql.json("SELECT to_json(r) FROM walpost.relay r WHERE slot = $1", &[&slot]).await
}

/// The source of each slot that has a record.
pub async fn sources(sql: &Sql) -> Result<BTreeMap<String, Source>> {
    if !schema::has_state(sql).await? {
        return Ok(BTreeMap::new());
    }
    let query = "SELECT coalesce(json_object_agg(slot, source), '{}') FROM walpost.relay";
    Ok(sql.json(query, &[]).await?.unwrap_or_default())
}

fn phase_of(source: &Source) -> &'static str {
    if source.needs_backfill() { "backfilling" } else { "streaming" }
}

/// Makes or replaces the record, keeping parked events. With no witness it is in `creating`.
pub async fn reset(
    sql: &Sql,
    slot: &str,
    system_id: &str,
    source: &Source,
    witness: Option<Lsn>,
) -> Result<()> {
    let query = "
        INSERT INTO walpost.relay AS r (slot, phase, system_id, source, witness)
        VALUES ($1, $2, $3, $4, $5::text::pg_lsn)
        ON CONFLICT (slot) DO UPDATE SET (phase, system_id, source, witness, epoch) =
            (excluded.phase, excluded.system_id, excluded.source, excluded.witness, r.epoch + 1)";
    let phase = if witness.is_some() { phase_of(source) } else { "creating" };
    let witness = witness.unwrap_or_default().to_string();
    sql.rows(query, &[&slot, &phase, &system_id, &Json(source), &witness]).await.map(drop)
}

/// Records that workers poll. Of several that start together, one makes the record.
pub async fn poll(sql: &Sql, slot: &str, replaces: bool) -> Result<()> {
    let query = "
        INSERT INTO walpost.relay AS r (slot, phase, system_id, source) VALUES ($1, 'streaming', '', $2)
        ON CONFLICT (slot) DO UPDATE SET (phase, source, epoch) = ('streaming', $2, r.epoch + 1) WHERE $3";
    let source = Source { polled: true, marked: true, ..Source::default() };
    sql.rows(query, &[&slot, &Json(source), &replaces]).await.map(drop)
}

/// The state of one slot, as the instance that holds the slot may write it.
pub struct Leader {
    pub sql: Sql,
    pub slot: String,
    epoch: i64,
}

/// What has happened in the database since the last look.
#[derive(Debug, Deserialize)]
pub struct Activity {
    /// Grows with each transaction in the cluster that is not a witness write.
    pub other_transactions: i64,
    /// An operator has flagged parked events.
    pub has_requests: bool,
    pub oldest_parked_micros: Option<i64>,
}

impl Leader {
    /// Shuts out every earlier instance. Call it only while holding the slot.
    pub async fn claim(sql: Sql, slot: &str) -> Result<(Leader, Record)> {
        let query =
            "UPDATE walpost.relay r SET epoch = epoch + 1 WHERE slot = $1 RETURNING to_json(r)";
        let record: Record = sql.json(query, &[&slot]).await?.ok_or_else(superseded)?;
        Ok((Leader { sql, slot: slot.to_owned(), epoch: record.epoch }, record))
    }

    /// One that may read the state, and whose writes change nothing.
    pub fn onlooker(sql: Sql, slot: &str) -> Leader {
        Leader { sql, slot: slot.to_owned(), epoch: -1 }
    }

    pub fn leads(&self) -> bool {
        self.epoch >= 0
    }

    pub fn epoch(&self) -> i64 {
        self.epoch
    }

    pub async fn activity(&self) -> Result<Activity> {
        let query = "
            SELECT json_build_object(
                'other_transactions', pg_snapshot_xmax(now)::text::bigint
                    - (SELECT count(*) FROM pg_snapshot_xip(now))
                    - (SELECT sum(writes) FROM walpost.relay),
                'oldest_parked_micros', (
                    SELECT (extract(epoch FROM clock_timestamp() - parked_at) * 1e6)::bigint
                    FROM walpost.parked WHERE slot = $1 ORDER BY seq LIMIT 1),
                'has_requests', EXISTS (
                    SELECT FROM walpost.parked WHERE slot = $1 AND request IS NOT NULL))
            FROM walpost.relay, pg_current_snapshot() AS now WHERE slot = $1 AND epoch = $2";
        self.sql.json(query, &[&self.slot, &self.epoch]).await?.ok_or_else(superseded)
    }

    pub async fn raise_witness(&self, position: Lsn, horizon: &str) -> Result<()> {
        let query = "
            UPDATE walpost.relay
            SET witness = greatest(witness, $3::text::pg_lsn), writes = writes + 1,
                source = jsonb_set(source, '{horizon}', to_jsonb($4::text))
            WHERE slot = $1 AND epoch = $2 RETURNING true";
        self.write(0, query, &[&position.to_string(), &horizon]).await.map(drop)
    }

    pub async fn store_source(&self, source: &Source) -> Result<()> {
        let query = "UPDATE walpost.relay SET source = source || $3, phase = $4
                     WHERE slot = $1 AND epoch = $2 RETURNING true";
        self.write(0, query, &[&Json(source), &phase_of(source)]).await.map(drop)
    }

    /// Runs a statement whose `$1` is the slot and `$2` the epoch, and which returns a row only
    /// if the epoch is still this instance's.
    pub(super) async fn write(
        &self,
        bytes: usize,
        query: &str,
        rest: Parameters<'_>,
    ) -> Result<Row> {
        let fence: [&(dyn ToSql + Sync); 2] = [&self.slot, &self.epoch];
        let rows = self.sql.rows_moving(bytes, query, &[&fence, rest].concat()).await;
        rows?.pop().ok_or_else(superseded)
    }
}

pub fn superseded() -> Error {
    Error::outage("another instance has taken over the slot")
}

/// Removes one slot's state. Returns the publications that other slots still use, if any remain.
pub async fn remove(sql: &Sql, slot: &str) -> Result<Vec<String>> {
    sql.rows("DELETE FROM walpost.relay WHERE slot = $1", &[&slot]).await?;
    let others = sql.rows("SELECT source ->> 'publication' FROM walpost.relay", &[]).await?;
    Ok(others.iter().map(|row| row.get(0)).collect())
}
