//! Parked and discarded events, in `walpost.parked` and `walpost.discarded`.

use serde::Serialize;

use super::sql::{Parameters, Sql};
use super::state::Leader;
use crate::error::{Error, Result};
use crate::rejection::{Cause, Queue, Reason, Rejection};
use crate::row::{Relation, Row};
use crate::text;

const PAGE_BYTES: i64 = 4 << 20;

/// Begins a statement that may change rows only while its writer leads.
const FENCE: &str =
    "WITH fence AS (SELECT FROM walpost.relay WHERE slot = $1 AND epoch = $2 FOR SHARE)";

pub struct Stored {
    pub seq: i64,
    pub relation: Relation,
    pub row: Row,
    pub cause: Cause,
    /// Nothing is parked behind it.
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub events: i64,
    pub bytes: i64,
}

fn totals(row: &tokio_postgres::Row) -> Totals {
    Totals { events: row.get(0), bytes: row.get(1) }
}

fn queue(row: &tokio_postgres::Row) -> Queue {
    Queue { topic: row.get("topic"), key: row.get("key") }
}

fn stored(row: &tokio_postgres::Row) -> Result<Stored> {
    let values: Vec<Option<&[u8]>> = row.try_get("row_values")?;
    let cause: &str = row.get("cause");
    Ok(Stored {
        seq: row.get("seq"),
        relation: serde_json::from_slice(row.get("relation"))
            .map_err(|_| Error::operator("a row of walpost.parked is damaged"))?,
        row: Row::from_values(values.iter().copied()),
        cause: Cause::ALL.into_iter().find(|c| c.name() == cause).unwrap_or(Cause::Record),
        is_last: row.get("is_last"),
    })
}

fn lossy(bytes: Option<&[u8]>) -> Option<String> {
    bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned())
}

pub async fn count(sql: &Sql, slot: &str) -> Result<Totals> {
    let query =
        "SELECT count(*), coalesce(sum(bytes), 0)::bigint FROM walpost.parked WHERE slot = $1";
    Ok(totals(&sql.row(query, &[&slot]).await?))
}

/// The queues in which a row would overtake a parked event. Rows with `ids` stand in for their own
/// parked copies, so they overtake nothing if those come first.
pub async fn queues(sql: &Sql, slot: &str, ids: &[String]) -> Result<Vec<Queue>> {
    let query = "
        SELECT topic, key FROM walpost.parked, coalesce(event_id = ANY ($2), false) AS named
        WHERE slot = $1 GROUP BY topic, key
        HAVING NOT bool_or(named) OR min(seq) FILTER (WHERE NOT named) < max(seq) FILTER (WHERE named)";
    let ids: Vec<&[u8]> = ids.iter().map(String::as_bytes).collect();
    Ok(sql.rows(query, &[&slot, &ids]).await?.iter().map(queue).collect())
}

/// The id and the digest of each discarded event.
pub async fn discarded(sql: &Sql, slot: &str) -> Result<Vec<(Option<Vec<u8>>, Vec<u8>)>> {
    let query = "SELECT event_id, digest FROM walpost.discarded WHERE slot = $1";
    Ok(sql.rows(query, &[&slot]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
}

/// The ids of the parked and the discarded events.
pub async fn unpublished_ids(sql: &Sql, slot: &str) -> Result<std::collections::HashSet<Vec<u8>>> {
    let query = "SELECT event_id FROM walpost.parked WHERE slot = $1
                 UNION ALL SELECT event_id FROM walpost.discarded WHERE slot = $1";
    Ok(sql.rows(query, &[&slot]).await?.iter().filter_map(|row| row.get(0)).collect())
}

/// Returns what was added, which leaves out events that were parked already.
pub async fn add(leader: &Leader, routing: &[u8], rejections: &[Rejection]) -> Result<Totals> {
    fn each<'a, T>(rejections: &'a [Rejection], field: impl FnMut(&'a Rejection) -> T) -> Vec<T> {
        rejections.iter().map(field).collect()
    }
    let query = format!(
        "{FENCE}, added AS (
            INSERT INTO walpost.parked (slot, routing, digest, event_id, topic, key, queue, reason,
                                        cause, relation, bytes, row_values)
            SELECT $1, $3, digest, event_id, topic, key, queue, reason, cause, relation, bytes,
                ($15::bytea[])[last - width + 1 : last]
            FROM fence, unnest($4::bytea[], $5::bytea[], $6::text[], $7::bytea[], $8::bytea[],
                               $9::text[], $10::text[], $11::bytea[], $12::int[], $13::bigint[],
                               $14::int[])
                AS a (digest, event_id, topic, key, queue, reason, cause, relation, width, bytes,
                      last)
            ORDER BY last
            ON CONFLICT (slot, digest) DO NOTHING RETURNING bytes)
        SELECT t.* FROM fence, (SELECT count(*), coalesce(sum(bytes), 0)::bigint FROM added) t"
    );
    let mut values = Vec::new();
    let ends = each(rejections, |a| {
        values.extend(a.event.row.values());
        values.len() as i32
    });
    let sizes = each(rejections, |a| a.event.row.as_bytes().len() as i64);
    let parameters: Parameters<'_> = &[
        &routing,
        &each(rejections, |a| a.event.digest().to_vec()),
        &each(rejections, |a| a.event.id()),
        &each(rejections, |a| &a.queue.topic),
        &each(rejections, |a| &a.queue.key),
        &each(rejections, |a| a.queue.digest()),
        &each(rejections, |a| text::ascii(&a.reason.text)),
        &each(rejections, |a| a.reason.cause.name()),
        &each(rejections, |a| serde_json::to_vec(&a.event.plan.relation).unwrap_or_default()),
        &each(rejections, |a| a.event.plan.relation.columns.len() as i32),
        &sizes,
        &ends,
        &values,
    ];
    Ok(totals(&leader.write(sizes.iter().sum::<i64>() as usize, &query, parameters).await?))
}

/// Reads the events that `candidates` names, in order, up to a page's worth of bytes.
async fn page_of(sql: &Sql, candidates: &str, parameters: Parameters<'_>) -> Result<Vec<Stored>> {
    let query = format!(
        "SELECT seq, relation, row_values, cause, NOT EXISTS (
                SELECT FROM walpost.parked later
                WHERE later.slot = $1 AND later.queue = p.queue AND later.seq > p.seq) AS is_last
         FROM (SELECT seq, sum(bytes) OVER (ORDER BY seq) - bytes AS before FROM ({candidates}) c) c
         JOIN walpost.parked p USING (seq) WHERE p.slot = $1 AND before < {PAGE_BYTES} ORDER BY seq"
    );
    // One event can be far larger than a page.
    sql.rows_moving(256 << 20, &query, parameters).await?.iter().map(stored).collect()
}

/// The next events of `topic` after `after` that have nothing left in front of them.
pub async fn releasable(
    leader: &Leader,
    topic: &str,
    after: i64,
    limit: i64,
) -> Result<Vec<Stored>> {
    let candidates = "
        SELECT seq, bytes FROM walpost.parked p
        WHERE slot = $1 AND topic = $2 AND seq > $3 AND cause <> 'unroutable'
            AND NOT EXISTS (SELECT FROM walpost.parked e
                WHERE e.slot = $1 AND e.queue = p.queue AND e.seq <= $3)
            AND NOT EXISTS (SELECT FROM walpost.parked e
                WHERE e.slot = $1 AND e.queue = p.queue AND e.seq < p.seq
                    AND e.cause = 'unroutable')
        ORDER BY seq LIMIT $4";
    page_of(&leader.sql, candidates, &[&leader.slot, &topic, &after, &limit]).await
}

pub async fn with_digests(leader: &Leader, digests: &[Vec<u8>]) -> Result<Vec<Stored>> {
    let candidates = "SELECT seq, bytes FROM walpost.parked WHERE slot = $1 AND digest = ANY ($2)";
    page_of(&leader.sql, candidates, &[&leader.slot, &digests]).await
}

/// Some events whose topic and key came from other settings than `routing`.
pub async fn misrouted(leader: &Leader, routing: &[u8], after: i64) -> Result<Vec<Stored>> {
    let candidates = "SELECT seq, bytes FROM walpost.parked
                      WHERE slot = $1 AND routing <> $2 AND seq > $3 ORDER BY seq LIMIT 1000";
    page_of(&leader.sql, candidates, &[&leader.slot, &routing, &after]).await
}

pub async fn reroute(leader: &Leader, routing: &[u8], moves: &[(i64, Queue)]) -> Result<()> {
    let query = format!(
        "{FENCE}, moved AS (
            UPDATE walpost.parked p
            SET (routing, topic, key, queue, cause) = ($3, m.topic, m.key, m.queue, 'record')
            FROM fence, unnest($4::bigint[], $5::text[], $6::bytea[], $7::bytea[])
                AS m (seq, topic, key, queue)
            WHERE p.slot = $1 AND p.seq = m.seq)
        SELECT FROM fence"
    );
    let (seqs, queues): (Vec<i64>, Vec<&Queue>) = moves.iter().map(|(seq, to)| (seq, to)).unzip();
    let topics: Vec<_> = queues.iter().map(|queue| &queue.topic).collect();
    let keys: Vec<_> = queues.iter().map(|queue| &queue.key).collect();
    let digests: Vec<_> = queues.iter().map(|queue| queue.digest()).collect();
    leader.write(0, &query, &[&routing, &seqs, &topics, &keys, &digests]).await.map(drop)
}

/// Removes the events that Kafka has taken, notes why the others failed, and returns what left.
pub async fn conclude(
    leader: &Leader,
    delivered: &[i64],
    failed: &[(i64, Reason)],
) -> Result<Totals> {
    // An unchanged reason writes nothing, so retries leave an idle database idle.
    let query = "
        WITH fence AS (SELECT FROM walpost.relay WHERE slot = $1 AND epoch = $2), noted AS (
            UPDATE walpost.parked p SET (reason, cause) = (f.reason, f.cause)
            FROM fence, unnest($4::bigint[], $5::text[], $6::text[]) AS f (seq, reason, cause)
            WHERE p.slot = $1 AND p.seq = f.seq AND (p.reason, p.cause) <> (f.reason, f.cause)
        ), gone AS (
            DELETE FROM walpost.parked USING fence WHERE slot = $1 AND seq = ANY ($3) RETURNING bytes)
        SELECT t.* FROM fence, (SELECT count(*), coalesce(sum(bytes), 0)::bigint FROM gone) t";
    let seqs: Vec<i64> = failed.iter().map(|(seq, _)| *seq).collect();
    let texts: Vec<_> = failed.iter().map(|(_, reason)| text::ascii(&reason.text)).collect();
    let causes: Vec<_> = failed.iter().map(|(_, reason)| reason.cause.name()).collect();
    Ok(totals(&leader.write(0, query, &[&delivered, &seqs, &texts, &causes]).await?))
}

/// Carries out what operators have asked for.
pub async fn serve_requests(leader: &Leader) -> Result<()> {
    let query = format!(
        "{FENCE}, retried AS (
            UPDATE walpost.parked
            SET request = NULL, cause = replace(cause, 'unroutable', 'record')
            FROM fence WHERE slot = $1 AND request = 'retry'
        ), gone AS (
            DELETE FROM walpost.parked USING fence WHERE slot = $1 AND request = 'discard'
            RETURNING digest, event_id
        ), remembered AS (
            INSERT INTO walpost.discarded (slot, digest, event_id) SELECT $1, * FROM gone
            ON CONFLICT DO NOTHING)
        SELECT FROM fence"
    );
    leader.write(0, &query, &[]).await.map(drop)
}

#[derive(Clone, Copy, Debug)]
pub enum Request {
    Retry,
    Discard,
}

/// Flags the events with these ids, or all. Returns the id of each flagged event.
pub async fn flag(
    sql: &Sql,
    slot: &str,
    request: Request,
    ids: Option<&[String]>,
) -> Result<Vec<Option<String>>> {
    let query = "UPDATE walpost.parked SET request = $2
                 WHERE slot = $1 AND ($3::bytea[] IS NULL OR event_id = ANY ($3)) RETURNING event_id";
    let request = match request {
        Request::Retry => "retry",
        Request::Discard => "discard",
    };
    let ids: Option<Vec<&[u8]>> = ids.map(|ids| ids.iter().map(String::as_bytes).collect());
    Ok(sql
        .rows(query, &[&slot, &request, &ids])
        .await?
        .iter()
        .map(|row| lossy(row.get(0)))
        .collect())
}

#[derive(Debug, Serialize)]
pub struct Listed {
    pub id: Option<String>,
    pub topic: String,
    pub key: Option<String>,
    pub bytes: i64,
    pub parked_at: String,
    pub reason: String,
    pub cause: String,
    pub request: Option<String>,
}

pub async fn list(sql: &Sql, slot: &str) -> Result<Vec<Listed>> {
    let query = r#"
        SELECT event_id, topic, key, bytes, to_char(parked_at, 'YYYY-MM-DD"T"HH24:MI:SS"Z"'),
            reason, cause, request
        FROM walpost.parked WHERE slot = $1 ORDER BY seq"#;
    let listed = |row: &tokio_postgres::Row| Listed {
        id: lossy(row.get(0)),
        topic: row.get(1),
        key: lossy(row.get(2)),
        bytes: row.get(3),
        parked_at: row.get(4),
        reason: row.get(5),
        cause: row.get(6),
        request: row.get(7),
    };
    Ok(sql.rows(query, &[&slot]).await?.iter().map(listed).collect())
}
